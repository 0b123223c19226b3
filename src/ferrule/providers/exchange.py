"""The state of one model request, shared by the synchronous and asynchronous paths. No I/O.

A model request is usually one HTTP request. It takes more if the server pauses the turn, runs it
in the background, or rejects a tool result's attachments. No error that leaves this module
contains a key or is chained to an exception that does.
"""

import re
import time
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ferrule.errors import ModelError, NetworkError, RequestTimeoutError
from ferrule.messages import Message, Usage
from ferrule.providers.backend import ModelRequest, QuirkEnabledError, RawResponse, ResponseChunk
from ferrule.providers.credentials import Credentials
from ferrule.providers.decoder import ResponseDecoder
from ferrule.providers.encoder_selector import EncoderSelector, detect_quirk
from ferrule.providers.error_response import ErrorResponse
from ferrule.providers.tool_mapping import CallRestorer
from ferrule.transport.route import Route
lazy from ferrule.providers.attachments import has_binary_attachments, omit_tool_attachments
lazy from ferrule.transport.transfer import HTTPRequest

MAX_CONTINUATIONS = 16
MAX_FOLLOW_UP_RETRIES = 3
MIN_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.1, 2.0
_MAX_ERROR_BYTES = 1024 * 1024
_TEMPLATE_ERROR = r"template|jinja|role|param|grammar|schema|not supported|unsupported"
"""Servers that render a chat template or a grammar report a rejected request as status 500."""
_ATTACHMENT_ERROR = r"file|audio|pdf|document|image|content|media|modal|vision|图|文件|音频"


class Endpoint(Struct, frozen=True):
    """Where and how a backend sends its HTTP requests."""

    route: Route
    base_path: str
    query: str
    headers: dict[str, str]
    credentials: Credentials
    timeout: float
    idle_timeout: float | None


