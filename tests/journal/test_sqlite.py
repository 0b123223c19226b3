"""What is particular to a journal in a file."""

import json
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.stored_runs import create_start_event, hold_lease, store_run

from ferrule import JournalError, Message, PendingCall, RunBusyError, UsageError
from ferrule.events import (
    Approved,
    CallResult,
    CallRevised,
    CallStarted,
    Note,
    RunEnded,
    RunResumed,
)
from ferrule.journal import open_journal
from ferrule.journal.sqlite_file import SQLiteFile

SUFFIXES = ["", "-wal", "-shm", "-lock"]
PREAMBLE = """
import os, sqlite3, sys
from ferrule import RunBusyError
from ferrule.events import *
from ferrule.journal import open_journal
path = sys.argv[1]
journal = open_journal(path)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "runs.db"


@pytest.fixture
def journal(path):
    return open_journal(path)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def run_script(path, script):
    return subprocess.check_output([sys.executable, "-c", PREAMBLE + script, path], text=True)


def read_all_files(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


@pytest.mark.parametrize("target", ["", ":memory:", 7, "sqlite:///runs.db"])
def test_a_target_that_names_no_file_is_refused(target):
    with pytest.raises(UsageError, match="journal"):
        open_journal(target)


@pytest.mark.parametrize("convert", [str, Path])
@pytest.mark.parametrize(
    "target",
    [
        "host=127.0.0.1 dbname=app password=s3cret",
        "user=app password = 's3cret:/x'",
        "dbname=app",
        "sslmode=require host=/run/postgresql",
        "Server=db;Uid=app;Pwd=s3cret",
        "jdbc:postgresql://app:s3cret@db/app",
        "postgresql+psycopg_async://app:s3cret@db/app",
        "app:s3cret@db/app",
    ],
)
def test_a_connection_string_is_refused_without_its_password(target, convert):
    with pytest.raises(UsageError, match="postgresql://") as caught:
        open_journal(convert(target))
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("target", ["user=5/runs.db", "logs/host=a/runs.db", "ann@shop.db"])
def test_a_path_can_contain_an_equals_or_at_sign(target):
    assert str(open_journal(target)).endswith(Path(target).name)


def test_queries_create_no_file(journal, path):
    assert journal.list_runs() == []
    journal.delete_conversation("c")

    assert not path.parent.exists()


def test_the_files_are_private_and_hold_plain_json(journal, path):
    store_run(journal, "r")

    assert [stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()] == [0o600] * 4
    assert json.loads(execute_sql(path, "SELECT event FROM events")[-1][0])["status"] == "done"


def test_locks_and_log_survive_the_process_reading_its_own_files(journal, path):
    with hold_lease(journal, "r", "c") as lease:
        lease.append([create_start_event("r", conversation="c")])
        read_all_files(path)

        # Each connection closes as if it were the last, which would delete an unguarded log.
        script = """
connection = sqlite3.connect(path)
connection.execute("SELECT * FROM runs").fetchall()
connection.close()
for arguments in [("r",), ("other", "c")]:
    try:
        journal.acquire_run(*arguments)
    except RunBusyError:
        print("busy")
"""
        assert run_script(path, script).split() == ["busy", "busy"]
        lease.append([CallStarted("1")])

        assert run_script(path, "print(journal.load_events('r')[-1].type)") == "call_started\n"


def test_processes_that_keep_reading_their_files_write_concurrently(journal, path):
    script = """
import threading
from pathlib import Path
journal.acquire_run(str(os.getpid())).release()

def close_files():
    while True:
        for file in Path(path).parent.iterdir():
            file.open("rb").close()

threading.Thread(target=close_files, daemon=True).start()
sys.setswitchinterval(1e-4)
for index in range(25):
    lease = journal.acquire_run(f"{os.getpid()}-{index}")
    for event in [RunStarted("test", []), Note("x" * 5000), RunEnded("done")]:
        lease.append([event])
    lease.release()
