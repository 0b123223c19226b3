"""`version-1.db` was written by Ferrule 0.1.0, with the agent in `support.bank`."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import bank
from support.stored_runs import store_run

from ferrule import JournalError, Paused
from ferrule.journal import open_journal, sqlite_schema

LIST_RUNS = """
import sys
from ferrule.journal import open_journal

journal = open_journal(sys.argv[1])
print("ready", flush=True)
sys.stdin.readline()
print(*(run.id for run in journal.list_runs("paused")), len(journal.list_conversations()))
"""
LOCK_AS_FORMAT_1 = """
import fcntl, hashlib, sys

file = open(sys.argv[1] + "-lock", "w")
fcntl.lockf(file, fcntl.LOCK_EX, 1, int.from_bytes(hashlib.sha256(b"waiting").digest()[:7]))
print("ready", flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def path(tmp_path):
    return shutil.copy(Path(__file__).parent / "version-1.db", tmp_path / "runs.db")


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def start_script(script, path):
    command = [sys.executable, "-c", script, path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_format_1_runs_resume(path, tmp_path):
    agent = bank.create_agent(tmp_path, path, requires_approval=True)

    with pytest.raises(Paused) as pause:
        agent.resume("waiting")
    resumed = agent.resume("waiting", approve=[pause.value.calls[0].id])
    finished = agent.resume("finished")

    assert resumed.output == finished.output == "All paid."
    assert bank.read_lines(tmp_path / "ledger") == ["1", "2", "3", "4"]
    assert [call.result for call in finished.calls][:3] == [100, {"paid": 1}, {"paid": 2}]
    assert agent.journal.get_messages("账单")[0].content == "付清全部发票"


def test_migration_keeps_the_events_and_fills_the_indexes(path, tmp_path):
    events = execute_sql(path, "SELECT * FROM events")
    journal = open_journal(path)

    (call,) = journal.list_pending_calls()
    (conversation,) = journal.list_conversations()

    assert (call.run_id, call.name) == ("waiting", "pay")
    assert (conversation.id, conversation.question) == ("账单", "付清全部发票")
    assert conversation.updated_at == journal.load_events("finished")[0].at
    assert [run.id for run in journal.list_runs("done")] == ["finished"]
    assert execute_sql(path, "SELECT * FROM events") == events
    store_run(journal, "next", conversation="账单", turn=1)
    assert [run[0].run_id for run in journal.load_recent_runs("账单", 2)] == ["next", "finished"]


def test_processes_migrate_one_file_at_once(path):
    processes = [start_script(LIST_RUNS, path) for _ in range(6)]

    assert bank.release_processes(processes) == ["waiting 1\n"] * 6
    assert execute_sql(path, "PRAGMA user_version") == [(2,)]
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_an_interrupted_migration_leaves_format_1(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    schema = execute_sql(path, "SELECT * FROM sqlite_master")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sqlite_schema, "rebuild_conversation", interrupt)
        open_journal(path).list_runs()

    assert execute_sql(path, "SELECT * FROM sqlite_master") == schema
    assert execute_sql(path, "PRAGMA user_version") == [(1,)]
    assert len(open_journal(path).list_runs()) == 2


def test_a_corrupt_run_does_not_prevent_migration(path):
    execute_sql(path, "UPDATE events SET crc32 = 0 WHERE run = 1")
    journal = open_journal(path)

    assert journal.load_events("waiting")[-1].status == "paused"
    with pytest.raises(JournalError, match="corrupt"):
        journal.load_events("finished")


def test_migration_is_refused_while_an_older_version_drives_a_run(path):
    with start_script(LOCK_AS_FORMAT_1, path) as process:
        process.stdout.readline()
        with pytest.raises(JournalError, match="older Ferrule drives run 'waiting'"):
            open_journal(path).list_runs()
        assert execute_sql(path, "PRAGMA user_version") == [(1,)]

    assert len(open_journal(path).list_runs()) == 2
