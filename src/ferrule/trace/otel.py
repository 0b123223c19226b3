"""Report runs as OpenTelemetry spans that follow the GenAI semantic conventions.

No span is made current, because a stream returns control to its caller between any two events.
"""

from collections import deque
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from ferrule.errors import require_extra
from ferrule.events import (
    CallResult,
    CallRevised,
    CallStarted,
    Event,
    ModelRequested,
    ModelResponded,
    Note,
    Retry,
    RunEnded,
    RunResumed,
    RunStarted,
    ToolCallRequested,
    ToolProgress,
)
from ferrule.messages import Message, Usage
from ferrule.trace.plain import format_file
from ferrule.trace.span_attributes import (
    build_exception_attributes,
    build_usage_attributes,
    convert_message,
    encode_attribute,
    get_finish_reason,
    split_model_name,
    truncate_attribute,
)

with require_extra("otel", "OpenTelemetry tracing"):
    from opentelemetry import trace

_MAX_SPAN_EVENTS = 128  # The SDK's default limit.


class _OpenCall(Struct):
    """A call without a result. A read-only call gets its span only when its duration is known."""

    id: str
    name: str
    requested_at: float
    span: trace.Span | None = None
    span_events: deque[tuple[str, dict[str, Any], int]] = field(
        default_factory=lambda: deque(maxlen=_MAX_SPAN_EVENTS)
    )
    scope: _SpanScope | None = None
    """The sub-agent or script that the call runs."""


class _SpanScope(Struct):
    """The open spans of an agent or a script. The `span` of a script is that of its call."""

    span: trace.Span
    is_agent: bool
    usage: Usage = Usage()
    total_usage: Usage = Usage()
    """For the root agent, the usage including sub-agents."""
    chat_span: trace.Span | None = None
    requested_model: str = ""
    calls: dict[str, _OpenCall] = {}


