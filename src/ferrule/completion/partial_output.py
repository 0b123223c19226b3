"""Parse structured output while it streams."""

import re
from typing import Any

from pydantic_core import from_json

from ferrule.dialects import ParsedResponse
from ferrule.events import Event, PartialOutput, Text
from ferrule.messages import copy_json
from ferrule.providers.backend import ArgumentsDelta
from ferrule.tools import AnyTool

MIN_GROWTH_RATIO = 1 / 32
"""Each snapshot parses the whole prefix, so only geometric spacing keeps total time linear."""
_ARGUMENTS_LABEL = (
    r"""["'*\s,]{1,16}(?:Action Input|input|arguments|parameters)["*]{0,2}:[*\s]{0,16}"""
)
"""What stands between a tool's name and its arguments in a call that is written as text."""
_MAX_CALL_HEADER_CHARS = 256


class PartialOutputParser:
    """Builds `PartialOutput` events from a native or text call of the output tool, or from JSON."""

    def __init__(self, output_tool: AnyTool) -> None:
        self._tool = output_tool
        self._is_wrapped = output_tool.name == "final_answer" and [*output_tool.args] == ["value"]
        self._call_index: int | None = None
        self._call_header = re.compile(rf"\b{output_tool.wire_name}{_ARGUMENTS_LABEL}(?=[{{\[])")
        self._is_text_call = False
        self._text_tail = ""
        self._buffer = bytearray()
        self._parsed_length = 0
        self._last_output: Any = None

    def feed_arguments(self, delta: ArgumentsDelta) -> list[Event]:
        if self._call_index is None and delta.name == self._tool.wire_name:
            self._call_index, self._buffer, self._parsed_length = delta.index, bytearray(), 0
        return self._append_text(delta.text) if delta.index == self._call_index else []

    def feed_raw_text(self, text: str) -> list[Event]:
        """Read response text that still has its call markup."""
        if self._call_index is not None:
            return []
        if self._is_text_call:
            return self._append_text(text)
        text = self._text_tail + text
        if match := self._call_header.search(text):
            self._is_text_call, self._buffer, self._parsed_length = True, bytearray(), 0
            return self._append_text(text[match.end() :])
        self._text_tail = text[-_MAX_CALL_HEADER_CHARS:]
        return []

    def feed_text(self, events: list[Event]) -> list[Event]:
        """Read the text that remains after call markup is removed."""
        if self._call_index is not None or self._is_text_call:
            return []
        return self._append_text("".join(event.text for event in events if type(event) is Text))

    def finish(self, parsed: ParsedResponse) -> list[Event]:
        """Return the last snapshot, which `MIN_GROWTH_RATIO` may have skipped."""
        for call in parsed.calls:
            if call.name == self._tool.name and not call.problem:
                return self._create_events(copy_json(call.args))
        return [] if parsed.calls else self._parse_prefix(parsed.content.encode(errors="replace"))

    def _append_text(self, text: str) -> list[Event]:
        self._buffer += text.encode(errors="replace")
        if len(self._buffer) <= self._parsed_length * (1 + MIN_GROWTH_RATIO):
            return []
        self._parsed_length = len(self._buffer)
        return self._parse_prefix(bytes(self._buffer))

    def _parse_prefix(self, data: bytes) -> list[Event]:
        data = data.lstrip().removeprefix(b"```json").lstrip(b"` \r\n")
        if not data.startswith((b"{", b"[")):
            return []
        try:
            return self._create_events(from_json(data, allow_partial="trailing-strings"))
        except ValueError:
            return []  # The dialect may still repair the complete response.

    def _create_events(self, output: Any) -> list[Event]:
        if self._is_wrapped and isinstance(output, dict) and output.keys() <= {"value"}:
            output = output.get("value")
        if output in (None, {}, self._last_output):
            return []
        self._last_output = output
        return [PartialOutput(output)]
