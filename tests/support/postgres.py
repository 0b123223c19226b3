"""A private PostgreSQL server on loopback, and fixtures that give each test an empty journal."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import pytest

PASSWORD = "pw-7f3a9c1e5b"


class PostgresServer:
    """A server with default settings, except that it does not call fsync."""

    def __init__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="ferrule-postgres-"))
        self._schema_numbers = count()
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"postgresql://ferrule:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        (self._directory / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._directory, self._directory / "password"):
                shutil.chown(path, self._user)
        options = "-U ferrule --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        self._run_program("initdb", *options.split())
        with open(self._directory / "data" / "postgresql.conf", "a") as file:
            file.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
            file.write("unix_socket_directories = ''\nfsync = off\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        self._run_program("pg_ctl", "start", "--wait", "--log", "server.log")

    def stop(self):
        """Stop without a checkpoint, as in a crash."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def restart(self):
        self.stop()
        self.start()

    def create_journal_url(self):
        """Return the URL of a new, empty schema."""
        schema = f"journal_{next(self._schema_numbers)}"
        execute_sql(self.url, f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}&application_name={schema}"

    def _run_program(self, program, *arguments):
        process = subprocess.run(
            [os.path.realpath(shutil.which(program)), "-D", "data", *arguments],
            cwd=self._directory,
            user=self._user,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise RuntimeError(f"{program} failed: {process.stdout}{process.stderr}")


def execute_sql(url, statement):
    """Execute `statement` on a new connection and return its rows."""
    with pytest.importorskip("psycopg").connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


@pytest.fixture(scope="session")
def postgres_server():
    pytest.importorskip("psycopg_pool", reason="the 'postgres' extra is not installed")
    if not (shutil.which("initdb") and shutil.which("pg_ctl")):
        pytest.skip("PostgreSQL's initdb and pg_ctl are not on PATH")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.create_journal_url()


@pytest.fixture(params=["sqlite", "postgres"])
def journal_target(request, tmp_path):
    """A value for `journal=`, once for each database."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres_url")
