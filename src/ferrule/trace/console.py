"""Print the events of a run as they occur.

Apart from tool progress, only stored events are printed, so a run loaded from a journal looks as
it did live. Events of different runs and sub-agents interleave, so every change of run or call
path prints a heading.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from threading import RLock
from typing import TextIO

from msgspec import Struct

from ferrule.events import (
    Approved,
    CallResult,
    CallRevised,
    Event,
    ModelResponded,
    Note,
    Retry,
    RunEnded,
    RunResumed,
    RunStarted,
    ToolProgress,
)
from ferrule.messages import Usage
from ferrule.trace.plain import (
    format_call,
    format_count,
    format_duration,
    format_file,
    format_line,
    format_pending_call,
    format_usage,
    truncate_text,
    visible,
)
from ferrule.trace.terminal import BOLD, CYAN, DIM, GREEN, RED, YELLOW, TraceLine, write_lines

type _CallPath = tuple[str, ...]


class _TracedRun(Struct):
    started_at: float
    is_resumed: bool
    step_count: int = 0
    usage: Usage = Usage()
    models: dict[_CallPath, str] = {}
    """The configured model of each agent. The path of a script has no entry."""
    call_names: dict[_CallPath, str] = {}
    deferred_notes: dict[_CallPath, list[TraceLine]] = {}
    """Notes precede the response that they concern, and are printed below it."""


class Trace:
    """An observer that prints each step. It is thread-safe and can be shared by many runs.

    Args:
        file: The output stream; by default, standard error.
        dialogue: Also print the question and the final answer.
    """

    def __init__(self, file: TextIO | None = None, *, dialogue: bool = False) -> None:
        self._file = file
        self._dialogue = dialogue
        self._runs: dict[str, _TracedRun] = {}
        self._current_run_id: str | None = None
        self._current_path: _CallPath = ()
        # Reentrant, because garbage collection of a stream can end its run during a write.
        self._lock = RLock()

    def __call__(self, event: Event) -> None:
        if not (event.stored or (isinstance(event, ToolProgress) and event.run_id in self._runs)):
            return
        is_start = isinstance(event, RunStarted | RunResumed)
        with self._lock:
            run = self._runs.get(event.run_id)
            if run is None or (is_start and not event.path):
                run = _TracedRun(event.at, is_resumed=not isinstance(event, RunStarted))
                self._runs[event.run_id] = run
            if lines := [(len(event.path), line) for line in self._format_event(event, run)]:
                lines[:0] = self._format_headings(event, run, is_start)
                self._current_run_id, self._current_path = event.run_id, event.path
                with suppress(Exception):  # A closed or full stream must not end the run.
                    write_lines(self._file or sys.stderr, lines)
            if isinstance(event, RunEnded) and not event.path:
                self._runs.pop(event.run_id, None)
                self._current_run_id = None

    def _format_headings(
        self, event: Event, run: _TracedRun, is_start: bool
    ) -> Iterator[tuple[int, TraceLine]]:
        """Yield a heading for each enclosing run or call that the previous line was not part of."""
        current_path = self._current_path
        if self._current_run_id != event.run_id:
            current_path = ()
            if event.path or not is_start:
                yield 0, TraceLine("run", BOLD, format_line(event.run_id), "continued")
        # A start event is the heading of its own path.
        for depth in range(1, len(event.path) + (not is_start)):
            if (path := event.path[:depth]) != current_path[:depth]:
                name = format_line(run.call_names.get(path, ""))
                yield depth, TraceLine("in", BOLD, name, f"id {format_line(path[-1])}")

    def _format_event(self, event: Event, run: _TracedRun) -> Iterator[TraceLine]:
        if isinstance(event, Note):
            note = TraceLine("  repair", YELLOW, format_line(event.text))
            run.deferred_notes.setdefault(event.path, []).append(note)
            return
        if isinstance(event, ModelResponded):
            run.step_count += 1
            run.usage += event.message.usage
            yield _format_step(event, run.models.get(event.path))
        if not isinstance(event, ToolProgress):
            yield from run.deferred_notes.pop(event.path, ())
        match event:
            case RunStarted() | RunResumed():
                run.models[event.path] = event.model
                run.call_names[event.path] = event.agent
                yield from self._format_start(event)
            case ModelResponded():
                for call in event.message.tool_calls:
                    run.call_names[*event.path, call.id] = call.name
                yield from self._format_response(event)
            case CallRevised():
                call_text = format_call(event.name, event.args)
                yield TraceLine("  revised", YELLOW, call_text, f"by {event.by}")
            case ToolProgress():
                text = f"{format_line(event.name, 100)}: {format_line(event.text)}"
                yield TraceLine("  progress", DIM, text)
            case CallResult():
                if event.path and event.path not in run.models:  # No response lists this call.
                    yield TraceLine("  call", CYAN, format_call(event.name, event.args))
                yield _format_result(event)
                yield from (TraceLine("  file", GREEN, format_file(file)) for file in event.files)
            case Retry():
                yield TraceLine("  retry", YELLOW, format_line(event.reason))
            case Approved():
                yield TraceLine("  approved", GREEN, format_line(event.id))
            case RunEnded() if not event.path:
                yield from _format_end(event, run)

    def _format_start(self, event: RunStarted | RunResumed) -> Iterator[TraceLine]:
        model = format_line(event.model)
        if event.path:
            annotation = f"{model}, id {format_line(event.path[-1])}"
            yield TraceLine("agent", BOLD, format_line(event.agent), annotation)
            return
        label = "run" if isinstance(event, RunStarted) else "resumed"
        yield TraceLine(label, BOLD, format_line(event.run_id), model)
        if self._dialogue and isinstance(event, RunStarted):
            for message in event.input[-1:]:
                yield TraceLine("question", BOLD, truncate_text(message.content, 2000))

    def _format_response(self, event: ModelResponded) -> Iterator[TraceLine]:
        message = event.message
        is_answer = not (message.tool_calls or event.feedback)
        for text in (message.reasoning, "" if is_answer else message.content):
            if text := format_line(text):
                yield TraceLine("  thought", DIM, "", text)
        for call in message.tool_calls:
            yield TraceLine("  call", CYAN, format_call(call.name, call.args))
        if is_answer and self._dialogue and not event.path:
            yield TraceLine("answer", BOLD, visible(message.content.strip()))


def _format_step(event: ModelResponded, configured_model: str | None) -> TraceLine:
    usage = event.message.usage
    annotation = format_duration(event.seconds)
    if usage.total_tokens:
        annotation += f", {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    fallback_model = "" if event.model == configured_model else format_line(event.model)
    return TraceLine(f"step {event.step}", BOLD, fallback_model, annotation)


def _format_result(event: CallResult) -> TraceLine:
    text = format_line(event.text)
    if not (event.is_error and text.startswith(f"{event.name} ")):  # Most errors name their tool.
        text = f"{format_line(event.name, 100)}: {text}"
    duration = format_duration(event.seconds) if event.ran else ""
    if event.unknown_outcome:
        return TraceLine("  unknown", YELLOW, text, duration)
    if event.is_error:
        return TraceLine("  error" if event.ran else "  refused", RED, text, duration)
    return TraceLine("  result", GREEN, text, duration)


def _format_end(event: RunEnded, run: _TracedRun) -> Iterator[TraceLine]:
    for call in event.pending:
        text = format_pending_call(call)
        yield TraceLine("  waiting", YELLOW, text, f"id {format_line(call.id)}")
    duration = format_duration(event.at - run.started_at)
    totals = ", ".join([format_count(run.step_count, "step"), duration, *format_usage(run.usage)])
    if run.is_resumed:
        totals += " since resuming"
    color = {"done": GREEN, "failed": RED}.get(event.status, YELLOW)
    error = format_line(f"{event.error_type}: {event.error}", 500) if event.error_type else ""
    yield TraceLine(event.status, f"{BOLD};{color}", error, totals)
