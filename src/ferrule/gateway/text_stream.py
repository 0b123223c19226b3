"""Join the text of several attempts into one stream, in which nothing can be withdrawn.

The part of a new attempt that repeats the text already sent is skipped. If the attempt differs:

- After an invalid call, the earlier text stays in the model's history, so the new text follows it.
- After an interrupted response, the earlier text is a fragment. The new text is held, and follows
  it only as the preamble of calls. A different final answer is an error.
"""

from ferrule.errors import ReplyError

_SEPARATOR = "\n\n"


class TextStream:
    def __init__(self) -> None:
        self._sent_parts: list[str] = []
        """The text of the current attempt that the client has."""
        self._held_parts: list[str] = []
        self._expected = ""
        """The text that the client has of an earlier attempt, until this one passes it."""
        self._matched_length = 0
        self._has_diverged = self._is_fragment = False

    def start_attempt(self, *, was_interrupted: bool) -> None:
        if self._sent_parts:
            self._expected, self._is_fragment = "".join(self._sent_parts), was_interrupted
        self._sent_parts, self._held_parts = [], []
        self._matched_length, self._has_diverged = 0, False

    def feed(self, text: str) -> str:
        """Return the text to send for the next chunk of the current attempt."""
        if self._sent_parts:
            self._sent_parts.append(text)
            return text
        self._held_parts.append(text)
        if not self._expected:
            return self._release_text() if text.strip() else ""  # Clients reject blank blocks.
        start, self._matched_length = self._matched_length, self._matched_length + len(text)
        expected = self._expected[start : self._matched_length]
        self._has_diverged |= not text.startswith(expected)
        if self._has_diverged:
            return "" if self._is_fragment else self._release_as_paragraph()
        if self._matched_length < len(self._expected):
            return ""
        self._release_text()
        return text[len(expected) :]

    def finish(self, *, has_calls: bool) -> str:
        """Return the remaining text of the last attempt, or raise `ReplyError`."""
        held_text = "".join(self._held_parts).strip()
        if not (self._expected and held_text) or held_text == self._expected.strip():
            return ""
        if self._is_fragment and not has_calls:
            raise ReplyError(
                "The upstream response was interrupted, and the retry did not continue the text "
                "that was already sent. Send the request again.",
                retryable=True,
            )
        return self._release_as_paragraph()

    def _release_as_paragraph(self) -> str:
        return _SEPARATOR + self._release_text().lstrip() if self._has_held_text() else ""

    def _has_held_text(self) -> bool:
        return any(map(str.strip, self._held_parts))

    def _release_text(self) -> str:
        text = "".join(self._held_parts)
        self._sent_parts, self._held_parts, self._expected = [text], [], ""
        return text
