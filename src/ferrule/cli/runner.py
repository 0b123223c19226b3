"""Execute one run for `ask`, `resume` or `chat`, and print its answer or its error."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from typing import Any

import click

from ferrule.agent import Agent
from ferrule.cli.agent_options import AgentSettings
from ferrule.cli.approvals import ApprovalPrompt
from ferrule.cli.error_reporting import ExitCode, get_exit_code, report_error
from ferrule.cli.run_lookup import format_command
from ferrule.cli.streams import get_stdout, print_json, print_output
from ferrule.errors import FerruleError, JournalError, Paused
from ferrule.events import Event, RunEnded
from ferrule.journal import Journal
from ferrule.result import Result, get_executed_calls
from ferrule.trace.console import Trace
lazy from ferrule.cli.markdown import LiveMarkdown


class RunPrinter:
    """An observer that prints the trace and, on a terminal, renders streamed text as Markdown."""

    def __init__(self, *, quiet: bool, render_markdown: bool) -> None:
        self._trace = None if quiet else Trace()
        is_live = render_markdown and get_stdout().isatty()
        self._markdown = LiveMarkdown(get_stdout()) if is_live else None

    def __call__(self, event: Event) -> None:
        if self._markdown:
            self._markdown(event)
        # `report_error` prints the end of a run that has no answer.
        if self._trace and not (isinstance(event, RunEnded) and event.status != "done"):
            self._trace(event)

    def consume_stream(self, events: Generator[Any]) -> Result[Any]:
        try:
            with closing(events):
                result: Result[Any] = deque(events, maxlen=1)[0].result
        finally:
            if self._markdown:
                self._markdown.close()
        return result

    def print_answer(self, result: Result[Any]) -> None:
        """Print the output, unless it was already rendered while it streamed."""
        if not (self._markdown and self._markdown.has_rendered_answer):
            print_output(str(result.output))


def execute_run(
    options: AgentSettings,
    journal: Journal | None,
    start: Callable[[Agent[Any, Any], Callable[..., Result[Any]]], Result[Any]],
    *,
    stream: bool,
    prompt_on_pause: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Build the agent, and call `start` with it and a function that resumes a run."""
    events: list[Event] = []
    printer = RunPrinter(quiet=quiet, render_markdown=stream and not as_json)

    def record_event(event: Event) -> None:
        if event.stored:
            events.append(event)

    def resume_run(run_id: str, **decisions: Any) -> Result[Any]:
        if stream:
            return printer.consume_stream(agent.stream_resume(run_id, **decisions))
        return agent.resume(run_id, **decisions)

    agent = options.build_agent(journal=journal, on_event=[record_event, printer])
    try:
        if prompt_on_pause:
            prompt = ApprovalPrompt(lambda: agent)
            result = prompt.run_to_completion(lambda: start(agent, resume_run), resume_run)
        else:
            result = start(agent, resume_run)
    except (FerruleError, KeyboardInterrupt) as error:
        if not events:
            raise
        raise click.exceptions.Exit(_report_run_error(error, journal, events, as_json)) from None
    if as_json:
        fields = {"output": result.output, "calls": _serialize_calls(result.events)}
        usage = dict(result.usage)
        print_json({**fields, "status": "done", "run_id": result.run_id, "usage": usage})
    else:
        printer.print_answer(result)


def format_resume_hint(error: BaseException, journal: Journal | None, run_id: str) -> str:
    """Return how to continue the run. A new run would repeat the effects that it already had."""
    if journal and get_exit_code(error) >= ExitCode.UNAVAILABLE:
        return f"Resume with: {format_command(journal, 'resume', run_id)}"
    if isinstance(error, Paused):
        return "It cannot be resumed: run it at a terminal, or without --no-journal."
    return ""


def _report_run_error(
    error: BaseException, journal: Journal | None, events: list[Event], as_json: bool
) -> ExitCode:
    run_id = events[0].run_id
    if journal and as_json:
        # After a resume, only the journal has the earlier calls. It may be what failed.
        with suppress(JournalError):
            events = journal.load_events(run_id)
    return report_error(
        error,
        as_json=as_json,
        resume_hint=format_resume_hint(error, journal, run_id),
        calls=_serialize_calls(events),
        run_id=run_id,
        pending=error.calls if isinstance(error, Paused) else [],
    )


def _serialize_calls(events: Iterable[Event]) -> list[dict[str, Any]]:
    return [
        {"name": call.name, "args": call.args, "result": call.result, "is_error": call.is_error}
        for call in get_executed_calls(events)
    ]
