"""Send an operation's request and decode the response. Credentials go only to `base_url`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

import msgspec

from ferrule.decoding import decode_text
from ferrule.errors import NetworkError, ToolError, UnknownOutcomeError, UsageError
from ferrule.media import File, Image
from ferrule.openapi.requests import APIRequest
from ferrule.redaction import Redactor
from ferrule.secret_detection import is_secret_name, is_secret_value
from ferrule.tools.coercion import truncate_middle
from ferrule.tools.failure_classifier import GATEWAY_STATUSES
lazy from ferrule.transport.blocking import HTTPResponse, send_request

MAX_DOCUMENT_BYTES = 64 << 20

_MAX_REDIRECTS = 5
_MAX_ERROR_LENGTH = 2000
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class APIClient:
    """The HTTP client of one API."""

    def __init__(self, base_url: str, headers: Mapping[str, str] | None, timeout: float) -> None:
        if not (origin := _get_origin(base_url)):
            raise UsageError("base_url and a spec URL must start with http(s):// and name a host.")
        if not isinstance(headers, Mapping | None) or not all(
            isinstance(text, str) and text.isprintable()
            for header in (headers or {}).items()
            for text in header
        ):
            raise UsageError("headers must map names to strings that contain no line break.")
        if type(timeout) not in (int, float) or not timeout > 0:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._origin = origin
        self._base_url = urlsplit(base_url)
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._timeout = timeout
        cookies = re.findall(r"([^=;\s]+)=([^;]*)", self._headers.get("cookie", ""))
        presets = {
            "header": list(self._headers.items()),
            "query": parse_qsl(self._base_url.query),
            "cookie": cookies,
        }
        self.preset_parameters = {
            (location, name.lower()) for location, pairs in presets.items() for name, _ in pairs
        }
        """The `(location, lowercase name)` pairs that `headers` and `base_url` supply."""
        secrets = [
            value for pairs in presets.values() for name, value in pairs if is_secret_name(name)
        ]
        secrets += [value for _, value in cookies]
        tokens = (secret.rpartition(" ")[2] for secret in secrets)  # without "Bearer "
        self._redactor = Redactor(filter(is_secret_value, tokens))

    def download_document(self, url: str) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            headers = self._headers if _get_origin(url) == self._origin else {}
            try:
                response = send_request(
                    "GET", url, headers=headers, timeout=self._timeout, max_bytes=MAX_DOCUMENT_BYTES
                )
            except NetworkError as error:
                raise UsageError(f"cannot download the OpenAPI document: {error}") from error
            if response.status == 200:
                return response.body
            if not (location := _get_redirect_url(url, response)):
                break
            url = location
        raise UsageError(
            f"cannot download the OpenAPI document: {urlsplit(url).hostname} answered "
            f"HTTP {response.status}. Check the spec URL and headers."
        )

    def execute_request(self, request: APIRequest) -> Any:
        """Return the decoded body of a successful response, or raise `ToolError`."""
        url, headers = self._build_url(request), self._build_headers(request)
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._send_request(request, url, headers)
            location = _get_redirect_url(url, response)
            # After a request with effects, only 307 and 308 mean that it was not processed.
            can_repeat = request.method == "GET" or response.status in (307, 308)
            if not (location and can_repeat and _get_origin(location) == self._origin):
                break
            url = location
        status = response.status
        if 200 <= status < 300:
            result = _decode_body(response) if response.body else f"HTTP {status}"
            has_secrets = self._redactor.secrets and not isinstance(result, Image | File | bytes)
            return self._redactor.redact_value(result) if has_secrets else result
        detail = f"redirect to {location}" if location else decode_text(response.body) or ""
        detail = truncate_middle(self._redactor.redact_error(detail), _MAX_ERROR_LENGTH)
        text = f"HTTP {status}: {detail}".removesuffix(": ")
        if status == 303 and not can_repeat:
            return text
        if request.method != "GET" and status in (301, 302, *GATEWAY_STATUSES):
            raise UnknownOutcomeError(f"{text}\nThe request may have taken effect.")
        raise ToolError(text)

    def _build_url(self, request: APIRequest) -> str:
        base = self._base_url
        query = [base.query, *self._format_pairs("query", request.query)]
        url = f"{base.scheme}://{base.netloc}{base.path.rstrip('/')}{request.path}"
        return f"{url}?{'&'.join(filter(None, query))}".removesuffix("?")

    def _build_headers(self, request: APIRequest) -> dict[str, str]:
        headers = {"accept": "application/json, */*;q=0.5"} | self._headers | request.headers
        if request.cookies:
            cookies = [headers.get("cookie"), *self._format_pairs("cookie", request.cookies)]
            headers["cookie"] = "; ".join(filter(None, cookies))
        return headers

    def _format_pairs(self, location: str, pairs: list[tuple[str, str]]) -> list[str]:
        for name, _ in pairs:  # the keys of an exploded object are arbitrary
            if (location, unquote(name).lower()) in self.preset_parameters:
                raise ToolError(f"The request was not sent: {unquote(name)!r} is not a parameter.")
        return [f"{name}={value}" for name, value in pairs]

    def _send_request(self, request: APIRequest, url: str, headers: dict[str, str]) -> HTTPResponse:
        try:
            return send_request(
                request.method, url, headers=headers, body=request.body, timeout=self._timeout
            )
        except NetworkError as error:
            text = self._redactor.redact_error(str(error))
            may_have_effect = request.method != "GET" and error.request_sent
        # Raised outside the handler, so that no chained timeout marks a request as sent.
        if may_have_effect:
            raise UnknownOutcomeError(f"{text} The request was sent and may have taken effect.")
        raise ToolError(text)


def select_base_url(document: dict[str, Any], spec_url: str | None, has_headers: bool) -> str:
    """Return the URL of the document's first server, resolved against `spec_url`."""
    try:
        server = (document.get("servers") or [{"url": "/"}])[0]
        url: str = server["url"]
        for name, variable in (server.get("variables") or {}).items():
            url = url.replace(f"{{{name}}}", str(variable["default"]))
        url = urljoin(spec_url or "", url)
    except LookupError, TypeError, AttributeError, ValueError:
        url = ""
    if not _get_origin(url):
        raise UsageError("the OpenAPI document names no absolute server URL. Pass base_url=.")
    if has_headers and _get_origin(url) != _get_origin(spec_url or ""):
        raise UsageError(
            f"headers are sent only to a host that the program names, and the document's server "
            f"is {url!r}. Pass base_url= to confirm it."
        )
    return url


