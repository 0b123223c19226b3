"""Parse a server's error body, and classify it as one of Ferrule's errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
lazy from calendar import timegm
lazy from email.utils import parsedate_tz

import msgspec

from ferrule.errors import (
    AuthenticationError,
    ContentFilterError,
    ContextOverflowError,
    ModelError,
    QuotaError,
    RateLimitError,
    ToolsUnsupportedError,
)

_CONTEXT_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|context_window_exceeded|max_seq_len"
    r"|(exceed(s|ed)?|(long|great|larg)er than) (the |this )?(model'?s? )?"
    r"(available |configured |max(imum)? )?(allowed )?(context|input length|input token)"
    r"|(prompt|input)( is)?[ _]too[ _]long|range of input length|context length is only"
    r"|maximum (context|prompt|model) length|exceeded model token limit|prompt exceeds max"
    r"|exceed max message tokens|context window exceeds|(input|prompt) token count.{0,40}exceeds"
    r"|reduce the length of the messages|configured context size|max_new_tokens.{0,4} must be <="
    r"|context (length|window|size) (has been |was |is )?exceeded"
    r"|`inputs` must have less than|input tokens exceed"
    r"|(上下文|输入|prompt ?)(长度)?(超[过出长限]|过长)"
)
_TOOLS_UNSUPPORTED = (
    r"\b(tool|function)[ _-]?(call(s|ing)?|use|s)`? (is |are )?(currently )?"
    r"(not (supported|enabled)|unsupported)"
    r"(?! (with|in|when|for) (reasoning|stream|json|think|response_format))"
    r"|(not|n't) support (native )?[`'\"]?(tools\b|(tool|function)[ _-]?(call|use))"
    r"|no endpoints found that support tool use|unsupported parameter: 'tools'"
    r"|(unrecognized request argument supplied|unknown (field|parameter)):? ['\"`]?tools\b(?![\[.])"
    r"|--enable-auto-tool-choice|tools param requires --jinja|不支持.{0,4}(工具|函数|function)"
)
_TOOL_OPTION_UNSUPPORTED = r"reasoning_effort|parallel|json mode|multiple tool"
_UNPARSABLE_CALL = (
    r"error parsing tool call|failed to parse (\w+ ){0,2}tool call|xml syntax error on line"
    r"|failed to parse input at pos|produced output that does not match the expected"
)
"""Ollama and llama.cpp report a call that their parser cannot read as status 500."""
_BILLING = (
    r"arrearage|overdue|commodity ?(has )?not ?purchased|budgetlimitexceeded"
    r"|free (tier|quota).{0,40}exhausted|(free|hour|week|month) allocated quota exceeded"
    r"|freetieronly|account is in good standing|欠费|免费额度.{0,6}(用完|耗尽|用尽)"
)
"""DashScope's errors that waiting does not fix. Its other quota errors are rate limits."""
_QUOTA = (
    r"insufficient[ _](quota|balance|credit|funds)|enforced_spend_limit|no credit|credit balance"
    r"|balance is insufficient|exceeded_current_quota|billing_hard_limit|out of credit|余额不足"
)
_CONTENT_FILTER = (
    r"content[ _](filter|policy|management policy)|data_?inspection_?failed|content exists risk"
    r"|inappropriate content|sensitivecontent|considered high risk|was flagged|敏感"
)
_INVALID_KEY = r"(invalid|incorrect)[ _-]?(x-)?api[ _-]?key|api key not valid|authentication_error"
_RATE_LIMIT = r"rate[ _]?limit|throttling|too many requests|限流"
_STATUS_BY_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "InvalidParameter": 400,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
}
_MESSAGE_FIELDS = ("message", "msg", "status_msg", "detail", "error", "")
_ECHOED_FIELDS = ("failed_generation", "input", "request_id", "id")
_MAX_SEARCH_LENGTH = 20_000
_MAX_DEPTH = 8

_ADVICE: dict[type[ModelError], str] = {
    AuthenticationError: "Check the key, and that it belongs to this host and may use this model.",
    QuotaError: "Add credit to the account, or raise its limit.",
    RateLimitError: "Wait, or send fewer concurrent requests.",
    ContextOverflowError: "Shorten the input or the history, or use a model with a larger window.",
    ToolsUnsupportedError: 'Use dialect="auto", "react" or "json", or another model.',
}


