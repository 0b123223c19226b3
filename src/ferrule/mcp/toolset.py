"""An MCP server as a toolset."""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit
lazy import asyncio

from ferrule.errors import ToolError, UsageError, require_extra
from ferrule.mcp.settings import ConnectionSettings
from ferrule.tools import AnyTool, Context, Tool
lazy from ferrule.mcp.session import ReconnectingSession
lazy from ferrule.mcp.tool_list import ListedTool


class MCPServer:
    """The tools of a server: a command that uses stdio, or a streamable HTTP URL.

    It connects on first use, and again after the server exits or is closed. `approval` is True,
    a predicate on a call's arguments, or the names of the tools that need it. The server's
    read-only and idempotent hints apply only with `trust_hints`.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] = "",
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str = "",
        headers: Mapping[str, str] | None = None,
        name: str = "",
        prefix: str = "",
        trust_hints: bool = False,
        approval: bool | Callable[..., bool] | Collection[str] = False,
        timeout: float | None = 60,
        start_timeout: float = 60,
    ) -> None:
        command = os.fspath(command)
        if not url and command.startswith(("http://", "https://")):
            command, url = "", command
        if bool(command) == bool(url) or isinstance(args, str):
            raise UsageError('Use MCPServer("command", ["argument", ...]) or MCPServer(url).')
        headers = {key: value.strip() for key, value in (headers or {}).items()}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise UsageError("A value in headers= contains a control or non-ASCII character.")
        self.name = name or urlsplit(url).hostname or os.path.basename(command)
        self._settings = ConnectionSettings(
            self.name,
            [command, *map(str, args)],
            dict(env or {}),
            os.path.abspath(cwd) if cwd else None,
            url,
            headers,
            start_timeout,
        )
        self._prefix = prefix
        self._trust_hints = trust_hints
        self._approval = [approval] if isinstance(approval, str) else approval
        self._approval_names_checked = False
        self._timeout = timeout
        self._other_servers: Sequence[MCPServer] = ()
        self._reserved_names: Collection[str] = ()
        self._session: ReconnectingSession | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"

    def __iter__(self) -> Iterator[AnyTool]:
        for server in (self, *self._other_servers):  # Start the servers concurrently.
            server._get_session().request_tools()
        try:
            entries = self._get_session().get_tools()
        except ToolError as error:
            raise UsageError(f"cannot list tools: {error}") from None
        self._check_approval_names(entries)
        reserved_names = set(self._reserved_names)
        for server in self._other_servers:
            with suppress(ToolError):  # It is reported when that server is iterated.
                reserved_names.update(
                    e.name for e in server._get_session().request_tools().result()
                )
        return iter([self._create_tool(entry, entry.name in reserved_names) for entry in entries])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(iter, self)  # Constructing an Agent then does not block.
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)

    @property
    def tools_version(self) -> int:
        """A counter that increases whenever the tool list may have changed."""
        return self._session.tools_version if self._session else 0

    def close(self) -> None:
        """End the session, and wait until the server's processes have exited."""
        if self._session:
            self._session.close()

    def reserve_names(self, servers: Sequence[MCPServer], names: Collection[str] = ()) -> None:
        """Add this server's name as a prefix to tools named in `names` or on other `servers`."""
        self._other_servers = [server for server in servers if server is not self]
        self._reserved_names = names

    def _get_session(self) -> ReconnectingSession:
        with self._lock:
            if self._session is None:
                with require_extra("mcp", "MCP"):
                    self._session = ReconnectingSession(self._settings)
                weakref.finalize(self, self._session.close)
            return self._session

    def _check_approval_names(self, entries: list[ListedTool]) -> None:
        """Report a misspelt name. Only the first list is checked: tools may be removed later."""
        if isinstance(self._approval, Collection) and not self._approval_names_checked:
            names = {entry.name for entry in entries}
            if unknown_names := set(self._approval) - names:
                raise UsageError(
                    f"approval= names {sorted(unknown_names)}, but {self!r} has {sorted(names)}."
                )
            self._approval_names_checked = True

    def _create_tool(self, entry: ListedTool, has_name_conflict: bool) -> AnyTool:
        async def call_tool(context: Context[Any] | None = None, /, **arguments: Any) -> Any:
            on_progress = context.report_progress if context else None
            session = self._get_session()
            return await session.call_tool(entry.name, arguments, self._timeout, on_progress)

        hints = entry.hints if self._trust_hints else None
        approval = self._approval
        tool = Tool(
            call_tool,
            entry.parameters,
            (f"{self.name}_" if has_name_conflict else self._prefix) + entry.name,
            description=entry.description,
            read_only=bool(hints and hints.read_only_hint),
            idempotent=bool(hints and hints.idempotent_hint),
            approval=entry.name in approval if isinstance(approval, Collection) else approval,
        )
        tool.output_schema = entry.output_schema
        return tool
