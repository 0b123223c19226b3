"""Checks and number handling that all argument parsers share.

Inside the parsers, a number literal that `float` would alter is a `Decimal`. `ToolCall.args`
contains one only for a gateway client's tool: see `arguments.resolve_numbers`.
"""

from math import isfinite
from typing import Any
lazy from decimal import Decimal

from ferrule.providers.backend import MAX_NESTING

TRUNCATED = "it was cut off before its end"
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


def parse_exact_number(literal: str) -> float | Decimal:
    """Return `literal` as a float if that keeps every digit, and otherwise as a `Decimal`."""
    number = float(literal)
    if repr(number) == literal:
        return number
    try:
        return Decimal(literal)
    except ArithmeticError:
        raise ValueError("a number's exponent is out of range") from None


def check_json_value(value: Any, depth: int = 0) -> None:
    """Raise `ValueError` for lone surrogates, non-finite numbers and excessive nesting."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ValueError("a string contains half of a surrogate pair") from None
    elif isinstance(value, (dict, list)):
        if depth >= MAX_NESTING:
            raise ValueError(TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if not (type(item) is int or (type(item) is str and item.isascii())):
                check_json_value(item, depth + 1)
    elif not (value is None or isinstance(value, int)) and not isfinite(value):
        raise ValueError("NaN and infinity are not JSON numbers")
