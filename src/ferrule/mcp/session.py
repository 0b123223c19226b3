"""The state of one server that outlives a connection: its tool list and that list's version."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from mcp import Client

from ferrule.errors import ToolError
from ferrule.mcp.connection import Connection, Request
from ferrule.mcp.results import convert_result
from ferrule.mcp.settings import ConnectionSettings
from ferrule.mcp.tool_list import ListedTool, fetch_tool_list

logger = logging.getLogger("ferrule.mcp")


class ReconnectingSession:
    """Sends requests on the current connection, and opens another when that one has ended."""

    def __init__(self, settings: ConnectionSettings) -> None:
        self.tools_version = 0
        self._settings = settings
        self._tool_list: Future[list[ListedTool]] | None = None
        self._last_tools: list[ListedTool] | None = None
        self._connections: list[Connection] = []  # The last is current; the others are draining.
        self._lock = threading.RLock()

    def close(self) -> None:
        for connection in list(self._connections):
            connection.close()

    def request_tools(self) -> Future[list[ListedTool]]:
        """Return the cached tool list, or start to fetch it."""
        with self._lock:
            if self._tool_list is None:
                timeout = self._settings.start_timeout
                self._tool_list = self._submit(lambda client, _: fetch_tool_list(client), timeout)
            return self._tool_list

    def get_tools(self) -> list[ListedTool]:
        """Wait for the tool list. If a refresh fails, return the previous list."""
        try:
            self._last_tools = self.request_tools().result()
        except BaseException as error:
            self._invalidate_tools()
            if self._last_tools is None:
                self.close()
                raise
            if not isinstance(error, ToolError):
                raise
            logger.warning("Keeping the previous tool list: %s", error)
        return self._last_tools

    async def call_tool(
        self,
        name: str,
        arguments: dict[str, Any],
        timeout: float | None,
        on_progress: Callable[[str], None] | None,
    ) -> Any:
        """Return the tool's result. `on_progress` is called on the caller's event loop."""
        loop = asyncio.get_running_loop()

        async def send_call(client: Client, restart_timeout: Callable[[], None]) -> Any:
            async def handle_progress(
                progress: float, total: float | None, message: str | None
            ) -> None:
                restart_timeout()
                if on_progress:
                    count = f"{progress:.12g}" + (f" of {total:.12g}" if total else "")
                    loop.call_soon_threadsafe(on_progress, message or count)

            return await client.call_tool(name, arguments, progress_callback=handle_progress)

        return convert_result(await asyncio.wrap_future(self._submit(send_call, timeout)))

    def _submit[T](self, request: Request[T], timeout: float | None) -> Future[T]:
        with self._lock:
            if self._connections:
                if future := self._connections[-1].submit(request, timeout):
                    return future
                self._invalidate_tools()  # A restarted server may have other tools.
            connection = Connection(self._settings, self._invalidate_tools)
            self._connections = [*filter(Connection.is_running, self._connections), connection]
            return connection.start(request, timeout)

    def _invalidate_tools(self) -> None:
        with self._lock:
            self._tool_list = None
            self.tools_version += 1
