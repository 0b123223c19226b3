"""The AI SDK's UI message stream: parse a chat request, and encode updates as its chunks."""

from collections.abc import Iterator
from os import urandom
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException

from ferrule.events import CallResult
from ferrule.serialization import to_jsonable
from ferrule.web.client_input import (
    ClientInput,
    Decision,
    UserMessage,
    convert_value,
    count_trailing_user_messages,
    create_client_result,
    create_user_message,
    decode_data_url,
    parse_decision,
    parse_embedded_object,
)
from ferrule.web.error_messages import ClientError
from ferrule.web.updates import (
    CallUpdate,
    OutputUpdate,
    TextDelta,
    TextKind,
    TextWithdrawal,
    TurnEnd,
    Update,
    WireEvent,
)

_OUTPUT_STATES = ("output-available", "output-error")


class _PartApproval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _MessagePart(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: _PartApproval | None = None


class _UIMessage(Struct):
    role: str
    id: str = ""
    parts: list[_MessagePart] = []


class _ChatRequest(Struct, rename="camel"):
    id: str
    messages: list[_UIMessage] = []
    message: _UIMessage | None = None
    """The convention for sending only the last message."""
    trigger: str | None = None
    message_id: str | None = None
    decisions: Any = None
    tools: list[dict[str, Any]] = []


def parse_request(body: dict[str, Any]) -> tuple[ClientInput, AISDKEncoder]:
    request = convert_value(body, _ChatRequest, "AI SDK request")
    if request.decisions:
        # The SDK sends the body of only the last approval, so an edit in it could be lost.
        raise HTTPException(
            400, 'The body cannot have "decisions". Put an edit in the reason of its approval.'
        )
    all_messages = [request.message] if request.message else request.messages
    history = [each for each in all_messages if each.role in ("user", "assistant")]
    first_index = len(history) - count_trailing_user_messages([each.role for each in history])
    latest = history[first_index - 1] if first_index else None
    # The client appends this response to the message that it names, or else to its last one.
    named = (each for each in history if each.id == request.message_id and each.role != "user")
    continued = next(named, latest if first_index == len(history) else None)
    decisions = list(_parse_answers(continued)) if continued else []
    messages = [] if continued else [_parse_user_message(each) for each in history[first_index:]]
    regenerates = request.trigger == "regenerate-message"
    client = ClientInput(request.id, messages, decisions, request.tools, regenerates=regenerates)
    client.earlier_decisions = [
        decision
        for message in history
        if message.role == "assistant" and message is not continued
        for decision in _parse_answers(message)
    ]
    return client, AISDKEncoder(continued)


def _parse_user_message(message: _UIMessage) -> UserMessage:
    parts = [
        part.text if part.type == "text" else decode_data_url(part.url, part.filename or "")
        for part in message.parts
        if part.type in ("text", "file")
    ]
    return create_user_message(message.id, parts)


def _parse_answers(message: _UIMessage) -> Iterator[Decision]:
    for part in message.parts:
        approval = part.approval
        if part.state == "approval-responded" and approval and approval.approved is not None:
            yield replace(_parse_approval(approval), source="approval_part")
        elif _has_client_output(part):
            error_text = (part.error_text or "") if part.state == "output-error" else None
            yield create_client_result(part.tool_call_id, part.output, error_text)


def _parse_approval(approval: _PartApproval) -> Decision:
    """`reason` is the only field that the SDK lets a client set, so it holds an edit or result."""
    reason = approval.reason or ""
    if not approval.approved:
        return Decision(approval.id, "deny", reason)
    # "[object Object]" is an edit that was not serialized.
    if not reason.lstrip().startswith(("{", "[")) and "editedArgs" not in reason:
        return Decision(approval.id, "approve")
    try:
        payload = parse_embedded_object(reason, "An edit in the reason of an approval")
        defaults = {} if "result" in payload else {"approved": True}
        return parse_decision(approval.id, defaults | payload)
    except HTTPException as error:
        return Decision(approval.id, "invalid", error.detail)


def _has_client_output(part: _MessagePart) -> bool:
    return part.state in _OUTPUT_STATES and not part.provider_executed


class AISDKEncoder:
    """Marks the server's calls `providerExecuted`, so that the client executes only its own."""

    headers = {"x-vercel-ai-ui-message-stream": "v1"}
    trailer = b"data: [DONE]\n\n"

    def __init__(self, continued: _UIMessage | None) -> None:
        parts = [part for part in continued.parts if part.tool_call_id] if continued else []
        self._message_id = (continued and continued.id) or urandom(8).hex()
        self._client_parts = {part.tool_call_id: part for part in parts}
        self._sent_args = {part.tool_call_id: part.input for part in parts}
        self._step: tuple[str, str] | None = None
        """The step id and the parent call of the open step."""
        self._open_part: tuple[TextKind, str] | None = None
        self._part_count = 0
        self._is_paused = False

    def start_stream(self) -> Iterator[WireEvent]:
        yield {"type": "start", "messageId": self._message_id}

    def encode_update(self, update: Update) -> Iterator[WireEvent]:
        match update:
            case TextDelta():
                yield from self._enter_step(update.step_id, "")
                if not (self._open_part and self._open_part[0] == update.kind):
                    yield from self._close_part()
                    self._part_count += 1
                    self._open_part = update.kind, f"{update.step_id}-{self._part_count}"
                    yield {"type": f"{update.kind}-start", "id": self._open_part[1]}
                part_id = self._open_part[1]
                yield {"type": f"{update.kind}-delta", "id": part_id, "delta": update.text}
            case TextWithdrawal() if self._step == (update.step_id, ""):
                yield from self._close_part()
                yield {"type": "reset-step"}
            case CallUpdate():
                yield from self._encode_call(update)
            case OutputUpdate():
                yield {"type": "data-output", "id": update.id, "data": to_jsonable(update.output)}
            case TurnEnd():
                self._is_paused = bool(update.ended and update.ended.pending)

    def finish_stream(self, error: ClientError | None) -> Iterator[WireEvent]:
        has_steps = self._step is not None
        yield from self._close_step()
        if error:
            yield {"type": "error", "errorText": error.message}
        elif not has_steps:
            yield from self._acknowledge_answers()
        reason = "error" if error else "tool-calls" if self._is_paused else "stop"
        yield {"type": "finish", "finishReason": reason}

    def _acknowledge_answers(self) -> Iterator[WireEvent]:
        """Stop the client from resending the answers in its last step, as it would forever."""
        if not self._is_paused:
            yield from ({"type": "start-step"}, {"type": "finish-step"})
            return
        # The pending calls must stay in the last step, so the outputs become the server's.
        for part in filter(_has_client_output, self._client_parts.values()):
            fields = {"toolCallId": part.tool_call_id, "providerExecuted": True}
            if part.state == "output-error":
                yield {"type": "tool-output-error", **fields, "errorText": part.error_text or ""}
            else:
                yield {"type": "tool-output-available", **fields, "output": part.output}

    def _encode_call(self, call: CallUpdate) -> Iterator[WireEvent]:
        is_client_call = bool(call.pending and call.pending.reason == "external")
        client_part = self._client_parts.get(call.id)
        if client_part and _has_client_output(client_part):
            return
        args = to_jsonable(call.args)
        # The client can update a call of an earlier response only before the next step.
        has_changed = self._sent_args.get(call.id) != args and not (client_part and self._step)
        if has_changed or (is_client_call and client_part and client_part.provider_executed):
            fields: WireEvent = {"toolCallId": call.id, "toolName": call.name}
            fields["providerExecuted"] = not is_client_call
            if call.parent_id:
                fields["toolMetadata"] = {"parentToolCallId": call.parent_id}
            if call.id not in self._sent_args:
                # A client waits for every call in its last step, so a parent must not be there.
                if not (call.pending and self._step and self._step[0] == call.step_id):
                    yield from self._enter_step(call.step_id, call.parent_id)
                yield from self._close_part()
                yield {"type": "tool-input-start", **fields}
            self._sent_args[call.id] = args
            yield {"type": "tool-input-available", **fields, "input": args}
        if call.result:
            approval = client_part.approval if client_part else None
            yield from _encode_result(call, call.result, approval)
        elif call.progress:
            data = {"toolCallId": call.id, "text": call.progress}
            yield {"type": "data-progress", "id": call.id, "data": data}
        elif call.pending and not is_client_call:
            yield {
                "type": "tool-approval-request",
                "approvalId": call.pending.id,
                "toolCallId": call.id,
                "reason": f"{call.name} {call.pending.why}.",
                "approvalDescriptor": {"reason": call.pending.reason},
            }

    def _enter_step(self, step_id: str, parent_id: str) -> Iterator[WireEvent]:
        if self._step != (step_id, parent_id):
            yield from self._close_step()
            self._step = step_id, parent_id
            yield {"type": "start-step"}

    def _close_step(self) -> Iterator[WireEvent]:
        yield from self._close_part()
        if self._step:
            self._step = None
            yield {"type": "finish-step"}

    def _close_part(self) -> Iterator[WireEvent]:
        if self._open_part:
            (kind, id), self._open_part = self._open_part, None
            yield {"type": f"{kind}-end", "id": id}


def _encode_result(
    call: CallUpdate, result: CallResult, approval: _PartApproval | None
) -> Iterator[WireEvent]:
    is_denied = False
    if approval:
        # A denied repeat of an unknown outcome is not `call.is_denied`, since it may have run.
        is_denied = call.is_denied or (approval.approved is False and not result.ran)
        # Another client may have decided first, and the SDK rejects a part that contradicts itself.
        if approval.approved in (None, is_denied):
            fields = {"approvalId": approval.id, "approved": not is_denied}
            yield {"type": "tool-approval-response", **fields}
    if is_denied:
        yield {"type": "tool-output-denied", "toolCallId": call.id}
    elif result.is_error:
        yield {"type": "tool-output-error", "toolCallId": call.id, "errorText": result.text}
    else:
        output = to_jsonable(result.result)
        yield {"type": "tool-output-available", "toolCallId": call.id, "output": output}
