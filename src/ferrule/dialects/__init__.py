"""How tools are offered to a model, and how its response is parsed. Nothing here does I/O.

The text dialects and the markup parsers load on first use, so a native run with well-formed
responses imports neither.
"""

from collections.abc import Iterable
from typing import Any
lazy from zlib import crc32

from ferrule.dialects.arguments import parse_streamed_call, resolve_numbers
from ferrule.dialects.native import NATIVE, Dialect
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.errors import UsageError
from ferrule.messages import ToolCall
from ferrule.providers.backend import RawResponse
from ferrule.tools import AnyTool, Toolset
lazy from ferrule.dialects.constrained import CONSTRAINED
lazy from ferrule.dialects.json_action import JSON
lazy from ferrule.dialects.json_parser import find_json_value
lazy from ferrule.dialects.react import REACT
lazy from ferrule.dialects.scanner import Scanner
lazy from ferrule.dialects.stream_filter import StreamFilter

__all__ = [
    "Dialect",
    "ParsedResponse",
    "StreamFilter",
    "extract_calls",
    "get_dialect",
    "parse_json_response",
    "parse_streamed_call",
]


def get_dialect(name: str) -> Dialect:
    """Return the dialect `native`, `react`, `json` or `constrained`."""
    match name:
        case "native":
            return NATIVE
        case "react":
            return REACT
        case "json":
            return JSON
        case "constrained":
            return CONSTRAINED
    raise UsageError(
        f"unknown dialect {name!r}. Use 'auto', 'native', 'react', 'json' or 'constrained'."
    )


def extract_calls(text: str, tools: Iterable[Any]) -> list[ToolCall]:
    """Return the complete calls that `text` contains in a model's own markup, in order.

    `tools` is as for `bind_tools`; their schemas type the values that markup leaves untyped.
    Calls that are truncated, quoted as code or only drafted in reasoning are omitted.
    """
    toolset = tools if isinstance(tools, Toolset) else Toolset(tools)
    parsed = ParsedResponse()
    Scanner(toolset).parse_response(RawResponse(text), parsed)
    calls = [call for call in parsed.calls if not call.problem]
    checksum = crc32(text.encode(errors="replace"))
    for index, call in enumerate(calls):
        call.id = f"call_{checksum:08x}_{index}"
    return calls


def parse_json_response(text: str, tool: AnyTool | None = None) -> Any:
    """Parse the one JSON value in `text`, which may be in a fence or a sentence.

    If the value is meant as the arguments of `tool`, or as its only argument `value`, numbers
    for `Decimal` parameters keep their digits. Raises `ValueError` unless there is one value.
    """
    value = find_json_value(text)
    if tool and list(tool.args) == ["value"] and not (isinstance(value, dict) and "value" in value):
        return resolve_numbers({"value": value}, tool)["value"]
    return resolve_numbers(value, tool)
