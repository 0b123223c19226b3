"""Execute the runs of one request in a task of their own, so that a disconnect can wait.

Cancelling a run while a tool with effects executes would leave its outcome unknown. A stop
therefore cancels at once only if no such call is open, and otherwise after that call is recorded.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from threading import get_ident
from typing import Any

from msgspec.structs import replace

from ferrule.agent import Agent
from ferrule.errors import Paused, RunBusyError, ToolsChangedError, UsageError
from ferrule.events import (
    Approved,
    CallResult,
    CallStarted,
    Done,
    Event,
    RunResumed,
    RunStarted,
    ToolCallRequested,
    ToolProgress,
)
from ferrule.journal import Journal
from ferrule.threads import run_in_thread, submit_to_pool
from ferrule.web.conversations import RunAction
from ferrule.web.updates import Update, UpdateBuilder

BUSY_RETRY_DELAYS = (0.02, 0.05, 0.1, 0.3, 0.5)
"""A client that stops a turn and sends a message at once finds the conversation still locked."""

_logger = logging.getLogger("ferrule")


async def call_journal[T](journal: Journal, function: Callable[[], T]) -> T:
    return await run_in_thread(function, submit_to_pool) if journal.performs_io else function()


class Execution:
    """Runs `actions` in order in `task`. `receive_updates` reads what they have produced."""

    def __init__(
        self, agent: Agent[Any, Any], conversation: str, deps: Any, actions: Sequence[RunAction]
    ) -> None:
        self._agent = agent.copy(on_event=self._observe_event)
        self._conversation = conversation
        self._deps = deps
        self._loop, self._thread_id = asyncio.get_running_loop(), get_ident()
        self._queue: list[RunAction | Event | None] = []
        """For each attempt at an action: the action, its events, then None."""
        self._is_readable = asyncio.Event()
        self._action = actions[0]
        self._builder: UpdateBuilder | None = None
        self._open_effects: dict[tuple[str, ...], bool] = {}
        """Whether each requested call with effects has started, by its path."""
        self._other_open_calls: set[tuple[str, ...]] = set()
        self._is_stopping = False
        self._event_count = 0
        self.error: Exception | None = None
        self.is_rejected = False
        """Whether `error` refused an action before it changed its run."""
        self.task = asyncio.create_task(self._run_actions(actions))
        self.task.add_done_callback(lambda _: self._is_readable.set())

    async def wait_until_readable(self) -> None:
        while not (self._queue or self.task.done()):
            self._is_readable.clear()
            await self._is_readable.wait()

    async def receive_updates(self) -> list[Update] | None:
        """Return the updates since the last call without waiting for more, or None at the end."""
        if self.task.done() and not self._queue:
            return None
        items, self._queue = self._queue, []
        updates: list[Update] = []
        for item in items:
            if isinstance(item, RunAction):
                self._action, self._builder = item, None
                if item.is_replay:
                    self._builder = UpdateBuilder(self._agent.config)
                    updates += await self._replay_events(self._builder, None)
            elif self._builder is None and (item is None or type(item) is ToolProgress):
                continue
            elif item is None:
                assert self._builder
                updates += self._builder.finish_run()
            else:
                if self._builder is None:
                    self._builder = UpdateBuilder(self._agent.config)
                    updates += await self._replay_events(self._builder, item)
                updates += self._builder.convert_event(item)
        return updates

    def request_stop(self) -> None:
        # A call with effects cannot start before the earlier calls of its step have finished.
        blocked_paths = {call[:-1] for call in self._other_open_calls}
        if not self._is_stopping and all(
            not has_started and call[:-1] in blocked_paths
            for call, has_started in self._open_effects.items()
        ):
            self.task.cancel()
        self._is_stopping = True

    async def _replay_events(
        self, builder: UpdateBuilder, first_event: Event | None
    ) -> list[Update]:
        """Return the updates of the stored events before `first_event` that the client lacks."""
        if type(first_event) is RunStarted:
            return []
        run_id, journal = self._action.run_id, self._agent.journal
        assert run_id
        updates: list[Update] = []
        events = await call_journal(journal, partial(journal.load_events, run_id))
        for index, event in enumerate(events):
            if type(event) is RunResumed and event == first_event:
                break
            converted = list(builder.convert_event(event))
            updates += converted if index >= self._action.known_event_count else ()
        return updates

    async def _run_actions(self, actions: Sequence[RunAction]) -> None:
        try:
            for action in actions:
                if not self._is_stopping:
                    await self._run_or_reject(action)
        except Exception as error:
            self.error = error

    async def _run_or_reject(self, action: RunAction) -> None:
        event_count = self._event_count
        try:
            if action.error:
                raise UsageError(action.error)
            await self._run_when_unlocked(action)
        except (UsageError, ToolsChangedError) as error:
            if self._event_count > event_count:
                raise
            if action.on_rejection == "skip":
                _logger.warning("Skipped an answer to run %s: %s", action.run_id, error)
                return
            if action.on_rejection == "replay":
                self._enqueue_event(replace(action, is_replay=True))
                self._enqueue_event(None)
            self.is_rejected = True
            raise

    async def _run_when_unlocked(self, action: RunAction) -> None:
        for delay in BUSY_RETRY_DELAYS:
            with suppress(RunBusyError):
                return await self._run_action(action)
            await asyncio.sleep(delay)
        await self._run_action(action)

    async def _run_action(self, action: RunAction) -> None:
        self._enqueue_event(action)
        try:
            with suppress(Paused):
                async with aclosing(self._open_stream(action)) as stream:
                    async for event in stream:
                        if type(event) is Done:
                            self._enqueue_event(event)
                        # The run is suspended, so closing it cannot interrupt a call's start.
                        elif self._is_stopping and not any(self._open_effects.values()):
                            break
        finally:
            self._open_effects.clear()
            self._other_open_calls.clear()
            self._enqueue_event(None)

    def _open_stream(self, action: RunAction) -> AsyncGenerator[Any]:
        if action.input:
            return self._agent.astream(
                action.input, conversation=self._conversation, deps=self._deps, run_id=action.run_id
            )
        assert action.run_id
        return self._agent.astream_resume(
            action.run_id,
            approve=action.approve,
            deny=action.deny,
            results=action.results,
            deps=self._deps,
        )

    def _observe_event(self, event: Event) -> None:
        self._event_count += 1
        if get_ident() != self._thread_id:
            with suppress(RuntimeError):  # An abandoned tool may outlive the loop.
                self._loop.call_soon_threadsafe(self._enqueue_event, event)
            return
        match event:
            case ToolCallRequested() if self._has_effects(event.name):
                self._open_effects[*event.path, event.id] = False
            case ToolCallRequested():
                self._other_open_calls.add((*event.path, event.id))
            case Approved() if self._is_stopping and (*event.path, event.id) in self._open_effects:
                # The stream yields no event between `on_approval` and the start of the call.
                raise asyncio.CancelledError
            case CallStarted():
                self._open_effects[*event.path, event.id] = True
            case CallResult():
                self._open_effects.pop((*event.path, event.id), None)
                self._other_open_calls.discard((*event.path, event.id))
        self._enqueue_event(event)

    def _has_effects(self, tool_name: str) -> bool:
        return any(
            tool.fn and not tool.read_only and tool not in config.handlers
            for config in self._agent.config.walk_configs()
            if (tool := config.tools.find(tool_name))
        )

    def _enqueue_event(self, item: RunAction | Event | None) -> None:
        self._queue.append(item)
        self._is_readable.set()
