"""Decode a response body, either server-sent events or one JSON document, into JSON values.

The first byte determines the format, because servers mislabel it. An event that cannot be parsed
is an error: skipping it could drop a digit from the arguments of a call.
"""

import re
from collections.abc import Callable
from typing import Any
lazy import json

from ferrule.errors import ReplyError
from ferrule.providers.json_codec import decode_json, parse_decimal

DONE = "[DONE]"
_IGNORED_PREFIX = b"\xef\xbb\xbf \t\r\n"
_METADATA_FIELDS = (b":", b"event:", b"id:", b"retry:")
_SURROGATES = rb'(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89ab]..)(?=")|(\\ud[c-f]..)|(\\ud[89ab]..)'
_MAX_PREFIX_BYTES = 2000


class SSEDecoder:
    """Call `feed` with the body, split at any offsets, and then `close`.

    `decode_event` is tried first on each event, and `decode_document` on a document. If one raises
    `ValueError`, its input is decoded as untyped JSON.
    """

    def __init__(
        self,
        decode_event: Callable[[bytes], Any] = decode_json,
        decode_document: Callable[[bytes], Any] = decode_json,
    ) -> None:
        self.is_stream: bool | None = None
        self.is_document = False
        """Whether the body was one complete JSON document."""
        self.body_prefix = b""
        """The first bytes of the body, for error messages."""
        self._decode_event, self._decode_document = decode_event, decode_document
        self._buffer: list[bytes] = []
        self._event_lines: list[bytes] = []
        """The lines of an event whose first line was not complete JSON."""
        self._in_error_event = False
        self._high_surrogate = b""

    def feed(self, data: bytes) -> list[Any]:
        """Return the events that `data` completes."""
        if self.is_stream is None:
            if not (data := data.lstrip(_IGNORED_PREFIX)):
                return []
            self.is_stream = data[0] not in b"{["
        if len(self.body_prefix) < _MAX_PREFIX_BYTES:
            self.body_prefix += data[:_MAX_PREFIX_BYTES]
        if not self.is_stream or not (b"\n" in data or b"\r" in data):
            self._buffer.append(data)
            return []
        if self._buffer:
            data = b"".join([*self._buffer, data])
        lines = data.splitlines()
        if data.endswith(b"\r"):
            # A line feed may follow, and must not count as a blank line.
            self._buffer = [b":\r"]
        else:
            self._buffer = [] if data.endswith(b"\n") else [lines.pop()]
        return self._parse_lines(lines)

    def close(self) -> list[Any]:
        """Return the remaining values. A truncated last event is dropped."""
        remainder, self._buffer = b"".join(self._buffer), []
        if not self.is_stream:
            try:
                try:
                    document = self._decode_document(remainder)
                except ValueError:
                    document = self._decode_leniently(remainder)
                self.is_document = True
                return [document]
            except ValueError:
                self.is_stream = True  # It may be JSON Lines.
        values = self._parse_lines(remainder.splitlines())
        return values + self._flush_event(is_last=True)

    def _parse_lines(self, lines: list[bytes]) -> list[Any]:
        values: list[Any] = []
        decode_event, event_lines = self._decode_event, self._event_lines
        for line in lines:
            if not line:
                if event_lines:
                    values += self._flush_event()
            elif line[:5] == b"data:" and not event_lines and not self._in_error_event:
                try:
                    values.append(decode_event(line[5:]))
                except ValueError:
                    self._parse_other_line(line, values)
            else:
                self._parse_other_line(line, values)
        return values

    def _parse_other_line(self, line: bytes, values: list[Any]) -> None:
        line = line.strip()
        if line.startswith(_METADATA_FIELDS):
            if line.startswith(b"event:"):
                self._in_error_event = line[6:].strip() == b"error"
            return
        # llama.cpp names the field `error`, and gateways append JSON with no field name.
        is_error = self._in_error_event or line.startswith(b"error:")
        text = line.removeprefix(b"data:").removeprefix(b"error:").lstrip()
        if text == b"[DONE]":
            values += [*self._flush_event(), DONE]
        elif self._event_lines:
            self._event_lines.append(text)
        elif text.startswith((b"{", b"[")):
            try:
                value = self._decode_leniently(text)
                values.append({"error": value} if is_error else value)
            except ValueError:
                self._event_lines.append(text)
        elif is_error and text:
            values.append({"error": text.decode(errors="replace")})

    def _flush_event(self, is_last: bool = False) -> list[Any]:
        text = b"\n".join(self._event_lines)
        is_multiline = len(self._event_lines) > 1
        self._event_lines.clear()
        try:
            return [self._decode_leniently(text)] if text else []
        except ValueError:
            if is_last and not (is_multiline and text.endswith(b"}")):
                return []
        raise ReplyError("the stream contains an event that is not JSON.", retryable=True)

    def _decode_leniently(self, data: bytes) -> Any:
        try:
            return decode_json(data)
        except ValueError:
            # This parser also accepts NaN, unescaped control characters and invalid UTF-8.
            text = re.sub(_SURROGATES, self._join_surrogates, data).decode(errors="replace")
            return json.loads(
                text, strict=False, parse_float=parse_decimal, parse_constant=parse_decimal
            )

    def _join_surrogates(self, match: re.Match[bytes]) -> bytes:
        """Move a high surrogate at the end of a delta to the delta that has its low surrogate."""
        if match[1] and self.is_stream:
            self._high_surrogate = match[1]
            return b""
        if match[2] and self._high_surrogate:
            high_surrogate, self._high_surrogate = self._high_surrogate, b""
            return high_surrogate + match[2]
        return rb"\ufffd" if match.lastindex else match[0]
