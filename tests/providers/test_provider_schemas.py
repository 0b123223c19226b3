import json
import re
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from support.server import Server, create_chunk, create_completion, create_stream_reply
from support.wire import (
    SAMPLES,
    build_error,
    build_request,
    create_backend,
    get_response,
    get_weather,
)

from ferrule import Agent, Model, Tool, extract_calls, tool
from ferrule.providers.backend import ArgumentsDelta


class Item(BaseModel):
    sku: Annotated[str, Field(min_length=2)]
    qty: int = 1
    note: str | None = "none"


class Tree(BaseModel):
    children: list[Tree] = []


@tool
def place_order(items: list[Item], gift: Item | None = None, speed: Literal["slow"] = "slow"):
    """Place an order."""
    return items, speed


@tool
def visit_tree(tree: Tree):
    """Visit each node."""


@tool
def set_labels(tags: dict[str, str]):
    """Set the labels."""


def get_sent_tools(tools, name="openai:m", protocol="chat", **options):
    with Server(SAMPLES[protocol][0]) as server:
        get_response(
            create_backend(server, name, protocol=protocol, **options), build_request(tools=tools)
        )
    return [tool.get("function", tool) for tool in server.requests[0].json["tools"]]


def create_tool(schema, calls=None):
    definition = {"name": "run", "parameters": {"type": "object", **schema}}
    return Tool.from_schema(definition, lambda **args: calls.append(args))


def get_sent_schema(schema, name="openai:m", protocol="chat", **options):
    (function,) = get_sent_tools([create_tool(schema)], name, protocol, **options)
    return function.get("parameters") or function["input_schema"]


def walk_dicts(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from walk_dicts(item)


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_strict_schema_closes_objects_and_requires_all_properties(protocol):
    before = json.dumps(place_order.parameters)
    *strict, free = get_sent_tools(
        [place_order, visit_tree, set_labels], protocol=protocol, strict=True
    )
    assert all(tool["strict"] for tool in strict)
    objects = [node for node in walk_dicts(strict) if node.get("type") == "object"]
    assert len(objects) >= 4
    for node in objects:
        assert (node["additionalProperties"], node["required"]) == (False, [*node["properties"]])
    assert not any("minLength" in node or "default" in node for node in walk_dicts(strict))
    assert (free.get("strict", False), free["parameters"]) == (False, set_labels.parameters)
    assert json.dumps(place_order.parameters) == before


def test_strict_null_selects_the_default_unless_the_schema_allows_null():
    args = {"items": [{"sku": "ab", "qty": None, "note": None}], "gift": None, "speed": None}
    with Server(
        create_completion(calls=[("place_order", args)]), create_completion("Done.")
    ) as server:
        result = Agent(
            Model("openai:m", base_url=server.url, strict=True), tools=[place_order]
        ).run("Go")
    assert result.calls[0].result == ([Item(sku="ab", qty=1, note=None)], "slow")


def test_anthropic_strict_mode_stays_within_its_limits():
    many = [tool(f"t{n}")(lambda: 1) for n in range(20)]
    tools = get_sent_tools(
        [visit_tree, get_weather, *many], "anthropic:m", "anthropic", strict=True
    )
    assert [tool.get("strict", False) for tool in tools] == [False, *[True] * 20, False]
    assert tools[1]["input_schema"]["required"] == ["city"]


def test_anthropic_gets_no_union_at_the_root():
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    function = {"name": "either", "parameters": {"type": "object", "oneOf": branches}}
    either = Tool.from_schema({"type": "function", "function": function}, lambda **args: args)
    (get_sent_body,) = get_sent_tools([either], "anthropic:m", "anthropic")
    assert "oneOf" not in get_sent_body["input_schema"]
    assert get_sent_body["input_schema"]["properties"].keys() == {"a", "b"}


@pytest.mark.parametrize(("model", "has_references"), [("m", True), ("Qwen/Qwen3-8B", False)])
def test_references_are_inlined_only_for_models_with_the_quirk(model, has_references):
    schema = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "integer"}}}
    sent_schema = get_sent_schema(schema, f"openai:{model}")
    expected = {"$ref": "#/$defs/A"} if has_references else {"type": "integer"}
    assert sent_schema["properties"]["a"] == expected


def test_gemini_schema_has_only_supported_keywords():
    tools = get_sent_tools([place_order, visit_tree, set_labels], "gemini:m")
    unknown = {"$ref", "$defs", "const", "additionalProperties", "minLength", "default"}
    assert all(unknown.isdisjoint(node) for node in walk_dicts(tools))
    gift = tools[0]["parameters"]["properties"]["gift"]
    assert (gift["type"], gift["nullable"]) == ("object", True)


