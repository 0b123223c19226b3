"""Remove credentials from text and values before they are sent, shown or stored."""

from collections.abc import Iterable
from copy import copy
from typing import Any

import msgspec

from ferrule.media import File, Image
from ferrule.secret_detection import REDACTED, list_secret_forms, redact_credentials
from ferrule.serialization import render_result, to_jsonable


class Redactor:
    """Replaces known `secrets`, also in their URL-encoded and JSON-escaped forms."""

    __slots__ = ("secrets",)

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = list_secret_forms(secrets)

    def redact_text(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, REDACTED)
        return text

    def redact_value(self, value: Any) -> Any:
        """Return `value` without secrets, with the same type wherever it can be copied."""
        if isinstance(value, str):
            return self.redact_text(value)
        if not self._contains_secret(value):
            return value
        try:
            redacted = self._copy_redacted(value)
            if not self._contains_secret(redacted):
                return redacted
        except TypeError, ValueError, AttributeError, RecursionError:
            pass
        return self._copy_redacted(to_jsonable(value))

    def redact_error(self, text: str) -> str:
        """Also remove credentials in URLs and headers, and secret environment values."""
        return redact_credentials(self.redact_text(text))

    def _contains_secret(self, value: Any) -> bool:
        if not self.secrets:
            return False
        text, images, files = render_result(value)
        attachments: list[Image | File] = [*images, *files]
        return any(secret in text for secret in self.secrets) or any(
            self._redact_attachment(each) != each for each in attachments
        )

    def _redact_attachment(self, attachment: Image | File) -> Image | File:
        data = attachment.data
        for secret in self.secrets if isinstance(attachment, File) else ():
            for encoding in ("utf-8", "utf-16-le"):
                data = data.replace(secret.encode(encoding), REDACTED.encode(encoding))
        return msgspec.structs.replace(attachment, data=data, url=self.redact_text(attachment.url))

    def _copy_redacted(self, value: Any) -> Any:
        redact = self.redact_value
        if isinstance(value, dict):
            result = copy(value)
            result.clear()
            result.update((redact(key), redact(item)) for key, item in value.items())
            return result
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(redact, value))
        if isinstance(value, bytes):
            return self.redact_text(value.decode()).encode()
        if isinstance(value, str):
            return redact(value)
        if isinstance(value, Image | File):
            return self._redact_attachment(value)
        fields = {name: getattr(value, name, None) for name in to_jsonable(value)}
        return value.__replace__(
            **{name: redact(item) for name, item in fields.items() if self._contains_secret(item)}
        )
