"""What `SQLJournal` requires of a database.

Statements use `?` placeholders and the SQL that SQLite and PostgreSQL have in common.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

type Row = tuple[Any, ...]
type Statement = tuple[str, Sequence[Any]]


class SQLConnection(ABC):
    """A connection in autocommit mode, which one thread uses at a time."""

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """Execute one statement and return its rows."""

    @abstractmethod
    def execute_batch(self, statements: list[Statement]) -> None:
        """Execute `statements` atomically. None may read the rows that another one writes."""

    @abstractmethod
    def allocate_run_number(self) -> int:
        """Return an unused run number that is higher than those of the stored runs."""

    @abstractmethod
    def begin(self, *, is_deletion: bool = False) -> AbstractContextManager[object]:
        """Open a transaction. One with `is_deletion` overlaps with no other, and erases data."""


class LockSession(ABC):
    """A set of named locks, which the database or system releases if the process dies."""

    @abstractmethod
    def try_lock(self, name: str) -> bool:
        """Acquire the lock `name`. Return False if any other session holds it."""

    @abstractmethod
    def use_connection(
        self, *, requires_fsync: bool = False
    ) -> AbstractContextManager[SQLConnection]:
        """Provide a connection that raises `JournalError` if the session's locks are lost."""

    @abstractmethod
    def close(self) -> None:
        """Release all locks."""


class SQLDatabase(ABC):
    """One process's access to one database."""

    @abstractmethod
    def run_query[T](self, query: Callable[[SQLConnection], list[T]]) -> list[T]:
        """Call the read-only function `query`. Return [] if the database does not exist."""

    @abstractmethod
    def open_session(self, lock_name: str) -> LockSession | None:
        """Return a session that holds the lock `lock_name`, or None if another one holds it."""
