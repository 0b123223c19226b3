"""Parse structured output. The type is offered as a tool, so it works in every dialect."""

from contextlib import suppress
from typing import Any

from ferrule.dialects import parse_json_response
from ferrule.errors import ArgumentError
from ferrule.messages import Message
from ferrule.tools import AnyTool


def parse_output(output_tool: AnyTool, message: Message) -> Any:
    """Return the value in the first call or the text of `message`, or raise `ArgumentError`."""
    if message.tool_calls:
        return output_tool.call(output_tool.validate(message.tool_calls[0].args))
    values: list[Any] = [message.content.strip()]
    with suppress(ValueError):
        values.insert(0, parse_json_response(message.content, output_tool))
    candidates = [value for value in values if isinstance(value, dict)]
    if list(output_tool.args) == ["value"]:
        candidates += [{"value": value} for value in values]
    first_error = ""
    for args in candidates:
        try:
            return output_tool.call(output_tool.validate(args))
        except ArgumentError as error:
            first_error = first_error or str(error)
    raise ArgumentError(first_error or f"Give the final answer by calling {output_tool.signature}.")
