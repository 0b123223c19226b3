"""SIGKILL and racing processes, on both databases."""

import signal
import subprocess
import sys
from collections import Counter
from itertools import count

import pytest
from support import bank

from ferrule import Paused

ALL_INVOICES = ["1", "2", "3", "4"]


def start_bank(directory, journal_target, *options):
    command = [sys.executable, bank.__file__, directory, journal_target, *map(str, options)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def pause_for_approval(directory, journal_target):
    agent = bank.create_agent(directory, journal_target, requires_approval=True)
    with pytest.raises(Paused) as pause:
        agent.run("Pay all", run_id="job")
    return agent, pause.value.calls[0].id


@pytest.mark.timeout(600)
def test_a_kill_at_any_point_repeats_and_loses_no_effect(tmp_path, journal, journal_target):
    pause_count = 0
    for kill_point in count():
        directory = tmp_path / str(kill_point)
        directory.mkdir()
        process = start_bank(directory, journal_target, "--kill-at", kill_point)
        process.communicate("\n")
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
        stored_responses = {
            f"{event.agent or 'desk'} {event.step - 1}"
            for event in journal.load_events("job")
            if event.type == "replied"
        }

        result, run_pause_count = bank.finish_run(directory, journal_target)

        pause_count += run_pause_count
        assert result.output == "All paid."
        assert bank.read_lines(directory / "ledger") == ALL_INVOICES
        assert (directory / "label").read_text() == "paid"
        request_counts = Counter(bank.read_lines(directory / "requests"))
        assert all(request_counts[response] == 1 for response in stored_responses)
        journal.delete_run("job")
    assert kill_point > 20
    # Three kill points lie between each payment's start and its stored result.
    assert pause_count == 4 * 3


def test_nine_processes_that_race_one_approval_pay_once(tmp_path, journal_target):
    _, call_id = pause_for_approval(tmp_path, journal_target)
    processes = [start_bank(tmp_path, journal_target, "--approve", call_id) for _ in range(9)]

    outputs = set(bank.release_processes(processes))

    assert outputs - {"busy\n"} == {"All paid.\n"}
    assert bank.read_lines(tmp_path / "ledger") == ALL_INVOICES


def test_processes_that_race_to_create_the_journal_and_a_run_pay_once(tmp_path, journal_target):
    outputs = set(bank.release_processes([start_bank(tmp_path, journal_target) for _ in range(6)]))

    assert outputs - {"busy\n"} == {"All paid.\n"}
    assert bank.read_lines(tmp_path / "ledger") == ALL_INVOICES


def test_an_approval_repeated_after_a_crash_does_not_pay_again(tmp_path, journal_target):
    agent, call_id = pause_for_approval(tmp_path, journal_target)
    options = ["--approve", call_id, "--kill-at", "effect"]
    start_bank(tmp_path, journal_target, *options).communicate("\n")
    assert bank.read_lines(tmp_path / "ledger") == ["1"]

    for _ in range(3):
        with pytest.raises(Paused) as pause:
            agent.resume("job", approve=[call_id])

    assert pause.value.calls[0].reason == "unknown_outcome"
    assert bank.read_lines(tmp_path / "ledger") == ["1"]
