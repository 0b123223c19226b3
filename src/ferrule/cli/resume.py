"""`ferrule resume`: continue a stored run."""

from collections.abc import Callable
from typing import Any

import click

from ferrule.agent import Agent
from ferrule.cli import shared_options
from ferrule.cli.agent_options import restore_options
from ferrule.cli.approvals import UserDecisions, parse_arguments, resolve_arguments
from ferrule.cli.run_lookup import (
    check_journal_trust,
    load_run,
    resolve_journal,
    select_run_id,
)
from ferrule.cli.runner import execute_run
from ferrule.cli.stdin import decode_argument
from ferrule.cli.streams import reserve_stdout
from ferrule.events import Event, RunEnded
from ferrule.journal import RunInfo
from ferrule.result import Result
lazy from ferrule.runtime.run_state import RunState


@click.command("resume")
@click.argument("run", required=False)
@click.option(
    "--approve",
    multiple=True,
    metavar="ID[=JSON]",
    help="Run this call, optionally with edited arguments. Repeatable.",
)
@click.option("--deny", multiple=True, metavar="ID[=REASON]", help="Deny this call. Repeatable.")
@click.option("--result", multiple=True, metavar="ID=TEXT", help="Supply this call's result.")
@shared_options.agent_options
@shared_options.journal_option
@shared_options.json_option
@shared_options.quiet_option
def command(
    run: str | None,
    approve: tuple[str, ...],
    deny: tuple[str, ...],
    result: tuple[str, ...],
    journal_location: str | None,
    as_json: bool,
    quiet: bool,
    **overrides: Any,
) -> None:
    """Resume RUN (an id or a prefix of it), by default the latest run without an answer.

    Prompts for each pending call, unless --approve, --deny or --result is given. The run keeps its
    model, tools and working directory, except where an option overrides them.
    """
    reserve_stdout()
    decisions = _parse_decisions(approve, deny, result)
    journal = resolve_journal(journal_location)
    run_id = select_run_id(journal, run, "run to resume", _is_resumable)
    started, last_event = load_run(journal, run_id)
    pending_calls = last_event.pending if isinstance(last_event, RunEnded) else []
    check_journal_trust(journal, journal_location, started)

    def resume_with_decisions(
        agent: Agent[Any, Any], resume_run: Callable[..., Result[Any]]
    ) -> Result[Any]:
        for id, args in decisions.edited.items():
            tool_name = _find_tool_name(journal.load_events(run_id), id)
            decisions.edited[id] = resolve_arguments(agent, tool_name, args)
        return resume_run(run_id, **decisions.build_resume_keywords(pending_calls))

    execute_run(
        restore_options(started, overrides),
        journal,
        resume_with_decisions,
        stream=True,
        prompt_on_pause=not (approve or deny or result),
        as_json=as_json,
        quiet=quiet,
    )


def _find_tool_name(events: list[Event], pending_id: str) -> str:
    """Return "" for an unknown id, which the resume reports."""
    calls = RunState(events).index_pending_ids()
    return calls[pending_id][1].name if pending_id in calls else ""


def _is_resumable(run: RunInfo) -> bool:
    is_abandoned_turn = run.conversation and run.status in ("cancelled", "failed")
    return run.status != "done" and not is_abandoned_turn


def _parse_decisions(
    approvals: tuple[str, ...], denials: tuple[str, ...], results: tuple[str, ...]
) -> UserDecisions:
    if not all("=" in pair for pair in results):
        raise click.UsageError("Write --result as ID=TEXT.")
    decisions = UserDecisions(denied=_parse_pairs(denials), results=_parse_pairs(results))
    for call_id, text in _parse_pairs(approvals).items():
        # `ID=` with no JSON, as from an empty shell variable, must not approve the original.
        if text or f"{call_id}=" in approvals:
            decisions.edited[call_id] = parse_arguments(text)
        else:
            decisions.approved.append(call_id)
    return decisions


def _parse_pairs(pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse `ID[=VALUE]` arguments."""
    values: dict[str, str] = {}
    for pair in pairs:
        call_id, _, value = decode_argument(pair).partition("=")
        if values.setdefault(call_id, value) != value:
            raise click.UsageError(f"Call {call_id!r} has two different decisions. Give one.")
    return values
