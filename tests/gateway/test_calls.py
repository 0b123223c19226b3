"""Only complete and valid calls reach a client."""

import pytest
from support.faults import FaultResponder
from support.gateway import CLIENT_TYPES, SDK_ERRORS, ChatClient, create_model
from support.server import Reply, create_completion
from support.wire import get_weather

from ferrule import Tool
from ferrule.gateway import client_tools, create_app
from ferrule.providers.openai_chat import ChatEncoder

OSLO = ("get_weather", {"city": "Oslo"})
LEAKED_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
REQUIRED = {"chat": "required", "responses": "required", "anthropic": {"type": "any"}}
NONE = {"chat": "none", "responses": "none", "anthropic": {"type": "none"}}
NAMED = {
    "chat": {"type": "function", "function": {"name": "get_weather"}},
    "responses": {"type": "function", "name": "get_weather"},
    "anthropic": {"type": "tool", "name": "get_weather"},
}


def list_calls(turn):
    return [call[1:] for call in turn.calls]


def test_leaked_call_becomes_a_call_and_leaves_the_text(client, start_upstream):
    start_upstream(create_completion(f"Checking.\n{LEAKED_CALL}"))
    turn = client.ask("Weather?")
    assert (turn.text.strip(), list_calls(turn)) == ("Checking.", [OSLO])
    assert turn.stop_reason in ("tool_calls", "tool_use", "completed")


def test_arguments_are_converted_and_defaults_are_not_filled(client, start_upstream):
    properties = {"count": {"type": "integer"}, "rush": {"type": "boolean", "default": False}}
    client.tools = [Tool.from_schema({"name": "下单", "parameters": {"properties": properties}})]
    start_upstream(create_completion(calls=[(client.tools[0].wire_name, {"count": "12"})]))
    assert list_calls(client.ask("Order")) == [("下单", {"count": 12})]


def test_invalid_call_goes_back_to_the_model_and_usage_is_summed(client, start_upstream):
    upstream = start_upstream(
        create_completion(calls=[("get_weather", {"town": "Oslo"})]),
        create_completion(calls=[OSLO]),
    )
    turn = client.ask("Weather?")
    assert (list_calls(turn), turn.usage) == ([OSLO], (20, 10))
    assert "'city' is required" in upstream.requests[1].json["messages"][-1]["content"]


def test_repeated_invalid_calls_end_in_an_error(client, start_upstream):
    upstream = start_upstream(create_completion(calls=[("get_weather", {"city": 5})]))
    with pytest.raises(SDK_ERRORS, match="No usable response in 3 attempts") as raised:
        client.ask("Weather?")
    assert raised.value.status_code == 502
    assert raised.value.response.headers["x-should-retry"] == "false"
    assert len(upstream.requests) == 3


@pytest.mark.parametrize("choices", [REQUIRED, NAMED], ids=["required", "named"])
def test_forced_tool_choice_is_sent_and_enforced(choices, client, client_protocol, start_upstream):
    upstream = start_upstream(create_completion("Sunny."), create_completion(calls=[OSLO]))
    assert list_calls(client.ask("Weather?", tool_choice=choices[client_protocol])) == [OSLO]
    assert upstream.requests[0].json["tool_choice"] == choices["chat"]


def test_tool_choice_none_is_enforced(client, client_protocol, start_upstream):
    start_upstream(create_completion(calls=[OSLO]), create_completion("Sunny."))
    turn = client.ask("Weather?", tool_choice=NONE[client_protocol])
    assert (turn.text, turn.calls) == ("Sunny.", [])


def test_allowed_tools_restricts_the_calls(gateway, start_upstream):
    tools = [Tool.from_schema({"name": name}) for name in ("read", "delete")]
    upstream = start_upstream(
        create_completion(calls=[("delete", {})]), create_completion(calls=[("read", {})])
    )
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "read"}}]}
    turn = ChatClient(gateway, tools=tools).ask(
        "Go", tool_choice={"type": "allowed_tools", "allowed_tools": allowed}
    )
    assert list_calls(turn) == [("read", {})]
    assert len(upstream.requests[0].json["tools"]) == 1


