"""One process's open handles on a SQLite journal: the database, `-wal`, `-shm` and `-lock`.

SQLite's own locks are POSIX locks, which the process loses when any of its code closes one of
those files. Correctness therefore rests on the locks in `file_locks` alone:

- The access lock, a byte of `-lock`, is held around every use of the connection.
- Guard locks duplicate the two shared locks that SQLite holds for as long as it is connected.
  Without them, another process would delete the live `-wal` or reinitialize `-shm`.

Callers serialize all calls.
"""

import os
import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

from ferrule.errors import JournalError
from ferrule.journal.connection import Row, SQLConnection, Statement
from ferrule.journal.file_locks import set_lock
from ferrule.journal.sqlite_erasure import MAX_PAGE_COUNT, zero_unallocated_regions
from ferrule.journal.sqlite_schema import FORMAT_VERSION, migrate_schema, read_format_version

BUSY_TIMEOUT_SECONDS = 60
# A short write-ahead log is reused soon, and syncing a file that does not grow is cheaper.
_COMMITS_PER_CHECKPOINT = 32
_ACCESS_LOCK_OFFSET = 2**56  # Named locks have 56-bit offsets.
# The first byte of SQLite's SHARED range, and its "dead man switch" byte.
_GUARD_OFFSETS = {"": 0x40000002, "-shm": 128}
_STAMP_SIZE = 40
_MODIFYING_STAMP = b"modifying".ljust(_STAMP_SIZE)


