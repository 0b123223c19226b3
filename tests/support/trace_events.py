"""Event sequences that the console, HTML and OpenTelemetry tests share."""

from decimal import Decimal

from ferrule import File, Message, ToolCall, Usage
from ferrule.events import (
    CallResult,
    CallRevised,
    CallStarted,
    ModelRequested,
    ModelResponded,
    Note,
    RunEnded,
    RunStarted,
    ToolCallRequested,
    ToolProgress,
)


def create_step(*calls, model="openai:main", **fields):
    message = Message("assistant", "", list(calls), usage=Usage(10, 5))
    return [
        ModelRequested(1, "openai:main", [], **fields),
        ModelResponded(1, message, model=model, **fields),
        *(ToolCallRequested(call.id, call.name, call.args, **fields) for call in calls),
    ]


def create_interleaved_events():
    """Two sub-agents and a script run concurrently. Their inner calls all have the id `1`."""
    east, west = {"path": ("e",), "agent": "east"}, {"path": ("w",), "agent": "west"}
    calls = ToolCall("east", {}, "e"), ToolCall("west", {}, "w"), ToolCall("run_python", {}, "s")
    return [
        RunStarted("openai:main", []),
        *create_step(*calls),
        RunStarted("openai:main", [], **east),
        RunStarted("openai:main", [], **west),
        Note("east note", **east),
        *create_step(ToolCall("west_stock", {}, "1"), **west),
        *create_step(ToolCall("east_stock", {}, "1"), **east),
        CallStarted("1", path=("s",)),
        CallResult("1", "west_stock", {}, "2", **west),
        CallResult("1", "refund", {"order": 7}, "sent", path=("s",)),
        CallResult("1", "east_stock", {}, "1", **east),
        RunEnded("done", **east),
        RunEnded("done", **west),
        *(CallResult(call.id, call.name, {}, "ok") for call in calls),
        RunEnded("done"),
    ]


def create_detailed_events():
    """A fallback model requests a call that is revised, reports progress and times out."""
    files = (File(b"%PDF-1.7", name="receipt.pdf"),)
    return [
        RunStarted("openai:main", []),
        *create_step(ToolCall("pay", {"amount": 5}, "1"), model="deepseek:backup"),
        CallRevised("1", "pay", {"amount": 3}, "approver"),
        CallStarted("1"),
        ToolProgress("1", "pay", "1 of 2"),
        CallResult(
            "1", "pay", {"amount": 3}, "timed out", is_error=True, files=files, unknown_outcome=True
        ),
        RunEnded("done"),
    ]


def patch_cost(monkeypatch):
    """Make each token cost $0.0001, and return a list that records each read of `Usage.cost`."""
    reads = []

    def get_cost(usage):
        reads.append(usage)
        return Decimal("0.0001") * usage.total_tokens

    monkeypatch.setattr(Usage, "cost", property(get_cost))
    return reads
