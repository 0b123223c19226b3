"""Parse a string argument whose schema expects another type."""

import re
from typing import Any, Self
lazy import ast
lazy import json

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_MAX_PYTHON_LITERAL_LENGTH = 100_000


class FloatLiteral(float):
    """A float with its source text, for a Decimal in a container that arrived as a string."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def build_unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dict from `pairs`. Raise `ValueError` if a key has two different values."""
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value is not result[key] and repr(value) != repr(result[key]):
                raise ValueError(f"{key!r} is given twice, with different values")
    return result


def parse_string_value(text: str, expected_type: str) -> Any:
    """Return the value in `text`, which may not be of `expected_type`, or raise `ValueError`."""
    if expected_type in ("array", "object"):
        return _parse_container(text)
    if integer := re.fullmatch(r"([+-]?\d+)(\.0*)?", text):
        return float(text) if integer[2] and expected_type == "number" else int(integer[1])
    if expected_type == "number" and "_" not in text:
        return float(text)
    if text.lower() not in _CONSTANTS:
        raise ValueError("text is not a JSON scalar")
    return _CONSTANTS[text.lower()]


def _parse_container(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=build_unique_dict, parse_float=FloatLiteral)
    except json.JSONDecodeError:
        if len(text) > _MAX_PYTHON_LITERAL_LENGTH or not text.startswith(("[", "{")):
            raise
    # Models also write Python literals. Only one that round-trips is unambiguous.
    try:
        value = ast.literal_eval(text)
        if repr(value).replace(" ", "") == text.replace(" ", ""):
            return json.loads(json.dumps(value))
    except SyntaxError, TypeError, MemoryError:
        pass
    raise ValueError("text is neither JSON nor a Python literal")
