"""Requests and responses between each pair of protocols."""

import re

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.gateway import CLIENT_TYPES, PATHS, MessagesClient, ResponsesClient, reply_with_sample
from support.server import create_completion
from support.wire import SAMPLES, get_weather

SDK_TYPES = {
    "chat": (ChatCompletion, ChatCompletionChunk),
    "anthropic": (Message, RawMessageStreamEvent),
    "responses": (Response, ResponseStreamEvent),
}
PNG = "iVBORw0KGgo="
PNG_URL = f"data:image/png;base64,{PNG}"
IMAGES = {
    "chat": {"type": "image_url", "image_url": {"url": PNG_URL}},
    "anthropic": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PNG},
    },
    "responses": {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
}
PDF_URL = "data:application/pdf;base64,JVBERg=="
DOCUMENTS = {
    "chat": {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}},
    "anthropic": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
        "title": "a.pdf",
    },
    "responses": {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL},
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
OPTIONS = {
    "chat": {
        "max_tokens": 50,
        "reasoning_effort": "low",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "response", "schema": SCHEMA},
        },
    },
    "anthropic": {
        "max_tokens": 50,
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "responses": {
        "max_output_tokens": 50,
        "reasoning": {"effort": "low"},
        "text": {
            "format": {"type": "json_schema", "name": "response", "schema": SCHEMA, "strict": False}
        },
    },
}


def build_text(protocol, text):
    return {"type": "input_text" if protocol == "responses" else "text", "text": text}


def build_tool(protocol, **fields):
    function = {"name": "get_weather", "description": "", **fields}
    if protocol == "anthropic":
        return function | {"input_schema": SCHEMA}
    function["parameters"] = SCHEMA
    return {"type": "function"} | ({"function": function} if protocol == "chat" else function)


@pytest.fixture
def relay(http, start_upstream):
    """Return a function that sends one request, and returns its response and upstream requests."""

    def relay_request(client_protocol, protocol, content="Hi", headers=None, **fields):
        upstream = start_upstream(reply_with_sample(protocol), protocol=protocol)
        key = "input" if client_protocol == "responses" else "messages"
        body = {key: [{"role": "user", "content": content}], "tools": [build_tool(client_protocol)]}
        response = http.post(PATHS[client_protocol], json=body | fields, headers=headers)
        return response, upstream.requests

    return relay_request


@pytest.mark.parametrize("protocol", PATHS)
def test_content_parts_keep_their_order(client_protocol, protocol, relay):
    def build_parts(name):
        return [IMAGES[name], build_text(name, "versus"), DOCUMENTS[name], build_text(name, "?")]

    _, (request,) = relay(client_protocol, protocol, build_parts(client_protocol))
    history = request.json.get("messages") or request.json["input"]
    assert history == [{"role": "user", "content": build_parts(protocol)}]


def test_image_reaches_dashscope(client_protocol, relay):
    parts = [build_text(client_protocol, "What is"), IMAGES[client_protocol]]
    _, (request,) = relay(client_protocol, "dashscope", parts)
    (message,) = request.json["input"]["messages"]
    assert message["content"] == [{"text": "What is"}, {"image": PNG_URL}]


@pytest.mark.parametrize("protocol", PATHS)
def test_options_are_translated(client_protocol, protocol, relay):
    sampling = {"temperature": 0.5, "top_p": 0.9}
    response, (request,) = relay(client_protocol, protocol, **OPTIONS[client_protocol], **sampling)
    assert response.status_code == 200
    assert (OPTIONS[protocol] | sampling).items() <= request.json.items()


@pytest.mark.parametrize("protocol", SAMPLES)
def test_system_prompt_is_translated(client_protocol, protocol, relay):
    user = {"role": "user", "content": "Hi"}
    fields = {
        "chat": {"messages": [{"role": "developer", "content": "简洁"}, user]},
        "anthropic": {"system": [{"type": "text", "text": "简洁"}]},
        "responses": {"instructions": "简洁"},
    }
    _, (request,) = relay(client_protocol, protocol, **fields[client_protocol])
    body = request.json
    if protocol == "anthropic":
        assert body["system"][0]["text"] == "简洁"
    elif protocol == "responses":
        assert body["instructions"] == "简洁"
    else:
        assert body.get("input", body)["messages"][0] == {"role": "system", "content": "简洁"}


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("client_type", [MessagesClient, ResponsesClient])
def test_image_in_a_tool_result_reaches_the_model(client_type, protocol, gateway, start_upstream):
    upstream = start_upstream(reply_with_sample(protocol), protocol=protocol)
    client = client_type(gateway, tools=[get_weather])
    image = IMAGES["anthropic" if client_type is MessagesClient else "responses"]
    client.add_results([(id, [image]) for id, _, _ in client.ask("Weather?").calls])
    client.request_turn()
    assert upstream.requests[1].body.count(PNG.encode()) == 2


