"""List the earlier calls whose effect the model might repeat without knowing it.

These are calls with an unknown outcome, and the completed effects of scripts that failed or never
finished. A call stays listed until a later result settles it.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ferrule.events import CallResult
from ferrule.messages import Message, ToolCall
from ferrule.runtime.run_state import RunState

UNKNOWN_OUTCOME_PHRASE = "may have taken effect"


class GuardedCall(Struct):
    key: str
    """Its idempotency key."""
    call: ToolCall
    original: ToolCall
    """`call` as the model wrote it, before a hook or an approver revised it."""
    result: CallResult | None = None
    """Set for a completed effect of a script."""
    is_exact_match_only: bool = False
    """Whether only a call with the same arguments counts as its repeat."""


def find_guarded_calls(
    runs: Sequence[RunState], active_run: RunState | None = None
) -> list[GuardedCall]:
    """Return the unsettled calls of `runs`. The open scripts of `active_run` are in progress."""
    settlements: dict[str, bool] = {}
    calls: list[GuardedCall] = []
    for run in runs:
        for state, is_abandoned in _walk_states(run, run is active_run):
            calls += _list_calls(state, is_abandoned)
            # What a failed script reused must be guarded again for its next version.
            for key, is_repeat in () if is_abandoned else state.settlements.items():
                settlements[key] = settlements.get(key, False) or is_repeat
    if active_run and active_run.started:
        calls += _list_history_calls(active_run, active_run.started.history)
    for call in calls:
        call.is_exact_match_only |= call.key in settlements
    return [call for call in calls if not settlements.get(call.key)]


def get_guarded_keys(run: RunState) -> set[str]:
    """Return the keys of the calls that `run` has or settles."""
    return {
        key
        for state, is_abandoned in _walk_states(run, is_active=False)
        for key in (*state.settlements, *(call.key for call in _list_calls(state, is_abandoned)))
    }


def _walk_states(
    state: RunState, is_active: bool, is_abandoned: bool = False
) -> Iterator[tuple[RunState, bool]]:
    """Yield each state, and whether it is part of a script that failed or never finished."""
    yield state, is_abandoned
    for call_id, child in list(state.children.items()):
        result = state.results.get(call_id)
        is_failed = bool(child.script_steps) and (result.is_error if result else not is_active)
        yield from _walk_states(child, is_active, is_abandoned or is_failed)


def _list_calls(state: RunState, is_abandoned: bool) -> Iterator[GuardedCall]:
    effects = state.get_completed_effects() if is_abandoned else []
    for call_id, result in [
        *((id, None) for id in state.uncertain_ids),
        *((r.id, r) for r in effects),
    ]:
        call, key = state.calls[call_id], state.compute_call_key(call_id)
        yield GuardedCall(key, call, state.original_calls.get(call_id, call), result, bool(result))


def _list_history_calls(run: RunState, history: list[Message]) -> list[GuardedCall]:
    """Return the unknown outcomes that the messages in `history` report."""
    calls: dict[str, ToolCall] = {}
    guarded: list[GuardedCall] = []
    for index, message in enumerate(history):
        calls.update((call.id, call) for call in message.tool_calls)
        if message.role != "tool" or (call := calls.get(message.tool_call_id)) is None:
            continue
        if message.is_error and UNKNOWN_OUTCOME_PHRASE in message.content:
            guarded.append(GuardedCall(run.compute_idempotency_key(0, index), call, call))
        elif guarded and not message.is_error:
            # It ran, so a person allowed it.
            guarded = [g for g in guarded if (g.call.name, g.call.args) != (call.name, call.args)]
            for each in guarded:
                each.is_exact_match_only |= each.call.name == call.name
    return guarded
