"""Deliver each event to the run state, the journal, the observers and the stream, in that order.

Observers and streams receive copies, so what they mutate cannot change the run.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import RLock
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from ferrule.errors import JournalError
from ferrule.events import (
    CallResult,
    CallRevised,
    Event,
    ModelRequested,
    ModelResponded,
    RunEnded,
    RunStarted,
    ScriptStep,
    ToolCallRequested,
)
from ferrule.messages import copy_call, copy_json, copy_message
from ferrule.redaction import Redactor
from ferrule.runtime.run_state import RunState
lazy from ferrule.runtime.logs import log_observer_exception

type Observer = Callable[[Any], object]


class TaskAborted(BaseException):
    """Ends a concurrent task whose run has already stopped."""


class EventIO(Protocol):
    """The part of an executor that emitting needs."""

    is_streaming: bool

    def get_time(self) -> float: ...

    async def run_blocking[T](self, function: Callable[[], T]) -> T: ...

    async def stream_events(self, events: list[Event]) -> None: ...

    def post_events(self, events: list[Event]) -> None: ...


class EventLog:
    """The stored events of one execution of a run. Concurrent sub-agents share it."""

    def __init__(
        self,
        run_id: str = "",
        state: RunState | None = None,
        append: Callable[[list[Event]], object] | None = None,
        *,
        performs_io: bool = False,
        redactor: Redactor | None = None,
    ) -> None:
        self.run_id = run_id
        self.state = state or RunState()
        self.performs_io = performs_io
        self.redactor = redactor or Redactor()
        self.is_closed = False
        self._append = append
        self._unwritten: list[Event] = []
        # Reentrant, because the garbage collector may close a dropped stream at any point.
        self._state_lock = RLock()
        self._write_lock = RLock()

    def add_event(self, event: Event) -> None:
        with self._state_lock:
            if self.is_closed:
                raise TaskAborted
            self.state.apply_event(event)
            self._unwritten.append(event)
            self.is_closed = type(event) is RunEnded and not event.path

    def write_events(self) -> None:
        """Append the unwritten events. After a failure, the next write includes them again."""
        with self._write_lock:
            if events := self._unwritten.copy():
                if self._append:
                    self._append(events)
                del self._unwritten[: len(events)]


class EventEmitter:
    """Emits the events of the agent at `path`."""

    __slots__ = ("_io", "agent", "has_listeners", "log", "observers", "path")

    def __init__(
        self,
        io: EventIO,
        log: EventLog,
        observers: Sequence[Observer] = (),
        path: tuple[str, ...] = (),
        agent: str = "",
    ) -> None:
        self._io = io
        self.log = log
        self.observers = observers
        self.path = path
        self.agent = agent
        self.has_listeners = io.is_streaming or bool(observers)

    async def emit(self, event: Event, *, defer_write: bool = False) -> None:
        """Emit `event`. `defer_write` joins its write with that of the next stored event."""
        if not (event.stored or self.has_listeners):
            return
        log = self.log
        event, recorded = self._prepare_event(event)
        if event.stored:
            log.add_event(recorded)
            if defer_write:
                pass
            elif log.performs_io:
                await self._io.run_blocking(log.write_events)
            else:
                log.write_events()
        if self.observers:
            self._notify_observers(event)
        if event.streamed and self._io.is_streaming:
            await self._io.stream_events([copy_event(recorded)])

    def emit_final(self, event: RunEnded) -> None:
        """Emit without awaiting, which a coroutine that is being closed cannot do."""
        # If the journal fails too, the error that ended the run is the one to report.
        with suppress(TaskAborted):
            prepared, _ = self._prepare_event(event)
            self.log.add_event(prepared)
            with suppress(JournalError):
                self.log.write_events()
            self._notify_observers(prepared)

    def post_event(self, event: Event) -> None:
        """Emit an event that is not stored, from any thread."""
        if self.has_listeners and not self.log.is_closed:
            event, _ = self._prepare_event(event)
            self._notify_observers(event)
            if self._io.is_streaming:
                self._io.post_events([event])

    async def publish_chunks(self, events: list[Event]) -> None:
        if self.path or self.observers:
            if self.log.is_closed:
                raise TaskAborted
            for event in events:
                event.run_id, event.path, event.agent = self.log.run_id, self.path, self.agent
                self._notify_observers(event)
        if self._io.is_streaming:
            await self._io.stream_events(events)

    def _prepare_event(self, event: Event) -> tuple[Event, Event]:
        """Return `event` as observers receive it, and as it is stored and streamed."""
        event.run_id, event.at = self.log.run_id, event.at or self._io.get_time()
        if not event.path:
            event.path, event.agent = self.path, self.agent
        if type(event) is CallResult:  # `ToolResult.redact` has already been applied.
            return event, replace(event, traceback="") if event.traceback else event
        redactor = self.log.redactor
        if redactor.secrets and type(event) not in (ModelRequested, ModelResponded):
            event = redact_struct(event, redactor)
        return event, event

    def _notify_observers(self, event: Event) -> None:
        for observer in self.observers:
            try:
                observer(copy_event(event))
            except Exception as error:
                log_observer_exception(self.log.run_id, error, self.log.redactor)


def redact_struct[T](value: T, redactor: Redactor) -> T:
    """Return `value` without secrets. Encoding it first is the fastest way to rule them out."""
    with suppress(TypeError, ValueError):
        data = msgspec.json.encode(value)
        # The data of a file is encoded as base64, in which a secret cannot be found.
        if b'"files":' not in data and not any(each.encode() in data for each in redactor.secrets):
            return value
    redacted: T = redactor.redact_value(value)
    return redacted


def copy_event(event: Event) -> Event:
    """Return a copy of `event` that shares no call arguments with the run."""
    match event:
        case ToolCallRequested() | CallResult() | CallRevised():
            return replace(event, args=copy_json(event.args))
        case ModelResponded():
            message = copy_message(event.message)
            return replace(event, message=message, fingerprints=dict(event.fingerprints))
        case ScriptStep():
            return replace(event, calls=[copy_call(call) for call in event.calls])
        case RunStarted():
            return replace(
                event,
                input=[copy_message(message) for message in event.input],
                history=[copy_message(message) for message in event.history],
                metadata=copy_json(event.metadata),
            )
        case RunEnded():
            pending = [replace(call, args=copy_json(call.args)) for call in event.pending]
            return replace(event, pending=pending)
        case _:
            return replace(event) if event.stored else event