def test_thinking_budget_and_stop_sequences_are_translated(relay):
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    _, (request,) = relay("anthropic", "chat", thinking=thinking, stop_sequences=["END"], top_k=5)
    assert {
        "reasoning_effort": "medium",
        "stop": ["END"],
        "top_k": 5,
    }.items() <= request.json.items()
    _, (request,) = relay("anthropic", "anthropic", thinking=thinking)
    assert request.json["thinking"] == thinking
    assert "output_config" not in request.json


def test_unknown_fields_pass_through_a_matching_protocol(client_protocol, relay):
    parts = [{"type": "video", "url": "a.mp4"}, build_text(client_protocol, "?") | {"x": 1}]
    tool = build_tool(client_protocol, strict=True, defer_loading=False)
    _, (request,) = relay(client_protocol, client_protocol, parts, tools=[tool], custom={"a": [1]})
    body = request.json
    assert (body["custom"], body["tools"]) == ({"a": [1]}, [tool])
    assert (body.get("messages") or body["input"])[0]["content"] == parts


def test_message_fields_pass_through_chat(relay):
    messages = [{"role": "user", "content": "Hi", "name": "mei"}]
    _, (request,) = relay("chat", "chat", messages=messages)
    assert request.json["messages"] == messages


def test_anthropic_betas_and_cache_lifetime_reach_only_anthropic(relay):
    cache_control = {"type": "ephemeral", "ttl": "1h"}
    parts = [{"type": "text", "text": "Hi", "cache_control": cache_control}] * 4
    headers = {"anthropic-beta": "first-1, second-2"}
    _, (request,) = relay("anthropic", "anthropic", parts, headers)
    assert request.headers["anthropic-beta"] == "first-1,second-2"
    assert request.json["cache_control"] == cache_control
    assert request.body.count(b"cache_control") == 1
    _, (request,) = relay("anthropic", "chat", parts, headers)
    assert "anthropic-beta" not in request.headers


def test_hints_that_are_not_sent_are_named_in_a_header(relay):
    response, (request,) = relay(
        "chat", "anthropic", user="mei", store=False, n=1, frequency_penalty=0, seed=None
    )
    assert response.headers["x-ferrule-ignored"] == "store, user"
    assert request.json.keys().isdisjoint({"user", "store", "n", "frequency_penalty", "seed"})


def test_message_fields_that_are_not_sent_are_named_in_a_header(relay):
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "A"}
    response, _ = relay("chat", "chat", messages=[question, answer | {"audio": {}}, question])
    assert response.headers["x-ferrule-ignored"] == "messages.audio"
    response, _ = relay("responses", "chat", input=[question | {"tag": 1}])
    assert response.headers["x-ferrule-ignored"] == "input.tag"


def test_description_of_a_response_format_is_translated(relay):
    options = {"name": "bill", "description": "In cents.", "schema": {"type": "object"}}
    format = {"type": "json_schema", "json_schema": options}
    _, (request,) = relay("chat", "responses", response_format=format)
    assert request.json["text"]["format"]["schema"]["description"] == "In cents."


