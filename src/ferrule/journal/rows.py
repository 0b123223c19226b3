"""Read runs from the tables that SQLite and PostgreSQL have in common."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple
from zlib import crc32

import msgspec

from ferrule.errors import JournalError
from ferrule.events import Event, RunStarted
from ferrule.journal.codec import decode_event
from ferrule.journal.connection import SQLConnection, Statement
from ferrule.journal.history import HistoryLoader
from ferrule.messages import Message


class StoredRun(NamedTuple):
    number: int
    turn: int
    events: list[Event]


def load_runs(connection: SQLConnection, selection: Statement) -> list[StoredRun]:
    """Return the rows of `runs` that `selection` selects, with their events, oldest first."""
    sql, parameters = selection
    query = f"""
        SELECT number, position, event, crc32, id, turn, history FROM ({sql}) AS selected
        LEFT JOIN events ON run = number"""
    rows = sorted(connection.execute(query, parameters), key=itemgetter(0, 1))
    histories = None
    runs = []
    for (number, run_id, turn, history_hash), event_rows in groupby(rows, itemgetter(0, 4, 5, 6)):
        events: list[Event] = []
        for _, position, text, checksum, *_ in event_rows:
            event = decode_row(text, checksum)
            if event is None or position != len(events):
                raise create_corruption_error(run_id)
            events.append(event)
        if history_hash and isinstance(events[0], RunStarted):
            histories = histories or HistoryLoader(connection, selection)
            history = histories.get_history(history_hash) or _load_history(connection, number)
            if history is None:
                continue
            events[0].history = history
        runs.append(StoredRun(number, turn, events))
    return runs


def _load_history(connection: SQLConnection, number: int) -> list[Message] | None:
    """Return the history of a run that left the selection, or None if it has been deleted."""
    selection = "SELECT id, history FROM runs WHERE number = ?", [number]
    histories = HistoryLoader(connection, selection)
    for run_id, history_hash in connection.execute(*selection):
        if history := histories.get_history(history_hash):
            return history
        raise create_corruption_error(run_id)
    return None


def decode_row(text: object, checksum: int) -> Event | None:
    """Return the event in a row of `events`, or None if the row is corrupt."""
    if not isinstance(text, str) or crc32(text.encode()) != checksum:
        return None
    try:
        return decode_event(text)
    except msgspec.DecodeError, TypeError:
        return None


def create_corruption_error(run_id: str) -> JournalError:
    error = JournalError(
        f"Run {run_id!r} is corrupt in the journal, so its completed calls are unknown. "
        "Restore a backup, or verify the run's effects and delete it."
    )
    error.run_id = run_id
    return error
