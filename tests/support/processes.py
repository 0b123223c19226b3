"""Run a function in a child process that it may kill.

The child is forked from a server that has only imported Ferrule: a fork of the test process would
inherit the sandbox's threads, and a new interpreter would take a second to start.
"""

import multiprocessing
import os
import signal
from itertools import count

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["ferrule.agent", "ferrule.testing", "psycopg", "pydantic_monty"])


def run_in_process(function, *args):
    """Return the exit code of a process that calls `function`."""
    process = _context.Process(target=function, args=args, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode


def create_killer(event_count):
    """Return an observer that kills its process at the event numbered `event_count`."""
    numbers = count(1)
    return lambda event: next(numbers) == event_count and os.kill(os.getpid(), signal.SIGKILL)
