"""`ferrule chat`: a conversation in which each turn is a run."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import click
lazy from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from ferrule.agent import Agent
from ferrule.cli import shared_options
from ferrule.cli.agent_options import AgentSettings, restore_options
from ferrule.cli.approvals import ApprovalPrompt
from ferrule.cli.error_reporting import report_error
from ferrule.cli.run_lookup import (
    check_journal_trust,
    format_command,
    get_data_directory,
    load_run,
    resolve_journal,
    select_run_id,
)
from ferrule.cli.runner import RunPrinter
from ferrule.cli.stdin import is_interactive, read_line
from ferrule.cli.streams import print_message, reserve_stdout
from ferrule.errors import FerruleError, JournalError, UsageError
from ferrule.events import Event, RunStarted
from ferrule.journal import Journal
from ferrule.result import Result
from ferrule.trace.plain import format_line

_HELP = (
    "Ctrl-C cancels a turn, /resume continues a paused one, /new starts a new conversation, and "
    "/exit or Ctrl-D exits."
)


@click.command("chat")
@click.option(
    "-c",
    "--continue",
    "run_prefix",
    is_flag=False,
    flag_value="",
    metavar="[RUN]",
    help="Continue the latest conversation, or the one that contains RUN.",
)
@shared_options.agent_options
@shared_options.journal_option
@shared_options.no_journal_option
@shared_options.quiet_option
def command(
    run_prefix: str | None,
    journal_location: str | None,
    no_journal: bool,
    quiet: bool,
    **overrides: Any,
) -> None:
    """Start an interactive conversation. From a pipe, each line is a turn."""
    reserve_stdout()
    journal = None if no_journal else resolve_journal(journal_location)
    options, conversation = AgentSettings().apply_overrides(overrides), _generate_conversation_id()
    if run_prefix is not None:
        if journal is None:
            raise click.UsageError("--continue cannot be combined with --no-journal.")
        started = _load_previous_turn(journal, run_prefix)
        check_journal_trust(journal, journal_location, started)
        options, conversation = restore_options(started, overrides), started.conversation
        print_message(f"Continuing after: {format_line(started.input[-1].content, 80)}")
    session = _ChatSession(options, journal, conversation, quiet)
    exit_code = session.run_loop()
    if journal and session.last_run_id and is_interactive():
        print_message(
            f"Continue with: {format_command(journal, 'chat', '-c', session.last_run_id)}"
        )
    raise click.exceptions.Exit(0 if is_interactive() else exit_code)


class _ChatSession:
    def __init__(
        self, options: AgentSettings, journal: Journal | None, conversation: str, quiet: bool
    ) -> None:
        self.last_run_id = ""
        self._conversation = conversation
        self._history = _open_history(persist=journal is not None) if is_interactive() else None
        self._printer = RunPrinter(quiet=quiet, render_markdown=True)
        self._approval_prompt = ApprovalPrompt(lambda: self._agent)
        self._agent: Agent[Any, Any] = options.build_agent(
            journal=journal,
            on_approval=self._approval_prompt.request_approval,
            on_event=[self._record_run_id, self._printer],
        )

    def run_loop(self) -> int:
        """Run turns until the user exits. Return the exit code of the last turn that failed."""
        exit_code = 0
        if is_interactive():
            print_message(f"Chatting with {self._agent.model.name}.\n{_HELP}")
        self._report_paused_runs()
        while True:
            try:
                text = read_line("> " if is_interactive() else "", history=self._history).strip()
                if text in ("/exit", "/quit"):
                    return exit_code
                if text == "/new":
                    self._conversation = _generate_conversation_id()
                elif text == "/resume":
                    for run_id in self._list_paused_run_ids():
                        exit_code = self._run_turn(partial(self._resume_run, run_id)) or exit_code
                elif re.fullmatch("/[a-z]+", text):  # The model cannot execute a command.
                    print_message(_HELP)
                elif text:
                    exit_code = self._run_turn(partial(self._start_run, text)) or exit_code
            except EOFError:
                return exit_code
            except KeyboardInterrupt:
                if not is_interactive():
                    raise

    def _run_turn(self, start: Callable[[], Result[Any]]) -> int:
        exit_code = 0
        try:
            result = self._approval_prompt.run_to_completion(start, self._resume_run)
        except KeyboardInterrupt:
            if not is_interactive():
                raise
            print_message("\nStopped. The conversation is kept.")
        except FerruleError as error:
            exit_code = report_error(error)
        else:
            self._printer.print_answer(result)
            return 0
        self._report_paused_runs()
        return exit_code

    def _list_paused_run_ids(self) -> list[str]:
        runs = self._agent.journal.list_runs("paused", self._conversation, limit=None)
        return [run.id for run in reversed(runs)]

    def _report_paused_runs(self) -> None:
        with suppress(JournalError):  # The next turn reports it.
            if self._list_paused_run_ids():
                print_message("This conversation has a pending call. To decide, type /resume.")

    def _start_run(self, text: str) -> Result[Any]:
        events = self._agent.stream(text, conversation=self._conversation)
        return self._printer.consume_stream(events)

    def _resume_run(self, run_id: str, **decisions: Any) -> Result[Any]:
        return self._printer.consume_stream(self._agent.stream_resume(run_id, **decisions))

    def _record_run_id(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self.last_run_id = event.run_id


def _load_previous_turn(journal: Journal, prefix: str) -> RunStarted:
    run_id = select_run_id(journal, prefix or None, "conversation", lambda run: run.conversation)
    started, _ = load_run(journal, run_id)
    if not started.conversation:
        raise UsageError(f"Run {run_id} is not part of a conversation. Specify a turn of a chat.")
    return started


def _open_history(*, persist: bool) -> History:
    if not persist:
        return InMemoryHistory()
    path = get_data_directory() / "history"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.chmod(0o600)
    return FileHistory(path)


def _generate_conversation_id() -> str:
    return os.urandom(8).hex()
