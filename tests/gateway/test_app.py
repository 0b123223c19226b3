"""Model selection, errors, access checks, limits and the log."""

import json
import logging
import threading
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.routing import Mount
from support.gateway import (
    CLIENT_KEY,
    CLIENT_TYPES,
    PATHS,
    SDK_ERRORS,
    UPSTREAM_KEY,
    create_model,
    reply_with_sample,
)
from support.server import Reply, create_completion
from support.wire import get_weather

from ferrule import Model, UsageError
from ferrule.gateway import create_app
from ferrule.gateway.request_log import RequestLog

CHAT_PATH = "/v1/chat/completions"
REQUEST = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def wait_for_log(caplog, monkeypatch):
    """Return a function that waits for the next line, which is written after the response."""
    caplog.set_level(logging.INFO, "ferrule.gateway")
    was_written, write_line = threading.Semaphore(0), RequestLog.write_line

    def write_and_signal(log):
        write_line(log)
        if log.model_name == "openai:logged":
            was_written.release()

    def wait_for_line():
        assert was_written.acquire(timeout=30)
        (line,) = [line for line in caplog.messages if "openai:logged" in line]
        return line

    monkeypatch.setattr(RequestLog, "write_line", write_and_signal)
    return wait_for_line


def test_request_selects_among_several_models(client, gateway, start_upstream):
    upstream = start_upstream(lambda request: create_completion(request.json["model"]))
    gateway.app = create_app([create_model(upstream, name=name) for name in ("small", "big:7b")])
    assert client.ask("Hi", model="openai:small").text == "small"
    assert client.ask("Hi", model="big:7b").text == "big:7b"
    with pytest.raises(SDK_ERRORS, match="openai:small, openai:big:7b") as raised:
        client.ask("Hi", model="openai:other")
    assert raised.value.status_code == 404


def test_models_are_listed_for_both_sdks(gateway, start_upstream):
    model = create_model(start_upstream())
    gateway.app = create_app({"fast": model, "team/slow": model})
    for sdk in gateway.openai, gateway.anthropic:
        assert [each.id for each in sdk.models.list()] == ["fast", "team/slow"]
        assert sdk.models.retrieve("team/slow").id == "team/slow"


def test_duplicate_model_names_are_refused(start_upstream):
    with pytest.raises(UsageError, match="distinct names"):
        create_app([create_model(start_upstream())] * 2)


def test_fallback_of_another_protocol_answers(client, gateway, start_upstream):
    primary = start_upstream(Reply("down", 503))
    fallback = start_upstream(reply_with_sample("anthropic"))
    model = create_model(primary).with_fallbacks([create_model(fallback, "anthropic")])
    gateway.app = create_app(model)
    assert len(client.ask("Weather?").calls) == 2


def test_fallback_that_cannot_receive_a_field_is_skipped(http, gateway, start_upstream):
    primary, skipped = start_upstream(Reply("down", 503)), start_upstream()
    last = start_upstream(create_completion("Hello."))
    fallbacks = [create_model(skipped, "anthropic"), create_model(last)]
    gateway.app = create_app(create_model(primary).with_fallbacks(fallbacks))
    assert http.post(CHAT_PATH, json=REQUEST | {"min_p": 0.1}).status_code == 200
    assert (skipped.requests, last.requests[0].json["min_p"]) == ([], 0.1)


@pytest.mark.parametrize(("status", "retry_after"), [(429, "30"), (503, "9"), (401, None)])
def test_error_keeps_its_status_and_delay(status, retry_after, client, start_upstream):
    headers = {"retry-after": retry_after} if retry_after else {}
    body = {"error": {"message": f"refused {UPSTREAM_KEY}"}}
    upstream = start_upstream(Reply(body, status, headers))
    with pytest.raises(SDK_ERRORS, match="refused") as raised:
        client.ask("Hi")
    response = raised.value.response
    assert (response.status_code, response.headers.get("retry-after")) == (status, retry_after)
    assert UPSTREAM_KEY not in response.text
    assert len(upstream.requests) == 1


def test_context_overflow_has_the_form_that_clients_detect(http, start_upstream):
    start_upstream(Reply({"error": {"message": "maximum context length is 8192 tokens"}}, 400))
    assert http.post(CHAT_PATH, json=REQUEST).json()["error"]["code"] == "context_length_exceeded"
    body = http.post("/v1/messages", json=REQUEST).json()
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["message"].startswith("prompt is too long")


def test_client_key_and_url_never_go_upstream(client, start_upstream):
    other = start_upstream()
    upstream = start_upstream(create_completion("Hello."))
    client.ask(
        "Hi", extra_body={"api_key": CLIENT_KEY, "api_base": other.url, "base_url": other.url}
    )
    (request,) = upstream.requests
    assert request.headers["authorization"] == f"Bearer {UPSTREAM_KEY}"
    sent_text = f"{request.headers}{request.body.decode()}"
    assert (CLIENT_KEY in sent_text, other.url in sent_text, other.requests) == (False, False, [])


@pytest.mark.parametrize("headers", [{"origin": "https://page.example"}, {"host": "page.example"}])
def test_foreign_origin_and_host_are_refused(headers, http, start_upstream):
    upstream = start_upstream(create_completion("Hello."))
    response = http.post("/v1/messages", json=REQUEST, headers=headers)
    assert (response.status_code, upstream.requests) == (403, [])
    assert response.json()["error"]["type"] == "permission_error"