def test_disabled_parallel_calls_are_enforced(client, client_protocol, start_upstream):
    two_calls = create_completion(calls=[OSLO, ("get_weather", {"city": "Rome"})])
    upstream = start_upstream(two_calls, create_completion(calls=[OSLO]))
    options = {"parallel_tool_calls": False}
    if client_protocol == "anthropic":
        options = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    assert list_calls(client.ask("Weather?", **options)) == [OSLO]
    assert upstream.requests[0].json["parallel_tool_calls"] is False


def test_model_without_native_tools_uses_a_text_dialect(client, start_upstream):
    replies = [
        {"message": {"content": 'Action: get_weather\nAction Input: {"city": "Oslo"}'}},
        {"message": {"content": "Thought: done\nFinal Answer: It is sunny."}},
    ]
    upstream = start_upstream(
        Reply({"error": {"message": "test does not support tools"}}, 400),
        FaultResponder({"replies": replies, "require": []}),
    )
    answer = client.run_loop("Weather?", lambda name, args: f"Sunny in {args['city']}")
    assert answer.strip() == "It is sunny."
    last_request = upstream.requests[-1].json
    assert "tools" not in last_request
    assert "Sunny in Oslo" in last_request["messages"][-1]["content"]


def test_tools_are_compiled_and_encoded_once(gateway, start_upstream, monkeypatch):
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))

    record_calls(client_tools, "Toolset")
    record_calls(ChatEncoder, "encode_tools")
    start_upstream(create_completion("Hello."))
    for name in ("first", "second") * 3:
        ChatClient(gateway, tools=[Tool.from_schema({"name": name})]).ask("Hi")
    assert calls == ["Toolset", "encode_tools"] * 2


def test_changed_schema_is_not_served_from_the_cache(gateway, start_upstream):
    start_upstream(create_completion(calls=[("set", {"value": "7"})]))
    for value_type, expected in ("string", "7"), ("integer", 7):
        schema = {"properties": {"value": {"type": value_type}}}
        client = ChatClient(
            gateway, tools=[Tool.from_schema({"name": "set", "parameters": schema})]
        )
        assert list_calls(client.ask("Set")) == [("set", {"value": expected})]


@pytest.mark.parametrize("dialect", ["native", "react"])
def test_markup_is_no_answer_to_tool_choice_none(dialect, client, client_protocol, start_upstream):
    upstream = start_upstream(
        create_completion(LEAKED_CALL), create_completion("Sunny."), dialect=dialect
    )
    turn = client.ask("Weather?", tool_choice=NONE[client_protocol])
    assert (turn.text, turn.calls, len(upstream.requests)) == ("Sunny.", [], 2)
    assert b"again" not in upstream.requests[1].body


@pytest.mark.parametrize("loss", ["gateway restarts", "client drops fields"])
def test_rejected_call_is_answered_with_the_results(loss, client, start_upstream):
    reply = create_completion(calls=[("get_weather", '{"city": 1.50}'), OSLO])
    upstream = start_upstream(reply, create_completion("Sunny."))
    client.keeps_state = loss == "gateway restarts"
    turn = client.ask("Weather?")
    assert list_calls(turn) == [OSLO]
    if client.keeps_state:
        client.gateway.app = create_app(create_model(upstream))
    client.add_results([(turn.calls[0][0], "Sunny in Oslo")])
    client.request_turn()
    _, message, error, result = upstream.requests[1].json["messages"]
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city":1.50}'
    assert (error["tool_call_id"], "'city' must be string" in error["content"]) == ("call_1", True)
    assert (result["tool_call_id"], result["content"]) == ("call_2", "Sunny in Oslo")


def test_unparsable_leaked_call_is_reported_after_the_results(client, start_upstream):
    text = f'{LEAKED_CALL}\n<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "Ro'
    upstream = start_upstream(create_completion(text), create_completion("Sunny."))
    assert client.run_loop("Weather?", lambda name, args: f"Sunny in {args['city']}") == "Sunny."
    *_, result, feedback = upstream.requests[1].json["messages"]
    assert (result["content"], "was not run" in feedback["content"]) == ("Sunny in Oslo", True)


@pytest.mark.parametrize("reply", [create_completion(LEAKED_CALL), create_completion(calls=[OSLO])])
def test_call_ids_differ_between_conversations(reply, gateway, client_protocol, start_upstream):
    start_upstream(reply)
    clients = [CLIENT_TYPES[client_protocol](gateway, tools=[get_weather]) for _ in range(2)]
    assert len({client.ask("Weather?").calls[0][0] for client in clients}) == 2
