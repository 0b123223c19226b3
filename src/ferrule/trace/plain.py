"""Format untrusted values as plain text that is safe to print."""

from collections.abc import Mapping
from typing import Any
lazy import json

lazy from ferrule.events import PendingCall
lazy from ferrule.media import File
lazy from ferrule.messages import Usage

_CONTROLS = (*range(9), *range(0x0B, 0x20), *range(0x7F, 0xA0))
_BIDI_AND_BREAKS = (0x061C, 0x200E, 0x200F, *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*_CONTROLS, *_BIDI_AND_BREAKS)}
_DURATION_UNITS = ((86400, "days"), (3600, "h"), (60, "min"), (1, "s"))
_MAX_ARGUMENT_COUNT = 20


def visible(text: str) -> str:
    r"""Escape control and bidirectional characters, as in `\x1b`, except newlines and tabs."""
    if text.isprintable():
        return text
    return text.replace("\r\n", "\n").translate(_ESCAPES).encode(errors="backslashreplace").decode()


def truncate_text(text: str, max_length: int) -> str:
    """Escape the first `max_length` characters, and append the length if `text` is longer."""
    suffix = f"... ({len(text):,} characters)" if len(text) > max_length else ""
    return visible(text[:max_length]) + suffix


def format_line(text: str, max_length: int = 200) -> str:
    """Truncate `text` and collapse its whitespace, so that it cannot forge a line of output."""
    return " ".join(truncate_text(text, max_length).split())


def format_call(name: str, args: Mapping[str, Any], max_value_length: int = 160) -> str:
    """Format a call as in `add(a=3, b=4)`."""
    parts = [
        f"{format_line(key, 60)}="
        + truncate_text(json.dumps(value, ensure_ascii=False, default=str), max_value_length)
        for key, value in list(args.items())[:_MAX_ARGUMENT_COUNT]
    ]
    if len(args) > _MAX_ARGUMENT_COUNT:
        parts.append("...")
    return f"{format_line(name, 100)}({', '.join(parts)})"


def format_pending_call(call: PendingCall) -> str:
    return f"{format_call(call.name, call.args)} {call.why}"


def format_file(file: File) -> str:
    """Format the name, media type and size of `file`, or its URL."""
    location = file.url or format_count(len(file.data), "byte")
    return format_line(", ".join(filter(None, (file.name, file.media_type, location))))


def format_duration(seconds: float) -> str:
    for unit_seconds, unit in _DURATION_UNITS:
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_usage(usage: Usage) -> list[str]:
    """Return the token count and the cost, where known. The cost loads the price table."""
    if not usage.total_tokens:
        return []
    parts = [format_count(usage.total_tokens, "token")]
    if (cost := usage.cost) is not None:
        # At least two significant digits, because a run often costs less than a cent.
        parts.append(f"${cost:,.{max(2, 1 - cost.adjusted()) if cost else 2}f}")
    return parts
