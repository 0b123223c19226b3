"""An agent that pays invoices, and a program that runs it so that tests can kill it.

    python bank.py DIRECTORY JOURNAL [--kill-at N] [--approve ID]

Each effect is a line in DIRECTORY/ledger, and each model request a line in DIRECTORY/requests.
The tools' names and parameters are stored in tests/journal/version-1.db.
"""

import argparse
import os
import signal
import sys
from itertools import count
from pathlib import Path

from ferrule import Agent, Paused, RunBusyError, tool
from ferrule.journal.lease import SQLRunLease
from ferrule.testing import ScriptedModel, call

RESPONSES = [
    [call("balance"), call("pay", invoice=1), call("pay", invoice=2)],
    [call("label", text="paid"), call("clerk", task="Pay invoice 3")],
    call("pay", invoice=4),
    "All paid.",
]


def append_line(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


def create_agent(directory, journal, requires_approval=False, after_effect=lambda: None):
    def create_model(name, responses):
        def get_response(request):
            step = sum(message.role == "assistant" for message in request.messages)
            append_line(directory / "requests", f"{name} {step}")
            return responses[step]

        return ScriptedModel(*[get_response] * 20)

    @tool(read_only=True)
    def balance():
        return 100

    @tool(approval=lambda invoice: requires_approval and invoice == 1)
    def pay(invoice: int):
        append_line(directory / "ledger", invoice)
        after_effect()
        return {"paid": invoice}

    @tool(idempotent=True)
    def label(text: str):
        (directory / "label").write_text(text)
        after_effect()

    clerk_model = create_model("clerk", [call("pay", invoice=3), "Paid."])
    clerk = Agent(clerk_model, [pay], name="clerk", description="Pays invoices.")
    return Agent(create_model("desk", RESPONSES), [balance, pay, label, clerk], journal=journal)


def finish_run(directory, journal):
    """Resolve an unknown outcome from the ledger. Return the result and the pause count."""
    agent = create_agent(directory, journal)
    try:
        return agent.run("Pay all", run_id="job"), 0
    except Paused as pause:
        (pending,) = pause.calls
    assert pending.reason == "unknown_outcome"
    if str(pending.args["invoice"]) in read_lines(directory / "ledger"):
        return agent.resume("job", results={pending.id: "paid"}), 1
    return agent.resume("job", approve=[pending.id]), 1


def release_processes(processes):
    """Wait until all print "ready", let them continue together, and return their outputs."""
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    return [process.communicate()[0] for process in processes]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("journal")
    parser.add_argument("--kill-at", help="a kill point's index, or 'effect' for the first effect")
    parser.add_argument("--approve")
    options = parser.parse_args()
    indexes = count()
    append = SQLRunLease.append

    def pass_kill_point(name=""):
        if options.kill_at in (str(next(indexes)), name):
            os.kill(os.getpid(), signal.SIGKILL)

    def append_between_kill_points(lease, events):
        pass_kill_point()
        append(lease, events)
        pass_kill_point()

    SQLRunLease.append = append_between_kill_points
    agent = create_agent(
        options.directory, options.journal, bool(options.approve), lambda: pass_kill_point("effect")
    )
    print("ready", flush=True)
    sys.stdin.readline()
    try:
        if options.approve:
            print(agent.resume("job", approve=[options.approve]).output)
        else:
            print(agent.run("Pay all", run_id="job").output)
    except RunBusyError:
        print("busy")


if __name__ == "__main__":
    main()
