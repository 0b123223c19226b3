"""Code mode on Temporal."""

import random

import pytest
from temporal_tests.helpers import expect_pause, get_stock

from ferrule import Agent, ToolsChangedError, tool
from ferrule.testing import ScriptedModel, call


def create_agent(code, tools, **options):
    model = ScriptedModel(call("run_python", code=code), "Done.")
    return Agent(model, tools, code_mode=True, **options)


def test_script_pauses_and_resumes_on_other_workers(start_worker, pay, payments):
    code = """
import random
stock = call_parallel([("get_stock", {"item": "nut"}), ("get_stock", {"item": "bolt"})])
pay(amount=random.randint(1, 9))
for amount in (50, 60):
    try:
        pay(amount=amount)
    except Exception:
        print("denied", amount)
stock
"""
    agent, lookups = create_agent(code, [get_stock, pay]), []
    with start_worker(agent, deps=lambda item: lookups.append(item) or len(item)) as client:
        first = expect_pause(client.run, "Pay.")
    with start_worker(agent) as client:
        edit = {first.calls[0].id: {"amount": 40}}
        second = expect_pause(client.resume, first.run_id, approve=edit)
    with start_worker(agent) as client:
        result = client.resume(first.run_id, deny=[second.calls[0].id])
        followed = [
            (e.name, len(e.path)) for e in client.follow(first.run_id) if e.type == "tool_call"
        ]

    assert result.calls[0].text.startswith('denied 60\n[{"nut":3},{"bolt":4}]')
    assert (payments[1:], sorted(lookups)) == ([40], ["bolt", "nut"])
    assert followed[:2] == [("run_python", 0), ("get_stock", 1)]
    assert "def pay(*, amount: int) -> str" in agent.model.requests[0].tools[-1].description


def test_sub_agent_script_asks_on_approval(start_worker, pay, payments):
    clerk = create_agent("pay(amount=1), pay(amount=50)", [pay], name="clerk", description="Pays.")
    agent = create_agent('clerk(task="Pay.")', [clerk], on_approval=lambda call: True)
    with start_worker(agent) as client:
        result = client.run("Pay.")

    assert (result.calls[0].text, payments) == ("Done.", [1, 50])


def test_changed_tool_stops_a_paused_script(start_worker, pay, payments):
    @tool("pay", approval=True)
    def pay_cents(amount: int, cents: bool = True) -> None:
        payments.append("cents")

    with start_worker(create_agent("pay(amount=50)", [pay])) as client:
        pause = expect_pause(client.run, "Pay.")
    with (
        start_worker(create_agent("", [pay_cents])),
        pytest.raises(ToolsChangedError, match="pay has changed"),
    ):
        client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert payments == []


def test_history_of_a_script_is_linear_and_can_exceed_a_payload(start_worker, fetch_history):
    @tool(read_only=True)
    def fetch_page(page: int) -> dict:
        return {"text": random.Random(page).randbytes(40_000).hex()}

    code = "sum([len(fetch_page(page=page)['text']) for page in range(30)])"
    with start_worker(create_agent(code, [fetch_page])) as client:
        result = client.run("Fetch all.")

    history_size = sum(event.ByteSize() for event in fetch_history(result.run_id).events)
    print(f"history: {history_size:,} bytes")
    assert result.calls[0].text == "2400000"
    assert history_size < 1.1 * 2_400_000


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("get_stock(item='x' * 1_500_000)", "over the limit of 1,000,000"),
        ("len(get_stock(item='x' * 600_000))", "too large to store"),
    ],
)
def test_oversized_values_fail_only_the_script(code, expected_message, start_worker):
    with start_worker(create_agent(code, [get_stock]), deps=str) as client:
        result = client.run("Count.")

    assert result.output == "Done." and result.calls[0].is_error
    assert expected_message in result.calls[0].text


def test_many_large_markers_do_not_exceed_the_message_limit(start_worker, pay):
    code = """
for index in range(8):
    try:
        pay(amount="x" * 900_000)
    except Exception:
        print(index)
"""
    with start_worker(create_agent(code, [pay])) as client:
        assert client.run("Pay.").calls[0].text.split() == list("01234567")
