"""AG-UI 1.0: parse a `RunAgentInput`, and encode updates as AG-UI events."""

from collections.abc import Iterator
from contextlib import suppress
from os import urandom
from typing import Any, Literal

from msgspec import Struct
from starlette.exceptions import HTTPException

from ferrule.events import PendingCall
from ferrule.media import File, Image
from ferrule.providers.json_codec import encode_json
from ferrule.serialization import to_jsonable
from ferrule.web.client_input import (
    ClientInput,
    Decision,
    UserMessage,
    convert_value,
    count_trailing_user_messages,
    create_client_result,
    create_user_message,
    decode_attachment,
    decode_data_url,
    parse_decision,
)
from ferrule.web.error_messages import ClientError
from ferrule.web.updates import (
    CallUpdate,
    OutputUpdate,
    TextDelta,
    TextKind,
    TextWithdrawal,
    Update,
    WireEvent,
)

_EVENT_PREFIXES = {"text": "TEXT_MESSAGE", "reasoning": "REASONING_MESSAGE"}
_DECISION_PROPERTIES = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
_RESPONSE_SCHEMAS = {
    "approval": {
        "type": "object",
        "properties": _DECISION_PROPERTIES | {"editedArgs": {"type": "object"}},
        "required": ["approved"],
    },
    "unknown_outcome": {"type": "object", "properties": _DECISION_PROPERTIES | {"result": {}}},
}


