import json
import re

import pytest
from support.server import Server, create_chunk, create_completion, create_stream_reply
from support.wire import (
    REASONING,
    SAMPLES,
    build_history,
    build_request,
    build_tool_turn,
    create_backend,
    create_protocol_backend,
    get_response,
    get_sent_body,
    get_weather,
)

from ferrule import Agent, Model
from ferrule.errors import AuthenticationError, UsageError
from ferrule.media import Image
from ferrule.messages import Message, ToolCall
from ferrule.providers.http_backend import HTTPBackend
from ferrule.providers.registry import PROVIDERS
from ferrule.tools import tool

PNG = Image(b"\x89PNG....")
each_protocol = pytest.mark.parametrize("protocol", SAMPLES)


@pytest.mark.parametrize("name", PROVIDERS)
def test_each_provider_reads_its_own_variables(name, monkeypatch):
    row = PROVIDERS[name]
    with Server(SAMPLES["chat" if name == "openai" else row.protocol][0]) as server:
        monkeypatch.setenv(row.url_variable, server.url + "/")
        monkeypatch.setenv(row.key_variables[0], ' "sk-pasted"\r\n')
        assert len(get_response(HTTPBackend(name, "test")).calls) == 2
    (request,) = server.requests
    assert request.headers[row.key_header].removeprefix("Bearer ") == "sk-pasted"
    assert re.fullmatch(r"/v1/(chat/completions|messages|services/\S+)", request.path)


def test_openai_host_uses_responses_and_requires_a_key():
    assert HTTPBackend("openai", "m", api_key="k").protocol == "responses"
    with pytest.raises(AuthenticationError, match="Set OPENAI_API_KEY"):
        HTTPBackend("openai", "m")


def test_local_server_does_not_receive_another_providers_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    with Server(create_completion("Hi")) as server:
        model = HTTPBackend("ollama", "m", base_url=f"{server.url}/chat/completions?v=1")
        get_response(model)
    assert "Authorization" not in server.requests[0].headers
    assert (server.requests[0].path, model.context_window) == ("/v1/chat/completions?v=1", 4096)


@pytest.mark.parametrize(
    ("provider", "options", "message"),
    [
        ("opnai", {}, "anthropic, ark"),
        ("azure", {}, "AZURE_BASE_URL"),
        ("ollama", {"base_url": "me:secret@localhost:1"}, "base_url must look like"),
        ("ollama", {"base_url": "http://me:secret@localhost:x"}, "base_url must look like"),
        ("ollama", {"protocol": "grpc"}, "responses"),
        ("ollama", {"timeout": 0}, "positive"),
        ("ollama", {"timeout": float("inf")}, "under 1e9"),
        ("ollama", {"headers": {"X-A": "secret\r\nX-B: b"}}, "one line"),
        ("ollama", {"params": {"seed": object()}}, "JSON"),
        ("ollama", {"api_key": "secret密钥"}, "not ASCII"),
    ],
)
def test_invalid_setting_raises_in_the_constructor(provider, options, message):
    with pytest.raises((UsageError, AuthenticationError), match=message) as caught:
        HTTPBackend(provider, "m", **options)
    assert "secret" not in str(caught.value)


def test_options_are_translated_for_the_provider():
    params = {"max_tokens": 9, "temperature": 0}
    assert get_sent_body("azure:m", params=params)["max_completion_tokens"] == 9
    kimi = get_sent_body("kimi:m", params=params, extra_body={"thinking": {}, "model": None})
    assert kimi.keys() == {"messages", "tools", "max_tokens", "thinking"}
    assert get_sent_body("dashscope:m")["parallel_tool_calls"] is True


def test_unsupported_tool_choice_maps_to_the_closest_supported():
    named = build_request(tools=[tool("other")(lambda: 1), get_weather], tool_choice=get_weather)
    assert get_sent_body("groq:m", named)["tool_choice"]["function"] == {"name": "get_weather"}
    for name, choice in ("llamacpp:m", "required"), ("ollama:m", None):
        body = get_sent_body(name, named)
        assert (body.get("tool_choice"), body["tools"]) == (choice, [get_weather.schema])
    assert "tools" not in get_sent_body("ollama:m", build_request(tool_choice="none"))


