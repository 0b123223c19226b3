"""Tools that the provider executes, and responses that span several HTTP requests."""

import pytest
from support.server import Reply, Server, create_stream_reply
from support.wire import (
    SAMPLES,
    build_error,
    build_history,
    build_request,
    create_protocol_backend,
    dump_json,
    get_response,
    get_response_in_new_loop,
    get_sent_body,
    split_in_half,
)

from ferrule import Agent, Model
from ferrule.errors import ModelError, RequestTimeoutError
from ferrule.events import Text
from ferrule.messages import Usage
from ferrule.providers import exchange

HOSTED_TOOL = {"type": "web_search_20250305", "name": "web_search"}
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "雨"}}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [{"score": 0.5}]}
INTRODUCTION = {"type": "text", "text": "Searching. "}
ANSWER = {"type": "text", "text": "It rains.", "citations": [{"encrypted_index": "e"}]}
QUEUED = {"id": "resp_1", "object": "response", "status": "queued", "output": []}
each_mode = pytest.mark.parametrize("send_request", [get_response, get_response_in_new_loop])


@pytest.fixture(autouse=True)
def shorten_delays(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_DELAY_SECONDS", 0.001)


def build_body(*blocks, stop_reason="end_turn", **fields):
    usage = {"input_tokens": 10, "output_tokens": 1}
    return {"content": blocks, "stop_reason": stop_reason, "usage": usage, **fields}


def build_stream(*blocks, stop_reason="end_turn", **fields):
    events = [{"type": "message_start", "message": build_body(stop_reason=None)}]
    for index, block in enumerate(blocks):
        start, deltas = block, []
        if "input" in block:
            start, parts = block | {"input": {}}, split_in_half(dump_json(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        elif "text" in block:
            start = {"type": "text", "text": ""}
            deltas = [
                {"type": "citations_delta", "citation": c} for c in block.get("citations", ())
            ]
            deltas.append({"type": "text_delta", "text": block["text"]})
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
    delta = {"stop_reason": stop_reason, **fields}
    return create_stream_reply(
        *events, {"type": "message_delta", "delta": delta}, {"type": "message_stop"}
    )


@pytest.mark.parametrize("protocol", SAMPLES)
def test_hosted_tool_is_sent_unchanged(protocol):
    for options, count in ({}, 2), ({"tools": []}, 1):
        body = get_sent_body(
            "openai:m", build_request(hosted_tools=[HOSTED_TOOL], **options), protocol
        )
        tools = body.get("parameters", body)["tools"]
        assert (tools[-1], len(tools)) == (HOSTED_TOOL, count)


@pytest.mark.parametrize("build", [build_body, build_stream])
def test_anthropic_blocks_are_sent_back_intact(build):
    caller = {"type": "code_execution_20260120", "tool_id": "srv_1"}
    call = {
        "type": "tool_use",
        "id": "a",
        "name": "get_weather",
        "input": {"city": "A"},
        "caller": caller,
    }
    blocks = [INTRODUCTION, SEARCH, RESULT, ANSWER, call]
    with Server(build(*blocks, stop_reason="tool_use", container={"id": "c1"})) as server:
        backend = create_protocol_backend("anthropic", server)
        response = get_response(backend)
        get_response(backend, build_request(*build_history(response), hosted_tools=[HOSTED_TOOL]))
    assert (response.content, [c.id for c in response.calls]) == ("Searching. It rains.", ["a"])
    body = server.requests[1].json
    assert (body["messages"][1]["content"], body["container"]) == (blocks, "c1")


@pytest.mark.parametrize("is_stream", [False, True])
def test_responses_items_are_sent_back_intact(is_stream):
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"},
        {"type": "file_search_call", "id": "fs_1", "results": [{"score": 0.5}]},
        {"type": "image_generation_call", "id": "ig_1", "result": "aGk=", "content": "x"},
    ]
    body = {"status": "completed", "output": items}
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    stream = create_stream_reply(*events, {"type": "response.completed", "response": body})
    with Server(stream if is_stream else body) as server:
        backend = create_protocol_backend("responses", server)
        response = get_response(backend)
        get_response(backend, build_request(*build_history(response)))
    assert (response.content, response.used_hosted_tool) == ("", True)
    assert server.requests[1].json["input"][1:] == items


@each_mode
@pytest.mark.parametrize("build", [build_body, build_stream])
def test_paused_turn_is_continued_and_merged(build, send_request):
    paused = build(INTRODUCTION, SEARCH, stop_reason="pause_turn")
    with Server(paused, build_error("Overloaded", 529), build(RESULT, ANSWER)) as server:
        backend = create_protocol_backend("anthropic", server)
        response = send_request(backend)
        send_request(backend, build_request(*build_history(response)))
    assert (response.content, response.usage) == ("Searching. It rains.", Usage(20, 2))
    turns = [sent.json["messages"][-1]["content"] for sent in server.requests[1:]]
    assert turns == [[INTRODUCTION, SEARCH]] * 2 + [[INTRODUCTION, SEARCH, RESULT, ANSWER]]


def test_paused_stream_yields_its_text_and_one_response():
    with Server(
        build_stream(INTRODUCTION, SEARCH, stop_reason="pause_turn"), build_stream(ANSWER)
    ) as server:
        batches = create_protocol_backend("anthropic", server).stream(build_request(stream=True))
        *chunks, _ = (item for batch in batches for item in batch)
    assert chunks == [Text("Searching. "), Text("It rains.")]


def test_continuations_are_limited():
    with Server(build_body(SEARCH, stop_reason="pause_turn")) as server:
        with pytest.raises(ModelError, match="paused the turn") as caught:
            get_response(create_protocol_backend("anthropic", server))
        assert (len(server.requests), caught.value.retryable) == (
            exchange.MAX_CONTINUATIONS + 1,
            False,
        )


@each_mode
def test_background_response_is_polled(send_request):
    running = QUEUED | {"status": "in_progress"}
    with Server(QUEUED, running, Reply("", 503), SAMPLES["responses"][0]) as server:
        backend = create_protocol_backend("responses", server, extra_body={"background": True})
        assert len(send_request(backend).calls) == 2
    post, *polls = server.requests
    assert "store" not in post.json
    assert [(poll.method, poll.path) for poll in polls] == [("GET", "/v1/responses/resp_1")] * 3
    assert polls[0].headers["Authorization"] == post.headers["Authorization"]


@pytest.mark.parametrize(
    ("poll_response", "error_type", "timeout"),
    [(QUEUED, RequestTimeoutError, 1), (Reply("", 503), ModelError, 60)],
)
def test_background_response_is_not_resubmitted(poll_response, error_type, timeout):
    with Server(QUEUED, poll_response) as server, pytest.raises(error_type) as caught:
        get_response(create_protocol_backend("responses", server, timeout=timeout))
    assert not caught.value.retryable
    assert [sent.method for sent in server.requests].count("POST") == 1


def test_agent_passes_hosted_tools_and_finishes_a_paused_turn(run):
    paused = build_body(INTRODUCTION, SEARCH, stop_reason="pause_turn")
    with Server(paused, build_body(RESULT, ANSWER)) as server:
        model = Model("anthropic:m", base_url=server.url, api_key="key", max_retries=0)
        result = run(Agent(model, [HOSTED_TOOL]), "Weather?")
    assert result.output == "Searching. It rains."
    assert [sent.json["tools"] for sent in server.requests] == [[HOSTED_TOOL]] * 2
