"""Check the values that leave the sandbox, before the host converts them to JSON."""

import re
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from math import isfinite
from pathlib import PurePath
from typing import Any

MAX_VALUE_BYTES = 64 * 1024 * 1024
_ITEM_BYTES = 64
_CONTAINER_TYPES = (dict, list, tuple, set, frozenset)
_SCALAR_TYPES = (type(None), int, Decimal, date, time, timedelta, PurePath)
# Monty sends an object that the host cannot hold as its repr, in a plain string.
_OBJECT_REPR = re.compile(
    r"range\([-\d, ]+\)|dict_(keys|values|items)\(\[.*\]\)"
    r"|<[\w.]+ object(; span=.*)?>|<function \S+ at 0x\w+>"
)


def measure_value(value: Any) -> int:
    """Return the size of `value` with shared items expanded, or any size over `MAX_VALUE_BYTES`.

    After `a = [a, a]` forty times, `a` is small in the sandbox and has 2**40 items as JSON.
    """
    size = 0
    for item in _walk_items(value):
        size += _ITEM_BYTES + (len(item) if isinstance(item, str | bytes) else 0)
        if size > MAX_VALUE_BYTES:
            break
    return size


def check_arguments(function_name: str, args: dict[str, Any], code: str) -> None:
    """Raise `TypeError` for a value that the tool would receive as a description of itself."""
    for item in _walk_items(args):
        if not _has_json_form(item, code):
            raise TypeError(
                f"{function_name}() takes JSON data, not {item!r:.100}. "
                "Convert it to a list, a dict, a string or a finite number"
            )


def _has_json_form(item: Any, code: str) -> bool:
    match item:
        case str():
            return not _OBJECT_REPR.fullmatch(item) or f"'{item}'" in code or f'"{item}"' in code
        case float():
            return isfinite(item)
        case bytes():
            return b"\0" not in item and item.decode(errors="ignore").encode() == item
    return isinstance(item, _SCALAR_TYPES + _CONTAINER_TYPES)


def _walk_items(value: Any) -> Iterator[Any]:
    stack = [value]
    while stack:
        yield (item := stack.pop())
        if isinstance(item, _CONTAINER_TYPES):
            stack += item
        # An instance of a script's class has `attributes`.
        fields = item if isinstance(item, dict) else getattr(item, "attributes", None)
        if fields:
            stack += fields.values()
