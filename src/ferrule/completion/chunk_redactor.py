"""Remove secrets from the chunks of one response, across which a secret may be split."""

import re

from ferrule.events import Event, PartialOutput, Reasoning, Text
from ferrule.redaction import Redactor

PREFIX_LENGTH = 6
"""Text is buffered once it matches this much of a secret. Shorter matches are ordinary words."""


class ChunkRedactor:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        prefixes = (re.escape(secret[:PREFIX_LENGTH]) for secret in redactor.secrets)
        self._find_prefix = re.compile("|".join(prefixes)).search
        self._published_tail = ""
        self._buffer = ""
        self._buffer_type: type[Text | Reasoning] = Text

    def redact_events(self, events: list[Event]) -> list[Event]:
        """Return `events` without secrets, and without a suffix that may be the start of one."""
        redacted: list[Event] = []
        for event in events:
            if type(event) is Text or type(event) is Reasoning:
                if type(event) is not self._buffer_type:
                    redacted += self.flush_buffer()
                    self._buffer_type = type(event)
                if text := self._feed_text(event.text):
                    redacted.append(event if text == event.text else type(event)(text))
            elif not (type(event) is PartialOutput and self._find_prefix(repr(event.output))):
                redacted.append(event)
        return redacted

    def flush_buffer(self) -> list[Event]:
        """Return the buffered text, which did not become a secret."""
        text, self._buffer, self._published_tail = self._buffer, "", ""
        return [self._buffer_type(text)] if text else []

    def _feed_text(self, chunk: str) -> str:
        tail = self._published_tail
        text = tail + self._buffer + chunk
        if not (self._buffer or self._find_prefix(text)):
            self._published_tail = text[-PREFIX_LENGTH:]
            return chunk
        text, start = self._redactor.redact_text(text), len(tail)
        while not text.startswith(tail[:start]):  # A secret began in the published text.
            start -= 1
        end = max(start, self._find_incomplete_secret(text))
        self._published_tail, self._buffer = text[:end][-PREFIX_LENGTH:], text[end:]
        return text[start:end]

    def _find_incomplete_secret(self, text: str) -> int:
        """Return the index from which `text` is the start of a secret, or its length."""
        secrets = self._redactor.secrets
        for index in range(max(len(text) - len(secrets[0]), 0), len(text) - PREFIX_LENGTH + 1):
            if any(secret.startswith(text[index:]) for secret in secrets):
                return index
        return len(text)
