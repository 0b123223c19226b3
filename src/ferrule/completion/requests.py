"""Get one complete response: select the model and dialect, retry, and fall back."""

import time
lazy import random

from ferrule.completion.availability import is_outage
from ferrule.completion.interfaces import (
    CompletionRequest,
    CompletionResult,
    EventSink,
    ModelConfig,
    ModelIO,
    Relay,
)
from ferrule.completion.response_reader import read_response
from ferrule.dialects import Dialect, ParsedResponse, get_dialect
from ferrule.errors import ModelError, ReplyError, RequestTimeoutError, ToolsUnsupportedError
from ferrule.events import Note, Retry
from ferrule.messages import Message, Usage
from ferrule.providers.backend import MAX_CALLS_PER_REPLY, QuirkEnabledError, RawResponse

MAX_QUIRK_RETRIES = 6
MAX_RETRY_DELAY_SECONDS = 120.0
MAX_RETRY_DELAY_BEFORE_FALLBACK_SECONDS = 2.0


async def request_completion(
    io: ModelIO, sink: EventSink, completion: CompletionRequest
) -> CompletionResult:
    """Return a non-empty response from the first available model, or raise `ModelError`."""
    primary = completion.model
    if not primary.fallbacks:
        return await _request_with_retries(io, sink, completion, primary, has_fallback=False)
    models = sorted((primary, *primary.fallbacks), key=lambda m: m.availability.is_cooling_down)
    failures: list[str] = []
    while True:
        model = models.pop(0)
        try:
            result = await _request_with_retries(io, sink, completion, model, bool(models))
        except ModelError as error:
            if is_outage(error) and not isinstance(error, ReplyError):
                model.availability.record_outage(error)
            if not (models and is_outage(error)):
                if failures:
                    error.args = (f"{error} Earlier failures: {' '.join(failures)}",)
                raise
            failures.append(f"{model.backend.name}: {error}")
            await sink.emit(Retry(str(error)))
            await sink.emit(
                Note(f"{model.backend.name} is unavailable: fell back to {models[0].backend.name}")
            )
        else:
            model.availability.record_success()
            return result


async def _request_with_retries(
    io: ModelIO,
    sink: EventSink,
    completion: CompletionRequest,
    model: ModelConfig,
    has_fallback: bool,
) -> CompletionResult:
    backend = model.backend
    # The constrained dialect is the only native calling that its backends have.
    is_automatic = model.dialect == "auto" or (
        model.dialect == "native" and backend.text_dialect == "constrained"
    )
    failure_count = quirk_count = 0
    usage: Usage | None = None
    while True:
        dialect_name = model.dialect
        if is_automatic:
            dialect_name = "native" if backend.supports_tools else backend.text_dialect
        dialect: Dialect | None = get_dialect(dialect_name)
        try:
            while dialect:
                raw, parsed = await read_response(io, sink, completion, backend, dialect)
                spent = raw.usage.attribute_to(backend.name, time.time())
                usage = usage + spent if usage else spent
                dialect = parsed.next_dialect
            assert usage
            message = _build_message(raw, parsed, usage, completion.relay)
            for note in (*raw.notes, *parsed.notes):
                await sink.emit(Note(note))
            return CompletionResult(message, parsed.feedback, backend.name)
        except QuirkEnabledError as error:
            quirk_count += 1
            if quirk_count > MAX_QUIRK_RETRIES:
                raise
            await sink.emit(Note(str(error)))
        except ModelError as error:
            if (
                isinstance(error, ToolsUnsupportedError)
                and is_automatic
                and dialect_name == "native"
            ):
                backend.supports_tools = False
                if backend.text_dialect != "constrained":  # That one is its backend's default.
                    text = f"{backend.name} has no native tools: switched to {backend.text_dialect}"
                    await sink.emit(Note(text))
                continue
            delay = error.retry_after or min(0.5 * 2**failure_count, 8.0)
            failure_count += 1
            if failure_count > model.max_retries or not _should_retry(error, delay, has_fallback):
                raise
            await sink.emit(Retry(str(error)))
            if not isinstance(error, ReplyError):  # An empty response does not indicate overload.
                await io.sleep(delay + random.uniform(0, min(delay / 4, 1)))


def _should_retry(error: ModelError, delay: float, has_fallback: bool) -> bool:
    if not has_fallback:
        return error.retryable and delay <= MAX_RETRY_DELAY_SECONDS
    is_slow = isinstance(error, RequestTimeoutError)
    return error.retryable and not is_slow and delay <= MAX_RETRY_DELAY_BEFORE_FALLBACK_SECONDS


def _build_message(
    raw: RawResponse, parsed: ParsedResponse, usage: Usage, relay: Relay | None
) -> Message:
    if len(parsed.calls) > MAX_CALLS_PER_REPLY:
        raise ReplyError(
            f"The response has {len(parsed.calls)} calls, over the limit of "
            f"{MAX_CALLS_PER_REPLY}, so none was run. Split the request into smaller ones."
        )
    content = parsed.content
    if not (parsed.calls or content.strip()):
        if parsed.feedback:
            content = "(unreadable reply)"  # Servers reject an empty message in the history.
        elif raw.used_hosted_tool:
            content = "(hosted tool output)"  # The provider's items are in `extra`.
        elif relay and relay.accepts_empty_response(raw, parsed):
            content = ""
        elif raw.finish == "length":
            raise ReplyError(
                "The response reached the token limit before any text. Increase max_tokens."
            )
        else:
            raise ReplyError("The model's response was empty. Retry later.", retryable=True)
    return Message(
        "assistant",
        content,
        parsed.calls,
        reasoning=parsed.reasoning,
        extra=raw.extra,
        usage=usage,
        finish=raw.finish,
    )