def test_token_is_the_api_key_of_each_sdk(client, gateway, start_upstream):
    model = create_model(start_upstream(create_completion("Hello.")))
    gateway.app = create_app(model, token=CLIENT_KEY)
    assert client.ask("Hi").text == "Hello."
    gateway.app = create_app(model, token="another")
    with pytest.raises(SDK_ERRORS) as raised:
        client.ask("Hi")
    assert raised.value.status_code == 401


def test_gateway_that_is_its_own_upstream_is_reported(http, gateway):
    gateway.app = create_app(Model("openai:test", base_url=f"{gateway.origin}/v1", api_key="none"))
    response = http.post(CHAT_PATH, json=REQUEST)
    assert (response.status_code, "the gateway itself" in response.text) == (508, True)


def test_app_can_be_mounted(http, gateway, start_upstream):
    start_upstream(create_completion("Hello."))
    gateway.app = Starlette(routes=[Mount("/llm", gateway.app)])
    assert http.post(f"/llm{CHAT_PATH}", json=REQUEST).status_code == 200
    assert http.post("/llm/chat/completions", json=REQUEST).status_code == 200
    assert "/v1/responses" in http.post("/llm/v1/embeddings", json=REQUEST).text


def build_tools(*schemas):
    return [{"function": {"name": f"f{i}", "parameters": each}} for i, each in enumerate(schemas)]


@pytest.mark.parametrize(
    ("fields", "status", "expected"),
    [
        (b"{", 400, "not valid UTF-8 JSON"),
        (b'{"a":' + b"[" * 20_000 + b"]" * 20_000 + b"}", 400, "nested"),
        (b" " * 200_001, 413, "200,000 bytes"),
        ({"messages": []}, 400, "no messages"),
        ({"messages": [{"content": "Hi"}]}, 400, "`messages[0]` lacks the field 'role'"),
        ({"messages": [{"role": "tool", "tool_call_id": "x"}]}, 400, "matches no open call"),
        ({"temperature": "hot"}, 400, "`temperature` has the wrong type"),
        ({"tool_choice": {"function": {"name": "absent"}}}, 400, "not among the tools"),
        ({"tools": build_tools({"properties": {"a": {"type": 5}}})}, 400, "properties.a.type"),
        ({"tools": build_tools(*[{}] * 2049)}, 400, "limit of 2,048 tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_refused(fields, status, expected, http, gateway, start_upstream):
    upstream = start_upstream()
    gateway.app = create_app(create_model(upstream), max_body_bytes=200_000)
    body = {"content": fields} if isinstance(fields, bytes) else {"json": REQUEST | fields}
    response = http.post(CHAT_PATH, **body)
    assert (response.status_code, upstream.requests) == (status, [])
    assert expected in response.json()["error"]["message"]


def test_schema_reference_is_not_fetched(http, start_upstream):
    upstream = start_upstream({"type": "string"})
    tools = build_tools({"properties": {"a": {"$ref": f"{upstream.url}/schema"}}})
    assert http.post(CHAT_PATH, json=REQUEST | {"tools": tools}).status_code == 400
    assert upstream.requests == []


def list_locations(value):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield value, key
        if isinstance(child, dict | list):
            yield from list_locations(child)


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "responses"])
def test_malformed_field_never_causes_an_internal_error(
    client_protocol, protocol, http, gateway, start_upstream
):
    start_upstream(reply_with_sample(protocol), protocol=protocol)
    client = CLIENT_TYPES[client_protocol](gateway, tools=[get_weather])
    client.add_results([(id, "Sunny") for id, _, _ in client.ask("Weather?").calls])
    path, tools = PATHS[client_protocol], client.list_tools()
    history = json.loads(json.dumps(client.history, default=lambda item: item.to_dict()))
    original = {"input" if client_protocol == "responses" else "messages": history, "tools": tools}
    assert http.post(path, json=original).status_code == 200

    @settings(max_examples=80)
    @given(st.data(), st.sampled_from([None, 5, "", "x", [], [5], [{}], {}, {"type": 5}, True]))
    def check_mutation(data, value):
        body = deepcopy(original)
        owner, key = data.draw(st.sampled_from(list(list_locations(body))))
        owner[key] = value
        assert http.post(path, json=body).status_code != 500, (key, body)

    check_mutation()


def test_log_line_names_repairs_and_has_no_content(wait_for_log, gateway, start_upstream):
    leaked_call = '<tool_call>{"name": "Get_Weather", "arguments": {"city": "秘密"}}</tool_call>'
    start_upstream(
        create_completion('<tool_call>{"name": "秘密", "arguments": {}}</tool_call>'),
        create_completion(calls=[("get_weather", "{'city': ['秘密'],}")]),
        create_completion(leaked_call),
        name="logged",
    )
    CLIENT_TYPES["anthropic"](gateway, tools=[get_weather]).ask("秘密", model="秘密")
    line = wait_for_log()
    assert line.startswith("anthropic model=openai:logged status=200 ms=")
    assert "requests=3 calls=1 tokens=30+15" in line
    for repair in (
        "rejected a call to an unknown tool",
        "repaired the arguments of get_weather",
        "rejected the invalid arguments of get_weather",
        "from the text",
    ):
        assert repair in line
    assert not any(text in line for text in ("秘密", "Get_Weather", CLIENT_KEY, UPSTREAM_KEY))


def test_log_line_omits_what_the_upstream_echoes(wait_for_log, http, start_upstream):
    start_upstream(
        Reply({"error": {"message": "Unknown parameter: stream_options 秘密"}}, 400),
        Reply({"error": {"message": "rejected 秘密"}}, 403),
        name="logged",
    )
    http.post(CHAT_PATH, json=REQUEST | {"stream": True})
    line = wait_for_log()
    assert ("status=403" in line, "requests=2" in line, "秘密" in line) == (True, True, False)