class _ContentSource(Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class _InputPart(Struct):
    type: str
    text: str = ""
    source: _ContentSource | None = None


class _HistoryCall(Struct):
    id: str
    function: dict[str, Any]


class _HistoryMessage(Struct, rename="camel"):
    role: str
    id: str = ""
    content: Any = None
    tool_calls: list[_HistoryCall] | None = None
    tool_call_id: str | None = None
    error: str | None = None


class _ResumeEntry(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _RunAgentInput(Struct, rename="camel"):
    thread_id: str
    run_id: str = ""
    messages: list[_HistoryMessage] = []
    tools: list[dict[str, Any]] | None = None
    resume: list[_ResumeEntry] | None = None


def parse_request(body: dict[str, Any]) -> tuple[ClientInput, AGUIEncoder]:
    request = convert_value(body, _RunAgentInput, "AG-UI request")
    history = [each for each in request.messages if each.role in ("user", "assistant", "tool")]
    first_index = len(history) - count_trailing_user_messages([each.role for each in history])
    decisions = [
        parse_decision(entry.interrupt_id, entry.payload)
        if entry.status == "resolved"
        else Decision(entry.interrupt_id, "deny", "")
        for entry in request.resume or ()
    ]
    turn_index = len(history)
    while turn_index and history[turn_index - 1].role != "user":
        turn_index -= 1
    decisions += [_parse_result(each) for each in history[turn_index:] if each.role == "tool"]
    messages = [_parse_user_message(each) for each in history[first_index:]]
    client = ClientInput(request.thread_id, messages, decisions, request.tools or ())
    client.earlier_decisions = list(_parse_earlier_results(history[:turn_index]))
    return client, AGUIEncoder(request, body.get("messages", []))


def _is_client_result(message: _HistoryMessage) -> bool:
    return message.role == "tool" and message.id != _format_result_id(message.tool_call_id or "")


def _format_result_id(call_id: str) -> str:
    return f"{call_id}:result"


def _parse_result(message: _HistoryMessage) -> Decision:
    parts = _parse_content(message.content)
    value = parts[0] if len(parts) == 1 else parts
    return create_client_result(message.tool_call_id or "", value, message.error)


def _parse_earlier_results(messages: list[_HistoryMessage]) -> Iterator[Decision]:
    for message in filter(_is_client_result, messages):
        with suppress(HTTPException):  # An invalid one must not block every later request.
            yield _parse_result(message)


def _parse_user_message(message: _HistoryMessage) -> UserMessage:
    return create_user_message(message.id, _parse_content(message.content))


def _parse_content(content: Any) -> list[str | Image | File]:
    if content is None or isinstance(content, str):
        return [content or ""]
    parts: list[str | Image | File] = []
    for part in convert_value(content, list[_InputPart], "message content"):
        if part.type == "text":
            parts.append(part.text)
        elif part.source is None:
            raise HTTPException(400, f"A content part of type {part.type!r:.50} needs a source.")
        elif part.source.type == "data":
            parts.append(decode_attachment(part.source.value, part.source.mime_type))
        else:
            parts.append(decode_data_url(part.source.value))
    return parts


class AGUIEncoder:
    """AG-UI cannot delete text, so this mirrors the client's messages to send a snapshot."""

    headers: dict[str, str] = {}
    trailer = b""

    def __init__(self, request: _RunAgentInput, client_messages: list[dict[str, Any]]) -> None:
        self._run_fields = {"threadId": request.thread_id, "runId": request.run_id or _create_id()}
        self._messages = {message.get("id") or _create_id(): message for message in client_messages}
        self._functions = {
            call["id"]: call["function"]
            for message in client_messages
            for call in message.get("toolCalls") or ()
        }
        self._result_ids = {m.tool_call_id: m.id for m in request.messages if m.role == "tool"}
        self._message_ids: dict[tuple[str, str], str] = {}
        """By step id and a key: "text", "reasoning", or the parent of nested calls."""
        self._text_chunks: dict[str, list[str]] = {}
        self._open_message: tuple[TextKind, str] | None = None
        self._interrupts: list[WireEvent] = []
        self._client_call_ids: list[str] = []
        self._result: WireEvent = {}

    def start_stream(self) -> Iterator[WireEvent]:
        yield {"type": "RUN_STARTED", **self._run_fields}

    def encode_update(self, update: Update) -> Iterator[WireEvent]:
        match update:
            case TextDelta():
                yield from self._encode_text(update)
            case TextWithdrawal():
                yield from self._withdraw_text(update.step_id)
            case CallUpdate():
                yield from self._encode_call(update)
            case OutputUpdate(is_final=True):
                if update.output is not None:
                    self._result = {"result": to_jsonable(update.output)}
            case OutputUpdate():
                yield _create_activity(update.id, "partial_output", {"output": update.output})
            case _:
                yield from self._close_message()

    def finish_stream(self, error: ClientError | None) -> Iterator[WireEvent]:
        yield from self._close_message()
        if error:
            yield {"type": "RUN_ERROR", "message": error.message, "code": error.code}
            return
        outcome: WireEvent = {"type": "success"}
        if self._interrupts:
            outcome = {"type": "interrupt", "interrupts": self._interrupts}
        elif self._client_call_ids:
            outcome["pendingToolCallIds"] = self._client_call_ids
        yield {"type": "RUN_FINISHED", **self._run_fields, "outcome": outcome, **self._result}

    def _encode_text(self, delta: TextDelta) -> Iterator[WireEvent]:
        role = "assistant" if delta.kind == "text" else "reasoning"
        message_id = self._get_message(delta.step_id, delta.kind, role)["id"]
        prefix = _EVENT_PREFIXES[delta.kind]
        if self._open_message != (delta.kind, message_id):
            yield from self._close_message()
            self._open_message = delta.kind, message_id
            if delta.kind == "reasoning":
                yield {"type": "REASONING_START", "messageId": message_id}
            yield {"type": f"{prefix}_START", "messageId": message_id, "role": role}
        self._text_chunks.setdefault(message_id, []).append(delta.text)
        yield {"type": f"{prefix}_CONTENT", "messageId": message_id, "delta": delta.text}

    def _close_message(self) -> Iterator[WireEvent]:
        if self._open_message:
            (kind, message_id), self._open_message = self._open_message, None
            yield {"type": f"{_EVENT_PREFIXES[kind]}_END", "messageId": message_id}
            if kind == "reasoning":
                yield {"type": "REASONING_END", "messageId": message_id}

    def _withdraw_text(self, step_id: str) -> Iterator[WireEvent]:
        yield from self._close_message()
        for kind in _EVENT_PREFIXES:
            self._messages.pop(self._message_ids.pop((step_id, kind), ""), None)
        messages = [
            message | {"content": "".join(chunks)}
            if (chunks := self._text_chunks.get(id))
            else message
            for id, message in self._messages.items()
        ]
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _encode_call(self, call: CallUpdate) -> Iterator[WireEvent]:
        is_new = call.id not in self._functions
        function = {"name": call.name, "arguments": encode_json(call.args).decode()}
        if self._functions.get(call.id) != function:
            yield from self._close_message()
            start: WireEvent = {"toolCallId": call.id, "toolCallName": call.name}
            if is_new:
                message = self._get_message(call.step_id, call.parent_id or "text", "assistant")
                entry = {"id": call.id, "type": "function", "function": function}
                message.setdefault("toolCalls", []).append(entry)
                start["parentMessageId"] = message["id"]
            if call.parent_id:
                start["metadata"] = {"parentToolCallId": call.parent_id}
            self._functions.setdefault(call.id, function).update(function)
            yield {"type": "TOOL_CALL_START", **start}
            yield {"type": "TOOL_CALL_ARGS", "toolCallId": call.id, "delta": function["arguments"]}
            yield {"type": "TOOL_CALL_END", "toolCallId": call.id}
        if call.result:
            id = self._result_ids.get(call.id) or _format_result_id(call.id)
            fields = {"role": "tool", "toolCallId": call.id, "content": call.result.text}
            metadata = {"isError": call.result.is_error, "seconds": call.result.seconds}
            self._messages[id] = {"id": id, **fields, "metadata": metadata}
            yield {"type": "TOOL_CALL_RESULT", "messageId": id, **fields, "metadata": metadata}
        elif call.progress:
            content = {"toolCallId": call.id, "text": call.progress}
            yield _create_activity(f"{call.id}:progress", "tool_progress", content)
        elif call.pending and call.pending.reason != "external":
            self._interrupts.append(_create_interrupt(call.id, call.pending))
        elif call.pending and (is_new or call.pending.id != call.id):  # It was just approved.
            self._client_call_ids.append(call.id)

    def _get_message(self, step_id: str, key: str, role: str) -> dict[str, Any]:
        if (step_id, key) not in self._message_ids:
            id = self._message_ids[step_id, key] = _create_id()
            self._messages[id] = {"id": id, "role": role}
        return self._messages[self._message_ids[step_id, key]]


def _create_interrupt(call_id: str, pending: PendingCall) -> WireEvent:
    return {
        "id": pending.id,
        "reason": "tool_call" if pending.reason == "approval" else pending.reason,
        "message": f"{pending.name} {pending.why}.",
        "toolCallId": call_id,
        "responseSchema": _RESPONSE_SCHEMAS[pending.reason],
    }


def _create_activity(id: str, activity_type: str, content: dict[str, Any]) -> WireEvent:
    return {
        "type": "ACTIVITY_SNAPSHOT",
        "messageId": id,
        "activityType": activity_type,
        "content": content,
    }


def _create_id() -> str:
    return urandom(8).hex()
