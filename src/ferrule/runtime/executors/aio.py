"""Run the loop under asyncio, in the caller's task, so that a stream needs no task of its own."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from threading import Lock
from types import coroutine
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor

from ferrule.events import Done, Event
from ferrule.providers.backend import Backend, ModelRequest, ResponseChunk
from ferrule.runtime.executor import RunContext, TaskFunction
from ferrule.runtime.executors.local import (
    CANCELLATION_GRACE_SECONDS,
    LocalExecutor,
    Program,
    call_tool_async,
)
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.threads import run_in_thread, submit_to_pool


async def run_program[T](program: Program[T], executor: AsyncExecutor | None = None) -> T:
    executor = executor or AsyncExecutor()
    try:
        return await program(executor)
    finally:
        await executor.close()


async def stream_program(program: Program[Any]) -> AsyncGenerator[Any]:
    """Run `program` as its events are consumed. The last event has its result."""
    executor = AsyncExecutor(is_streaming=True)
    running = program(executor)
    try:
        while isinstance(events := await _await_events(running), list):
            for event in events:
                yield event
    finally:
        running.close()
        await executor.close()
    yield events


@coroutine
def _await_events(
    running: Coroutine[Any, Any, Any],
) -> Generator[Any, None, list[Event] | Done[Any]]:
    """Await `running` until it yields events, and pass its other suspensions on to asyncio."""
    try:
        yielded = running.send(None)
        while not isinstance(yielded, list):
            try:
                yield yielded
            except GeneratorExit:
                raise
            except BaseException as error:
                yielded = running.throw(error)
            else:
                yielded = running.send(None)
    except StopIteration as stop:
        return Done(stop.value)
    return yielded


class AsyncExecutor(LocalExecutor):
    _response: AsyncGenerator[list[ResponseChunk]] | None = None
    _wakeup: asyncio.Future[None] | None = None
    _sandbox_pool: ThreadPoolExecutor | None = None
    _is_cancelled = False

    def __init__(self, is_streaming: bool = False, parent: AsyncExecutor | None = None) -> None:
        super().__init__(is_streaming, parent)
        self._tasks: set[asyncio.Task[ToolResult]] = set()

    async def send_request(self, backend: Backend, request: ModelRequest) -> None:
        if self._response:
            await self._response.aclose()
        self._response = backend.astream(request)

    async def receive_chunks(self) -> list[ResponseChunk]:
        assert self._response
        return await anext(self._response)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call_tool(self, invocation: ToolInvocation) -> ToolResult:
        if self.is_streaming and not self._parent and invocation.tool.takes_context:
            # The calling task must stay free to yield the progress events.
            return await self.join_task(
                self._start_child(lambda child: child.call_tool(invocation))
            )
        return await self.await_value(call_tool_async(invocation))  # type: ignore[no-any-return]

    async def call_function(self, function: Callable[..., Any], *args: Any) -> Any:
        if iscoroutinefunction(function):
            value = function(*args)
        else:
            value = await run_in_thread(partial(function, *args))
        return await self.await_value(value) if isawaitable(value) else value

    async def call_sandbox[T](self, function: Callable[[], T]) -> T:
        # Starting a thread for each of a script's calls would cost more than the call itself.
        pool = self._sandbox_pool = self._sandbox_pool or ThreadPoolExecutor(1, "ferrule-sandbox")
        return await run_in_thread(function, partial(submit_to_pool, pool=pool))

    async def await_value(self, awaitable: Awaitable[Any]) -> Any:
        task = asyncio.current_task()
        assert task
        cancellation_count = task.cancelling()
        try:
            return await awaitable
        finally:
            self._is_cancelled |= task.cancelling() > cancellation_count

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise asyncio.CancelledError

    def start_task(self, context: RunContext, function: TaskFunction) -> asyncio.Task[ToolResult]:
        return self._start_child(lambda child: function(context.with_executor(child)))

    async def join_task(self, handle: asyncio.Task[ToolResult]) -> ToolResult:
        handle.add_done_callback(self._resolve_wakeup)
        while not handle.done():
            # Awaiting `handle` itself would let a tool suppress the cancellation of the run.
            self._wakeup = handle.get_loop().create_future()
            if self._posted_events:
                await self.stream_events([])
            else:
                await self._wakeup
        self._tasks.discard(handle)
        return handle.result()

    def cancel_task(self, handle: asyncio.Task[ToolResult]) -> None:
        handle.cancel()

    def wake_waiter(self) -> None:
        if self._wakeup and not self._wakeup.done():
            with suppress(RuntimeError):  # An abandoned tool may outlive the loop.
                self._wakeup.get_loop().call_soon_threadsafe(self._resolve_wakeup)

    async def run_blocking[T](self, function: Callable[[], T]) -> T:
        running_lock = Lock()
        running_lock.acquire()

        def run_function() -> T:
            try:
                return function()
            finally:
                running_lock.release()

        try:
            return await run_in_thread(run_function, submit_to_pool)
        except asyncio.CancelledError, GeneratorExit:
            running_lock.acquire()
            raise

    async def close(self) -> None:
        if self._sandbox_pool:
            self._sandbox_pool.shutdown(wait=False)
        for task in self._tasks:
            task.cancel()
        if self._response:
            await self._response.aclose()
        if self._tasks:
            done, _ = await asyncio.wait(self._tasks, timeout=CANCELLATION_GRACE_SECONDS)
            for task in done:
                _ = task.cancelled() or task.exception()  # Retrieved, so asyncio logs nothing.

    def _start_child(self, program: Program[ToolResult]) -> asyncio.Task[ToolResult]:
        task = asyncio.create_task(run_program(program, AsyncExecutor(self.is_streaming, self)))
        self._tasks.add(task)
        return task

    def _resolve_wakeup(self, _: object = None) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
