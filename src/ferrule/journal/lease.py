"""Append a run's events to a SQL database."""

import threading
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ferrule.errors import JournalError, UsageError
from ferrule.events import (
    Approved,
    CallResult,
    CallRevised,
    CallStarted,
    Event,
    RunEnded,
    RunStarted,
)
from ferrule.journal.base import RunLease, find_latest_turn, get_question, get_run_status
from ferrule.journal.codec import encode_event
from ferrule.journal.connection import LockSession, SQLConnection, Statement
from ferrule.journal.history import prepare_history
from ferrule.journal.rows import StoredRun

_INSERT_RUN = """
    INSERT INTO runs (number, id, conversation, status, turn, history) VALUES (?, ?, ?, ?, ?, ?)"""
_UPSERT_CONVERSATION = """
    INSERT INTO conversations VALUES (?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at"""


class ReentryGuard(threading.local):
    """Defers closing a session until the current thread has left the journal's code.

    The garbage collector can close a dropped stream, and so release its lease, at any point,
    including in the middle of another run's transaction on the same connection.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._sessions: list[LockSession] = []

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            while self._depth == 1 and self._sessions:
                with suppress(JournalError):
                    self._sessions.pop().close()
        finally:
            self._depth -= 1

    def close_session(self, session: LockSession) -> None:
        with self:
            self._sessions.append(session)


reentry_guard = ReentryGuard()


class RunRow(NamedTuple):
    """The committed state of a run."""

    number: int
    conversation: str
    status: str
    turn: int
    event_count: int


class SQLRunLease(RunLease):
    """Appends to one run. `(run, position)` is unique, so two writers cannot both start a call."""

    def __init__(self, session: LockSession, run_id: str, stored: StoredRun | None) -> None:
        self.events = stored.events if stored else []
        self._session: LockSession | None = session
        self._run_id = run_id
        self._is_resumed = stored is not None
        self._started_call_ids: set[str] = set()
        self._is_commit_uncertain = False
        self._row: RunRow | None = None
        if stored and isinstance(started := self.events[0], RunStarted):
            status = get_run_status(self.events[-1])
            self._row = RunRow(
                stored.number, started.conversation, status, stored.turn, len(self.events)
            )

    def append(self, events: list[Event]) -> None:
        if self._session is None:
            raise JournalError(f"Cannot append to run {self._run_id!r}: its lease was released.")
        requires_fsync = self._requires_fsync(events)
        with reentry_guard, self._session.use_connection(requires_fsync=requires_fsync) as database:
            row = self._row
            if self._is_commit_uncertain:
                # An interrupt may have followed the previous attempt's commit.
                previous_count = row.event_count if row else 0
                row = self._load_row(database)
                events = events[row.event_count - previous_count :] if row else events
            self._is_commit_uncertain = True
            if events:
                row = (
                    self._extend_run(database, row, events)
                    if row
                    else self._insert_run(database, events)
                )
        self._row, self._is_commit_uncertain = row, False

    def release(self) -> None:
        session, self._session = self._session, None
        if session:
            reentry_guard.close_session(session)

    def _requires_fsync(self, events: list[Event]) -> bool:
        """Return whether any of `events` concerns an effect or a person's decision."""
        self._started_call_ids.update(e.id for e in events if isinstance(e, CallStarted))
        for event in events:
            if isinstance(event, CallResult):
                is_success = event.ran and not event.is_error
                if not is_success or self._is_resumed or event.id in self._started_call_ids:
                    return True
            elif isinstance(event, CallStarted | Approved | CallRevised) or (
                isinstance(event, RunEnded) and event.pending
            ):
                return True
        return False

    def _load_row(self, connection: SQLConnection) -> RunRow | None:
        query = """
            SELECT number, conversation, status, turn,
                (SELECT count(*) FROM events WHERE run = number)
            FROM runs WHERE id = ?"""
        rows = connection.execute(query, [self._run_id])
        row = RunRow(*rows[0]) if rows else None
        if self._row and (row is None or row.event_count < self._row.event_count):
            raise JournalError(f"Events of run {self._run_id!r} were removed from the journal.")
        return row

    def _insert_run(self, connection: SQLConnection, events: list[Event]) -> RunRow:
        started = events[0]
        if not isinstance(started, RunStarted):
            raise UsageError(f"The first event of a run must be RunStarted, not {started.type!r}.")
        latest = find_latest_turn(events) or started
        number, status = connection.allocate_run_number(), get_run_status(events[-1])
        run = (number, self._run_id, started.conversation, status, latest.turn)
        statements = _prepare_events(number, 0, [replace(started, history=[]), *events[1:]])
        if started.conversation:
            summary = (started.conversation, encode_question(started), latest.at)
            statements.append((_UPSERT_CONVERSATION, summary))
        if started.history:
            with connection.begin():  # It keeps a deletion from removing the stored prefix.
                history_hash, inserts = prepare_history(connection, started.history)
                inserts.append((_INSERT_RUN, (*run, history_hash)))
                connection.execute_batch(inserts + statements)
        else:
            connection.execute_batch([(_INSERT_RUN, (*run, None)), *statements])
        return RunRow(number, started.conversation, status, latest.turn, len(events))

    def _extend_run(self, connection: SQLConnection, row: RunRow, events: list[Event]) -> RunRow:
        statements = _prepare_events(row.number, row.event_count, events)
        status, turn = get_run_status(events[-1]), row.turn
        if row.conversation and (latest := find_latest_turn(events)):
            turn = max(turn, latest.turn)
            update = "UPDATE conversations SET updated_at = ? WHERE id = ?"
            statements.append((update, (latest.at, row.conversation)))
        if (status, turn) != (row.status, row.turn):
            update = "UPDATE runs SET status = ?, turn = ? WHERE number = ?"
            statements.append((update, (status, turn, row.number)))
        connection.execute_batch(statements)
        return RunRow(row.number, row.conversation, status, turn, row.event_count + len(events))


def encode_question(started: RunStarted) -> str:
    """Return the value of `conversations.question`: JSON, because PostgreSQL rejects NUL."""
    text = get_question(started).encode(errors="replace").decode()
    return msgspec.json.encode(text).decode()


def _prepare_events(number: int, first_position: int, events: list[Event]) -> list[Statement]:
    return [
        ("INSERT INTO events VALUES (?, ?, ?, ?)", (number, position, data.decode(), crc32(data)))
        for position, data in enumerate(map(encode_event, events), first_position)
    ]
