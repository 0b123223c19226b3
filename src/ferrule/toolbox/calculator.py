"""Parse and evaluate arithmetic in common notations. Ambiguous expressions are rejected."""

import re
from collections.abc import Callable
from decimal import Decimal, Overflow, Underflow, localcontext
from fractions import Fraction

from ferrule.errors import ToolError
from ferrule.toolbox.arithmetic import (
    CONSTANTS,
    CONTEXT,
    FUNCTIONS,
    MAX_DIGITS,
    OPERATORS,
    Number,
    normalize_number,
    to_json_number,
)
from ferrule.tools import tool

_MAX_LENGTH = 5000
_MAX_TOKENS = 1000
_MAX_DEPTH = 60
# Not NFKC, which would turn 2² into 22.
_ASCII_FORMS = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    dict(zip("×✕·⋅∗÷−–【】[]{}", "*****/--()()()", strict=True)) | {"π": " pi "}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_TOKEN = (
    r"0x\w+|(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d*)?|\d+(?:_\d{3})*\.?\d*|\.\d+)(?:e[+-]?\d+)?"
    r"|log10|log2|[a-z_]+|乘以|除以|\*\*|//|!!|\S"
)
_SYNONYMS = {"**": "^", "x": "*", "of": "*", "lg": "log10"}
# No 除 alone: 3除6 is 2 at school, and 0.5 to many.
_SYNONYMS |= {"加": "+", "减": "-", "乘": "*", "乘以": "*", "除以": "/"}


@tool(read_only=True)
def calculate(expression: str) -> int | float | str:
    """Calculate a math expression exactly.

    Args:
        expression: Such as (2+3)*4^2 or sqrt(2). log is ln.
    """
    try:
        with localcontext(CONTEXT):
            return to_json_number(_ExpressionParser(_tokenize(expression)).parse_expression())
    except ZeroDivisionError:
        raise ToolError("Division by zero: the expression has no value.") from None
    except OverflowError, Overflow, Underflow:
        raise ToolError(
            f"A number is too large or too small to calculate (the limit is {MAX_DIGITS} digits)."
        ) from None
    except ArithmeticError, ValueError:
        raise ToolError("The expression has no real value, like 0/0, sqrt(-1) or log(0).") from None


def _tokenize(expression: str) -> list[str]:
    length_error = ToolError("The expression is too long. Calculate it in parts.")
    if len(expression) > _MAX_LENGTH:
        raise length_error
    text = expression.translate(_ASCII_FORMS).lower().strip().rstrip("=? ").replace("math.", "")
    text = re.sub(r"\b(sum|min|max)\(\(([^()]*,[^()]*)\)\)", r"\1(\2)", text)  # sum([1, 2])
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^({power[0].translate(_SUPERSCRIPTS)})", text)
    # Between two values % is the remainder; after one it is a percentage.
    text = re.sub(r"%(?=\s*(?!of|[x加减乘除])[\w(.√])|(?<=\s)%(?=\s*-\S)", " mod ", text)
    if re.search(r"%\s*-(?![\d.]+%)\S", text):
        raise ToolError("'%-' is ambiguous. Write a percentage as 0.15, a remainder as mod(a, b).")
    tokens = [_SYNONYMS.get(token, token) for token in re.findall(_TOKEN, text)]
    if len(tokens) > _MAX_TOKENS:
        raise length_error
    return tokens


