"""The tool that a model calls to return structured output."""

from typing import Any

from ferrule.errors import ToolDefinitionError
from ferrule.tools.definition import AnyTool, Tool
from ferrule.tools.function import FunctionParameters
from ferrule.tools.parameters import ClassParameters, Parameters, SchemaParameters, has_fields
from ferrule.tools.schemas import Schema, move_refs

_DEFAULT_NAME = "final_answer"
_SCHEMA_KEYWORDS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_INSTRUCTION = "Call this tool with your final answer."


def create_output_tool(output_type: Any) -> AnyTool:
    """Return a tool whose result is an instance of `output_type`, a type or a JSON Schema.

    The fields of an object type are the parameters. Any other type is one parameter, `value`.
    """

    def final_answer(value: Any) -> Any:
        return value

    fn: Any = final_answer
    parameters: Parameters
    if isinstance(output_type, dict):
        if output_type and not output_type.keys() & _SCHEMA_KEYWORDS:
            raise ToolDefinitionError(
                'a dict as the output type must be a JSON Schema, such as {"type": "object", '
                '"properties": {...}}. Or pass a dataclass or a Pydantic model.'
            )
        if output_type.get("type", "object" if "properties" in output_type else None) == "object":
            fn, parameters = dict, SchemaParameters(_DEFAULT_NAME, output_type)
        else:
            parameters = SchemaParameters(_DEFAULT_NAME, _wrap_in_object(output_type))
        parameters.check_schema()
    elif has_fields(output_type):
        fn, parameters = output_type, ClassParameters(output_type)
    else:
        final_answer.__annotations__ = {"value": output_type}
        parameters = FunctionParameters(final_answer)
    has_name = isinstance(output_type, type) and output_type.__module__ not in (
        "builtins",
        "typing",
    )
    name = output_type.__name__ if has_name else _DEFAULT_NAME
    return Tool(
        fn, parameters, name, f"{_INSTRUCTION} {parameters.description}".strip(), read_only=True
    )


def _wrap_in_object(schema: Schema) -> Schema:
    value = move_refs(schema, "#", "#/properties/value")
    return {"type": "object", "properties": {"value": value}, "required": ["value"]}
