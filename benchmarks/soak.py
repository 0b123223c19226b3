"""Run one agent many times while requests fail and runs are cancelled. Linux only.

Exits with an error on a wrong answer, an untyped error, an effect that is repeated or missing, or
growth in memory, threads or open files.
"""

import argparse
import asyncio
import faulthandler
import gc
import mmap
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import NamedTuple

from harness.functions import add
from harness.report import describe_machine, format_number, format_table, publish_section
from harness.server import FAULTS, start_server

from ferrule import Agent, FerruleError, Model, ModelError
from ferrule.threads import MAX_POOL_THREADS

THREAD_COUNT = 64
CHILD_COUNT = 4
RUNS_PER_TASK = 20  # With fewer, memory is still rising to its peak after a third of the runs.
FILES_PER_THREAD = 3  # A socket, and two wakeup descriptors of its libcurl multi handle.
JOURNAL_RESOURCES = MAX_POOL_THREADS + 8
"""How many threads, and how many files, a journal's pools may keep."""


def measure_resources():
    """Return resident megabytes, threads and open files."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return pages * mmap.PAGESIZE / 1e6, threads, files


class PhaseResult(NamedTuple):
    outcomes: Counter
    faults: Counter
    megabytes: tuple[float, float]
    """The peak in the first third of the phase, and in the last."""
    added_threads: int
    added_files: int


class PaymentService:
    """The agent, and a count of each run's payments that forked processes share."""

    def __init__(self, url, run_count, journal):
        self.ledger = mmap.mmap(-1, run_count)
        self.journal_resource_count = JOURNAL_RESOURCES if journal else 0

        def pay(a: int, b: int) -> str:
            """Pay instalment b of invoice a."""
            self.ledger[a] += 1
            return add(a, b)

        model = Model("openai:test", base_url=url, api_key="none")
        self.agent = Agent(model, [pay], journal=journal)


