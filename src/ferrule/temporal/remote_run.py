"""A client's copy of a run's state, which it updates by polling the workflow."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.client import WorkflowExecutionDescription, WorkflowUpdateFailedError
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from ferrule.errors import FerruleError, JournalError, UsageError
from ferrule.events import PendingCall, RunEnded, ToolProgress
from ferrule.journal import codec
from ferrule.runtime.approvals import Decisions, create_pause
from ferrule.runtime.run_state import RunState
from ferrule.runtime.turns import build_run_messages
from ferrule.temporal.connection import Handle, create_closed_error, update_document
from ferrule.temporal.payloads import WORKFLOW_TYPE, Failure, WorkflowOutput

MIN_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 1.0
_REJECTION_TYPES = ("UsageError", "ToolsChangedError", "FerruleError")


class RemoteRun:
    def __init__(self, handle: Handle) -> None:
        self.id = handle.id
        self.state = RunState()
        self.status: Status | None = None
        self.failure: Failure | None = None
        self.output: WorkflowOutput | None = None
        self._handle = handle
        self._description: WorkflowExecutionDescription | None = None
        self._encoded_events = bytearray()
        self._is_busy = False
        self._poll_delay = 0.0

    @property
    def is_stopped(self) -> bool:
        is_waiting = not self._is_busy and bool(self.failure or self._get_pending_calls())
        return is_waiting or self.status != Status.RUNNING

    async def refresh(self) -> None:
        with translate_rpc_errors(self.id):
            self._description = await self._handle.describe()
            check_workflow_type(self.id, self._description.workflow_type)
            self.status = self._description.status
            if self.status == Status.COMPLETED:
                self.output = await self._handle.result()
            if self.output and self.output.events:
                self._encoded_events[:] = self.output.events
            elif not (self.state.is_done and self.output):
                page = await update_document(self._handle, "events", self._encoded_events)
                self.failure, self._is_busy = page.failure, page.is_busy
        # Lines are counted because another worker may encode the same events at another length.
        new_lines = self._encoded_events.splitlines()[len(self.state.events) :]
        for line in new_lines:
            self.state.apply_event(codec.decode_event(bytes(line)))
        # Each query loads a worker, so a long or idle run is polled less often.
        delay = self._poll_delay * (1.1 if new_lines else 1.5)
        self._poll_delay = min(max(delay, MIN_POLL_SECONDS), MAX_POLL_SECONDS)

    async def poll(self) -> None:
        await asyncio.sleep(self._poll_delay)
        await self.refresh()

    async def get_progress(self, converter: DataConverter) -> list[ToolProgress]:
        """Return the latest progress event of each call that has no result yet."""
        assert self._description
        events: list[ToolProgress] = []
        for activity in self._description.raw_description.pending_activities:
            events += await converter.decode(activity.heartbeat_details.payloads, [ToolProgress])
        states = self.state.walk_states() if events else ()
        open_calls = {(each.path, call.id) for each in states for call in each.get_open_calls()}
        return [event for event in events if (event.path, event.id) in open_calls]

    async def send_decisions(self, decisions: Decisions) -> bool:
        """Return False if another client has resumed the run first."""
        self._poll_delay = 0.0
        with translate_rpc_errors(self.id):
            try:
                await self._handle.execute_update("decide", decisions)
                return True
            except WorkflowUpdateFailedError as error:
                cause = error.cause
                if isinstance(cause, ApplicationError) and cause.type in _REJECTION_TYPES:
                    raise Failure(cause.type, cause.message).create_error() from None
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
        await asyncio.sleep(0.1)
        return False

    def create_error(self) -> FerruleError:
        """Return why the run has stopped without an output."""
        if self.failure and self.status in (Status.RUNNING, Status.FAILED):
            error = self.failure.create_error()
            error.pending_calls = self._get_pending_calls()
            return error
        if self.status == Status.RUNNING:
            return create_pause(self.id, self._get_pending_calls())
        return create_closed_error(self.id, self.status)

    @contextmanager
    def describe_errors(self) -> Iterator[None]:
        """Give each error in the block the run's id, usage and messages."""
        try:
            yield
        except FerruleError as error:
            error.run_id, error.usage = self.id, self.state.sum_usage()
            error.messages = build_run_messages(self.state)
            raise

    def _get_pending_calls(self) -> list[PendingCall]:
        last = self.state.events[-1] if self.state.events else None
        return last.pending if isinstance(last, RunEnded) and not last.path else []


def check_workflow_type(run_id: str, workflow_type: str) -> None:
    if workflow_type != WORKFLOW_TYPE:
        raise UsageError(
            f"The id {run_id!r} belongs to a workflow of type {workflow_type!r}, which is not a "
            "Ferrule run. Use another run_id."
        )


@contextmanager
def translate_rpc_errors(run_id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise UsageError(f"There is no run {run_id!r}. Check the id and namespace.") from None
        raise JournalError(f"A request to Temporal for run {run_id:.100} failed: {error}") from None
