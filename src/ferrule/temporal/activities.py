"""The I/O of a run. Each activity builds a local `RunContext` and calls `LocalExecutor`.

An activity's result is stored in the history, so hooks and redaction apply before it returns.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from temporalio import activity
from temporalio.service import RPCError

from ferrule.errors import ArgumentError, FerruleError, ReplyError
from ferrule.events import Event, Note, PendingCall, Retry, ToolProgress
from ferrule.messages import Message, ToolCall
from ferrule.runner import create_redactor
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.emitter import EventEmitter, EventLog, Observer
from ferrule.runtime.executor import RunContext
from ferrule.runtime.executors import aio, blocking
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.serialization import to_jsonable
from ferrule.temporal.connection import Handle, update_document
from ferrule.temporal.documents import create_mismatch_error, decode_request, get_tool
from ferrule.temporal.payloads import (
    MAX_PAYLOAD_BYTES,
    ActivityInput,
    ActivityOutput,
    Failure,
    measure_size,
)
from ferrule.temporal.sanitization import MAX_TRUNCATED_CHARS, check_arguments, encode_result
from ferrule.temporal.snapshots import get_fingerprints
from ferrule.threads import run_in_thread
from ferrule.tools import AnyTool

LOCAL_ACTIVITY_NAMES = (
    "snapshot",
    "instructions",
    "enabled",
    "before_tool_call",
    "after_tool_call",
    "validate",
    "parse_output",
    "advance_script",
)
HEARTBEATS_PER_TIMEOUT = 5
MAX_PROGRESS_CHARS = 2000
PAUSE_POLL_SECONDS = 1.0
MAX_SCHEDULING_SKEW = timedelta(milliseconds=100)

type Operation = Callable[[RunContext], Awaitable[ActivityOutput]]


class WorkerState(Struct):
    """What the workflows and activities of one worker share."""

    configs: Mapping[str, AgentConfig]
    observers: Mapping[str, Sequence[Observer]]
    """For each agent, observers that do not block."""
    deps: Any
    heartbeat_timeout: timedelta
    local_operations: dict[str, Operation] = {}
    """The operation of each workflow's pending local activity, by Temporal's run id."""


class ActivityExecutor(aio.AsyncExecutor):
    """Runs sync user code on threads, because a blocked event loop sends no heartbeats."""

    async def validate_arguments(
        self, context: RunContext, tool: AnyTool, args: dict[str, Any]
    ) -> dict[str, Any]:
        return await run_in_thread(partial(tool.validate, args))

    async def parse_output(self, context: RunContext, tool: AnyTool, message: Message) -> Any:
        return await _run_on_thread(super().parse_output, context, tool, message)

    async def find_disabled_tools(self, context: RunContext) -> frozenset[str]:
        return await _run_on_thread(super().find_disabled_tools, context)

    async def needs_approval(self, context: RunContext, invocation: ToolInvocation) -> bool:
        return await _run_on_thread(super().needs_approval, context, invocation)


async def _run_on_thread[T](method: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Call an async `method` that blocks and never suspends."""
    return await run_in_thread(partial(blocking.run_program, lambda _: method(*args)))


def create_activities(worker: WorkerState) -> list[Callable[..., Any]]:
    """Return the activity functions of `worker`. Their names are stored in histories."""
    handlers = {
        "ask": _request_completion,
        "call": _execute_tool,
        "needs_approval": _check_approval,
        "on_approval": _request_approval,
    }
    return [
        *(_define_activity(worker, name, handler) for name, handler in handlers.items()),
        *(_define_local_activity(worker, name) for name in LOCAL_ACTIVITY_NAMES),
    ]


def _define_activity(
    worker: WorkerState,
    name: str,
    handler: Callable[[ActivityInput, RunContext], Awaitable[ActivityOutput]],
) -> Callable[..., Any]:
    @activity.defn(name=name)
    async def run_activity(input: ActivityInput) -> ActivityOutput:
        heartbeat = _Heartbeat(worker.heartbeat_timeout / HEARTBEATS_PER_TIMEOUT)
        heartbeat_task = asyncio.create_task(heartbeat.send_periodically())
        observers = [heartbeat.record_progress] if name == "call" else []
        try:
            return await _run_operation(worker, input, partial(handler, input), observers)
        finally:
            heartbeat_task.cancel()

    return run_activity


def _define_local_activity(worker: WorkerState, name: str) -> Callable[..., Any]:
    @activity.defn(name=name)
    async def run_local_activity(input: ActivityInput) -> ActivityOutput:
        operation = worker.local_operations[activity.info().workflow_run_id or ""]
        return await _run_operation(worker, input, operation)

    return run_local_activity


class _Heartbeat:
    """Sends the latest `ToolProgress` as heartbeat details, which `Client.follow` reads."""

    def __init__(self, interval: timedelta) -> None:
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._details: list[ToolProgress] = []
        self._has_progress = asyncio.Event()

    def record_progress(self, event: Event) -> None:
        if isinstance(event, ToolProgress):
            self._details = [replace(event, text=event.text[:MAX_PROGRESS_CHARS])]
            self._loop.call_soon_threadsafe(self._has_progress.set)

    async def send_periodically(self) -> None:
        while True:
            timer = self._loop.call_later(self._interval.total_seconds(), self._has_progress.set)
            await self._has_progress.wait()
            timer.cancel()
            self._has_progress.clear()
            activity.heartbeat(*self._details)


