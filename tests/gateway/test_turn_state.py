"""Reasoning and signatures reach the upstream again through a client of any protocol."""

import json

import pytest
from support.gateway import ChatClient, create_model, reply_with_sample
from support.server import create_completion
from support.wire import CALLS, REASONING, SAMPLES, TEXT, get_weather

from ferrule import Message
from ferrule.gateway import create_app
from ferrule.gateway.cache import SizedCache
from ferrule.gateway.turn_state import TOKEN_PREFIX


def request_second_turn(client, turn):
    client.add_results([(id, f"Sunny in {args['city']}") for id, _, args in turn.calls])
    client.request_turn()


def get_history(request):
    body = request.json
    return body.get("messages") or body["input"]


@pytest.mark.parametrize("loss", ["gateway restarts", "client drops fields"])
@pytest.mark.parametrize("protocol", SAMPLES)
def test_history_equals_that_of_a_direct_connection(
    protocol, loss, client, client_protocol, start_upstream
):
    upstream = start_upstream(reply_with_sample(protocol), protocol=protocol)
    client.keeps_state = loss != "client drops fields"

    turn = client.ask("Weather?")
    assert (turn.text, turn.reasoning, turn.usage) == (TEXT, REASONING, (30, 9))
    assert [call[1:] for call in turn.calls] == [call[1:] for call in CALLS]
    if loss == "gateway restarts":
        client.gateway.app = create_app(create_model(upstream, protocol))
    request_second_turn(client, turn)
    actual = json.dumps(get_history(upstream.requests[-1]), sort_keys=True)
    if (loss, protocol, client.stream) == ("gateway restarts", client_protocol, False):
        # The response had the original signature in place of a token, so only the ids differ.
        for (client_id, *_), (upstream_id, *_) in zip(turn.calls, CALLS, strict=True):
            actual = actual.replace(client_id, upstream_id)

    model = create_model(upstream, protocol).bind_tools([get_weather])
    response = model.invoke("Weather?")
    results = [call.answer(get_weather(**call.args)) for call in response.tool_calls]
    model.invoke([Message("user", "Weather?"), response, *results])
    assert actual == json.dumps(get_history(upstream.requests[-1]), sort_keys=True)


@pytest.mark.parametrize("client_protocol", ["anthropic", "responses"])
def test_matching_client_receives_the_original_signature(client_protocol, client, start_upstream):
    client.stream = False
    start_upstream(reply_with_sample(client_protocol), protocol=client_protocol)
    body = client.ask("Weather?").response.to_dict()
    key = "content" if client_protocol == "anthropic" else "output"
    assert body[key][:2] == SAMPLES[client_protocol][0][key][:2]


def test_clients_whose_calls_share_an_id_keep_their_own_reasoning(gateway, start_upstream):
    call = ("get_weather", {"city": "Oslo"})
    upstream = start_upstream(
        *(create_completion(calls=[call], reasoning_content=text) for text in ("first", "second"))
    )
    first, second = (ChatClient(gateway, False, [get_weather], False) for _ in range(2))
    turn = first.ask("Weather?")
    second.ask("Weather?")
    request_second_turn(first, turn)
    assert get_history(upstream.requests[-1])[1]["reasoning_content"] == "first"


def test_signature_is_not_sent_to_another_model(client, start_upstream):
    start_upstream(reply_with_sample("anthropic"), protocol="anthropic")
    turn = client.ask("Weather?")
    upstream = start_upstream(create_completion("Sunny."))
    request_second_turn(client, turn)
    body = upstream.requests[0].body.decode()
    assert "c2ln" not in body
    assert TOKEN_PREFIX not in body


def test_final_answer_with_reasoning_can_be_sent_back(client, start_upstream):
    start_upstream(create_completion("Hello.", reasoning_content="A greeting."))
    assert client.ask("Hi").reasoning == "A greeting."
    for protocol in "anthropic", "responses":
        upstream = start_upstream(reply_with_sample(protocol), protocol=protocol)
        history = list(client.history)
        client.ask("Weather?")
        client.history = history
        body = upstream.requests[0].body.decode()
        assert "Hello." in body
        assert "A greeting." not in body  # These protocols reject unsigned reasoning.


def test_corrupt_token_is_ignored(gateway, start_upstream):
    upstream = start_upstream(create_completion("Hello."))
    message = {"role": "assistant", "content": "Hi", "extra_content": {"ferrule": "ferrule.W10"}}
    assert ChatClient(gateway, history=[message]).ask("Hi").text == "Hello."
    assert get_history(upstream.requests[0])[0] == {"role": "assistant", "content": "Hi"}


def test_cache_evicts_the_least_recently_used_entries():
    cache = SizedCache(10)
    for key in "abb":
        cache.put(key, key.upper(), 4)
    cache.get("a")
    cache.put("c", "C", 4)
    cache.put("oversized", "X", 11)
    assert [cache.get(key) for key in ("a", "b", "c", "oversized")] == ["A", None, "C", None]


def test_reasoning_of_a_constrained_decision_is_restored(client, start_upstream):
    decision = {
        "reason": "The user gave Oslo",
        "calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}],
    }
    upstream = start_upstream(create_completion(json.dumps(decision)), dialect="constrained")
    client.keeps_state = False
    request_second_turn(client, client.ask("Weather?"))
    sent_decision = json.loads(get_history(upstream.requests[1])[2]["content"])
    assert sent_decision["reason"] == decision["reason"]


@pytest.mark.parametrize("preamble", ["", "Checking."])
def test_leaked_call_keeps_its_reasoning_item(preamble, client, start_upstream):
    text = preamble + '<tool_call>{"name":"get_weather","arguments":{"city":"Oslo"}}</tool_call>'
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}
    message = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}]}
    body = {"status": "completed", "output": [reasoning, message]}
    upstream = start_upstream(body, SAMPLES["responses"][0], protocol="responses")
    request_second_turn(client, client.ask("Weather?"))
    _, sent_reasoning, sent_message, call, _ = get_history(upstream.requests[1])
    assert (sent_reasoning, sent_message["id"], call["name"]) == (reasoning, "msg_1", "get_weather")
    assert sent_message["content"][0]["text"] == preamble
