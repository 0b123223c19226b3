"""Convert an exception to one line of text and an exit code.

A library message is never rewritten. It names Python parameters, so a hint that depends only on
the type of the error names the equivalent options.
"""

import os
import traceback
from contextlib import suppress
from enum import IntEnum
from typing import Any

import click

from ferrule import errors
from ferrule.cli.streams import get_stdout, join_lines, print_json, print_warning
lazy from ferrule.redaction import Redactor


class ExitCode(IntEnum):
    FAILED = 1
    USAGE = 2
    AUTHENTICATION = 3
    UNAVAILABLE = 4
    PAUSED = 5
    LIMIT = 6
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def get_exit_code(error: BaseException) -> ExitCode:
    match error:
        case KeyboardInterrupt() | click.Abort():
            return ExitCode.INTERRUPTED
        case errors.UsageError() | click.UsageError():
            return ExitCode.USAGE
        case errors.AuthenticationError():
            return ExitCode.AUTHENTICATION
        case errors.RateLimitError() | errors.QuotaError() | errors.NetworkError():
            return ExitCode.UNAVAILABLE
        case errors.ModelError(status=int(status)) if status >= 500:
            return ExitCode.UNAVAILABLE
        case errors.Paused():
            return ExitCode.PAUSED
        case errors.StepLimitError() | errors.BudgetError():
            return ExitCode.LIMIT
    return ExitCode.FAILED


def report_error(
    error: BaseException, *, as_json: bool = False, resume_hint: str = "", **json_fields: Any
) -> ExitCode:
    """Print `error` to standard error, and as JSON to standard output if `as_json` is set."""
    if isinstance(error, BrokenPipeError):
        # Otherwise Python reports the unflushed buffer at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), get_stdout().fileno())
        return ExitCode.BROKEN_PIPE
    if os.environ.get("FERRULE_DEBUG"):
        traceback.print_exception(error)
    exit_code, message = get_exit_code(error), join_lines(_format_error(error))
    with suppress(OSError):
        # Python adds a note about the `lazy import` that failed, which is of no use to a user.
        notes = () if isinstance(error, ImportError) else getattr(error, "__notes__", ())
        hints = (*notes, _get_option_hint(error), resume_hint)
        print_warning(" ".join(filter(None, (message, *hints))))
        if as_json:
            statuses = {ExitCode.PAUSED: "paused", ExitCode.INTERRUPTED: "cancelled"}
            status = statuses.get(exit_code, "failed")
            details = {"type": type(error).__name__, "message": message}
            print_json(
                {"output": None, "calls": [], "status": status, "error": details, **json_fields}
            )
    return exit_code


def _format_error(error: BaseException) -> str:
    match error:
        case errors.FerruleError():
            return str(error)
        case KeyboardInterrupt() | click.Abort():
            return "Interrupted."
        case click.UsageError(ctx=click.Context() as context):
            text = f"{error.format_message()} See: {context.command_path} --help"
        case click.ClickException():
            text = error.format_message()
        case OSError(strerror=str(reason)):
            text = f"{error.filename}: {reason}." if error.filename else f"{reason}."
        case _:
            text = f"{type(error).__name__}: {error}. Set FERRULE_DEBUG=1 for the traceback."
    # Other libraries may quote an argument, such as a journal URL with its password.
    return Redactor().redact_error(text)


def _get_option_hint(error: BaseException) -> str:
    match error:
        case errors.RepeatedCallError():
            return ""  # A higher step limit would not help.
        case errors.StepLimitError() | errors.BudgetError():
            return "Related option: --max-steps."
        case errors.RequestTimeoutError():
            return "Related options: --timeout, --idle-timeout."
        case errors.ReplyError():
            return "Related options: --max-tokens, --dialect."
        case errors.ToolsUnsupportedError():
            return "Related option: --dialect."
        case errors.AuthenticationError():
            return "The command line reads keys from the environment and from .env."
        case errors.MissingExtraError(extra="local"):
            return "To use another model, pass -m or set FERRULE_MODEL."
    return ""