def test_anthropic_tool_choice_format():
    body = get_sent_body(
        "anthropic:m", build_request(tool_choice="required", parallel_calls=False), "anthropic"
    )
    assert body["tool_choice"] == {"type": "any", "disable_parallel_tool_use": True}


def test_anthropic_caching_is_enabled_by_default():
    request = build_request(Message("system", "Be brief."))
    body = get_sent_body("anthropic:m", request, "anthropic")
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}
    body = get_sent_body("anthropic:m", request, "anthropic", extra_body={"cache_control": None})
    assert "cache_control" not in json.dumps(body)


def test_dashscope_reserved_tool_name_round_trips():
    def call_first_tool(request):
        return create_completion(calls=[(request.json["tools"][0]["function"]["name"], {})])

    request = build_request(*build_tool_turn("search"), tools=[tool("search")(lambda: 1)])
    with Server(call_first_tool) as server:
        assert (
            get_response(create_backend(server, "dashscope:m"), request).calls[0].name == "search"
        )
    assert b'"search"' not in server.requests[0].body


def test_dashscope_multimodal_model_uses_its_path_and_list_content():
    with Server(SAMPLES["dashscope"][0]) as server:
        get_response(create_backend(server, "dashscope-native:qwen3-vl-plus"))
    assert "multimodal-generation" in server.requests[0].path
    assert server.requests[0].json["input"]["messages"][0]["content"] == [{"text": "Weather?"}]


def test_mistral_quirks_apply_at_any_base_url():
    messages = get_sent_body(
        "openai:Mistral-large", build_request(*build_tool_turn(), Message("user", "And?"))
    )["messages"]
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert re.fullmatch("[A-Za-z0-9]{9}", messages[2]["tool_call_id"])
    assert messages[1]["tool_calls"][0]["id"] == messages[2]["tool_call_id"]


def test_anthropic_request_has_valid_names_and_ids_and_no_blank_message():
    request = build_request(Message("assistant", " "), *build_tool_turn("查 天气"))
    _, assistant, user = get_sent_body("anthropic:m", request, "anthropic")["messages"]
    (call,), (result,) = assistant["content"], user["content"]
    assert re.fullmatch(r"[\w-]+", call["id"] + call["name"], re.ASCII)
    assert result["tool_use_id"] == call["id"]


@each_protocol
def test_images_are_sent_from_users_and_from_tools(protocol):
    request = build_request(Message("user", "", images=(PNG,)), *build_tool_turn(result=PNG))
    assert json.dumps(get_sent_body("openai:m", request, protocol)).count(PNG.base64) == 2


def test_chat_tool_image_follows_the_last_result():
    calls = [ToolCall("get_weather", {}, id) for id in "ab"]
    request = build_request(
        Message("assistant", "", calls), calls[0].answer(PNG), calls[1].answer(1)
    )
    get_roles = [message["role"] for message in get_sent_body("openai:m", request)["messages"]]
    assert get_roles == ["user", "assistant", "tool", "tool", "user"]


def test_lone_surrogate_in_a_message_is_replaced():
    assert (
        get_sent_body("openai:m", build_request(Message("user", "a\udc80")))["messages"][1][
            "content"
        ]
        == "a?"
    )


@each_protocol
@pytest.mark.parametrize("source", SAMPLES)
def test_reasoning_is_sent_only_to_its_origin(source, protocol):
    with Server(SAMPLES[source][0], SAMPLES[protocol][0]) as server:
        history = build_history(get_response(create_protocol_backend(source, server)))
        get_response(create_protocol_backend(protocol, server), build_request(*history))
    body = server.requests[1].body.decode()
    assert body.count("Sunny") == 2
    assert (REASONING in body) == (source == protocol)
    assert ("c2ln" in body) == (source == protocol and source in ("anthropic", "responses"))


