"""Get one valid completion for a client's request, and publish its text as it arrives."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from ferrule.completion.call_pairing import pair_calls_with_results
from ferrule.completion.interfaces import CompletionRequest, ModelConfig
from ferrule.completion.validation import ValidationOptions, request_valid_completion
from ferrule.dialects import Dialect, ParsedResponse
from ferrule.dialects.scanner import contains_call_markup
from ferrule.errors import ContentFilterError, ModelError
from ferrule.events import Event, Note, Reasoning, Retry, Text
from ferrule.gateway.client_request import ClientRequest
from ferrule.gateway.error_mapping import MAX_RETRY_AFTER_SECONDS
from ferrule.gateway.protocols.writer import Delta, Reply
from ferrule.gateway.request_log import RequestLog
from ferrule.gateway.text_stream import TextStream
from ferrule.gateway.translation import (
    list_ignored_fields,
    select_models,
    translate_messages,
    translate_request,
)
from ferrule.gateway.turn_state import TurnStateStore
from ferrule.messages import Message, Usage
from ferrule.providers.backend import (
    Backend,
    CompletedBlock,
    ModelRequest,
    RawResponse,
    ResponseChunk,
)
from ferrule.runtime.executors.aio import AsyncExecutor

type DeltaHandler = Callable[[list[Delta]], Awaitable[None]]


class UpstreamSession:
    """The `ModelIO`, `EventSink` and `Relay` of one client request."""

    def __init__(self, client: ClientRequest, log: RequestLog, on_deltas: DeltaHandler) -> None:
        self.has_listeners = client.stream
        self._refusal = ""
        self._cache_write_tokens = 0
        self._streamed_block_count = 0
        """The number of the last response's hosted tool blocks that the client has."""
        self._client, self._log, self._on_deltas = client, log, on_deltas
        self._executor = AsyncExecutor()
        self._text = TextStream()
        self._error: ModelError | None = None
        """The error that ended the last upstream request."""
        self._pending_chunks: list[ResponseChunk] = []
        self._upstream_protocol = ""
        self._empty_response_count = 0

    async def request_reply(
        self, model: ModelConfig, headers: dict[str, str], states: TurnStateStore
    ) -> Reply:
        """Return the response for the client, which has only valid calls."""
        message, feedback = await self._request_message(model, headers)
        has_rejected_call = bool(feedback) or any(call.problem for call in message.tool_calls)
        message, token = states.save_state(message, feedback)
        self._log.call_count = len(message.tool_calls)
        return Reply(
            message,
            token,
            self._refusal,
            has_rejected_call,
            self._streamed_block_count,
            self._cache_write_tokens,
        )

    async def _request_message(
        self, model: ModelConfig, headers: dict[str, str]
    ) -> tuple[Message, str]:
        """Return the response, and the error text about any call in it that could not be parsed.

        A call with a `problem` is not for the client. `finish` may be "content_filter".
        """
        client, log, toolset = self._client, self._log, self._client.tools.toolset
        request = ModelRequest(
            pair_calls_with_results(client.messages, set()),
            toolset.tools,
            client.tool_choice,
            client.parallel_calls,
            client.stream,
            cache=dict(client.tools.encodings),
            hosted_tools=toolset.hosted_tools,
            headers=headers,
        )
        model = select_models(client, model, log.notes)
        completion = CompletionRequest(model, request, toolset, relay=self)
        options = ValidationOptions(
            partial(client.tools.check_call, notes=log.notes),
            allow_parallel_calls=client.parallel_calls,
            allow_partial_result=True,
            on_rejection=lambda description: log.notes.append(f"rejected {description}"),
        )
        try:
            result = await request_valid_completion(self, self, completion, options)
        except ContentFilterError as error:
            if not isinstance(error.usage, Usage):
                raise
            log.usage += error.usage
            self._refusal = str(error)
            return Message("assistant", usage=log.usage, finish="content_filter"), ""
        finally:
            await self._executor.close()
        client.tools.store_encodings(request.cache)
        message = result.message
        message.usage = log.usage
        if text := self._text.finish(has_calls=bool(message.tool_calls)):
            await self._on_deltas([Text(text)])
        return message, result.feedback

    def adapt_request(
        self, request: ModelRequest, backend: Backend, dialect: Dialect
    ) -> tuple[ModelRequest, ModelRequest]:
        messages, notes = translate_messages(self._client, request.messages, backend, dialect)
        self._log.notes += [note for note in notes if note not in self._log.notes]
        sent_request = dialect.build_request(replace(request, messages=messages))
        if request.tool_choice == "none" and dialect.name in ("native", "react", "json"):
            # Call markup is then parsed as a call and rejected, instead of passing as the answer.
            request = replace(request, tool_choice="auto")
        return translate_request(self._client, sent_request, backend), request

    def accepts_empty_response(self, raw: RawResponse, parsed: ParsedResponse) -> bool:
        """Return True unless a call may have been lost, or a retry may produce the answer."""
        client, toolset = self._client, self._client.tools.toolset
        self._empty_response_count += 1
        if not toolset.tools or client.tool_choice == "none":
            return True
        if client.tool_choice == "auto" and not contains_call_markup(parsed.reasoning, toolset):
            turns = (m for m in reversed(client.messages) if m.role == "assistant")
            follows_results = bool(next(turns, Message("assistant")).tool_calls)
            # Anthropic's models may end such a turn with no text. The call parser of another
            # server may have discarded a call, so its response is requested once more.
            is_confirmed = self._upstream_protocol == "anthropic" or self._empty_response_count > 1
            if raw.finish == "length" or (follows_results and is_confirmed):
                return True
        self._log.notes.append("rejected an empty response")
        return False

    async def send_request(self, backend: Backend, request: ModelRequest) -> None:
        self._upstream_protocol = backend.active_protocol
        self._pending_chunks, self._streamed_block_count = [], 0
        self._log.model_name = backend.name
        self._log.ignored_fields = list_ignored_fields(self._client, backend)
        self._log.upstream_request_count += 1
        self._text.start_attempt(was_interrupted=self._error is not None)
        self._error = None
        await self._executor.send_request(backend, request)

    async def receive_chunks(self) -> list[ResponseChunk]:
        """Return the chunks up to the next block, which is sent once their text is published."""
        chunks = self._pending_chunks or await self._read_chunks()
        if chunks and type(block := chunks[0]) is CompletedBlock:
            self._streamed_block_count += block.fields.get("type") != "text"
            if self._client.stream:
                await self._on_deltas([block])
            chunks = chunks[1:]
        end = next((i for i, c in enumerate(chunks) if type(c) is CompletedBlock), len(chunks))
        self._pending_chunks = chunks[end:]
        return chunks[:end]

    async def _read_chunks(self) -> list[ResponseChunk]:
        try:
            chunks = await self._executor.receive_chunks()
        except ModelError as error:
            self._error = error
            if (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
                error.retryable = False
            raise
        if chunks and type(response := chunks[-1]) is RawResponse:
            self._log.usage += response.usage  # Also that of a model that then fell back.
            self._cache_write_tokens += response.cache_write_tokens
        return chunks

    async def sleep(self, seconds: float) -> None:
        await self._executor.sleep(seconds)

    async def emit(self, event: Event) -> None:
        if type(event) is Note:
            self._log.add_note(event.text, self._client.tools.toolset)
        elif type(event) is Retry:  # Its reason may quote arguments.
            self._log.was_retried = True
            if self._error:
                self._log.notes.append(f"retried after {type(self._error).__name__}")

    async def publish_chunks(self, events: list[Event]) -> None:
        deltas: list[Delta] = []
        text_parts: list[str] = []
        for event in (*events, None):
            if type(event) is Text:
                text_parts.append(event.text)
                continue
            # Chunks that arrived together leave as one event.
            if text_parts and (text := self._text.feed("".join(text_parts))):
                deltas.append(Text(text))
            text_parts.clear()
            if type(event) is Reasoning:
                deltas.append(event)
            elif type(event) is Retry:
                self._log.notes.append("could not withdraw text that was not the answer")
                self._text.start_attempt(was_interrupted=False)
        if deltas:
            await self._on_deltas(deltas)