def _get_origin(url: str) -> tuple[str, str, int] | None:
    """Return the scheme, host and port, or None if `url` is not an absolute HTTP URL."""
    with suppress(ValueError, AttributeError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return (
                parts.scheme,
                parts.hostname,
                parts.port or (80 if parts.scheme == "http" else 443),
            )
    return None


def _get_redirect_url(url: str, response: HTTPResponse) -> str | None:
    with suppress(ValueError):
        if response.status in _REDIRECT_STATUSES and response.headers.get("location"):
            return urljoin(url, response.headers["location"])
    return None


def _decode_body(response: HTTPResponse) -> Any:
    content_type = response.headers.get("content-type", "").lower()
    media_type = content_type.partition(";")[0].strip()
    if media_type in _IMAGE_TYPES:
        return Image(response.body, media_type)
    if media_type == "application/pdf":
        return File(response.body, media_type)
    text = None
    if charset := re.search(r'charset="?([\w-]+)', content_type):
        with suppress(LookupError, UnicodeError):
            text = response.body.decode(charset[1])
    if (text := text or decode_text(response.body)) is None:
        return response.body
    if "json" in media_type:
        with suppress(ValueError, ArithmeticError, RecursionError):
            return msgspec.json.Decoder(float_hook=_parse_float).decode(text)
    return text


def _parse_float(text: str) -> float | str:
    """Return a number that a float would round as a string, so that no digit is lost."""
    number = float(text)
    return number if Decimal(repr(number)) == Decimal(text) else text
