import copy
import enum
from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict
from uuid import UUID

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, field_validator

from ferrule.errors import ArgumentError, ToolDefinitionError
from ferrule.tools import Tool, tool
from ferrule.tools.schemas import DECIMAL


class Color(enum.Enum):
    RED = "红"


class Level(enum.IntEnum):
    LOW = 1


@dataclass
class Item:
    sku: str
    qty: int = 1
    seen: bool = field(default=False, init=False)


class Address(TypedDict):
    city: str
    floor: NotRequired[int]
    within: NotRequired["Address"]


class Letter(BaseModel):
    model_config = ConfigDict(strict=True, populate_by_name=True)
    sent_on: date = Field(alias="sentOn")


class OpenModel(BaseModel, extra="allow"):
    a: int


class Sum(BaseModel):
    op: Literal["+"]
    of: "list[Sum | Product | int]"


class Product(BaseModel):
    op: Literal["*"]
    of: "list[Sum | Product | int]"


def create_echo_tool(annotation, *default):
    def echo(x):
        return x

    echo.__annotations__, echo.__defaults__ = {"x": annotation}, default
    return tool(echo)


JSON_CASES = [
    (int, "3", 3), (int, 3.0, 3), (int, "-3.0", -3), (int, " 05 ", 5), (int, str(10**30), 10**30),
    (float, "2.5", 2.5), (bool, "False", False), (bool, 1, True), (None, "null", None),
    (str, ' {"a": 1}\n', ' {"a": 1}\n'), (str, "null", "null"), (str | None, "null", "null"),
    (int | None, "None", None), (int | str, "3", "3"), (str | int, 3, 3), (int | float, "3", 3),
    (int | bool, True, True), (list[str] | str, '["a"]', '["a"]'), (Any, "3", "3"),
    (list[int], '[1, "2"]', [1, 2]), (list[str], "['a', 'b']", ["a", "b"]),
    (dict[str, list[int]], '{"a": "[1]"}', {"a": [1]}), (dict, {"a": None}, {"a": None}),
    (Literal[1, 2], "2", 2), (Literal["1", "2"], 2, "2"), (Literal["a", 1, None], "1", 1),
    (Annotated[int, Field(ge=1)], "1", 1),
]  # fmt: skip
PYTHON_CASES = [
    (float, 3, 3.0), (list[float], [1], [1.0]), (float | int, 3, 3), (float | None, "3", 3.0),
    (Color, "红", Color.RED), (Level, "1", Level.LOW), (Decimal, 19.99, Decimal("19.99")),
    (Decimal, "3.10", Decimal("3.10")), (datetime, "2025-01-02T03:04", datetime(2025, 1, 2, 3, 4)),
    (Path, "a", Path("a")), (UUID, "0" * 32, UUID(int=0)), (tuple[int, str], ["1", "2"], (1, "2")),
    (set[int], [1, "1"], {1}), (dict[int, str], {"1": "a"}, {1: "a"}), (bytes, "a", b"a"),
    (list[Item], ['{"sku": "007", "qty": "2"}'], [Item("007", 2)]),
    (Item | None, {"sku": "a", "qty": None}, Item("a")),
    (list[Address], [{"city": "杭州", "within": {"city": "a", "floor": "2"}}],
     [{"city": "杭州", "within": {"city": "a", "floor": 2}}]),
    (Letter, {"sentOn": "2025-01-02"}, Letter(sent_on=date(2025, 1, 2))),
    (Letter, {"sent_on": "2025-01-02"}, Letter(sent_on=date(2025, 1, 2))),
    (OpenModel, {"a": "1", "b": "2"}, OpenModel(a=1, b="2")),
    (Annotated[list[str], BeforeValidator(lambda text: text.split(","))], "a,b", ["a", "b"]),
    (list[int], (1, 2), [1, 2]), (Item, Item("a"), Item("a")), (Color, Color.RED, Color.RED),
    (dict[int, str], {1: "a"}, {1: "a"}), (str, "\ud800", "\ud800"),
]  # fmt: skip
REJECTED_CASES = [
    (int, 3.7), (int, "3.7"), (int, True), (int, 1e22), (int, "1_000"), (int, ""), (int, None),
    (int, "9" * 5000), (float, True), (float, "nan"), (float, float("inf")), (float, "1e999"),
    (str, 501), (str, 3.10), (str, True), (str, ["a"]), (str | None, 501),
    (bool, 2), (bool, "maybe"),
    (Literal["c", "f"], "C"), (Literal[0, 1], True), (Level, True), (Color, "RED"),
    (list[int], "[1, 2"), (list[int], 1), (list[str], "['a' 'b']"), (list[int], [1, None]),
    (list, "[" * 5000), (dict, '{"a": 1, "a": 2}'), (datetime, 20250101), (datetime, "2025"),
    (Item, {"sku": "a", "qtty": 2}), (Item, {"sku": "a", "qty": True}), (Item, {}),
    (Item, {"sku": "a", "seen": True}),
    (Address, {"city": "a", "within": {"city": "b", "flor": 1}}),
    (Letter | None, {"sentOn": "2025-01-02", "to": "x"}),
    (Sum, {"op": "+", "of": [{"op": "-", "of": []}]}),
    (Annotated[int, Field(ge=1)], 0), (Annotated[str, Field(pattern="^a")], "b"),
    (tuple[int], [1, 2]),
]  # fmt: skip


