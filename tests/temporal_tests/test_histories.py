"""Histories of format 1 replay, and their runs continue."""

import asyncio
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import pytest
from temporal_tests.format_1_agents import Receipt, create_agents
from temporalio import activity, workflow
from temporalio.client import Client as SDKClient
from temporalio.client import WorkflowHistory
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner, Worker

from ferrule import Paused, tool
from ferrule.temporal.activities import WorkerState
from ferrule.temporal.payloads import StructPayloadConverter
from ferrule.temporal.workflow import RunWorkflow

HISTORY_DIRECTORY = Path(__file__).with_name("histories")
HISTORY_NAMES = sorted(path.stem for path in HISTORY_DIRECTORY.glob("*.json"))


def load_history(name):
    return WorkflowHistory.from_json(name, (HISTORY_DIRECTORY / f"{name}.json").read_text())


@pytest.fixture
def replay_history(monkeypatch):
    def replay_history(history, agents):
        configs = {name: agent.config for name, agent in agents.items()}
        state = WorkerState(configs, {}, None, timedelta(seconds=30))
        # The replayer generates its own task queue name.
        monkeypatch.setattr("ferrule.temporal.workflow.workers", defaultdict(lambda: state))
        replayer = Replayer(
            workflows=[RunWorkflow],
            workflow_runner=UnsandboxedWorkflowRunner(),
            data_converter=DataConverter(payload_converter_class=StructPayloadConverter),
        )
        asyncio.run(replayer.replay_workflow(history))

    return replay_history


@pytest.mark.parametrize("name", HISTORY_NAMES)
def test_history_replays(name, replay_history):
    replay_history(load_history(name), create_agents())


def test_history_replays_after_adding_the_tool_that_it_lacked(replay_history):
    agents = create_agents(tool(lambda: 0, name="get_balance"))

    replay_history(load_history("rejected_calls"), agents)


def test_replay_detects_another_sequence_of_activities(replay_history):
    agents = create_agents()

    with pytest.raises(workflow.NondeterminismError):
        replay_history(load_history("tool_search"), {"tool_search": agents["billing"]})


@workflow.defn(name="ferrule", sandboxed=False)
class RecordedWorkflow:
    """Repeats the commands of `events`, because a server cannot import a history."""

    events = ()

    @workflow.run
    async def run(self, input: RawValue) -> None:
        self.is_waiting, handles = False, {}
        for event in self.events:
            if event.HasField("activity_task_scheduled_event_attributes"):
                scheduled = event.activity_task_scheduled_event_attributes
                handles[event.event_id] = workflow.start_activity(
                    scheduled.activity_type.name,
                    event.event_id,
                    activity_id=scheduled.activity_id,
                    start_to_close_timeout=timedelta(seconds=60),
                )
            elif id := event.activity_task_completed_event_attributes.scheduled_event_id:
                await handles[id]
            elif event.HasField("workflow_execution_update_accepted_event_attributes"):
                break
        self.is_waiting = True
        await asyncio.Event().wait()

    @workflow.query
    def get_is_waiting(self) -> bool:
        return self.is_waiting


@pytest.fixture
def restore_run(server_address, task_queue, monkeypatch):
    """Write a stored history to the server, up to its first resume. Return the run's id."""

    async def restore_run(name):
        events = load_history(name).events
        monkeypatch.setattr(RecordedWorkflow, "events", events)
        completions = [event.activity_task_completed_event_attributes for event in events]
        results = {each.scheduled_event_id: each.result.payloads for each in completions}

        def define_activity(name):
            @activity.defn(name=name)
            async def return_result(event_id: int) -> RawValue:
                return RawValue(results[event_id][0])

            return return_result

        client = await SDKClient.connect(server_address)
        input = RawValue(events[0].workflow_execution_started_event_attributes.input.payloads[0])
        async with Worker(
            client,
            task_queue=task_queue,
            workflows=[RecordedWorkflow],
            activities=[*map(define_activity, ["ask", "call", "needs_approval", "on_approval"])],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            handle = await client.start_workflow(
                "ferrule", input, id=task_queue, task_queue=task_queue
            )
            while not await handle.query("get_is_waiting"):
                await asyncio.sleep(0.05)
        return handle.id

    return lambda name: asyncio.run(restore_run(name))


def approve_until_done(client, run_id):
    approved_ids = []
    while True:
        try:
            return client.resume(run_id, approve=approved_ids)
        except Paused as pause:
            approved_ids = [call.id for call in pause.calls]


@pytest.mark.parametrize(
    ("name", "expected_output", "expected_calls"),
    [
        ("billing_paused", "Done.", "get_amount_due get_amount_due pay_invoice"),
        ("tool_search", "Done.", "find_tools pay_invoice"),
        ("on_approval", "Done.", "get_amount_due pay_invoice"),
        ("structured_output", Receipt(120.0), "pay_invoice"),
        ("model_errors", "Done.", "export get_amount_due"),
        (
            "sub_agents",
            "Done.",
            "get_amount_due auditor auditor get_amount_due auditor clerk pay_invoice",
        ),
    ],
)
def test_stopped_run_continues(
    name, expected_output, expected_calls, restore_run, start_worker, fetch_history, replay_history
):
    run_id, agents = restore_run(name), create_agents()

    with start_worker(agents[name.removesuffix("_paused")]) as client:
        result = approve_until_done(client, run_id)

    assert result.output == expected_output
    assert [call.name for call in result.calls] == expected_calls.split()
    replay_history(fetch_history(run_id), agents)


def test_continued_run_pauses_before_a_repeat_after_a_denial(restore_run, start_worker):
    run_id = restore_run("repeat_after_denial")

    with start_worker(create_agents()["repeat_after_denial"]) as client:
        with pytest.raises(Paused) as first:
            client.resume(run_id)
        with pytest.raises(Paused) as second:
            client.resume(run_id, deny=[first.value.calls[0].id])

    calls = [*first.value.calls, *second.value.calls]
    assert [(call.args["amount"], call.reason) for call in calls] == [
        (1, "unknown_outcome"),
        (2, "unknown_outcome"),
    ]
