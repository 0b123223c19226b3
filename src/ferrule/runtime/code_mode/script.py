"""What the loop and the sandbox exchange. Field names are stored in Temporal histories."""

from typing import Any

from msgspec import Struct

MAX_SECONDS = 10
"""The time that the script's own code may run. Waiting for tools and people does not count."""
MAX_MEMORY_BYTES = 256 * 1024 * 1024
MAX_OUTPUT_CHARS = 100_000
MAX_CALLS = 1000
PARALLEL_FUNCTION_NAME = "call_parallel"


class ScriptCall(Struct, array_like=True):
    name: str
    args: dict[str, Any]


class ScriptReply(Struct, array_like=True):
    value: Any
    """The JSON form of the result, or the error text."""
    is_error: bool


class ScriptExchange(Struct, array_like=True):
    """The calls that a script made at one point, and their results."""

    calls: list[ScriptCall]
    replies: list[ScriptReply]


class Script(Struct):
    """All inputs of a script, so that running it again gives the same calls."""

    key: str
    """A unique hexadecimal id, which also seeds `random`."""
    code: str
    timestamp: float
    """The time at which the script's clock is frozen."""
    tool_names: dict[str, str]
    """The tool that each function name refers to."""
    exchanges: list[ScriptExchange] = []


class ScriptOutcome(Struct, omit_defaults=True):
    """Where a script stopped: at `calls` if there are any, otherwise at its end."""

    calls: list[ScriptCall] = []
    output: str = ""
    error: str = ""
    has_diverged: bool = False
    """Whether the script did not make the calls in `Script.exchanges` again."""
    is_crashed: bool = False
    """Whether the worker process was lost, which says nothing about the replay."""
    sandbox_version: str = ""
