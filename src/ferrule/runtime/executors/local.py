"""The operations that the blocking and asyncio executors share."""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from types import coroutine
from typing import Any, Self
lazy import asyncio

from msgspec.structs import replace

from ferrule.completion.interfaces import CompletionRequest, CompletionResult
from ferrule.completion.requests import request_completion
from ferrule.errors import CallbackError, FerruleError, Paused, ToolError, UsageError
from ferrule.events import Event, ModelRequested, Note, PendingCall, Reasoning, Text
from ferrule.messages import Message, ToolCall, Usage, copy_message
from ferrule.providers.backend import Backend, MessageConverter, ModelRequest, ResponseChunk
from ferrule.redaction import Redactor
from ferrule.runtime.approvals import ApprovalDecision, parse_approval
from ferrule.runtime.emitter import redact_struct
from ferrule.runtime.executor import Executor, RunContext
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.secret_detection import redact_credentials
from ferrule.tools.running import ToolTimeoutError, await_with_timeout
lazy from ferrule.runtime.code_mode.sandbox import SandboxSession
lazy from ferrule.runtime.code_mode.script import Script, ScriptOutcome
lazy from ferrule.threads import run_in_thread

CANCELLATION_GRACE_SECONDS = 1.0
"""How long a cancelled tool may take to clean up before it is abandoned."""
INITIAL_RETRY_DELAY_SECONDS = 0.1
MAX_RETRY_DELAY_SECONDS = 5.0

type Program[T] = Callable[[LocalExecutor], Coroutine[Any, Any, T]]


