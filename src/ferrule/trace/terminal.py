"""Indent, wrap and color the lines of a console trace."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TextIO
from unicodedata import east_asian_width

from msgspec import Struct

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"
_LABEL_WIDTH = 10
_INDENT = "  | "


class TraceLine(Struct):
    label: str
    style: str
    """The SGR parameters of `label`."""
    text: str
    annotation: str = ""
    """Dimmed text that follows `text`."""


def write_lines(file: TextIO, lines: Iterable[tuple[int, TraceLine]]) -> None:
    """Write `(depth, line)` pairs to `file` in one call."""
    column_count = _get_column_count(file)
    use_color = bool(column_count) and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
    text = "".join(_render_line(line, depth, column_count, use_color) for depth, line in lines)
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


def _get_column_count(file: TextIO) -> int:
    """Return the terminal width, or 0 if `file` is not a terminal."""
    if not (hasattr(file, "isatty") and file.isatty()):
        return 0
    with suppress(OSError, ValueError):
        return os.get_terminal_size(file.fileno()).columns or 80
    return 80


def _render_line(line: TraceLine, depth: int, column_count: int, use_color: bool) -> str:
    def apply_style(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if use_color and text else text

    content = "  ".join(filter(None, (line.text, line.annotation)))
    rows: Iterable[str] = content.splitlines(keepends=True)
    if column_count:
        rows = _wrap_text(content, max(column_count - len(_INDENT) * depth - _LABEL_WIDTH - 2, 20))
    margin = apply_style(_INDENT * depth, DIM)
    label = apply_style(line.label.ljust(_LABEL_WIDTH), line.style)
    remaining_length, rendered_rows = len(line.text), []
    for row in rows:
        text, annotation = row[:remaining_length].rstrip("\n"), row[remaining_length:]
        rendered_rows.append(f"{margin}{label} {text}{apply_style(annotation, DIM)}\n")
        label, remaining_length = " " * _LABEL_WIDTH, max(remaining_length - len(row), 0)
    return "".join(rendered_rows)


def _wrap_text(text: str, max_width: int) -> Iterator[str]:
    """Split `text` into rows of at most `max_width` cells, after a nearby space if possible."""
    start = break_index = row_width = 0
    for index, char in enumerate(text):
        width = _get_cell_width(char)
        if row_width + width > max_width and char != "\n":
            end = break_index if break_index > max(start, index - 16) else index
            yield text[start:end]
            start, row_width = end, sum(map(_get_cell_width, text[end:index]))
        row_width += width
        if char == " ":
            break_index = index + 1
        elif char == "\n":
            yield text[start : index + 1]
            start, row_width = index + 1, 0
    yield text[start:]


def _get_cell_width(char: str) -> int:
    return 8 if char == "\t" else 2 if east_asian_width(char) in "WF" else 1
