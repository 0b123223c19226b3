"""An encoder sends the current fields of a message, whichever model generated it."""

import json
import re

import msgspec
import pytest
from msgspec.structs import replace
from support.server import Server, create_completion
from support.wire import (
    REASONING,
    SAMPLES,
    TEXT,
    build_history,
    build_request,
    build_tool_turn,
    create_backend,
    create_protocol_backend,
    get_response,
    get_sent_body,
)

from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import MessageConverter

each_protocol = pytest.mark.parametrize("protocol", SAMPLES)
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture(scope="module")
def histories():
    """The assistant message and tool results of each protocol's sample, as JSON."""
    result = {}
    for protocol, (body, _) in SAMPLES.items():
        with Server(body) as server:
            response = get_response(create_protocol_backend(protocol, server))
        result[protocol] = msgspec.json.encode(build_history(response))
    return result


def load_history(histories, protocol):
    return msgspec.json.decode(histories[protocol], type=list[Message])


def send_history(protocol, history, **options):
    with Server(SAMPLES[protocol][0]) as server:
        get_response(create_protocol_backend(protocol, server, **options), build_request(*history))
    return server.requests[0]


@each_protocol
@pytest.mark.parametrize("source", SAMPLES)
def test_edited_content_arguments_and_id_are_sent(source, protocol, histories):
    assistant, *results = load_history(histories, source)
    assistant.content = "Edited."
    assistant.tool_calls[0].args = {"city": "Paris"}
    assistant.tool_calls[0].id = results[0].tool_call_id = "new_id"
    body = send_history(protocol, [assistant, *results]).body.decode()
    assert [body.count(text) for text in ("Edited.", "Paris", '"new_id"')] == [1, 1, 2]
    assert not any(text in body for text in (TEXT[:5], "成都", '"call_1"'))
    assert (REASONING in body) == (source == protocol)


@each_protocol
def test_extra_holds_no_copy_of_the_text_or_arguments(protocol, histories):
    assistant = load_history(histories, protocol)[0]
    extras = str([assistant.extra, *(call.extra for call in assistant.tool_calls)])
    assert TEXT[:5] not in extras
    assert "成都" not in extras


def test_edited_reasoning_is_sent_in_chat(histories):
    assistant, *results = load_history(histories, "chat")
    request = send_history("chat", [replace(assistant, reasoning="Masked."), *results])
    assert request.json["messages"][1]["reasoning_content"] == "Masked."


def test_edited_text_follows_the_think_block():
    with Server(create_completion("<think>Hm.</think>\nSecret")) as server:
        backend = create_backend(server)
        extra = get_response(backend).extra
        get_response(backend, build_request(Message("assistant", "Masked", extra=extra)))
    assert server.requests[1].json["messages"][1]["content"] == "<think>Hm.</think>Masked"
    assert "Secret" not in str(extra)


def test_responses_omits_reasoning_and_item_ids_if_a_call_was_removed(histories):
    assistant, _, result = load_history(histories, "responses")
    del assistant.tool_calls[0]
    items = send_history("responses", [assistant, result]).json["input"][1:]
    assert [item["type"] for item in items] == ["message", "function_call", "function_call_output"]
    assert not any("id" in item for item in items)


@pytest.mark.parametrize("protocol", ["anthropic", "responses"])
def test_emptied_message_leaves_no_trailing_reasoning(protocol, histories):
    assistant = replace(load_history(histories, protocol)[0], content="", tool_calls=[])
    assert b"c2ln" not in send_history(protocol, [assistant, Message("user", "And?")]).body


@pytest.mark.parametrize("source", SAMPLES)
def test_anthropic_disables_thinking_only_in_a_turn_that_began_without_it(source, histories):
    history = load_history(histories, source)
    in_turn = send_history("anthropic", history, extra_body=THINKING).json
    next_turn = send_history(
        "anthropic", [*history, Message("user", "And?")], extra_body=THINKING
    ).json
    assert ("thinking" in in_turn, "thinking" in next_turn) == (source == "anthropic", True)


@pytest.mark.parametrize("source", SAMPLES)
def test_history_from_any_protocol_is_valid_for_chat_providers(source, histories):
    request = build_request(*load_history(histories, source))
    deepseek, gemini, mistral = (
        get_sent_body(f"{name}:m", request)["messages"]
        for name in ("deepseek", "gemini", "mistral")
    )
    assert deepseek[1]["reasoning_content"] == REASONING
    assert gemini[1]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]
    ids = [call["id"] for call in mistral[1]["tool_calls"]]
    assert ids == [message["tool_call_id"] for message in mistral[2:]]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids)
    assert mistral[1].keys() == {"role", "content", "tool_calls"}


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_long_foreign_id_is_shortened_consistently(protocol):
    body = json.dumps(
        get_sent_body("azure:m", build_request(*build_tool_turn(id="x" * 99)), protocol)
    )
    call_id, result_id = re.findall(r'id": "(\w+)"', body)
    assert call_id == result_id
    assert len(call_id) <= 40


def test_format_1_extra_is_replayed():
    part = {"type": "output_text", "text": "Hi", "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
    reasoning, thinking = (
        {"type": "reasoning", "id": "rs_1"},
        {"type": "thinking", "signature": "s"},
    )
    extra = {
        "responses": {"layout": [reasoning, "text"], "messages": [item]},
        "anthropic": {"layout": [thinking, "text"]},
        "chat": {"reasoning_content": "Hm.", "content": "<think>A</think>Hi"},
    }
    history = [Message("assistant", "Hi", reasoning="Hm.", extra=extra)]
    assert send_history("responses", history).json["input"][1:] == [reasoning, item]
    blocks = send_history("anthropic", history).json["messages"][1]["content"]
    assert blocks == [thinking, {"type": "text", "text": "Hi"}]
    assert send_history("chat", history).json["messages"][1] == {
        "role": "assistant",
        **extra["chat"],
    }


def test_backends_can_share_one_cache(histories):
    history = load_history(histories, "anthropic")
    request = build_request(*history)
    for protocol in [*SAMPLES, *SAMPLES]:
        with Server(SAMPLES[protocol][0]) as server:
            get_response(create_protocol_backend(protocol, server), request)
        assert server.requests[0].json == send_history(protocol, history).json


def test_converter_repeats_only_the_messages_that_changed():
    converted = []
    converter = MessageConverter(lambda message: converted.append(message) or repr(message))
    call = ToolCall("pay", {"items": [{"sum": 1}]})
    messages = [Message("system", "A"), Message("user", "B"), Message("assistant", "", [call])]
    converter(messages)
    converted.clear()
    messages[0], messages[1] = Message("system", "C"), Message("user", "B")
    messages[2] = Message("assistant", "", [ToolCall("pay", {"items": [{"sum": 2}]})])
    assert converter(messages) == list(map(repr, messages))
    assert converted == [messages[0], messages[2]]
    assert converter(messages[:1]) == [repr(messages[0])]
