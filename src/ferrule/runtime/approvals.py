"""Describe the calls that await a person, and parse that person's decisions."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from ferrule.errors import Paused, UsageError
from ferrule.events import PauseReason, PendingCall
from ferrule.messages import ToolCall, copy_json
from ferrule.runtime.invocation import ToolResult
from ferrule.runtime.run_state import RunState
from ferrule.runtime.transcript import describe_effects
from ferrule.serialization import to_jsonable


class Approval(Struct, frozen=True, kw_only=True):
    """Returned by `on_approval` to approve a call, with `args` in place of its arguments."""

    args: Mapping[str, Any] | None = None


type ApprovalDecision = bool | str | dict[str, Any]
"""True, False, the reason for a denial, or the arguments of an approval."""


class Decisions(Struct, omit_defaults=True):
    """The decisions of one resume, by pending id. Field names are stored in Temporal histories."""

    approve: list[str] = []
    deny: dict[str, str] = {}
    results: dict[str, Any] = {}
    arguments: dict[str, dict[str, Any]] = {}
    """The edited arguments of some ids in `approve`."""

    def __bool__(self) -> bool:
        return bool(self.approve or self.deny or self.results)


def parse_decisions(
    approve: Iterable[str] | Mapping[str, Mapping[str, Any]] = (),
    deny: Iterable[str] | Mapping[str, str] = (),
    results: Mapping[str, Any] | None = None,
) -> Decisions:
    """Return the keywords of `resume` as `Decisions`, or raise `UsageError`."""
    arguments = {}
    if isinstance(approve, Mapping):
        if not all(isinstance(args, Mapping) for args in approve.values()):
            raise UsageError(
                "approve takes a list of ids, such as [pause.calls[0].id], or a dict of the "
                "arguments for each id."
            )
        arguments = {id: to_jsonable(dict(args)) for id, args in approve.items()}
        approve = list(approve)
    if not isinstance(deny, Mapping):
        deny = dict.fromkeys(_parse_ids("deny", deny), "")
    if results and not isinstance(results, Mapping):
        raise UsageError("results takes a value for each id, as in {pause.calls[0].id: value}.")
    reasons = {id: str(reason or "") for id, reason in deny.items()}
    return Decisions(_parse_ids("approve", approve), reasons, dict(results or {}), arguments)


def parse_approval(value: Any) -> ApprovalDecision:
    """Return what `on_approval` returned as a decision, or raise `UsageError`."""
    if isinstance(value, bool | str):
        return value
    if isinstance(value, Approval) and isinstance(value.args, Mapping | None):
        return True if value.args is None else to_jsonable(dict(value.args))
    raise UsageError(
        f"on_approval returned an invalid {type(value).__name__}, so the call is still pending. "
        "Return True, False, a string that denies, or Approval(args={...})."
    )


def create_pending_call(
    run_id: str, state: RunState, call: ToolCall, reason: PauseReason
) -> PendingCall:
    # A copy, so that nothing can change the arguments between approval and execution.
    return PendingCall(
        state.get_pending_id(call.id), call.name, copy_json(call.args), reason, run_id
    )


def list_undecided_calls(run_id: str, state: RunState) -> list[PendingCall]:
    """Return the calls that an earlier pause listed, and that have not started since."""
    pending = []
    for call in state.get_open_calls():
        if child := state.children.get(call.id):
            pending += list_undecided_calls(run_id, child)
        elif (reasons := state.get_pause_reasons(call.id)) and call.id not in state.start_counts:
            pending.append(create_pending_call(run_id, state, call, reasons[-1]))
    return pending


def create_pause(run_id: str, calls: list[PendingCall]) -> Paused:
    descriptions = "; ".join(f"{call.name} ({call.id}) {call.why}" for call in calls)
    pause = Paused(f"Run {run_id} is paused: {descriptions}. Resume it with a decision.")
    pause.run_id, pause.calls = run_id, calls
    return pause


def create_denial(state: RunState, call: ToolCall, reason: str) -> ToolResult:
    has_started = state.has_started(call)
    if has_started:
        text = f"{call.name} was interrupted and may have taken effect. The user denied a repeat."
    else:
        text = f"{call.name} was not run: the user denied it."
    text = f"{text} Reason: {reason}" if reason else text
    text = f"{text} {describe_effects(state.children.get(call.id))}".rstrip()
    return ToolResult.from_error(text, ran=False, unknown_outcome=has_started)


def _parse_ids(keyword: str, value: Any) -> list[str]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    ids = list(value) if is_collection else [value] if value else []
    if not all(isinstance(id, str) for id in ids):
        raise UsageError(f"{keyword} takes a list of ids, such as [pause.calls[0].id].")
    return ids
