"""Standard output carries only a command's result. Everything else goes to standard error."""

import json
import os
import sys
from typing import Any, TextIO

from ferrule.serialization import to_jsonable
from ferrule.trace.plain import visible

_reserved_stdout: TextIO | None = None


def reserve_stdout() -> None:
    """Redirect what tools and subprocesses print to standard error. See `get_stdout`."""
    global _reserved_stdout
    sys.stdout.flush()
    encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
    _reserved_stdout = os.fdopen(
        os.dup(1), "w", encoding=encoding, errors="backslashreplace", newline=""
    )
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def release_stdout() -> None:
    """Undo `reserve_stdout`, for a library that writes to standard output itself."""
    sys.stdout = sys.__stdout__
    os.dup2(get_stdout().fileno(), 1)


def get_stdout() -> TextIO:
    """Return the original standard output, also after `reserve_stdout`."""
    return _reserved_stdout or sys.stdout


def print_output(text: str) -> None:
    """Print `text` to standard output: unchanged to a pipe, and escaped on a terminal."""
    stdout = get_stdout()
    text = visible(text) if stdout.isatty() else text
    print(text, end="" if text.endswith("\n") else "\n", file=stdout, flush=True)


def print_json(value: Any) -> None:
    print_output(format_json_line(value, ascii_only=get_stdout().encoding.lower() != "utf-8"))


def format_json_line(value: Any, *, ascii_only: bool = False) -> str:
    """Encode `value` as printable JSON. Unlike `visible`, JSON escapes keep the text valid."""
    data = to_jsonable(value)
    text = json.dumps(data, ensure_ascii=ascii_only)
    return text if text.isprintable() else json.dumps(data)


def print_message(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def print_warning(text: str) -> None:
    print_message(f"ferrule: {join_lines(text)}")


def join_lines(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))