@pytest.mark.parametrize(("annotation", "argument", "expected"), JSON_CASES + PYTHON_CASES)
def test_value_is_coerced_to_its_type(annotation, argument, expected):
    subject = create_echo_tool(annotation)
    assert repr(subject.invoke({"x": argument})) == repr(expected)
    assert jsonschema_rs.meta.is_valid(subject.parameters)
    assert "title" not in str(subject.parameters) and "x-" not in str(subject.parameters)


@pytest.mark.parametrize(("annotation", "argument", "expected"), JSON_CASES)
def test_schema_tool_coerces_like_a_function_tool(annotation, argument, expected):
    subject = Tool.from_schema(create_echo_tool(annotation).schema, lambda x: x)
    assert repr(subject.invoke({"x": argument})) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "argument"), REJECTED_CASES, ids=lambda value: str(value)[:30]
)
def test_lossy_or_unknown_value_is_rejected(annotation, argument):
    for subject in (
        create_echo_tool(annotation),
        Tool.from_schema(create_echo_tool(annotation).schema),
    ):
        with pytest.raises(ArgumentError, match="echo was not run"):
            subject.validate({"x": argument})


@pytest.mark.parametrize("argument", [2**53 + 1, 10**400], ids=["inexact", "overflow"])
def test_integer_without_an_exact_float_is_rejected(argument):
    with pytest.raises(ArgumentError):
        create_echo_tool(float).validate({"x": argument})


@pytest.mark.parametrize(
    ("annotation", "default", "expected"),
    [
        (int, 5, 5),
        (int, None, None),
        (int | None, 5, None),
        (Literal["a"], "a", "a"),
        (Color, Color.RED, Color.RED),
    ],
)
def test_null_means_omitted_unless_it_is_allowed(annotation, default, expected):
    assert create_echo_tool(annotation, default).invoke({"x": None}) == expected


def test_type_is_inferred_from_the_default():
    subject = tool(lambda force=False, rate=1: (force, rate), name="f")
    assert subject.invoke({"force": "false", "rate": "0.5"}) == (False, 0.5)


def test_error_lists_the_problems_and_the_signature():
    @tool
    def get_weather(city: str, unit: Literal["C", "F"] = "C"): ...

    with pytest.raises(ArgumentError) as caught:
        get_weather.validate({"town": "Oslo"})
    assert str(caught.value) == (
        "get_weather was not run: 'town' is not a parameter; 'city' is required.\n"
        'Call it as get_weather(city: string, unit?: "C" | "F").'
    )


def test_each_problem_is_reported_once():
    @tool
    def create_order(items: list[Item], day: date, count: Annotated[int, Field(le=9)]): ...

    with pytest.raises(ArgumentError) as caught:
        create_order.validate({"items": [{"qty": 1.5}], "day": "soon", "count": 10, "x": 1})
    for path in ("items[0].qty", "items[0].sku", "day", "count", "x"):
        assert str(caught.value).count(f"'{path}'") == 1


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        ({"op": "-", "of": []}, 'must be {op: "+", of: (any | integer)[]} | {op: "*"'),
        ({"op": "*"}, "run: 'x.of' is required.\n"),
    ],
)
def test_union_error_describes_the_closest_branch(argument, text):
    with pytest.raises(ArgumentError) as caught:
        create_echo_tool(Sum | Product).validate({"x": argument})
    assert text in str(caught.value)


def test_error_is_bounded():
    with pytest.raises(ArgumentError, match="more are wrong") as caught:
        create_echo_tool(list[int]).validate({"x": ["x" * 10_000] * 1000, "k" * 10_000: 1})
    assert len(str(caught.value)) < 4000


