"""The contract of `Journal` and `RunLease`, on both databases."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier
from uuid import UUID

import pytest
from support.stored_runs import create_start_event, hold_lease, store_run

from ferrule import Agent, Image, JournalError, Message, PendingCall, RunBusyError, UsageError
from ferrule.events import CallResult, CallStarted, Note, RunEnded, RunResumed
from ferrule.journal import lease as lease_module
from ferrule.journal import open_journal
from ferrule.journal.memory import MemoryJournal
from ferrule.testing import ScriptedModel

HOLD_LEASE = """
import os, sys
from ferrule.journal import open_journal

lease = open_journal(sys.argv[1]).acquire_run("r", "c")
if sys.argv[2:] == ["fork"] and not os.fork():
    print("locked", flush=True)
elif not sys.argv[2:]:
    print("locked", flush=True)
sys.stdin.read()
"""


def list_run_ids(journal, **filters):
    return [run.id for run in journal.list_runs(**filters)]


def test_an_empty_journal_has_no_data(journal):
    assert journal.load_events("r") == journal.load_recent_runs("c", None) == []
    assert journal.list_runs() == journal.list_conversations() == []
    assert journal.list_pending_calls() == journal.find_run_ids("", 5) == []
    journal.delete_conversation("c")
    with pytest.raises(UsageError, match="no run 'r'"):
        journal.delete_run("r")


def test_events_round_trip_and_a_later_lease_appends_after_them(journal):
    text = "账单 '\"\\ %s ? $1 runs \0 \U0001f600"
    events = [
        create_start_event("运行 'r'", text, conversation="对话", metadata={"n": 2**60}),
        CallResult("1", "draw", {}, text, result=text),
        CallResult("2", "draw", {}, "", images=(Image(b"\x89PNG"),), result=""),
        *[Note(str(index)) for index in range(40)],
    ]
    with hold_lease(journal, "运行 'r'", "对话") as lease:
        assert lease.events == []
        lease.append(events[:2])
        lease.append([])
    with hold_lease(journal, "运行 'r'") as lease:
        assert lease.events == events[:2]
        lease.append(events[2:])

    assert journal.load_events("运行 'r'") == events
    assert journal.list_conversations()[0].question == text


def test_a_lease_without_events_stores_no_run(journal):
    with hold_lease(journal, "r", "c"):
        pass

    assert journal.list_runs() == journal.list_conversations() == []


@pytest.mark.parametrize("is_first_append", [True, False])
def test_a_failed_append_stores_nothing(journal, is_first_append):
    stored = [] if is_first_append else [create_start_event("r")]
    first = create_start_event("r") if is_first_append else Note("valid")
    with hold_lease(journal, "r") as lease:
        lease.append(stored)
        with pytest.raises(UsageError, match="cannot store"):
            lease.append([first, CallResult("1", "t", {"value": object()}, "")])

    assert journal.load_events("r") == stored


@pytest.mark.parametrize("method", ["_insert_run", "_extend_run"])
@pytest.mark.parametrize("has_committed", [True, False])
def test_an_interrupted_append_is_stored_once_when_repeated(
    journal, monkeypatch, method, has_committed
):
    write = getattr(lease_module.SQLRunLease, method)

    def interrupt_write(*arguments):
        if has_committed:
            write(*arguments)
        raise KeyboardInterrupt

    events = [create_start_event("r"), CallStarted("1"), RunEnded("cancelled")]
    stored_count = int(method == "_extend_run")
    with hold_lease(journal, "r") as lease:
        lease.append(events[:stored_count])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(lease_module.SQLRunLease, method, interrupt_write)
            lease.append(events[stored_count:2])
        lease.append(events[stored_count:])

    assert journal.load_events("r") == events
    assert list_run_ids(journal, status="cancelled") == ["r"]


def test_a_released_lease_cannot_append_or_release_its_successor(journal):
    first = journal.acquire_run("r")
    first.release()
    with hold_lease(journal, "r"):
        first.release()
        with pytest.raises(JournalError, match="released"):
            first.append([create_start_event("r")])
        with pytest.raises(RunBusyError):
            journal.acquire_run("r")


def test_a_lease_locks_its_run_and_its_stored_conversation(journal, journal_target):
    store_run(journal, "old", conversation="c")
    other = open_journal(journal_target)
    with hold_lease(journal, "old", "ignored"):
        for run_id, conversation in [("old", ""), ("new", "c")]:
            with pytest.raises(RunBusyError) as error:
                other.acquire_run(run_id, conversation)
            assert error.value.run_id == run_id
        other.acquire_run("new", "ignored").release()
        other.acquire_run("c", "old").release()
    with hold_lease(journal, "new", "c"), pytest.raises(RunBusyError, match="Conversation 'c'"):
        other.acquire_run("old")
    other.acquire_run("old").release()


def test_one_of_many_threads_gets_a_conversation(journal):
    barrier = Barrier(12)

    def try_acquire(index):
        barrier.wait()
        try:
            return journal.acquire_run(f"r{index}", "c")
        except RunBusyError:
            return None

    with ThreadPoolExecutor(12) as pool:
        (lease,) = filter(None, list(pool.map(try_acquire, range(12))))
    lease.release()


@pytest.mark.parametrize("options", [[], ["fork"]], ids=["alone", "with a surviving child"])
def test_the_locks_of_a_killed_process_are_released(journal, journal_target, options):
    command = [sys.executable, "-c", HOLD_LEASE, journal_target, *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"locked\n"
        for arguments in [("r",), ("other", "c")]:
            with pytest.raises(RunBusyError):
                journal.acquire_run(*arguments)
        process.kill()
        process.wait()

        journal.acquire_run("r", "c").release()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_the_journal_but_not_its_parents_lease(journal):
    with hold_lease(journal, "parent") as lease:
        lease.append([create_start_event("parent")])
        if not (process_id := os.fork()):
            try:
                with pytest.raises(JournalError):
                    lease.append([Note("child")])
                lease.release()
                with pytest.raises(RunBusyError):
                    journal.acquire_run("parent")
                store_run(journal, "child")
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(process_id, 0)[1] == 0
        lease.append([RunEnded("done")])

    assert list_run_ids(journal, status="done") == ["child", "parent"]


def test_the_garbage_collector_may_release_a_lease_during_an_append(journal, monkeypatch):
    encode = lease_module.encode_event
    with hold_lease(journal, "r") as lease:
        dropped = [journal.acquire_run(f"dropped-{index}") for index in range(8)]

        def release_and_encode(event):
            for each in dropped:
                each.release()
            return encode(event)

        monkeypatch.setattr(lease_module, "encode_event", release_and_encode)
        lease.append([create_start_event("r")])

    assert list_run_ids(journal) == ["r"]
    for index in range(8):
        journal.acquire_run(f"dropped-{index}").release()


def test_a_lease_outlives_its_journal_object(journal_target):
    lease = open_journal(journal_target).acquire_run("r")
    gc.collect()
    lease.append([create_start_event("r")])
    lease.release()

    assert list_run_ids(open_journal(journal_target)) == ["r"]


def test_200_conversations_are_locked_and_written_at_once(journal):
    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        leases = [stack.enter_context(hold_lease(journal, f"r{n}", f"c{n}")) for n in range(200)]

        def write_run(index):
            leases[index].append([create_start_event(f"r{index}", conversation=f"c{index}")])
            leases[index].append([RunEnded("done")])
            return len(journal.load_recent_runs(f"c{index}", 5))

        assert list(pool.map(write_run, range(200))) == [1] * 200

    assert len(journal.list_runs("done", limit=None)) == 200


def test_recent_runs_are_ordered_by_latest_turn(journal):
    for run_id, turn in [("old-1", 0), ("old-2", 0), ("a", 1), ("b", 2), ("c", 3)]:
        store_run(journal, run_id, conversation="c", turn=turn, status="paused")
    store_run(journal, "elsewhere", conversation="d", turn=9)
    with hold_lease(journal, "a") as lease:
        lease.append([RunResumed("test", turn=4)])
    with hold_lease(journal, "b") as lease:
        lease.append([RunResumed("test", turn=7, path=("call_1",))])

    runs = journal.load_recent_runs("c", None)

    assert [events[0].run_id for events in runs] == ["a", "c", "b", "old-2", "old-1"]
    assert runs[0] == journal.load_events("a")
    assert journal.load_recent_runs("c", 4) == runs[:4]
    assert journal.load_recent_runs("", None) == []


def test_runs_are_filtered_by_status_and_conversation(journal):
    for status in ("done", "paused", "failed", "cancelled", None):
        events = store_run(journal, status or "unfinished", status=status, conversation="c")
    store_run(journal, "single")

    for status in ("paused", "failed", "cancelled", "unfinished"):
        assert list_run_ids(journal, status=status) == [status]
    assert list_run_ids(journal, status="done") == ["single", "done"]
    assert list_run_ids(journal, status="done", conversation="c") == ["done"]
    assert list_run_ids(journal, conversation="") == ["single"]
    assert list_run_ids(journal, limit=2) == ["single", "unfinished"]
    assert dict(journal.list_runs(conversation="c")[0]) == {
        "id": "unfinished",
        "status": "unfinished",
        "conversation": "c",
        "started": events[0],
        "last_event": events[-1],
    }


@pytest.mark.parametrize("filters", [{"status": "running"}, {"limit": -1}, {"limit": "5"}])
def test_an_invalid_filter_is_refused(journal, filters):
    for each in journal, MemoryJournal():
        with pytest.raises(UsageError, match=next(iter(filters))):
            each.list_runs(**filters)


@pytest.mark.parametrize("id", [0, 42, UUID(int=7)])
def test_an_integer_or_uuid_finds_what_an_agent_stored_under_it(journal, id):
    for each in journal, MemoryJournal():
        agent = Agent(ScriptedModel("One.", "Two."), journal=each)
        agent.run("First", conversation=id, run_id="first")
        agent.run("Second", conversation=id, run_id=id)
        assert list_run_ids(each, conversation=id) == [str(id), "first"]
        assert each.load_events(id)[0].input[0].content == "Second"
        each.delete_run(id)
        assert [message.content for message in each.get_messages(id)] == ["First", "One."]
        each.delete_conversation(id)
        assert each.list_runs() == []


def test_an_id_that_is_not_text_is_refused(journal):
    with pytest.raises(UsageError, match="cannot store"):
        journal.acquire_run("\ud800")
    with pytest.raises(UsageError, match="cannot store"):
        journal.acquire_run("r", "\ud800")
    journal.acquire_run("r").release()


def test_pending_calls_are_listed_until_their_run_resumes(journal):
    for run_id in ("a", "b"):
        pending = [PendingCall("1", "pay", {"amount": 5}, "approval")]
        store_run(journal, run_id, status="paused", pending=pending)
    with hold_lease(journal, "b") as lease:
        lease.append([RunResumed("test"), RunEnded("paused", pending=pending, path=("call_1",))])

    assert journal.list_pending_calls() == [PendingCall("1", "pay", {"amount": 5}, "approval", "a")]


def test_a_prefix_matches_literally(journal):
    for run_id in ("ab", "a", "A1", "a%", "a_", "a账", "a\U0001f600", "b"):
        store_run(journal, run_id)

    assert journal.find_run_ids("a", 10) == ["a", "a%", "a_", "ab", "a账", "a\U0001f600"]
    assert journal.find_run_ids("a", 2) == ["a", "a%"]
    assert journal.find_run_ids("a_", 10) == ["a_"]


def test_conversations_are_listed_by_prefix_and_latest_turn(journal):
    store_run(journal, "1", "First", conversation="ann/1")
    store_run(journal, "2", "x" * 600, conversation="ann/2")
    store_run(journal, "3", "Other", conversation="anna/1")
    events = store_run(journal, "4", "Second", conversation="ann/1")

    first, second = journal.list_conversations("ann/")

    assert dict(first) == {"id": "ann/1", "question": "First", "updated_at": events[0].at}
    assert (second.id, second.question) == ("ann/2", "x" * 500)
    assert [each.id for each in journal.list_conversations(limit=2)] == ["ann/1", "anna/1"]
    with hold_lease(journal, "2") as lease:
        lease.append([RunResumed("test", turn=2, at=events[0].at + 1)])
    assert journal.list_conversations(limit=1)[0].id == "ann/2"


def test_deleting_a_run_updates_its_conversation(journal):
    store_run(journal, "1", "First", conversation="c", turn=1)
    store_run(journal, "2", "Second", conversation="c", turn=2)

    journal.delete_run("1")
    assert [each.question for each in journal.list_conversations()] == ["Second"]
    journal.delete_run("2")
    assert journal.list_conversations() == journal.list_runs() == []


def test_a_locked_run_or_conversation_is_not_deleted(journal):
    store_run(journal, "1", conversation="c")
    with hold_lease(journal, "2", "c"):
        with pytest.raises(RunBusyError):
            journal.delete_run("1")
        with pytest.raises(RunBusyError):
            journal.delete_conversation("c")

    assert list_run_ids(journal) == ["1"]


def test_histories_that_share_a_prefix_load_whole_after_any_deletion(journal):
    messages = [Message("user", f"Message {index}") for index in range(100)]
    histories = {
        "short": messages[:2],
        "long": messages[:90],
        "same": messages[:90],
        "middle": messages[:40],
        "branch": messages[:2] + messages[50:],
        "longest": messages,
    }
    for run_id, history in histories.items():
        store_run(journal, run_id, history=history, conversation="c")

    while histories:
        runs = journal.load_recent_runs("c", None)
        assert {events[0].run_id: events[0].history for events in runs} == histories
        run_id = next(iter(histories))
        assert journal.load_events(run_id)[0].history == histories.pop(run_id)
        journal.delete_run(run_id)
