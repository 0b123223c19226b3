import json
from dataclasses import dataclass
from typing import Generic, Literal, TypedDict, TypeVar

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field, RootModel, model_validator

from ferrule.errors import ArgumentError, ToolDefinitionError, UsageError
from ferrule.tools import Tool, as_tool, inline_refs
from ferrule.tools.output import create_output_tool
from ferrule.tools.schemas import hash_schema

T = TypeVar("T")
INT = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": {"a": INT}, "required": ["a"]}


def create_schema_tool(parameters):
    return Tool.from_schema({"name": "f", "parameters": parameters}, dict)


@pytest.mark.parametrize(
    "spec",
    [
        {
            "type": "function",
            "function": {"name": "f", "description": "d", "parameters": PARAMETERS},
        },
        {"type": "function", "name": "f", "description": "d", "parameters": PARAMETERS},
        {"name": "f", "description": "d", "input_schema": PARAMETERS},
    ],
)
def test_each_provider_form_is_read(spec):
    subject = as_tool(spec)
    assert subject.schema["function"] == {"name": "f", "description": "d", "parameters": PARAMETERS}
    with pytest.raises(UsageError, match="only a schema"):
        subject.invoke({"a": 1})


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"type": "web_search"},
        {"name": "f", "parameters": {"a": INT}},
        {"name": "f", "parameters": [1]},
        {"name": "f", "params": PARAMETERS},
        "f",
        None,
    ],
)
def test_malformed_definition_is_rejected(spec):
    with pytest.raises(ToolDefinitionError):
        as_tool(spec)


@pytest.mark.parametrize(
    ("parameters", "is_allowed"),
    [
        (PARAMETERS, False),
        ({"type": "object", "properties": {}}, False),
        ({"type": "object"}, True),
        (PARAMETERS | {"additionalProperties": True}, True),
        (PARAMETERS | {"patternProperties": {"^b": INT}}, True),
        (PARAMETERS | {"patternProperties": {"^c": INT}}, False),
        ({"allOf": [PARAMETERS, {"properties": {"b": INT}}]}, True),
        ({"allOf": [PARAMETERS, {"properties": {"c": INT}}]}, False),
        (PARAMETERS | {"anyOf": [{"properties": {"b": INT}}, {"required": ["c"]}]}, True),
        (PARAMETERS | {"if": {"required": ["a"]}, "then": {"properties": {"b": INT}}}, True),
    ],
)
def test_undeclared_key_is_rejected_unless_the_schema_allows_it(parameters, is_allowed):
    if is_allowed:
        assert create_schema_tool(parameters).invoke({"a": 1, "b": 2}) == {"a": 1, "b": 2}
    else:
        with pytest.raises(ArgumentError, match="'b' is not a parameter"):
            create_schema_tool(parameters).invoke({"a": 1, "b": 2})


def test_only_valid_defaults_are_filled():
    subject = create_schema_tool(
        {"properties": {"a": INT | {"default": 1}, "b": INT | {"default": None}}}
    )
    assert subject.invoke({}) == {"a": 1}


def test_draft_7_tuple_is_coerced():
    subject = create_schema_tool(
        {"properties": {"a": {"type": "array", "items": [INT, {"type": "string"}]}}}
    )
    assert subject.invoke({"a": ["1", "2"]}) == {"a": [1, "2"]}


def test_external_reference_is_not_followed(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(INT))
    with pytest.raises(ToolDefinitionError, match="into the schema itself"):
        create_schema_tool({"properties": {"a": {"$ref": (tmp_path / "a.json").as_uri()}}})


@pytest.mark.parametrize("child", [{"type": "int"}, {"required": "a"}, {"$ref": "#/$defs/None"}])
def test_invalid_schema_is_rejected_at_definition(child):
    parameters = {"type": "object", "properties": {"a": child}}
    for create_tool in create_schema_tool, create_output_tool:
        with pytest.raises(ToolDefinitionError, match="is not valid"):
            create_tool(parameters)
    assert as_tool({"name": "f", "parameters": parameters}).args == {"a": child}


