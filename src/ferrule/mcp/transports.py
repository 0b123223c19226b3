"""Open the SDK's stdio and streamable HTTP transports."""

import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from ferrule.mcp.settings import ConnectionSettings

_MAX_EVENT_BYTES = 256 << 20
_MAX_LOG_LINE_LENGTH = 100_000

# Without a handler, each non-JSON line that a server prints would appear as a traceback.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())


@asynccontextmanager
async def open_http_transport(
    settings: ConnectionSettings, on_response: Callable[[httpx2.Response], None]
) -> AsyncIterator[Any]:
    async def handle_response(response: httpx2.Response) -> None:
        on_response(response)

    async with (
        httpx2.AsyncClient(
            headers=settings.headers,
            timeout=httpx2.Timeout(None, connect=settings.start_timeout),
            event_hooks={"response": [handle_response]},
        ) as http_client,
        streamable_http_client(
            settings.url,
            http_client=http_client,
            max_sse_event_size=_MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def open_stdio_transport(
    settings: ConnectionSettings, on_stderr: Callable[[str], None], on_exit: Callable[[], None]
) -> AsyncIterator[Any]:
    """Start the server process. `on_stderr` and `on_exit` are called on a reader thread."""

    def read_stderr() -> None:
        with open(read_descriptor, errors="replace") as stream:
            while line := stream.readline(_MAX_LOG_LINE_LENGTH):
                on_stderr(line)
        on_exit()

    command = settings.command
    # On Windows the SDK's job object replaces the watchdog. A frozen program has no interpreter.
    if os.name == "posix" and not getattr(sys, "frozen", False):
        watchdog = str(Path(__file__).with_name("watchdog.py"))
        command = [sys.executable, "-I", "-S", watchdog, str(os.getpid()), *command]
    parameters = StdioServerParameters(
        command=command[0], args=command[1:], env=settings.env, cwd=settings.cwd
    )
    read_descriptor, write_descriptor = os.pipe()
    reader = threading.Thread(target=read_stderr, daemon=True)
    reader.start()
    try:
        with open(write_descriptor, "w") as stderr:
            async with stdio_client(parameters, stderr) as streams:
                stderr.close()
                yield streams
    finally:
        reader.join(1)
