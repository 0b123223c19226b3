"""Execute the tool calls of a response or a script. Every call goes through `execute_tool_call`.

The order is: `before_tool_call`, validation, approval, execution, `after_tool_call`, journal. A
call with effects is recorded before it starts and runs alone. It is repeated only if its tool is
idempotent or a person approves. Read-only calls between two such calls run concurrently.
"""

from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

from ferrule.dialects import parse_streamed_call
from ferrule.errors import ArgumentError, FerruleError, Paused, ToolsChangedError, UsageError
from ferrule.events import (
    CallRevised,
    CallStarted,
    PauseReason,
    PendingCall,
    ToolCallRequested,
    ToolProgress,
)
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import MAX_CALLS_PER_REPLY, RawToolCall
from ferrule.runtime import effect_guard
from ferrule.runtime.approvals import create_denial, create_pause, create_pending_call
from ferrule.runtime.executor import RunContext
from ferrule.runtime.failure_tracker import FailureTracker
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.runtime.transcript import describe_interrupted_call
from ferrule.tools import AnyTool
lazy from ferrule.runtime.decisions import record_approval

_UNKNOWN_OUTCOME_NOTICE = "The call may have taken effect. Check before calling it again."

type ProgressCallback = Callable[[str], None]


class _ProgressBuffer:
    """Holds the progress of a call that started early, until the call has its final id."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._texts: list[str] = []
        self._callback: ProgressCallback = self._texts.append

    def report_text(self, text: str) -> None:
        with self._lock:
            self._callback(text)

    def forward_to(self, callback: ProgressCallback) -> None:
        with self._lock:
            self._callback = callback
            for text in self._texts:
                callback(text)


class Dispatcher:
    """Executes, rejects or pauses the calls of one agent's run."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.tools = context.config.all_tools
        """The tools that are enabled for the current step."""
        self.failure_tracker = FailureTracker()
        self._early_tasks: list[tuple[ToolCall, Any, _ProgressBuffer]] = []
        self._running_tasks: list[tuple[ToolCall, Any]] = []

    def start_early(self, index: int, raw: RawToolCall) -> None:
        """Start a call from an incomplete response, if it and all before it are read-only."""
        if index > len(self._early_tasks):
            return
        call = parse_streamed_call(raw, self.tools.callable)
        if call and self._has_started_early(index, call):
            return  # A retried stream has produced the same call.
        self._cancel_early_tasks(index)
        context = self._context
        tool = self.tools.callable.find(call.name) if call and not call.problem else None
        if not (call and tool and tool.read_only and tool.fn) or tool.approval:
            return
        if tool in context.config.handlers:
            return
        if any(secret in raw.arguments for secret in context.emitter.log.redactor.secrets):
            return  # The complete response rejects this call.
        progress = _ProgressBuffer()
        try:
            invocation = self._create_invocation(
                tool, call, tool.validate(call.args), progress.report_text
            )
        except ArgumentError:
            return
        if invocation.context:
            step = len(context.state.responses) + 1
            invocation.context.idempotency_key = context.state.compute_idempotency_key(step, index)
        task = context.executor.start_task(context, partial(_execute_invocation, invocation))
        self._early_tasks.append((call, task, progress))

    def can_defer_write(self, message: Message) -> bool:
        """Return whether another event is stored after `message` before any user code runs."""
        if not message.tool_calls:
            return True
        tool = self.tools.callable.find(message.tool_calls[0].name)
        return not (self._context.hooks.hooks or (tool and (tool.read_only or tool.approval)))

    async def update_enabled_tools(self) -> None:
        context = self._context
        if context.config.conditional_tools:
            disabled_names = await context.executor.find_disabled_tools(context)
            self.tools = context.config.select_tools(disabled_names)

    def get_fingerprints(self, calls: list[ToolCall]) -> dict[str, str]:
        find_tool = self.tools.callable.find
        return {tool.name: tool.fingerprint for call in calls if (tool := find_tool(call.name))}

    async def execute_tool_calls(self) -> None:
        """Give each call of the last step a result, or raise `Paused`."""
        context = self._context
        calls = context.state.get_open_calls()
        for call in calls:
            self._check_tool_unchanged(call)
        early_count = 0
        while early_count < len(calls) and self._has_started_early(early_count, calls[early_count]):
            early_count += 1
        self._cancel_early_tasks(early_count)
        early_tasks, self._early_tasks = self._early_tasks, []
        for index, call in enumerate(calls):
            if index < early_count:
                await context.emitter.emit(ToolCallRequested(call.id, call.name, call.args))
                _, task, progress = early_tasks[index]
                progress.forward_to(partial(self._post_progress, call))
                self._running_tasks.append((call, task))
                continue
            try:
                await self.execute_tool_call(call, is_last=index == len(calls) - 1)
            except Paused as pause:
                pending = await self._list_pending_calls(list(pause.calls), calls[index + 1 :])
                raise create_pause(context.emitter.log.run_id, pending) from None
        if self._running_tasks:
            await self.join_running_tasks()

    async def execute_tool_call(self, call: ToolCall, *, is_last: bool = True) -> None:
        """Record a result for `call`, start it as a concurrent task, or raise `Paused`."""
        context = self._context
        call, prepared = await self._prepare_call(call)
        await context.emitter.emit(ToolCallRequested(call.id, call.name, call.args))
        if isinstance(prepared, ToolResult):
            await self._record_result(call, prepared)
            return
        invocation: ToolInvocation | None = prepared
        tool = prepared.tool
        handler = context.config.handlers.get(tool)
        is_read_only = tool.read_only or bool(
            handler
            and handler.sub_agent
            and handler.sub_agent.is_read_only
            and not context.executor.is_replaying_format_1()
        )
        if not is_read_only or tool.approval or not tool.fn:
            if self._running_tasks:
                await self.join_running_tasks()
            invocation = await self._authorize_call(prepared)
        if invocation is None:
            return
        context.executor.raise_if_cancelled()
        call = invocation.call
        is_concurrent = is_read_only and not (handler and tool.read_only)
        if is_concurrent and (self._running_tasks or not is_last):
            if len(self._running_tasks) >= MAX_CALLS_PER_REPLY:
                await self.join_running_tasks()
            task = context.executor.start_task(context, partial(_execute_invocation, invocation))
            self._running_tasks.append((call, task))
            return
        has_effects = not (is_read_only or handler)
        if has_effects:
            await context.emitter.emit(CallStarted(call.id))
        result = await _execute_invocation(invocation, context)
        # A script could catch an error and go on, so any unknown outcome pauses it.
        is_unknown = result.is_abandoned or (result.unknown_outcome and context.state.script_steps)
        if has_effects and is_unknown and not tool.idempotent:
            raise self._create_pause(call, "unknown_outcome")
        await self._record_result(call, result)

    async def join_running_tasks(self) -> None:
        tasks, self._running_tasks = self._running_tasks, []
        for call, task in tasks:
            await self._record_result(call, await self._context.executor.join_task(task))

    async def _prepare_call(
        self, call: ToolCall, *, applies_hooks: bool = True
    ) -> tuple[ToolCall, ToolInvocation | ToolResult]:
        """Apply `before_tool_call` and validate. Return the final call, and how to answer it."""
        context, state = self._context, self._context.state
        if call.problem:
            return call, ToolResult.from_error(call.problem, ran=False)
        if context.hooks.before_tool_call and applies_hooks and self._needs_hooks(call):
            key = state.compute_call_key(call.id)
            revised = await context.executor.apply_call_hooks(context, call, key)
            if isinstance(revised, ToolResult):
                return call, revised
            if revised != call:
                tool = self.tools.callable.find(revised.name)
                name, fingerprint = (tool.name, tool.fingerprint) if tool else (revised.name, "")
                await context.emitter.emit(
                    CallRevised(call.id, name, revised.args, "hook", fingerprint)
                )
                call = state.calls[call.id]
        tool = self.tools.callable.find(call.name)
        if tool is None or not self._get_fingerprint(call):
            return call, self._create_rejection(
                call, self.tools.declared.describe_unknown_tool(call.name)
            )
        try:
            values = await context.executor.validate_arguments(context, tool, call.args)
        except ArgumentError as error:
            return call, self._create_rejection(call, str(error))
        if not tool.read_only and effect_guard.is_already_waiting(context, call):
            text = (
                f"The same {call.name} call is already pending in an earlier turn, waiting for "
                "approval. It runs once if approved. Do not call it again."
            )
            # A script would take a result that is not an error for the tool's own.
            return call, ToolResult(text, text, is_error=bool(state.script_steps), ran=False)
        if not (tool.read_only or tool.idempotent) and (
            reused := effect_guard.find_reusable_result(context, call)
        ):
            return call, reused
        invocation = self._create_invocation(tool, call, values, partial(self._post_progress, call))
        if invocation.context:
            invocation.context.idempotency_key = effect_guard.find_idempotency_key(context, call)
            invocation.context.approved = call.id in state.approval_counts
        return call, invocation

    def _needs_hooks(self, call: ToolCall) -> bool:
        """Return False for the output tool, a disabled tool, and a call already hooked."""
        state, output_tool = self._context.state, self._context.config.output_tool
        revision = state.revisions.get(call.id)
        return not (
            (output_tool and call.name == output_tool.name)
            or (
                self._context.config.tools.find(call.name)
                and not self.tools.declared.find(call.name)
            )
            or (revision and revision.by == "hook")
            or state.has_started(call)
            or state.get_pause_reasons(call.id)
        )

    def _create_invocation(
        self, tool: AnyTool, call: ToolCall, values: dict[str, Any], on_progress: ProgressCallback
    ) -> ToolInvocation:
        context, emitter = self._context, self._context.emitter
        user_context = None
        if tool.uses_context or context.hooks.after_tool_call:
            started = emitter.log.state.started
            is_missing_deps = context.deps is None and started and started.has_deps
            if is_missing_deps and tool.uses_deps and tool is not context.config.search_tool:
                raise create_missing_deps_error(emitter.log.run_id)
            user_context = context.create_user_context(on_progress=on_progress)
        return ToolInvocation(tool, call, values, user_context, emitter.log.redactor)

    def _post_progress(self, call: ToolCall, text: str) -> None:
        self._context.emitter.post_event(ToolProgress(call.id, call.name, text))

    def _create_rejection(self, call: ToolCall, text: str) -> ToolResult:
        if self._context.state.has_started(call):
            text = describe_interrupted_call(self._context.state, call)
            return ToolResult.from_error(text, ran=False, unknown_outcome=True)
        return ToolResult.from_error(text, ran=False)

    async def _authorize_call(self, invocation: ToolInvocation) -> ToolInvocation | None:
        """Return the invocation to execute, return None after a denial, or raise `Paused`."""
        context, call = self._context, invocation.call
        reason = await self._get_pause_reason(invocation)
        if reason is None:
            return invocation
        # A callback that approves everything must not repeat an effect, so it is not called.
        if reason != "approval" or context.find_approver() is None:
            raise self._create_pause(call, reason)
        pending = self._create_pending_call(call, reason)
        try:
            decision = await context.executor.request_approval(context, pending)
            if decision is True or isinstance(decision, dict):
                await record_approval(context, call, None if decision is True else decision)
        except FerruleError as error:
            error.pending_calls = [self._create_pending_call(call, reason)]
            raise
        if decision is False or isinstance(decision, str):
            denial = create_denial(context.state, call, decision or "")
            denial.redact(invocation.redactor)
            await context.emitter.emit(denial.create_event(call))
            return None
        call, prepared = await self._prepare_call(context.state.calls[call.id], applies_hooks=False)
        if isinstance(prepared, ToolResult):
            await self._record_result(call, prepared)
            return None
        return await self._authorize_call(prepared)

    async def _get_pause_reason(self, invocation: ToolInvocation) -> PauseReason | None:
        """Return why `invocation` must wait for a person or a client, or None if it can execute."""
        context, state = self._context, self._context.state
        tool, call = invocation.tool, invocation.call
        is_approved = call.id in state.approved_ids
        if call.id in state.start_counts:
            return None if is_approved or tool.idempotent else "unknown_outcome"
        reasons = state.get_pause_reasons(call.id)
        # A call that was shown to a person waits for them, even if its predicate now differs.
        if "approval" in reasons and not is_approved:
            return "approval"
        # An approval covers a possible repeat only if the approver was told of it.
        is_reviewed = is_approved and state.get_approved_reason(call.id) == "unknown_outcome"
        is_exempt = is_reviewed or tool.read_only or tool.idempotent
        if not is_exempt and effect_guard.may_repeat_effect(context, call):
            return "unknown_outcome"
        if (
            tool.approval
            and not is_approved
            and await context.executor.needs_approval(context, invocation)
        ):
            return "approval"
        return None if tool.fn else "external"

    async def _list_pending_calls(
        self, pending: list[PendingCall], later_calls: list[ToolCall]
    ) -> list[PendingCall]:
        """Add the `later_calls` that will also pause, so that one resume can decide them all."""
        context = self._context
        has_approver = context.find_approver() is not None
        for call in later_calls:
            tool = self.tools.callable.find(call.name)
            if tool is None:
                continue
            may_pause = (bool(tool.approval) and not has_approver) or not tool.fn
            call, prepared = await self._prepare_call(call, applies_hooks=may_pause)
            if isinstance(prepared, ToolResult):
                # A duplicate must be answered now: its original may finish before this resumes.
                if may_pause or effect_guard.is_already_waiting(context, call):
                    await context.emitter.emit(ToolCallRequested(call.id, call.name, call.args))
                    await self._record_result(call, prepared)
            elif may_pause and not (has_approver and tool.approval):
                reason = await self._get_pause_reason(prepared)
                # A client executes its call at once, so that must not pass a pending approval.
                is_blocked = reason == "external" and any(p.reason != reason for p in pending)
                if reason and not is_blocked:
                    pending.append(self._create_pending_call(call, reason))
        return pending

    async def _record_result(self, call: ToolCall, result: ToolResult) -> None:
        context = self._context
        start_count = context.state.start_counts.get(call.id, 0)
        if result.hook_error and not start_count:
            raise result.hook_error  # A resume can execute the call again.
        if result.is_error:
            result.text = self.failure_tracker.record_failure(call, result.text)
        # A failed repeat does not show whether the interrupted attempt took effect.
        result.unknown_outcome |= bool(start_count) and result.is_abandoned
        result.unknown_outcome |= start_count > 1 and result.is_error
        if result.unknown_outcome and result.ran:
            result.text = f"{result.text}\n{_UNKNOWN_OUTCOME_NOTICE}"
        event = result.create_event(call)
        if start_count and not result.is_error:
            event.settles = effect_guard.find_settlements(context, call)
        await context.emitter.emit(event)
        if result.hook_error:
            raise result.hook_error

    def _get_fingerprint(self, call: ToolCall) -> str:
        """Return the fingerprint that the tool had when `call` was made, or "" if it had none."""
        revision = self._context.state.revisions.get(call.id)
        return (
            revision.fingerprint
            if revision
            else self._context.state.fingerprints.get(call.name, "")
        )

    def _check_tool_unchanged(self, call: ToolCall) -> None:
        context = self._context
        tool = context.config.all_tools.callable.find(call.name)
        fingerprint = self._get_fingerprint(call)
        if fingerprint and (tool is None or tool.fingerprint != fingerprint):
            raise ToolsChangedError(
                f"{call.name} {'has changed' if tool else 'is gone'} since the model called it in "
                f"run {context.emitter.log.run_id}. Restore the tool, deny the call or supply its "
                f"result: its id is {context.state.get_pending_id(call.id)!r}."
            )

    def _create_pending_call(self, call: ToolCall, reason: PauseReason) -> PendingCall:
        context = self._context
        pending = create_pending_call(context.emitter.log.run_id, context.state, call, reason)
        if reason == "external" and (tool := self.tools.callable.find(call.name)):
            # The client stands in for the function, so it receives the converted values.
            values = tool.validate(call.args)
            pending.args = {key: values[key] for key in call.args if key in values}
        return pending

    def _create_pause(self, call: ToolCall, reason: PauseReason) -> Paused:
        pending = self._create_pending_call(call, reason)
        return create_pause(pending.run_id, [pending])

    def _has_started_early(self, index: int, call: ToolCall) -> bool:
        if index >= len(self._early_tasks) or call.problem:
            return False
        early_call = self._early_tasks[index][0]
        return early_call.name == call.name and early_call.args == call.args

    def _cancel_early_tasks(self, kept_count: int) -> None:
        while len(self._early_tasks) > kept_count:
            self._context.executor.cancel_task(self._early_tasks.pop()[1])


def create_missing_deps_error(run_id: str) -> UsageError:
    return UsageError(
        f"Run {run_id!r} was started with deps, which are not stored. Resume it with deps=."
    )


async def _execute_invocation(invocation: ToolInvocation, context: RunContext) -> ToolResult:
    handler = context.config.handlers.get(invocation.tool)
    if handler is None:
        return await context.executor.execute_tool(context, invocation)
    result = await handler.execute(context, invocation)
    if not (context.hooks.after_tool_call and result.ran and invocation.context):
        return result
    key = invocation.context.idempotency_key
    return await context.executor.apply_result_hooks(context, invocation.call, result, key)
