"""Run a function's result to completion, be it a value, a coroutine or a generator."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from inspect import isawaitable
from itertools import islice
from types import AsyncGeneratorType, CoroutineType
from typing import Any, TypeIs
lazy import asyncio
lazy from queue import SimpleQueue

from ferrule.errors import ToolError
from ferrule.serialization import MAX_ITEMS
from ferrule.tools.schemas import JSON_TYPE_NAMES
lazy from ferrule.threads import run_in_thread, start_thread


class ToolTimeoutError(Exception):
    """A tool exceeded its `timeout`, as opposed to raising `TimeoutError` itself."""


def is_awaitable(value: object) -> TypeIs[Awaitable[Any]]:
    """`inspect.isawaitable`, without its slow subclass check for JSON data."""
    return type(value) not in JSON_TYPE_NAMES and isawaitable(value)


def collect_result(result: Any) -> Any:
    """Exhaust a sync generator, so that its effects happen within the call."""
    if type(result) in JSON_TYPE_NAMES:
        return result
    if isinstance(result, Iterator):
        return _check_item_count(list(islice(result, MAX_ITEMS + 1)))
    if isinstance(result, CoroutineType | AsyncGeneratorType):  # A lambda around an async function.
        return await_result(lambda: result)
    return result


async def await_result(function: Callable[[], Any], *, in_thread: bool = False) -> Any:
    """Call `function`, then await or exhaust what it returns."""
    result = await run_in_thread(function) if in_thread else function()
    while is_awaitable(result):
        result = await result
    if type(result) is AsyncGeneratorType:
        return await _collect_items(result)
    return collect_result(result)


async def await_with_timeout[T](awaitable: Awaitable[T], seconds: float | None) -> T:
    """Cancel `awaitable` and raise `ToolTimeoutError` after `seconds` on the monotonic clock."""
    if seconds is None:
        return await awaitable
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await awaitable
    except Exception:
        # A tool may convert its cancellation to any error, which says nothing about its effect.
        if timeout.expired():
            raise ToolTimeoutError from None
        raise


def run_sync(awaitable: Awaitable[Any]) -> Any:
    """Await from sync code, even if an event loop is running on this thread, as in Jupyter."""

    def run_loop() -> Any:
        return asyncio.run(await_result(lambda: awaitable))

    if not is_event_loop_running():
        return run_loop()
    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    start_thread(run_loop, lambda value, error: outcomes.put((value, error)))
    value, error = outcomes.get()
    if error:
        raise error
    return value


def is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _collect_items(generator: AsyncGenerator[Any, Any]) -> list[Any]:
    items = []
    async for item in generator:
        items.append(item)
        if len(items) > MAX_ITEMS:
            await generator.aclose()
    return _check_item_count(items)


def _check_item_count(items: list[Any]) -> list[Any]:
    if len(items) > MAX_ITEMS:
        raise ToolError(f"The tool was stopped after yielding {MAX_ITEMS:,} items.")
    return items
