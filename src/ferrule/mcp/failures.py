"""Classify a failed request by whether the server may have executed it.

`UnknownOutcomeError` is the default. A plain `ToolError` requires evidence: the request was never
sent, or the server responded with a refusal or an error of its own.
"""

from dataclasses import dataclass

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError

from ferrule.errors import ToolError, UnknownOutcomeError

_CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
# Gateways send these 4xx statuses after they have forwarded a request.
_TIMEOUT_STATUSES = (408, 499)
# The SDK's messages for an HTTP response that contains no JSON-RPC response.
_NO_RESPONSE_MESSAGES = (
    "Server returned an error response",
    "Unexpected content type",
    "server answered",
    "SSE stream",
)


@dataclass(slots=True)
class HTTPExchange:
    """The HTTP responses to one JSON-RPC request. The SDK's errors omit this information."""

    error_status: int = 0
    retry_after: str = ""
    has_session: bool = False
    accepted: bool = False

    def record_response(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.error_status = response.status_code if response.is_error else 0
            self.retry_after = response.headers.get("retry-after", "")
            self.has_session = "mcp-session-id" in response.request.headers
            self.accepted |= response.is_success

    def format_status(self) -> str:
        retry_after = f", Retry-After: {self.retry_after[:40]}" if self.retry_after else ""
        return f" (HTTP {self.error_status}{retry_after})" if self.error_status else ""


@dataclass(slots=True)
class RequestFailure:
    error_class: type[ToolError]
    reason: str
    ends_session: bool = False


def classify_failure(error: Exception, exchange: HTTPExchange, is_stdio: bool) -> RequestFailure:
    """Return the outcome of a request that raised `error`."""
    if isinstance(error, ConnectionClosedError):
        # After `accepted`, a connect error comes from an attempt to resume the response stream.
        unreachable = isinstance(error.__cause__, _CONNECT_ERRORS)
        if unreachable and not exchange.accepted:
            return RequestFailure(ToolError, "is unreachable, and did not run the call.", True)
        reason = "closed the connection before it responded."
        return RequestFailure(UnknownOutcomeError, reason, is_stdio or unreachable)
    status, detail = exchange.error_status, describe_exception(error)
    if isinstance(error, MCPError):
        if 400 <= status < 500 and status not in _TIMEOUT_STATUSES and not exchange.accepted:
            return _classify_refusal(error, exchange)
        if not status and _is_server_verdict(error):
            return RequestFailure(ToolError, f"responded with an error: {detail}")
    reason = f"sent no valid response{exchange.format_status()}: {detail[:300]}"
    return RequestFailure(UnknownOutcomeError, reason)


def describe_exception(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error.__cause__ or error) or type(error).__name__


def _classify_refusal(error: MCPError, exchange: HTTPExchange) -> RequestFailure:
    # The specification requires 404 for an unknown session, but many servers send 400.
    is_invalid_call = error.code == types.INVALID_PARAMS and "session" not in error.message.lower()
    ends_session = (
        exchange.has_session and exchange.error_status in (400, 404) and not is_invalid_call
    )
    reason = f"refused the request{exchange.format_status()}, and did not run the call."
    if not error.message.startswith(_NO_RESPONSE_MESSAGES):
        reason += f" Reason: {error.message[:300].rstrip('.')}."
    if ends_session:
        reason += " The session may have expired. Call again to start a new one."
    return RequestFailure(ToolError, reason, ends_session)


def _is_server_verdict(error: MCPError) -> bool:
    """Return False for errors that the SDK, or a proxy that lost its upstream, generates."""
    message = error.message.lower()
    return not (
        error.code == types.PARSE_ERROR
        or error.message.startswith(_NO_RESPONSE_MESSAGES)
        or "connection closed" in message
        or "request timed out" in message
    )
