import time
from decimal import Decimal

import pytest
from support.server import Reply, Server, create_completion

from ferrule import (
    Agent,
    AuthenticationError,
    ContentFilterError,
    Model,
    ModelError,
    NetworkError,
    QuotaError,
    RateLimitError,
    RequestTimeoutError,
    Usage,
    tool,
)
from ferrule.testing import ScriptedModel, call


@pytest.mark.parametrize(
    "error",
    [
        NetworkError("refused"),
        RequestTimeoutError("timed out", retryable=True),
        RateLimitError("slow down", retryable=True, retry_after=30),
        QuotaError("no credit"),
        ModelError("overloaded", status=503),
    ],
)
def test_an_outage_in_mid_run_moves_to_another_dialect_and_repeats_no_effect(run, error):
    payments = []
    primary = ScriptedModel(call("pay"), [call("pay"), error])
    fallback = ScriptedModel(
        "Action: look\nAction Input: {}", "Final Answer: Paid.", dialect="react"
    )
    tools = [tool(lambda: payments.append(1), name="pay"), tool(lambda: 1, name="look")]

    result = run(Agent(primary.with_fallbacks([fallback]), tools), "Pay")

    assert (result.output, payments, len(primary.requests)) == ("Paid.", [1], 2)


@pytest.mark.parametrize("error", [AuthenticationError("bad key"), ContentFilterError("refused")])
def test_an_error_in_the_request_does_not_fall_back(error):
    with pytest.raises(type(error)):
        ScriptedModel(error).with_fallbacks([ScriptedModel("Hi.")]).invoke("Hi")


def test_the_primary_is_tried_again_after_its_cooldown(monkeypatch):
    model = ScriptedModel(QuotaError("none"), "primary").with_fallbacks(
        ScriptedModel(*["other"] * 2)
    )

    contents = [model.invoke("Hi").content for _ in range(2)]
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)

    assert [*contents, model.invoke("Hi").content] == ["other", "other", "primary"]


def test_the_last_error_names_every_failure_and_no_model_stays_excluded():
    primary = ScriptedModel(QuotaError("no credit"), "Back.")
    model = primary.with_fallbacks([ScriptedModel(NetworkError("refused"))])

    with pytest.raises(NetworkError, match=r"refused.*no credit"):
        model.invoke("Hi")
    assert model.invoke("Hi").content == "Back."


def test_each_key_goes_to_its_own_host_and_each_model_is_priced():
    answer = {
        "type": "message",
        "content": [{"type": "text", "text": "Done."}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1000, "output_tokens": 100},
    }
    outage = Reply({"error": {"message": "down"}}, 503)
    with Server(create_completion(calls=[("ping", {})]), outage) as first, Server(answer) as second:
        primary = Model("openai:gpt-4o", base_url=first.url, api_key="sk-first-1", max_retries=0)
        fallback = Model("anthropic:claude-sonnet-4-5", base_url=second.url, api_key="sk-second-2")

        result = Agent(primary.with_fallbacks([fallback]), [tool(lambda: 1, name="ping")]).run("Go")

    assert "sk-second" not in repr([each.headers for each in first.requests])
    assert "sk-first" not in repr([each.headers for each in second.requests])
    assert [e.model for e in result.events if e.type == "replied"] == [primary.name, fallback.name]
    # 10 and 5 tokens at $2.50 and $10 a million, then 1,000 and 100 at $3 and $15.
    assert result.usage.cost == Decimal("0.000075") + Decimal("0.0045")


def test_an_unknown_price_is_none():
    priced = Usage(10, 5).attribute_to("openai:gpt-4o", time.time())

    assert priced == Usage(10, 5) and priced.cost
    assert (priced + Usage(1, 1)).cost is None
    assert (priced + Usage(1, 1).attribute_to("openai:unknown", 0)).cost is None
    assert Agent(ScriptedModel("Hi.")).run("Hi").usage.cost is None
