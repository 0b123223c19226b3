"""Start, follow and resume runs. Each sync method drives its async counterpart."""

import os
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, TypedDict, Unpack

import temporalio.client
from msgspec.structs import replace
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from ferrule.agent import Agent
from ferrule.completion.history import Input, parse_history, parse_input
from ferrule.errors import UsageError
from ferrule.events import (
    CallRevised,
    Done,
    Event,
    ModelResponded,
    Reasoning,
    RunStarted,
    ScriptStep,
    StreamEvent,
    Text,
    ToolCallRequested,
    ToolProgress,
)
from ferrule.result import Result
from ferrule.runner import check_same_run, create_redactor
from ferrule.runtime.approvals import Decisions, parse_decisions
from ferrule.runtime.decisions import find_decided_calls
from ferrule.runtime.emitter import EventEmitter, EventLog, copy_event, redact_struct
from ferrule.runtime.executor import RunContext
from ferrule.runtime.executors.background_loop import BackgroundLoop
from ferrule.runtime.loop import run_agent
from ferrule.runtime.turns import build_run_messages
from ferrule.serialization import render_result, to_jsonable
from ferrule.temporal.activities import ActivityExecutor
from ferrule.temporal.connection import connect_client
from ferrule.temporal.payloads import (
    DEFAULT_AGENT_NAME,
    DEFAULT_TASK_QUEUE,
    WORKFLOW_TYPE,
    WorkflowInput,
    WorkflowOutput,
)
from ferrule.temporal.remote_run import RemoteRun, check_workflow_type, translate_rpc_errors
from ferrule.temporal.sanitization import check_arguments, check_size


class StartOptions(TypedDict, total=False):
    """The keywords of `start` and `run`, as in `Agent.run`."""

    run_id: str | None
    history: Iterable[Any] | None


class DecisionOptions(TypedDict, total=False):
    """The keywords of `resume`, as in `Agent.resume`."""

    approve: Iterable[str] | Mapping[str, Mapping[str, Any]]
    deny: Iterable[str] | Mapping[str, str]
    results: Mapping[str, Any] | None


