"""A journal in PostgreSQL, which many machines can share.

Locks are session-level advisory locks. Many leases share a few connections, and each lease
appends through the connection that holds its locks. That fences it: the server releases the locks
only after that connection's last transaction has committed or aborted.
"""

import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ferrule.errors import JournalError, UsageError
from ferrule.journal.connection import LockSession, SQLConnection, SQLDatabase
from ferrule.journal.postgres_pool import PostgresConnection, PostgresPool
from ferrule.journal.sql import SQLJournal

# The server needs a moment to notice that a lock's process has died.
_LOCK_RETRY_DELAYS_SECONDS = (0.01, 0.04)
_PARAMETER_PATTERNS = {"user": "[^?]*", "host": "[^@]*", "port": "[0-9,]*", "dbname": "[^@]*"}

_databases: weakref.WeakValueDictionary[str, PostgresDatabase] = weakref.WeakValueDictionary()


class PostgresJournal(SQLJournal):
    """The journal in the database at `url`. Its tables are created on first use."""

    def __init__(self, url: str) -> None:
        database = _databases.setdefault(url, PostgresDatabase(url))
        self._location = database.location
        super().__init__(database)

    def __str__(self) -> str:
        return self._location

    def __repr__(self) -> str:
        return f"PostgresJournal({self._location!r})"


class PostgresDatabase(SQLDatabase):
    """Keeps a pool open for as long as a journal or a lease refers to it."""

    def __init__(self, url: str) -> None:
        self._parameters = _parse_url(url)
        self.location = _remove_passwords(url)
        self.mutex = Lock()
        self._pool: PostgresPool | None = None
        self._finalizer: Callable[[], object] = lambda: None

    def run_query[T](self, query: Callable[[SQLConnection], list[T]]) -> list[T]:
        def run_in_pool(pool: PostgresPool) -> list[T]:
            with pool.borrow_connection() as connection:
                return query(connection)

        return self._call_with_reconnect(run_in_pool)

    def open_session(self, lock_name: str) -> LockSession | None:
        def open_in_pool(pool: PostgresPool) -> LockSession | None:
            session, is_acquired = PostgresSession(self, pool.share_connection()), False
            try:
                is_acquired = session.acquire_lock(lock_name)
            finally:
                if not is_acquired:
                    session.close()
            return session if is_acquired else None

        return self._call_with_reconnect(open_in_pool)

    def convert_error(self, error: psycopg.Error | UnicodeEncodeError) -> Exception:
        """Return Ferrule's error, without the server's details, which can quote stored data."""
        primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        cause = " ".join((primary or str(error)).split()).rstrip(".")
        advice = "Check the URL and the server, then resume the run."
        match error:
            case UnicodeEncodeError() | psycopg.DataError() | psycopg.errors.ProgramLimitExceeded():
                return UsageError(f"The journal cannot store this run or conversation id: {cause}.")
            case psycopg.IntegrityError():
                advice = "Another program has changed or deleted this run."
            case psycopg.errors.InsufficientPrivilege():
                advice = "Grant the role CREATE on the schema, and access to the ferrule_ tables."
        return JournalError(f"Cannot use the journal {self.location}: {cause}. {advice}")

    def _call_with_reconnect[T](self, operation: Callable[[PostgresPool], T]) -> T:
        """Call the repeatable `operation`, and once more on a new pool if the server is lost."""
        try:
            pool = self._get_pool()
            try:
                return operation(pool)
            except psycopg.OperationalError:
                pool.has_lost_connection = True
                return operation(self._get_pool())
        except (psycopg.Error, UnicodeEncodeError) as error:
            raise self.convert_error(error) from None

    def _get_pool(self) -> PostgresPool:
        with self.mutex:
            if self._pool is None or self._pool.has_lost_connection or self._pool.is_inherited:
                self._pool = None
                self._finalizer()
                self._pool = PostgresPool(self._parameters, self.location)
                self._finalizer = weakref.finalize(self, self._pool.close)
            return self._pool


class PostgresSession(LockSession):
    def __init__(self, database: PostgresDatabase, connection: PostgresConnection) -> None:
        self._database = database
        self._connection = connection
        self._keys: list[int] = []

    def acquire_lock(self, name: str) -> bool:
        """Like `try_lock`, but raise psycopg's errors."""
        connection = self._connection
        key = connection.pool.get_lock_key(name)
        for delay in (*_LOCK_RETRY_DELAYS_SECONDS, 0):
            with connection.mutex:
                if key not in connection.lock_keys:
                    # Recorded first, so that `close` unlocks it after an interrupt.
                    self._keys.append(key)
                    connection.lock_keys.add(key)
                    if connection.execute("SELECT pg_try_advisory_lock(?)", [key])[0][0]:
                        return True
                    connection.lock_keys.remove(self._keys.pop())
            time.sleep(delay)
        return False

    def try_lock(self, name: str) -> bool:
        try:
            return self.acquire_lock(name)
        except (psycopg.Error, UnicodeEncodeError) as error:
            raise self._database.convert_error(error) from None

    @contextmanager
    def use_connection(self, *, requires_fsync: bool = False) -> Iterator[SQLConnection]:
        if self._connection.pool.is_inherited:
            raise JournalError("A forked process cannot append to its parent's run.")
        try:
            with self._connection.mutex:
                yield self._connection
        except (psycopg.Error, UnicodeEncodeError) as error:
            raise self._database.convert_error(error) from None

    def close(self) -> None:
        connection = self._connection
        if connection.pool.is_inherited:
            return
        try:
            with connection.mutex:
                self._unlock_keys()
        finally:
            connection.pool.unshare_connection(connection)

    def _unlock_keys(self) -> None:
        connection = self._connection
        connection.lock_keys.difference_update(self._keys)
        calls = ", ".join(["pg_advisory_unlock(?)"] * len(self._keys))
        try:
            if self._keys:
                connection.execute(f"SELECT {calls}", self._keys)
        except BaseException as error:
            connection.raw.close()  # It is the only other way to release the locks.
            if not isinstance(error, psycopg.Error):
                raise


def _parse_url(url: str) -> dict[str, object]:
    """Return the connection parameters. libpq's errors quote the URL, so they are not shown."""
    try:
        parameters: dict[str, object] = dict(conninfo_to_dict(url))
    except psycopg.Error, UnicodeError:
        parameters = {}
        is_valid = False
    else:
        # An unescaped delimiter moves part of the password into another parameter.
        is_valid = all(
            re.fullmatch(pattern, str(parameters.get(name, "")))
            for name, pattern in _PARAMETER_PATTERNS.items()
        )
    if not is_valid:
        raise UsageError(
            "journal is not a valid PostgreSQL URL. The form is "
            "postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, with libpq's parameter "
            "names. Percent-encode special characters, such as @, / and % in a password."
        )
    return parameters


def _remove_passwords(url: str) -> str:
    scheme, _, rest = url.partition("://")
    # As in libpq, the credentials end at an @ that precedes the first slash.
    if "@" in rest.partition("/")[0]:
        credentials, _, rest = rest.partition("@")
        scheme_and_user = f"{scheme}://{credentials.partition(':')[0]}@"
    else:
        scheme_and_user = f"{scheme}://"
    address, _, query = rest.partition("?")
    public_items = [
        item
        for item in query.split("&")
        if item and not unquote(item.partition("=")[0]).endswith(("password", "secret", "_key"))
    ]
    return scheme_and_user + address + ("?" + "&".join(public_items) if public_items else "")


def _reset_after_fork() -> None:
    for database in _databases.values():
        database.mutex = Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
