"""A journal in a SQLite file, which the threads and processes of one machine can share."""

import os
import sqlite3
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import RLock

from ferrule.errors import JournalError, UsageError
from ferrule.journal.connection import LockSession, SQLConnection, SQLDatabase
from ferrule.journal.sql import SQLJournal
from ferrule.journal.sqlite_file import SQLiteFile

# One mutex for all journals: SQLite allows one writer, and a fork needs every connection idle.
_mutex = RLock()
_databases: weakref.WeakValueDictionary[str, SQLiteDatabase] = weakref.WeakValueDictionary()


class SQLiteJournal(SQLJournal):
    """The journal in the SQLite file `path`, which the first run creates."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise UsageError("journal must be a file path. Omit it to keep runs in memory.")
        self.path = os.path.realpath(os.path.expanduser(path))
        super().__init__(_databases.setdefault(self.path, SQLiteDatabase(self.path)))

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"SQLiteJournal({self.path!r})"


class SQLiteDatabase(SQLDatabase):
    """Keeps the file open for as long as a journal or a lease refers to it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.file: SQLiteFile | None = None
        self._finalizer: Callable[[], object] = lambda: None

    def run_query[T](self, query: Callable[[SQLConnection], list[T]]) -> list[T]:
        if not os.path.exists(self.path):
            return []
        with self._use_current_file() as file:
            return query(file)

    def open_session(self, lock_name: str) -> LockSession | None:
        with self._use_current_file() as file:
            return SQLiteSession(self, file, lock_name) if file.try_lock(lock_name) else None

    @contextmanager
    def _use_current_file(self) -> Iterator[SQLiteFile]:
        """Provide the file that `path` names now, reopening it if it has changed."""
        with _mutex:
            file = self.file
            try:
                if file and not file.is_closed:
                    file.acquire_access()
                if not file or file.is_closed or not file.is_intact():
                    self._finalizer()
                    file = self.file = SQLiteFile(self.path)
                    self._finalizer = weakref.finalize(self, _close_file, file)
                    file.acquire_access()
                file.check_format()
                yield file
            except (sqlite3.Error, OSError, UnicodeEncodeError) as error:
                raise _convert_error(self.path, error) from error
            finally:
                if file:
                    file.release_access()
                    _close_if_idle_on_windows(file)


class SQLiteSession(LockSession):
    def __init__(self, database: SQLiteDatabase, file: SQLiteFile, lock_name: str) -> None:
        self._database = database  # The reference keeps the file open.
        self._file = file
        self._lock_names = [lock_name]

    def try_lock(self, name: str) -> bool:
        with self._use_file(False) as file:
            if is_acquired := file.try_lock(name):
                self._lock_names.append(name)
            return is_acquired

    def use_connection(
        self, *, requires_fsync: bool = False
    ) -> AbstractContextManager[SQLConnection]:
        return self._use_file(requires_fsync)

    def close(self) -> None:
        file = self._file
        with _mutex:
            with suppress(OSError):
                while self._lock_names:
                    file.unlock(self._lock_names.pop())
            if file.has_logged_writes and not file.has_locks:
                # Between runs the database file is complete, so it can be copied or replaced.
                with suppress(JournalError), self._use_file(False):
                    file.checkpoint("TRUNCATE")
            _close_if_idle_on_windows(file)

    @contextmanager
    def _use_file(self, requires_fsync: bool) -> Iterator[SQLiteFile]:
        file = self._file
        with _mutex:
            try:
                if not file.is_closed:
                    file.acquire_access()
                    if not file.is_intact():
                        file.close()
                if file.is_closed:
                    raise JournalError(
                        f"The journal {file.path} was deleted, replaced or overwritten during "
                        "the run. Restore it, or verify the run's effects before repeating it."
                    )
                file.prepare_write(requires_fsync)
                yield file
            except (sqlite3.Error, OSError, UnicodeEncodeError) as error:
                raise _convert_error(file.path, error) from error
            finally:
                file.release_access()


def _close_file(file: SQLiteFile) -> None:
    with _mutex:
        file.close()


def _close_if_idle_on_windows(file: SQLiteFile) -> None:
    """Windows cannot delete an open file, or the directory that contains it."""
    if sys.platform == "win32" and not file.has_locks:
        file.close()


def _convert_error(path: str, error: Exception) -> Exception:
    if isinstance(error, UnicodeEncodeError):
        return UsageError(f"The journal cannot store the id {error.object!r}: {error.reason}.")
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            advice = "It is corrupt or not a journal. Restore a backup, or pass a different path."
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            advice = "The disk may be full. Free some space, then resume the run."
        case sqlite3.SQLITE_BUSY:
            advice = "Another program has locked it. Close that program, then resume the run."
        case sqlite3.SQLITE_CONSTRAINT:
            advice = "Another process has written to this run. Resume it when that process stops."
        case _:
            advice = "Check the path, its permissions and the free space."
    return JournalError(f"Cannot use the journal {path}: {error}. {advice}")


def _list_open_files() -> list[SQLiteFile]:
    return [database.file for database in _databases.values() if database.file]


def _prepare_fork() -> None:
    # A SQLite connection must not cross a fork. Each process reconnects on demand.
    _mutex.acquire()
    for file in _list_open_files():
        file.disconnect()


def _reset_after_fork() -> None:
    for file in _list_open_files():
        file.close_descriptors()  # Inherited descriptors would keep a dead parent's locks held.
    _mutex.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_mutex.release, after_in_child=_reset_after_fork
    )
