"""One script against one turn of parallel calls, over records of 2 KB. Linux only."""

import time
from functools import partial
from pathlib import Path

from feature_cases.fixtures import Case, create_model, get_result, measure_mean_time
from harness.functions import add
from harness.workloads import convert_to_async

from ferrule import Agent, tool

RECORD_COUNT = 50


def get_record(a: int, b: int) -> dict[str, str | int]:
    """Return record b of account a."""
    return {"summary": add(a, b), "amount": b, "notes": "Washers are in aisle nine. " * 74}


def get_cpu_seconds():
    """Return the CPU time of this process and its sandbox workers."""
    process_ids = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    return time.process_time() + 1e-9 * sum(
        int(path.read_text().split()[0])
        for directory in map(Path("/proc").joinpath, process_ids.split())
        if (directory / "comm").read_text().startswith("monty")
        for path in directory.glob("task/*/schedstat")
    )


def sum_records(agent, kind, mode, record_count):
    result = get_result(agent, mode, f"job {kind} {record_count} 7")
    assert result.output == "Answer 7."
    assert sum(event.type == "tool_result" for event in result.events) >= record_count
    return result


def measure_per_call(agents, kind, mode, record_count):
    """Return the CPU seconds that each call after the first adds to a run."""
    agent = agents[mode.startswith("a")]
    few, many = (
        measure_mean_time(partial(sum_records, agent, kind, mode, count), get_cpu_seconds)
        for count in (1, record_count)
    )
    return (many - few) / (record_count - 1)


def create_agents(url, kind):
    """Return an agent with a sync tool, and one with an async tool."""
    return [
        Agent(create_model(url), [tool(function, read_only=True)], code_mode=kind == "script")
        for function in (get_record, convert_to_async(get_record))
    ]


def generate_code_mode_cases(fixtures):
    for label, kind, size in (
        ("One turn of parallel calls: a call", "parallel", RECORD_COUNT // 2),
        ("Code mode, with the sandbox's CPU: an inner call", "script", RECORD_COUNT),
    ):
        yield Case(label, size, partial(measure_per_call, create_agents(fixtures.url, kind), kind))


def compare_input_tokens(url):
    parallel_count, script_count = (
        sum_records(create_agents(url, kind)[0], kind, "run", RECORD_COUNT).usage.input_tokens
        for kind in ("parallel", "script")
    )
    return (
        f"Summing {RECORD_COUNT} records of 2 KB takes {parallel_count:,} input tokens as one turn "
        f"of parallel calls, and {script_count:,} as one script: "
        f"{parallel_count / script_count:.1f} times fewer."
    )
