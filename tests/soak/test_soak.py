"""Small versions of the soak and the random kills. Each script fails on any fault that it finds."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc, and forks")


@pytest.fixture
def journal_options(journal_target):
    return ["--postgres", journal_target] if journal_target.startswith("postgresql:") else []


def run_benchmark(script, *options):
    command = [sys.executable, BENCHMARKS / script, *options]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.timeout(300)
def test_runs_are_correct_under_failures_cancellation_threads_and_fork(journal_options):
    sizes = "--runs", "400", "--journal-runs", "200", "--limit", "280"
    report = run_benchmark("soak.py", *sizes, *journal_options)

    phases = re.findall(r"\| \d+ \| (\d+) \| (\d+) \| \d+ \|", report)
    assert len(phases) == (9 if journal_options else 6)
    assert all(int(answered) > int(cancelled) > 0 for answered, cancelled in phases)
    assert not re.search(r"\b0 (reset|429|500|truncated)", report)


def test_a_run_killed_at_random_moments_pays_each_instalment_once(journal_options):
    report = run_benchmark("crashes.py", "--kills", "5", *journal_options)
    assert "5 kills fell inside a run" in report