def test_validator_exception_is_an_argument_error():
    class Code(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        def check_name(cls, name):
            return {}[name]

    with pytest.raises(ArgumentError, match="KeyError"):
        create_echo_tool(Code).validate({"x": {"name": "a"}})


def test_alias_is_shown_and_parameter_is_filled():
    @tool
    def send_mail(from_: Annotated[str, Field(alias="from")]): ...

    assert list(send_mail.args) == ["from"]
    assert send_mail.validate({"from": "a"}) == send_mail.validate({"from_": "a"}) == {"from_": "a"}


@pytest.mark.filterwarnings("ignore")
def test_misspelled_field_keyword_is_reported():
    typo = Field(decription="x")
    for annotation in (Annotated[int, typo], list[create_model("M", a=(int, typo))]):
        with pytest.raises(ToolDefinitionError, match=r"'decription'.*'description'"):
            create_echo_tool(annotation)


def test_postponed_annotations_name_local_types():
    @dataclass
    class Leaf:
        size: "int"

    class Twig(TypedDict):
        leaves: "list[Leaf]"

    @dataclass
    class Tree:
        twig: "Twig"

    class Garden:
        @tool
        def plant_tree(self, tree: "Tree", spare: list["Leaf"]) -> "Missing":  # noqa: F821
            return tree, spare

    argument = {"tree": {"twig": {"leaves": [{"size": "1"}]}}, "spare": []}
    assert Garden().plant_tree.invoke(argument) == (Tree({"leaves": [Leaf(1)]}), [])


def test_unknown_type_name_is_reported():
    with pytest.raises(ToolDefinitionError, match=r"'x' of echo.*'Missing' is not defined"):
        create_echo_tool("Missing")


def test_recursive_types_with_the_same_name_are_distinct():
    first = create_model("Node", a=(int, ...), next=("Node | None", None))
    second = create_model("Node", b=(str, ...), next=("Node | None", None))

    @tool
    def merge_nodes(x: first, y: second):
        return x.next.a, y.next.b

    assert merge_nodes.invoke(
        {"x": {"a": 1, "next": {"a": "2"}}, "y": {"b": "", "next": {"b": "2"}}}
    ) == (
        2,
        "2",
    )


class Invoice(BaseModel, strict=True):
    total: Decimal
    rate: float = 0


@pytest.mark.parametrize(
    ("annotation", "argument", "expected"),
    [
        (Decimal, "99999999999999.99", Decimal("99999999999999.99")),
        (Decimal, 100.0, Decimal("100.0")),
        (Decimal, 1e-07, Decimal("1e-07")),
        (Decimal, 10**30, Decimal(10**30)),
        (Decimal | None, "10.50", Decimal("10.50")),
        (float | Decimal, "10.50", Decimal("10.50")),
        (list[Decimal], "[1.10, 2.5, 99999999999999.99]",
         [Decimal("1.10"), Decimal("2.5"), Decimal("99999999999999.99")]),
        (Invoice | None, '{"total": 1.10, "rate": 1.10}', Invoice(total=Decimal("1.10"), rate=1.1)),
    ],
)  # fmt: skip
def test_decimal_keeps_its_digits(annotation, argument, expected):
    assert repr(create_echo_tool(annotation).invoke({"x": argument})) == repr(expected)


def test_decimal_schema_marks_only_decimals():
    for schema in (tool(Invoice).decimal_schema, create_echo_tool(Invoice).decimal_schema):
        properties = schema["properties"].get("x", schema)["properties"]
        assert [DECIMAL in child for child in properties.values()] == [True, False]
    assert create_echo_tool(Item).decimal_schema is None


def test_decimal_marker_changes_neither_schema_nor_fingerprint():
    subject = create_echo_tool(Decimal | None)
    assert subject.args["x"] == {"anyOf": [{"type": name} for name in ("number", "string", "null")]}
    assert subject.fingerprint == "7710ae8107e86768"


def test_containers_in_non_json_arguments_are_copied():
    argument = OrderedDict(a=([1], {2}))
    result = create_echo_tool(Any).invoke({"x": argument})
    result["a"][0].clear()
    result["a"][1].clear()
    assert argument == OrderedDict(a=([1], {2}))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["1", "[1]", "a", "{}", "+"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["sku", "qty", "a", "op", "of"]), inner)
    ),
    max_leaves=6,
)
TOOLS = [create_echo_tool(case[0]) for case in JSON_CASES + PYTHON_CASES + REJECTED_CASES]


def iter_container_ids(value):
    if type(value) in (list, dict):
        yield id(value)
        for child in value.values() if type(value) is dict else value:
            yield from iter_container_ids(child)


@given(JSON)
def test_validation_never_mutates_or_shares_its_input(value):
    args = {"x": value}
    before = repr(copy.deepcopy(args))
    for subject in TOOLS:
        try:
            values = subject.validate(args)
        except ArgumentError:
            continue
        assert not set(iter_container_ids(values)) & set(iter_container_ids(args))
    assert repr(args) == before
