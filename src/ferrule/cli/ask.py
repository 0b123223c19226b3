"""`ferrule ask`: answer one question."""

import os
from typing import Any

import click

from ferrule.cli import shared_options
from ferrule.cli.agent_options import AgentSettings
from ferrule.cli.run_lookup import resolve_journal
from ferrule.cli.runner import execute_run
from ferrule.cli.stdin import decode_argument, is_interactive, read_pipe
from ferrule.cli.streams import reserve_stdout


@click.command("ask")
@click.argument("question", nargs=-1)
@shared_options.agent_options
@shared_options.journal_option
@shared_options.no_journal_option
@shared_options.json_option
@shared_options.quiet_option
def command(
    question: tuple[str, ...],
    journal_location: str | None,
    no_journal: bool,
    as_json: bool,
    quiet: bool,
    **overrides: Any,
) -> None:
    """Answer QUESTION, calling tools as needed.

    Piped text is the question, or its context. A last argument of - waits for it with no timeout.
    """
    reserve_stdout()
    text = _read_question(question)
    execute_run(
        AgentSettings().apply_overrides(overrides),
        None if no_journal else resolve_journal(journal_location),
        lambda agent, _: agent.run(text),
        stream=False,
        prompt_on_pause=is_interactive(),
        as_json=as_json,
        quiet=quiet,
    )


def _read_question(args: tuple[str, ...]) -> str:
    # A first or last "-" means standard input. Any other is a minus sign.
    words = [word for index, word in enumerate(args) if word != "-" or 0 < index < len(args) - 1]
    question = decode_argument(" ".join(words)).strip()
    piped_text = read_pipe(wait=len(words) < len(args) or not (question or os.isatty(0)))
    if text := "\n\n".join(part for part in (piped_text.strip("\r\n"), question) if part.strip()):
        return text
    raise click.UsageError("There is no question. Give it as an argument, or pipe it in.")
