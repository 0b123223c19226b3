"""One request on a libcurl handle: its options, response buffer and errors. Nothing here waits."""

import os
from collections.abc import Mapping
from math import ceil, inf
from time import monotonic
lazy import ssl

import pycurl
from msgspec import Struct

from ferrule.errors import FerruleError, NetworkError, RequestTimeoutError, UsageError
from ferrule.transport.route import Route

CONNECT_TIMEOUT_SECONDS = 10
KEEP_ALIVE_SECONDS = 50
"""How long an idle connection is reused. Gateways often drop one silently after a minute."""
DRAIN_TIMEOUT_SECONDS = 0.25
"""How long to wait for the end of a body whose content is complete, to reuse its connection."""
MAX_BUFFER_BYTES = 256 * 1024
"""The transfer pauses when this much of the body is unread."""

# A server that closes an idle connection just as it is reused leaves the outcome of a request
# unknown. A non-idempotent request avoids that race by reusing only a very recent connection.
_NON_IDEMPOTENT_KEEP_ALIVE_SECONDS = 1
_MAX_RETAINED_BODY_BYTES = 64 * 1024
_UPLOAD_BYTES, _LARGE_UPLOAD_BYTES = 64 * 1024, 512 * 1024
_MAX_TIMEOUT_MILLISECONDS = 2**31 - 1
_CA_ADVICE = "Point SSL_CERT_FILE or REQUESTS_CA_BUNDLE at a PEM file."


class HTTPRequest(Struct):
    route: Route
    method: str
    target: str
    """The percent-encoded path and query."""
    headers: Mapping[str, str]
    """Validated by `check_headers`."""
    body: bytes | None
    timeout: float
    """Seconds for the whole request, from connecting to the end of the response."""
    idle_timeout: float | None = None
    """Seconds that a reader may wait without receiving any part of the response."""
    idempotent: bool = False
    """Whether to send the request once more if a reused connection closes with no response."""

    def __repr__(self) -> str:
        return f"HTTPRequest({self.method} {self.route.origin})"


