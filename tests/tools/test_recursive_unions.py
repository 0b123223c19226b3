"""Validation of recursive unions is linear. At DEPTH, an exponential algorithm never finishes."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass as pydantic_dataclass

from ferrule import ArgumentError, Tool, tool

DEPTH = 40


class Condition(BaseModel):
    field: str
    value: Annotated[int, Field(ge=0)]

    @field_validator("field")
    @classmethod
    def reject_private_field(cls, field):
        if field.startswith("_"):
            raise ValueError("the field is private")
        return field


class And(BaseModel):
    op: Literal["and"]
    terms: list[And | Or | Not | Condition]


class Or(BaseModel):
    op: Literal["or"]
    terms: list[And | Or | Not | Condition]


class Not(BaseModel):
    op: Literal["not"]
    terms: list[And | Or | Not | Condition]


type Filter = And | Or | Not | Condition


class Group(BaseModel):
    terms: list[Group | NamedGroup | Condition]


class NamedGroup(BaseModel):
    terms: list[Group | NamedGroup | Condition]
    op: str


class AndDict(TypedDict):
    op: Literal["and"]
    terms: list[AndDict | OrDict | Condition]


class OrDict(TypedDict):
    op: Literal["or"]
    terms: list[AndDict | OrDict | Condition]


@dataclass
class AndNode:
    op: Literal["and"]
    terms: list[AndNode | OrNode | Condition]


@pydantic_dataclass
class OrNode:
    op: Literal["or"]
    terms: list[AndNode | OrNode | Condition]


def create_tool(annotation):
    def search_rows(query: annotation):
        return query

    return tool(search_rows)


def nest_filter(leaf, depth=DEPTH):
    for level in range(depth):
        leaf = {"op": ("and", "or")[level % 2], "terms": [leaf]}
    return leaf


def get_leaf(node):
    while not isinstance(node, Condition) and "field" not in (node if type(node) is dict else ()):
        node = (node["terms"] if type(node) is dict else node.terms)[0]
    return node


ANNOTATIONS = [Filter, Group | NamedGroup, AndDict | OrDict, AndNode | OrNode]
FUNCTION_TOOLS = [create_tool(annotation) for annotation in ANNOTATIONS]
SCHEMA_TOOLS = [Tool.from_schema(each.schema, lambda query: query) for each in FUNCTION_TOOLS]


@pytest.mark.parametrize("search_rows", FUNCTION_TOOLS + SCHEMA_TOOLS)
def test_deep_valid_filter_is_coerced(search_rows):
    result = search_rows.invoke({"query": nest_filter({"field": "age", "value": "3"})})
    assert dict(get_leaf(result)) == {"field": "age", "value": 3}


@pytest.mark.parametrize("search_rows", FUNCTION_TOOLS + SCHEMA_TOOLS)
@pytest.mark.parametrize(("value", "expected"), [("unknown", "must be integer"), (-1, r".* 0\.")])
def test_deep_invalid_leaf_is_the_only_reported_problem(search_rows, value, expected):
    with pytest.raises(ArgumentError, match=rf"terms\[0\]\.value' {expected}") as caught:
        search_rows.validate({"query": nest_filter({"field": "age", "value": value})})
    assert str(caught.value).count("'query") == 1


@pytest.mark.parametrize("search_rows", FUNCTION_TOOLS)
def test_user_validator_in_a_deep_leaf_is_reported(search_rows):
    with pytest.raises(ArgumentError, match=r"field' failed a check: the field is private"):
        search_rows.validate({"query": nest_filter({"field": "_id", "value": 1})})


def test_model_with_a_recursive_union_is_a_tool():
    result = tool(Or).invoke(nest_filter({"field": "age", "value": 3}))
    assert (type(result), get_leaf(result)) == (Or, Condition(field="age", value=3))


def test_branch_that_declares_more_fields_is_selected():
    query = {"terms": [{"terms": [], "op": "a"}], "op": "b"}
    expected = NamedGroup(terms=[NamedGroup(terms=[], op="a")], op="b")
    assert create_tool(Group | NamedGroup).invoke({"query": query}) == expected


def test_equal_siblings_are_distinct_objects():
    leaf = {"field": "age", "value": 1}
    first, second = FUNCTION_TOOLS[0].invoke({"query": {"op": "or", "terms": [leaf, leaf]}}).terms
    assert first == second and first is not second


class Sample(BaseModel):
    model_config = ConfigDict(strict=True, str_strip_whitespace=True)
    day: date = Field(alias="on")
    value: date | str
    price: Decimal
    children: list[Sample | Group] = []
    _child_count: int = PrivateAttr(default=-1)

    @model_validator(mode="after")
    def count_children(self):
        self._child_count = len(self.children)
        return self


def test_model_features_work_as_in_pydantic():
    child = {"on": "2025-01-02", "value": " text ", "price": "1.10"}
    query = {"on": "2025-01-03", "value": "2025-01-04", "price": 2.5, "children": [child]}
    result = create_tool(Sample).invoke({"query": query})
    assert result == Sample.model_validate_json(TypeAdapter(dict).dump_json(query))
    assert (result.value, result._child_count) == (date(2025, 1, 4), 1)
    assert result.children[0].model_fields_set == {"day", "value", "price"}


FILTERS = st.recursive(
    st.fixed_dictionaries({"field": st.sampled_from(["a", "_a"]), "value": st.integers(-1, 9)}),
    lambda children: st.fixed_dictionaries(
        {
            "op": st.sampled_from(["and", "or", "not", "xor"]),
            "terms": st.lists(children, max_size=2),
        }
    ),
    max_leaves=4,
)
ADAPTERS = [TypeAdapter(annotation) for annotation in ANNOTATIONS]


@given(FILTERS)
def test_result_equals_that_of_pydantic(query):
    for adapter, search_rows in zip(ADAPTERS, FUNCTION_TOOLS, strict=True):
        try:
            expected = adapter.validate_python(query)
        except ValidationError:
            with pytest.raises(ArgumentError):
                search_rows.invoke({"query": query})
        else:
            assert search_rows.invoke({"query": query}) == expected


NODE_REF = {"$ref": "#/$defs/node"}
BASE = {"properties": {"terms": {"items": NODE_REF}, "op": {}, "value": {"minimum": 0}}}


@pytest.mark.parametrize("combiner", ["allOf", "anyOf", "oneOf"])
def test_hand_written_branches_that_all_recurse(combiner):
    branches = [
        {"properties": {"terms": {"type": "array", "items": dict(NODE_REF)}}} for _ in "abc"
    ]
    parameters = NODE_REF | {"$defs": {"node": BASE | {combiner: branches}}}
    search_rows = Tool.from_schema({"name": "search_rows", "parameters": parameters}, dict)
    with pytest.raises(ArgumentError, match=r"value' failed a check: -1 is less"):
        search_rows.validate(nest_filter({"value": -1}))
    query = nest_filter({"value": 1})
    if combiner == "oneOf":
        with pytest.raises(ArgumentError, match="oneOf"):
            search_rows.validate(query)
    else:
        assert search_rows.invoke(query) == query
