"""`ferrule show`: print a stored run as a trace or an HTML page."""

import os
from io import StringIO

import click

from ferrule.cli import shared_options
from ferrule.cli.run_lookup import resolve_journal, select_run_id
from ferrule.cli.streams import get_stdout, print_output, reserve_stdout
from ferrule.events import Event
from ferrule.trace.console import Trace
lazy from ferrule.trace.page import page


@click.command("show")
@click.argument("run", required=False)
@click.option("--html", is_flag=True, help="Print one self-contained page with a timeline.")
@click.option("-o", "--output", metavar="FILE", help="Write the page to FILE. Implies --html.")
@shared_options.journal_option
def command(run: str | None, html: bool, output: str | None, journal_location: str | None) -> None:
    """Show RUN (an id or a prefix of it), by default the latest."""
    reserve_stdout()
    journal = resolve_journal(journal_location)
    events = journal.load_events(select_run_id(journal, run))
    if html or output:
        _write_page(events, output)
    else:
        _print_trace(events)


def _print_trace(events: list[Event]) -> None:
    # `Trace` suppresses write errors, but this command must report a full disk.
    buffer = None if get_stdout().isatty() else StringIO()
    trace = Trace(buffer or get_stdout(), dialogue=True)
    for event in events:
        trace(event)
    if buffer:
        print_output(buffer.getvalue())


def _write_page(events: list[Event], path: str | None) -> None:
    html = page(events)
    if path is None or path == "-":
        print_output(html)
        return
    # Like the journal, the page contains the whole conversation, so only its owner may read it.
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(html.encode(errors="backslashreplace"))
