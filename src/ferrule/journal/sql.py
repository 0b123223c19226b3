"""The journal logic that SQLite and PostgreSQL share.

`events` is the source of truth. The other columns and `conversations` are derived from it, in the
transaction of each append, so that queries can use indexes.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec

from ferrule.errors import JournalError
from ferrule.events import Event, RunStarted
from ferrule.journal.base import (
    ConversationInfo,
    Journal,
    RunInfo,
    RunLease,
    RunStatus,
    check_limit,
    check_status,
    create_busy_error,
    create_missing_run_error,
    find_latest_turn,
    get_run_status,
)
from ferrule.journal.connection import LockSession, Row, SQLConnection, SQLDatabase, Statement
from ferrule.journal.history import delete_unused_segments
from ferrule.journal.lease import SQLRunLease, encode_question, reentry_guard
from ferrule.journal.rows import create_corruption_error, decode_row, load_runs

# The second term selects the partial index.
_IN_CONVERSATION = "conversation = ? AND conversation <> ''"
# It keeps the planner from scanning the sort column's whole index instead of the filter's.
_WITHOUT_INDEX = "+ 0"
# Subqueries, because a join that PostgreSQL planned on small tables scans all events later.
_FIRST_AND_LAST_EVENT = ", ".join(
    f"(SELECT {column} FROM events WHERE run = number ORDER BY position {direction} LIMIT 1)"
    for direction in ("ASC", "DESC")
    for column in ("event", "crc32")
)
_MAX_CHARACTER = "\U0010ffff"


class SQLJournal(Journal):
    """A journal in the tables of `database`."""

    def __init__(self, database: SQLDatabase) -> None:
        self._database = database

    def acquire_run(
        self, run_id: str, conversation: str = "", *, is_named: bool = True
    ) -> RunLease:
        with reentry_guard:
            session, is_stored = self._lock_run(run_id, conversation)
            try:
                if not is_stored:
                    return SQLRunLease(session, run_id, None)
                with session.use_connection() as connection:
                    runs = load_runs(connection, _select_run(run_id))
                if not runs:  # Its conversation was deleted before the lock was acquired.
                    raise create_busy_error(run_id)
                return SQLRunLease(session, run_id, runs[0])
            except BaseException:
                session.close()
                raise

    def load_events(self, run_id: str) -> list[Event]:
        runs = self._run_query(lambda connection: load_runs(connection, _select_run(run_id)))
        return runs[0].events if runs else []

    def load_recent_runs(self, conversation: str, limit: int | None) -> list[list[Event]]:
        selection = (
            f"SELECT * FROM runs WHERE {_IN_CONVERSATION} ORDER BY turn DESC, number DESC LIMIT ?",
            [str(conversation), check_limit(limit)],
        )
        runs = self._run_query(lambda connection: load_runs(connection, selection))
        runs.sort(key=lambda run: (run.turn, run.number), reverse=True)
        return [run.events for run in runs]

    def list_runs(
        self,
        status: RunStatus | None = None,
        conversation: str | None = None,
        limit: int | None = 50,
    ) -> list[RunInfo]:
        check_status(status)
        conditions: list[str] = []
        parameters: list[Any] = []
        if status is not None:
            # The second term selects the partial index.
            conditions.append("status = ?" + ("" if status == "done" else " AND status <> 'done'"))
            parameters.append(status)
        if conversation is not None:
            conditions.append(_IN_CONVERSATION if conversation else "conversation = ?")
            parameters.append(str(conversation))
        order = f"number {_WITHOUT_INDEX}" if conversation else "number"
        query = f"""
            SELECT id, {_FIRST_AND_LAST_EVENT} FROM (
                SELECT number, id FROM runs WHERE {" AND ".join(conditions) or "TRUE"}
                ORDER BY {order} DESC LIMIT ?
            ) AS selected ORDER BY number DESC"""
        rows = self._fetch_rows(query, *parameters, check_limit(limit))
        return [_create_run_info(row) for row in rows]

    def list_conversations(
        self, prefix: str = "", limit: int | None = 50
    ) -> list[ConversationInfo]:
        bounds = (prefix, prefix + _MAX_CHARACTER) if prefix else ()
        condition = "WHERE id >= ? AND id < ?" if prefix else ""
        query = f"""
            SELECT id, question, updated_at FROM conversations {condition}
            ORDER BY updated_at {_WITHOUT_INDEX if prefix else ""} DESC LIMIT ?"""
        rows = self._fetch_rows(query, *bounds, check_limit(limit))
        return [
            ConversationInfo(id, msgspec.json.decode(question), at) for id, question, at in rows
        ]

    def find_run_ids(self, prefix: str, limit: int) -> list[str]:
        query = "SELECT id FROM runs WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
        rows = self._fetch_rows(query, prefix, prefix + _MAX_CHARACTER, check_limit(limit))
        return [run_id for (run_id,) in rows]

    def delete_run(self, run_id: str) -> None:
        run_id = str(run_id)
        if not self._fetch_rows("SELECT 1 FROM runs WHERE id = ?", run_id):
            raise create_missing_run_error(run_id)
        with reentry_guard, _begin_deletion(self._lock_run(run_id, "")[0]) as connection:
            for conversation in _delete_runs(connection, "id = ?", run_id):
                rebuild_conversation(connection, conversation)

    def delete_conversation(self, conversation: str) -> None:
        conversation = str(conversation)
        if not self._fetch_rows("SELECT 1 FROM conversations WHERE id = ?", conversation):
            return
        with reentry_guard:
            session = self._database.open_session(_get_conversation_lock_name(conversation))
            if session is None:
                raise create_busy_error("", conversation)
            with _begin_deletion(session) as connection:
                _delete_runs(connection, _IN_CONVERSATION, conversation)
                connection.execute("DELETE FROM conversations WHERE id = ?", [conversation])

    def _lock_run(self, run_id: str, conversation: str) -> tuple[LockSession, bool]:
        """Return a session that locks the run and its conversation, and whether it is stored."""
        session = self._database.open_session(run_id)
        if session is None:
            raise create_busy_error(run_id)
        try:
            with session.use_connection() as connection:
                rows = connection.execute("SELECT conversation FROM runs WHERE id = ?", [run_id])
            conversation = rows[0][0] if rows else conversation
            if conversation and not session.try_lock(_get_conversation_lock_name(conversation)):
                raise create_busy_error(run_id, conversation)
        except BaseException:
            session.close()
            raise
        return session, bool(rows)

    def _run_query[T](self, query: Callable[[SQLConnection], list[T]]) -> list[T]:
        with reentry_guard:
            return self._database.run_query(query)

    def _fetch_rows(self, sql: str, *parameters: Any) -> list[Row]:
        return self._run_query(lambda connection: connection.execute(sql, parameters))


def rebuild_conversation(connection: SQLConnection, conversation: str) -> None:
    """Derive the row of `conversations` from the stored runs; remove it if there are none."""
    connection.execute("DELETE FROM conversations WHERE id = ?", [conversation])
    selection = f"SELECT * FROM runs WHERE {_IN_CONVERSATION}"
    if not connection.execute(f"{selection} LIMIT 1", [conversation]):
        return
    question, updated_at = '""', 0.0
    with suppress(JournalError):  # A corrupt run must not prevent a deletion or migration.
        (first,), (latest,) = (
            load_runs(connection, (f"{selection} ORDER BY {order} LIMIT 1", [conversation]))
            for order in (f"number {_WITHOUT_INDEX}", "turn DESC, number DESC")
        )
        if isinstance(first.events[0], RunStarted) and (turn := find_latest_turn(latest.events)):
            question, updated_at = encode_question(first.events[0]), turn.at
    insert = "INSERT INTO conversations VALUES (?, ?, ?)"
    connection.execute(insert, [conversation, question, updated_at])


@contextmanager
def _begin_deletion(session: LockSession) -> Iterator[SQLConnection]:
    with (
        closing(session),
        session.use_connection(requires_fsync=True) as connection,
        connection.begin(is_deletion=True),
    ):
        yield connection


def _delete_runs(connection: SQLConnection, condition: str, value: str) -> set[str]:
    """Delete the runs that match `condition`, and return their conversations."""
    numbers = f"SELECT number FROM runs WHERE {condition}"
    connection.execute(f"DELETE FROM events WHERE run IN ({numbers})", [value])
    statement = f"DELETE FROM runs WHERE {condition} RETURNING conversation, history"
    rows = connection.execute(statement, [value])
    for _, history_hash in rows:
        delete_unused_segments(connection, history_hash)
    return {conversation for conversation, _ in rows if conversation}


def _create_run_info(row: Row) -> RunInfo:
    started, last_event = decode_row(*row[1:3]), decode_row(*row[3:5])
    if not isinstance(started, RunStarted) or last_event is None:
        raise create_corruption_error(row[0])
    return RunInfo(row[0], get_run_status(last_event), started.conversation, started, last_event)


def _select_run(run_id: str) -> Statement:
    return "SELECT * FROM runs WHERE id = ?", [str(run_id)]


def _get_conversation_lock_name(conversation: str) -> str:
    return f"\0conversation\0{conversation}"
