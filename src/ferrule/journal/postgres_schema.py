"""Create and check the tables of a PostgreSQL journal."""

from typing import Any

import psycopg

from ferrule.errors import JournalError

FORMAT_VERSION = 2
_CREATION_LOCK_KEY = int.from_bytes(b"FRRLDDL")

# The "C" collation orders by code point, which makes an id prefix an index range.
_TABLES = f"""
CREATE TABLE ferrule_format (version integer NOT NULL);
INSERT INTO ferrule_format VALUES ({FORMAT_VERSION});
CREATE TABLE ferrule_histories (
    hash text COLLATE "C" PRIMARY KEY, parent text COLLATE "C",
    messages text NOT NULL, crc32 bigint NOT NULL
);
CREATE TABLE ferrule_runs (
    number bigint PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    conversation text COLLATE "C" NOT NULL, status text NOT NULL, turn bigint NOT NULL,
    history text COLLATE "C"
);
CREATE SEQUENCE ferrule_run_numbers OWNED BY ferrule_runs.number;
CREATE TABLE ferrule_events (
    run bigint REFERENCES ferrule_runs, position bigint, event text NOT NULL, crc32 bigint NOT NULL,
    PRIMARY KEY (run, position)
);
CREATE TABLE ferrule_conversations (
    id text COLLATE "C" PRIMARY KEY, question text NOT NULL, updated_at double precision NOT NULL
);
CREATE INDEX ON ferrule_runs (conversation, turn, number) WHERE conversation <> '';
CREATE INDEX ON ferrule_runs (status, number) WHERE status <> 'done';
CREATE INDEX ON ferrule_runs (history) WHERE history IS NOT NULL;
CREATE INDEX ON ferrule_conversations (updated_at);
CREATE INDEX ON ferrule_histories (parent)"""

_FIND_TABLE = """
    SELECT oid::bigint FROM pg_class
    WHERE relname = 'ferrule_format' AND pg_table_is_visible(oid)"""


def ensure_schema(connection: psycopg.Connection[Any], location: str) -> int:
    """Create the tables if they are missing. Return a number that identifies them."""
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise JournalError(f"The journal {location} has encoding {encoding}. Use a UTF8 database.")
    with connection.transaction():
        connection.execute(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK_KEY})")
        if not connection.execute(_FIND_TABLE).fetchall():
            connection.execute(_TABLES)
        query = "SELECT max(version), 'ferrule_format'::regclass::oid::bigint FROM ferrule_format"
        ((version, table_id),) = connection.execute(query).fetchall()
    if version != FORMAT_VERSION:
        raise JournalError(
            f"{location} has format version {version}, from a newer Ferrule; this version reads "
            f"{FORMAT_VERSION}. Upgrade Ferrule. The tables are unchanged."
        )
    return int(table_id)
