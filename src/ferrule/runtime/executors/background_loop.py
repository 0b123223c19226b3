"""The event loop on which a sync run awaits async tools and callbacks.

A run has one such loop, so that its tools can share locks and connections. The calling thread
runs it while waiting for a single call, and a dedicated thread runs it otherwise.
"""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import CancelledError, Future
from threading import Event, RLock, Thread
from typing import Any

from ferrule.runtime.executors.local import CANCELLATION_GRACE_SECONDS
from ferrule.tools.running import is_event_loop_running


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread: Thread | None = None
        self._thread_stopped = Event()
        self._lock = RLock()
        self._is_closed = False

    def submit[T](self, awaitable: Awaitable[T]) -> Future[T]:
        """Await `awaitable` on the dedicated thread. Any thread may call this."""
        with self._lock:
            if self._is_closed:
                raise CancelledError
            return self._submit(awaitable)

    def run_until_complete[T](self, awaitable: Awaitable[T]) -> T:
        """Await `awaitable` on this thread, unless another loop is running here, as in Jupyter."""
        if not is_event_loop_running() and self._stop_thread():
            return self._loop.run_until_complete(awaitable)
        return self._submit(awaitable).result()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._stop_thread():
            # Inside the loop, `all_tasks` would omit the tasks that other threads have scheduled.
            self.run_until_complete(self._cancel_tasks(asyncio.all_tasks(self._loop)))
            if self._stop_thread():
                self._loop.close()

    def _submit[T](self, awaitable: Awaitable[T]) -> Future[T]:
        async def await_value() -> T:
            return await awaitable

        if self._thread is None:
            self._thread_stopped.clear()
            self._thread = Thread(target=self._run_loop, name="ferrule-loop", daemon=True)
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(await_value(), self._loop)

    def _run_loop(self) -> None:
        try:
            while True:
                try:
                    return self._loop.run_forever()
                except SystemExit, KeyboardInterrupt:
                    continue  # The task that raised it delivers it to its waiter.
        finally:
            self._thread_stopped.set()

    async def _cancel_tasks(self, tasks: set[asyncio.Task[Any]]) -> None:
        for task in tasks:
            if not task.cancelling():  # A second cancellation would interrupt its cleanup.
                task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=CANCELLATION_GRACE_SECONDS)
        await self._loop.shutdown_asyncgens()

    def _stop_thread(self) -> bool:
        """Stop the dedicated thread. Return False if a tool is blocking the loop."""
        thread = self._thread
        if thread is None:
            return True
        is_waiting = True
        self._loop.call_soon_threadsafe(lambda: self._loop.stop() if is_waiting else None)
        # After Ctrl-C the thread may still be starting, and cannot be joined yet.
        self._thread_stopped.wait(CANCELLATION_GRACE_SECONDS)
        is_waiting = False
        if self._thread_stopped.is_set():
            thread.join()
            self._thread = None
        return self._thread is None
