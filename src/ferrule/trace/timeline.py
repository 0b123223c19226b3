"""Arrange the events of a run as a tree of rows on a time axis."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any, Literal

from msgspec import Struct

from ferrule.events import (
    Approved,
    CallResult,
    CallRevised,
    CallStarted,
    Event,
    ModelResponded,
    Note,
    Retry,
    RunEnded,
    RunResumed,
    RunStarted,
    ToolProgress,
)
from ferrule.media import Image
from ferrule.messages import ToolCall, Usage
from ferrule.trace.plain import (
    format_call,
    format_duration,
    format_file,
    format_line,
    format_pending_call,
)

type RowKind = Literal["model", "tool", "agent", "note", "wait"]


class TimelineRow(Struct):
    """An interval or an instant. `title` and `summary` are truncated; `details` are not."""

    kind: RowKind
    title: str
    summary: str
    start: float
    end: float
    depth: int
    status: Literal["", "failed", "unknown"] = ""
    details: dict[str, str] = {}
    images: tuple[Image, ...] = ()
    progress: list[str] = []
    children: list[TimelineRow] = []


class Timeline:
    """The rows of one run. Rows of a sub-agent or script directly follow the row of its call."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.started: RunStarted | None = None
        self.status = "unfinished"
        self.error = ""
        self.usage = Usage()
        self._root_rows: list[TimelineRow] = []
        self._calls: dict[tuple[str, ...], ToolCall] = {}
        self._models: dict[tuple[str, ...], str] = {}
        self._open_rows: dict[tuple[str, ...], TimelineRow] = {}
        self._latest_time = 0.0
        self._answer_candidates: list[str] = []
        for event in events:
            self._add_event(event)
            self._latest_time = max(self._latest_time, event.at)
        self.rows = list(_flatten_rows(self._root_rows))
        # Events do not record which of several tools has `return_direct`.
        self.answer = self._answer_candidates[0] if len(self._answer_candidates) == 1 else ""

    def _add_event(self, event: Event) -> None:
        if isinstance(event, RunStarted | RunResumed):
            self._models[event.path] = event.model
        match event:
            case RunStarted() | RunResumed() if event.path:
                row = self._open_call_row(event.path, event.at)
                row.kind, row.details["Model"] = "agent", event.model
            case RunStarted():
                self.started = event
            case RunResumed():
                self._add_resume(event)
            case ModelResponded():
                self._add_response(event)
            case CallRevised():
                self._calls[*event.path, event.id] = ToolCall(event.name, event.args)
                call_text = format_call(event.name, event.args)
                row = self._add_row(event, "note", f"revised by {event.by}", call_text)
                row.details["Arguments"] = _format_json(event.args)
            case CallStarted():
                self._open_call_row((*event.path, event.id), event.at)
            case ToolProgress():
                self._open_call_row((*event.path, event.id), event.at).progress.append(event.text)
            case CallResult():
                self._add_result(event)
            case Note(text=text) | Retry(reason=text):
                title = "repair" if isinstance(event, Note) else "retry"
                self._add_row(event, "note", title, text).details["Reason"] = text
            case Approved():
                call = self._calls.get((*event.path, event.id))
                self._add_row(event, "note", "approved", call.name if call else event.id)
            case RunEnded():
                self._add_end(event)

    def _add_row(self, event: Event, kind: RowKind, title: str, summary: str) -> TimelineRow:
        row = TimelineRow(kind, title, format_line(summary), event.at, event.at, len(event.path))
        self._get_child_rows(event.path, event.at).append(row)
        return row

    def _get_child_rows(self, path: tuple[str, ...], time: float) -> list[TimelineRow]:
        return self._open_call_row(path, time).children if path else self._root_rows

    def _open_call_row(self, path: tuple[str, ...], time: float) -> TimelineRow:
        """Return the row of the call at `path`. Create it, and its ancestors, if necessary."""
        if path not in self._open_rows:
            row = TimelineRow("tool", "", "no result recorded", time, time, len(path) - 1)
            call = self._calls.get(path) or ToolCall(path[-1], {})
            _set_call(row, call.name, call.args)
            self._get_child_rows(path[:-1], time).append(row)
            self._open_rows[path] = row
        return self._open_rows[path]

    def _add_response(self, event: ModelResponded) -> None:
        message, usage = event.message, event.message.usage
        self._calls |= {(*event.path, call.id): call for call in message.tool_calls}
        self.usage += usage
        names = ", ".join(call.name for call in message.tool_calls)
        title = f"step {event.step}"
        if event.model not in ("", self._models.get(event.path)):
            title += f" ({format_line(event.model, 100)})"
        summary = message.content or message.reasoning or f"calls {names}"
        row = self._add_row(event, "model", title, summary)
        row.start -= event.seconds
        row.details = {
            "Model": event.model,
            "Reasoning": message.reasoning,
            "Response": message.content,
            "Calls": "\n".join(format_call(call.name, call.args) for call in message.tool_calls),
        }
        if usage.total_tokens:
            row.details["Tokens"] = (
                f"{usage.input_tokens:,} in ({usage.cached_tokens:,} cached), "
                f"{usage.output_tokens:,} out"
            )
        if not event.path:
            self._answer_candidates = [] if names else [message.content]

    def _add_result(self, event: CallResult) -> None:
        path, start = (*event.path, event.id), event.at - event.seconds
        row = self._open_call_row(path, start)
        del self._open_rows[path]
        _set_call(row, event.name, event.args)
        row.start, row.end = min(start, row.start) if row.children else start, event.at
        row.summary, row.images = format_line(event.text), event.images
        label = "Result"
        if event.unknown_outcome:
            row.status, label = "unknown", "Unknown outcome"
        elif event.is_error:
            row.status, label = "failed", "Error"
        row.details[label] = event.text
        row.details["Files"] = "\n".join(map(format_file, event.files))
        if not (event.path or event.is_error):
            # A run can end with a direct result, or with the output tool, which does not run.
            self._answer_candidates.append(event.text if event.ran else _format_json(event.args))

    def _add_end(self, event: RunEnded) -> None:
        if event.path:
            if row := self._open_rows.get(event.path):
                row.end, row.summary = event.at, event.status
            return
        self.status = event.status
        self.error = f"{event.error_type}: {event.error}" if event.error_type else ""
        for row in self._open_rows.values():
            row.end = event.at
        self._open_rows.clear()
        if event.status != "done":
            reason = self.error or "\n".join(
                f"{format_pending_call(call)} (id {call.id})" for call in event.pending
            )
            row = self._add_row(event, "wait", event.status, reason)
            row.status, row.details["Reason"] = "failed" if self.error else "", reason

    def _add_resume(self, event: RunResumed) -> None:
        if self.status == "unfinished":
            row = self._add_row(event, "wait", "interrupted", "the process stopped")
            row.start = self._latest_time
        wait_row = self._root_rows[-1]
        wait_row.end = event.at
        duration = format_duration(wait_row.end - wait_row.start)
        self._add_row(event, "note", "resumed", f"after {duration}")
        self.status, self.error = "unfinished", ""
        self._open_rows.clear()

    def merge_intervals(self, *kinds: RowKind) -> list[tuple[float, float]]:
        """Return the union of the intervals of all rows of the given `kinds`, in order."""
        merged: list[tuple[float, float]] = []
        for start, end in sorted((row.start, row.end) for row in self.rows if row.kind in kinds):
            if merged and start <= merged[-1][1]:
                previous_start, previous_end = merged.pop()
                start, end = previous_start, max(previous_end, end)
            merged.append((start, end))
        return merged

    def create_scale(self) -> Callable[[float], float]:
        """Return a function that maps a time to the range 0 to 1 and compresses idle intervals."""
        active_times = [time for pair in self.merge_intervals("model", "tool") for time in pair]
        endpoints = [time for row in self.rows for time in (row.start, row.end)] or [0.0]
        times = [min(endpoints), *active_times, max(endpoints)]
        # Even indexes are idle intervals, and odd indexes are active intervals.
        lengths = [end - start for start, end in pairwise(times)]
        active_seconds = sum(lengths[1::2]) or 1e-6
        long_gap_count = sum(gap > active_seconds / 12 for gap in lengths[::2])
        max_gap = active_seconds / 3 / max(long_gap_count, 4)
        lengths[::2] = [min(gap, max_gap) for gap in lengths[::2]]
        offsets = [0.0, *accumulate(lengths)]

        def get_position(time: float) -> float:
            index = min(bisect_right(times, time), len(lengths)) - 1
            fraction = (time - times[index]) / (times[index + 1] - times[index] or 1)
            return (offsets[index] + fraction * lengths[index]) / (offsets[-1] or 1)

        return get_position


def _set_call(row: TimelineRow, name: str, args: dict[str, Any]) -> None:
    row.title = format_call(name, args, 60)
    row.details["Arguments"] = _format_json(args) if args else ""


def _flatten_rows(rows: list[TimelineRow]) -> Iterator[TimelineRow]:
    for row in rows:
        yield row
        yield from _flatten_rows(row.children)


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2, default=str)
