"""`ferrule runs`: list and delete stored runs."""

from datetime import datetime

import click

from ferrule.cli import shared_options
from ferrule.cli.run_lookup import find_run_id, resolve_journal
from ferrule.cli.streams import print_json, print_message, print_output
from ferrule.events import RunEnded
from ferrule.journal import Journal, RunInfo
from ferrule.trace.plain import format_line

_MAX_QUESTION_LENGTH = 40


@click.command("runs")
@click.argument("action", type=click.Choice(["list", "delete"]), default="list")
@click.argument("prefixes", nargs=-1, metavar="[RUN]...")
@click.option(
    "-n", "--limit", type=click.IntRange(min=0), default=20, help="The number of runs; 0 for all."
)
@shared_options.journal_option
@shared_options.json_option
def command(
    action: str, prefixes: tuple[str, ...], limit: int, journal_location: str | None, as_json: bool
) -> None:
    """List the latest runs, newest first, or delete each RUN (an id or a prefix of it)."""
    if (action == "delete") != bool(prefixes):
        raise click.UsageError("Write it as: ferrule runs delete RUN...")
    journal = resolve_journal(journal_location)
    if prefixes:
        _delete_runs(journal, prefixes, as_json)
    else:
        _list_runs(journal, limit, as_json)


def _delete_runs(journal: Journal, prefixes: tuple[str, ...], as_json: bool) -> None:
    run_ids = list(dict.fromkeys(find_run_id(journal, prefix) for prefix in prefixes))
    for run_id in run_ids:
        journal.delete_run(run_id)
        print_message(f"Deleted {run_id}.")
    if as_json:
        print_json({"deleted": run_ids})


def _list_runs(journal: Journal, limit: int, as_json: bool) -> None:
    runs = journal.list_runs(limit=limit + 1 if limit else None)
    if 0 < limit < len(runs):
        runs.pop()
        print_message(f"These are the latest {limit}. For all of them, add: -n 0")
    if as_json:
        print_json([_serialize_run(run) for run in runs])
    elif runs:
        print_output(_format_table(runs))
    else:
        print_message(f"There are no runs in {journal}.")


def _format_table(runs: list[RunInfo]) -> str:
    rows = [("RUN", "STATUS", "STARTED", "MODEL", "QUESTION")]
    for run in runs:
        start_time = f"{datetime.fromtimestamp(run.started.at):%Y-%m-%d %H:%M}"
        # Piped context comes first, so the question is the last paragraph.
        question = _get_input_text(run).rstrip().rpartition("\n\n")[2]
        if len(question) > _MAX_QUESTION_LENGTH:
            question = f"{question[:_MAX_QUESTION_LENGTH]}..."
        model = format_line(run.started.model)
        rows.append((format_line(run.id), run.status, start_time, model, format_line(question)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _serialize_run(run: RunInfo) -> dict[str, object]:
    return {
        "run_id": run.id,
        "status": run.status,
        "started": datetime.fromtimestamp(run.started.at).astimezone(),
        "model": run.started.model,
        "input": _get_input_text(run),
        "conversation": run.conversation,
        "pending": run.last_event.pending if isinstance(run.last_event, RunEnded) else [],
    }


def _get_input_text(run: RunInfo) -> str:
    return "".join(message.content for message in run.started.input[-1:])
