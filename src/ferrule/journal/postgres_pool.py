"""PostgreSQL connections that execute the journal's portable SQL."""

import os
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from itertools import count
from threading import Lock
from typing import Any

import psycopg
from psycopg.adapt import PyFormat
from psycopg.types.numeric import Int8
from psycopg_pool import ConnectionPool, PoolTimeout

from ferrule.journal.connection import Row, SQLConnection, Statement
from ferrule.journal.postgres_schema import ensure_schema

MAX_CONNECTIONS = 8
MAX_LOCK_CONNECTIONS = 4
"""How many of the connections may hold locks. The others remain available for queries."""

_MAX_COMBINED_STATEMENTS = 16
# Each side detects an unreachable peer in about 25 seconds. The URL overrides the client's values.
_DEFAULT_PARAMETERS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "fallback_application_name": "ferrule",
}
_SESSION_SETTINGS = """
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000;
    -- A connection that holds locks is idle while a model or a tool works.
    SET idle_session_timeout = 0;
    -- A plan that was prepared while the tables were small must remain fast.
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'"""

_open_connections: weakref.WeakSet[psycopg.Connection[Row]] = weakref.WeakSet()


class PostgresPool:
    """A connection pool, and the advisory locks that its connections hold."""

    def __init__(self, parameters: dict[str, Any], location: str) -> None:
        options: dict[str, Any] = _DEFAULT_PARAMETERS | parameters
        options |= {"autocommit": True, "client_encoding": "UTF8"}
        # A direct connection reports the cause of a failure at once; the pool only times out.
        with psycopg.connect(**options) as connection:
            _configure_connection(connection)
            self._table_id = ensure_schema(connection, location)
        self._pool: ConnectionPool[psycopg.Connection[Row]] = ConnectionPool(
            kwargs=options | {"cursor_factory": psycopg.RawCursor},
            min_size=1,
            max_size=MAX_CONNECTIONS,
            configure=_configure_connection,
            max_idle=60,
            num_workers=1,
            open=True,
        )
        self.has_lost_connection = False
        """If so, a new pool reconnects sooner than this one, which backs off exponentially."""
        self._mutex = Lock()
        self._user_counts: dict[PostgresConnection, int] = {}
        self._process_id = os.getpid()

    def get_lock_key(self, name: str) -> int:
        """Return the advisory lock key for `name`. Journals in other schemas get other keys."""
        return int.from_bytes(sha256(f"{self._table_id} {name}".encode()).digest()[:8], signed=True)

    @contextmanager
    def borrow_connection(self) -> Iterator[PostgresConnection]:
        with self._pool.connection() as connection:
            yield PostgresConnection(self, connection)

    def share_connection(self) -> PostgresConnection:
        """Return the least used of the connections that hold locks."""
        with self._mutex:
            usable = [each for each in self._user_counts if not each.raw.closed]
            if not usable:
                usable.append(PostgresConnection(self, self._pool.getconn()))
            elif len(usable) < MAX_LOCK_CONNECTIONS:
                with suppress(PoolTimeout):  # The pool grows in the background.
                    usable.append(PostgresConnection(self, self._pool.getconn(timeout=0.001)))
            connection = min(usable, key=lambda each: self._user_counts.get(each, 0))
            self._user_counts[connection] = self._user_counts.get(connection, 0) + 1
            return connection

    def unshare_connection(self, connection: PostgresConnection) -> None:
        with self._mutex:
            self.has_lost_connection |= connection.raw.closed
            self._user_counts[connection] -= 1
            if not self._user_counts[connection]:
                del self._user_counts[connection]
                self._pool.putconn(connection.raw)

    @property
    def is_inherited(self) -> bool:
        """Whether the pool belongs to the parent of this forked process."""
        return self._process_id != os.getpid()

    def close(self) -> None:
        """Close the idle connections. Those in use close when they are returned."""
        if not self.is_inherited:
            with suppress(RuntimeError):  # The garbage collector may call this on a pool thread.
                self._pool.close(timeout=1)


class PostgresConnection(SQLConnection):
    def __init__(self, pool: PostgresPool, raw: psycopg.Connection[Row]) -> None:
        self.pool = pool
        self.raw = raw
        self.mutex = Lock()
        self.lock_keys: set[int] = set()
        """The server grants a lock repeatedly to one connection, so sessions must check this."""
        self._cursor = raw.cursor()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursor.execute(_translate_sql(sql), parameters)
        return [] if cursor.rownumber is None else cursor.fetchall()

    def execute_batch(self, statements: list[Statement]) -> None:
        if len(statements) > _MAX_COMBINED_STATEMENTS:
            with self.raw.transaction():
                for statement in statements:
                    self.execute(*statement)
            return
        # One statement is atomic, and takes one round trip.
        *leading, last = (sql for sql, _ in statements)
        clauses = ", ".join(f"step_{index} AS ({sql})" for index, sql in enumerate(leading))
        parameters = [value for _, values in statements for value in values]
        self.execute(f"WITH {clauses} {last}" if leading else last, parameters)

    def allocate_run_number(self) -> int:
        return int(self.execute("SELECT nextval('ferrule_run_numbers')")[0][0])

    @contextmanager
    def begin(self, *, is_deletion: bool = False) -> Iterator[None]:
        function = "pg_advisory_xact_lock" if is_deletion else "pg_advisory_xact_lock_shared"
        with self.raw.transaction():
            self.execute(f"SELECT {function}(?)", [self.pool.get_lock_key("\0deletion")])
            yield


@lru_cache(maxsize=256)
def _translate_sql(sql: str) -> str:
    """Prefix the table names and number the placeholders."""
    numbers = count(1)
    sql = re.sub(r"\b(?=(?:runs|events|conversations|histories)\b)", "ferrule_", sql)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def _configure_connection(connection: psycopg.Connection[Row]) -> None:
    _open_connections.add(connection)
    # By default an integer's type depends on its value, which multiplies prepared statements.
    connection.adapters.register_dumper(int, connection.adapters.get_dumper(Int8, PyFormat.BINARY))
    connection.execute(_SESSION_SETTINGS)


def _detach_sockets_after_fork() -> None:
    """Drop the inherited sockets, which would keep a dead parent's locks held."""
    with open(os.devnull, "rb") as null_file:
        for connection in _open_connections:
            if not connection.closed:
                os.dup2(null_file.fileno(), connection.fileno(), inheritable=False)
    _open_connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_sockets_after_fork)
