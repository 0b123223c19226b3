"""Reject a script that would make more calls in the sandbox than it would in CPython.

Monty evaluates a generator expression eagerly, so `any(pay(...) for ...)` would not stop at the
first true value.
"""

import ast
import re
from collections.abc import Collection, Iterator

from ferrule.runtime.code_mode.script import PARALLEL_FUNCTION_NAME

_EXHAUSTING_FUNCTIONS = {
    "dict",
    "extend",
    "join",
    "list",
    "max",
    "min",
    "set",
    "sorted",
    "sum",
    "tuple",
}


def remove_code_fence(code: str) -> str:
    match = re.fullmatch(r"\s*```\w*\n(.*?)\n?```\s*", code, re.DOTALL)
    return match[1] if match else code


def check_generators(code: str, effect_names: Collection[str]) -> str:
    """Return the error text for a generator that may call a function in `effect_names`, or ""."""
    used_names = set(re.findall(r"\w+", code)).intersection(effect_names)
    if not used_names or "for" not in code:
        return ""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return ""  # The sandbox reports it.
    used_names.add(PARALLEL_FUNCTION_NAME)
    bindings = list(_find_function_bindings(nodes))
    while callers := {name for name, callees in bindings if callees & used_names} - used_names:
        used_names |= callers
    exhausted = {
        argument
        for node in nodes
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", getattr(node.func, "attr", "")) in _EXHAUSTING_FUNCTIONS
        for argument in node.args
    }
    for node in nodes:
        if (
            isinstance(node, ast.GeneratorExp)
            and node not in exhausted
            and _get_names(node) & used_names
        ):
            return (
                f"The script was not run. Line {node.lineno} calls a function with effects in a "
                "generator expression, which the sandbox evaluates in full. Use a for loop."
            )
    return ""


def _find_function_bindings(nodes: list[ast.AST]) -> Iterator[tuple[str, set[str]]]:
    """Yield each name that may refer to a function, and the names that it may call."""
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            yield node.name, _get_names(node)
        elif isinstance(node, ast.Assign):
            # `receipt = pay()` binds a result, and `f = pay` or `f = lambda: pay()` a function.
            functions = (
                each
                for each in ast.walk(node.value)
                if isinstance(each, ast.Lambda | ast.Name) and each not in called
            )
            callees = {name for each in functions for name in _get_names(each)}
            yield from ((name, callees) for each in node.targets for name in _get_names(each))


def _get_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
