"""Blocking HTTP. Redirects are not followed, and cookies are not stored.

All waiting happens in Python's `select` module and never inside libcurl, so that Ctrl-C
interrupts a request and gevent can switch greenlets.
"""

import select
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any

import pycurl
from msgspec import Struct

from ferrule.errors import UsageError
from ferrule.transport.fork import ConnectionOwner, call_after_fork
from ferrule.transport.route import (
    Route,
    build_basic_auth,
    build_target,
    check_headers,
    is_token,
    resolve_route,
    split_url,
)
from ferrule.transport.transfer import (
    DRAIN_TIMEOUT_SECONDS,
    KEEP_ALIVE_SECONDS,
    Handle,
    HTTPRequest,
    Transfer,
)

MAX_RESPONSE_BYTES = 16 * 1024 * 1024
# Windows does not interrupt select() for Ctrl-C.
_MAX_WAIT_MILLISECONDS = 500
_POLLIN, _POLLOUT = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)
_POLL_MASKS = {
    pycurl.POLL_IN: _POLLIN,
    pycurl.POLL_OUT: _POLLOUT,
    pycurl.POLL_INOUT: _POLLIN | _POLLOUT,
}


class HTTPResponse(Struct):
    status: int
    headers: Mapping[str, str]
    """Keyed by lowercase name."""
    body: bytes
    """Decompressed."""


class _SelectPoller:
    """`select.poll` for Windows. Elsewhere, select() cannot take descriptors above 1023."""

    def __init__(self) -> None:
        self._masks: dict[int, int] = {}
        self.register, self.unregister = self._masks.__setitem__, self._masks.__delitem__

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        if not self._masks:  # Windows rejects an empty select().
            sleep(milliseconds / 1000)
            return []
        readers = [descriptor for descriptor, mask in self._masks.items() if mask & _POLLIN]
        writers = [descriptor for descriptor, mask in self._masks.items() if mask & _POLLOUT]
        ready = select.select(readers, writers, writers, milliseconds / 1000)
        return [(descriptor, 0) for descriptors in ready for descriptor in descriptors]


