"""Split runs into turns, and join turns into one history in the order in which they happened.

A run is one turn, unless it is resumed after a later turn of its conversation. Its remainder is
then a new turn, which repeats the calls that were open and gives their results.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ferrule.completion.call_pairing import get_call_ids, pair_calls_with_results
from ferrule.errors import ContentFilterError
from ferrule.events import (
    Approved,
    CallResult,
    CallStarted,
    Event,
    ModelResponded,
    RunEnded,
    RunResumed,
)
from ferrule.messages import Message, copy_message
from ferrule.runtime.run_state import RunState
from ferrule.runtime.transcript import build_result_message, build_step_messages

type TurnOrder = tuple[int, float]

_WITHHELD_RESULT = "{name} ran, but the provider's content filter rejected its output."


class Turn(Struct):
    order: TurnOrder
    history: list[Message]
    input_messages: list[Message]
    step_messages: list[Message]
    has_progress: bool
    """False if the model never responded and no call advanced."""
    is_filtered: bool
    """Whether the provider's moderation ended it."""
    result_ids: set[str]
    """The calls whose tool returned the result."""


def build_turns(events: Sequence[Event]) -> tuple[RunState, list[Turn]]:
    """Return the state and the turns of the run that has `events`."""
    state, turns = RunState(), []
    for event in events:
        if type(event) is RunResumed and not event.path and event.turn != state.turn:
            turns.append(build_current_turn(state))
        state.apply_event(event)
    return state, [*turns, build_current_turn(state)] if state.started else []


def build_current_turn(state: RunState) -> Turn:
    assert state.started
    first_index = state.turn_start_index
    events = state.events[first_index:]
    responses = [
        each for each in events if type(each) is ModelResponded and each.path == state.path
    ]
    earlier_count = len(state.responses) - len(responses)
    if earlier_count:
        notice, *messages = _build_continuation(state, state.responses[earlier_count - 1])
        input_messages = [notice]
    else:
        input_messages, messages = state.started.input, []
    for response in responses:
        messages += build_step_messages(state, response)
    last = events[-1]
    return Turn(
        (state.turn, state.started.at),
        [] if first_index else state.started.history,
        input_messages,
        messages,
        bool(responses) or any(isinstance(e, CallResult | CallStarted | Approved) for e in events),
        isinstance(last, RunEnded) and last.error_type == ContentFilterError.__name__,
        {id for id, result in state.results.items() if result.ran},
    )


def _build_continuation(state: RunState, response: ModelResponded) -> list[Message]:
    assert state.started
    answered_ids = {
        event.id
        for event in state.events[: state.turn_start_index]
        if type(event) is CallResult and not event.path
    }
    calls = [
        replace(state.calls[call.id], extra=None)
        for call in response.message.tool_calls
        if call.id not in answered_ids
    ]
    question = next((m.content for m in reversed(state.started.input) if m.role == "user"), "")
    subject = "Its open calls follow, with their outcomes" if calls else "Finish it"
    messages = [Message("user", f"[An earlier request is resumed: {question!r:.300}. {subject}.]")]
    if calls:
        messages.append(Message("assistant", "", calls, reasoning=response.message.reasoning))
        messages += [build_result_message(state, call) for call in calls]
    return messages


def build_earlier_messages(
    state: RunState, turn: Turn, other_turns: Sequence[Turn]
) -> list[Message]:
    """Return what precedes `turn`, the current turn of `state`, with no call id that it uses."""
    if state.turn_start_index:
        other_turns = [*other_turns, *build_turns(state.events)[1][:-1]]
    if not other_turns:
        messages = turn.history
    else:
        messages = merge_history(join_turns(other_turns), turn.history)
    if not messages:
        return []
    return pair_calls_with_results(messages, get_call_ids(turn.input_messages) | state.calls.keys())


def build_run_messages(state: RunState, other_turns: Sequence[Turn] = ()) -> list[Message]:
    """Return a copy of the whole history up to the end of the run, valid as another's `history`."""
    if state.started is None:
        return []
    turn = build_current_turn(state)
    own_messages = join_turns([replace(turn, history=[], has_progress=True)])
    messages = build_earlier_messages(state, turn, other_turns) + own_messages
    return [copy_message(message) for message in messages]


def join_turns(turns: Iterable[Turn]) -> list[Message]:
    """Return the messages of `turns`, without the results that moderation rejected."""
    messages: list[Message] = []
    unaccepted: list[Message] = []
    for turn in sorted(turns, key=lambda turn: turn.order):
        # A question that got no response is usually asked again, so it is omitted.
        if turn.has_progress or (turn.history and not turn.is_filtered):
            messages = merge_history(messages, turn.history) if turn.history else messages
            messages += turn.input_messages + turn.step_messages
            for message in turn.step_messages:
                if message.role == "assistant":
                    unaccepted.clear()
                elif message.tool_call_id in turn.result_ids:
                    unaccepted.append(message)
        if turn.is_filtered and unaccepted:
            messages = _withhold_results(messages, unaccepted)
    return messages


def _withhold_results(messages: list[Message], results: list[Message]) -> list[Message]:
    identities = set(map(id, results))
    return [
        replace(message, content=_WITHHELD_RESULT.format(name=message.name), images=(), files=())
        if id(message) in identities
        else message
        for message in messages
    ]


def merge_history(stored: Sequence[Message], history: list[Message]) -> list[Message]:
    """Join a conversation's `stored` messages and a run's `history`, which may include them."""
    includes_stored = len(history) >= len(stored) and all(
        (old.role, old.content) == (new.role, new.content)
        for old, new in zip(stored, history, strict=False)
    )
    return list(history) if includes_stored else [*stored, *history]
