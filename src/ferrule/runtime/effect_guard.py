"""Find the earlier calls of a run and its conversation that a new call could repeat."""

from ferrule.errors import ArgumentError
from ferrule.events import CallResult
from ferrule.messages import ToolCall
from ferrule.runtime.executor import RunContext
from ferrule.runtime.guarded_calls import GuardedCall, find_guarded_calls
from ferrule.runtime.invocation import ToolResult
from ferrule.runtime.run_state import RunState

REUSED_RESULT_PREFIX = "This call already ran in a script that failed, so it was not repeated."


def is_already_waiting(context: RunContext, call: ToolCall) -> bool:
    """Return whether a paused run of the conversation will execute the same call."""
    if not context.conversation.referenced:
        return False
    state = context.state
    if state.has_started(call):
        return False
    forms = (call, state.original_calls.get(call.id, call))
    waiting_calls = context.conversation.find_waiting_calls()
    return any(_is_same_call(context, form, other) for other in waiting_calls for form in forms)


def find_reusable_result(context: RunContext, call: ToolCall) -> ToolResult | None:
    """Return the result of the same call in a failed script of this run, if it still holds.

    Each execution answers one repeat. If the tool has run since, the effect may have been undone,
    so `may_repeat_effect` leaves the decision to a person.
    """
    state, root = context.state, context.emitter.log.state
    if not root.children or call.id in state.approval_counts or state.has_started(call):
        return None
    for each in _find_guarded_calls(context, call):
        result = each.result
        if (
            result
            and result.run_id == context.emitter.log.run_id
            and _is_repeat(context, call, each)
        ):
            if _has_run_since(root, result, each.key):
                return None
            text = f"{REUSED_RESULT_PREFIX} Its result was: {result.text}"
            return ToolResult(text, result.result, ran=False, settles={each.key: True})
    return None


def may_repeat_effect(context: RunContext, call: ToolCall) -> bool:
    """Return whether `call` could repeat a guarded call to the same tool."""
    return not context.executor.is_replaying_format_1() and any(
        not each.is_exact_match_only or _is_repeat(context, call, each)
        for each in _find_guarded_calls(context, call)
    )


def find_idempotency_key(context: RunContext, call: ToolCall) -> str:
    """Return the key of `call`. The repeat of a guarded call reuses that call's key."""
    for each in _find_guarded_calls(context, call):
        if _is_same_call(context, call, each.call):
            return each.key
    return context.state.compute_call_key(call.id)


def find_settlements(context: RunContext, call: ToolCall) -> dict[str, bool]:
    """Return `CallResult.settles` for a `call` that has succeeded."""
    settlements = {}
    for each in _find_guarded_calls(context, call):
        is_repeat = _is_same_call(context, call, each.call)  # An edited call is another effect.
        if is_repeat or "unknown_outcome" in context.state.get_pause_reasons(call.id):
            settlements[each.key] = is_repeat
    return settlements


def _find_guarded_calls(context: RunContext, call: ToolCall) -> list[GuardedCall]:
    """Return the other guarded calls to the tool of `call`."""
    root, others = context.emitter.log.state, context.conversation.referenced
    has_history = root.started and root.started.history
    if not (others or root.children or has_history) and root.uncertain_ids.keys() <= {call.id}:
        return []
    # An open call of the same step pauses the run by itself.
    excluded = set(map(id, context.state.get_open_calls()))
    return [
        each
        for each in find_guarded_calls([*others, root], root)
        if each.call.name == call.name and id(each.call) not in excluded
    ]


def _has_run_since(root: RunState, result: CallResult, key: str) -> bool:
    """Return whether the tool has run after the last script that produced or reused `result`."""
    later_paths: set[tuple[str, ...]] = set()
    for event in reversed(root.events):
        if type(event) is not CallResult or event.name != result.name:
            continue
        if event.path == result.path or event.settles.get(key):
            return bool(later_paths - {event.path})
        if event.ran:
            later_paths.add(event.path)
    return bool(later_paths)


def _is_repeat(context: RunContext, call: ToolCall, earlier: GuardedCall) -> bool:
    forms = (call, context.state.original_calls.get(call.id, call))
    earlier_forms = (earlier.call, earlier.original)
    return any(_is_same_call(context, form, other) for form in forms for other in earlier_forms)


def _is_same_call(context: RunContext, call: ToolCall, other: ToolCall) -> bool:
    """Compare validated values, so that `"5"` or an explicit default hides no duplicate."""
    if call.name != other.name:
        return False
    if call.args == other.args:
        return True
    tool = context.config.all_tools.callable.find(call.name)
    normalize = context.executor.normalize_arguments
    try:
        return tool is not None and normalize(tool, call.args) == normalize(tool, other.args)
    except ArgumentError, ValueError:
        return False