class _Session(ConnectionOwner):
    """libcurl handles that run one request at a time, and keep its connection for the next."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self.handle = Handle(route)
        self.released_at = 0.0
        self.poller = select.poll() if hasattr(select, "poll") else _SelectPoller()
        self.multi = pycurl.CurlMulti()
        self.multi.setopt(pycurl.M_SOCKETFUNCTION, partial(_watch_socket, self.poller))

    def close(self) -> None:
        self.multi.close()
        self.handle.close()


_idle_sessions: defaultdict[Route, deque[_Session]] = defaultdict(deque)
"""Oldest first. Deque operations are atomic, so there is no lock for a fork to inherit."""
call_after_fork(_idle_sessions.clear)


class BlockingTransfer(Transfer):
    """A response whose body is read incrementally. The caller must `close` it."""

    def __init__(self, request: HTTPRequest) -> None:
        self._session = _acquire_session(request.route)
        self._is_closed = False
        super().__init__(self._session.handle, request)

    def read(self) -> bytes:
        """Wait for more of the body and return it, decompressed. Return b"" at the end."""
        if not (self._buffer or self._is_finished):
            self._wait_for_data()
        return self._take_data()

    def drain(self) -> None:
        """Discard the rest of the body if it arrives promptly, so the connection is reusable."""
        deadline = monotonic() + DRAIN_TIMEOUT_SECONDS
        while not self._is_finished:
            self._buffer.clear()
            self._wait_for_data(deadline)

    def close(self) -> None:
        """Release the connection, or close it if the response is incomplete."""
        session = self._session
        if self._is_closed or session.is_inherited:
            return
        self._is_closed = True
        if self._is_finished and not self._error:
            session.multi.remove_handle(self._handle)
            self._release_buffers()
            session.released_at = monotonic()
            _idle_sessions[self._route].append(session)
        else:
            session.close()

    def _start(self) -> None:
        self._session.multi.add_handle(self._handle)
        self._perform(pycurl.SOCKET_TIMEOUT)
        self._wait_for_data()
        self._read_status()

    def _wait_for_data(self, deadline: float = inf) -> None:
        session = self._session
        self._active_at = monotonic()
        while not (self._buffer or self._is_finished):
            if self._is_paused:
                self._resume()
            elif (timeout := self._check_idle_timeout(deadline)) > 0:
                milliseconds = session.multi.timeout()
                if not 0 <= milliseconds < _MAX_WAIT_MILLISECONDS:
                    milliseconds = _MAX_WAIT_MILLISECONDS
                ready = session.poller.poll(min(milliseconds, timeout * 1000))
                self._perform(ready[0][0] if ready else pycurl.SOCKET_TIMEOUT)

    def _perform(self, descriptor: int) -> None:
        multi = self._session.multi
        _, running_count = multi.socket_action(descriptor, 0)
        if not running_count:
            _, _, failures = multi.info_read()
            self.finish(*failures[0][1:] if failures else ())


def start_transfer(request: HTTPRequest) -> BlockingTransfer:
    """Send `request`, and return once the response has a status and its body can be read."""
    transfer = BlockingTransfer(request)
    try:
        transfer._start()
    except BaseException:
        transfer.close()
        raise
    return transfer


def send_request(
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    timeout: float,
    max_bytes: int = MAX_RESPONSE_BYTES,
    use_proxy: bool = True,
) -> HTTPResponse:
    """Send one request and return the whole response, whatever its status.

    Raises `NetworkError`, whose `request_sent` is False only if the server cannot have received
    the request. Only GET, HEAD and OPTIONS requests are ever sent twice.
    """
    if not is_token(method):
        raise UsageError(f"method must be an HTTP method such as GET, not {method!r}.")
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    method, parts = method.upper(), split_url(url, "the URL")
    headers = check_headers(headers or {})
    if parts.username is not None:
        headers.setdefault("authorization", build_basic_auth(parts))
    if body is None and method in ("POST", "PUT", "PATCH"):
        body = b""  # Servers require Content-Length for these methods.
    route = resolve_route(parts, use_proxy=use_proxy)
    target = build_target(parts.path or "/", parts.query)
    idempotent = method in ("GET", "HEAD", "OPTIONS")
    request = HTTPRequest(route, method, target, headers, body, timeout, idempotent=idempotent)
    content = bytearray()
    with closing(start_transfer(request)) as transfer:
        while data := transfer.read():
            content += data
            if len(content) > max_bytes:
                message = f"{route.host} sent more than the limit of {max_bytes:,} bytes."
                raise transfer._create_network_error(message, retryable=False)
        return HTTPResponse(transfer.status, transfer.headers, content.take_bytes())


def close_idle_sessions(max_idle_seconds: float = 0) -> None:
    """Close the sessions, and so the connections, that have been idle for `max_idle_seconds`."""
    cutoff = monotonic() - max_idle_seconds
    for sessions in list(_idle_sessions.values()):
        try:
            while sessions and sessions[0].released_at <= cutoff:
                sessions.popleft().close()
        except IndexError:  # Another thread took the last one.
            pass


def _acquire_session(route: Route) -> _Session:
    try:
        session = _idle_sessions[route].pop()
    except IndexError:
        session = _Session(route)
    # After the pop, because even an expired session has the certificates loaded.
    close_idle_sessions(KEEP_ALIVE_SECONDS)
    return session


def _watch_socket(poller: Any, events: int, descriptor: int, *_: object) -> None:
    if events in _POLL_MASKS:
        poller.register(descriptor, _POLL_MASKS[events])
    else:
        try:  # noqa: SIM105
            poller.unregister(descriptor)
        except KeyError:
            pass
