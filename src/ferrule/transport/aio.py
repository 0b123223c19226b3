"""Async HTTP, with one libcurl multi handle, and so one connection pool, per event loop.

This drives `CurlMulti` directly. `pycurl.AsyncCurlMulti` needs several more loop iterations and
timers for each request.
"""

import asyncio
import socket
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Coroutine
from contextvars import Context
from functools import cache
from math import inf
from time import monotonic
from typing import Any

import pycurl

from ferrule.transport.fork import ConnectionOwner, call_after_fork
from ferrule.transport.route import Route
from ferrule.transport.transfer import DRAIN_TIMEOUT_SECONDS, Handle, HTTPRequest, Transfer

# libcurl's default shrinks with the number of active requests, closing connections between steps.
_MAX_IDLE_CONNECTIONS = 4096


class _LoopClient(ConnectionOwner):
    """The libcurl handles of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.loop = loop
        self.can_watch_sockets = _supports_add_reader(loop)
        self.idle_handles: defaultdict[Route, list[Handle]] = defaultdict(list)
        self.transfers: dict[pycurl.Curl, AsyncTransfer] = {}
        self.multi = pycurl.CurlMulti()
        self.multi.setopt(pycurl.M_MAXCONNECTS, _MAX_IDLE_CONNECTIONS)
        self.multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch_socket)
        self._socket_events: dict[int, int] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = inf
        self._shutdown_hook = self._close_at_shutdown()
        next(self._shutdown_hook.asend(None).__await__(), None)  # Runs it up to the yield.

    def perform(self, descriptor: int = pycurl.SOCKET_TIMEOUT) -> None:
        """Let libcurl process a ready socket and any expired timers."""
        multi = self.multi
        _, running_count = multi.socket_action(descriptor, 0)
        if running_count < len(self.transfers):
            _, successes, failures = multi.info_read()
            for handle in successes:
                self.remove_transfer(handle)
            for failure in failures:
                self.remove_transfer(*failure)
        # A timer that fires too early is harmless, so it is only ever moved earlier.
        milliseconds = multi.timeout()
        if milliseconds >= 0 and monotonic() + milliseconds / 1000 < self._timer_deadline - 0.002:
            self._set_timer(milliseconds / 1000)

    def remove_transfer(self, handle: pycurl.Curl, code: int = 0, message: str = "") -> None:
        transfer = self.transfers.pop(handle)
        self.multi.remove_handle(handle)
        transfer.finish(code, message)
        transfer.wake_reader()

    def close(self) -> None:
        _clients.pop(self.loop, None)
        for handle in list(self.transfers):
            self.remove_transfer(handle, pycurl.E_RECV_ERROR, "the event loop was shut down")
        for descriptor in list(self._socket_events):
            self._watch_socket(pycurl.POLL_REMOVE, descriptor)
        if self._timer:
            self._timer.cancel()
        self.idle_handles.clear()
        self.multi.close()

    def _set_timer(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_deadline = monotonic() + delay
        # An empty context, so that the timer does not keep a finished task's variables alive.
        self._timer = self.loop.call_later(delay, self._on_timer, context=Context())

    def _on_timer(self) -> None:
        self._timer, self._timer_deadline = None, inf
        self.perform()

    def _watch_socket(self, events: int, descriptor: int, *_: object) -> None:
        loop, previous = self.loop, self._socket_events.pop(descriptor, 0)
        if events == pycurl.POLL_REMOVE or loop.is_closed():
            events = 0
        else:
            self._socket_events[descriptor] = events
        added, removed = events & ~previous, previous & ~events
        if added & pycurl.POLL_IN:
            loop.add_reader(descriptor, self.perform, descriptor)
        if added & pycurl.POLL_OUT:
            loop.add_writer(descriptor, self.perform, descriptor)
        if removed & pycurl.POLL_IN:
            loop.remove_reader(descriptor)
        if removed & pycurl.POLL_OUT:
            loop.remove_writer(descriptor)

    async def _close_at_shutdown(self) -> AsyncGenerator[None]:
        """A loop has no shutdown hook, but it does finalize the async generators it started."""
        try:
            yield
        finally:
            if not self.is_inherited:
                self.close()


_clients: dict[asyncio.AbstractEventLoop, _LoopClient] = {}
call_after_fork(_clients.clear)


class AsyncTransfer(Transfer):
    """A response whose body is read incrementally. The caller must `close` it."""

    def __init__(self, client: _LoopClient, request: HTTPRequest) -> None:
        handles = client.idle_handles[request.route]
        super().__init__(handles.pop() if handles else Handle(request.route), request)
        self._client = client
        self._is_closed = False
        self._waiter: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        """Wait for more of the body and return it, decompressed. Return b"" at the end."""
        if not (self._buffer or self._is_finished):
            await self._wait_for_data()
        return self._take_data()

    async def drain(self) -> None:
        """Discard the rest of the body if it arrives promptly, so the connection is reusable."""
        deadline = monotonic() + DRAIN_TIMEOUT_SECONDS
        while not self._is_finished:
            self._buffer.clear()
            await self._wait_for_data(deadline)

    def close(self) -> None:
        """Release the connection, or close it if the response is incomplete."""
        client = self._client
        if self._is_closed or client.is_inherited:
            return
        self._is_closed = True
        if self._handle in client.transfers:
            client.remove_transfer(self._handle)
            self._handle.close()
        else:
            self._release_buffers()
            client.idle_handles[self._route].append(self._handle)

    def wake_reader(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    async def _start(self) -> None:
        client = self._client
        client.multi.add_handle(self._handle)
        client.transfers[self._handle] = self
        client.perform()
        await self._wait_for_data()
        self._read_status()

    async def _wait_for_data(self, deadline: float = inf) -> None:
        loop = self._client.loop
        self._active_at = monotonic()
        while not (self._buffer or self._is_finished):
            if self._is_paused:
                self._resume()
                self._client.perform()
            elif (timeout := self._check_idle_timeout(deadline)) > 0:
                self._waiter = loop.create_future()
                timer = loop.call_later(timeout, self.wake_reader) if timeout < inf else None
                try:
                    await self._waiter
                finally:
                    if timer:
                        timer.cancel()

    def _on_data(self, data: bytes) -> int | None:
        if self._waiter:
            self.wake_reader()
        return Transfer._on_data(self, data)


class ThreadedTransfer:
    """An `AsyncTransfer` on a background loop, for a loop without `add_reader`, as on Windows."""

    def __init__(self, request: HTTPRequest) -> None:
        self.status = 0
        self._request = request
        self._loop = _start_selector_loop()
        self._transfer: AsyncTransfer | None = None

    @property
    def headers(self) -> dict[str, str]:
        return self._transfer.headers if self._transfer else {}

    async def read(self) -> bytes:
        assert self._transfer
        return await self._run_in_background(self._transfer.read())

    async def drain(self) -> None:
        assert self._transfer
        await self._run_in_background(self._transfer.drain())

    def close(self) -> None:
        def close_in_background() -> None:
            if self._transfer:
                self._transfer.close()

        self._loop.call_soon_threadsafe(close_in_background)

    async def _start(self) -> None:
        async def start_in_background() -> None:
            self._transfer = AsyncTransfer(_get_client(), self._request)
            await self._transfer._start()
            self.status = self._transfer.status

        await self._run_in_background(start_in_background())

    def _run_in_background[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))


async def start_transfer(request: HTTPRequest) -> AsyncTransfer | ThreadedTransfer:
    """Send `request`, and return once the response has a status and its body can be read."""
    client = _get_client()
    transfer = (
        AsyncTransfer(client, request) if client.can_watch_sockets else ThreadedTransfer(request)
    )
    try:
        await transfer._start()
    except BaseException:
        transfer.close()
        raise
    return transfer


def _get_client() -> _LoopClient:
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        # A loop that was closed without shutdown_asyncgens() left its client behind.
        for other_loop in list(_clients):
            if other_loop.is_closed() and (orphan := _clients.pop(other_loop, None)):
                orphan.close()
        _clients[loop] = _LoopClient(loop)
    return _clients[loop]


def _supports_add_reader(loop: asyncio.AbstractEventLoop) -> bool:
    reader, writer = socket.socketpair()
    with reader, writer:
        try:
            loop.add_reader(reader.fileno(), lambda: None)
        except NotImplementedError:
            return False
        loop.remove_reader(reader.fileno())
    return True


@cache
def _start_selector_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="ferrule-http", daemon=True).start()
    return loop


call_after_fork(_start_selector_loop.cache_clear)