class Spans:
    """An observer that creates a span for each run, request and call, under the current span.

    Args:
        tracer_provider: The destination of the spans; by default, the global provider.
        content: Also record messages, arguments, results and error messages.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, content: bool = False
    ) -> None:
        self._tracer = trace.get_tracer("ferrule", tracer_provider=tracer_provider)
        self._content = content
        self._runs: dict[str, _SpanScope] = {}

    def __call__(self, event: Event) -> None:
        if event.stored or isinstance(event, ModelRequested | ToolCallRequested | ToolProgress):
            with suppress(Exception):  # A span processor that raises must not end the run.
                self._handle_event(event)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, RunStarted | RunResumed) and not event.path:
            self._runs[event.run_id] = self._start_agent(event, None)
        elif root := self._runs.get(event.run_id):
            match event:
                case RunStarted() | RunResumed():
                    parent = self._get_scope(root, event.path[:-1], event)
                    call = _get_call(parent, event.path[-1], event.agent, event.at)
                    call.scope = self._start_agent(event, self._start_call(parent, call, event.at))
                case RunEnded() if event.path:
                    call = self._get_scope(root, event.path[:-1], event).calls[event.path[-1]]
                    scope, call.scope = call.scope, None
                    if scope:
                        self._end_scope(scope, event)
                case RunEnded():
                    del self._runs[event.run_id]
                    if root.span.is_recording() and (cost := root.total_usage.cost) is not None:
                        root.span.set_attribute("ferrule.usage.cost", float(cost))
                    self._end_scope(root, event)
                case _:
                    if isinstance(event, ModelResponded):
                        root.total_usage += event.message.usage
                    self._update_scope(self._get_scope(root, event.path, event), event)

    def _get_scope(self, root: _SpanScope, path: tuple[str, ...], event: Event) -> _SpanScope:
        """Return the scope at `path`. A script has no start event, so its scope is created here."""
        scope = root
        for call_id in path:
            call = _get_call(scope, call_id, event.agent, event.at)
            if call.scope is None:
                call.scope = _SpanScope(self._start_call(scope, call, event.at), is_agent=False)
            scope = call.scope
        return scope

    def _start_agent(self, event: RunStarted | RunResumed, parent: trace.Span | None) -> _SpanScope:
        attributes = {"agent.name": event.agent, "request.model": split_model_name(event.model)[1]}
        if isinstance(event, RunStarted):
            attributes["conversation.id"] = event.conversation
        span = self._start_span("invoke_agent", event.agent, parent, event.at, attributes)
        span.set_attribute("ferrule.run.id", event.run_id)
        span.set_attribute("ferrule.run.resumed", isinstance(event, RunResumed))
        if isinstance(event, RunStarted):
            self._record_messages(span, "input", event.input)
        return _SpanScope(span, is_agent=True)

    def _update_scope(self, scope: _SpanScope, event: Event) -> None:
        timestamp = _to_nanoseconds(event.at)
        match event:
            case ModelRequested():
                self._start_chat(scope, event)
            case ModelResponded():
                self._end_chat(scope, event)
            case Note(text=text) | Retry(reason=text):
                name = "ferrule.retry" if isinstance(event, Retry) else "ferrule.repair"
                attributes = self._build_content("ferrule.reason", text)
                (scope.chat_span or scope.span).add_event(name, attributes, timestamp)
            case ToolCallRequested():
                _get_call(scope, event.id, event.name, event.at).name = event.name
            case CallRevised():
                call = _get_call(scope, event.id, event.name, event.at)
                call.name = event.name
                attributes = self._build_content("ferrule.arguments", encode_attribute(event.args))
                attributes["ferrule.revised_by"] = event.by
                call.span_events.append(("ferrule.call_revised", attributes, timestamp))
            case ToolProgress() if event.id in scope.calls or not scope.is_agent:
                attributes = self._build_content("ferrule.progress", event.text)
                call = _get_call(scope, event.id, event.name, event.at)
                call.span_events.append(("ferrule.progress", attributes, timestamp))
            case CallStarted():
                self._start_call(scope, _get_call(scope, event.id, "", event.at), event.at)
            case CallResult():
                self._record_result(scope, event)

    def _start_chat(self, scope: _SpanScope, event: ModelRequested) -> None:
        if scope.chat_span:  # A step is requested again only after a context overflow.
            self._end_span(scope.chat_span, event.at, "ContextOverflowError")
        provider, model = split_model_name(event.model)
        attributes = {"provider.name": provider, "request.model": model}
        scope.chat_span = self._start_span("chat", model, scope.span, event.at, attributes)
        scope.requested_model = event.model
        self._record_messages(scope.chat_span, "input", event.messages)

    def _end_chat(self, scope: _SpanScope, event: ModelResponded) -> None:
        span, scope.chat_span, message = scope.chat_span, None, event.message
        if span is None:
            return
        scope.usage += message.usage
        span.set_attributes(build_usage_attributes(message.usage, include_details=True))
        span.set_attribute("gen_ai.response.finish_reasons", [get_finish_reason(message)])
        if event.model not in ("", scope.requested_model):
            provider, model = split_model_name(event.model)
            span.set_attributes({"gen_ai.provider.name": provider, "gen_ai.response.model": model})
        self._record_messages(span, "output", [message])
        if not message.tool_calls:
            self._record_messages(scope.span, "output", [message])
        self._end_span(span, event.at)

    def _start_call(self, scope: _SpanScope, call: _OpenCall, time: float) -> trace.Span:
        if call.span is None:
            attributes = {"tool.name": call.name, "tool.call.id": call.id, "tool.type": "function"}
            call.span = self._start_span("execute_tool", call.name, scope.span, time, attributes)
        return call.span

    def _record_result(self, scope: _SpanScope, event: CallResult) -> None:
        call = _get_call(scope, event.id, event.name, event.at)
        del scope.calls[event.id]
        span = self._start_call(scope, call, event.at - event.seconds)
        # `CallStarted` has no name, and it may be the first event of a call in a script.
        span.update_name(_format_span_name("execute_tool", event.name))
        span.set_attribute("gen_ai.tool.name", event.name[:200])
        if event.files:
            span.set_attribute("ferrule.tool.file_types", [file.media_type for file in event.files])
        if self._content:
            arguments = truncate_attribute(encode_attribute(event.args))
            span.set_attribute("gen_ai.tool.call.arguments", arguments)
            span.set_attribute("gen_ai.tool.call.result", truncate_attribute(event.text))
            if event.files:
                span.set_attribute("ferrule.tool.files", [*map(format_file, event.files)])
        if traceback := event.traceback:
            attributes = build_exception_attributes(traceback, include_content=self._content)
            call.span_events.append(("exception", attributes, _to_nanoseconds(event.at)))
        error_type = ""
        if event.unknown_outcome:
            error_type = "unknown_outcome"
        elif event.is_error:
            error_type = "tool_error" if event.ran else "not_run"
        if call.scope:
            self._end_scope(call.scope, RunEnded("done", error_type, at=event.at))
        self._end_call(call, event.at, error_type, event.text)

    def _end_scope(self, scope: _SpanScope, event: RunEnded) -> None:
        """End every span that is open in `scope`, children first."""
        error_type = event.error_type or ("cancelled" if event.status == "cancelled" else "")
        if scope.chat_span:
            self._end_span(scope.chat_span, event.at, error_type, event.error)
        unknown_names = {call.name for call in event.pending if call.reason == "unknown_outcome"}
        for call in scope.calls.values():
            if error_type:
                self._start_call(scope, call, call.requested_at)
            if call.scope:
                self._end_scope(call.scope, event)
            is_unknown = call.name in unknown_names
            self._end_call(call, event.at, error_type or ("unknown_outcome" if is_unknown else ""))
        if scope.is_agent:
            scope.span.set_attributes(build_usage_attributes(scope.usage, include_details=False))
            scope.span.set_attribute("ferrule.run.status", event.status)
            self._end_span(scope.span, event.at, error_type, event.error)

    def _end_call(self, call: _OpenCall, time: float, error_type: str, message: str = "") -> None:
        if call.span:
            for span_event in call.span_events:
                call.span.add_event(*span_event)
            self._end_span(call.span, time, error_type, message)

    def _start_span(
        self,
        operation: str,
        name: str,
        parent: trace.Span | None,
        time: float,
        attributes: dict[str, str],
    ) -> trace.Span:
        attributes["operation.name"] = operation
        return self._tracer.start_span(
            _format_span_name(operation, name),
            trace.set_span_in_context(parent) if parent else None,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            {f"gen_ai.{key}": value[:200] for key, value in attributes.items() if value},
            start_time=_to_nanoseconds(time),
        )

    def _end_span(
        self, span: trace.Span, time: float, error_type: str = "", message: str = ""
    ) -> None:
        if error_type:
            span.set_attribute("error.type", error_type)
            description = truncate_attribute(message) if self._content else None
            span.set_status(trace.StatusCode.ERROR, description)
        span.end(_to_nanoseconds(time))

    def _record_messages(self, span: trace.Span, direction: str, messages: list[Message]) -> None:
        if self._content and span.is_recording():
            value = encode_attribute([*map(convert_message, messages)])
            span.set_attribute(f"gen_ai.{direction}.messages", value)

    def _build_content(self, key: str, text: str) -> dict[str, Any]:
        return {key: truncate_attribute(text)} if self._content else {}


def _get_call(scope: _SpanScope, call_id: str, name: str, time: float) -> _OpenCall:
    if call_id not in scope.calls:
        scope.calls[call_id] = _OpenCall(call_id, name, time)
    return scope.calls[call_id]


def _format_span_name(operation: str, name: str) -> str:
    return f"{operation} {name[:100]}".rstrip()


def _to_nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
