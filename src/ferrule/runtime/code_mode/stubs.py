"""Describe tools to the model as typed Python functions."""

import builtins
import keyword
import re
from annotationlib import get_annotations
from collections.abc import Iterable
from typing import Any

lazy from pydantic import TypeAdapter

from ferrule.runtime.code_mode.script import MAX_CALLS, MAX_SECONDS, PARALLEL_FUNCTION_NAME
from ferrule.tools import AnyTool
from ferrule.tools.callables import unwrap
from ferrule.tools.hints import build_json_type_schema
from ferrule.tools.schemas import resolve_ref

_INSTRUCTIONS = f"""\
Run a Python script that calls the functions below. Use it to make many calls or to compute over \
their results in one step. You read only what it prints and its last expression.
Call functions with keyword arguments and without await. They return JSON data (dicts, not \
objects), and raise RuntimeError if they fail.
The sandbox is Monty, a subset of Python 3 with json, re, math, decimal, statistics, datetime, \
random, csv, collections and itertools. It has no files, network, packages, yield, del or custom \
exception classes, and generator expressions are evaluated in full. \
Do not call these functions from map() or a sort key. Variables do not persist between scripts. \
The clock is frozen in UTC. Limits: {MAX_SECONDS} seconds and {MAX_CALLS} calls."""
_PARALLEL_STUB = f'''\
def {PARALLEL_FUNCTION_NAME}(calls: list[tuple[str, dict]]) -> list:
    """Take (function name, arguments) pairs. Read-only calls run concurrently."""'''
_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}
_MAX_TYPE_DEPTH = 8


def assign_function_names(tools: Iterable[AnyTool]) -> dict[str, str]:
    """Return the name of each tool by a unique Python identifier, its own if that is valid."""
    tools = list(tools)
    reserved = {*dir(builtins), *keyword.kwlist, PARALLEL_FUNCTION_NAME}
    names = {t.name: t.name for t in tools if t.name.isidentifier() and t.name not in reserved}
    for tool in tools:
        if tool.name not in names:
            identifier = re.sub(r"\W|^(?=\d)", "_", tool.wire_name)
            while identifier in names or identifier in reserved:
                identifier += "_tool"
            names[identifier] = tool.name
    return names


def build_description(tools: Iterable[AnyTool], tool_names: dict[str, str]) -> str:
    """Return the description of `run_python`, with a stub for each of `tools` in `tool_names`."""
    function_names = {name: function_name for function_name, name in tool_names.items()}
    renderer = _StubRenderer()
    stubs = [
        renderer.render_function(function_names[tool.name], tool)
        for tool in tools
        if tool.name in function_names
    ]
    code = "\n".join([*renderer.classes.values(), *stubs, _PARALLEL_STUB])
    return f"{_INSTRUCTIONS}\n```python\n{code}\n```"


class _StubRenderer:
    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        """The source of each `TypedDict` by name."""
        self._class_names: dict[str, str] = {}

    def render_function(self, name: str, tool: AnyTool) -> str:
        schema = tool.parameters
        parameters, other_keys = [], []
        for key, property in tool.args.items():
            annotation = self._render_type(property, schema, key)
            if not key.isidentifier() or keyword.iskeyword(key):
                other_keys.append(f"{key!r}: {annotation}")
            elif key in schema.get("required", ()):
                parameters.append(f"{key}: {annotation}")
            else:
                parameters.append(f"{key}: {annotation} = ...")
        parameters = ["*", *parameters] * bool(parameters) + ["**kwargs"] * bool(other_keys)
        returned = build_return_schema(tool)
        return_type = self._render_type(returned, returned, f"{name}_result")
        summary = tool.description.strip().partition("\n")[0][:200].replace('"""', "'''")
        if other_keys:
            summary += f" kwargs: {{{', '.join(other_keys)}}}"
        body = f'\n    """{summary}"""' if summary else " ..."
        return f"def {name}({', '.join(parameters)}) -> {return_type}:{body}"

    def _render_type(self, schema: Any, root: Any, name: str, depth: int = 0) -> str:
        def render(child: Any) -> str:
            return self._render_type(child, root, name, depth + 1)

        if not isinstance(schema, dict) or depth > _MAX_TYPE_DEPTH:
            return "Any"
        if "$ref" in schema:
            return render(resolve_ref(schema["$ref"], root))
        if "enum" in schema or "const" in schema:
            return f"Literal[{', '.join(map(repr, schema.get('enum') or [schema.get('const')]))}]"
        kind = schema.get("type")
        options = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            options = [schema | {"type": each} for each in kind]
        if options:
            return " | ".join(dict.fromkeys(map(render, options)))
        if kind == "array":
            return f"list[{render(schema.get('items'))}]"
        if schema.get("properties"):
            return self._render_class(schema, root, schema.get("title") or name, depth)
        if kind == "object":
            return f"dict[str, {render(schema.get('additionalProperties'))}]"
        return _PYTHON_TYPES.get(str(kind), "Any")

    def _render_class(self, schema: dict[str, Any], root: Any, title: str, depth: int) -> str:
        identity = repr(schema)
        if identity in self._class_names:
            return self._class_names[identity]
        name = "".join(word[:1].upper() + word[1:] for word in re.findall(r"[^\W_]+", title))
        while not name.isidentifier() or name in self._class_names.values():
            name = f"_{name}"
        self._class_names[identity] = name  # Before the fields, which may refer to it.
        fields = []
        for key, property in schema["properties"].items():
            annotation = self._render_type(property, root, key, depth + 1)
            is_present = key in schema.get("required", ())
            fields.append(f"{key!r}: {annotation if is_present else f'NotRequired[{annotation}]'}")
        self.classes[name] = f"{name} = TypedDict({name!r}, {{{', '.join(fields)}}})"
        return name


def build_return_schema(tool: AnyTool) -> dict[str, Any]:
    """Return the JSON Schema of the tool's result, or {} if it declares none."""
    if tool.output_schema:
        return tool.output_schema
    try:
        annotation = get_annotations(unwrap(tool.fn)[-1], eval_str=True)["return"]
        return build_json_type_schema(annotation) or TypeAdapter(annotation).json_schema(
            mode="serialization", by_alias=False
        )
    except Exception:  # Evaluating an annotation runs arbitrary code, and it need not be JSON.
        return {}
