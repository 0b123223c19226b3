"""Hand-written schemas in OpenAPI 3.0's dialect, older drafts and JavaScript's regex syntax."""

import json
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import ArgumentError, Tool, ToolDefinitionError
from ferrule.tools.parameters import SchemaParameters
from ferrule.tools.patterns import translate_pattern

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFTS = [
    None,
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2020-12/schema",
    "https://spec.openapis.org/oas/3.1/dialect/base",
]


def create_tool(parameters):
    return Tool.from_schema({"name": "resize_image", "parameters": parameters}, dict)


def is_accepted(schema, value, draft=None):
    parameters = {"$schema": draft, "properties": {"x": schema}, "$defs": {"count": INTEGER}}
    try:
        return create_tool(parameters).invoke({"x": value}) == {"x": value}
    except ArgumentError:
        return False


@pytest.mark.parametrize(
    "schema",
    [
        INTEGER | {"nullable": True, "default": 14},
        INTEGER | {"x-nullable": True, "default": 14},
        STRING | {"nullable": True, "enum": ["daily"], "default": "daily"},
        STRING | {"enum": ["daily", None], "default": "daily"},
        {"enum": ["daily", None], "default": "daily"},
        {"type": ["integer", "null"], "default": 14},
        {"nullable": True, "allOf": [{"$ref": "#/$defs/count"}]},
        {"nullable": True, "$ref": "#/$defs/count"},
        {"nullable": True, "oneOf": [INTEGER, STRING]},
    ],
)
def test_allowed_null_reaches_the_tool(schema):
    assert is_accepted(schema, None)
    assert not is_accepted(schema, [])


def test_openapi_keywords_apply_inside_components():
    days = INTEGER | {"nullable": True, "minimum": 0, "exclusiveMinimum": True}
    properties = {"x": {"$ref": "#/components/schemas/Days"}}
    tool = create_tool({"properties": properties, "components": {"schemas": {"Days": days}}})
    assert tool.invoke({"x": None}) == {"x": None}
    with pytest.raises(ArgumentError):
        tool.invoke({"x": 0})


def test_null_for_a_non_nullable_property_is_an_omission():
    resize_image = create_tool({"properties": {"x": INTEGER | {"nullable": False, "default": 1}}})
    assert resize_image.invoke({"x": None}) == {"x": 1}


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 2.5, 0),
        ({"type": "number", "maximum": 5, "exclusiveMaximum": False}, 5, 6),
        ({"type": "number", "exclusiveMaximum": 5}, 4, 5),
        ({"type": "array", "items": [INTEGER, STRING]}, [1, "a", 2], [1, 2]),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"items": [], "additionalItems": False}, [], [1]),
        ({"items": [INTEGER, {"$ref": "#/properties/x/items/0"}]}, [1, 2], [1, "a"]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"b": 2}, {"a": 1}),
        (INTEGER | {"$id": "#/properties/x"}, 1, "a"),
        ({"properties": {"nullable": INTEGER, "items": STRING}}, {"nullable": 1}, {"items": 1}),
    ],
)
def test_older_keyword_is_enforced(schema, valid, invalid, draft):
    assert is_accepted(schema, valid, draft)
    assert not is_accepted(schema, invalid, draft)


PATTERN_CASES = [
    (r"^[\w-.]+$", "left-pad.js", "a,b"),
    (r"^[\d-x]+$", "1-x", "a"),
    (r"^[.-\w]+$", "a-.", "/"),
    (r"^[a-c-e]+$", "b-e", "d"),
    (r"^[+--]$", ",", "."),
    (r"^/users/{id}$", "/users/{id}", "/users/1"),
    (r"^a{,2}b{2}$", "a{,2}bb", "abb"),
    (r"^\<\e\_\中\>$", "<e_中>", "e_中"),
    (r"^[\w\-\<\h]+\.\/$", "h<-./", "!./"),
    (r"^(?!-)[a-z-]+$", "fix-login", "-x"),
    (r"^(?<first>a)\k<first>\012$", "aa\n", "ab\n"),
    (r"^[\u4e00-\u9fa5]{2}$", "杭州", "ab"),
    (r"^[[\]]+[^]$", "[]\n", "a\n"),
    (r"^[\40-\176]+$", "a ~", "é"),
    (r"^[\8\B]+$", "8B", "b"),
    (r"^[a&&b~~]+$", "a&b~", "c"),
]


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [*PATTERN_CASES, (r"^\p{L}+$", "杭州", "1"), (r"\A\d+\Z", "12", "1a")],
)
def test_javascript_pattern_is_enforced(pattern, valid, invalid):
    assert is_accepted(STRING | {"pattern": pattern}, valid)
    assert not is_accepted(STRING | {"pattern": pattern}, invalid)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_pattern_cases_match_javascript():
    script = f"""console.log({json.dumps(PATTERN_CASES)}.every(
        ([source, valid, invalid]) => RegExp(source).test(valid) && !RegExp(source).test(invalid)
    ))"""
    assert subprocess.check_output(["node", "-e", script], text=True).strip() == "true"


