"""Runs on a real Temporal server, with a worker in this process."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from pydantic import BaseModel
from support.server import Reply, Server, create_completion
from temporal_tests.helpers import API_KEY, create_model, expect_pause, get_stock
from temporalio.client import WorkflowUpdateFailedError

from ferrule import (
    Agent,
    AuthenticationError,
    BudgetError,
    ContextOverflowError,
    Image,
    JournalError,
    ReplyError,
    StepLimitError,
    ToolsChangedError,
    UsageError,
    tool,
)
from ferrule.temporal import Client
from ferrule.testing import ScriptedModel, call


def test_requests_and_result_equal_those_of_a_local_run(start_worker):
    calls = [("get_stock", {"item": "垫圈"}), ("get_stock", {"item": "nut"})]
    replies = [create_completion("查一下。", calls), create_completion("Done.")] * 2
    options = {"history": ["Hello.", {"role": "assistant", "content": "Hi."}]}
    with Server(*replies) as server:
        agent = Agent(create_model(server), tools=[get_stock], instructions="Be brief.")
        local = agent.run("还有多少？", deps=len, **options)
        with start_worker(agent, deps=len) as client:
            result = client.run("还有多少？", **options)

    assert (result.output, result.messages, result.usage) == ("Done.", local.messages, local.usage)
    assert [each.result for each in result.calls] == [{"垫圈": 2}, {"nut": 3}]
    assert [each.json for each in server.requests[2:]] == [r.json for r in server.requests[:2]]


def test_events_reach_followers_and_the_workers_observers(start_worker):
    observed = []
    model = ScriptedModel(["Looking.", call("get_stock", item="nut")], "Three.")

    async def follow_run(client):
        run_id = await client.astart("How many?")
        followed = [event async for event in client.afollow(run_id)]
        assert repr([*client.follow(run_id)]) == repr(followed)  # Sync, in a running loop.
        return followed

    with start_worker(
        Agent(model, tools=[get_stock], on_event=observed.append), deps=len
    ) as client:
        events = asyncio.run(follow_run(client))

    assert [e.type for e in events] == ["text", "tool_call", "tool_result", "text", "done"]
    assert [e.type for e in observed if e.stored] == [e.type for e in events[-1].result.events]


def test_run_id_attaches_only_to_the_same_input(start_worker, task_queue):
    with start_worker(Agent(ScriptedModel("Once."))) as client:
        first = client.run("Go.", run_id=task_queue)

    assert dict(client.run("Go.", run_id=task_queue)) == dict(first)  # With no worker left.
    with pytest.raises(UsageError, match="another input"):
        client.run("Stop.", run_id=task_queue)
    with pytest.raises(UsageError, match="belongs to 'agent'"):
        Client("other", task_queue=task_queue).run("Go.", run_id=task_queue)
    with pytest.raises(UsageError, match="There is no run 'missing'"):
        client.resume("missing")


def test_concurrent_and_late_approvals_execute_a_call_once(start_worker, pay, payments):
    model = ScriptedModel([call("pay", amount=1), call("pay", amount=50)], "Done.")
    with start_worker(Agent(model, tools=[pay])) as client, ThreadPoolExecutor(8) as pool:
        pause = expect_pause(client.run, "Pay.")
        (pending,) = pause.calls
        assert (pending.args, pending.reason, payments) == ({"amount": 50}, "approval", [1])

        def approve_call(_):
            return client.resume(pause.run_id, approve=[pending.id]).output

        assert [*pool.map(approve_call, range(8)), approve_call(8)] == ["Done."] * 9
    assert payments == [1, 50]


def test_update_rejects_unknown_ids_and_ignores_duplicates(
    start_worker, call_workflow, pay, payments
):
    send_update = partial(call_workflow, method="execute_update")
    model = ScriptedModel([call("pay", amount=20), call("pay", amount=30)], "Done.")
    with start_worker(Agent(model, tools=[pay])) as client:
        pause = expect_pause(client.run, "Pay.")
        run_id, (first, second) = pause.run_id, pause.calls
        with pytest.raises(UsageError, match="no call 'typo'"):
            client.resume(run_id, approve=["typo"])
        with pytest.raises(WorkflowUpdateFailedError):
            send_update(run_id, "decide", {"approve": [first.id, "typo"]})
        assert payments == []

        for _ in range(2):
            send_update(run_id, "decide", {"approve": [first.id]})
            assert expect_pause(client.resume, run_id).calls == [second]
        client.resume(run_id, deny={second.id: "too much"})

    assert payments == [20]
    assert "too much" in model.requests[-1].messages[-1].content


def test_on_approval_decides_on_the_worker(start_worker, pay, payments):
    async def decide_approval(pending):
        await asyncio.to_thread(time.sleep, 0)  # A workflow could not do this.
        return pending.args["amount"] < 25 or "over budget"

    model = ScriptedModel([call("pay", amount=20), call("pay", amount=30)], "Done.")
    with start_worker(Agent(model, tools=[pay], on_approval=decide_approval)) as client:
        client.run("Pay.")

    assert payments == [20]
    assert "over budget" in model.requests[-1].messages[-1].content


def test_paused_sub_agent_resumes_on_another_worker(start_worker, pay, payments):
    inner = ScriptedModel(call("pay", amount=50), "Settled.")
    clerk = Agent(inner, tools=[pay], name="clerk", description="Pays.")
    agent = Agent(ScriptedModel(call("clerk", task="Pay 50."), "All done."), tools=[clerk])
    with start_worker(agent) as client:
        pause = expect_pause(client.run, "Pay.")
    with start_worker(agent) as client:
        result = client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert (result.output, result.calls[0].result, payments) == ("All done.", "Settled.", [50])


def test_structured_output_is_typed_if_the_client_has_the_agent(start_worker, task_queue):
    class Invoice(BaseModel):
        total: float

    model = ScriptedModel(lambda request: call(request.tool_choice.name, total="1.5"))
    with start_worker(Agent(model, output_type=Invoice, name="reader")) as client:
        result = client.run("Read it.")

    assert result.output == Invoice(total=1.5)
    assert Client("reader").resume(result.run_id).output == {"total": 1.5}


def test_tool_search_ranks_in_an_activity(start_worker, pay):
    model = ScriptedModel(call("get_stock", item="nut"), "Three.")
    agent = Agent(model, tools=[pay, get_stock], tool_search=lambda query, tools, k: [get_stock])
    with start_worker(agent, deps=len) as client:
        assert client.run("How many?").calls[0].result == {"nut": 3}

    assert [each.name for each in model.requests[0].tools][:2] == ["find_tools", "get_stock"]


def test_tool_exception_is_a_result_and_is_not_retried(start_worker):
    attempts = []

    def raise_error(item):
        attempts.append(item)
        raise OSError("the shelf is locked")

    agent = Agent(ScriptedModel(call("get_stock", item="nut"), "Sorry."), tools=[get_stock])
    with start_worker(agent, deps=raise_error) as client:
        (result,) = client.run("How many?").calls

    assert result.is_error and "the shelf is locked" in result.text
    assert attempts == ["nut"]


def test_effect_timeout_pauses_the_run(start_worker):
    @tool(timeout=0.05)
    async def send() -> None:
        """Send."""
        await asyncio.Event().wait()

    with start_worker(Agent(ScriptedModel(call("send")), tools=[send])) as client:
        assert expect_pause(client.run, "Send.").calls[0].reason == "unknown_outcome"


def test_heartbeats_continue_during_a_slow_tool(start_worker):
    agent = Agent(ScriptedModel(call("slow"), "Done."), [tool(lambda: time.sleep(4), name="slow")])
    with start_worker(agent, takeover=3) as client:
        assert client.run("Wait.").output == "Done."


def test_failed_request_keeps_its_error_type_and_can_resume(start_worker, fetch_history_bytes):
    @tool
    def get_settings() -> dict:
        """Show the settings."""
        return {"key": API_KEY}

    busy, refused = (
        Reply({"error": f"busy {API_KEY}"}, 503),
        Reply({"error": f"bad {API_KEY}"}, 401),
    )
    replies = (
        create_completion(calls=[("get_settings", {})]),
        busy,
        refused,
        create_completion("Done."),
    )
    with (
        Server(*replies) as server,
        start_worker(Agent(create_model(server), tools=[get_settings])) as client,
    ):
        with pytest.raises(AuthenticationError) as failure:
            client.run(f"Use {API_KEY}.")
        error = failure.value
        result = client.resume(error.run_id)

    assert (error.status, [m.role for m in error.messages]) == (401, ["user", "assistant", "tool"])
    assert (result.output, len(result.calls)) == ("Done.", 1)
    assert "retry" in [event.type for event in result.events]
    history = fetch_history_bytes(error.run_id)
    assert b"[redacted]" in history and API_KEY.encode() not in history


def test_step_limit_fails_the_workflow(start_worker, task_queue):
    agent = Agent(ScriptedModel(call("get_stock", item="nut")), tools=[get_stock], max_steps=1)
    with start_worker(agent, deps=len) as client:
        for _ in range(2):
            with pytest.raises(StepLimitError, match="max_steps=1"):
                client.run("How many?", run_id=task_queue)


def test_context_overflow_truncates_the_request(start_worker):
    model = ScriptedModel(call("get_stock", item="nut"), ContextOverflowError("too long"), "Many.")
    with start_worker(Agent(model, tools=[get_stock]), deps=lambda item: item * 5000) as client:
        assert client.run("How many?").output == "Many."

    long, short = (request.messages[-1].content for request in model.requests[1:])
    assert len(short) < 15_000 < len(long)


@pytest.mark.parametrize("change", ["arguments", "removed", "agent"])
def test_changed_tool_raises_and_the_run_stays_resumable(change, start_worker, pay, payments):
    @tool("pay", approval=True)
    def pay_cents(amount: int, cents: bool = True) -> None:
        """Pay."""
        payments.append("wrong")

    model = ScriptedModel(call("pay", amount=50), "Done.")
    changed, expected_message = {
        "arguments": (Agent(model, tools=[pay_cents]), "pay has changed"),
        "removed": (Agent(model, tools=[get_stock]), "pay has changed"),
        "agent": (Agent(model, name="other"), "no agent named 'agent'"),
    }[change]
    with start_worker(Agent(model, tools=[pay])) as client:
        pause = expect_pause(client.run, "Pay.")
    with start_worker(changed), pytest.raises(ToolsChangedError, match=expected_message):
        client.resume(pause.run_id, approve=[pause.calls[0].id])
    with start_worker(Agent(model, tools=[get_stock, pay], instructions="These may change.")):
        assert client.resume(pause.run_id, approve=[pause.calls[0].id]).output == "Done."
    assert payments == [50]


def test_error_names_an_agent_that_no_worker_serves(start_worker, task_queue, call_workflow):
    with start_worker(Agent(ScriptedModel(), name="billing")):
        with pytest.raises(ToolsChangedError, match=r"'biling', only \['billing'\]"):
            Client("biling", task_queue=task_queue).run("Go.", run_id=task_queue)
        call_workflow(task_queue, method="terminate")


def test_missing_worker_raises_and_the_run_stays_resumable(start_worker, task_queue, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(JournalError, match="No worker answered"):
        patch.setattr("ferrule.temporal.connection.QUERY_TIMEOUT_SECONDS", 0.1)
        Client(task_queue=task_queue).run("Go.", run_id=task_queue)
    with start_worker(Agent(ScriptedModel("Here."))) as client:
        assert client.resume(task_queue).output == "Here."


@pytest.mark.parametrize("method", ["cancel", "terminate"])
def test_aborted_workflow_reports_its_status(method, start_worker, call_workflow):
    started, release = threading.Event(), threading.Event()

    @tool
    def wait_for_release() -> None:
        """Work."""
        started.set()
        release.wait(30)

    with start_worker(
        Agent(ScriptedModel(call("wait_for_release")), tools=[wait_for_release])
    ) as client:
        run_id = client.start("Go.")
        assert started.wait(30)
        call_workflow(run_id, method=method)
        with pytest.raises(JournalError, match=f"is {method}"):
            client.resume(run_id)
        release.set()


@pytest.mark.parametrize("value", ["字" * 10**6, Image(b"\x89PNG" * 10**6)], ids=["text", "image"])
def test_oversized_result_is_truncated(value, start_worker):
    executions = []
    model = ScriptedModel(call("export"), "Done.")
    export = tool(lambda: executions.append(1) or value, name="export")
    with start_worker(Agent(model, tools=[export])) as client:
        assert client.run("Export.").output == "Done."

    assert executions == [1]
    assert model.requests[1].messages[-1].content.startswith("[export ran, but its result")


def test_oversized_input_and_response_are_rejected(start_worker):
    with start_worker(Agent(ScriptedModel("x" * 3_000_000))) as client:
        with pytest.raises(UsageError, match="1,000,000 bytes"):
            client.run("x" * 3_000_000)
        with pytest.raises(ReplyError, match="1,000,000 bytes"):
            client.run("Write a lot.")


def test_transcript_larger_than_a_payload_is_complete(start_worker):
    model = ScriptedModel([call("get_stock", item=letter) for letter in "abcdef"], "Done.")
    agent = Agent(model, tools=[get_stock], max_result_chars=10**6)
    with start_worker(agent, deps=lambda item: item * 450_000) as client:
        result = client.run("Count.")

    assert model.requests[1].messages == result.messages[:-1]
    assert [each.result for each in result.calls] == [{c: c * 450_000} for c in "abcdef"]


def test_history_limit_ends_the_run_with_a_budget_error(start_worker, monkeypatch):
    monkeypatch.setattr("ferrule.temporal.executor.MAX_HISTORY_BYTES", 100_000)
    agent = Agent(ScriptedModel(*[call("get_stock", item="x")] * 9), tools=[get_stock])
    with (
        start_worker(agent, deps=lambda item: item * 20_000) as client,
        pytest.raises(BudgetError, match="near Temporal's limits") as failure,
    ):
        client.run("Count.")

    assert sum(message.role == "tool" for message in failure.value.messages) == 5


@pytest.mark.timeout(300)
def test_history_grows_linearly_over_100_steps(start_worker, fetch_history):
    @tool
    def fetch_page(page: int) -> str:
        """Fetch a page."""
        return random.Random(page).randbytes(2048).hex()

    replies = [create_completion(calls=[("fetch_page", {"page": page})]) for page in range(100)]
    with Server(*replies, create_completion("Done.")) as server:
        agent = Agent(create_model(server), tools=[fetch_page], max_steps=101)
        with start_worker(agent) as client:
            result = client.run("Fetch all.")

    pages = [fetch_page(page) for page in range(100)]
    assert [each.result for each in result.calls] == pages
    assert [m["content"] for m in server.requests[-1].json["messages"][2::2]] == pages
    sizes = [event.ByteSize() for event in fetch_history(result.run_id).events]
    print(f"history: {sum(sizes):,} bytes in {len(sizes):,} events")
    assert sum(sizes) < 800_000
    assert sum(sizes[len(sizes) // 2 :]) < 1.1 * sum(sizes[: len(sizes) // 2])
