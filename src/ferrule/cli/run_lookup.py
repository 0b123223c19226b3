"""Locate the journal, and runs in it.

A journal URL may contain a password, so output uses only `str(journal)`, which omits it.
"""

import os
import shlex
from collections.abc import Callable
from pathlib import Path

lazy from platformdirs import user_data_path

from ferrule.cli import environment
from ferrule.errors import UsageError
from ferrule.events import Event, RunStarted
from ferrule.journal import Journal, RunInfo, open_journal
lazy from ferrule.cli.agent_options import has_stored_options

_MAX_LISTED_IDS = 5


def get_data_directory() -> Path:
    return user_data_path("ferrule", appauthor=False)


def resolve_journal(location: str | None) -> Journal:
    """Return the journal that `--journal`, `FERRULE_JOURNAL` or the default path selects."""
    configured = os.environ.get("FERRULE_JOURNAL", "")
    # A printed command has the URL without its password, which FERRULE_JOURNAL can supply.
    if location and "://" in location and "://" in configured:
        journal = open_journal(configured)
        if str(journal) == location:
            return journal
    return open_journal(location or configured or get_data_directory() / "runs.db")


def check_journal_trust(journal: Journal, location: str | None, started: RunStarted) -> None:
    """Refuse to load the tool files of `started` if only `.env` selected its journal."""
    is_from_dotenv = not location and "FERRULE_JOURNAL" in environment.loaded_variables
    if is_from_dotenv and has_stored_options(started):
        raise UsageError(
            "A journal names the code to run, and this one was selected by .env. If you trust it, "
            f"add: --journal {shlex.quote(str(journal))}"
        )


def find_run_id(journal: Journal, prefix: str) -> str:
    """Return `prefix` if it is a run id, or else the only run id that starts with it."""
    run_ids = journal.find_run_ids(prefix, _MAX_LISTED_IDS + 1) if prefix else []
    if not run_ids:
        raise UsageError(f"There is no run {prefix!r} in {journal}. List them with: ferrule runs")
    if len(run_ids) > 1 and run_ids[0] != prefix:
        count = len(run_ids) if len(run_ids) <= _MAX_LISTED_IDS else f"Over {_MAX_LISTED_IDS}"
        examples = ", ".join(run_ids[:_MAX_LISTED_IDS])
        raise UsageError(f"{count} runs start with {prefix!r} ({examples}). Give a longer prefix.")
    return run_ids[0]


def select_run_id(
    journal: Journal,
    prefix: str | None,
    description: str = "run",
    predicate: Callable[[RunInfo], object] = bool,
) -> str:
    """Resolve `prefix`. If it is None, return the latest run that satisfies `predicate`."""
    if prefix is not None:
        return find_run_id(journal, prefix)
    for limit in (20, None):  # The match is usually recent.
        if run := next(filter(predicate, journal.list_runs(limit=limit)), None):
            return run.id
    raise UsageError(f"There is no {description} in {journal}.")


def load_run(journal: Journal, run_id: str) -> tuple[RunStarted, Event]:
    """Return the first and the last event of a run."""
    events = journal.load_events(run_id)
    if events and isinstance(events[0], RunStarted):
        return events[0], events[-1]
    raise UsageError(f"Run {run_id!r} was deleted from {journal}.")


def format_command(journal: Journal, *args: str) -> str:
    """Return a shell command that uses `journal` from any directory."""
    is_default = str(journal) == os.path.realpath(get_data_directory() / "runs.db")
    return shlex.join(["ferrule", *args, *([] if is_default else ["--journal", str(journal)])])
