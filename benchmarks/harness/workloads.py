"""The timed workloads, which run in one contestant's environment.

    python -m harness.workloads CONTESTANT URL

Each line of standard input names a workload as JSON, and gets one measurement on standard output.
"""

import asyncio
import gc
import importlib
import inspect
import io
import json
import signal
import sys
import time
from functools import cache, wraps
from itertools import count

from harness import functions

TIMEOUT_SECONDS = 20
SAMPLE_SECONDS = 0.15
seeds = count(1000)
async_runner = asyncio.Runner()


def convert_to_async(function):
    """Return the function as an async program would have written it."""

    @wraps(function)
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    @wraps(function)
    async def sleep_and_call(a, b, seconds):
        await asyncio.sleep(seconds)
        return function(a, b, 0)

    wrapper = sleep_and_call if function.__name__ == "wait" else wrapper
    wrapper.__signature__ = inspect.signature(function)
    del wrapper.__wrapped__
    return wrapper


def run_jobs(method, kind, size, concurrency=1):
    """Run one job, or many concurrently, and check the answers."""
    batch = [next(seeds) for _ in range(concurrency)]
    answers = [method(f"job {kind} {size} {seed}") for seed in batch]
    if inspect.isawaitable(answers[0]):
        answers = async_runner.run(_gather_results(answers))
    prefix = "word " * (size - 1) if kind in ("burst", "paced") else ""
    for seed, answer in zip(batch, answers, strict=True):
        if answer != f"{prefix}Answer {seed}.":
            raise AssertionError(f"job {kind} {size} {seed} returned {answer!r:.300}")


async def _gather_results(answers):
    return await asyncio.gather(*answers)


def measure_mean_time(function, clock=time.process_time, sample_seconds=SAMPLE_SECONDS):
    """Repeat `function` for `sample_seconds`, and return its mean time."""
    gc.collect()
    run_count, deadline, started_at = 0, time.monotonic() + sample_seconds, clock()
    while not run_count or time.monotonic() < deadline:
        function()
        run_count += 1
    return (clock() - started_at) / run_count


def measure_tool_definition(contestant):
    """Return the CPU seconds to define one tool. No function or docstring is repeated."""
    if not hasattr(contestant, "define_tool"):
        return None
    unique_functions = [
        function for _ in range(11) for function in importlib.reload(functions).TEN_FUNCTIONS
    ]
    for function in unique_functions:
        function.__doc__ = function.__doc__.replace(".", f" ({next(seeds)}).")
    for function in unique_functions[:10]:
        contestant.define_tool(function)
    gc.collect()
    started_at = time.process_time()
    schemas = [contestant.define_tool(function) for function in unique_functions[10:]]
    seconds = time.process_time() - started_at
    assert "Topics to file it under" in json.dumps(schemas[-1])
    return seconds / len(schemas)


@cache
def get_warm_method(contestant, url, mode, kind, sync_tools):
    if not hasattr(contestant.Runner, mode):
        return None
    tools = functions.TEN_FUNCTIONS
    if mode.startswith("a") and not sync_tools:
        tools = [*map(convert_to_async, tools)]
    method = getattr(contestant.Runner(url, tools, read_only=kind == "wait"), mode)
    run_jobs(method, "add", 3)
    return method


def measure_workload(contestant, url, kind, mode="run", size=1, concurrency=1, sync_tools=False):
    """Return seconds for the whole workload, or None if the contestant has no such mode."""
    if kind == "define":
        return measure_tool_definition(contestant)
    if method := get_warm_method(contestant, url, mode, kind, sync_tools):
        clock = time.perf_counter if kind == "wait" else time.process_time
        return measure_mean_time(lambda: run_jobs(method, kind, size, concurrency), clock)


if __name__ == "__main__":
    output, sys.stdout = sys.stdout, io.StringIO()  # Some peers print as they stream.
    contestant = importlib.import_module(f"contestants.with_{sys.argv[1]}")
    for line in sys.stdin:
        signal.alarm(TIMEOUT_SECONDS)
        seconds = measure_workload(contestant, sys.argv[2], **json.loads(line))
        signal.alarm(0)
        print(json.dumps(seconds), file=output, flush=True)
    async_runner.close()