class Handle(pycurl.Curl):
    """A libcurl handle for consecutive requests on one route."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self._settings: object = None
        self._upload_buffer_size = 0
        self.setopt(pycurl.NOSIGNAL, True)
        # With one request per connection, TCP provides back-pressure and closing cancels.
        self.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        self.setopt(pycurl.PATH_AS_IS, True)
        self.setopt(pycurl.USERAGENT, "ferrule")
        self.setopt(pycurl.ACCEPT_ENCODING, "gzip")
        self.setopt(pycurl.CONNECTTIMEOUT, CONNECT_TIMEOUT_SECONDS)
        self.setopt(pycurl.TCP_KEEPALIVE, True)
        # Empty strings stop libcurl from reading the proxy variables itself.
        self.setopt(pycurl.PROXY, route.proxy or "")
        self.setopt(pycurl.NOPROXY, "")
        if route.proxy_secrets:
            self.setopt(pycurl.PROXYUSERNAME, route.proxy_username)
            self.setopt(pycurl.PROXYPASSWORD, route.proxy_password)
        if route.uses_tls:
            _set_certificate_authorities(self, route)

    def set_request(self, request: HTTPRequest) -> None:
        body, has_body = request.body, request.body is not None and request.method != "HEAD"
        settings = request.method, request.target, request.timeout, request.idempotent, has_body
        # Consecutive model requests differ only in their bodies.
        if self._settings != (settings, request.headers):
            self._settings = None
            self._apply_settings(request)
            self._settings = settings, dict(request.headers)
        if has_body:
            self.setopt(pycurl.POSTFIELDS, body)
        # libcurl waits for the socket after each buffer that it sends.
        size = len(body or b"")
        buffer_size = _LARGE_UPLOAD_BYTES if size > _MAX_RETAINED_BODY_BYTES else _UPLOAD_BYTES
        if buffer_size != self._upload_buffer_size:
            self._upload_buffer_size = buffer_size
            self.setopt(pycurl.UPLOAD_BUFFERSIZE, buffer_size)

    def _apply_settings(self, request: HTTPRequest) -> None:
        # To libcurl, "name;" is an empty value, and "name:" removes a default header.
        headers = request.headers
        lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
        lines += [f"{name}:" for name in ("content-type", "expect") if name not in headers]
        self.setopt(pycurl.HTTPHEADER, lines)
        self.setopt(pycurl.URL, request.route.origin + request.target)
        self.setopt(pycurl.HTTPGET, True)  # Resets the method of the previous request.
        self.setopt(pycurl.CUSTOMREQUEST, request.method)
        if request.method == "HEAD":
            self.setopt(pycurl.NOBODY, True)
        self.setopt(pycurl.TIMEOUT_MS, ceil(min(request.timeout * 1000, _MAX_TIMEOUT_MILLISECONDS)))
        max_age = KEEP_ALIVE_SECONDS if request.idempotent else _NON_IDEMPOTENT_KEEP_ALIVE_SECONDS
        self.setopt(pycurl.MAXAGE_CONN, max_age)


def _set_certificate_authorities(handle: pycurl.Curl, route: Route) -> None:
    ca_file, ca_directory = route.ca_file, route.ca_directory
    if ca_file and not os.access(ca_file, os.R_OK):
        raise UsageError(f"cannot read certificates from {ca_file}. {_CA_ADVICE}")
    if not (ca_file or ca_directory):
        handle.setopt(pycurl.SSL_OPTIONS, pycurl.SSLOPT_NATIVE_CA)
        handle.setopt(pycurl.PROXY_SSL_OPTIONS, pycurl.SSLOPT_NATIVE_CA)
        ca_file, ca_directory = _find_system_authorities()
    if ca_file or ca_directory:
        for path, options in (
            (ca_file, (pycurl.CAINFO, pycurl.PROXY_CAINFO)),
            (ca_directory, (pycurl.CAPATH, pycurl.PROXY_CAPATH)),
        ):
            for option in options:
                if path:
                    handle.setopt(option, os.fsencode(path))
                else:
                    handle.unsetopt(option)


def _find_system_authorities() -> tuple[str | None, str | None]:
    """Return Python's CA file or, failing that, its CA directory.

    Never both, because libcurl then parses the file again for every connection.
    """
    paths = ssl.get_default_verify_paths()
    if os.path.isfile(paths.openssl_cafile):
        return paths.openssl_cafile, None
    return None, paths.openssl_capath if os.path.isdir(paths.openssl_capath) else None


class Transfer:
    """The state of one request. A subclass drives libcurl and calls `finish`."""

    def __init__(self, handle: Handle, request: HTTPRequest) -> None:
        self.status = 0
        self._handle = handle
        self._route, self._timeout = request.route, request.timeout
        self._idle_timeout = request.idle_timeout or inf
        self._max_send_count = 2 if request.idempotent else 1
        self._send_count = 0
        self._header_lines: list[bytes] = []
        self._buffer = bytearray()
        self._active_at = 0.0
        self._is_paused = self._is_finished = False
        self._error: FerruleError | None = None
        self._request_size = len(request.body or b"")
        handle.set_request(request)
        on_header = self._on_header if request.idle_timeout else self._header_lines.append
        handle.setopt(pycurl.HEADERFUNCTION, on_header)
        handle.setopt(pycurl.PREREQFUNCTION, self._on_connected)
        handle.setopt(pycurl.WRITEFUNCTION, self._on_data)

    @property
    def headers(self) -> dict[str, str]:
        """The response headers by lowercase name. Repeated values are joined with commas."""
        headers: dict[str, str] = {}
        for line in self._header_lines:
            name, colon, value = line.decode("latin-1").partition(":")
            if name.startswith("HTTP/"):  # Earlier lines belong to a CONNECT or 1xx response.
                headers.clear()
            elif colon:
                name, value = name.lower(), value.strip()
                headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return headers

    def finish(self, code: int = pycurl.E_OK, message: str = "") -> None:
        """Record libcurl's result. Data that arrived before an error can still be read."""
        if not self._is_finished:
            self._is_finished = True
            if code and not self._is_end_of_body(code, message):
                self._error = self._create_error(code, message)

    def _release_buffers(self) -> None:
        """Free the large buffers that an idle handle would keep alive."""
        self._buffer.clear()
        if self._request_size > _MAX_RETAINED_BODY_BYTES:
            self._handle.setopt(pycurl.POSTFIELDS, b"")

    def _on_connected(self, *addresses: object) -> int:
        """libcurl calls this before each send, including those that it repeats on its own."""
        self._send_count += 1
        if self._send_count > self._max_send_count:
            return pycurl.PREREQFUNC_ABORT
        return pycurl.PREREQFUNC_OK

    def _on_header(self, line: bytes) -> None:
        self._active_at = monotonic()
        self._header_lines.append(line)

    def _on_data(self, data: bytes) -> int | None:
        if len(self._buffer) >= MAX_BUFFER_BYTES:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE
        self._buffer += data
        return None

    def _resume(self) -> None:
        self._is_paused = False
        try:
            self._handle.pause(pycurl.PAUSE_CONT)
        except pycurl.error as error:
            self.finish(*error.args)

    def _read_status(self) -> None:
        self.status = self._handle.getinfo(pycurl.RESPONSE_CODE)
        if self._error and self.status < 200:
            raise self._error

    def _take_data(self) -> bytes:
        if self._buffer:
            return self._buffer.take_bytes()
        if self._error:
            raise self._error
        return b""

    def _check_idle_timeout(self, deadline: float) -> float:
        """Return the seconds left to wait, at most until `deadline`. Fail if there are none."""
        if self._idle_timeout is deadline is inf:
            return inf
        remaining = min(self._active_at + self._idle_timeout, deadline) - monotonic()
        if remaining <= 0 and not self._is_finished:
            self._is_finished = True
            self._error = self._create_network_error(
                f"{self._route.host} sent no data for idle_timeout={self._idle_timeout:g} s. "
                "If it needs longer, raise idle_timeout=.",
                RequestTimeoutError,
            )
        return remaining

    def _is_end_of_body(self, code: int, message: str) -> bool:
        """Many servers end a body that has no declared length without a TLS close_notify."""
        return (
            code == pycurl.E_RECV_ERROR
            and "close_notify" in message
            and b"\r\n" in self._header_lines[-1:]
            and self._handle.getinfo(pycurl.RESPONSE_CODE) >= 200
            and self.headers.keys().isdisjoint(("content-length", "transfer-encoding"))
        )

    def _create_error(self, code: int, message: str) -> FerruleError:
        route = self._route
        if code == pycurl.E_SSL_CACERT_BADFILE:
            return UsageError(f"cannot load certificates: {message}. {_CA_ADVICE}")
        if code == pycurl.E_OPERATION_TIMEDOUT and (
            self._send_count or self._timeout <= CONNECT_TIMEOUT_SECONDS
        ):
            return self._create_network_error(
                f"{route.host} did not complete its response within timeout={self._timeout:g} s. "
                "If it needs longer, raise timeout=.",
                RequestTimeoutError,
            )
        if self._send_count > self._max_send_count:
            message = "the server closed the connection without a response"
        is_untrusted = code == pycurl.E_PEER_FAILED_VERIFICATION
        advice = (
            "If it uses a private certificate authority, set SSL_CERT_FILE to that certificate."
            if is_untrusted
            else "Check the address, the network and that the server is running."
        )
        via = f" through the proxy {route.proxy}" if route.proxy else ""
        cause = message.rstrip(". \n") or pycurl.easy_strerror(code)
        return self._create_network_error(
            f"the connection to {route.host}{via} failed: {cause}. {advice}",
            retryable=not is_untrusted,
        )

    def _create_network_error(
        self, message: str, error_type: type[NetworkError] = NetworkError, retryable: bool = True
    ) -> NetworkError:
        error = error_type(message, retryable=retryable)
        error.request_sent = self._send_count > 0
        return error