def test_inlining_keeps_only_recursive_references():
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}}
    schema = {
        "properties": {
            "a": {"$ref": "#/$defs/Box", "description": "d"},
            "$ref": {"const": {"$ref": "#"}},
        },
        "$defs": {"Box": {"items": {"$ref": "#/$defs/Node"}}, "Node": node},
    }
    assert inline_refs(schema) == {
        "properties": {
            "a": {"items": {"$ref": "#/$defs/Node"}, "description": "d"},
            "$ref": {"const": {"$ref": "#"}},
        },
        "$defs": {"Node": node},
    }


def test_inlined_size_is_bounded():
    levels = {
        f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}}
        for n in range(40)
    }
    inlined = inline_refs({"$ref": "#/$defs/d0", "$defs": levels | {"d40": INT}})
    assert len(json.dumps(inlined)) < 200_000
    assert jsonschema_rs.is_valid(inlined, {"b": {"b": {}}})


class Span(BaseModel):
    """A span of days.

    Attributes:
        end: The last day.
    """

    start: int = Field(alias="from")
    end: int

    @model_validator(mode="after")
    def check_order(self):
        if self.start > self.end:
            raise ValueError("it ends before it starts")
        return self


class Tree(BaseModel):
    title: str
    children: list["Tree"] = []


@dataclass
class Box(Generic[T]):
    item: T


class Point(TypedDict):
    x: int


@pytest.mark.parametrize(
    ("output_type", "name", "args", "expected"),
    [
        (Span, "Span", {"from": "1", "end": 2}, Span(**{"from": 1, "end": 2})),
        (
            Tree,
            "Tree",
            {"title": "a", "children": [{"title": "b"}]},
            Tree(title="a", children=[Tree(title="b")]),
        ),
        (Box[int], "final_answer", {"item": "1"}, Box(1)),
        (Point, "Point", {"x": "1"}, {"x": 1}),
        (list[Point], "final_answer", {"value": [{"x": 1}]}, [{"x": 1}]),
        (int, "final_answer", {"value": "0"}, 0),
        (Literal["a"] | None, "final_answer", {"value": None}, None),
        (Point | Tree, "final_answer", {"value": {"title": "a"}}, Tree(title="a")),
        (RootModel[list[int]], "RootModel[list[int]]", {"value": [1]}, RootModel[list[int]]([1])),
        (PARAMETERS, "final_answer", {"a": "1"}, {"a": 1}),
        (
            {"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": INT}},
            "final_answer",
            {"value": ["1"]},
            [1],
        ),
    ],
)
def test_output_tool_builds_the_output_type(output_type, name, args, expected):
    subject = create_output_tool(output_type)
    assert (subject.name, subject.parameters["type"], subject.call(subject.validate(args))) == (
        name,
        "object",
        expected,
    )
    assert "final answer" in subject.description
    assert jsonschema_rs.is_valid(inline_refs(subject.parameters), {}) is False


def test_model_validator_runs_in_validate():
    with pytest.raises(ArgumentError, match="ends before it starts"):
        create_output_tool(Span).validate({"from": 2, "end": 1})


def test_model_is_a_tool_that_returns_its_instance():
    subject = as_tool(Span)
    values = subject.validate({"from": 1, "end": 2})
    assert (subject.description, subject.args["end"]["description"]) == (
        "A span of days.",
        "The last day.",
    )
    assert values == {"start": 1, "end": 2}
    assert subject.call(values) == subject.call(dict(values)) == subject(**{"from": 1, "end": 2})
    assert subject.args_schema is Span


def test_schema_errors_with_a_clear_meaning_are_repaired():
    properties = {
        "a": {"type": "INTEGER", "description": None, "required": True},
        "b": {"type": ["String", "NULL"], "required": False, "default": None},
        "required": {"const": None},
    }
    declared = {"type": "OBJECT", "properties": properties}
    subject = create_schema_tool(declared)
    assert subject.parameters == {
        "type": "object",
        "properties": {
            "a": INT,
            "b": {"type": ["string", "null"], "default": None},
            "required": {"const": None},
        },
        "required": ["a"],
    }
    assert subject.invoke({"a": "1"}) == {"a": 1, "b": None}
    assert subject.fingerprint == hash_schema(declared, [False, False, False])
