"""The test suite's private PostgreSQL server. It needs `initdb` and `pg_ctl` on PATH."""

import runpy
from contextlib import contextmanager

from harness.report import ROOT


@contextmanager
def start_postgres():
    """Yield the URL of an empty database on loopback."""
    server_type = runpy.run_path(str(ROOT / "tests/support/postgres.py"))["PostgresServer"]
    with server_type() as server:
        yield server.url
