"""The executor inside a workflow: each operation is an activity, whose result replay reuses.

Model requests, tools and approvals are regular activities, which any worker may run. The other
operations are local activities. These run in the workflow's own process, so they receive their
operation by reference, and only their result enters the history.
"""

import asyncio
from datetime import timedelta
from functools import partial
from typing import Any

from msgspec.structs import replace
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from ferrule.completion.interfaces import CompletionRequest, CompletionResult
from ferrule.errors import BudgetError, NetworkError, UnknownOutcomeError
from ferrule.events import PendingCall
from ferrule.messages import Message, ToolCall
from ferrule.runtime.approvals import ApprovalDecision
from ferrule.runtime.code_mode.script import Script, ScriptOutcome
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.emitter import EventEmitter
from ferrule.runtime.executor import Executor, RunContext, TaskFunction
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.serialization import to_jsonable
from ferrule.temporal import operations
from ferrule.temporal.activities import ActivityExecutor, Operation, WorkerState
from ferrule.temporal.documents import encode_request
from ferrule.temporal.payloads import (
    MAX_PAYLOAD_BYTES,
    ActivityInput,
    ActivityOutput,
    Route,
    ToolSnapshot,
    measure_size,
)
from ferrule.temporal.sanitization import decode_result
from ferrule.temporal.snapshots import get_fingerprints, restrict_config
from ferrule.tools import AnyTool, Context

MAX_ATTEMPTS = 5
"""How many workers may be lost to one activity that is safe to repeat."""
# Temporal terminates a workflow at 50 MB or 51,200 events. The margin is for running activities.
MAX_HISTORY_BYTES = 40_000_000
MAX_HISTORY_EVENTS = 50_000
MAX_CONCURRENT_ACTIVITIES = 8
ACTIVITY_TIMEOUT = timedelta(days=365)
"""Tools and models enforce their own timeouts."""


