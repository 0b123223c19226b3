"""The state of a run, reduced from its stored events alone.

A live run and one loaded from a journal therefore look the same to the loop. A call that has
started and has no result may or may not have taken effect.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any
lazy from hashlib import sha256

from msgspec.structs import astuple, replace

from ferrule.events import (
    Approved,
    CallResult,
    CallRevised,
    CallStarted,
    Event,
    ModelResponded,
    PauseReason,
    RunEnded,
    RunResumed,
    RunStarted,
    ScriptStep,
)
from ferrule.messages import ToolCall, Usage


class RunState:
    """What one agent or script has done. Its sub-agents and scripts are in `children`."""

    def __init__(
        self, events: Iterable[Event] = (), path: tuple[str, ...] = (), root: RunState | None = None
    ) -> None:
        self.path = path
        self.started: RunStarted | None = None
        self.is_done = False
        self.responses: list[ModelResponded] = []
        self.script_steps: list[ScriptStep] = []
        self.last_step_calls: list[ToolCall] = []
        self.fingerprints: dict[str, str] = {}
        """The fingerprint of each tool that the last step called."""
        self._call_positions: dict[str, tuple[int, int]] = {}
        self.calls: dict[str, ToolCall] = {}
        """Every call by id, with its revision applied."""
        self.original_calls: dict[str, ToolCall] = {}
        self.revisions: dict[str, CallRevised] = {}
        self.results: dict[str, CallResult] = {}
        self.start_counts: dict[str, int] = {}
        self.uncertain_ids: dict[str, None] = {}
        """The started calls whose outcome is unknown, in order."""
        self.settlements: dict[str, bool] = {}
        """The union of `CallResult.settles`."""
        self.approved_ids: set[str] = set()
        """The calls with an approval that no start has consumed."""
        self.approval_counts: dict[str, int] = {}
        self.children: dict[str, RunState] = {}
        self.pause_reasons: dict[str, PauseReason] = root.pause_reasons if root else {}
        """The reason for each pending id that a pause has listed, anywhere in the run."""
        self.is_suspended = False
        """Whether the current step has paused, so that its open calls are still due to run."""
        self.turn = 0
        self.turn_start_index = 0
        """The index in `events` at which the current turn begins."""
        self.superseded_ids: set[str] = set()
        """The open calls that a later turn was told did not run, so that they never may."""
        self.referenced_runs: list[str] = []
        # These three include sub-agents.
        self.events: list[Event] = []
        self.token_count = 0
        self.step_count = 0
        for event in events:
            self.apply_event(event)

    def apply_event(self, event: Event) -> None:
        self.events.append(event)
        if type(event) is ModelResponded:
            self.token_count += event.message.usage.total_tokens
            self.step_count += 1
        if event.path and len(event.path) > len(self.path):
            self.get_child(event.path[len(self.path)]).apply_event(event)
            return
        if type(event) is ModelResponded:
            self.responses.append(event)
            self._start_step(event.step, event.message.tool_calls, event.fingerprints)
        elif type(event) is CallResult:
            self.results[event.id] = event
            # Format 1 marks the denied repeat of a started call only by `ran`.
            if event.ran and not event.unknown_outcome:
                self.uncertain_ids.pop(event.id, None)
            self.settlements |= event.settles
        elif type(event) is CallStarted:
            self.start_counts[event.id] = self.start_counts.get(event.id, 0) + 1
            self.uncertain_ids[event.id] = None
            self.approved_ids.discard(event.id)
        elif type(event) is RunStarted:
            self.started = event
            self.turn, self.referenced_runs = event.turn, event.referenced_runs
        elif type(event) is RunEnded:
            self.is_done = event.status == "done"
            self.is_suspended |= event.status == "paused"
            self.pause_reasons.update((call.id, call.reason) for call in event.pending)
        elif type(event) is RunResumed:
            if event.turn != self.turn:
                self.turn_start_index = len(self.events) - 1
                if not self.is_suspended:
                    self.superseded_ids.update(call.id for call in self.get_open_calls())
            self.turn, self.referenced_runs = event.turn, event.referenced_runs
        elif type(event) is ScriptStep:
            self.script_steps.append(event)
            self._start_step(event.step, event.calls, event.fingerprints)
        elif type(event) is Approved:
            self.approved_ids.add(event.id)
            self.approval_counts[event.id] = self.approval_counts.get(event.id, 0) + 1
        elif type(event) is CallRevised:
            original = self.original_calls.setdefault(event.id, self.calls[event.id])
            self.calls[event.id] = replace(original, name=event.name, args=event.args)
            self.revisions[event.id] = event
            self.approved_ids.discard(event.id)  # It covered other arguments.

    def _start_step(self, step: int, calls: list[ToolCall], fingerprints: dict[str, str]) -> None:
        self.is_suspended = False
        self.last_step_calls, self.fingerprints = calls, fingerprints
        for index, call in enumerate(calls):
            self.calls[call.id] = call
            self._call_positions[call.id] = step, index

    def get_child(self, call_id: str) -> RunState:
        if call_id not in self.children:
            self.children[call_id] = RunState(path=(*self.path, call_id), root=self)
        return self.children[call_id]

    def walk_states(self) -> Iterator[RunState]:
        """Yield this state and those of all its descendants."""
        yield self
        for child in list(self.children.values()):
            yield from child.walk_states()

    def get_open_calls(self) -> list[ToolCall]:
        """Return the calls of the last step that have no result."""
        return [self.calls[call.id] for call in self.last_step_calls if call.id not in self.results]

    def get_completed_effects(self) -> list[CallResult]:
        """Return the successful results of the calls with effects, in order."""
        results = map(self.results.get, self.start_counts)
        return [result for result in results if result and not result.is_error]

    def has_started(self, call: ToolCall) -> bool:
        """Return whether a call with effects, a sub-agent or a script has started."""
        child = self.children.get(call.id)
        return call.id in self.start_counts or bool(child and child.events)

    def get_pending_id(self, call_id: str, approval_count: int | None = None) -> str:
        """Return the id under which a person decides on a call.

        It changes with each approval, so one approval delivered twice cannot start two attempts.
        """
        if approval_count is None:
            approval_count = self.approval_counts.get(call_id, 0)
        # A model's ids may contain the two separators, and must not match another call's id.
        parts = (part.replace("~", "~~").replace("/", "~/") for part in (*self.path, call_id))
        return "/".join(parts) + (f"~{approval_count}" if approval_count else "")

    def index_pending_ids(self) -> dict[str, tuple[RunState, ToolCall]]:
        """Return the state and the call for every current or spent pending id under this state."""
        return {
            state.get_pending_id(call.id, count): (state, call)
            for state in self.walk_states()
            for call in state.calls.values()
            for count in range(state.approval_counts.get(call.id, 0) + 1)
        }

    def get_pause_reasons(self, call_id: str) -> list[PauseReason]:
        """Return each reason for which a call has been listed in a pause, oldest first."""
        if not self.pause_reasons:
            return []
        counts = range(self.approval_counts.get(call_id, 0) + 1)
        reasons = (self.pause_reasons.get(self.get_pending_id(call_id, n)) for n in counts)
        return [reason for reason in reasons if reason]

    def get_approved_reason(self, call_id: str) -> PauseReason | None:
        """Return the reason that was shown to whoever last approved a call."""
        return self.pause_reasons.get(
            self.get_pending_id(call_id, self.approval_counts[call_id] - 1)
        )

    def compute_idempotency_key(self, step: int, index: int) -> str:
        origin = self.started or self.script_steps[0]
        # The start time distinguishes two runs that had the same id at different times.
        identity = (origin.run_id, origin.at, self.path, step, index)
        return sha256(repr(identity).encode()).hexdigest()[:32]

    def compute_call_key(self, call_id: str) -> str:
        """Return the idempotency key of a recorded call."""
        return self.compute_idempotency_key(*self._call_positions[call_id])

    def sum_usage(self) -> Usage:
        """Return the usage of this agent and its sub-agents."""
        rows = [astuple(each.message.usage) for each in self.events if type(each) is ModelResponded]
        if not rows:
            return Usage()
        *counts, requests = zip(*rows, strict=True)
        totals: list[Any] = [*map(sum, counts), tuple(chain.from_iterable(requests))]
        return Usage(*totals)
