"""Convert an exception to the status, code and headers of an error response."""

from math import ceil

from msgspec import Struct
from starlette.exceptions import HTTPException

from ferrule import errors

MAX_RETRY_AFTER_SECONDS = 3.0
"""A longer `Retry-After` is passed on, because the client has its own timeout and retries."""

_ERROR_KINDS: tuple[tuple[type[Exception], int, str], ...] = (
    (errors.AuthenticationError, 401, "invalid_api_key"),
    (errors.RateLimitError, 429, "rate_limit_exceeded"),
    (errors.QuotaError, 402, "insufficient_quota"),
    (errors.ContextOverflowError, 400, "context_length_exceeded"),
    (errors.ContentFilterError, 400, "content_filter"),
    (errors.RequestTimeoutError, 504, "upstream_timeout"),
    (errors.ReplyError, 502, "invalid_model_response"),
    (errors.ModelError, 502, "upstream_error"),
    (errors.UsageError, 400, "invalid_request"),
)
"""Each exception type, its status if the upstream sent no error status, and its code."""
_REFUSAL_CODES = frozendict(
    {401: "invalid_api_key", 403: "forbidden", 404: "not_found", 413: "request_too_large"}
)


class ErrorReply(Struct):
    status: int
    code: str
    message: str
    headers: dict[str, str] = {}


def convert_error(error: Exception, was_retried: bool = False) -> ErrorReply:
    """`was_retried` means that the gateway has repeated the upstream request."""
    if isinstance(error, HTTPException):
        code = _REFUSAL_CODES.get(error.status_code, "invalid_request")
        return ErrorReply(error.status_code, code, error.detail)
    kinds = (kind[1:] for kind in _ERROR_KINDS if isinstance(error, kind[0]))
    if (kind := next(kinds, None)) is None:
        return ErrorReply(500, "internal_error", f"The gateway raised {type(error).__name__}.")
    reply = ErrorReply(*kind, str(error))
    if isinstance(error, errors.ModelError):
        if error.status and error.status >= 400:
            reply.status = error.status
        if error.retry_after is not None:
            reply.headers["retry-after"] = str(ceil(error.retry_after))
        # The gateway left a longer delay to the client.
        is_deferred = (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS
        is_permanent = error.retry_after is None and not error.retryable
        if is_permanent or (was_retried and not is_deferred):
            reply.headers["x-should-retry"] = "false"  # The SDKs otherwise retry any 429 or 5xx.
    return reply
