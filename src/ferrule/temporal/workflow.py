"""The workflow of a run. It executes the loop at the start, and again after each resume.

A worker that takes over a run replays this code with its own agent. If it cannot, it must not
raise a `FerruleError`: any other exception fails only the workflow task, and the run waits.
"""

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from ferrule.errors import BudgetError, FerruleError, Paused, StepLimitError, UsageError
from ferrule.events import Event
from ferrule.journal import codec
from ferrule.runner import create_redactor
from ferrule.runtime.approvals import Decisions
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.decisions import check_decisions, find_decided_calls
from ferrule.runtime.emitter import EventEmitter, EventLog
from ferrule.runtime.executor import RunContext
from ferrule.runtime.loop import run_agent
from ferrule.runtime.run_state import RunState
from ferrule.serialization import to_jsonable
from ferrule.temporal.activities import WorkerState
from ferrule.temporal.executor import WorkflowExecutor
from ferrule.temporal.payloads import (
    MAX_PAYLOAD_BYTES,
    WORKFLOW_TYPE,
    Cursor,
    Failure,
    Page,
    WorkflowInput,
    WorkflowOutput,
)
from ferrule.temporal.sanitization import check_arguments

MAX_INLINE_EVENT_BYTES = MAX_PAYLOAD_BYTES // 4

workers: dict[str, WorkerState] = {}
"""By task queue. Temporal constructs the workflow object, so it cannot take this as an argument."""


@workflow.defn(name=WORKFLOW_TYPE, sandboxed=False)
class RunWorkflow:
    @workflow.init
    def __init__(self, input: WorkflowInput) -> None:
        self._worker = workers[workflow.info().task_queue]
        self._observers = self._worker.observers.get(input.agent, ())
        self._executor = WorkflowExecutor(self._worker, input.agent)
        self._state = RunState()
        self._encoded_events = bytearray()
        self._context: RunContext | None = None
        self._failure: Failure | None = None
        self._decisions: Decisions | None = Decisions()
        """The decisions of the current execution. None while the run waits."""
        self._is_checking_decisions = False

    @workflow.run
    async def run(self, input: WorkflowInput) -> WorkflowOutput:
        configs, started = self._worker.configs, input.started
        if input.agent not in configs:
            raise RuntimeError(f"it serves no agent named {input.agent!r}, only {list(configs)}")
        started.model = configs[input.agent].model.backend.name
        while True:
            try:
                self._context = self._create_context(await self._executor.begin_execution())
                output = await run_agent(self._context, started, self._decisions)
                is_short = len(self._encoded_events) < MAX_INLINE_EVENT_BYTES
                events = bytes(self._encoded_events) if is_short else b""
                return WorkflowOutput(to_jsonable(output), events)
            except Paused:
                pass
            except FerruleError as error:
                self._failure = Failure.from_error(error)
                if isinstance(error, StepLimitError | BudgetError):
                    raise ApplicationError(str(error), type=self._failure.type) from None
            self._executor.end_execution()
            self._decisions = None
            await workflow.wait_condition(lambda: self._decisions is not None)

    @workflow.update(name="decide")
    async def apply_decisions(self, decisions: Decisions) -> None:
        assert self._context
        self._is_checking_decisions = True
        try:
            # Edited arguments are validated in an activity, which an update validator cannot run.
            decided_calls = await check_decisions(self._context, decisions)
        except FerruleError as error:
            raise ApplicationError(str(error), type=Failure.from_error(error).type) from None
        finally:
            self._is_checking_decisions = False
        if decided_calls or self._failure:
            self._decisions, self._failure = decisions, None

    @apply_decisions.validator
    def validate_decisions(self, decisions: Decisions) -> None:
        if self._is_busy or not self._context:
            raise ApplicationError("The run is busy. Wait until it stops.", type="RunBusyError")
        try:
            find_decided_calls(self._state, decisions)
            check_arguments("approve", decisions.arguments, self._context.emitter.log.redactor)
        except UsageError as error:
            raise ApplicationError(str(error), type="UsageError") from None

    @workflow.query(name="events")
    def read_events(self, cursor: Cursor) -> Page:
        page = cursor.read_page(self._encoded_events)
        page.failure, page.is_busy = self._failure, self._is_busy
        return page

    @workflow.query(name="request")
    def read_request(self, cursor: Cursor) -> Page:
        return cursor.read_page(self._executor.encode_request(cursor.path))

    @property
    def _is_busy(self) -> bool:
        return self._decisions is not None or self._is_checking_decisions

    def _create_context(self, config: AgentConfig) -> RunContext:
        run_id, redactor = workflow.info().workflow_id, create_redactor(config)
        log = EventLog(run_id, self._state, self._append_events, redactor=redactor)
        observers = [self._notify_observers] if self._observers else []
        emitter = EventEmitter(self._executor, log, observers)
        return RunContext.create_root(self._executor, emitter, config)

    def _append_events(self, events: list[Event]) -> None:
        self._encoded_events += b"".join(codec.encode_event(event) + b"\n" for event in events)

    def _notify_observers(self, event: Event) -> None:
        if not workflow.unsafe.is_replaying():
            for observer in self._observers:
                observer(event)
