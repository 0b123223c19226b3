"""Map a client's thread to a conversation in the journal, and its input to runs.

Every run that a client names is checked against that conversation, and every decision against
the pauses that the run has stored. These functions block on the journal.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Literal
from urllib.parse import quote

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from ferrule.dialects.arguments import resolve_edited_numbers
from ferrule.events import CallStarted, Event, PauseReason, RunEnded, RunStarted
from ferrule.journal import ConversationInfo, Journal
from ferrule.messages import Message, ToolCall
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.run_state import RunState
from ferrule.web.client_input import (
    MAX_NEW_MESSAGES,
    ClientInput,
    Decision,
    UserMessage,
    format_public_id,
    parse_public_id,
)

MAX_ID_LENGTH = 200
MAX_DECIDED_RUNS = 16
_RESERVED_PREFIX = "ferrule.web:"
_ALLOWED_REASONS = {
    "approve": ("approval", "unknown_outcome"),
    "deny": ("approval", "unknown_outcome", "external"),
    "result": ("unknown_outcome", "external"),
}


class RunAction(Struct):
    """Start a run with `input`, or resume it if `input` is empty."""

    run_id: str | None
    input: list[Message] = []
    approve: list[str] | dict[str, dict[str, Any]] = []
    deny: dict[str, str] = {}
    results: dict[str, Any] = {}
    known_event_count: int = 0
    """How many of the run's stored events the client has already received."""
    error: str = ""
    """Why the decisions are rejected, if that is known without the runtime."""
    on_rejection: Literal["raise", "replay", "skip"] = "raise"
    """A client resends an answer in its history until a stream replaces it. So a rejected one
    replays the run's state before the error, or is skipped if the stream cannot update it."""
    is_replay: bool = False


def get_conversation_prefix(namespace: str, user_id: str) -> str:
    """Return what precedes the thread id in the journal's id for a conversation."""
    if not (namespace or user_id):
        return ""
    return f"{_RESERVED_PREFIX}{quote(namespace, safe='')}:{quote(user_id, safe='@')}:"


def get_conversation_id(prefix: str, thread_id: str) -> str:
    if not (0 < len(thread_id) <= MAX_ID_LENGTH and thread_id.isprintable()):
        raise HTTPException(400, f"A thread id has 1 to {MAX_ID_LENGTH} printable characters.")
    if not prefix and thread_id.startswith(_RESERVED_PREFIX):
        raise HTTPException(400, f"A thread id cannot start with {_RESERVED_PREFIX!r}.")
    return prefix + thread_id


def list_threads(journal: Journal, prefix: str, limit: int) -> list[ConversationInfo]:
    """Return the conversations that have `prefix`, with thread ids in place of the journal's."""
    return [
        ConversationInfo(each.id.removeprefix(prefix), each.question, each.updated_at)
        for each in journal.list_conversations(prefix, limit)
        if prefix or not each.id.startswith(_RESERVED_PREFIX)
    ]


def plan_actions(
    journal: Journal, config: AgentConfig, conversation: str, client: ClientInput
) -> list[RunAction]:
    """Return the runs to resume with the decisions of `client`, then the run for its message."""
    if client.resumed_run_id:
        if not (events := _load_own_run(journal, conversation, client.resumed_run_id)):
            raise HTTPException(
                404, f"This conversation has no run {client.resumed_run_id!r:.100}."
            )
        return [RunAction(client.resumed_run_id, known_event_count=len(events))]
    late_decisions = _select_pending(journal, conversation, client.earlier_decisions)
    decisions_by_run: dict[str, list[Decision]] = {}
    for decision in (*client.decisions, *late_decisions):
        decisions_by_run.setdefault(parse_public_id(decision.id)[0], []).append(decision)
    current_run_ids = {parse_public_id(each.id)[0] for each in client.decisions}
    if len(current_run_ids) > MAX_DECIDED_RUNS:
        raise HTTPException(400, f"A request can answer calls of at most {MAX_DECIDED_RUNS} runs.")
    actions, unknown_ids = [], []
    for run_id, decisions in decisions_by_run.items():
        events = _load_own_run(journal, conversation, run_id)
        if action := _plan_resume(config, run_id, events, decisions):
            if run_id not in current_run_ids:
                action.on_rejection = "skip"
            actions.append(action)
        else:
            unknown_ids += [d.id for d in decisions if not events or d.source != "tool_output"]
    if client.messages:
        action = _plan_message(journal, conversation, client)
        if all(each.run_id != action.run_id for each in actions):
            actions.append(action)
    if not actions and unknown_ids:
        raise _create_unknown_call_error(unknown_ids[0])
    if not actions:
        raise HTTPException(400, "The request has no new user message and answers no pending call.")
    return actions


def _create_unknown_call_error(public_id: str) -> HTTPException:
    return HTTPException(404, f"This conversation has no pending call {public_id!r:.100}.")


def _select_pending(
    journal: Journal, conversation: str, decisions: Sequence[Decision]
) -> list[Decision]:
    """Return the `decisions` that answer a pending call, without loading each one's run."""
    runs = journal.list_runs("paused", conversation, limit=None) if decisions else []
    pending_ids = {
        format_public_id(run.id, call.id)
        for run in runs
        if isinstance(run.last_event, RunEnded)
        for call in run.last_event.pending
    }
    # An output has the id of its call, which lacks the suffix that an approval adds.
    call_ids = pending_ids | {id.rpartition("~")[0] for id in pending_ids}
    return [
        each
        for each in decisions
        if each.id in (call_ids if each.source == "tool_output" else pending_ids)
    ]