class ErrorResponse(ModelError):
    """An error body in any server's format. Its text may contain a key, so users never see it."""

    def __init__(self, body: Any, status: int = 200) -> None:
        if isinstance(body, bytes):
            try:
                body = msgspec.json.decode(body)
            except ValueError, RecursionError:
                body = re.sub(r"<[^<>]*>", " ", body.decode(errors="replace"))
        values = list(_iter_scalars(body))
        fields = dict(reversed(values))
        self.failed_generation = fields.get("failed_generation")
        """The model's call, if the server validated and rejected it."""
        full_text = " ".join(text for name, text in values if name not in _ECHOED_FIELDS)
        self._search_text = f"http {status} {full_text[:_MAX_SEARCH_LENGTH].lower()}"
        field_errors = "; ".join(_iter_field_errors(body))
        message = field_errors or next(
            (fields[name] for name in _MESSAGE_FIELDS if fields.get(name)), full_text
        )
        if status == 422 and not field_errors:  # Any key or value may name the invalid field.
            details = [
                f"{name}: {text}"
                for name, text in values
                if name not in _ECHOED_FIELDS and text not in message
            ]
            message += f" ({'; '.join(details)})" if details else ""
        elif (parameter := fields.get("param")) and parameter not in message:
            message = f"{message} (parameter: {parameter})"
        super().__init__(" ".join(f"{message} {fields.get('raw', '')}".split()), status=status)
        codes = (fields.get(name, "") for name in ("code", "status", "status_code"))
        body_status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
        implied = next(
            (_STATUS_BY_CODE[text] for _, text in values if text in _STATUS_BY_CODE), 500
        )
        self.effective_status = status if status >= 300 else body_status or implied
        """The HTTP status or, for an error in a 200 response, the status that the body implies."""

    def matches(self, pattern: str) -> bool:
        """Return whether `pattern` occurs in "http STATUS" and the lowercase body, with codes."""
        return re.search(pattern, self._search_text) is not None

    def is_call_rejection(self, has_tools: bool) -> bool:
        """Return whether the server rejected the model's call, and not the request."""
        if self.failed_generation is not None or self.matches("tool_use_failed"):
            return True
        return has_tools and self.effective_status == 500 and self.matches(_UNPARSABLE_CALL)

    def classify(self, quota_is_throttling: bool = False) -> type[ModelError]:
        status = self.effective_status
        if status == 401 or self.matches(_INVALID_KEY):
            return AuthenticationError
        if status == 402 or self.matches(_BILLING):
            return QuotaError
        if self.matches(_QUOTA):
            is_throttled = quota_is_throttling and (status == 429 or self.status == 200)
            return RateLimitError if is_throttled else QuotaError
        if status == 429:
            return RateLimitError
        if self.matches(_CONTEXT_OVERFLOW):
            return ContextOverflowError
        if self.matches(_CONTENT_FILTER):
            return ContentFilterError
        if self.matches(_TOOLS_UNSUPPORTED) and not self.matches(_TOOL_OPTION_UNSUPPORTED):
            return ToolsUnsupportedError
        if self.matches(_RATE_LIMIT):
            return RateLimitError
        return AuthenticationError if status == 403 else ModelError

    def create_error(
        self, error_type: type[ModelError], message: str, headers: Mapping[str, str], now: float
    ) -> ModelError:
        """Return the error for users, with `message` and the next step."""
        status = self.effective_status
        is_transient = status in (408, 409, 425) or (status >= 500 and status != 501)
        retryable = error_type is RateLimitError or (error_type is ModelError and is_transient)
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
        advice = _ADVICE.get(error_type, "")
        if 300 <= status < 400:
            advice = "Redirects are not followed: set the base URL to the final address."
        elif error_type is ModelError and status in (404, 405):
            advice = "Check the model name and the base URL, which often ends in /v1."
        if advice and message[-1].isalnum():
            message += "."
        return error_type(
            f"{message}\n{advice}" if advice else message,
            status=self.status,
            retryable=retryable,
            retry_after=self._parse_retry_after(headers, now),
        )

    def _parse_retry_after(self, headers: Mapping[str, str], now: float) -> float | None:
        for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
            if number := re.fullmatch(r"\s*(\d+\.?\d*)\s*s?\s*", headers.get(name, "")):
                return float(number[1]) * unit
        if retry_time := _parse_http_date(headers.get("retry-after", "")):
            # The date is relative to the server's clock.
            return max(retry_time - (_parse_http_date(headers.get("date", "")) or now), 0.0)
        if hint := re.search(r"(?:try again|retry) in (\d+\.?\d*) ?(ms|s)", self._search_text):
            return float(hint[1]) * (0.001 if hint[2] == "ms" else 1)
        return None


def is_error_body(body: dict[str, Any]) -> bool:
    """Return whether a body or event in a 200 response is an error."""
    if (error := body.get("error")) and (not isinstance(error, dict) or any(error.values())):
        return True
    if "error" in (body.get("type"), body.get("object")):
        return True
    if (body.get("base_resp") or {}).get("status_code"):
        return True
    message = body.get("message") or body.get("msg") or body.get("detail")
    return isinstance(message, str) and body.get("choices") is None and not body.get("output")


def _iter_nodes(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield `value` and the values inside it, each with the name of its field."""
    yield name, value
    if depth < _MAX_DEPTH and isinstance(value, dict) and name != "input":
        for key, item in value.items():
            yield from _iter_nodes(item, key, depth + 1)
    elif depth < _MAX_DEPTH and isinstance(value, list):
        for item in value[:20]:
            yield from _iter_nodes(item, name, depth + 1)


def _iter_scalars(body: Any) -> Iterator[tuple[str, str]]:
    return ((name, str(value)) for name, value in _iter_nodes(body) if isinstance(value, str | int))


def _iter_field_errors(body: Any) -> Iterator[str]:
    """Yield "field: message" for each Pydantic validation error, as in a 422 response."""
    for _, node in _iter_nodes(body):
        if isinstance(node, dict) and isinstance(node.get("loc"), list) and "msg" in node:
            path = ".".join(map(str, node["loc"])).removeprefix("body.")
            yield f"{path}: {node['msg']}"


def _parse_http_date(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if date and (parts := parsedate_tz(date)):
            return timegm(parts[:6]) - (parts[9] or 0)
    return None
