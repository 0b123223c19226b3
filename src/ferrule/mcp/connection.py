"""One session with a server, on a dedicated thread so that all threads and loops can share it.

Each request is sent at most once. A connection that has ended is replaced, never reopened.
"""

import asyncio
import logging
import math
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError

from ferrule.errors import ToolError, UnknownOutcomeError
from ferrule.mcp.failures import HTTPExchange, classify_failure, describe_exception
from ferrule.mcp.settings import ConnectionSettings
from ferrule.mcp.tool_list import filter_tool_lists
from ferrule.mcp.transports import open_http_transport, open_stdio_transport

type Request[T] = Callable[[Client, Callable[[], None]], Awaitable[T]]
"""Receives the client and a function that restarts the request's timeout."""

_MAX_EXTENDED_SECONDS = 3600  # Progress notifications extend a request up to this duration.
_SUBSCRIBE_SECONDS = 2
_RESUBSCRIBE_SECONDS = 5
_STDERR_TAIL_LENGTH = 600

logger = logging.getLogger("ferrule.mcp")
# The SDK performs a request's HTTP exchange in the context of the task that sent it.
_current_exchange: ContextVar[HTTPExchange] = ContextVar("mcp_http_exchange")


class Connection:
    def __init__(self, settings: ConnectionSettings, on_tools_changed: Callable[[], None]) -> None:
        self._settings = settings
        self._on_tools_changed = on_tools_changed
        self._pid = os.getpid()
        self._accepts_requests = True
        self._request_count = 0
        self._failure_reason = "it was closed"
        self._stderr_tail = ""
        self._client: Client | None = None
        self._session_scope: anyio.CancelScope | None = None
        self._startup_finished = asyncio.Event()
        self._lock = threading.RLock()  # The garbage collector may call close() on any thread.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="ferrule-mcp", daemon=True)

    def start[T](self, request: Request[T], timeout: float | None) -> Future[T]:
        """Connect in the background, then send the first `request`."""
        future = asyncio.run_coroutine_threadsafe(self._send(request, timeout), self._loop)
        self._thread.start()
        return future

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def submit[T](self, request: Request[T], timeout: float | None) -> Future[T] | None:
        """Send `request` without blocking, or return None if the session has ended."""
        if self._pid != os.getpid():
            return None
        with self._lock:
            if not self._accepts_requests:
                return None
            return asyncio.run_coroutine_threadsafe(self._send(request, timeout), self._loop)

    def close(self) -> None:
        """Abort requests in flight, and wait for the connection's thread to exit."""
        if self._pid == os.getpid():
            self._stop_accepting_requests(self._cancel_session)
            if self.is_running() and self._thread is not threading.current_thread():
                self._thread.join()

    def _drain(self) -> None:
        """End the session once the requests in flight have finished."""
        self._stop_accepting_requests(self._cancel_session_if_idle)

    def _stop_accepting_requests(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._accepts_requests = False
        with suppress(RuntimeError):  # The loop is already closed.
            self._loop.call_soon_threadsafe(callback)

    def _cancel_session(self) -> None:
        if self._session_scope:
            self._session_scope.cancel()

    def _cancel_session_if_idle(self) -> None:
        # During startup, the handshake fails by itself and reports the cause.
        if not self._request_count and self._client:
            self._cancel_session()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_session())

    async def _run_session(self) -> None:
        timeout = self._settings.start_timeout
        _current_exchange.set(exchange := HTTPExchange())
        try:
            # A cancel scope, because the SDK's cleanup is not shielded from Task.cancel.
            with anyio.move_on_after(timeout) as self._session_scope:
                if self._accepts_requests:
                    async with self._create_client() as client:
                        self._session_scope.deadline = math.inf
                        self._client = client
                        # Requests wait briefly for the subscription, so no change is missed.
                        self._loop.call_later(_SUBSCRIBE_SECONDS, self._startup_finished.set)
                        await self._watch_tool_list(client)
                        self._startup_finished.set()
                        await anyio.sleep_forever()
            if anyio.current_time() >= self._session_scope.deadline:
                self._failure_reason = f"no response within start_timeout={timeout:g} seconds"
        except Exception as error:
            self._failure_reason = describe_exception(error) + exchange.format_status()
        self._client = None
        self._drain()
        self._startup_finished.set()
        await asyncio.sleep(0)  # Let requests that were just submitted start, and fail.
        if requests := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(requests, timeout=1)

    def _create_client(self) -> Client:
        transport: AbstractAsyncContextManager[Any]
        if self._settings.url:
            transport = open_http_transport(self._settings, _record_response)
        else:
            transport = open_stdio_transport(self._settings, self._log_stderr, self._drain)
        return Client(
            filter_tool_lists(transport),
            message_handler=self._handle_notification,
            validate_tool_results=False,
            cache=None,
        )

    async def _handle_notification(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_tools_changed()

    async def _watch_tool_list(self, client: Client) -> None:
        """Subscribe to list changes, which protocol 2026-07-28 sends only to subscribers."""
        capability = client.server_capabilities.tools
        while capability and capability.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    if self._startup_finished.is_set():  # Earlier changes are not replayed.
                        self._on_tools_changed()
                    self._startup_finished.set()
                    async for _ in changes:
                        self._on_tools_changed()
            except SubscriptionLost, ConnectionClosedError:
                pass
            except ListenNotSupportedError, MCPError:
                return
            await anyio.sleep(_RESUBSCRIBE_SECONDS)

    async def _send[T](self, request: Request[T], timeout: float | None) -> T:
        self._request_count += 1
        try:
            await self._startup_finished.wait()
            if self._client is None:
                reason = f"is not available: {self._failure_reason}. {self._stderr_tail}"
                raise self._create_error(ToolError, reason)
            return await self._send_with_timeout(self._client, request, timeout or math.inf)
        finally:
            self._request_count -= 1
            if not self._accepts_requests:
                self._drain()

    async def _send_with_timeout[T](self, client: Client, request: Request[T], timeout: float) -> T:
        def restart_timeout() -> None:
            scope.deadline = min(self._loop.time() + timeout, latest_deadline)

        started_at = self._loop.time()
        latest_deadline = started_at + max(timeout, _MAX_EXTENDED_SECONDS)
        _current_exchange.set(exchange := HTTPExchange())
        try:
            with anyio.CancelScope(deadline=started_at + timeout) as scope:
                return await request(client, restart_timeout)
        except ToolError as error:
            raise self._create_error(ToolError, str(error)) from None
        except Exception as error:
            failure = classify_failure(error, exchange, is_stdio=not self._settings.url)
            if failure.ends_session:
                self._drain()
            raise self._create_error(failure.error_class, failure.reason) from None
        reason = f"timed out: no response after {scope.deadline - started_at:.4g} seconds."
        raise self._create_error(UnknownOutcomeError, reason)

    def _create_error(self, error_class: type[ToolError], reason: str) -> ToolError:
        reason = self._settings.redactor.redact_error(reason)
        return error_class(f"MCP server {self._settings.name!r} {reason}".strip())

    def _log_stderr(self, line: str) -> None:
        line = self._settings.redactor.redact_text(line)
        logger.info("%s: %s", self._settings.name, line.rstrip())
        self._stderr_tail = (self._stderr_tail + line)[-_STDERR_TAIL_LENGTH:]


def _record_response(response: Any) -> None:
    if exchange := _current_exchange.get(None):
        exchange.record_response(response)
