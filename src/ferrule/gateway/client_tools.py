"""The tools that a client declares. Clients resend them with each request, so they are cached."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from ferrule.dialects.exact_numbers import ExactParameters
from ferrule.errors import ArgumentError, UsageError
from ferrule.gateway.cache import SizedCache
from ferrule.messages import ToolCall
from ferrule.providers.json_codec import encode_json
from ferrule.providers.tool_mapping import EncodedToolSet
from ferrule.tools import AnyTool, Tool, Toolset

MAX_TOOL_COUNT = 2048
MAX_TOOLS_BYTES = 4 * 1024 * 1024
_CACHE_BYTES = 8 * 1024 * 1024
_TOOL_OVERHEAD_BYTES = 1024
"""Added for each tool, because even a tiny definition has a validator."""

type ToolParser = Callable[[dict[str, Any]], AnyTool | dict[str, Any]]
"""Converts a definition to a tool, or returns it unchanged if the provider executes it."""


class ClientTools(Struct):
    toolset: Toolset
    field_names: frozenset[str] = frozenset()
    """The fields of the definitions that only the client's protocol has."""
    encodings: dict[Any, EncodedToolSet] = {}
    """The entries of `ModelRequest.cache` that depend only on the tools."""

    def store_encodings(self, request_cache: dict[Any, Any]) -> None:
        self.encodings |= {k: v for k, v in request_cache.items() if type(v) is EncodedToolSet}

    def check_call(self, call: ToolCall, notes: list[str]) -> str:
        """Apply lossless conversions to `call.args`. Return the error text if it stays invalid."""
        if (tool := self.toolset.find(call.name)) is None:
            return self.toolset.describe_unknown_tool(call.name)
        try:
            values = tool.validate(call.args)
        except ArgumentError as error:
            return str(error)
        if repr(values) != repr(call.args):  # Unlike `==`, this distinguishes 1 from True.
            notes.append(f"converted the arguments of {tool.name}")
        call.name, call.args = tool.name, values
        return ""


class ToolCache:
    def __init__(self) -> None:
        self._cache = SizedCache[tuple[ToolParser, bytes], ClientTools](_CACHE_BYTES)

    def load_tools(self, definitions: list[dict[str, Any]], parse_tool: ToolParser) -> ClientTools:
        encoded = encode_json(definitions)
        if tools := self._cache.get((parse_tool, encoded)):
            return tools
        if len(definitions) > MAX_TOOL_COUNT or len(encoded) > MAX_TOOLS_BYTES:
            raise UsageError(
                f"`tools` exceeds the limit of {MAX_TOOL_COUNT:,} tools or {MAX_TOOLS_BYTES:,} "
                "bytes. Send fewer tools."
            )
        toolset = Toolset(map(parse_tool, msgspec.json.decode(encoded)))  # Schemas have no Decimal.
        names = {
            name for tool in toolset for each in tool.protocol_fields.values() for name in each
        }
        # Every call is validated, which is what `strict` requests.
        tools = ClientTools(toolset, frozenset(names - {"strict"}))
        size = len(encoded) + _TOOL_OVERHEAD_BYTES * (len(definitions) + 1)
        self._cache.put((parse_tool, encoded), tools, size)
        return tools


def create_tool(definition: dict[str, Any], schema_key: str, protocol: str) -> AnyTool:
    """Return the tool that a function definition in `protocol` describes."""
    fields = {key: value for key, value in definition.items() if value is not None}
    name, description = fields.pop("name", None), fields.pop("description", None)
    if not (isinstance(name, str) and name.strip()):
        raise UsageError("Each entry of `tools` needs a `name`.")
    schema = fields.pop(schema_key, None) or {"properties": {}}
    if misplaced_keys := fields.keys() & {"parameters", "input_schema", "inputSchema"}:
        raise UsageError(f"Rename `{min(misplaced_keys)}` of the tool {name} to `{schema_key}`.")
    # The client applies its own defaults.
    parameters = ExactParameters(name, schema, fill_defaults=False)
    parameters.check_schema()
    tool: AnyTool = Tool(None, parameters, name, description)
    fields.pop("type", None)
    tool.protocol_fields = {protocol: fields}
    return tool


def create_tool_type_error(tool_type: object) -> UsageError:
    return UsageError(
        f"A tool of type {tool_type!r:.80} has no JSON Schema, so its calls cannot be validated. "
        "Declare it as a function tool."
    )