@given(st.text(r"\[]^-{},1awe<.", max_size=12))
def test_pattern_translation_is_idempotent(pattern):
    translated = translate_pattern(pattern)
    assert translate_pattern(translated) == translated


CONTACT_BRANCHES = [
    {"type": "object", "properties": {"email": STRING}, "required": ["email"]},
    {"type": "object", "properties": {"pager": INTEGER}, "required": ["pager"]},
]


def test_key_of_another_branch_is_accepted_and_checked():
    notify_user = create_tool({"anyOf": CONTACT_BRANCHES})
    assert notify_user.invoke({"email": "a", "pager": "77"}) == {"email": "a", "pager": 77}
    assert notify_user.invoke({"email": "a", "pager": None}) == {"email": "a"}
    for args, expected in [({"pager": "x"}, "must be integer"), ({"fax": 1}, "not a parameter")]:
        with pytest.raises(ArgumentError, match=expected):
            notify_user.validate({"email": "a"} | args)


def test_closed_branches_reject_keys_of_other_branches():
    branches = [branch | {"additionalProperties": False} for branch in CONTACT_BRANCHES]
    assert not is_accepted({"anyOf": branches}, {"email": "a", "pager": 77})


ZIP_SCHEMA = {"properties": {"zip": STRING}}


@pytest.mark.parametrize(
    "conditional",
    [
        {"if": {"required": ["a"]}, "then": ZIP_SCHEMA},
        {"allOf": [{"if": {}, "then": ZIP_SCHEMA}, {"if": False, "then": {"required": ["b"]}}]},
        {"if": False, "else": {"if": {}, "then": {"allOf": [ZIP_SCHEMA]}}},
        {"if": ZIP_SCHEMA, "else": False},
        {"dependentSchemas": {"a": ZIP_SCHEMA}},
        {"dependencies": {"a": ZIP_SCHEMA}},
    ],
)
def test_key_of_a_conditional_is_accepted_and_checked(conditional):
    schema = {"properties": {"a": INTEGER}} | conditional
    assert is_accepted(schema, {"a": 1, "zip": "00501"})
    assert not is_accepted(schema, {"a": 1, "zip": 501})
    assert not is_accepted(schema, {"a": 1, "zap": "00501"})


@pytest.mark.parametrize(
    "child",
    [{"type": "fraction"}, {"pattern": "("}, {"$ref": "#/$defs/None"}, {"$ref": "other.json"}],
)
def test_schema_error_names_the_tool_and_the_property(child):
    with pytest.raises(ToolDefinitionError, match=r"resize_image .* at properties\.scale_factor"):
        create_tool({"properties": {"path": STRING, "scale_factor": child}})


def test_unions_that_share_definitions_take_bounded_work():
    definitions = {"d40": INTEGER}
    for depth in range(40):
        reference = {"$ref": f"#/$defs/d{depth + 1}"}
        definitions[f"d{depth}"] = {"anyOf": [reference, {"allOf": [reference]}]}
    tool = create_tool({"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": definitions})
    assert tool.invoke({"x": 1}) == {"x": 1}
    with pytest.raises(ArgumentError, match="'x' must be"):
        tool.invoke({"x": "a"})


def test_bound_in_a_union_is_named():
    with pytest.raises(ArgumentError, match="0 is less than the minimum of 1"):
        create_tool({"properties": {"x": {"anyOf": [INTEGER | {"minimum": 1}, STRING]}}}).validate(
            {"x": 0}
        )


def test_remote_tool_receives_no_defaults():
    schema = {"properties": {"id": INTEGER, "phone": {"type": ["string", "null"], "default": None}}}
    remote_tool = Tool(dict, SchemaParameters("patch", schema, fill_defaults=False), "patch")
    assert remote_tool.invoke({"id": "4"}) == {"id": 4}
    assert remote_tool.fingerprint == create_tool(schema).fingerprint