class Phase:
    """Some runs of the service's agent in one process, and how they ended."""

    def __init__(self, service, seeds):
        self.service, self.seeds = service, seeds
        self.outcomes, self.faults, self.samples = Counter(), Counter(), []
        self._pending_seeds, self._lock = iter(seeds), Lock()
        self._cancellation_credit = 0  # Tenths of a cancellation.
        self._last_duration = 0.0  # How long the latest answer took.

    def _generate_runs(self):
        """Yield each run's seed and question, and whether to cancel it."""
        while True:
            with self._lock:
                if (seed := next(self._pending_seeds, None)) is None:
                    return
                if (seed - self.seeds.start) % max(len(self.seeds) // 20, 1) == 0:
                    self.samples.append(measure_resources())
                should_cancel = self._cancellation_credit >= 10
                self._cancellation_credit += 1 - 10 * should_cancel
            yield seed, f"job pay 2 {seed}", should_cancel

    @contextmanager
    def _check_run(self, seed, should_cancel):
        """Check the run in the block, which adds its answer to the list unless it is cancelled."""
        answers, started_at, fault = [], time.monotonic(), None
        try:
            yield answers
            outcome = "answered" if answers else "cancelled"
        except ModelError:
            outcome = "typed error"
        except FerruleError as error:  # Only requests are made to fail.
            outcome, fault = "typed error", f"unexpected error: {error!r:.200}"
        except (Exception, asyncio.CancelledError) as error:
            outcome, fault = "untyped error", f"untyped error: {error!r:.200}"
        if outcome == "answered":
            self._last_duration = time.monotonic() - started_at
            if answers != [f"Answer {seed}."]:
                fault = "wrong answer"
            elif not self.service.ledger[seed]:
                fault = "lost effect"
        with self._lock:
            self.outcomes[outcome] += 1
            self.faults.update(filter(None, [fault]))
            # A run that ended before it could be cancelled passes the cancellation on.
            self._cancellation_credit += 10 * (should_cancel and outcome != "cancelled")

    async def _get_output(self, seed, prompt):
        if seed % 2:
            return (await self.service.agent.arun(prompt)).output
        async with aclosing(self.service.agent.astream(prompt)) as events:
            return [event async for event in events][-1].result.output

    async def _run_async_worker(self):
        for seed, prompt, should_cancel in self._generate_runs():
            with self._check_run(seed, should_cancel) as answers:
                run = asyncio.create_task(self._get_output(seed, prompt))
                await asyncio.wait(
                    [run], timeout=random.random() * self._last_duration if should_cancel else None
                )
                cancelled = run.cancel()
                await asyncio.wait([run])
                if not (cancelled and run.cancelled()):
                    answers.append(run.result())

    def _run_thread_worker(self):
        agent = self.service.agent
        for seed, prompt, should_cancel in self._generate_runs():
            with self._check_run(seed, should_cancel) as answers:
                if seed % 2 and not should_cancel:
                    answers.append(agent.run(prompt).output)
                    continue
                with closing(agent.stream(prompt)) as events:
                    consumed = islice(events, random.randint(1, 3) if should_cancel else None)
                    answers += [event.result.output for event in consumed if event.type == "done"]

    def run_in_tasks(self, concurrency):
        async def main():
            await asyncio.gather(*(self._run_async_worker() for _ in range(concurrency)))

        return self._monitor_resources(lambda: asyncio.run(main()), concurrency, retained_files=0)

    def run_in_threads(self, concurrency):
        def main():
            with ThreadPoolExecutor(concurrency) as pool:
                for thread in [pool.submit(self._run_thread_worker) for _ in range(concurrency)]:
                    thread.result()

        return self._monitor_resources(
            main, concurrency, retained_files=FILES_PER_THREAD * concurrency
        )

    def _monitor_resources(self, work, concurrency, retained_files):
        """Call `work`, and return a `PhaseResult`. `retained_files` may stay open."""
        _, initial_threads, initial_files = measure_resources()
        threads = initial_threads + self.service.journal_resource_count
        files = initial_files + self.service.journal_resource_count
        work()
        gc.collect()
        deadline = time.monotonic() + 5
        while measure_resources()[1] > threads and time.monotonic() < deadline:
            time.sleep(0.05)
        _, threads_left, files_left = measure_resources()
        # The first third is for pools and the allocator to fill.
        third = len(self.samples) // 3
        early, late = (
            [max(column) for column in zip(*samples, strict=True)]
            for samples in (self.samples[: third + 1], self.samples[-third - 1 :])
        )
        has_grown = {
            "memory": late[0] > early[0] * 1.05 + 3,
            "threads": threads_left > threads or late[1] > threads + 2 * concurrency,
            "open files": files_left > files + retained_files
            or late[2] > files + retained_files + 2 * concurrency,
        }
        self.faults.update(f"growth in {name}" for name, detected in has_grown.items() if detected)
        added = threads_left - initial_threads, files_left - initial_files
        return PhaseResult(self.outcomes, self.faults, (early[0], late[0]), *added)


def run_across_fork(service, seeds, concurrency, limit):
    """Fork while the parent's threads are in mid-run, and continue in every process."""
    context = multiprocessing.get_context("fork")
    runs_per_process = len(seeds) // (CHILD_COUNT + 1)
    parent = Phase(service, seeds[CHILD_COUNT * runs_per_process :])

    def run_child(number, pipe):
        signal.alarm(limit)
        phase = Phase(service, seeds[number * runs_per_process : (number + 1) * runs_per_process])
        pipe.send(
            phase.run_in_threads(THREAD_COUNT)
            if number % 2
            else phase.run_in_tasks(concurrency // CHILD_COUNT)
        )

    receivers = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(parent.run_in_threads, THREAD_COUNT)
        while not parent.outcomes and not running.done():
            time.sleep(0.01)
        for number in range(CHILD_COUNT):
            receiver, sender = context.Pipe(duplex=False)
            context.Process(target=run_child, args=(number, sender), daemon=True).start()
            sender.close()
            receivers.append(receiver)
        results = [*(receiver.recv() for receiver in receivers), running.result()]
    outcomes, faults, megabytes, added_threads, added_files = zip(*results, strict=True)
    return PhaseResult(
        sum(outcomes, Counter()),
        sum(faults, Counter()),
        max(megabytes, key=lambda pair: pair[1] - pair[0]),
        max(added_threads),
        max(added_files),
    )


def run_phases(url, journal, run_count, options):
    """Return the result of each phase by its label."""
    service = PaymentService(url, 3 * run_count, journal)
    concurrency = max(run_count // RUNS_PER_TASK, CHILD_COUNT)
    tasks, threads, forks = (range(n * run_count, (n + 1) * run_count) for n in range(3))
    results = {
        f"{concurrency:,} tasks": Phase(service, tasks).run_in_tasks(concurrency),
        f"{THREAD_COUNT} threads": Phase(service, threads).run_in_threads(THREAD_COUNT),
        f"{CHILD_COUNT} forks": run_across_fork(service, forks, concurrency, options.limit),
    }
    for result, seeds in zip(results.values(), (tasks, threads, forks), strict=True):
        result.faults.update("repeated effect" for seed in seeds if service.ledger[seed] > 1)
    return results


def format_row(result):
    counts = [result.outcomes[name] for name in ("answered", "cancelled", "typed error")]
    return [
        *(f"{count:,}" for count in (result.outcomes.total(), *counts)),
        " → ".join(map(format_number, result.megabytes)),
        f"{result.added_threads:+}",
        f"{result.added_files:+}",
    ]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20_000, help="in each phase with no journal")
    parser.add_argument("--journal-runs", type=int, default=4000, help="in each other phase")
    parser.add_argument("--postgres", metavar="URL", help="a disposable database to use too")
    parser.add_argument("--limit", type=int, default=1800, help="the timeout in seconds")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    return parser.parse_args()


def main():
    options = parse_options()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(options.limit)
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    rows, faults = [], []
    with (
        start_server("--failure-rate", 0.1) as (url, request_counts),
        TemporaryDirectory() as directory,
    ):
        journals = {"None": None, "SQLite": Path(directory, "runs.db")}
        journals |= {"PostgreSQL": options.postgres} if options.postgres else {}
        for name, journal in journals.items():
            run_count = options.journal_runs if journal else options.runs
            for label, result in run_phases(url, journal, run_count, options).items():
                rows.append([name, label, *format_row(result)])
                faults += [f"{name}, {label}: {dict(result.faults)}"] if result.faults else []
    header = ["Journal", "Phase", "Runs", "Answered", "Cancelled", "Typed errors", "Memory (MB)"]
    failures = ", ".join(f"{request_counts[fault]:,} {fault}" for fault in FAULTS)
    text = format_table([*header, "Threads left", "Files left"], rows)
    text += f"\n\nFailures among {request_counts.total():,} requests: {failures}. "
    text += f"Faults: {'; '.join(faults) or 'none'}.\n{describe_machine()}"
    publish_section("soak", text, options.write)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
