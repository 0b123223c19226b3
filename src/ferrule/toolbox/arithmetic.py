"""The calculator's numbers: a Fraction is exact, a Decimal is an approximation.

Every operation checks its operand sizes first, so none takes more than milliseconds.
The caller sets CONTEXT as the decimal context.
"""

import math
import operator
from collections.abc import Callable
from decimal import Context, Decimal, Underflow
from fractions import Fraction
from typing import Any

from ferrule.errors import ToolError

Number = Fraction | Decimal

MAX_DIGITS = 4000  # of a result; Python prints no integer beyond 4,300
_MAX_BITS = 33_000  # of an exact intermediate value: about 10,000 digits
CONTEXT = Context(prec=70, Emax=30_000, Emin=-30_000)
CONTEXT.traps[Underflow] = True
_EPSILON = Decimal("1e-60")
PI = Decimal("3.141592653589793238462643383279502884197169399375105820974944592307816")


def to_decimal(x: Number) -> Decimal:
    return (
        x
        if isinstance(x, Decimal)
        else _truncate_to_decimal(x.numerator) / _truncate_to_decimal(x.denominator)
    )


def _truncate_to_decimal(n: int) -> Decimal:
    """Convert the leading 400 bits of `n`; converting all of it takes quadratic time."""
    shift = max(0, n.bit_length() - 400)
    return Decimal(n >> shift) * Decimal(2) ** shift if shift else Decimal(n)


def normalize_number(x: Number | int | float) -> Number:
    """Bound an exact value's size, and remove rounding error so that sqrt(2)^2 is 2."""
    if isinstance(x, int | Fraction):
        if _count_bits(x) > _MAX_BITS and x.denominator == 1:
            raise OverflowError
        return Fraction(x) if _count_bits(x) <= _MAX_BITS else to_decimal(Fraction(x))
    x = Decimal(x)
    if not x.is_finite():
        raise ValueError
    rounded = Decimal(f"{x:.40e}")
    return rounded if abs(x - rounded) <= abs(x) * _EPSILON else x


def _count_bits(x: Fraction | int) -> int:
    return max(x.numerator.bit_length(), x.denominator.bit_length())


def _to_fraction(x: Number) -> Fraction:
    """Return `x` exactly, or raise OverflowError if its units digit is not significant."""
    if isinstance(x, Decimal) and x.adjusted() > 40:
        raise OverflowError
    return Fraction(x)


def _to_integer(x: Number, limit: float = math.inf) -> int:
    exact = _to_fraction(x)
    if exact.denominator != 1:
        raise ToolError("This function takes whole numbers only.")
    if exact > limit:
        raise OverflowError
    return exact.numerator


def _promote_operands(
    operation: Callable[[Any, Any], Number],
) -> Callable[[Number, Number], Number]:
    def apply_operation(a: Number, b: Number) -> Number:
        if isinstance(a, Fraction) and isinstance(b, Fraction):
            return operation(a, b)
        return operation(to_decimal(a), to_decimal(b))

    return apply_operation


def _add(a: Number, b: Number) -> Number:
    total = _promote_operands(operator.add)(a, b)
    cancelled = isinstance(total, Decimal) and abs(total) < abs(to_decimal(a)) * _EPSILON
    return Decimal(0) if cancelled else total


def _sum(*terms: Number) -> Number:
    total: Number = Fraction(0)
    for term in terms:
        total = normalize_number(_add(total, term))
    return total


def _power(base: Number, exponent: Number) -> Number:
    if base == 0 and exponent < 0:
        raise ZeroDivisionError
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        is_within_limit = (_count_bits(base) - 1) * abs(exponent) <= _MAX_BITS
        if is_within_limit and exponent.denominator == 1:
            return base**exponent.numerator
    if to_decimal(exponent).adjusted() > 40:  # It would magnify the base's rounding error.
        raise OverflowError
    return to_decimal(base) ** to_decimal(exponent)


def _sqrt(x: Number) -> Number:
    if isinstance(x, Fraction):
        root = Fraction(math.isqrt(x.numerator), math.isqrt(x.denominator))
        if root * root == x:
            return root
    return to_decimal(x).sqrt()


def _sin(angle: Number) -> Decimal:
    # math.sin would make sin(pi) 1.2e-16, and tan(pi/2) a number.
    x = to_decimal(angle)
    if x.adjusted() > 30:
        raise OverflowError
    term = total = reduced = x.remainder_near(2 * PI)
    for n in range(2, 80, 2):
        term *= -reduced * reduced / (n * (n + 1)) if term.adjusted() > -200 else 0
        total += term
    return Decimal(0) if abs(total) < abs(x) * _EPSILON else total


def _cos(angle: Number) -> Decimal:
    return _sin(to_decimal(angle) + PI / 2)


def _atan(slope: Number) -> Decimal:
    x = to_decimal(slope)
    for _ in range(8):  # Halve the angle until the series is short.
        x /= 1 + (1 + x * x).sqrt()
    return 256 * sum((-1) ** n * x ** (2 * n + 1) / (2 * n + 1) for n in range(1, 17)) + 256 * x


