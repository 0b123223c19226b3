"""Convert the result of an MCP call into a tool's return value.

Binary content becomes an `Image`, a `File` or a short note. Its base64 form is removed from the
text and from the structured content, where a model would read it as tokens.
"""

import json
import re
from base64 import b64decode
from typing import Any
from urllib.parse import unquote

from mcp import types

from ferrule.decoding import decode_text
from ferrule.errors import ToolError
from ferrule.media import File, Image
from ferrule.serialization import render_result

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_FILE_TYPE_PREFIXES = ("application/pdf", "audio/", "video/")
_MEDIA_TYPE_ALIASES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/wave": "audio/wav",
    "audio/x-wav": "audio/wav",
}
_TEXT_TYPE = r"text/.*|.*[/+](?:json|xml|yaml)"
_BASE64_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "JVBERi0": "application/pdf",
}
_DATA_URL = r"data:([\w.+-]+/[\w.+-]+)(?:;[\w-]+=[\w-]+)*;base64,([A-Za-z0-9+/]+=*)"
# In free text, shorter base64 is more likely to be a value that the model needs verbatim.
_MIN_INLINE_LENGTH = 256
_BASE64_RUN = (
    rf"(?<![A-Za-z0-9+/])(?=(?:[A-Za-z0-9+/]|\\/){{{_MIN_INLINE_LENGTH}}})"
    r"(?:[A-Za-z0-9+/]++|\\/)++=*"  # JSON may escape "/".
)


def convert_result(result: types.CallToolResult) -> Any:
    """Return the text, structured content and attachments: one value, or a list of several."""
    converter = _ContentConverter()
    parts = [converter.convert_block(block) for block in result.content]
    text = "\n".join(part for part in parts if part is not None)
    data = result.structured_content
    if data is not None and _is_redundant(data, text, result.content):
        data = None
    data, text = converter.replace_in_value(data), converter.replace_in_text(text)
    if result.is_error:
        raise ToolError(
            text or (render_result(data)[0] if data else "The tool failed without a message.")
        )
    values = [*([text] if text else []), *([] if data is None else [data]), *converter.attachments]
    return values[0] if len(values) == 1 else values or ""


def _is_redundant(data: Any, text: str, blocks: list[types.ContentBlock]) -> bool:
    """Return whether the structured content only repeats the text or the content blocks."""
    candidates = [data]
    if isinstance(data, dict) and len(data) == 1:  # Servers wrap a plain value in an object.
        candidates += data.values()
    if text and text in candidates:
        return True
    if blocks and isinstance(candidates[-1], list) and len(candidates[-1]) == len(blocks):
        dumped = [block.model_dump(by_alias=True, exclude_none=True) for block in blocks]
        if dumped == candidates[-1]:
            return True
    try:
        return json.loads(text) in candidates
    except ValueError, RecursionError:
        return False


class _ContentConverter:
    """Collects the attachments of one result, each once."""

    def __init__(self) -> None:
        self.attachments: list[Image | File] = []
        self._placeholders: dict[str, str] = {}  # by base64 payload

    def convert_block(self, block: Any) -> str | None:
        """Return the text of a content block, or None if it became an attachment."""
        block = getattr(block, "resource", block)
        if hasattr(block, "text"):
            return str(block.text)
        uri = str(getattr(block, "uri", ""))
        if isinstance(block, types.ResourceLink):
            details = filter(None, (uri, block.name, block.mime_type, block.description))
            return f"[resource link: {', '.join(details)}]"
        payload = block.blob if hasattr(block, "blob") else block.data
        if re.fullmatch(_TEXT_TYPE, _normalize_media_type(block.mime_type or "")):
            self._placeholders[payload] = "[shown as text]"
            if text := decode_text(_decode_base64(payload)):
                return text
            del self._placeholders[payload]
        placeholder = self._add_payload(payload, block.mime_type or "", uri)
        return placeholder if placeholder.startswith("[not shown") else None

    def replace_in_value(self, value: Any) -> Any:
        """Return JSON `value` with a placeholder for each binary payload."""
        if isinstance(value, list):
            return [self.replace_in_value(item) for item in value]
        if isinstance(value, dict):
            key = "data" if value.get("type") in ("image", "audio") else "blob"
            payload, media_type = value.get(key), value.get("mimeType")
            if isinstance(payload, str) and isinstance(media_type, str):
                value = value | {key: self._add_payload(payload, media_type)}
            return {key: self.replace_in_value(item) for key, item in value.items()}
        if isinstance(value, str):
            return self._placeholders.get(value) or self.replace_in_text(value)
        return value

    def replace_in_text(self, text: str) -> str:
        if len(text) < _MIN_INLINE_LENGTH:
            return text
        if match := re.fullmatch(_DATA_URL, text):
            return self._add_payload(match[2], match[1])
        if self._placeholders or any(signature in text for signature in _BASE64_SIGNATURES):
            return re.sub(_BASE64_RUN, self._replace_run, text)
        return text

    def _replace_run(self, match: re.Match[str]) -> str:
        payload = match[0].replace("\\/", "/")
        if payload in self._placeholders or _detect_media_type(payload):
            return self._add_payload(payload, "")
        return match[0]

    def _add_payload(self, payload: str, media_type: str, uri: str = "") -> str:
        """Attach `payload` if models accept its type, and return the text that replaces it."""
        if payload not in self._placeholders:
            media_type = _detect_media_type(payload) or _normalize_media_type(media_type)
            placeholder = f"[attached: {media_type}]"
            if media_type in _IMAGE_TYPES and (data := _decode_base64(payload)):
                self.attachments.append(Image(data, media_type))
            elif media_type.startswith(_FILE_TYPE_PREFIXES) and (data := _decode_base64(payload)):
                self.attachments.append(
                    File(data, media_type, name=unquote(uri.rpartition("/")[2]))
                )
            else:
                placeholder = f"[not shown: {f'{media_type} {uri}'.strip() or 'binary data'}]"
            self._placeholders[payload] = placeholder
        return self._placeholders[payload]


def _normalize_media_type(media_type: str) -> str:
    media_type = media_type.partition(";")[0].strip().lower()
    return _MEDIA_TYPE_ALIASES.get(media_type, media_type)


def _detect_media_type(payload: str) -> str:
    return next((t for prefix, t in _BASE64_SIGNATURES.items() if payload.startswith(prefix)), "")


def _decode_base64(payload: str) -> bytes:
    try:
        return b64decode(payload + "==")
    except ValueError:
        return b""
