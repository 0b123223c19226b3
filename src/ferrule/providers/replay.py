"""Rebuild the blocks of an assistant turn from a message and the layout in its `extra`.

`extra` holds no copy of the message's text or calls. An edit to the message therefore reaches the
provider, and text that a hook removes is not stored.
"""

from binascii import crc32
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

Block = dict[str, Any]


def describe_text(parts: Sequence[str]) -> dict[str, Any]:
    """Return the data with which `restore_text` splits a message's content into `parts` again."""
    text = "".join(parts)
    leading, stripped, trailing = _split_whitespace(text)
    return {
        "lengths": [len(part) for part in parts],
        "padding": [leading, trailing],
        "checksum": _compute_checksum(stripped),
    }


def restore_text(description: dict[str, Any] | None, content: str) -> list[str] | None:
    """Return the original parts of `content`, or None if it was edited."""
    stripped = content.strip()
    if not description or description["checksum"] != _compute_checksum(stripped):
        return None
    text = stripped.join(description["padding"])
    offsets = accumulate(description["lengths"], initial=0)
    return [text[start:end] for start, end in pairwise(offsets)]


def fill_layout(
    layout: Iterable[Block | str], texts: Sequence[Block | None], calls: Sequence[Block]
) -> list[Block]:
    """Replace the "text" and "call" slots in `layout`, and append the blocks that have no slot."""
    pending = {"text": iter(texts), "call": iter(calls)}
    blocks = [slot if isinstance(slot, dict) else next(pending[slot], None) for slot in layout]
    return [block for block in (*blocks, *pending["text"], *pending["call"]) if block]


def _split_whitespace(text: str) -> tuple[str, str, str]:
    stripped = text.strip()
    start = len(text) - len(text.lstrip())
    return text[:start], stripped, text[start + len(stripped) :]


def _compute_checksum(text: str) -> int:
    return crc32(text.encode(errors="replace"))