async def _run_operation(
    worker: WorkerState,
    input: ActivityInput,
    operation: Operation,
    observers: Sequence[Observer] = (),
) -> ActivityOutput:
    config, executor = worker.configs.get(input.route[0]), ActivityExecutor()
    log = EventLog(activity.info().workflow_id or "", redactor=create_redactor(config))
    try:
        if config is None:
            raise create_mismatch_error(input.route[0])
        context = RunContext.create_root(executor, EventEmitter(executor, log), config, worker.deps)
        for name in input.route[1:]:
            if name not in context.config.sub_agents:
                raise create_mismatch_error(name)
            context = context.create_child("", name)
        observers = [*observers, *worker.observers[input.route[0]]]
        emitter = EventEmitter(executor, log, observers, input.path, context.emitter.agent)
        output = await operation(replace(context, emitter=emitter))
    except FerruleError as error:
        output = ActivityOutput(failure=Failure.from_error(error))
    except Exception as error:
        message = f"The run failed with {type(error).__name__}: {error}"
        output = ActivityOutput(failure=Failure("FerruleError", log.redactor.redact_error(message)))
    finally:
        log.is_closed = True  # An abandoned tool reports no further progress.
        await executor.close()
    if failure := output.failure:
        message = log.redactor.redact_text(failure.message)
        failure.message = to_jsonable(message[:MAX_TRUNCATED_CHARS])  # Escapes lone surrogates.
    output.events = [event for event in log.state.events if isinstance(event, Note | Retry)]
    return output


@lru_cache(maxsize=64)
def _get_request_cache(run_id: str | None, path: tuple[str, ...]) -> list[bytes]:
    """Return a cell for an agent's last request, so that only the new lines are queried."""
    return [b""]


async def _request_completion(input: ActivityInput, context: RunContext) -> ActivityOutput:
    cache = _get_request_cache(activity.info().workflow_run_id, input.path)
    document = bytearray(cache[0])
    await update_document(_get_workflow_handle(), "request", document, input.path)
    cache[0] = bytes(document)
    completion = decode_request(context.config, cache[0])
    result = await context.executor.request_completion(context, completion, input.step)
    if measure_size(result) > MAX_PAYLOAD_BYTES:
        raise ReplyError(
            f"The response exceeds the limit of {MAX_PAYLOAD_BYTES:,} bytes. Ask for less."
        )
    names = [call.name for call in result.message.tool_calls]
    return ActivityOutput(result, get_fingerprints(context.config, names))


async def _execute_tool(input: ActivityInput, context: RunContext) -> ActivityOutput:
    tool = get_tool(context.config, input.name)
    is_repeatable = tool.read_only or tool.idempotent
    if not is_repeatable and _is_rescheduled():
        text = f"{tool.name} was interrupted: its activity was paused or reset."
        return encode_result(tool.name, ToolResult.from_error(text, is_abandoned=True))
    try:
        invocation = await _create_invocation(input, context)
    except ArgumentError as error:
        text = context.emitter.log.redactor.redact_text(str(error))
        return encode_result(tool.name, ToolResult.from_error(text))
    task = asyncio.create_task(context.executor.execute_tool(context, invocation))
    try:
        result = await asyncio.shield(task)
    except asyncio.CancelledError:
        # No other attempt will execute this call, so a pause must not discard its result.
        details = activity.cancellation_details()
        if is_repeatable or not (details and (details.paused or details.reset)):
            raise
        result = await task
        await _wait_until_unpaused()
    finally:
        task.cancel()
    return encode_result(tool.name, result)


async def _wait_until_unpaused() -> None:
    """Hold the result, because the server would accept it and continue the paused run."""
    activity_id = activity.info().activity_id
    with suppress(RPCError):
        while not activity.is_worker_shutdown():
            pending = (await _get_workflow_handle().describe()).raw_description.pending_activities
            if not any(each.paused and each.activity_id == activity_id for each in pending):
                return
            await asyncio.sleep(PAUSE_POLL_SECONDS)


def _get_workflow_handle() -> Handle:
    info = activity.info()
    assert info.workflow_id
    return activity.client().get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)


def _is_rescheduled() -> bool:
    """Return whether an earlier attempt may have started. A reset sets `attempt` back to 1."""
    info = activity.info()
    delay = info.current_attempt_scheduled_time - info.scheduled_time
    return info.attempt > 1 or delay > MAX_SCHEDULING_SKEW


async def _check_approval(input: ActivityInput, context: RunContext) -> ActivityOutput:
    try:
        invocation = await _create_invocation(input, context)
    except ArgumentError:
        return ActivityOutput(decision=True)
    return ActivityOutput(decision=await context.executor.needs_approval(context, invocation))


async def _request_approval(input: ActivityInput, context: RunContext) -> ActivityOutput:
    if context.find_approver() is None:
        raise create_mismatch_error("on_approval")
    log = context.emitter.log
    call = PendingCall(input.id, input.name, input.args, "approval", log.run_id)
    decision = await context.executor.request_approval(context, call)
    if isinstance(decision, str):
        decision = log.redactor.redact_text(decision)[:MAX_TRUNCATED_CHARS]
    elif isinstance(decision, dict):
        check_arguments("on_approval", decision, log.redactor)
    return ActivityOutput(decision=decision)


async def _create_invocation(input: ActivityInput, context: RunContext) -> ToolInvocation:
    tool, emitter = get_tool(context.config, input.name), context.emitter
    if tool.fingerprint != input.fingerprint:
        raise create_mismatch_error(input.name)
    user_context = context.create_user_context(
        input.idempotency_key,
        approved=input.approved,
        on_progress=lambda text: emitter.post_event(ToolProgress(input.id, input.name, text)),
    )
    values = await context.executor.validate_arguments(context, tool, input.args)
    call = ToolCall(input.name, input.args, input.id)
    return ToolInvocation(tool, call, values, user_context, emitter.log.redactor)
