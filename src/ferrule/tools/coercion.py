"""Coerce a model's arguments to a JSON Schema, using only lossless conversions.

Coercion copies the arguments and checks their structure: types, choices, and missing and unknown
keys. Pydantic or jsonschema-rs then checks bounds, patterns and users' validators.
A number never becomes a string: 501 may have been "00501", and 3.1 may have been "3.10".
"""

from collections.abc import Callable, Container
from copy import copy
from math import isfinite
from typing import Any, NamedTuple

from ferrule.tools.schema_graph import SchemaGraph, SchemaNode
from ferrule.tools.schemas import (
    ALIASES,
    DECIMAL,
    JSON_TYPE_NAMES,
    LENIENT,
    format_type,
    format_value,
)
from ferrule.tools.string_coercion import FloatLiteral, parse_string_value

Path = tuple[str | int, ...]
Problem = tuple[Path, str]

MAX_DEPTH = 100
_MAX_NESTED_UNIONS = 2000  # for one value; unions that share definitions multiply their branches
_MAX_REPORTED_PROBLEMS = 20
_MAX_SAFE_INTEGER = 2**53
_JSON_TYPES = JSON_TYPE_NAMES | {FloatLiteral: "number"}
_INVALID = sentinel("_INVALID")


class _BranchResult(NamedTuple):
    value: Any
    problems: list[Problem]
    conversion_count: int


