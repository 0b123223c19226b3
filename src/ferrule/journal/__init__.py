"""Journals store runs: in memory, in a SQLite file or in PostgreSQL."""

from os import PathLike
lazy import re

from ferrule.errors import UsageError, require_extra
from ferrule.journal.base import ConversationInfo, Journal, RunInfo, RunLease
lazy from ferrule.journal.postgres import PostgresJournal
lazy from ferrule.journal.sqlite import SQLiteJournal

__all__ = ["ConversationInfo", "Journal", "RunInfo", "RunLease", "open_journal"]

_CONNECTION_STRING = (
    r"(?i)(?:^|[\s;'\"])(?:host|hostaddr|dbname|service)\s*="  # libpq keywords
    r"|(?:password|\bpwd)\s*="
    r"|^[\w+:.-]{2,}:/"  # a URL with a scheme such as jdbc:postgresql
    r"|^[^/\\:]+:[^/\\]*@"  # a URL without its scheme
)


def open_journal(target: str | PathLike[str] | Journal) -> Journal:
    """Return the journal for a SQLite path or a PostgreSQL URL. It connects on first use."""
    if isinstance(target, Journal):
        return target
    if not isinstance(target, str | PathLike):
        raise UsageError(
            "journal must be a SQLite path, a postgresql:// URL or a Journal, "
            f"not {type(target).__name__}."
        )
    # Path() collapses a URL's two slashes. No URL may become a file name: it can hold a password.
    scheme, separator, rest = str(target).strip().partition(":/")
    if not (separator and len(scheme) > 1 and scheme.replace("+", "").isalnum()):
        if re.search(_CONNECTION_STRING, str(target)):
            raise UsageError(
                "journal looks like a connection string in an unsupported format. Pass a URL such "
                "as postgresql://USER:PASSWORD@HOST/DATABASE, or the path of a SQLite file."
            )
        return SQLiteJournal(target)
    if scheme.lower() not in ("postgresql", "postgres") or not rest.startswith("/"):
        raise UsageError(
            f"journal does not support this {scheme}: URL. Pass a string that starts with "
            "postgresql://, or the path of a SQLite file."
        )
    with require_extra("postgres", "A PostgreSQL journal"):
        return PostgresJournal(f"postgresql:/{rest}")
