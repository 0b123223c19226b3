"""The part of decoding a response that all protocols share: limits, finish reasons and usage."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar

import msgspec
from msgspec.json import Decoder

from ferrule.errors import ContentFilterError, ModelError, NetworkError, ReplyError
from ferrule.events import Reasoning, Text
from ferrule.messages import Usage
from ferrule.providers.backend import MAX_REPLY_BYTES, RawResponse, RawToolCall, ResponseChunk
from ferrule.providers.json_codec import JSON_DECODER, encode_json
from ferrule.providers.sse import DONE, SSEDecoder
from ferrule.providers.tool_calls import (
    PartialToolCall,
    ToolCallAccumulator,
    ToolCallDelta,
    check_call_count,
    check_nesting,
    create_nesting_error,
    is_placeholder,
)

_NULL_REASONS = {"", "null", "none"}
_TOOL_CALL_REASONS = {"tool_calls", "tool_call", "function_call", "tool_use"}
_TRUNCATION_REASONS = {
    "length", "max_tokens", "max_output_tokens", "max_completion_tokens", "model_length",
    "token_limit", "model_context_window_exceeded", "context_length_exceeded", "incomplete",
}  # fmt: skip
_FILTER_REASONS = {
    "content_filter", "content_filtered", "refusal", "sensitive", "safety", "recitation",
    "blocklist", "prohibited_content", "spii", "guardrail_intervened", "image_safety",
    "image_prohibited_content", "image_recitation", "model_armor",
}  # fmt: skip
INVALID_CALL_REASONS = {"function_call_filter", "malformed_function_call", "unexpected_tool_call"}
_FAILURE_REASONS = {
    "error", "network_error", "insufficient_system_resource", "abort", "aborted", "cancelled",
    "timeout", "schema_enforcement_failed", "in_progress", "queued", "too_many_tool_calls",
    "malformed_response",
}  # fmt: skip
_ABNORMAL_REASONS = _TRUNCATION_REASONS | _FILTER_REASONS | INVALID_CALL_REASONS | _FAILURE_REASONS
_USAGE_FIELDS = "input_tokens", "output_tokens", "output_tokens_details"
_CHAT_USAGE_FIELDS = "prompt_tokens", "completion_tokens", "completion_tokens_details"
_CACHED_TOKEN_FIELDS = (
    "prompt_tokens_details", "input_tokens_details", "prompt_token_details",
    "prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens",
)  # fmt: skip
_SHAPE_ERRORS = (
    ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError,
)  # fmt: skip
"""The exceptions that JSON of an unexpected shape causes."""


class ResponseDecoder(ABC):
    """Decodes one response. Call `feed` with the body, split at any offsets, and then `close`."""

    protocol: ClassVar[str]
    event_decoder: ClassVar[Decoder[Any]] = JSON_DECODER
    body_decoder: ClassVar[Decoder[Any]] = JSON_DECODER
    stream_blocks = False

    def __init__(
        self, origin: str, tool_names: Collection[str], stream_arguments: bool = False
    ) -> None:
        self.stream_arguments = stream_arguments
        self.text_parts: list[str] = []
        self.reasoning_parts: list[str] = []
        self.refusal = ""
        self.accumulator = ToolCallAccumulator(tool_names)
        self.complete_calls: list[RawToolCall] = []
        """The calls that need no accumulator."""
        self.chunks: list[ResponseChunk] = []
        """The chunks that `feed` returns next."""
        self.notes: list[str] = []
        self.used_hosted_tool = False
        self._origin = origin
        self._byte_count = self._cache_write_tokens = 0
        self.start_body()

    def start_body(self, previous_usage: Usage | None = None) -> None:
        """Prepare for an HTTP body. A paused or background response spans several."""
        self.is_complete = False
        """Whether the end of the body has been decoded."""
        self.finish_reason = ""
        self.poll_path = ""
        """The path at which to get the response, if it is still running in the background."""
        self.usage: dict[str, Any] = {}
        """The last usage object. Some servers repeat it in every chunk."""
        self._finish_detail = ""
        self._previous_usage = previous_usage
        self._sse = SSEDecoder(self.event_decoder.decode, self.body_decoder.decode)

    @abstractmethod
    def decode_events(self, events: list[Any]) -> None:
        """Decode the events of a stream, up to the one that sets `is_complete`."""

    @abstractmethod
    def decode_body(self, body: Any) -> None:
        """Decode a non-streamed body, and set `is_complete` if it is a response."""

    @abstractmethod
    def build_extra(self, content: str) -> dict[str, Any]:
        """Return the data that the provider requires back with the message."""

    def flush_pending(self) -> None:  # noqa: B027
        """Decode the data that was deferred to the end of the body."""

    @property
    def is_stream(self) -> bool:
        return bool(self._sse.is_stream)

    @property
    def has_calls(self) -> bool:
        return bool(self.complete_calls or self.accumulator.calls)

    @property
    def is_paused(self) -> bool:
        """Whether the server continues this turn when the response is sent back to it."""
        return self.finish_reason == "pause_turn" and not self.has_calls

    def feed(self, data: bytes) -> list[ResponseChunk]:
        """Return the chunks that `data` completes."""
        self._byte_count += len(data)
        if self._byte_count > MAX_REPLY_BYTES:
            raise ReplyError(f"the response is larger than {MAX_REPLY_BYTES >> 20} MB, the limit.")
        try:
            if not self.is_complete and (values := self._sse.feed(data)):
                self._decode_values(values)
        except _SHAPE_ERRORS as error:
            raise self._create_protocol_error(error) from None
        if self.is_complete and self.has_calls:
            return []  # `close` returns them with the response, so no call needs an early start.
        chunks, self.chunks = self.chunks, []
        return chunks

    def close(self, network_error: ModelError | None = None) -> list[ResponseChunk]:
        """Return the last chunks and the response. `network_error` is why the body ended early."""
        try:
            if not self.is_complete and (values := self._sse.close()):
                self._decode_values(values)
            self.flush_pending()
            self._check_finish_reason(network_error)
            chunks, self.chunks = self.chunks if self._sse.is_stream else [], []
            return [*chunks, self._build_response()]
        except _SHAPE_ERRORS as error:
            raise self._create_protocol_error(error) from None

    def append_text(self, text: Any) -> None:
        if text := require_text(text):
            self.text_parts.append(text)
            self.chunks.append(Text(text))

    def append_reasoning(self, text: Any) -> None:
        if text := require_text(text):
            self.reasoning_parts.append(text)
            self.chunks.append(Reasoning(text))

    def add_call_delta(self, delta: ToolCallDelta) -> PartialToolCall:
        """Add a fragment of a streamed call, and return that call."""
        accumulator = self.accumulator
        previous_count = len(accumulator.calls)
        call, was_complete = accumulator.add_delta(delta)
        is_new = len(accumulator.calls) > previous_count
        if is_new and self.finish_reason not in _ABNORMAL_REASONS:
            self.finish_reason = ""  # Some servers send a finish reason after each call.
        if self.stream_arguments and not was_complete:
            self.chunks += accumulator.take_arguments_delta(call)
        if is_new or call.value is not None:
            self.chunks += accumulator.take_completed_calls()
        return call

    def add_complete_call(self, call: ToolCallDelta) -> None:
        self.complete_calls.append(RawToolCall(call.name, call.arguments, call.id, call.extra))

    def set_finish_reason(self, value: Any) -> None:
        # Gemini appends the cause, as in "content_filter: RECITATION".
        reason = str(value).partition(":")[0].strip().lower()
        # A later "stop" must not hide a truncation or a failure.
        if reason not in _NULL_REASONS and self.finish_reason not in _ABNORMAL_REASONS:
            self.finish_reason, self._finish_detail = reason, str(value)[:200]

    def tag_extra(self, extra: dict[str, Any]) -> dict[str, Any] | None:
        """Return `extra` as plain JSON data, tagged with the only model that accepts it back."""
        if not extra:
            return None
        data = encode_json({self.protocol: {"origin": self._origin, **extra}})
        check_nesting(data.decode())
        return msgspec.json.decode(data, type=dict[str, Any])

    def parse_usage(self) -> Usage:
        """Parse `usage` under the field names of Chat Completions, Responses or DashScope."""
        usage = self.usage
        is_chat = "prompt_tokens" in usage or "completion_tokens" in usage
        input_name, output_name, details_name = _CHAT_USAGE_FIELDS if is_chat else _USAGE_FIELDS
        input_count = get_token_count(usage, input_name)
        output_count = get_token_count(usage, output_name)
        cached_count = reasoning_count = 0
        for name in filter(usage.__contains__, _CACHED_TOKEN_FIELDS):
            cached_count = cached_count or get_token_count(usage, name, "cached_tokens")
        if details_name in usage:
            reasoning_count = get_token_count(usage, details_name, "reasoning_tokens")
        # Gemini counts reasoning tokens only in total_tokens.
        unlisted_count = max(get_token_count(usage, "total_tokens") - input_count - output_count, 0)
        if input_count and not reasoning_count:
            reasoning_count = unlisted_count
        return Usage(input_count, output_count + unlisted_count, cached_count, reasoning_count)

    def _decode_values(self, values: list[Any]) -> None:
        if self._sse.is_stream:
            done_index = values.index(DONE) if DONE in values else None
            self.decode_events(values[:done_index])
            self.is_complete |= done_index is not None
        elif isinstance(values[0], list):
            self.decode_events(values[0])
        else:
            self.decode_body(values[0])

    def _check_finish_reason(self, network_error: ModelError | None) -> None:
        reason = self.finish_reason
        if not (self.is_complete or reason):
            raise network_error or self._create_incomplete_error()
        if reason in _FILTER_REASONS or (self.refusal and not self.text_parts):
            cause = self._finish_detail if reason in _FILTER_REASONS else "refusal"
            text = self.refusal or "".join(self.text_parts)[-200:]
            error = ContentFilterError(
                f"the provider blocked the response ({cause}). {text}".strip()
            )
            error.usage = self.parse_usage()  # A blocked request, unlike a response, has none.
            raise error
        # The valid calls beside an invalid one are not the model's whole turn.
        if reason in _FAILURE_REASONS or (reason in INVALID_CALL_REASONS and self.has_calls):
            raise ModelError(
                f"the server aborted the response ({self._finish_detail}).", retryable=True
            )

    def _build_response(self) -> RawResponse:
        is_truncated = self.finish_reason in _TRUNCATION_REASONS
        calls = self.complete_calls
        if self.accumulator.calls:
            calls = calls + self.accumulator.build_calls(is_truncated)
        calls = [call for call in calls if call.name.strip() or not is_placeholder(call.arguments)]
        check_call_count(len(calls))
        for call in calls:
            check_nesting(call.arguments)
        content, usage = "".join(self.text_parts), self.parse_usage() if self.usage else Usage()
        is_rejected = self.finish_reason in INVALID_CALL_REASONS
        self._cache_write_tokens += get_token_count(self.usage, "cache_creation_input_tokens")
        return RawResponse(
            content,
            calls,
            "".join(self.reasoning_parts),
            "length" if is_truncated else "stop",
            self._previous_usage + usage if self._previous_usage else usage,
            self.tag_extra(self.build_extra(content)),
            self.notes,
            self._finish_detail if is_rejected else "",
            announced_call=not calls and (is_rejected or self.finish_reason in _TOOL_CALL_REASONS),
            used_hosted_tool=self.used_hosted_tool,
            cache_write_tokens=self._cache_write_tokens,
        )

    def _create_incomplete_error(self) -> ModelError:
        prefix = self._sse.body_prefix
        is_event_stream = b"data:" in prefix or prefix[:1] in b"de:"
        if is_event_stream or (prefix[:1] == b"{" and not self._sse.is_document):
            return NetworkError("the response ended before it was complete.", retryable=True)
        return self._create_protocol_error()

    def _create_protocol_error(self, cause: Exception | None = None) -> ReplyError:
        if isinstance(cause, RecursionError):
            return create_nesting_error()
        prefix = " ".join(self._sse.body_prefix.decode(errors="replace").split())
        return ReplyError(
            f"the response is not in the {self.protocol} protocol. Check the base URL and "
            f"protocol=. It begins: {prefix}",
            retryable=True,
        )


def require_text(value: Any) -> str:
    """Return `value` if it is a string, or "" if it is None."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError("expected a string")


def get_token_count(usage: dict[str, Any], name: str, detail_name: str = "") -> int:
    """Return the integer at `name`, or at `detail_name` in the object there, or else 0."""
    value = usage.get(name)
    if type(value) is dict:
        value = value.get(detail_name)
    return value if type(value) is int else 0