"""
    command = [sys.executable, "-c", PREAMBLE + script, path]
    processes = [subprocess.Popen(command) for _ in range(3)]

    assert [process.wait() for process in processes] == [0] * 3
    assert [len(journal.load_events(run.id)) for run in journal.list_runs(limit=None)] == [3] * 75
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def replace_file(path):
    os.replace(shutil.copy(path, f"{path}.copy"), path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("change_file", [os.unlink, replace_file])
def test_a_deleted_or_replaced_file_fails_every_later_append(journal, path, change_file, suffix):
    with hold_lease(journal, "r") as lease:
        lease.append([create_start_event("r")])
        change_file(f"{path}{suffix}")

        for _ in range(2):
            with pytest.raises(JournalError, match="deleted, replaced"):
                lease.append([CallStarted("1")])
            store_run(journal, f"next-{len(journal.list_runs())}")

    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_backup_copied_over_the_file_fails_the_next_append(journal, path, tmp_path):
    store_run(journal, "old")
    backup = shutil.copy(path, tmp_path)
    with hold_lease(journal, "r") as lease:
        lease.append([create_start_event("r")])
        shutil.copy(backup, path)

        with pytest.raises(JournalError, match="overwritten"):
            lease.append([CallStarted("1")])


def test_a_file_moved_during_a_run_keeps_its_events(journal, path, tmp_path):
    with hold_lease(journal, "r") as lease:
        lease.append([create_start_event("r"), CallStarted("1")])
        path.rename(tmp_path / "moved.db")

    assert len(open_journal(tmp_path / "moved.db").load_events("r")) == 2


@pytest.mark.parametrize("restore", [shutil.copy, os.replace])
@pytest.mark.parametrize(
    "back_up", [shutil.copy, lambda path, backup: execute_sql(path, f"VACUUM INTO '{backup}'")]
)
def test_between_runs_the_file_can_be_copied_and_restored(journal, path, back_up, restore):
    backup = path.with_name("backup.db")
    store_run(journal, "before")
    back_up(path, backup)
    store_run(journal, "after", "x" * 50_000)

    restore(backup, path)
    store_run(journal, "restored")

    assert [run.id for run in journal.list_runs()] == ["restored", "before"]
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_the_log_stays_small_during_a_long_run(journal, path):
    with hold_lease(journal, "r") as lease:
        lease.append([create_start_event("r")])
        for _ in range(1000):
            lease.append([Note("x")])

        assert os.path.getsize(f"{path}-wal") < 500_000


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([CallStarted("1")], True),
        ([Approved("1")], True),
        ([CallRevised("1", "pay", {}, "approver")], True),
        ([CallStarted("1"), CallStarted("2"), CallResult("1", "pay", {}, "")], True),
        ([CallResult("1", "pay", {}, "", ran=False)], True),
        ([RunEnded("paused", pending=[PendingCall("1", "pay", {}, "approval")])], True),
        ([CallStarted("1"), CallResult("2", "read", {}, "")], False),
        ([CallStarted("1"), RunEnded("done")], False),
    ],
)
def test_effects_and_decisions_are_synced(journal, monkeypatch, events, expected):
    sync_levels = []
    execute_batch = SQLiteFile.execute_batch

    def record_sync_level(file, statements):
        sync_levels.append(file.execute("PRAGMA synchronous")[0][0])
        execute_batch(file, statements)

    monkeypatch.setattr(SQLiteFile, "execute_batch", record_sync_level)
    with hold_lease(journal, "r") as lease:
        for event in [create_start_event("r"), *events]:
            lease.append([event])

    assert sync_levels[-1] == (2 if expected else 1)


def test_a_newer_format_is_refused_and_unchanged(journal, path):
    store_run(journal, "r")
    execute_sql(path, "PRAGMA user_version = 3")
    before = path.read_bytes()

    with pytest.raises(JournalError, match="newer Ferrule"):
        journal.acquire_run("r")
    script = "try: journal.list_runs()\nexcept Exception as error: print(error)"
    assert "newer Ferrule" in run_script(path, script)
    assert path.read_bytes() == before


def replace_bytes(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        replace_bytes(b"Pay 5", b"Pay 9"),
        replace_bytes(b"Pay 5", b"Pay \xff"),
        replace_bytes(b"Earlier 5", b"Earlier 9"),
        lambda path: execute_sql(path, "DELETE FROM events WHERE position = 1"),
        lambda path: execute_sql(path, "DELETE FROM events"),
        lambda path: execute_sql(path, "DELETE FROM histories"),
    ],
    ids=["garbage", "truncated", "digit", "UTF-8", "history", "one row", "all rows", "segment"],
)
def test_a_corrupt_file_is_refused_and_unchanged(journal, path, corrupt):
    store_run(journal, "r", "Pay 5", history=[Message("user", "Earlier 5")])
    corrupt(path)
    before = path.read_bytes()

    for _ in range(2):
        with pytest.raises(JournalError, match="corrupt"):
            journal.acquire_run("r")
    assert path.read_bytes() == before


def test_a_corrupt_run_can_be_deleted(journal, path):
    for run_id in "12":
        store_run(journal, run_id, conversation="c")
    execute_sql(path, "UPDATE events SET crc32 = 0")

    for run_id in "12":
        journal.delete_run(run_id)

    assert journal.list_runs() == journal.list_conversations() == []


def test_another_programs_database_is_unchanged(tmp_path):
    execute_sql(tmp_path / "shop.db", "CREATE TABLE orders (id)")

    with pytest.raises(JournalError, match="another program"):
        open_journal(tmp_path / "shop.db").acquire_run("r")
    assert os.listdir(tmp_path) == ["shop.db"]


@pytest.mark.parametrize("auto_vacuum", [0, 1])
def test_deleted_conversations_leave_no_bytes(journal, path, auto_vacuum):
    journal.acquire_run("create").release()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA auto_vacuum = {auto_vacuum}; VACUUM")
    generator = random.Random(1)
    names = [f"<secret {index}>" for index in range(60)]
    with hold_lease(journal, "in progress"):
        for index in range(300):
            name = names[index] if index < len(names) else generator.choice(names)
            text = name * generator.choice([1, 3, 10, 40, 500])
            store_run(
                journal, f"r{index}", text, conversation=name, history=[Message("user", text)]
            )

        for name in generator.sample(names, len(names)):
            assert journal.load_recent_runs(name, None)
            journal.delete_conversation(name)
            assert name.encode() not in read_all_files(path)

    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_deletion_reports_that_a_reader_prevents_erasure(path, monkeypatch):
    monkeypatch.setattr("ferrule.journal.sqlite_file.BUSY_TIMEOUT_SECONDS", 0)
    journal = open_journal(path)
    store_run(journal, "r")
    with closing(sqlite3.connect(path, autocommit=False)) as reader:
        reader.execute("SELECT * FROM runs").fetchall()
        store_run(journal, "written meanwhile")

        with pytest.raises(JournalError, match="bytes remain"):
            journal.delete_run("r")


def test_query_cost_does_not_grow_with_the_journal(journal, monkeypatch):
    """Counts SQLite's virtual machine instructions, which a table scan would multiply."""
    connections = []
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: connections.append(connect(*a, **k)) or connections[-1]
    )

    def add_runs(indexes):
        with hold_lease(journal, "in progress"):
            for index in indexes:
                store_run(journal, f"a{index}", conversation="long", turn=index)
                store_run(journal, f"b{index}", conversation=f"other/{index}")

    def count_instructions():
        steps = []
        connections[-1].set_progress_handler(lambda: steps.append(1), 1)
        journal.load_recent_runs("long", 3)
        journal.find_run_ids("b", 2)
        journal.list_runs(limit=3)
        journal.list_runs(conversation="ann/1")
        journal.list_pending_calls()
        journal.list_conversations("ann/")
        journal.list_conversations(limit=3)
        with hold_lease(journal, "mine") as lease:
            with pytest.raises(RunBusyError):
                journal.acquire_run("mine")
            lease.append([RunResumed("test"), RunEnded("paused")])
        connections[-1].set_progress_handler(None, 1)
        return len(steps)

    store_run(journal, "mine", conversation="ann/1", status="paused")
    add_runs(range(10))
    small_count = count_instructions()
    add_runs(range(10, 200))

    assert count_instructions() < 1.2 * small_count


def test_a_replaced_file_does_not_inherit_the_log(journal, path, tmp_path):
    store_run(journal, "old")
    backup = shutil.copy(path, tmp_path / "backup")
    with hold_lease(journal, "r") as lease, open(f"{path}-wal", "rb") as old_log:
        lease.append([create_start_event("r")])
        os.replace(backup, path)
        with pytest.raises(JournalError):
            lease.append([CallStarted("1")])

        assert [run.id for run in journal.list_runs()] == ["old"]
        assert os.fstat(old_log.fileno()).st_nlink == 0
