"""The `ferrule` command. Each subcommand is a module with a `command`, imported on first use."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import takewhile
from typing import NoReturn

import click

from ferrule import __version__
lazy from ferrule.cli.environment import load_dotenv
lazy from ferrule.cli.error_reporting import report_error

_GC_THRESHOLD = 20_000
"""Ten times the default, at which imports cause dozens of collections that free nothing."""
_COMMANDS = {
    "ask": "Answer one question, calling tools as needed.",
    "chat": "Start an interactive conversation.",
    "tools": "Show tool definitions and their token counts.",
    "eval": "Measure how accurately a model calls tools.",
    "runs": "List or delete stored runs.",
    "show": "Show the trace of a stored run.",
    "resume": "Resume a run that paused, failed or crashed.",
    "web": "Serve an agent with a chat page, AG-UI and AI SDK streams.",
    "mcp": "Serve a file's tools over MCP.",
    "gateway": "Serve models to any client, with valid tool calls.",
    "worker": "Serve a file's agents on Temporal.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}.{name}").command if name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ferrule")
def root_command() -> None:
    """Let a language model call tools. Try: ferrule ask "What is 123 * 456?" """
    load_dotenv()


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit with a code that identifies the kind of failure."""
    gc.set_threshold(_GC_THRESHOLD)
    args = list(sys.argv[1:] if args is None else args) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    exit_code = 0
    try:
        with root_command.make_context("ferrule", args.copy()) as context:
            root_command.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as exit_request:
        exit_code = exit_request.exit_code
    except (Exception, KeyboardInterrupt) as error:
        exit_code = report_error(error, as_json="--json" in takewhile("--".__ne__, args))
    sys.exit(exit_code)