SIGNED = {"google": {"thought_signature": "c2ln"}}
DETAILS = [{"type": "reasoning.text", "index": 0, "text": "Hm, so.", "signature": "c2ln"}]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"reasoning_content": "Hm."},
        {"reasoning_details": DETAILS},
        {"extra_content": SIGNED},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
        {"content": "<think>Hm.</think>\n\nLooking.\n"},
    ],
)
def test_reasoning_is_sent_in_its_original_field(fields):
    body = create_completion(calls=[("get_weather", "{}")], **fields)
    with Server(body, create_completion("Sunny.")) as server:
        Agent(Model("openai:m", base_url=server.url), tools=[get_weather]).run("Weather?")
    assert server.requests[1].json["messages"][-2] == body["choices"][0]["message"]


def test_streamed_reasoning_details_are_joined():
    parts = [{"text": "Hm, "}, {"text": "so."}, {"signature": "c2ln"}]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "index": 0, **p}]} for p in parts]
    with Server(
        create_stream_reply(*map(create_chunk, deltas), create_chunk({"content": "Hi"}, "stop"))
    ) as server:
        get_response(
            create_backend(server),
            build_request(*build_history(get_response(create_backend(server)))),
        )
    assert server.requests[1].json["messages"][1]["reasoning_details"] == DETAILS


def test_foreign_turn_gets_the_fields_that_thinking_models_require():
    request = build_request(*build_tool_turn())
    assert get_sent_body("openai:deepseek-v4", request)["messages"][1]["reasoning_content"] == ""
    assert get_sent_body("openai:kimi-k3", request)["messages"][1]["reasoning_content"] == " "
    (call,) = get_sent_body("openai:gemini-3-pro", request)["messages"][1]["tool_calls"]
    assert call["extra_content"]["google"]["thought_signature"].startswith("skip_")


@each_protocol
def test_response_schema_uses_the_protocol_format(protocol):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    body = get_sent_body(
        "openai:m", build_request(response_schema=schema, json_mode=True), protocol
    )
    if protocol in ("chat", "dashscope"):
        actual = body.get("parameters", body)["response_format"]
        assert actual == {
            "type": "json_schema",
            "json_schema": {"name": "response", "schema": schema},
        }
    else:
        actual = body["text" if protocol == "responses" else "output_config"]["format"]
        assert (actual["type"], actual["schema"]) == ("json_schema", schema)


@each_protocol
def test_request_options_override_model_options_for_one_request(protocol):
    options = {"params": {"temperature": 1, "max_output_tokens": 9, "top_p": 0.5}}
    options["extra_body"] = {"user": "model", "top_k": 1}
    request = build_request(
        params={"temperature": 0, "max_tokens": 7, "top_p": None, "top_k": 2},
        extra_body={"user": "request"},
    )
    with Server(SAMPLES[protocol][0]) as server:
        backend = create_protocol_backend(protocol, server, **options)
        get_response(backend, request)
        get_response(backend)
    limit = "max_output_tokens" if protocol == "responses" else "max_tokens"
    first, second = (
        [
            sent.json.get("parameters", sent.json).get(name)
            for name in ("temperature", limit, "top_p", "top_k", "user")
        ]
        for sent in server.requests
    )
    assert (first, second) == ([0, 7, None, 2, "request"], [1, 9, 0.5, 1, "model"])


def test_extra_body_extends_a_nested_option():
    request = build_request(extra_body={"reasoning": {"summary": "auto"}})
    body = get_sent_body("openai:m", request, "responses", params={"reasoning_effort": "low"})
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}


def test_request_option_that_is_not_json_raises_usage_error():
    with pytest.raises(UsageError, match="JSON data"):
        get_sent_body("openai:m", build_request(extra_body={"user": object()}))


def test_mistral_seed_is_renamed():
    body = get_sent_body("mistral:m", params={"seed": 7})
    assert (body["random_seed"], "seed" in body) == (7, False)
