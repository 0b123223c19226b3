"""An empty response is passed on unless a call may have been lost."""

import pytest
from support.gateway import SDK_ERRORS, reply_with_sample
from support.server import Reply, create_completion

OSLO = ("get_weather", {"city": "Oslo"})
END_REASONS = ("stop", "end_turn", "completed")


def request_turn_after_results(client):
    client.add_results([(id, "Sunny") for id, _, _ in client.ask("Weather?").calls])
    return client.request_turn()


def test_empty_end_turn_after_results_takes_one_request(client, start_upstream):
    empty_reply = Reply({"type": "message", "content": [], "stop_reason": "end_turn"})
    upstream = start_upstream(reply_with_sample("anthropic"), empty_reply, protocol="anthropic")
    turn = request_turn_after_results(client)
    assert (turn.text, turn.calls, len(upstream.requests)) == ("", [], 2)
    assert turn.stop_reason in END_REASONS


@pytest.mark.parametrize("second_text", ["", "Sunny."])
def test_other_upstream_is_asked_once_more_after_results(second_text, client, start_upstream):
    upstream = start_upstream(
        create_completion(calls=[OSLO]), create_completion(""), create_completion(second_text)
    )
    assert (request_turn_after_results(client).text, len(upstream.requests)) == (second_text, 3)
    client.ask("Thanks", tools=[])  # The history with the empty turn is accepted.


@pytest.mark.parametrize("reasoning", ["", "I should use get_weather, and"])
def test_token_limit_before_any_text_is_a_stop_reason(reasoning, client, start_upstream):
    upstream = start_upstream(create_completion("", finish="length", reasoning_content=reasoning))
    assert client.ask("Hi").stop_reason in ("length", "max_tokens", "max_output_tokens")
    assert len(upstream.requests) == 1


def test_empty_response_without_tools_is_passed_on(client, start_upstream):
    upstream = start_upstream(create_completion(""))
    assert client.ask("Hi", tools=[]).stop_reason in END_REASONS
    assert len(upstream.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        create_completion(""),
        create_completion(
            "", finish="length", reasoning_content='<tool_call>{"name": "get_weather", "a'
        ),
        Reply({"error": {"message": "overloaded"}}, 503),
    ],
    ids=["empty first turn", "truncated call in reasoning", "overloaded"],
)
def test_error_tells_the_sdk_not_to_retry(reply, client, start_upstream):
    client.stream = False
    start_upstream(reply)
    with pytest.raises(SDK_ERRORS) as raised:
        client.ask("Weather?")
    assert raised.value.response.headers["x-should-retry"] == "false"
