"""Operator actions, changed agents and slow validators."""

import asyncio
import copy
import subprocess
import threading
import time
from contextlib import nullcontext
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel
from temporal_tests.helpers import expect_pause, get_stock
from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState

from ferrule import Agent, Context, Hooks, JournalError, Tool, UsageError, tool
from ferrule.temporal import Client
from ferrule.temporal.connection import connect_client
from ferrule.testing import ScriptedModel, call

DEADLOCK_TIMEOUT_SECONDS = 2
PAUSED_STATE = PendingActivityState.PENDING_ACTIVITY_STATE_PAUSED


@pytest.fixture
def control_activity(call_workflow):
    """Run `temporal activity COMMAND` on the pending activities of a run. Return their count."""

    def control_activity(run_id, *command):
        description = call_workflow(run_id, method="describe").raw_description
        for pending in description.pending_activities:
            options = ["-w", run_id, "--activity-id", pending.activity_id]
            subprocess.run(["temporal", "activity", *command, *options], check=True)
        return len(description.pending_activities)

    return control_activity


def test_paused_activity_finishes_its_effect_once(start_worker, control_activity):
    started, finished, attempts = threading.Event(), threading.Event(), []

    @tool
    async def pay() -> str:
        attempts.append(1)
        started.set()
        await activity.wait_for_cancelled()
        await asyncio.sleep(0.1)  # A cancellation of the tool would be delivered here.
        finished.set()
        return "paid"

    with start_worker(Agent(ScriptedModel(call("pay"), "Done."), [pay]), takeover=5) as client:
        run_id = client.start("Pay.")
        assert started.wait(30) and control_activity(run_id, "pause")
        assert finished.wait(30) and control_activity(run_id, "unpause")
        result = client.resume(run_id)

    assert (result.calls[0].result, attempts) == ("paid", [1])


@pytest.mark.parametrize("options", [[], ["--reset-attempts"]])
def test_unpaused_activity_does_not_repeat_an_effect(
    options, start_worker, control_activity, call_workflow, monkeypatch
):
    started, attempts = threading.Event(), []

    @tool(timeout=30)
    async def pay() -> None:
        attempts.append(1)
        started.set()
        await asyncio.Event().wait()

    def get_activity_state():
        description = call_workflow(run_id, method="describe").raw_description
        return description.pending_activities[0].state

    # The pause now ends the first attempt, as a worker's shutdown would.
    monkeypatch.setattr("temporalio.activity.cancellation_details", lambda: None)
    with start_worker(Agent(ScriptedModel(call("pay")), [pay]), takeover=5) as client:
        run_id = client.start("Pay.")
        assert started.wait(30) and control_activity(run_id, "pause")
        assert any(get_activity_state() == PAUSED_STATE or time.sleep(0.1) for _ in range(200))
        assert control_activity(run_id, "unpause", *options)
        pause = expect_pause(client.resume, run_id)

    assert (pause.calls[0].reason, attempts) == ("unknown_outcome", [1])


def create_lookup_tools(count, **options):
    description = "Look up a record by its id. " * 8
    schemas = [{"name": f"lookup_{index}", "description": description} for index in range(count)]
    return [Tool.from_schema(schema, lambda: "found", **options) for schema in schemas]


@pytest.mark.parametrize(
    "added_tools",
    [create_lookup_tools(1), create_lookup_tools(60), create_lookup_tools(1, enabled=bool)],
    ids=["previously_missing", "enables_search", "conditional"],
)
def test_added_tools_do_not_break_replay(added_tools, start_worker, pay, payments):
    def create_agent(model, added_tools):
        inner_model = ScriptedModel("Counted.", "Counted.")
        counter = Agent(inner_model, [get_stock, *added_tools], name="count", description="Counts.")
        return Agent(model, [pay, counter, *added_tools], context_window=8192)

    calls = [call("lookup_0"), call("count", task="a"), call("count", task="b")]
    with start_worker(create_agent(ScriptedModel(calls, call("pay", amount=50)), [])) as client:
        pause = expect_pause(client.run, "Pay.")
    with start_worker(
        create_agent(ScriptedModel(call("lookup_0"), "Done."), added_tools)
    ) as client:
        result = client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert [each.text for each in result.calls] == ["Counted.", "Counted.", "paid", "found"]
    assert payments == [50]