def _load_own_run(journal: Journal, conversation: str, run_id: str) -> list[Event]:
    is_valid_id = len(run_id) <= MAX_ID_LENGTH and run_id.isprintable()
    events = journal.load_events(run_id) if is_valid_id else []
    is_own = events and isinstance(events[0], RunStarted) and events[0].conversation == conversation
    return events if is_own else []


def _plan_resume(
    config: AgentConfig, run_id: str, events: list[Event], decisions: Sequence[Decision]
) -> RunAction | None:
    pauses = {
        call.id: (index + 1, call)
        for index, event in enumerate(events)
        if isinstance(event, RunEnded) and not event.path
        for call in event.pending
    }
    reasons = {id: call.reason for id, (_, call) in pauses.items()}
    calls = RunState(events).index_pending_ids()
    selected = _check_explicit(reasons, [each for each in decisions if each.source == "request"])
    for decision in decisions:
        if id := _find_answered_pause(decision, reasons, calls):
            selected[id] = _merge_decisions(selected.get(id, decision), decision)
    if not selected:
        return None
    action = RunAction(run_id, known_event_count=max(pauses[id][0] for id in selected))
    if any(each.source == "approval_part" for each in selected.values()):
        action.on_rejection = "replay"
    approvals, action.deny, action.results, errors = (
        {id: each.value for id, each in selected.items() if each.action == name}
        for name in ("approve", "deny", "result", "invalid")
    )
    action.error = next(iter(errors.values()), "")
    for id in action.results:
        if reasons[id] not in _ALLOWED_REASONS["result"]:
            action.error = f"Call {id!r} needs an approval or a denial."
    if all(args is None for args in approvals.values()):
        action.approve = list(approvals)
        return action
    toolsets = [each.all_tools.callable for each in config.walk_configs()]
    action.approve = {}
    for id, args in approvals.items():
        call = calls[id][1]
        action.approve[id] = (
            call.args if args is None else resolve_edited_numbers(args, call.name, toolsets)
        )
    return action


def _check_explicit(
    reasons: dict[str, PauseReason], decisions: Sequence[Decision]
) -> dict[str, Decision]:
    """Return `decisions` by pending id, or raise if one does not fit a pause."""
    checked = {}
    for decision in decisions:
        pending_id = parse_public_id(decision.id)[1]
        if pending_id not in reasons:
            raise _create_unknown_call_error(decision.id)
        if reasons[pending_id] not in _ALLOWED_REASONS[decision.action]:
            expected = "a result" if decision.action == "approve" else "an approval or a denial"
            raise HTTPException(400, f"Call {decision.id!r} needs {expected}.")
        if pending_id in checked:
            raise HTTPException(400, f"Call {decision.id!r} has two decisions. Send one.")
        checked[pending_id] = decision
    return checked


def _find_answered_pause(
    decision: Decision, reasons: dict[str, PauseReason], calls: dict[str, tuple[RunState, ToolCall]]
) -> str:
    """Return the pending id that a decision from the history answers, or ""."""
    id = parse_public_id(decision.id)[1]
    if decision.source == "approval_part" and reasons.get(id) in _ALLOWED_REASONS["approve"]:
        return id
    if decision.source == "tool_output" and id in calls:
        state, call = calls[id]
        latest_id = state.get_pending_id(call.id)
        return latest_id if reasons.get(latest_id) == "external" else ""
    return ""


def _merge_decisions(first: Decision, second: Decision) -> Decision:
    """Combine two answers to one call, so that neither a denial nor an edit is overridden."""
    if first.action == "deny" or (first.action, first.value) == (second.action, second.value):
        return first
    if second.action == "deny":
        return second
    if second.source == "tool_output":  # Nothing executes, and the first result stands.
        return first
    error = f"Call {first.id!r} has two different decisions. Send one."
    return Decision(first.id, "invalid", error, second.source)


def _plan_message(journal: Journal, conversation: str, client: ClientInput) -> RunAction:
    *earlier_messages, last_message = client.messages
    run_id = _derive_run_id(conversation, last_message)
    if run_id and (events := _load_own_run(journal, conversation, run_id)):
        if not (client.regenerates and _can_regenerate(journal, conversation, events)):
            return RunAction(run_id)
        journal.delete_run(run_id)
    messages = [last_message.message]
    for each in reversed(earlier_messages):
        earlier_id = _derive_run_id(conversation, each)
        if not earlier_id or journal.find_run_ids(earlier_id, 1):
            break
        if len(messages) == MAX_NEW_MESSAGES:
            raise HTTPException(400, f"A request has at most {MAX_NEW_MESSAGES} new user messages.")
        messages.insert(0, each.message)
    return RunAction(run_id, messages)


def _derive_run_id(conversation: str, user_message: UserMessage) -> str | None:
    """Return the same id each time that a message is delivered, so that it runs once."""
    if not user_message.id:
        return None
    message = user_message.message
    identity = [conversation, user_message.id, message.content, message.images, message.files]
    return sha256(msgspec.json.encode(identity)).hexdigest()[:20]


def _can_regenerate(journal: Journal, conversation: str, events: list[Event]) -> bool:
    """Return whether the run is the latest, is finished, and had no effect and no pause."""
    state = RunState(events)
    if not state.is_done or state.pause_reasons or any(type(e) is CallStarted for e in events):
        return False
    return any(
        run[0].run_id == events[0].run_id for run in journal.load_recent_runs(conversation, 1)
    )
