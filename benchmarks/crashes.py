"""Kill a journaled run with SIGKILL at random times, and finish it in another process.

Exits with an error if an effect is repeated or lost, or if a journal does not open.
"""

import argparse
import multiprocessing
import random
import signal
import sqlite3
import sys
import time
import uuid
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness.functions import add
from harness.report import format_table, publish_section
from harness.server import start_server

from ferrule import Agent, Model, Paused

PAYMENT_COUNT = 5
QUESTION = f"job pay {PAYMENT_COUNT + 1} 7"
OUTCOMES = ("Resumed with no pause", "Paused, and had been paid", "Paused, and had not been paid")
NO_KILL_DELAY_SECONDS = 60


class CrashTrial:
    """One run, whose payments are lines in a ledger file."""

    def __init__(self, model_url, directory, postgres_url):
        self.journal = postgres_url or Path(directory, "runs.db")
        self.run_id = uuid.uuid4().hex
        self.ledger = Path(directory, "ledger")
        self.ledger.touch()
        self.model = Model("openai:test", base_url=model_url, api_key="none")

    def pay(self, a: int, b: int) -> str:
        """Pay instalment b of invoice a."""
        time.sleep(0.0005)
        with self.ledger.open("a") as file:
            file.write(f"{b}\n")
        time.sleep(0.0005)
        return add(a, b)

    def read_payments(self):
        return [*map(int, self.ledger.read_text().split())]

    def create_agent(self):
        return Agent(self.model, [self.pay], journal=self.journal)

    def run_and_kill(self, delay_seconds):
        """Run in a child process. Return its duration, or None if it was killed first."""

        def run_agent():
            agent = self.create_agent()
            agent.journal.list_runs(limit=0)  # Connecting to a server would dominate the run.
            start_time = time.monotonic()
            sender.send(None)
            agent.run(QUESTION, run_id=self.run_id)
            sender.send(time.monotonic() - start_time)

        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=run_agent)
        process.start()
        with receiver, sender:
            if not receiver.poll(NO_KILL_DELAY_SECONDS):
                sys.exit("The run did not start.")
            receiver.recv()
            process.join(delay_seconds)
            process.kill()
            process.join()
            if process.exitcode not in (0, -signal.SIGKILL):
                sys.exit(f"The run failed with exit code {process.exitcode}.")
            return receiver.recv() if receiver.poll() else None

    def finish_run(self):
        """Resume, resolving an unknown outcome from the ledger. Return one of `OUTCOMES`."""
        agent, outcome = self.create_agent(), OUTCOMES[0]
        try:
            result = agent.run(QUESTION, run_id=self.run_id)
        except Paused as pause:
            (call,) = pause.calls
            if call.args["b"] in self.read_payments():
                outcome, decision = OUTCOMES[1], {"results": {call.id: add(**call.args)}}
            else:
                outcome, decision = OUTCOMES[2], {"approve": [call.id]}
            result = agent.resume(self.run_id, **decision)
        payments = self.read_payments()
        if (result.output, payments) != ("Answer 7.", [*range(1, PAYMENT_COUNT + 1)]):
            sys.exit(f"{outcome}: output {result.output!r}, payments {payments}.")
        if isinstance(self.journal, Path):
            with closing(sqlite3.connect(self.journal)) as connection:
                if (rows := connection.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                    sys.exit(f"{outcome}: the integrity check reported {rows}.")
        return outcome


def run_trials(kill_count, postgres_url):
    """Return the kills by outcome and payment count, and how many more came after the run."""
    kills, durations = Counter(), []
    with start_server() as (model_url, _):
        for index in range(10 * kill_count):
            # Two trials in ten are not killed, to measure a run's duration.
            is_calibration = index % 10 < 2
            with TemporaryDirectory() as directory:
                trial = CrashTrial(model_url, directory, postgres_url)
                seconds = trial.run_and_kill(
                    NO_KILL_DELAY_SECONDS
                    if is_calibration
                    else random.uniform(0, 1.1 * median(durations[-5:]))
                )
                payment_count = len(trial.read_payments())
                outcome = trial.finish_run()
            if seconds is None:
                kills[outcome, payment_count] += 1
            elif is_calibration:
                durations.append(seconds)
            if kills.total() == kill_count:
                return kills, index + 1 - len(durations) - kill_count
    sys.exit(f"Only {kills.total()} kills fell inside a run.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--postgres", metavar="URL", help="a disposable database to use instead")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    kills, late_count = run_trials(options.kills, options.postgres)
    columns = range(PAYMENT_COUNT + 1)
    rows = [[outcome, *(kills[outcome, count] for count in columns)] for outcome in OUTCOMES]
    text = format_table(["Payments made before the kill", *columns], rows)
    text += (
        f"\n\n{kills.total()} kills fell inside a run; {late_count} more came too late and are not "
        "counted.\nNo effect was repeated or lost"
    )
    text += "." if options.postgres else ", and every file passed SQLite's integrity check."
    publish_section("crashes-postgres" if options.postgres else "crashes", text, options.write)


if __name__ == "__main__":
    main()
