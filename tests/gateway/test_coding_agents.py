"""The request forms that Codex and Claude Code use."""

import json

import pytest
from support.gateway import ResponsesClient, reply_with_sample
from support.server import create_completion, create_stream_reply
from support.wire import SAMPLES, build_error

PATCH = '*** Begin Patch\n*** Add File: a.txt\n+"你好"\n*** End Patch\n'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch hunk+"}
APPLY_PATCH = {"type": "custom", "name": "apply_patch", "format": GRAMMAR}
GOALS = {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]}
USER_MESSAGE = {"role": "user", "content": "Go"}


@pytest.fixture(params=[False, True], ids=["plain", "stream"])
def responses_client(request, gateway):
    return ResponsesClient(gateway, request.param)


@pytest.mark.parametrize("protocol", SAMPLES)
def test_custom_tool_works_with_any_upstream(protocol, responses_client, start_upstream):
    upstream = start_upstream(create_completion(calls=[("apply_patch", {"input": PATCH})]))
    choice = {"type": "custom", "name": "apply_patch"}
    (item,) = responses_client.ask("Edit", tools=[APPLY_PATCH], tool_choice=choice).response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert GRAMMAR["definition"] in upstream.requests[0].body.decode()

    upstream = start_upstream(reply_with_sample(protocol), protocol=protocol)
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Patched"}
    responses_client.history.append(result)
    tools = [
        APPLY_PATCH,
        {"type": "function", "name": "get_weather", "parameters": {"type": "object"}},
    ]
    responses_client.request_turn(tools=tools)
    body = upstream.requests[0].body.decode()
    assert ("Add File" in body, "Patched" in body, "custom" in body) == (True, True, False)


def test_regex_grammar_is_enforced(responses_client, start_upstream):
    format = {"type": "grammar", "syntax": "regex", "definition": r"\d+|none"}
    start_upstream(
        *(create_completion(calls=[("count", {"input": text})]) for text in ("12x", "12"))
    )
    turn = responses_client.ask(
        "Count", tools=[{"type": "custom", "name": "count", "format": format}]
    )
    assert turn.response.output[0].input == "12"


def test_tool_search_loads_a_namespace(responses_client, start_upstream):
    upstream = start_upstream(
        create_completion(calls=[("tool_search", {"query": "goal"})]),
        create_completion(calls=[("goals__get", {})]),
        create_completion("Done."),
    )
    schema = {"properties": {"query": {"type": "string"}}}
    tools = [{"type": "tool_search", "execution": "client", "parameters": schema}]
    (search,) = responses_client.ask("Go", tools=tools).response.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "goal"})
    result = {"type": "tool_search_output", "execution": "client", "tools": [GOALS]}
    responses_client.history.append(result | {"call_id": search.call_id})
    (call,) = responses_client.request_turn(tools=tools).response.output
    assert (call.type, call.namespace, call.name) == ("function_call", "goals", "get")
    responses_client.add_results([(call.call_id, "No goal")])
    responses_client.request_turn(tools=[*tools, GOALS])
    messages = upstream.requests[2].json["messages"]
    assert messages[3]["tool_calls"][0]["function"]["name"] == "goals__get"


def test_count_tokens_grows_with_the_request(gateway, http, start_upstream):
    upstream = start_upstream(create_completion("unused"))

    def count_tokens(**fields):
        fields = {"model": "any", "messages": [USER_MESSAGE]} | fields
        return gateway.anthropic.beta.messages.count_tokens(**fields).input_tokens

    text = "word " * 1000
    tool = {"name": "read", "description": text, "input_schema": {"type": "object"}}
    assert 0 < count_tokens() < 20
    assert 1000 < count_tokens(system=text) < 2000
    assert 1000 < count_tokens(tools=[tool]) < 2000
    document = {"type": "document", "source": {"type": "text", "data": text * 10}}
    assert count_tokens(messages=[{"role": "user", "content": [document]}]) > 10_000
    response = http.post("/v1/messages/count_tokens", json={"messages": []})
    assert (response.status_code, response.json()["type"], upstream.requests) == (400, "error", [])