class Coercer:
    """Coerces the arguments of one call, in time linear in their size.

    Args:
        float_parameters: The parameters in which a `number` must become a Python float.
        allow_branch_keys: Accept a key that only another branch of a union declares. Pydantic
            would discard its value, so this is for hand-written schemas only.
        check_constraints: Returns the error text for a value that violates its node's bounds.
    """

    def __init__(
        self,
        graph: SchemaGraph,
        *,
        float_parameters: Container[str | int] = (),
        allow_branch_keys: bool = False,
        check_constraints: Callable[[Any, SchemaNode], str | None] | None = None,
    ) -> None:
        self._graph = graph
        self._float_parameters = float_parameters
        self._allow_branch_keys = allow_branch_keys
        self._check_constraints = check_constraints
        self._problems: list[Problem] = []
        self._conversion_count = 0
        self._union_results: dict[tuple[Path, SchemaNode, int], _BranchResult] = {}
        self._nested_union_count = 0
        self.non_json_parameters: set[str | int] = set()
        """The parameters that contain Python objects, which a program may pass to `invoke`."""

    def coerce_arguments(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        """Return a coerced copy of `args`, which shares no container with it, and the problems."""
        try:
            return self._coerce_value(args, self._graph.root, ()), self._problems
        except RecursionError:
            return {}, [((), f"are nested more than {MAX_DEPTH} levels deep")]

    def _coerce_value(
        self, value: Any, node: SchemaNode, path: Path, union: SchemaNode | None = None
    ) -> Any:
        """Coerce `value`. `union` is the outermost union of which `node` is a branch."""
        json_type = _JSON_TYPES.get(type(value))
        if json_type is None:
            self.non_json_parameters.update(path[:1])
            return _copy_containers(value)
        if node.is_union:
            return self._coerce_union(value, node, path, union or node)
        if json_type == "number":
            if DECIMAL in node.keywords and isfinite(value):
                return _preserve_digits(value)
            value = float(value)
        result = value
        if node.json_type and node.json_type != json_type:
            result = self._convert_type(value, node.json_type, path)
        if node.choices is not None:
            result = self._match_choice(value if result is _INVALID else result, node.choices)
        if result is _INVALID or _is_misread_by_pydantic(result, node):
            self._reject_value(value, node, path)
            is_container = json_type in ("array", "object")
            return (
                self._coerce_value(value, self._graph.unconstrained, path)
                if is_container
                else value
            )
        if type(result) is dict:
            result = self._coerce_object(result, node, path, union)
        elif type(result) is list:
            result = self._coerce_array(result, node, path)
        if self._check_constraints and (text := self._check_constraints(result, node)):
            self._problems.append((path, text))
        return result

    def _reject_value(self, value: Any, node: SchemaNode, path: Path) -> None:
        if LENIENT in node.keywords and not isinstance(value, bool | float | None):
            self._conversion_count += 1
            return
        expected = format_type(node.keywords, self._graph.schema, 1)
        hint = " (write it in quotes)" * (expected == "string" and type(value) in (int, float))
        self._problems.append((path, f"must be {expected}, not {format_value(value)}{hint}"))

    def _convert_type(self, value: Any, expected_type: str, path: Path) -> Any:
        needs_float = expected_type == "number" and bool(path) and path[0] in self._float_parameters
        if type(value) is int and expected_type == "number" and not needs_float:
            return value
        self._conversion_count += 1
        try:
            if type(value) is str:
                value = parse_string_value(value.strip(), expected_type)
            if type(value) is int and expected_type == "number":
                is_exact = float(value) == value or len(str(value).strip("-0")) <= 15
                return value if not needs_float else float(value) if is_exact else _INVALID
        except ValueError, OverflowError:
            return _INVALID
        if type(value) is float and expected_type == "integer":
            return int(value) if value.is_integer() and abs(value) < _MAX_SAFE_INTEGER else _INVALID
        if type(value) is int and expected_type == "boolean" and value in (0, 1):
            return bool(value)
        return value if JSON_TYPE_NAMES.get(type(value)) == expected_type else _INVALID

    def _match_choice(self, value: Any, choices: list[Any]) -> Any:
        if type(value) is str and value in choices:
            return value
        for choice in choices:
            if choice == value and (type(choice) is bool) == (type(value) is bool):
                return value
        self._conversion_count += 1
        text = format_value(value).strip('"')
        for choice in choices:  # 2 for "2" or the reverse, which the choices make unambiguous
            if {type(choice), type(value)} == {int, str} and text == format_value(choice).strip(
                '"'
            ):
                return choice
        return _INVALID

    def _coerce_array(self, items: list[Any], node: SchemaNode, path: Path) -> list[Any]:
        if len(path) > MAX_DEPTH:
            raise RecursionError
        prefix, rest = node.prefix_items, node.items
        if not prefix and all(type(item) is rest.exact_type for item in items):
            return items.copy()
        return [
            self._coerce_value(item, prefix[index] if index < len(prefix) else rest, (*path, index))
            for index, item in enumerate(items)
        ]

    def _coerce_object(
        self, members: dict[str, Any], node: SchemaNode, path: Path, union: SchemaNode | None
    ) -> dict[str, Any]:
        if len(path) > MAX_DEPTH:
            raise RecursionError
        problems, properties, result = self._problems, node.properties, {}
        for key, value in members.items():
            child = properties.get(key)
            if child and type(value) is child.exact_type:
                result[key] = value
                continue
            if child is None:
                if type(key) is not str:
                    self.non_json_parameters.update(path[:1])
                declared_key = node.keywords.get(ALIASES, {}).get(key, key)
                key = key if declared_key in members or declared_key in result else declared_key
                child = properties.get(key)
            is_declared = key in properties
            if not is_declared:
                child = node.get_additional_property(str(key), is_root=not path)
                if child is None and (child := self._get_branch_property(key, node, union)):
                    is_declared = True
            if child is None:
                problems.append(((*path, key), f"is not a {'field' if path else 'parameter'}"))
                continue
            problem_count = len(problems)
            result[key] = self._coerce_value(value, child, (*path, key))
            # In strict mode, providers send null for each property that the model omits.
            is_invalid_null = value is None and len(problems) > problem_count
            if is_invalid_null and is_declared and key not in node.required:
                del result[key], problems[problem_count:]
                self._conversion_count += 1
        for key in node.required:
            if key not in result:
                problems.append(((*path, key), "is required"))
        return result

    def _get_branch_property(
        self, key: str, node: SchemaNode, union: SchemaNode | None
    ) -> SchemaNode | None:
        if not (union and self._allow_branch_keys) or "additionalProperties" in node.keywords:
            return None
        self._conversion_count += 1  # so that a branch that declares the key is preferred
        return union.branch_properties.get(key)

    def _coerce_union(self, value: Any, node: SchemaNode, path: Path, union: SchemaNode) -> Any:
        # Memoized, or a recursive union would coerce each subtree once per branch above it.
        key = (path, node, id(value))
        if node is not union:
            self._nested_union_count += 1
            if self._nested_union_count > _MAX_NESTED_UNIONS:
                self._reject_value(value, node, path)
                return value
            result = self._select_branch(value, node, path, union)
        elif key in self._union_results:
            result = self._union_results[key]
        else:
            outer_count, self._nested_union_count = self._nested_union_count, 0
            result = self._select_branch(value, node, path, union)
            self._nested_union_count = outer_count
            if type(value) in (dict, list):
                self._union_results[key] = result
        self._problems += result.problems
        self._conversion_count += result.conversion_count
        return result.value

    def _select_branch(
        self, value: Any, node: SchemaNode, path: Path, union: SchemaNode
    ) -> _BranchResult:
        """Return the result with the fewest problems, and then the fewest conversions."""
        outer_problems, outer_count = self._problems, self._conversion_count
        candidates = [branch for branch in node.branches if not _has_wrong_tag(value, branch)]
        results: list[_BranchResult] = []
        for branch in candidates or node.branches or [self._graph.unconstrained]:
            self._problems, self._conversion_count = [], 0
            coerced = self._coerce_value(value, branch, path, union)
            results.append(_BranchResult(coerced, self._problems, self._conversion_count))
            if not self._problems and not self._conversion_count:
                break

        def has_wrong_type(result: _BranchResult) -> bool:
            return any(at == path and text.startswith("must be") for at, text in result.problems)

        best = min(results, key=lambda r: (has_wrong_type(r), len(r.problems), r.conversion_count))
        # If no tag matches, one branch's problems would hide the tags of the others.
        if best.problems and (has_wrong_type(best) or not candidates):
            self._problems, self._conversion_count = [], best.conversion_count
            self._reject_value(value, node, path)
            best = _BranchResult(best.value, self._problems, self._conversion_count)
        self._problems, self._conversion_count = outer_problems, outer_count
        return best


def format_problems(problems: list[Problem]) -> str:
    """Join `problems` into one sentence of bounded length, with one clause per path."""
    text_by_path: dict[Path, str] = {}
    for path, text in problems:
        if not any(path[:end] in text_by_path for end in range(1, len(path))):
            text_by_path.setdefault(path, text)
    clauses = []
    for path, text in list(text_by_path.items())[:_MAX_REPORTED_PROBLEMS]:
        location = "".join(f"[{key}]" if type(key) is int else f".{key}" for key in path)
        subject = (
            repr(truncate_middle(location.removeprefix("."), 100)) if path else "the arguments"
        )
        clauses.append(f"{subject} {text[:400].rstrip('.')}")
    if len(text_by_path) > _MAX_REPORTED_PROBLEMS:
        clauses.append(f"{len(text_by_path) - _MAX_REPORTED_PROBLEMS} more are wrong")
    return "; ".join(clauses)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` but keep its end, which names the invalid field or the violated rule."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 3]} ... {text[-(max_length * 2 // 3) :]}"


def _has_wrong_tag(value: Any, node: SchemaNode) -> bool:
    return (
        type(value) is dict
        and LENIENT not in node.keywords
        and any(
            type(value.get(key)) is str
            and value[key] not in (tag.choices or ())
            and LENIENT not in tag.keywords
            for key, tag in node.tags.items()
        )
    )


def _preserve_digits(number: float) -> float | str:
    """Return `number` in a form from which Pydantic builds a Decimal with the same digits."""
    text = number.text if isinstance(number, FloatLiteral) else repr(number)
    is_altered = text != repr(number) or "e" in text or text.endswith(".0")
    return text if is_altered else float(number)


def _is_misread_by_pydantic(value: Any, node: SchemaNode) -> bool:
    """Return whether Pydantic would accept `value` with a meaning that the model did not intend."""
    if type(value) is float:
        return not isfinite(value)
    # "20250101" would be parsed as a Unix timestamp.
    return (
        type(value) is str
        and node.keywords.get("format") in ("date", "date-time")
        and value.strip("+-").replace(".", "").isdigit()
    )


def _copy_containers(value: Any) -> Any:
    """Copy the built-in containers in a non-JSON value. Other objects keep their identity."""
    if type(value) is tuple:
        return tuple(map(_copy_containers, value))
    if not isinstance(value, dict | list | set | bytearray):
        return value
    result = copy(value)
    if isinstance(result, dict):
        for key, item in list(result.items()):
            result[key] = _copy_containers(item)
    elif isinstance(result, list):
        result[:] = map(_copy_containers, result)
    return result
