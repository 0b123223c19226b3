"""The CPU time of a step, a chunk or a list item, through each of an agent's methods."""

import os
import socket
import sys
from contextlib import redirect_stderr
from copy import replace
from functools import partial
from pathlib import Path

from contestants.with_ferrule import Runner
from feature_cases.fixtures import MODES, Case, create_model, get_result, measure_mean_time
from harness import workloads
from harness.functions import TEN_FUNCTIONS
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel

from ferrule import Agent, Hooks
from ferrule.mcp import MCPServer
from ferrule.trace.otel import Spans

FERRULE = Path(sys.executable).with_name("ferrule")


class Line(BaseModel):
    item: str
    count: int
    price: float


class Invoice(BaseModel):
    number: int
    lines: list[Line]


class SyncHooks(Hooks):
    def before_model_request(self, request, context):
        return replace(request, params={"temperature": 0})

    def after_model_response(self, message, context):
        return None

    def before_tool_call(self, call, context):
        return None

    def after_tool_call(self, call, result, context):
        return replace(result, text=f"{result.text} Checked.")


class AsyncHooks(SyncHooks):
    async def before_model_request(self, request, context):
        return super().before_model_request(request, context)

    async def after_model_response(self, message, context):
        return None

    async def before_tool_call(self, call, context):
        return None

    async def after_tool_call(self, call, result, context):
        return super().after_tool_call(call, result, context)


def measure_per_unit(runner, kind, mode, size):
    """Return the CPU seconds of a step or a chunk."""
    return measure_mean_time(lambda: workloads.run_jobs(getattr(runner, mode), kind, size)) / size


def measure_added_time(runner, plain_runner, mode, size):
    seconds = measure_per_unit(runner, "add", mode, size)
    return seconds - measure_per_unit(plain_runner, "add", mode, size)


def measure_per_list_item(agent, mode, size):
    def extract_invoice():
        assert len(get_result(agent, mode, f"job invoice {size} 7").output.lines) == size

    return measure_mean_time(extract_invoice) / size


def create_unreachable_model(stack):
    """Return a model at a loopback port that is bound, but refuses connections."""
    reserved = stack.enter_context(socket.socket())
    reserved.bind(("127.0.0.1", 0))
    return create_model(f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", max_retries=0)


def generate_run_cases(fixtures):
    url, stack = fixtures.url, fixtures.stack
    create_runner = partial(Runner, url, TEN_FUNCTIONS)
    stack.enter_context(redirect_stderr(stack.enter_context(open(os.devnull, "w"))))  # noqa: SIM115
    chunk_runners = {
        "Chat Completions": create_runner(),
        "Responses": create_runner(model=create_model(url, protocol="responses")),
        "Anthropic Messages": create_runner(model=create_model(url, "anthropic:test")),
        "DashScope": create_runner(model=create_model(url, "dashscope-native:test")),
        "ReAct dialect": create_runner(model=create_model(url, "openai:react"), dialect="react"),
        "JSON dialect": create_runner(model=create_model(url, "openai:json"), dialect="json"),
        "HTTPS": create_runner(model=create_model(fixtures.https_url)),
        "`verbose=True`": create_runner(verbose=True),
    }
    mcp_server = MCPServer(str(FERRULE), ["mcp", str(fixtures.directory / "served.py")])
    fallback_model = create_unreachable_model(stack).with_fallbacks([create_model(url)])
    step_runners = chunk_runners | {
        "Read-only tools": create_runner(read_only=True),
        "Four sync hooks": create_runner(hooks=[SyncHooks()]),
        "Four async hooks": create_runner(hooks=[AsyncHooks()]),
        "Fallback from an unreachable model": create_runner(model=fallback_model),
        "OpenTelemetry, with no exporter": create_runner(on_event=Spans(TracerProvider())),
        "Tool search": create_runner(tool_search=True),
        "MCP over stdio": Runner(url, [stack.enter_context(mcp_server)]),
    }
    for label, runner in step_runners.items():
        yield Case(f"{label}: a step", 20, partial(measure_per_unit, runner, "add"))
    specialist = Agent(
        create_model(url), TEN_FUNCTIONS, name="specialist", description="Knows the answer."
    )
    for label, runner, kind in (
        ("A step and a sub-agent's step", Runner(url, [specialist]), "delegate"),
        ("8,000-token window, 2 KB results: a step", create_runner(context_window=8000), "window"),
    ):
        yield Case(label, 20, partial(measure_per_unit, runner, kind))
    for name, journal in fixtures.journals.items():
        for label, read_only in ("with effects", False), ("read-only", True):
            runners = create_runner(read_only, journal=journal), create_runner(read_only)
            measure = partial(measure_added_time, *runners)
            yield Case(f"{name} journal, {label}: added to a step", 2, measure)
    extractor = Agent(create_model(url), output_type=Invoice)
    measure = partial(measure_per_list_item, extractor)
    yield Case("Structured output, partial in streams: a list item", 100, measure)
    for label, runner in chunk_runners.items():
        yield Case(f"{label}: a chunk", 500, partial(measure_per_unit, runner, "burst"), MODES[2:])
