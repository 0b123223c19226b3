"""Pass streamed text through as it arrives, without markup.

The filter runs the scanner that also parses the complete response. It buffers everything from the
first possible call, and `finish` reconciles the output with the parsed response, so the final text
does not depend on how the stream was split.
"""

import re
from collections.abc import Callable, Sequence

from ferrule.dialects.markup import CHUNK_TRIGGER, TRIGGER, is_bare_call_start
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.events import Reasoning, Retry, Text
from ferrule.tools import Toolset
lazy from ferrule.dialects.scanner import Scanner

StreamEvent = Text | Reasoning | Retry

_MATCH_ANYTHING = re.compile("").search
_RESCAN_THRESHOLD = 512
_RETRACTED = "the text so far was not the answer"


class StreamFilter:
    """Filters the text of one streamed response. A `Retry` means: discard the text so far."""

    def __init__(
        self, create_scanner: Callable[[], Scanner], tools: Toolset | None, *, eager: bool
    ) -> None:
        self._create_scanner = create_scanner
        self._scanner = create_scanner() if eager else None
        self._tools = tools
        self._needs_scan = _MATCH_ANYTHING
        self._text_parts: list[str] = self._scanner.text_parts if self._scanner else []
        self._scanned_count = 0  # Later parts came through the fast path.
        self._emitted_count = 0
        self._buffer: list[str] = []
        self._buffer_size = 0
        self._rescan_size = 0
        self._previous_char = ""
        self._is_in_reasoning = False

    def feed(self, event: Text) -> Sequence[StreamEvent]:
        """Return the events that can be emitted now."""
        if self._needs_scan(event.text) is None:
            self._text_parts.append(event.text)
            return (event,)
        if self._is_in_reasoning and not TRIGGER.search(event.text):
            return (Reasoning(event.text),)
        self._buffer.append(event.text)
        self._buffer_size += len(event.text)
        if self._buffer_size < self._rescan_size:
            return ()
        return self._scan(is_final=False)

    def finish(self, parsed: ParsedResponse) -> Sequence[StreamEvent]:
        """Return the events for buffered text that is not part of a call."""
        events = self._scan(is_final=True) if self._buffer and self._scanner else []
        self._count_fast_path_text()
        emitted = "".join(self._text_parts[: self._emitted_count]).lstrip()
        content = parsed.content.lstrip()
        if content.startswith(emitted):
            rest = content[len(emitted) :]
        elif content.rstrip() == emitted.rstrip():
            rest = ""
        else:
            events.append(Retry(_RETRACTED))
            rest = content
        return [*events, Text(rest)] if rest else events

    def _count_fast_path_text(self) -> None:
        if len(self._text_parts) > self._scanned_count:
            text = "".join(self._text_parts[self._scanned_count :])
            self._previous_char = text[-1:] or self._previous_char
            self._emitted_count = self._scanned_count = len(self._text_parts)

    def _scan(self, is_final: bool) -> list[StreamEvent]:
        self._count_fast_path_text()
        text = "".join(self._buffer)
        if self._scanner is None:
            if not self._text_parts and not CHUNK_TRIGGER.search(text):
                is_call = is_bare_call_start(text, 0, self._tools, False)
                if is_call is None:
                    self._set_buffer(text)
                    return []
                if not is_call:
                    self._set_buffer("")
                    self._text_parts.append(text)
                    self._needs_scan = CHUNK_TRIGGER.search
                    return [Text(text)]
            self._scanner = self._create_scanner()
            self._scanner.text_parts = self._text_parts
            self._scanner.is_at_start = not self._text_parts
        scanner = self._scanner
        retraction_count, reasoning_count = scanner.retraction_count, len(scanner.reasoning_parts)
        text = self._previous_char + text
        end = scanner.scan(text, len(self._previous_char), is_final)
        self._previous_char = text[end - 1 : end]
        self._set_buffer(text[end:])
        self._scanned_count = len(self._text_parts)
        self._is_in_reasoning = scanner.is_in_reasoning and not self._buffer
        self._needs_scan = (
            _MATCH_ANYTHING
            if self._buffer or scanner.needs_every_chunk()
            else scanner.trigger.search
        )

        events: list[StreamEvent] = []
        if scanner.retraction_count > retraction_count and self._emitted_count:
            events.append(Retry(_RETRACTED))
            self._emitted_count = 0
        if reasoning := "".join(scanner.reasoning_parts[reasoning_count:]):
            events.append(Reasoning(reasoning))
        if (
            not is_final
            and scanner.can_emit_text()
            and (new_text := "".join(self._text_parts[self._emitted_count :]))
        ):
            events.append(Text(new_text))
            self._emitted_count = len(self._text_parts)
        return events

    def _set_buffer(self, text: str) -> None:
        """Buffer `text`. A long buffer is rescanned only after it doubles, for linear time."""
        self._buffer = [text] if text else []
        self._buffer_size = len(text)
        self._rescan_size = 2 * len(text) if len(text) > _RESCAN_THRESHOLD else 0
