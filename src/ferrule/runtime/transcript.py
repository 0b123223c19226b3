"""Build messages from the state of a run. A call with no result gets a true status instead."""

from msgspec.structs import replace

from ferrule.completion.call_pairing import create_error_message
from ferrule.events import ModelResponded
from ferrule.messages import Message, ToolCall
from ferrule.runtime.run_state import RunState


def build_step_messages(state: RunState, response: ModelResponded) -> list[Message]:
    """Return `response` followed by everything that the model is told about it."""
    message = response.message
    if state.revisions:
        message = replace(message, tool_calls=[state.calls[call.id] for call in message.tool_calls])
    messages = [message, *[build_result_message(state, call) for call in message.tool_calls]]
    if response.feedback:
        messages.append(Message("user", response.feedback))
    return messages


def build_result_message(state: RunState, call: ToolCall) -> Message:
    if result := state.results.get(call.id):
        text = result.text
        if state.approval_counts and (note := describe_decision(state, call)):
            text += f"\n[{note}]"
        return Message(
            "tool",
            text,
            tool_call_id=call.id,
            name=call.name,
            is_error=result.is_error,
            images=result.images,
            files=result.files,
        )
    if call.id in state.start_counts or (state.has_started(call) and not state.is_suspended):
        return create_error_message(call, describe_interrupted_call(state, call))
    if not state.is_suspended:
        return create_error_message(call, describe_skipped_call(call))
    return Message(
        "tool", _describe_waiting_call(state, call), tool_call_id=call.id, name=call.name
    )


def describe_decision(state: RunState, call: ToolCall) -> str:
    """Return what the model must know about an approval beyond the call's result, or ""."""
    notes = []
    if (revision := state.revisions.get(call.id)) and revision.by == "approver":
        notes.append(f"The approver edited this call to {format_call(call)}.")
    is_repeat = state.start_counts.get(call.id, 0) > 1
    if is_repeat and "unknown_outcome" in state.get_pause_reasons(call.id):
        notes.append(f"An earlier attempt of {format_call(call)} may have taken effect too.")
    return " ".join(notes)


def format_call(call: ToolCall) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in call.args.items())
    return f"{call.name}({arguments:.300})"


def describe_interrupted_call(state: RunState, call: ToolCall) -> str:
    text = f"{call.name} was interrupted and may have taken effect. Check before retrying."
    return f"{text} {describe_effects(state.children.get(call.id))}".rstrip()


def describe_effects(state: RunState | None) -> str:
    """Return a list of the calls with effects that a script or sub-agent has started, or ""."""
    lines = []
    for each in state.walk_states() if state else ():
        for call_id in each.start_counts:
            call, result = each.calls[call_id], each.results.get(call_id)
            status = result.text if result else "interrupted, and may have taken effect"
            lines.append(
                f"- {format_call(call)}: {status:.300} {describe_decision(each, call)}".rstrip()
            )
    return "\n".join(["These calls with effects have already run:", *lines]) if lines else ""


def describe_skipped_call(call: ToolCall) -> str:
    return f"{call.name} was not run: the run stopped first."


def _describe_waiting_call(state: RunState, call: ToolCall) -> str:
    if call.id in state.children:
        effects = describe_effects(state.children[call.id])
        return (
            f"{call.name} is in progress, and one of its calls is pending approval or review. "
            f"Do not call it again. {effects}"
        ).rstrip()
    if call.id in state.approved_ids and state.get_pending_id(call.id) not in state.pause_reasons:
        status = "is approved, and is pending until its run is resumed"
    else:
        match state.get_pause_reasons(call.id)[-1:]:
            case ["external"]:
                status = "is pending: the client has not sent its result yet"
            case []:
                status = "is pending: it runs after an earlier call is approved or settled"
            case _:
                status = "is pending: it is waiting for approval, and runs once if approved"
    return f"{call.name} {status}. Do not call it again."
