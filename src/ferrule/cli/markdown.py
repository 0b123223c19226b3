"""Render a streamed answer as Markdown.

A complete block is printed once. Only the tail of the incomplete block is redrawn, so the cost is
linear in the length of the answer.
"""

import re
from collections import deque
from io import StringIO
from itertools import dropwhile
from typing import TextIO

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from ferrule.events import Event, ModelResponded, Note, Retry, Text
from ferrule.trace.plain import visible

_MAX_PREVIEW_LENGTH = 3000
_MAX_HIGHLIGHT_LENGTH = 10_000  # Highlighting longer code would stall the stream.
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
# This preset disables HTML, so that text such as <name> is not dropped.
_PARSER = MarkdownIt("js-default")


class LiveMarkdown:
    """An observer. It stops its live display at each stored event, so that a trace can print."""

    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file)
        self._live: Live | None = None
        self._has_response_text = False
        self.has_rendered_answer = False
        """Whether the latest response was a final answer whose text was streamed."""
        self._reset_buffers()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Text) and not event.path:
            self._has_response_text = True
            self._append_text(event.text)
        elif isinstance(event, ModelResponded) and not event.path:
            self.close(discard=bool(event.feedback))
            self.has_rendered_answer = self._has_response_text and not event.message.tool_calls
            self._has_response_text = False
        elif event.stored and not isinstance(event, Note):  # A trace defers its notes.
            self.close(discard=isinstance(event, Retry))

    def close(self, *, discard: bool = False) -> None:
        live, self._live = self._live, None
        if live is None:
            return
        remaining_text = "".join(self._block) + self._line.getvalue()
        self._tail.clear()
        live.stop()
        if not discard:
            self._print_block(remaining_text)
        elif self._has_printed_block:
            self._console.rule("the response above was discarded", style="yellow")
        self._reset_buffers()

    def _reset_buffers(self) -> None:
        self._block: list[str] = []
        self._line = StringIO()
        self._tail: deque[str] = deque(maxlen=_MAX_PREVIEW_LENGTH)
        self._fence = ""
        self._has_printed_block = False

    def _append_text(self, text: str) -> None:
        if self._live is None:
            self._live = Live(
                console=self._console,
                get_renderable=self._render_preview,
                refresh_per_second=8,
                transient=True,
            )
            self._live.start()
        for segment in StringIO(text):
            after_blank = self._block and not (self._line.tell() or self._block[-1].strip())
            # An indented line may continue the preceding list.
            if after_blank and not self._fence and not segment[0].isspace():
                block, self._block = self._block, []
                self._tail.clear()
                self._live.refresh()
                self._print_block("".join(block))
            self._line.write(segment)
            self._tail.extend(segment)
            if segment.endswith("\n"):
                self._end_line()

    def _end_line(self) -> None:
        line, self._line = self._line.getvalue(), StringIO()
        self._block.append(line)
        if fence := _FENCE.match(line):
            if not self._fence:
                self._fence = fence[1]
            elif line.strip() == fence[1] and fence[1].startswith(self._fence):
                self._fence = ""

    def _print_block(self, text: str) -> None:
        if text.strip():
            self._console.print(SegmentLines(self._render_lines(text), new_lines=True))
            self._has_printed_block = True

    def _render_preview(self) -> RenderableType:
        text = "".join(self._tail)
        if len(text) == _MAX_PREVIEW_LENGTH and self._fence:
            text = f"{self._fence}\n{text}"
        lines = self._render_lines(text) if text else []
        return SegmentLines(lines[-max(self._console.height - 2, 1) :], new_lines=True)

    def _render_lines(self, text: str) -> list[list[Segment]]:
        markdown = Markdown("", hyperlinks=False)  # Print each link's URL.
        markdown.parsed = _PARSER.parse(visible(text))
        for token in markdown.parsed:
            if len(token.content) > _MAX_HIGHLIGHT_LENGTH:
                token.info = ""  # The language of a code block.
        lines = self._console.render_lines(markdown, pad=False)
        gap: list[list[Segment]] = [[]] if self._has_printed_block else []
        return gap + list(dropwhile(lambda line: not any(part.text for part in line), lines))
