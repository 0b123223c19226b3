"""Fetch a server's tool list, without the tools that cannot be called."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from anyio.abc import ObjectReceiveStream
from mcp import Client, MCPError, types

from ferrule.errors import ToolDefinitionError, ToolError
from ferrule.tools import Context
from ferrule.tools.parameters import SchemaParameters

_MAX_PAGES = 2_000
_MAX_TOOLS = 50_000

logger = logging.getLogger("ferrule.mcp")


@dataclass(slots=True)
class ListedTool:
    name: str
    description: str
    parameters: RemoteParameters
    hints: types.ToolAnnotations | None
    output_schema: dict[str, Any] | None


class RemoteParameters(SchemaParameters):
    """Passes the context positionally, so that any name remains available to the server."""

    takes_context = True
    uses_deps = False  # The context only reports progress.

    def call(
        self, fn: Callable[..., Any], values: dict[str, Any], context: Context[Any] | None
    ) -> Any:
        return fn(context, **values)


async def fetch_tool_list(client: Client) -> list[ListedTool]:
    """Return the usable tools of all pages."""
    entries: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while client.server_capabilities.tools is not None:
        # "" is a valid cursor, but some servers use it to mark the last page. Those either
        # reject it or restart the list.
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except MCPError as error:
            if cursors[-1] != "" or type(error) is not MCPError:
                raise
            logger.warning("The tool list ends at an empty cursor (error code %d).", error.code)
            break
        entries |= {entry.name: entry for entry in page.tools}
        is_repeated = page.next_cursor in cursors
        if page.next_cursor is None or (is_repeated and cursors[-1] == ""):
            break
        if is_repeated or len(cursors) >= _MAX_PAGES or len(entries) > _MAX_TOOLS:
            raise ToolError(
                f"has a tool list that does not end within {_MAX_PAGES:,} pages "
                f"and {_MAX_TOOLS:,} tools."
            )
        cursors.append(page.next_cursor)
    return [tool for entry in entries.values() if (tool := _convert_entry(entry))]


@asynccontextmanager
async def filter_tool_lists(transport: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
    """Wrap `transport`, because one malformed tool would fail the SDK's validation of its page.

    Client middleware could do the same, but adds a third to the CPU time of every call.
    """
    async with transport as (read_stream, write_stream):
        yield _ToolListFilter(read_stream), write_stream


class _ToolListFilter(ObjectReceiveStream[Any]):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def receive(self) -> Any:
        item = await self._stream.receive()
        result = getattr(getattr(item, "message", None), "result", None)
        if isinstance(result, dict) and isinstance(result.get("tools"), list):
            result["tools"] = list(filter(None, map(_normalize_entry, result["tools"])))
        return item

    async def aclose(self) -> None:
        await self._stream.aclose()


def _normalize_entry(entry: Any) -> dict[str, Any] | None:
    try:
        if (entry.get("execution") or {}).get("taskSupport") == "required":
            raise ValueError("it requires task-based execution")
        if "model" not in ((entry.get("_meta") or {}).get("ui") or {}).get("visibility", ["model"]):
            raise ValueError("it is visible only to the server's user interface")
        given = {k: v for k, v in (entry.get("inputSchema") or {}).items() if v is not None}
        schema = {"type": "object", "properties": {}, **given}
        fields = {k: entry[k] for k in ("name", "description", "annotations") if entry.get(k)}
        fields["inputSchema"] = schema
        # Not as outputSchema, against which the SDK would reject a result after its effect.
        fields["_meta"] = {"outputSchema": entry.get("outputSchema")}
        if not types.Tool.model_validate(fields).name.strip():
            raise ValueError("its name is blank")
        if schema["type"] != "object":
            raise ValueError("its input schema is not of type object")
    except (ValueError, TypeError, AttributeError) as error:
        _log_skipped_tool(entry.get("name") if isinstance(entry, dict) else None, error)
        return None
    return fields


def _convert_entry(entry: types.Tool) -> ListedTool | None:
    try:
        # A default that the approver never saw could overwrite data on the server.
        parameters = RemoteParameters(entry.name, entry.input_schema, fill_defaults=False)
        parameters.check_schema()
    except (ToolDefinitionError, RecursionError) as error:
        _log_skipped_tool(entry.name, error)
        return None
    output_schema = _unwrap_output_schema((entry.meta or {}).get("outputSchema"))
    description = entry.description or ""
    return ListedTool(entry.name, description, parameters, entry.annotations, output_schema)


def _unwrap_output_schema(schema: Any) -> dict[str, Any] | None:
    """Servers wrap a plain value in an object with one key, which `convert_result` drops."""
    match schema:
        case {"properties": {"result": dict(value), **others}} if not others:
            return None if value.get("type") == "array" else value
    return schema if isinstance(schema, dict) else None


def _log_skipped_tool(name: object, error: Exception) -> None:
    logger.warning("Skipped the MCP tool %r: %.200r", name, str(error))