class _ExpressionParser:
    """Recursive descent, from lowest to highest precedence, evaluating during the parse."""

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = ["", *reversed(tokens)]
        self.previous_token = ""
        self.depth = 0
        self.commas_separate = False

    def consume_token(self, *choices: str) -> str:
        """Consume the next token if it is one of `choices`, or if `choices` is empty."""
        if not self.tokens[-1] or (choices and self.tokens[-1] not in choices):
            return ""
        self.previous_token = self.tokens.pop()
        return self.previous_token

    def create_syntax_error(self, token: str) -> ToolError:
        return ToolError(
            f"Unexpected {repr(token[:30]) if token else 'end'} in the expression. Use only "
            f"numbers, + - * / ^ ( ), pi, e and these functions: {' '.join(FUNCTIONS)}."
        )

    def parse_expression(self) -> Number:
        value = self.parse_sum()
        if self.tokens[-1]:
            raise self.create_syntax_error(self.tokens[-1])
        return value

    def parse_sum(self) -> Number:
        value, in_percent = self.parse_product(), self.previous_token == "%"
        while sign := self.consume_token("+", "-"):
            start = len(self.tokens)
            term = self.parse_product()
            bare_percentage = self.previous_token == "%" and start - len(self.tokens) == 2
            if bare_percentage and not in_percent and value != 1:
                raise ToolError(f"'a {sign} b%' is ambiguous. Write it as a * (1 {sign} b%).")
            in_percent = bare_percentage
            value = normalize_number(OPERATORS[sign](value, term))
        return value

    def parse_product(self) -> Number:
        value, symbol = self.parse_unary(), "*"
        while True:
            next_token = self.tokens[-1]
            if self.consume_token("*", "/", "//", "mod"):
                symbol = self.previous_token
            elif next_token not in ("(", "√") and next_token not in CONSTANTS | FUNCTIONS:
                return value
            elif symbol != "*":
                raise ToolError("'a/b(c)' is ambiguous. Write a/(b*c) or a/b*c.")
            value = normalize_number(OPERATORS[symbol](value, self.parse_unary()))

    def parse_unary(self) -> Number:
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            raise ToolError("The expression is nested too deeply. Calculate it in parts.")
        if sign := self.consume_token("+", "-"):
            value = self.parse_unary() if sign == "+" else -self.parse_unary()
        else:
            value = self.parse_postfix()
            if self.consume_token("^"):
                value = normalize_number(OPERATORS["^"](value, self.parse_unary()))
        self.depth -= 1
        return value

    def parse_postfix(self) -> Number:
        root = self.consume_token("√")
        value = _apply_function("sqrt", self.parse_atom()) if root else self.parse_atom()
        if self.consume_token("%"):
            return normalize_number(value / 100)
        if suffix := self.consume_token("!", "°"):
            return _apply_function("factorial" if suffix == "!" else "radians", value)
        return value

    def parse_atom(self) -> Number:
        token = self.consume_token()
        if token == "(":
            return self.parse_parenthesized(lambda: [self.parse_sum()], commas_separate=False)[0]
        if token in CONSTANTS:
            return CONSTANTS[token]
        if token in FUNCTIONS and self.consume_token("("):
            return self.parse_call(token)
        if not re.match(r"(?!0[\dx])\.?\d", token):  # 2027-01-02 is a date, not a sum
            raise self.create_syntax_error(token)
        if "," in token and self.commas_separate:
            raise ToolError(
                f"{token[:30]!r} is ambiguous. Write numbers without thousands separators, "
                "and put a space after the comma between arguments."
            )
        number = Decimal(token.replace(",", ""))
        if abs(number.adjusted()) > CONTEXT.Emax:
            raise OverflowError
        return normalize_number(Fraction(number))

    def parse_call(self, name: str) -> Number:
        min_count, max_count, _ = FUNCTIONS[name]
        # gcd(120,360) needs two arguments, so its comma cannot be a thousands separator.
        if min_count > 1 and self.tokens[-2:-1] == [")"] and ",0" not in self.tokens[-1]:
            self.tokens += reversed(re.split("(,)", self.tokens.pop()))
        arguments = self.parse_parenthesized(self.parse_arguments, commas_separate=max_count > 1)
        if not min_count <= len(arguments) <= max_count:
            raise ToolError(f"{name} cannot take {len(arguments)} argument(s).")
        return _apply_function(name, *arguments)

    def parse_arguments(self) -> list[Number]:
        values = [self.parse_sum()]
        while self.consume_token(","):
            values.append(self.parse_sum())
        return values

    def parse_parenthesized(
        self, parse_items: Callable[[], list[Number]], commas_separate: bool
    ) -> list[Number]:
        outer, self.commas_separate = self.commas_separate, commas_separate
        values = parse_items()
        self.commas_separate = outer
        if not self.consume_token(")"):
            raise self.create_syntax_error(self.tokens[-1])
        return values


def _apply_function(name: str, *arguments: Number) -> Number:
    return normalize_number(FUNCTIONS[name][2](*arguments))