class Client[Output = Any]:
    """Runs an agent on workers. It connects on first use.

    Args:
        agent: The agent, or only its name, in which case structured output is JSON data.
        options: More keywords for `temporalio.client.Client.connect`.
    """

    def __init__(
        self,
        agent: Agent[Any, Output] | str = DEFAULT_AGENT_NAME,
        *,
        address: str | None = None,
        namespace: str | None = None,
        task_queue: str = DEFAULT_TASK_QUEUE,
        **options: Any,
    ) -> None:
        self._agent_name = agent if isinstance(agent, str) else agent.name or DEFAULT_AGENT_NAME
        self._config = None if isinstance(agent, str) else agent.config
        self._task_queue = task_queue
        self._settings: dict[str, Any] = {"address": address, "namespace": namespace, **options}
        self._connection: temporalio.client.Client | None = None

    def start(self, input: Input, **options: Unpack[StartOptions]) -> str:
        """Start a run unless it exists, and return its id without waiting."""
        return _run_sync(self.astart(input, **options))

    def run(self, input: Input, **options: Unpack[StartOptions]) -> Result[Output]:
        """Start a run and return its result. Raise `Paused` if a decision is needed."""
        return _run_sync(self.arun(input, **options))

    def resume(self, run_id: str, **options: Unpack[DecisionOptions]) -> Result[Output]:
        """Continue a run that paused or failed. A finished run returns its result."""
        return _run_sync(self.aresume(run_id, **options))

    def follow(self, run_id: str) -> Generator[StreamEvent[Result[Output]]]:
        """Yield the events of a run from its start, as `Agent.stream` does, until it stops."""
        events = self.afollow(run_id)
        with closing(BackgroundLoop()) as loop:
            while event := loop.run_until_complete(anext(events, None)):
                yield event

    async def astart(self, input: Input, **options: Unpack[StartOptions]) -> str:
        """The async form of `start`."""
        return (await self._start_workflow(input, **options))[0]

    async def arun(self, input: Input, **options: Unpack[StartOptions]) -> Result[Output]:
        """The async form of `run`."""
        run_id, exists = await self._start_workflow(input, **options)
        return await self._continue_run(run_id, Decisions(), retries_failure=exists)

    async def aresume(self, run_id: str, **options: Unpack[DecisionOptions]) -> Result[Output]:
        """The async form of `resume`."""
        decisions, redactor = parse_decisions(**options), create_redactor(self._config)
        if any(any(render_result(value)[1:]) for value in decisions.results.values()):
            raise UsageError("On Temporal, results cannot hold an Image or File. Pass JSON data.")
        check_arguments("approve", decisions.arguments, redactor)
        decisions = redact_struct(
            replace(decisions, results=to_jsonable(decisions.results)), redactor
        )
        check_size("The decisions", decisions)
        return await self._continue_run(str(run_id), decisions, retries_failure=True)

    async def afollow(self, run_id: str) -> AsyncGenerator[StreamEvent[Result[Output]]]:
        """The async form of `follow`."""
        run, event_count = await self._open_run(str(run_id)), 0
        converter = (await self._connect()).data_converter
        last_progress: list[ToolProgress] = []
        with run.describe_errors():
            await run.refresh()
            while True:
                for stored in run.state.events[event_count:]:
                    for event in _convert_to_stream_events(copy_event(stored)):
                        yield event
                event_count = len(run.state.events)
                if run.is_stopped:
                    break
                progress = await run.get_progress(converter)
                for event in progress:
                    if event not in last_progress:
                        yield event
                last_progress = progress
                await run.poll()
            result = await self._build_result(run)
        yield Done(result)

    async def _connect(self) -> temporalio.client.Client:
        self._connection = self._connection or await connect_client(**self._settings)
        return self._connection

    async def _open_run(self, run_id: str) -> RemoteRun:
        client = await self._connect()
        return RemoteRun(client.get_workflow_handle(run_id, result_type=WorkflowOutput))

    async def _start_workflow(
        self, input: Input, *, run_id: str | None = None, history: Iterable[Any] | None = None
    ) -> tuple[str, bool]:
        """Return the id of the run, and whether it already exists."""
        run_id = os.urandom(8).hex() if run_id in (None, "") else str(run_id)
        redactor = create_redactor(self._config)
        started = RunStarted("", parse_input(input), parse_history(history or ()))
        workflow_input = WorkflowInput(self._agent_name, redact_struct(started, redactor))
        check_size("The input and history", workflow_input)
        client = await self._connect()
        with translate_rpc_errors(run_id):
            try:
                await client.start_workflow(
                    WORKFLOW_TYPE,
                    workflow_input,
                    id=run_id,
                    task_queue=self._task_queue,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                )
                return run_id, False
            except WorkflowAlreadyStartedError:
                first_event = await anext(client.get_workflow_handle(run_id).fetch_history_events())
        attributes = first_event.workflow_execution_started_event_attributes
        check_workflow_type(run_id, attributes.workflow_type.name)
        (stored,) = await client.data_converter.decode(attributes.input.payloads, [WorkflowInput])
        if stored.agent != self._agent_name:
            raise UsageError(f"Run {run_id!r} belongs to {stored.agent!r}. Choose a new run_id.")
        check_same_run(run_id, stored.started, started, redactor)
        return run_id, True

    async def _continue_run(
        self, run_id: str, decisions: Decisions, *, retries_failure: bool
    ) -> Result[Output]:
        run = await self._open_run(run_id)
        with run.describe_errors():
            await run.refresh()
            retries_failure = retries_failure and run.failure is not None
            while True:
                while not run.is_stopped:
                    await run.poll()
                if run.status != Status.RUNNING and not run.output:
                    raise run.create_error()
                has_work = find_decided_calls(run.state, decisions) or retries_failure
                if run.output or not has_work:
                    return await self._build_result(run)
                if await run.send_decisions(decisions):
                    decisions = Decisions()
                retries_failure = False
                await run.refresh()

    async def _build_result(self, run: RemoteRun) -> Result[Output]:
        if run.output is None:
            raise run.create_error()
        state, output = run.state, run.output.output
        if self._config and self._config.output_tool:
            # For a finished run, the loop only builds the output again.
            executor = ActivityExecutor()
            emitter = EventEmitter(executor, EventLog(run.id, state))
            output = await run_agent(RunContext.create_root(executor, emitter, self._config), None)
        messages = partial(build_run_messages, state)
        return Result.from_run(output, messages, state.sum_usage(), run.id, state.events)


def _convert_to_stream_events(stored: Event) -> list[Any]:
    """Return the events that `Agent.stream` yields for a `stored` event."""
    events: list[Event] = []
    calls: Iterable[Any]
    match stored:
        case ModelResponded(message=message):
            events += [Reasoning(message.reasoning)] if message.reasoning else []
            events += [Text(message.content)] if message.content else []
            calls = message.tool_calls
        case ScriptStep():
            calls = stored.calls
        case CallRevised():
            calls = [stored]
        case _:
            return [stored] if stored.streamed else []
    events += [ToolCallRequested(call.id, call.name, call.args, at=stored.at) for call in calls]
    return [replace(e, run_id=stored.run_id, path=stored.path, agent=stored.agent) for e in events]


def _run_sync[T](awaitable: Awaitable[T]) -> T:
    with closing(BackgroundLoop()) as loop:
        return loop.run_until_complete(awaitable)