@pytest.mark.parametrize(
    ("schema", "is_kept"),
    [
        ({"enum": ["daily", None]}, True),
        ({"type": "string", "enum": ["daily", None]}, True),
        ({"type": "integer", "nullable": True}, True),
        ({"$ref": "#/$defs/Optional"}, True),
        ({"description": "Any value."}, True),
        ({"type": ["string", "null"], "enum": ["daily"]}, False),
        ({"type": "string"}, False),
    ],
)
def test_strict_null_is_kept_if_the_schema_allows_it(schema, is_kept):
    definitions = {"Optional": {"type": ["string", "null"]}}
    tools = [
        create_tool(
            {"properties": {"sum": {"type": "number"}, "repeat": schema}, "$defs": definitions}
        )
    ]
    with Server(create_completion(calls=[("run", '{"sum":10.50,"repeat":null}')])) as server:
        response = get_response(create_backend(server, strict=True), build_request(tools=tools))
    assert response.calls[0].arguments == (
        '{"sum":10.50,"repeat":null}' if is_kept else '{"sum":10.50}'
    )


NUMBER, STRING = {"type": "number"}, {"type": "string"}


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        (
            {"type": "array", "prefixItems": [NUMBER, NUMBER], "maxItems": 2},
            {"type": "array", "prefixItems": [NUMBER, NUMBER], "maxItems": 2, "items": NUMBER},
        ),
        (
            {"type": "array", "items": [NUMBER, STRING], "additionalItems": False},
            {
                "type": "array",
                "prefixItems": [NUMBER, STRING],
                "maxItems": 2,
                "items": {"anyOf": [NUMBER, STRING]},
            },
        ),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, NUMBER | {"exclusiveMinimum": 0}),
        (STRING | {"nullable": True}, {"type": ["string", "null"]}),
        (STRING | {"pattern": "^(?!-)"}, STRING | {"description": '{"pattern":"^(?!-)"}'}),
        (
            {"patternProperties": {"^(?!-)": {}}, "additionalProperties": False},
            {"additionalProperties": True, "description": '{"patternProperties":{"^(?!-)":{}}}'},
        ),
        (STRING | {"pattern": "^(?:a|b)$"}, STRING | {"pattern": "^(?:a|b)$"}),
    ],
)
def test_schema_is_sent_in_a_portable_form(schema, expected, protocol):
    sent_schema = get_sent_schema({"properties": {"pattern": schema}}, protocol=protocol)
    assert sent_schema["properties"] == {"pattern": expected}


@pytest.mark.parametrize("schema", [{}, {"nullable": True}])
def test_root_is_an_object_with_properties(schema):
    assert get_sent_schema(schema) == {"type": "object", "properties": {}}


def test_gemini_array_items_have_types():
    schema = get_sent_schema({"properties": {"a": {"type": ["array", "null"]}}}, "gemini:m")
    assert schema["properties"]["a"]["type"] == "array"
    assert STRING in schema["properties"]["a"]["items"]["anyOf"]


@pytest.mark.parametrize(
    ("rejection", "schema", "expected"),
    [
        (
            build_error("Failed to initialize samplers: failed to parse grammar", 500),
            {"properties": {"a": STRING | {"maxLength": 9999}}},
            {"a": STRING | {"description": '{"maxLength":9999}'}},
        ),
        (
            build_error("In context=('properties', 'a'), object schema missing properties."),
            {"properties": {"a": {"type": "object"}}},
            {"a": {"type": "object", "properties": {}, "additionalProperties": True}},
        ),
        (
            build_error("schema must not have 'oneOf'/'anyOf'/'allOf' at the top level."),
            {"anyOf": [{"properties": {"a": STRING}}, {"properties": {"a": NUMBER}}]},
            {"a": {"anyOf": [STRING, NUMBER]}},
        ),
    ],
)
def test_rejected_schema_is_simplified(rejection, schema, expected):
    with Server(rejection, create_completion("Hi")) as server:
        get_response(create_backend(server), build_request(tools=[create_tool(schema)]))
    assert server.requests[1].json["tools"][0]["function"]["parameters"]["properties"] == expected


def test_too_complex_schema_disables_strict():
    with Server(build_error("Schema is too complex."), SAMPLES["anthropic"][0]) as server:
        get_response(create_backend(server, "anthropic:m", strict=True))
    assert [sent.json["tools"][0].get("strict") for sent in server.requests] == [True, None]


NESTED_KEYS = {
    "properties": {
        "page[size]": {"type": "integer"},
        "page(size)": {
            "type": "array",
            "items": {"properties": {"城市": STRING}, "required": ["城市"]},
        },
        "page.size": STRING,
    },
    "required": ["page[size]"],
}
NESTED_ARGUMENTS = {"page[size]": 5, "page(size)": [{"城市": "成都"}], "page.size": "城市"}


def build_aliased_arguments(schema):
    first, second, third = schema["properties"]
    (inner,) = schema["properties"][second]["items"]["required"]
    assert (schema["required"], third) == ([first], "page.size")
    assert all(re.fullmatch(r"\w{1,64}", key, re.ASCII) for key in (first, second, inner))
    assert schema["properties"][second]["items"]["properties"][inner]["description"] == "城市"
    return {first: 5, second: [{inner: "成都"}], third: "城市"}


