"""Keep a model's control tokens, such as `<|im_end|>`, from taking effect inside text.

llama.cpp tokenizes the whole rendered prompt with special tokens enabled, so a tool result could
end its own turn and forge another. An invisible character inside the token prevents the match.
"""

import mmap
import re
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_SEPARATOR = "\N{WORD JOINER}"
# GGUF value types: 8 is a string, 9 is an array, and the others have these `struct` formats.
_STRING, _ARRAY = 8, 9
_SCALAR_FORMATS = "BbHhIif?..Qqd"
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4


class ControlTokenEscaper:
    """Escapes `tokens` in every string of a JSON value, and reverses that in the model's output."""

    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = [token for token in tokens if len(token) > 1]
        # A lookahead matches each first character alone, so overlapping tokens are all escaped.
        self._unescaped = re.compile(f"(?={_join_patterns(map(re.escape, tokens))})(.)", re.DOTALL)
        escaped = (f"{_SEPARATOR}?".join(map(re.escape, token)) for token in tokens)
        self._escaped = re.compile(f"(?={_join_patterns(escaped)})(.){_SEPARATOR}", re.DOTALL)

    def escape[T](self, value: T) -> T:
        return _map_strings(value, lambda text: self._unescaped.sub(rf"\1{_SEPARATOR}", text))

    def unescape[T](self, value: T) -> T:
        return _map_strings(
            value, lambda text: self._escaped.sub(r"\1", text) if _SEPARATOR in text else text
        )


def read_control_tokens(path: Path, chat_template: str) -> list[str]:
    """Return the control tokens of a GGUF file, and the added tokens that its template uses."""
    metadata = _read_metadata(path)
    pairs = zip(
        metadata.get("tokenizer.ggml.tokens", ()),
        metadata.get("tokenizer.ggml.token_type", ()),
        strict=False,
    )
    special = [
        (token.decode(errors="replace"), token_type)
        for token, token_type in pairs
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    return [
        token
        for token, token_type in special
        if token.strip() and (token_type != _USER_DEFINED or token in chat_template)
    ]


def _read_metadata(path: Path) -> dict[str, Any]:
    # `gguf.GGUFReader` creates two NumPy arrays for each token, which takes seconds.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def read_numbers(layout: str) -> tuple[Any, ...]:
            return struct.unpack(layout, data.read(struct.calcsize(layout)))

        def read_value(value_type: int) -> Any:
            if value_type == _STRING:
                return data.read(int.from_bytes(data.read(8), "little"))
            if value_type != _ARRAY:
                return read_numbers(f"<{_SCALAR_FORMATS[value_type]}")[0]
            item_type, length = read_numbers("<IQ")
            if item_type in (_STRING, _ARRAY):
                return [read_value(item_type) for _ in range(length)]
            return read_numbers(f"<{length}{_SCALAR_FORMATS[item_type]}")

        *_, field_count = read_numbers("<4sIQQ")
        return {
            read_value(_STRING).decode(): read_value(*read_numbers("<I"))
            for _ in range(field_count)
        }


def _join_patterns(patterns: Iterable[str]) -> str:
    return "|".join(patterns) or "(?!)"


def _map_strings[T](value: T, transform: Callable[[str], str]) -> T:
    result: Any = value
    if isinstance(value, str):
        result = transform(value)
    elif isinstance(value, dict):
        result = {_map_strings(k, transform): _map_strings(v, transform) for k, v in value.items()}
    elif isinstance(value, list):
        result = [_map_strings(item, transform) for item in value]
    return result  # type: ignore[no-any-return]
