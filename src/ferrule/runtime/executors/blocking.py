"""Run the loop without asyncio, so that it also works inside a running event loop.

This executor suspends only to yield events, so `send(None)` drives it.
"""

import time
from collections.abc import Awaitable, Callable, Generator
from inspect import isawaitable
from queue import SimpleQueue
from threading import Lock
from typing import Any

from ferrule.events import Done
from ferrule.providers.backend import Backend, ModelRequest, ResponseChunk
from ferrule.runtime.emitter import TaskAborted
from ferrule.runtime.executor import RunContext, TaskFunction
from ferrule.runtime.executors.local import LocalExecutor, Program, call_tool_async
from ferrule.runtime.invocation import ToolInvocation, ToolResult
lazy from ferrule.runtime.executors.background_loop import BackgroundLoop
lazy from ferrule.threads import start_thread

_loop_creation_lock = Lock()


def run_program[T](program: Program[T]) -> T:
    (done,) = _drive_program(program, BlockingExecutor())
    result: T = done.result
    return result


def stream_program(program: Program[Any]) -> Generator[Any]:
    """Run `program` as its events are consumed. The last event has its result."""
    return _drive_program(program, BlockingExecutor(is_streaming=True))


def _drive_program(program: Program[Any], executor: BlockingExecutor) -> Generator[Any]:
    coroutine = program(executor)
    try:
        while True:
            yield from coroutine.send(None)
    except StopIteration as stop:
        result = stop.value
    finally:
        coroutine.close()
        executor.close()
    yield Done(result)


class BlockingExecutor(LocalExecutor):
    """Blocks the calling thread. A concurrent task is a child executor on its own thread."""

    _response: Generator[list[ResponseChunk]] | None = None
    _background_loop: BackgroundLoop | None = None
    _cancel_awaitable: Callable[[], object] | None = None
    _outcome: tuple[Any, BaseException | None] | None = None
    _is_cancelled = False

    def __init__(self, is_streaming: bool = False, parent: BlockingExecutor | None = None) -> None:
        super().__init__(is_streaming, parent)
        self._root: BlockingExecutor | None = parent and (parent._root or parent)
        self._children: set[BlockingExecutor] = set()
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    async def send_request(self, backend: Backend, request: ModelRequest) -> None:
        self._close_response()
        self._response = backend.stream(request)

    async def receive_chunks(self) -> list[ResponseChunk]:
        assert self._response
        if self._is_cancelled:
            raise TaskAborted
        return next(self._response)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call_tool(self, invocation: ToolInvocation) -> ToolResult:
        tool = invocation.tool
        if self.is_streaming and not self._parent and tool.reports_progress:
            # The calling thread must stay free to yield the progress events.
            return await self.join_task(
                self._start_child(lambda child: child.call_tool(invocation))
            )
        if tool.timeout is not None:
            return await self.await_value(call_tool_async(invocation))  # type: ignore[no-any-return]
        result = invocation.call_function()
        if isinstance(result, ToolResult):
            return result
        return await self.await_value(invocation.await_function(result))  # type: ignore[no-any-return]

    async def call_function(self, function: Callable[..., Any], *args: Any) -> Any:
        value = function(*args)
        return await self.await_value(value) if isawaitable(value) else value

    async def await_value(self, awaitable: Awaitable[Any]) -> Any:
        root = self._root or self
        with _loop_creation_lock:
            loop = root._background_loop = root._background_loop or BackgroundLoop()
        if self is root and not self._children:
            return loop.run_until_complete(awaitable)
        future = loop.submit(awaitable)
        self._cancel_awaitable = future.cancel
        if self._is_cancelled:
            future.cancel()
        return future.result()

    def start_task(self, context: RunContext, function: TaskFunction) -> BlockingExecutor:
        return self._start_child(lambda child: function(context.with_executor(child)))

    async def join_task(self, handle: BlockingExecutor) -> ToolResult:
        while handle._outcome is None:
            if self._posted_events:
                await self.stream_events([])
            else:
                self._wakeups.get()
        self._children.discard(handle)
        result, error = handle._outcome
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def cancel_task(self, handle: BlockingExecutor) -> None:
        handle._is_cancelled = True
        if handle._cancel_awaitable:
            handle._cancel_awaitable()
        for child in list(handle._children):
            handle.cancel_task(child)

    def wake_waiter(self) -> None:
        self._wakeups.put(None)

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise TaskAborted

    def close(self) -> None:
        for child in list(self._children):
            self.cancel_task(child)
        self._close_response()
        if self._background_loop:
            self._background_loop.close()

    def _start_child(self, program: Program[ToolResult]) -> BlockingExecutor:
        child = BlockingExecutor(self.is_streaming, self)

        def run_child() -> Any:
            (done,) = _drive_program(program, child)
            return done.result

        def on_done(result: Any, error: BaseException | None) -> None:
            child._outcome = result, error
            self.wake_waiter()

        self._children.add(child)
        start_thread(run_child, on_done)
        return child

    def _close_response(self) -> None:
        if self._response:
            self._response.close()
