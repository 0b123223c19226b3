"""Serialize a tool result to the text, images and files that a model receives."""

from collections.abc import Iterator, Sequence, Set, ValuesView
from contextlib import suppress
from enum import Enum
from itertools import islice
from math import inf, isfinite, log10
from typing import Any
lazy from dataclasses import fields
lazy from decimal import Decimal

import msgspec

from ferrule.media import File, Image
from ferrule.secret_detection import redact_credentials

MAX_ITEMS = 1_000_000  # read from an iterator, which may be infinite
_MAX_DEPTH = 150
_MAX_INT_BITS = 14_000  # just under Python's limit on int-to-str conversion
_NOT_FINITE = {inf: "Infinity", -inf: "-Infinity"}
# to_csv comes before to_dict, which drops the rows of a table whose index repeats.
_EXPORT_METHODS = ("model_dump", "isoformat", "_asdict", "to_csv", "to_dict", "tolist")


def to_jsonable(value: Any) -> Any:
    """Return `value` as plain JSON data. Never raises: other values become strings."""
    if type(value) is bool or (type(value) is str and value.isascii()):
        return value
    return _JSONConverter().convert(value)


def render_result(value: Any) -> tuple[str, tuple[Image, ...], tuple[File, ...]]:
    """Return the text, images and files of a tool result. Never raises."""
    if type(value) is str and value.isascii() and value.strip():
        return value, (), ()
    converter = _JSONConverter()
    data = converter.convert(value)
    if data == "":  # some servers refuse empty content
        data = "(empty string)"
    elif type(data) is not str or data.isspace():
        data = msgspec.json.encode(data).decode()
    return data, tuple(converter.images), tuple(converter.files)


class _JSONConverter:
    """Converts one value to JSON data, and collects its images and files."""

    __slots__ = ("_ancestors", "_has_cycle", "files", "images")

    def __init__(self) -> None:
        self.images: list[Image] = []
        self.files: list[File] = []
        self._ancestors: dict[int, Any] = {}
        self._has_cycle = False

    def convert(self, value: Any, depth: int = 0) -> Any:
        value_type: Any = type(value)
        if value_type is str:
            return value if value.isascii() else _escape_surrogates(value)
        if value_type is int:
            return value if value.bit_length() < _MAX_INT_BITS else _format_large_integer(value)
        if value_type is float:
            return value if isfinite(value) else _NOT_FINITE.get(value, "NaN")
        if value_type is bool or value is None:
            return value
        if (identity := id(value)) in self._ancestors:
            self._has_cycle = True
            return "[repeats a value above]"
        if depth > _MAX_DEPTH:
            return "[nested too deeply to show]"
        self._ancestors[identity] = value
        try:
            return self._convert_object(value, depth + 1)
        except Exception as error:
            return self.convert(_format_unconvertible(value, error))
        finally:
            # A cyclic graph has exponentially many paths, so each object is serialized once.
            if not self._has_cycle or value_type.__hash__ not in (None, object.__hash__):
                del self._ancestors[identity]

    def _convert_object(self, value: Any, depth: int) -> Any:
        value_type, convert = type(value), self.convert
        if value_type is list or value_type is tuple:
            return [convert(item, depth) for item in value]
        if value_type is dict:
            converted: dict[str, Any] = {}
            for key, item in value.items():
                if type(key) is not str or not (key.isascii() or key is _escape_surrogates(key)):
                    key = self._convert_key(key, value, converted, depth)
                converted[key] = convert(item, depth)
            return converted
        if isinstance(value, Image):
            self.images.append(value)
            return "[image]"
        if isinstance(value, File):
            self.files.append(value)
            return f"[file {value.name}]" if value.name else "[file]"
        if isinstance(value, Set):  # sorted, so that the text is the same in every process
            items = [convert(item, depth) for item in value]
            is_numeric = all(type(item) in (int, float) for item in items)
            return sorted(items) if is_numeric else sorted(items, key=str)
        return convert(_simplify_object(value), depth)

    def _convert_key(
        self, key: Any, source: dict[Any, Any], converted: dict[str, Any], depth: int
    ) -> str:
        data = self.convert(key, depth)
        text: str = data if type(data) is str else msgspec.json.encode(data).decode()
        if text in converted or (text != key and text in source):  # 1 beside "1"
            return f"{text} (key {len(converted) + 1})"
        return text


def _simplify_object(value: Any) -> Any:
    """Convert `value` one level towards JSON data. Its children are not converted."""
    value_type: Any = type(value)
    if isinstance(value, Enum):
        return value.value
    for base, exact in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, base):
            return exact(value)  # type: ignore[arg-type]
    if isinstance(value, bytes | bytearray | memoryview):
        return _format_bytes(bytes(value))
    if isinstance(value, BaseException):
        return redact_credentials(f"{value_type.__name__}: {value}")
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(value_type, "__dataclass_fields__"):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if hasattr(value_type, "dtype") and getattr(value.dtype, "kind", "") == "M":
        value = value.astype(str)  # as a list, NumPy's dates would be counts of nanoseconds
    for method in _EXPORT_METHODS:
        if hasattr(value_type, method):
            return getattr(value, method)()
    if hasattr(value_type, "keys") and hasattr(
        value_type, "__getitem__"
    ):  # mappings, and database rows
        keys = list(value.keys())
        return {key: value[key] for key in keys} if len({*keys}) == len(keys) else [keys, [*value]]
    if isinstance(value, Sequence | Iterator | ValuesView):
        items = list(islice(value, MAX_ITEMS + 1))
        return items if len(items) <= MAX_ITEMS else [*items[:-1], "[more items are left out]"]
    if value_type.__str__ is object.__str__ and value_type.__repr__ is object.__repr__:
        names = getattr(value, "__dict__", None) or getattr(value_type, "__slots__", ())
        public = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
        return public or f"<{value_type.__name__}>"
    return str(value)


def _escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which `os.listdir` returns for undecodable file names."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()
    return text


def _format_bytes(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    return f"[{len(data)} bytes of binary data: {data[:64].hex()}{'...' * (len(data) > 64)}]"


def _format_large_integer(number: int) -> str:
    """Format an integer that `str` rejects. The time is quadratic in the number of digits."""
    if number.bit_length() > 30 * _MAX_INT_BITS:
        return f"[an integer of about {int(number.bit_length() * log10(2))} digits]"
    return str(Decimal(number))


def _format_unconvertible(value: Any, error: Exception) -> str:
    with suppress(Exception):
        if isinstance(value, Iterator):
            return f"[reading the result failed: {_simplify_object(error)}]"
        return str(value)
    return f"<{type(value).__name__}>"