class SQLiteFile(SQLConnection):
    """Once closed it stays closed, so a lease never writes to a file that it has not locked."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.is_closed = False
        self.has_logged_writes = False
        self._connection: sqlite3.Connection | None = None
        self._is_sync_full: bool | None = None
        self._commit_count = 0
        self._lock_descriptor = -1
        self._guard_descriptors: list[int] = []
        self._lock_names: set[str] = set()
        self._inodes: dict[str, int | None] = {}
        self._stamp = b""
        try:
            self._open_files()
        except BaseException:
            self.close_descriptors()
            raise

    @property
    def has_locks(self) -> bool:
        return bool(self._lock_names)

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return (self._connection or self._connect()).execute(sql, parameters).fetchall()

    def execute_batch(self, statements: list[Statement]) -> None:
        if len(statements) == 1 or (self._connection and self._connection.in_transaction):
            for statement in statements:
                self.execute(*statement)
            self._commit_count += 1
            self.has_logged_writes = True
        else:
            with self.begin():
                self.execute_batch(statements)

    def allocate_run_number(self) -> int:
        return int(self.execute("SELECT coalesce(max(number), 0) + 1 FROM runs")[0][0])

    @contextmanager
    def begin(self, *, is_deletion: bool = False) -> Iterator[None]:
        connection = self._connection or self._connect()
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
        if is_deletion:
            self._erase_deleted_rows()

    def acquire_access(self) -> None:
        """Wait for the access lock."""
        deadline, delay = time.monotonic() + BUSY_TIMEOUT_SECONDS, 0.0001
        while not set_lock(self._lock_descriptor, _ACCESS_LOCK_OFFSET, "exclusive"):
            if time.monotonic() > deadline:
                raise JournalError(
                    f"Another process has locked the journal {self.path} for "
                    f"{BUSY_TIMEOUT_SECONDS} seconds. Stop that process, then resume the run."
                )
            time.sleep(delay)
            delay = min(2 * delay, 0.005)

    def release_access(self) -> None:
        if not self.is_closed:
            with suppress(OSError):  # Windows raises if an interrupt preceded the lock.
                set_lock(self._lock_descriptor, _ACCESS_LOCK_OFFSET, "unlocked")

    def try_lock(self, name: str) -> bool:
        if name in self._lock_names or not set_lock(
            self._lock_descriptor, _get_lock_offset(name), "exclusive"
        ):
            return False
        self._lock_names.add(name)
        return True

    def unlock(self, name: str) -> None:
        if name in self._lock_names:
            self._lock_names.remove(name)
            set_lock(self._lock_descriptor, _get_lock_offset(name), "unlocked")

    def prepare_write(self, requires_fsync: bool) -> None:
        if self._commit_count >= _COMMITS_PER_CHECKPOINT:
            self.checkpoint("PASSIVE")
        if requires_fsync != self._is_sync_full:
            self.execute(f"PRAGMA synchronous = {'FULL' if requires_fsync else 'NORMAL'}")
            self._is_sync_full = requires_fsync

    def is_intact(self) -> bool:
        """Return False if a file was deleted, replaced or overwritten. Requires the access lock."""
        if any(_get_inode(path) != inode for path, inode in self._inodes.items()):
            return False
        # Commits go to the log. Whatever modifies the database file records that in `-lock`.
        stamp = self._compute_stamp()
        if stamp != self._stamp:
            os.lseek(self._lock_descriptor, 0, os.SEEK_SET)
            if os.read(self._lock_descriptor, _STAMP_SIZE) not in (stamp, _MODIFYING_STAMP):
                return False
            self._stamp = stamp
        return True

    def check_format(self) -> None:
        """Raise if a newer Ferrule has migrated the file since it was opened."""
        if self.execute("PRAGMA user_version") != [(FORMAT_VERSION,)]:
            read_format_version(self, self.path)

    def checkpoint(self, mode: str) -> None:
        """Copy the log into the database file, without waiting for other programs' readers."""
        with self._modify_database_file():
            self.execute("PRAGMA busy_timeout = 0")
            try:
                self.execute(f"PRAGMA wal_checkpoint({mode})")
            finally:
                self.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")
        self._commit_count = 0
        self.has_logged_writes &= mode != "TRUNCATE"

    def disconnect(self) -> None:
        """Close the connection, which reopens on demand, and keep all locks."""
        connection, self._connection, self._is_sync_full = self._connection, None, None
        if connection:
            connection.close()

    def close(self) -> None:
        if self.is_closed:
            return
        try:
            with suppress(sqlite3.Error, OSError, JournalError):
                self.acquire_access()
                self._detach_log()
            # SQLite removes `-wal` and `-shm` only if no guard lock remains.
            while self._guard_descriptors:
                os.close(self._guard_descriptors.pop())
        finally:
            self.close_descriptors()

    def close_descriptors(self) -> None:
        """Close everything without unlocking, which would also affect a parent process."""
        self.is_closed = True
        self._lock_names.clear()
        self.disconnect()
        descriptors = [*self._guard_descriptors, self._lock_descriptor]
        self._guard_descriptors, self._lock_descriptor = [], -1
        for descriptor in descriptors:
            if descriptor >= 0:
                os.close(descriptor)

    def _open_files(self) -> None:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        lock_path = f"{self.path}-lock"
        if not os.path.exists(lock_path):
            read_format_version(self, self.path)  # Create no lock file beside a foreign database.
        self._lock_descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        self.acquire_access()
        version = read_format_version(self, self.path)
        if not version:
            os.chmod(self.path, 0o600)
        self._enable_wal()  # A backup from VACUUM INTO also has it off.
        if version < FORMAT_VERSION:
            migrate_schema(self, version, self.path, self._is_locked)
            self.checkpoint("TRUNCATE")
        self._inodes = {
            path: _get_inode(path) for path in (self.path, f"{self.path}-wal", f"{self.path}-shm")
        } | {lock_path: os.fstat(self._lock_descriptor).st_ino}
        self._stamp = self._compute_stamp()
        if sys.platform != "win32":
            for suffix, offset in _GUARD_OFFSETS.items():
                self._guard_descriptors.append(os.open(self.path + suffix, os.O_RDONLY))
                set_lock(self._guard_descriptors[-1], offset, "shared")
        self.release_access()

    def _connect(self) -> sqlite3.Connection:
        connection = self._connection = sqlite3.connect(
            self.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Invalid UTF-8 then fails the row's checksum, not the whole query.
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.executescript("PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = ON")
        return connection

    def _enable_wal(self) -> None:
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL")
                self.execute("PRAGMA user_version")  # The first read creates `-wal` and `-shm`.
                return
            except sqlite3.OperationalError as error:
                # This pragma ignores the busy timeout.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def _detach_log(self) -> None:
        """If the database was moved or replaced, keep its log from being applied to another."""
        if _get_inode(self.path) != self._inodes[self.path]:
            if self._connection:
                self.execute("PRAGMA busy_timeout = 0")
                self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            for path in (f"{self.path}-wal", f"{self.path}-shm"):
                if _get_inode(path) == self._inodes[path]:
                    os.unlink(path)

    def _erase_deleted_rows(self) -> None:
        query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
        ((page_size, page_count, auto_vacuum),) = self.execute(query)
        requires_vacuum = auto_vacuum or page_count > MAX_PAGE_COUNT
        with self._modify_database_file():
            if requires_vacuum:
                self.execute("VACUUM")
            self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            with self.begin():
                if os.path.getsize(f"{self.path}-wal"):
                    raise JournalError(
                        f"The rows are deleted, but another program is using {self.path}, so "
                        "their bytes remain. Close that program; the next deletion erases them."
                    )
                if not requires_vacuum:
                    zero_unallocated_regions(self.path, page_size)
        self.disconnect()  # Its page cache would write the old bytes back.

    @contextmanager
    def _modify_database_file(self) -> Iterator[None]:
        """Tell `is_intact`, in every process, that the block's changes are expected."""
        self._write_stamp(_MODIFYING_STAMP)
        yield
        self._stamp = self._compute_stamp()
        self._write_stamp(self._stamp)

    def _is_locked(self, name: str) -> bool:
        is_locked = not self.try_lock(name)
        self.unlock(name)
        return is_locked

    def _compute_stamp(self) -> bytes:
        status = os.stat(self.path)
        return (b"%x %x" % (status.st_mtime_ns, status.st_size)).ljust(_STAMP_SIZE)

    def _write_stamp(self, stamp: bytes) -> None:
        os.lseek(self._lock_descriptor, 0, os.SEEK_SET)
        os.write(self._lock_descriptor, stamp)


def _get_inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def _get_lock_offset(name: str) -> int:
    return int.from_bytes(sha256(name.encode()).digest()[:7])