def build_tool_history(**result_fields):
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", **result_fields}
    return [
        USER_MESSAGE,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]


@pytest.mark.parametrize(
    ("protocol", "dialect"),
    [("chat", "native"), ("responses", "native"), ("anthropic", "native"), ("anthropic", "react")],
)
def test_is_error_reaches_the_model(protocol, dialect, http, start_upstream):
    upstream = start_upstream(reply_with_sample(protocol), protocol=protocol, dialect=dialect)
    http.post(
        "/v1/messages", json={"messages": build_tool_history(content="3 rows", is_error=True)}
    )
    body = upstream.requests[0].body
    has_flag = (protocol, dialect) == ("anthropic", "native")
    assert (b'"is_error":true' in body, b"Error: 3 rows" in body) == (has_flag, not has_flag)


def test_tool_reference_becomes_text_and_unsent_fields_are_reported(http, start_upstream):
    upstream = start_upstream(create_completion("Done."))
    messages = build_tool_history(content=[{"type": "tool_reference", "tool_name": "grep"}])
    messages.append({"role": "system", "content": "Plan", "output_config": {"effort": "low"}})
    response = http.post(
        "/v1/messages", json={"messages": messages, "thinking": {"type": "adaptive"}}
    )
    assert response.headers["x-ferrule-ignored"] == "messages.output_config, thinking"
    assert upstream.requests[0].json["messages"][2]["content"] == "The tool grep is available."


@pytest.mark.parametrize(
    ("protocol", "dialect", "errors", "expected_role"),
    [
        ("chat", "native", [], "system"),
        ("responses", "native", [], "system"),
        ("anthropic", "native", [], "user"),
        ("chat", "native", [build_error("System message must be at the beginning.")], "user"),
        ("chat", "react", [], "user"),
    ],
)
def test_system_message_keeps_its_position(
    protocol, dialect, errors, expected_role, http, start_upstream
):
    upstream = start_upstream(
        *errors, reply_with_sample(protocol), protocol=protocol, dialect=dialect
    )
    messages = [
        {"role": "system", "content": "Be brief"},
        USER_MESSAGE,
        {"role": "assistant", "content": "Earlier answer"},
        {"role": "system", "content": "Plan only"},
        USER_MESSAGE,
    ]
    tools = [{"type": "function", "function": {"name": "read"}}]
    http.post("/v1/chat/completions", json={"messages": messages, "tools": tools})
    body = upstream.requests[len(errors)].json
    history = body.get("messages") or body["input"]
    index = next(i for i, message in enumerate(history) if "Plan only" in json.dumps(message))
    assert (history[index - 1]["role"], history[index]["role"]) == ("assistant", expected_role)
    assert len(history) - index == (1 if expected_role == "user" else 2)


def test_streamed_hosted_blocks_keep_their_order_and_usage(gateway, start_upstream):
    citation = {"type": "web_search_result_location", "url": "u", "cited_text": "Sunny"}
    blocks = [
        {"type": "text", "text": "Searching."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Sunny", "citations": [citation]},
        {"type": "text", "text": " today."},
    ]
    usage = {"input_tokens": 30, "cache_creation_input_tokens": 10, "cache_read_input_tokens": 60}
    events = [{"type": "message_start", "message": {"usage": usage}}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    start_upstream(create_stream_reply(*events, {"type": "message_stop"}), protocol="anthropic")
    with gateway.anthropic.messages.stream(model="m", max_tokens=9, messages=[USER_MESSAGE]) as s:
        message = s.get_final_message().to_dict(exclude_none=True)
    assert [b for b in message["content"] if b["type"] != "redacted_thinking"] == blocks
    assert usage.items() <= message["usage"].items()


def test_streamed_hosted_item_precedes_the_text(gateway, start_upstream):
    text = {"type": "output_text", "text": "Sunny"}
    items = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [text]},
    ]
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": "response.completed", "response": {"output": items}})
    start_upstream(create_stream_reply(*events), protocol="responses")
    output = ResponsesClient(gateway, True).ask("Weather?").response.output
    assert [i.type for i in output if i.type != "reasoning"] == ["web_search_call", "message"]
