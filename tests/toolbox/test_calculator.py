import json
import math
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.errors import ToolError
from ferrule.serialization import render_result
from ferrule.toolbox import calculate
from ferrule.toolbox.arithmetic import FUNCTIONS

VALUES = {
    "123*456": 56088,
    "0.1+0.2": 0.3,
    "1/3*3": 1,
    "1/3": 1 / 3,
    "2^100": 2**100,
    "2**-2": 0.25,
    "2^3^2": 512,
    "-2^2": -4,
    "（１２＋３）×４÷５−２": 10,
    "2²+10⁻¹": 4.1,
    "3 x 4 = ?": 12,
    "2(3+4)": 14,
    "123乘以456": 56088,
    "8除以2加3乘2减1": 9,
    "15%乘以200": 30,
    "sum([1,2,3])/max([2, 3])": 2,
    "1,234,567.5*2": 2469135,
    "sqrt(1,024)": 32,
    "gcd(120,360)": 120,
    "max(1, 234)": 234,
    "200*15%": 30,
    "15% of 200": 30,
    "100*(1+5%)^2": 110.25,
    "50%-20%": 0.3,
    "10 % 3": 1,
    "7 % -3": -2,
    "7//2": 3,
    "5!": 120,
    "factorial(1000)": math.factorial(1000),
    "comb(52, 5)": 2598960,
    "round(2.675, 2)": 2.68,
    "round(-2.5)": -3,
    "round(1234, -2)": 1200,
    "math.sqrt(2)": math.sqrt(2),
    "sqrt(10^100)": 10**50,
    "√2^2-2": 0,
    "8^(1/3)": 2,
    "cbrt(-27)": -3,
    "floor(ln(1000)/ln(10))": 3,
    "log(8, 2)": 3,
    "log(e)": 1,
    "sin(pi)": 0,
    "sin(30°)": 0.5,
    "cos(2π)": 1,
    "degrees(acos(0.5))": 60,
    "4*atan(1)": math.pi,
    "atan(0)": 0,
    "1e-30*3": 3e-30,
    "1^(10^100)": 1,
    "12345678901234567890.5+0.25": "12345678901234567890.75",
    "0.1234567890123456789*10": "1.234567890123456789",
    "10^20/3": "33333333333333333333.333333",
    "exp(1000)": "1.970071114017047e+434",
    "round(1000*(1+0.05/365)^(365*30), 2)": 4481.23,
}
REJECTIONS = {
    "Division by zero": ["1/0", "5 % 0", "0^-1", "tan(pi/2)", "1/(sqrt(2)^2-2)"],
    "no real value": ["sqrt(-1)", "log(0)", "(-8)^0.5", "asin(2)", "factorial(-1)"],
    "too large": [
        "(1+1/10^80)^(10^80)",
        *("9^9^9", "factorial(10^9)", "1e999999999", "1e-999999999", "0.5^(10^9)", "exp(10^9)"),
        *("comb(10^9, 10^8)", "round(1, 10^9)", "10^4000", "9^9999*" * 100 + "1", "7^99999 % 5"),
    ],
    "too deeply": ["(" * 200 + "1" + ")" * 200, "-" * 500 + "1", "1^" * 400 + "1"],
    "too long": ["1+" * 10**6 + "1", "1+" * 2000 + "1"],
    "ambiguous": ["100+10%", "6/2(1+2)", "max(1,000)", "max([1,234, 5])", "log(1,234)", "7%-3"],
    "Unexpected": [
        *("", "__import__('os')", "(1).real", "1,5+2", "1 000", "1.2.3", "1½", "5!!", "(1"),
        *("2027-01-02", "0x10", "3 apples", "3除6", "1 < 2"),
    ],
    "cannot take": ["sqrt(1, 2)"],
    "whole numbers": ["2.5!"],
}


@pytest.mark.parametrize("expression", VALUES)
def test_result_is_an_exact_json_number(expression):
    value = calculate.invoke({"expression": expression})
    assert (value, type(value)) == (VALUES[expression], type(VALUES[expression]))
    assert json.loads(json.dumps(value)) == value
    assert Decimal(render_result(value)[0]) == Decimal(str(value))


@pytest.mark.parametrize(
    ("reason", "expression"),
    [
        pytest.param(reason, text, id=text[:20])
        for reason, texts in REJECTIONS.items()
        for text in texts
    ],
)
def test_rejection_names_its_cause(reason, expression):
    with pytest.raises(ToolError, match=reason):
        calculate(expression)


def combine_expressions(parts):
    (left, a), symbol, (right, b) = parts
    symbol = "+" if symbol == "/" and not b else symbol
    value = a / b if symbol == "/" else {"+": a + b, "-": a - b, "*": a * b}[symbol]
    return f"({left}){symbol}({right})", value


numbers = st.decimals(-(10**12), 10**12, places=4).map(lambda d: (str(d), Fraction(d)))
trees = st.recursive(
    numbers, lambda t: st.tuples(t, st.sampled_from("+-*/"), t).map(combine_expressions)
)


@given(trees)
def test_agrees_with_rational_arithmetic(tree):
    text, expected = tree
    error = abs(Fraction(str(calculate(text))) - expected)
    assert error <= (0 if 10**200 % expected.denominator == 0 else abs(expected) / 10**15)


@given(st.sampled_from(["sin", "cos", "atan", "exp"]), st.decimals(-50, 50, places=3))
def test_functions_agree_with_the_math_module(name, x):
    assert calculate(f"{name}({x})") == pytest.approx(getattr(math, name)(x), rel=1e-9)


fragments = [*"0129.,+-*/^%!()e √²°", "9999", "1e9999", "pi", *(f"{name}(" for name in FUNCTIONS)]


@given(st.text() | st.lists(st.sampled_from(fragments)).map("".join))
def test_any_text_gives_a_finite_number_or_a_tool_error(text):
    try:
        value = calculate(text)
    except ToolError:
        return
    assert Decimal(str(value)).is_finite()