class WorkflowExecutor(Executor):
    def __init__(self, worker: WorkerState, agent_name: str) -> None:
        self._worker = worker
        self._agent_name = agent_name
        self._snapshot: ToolSnapshot | None = None
        self._requests: dict[tuple[str, ...], tuple[AgentConfig, CompletionRequest]] = {}
        self._validated_calls: set[tuple[Route, str, str]] = set()
        self._argument_digests: dict[tuple[str, str], str] = {}
        self._script_executor = ActivityExecutor()
        self._tasks: list[asyncio.Task[ToolResult]] = []
        self._activity_slots = asyncio.Semaphore(MAX_CONCURRENT_ACTIVITIES)
        # Replay does not reproduce the completion order of concurrent local activities.
        self._local_activity_lock = asyncio.Lock()
        self._activity_count = 0
        self._execution_count = 0
        self._marker_bytes = 0
        self._patched_features: set[str] = set()

    async def begin_execution(self) -> AgentConfig:
        """Return the agent's configuration for the execution of a start or a resume."""
        self._execution_count += 1
        config = self._worker.configs[self._agent_name]
        if self.is_replaying_format_1():
            return config
        operation = partial(operations.take_snapshot, self._snapshot)
        output = await self._execute_local("snapshot", None, operation)
        self._snapshot = output.snapshot or self._snapshot
        assert self._snapshot
        return restrict_config(config, self._snapshot)

    def end_execution(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    def encode_request(self, path: tuple[str, ...] | None) -> bytes:
        """Return the pending request of the agent at `path`. Format 1 has only one, and no path."""
        if path is None:
            path = next(reversed(self._requests), ())
        return encode_request(*self._requests[path]) if path in self._requests else b""

    def get_time(self) -> float:
        return workflow.time()

    def is_replaying_format_1(self) -> bool:
        return not self._is_patched("format-2")

    async def resolve_instructions(self, context: RunContext) -> str:
        output = await self._execute_local("instructions", context, operations.resolve_instructions)
        return str(output.value)

    async def find_disabled_tools(self, context: RunContext) -> frozenset[str]:
        if not self._is_patched("enabled"):
            return frozenset()
        output = await self._execute_local("enabled", context, operations.find_disabled_tools)
        return frozenset(output.value)

    async def request_completion(
        self, context: RunContext, completion: CompletionRequest, step: int
    ) -> CompletionResult:
        input = self._create_input(context, step=step)
        self._requests[input.path] = context.config, completion
        try:
            output = await self._execute_activity("ask", context, input)
        except UnknownOutcomeError as error:
            raise NetworkError(f"The model request failed: {error}", retryable=True) from None
        finally:
            del self._requests[input.path]
        assert output.completion
        for call in output.completion.message.tool_calls:
            if not output.fingerprints[call.name] and completion.tools.find(call.name):
                call.problem = f"{call.name} was not run: it did not exist when it was called."
        return output.completion

    async def apply_call_hooks(
        self, context: RunContext, call: ToolCall, idempotency_key: str
    ) -> ToolCall | ToolResult:
        if not self._is_patched("before_tool_call"):
            return call
        operation = partial(operations.apply_call_hooks, call, idempotency_key)
        output = await self._execute_local("before_tool_call", context, operation)
        return decode_result(output) if output.result else output.call or call

    async def apply_result_hooks(
        self, context: RunContext, call: ToolCall, result: ToolResult, idempotency_key: str
    ) -> ToolResult:
        if not self._is_patched("after_tool_call"):
            return result
        operation = partial(operations.apply_result_hooks, call, result, idempotency_key)
        return decode_result(await self._execute_local("after_tool_call", context, operation))

    async def validate_arguments(
        self, context: RunContext, tool: AnyTool, args: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the values for a built-in tool. Other tools get theirs in the `call` activity."""
        config = context.config
        has_handler = tool in config.handlers and tool is not config.output_tool
        if has_handler or tool is config.search_tool or self.is_replaying_format_1():
            return tool.validate(args)
        key = self._create_input(context).route, tool.name, repr(args)
        if key not in self._validated_calls:
            operation = partial(operations.validate_arguments, tool, args)
            output = await self._execute_local("validate", context, operation)
            self._validated_calls.add(key)
            self._argument_digests[key[1:]] = output.value
        return {}

    def normalize_arguments(self, tool: AnyTool, args: dict[str, Any]) -> object:
        digest = self._argument_digests.get((tool.name, repr(args)))
        return digest or operations.compute_digest(tool.validate(args))

    async def parse_output(self, context: RunContext, tool: AnyTool, message: Message) -> Any:
        if self.is_replaying_format_1():
            return to_jsonable(await super().parse_output(context, tool, message))
        operation = partial(operations.parse_output, tool, message)
        return (await self._execute_local("parse_output", context, operation)).value

    async def needs_approval(self, context: RunContext, invocation: ToolInvocation) -> bool:
        input = self._create_call_input(context, invocation)
        return bool((await self._execute_activity("needs_approval", context, input)).decision)

    async def request_approval(self, context: RunContext, call: PendingCall) -> ApprovalDecision:
        input = self._create_input(context, name=call.name, args=call.args, id=call.id)
        if call.id in context.state.pause_reasons and self.is_replaying_format_1():
            # After `on_approval` had failed, format 1 evaluated the predicate again.
            call_id = context.state.get_open_calls()[0].id
            await self._execute_activity("needs_approval", context, replace(input, id=call_id))
        return (await self._execute_activity("on_approval", context, input)).decision

    async def execute_tool(self, context: RunContext, invocation: ToolInvocation) -> ToolResult:
        tool, input = invocation.tool, self._create_call_input(context, invocation)
        max_attempts = MAX_ATTEMPTS if tool.read_only or tool.idempotent else 1
        try:
            output = await self._execute_activity("call", context, input, max_attempts)
        except UnknownOutcomeError as error:
            return ToolResult.from_error(f"{tool.name} was interrupted: {error}", is_abandoned=True)
        result = decode_result(output)
        if output.is_truncated and tool.read_only and context.state.script_steps:
            # The script would use the truncated text as the tool's value.
            result.text = result.value = f"The result of {tool.name} is too large to store."
            result.is_error = True
        return result

    async def advance_script(self, context: RunContext, script: Script) -> ScriptOutcome:
        operation = partial(operations.advance_script, self._script_executor, script)
        output = await self._execute_local("advance_script", context, operation)
        assert output.script
        return output.script

    def close_script(self, script: Script) -> None:
        self._script_executor.close_script(script)

    def start_task(self, context: RunContext, function: TaskFunction) -> asyncio.Task[ToolResult]:
        self._tasks.append(asyncio.create_task(function(context)))
        return self._tasks[-1]

    async def join_task(self, handle: asyncio.Task[ToolResult]) -> ToolResult:
        self._tasks.remove(handle)
        return await handle

    def cancel_task(self, handle: asyncio.Task[ToolResult]) -> None:
        handle.cancel()

    def _is_patched(self, feature: str) -> bool:
        """Return False while replaying the part of a history that was written without `feature`."""
        # The SDK caches the result for each id. A new id lets an old run adopt the feature.
        if feature not in self._patched_features and workflow.patched(
            f"{feature}/{self._execution_count}/{self._activity_count}"
        ):
            self._patched_features.add(feature)
        return feature in self._patched_features

    def _create_input(self, context: RunContext | None, **fields: Any) -> ActivityInput:
        if context is None:
            return ActivityInput((self._agent_name,))
        lineage = reversed(context.get_lineage()[:-1])
        names = [each.emitter.agent for each in lineage if each.state.started]  # Not scripts.
        return ActivityInput((self._agent_name, *names), path=context.emitter.path, **fields)

    def _create_call_input(self, context: RunContext, invocation: ToolInvocation) -> ActivityInput:
        tool, call = invocation.tool, invocation.call
        user_context = invocation.context or Context(None)
        return self._create_input(
            context,
            name=tool.name,
            args=call.args,
            id=call.id,
            fingerprint=tool.fingerprint,
            idempotency_key=user_context.idempotency_key,
            approved=user_context.approved,
        )

    async def _execute_activity(
        self, name: str, context: RunContext, input: ActivityInput, max_attempts: int = MAX_ATTEMPTS
    ) -> ActivityOutput:
        async with self._activity_slots:
            _check_history_size()
            self._activity_count += 1
            try:
                output: ActivityOutput = await workflow.execute_activity(
                    name,
                    input,
                    result_type=ActivityOutput,
                    # Replay compares ids, so one call can never receive another's result.
                    activity_id=f"{self._activity_count} {input.name:.200} {input.id:.200}".strip(),
                    start_to_close_timeout=ACTIVITY_TIMEOUT,
                    heartbeat_timeout=self._worker.heartbeat_timeout,
                    retry_policy=RetryPolicy(maximum_attempts=max_attempts),
                )
            except ActivityError as error:
                if isinstance(error.cause, CancelledError):
                    raise asyncio.CancelledError from None
                raise UnknownOutcomeError(f"The worker was lost ({error.cause}).") from None
        # The observers have received these events from the activity.
        emitter = EventEmitter(self, context.emitter.log, (), input.path, context.emitter.agent)
        for event in output.events:
            await emitter.emit(event)
        return self._check_output(input, output)

    async def _execute_local(
        self, name: str, context: RunContext | None, operation: Operation
    ) -> ActivityOutput:
        input, run_id = self._create_input(context), workflow.info().run_id
        async with self._local_activity_lock:
            if self._marker_bytes > MAX_PAYLOAD_BYTES:
                # A timer ends the workflow task, whose markers must fit in one gRPC message.
                self._marker_bytes = 0
                await workflow.sleep(0.001)
                _check_history_size()
            self._worker.local_operations[run_id] = operation
            try:
                output: ActivityOutput = await workflow.execute_local_activity(
                    name, input, result_type=ActivityOutput, start_to_close_timeout=ACTIVITY_TIMEOUT
                )
            except ActivityError:  # Only a cancellation ends the retries.
                raise asyncio.CancelledError from None
            finally:
                self._worker.local_operations.pop(run_id, None)
            self._marker_bytes += measure_size(output)
        return self._check_output(input, output)

    def _check_output(self, input: ActivityInput, output: ActivityOutput) -> ActivityOutput:
        """Return `output`, or raise its failure. A changed tool fails only the workflow task."""
        config = self._worker.configs[self._agent_name]
        for name in input.route[1:]:
            config = config.sub_agents[name]
        for name, fingerprint in get_fingerprints(config, output.fingerprints).items():
            if output.fingerprints[name] not in ("", fingerprint):
                raise RuntimeError(f"{name} has changed since the model called it")
        if output.failure and not output.result:
            raise output.failure.create_error()
        return output


def _check_history_size() -> None:
    info = workflow.info()
    size, event_count = info.get_current_history_size(), info.get_current_history_length()
    if size > MAX_HISTORY_BYTES or event_count > MAX_HISTORY_EVENTS:
        raise BudgetError(
            f"The run's history has {size / 1e6:.0f} MB in {event_count} events, near Temporal's "
            "limits. Make tools return less, or split the work into several runs."
        )
