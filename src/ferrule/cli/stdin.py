"""Read standard input: a whole pipe, or one line from a terminal or a script."""

import os
import select
import sys
from pathlib import Path

lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.history import History
lazy from prompt_toolkit.output import create_output

from ferrule.cli.streams import print_warning
from ferrule.decoding import decode_text
from ferrule.errors import UsageError

MAX_INPUT_BYTES = 10_000_000
IDLE_PIPE_TIMEOUT_SECONDS = 2


def is_interactive() -> bool:
    return os.isatty(0) and os.isatty(2)


def read_line(prompt: str, *, history: History | None = None, initial_text: str = "") -> str:
    """Return the next line, or raise `EOFError`. The keywords apply only to a terminal."""
    if is_interactive():
        session = PromptSession[str](history=history, output=create_output(sys.stderr))
        return session.prompt(prompt, default=initial_text)
    print(prompt, end="", file=sys.stderr, flush=True)
    line = sys.stdin.buffer.readline(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if prompt:
        print(file=sys.stderr)
    if not line:
        raise EOFError
    return decode_input(line).rstrip("\r\n")


def read_pipe(*, wait: bool) -> str:
    """Return all of standard input. If `wait` is False, skip an idle pipe after a timeout."""
    if sys.stdin is None or (os.isatty(0) and not wait):
        return ""
    # On Windows, select() does not accept pipes, so the read always blocks.
    can_poll = not wait and os.name == "posix"
    if can_poll and not select.select([0], [], [], IDLE_PIPE_TIMEOUT_SECONDS)[0]:
        if not _is_in_pipeline():
            print_warning("Ignored standard input, which is idle. To wait, add the argument -")
            return ""
        print_warning("Still waiting for standard input.")
    try:
        data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    except OSError:  # nohup replaces standard input with a write-only descriptor.
        return ""
    return decode_input(data) if data else ""


def decode_input(data: bytes, source: str = "Standard input") -> str:
    if len(data) > MAX_INPUT_BYTES:
        raise UsageError(f"{source} is over {MAX_INPUT_BYTES:,} bytes. Use a smaller part of it.")
    if (text := decode_text(data)) is None:
        raise UsageError(f"{source} is not text. Save it as UTF-8.")
    return text


def decode_argument(argument: str) -> str:
    """Decode as UTF-8 the bytes of a command-line argument that the locale could not decode."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _is_in_pipeline() -> bool:
    """A shell closes its copy of the pipe in `slow | ferrule`, but keeps one that it inherited."""
    try:
        pipe = os.readlink("/proc/self/fd/0")
        parent_files = map(os.readlink, Path(f"/proc/{os.getppid()}/fd").iterdir())
        return pipe.startswith("pipe:") and pipe not in parent_files
    except OSError:
        return False