class LocalExecutor(Executor):
    """Calls models, tools and callbacks in this process. Each concurrent task has its own."""

    def __init__(self, is_streaming: bool = False, parent: Self | None = None) -> None:
        self.is_streaming = is_streaming
        self._parent = parent
        self._posted_events: deque[Event] = deque()
        self._sandboxes: dict[str, SandboxSession] = {}

    @abstractmethod
    async def send_request(self, backend: Backend, request: ModelRequest) -> None: ...

    @abstractmethod
    async def receive_chunks(self) -> list[ResponseChunk]: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def call_tool(self, invocation: ToolInvocation) -> ToolResult:
        """Call the tool's function once, with its timeout."""

    @abstractmethod
    async def call_function(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a sync or async function that may block."""

    @abstractmethod
    async def await_value(self, awaitable: Awaitable[Any]) -> Any: ...

    @abstractmethod
    def wake_waiter(self) -> None:
        """Interrupt `join_task`, so that it streams the posted events."""

    def get_time(self) -> float:
        return time.time()

    def post_events(self, events: list[Event]) -> None:
        if self._parent:
            self._parent.post_events(events)
        else:
            self._posted_events += events
            self.wake_waiter()

    async def stream_events(self, events: list[Event]) -> None:
        if self._parent:
            self.post_events(events)
            return
        if posted := self._posted_events:
            events = [posted.popleft() for _ in range(len(posted))] + events
        if events:
            await _yield_events(events)

    async def invoke_callback(self, callback: Callable[..., Any], *args: Any) -> Any:
        """Call user code. Any exception that is not Ferrule's becomes a `CallbackError`."""
        try:
            return await self.call_function(callback, *args)
        except (Exception, SystemExit) as error:
            if isinstance(error, FerruleError) and not isinstance(error, Paused):
                raise
            raise _create_callback_error(callback, error) from error

    async def resolve_instructions(self, context: RunContext) -> str:
        function = context.config.instructions
        assert callable(function)
        text = await self.invoke_callback(function, context.create_user_context())
        if not isinstance(text, str | None):
            raise UsageError(f"instructions returned a {type(text).__name__}. Return a string.")
        return context.emitter.log.redactor.redact_text(text or "")

    async def find_disabled_tools(self, context: RunContext) -> frozenset[str]:
        user_context, names = context.create_user_context(), []
        for tool in context.config.conditional_tools:
            try:
                names += [] if tool.is_enabled(user_context) else [tool.name]
            except Exception as error:
                raise _create_callback_error(f"enabled of {tool.name}", error) from error
        return frozenset(names)

    async def request_completion(
        self, context: RunContext, completion: CompletionRequest, step: int
    ) -> CompletionResult:
        hooks, emitter = context.hooks, context.emitter
        redactor = completion.redactor = (
            emitter.log.redactor if emitter.log.redactor.secrets else None
        )
        result = None
        if hooks.before_model_request:
            request = await hooks.apply_to_request(
                self.invoke_callback, completion.request, context.create_user_context()
            )
            if isinstance(request, Message):
                result = CompletionResult(replace(request, usage=Usage()))
            else:
                if redactor and request.messages is not completion.request.messages:
                    request = replace(request, messages=redact_struct(request.messages, redactor))
                completion.request = request
        # Text that a hook may still mask must not be streamed.
        completion.publishes_chunks = not (result or hooks.after_model_response)
        if result is None:
            if emitter.observers:
                request = completion.request
                copier = request.cache.setdefault(ModelRequested, MessageConverter(copy_message))
                model_name = completion.model.backend.name
                await emitter.emit(ModelRequested(step, model_name, copier(request.messages)[:]))
            result = await request_completion(self, emitter, completion)
        if hooks.after_model_response:
            result.message = await hooks.apply_to_response(
                self.invoke_callback, result.message, context.create_user_context()
            )
        if redactor:
            result = _redact_completion(result, redactor)
        if emitter.has_listeners and not completion.publishes_chunks:
            message = result.message
            chunks: list[Event] = [Reasoning(message.reasoning)] if message.reasoning else []
            await emitter.publish_chunks(chunks + [Text(message.content)] * bool(message.content))
        return result

    async def apply_call_hooks(
        self, context: RunContext, call: ToolCall, idempotency_key: str
    ) -> ToolCall | ToolResult:
        redactor = context.emitter.log.redactor
        user_context = context.create_user_context(idempotency_key)
        try:
            revised = await context.hooks.apply_to_call(self.invoke_callback, call, user_context)
        except ToolError as error:
            return ToolResult.from_error(redactor.redact_error(str(error)), ran=False)
        if isinstance(revised, ToolCall):
            if redact_struct(revised, redactor) is not revised:
                raise UsageError("before_tool_call put an API key in a call. Pass it in deps.")
            return revised
        text, is_error = revised.content, revised.is_error
        result = ToolResult(text, text, revised.images, is_error, files=revised.files, ran=False)
        result.redact(redactor)
        return await self.apply_result_hooks(context, call, result, idempotency_key)

    async def needs_approval(self, context: RunContext, invocation: ToolInvocation) -> bool:
        tool = invocation.tool
        if tool.approval_predicate is None:
            return bool(tool.approval)
        # The predicate gets its own values, so that it cannot change those that the tool receives.
        return tool.needs_approval(tool.validate(invocation.call.args), invocation.context)

    async def request_approval(self, context: RunContext, call: PendingCall) -> ApprovalDecision:
        approver = context.find_approver()
        assert approver
        return parse_approval(await self.invoke_callback(approver, call))

    async def execute_tool(self, context: RunContext, invocation: ToolInvocation) -> ToolResult:
        tool, call = invocation.tool, invocation.call
        start_time = time.monotonic()
        result = await self.call_tool(invocation)
        for attempt in range(tool.max_retries):
            if not result.is_retryable:
                break
            is_unknown = not tool.read_only and (result.unknown_outcome or result.is_abandoned)
            await context.emitter.emit(Note(f"retrying {tool.name} after attempt {attempt + 1}"))
            await self.sleep(min(INITIAL_RETRY_DELAY_SECONDS * 2**attempt, MAX_RETRY_DELAY_SECONDS))
            self.raise_if_cancelled()
            values = await self.validate_arguments(context, tool, call.args)
            result = await self.call_tool(replace(invocation, values=values))
            result.unknown_outcome |= is_unknown and result.is_error
        result.end_time = time.time()
        result.start_time = result.end_time - (time.monotonic() - start_time)
        result.redact(invocation.redactor)
        is_pausing = result.is_abandoned and not (tool.read_only or tool.idempotent)
        if context.hooks.after_tool_call and call.id and not is_pausing:
            key = invocation.context.idempotency_key if invocation.context else ""
            return await self.apply_result_hooks(context, call, result, key)
        return result

    async def advance_script(self, context: RunContext, script: Script) -> ScriptOutcome:
        if script.key not in self._sandboxes:
            self._sandboxes[script.key] = SandboxSession()
        return await self.call_sandbox(partial(self._sandboxes[script.key].advance, script))

    async def call_sandbox[T](self, function: Callable[[], T]) -> T:
        """Call a `function` that blocks for at most a script's time limit."""
        return function()

    def close_script(self, script: Script) -> None:
        if sandbox := self._sandboxes.pop(script.key, None):
            sandbox.close()

    async def apply_result_hooks(
        self, context: RunContext, call: ToolCall, result: ToolResult, idempotency_key: str
    ) -> ToolResult:
        user_context = context.create_user_context(idempotency_key)
        try:
            event = await context.hooks.apply_to_result(
                self.invoke_callback, call, result.create_event(call), user_context
            )
        except FerruleError as error:
            result.withhold(call.name, error)
            return result
        if event.text != result.text:
            result.traceback = ""  # It quotes the exception text that the hook replaced.
        result.text, result.value, result.is_error = event.text, event.result, event.is_error
        result.images, result.files = event.images, event.files
        result.redact(context.emitter.log.redactor)
        return result


async def call_tool_async(invocation: ToolInvocation) -> ToolResult:
    """Call a sync or async tool on the running event loop, with its timeout."""
    try:
        return await await_with_timeout(_call_function(invocation), invocation.tool.timeout)
    except ToolTimeoutError:
        return invocation.create_timeout_result()


async def _call_function(invocation: ToolInvocation) -> ToolResult:
    if invocation.tool.is_async:
        result = invocation.call_function()
    else:
        result = await run_in_thread(invocation.call_function)
    if isinstance(result, ToolResult):
        return result
    # In the run's own task, the tool could erase the run's cancellation with `uncancel()`.
    loop = asyncio.get_running_loop()
    task = asyncio.Task(invocation.await_function(result), loop=loop, eager_start=True)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError as error:
        task.cancel(*error.args[:1])
        # AnyIO cancels repeatedly. That abandons the tool here, without interrupting its cleanup.
        return await asyncio.shield(task)


def _redact_completion(result: CompletionResult, redactor: Redactor) -> CompletionResult:
    """Remove secrets from a response. A call that had one does not run with altered values."""
    redacted = redact_struct(result, redactor)
    if redacted is not result:
        for call, original in zip(
            redacted.message.tool_calls, result.message.tool_calls, strict=True
        ):
            if call.args != original.args:
                call.problem = f"{call.name} was not run: its arguments contain an API key."
    return redacted


def _create_callback_error(callback: object, error: BaseException) -> CallbackError:
    name = getattr(callback, "__qualname__", callback)
    description = redact_credentials(f"{type(error).__name__}: {error}")
    return CallbackError(f"{name} raised {description}")


@coroutine
def _yield_events(events: list[Event]) -> Generator[list[Event]]:
    """Suspend the loop, so that its driver can yield `events` to the caller."""
    yield events
