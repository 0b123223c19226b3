"""Write runs to a journal directly, without an agent."""

import time
from contextlib import contextmanager

from ferrule import Message
from ferrule.events import ModelResponded, RunEnded, RunStarted


@contextmanager
def hold_lease(journal, run_id, conversation=""):
    lease = journal.acquire_run(run_id, conversation)
    try:
        yield lease
    finally:
        lease.release()


def create_start_event(run_id, question="Hello", **fields):
    return RunStarted("test", [Message("user", question)], run_id=run_id, at=time.time(), **fields)


def store_run(journal, run_id, question="Hello", status="done", pending=(), **fields):
    """Store a run and return its events. A run with `status=None` has no end event."""
    events = [
        create_start_event(run_id, question, **fields),
        ModelResponded(1, Message("assistant", f"Answer to {question}")),
    ]
    if status:
        events.append(RunEnded(status, pending=list(pending)))
    with hold_lease(journal, run_id, fields.get("conversation", "")) as lease:
        lease.append(events[:1])
        lease.append(events[1:])
    return events
