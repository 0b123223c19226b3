import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.errors import ToolDefinitionError
from ferrule.tools import Toolset, wire_name


def create_toolset(*names):
    return Toolset({"name": name} for name in names)


@given(st.text(min_size=1), st.text(min_size=1))
def test_wire_names_are_legal_stable_and_distinct(first, second):
    assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", wire_name(first))
    assert wire_name(wire_name(first)) == wire_name(first)
    assert (wire_name(first) == wire_name(second)) == (first == second)


@pytest.mark.parametrize("name", ["查天气", "math.sum", "a" * 65, "1st", "-a"])
def test_invalid_name_is_mapped_and_resolved(name):
    tools = create_toolset(name, "math_sum")
    assert wire_name(name) != name
    assert tools.find(wire_name(name)) is tools.find(name) is tools.tools[0]


@pytest.mark.parametrize(
    "variant",
    [
        "functions.get_time:0",
        "default_api.get_time",
        " `get_time` ",
        "get_time()",
        "Get-Time",
        "get_time<|channel|>commentary",
    ],
)
def test_unambiguous_variant_is_resolved(variant):
    assert create_toolset("get_time", "get_times").find(variant).name == "get_time"


@pytest.mark.parametrize(
    "variant", ["get_tim", "gettime", "staging.get_time", "get_time(x=1)", "", "A_B"]
)
def test_similar_name_is_not_resolved(variant):
    assert create_toolset("get_time", "a_b", "a-b").find(variant) is None


def test_nested_items_are_flattened_in_order():
    tools = Toolset([[{"name": "a"}], create_toolset("b", "c")])
    assert ([tool.name for tool in tools], len(tools)) == (["a", "b", "c"], 3)


@pytest.mark.parametrize("names", [("a", "a"), ("天气", wire_name("天气"))])
def test_two_tools_with_one_name_are_an_error(names):
    with pytest.raises(ToolDefinitionError, match="two tools are named"):
        create_toolset(*names)


def test_unknown_name_lists_the_choices():
    assert (
        create_toolset("a", "b").describe_unknown_tool("c")
        == "There is no tool named 'c'. The tools are: a, b."
    )
    text = create_toolset(*(f"tool_{n}" for n in range(500)), "get_weather").describe_unknown_tool(
        "weather"
    )
    assert "are: get_weather," in text and len(text) < 300


@pytest.mark.parametrize(
    "spec",
    [
        {"type": "web_search"},
        {"type": "web_search_20250305", "name": "web_search", "max_uses": 3},
        {"type": "mcp", "server_label": "docs"},
        {"type": "openrouter:web_search", "parameters": {"max_results": 3}},
        {"type": "builtin_function", "function": {"name": "$web_search"}},
        {"google_search": {}},
        {"codeExecution": {}, "urlContext": {}},
    ],
)
def test_hosted_tool_is_kept_unchanged_through_nesting(spec):
    tools = Toolset([Toolset([[spec], {"type": "function", "name": "a"}]), {"name": "b"}])
    assert (tools.hosted_tools, [tool.name for tool in tools]) == ((spec,), ["a", "b"])


@pytest.mark.parametrize("spec", [{"type": "object", "properties": {}}, {"get_time": {}}, {}])
def test_malformed_definition_is_not_a_hosted_tool(spec):
    with pytest.raises(ToolDefinitionError):
        Toolset([spec])
