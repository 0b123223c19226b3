"""Keep the digits of numbers: one that a float would alter is sent on as a `Decimal`."""

from decimal import Decimal
from math import isfinite
from typing import Any

import msgspec

from ferrule.dialects.json_values import parse_exact_number
from ferrule.providers.json_codec import encode_json
from ferrule.tools.coercion import Path, Problem
from ferrule.tools.parameters import SchemaParameters
from ferrule.tools.string_coercion import FloatLiteral, parse_string_value


def _parse_finite_number(literal: str) -> float | Decimal:
    if not isfinite(number := parse_exact_number(literal)):
        raise ValueError("a number is out of range")
    return number


decode_exact_json = msgspec.json.Decoder(float_hook=_parse_finite_number).decode


def convert_to_floats(value: Any) -> Any:
    """Return a copy of `value` with a float for each `Decimal`."""
    return msgspec.json.decode(encode_json(value))


class ExactParameters(SchemaParameters):
    """Coerces arguments as floats, and then validates and returns the model's own digits."""

    takes_exact_numbers = True

    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        values, problems = super().validate(convert_to_floats(args))
        rounding_problems: list[Problem] = []
        exact_values = _restore_digits(values, args, (), rounding_problems)
        # A bound or `multipleOf` may hold for only one of a number and its nearest float.
        if exact_values != values and not rounding_problems:
            if self._validator.is_valid(exact_values):
                return exact_values, [problem for problem in problems if _is_structural(problem)]
            problems = problems or [((), "have a number whose exact value violates the schema")]
        return exact_values, problems + rounding_problems


def _is_structural(problem: Problem) -> bool:
    return not problem[1].startswith("failed a check")


def _restore_digits(value: Any, original: Any, path: Path, problems: list[Problem]) -> Any:
    """Return the coerced `value` with each number as it is written in `original`."""
    if isinstance(value, dict | list):
        if isinstance(original, str):
            original = parse_string_value(original.strip(), "object")
        if isinstance(value, dict):
            return {
                key: _restore_digits(item, original[key], (*path, key), problems)
                for key, item in value.items()
            }
        return [
            _restore_digits(item, original[index], (*path, index), problems)
            for index, item in enumerate(value)
        ]
    if isinstance(original, FloatLiteral):
        original = original.text
    if isinstance(original, str) and type(value) in (int, float):
        try:
            original = parse_exact_number(original.strip())
        except ValueError:
            problems.append((path, "is not a number in range"))
    if type(original) is not Decimal:
        return value
    if type(value) is float:
        return original
    if value != original and not problems:
        problems.append((path, f"must be an integer, not {original!s:.100}"))
    return value
