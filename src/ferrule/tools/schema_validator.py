"""Validate arguments against a hand-written JSON Schema, with jsonschema-rs.

`is_valid` takes linear time. `iter_errors` reports every branch of every union, which is
exponential in the depth of a recursive value, so the coercer locates the errors in those.
"""

from functools import cached_property
from typing import Any, NoReturn

lazy import jsonschema_rs

from ferrule.errors import ToolDefinitionError
from ferrule.tools.coercion import Coercer, Problem, truncate_middle
from ferrule.tools.normalization import normalize_schema
from ferrule.tools.schema_graph import SchemaGraph, SchemaNode
from ferrule.tools.schemas import Schema, inline_refs, walk_schema

# The keywords that constrain a value without applying a subschema.
_CONSTRAINT_KEYWORDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("minProperties", "maxProperties", "dependentRequired"),
}


class JSONSchemaValidator:
    """The validator of one tool. The constructor raises `ToolDefinitionError` for a bad schema."""

    def __init__(self, tool_name: str, schema: Schema) -> None:
        self._schema = normalize_schema(schema)
        self._constraint_validators: dict[SchemaNode, Any] = {}
        try:
            self._validator = _compile_schema(self._schema)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            reason = str(error).partition("\n")[0]
            location = _locate_schema_error(error, self._schema)
            raise ToolDefinitionError(
                f"the JSON Schema of {tool_name} is not valid{location}: {reason}"
            ) from None

    def validate_arguments(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        """Return a coerced copy of `args` and its problems."""
        values, problems = Coercer(self._graph, allow_branch_keys=True).coerce_arguments(args)
        try:
            if problems or not self.is_valid(values):
                return values, self._find_problems(args) or problems or self._list_errors(values)
        except ValueError as error:
            return values, [*problems, ((), f"are not JSON: {error}")]
        return values, []

    def is_valid(self, values: dict[str, Any]) -> bool:
        return bool(self._validator.is_valid(values))

    def find_invalid_keys(self, values: dict[str, Any]) -> set[str | int]:
        errors = self._validator.iter_errors(values)
        return {error.instance_path[0] for error in errors if error.instance_path}

    @cached_property
    def _graph(self) -> SchemaGraph:
        return SchemaGraph(self._schema)

    def _find_problems(self, args: dict[str, Any]) -> list[Problem]:
        check = self._check_constraints
        coercer = Coercer(self._graph, allow_branch_keys=True, check_constraints=check)
        return coercer.coerce_arguments(args)[1]

    def _check_constraints(self, value: Any, node: SchemaNode) -> str | None:
        if node not in self._constraint_validators:
            constraints = [
                {key: part[key]}
                for part in node.parts
                for key in part
                if key in _CONSTRAINT_KEYWORDS
            ]
            self._constraint_validators[node] = constraints and _compile_schema(
                {"allOf": constraints}
            )
        validator = self._constraint_validators[node]
        return next(map(_format_error, validator.iter_errors(value)), None) if validator else None

    def _list_errors(self, values: dict[str, Any]) -> list[Problem]:
        """Report a violation of a keyword that the coercer ignores, such as `not` or `if`."""
        nodes = walk_schema(inline_refs(self._schema))
        if any("$ref" in node or "$dynamicRef" in node for node in nodes):
            return [((), "violate a rule of the schema, such as oneOf, not, if or contains")]
        errors = self._validator.iter_errors(values)
        return [(tuple(error.instance_path), _format_error(error)) for error in errors]


def _compile_schema(schema: Schema) -> Any:
    return jsonschema_rs.Draft202012Validator(
        schema, retriever=_reject_external_reference, validate_formats=False
    )


def _reject_external_reference(uri: str) -> NoReturn:
    raise ValueError("a $ref may only point into the schema itself")


def _format_error(error: Any) -> str:
    return f"failed a check: {truncate_middle(error.message, 200)}"


def _locate_schema_error(error: Exception, schema: Schema) -> str:
    """Return " at PATH" for the keyword that `error` is about, or "" if it is unknown."""
    path = getattr(error, "instance_path", None) or _find_reference(str(error), schema)
    return f" at {'.'.join(map(str, path))}" if path else ""


def _find_reference(message: str, value: Any) -> list[str | int]:
    """Return the path to the first `$ref` in `value` whose target `message` quotes."""
    children = enumerate(value) if isinstance(value, list) else value.items()
    for key, child in children:
        if key == "$ref" and isinstance(child, str) and f"{child.strip('#') or '#'}'" in message:
            return [key]
        if isinstance(child, dict | list) and (path := _find_reference(message, child)):
            return [key, *path]
    return []