def test_added_hook_applies_to_the_rest_of_a_paused_run(start_worker, pay, payments):
    class Cap(Hooks):
        def before_tool_call(self, call, context):
            return copy.replace(call, args={"amount": 1})

    model = ScriptedModel(call("pay", amount=50), call("pay", amount=5), "Done.")
    with start_worker(Agent(model, [pay])) as client:
        pause = expect_pause(client.run, "Pay.")
    with start_worker(Agent(model, [pay], hooks=[Cap()])) as client:
        client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert payments == [50, 1]


def test_slow_validator_does_not_stall_the_run(start_worker, fetch_history):
    delays = [DEADLOCK_TIMEOUT_SECONDS + 0.5]

    def validate_slowly(account):
        time.sleep(delays.pop() if delays else 0)
        return account

    @tool
    def pay(account: Annotated[str, AfterValidator(validate_slowly)]) -> str:
        return "paid"

    with start_worker(Agent(ScriptedModel(call("pay", account="a"), "Done."), [pay])) as client:
        result = client.run("Pay.")

    assert result.calls[0].result == "paid"
    events = fetch_history(result.run_id).events
    assert not any(event.HasField("workflow_task_failed_event_attributes") for event in events)


def test_no_validator_runs_in_the_workflow_or_on_the_event_loop(start_worker):
    thread_names, keys = set(), []

    def record_thread(value):
        thread_names.add(threading.current_thread().name)
        return value.lower()

    Account = Annotated[str, AfterValidator(record_thread)]

    class Receipt(BaseModel):
        account: Account

    @tool(approval=lambda account: True)
    def pay(context: Context, account: Account) -> None:
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    @tool(read_only=True, max_retries=1)
    def check_account(account: Account) -> None:
        raise OSError("busy")

    model = ScriptedModel(
        [call("check_account", account="a"), call("pay", account="b")],
        call("pay", account="A"),
        '{"account": "a"}',
    )
    with start_worker(Agent(model, [pay, check_account], output_type=Receipt)) as client:
        first = expect_pause(client.run, "Pay.")
        edit = {first.calls[0].id: {"account": "a"}}
        (repeat,) = expect_pause(client.resume, first.run_id, approve=edit).calls
        result = client.resume(first.run_id, approve=[repeat.id])

    assert (repeat.reason, keys[0]) == ("unknown_outcome", keys[1])
    assert (result.output.account, thread_names) == ("a", {"ferrule-worker"})


@pytest.mark.parametrize("has_worker", [True, False])
def test_run_terminated_before_its_first_task_is_reported(
    has_worker, start_worker, task_queue, call_workflow
):
    client = Client(task_queue=task_queue)
    run_id = client.start("Go.")
    call_workflow(run_id, method="terminate")

    with (
        start_worker(Agent(ScriptedModel())) if has_worker else nullcontext(),
        pytest.raises(JournalError, match="is terminated") as failure,
    ):
        client.resume(run_id)

    assert failure.value.run_id == run_id


def test_foreign_workflow_id_is_a_usage_error(task_queue):
    async def start_foreign_workflow():
        connection = await connect_client(None, None)
        await connection.start_workflow("Order", {"id": 17}, id=task_queue, task_queue=task_queue)

    asyncio.run(start_foreign_workflow())
    client = Client(task_queue=task_queue)

    with pytest.raises(UsageError, match="type 'Order'"):
        client.start("Go.", run_id=task_queue)
    with pytest.raises(UsageError, match="type 'Order'"):
        client.resume(task_queue)
    with pytest.raises(UsageError, match="type 'Order'"):
        next(client.follow(task_queue))
