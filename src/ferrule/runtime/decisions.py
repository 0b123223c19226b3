"""Check the decisions of a resume against the run, then record them.

A call's first decision is final: a repeated or stale one has no effect, and one that
contradicts what ran is an error.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ferrule.errors import ArgumentError, ToolsChangedError, UsageError
from ferrule.events import Approved, CallRevised
from ferrule.messages import ToolCall
from ferrule.runtime.approvals import Decisions, create_denial
from ferrule.runtime.effect_guard import find_settlements
from ferrule.runtime.emitter import redact_struct
from ferrule.runtime.executor import RunContext
from ferrule.runtime.invocation import ToolResult
from ferrule.runtime.run_state import RunState


class DecidedCall(Struct):
    """An open call that a decision applies to."""

    pending_id: str
    state: RunState
    call: ToolCall


def find_decided_calls(root: RunState, decisions: Decisions) -> list[DecidedCall]:
    """Return the calls that `decisions` change, or raise `UsageError`."""
    if not decisions:
        return []
    known = root.index_pending_ids()
    decided_calls, seen = [], set()
    for id in (*dict.fromkeys(decisions.approve), *decisions.deny, *decisions.results):
        if id not in known:
            open_ids = [
                s.get_pending_id(c.id) for s in root.walk_states() for c in s.get_open_calls()
            ]
            raise UsageError(f"This run has no call {id!r}. Its open calls are {open_ids}.")
        state, call = known[id]
        if (state.path, call.id) in seen:
            raise UsageError(f"Call {id!r} has two decisions. Pass one.")
        seen.add((state.path, call.id))
        is_decided = call.id in state.results or id != state.get_pending_id(call.id)
        if is_decided and decisions.arguments.get(id, call.args) != call.args:
            raise UsageError(
                f"Call {id!r} cannot be edited: it was already decided with {call.args}."
            )
        if result := state.results.get(call.id):
            if id in decisions.deny and result.ran:
                raise UsageError(f"Call {id!r} cannot be denied: {call.name} has already run.")
        elif id not in decisions.approve:
            decided_calls.append(DecidedCall(id, state, call))
        elif id == state.get_pending_id(call.id):
            if state.pause_reasons.get(id) == "external":
                raise UsageError(f"{call.name} has no function. Pass results={{{id!r}: value}}.")
            decided_calls.append(DecidedCall(id, state, call))
    return decided_calls


async def check_edited_arguments(
    context: RunContext, call: ToolCall, args: dict[str, Any]
) -> CallRevised:
    """Return the event that replaces the arguments of `call`, or raise `UsageError`."""
    tool = context.config.all_tools.callable.find(call.name)
    if tool is None:
        raise ToolsChangedError(f"{call.name} no longer exists. Restore it, or deny the call.")
    if context.state.has_started(call) and args != call.args:
        raise UsageError(
            f"{call.name} has started and may have taken effect, so its arguments cannot change. "
            "Approve it as it is, deny it, or supply its result."
        )
    if redact_struct(args, context.emitter.log.redactor) is not args:
        raise UsageError("The edited arguments contain an API key. Pass it through deps instead.")
    try:
        await context.executor.validate_arguments(context, tool, args)
    except ArgumentError as error:
        raise UsageError(
            f"The edited arguments are invalid, so the call is still pending. {error}"
        ) from None
    return CallRevised(call.id, call.name, args, "approver", tool.fingerprint)


async def check_decisions(root: RunContext, decisions: Decisions) -> list[DecidedCall]:
    """Return the calls that `decisions` change. An invalid one raises before any is recorded."""
    decided_calls = find_decided_calls(root.emitter.log.state, decisions)
    for each in decided_calls:
        if each.pending_id in decisions.arguments:
            context = _find_context(root, each.state)
            await check_edited_arguments(context, each.call, decisions.arguments[each.pending_id])
    return decided_calls


async def record_decisions(
    root: RunContext, decisions: Decisions, decided_calls: Sequence[DecidedCall]
) -> None:
    for each in decided_calls:
        id, state, call = each.pending_id, each.state, each.call
        context = _find_context(root, state)
        if id in decisions.deny:
            result = create_denial(state, call, decisions.deny[id])
            result.redact(context.emitter.log.redactor)
            await context.emitter.emit(result.create_event(call))
        elif id in decisions.results:
            await _record_supplied_result(context, call, decisions.results[id])
        else:
            await record_approval(context, call, decisions.arguments.get(id))


async def record_approval(context: RunContext, call: ToolCall, args: dict[str, Any] | None) -> None:
    if args is not None and args != call.args:
        revision = await check_edited_arguments(context, call, args)
        await context.emitter.emit(revision, defer_write=True)
    await context.emitter.emit(Approved(call.id))


async def _record_supplied_result(context: RunContext, call: ToolCall, value: Any) -> None:
    state = context.state
    result = ToolResult.from_value(value)
    result.ran = state.has_started(call) or "external" in state.get_pause_reasons(call.id)
    result.redact(context.emitter.log.redactor)
    if context.hooks.after_tool_call:
        key = state.compute_call_key(call.id)
        result = await context.executor.apply_result_hooks(context, call, result, key)
        if result.hook_error:
            raise result.hook_error
    event = result.create_event(call)
    event.settles = find_settlements(context, call)
    await context.emitter.emit(event)


def _find_context(root: RunContext, state: RunState) -> RunContext:
    context = root
    for call_id in state.path:
        name = context.state.calls[call_id].name
        if context.state.children[call_id].script_steps:
            context = context.create_script_context(call_id)
        elif name in context.config.sub_agents:
            context = context.create_child(call_id, name)
        else:
            raise ToolsChangedError(
                f"The sub-agent {name} no longer exists. Restore it, or deny the call "
                f"{context.state.get_pending_id(call_id)!r}."
            )
    return context
