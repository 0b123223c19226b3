"""What is particular to a journal in PostgreSQL."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from support import bank
from support.postgres import PASSWORD, PostgresServer, execute_sql
from support.stored_runs import create_start_event, hold_lease, store_run

from ferrule import JournalError, Message, Paused, UsageError
from ferrule.events import CallStarted, RunEnded
from ferrule.journal import open_journal

TABLES = ["ferrule_runs", "ferrule_events", "ferrule_conversations", "ferrule_histories"]
OWN_CONNECTIONS = """
    FROM pg_stat_activity
    WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()"""
HOLD_200_CONVERSATIONS = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from ferrule.events import RunEnded, RunStarted
from ferrule.journal import open_journal

journal = open_journal(sys.argv[1])

def start_run(index):
    name = f"{os.getpid()}-{index}"
    lease = journal.acquire_run(name, name)
    journal.load_recent_runs(name, 10)
    lease.append([RunStarted("test", [], conversation=name)])
    return lease

with ThreadPoolExecutor(200) as pool:
    leases = list(pool.map(start_run, range(200)))
    print("ready", flush=True)
    sys.stdin.readline()
    list(pool.map(lambda lease: lease.append([RunEnded("done")]), leases))
"""


@pytest.fixture
def journal(postgres_url):
    return open_journal(postgres_url)


@pytest.fixture(scope="module")
def restartable_server(postgres_server):
    """A second server, so that a restart cannot disturb other tests."""
    with PostgresServer() as server:
        yield server


def terminate_connections(url):
    execute_sql(url, f"SELECT pg_terminate_backend(pid, 30000) {OWN_CONNECTIONS}")


def test_a_driver_that_lost_its_connection_is_fenced(journal, postgres_url):
    with hold_lease(journal, "r", "c") as stale:
        stale.append([create_start_event("r", conversation="c")])
        terminate_connections(postgres_url)

        with hold_lease(journal, "r") as successor:
            for _ in range(2):
                with pytest.raises(JournalError, match="resume the run"):
                    stale.append([CallStarted("1")])
            stale.release()
            successor.append([RunEnded("done")])

    assert [event.type for event in journal.load_events("r")] == ["began", "ended"]


def test_a_run_deleted_by_another_program_fails_the_next_append(journal, postgres_url):
    with hold_lease(journal, "r") as lease:
        lease.append([create_start_event("r")])
        execute_sql(postgres_url, "TRUNCATE ferrule_runs CASCADE")

        for _ in range(2):
            with pytest.raises(JournalError, match=r"deleted|removed"):
                lease.append([CallStarted("1")])


def test_a_server_restart_during_a_payment_repeats_no_effect(restartable_server, tmp_path):
    url = restartable_server.create_journal_url()
    agent = bank.create_agent(tmp_path, url, after_effect=restartable_server.restart)

    with pytest.raises(JournalError):
        agent.run("Pay all", run_id="job")
    assert bank.read_lines(tmp_path / "ledger") == ["1"]
    with pytest.raises(Paused) as pause:
        agent.resume("job")
    result, _ = bank.finish_run(tmp_path, url)

    assert pause.value.calls[0].reason == "unknown_outcome"
    assert result.output == "All paid."
    assert bank.read_lines(tmp_path / "ledger") == ["1", "2", "3", "4"]


def test_an_outage_is_reported_and_the_journal_recovers(restartable_server):
    journal = open_journal(restartable_server.create_journal_url())
    store_run(journal, "before")

    restartable_server.stop()
    try:
        for operation in (journal.list_runs, lambda: journal.acquire_run("r")):
            with pytest.raises(JournalError, match="refused"):
                operation()
    finally:
        restartable_server.start()
    store_run(journal, "after")

    assert [run.id for run in journal.list_runs()] == ["after", "before"]


def test_three_processes_hold_200_conversations_each_on_few_connections(journal, postgres_url):
    command = [sys.executable, "-c", HOLD_200_CONVERSATIONS, postgres_url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3

    ((connection_count,),) = execute_sql(postgres_url, f"SELECT count(*) {OWN_CONNECTIONS}")
    for process in processes:
        process.communicate("\n")

    assert connection_count <= 3 * 8
    assert len(journal.list_runs("done", limit=None)) == 600


def test_journals_in_different_schemas_share_no_runs_or_locks(journal, postgres_server):
    other = open_journal(postgres_server.create_journal_url())
    with hold_lease(journal, "r", "c"):
        store_run(other, "r", conversation="c")

    assert journal.list_runs() == []


def test_deleting_a_conversation_empties_every_table(journal, postgres_url):
    history = [Message("user", "One"), Message("assistant", "Two")]
    for length in (1, 2):
        store_run(journal, f"r{length}", conversation="c", history=history[:length])
    assert all(execute_sql(postgres_url, f"TABLE {table}") for table in TABLES)

    journal.delete_conversation("c")

    assert not any(execute_sql(postgres_url, f"TABLE {table}") for table in TABLES)


def test_a_newer_format_is_refused(journal, postgres_url):
    store_run(journal, "r")
    execute_sql(postgres_url, "UPDATE ferrule_format SET version = 3")

    with pytest.raises(JournalError, match="newer Ferrule"):
        open_journal(f"{postgres_url}&connect_timeout=20").list_runs()


def test_a_database_that_cannot_store_chinese_is_refused(postgres_server):
    execute_sql(postgres_server.url, "CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")

    with pytest.raises(JournalError, match="UTF8"):
        open_journal(postgres_server.url.removesuffix("postgres") + "latin").list_runs()


def test_an_id_with_a_nul_character_is_refused(journal):
    with pytest.raises(UsageError, match="cannot store"):
        journal.acquire_run("a\0b")


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ferrule:wrong-{password}@{address}/postgres",
        "postgres://ferrule:{password}@{address}/missing",
        "postgresql://ferrule@{address}/missing?password={password}",
        "postgresql://ferrule@{address}/missing?pass%77ord={password}&sslpassword={password}",
        "postgresql://ferrule:{password}%zz@{address}/postgres",
        "postgresql://ferrule:{password}@{address}/postgres?unknown=1",
        "postgresql://ferrule:a@{password}@{address}/postgres",
        "postgresql://127.0.0.1:{port}/{password}@{address}/postgres",
        "postgresql://127.0.0.1:{password}",
        "postgresql+psycopg://ferrule:{password}@{address}/postgres",
    ],
)
def test_errors_never_contain_the_password(postgres_server, template):
    port = postgres_server.port
    url = template.format(password=PASSWORD, address=f"127.0.0.1:{port}", port=port)

    with pytest.raises((JournalError, UsageError)) as error:
        open_journal(url).list_runs()

    assert PASSWORD not in "".join(traceback.format_exception(error.value))


def test_the_journal_prints_as_its_url_without_the_password(journal, postgres_url):
    assert str(journal) == postgres_url.replace(f":{PASSWORD}", "")
    assert PASSWORD not in repr(journal)
    with pytest.raises(UsageError, match="string"):
        open_journal(Path(postgres_url))
