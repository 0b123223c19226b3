"""Run a blocking function on a thread.

User code gets a daemon thread for each call. A `ThreadPoolExecutor` would queue calls behind a
hung tool, and would block interpreter exit until an abandoned tool returned. Journal I/O is never
abandoned, so it shares one.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from threading import Thread
from typing import Any
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

type CompletionCallback = Callable[[Any, BaseException | None], object]

MAX_POOL_THREADS = 32


def start_thread(function: Callable[[], Any], on_done: CompletionCallback) -> None:
    """Call `function` on a thread with the caller's context variables, then `on_done`."""
    Thread(
        target=_call_function,
        args=(function, on_done),
        name="ferrule-worker",
        daemon=True,
        context=copy_context(),
    ).start()


def submit_to_pool(
    function: Callable[[], Any], on_done: CompletionCallback, pool: ThreadPoolExecutor | None = None
) -> None:
    """Like `start_thread`, for a `function` that always returns. The default pool is shared."""
    try:
        (pool or _get_pool()).submit(copy_context().run, _call_function, function, on_done)
    except RuntimeError as error:
        if "shutdown" not in str(error):  # After any other error, the call may be queued.
            raise
        start_thread(function, on_done)  # A pool shuts down when the main thread ends.


def run_in_thread[T](
    function: Callable[[], T],
    start: Callable[[Callable[[], T], CompletionCallback], None] = start_thread,
) -> asyncio.Future[T]:
    """Return a future for the result of `function`. Cancelling it abandons the call."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def on_done(value: Any, error: BaseException | None) -> None:
        with suppress(RuntimeError):  # The loop may close before an abandoned function returns.
            loop.call_soon_threadsafe(_resolve_future, future, value, error)

    start(function, on_done)
    return future


def _call_function(function: Callable[[], Any], on_done: CompletionCallback) -> None:
    try:
        value = function()
    except BaseException as error:
        on_done(None, error)
    else:
        on_done(value, None)


def _resolve_future(future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_POOL_THREADS, "ferrule-journal")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