def _asin(sine: Number) -> Decimal:
    x = to_decimal(sine)
    return 2 * _atan(x / (1 + (1 - x * x).sqrt()))


def _log(x: Number, base: Number | None = None) -> Decimal:
    if x <= 0 or (base is not None and base <= 0):
        raise ValueError
    return to_decimal(x).ln() / (1 if base is None else to_decimal(base).ln())


def _round(x: Number, digits: Number = Fraction(0)) -> Fraction:
    """Round halves away from zero."""
    scale = _to_fraction(_power(Fraction(10), Fraction(_to_integer(digits))))
    return math.floor(abs(_to_fraction(x)) * scale + Fraction(1, 2)) / (scale if x > 0 else -scale)


def _modulo(a: Number, b: Number) -> Number:
    remainder = _to_fraction(a) % _to_fraction(b)
    return to_decimal(remainder) if Decimal in (type(a), type(b)) else remainder


def _lcm(*numbers: Number) -> int:
    multiple = 1
    for number in numbers:
        multiple = _to_integer(normalize_number(math.lcm(multiple, _to_integer(number))))
    return multiple


def _bound_combinatoric(count: Callable[[int, int], int]) -> Callable[[Number, Number], int]:
    def count_selections(n: Number, k: Number) -> int:
        total, chosen = _to_integer(n), _to_integer(k)
        factors = min(chosen, total - chosen) if count is math.comb else chosen
        if factors * total.bit_length() > 2 * _MAX_BITS:
            raise OverflowError
        return count(total, chosen)

    return count_selections


OPERATORS: dict[str, Callable[[Number, Number], Number | int]] = {
    "+": _add,
    "-": lambda a, b: _add(a, -b),
    "*": _promote_operands(operator.mul),
    "/": _promote_operands(operator.truediv),
    "//": lambda a, b: math.floor(_to_fraction(normalize_number(OPERATORS["/"](a, b)))),
    "mod": _modulo,
    "^": _power,
}
CONSTANTS = {"pi": PI, "e": CONTEXT.exp(1)}
_MAX_ARGUMENTS = 1000
# name: (minimum argument count, maximum argument count, function)
FUNCTIONS: dict[str, tuple[int, int, Callable[..., Number | int]]] = {
    "sqrt": (1, 1, _sqrt),
    "cbrt": (1, 1, lambda x: to_decimal(_power(abs(x), Fraction(1, 3))).copy_sign(to_decimal(x))),
    "pow": (2, 2, _power),
    "exp": (1, 1, lambda x: to_decimal(x).exp()),
    "ln": (1, 1, _log),
    "log": (1, 2, _log),
    "log2": (1, 1, lambda x: _log(x, Fraction(2))),
    "log10": (1, 1, lambda x: _log(x, Fraction(10))),
    "sin": (1, 1, _sin),
    "cos": (1, 1, _cos),
    "tan": (1, 1, lambda x: _sin(x) / _cos(x)),
    "asin": (1, 1, _asin),
    "acos": (1, 1, lambda x: _add(PI / 2, -_asin(x))),
    "atan": (1, 1, _atan),
    "radians": (1, 1, lambda x: to_decimal(x) * PI / 180),
    "degrees": (1, 1, lambda x: to_decimal(x) * 180 / PI),
    "abs": (1, 1, abs),
    "round": (1, 2, _round),
    "floor": (1, 1, lambda x: math.floor(_to_fraction(x))),
    "ceil": (1, 1, lambda x: math.ceil(_to_fraction(x))),
    "mod": (2, 2, _modulo),
    "min": (2, _MAX_ARGUMENTS, min),
    "max": (2, _MAX_ARGUMENTS, max),
    "sum": (2, _MAX_ARGUMENTS, _sum),
    "gcd": (2, _MAX_ARGUMENTS, lambda *numbers: math.gcd(*map(_to_integer, numbers))),
    "lcm": (2, _MAX_ARGUMENTS, _lcm),
    "factorial": (1, 1, lambda n: math.factorial(_to_integer(n, limit=3000))),
    "comb": (2, 2, _bound_combinatoric(math.comb)),
    "perm": (2, 2, _bound_combinatoric(math.perm)),
}


def to_json_number(x: Number) -> int | float | str:
    """Return an int or float if it represents `x`, otherwise the digits as a string."""
    if isinstance(x, Fraction):
        if abs(x) >= 10**MAX_DIGITS:
            raise OverflowError
        if x.denominator == 1:
            return x.numerator
        integer_digits = len(str(int(abs(x))))
        terminates = 10**200 % x.denominator == 0
        digits = integer_digits + 200 if terminates else max(17, integer_digits + 6)
        quotient = Context(prec=digits).divide(x.numerator, x.denominator)
        if terminates or digits > 17:
            return (
                float(x)
                if integer_digits < 17 and _round_trips_as_float(quotient)
                else str(quotient)
            )
        x = to_decimal(x)
    if x == x.to_integral_value() and x.adjusted() < 40:
        return int(x)
    return float(x) if abs(x.adjusted()) < 300 else f"{x:.15e}"


def _round_trips_as_float(number: Decimal) -> bool:
    return Decimal(repr(float(number))) == number