@pytest.mark.parametrize(
    ("client_protocol", "protocol", "fields", "expected"),
    [
        (
            "chat",
            "chat",
            {"messages": [{"role": "assistant", "content": [{"image_url": {"url": "a.png"}}]}]},
            "takes only text",
        ),
        ("chat", "anthropic", {"logit_bias": {"1": 5}}, "`logit_bias`"),
        ("chat", "anthropic", {"seed": 1}, "`seed`"),
        ("chat", "anthropic", {"presence_penalty": 1}, "`presence_penalty`"),
        ("chat", "anthropic", {"response_format": {"type": "json_object"}}, "no schema"),
        ("chat", "responses", {"stop": "END"}, "`stop`"),
        ("chat", "chat", {"n": 2}, "`n`"),
        ("chat", "chat", {"logprobs": True}, "`logprobs`"),
        ("chat", "chat", {"functions": [{"name": "f"}]}, "Use `tools`"),
        (
            "chat",
            "chat",
            {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
            "no JSON Schema",
        ),
        ("chat", "responses", {"content": [{"type": "video_url"}]}, "video_url"),
        ("anthropic", "chat", {"container": "c"}, "`container`"),
        ("anthropic", "chat", {"tools": [{"type": "web_search_20250305"}]}, "hosted tool"),
        ("anthropic", "anthropic", {"tools": [{"type": "bash_20250124"}]}, "no JSON Schema"),
        (
            "anthropic",
            "chat",
            {"content": [{"type": "image", "source": {"file_id": "f"}}]},
            "image",
        ),
        ("anthropic", "responses", {"top_k": 5}, "`top_k`"),
        ("responses", "responses", {"previous_response_id": "r"}, "whole conversation"),
        ("responses", "chat", {"input": [{"type": "item_reference", "id": "r"}]}, "item_reference"),
        ("responses", "chat", {"reasoning": {"mode": "pro"}}, "`reasoning.mode`"),
        ("responses", "chat", {"input": [{"type": "web_search_call"}]}, "hosted tool"),
    ],
)
def test_untranslatable_request_is_refused(client_protocol, protocol, fields, expected, relay):
    response, requests = relay(client_protocol, protocol, **fields)
    assert (response.status_code, requests) == (400, [])
    assert expected in response.json()["error"]["message"]


def test_response_format_with_tools_in_a_text_dialect_is_refused(http, start_upstream):
    start_upstream(create_completion("{}"), dialect="react")
    body = {"input": "Hi", "tools": [build_tool("responses")], **OPTIONS["responses"]}
    response = http.post("/v1/responses", json=body)
    assert (response.status_code, "text dialect" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        ("stop", ["stop", "end_turn", "completed"]),
        ("length", ["length", "max_tokens", "max_output_tokens"]),
        ("content_filter", ["content_filter", "refusal", "content_filter"]),
    ],
)
def test_stop_reason_is_translated(finish, expected, client, client_protocol, start_upstream):
    start_upstream(create_completion("Once", finish=finish))
    turn = client.ask("A story")
    assert turn.stop_reason == expected[list(CLIENT_TYPES).index(client_protocol)]
    assert turn.usage == (10, 5)


@pytest.mark.parametrize("stream", [False, True])
def test_hosted_tool_output_and_stop_sequence_reach_anthropic(stream, gateway, start_upstream):
    citation = {"type": "web_search_result_location", "url": "u", "cited_text": "Sunny"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Sunny.", "citations": [citation]},
    ]
    body = {"content": blocks, "stop_reason": "stop_sequence", "stop_sequence": "END"}
    upstream = start_upstream(body, protocol="anthropic")
    client = MessagesClient(gateway, stream)
    options = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    response = client.ask(
        "Hi", stop_sequences=["END"], tool_choice={"type": "any"}, **options
    ).response
    assert (response.stop_reason, response.stop_sequence) == ("stop_sequence", "END")
    assert all(block in response.to_dict()["content"] for block in blocks)
    client.ask("And Rome?", **options)
    assert upstream.requests[1].json["messages"][1]["content"] == blocks


@pytest.mark.parametrize("stream", [False, True])
def test_hosted_tool_output_reaches_responses(stream, gateway, start_upstream):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    part = {"type": "output_text", "text": "Sunny.", "annotations": [{"type": "url_citation"}]}
    items = [search, {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}]
    upstream = start_upstream({"status": "completed", "output": items}, protocol="responses")
    client = ResponsesClient(gateway, stream)
    output = client.ask("Hi", tools=[{"type": "web_search"}]).response.output
    assert search in [item.to_dict() for item in output]
    assert [len(i.content[0].annotations) for i in output if i.type == "message"] == [1]
    client.ask("And Rome?", tools=[{"type": "web_search"}])
    assert upstream.requests[1].json["input"][1:3] == items


def test_refusal_text_reaches_the_client(http, start_upstream):
    start_upstream(create_completion(refusal="I cannot help."))
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    chat, messages = (http.post(PATHS[name], json=body).json() for name in ("chat", "anthropic"))
    assert "I cannot help." in chat["choices"][0]["message"]["refusal"]
    assert "I cannot help." in messages["stop_details"]["explanation"]


@pytest.mark.parametrize("stream", [False, True])
def test_response_is_valid_for_the_sdk_types(stream, client_protocol, relay):
    body_type, event_type = SDK_TYPES[client_protocol]
    response, _ = relay(client_protocol, "chat", stream=stream)
    values = re.findall(r"^data: (\{.*)", response.text, re.M) if stream else [response.text]
    assert len(values) > 4 * stream
    adapter = TypeAdapter(event_type if stream else body_type)
    for value in values:
        adapter.validate_json(value)