class Exchange:
    """While `http_request` is set: wait `delay`, send it, and pass the response to the methods."""

    def __init__(
        self, endpoint: Endpoint, selector: EncoderSelector, request: ModelRequest
    ) -> None:
        self.http_request: HTTPRequest | None = None
        self.delay = 0.0
        self._endpoint, self._selector, self._request = endpoint, selector, request
        self._encoder = encoder = selector.encoder
        tools = encoder.get_tools(request)
        self._restorer = CallRestorer(tools) if tools.is_mapped else None
        self._deadline = time.monotonic() + endpoint.timeout
        self._continuation_count = self._retry_count = 0
        self._usage: Usage | None = None
        self._poll_path = ""
        self._schedule_post(request)

    @cached_property
    def _decoder(self) -> ResponseDecoder:
        """Created late, so that a waiting request holds fewer objects for the garbage collector."""
        return self._encoder.create_decoder(self._request)

    @property
    def needs_data(self) -> bool:
        return not self._decoder.is_complete and len(self._error_body) <= _MAX_ERROR_BYTES

    @property
    def is_complete(self) -> bool:
        """Whether the body has been decoded to its end, so that the connection can be reused."""
        return self._decoder.is_complete

    def start_response(self, status: int, headers: Mapping[str, str]) -> None:
        self._status, self._response_headers = status, headers

    def feed(self, data: bytes) -> list[ResponseChunk]:
        if self._status >= 300:
            self._error_body += data
            return []
        chunks = self._decoder.feed(data)
        if self._restorer:
            self._restorer.restore_chunks(chunks)
        return chunks

    def end_response(self) -> list[ResponseChunk]:
        """Return the remaining chunks. They end with the `RawResponse` if no request follows."""
        error = self.error
        if self._status >= 300:
            error = ErrorResponse(self._error_body, self._status)
        elif error is None or isinstance(error, NetworkError):
            try:
                chunks = self._decoder.close(error)
            except ModelError as decoder_error:
                error = decoder_error
            else:
                return self._handle_response(chunks)
        return self._handle_error(error)

    def _schedule(self, http_request: HTTPRequest, delay: float = 0.0) -> None:
        self.http_request, self.delay = http_request, delay
        self.error: ModelError | None = None
        """The error that the transport or `feed` raised."""
        self._status = 0
        self._response_headers = {}
        self._error_body = b""

    def _schedule_post(self, request: ModelRequest) -> None:
        encoder, endpoint = self._encoder, self._endpoint
        if call_ids := request.cache.get((self._selector, "rejected_attachments")):
            request = replace(request, messages=omit_tool_attachments(request.messages, call_ids))
        headers = encoder.headers | endpoint.headers
        if encoder.uses_stream(request):
            headers |= encoder.stream_headers
        for name, value in request.headers.items():
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        self._sent_request = request
        self._schedule(
            HTTPRequest(
                endpoint.route,
                "POST",
                endpoint.base_path + encoder.path + endpoint.query,
                headers,
                encoder.encode_request(request),
                endpoint.timeout,
                endpoint.idle_timeout,
                idempotent=True,
            )
        )

    def _schedule_follow_up(self) -> None:
        """Schedule the next poll, or a retry of the last poll or continuation."""
        assert self.http_request is not None
        http_request, endpoint = self.http_request, self._endpoint
        delay = min(max(self.delay * 2, MIN_DELAY_SECONDS), MAX_DELAY_SECONDS)
        if self._poll_path:
            timeout = self._deadline - time.monotonic() - delay
            if timeout <= 0:
                raise RequestTimeoutError(
                    f"{endpoint.route.host}: the background response {self._poll_path} did not "
                    f"finish within timeout={endpoint.timeout:g}. It may still be running."
                )
            target = endpoint.base_path + self._poll_path + endpoint.query
            http_request = replace(
                http_request, method="GET", target=target, body=None, timeout=timeout
            )
        self._decoder.start_body(self._usage)
        self._schedule(http_request, delay)

    def _handle_response(self, chunks: list[ResponseChunk]) -> list[ResponseChunk]:
        if self._restorer:
            self._restorer.restore_chunks(chunks)
        self._retry_count = 0
        if self._decoder.poll_path:
            self._poll_path = self._poll_path or self._decoder.poll_path
            self._schedule_follow_up()
            return []
        if not self._decoder.is_paused:
            self.http_request = None
            return chunks
        response = chunks.pop()
        assert isinstance(response, RawResponse)
        self._continuation_count += 1
        if self._continuation_count > MAX_CONTINUATIONS:
            raise ModelError(
                f"{self._endpoint.route.host} paused the turn more than {MAX_CONTINUATIONS} "
                "times. Set max_uses on the hosted tools, or split the task."
            )
        self._usage = response.usage
        self._decoder.start_body(self._usage)
        partial_turn = Message("assistant", response.content, extra=response.extra)
        self._schedule_post(
            replace(self._request, messages=[*self._request.messages, partial_turn])
        )
        return chunks

    def _handle_error(self, error: ModelError) -> list[ResponseChunk]:
        message = self._endpoint.credentials.redact_error(str(error))
        if not isinstance(error, ErrorResponse):
            user_error = self._copy_error(error, message)
        elif error.is_call_rejection(has_tools=bool(self._request.tools)):
            self.http_request = None
            return [RawResponse(error.failed_generation or "", rejected=message[:1000])]
        else:
            user_error = self._convert_error_response(error, message)
            if type(user_error) is ModelError and self._adapt_request(error, message):
                return []
        # Retrying from the start would repeat the work of a paused or background response.
        has_no_body = not 0 < self._status < 300
        if self._poll_path:
            is_follow_up_failure = has_no_body or isinstance(error, NetworkError)
        else:
            is_follow_up_failure = has_no_body and self._continuation_count > 0
        if is_follow_up_failure and user_error.retryable:
            self._retry_count += 1
            if self._retry_count <= MAX_FOLLOW_UP_RETRIES:
                self._schedule_follow_up()
                return []
            user_error.retryable = False
        raise user_error

    def _copy_error(self, error: ModelError, message: str) -> ModelError:
        host = self._endpoint.route.host
        message = message if host in message[:200] else f"{host}: {message}"
        copy = type(error)(message[:600], status=self._status or None, retryable=error.retryable)
        vars(copy).update(vars(error), status=copy.status)  # Includes `request_sent`.
        return copy

    def _convert_error_response(self, error: ErrorResponse, message: str) -> ModelError:
        error_type = error.classify("quota_is_throttling" in self._encoder.quirks)
        text = f"{self._endpoint.route.host} answered {error.status}: "
        text += message[:1000] or "(no message)"
        if error_type is ModelError and error.effective_status in (400, 422):
            options = self._encoder.get_options(self._request)
            for name in (*options.params, *options.extra_body):
                if re.search(rf"\b{re.escape(name)}\b", message):
                    text += f"\nChange or remove the option {name}."
                    break
        return error.create_error(error_type, text, self._response_headers, time.time())

    def _adapt_request(self, error: ErrorResponse, message: str) -> bool:
        """Raise `QuirkEnabledError`, or return whether a modified request was scheduled."""
        is_rejection = error.effective_status in (400, 404, 405, 415, 422)
        if self._poll_path or not (is_rejection or error.matches(_TEMPLATE_ERROR)):
            return False
        reason = f"because the server answered: {message[:200]}"
        if detected := detect_quirk(error, self._encoder, self._sent_request):
            quirk, note = detected
            self._selector.enable_quirk(quirk)
            raise QuirkEnabledError(f"{note}, {reason}", status=error.status)
        call_ids = {
            result.tool_call_id
            for result in self._sent_request.messages
            if result.role == "tool" and has_binary_attachments(result)
        }
        if self._status < 300 or not (call_ids and error.matches(_ATTACHMENT_ERROR)):
            return False
        # This is not a quirk, because one corrupt file causes the same error.
        key = self._selector, "rejected_attachments"
        self._request.cache.setdefault(key, set()).update(call_ids)
        self._decoder.notes.append(f"omitted the attachments of tool results, {reason}")
        self._schedule_post(self._sent_request)
        return True
