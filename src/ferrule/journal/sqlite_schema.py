"""Create, check and migrate the tables of a SQLite journal."""

from collections.abc import Callable

from ferrule.errors import JournalError
from ferrule.journal.base import get_run_status
from ferrule.journal.connection import SQLConnection
from ferrule.journal.rows import decode_row
from ferrule.journal.sql import rebuild_conversation

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"FRRL")

# A new file gets the tables of format 1 and is then migrated, so both end with the same schema.
_FORMAT_1 = f"""
CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, conversation TEXT NOT NULL);
CREATE TABLE events (
    run INTEGER NOT NULL, position INTEGER NOT NULL, event TEXT NOT NULL, crc32 INTEGER NOT NULL,
    PRIMARY KEY (run, position)
);
PRAGMA application_id = {APPLICATION_ID}"""

_FORMAT_2 = """
DROP INDEX IF EXISTS conversations;
ALTER TABLE runs ADD COLUMN status TEXT NOT NULL DEFAULT 'done';
ALTER TABLE runs ADD COLUMN turn INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN history TEXT;
CREATE TABLE conversations (
    id TEXT PRIMARY KEY, question TEXT NOT NULL, updated_at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE histories (
    hash TEXT PRIMARY KEY, parent TEXT, messages TEXT NOT NULL, crc32 INTEGER NOT NULL
);
CREATE INDEX runs_by_conversation ON runs (conversation, turn) WHERE conversation <> '';
CREATE INDEX runs_by_status ON runs (status) WHERE status <> 'done';
CREATE INDEX runs_by_history ON runs (history) WHERE history IS NOT NULL;
CREATE INDEX conversations_by_time ON conversations (updated_at);
CREATE INDEX histories_by_parent ON histories (parent);
PRAGMA user_version = 2"""


def read_format_version(connection: SQLConnection, path: str) -> int:
    """Return the format version, or 0 for an empty file. Raise if the file is not supported."""
    query = """
        SELECT *, (SELECT count(*) FROM sqlite_master)
        FROM pragma_application_id, pragma_user_version"""
    ((application_id, version, table_count),) = connection.execute(query)
    if not (application_id or table_count):
        return 0
    if application_id != APPLICATION_ID:
        raise JournalError(f"{path} is another program's database. Pass a different path.")
    if version > FORMAT_VERSION:
        raise JournalError(
            f"{path} has format version {version}, from a newer Ferrule; this version reads up to "
            f"{FORMAT_VERSION}. Upgrade Ferrule. The file is unchanged."
        )
    return int(version)


def migrate_schema(
    connection: SQLConnection, version: int, path: str, is_locked: Callable[[str], bool]
) -> None:
    """Upgrade from format `version` in one transaction. `is_locked` tests a run's lock."""
    with connection.begin():
        for statement in (_FORMAT_2 if version else f"{_FORMAT_1};{_FORMAT_2}").split(";"):
            connection.execute(statement)
        query = """
            SELECT number, id, event, crc32 FROM runs LEFT JOIN events ON run = number
                AND position = (SELECT max(position) FROM events WHERE run = number)"""
        for number, run_id, text, checksum in connection.execute(query):
            last_event = decode_row(text, checksum)
            status = get_run_status(last_event) if last_event else "unfinished"
            if status == "done":
                continue
            # That process would append events without updating the new columns.
            if is_locked(run_id):
                raise JournalError(
                    f"Cannot migrate {path} to format {FORMAT_VERSION} while an older Ferrule "
                    f"drives run {run_id!r}. Retry when it stops. The file is unchanged."
                )
            connection.execute("UPDATE runs SET status = ? WHERE number = ?", [status, number])
        query = "SELECT DISTINCT conversation FROM runs WHERE conversation <> ''"
        for (conversation,) in connection.execute(query):
            rebuild_conversation(connection, conversation)
