"""Fetch JSON from a web service. Every failure becomes a `ToolError` for the model."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from ferrule.errors import FerruleError, ToolError
from ferrule.redaction import Redactor
lazy from ferrule.transport.blocking import send_request

_TIMEOUT_SECONDS = 15.0


class ServiceStatusError(ToolError):
    """The service responded with an error status, or with a body that is not a JSON object."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def get_origin(variable: str, default_host: str) -> str:
    """Return the origin in the environment variable `variable`, or that of `default_host`."""
    url = os.environ.get(variable, "").strip().rstrip("/") or default_host
    return url if "://" in url else f"https://{url}"


def fetch_json(
    service: str, url: str, query: Mapping[str, Any], auth_headers: Mapping[str, str] | None = None
) -> Any:
    """Return the JSON object at `url`. Errors omit the values of `auth_headers`."""
    redactor = Redactor(value.removeprefix("Bearer ") for value in (auth_headers or {}).values())
    url = f"{url}?{urlencode(query)}".rstrip("?")
    try:
        response = send_request("GET", url, headers=auth_headers, timeout=_TIMEOUT_SECONDS)
    except FerruleError as error:
        reason = redactor.redact_error(str(error))[:300]
        raise ToolError(f"{service} cannot be reached: {reason}") from None
    try:
        body = json.loads(response.body)
    except ValueError, RecursionError:
        body = None
    if response.status == 200 and isinstance(body, dict):
        return body
    reason = redactor.redact_error(_extract_reason(body))[:300]
    raise ServiceStatusError(
        f"{service} returned no data (HTTP {response.status}): {reason}", response.status
    )


def _extract_reason(body: Any) -> str:
    if not isinstance(body, dict):
        return "the response is not a JSON object"
    problem = body["error"] if isinstance(body.get("error"), dict) else body
    reasons = [str(problem[k]) for k in ("reason", "message", "title", "detail") if k in problem]
    return ". ".join(reasons) or "no reason given"


@contextmanager
def validate_response(service: str) -> Iterator[None]:
    """Report a missing or mistyped field in the block as an invalid response from `service`."""
    try:
        yield
    except LookupError, TypeError, ValueError, AttributeError, ArithmeticError:
        raise ToolError(f"{service} sent a response without the expected fields.") from None
