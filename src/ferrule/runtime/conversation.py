"""Load what a run must know about the other runs of its conversation.

With a known context window, only the latest turns are loaded, so a turn's cost does not grow
with the conversation. Each turn stores in `referenced_runs` the older runs that still matter:
those with a pending call, an unknown outcome or a system message.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from ferrule.completion.call_pairing import pair_calls_with_results
from ferrule.events import Event
from ferrule.messages import Message, ToolCall, copy_message, estimate_tokens
from ferrule.runtime.guarded_calls import find_guarded_calls, get_guarded_keys
from ferrule.runtime.run_state import RunState
from ferrule.runtime.turns import Turn, build_turns, join_turns

INITIAL_RUN_LIMIT = 16
SHORTENED_RESULT_TOKENS = 60


class RunSource(Protocol):
    """The part of a journal that a conversation is loaded from."""

    def load_events(self, run_id: str) -> list[Event]: ...

    def load_recent_runs(self, conversation: str, limit: int | None) -> list[list[Event]]: ...


class Conversation(Struct, frozen=True):
    """The other runs of a conversation. The default instance is for a run that has none."""

    turn: int = 0
    """The number of the turn that is starting."""
    turns: Sequence[Turn] = ()
    """The loaded turns of the other runs."""
    referenced: Sequence[RunState] = ()
    load_all_messages: Callable[[], list[Message]] | None = None
    """Set if `turns` omits older turns."""

    def get_referenced_ids(self) -> list[str]:
        return [state.started.run_id for state in self.referenced if state.started]

    def find_waiting_calls(self) -> list[ToolCall]:
        """Return the calls that other runs will execute when they are resumed."""
        return [call for state in self.referenced for call in _find_waiting_calls(state)]


def load_conversation(
    source: RunSource,
    conversation_id: str,
    run_id: str,
    context_window: int | None,
) -> Conversation:
    """Return the conversation as run `run_id` finds it. The caller holds its lock."""
    runs, is_complete = _load_recent_runs(source, conversation_id, context_window)
    if not runs:
        return Conversation(turn=1)
    states = {state.events[0].run_id: state for state, _ in runs}
    latest = runs[0][0]
    latest_id = latest.events[0].run_id
    # Format 1 has no turn numbers and no references, so all of its runs are candidates.
    candidate_ids = [*latest.referenced_runs, latest_id] if latest.turn else reversed(states)
    candidates = [states.get(id) or RunState(source.load_events(id)) for id in candidate_ids]
    referenced = [
        state for state in _select_referenced(candidates) if state.events[0].run_id != run_id
    ]
    turns = [turn for state, turns in runs if state is not states.get(run_id) for turn in turns]
    turn_number = latest.turn + (latest_id != run_id)
    if is_complete:
        return Conversation(turn_number, turns, referenced)
    oldest_order = runs[-1][1][-1].order
    turns = [turn for turn in turns if turn.order >= oldest_order]
    for state in referenced:
        assert state.started
        order = state.started.turn, state.started.at
        if order < oldest_order:
            turns.append(Turn(order, [], _get_system_messages(state), [], True, False, set()))
    return Conversation(
        turn_number,
        turns,
        referenced,
        lambda: build_messages(source.load_recent_runs(conversation_id, None)),
    )


def load_earlier_turns(source: RunSource, state: RunState) -> list[Turn]:
    """Return every turn of the other runs that precedes the current turn of `state`."""
    assert state.started
    runs = source.load_recent_runs(state.started.conversation, None)
    others = (events for events in runs if events[0].run_id != state.started.run_id)
    order = state.turn, state.started.at
    return [turn for events in others for turn in build_turns(events)[1] if turn.order < order]


def build_messages(runs: Iterable[list[Event]]) -> list[Message]:
    """Return the history of the conversation that has `runs`."""
    messages = join_turns(turn for events in runs for turn in build_turns(events)[1])
    return pair_calls_with_results([copy_message(message) for message in messages], set())


def _load_recent_runs(
    source: RunSource, conversation_id: str, context_window: int | None
) -> tuple[list[tuple[RunState, list[Turn]]], bool]:
    """Return enough runs to fill `context_window`, newest first, and whether those are all."""
    limit = INITIAL_RUN_LIMIT if context_window else None
    while True:
        runs = [build_turns(events) for events in source.load_recent_runs(conversation_id, limit)]
        if not (limit and context_window) or len(runs) < limit:
            return runs, True
        turns = [turn for _, run_turns in runs for turn in run_turns]
        token_count = sum(_count_minimum_tokens(turn) for turn in turns if turn.has_progress)
        if not runs[0][0].turn or any(turn.history for turn in turns):
            limit = None  # `merge_history` compares a history with all that precedes it.
        elif token_count < context_window:
            limit = limit * min(context_window // max(token_count, 1) + 1, 1000)
        else:
            return runs, False


def _count_minimum_tokens(turn: Turn) -> int:
    """Return the size of `turn` after the context window has shortened its results."""
    total = 0
    for message in (*turn.input_messages, *turn.step_messages):
        tokens = estimate_tokens(message.content)
        if message.role == "tool":
            tokens = min(tokens, SHORTENED_RESULT_TOKENS)
        total += 4 + tokens + 16 * len(message.tool_calls)
    return total


def _select_referenced(candidates: list[RunState]) -> list[RunState]:
    candidates = [state for state in candidates if state.started]  # Others were deleted.
    open_keys = {call.key for call in find_guarded_calls(candidates)}
    selected: dict[int, RunState] = {}
    system_texts: set[str] = set()
    for run in candidates:
        texts = {message.content for message in _get_system_messages(run)}
        if (
            _find_waiting_calls(run)
            or not texts <= system_texts
            or get_guarded_keys(run) & open_keys
        ):
            selected[id(run)] = run
        system_texts |= texts
    # A run that stays must keep the settlements of its own unknown outcomes.
    kept_keys = {key for run in selected.values() for key in get_guarded_keys(run)}
    return [run for run in candidates if id(run) in selected or get_guarded_keys(run) & kept_keys]


def _find_waiting_calls(run: RunState) -> list[ToolCall]:
    return _find_unstarted_calls(run) if run.is_suspended else []


def _find_unstarted_calls(state: RunState) -> list[ToolCall]:
    calls = []
    for call in state.get_open_calls():
        if call.id in state.children:
            calls += _find_unstarted_calls(state.children[call.id])
        elif call.id not in state.start_counts:
            calls += [call, state.original_calls.get(call.id, call)]
    return calls


def _get_system_messages(run: RunState) -> list[Message]:
    assert run.started
    return [m for m in (*run.started.history, *run.started.input) if m.role == "system"]