def test_property_keys_round_trip(run):
    arguments, calls = (
        build_aliased_arguments(get_sent_schema(NESTED_KEYS, protocol="anthropic")),
        [],
    )
    block = {"type": "tool_use", "id": "a", "name": "run", "input": arguments}
    with Server({"content": [block]}, {"content": [{"type": "text", "text": "Done."}]}) as server:
        model = Model("anthropic:m", base_url=server.url, api_key="key")
        run(Agent(model, [create_tool(NESTED_KEYS, calls)]), "Go")
    assert calls == [NESTED_ARGUMENTS]
    assert server.requests[1].json["messages"][1]["content"] == [block]


def test_property_keys_are_restored_in_a_stream_after_detection():
    text = json.dumps(build_aliased_arguments(get_sent_schema(NESTED_KEYS, "openai:claude")))
    functions = [{"name": "run"}, *({"arguments": character} for character in text)]
    events = [create_chunk({"tool_calls": [{"index": 0, "function": f}]}) for f in functions]
    request = build_request(tools=[create_tool(NESTED_KEYS)], stream=True, stream_arguments=True)
    with Server(
        build_error("Property keys should match pattern"), create_stream_reply(*events, "[DONE]")
    ) as server:
        backend = create_backend(server)
        get_response(backend, request)
        *deltas, call, response = (item for batch in backend.stream(request) for item in batch)
    assert all(isinstance(delta, ArgumentsDelta) for delta in deltas)
    texts = "".join(delta.text for delta in deltas), call.arguments, response.calls[0].arguments
    assert list(map(json.loads, texts)) == [NESTED_ARGUMENTS] * 3


def test_property_keys_are_unchanged_where_the_provider_accepts_them():
    assert get_sent_schema(NESTED_KEYS, "dashscope:qwen")["required"] == ["page[size]"]


@pytest.mark.parametrize(
    "template",
    [
        '<tool_call>{"name": "run", "arguments": {"KEY": 5}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": "{\\"KEY\\": 5}"}</tool_call>',
        "<tool_call>run<arg_key>KEY</arg_key><arg_value>5</arg_value></tool_call>",
        "[run(KEY=5)]",
        "{KEY: 5}",
    ],
)
def test_property_keys_are_restored_in_leaked_and_repaired_calls(template, run):
    (alias,) = get_sent_schema(NESTED_KEYS, "gemini:m")["required"]
    text, calls = template.replace("KEY", alias), []
    first = create_completion(calls=[("run", text)]) if text[0] == "{" else create_completion(text)
    with Server(first, create_completion("Done.")) as server:
        model = Model("gemini:m", base_url=server.url, api_key="key")
        run(Agent(model, [create_tool(NESTED_KEYS, calls)]), "Go")
    assert calls == [{"page[size]": 5}]


def test_a_validation_error_names_the_keys_that_the_model_was_sent():
    first, second, _ = (schema := get_sent_schema(NESTED_KEYS, "gemini:m"))["properties"]
    (inner,) = schema["properties"][second]["items"]["required"]
    arguments = json.dumps({first: "城市", second: [{}]})
    with Server(
        create_completion(calls=[("run", arguments)]), create_completion("Done.")
    ) as server:
        model = Model("gemini:m", base_url=server.url, api_key="key")
        Agent(model, [create_tool(NESTED_KEYS, [])]).run("Go")
    error_text = server.requests[1].json["messages"][-1]["content"]
    assert f"'{second}[0].{inner}'" in error_text and f"run({first}: integer" in error_text
    assert "page[size]" not in error_text
    assert error_text.count("城市") == error_text.count('"城市"') == 1  # The value is unchanged.


def test_a_leaked_call_may_use_the_alias_of_search():
    search = Tool.from_schema({"name": "search", "parameters": {"type": "object"}}, dict)
    (extracted,) = extract_calls('<tool_call>{"name": "search__", "arguments": {}}', [search])
    assert extracted.name == "search"


@pytest.mark.parametrize(
    ("child", "expected"),
    [
        ({"nullable": True, "allOf": [{"$ref": "#/$defs/a"}]}, STRING | {"nullable": True}),
        ({"anyOf": [{"not": {}}, STRING]}, STRING),
        (
            {"anyOf": [{"anyOf": [{"not": {}}, STRING]}, {"type": "null"}]},
            STRING | {"nullable": True},
        ),
        ({"const": "a"}, STRING | {"enum": ["a"]}),
        ({"items": STRING}, {"type": "array", "items": STRING}),
        (
            {"allOf": [{"properties": {"a": STRING}}, {"properties": {"b": STRING}}]},
            {"type": "object", "properties": {"a": STRING, "b": STRING}},
        ),
        (
            {"allOf": [{"properties": {"a": STRING}}, {"required": ["a"]}]},
            {"type": "object", "properties": {"a": STRING}, "required": ["a"]},
        ),
        ({}, {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "object")]}),
    ],
)
def test_gemini_receives_a_type_for_every_property(child, expected):
    schema = {"properties": {"x": child}, "$defs": {"a": STRING}}
    assert get_sent_schema(schema, "gemini:m")["properties"]["x"] == expected
