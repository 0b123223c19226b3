"""Hooks, per-run configuration, edited approvals and the other agent options, on Temporal."""

import copy
import threading
from decimal import Decimal

import pytest
from pydantic import BaseModel
from support.server import Reply, Server, create_completion
from temporal_tests.helpers import API_KEY, create_model, expect_pause, get_stock

from ferrule import (
    Agent,
    Approval,
    CallbackError,
    Context,
    File,
    Hooks,
    Model,
    ModelError,
    StepLimitError,
    Tool,
    ToolError,
    UsageError,
    tool,
)
from ferrule.temporal import Client
from ferrule.testing import ScriptedModel, call, wait_for

PHONE_NUMBER = "13800138000"


class PhoneMask(Hooks):
    def after_model_response(self, message, context):
        return copy.replace(message, content=message.content.replace(PHONE_NUMBER, "***"))

    async def after_tool_call(self, call, result, context):
        return copy.replace(result, text=result.text.replace(PHONE_NUMBER, "***"))


def test_what_hooks_mask_never_enters_the_history(start_worker, fetch_history_bytes):
    def find_customer(is_known: bool):
        if not is_known:
            raise LookupError(PHONE_NUMBER)
        return {"phone": PHONE_NUMBER}

    calls = [call("find_customer", is_known=True), call("find_customer", is_known=False)]
    inner_model = ScriptedModel(calls, f"Call {PHONE_NUMBER}.")
    clerk = Agent(inner_model, [find_customer], name="clerk", description="Finds customers.")
    model, events = ScriptedModel(call("clerk", task="Find Li."), "Done."), []
    with start_worker(Agent(model, [clerk], hooks=[PhoneMask()], on_event=events.append)) as client:
        result = client.run("Find Li.")

    assert result.calls[0].result == "Call ***."
    assert [m.content.count("***") for m in inner_model.requests[1].messages[-2:]] == [1, 1]
    assert PHONE_NUMBER.encode() not in fetch_history_bytes(result.run_id)
    assert PHONE_NUMBER not in repr(events)


def test_traceback_is_logged_and_not_stored(start_worker, fetch_history_bytes, caplog):
    def fetch_order():
        raise OSError("GET https://shop.test/order?key=0a1b2c3d4e5f failed")

    model = ScriptedModel(call("fetch_order"), "Sorry.")
    with start_worker(Agent(model, [fetch_order])) as client:
        history = fetch_history_bytes(client.run("Fetch.").run_id)

    assert b"key=[redacted]" in history
    assert b"0a1b2c3d4e5f" not in history and b"Traceback" not in history
    assert "in fetch_order" in caplog.text


def test_hooks_revise_requests_and_calls_once(start_worker, pay, payments):
    seen_amounts = []

    class Guard(Hooks):
        def before_model_request(self, request, context):
            return copy.replace(request, params={"temperature": context.deps})

        def before_tool_call(self, call, context):
            seen_amounts.append(amount := call.args["amount"])
            if amount == 0:
                raise ToolError("The amount must be positive.")
            return call.answer("cached") if amount == 1 else copy.replace(call, args={"amount": 50})

    model = ScriptedModel([call("pay", amount=amount) for amount in (0, 1, 900)], "Done.")
    agent = Agent(model, [pay], hooks=[Guard()])
    with start_worker(agent, deps=0.5) as client:
        pause = expect_pause(client.run, "Pay.")
    with start_worker(agent, deps=0.5) as client:
        client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert (pause.calls[0].args, payments, seen_amounts) == ({"amount": 50}, [50], [0, 1, 900])
    results = [message.content for message in model.requests[1].messages[-3:]]
    assert results == ["The amount must be positive.", "cached", "paid"]
    assert model.requests[1].params == {"temperature": 0.5}


def test_failing_result_hook_withholds_the_result_and_repeats_nothing(
    start_worker, fetch_history_bytes
):
    executions = []

    class BrokenMask(Hooks):
        def after_tool_call(self, call, result, context):
            raise OSError("The masking service is down.")

    register = tool(lambda: executions.append(1) or PHONE_NUMBER, name="register")
    model = ScriptedModel(call("register"), "Done.")
    with start_worker(Agent(model, [register], hooks=[BrokenMask()])) as client:
        with pytest.raises(CallbackError, match="masking service is down") as failure:
            client.run("Register.")
        result = client.resume(failure.value.run_id)

    assert (result.output, executions) == ("Done.", [1])
    assert "ran and succeeded" in result.calls[0].text
    assert PHONE_NUMBER.encode() not in fetch_history_bytes(result.run_id)


def test_instructions_enabled_and_predicates_read_deps(start_worker, payments):
    @tool(approval=lambda amount, context: amount > context.deps["limit"])
    def refund(amount: int) -> None:
        payments.append(amount)

    @tool(enabled=lambda context: context.deps["is_manager"])
    def close_account() -> None:
        payments.append("closed")

    model = ScriptedModel(
        [call("close_account"), call("refund", amount=5), call("refund", amount=500)]
    )
    agent = Agent(
        model, [refund, close_account], instructions=lambda context: f"Run {context.run_id}."
    )
    with start_worker(agent, deps={"limit": 100, "is_manager": False}) as client:
        pause = expect_pause(client.run, "Refund.")

    assert (payments, pause.calls[0].args) == ([5], {"amount": 500})
    assert [each.name for each in model.requests[0].tools] == ["refund"]
    assert model.requests[0].messages[0].content == f"Run {pause.run_id}."


def test_edited_approval_is_validated_and_an_invalid_one_loses_nothing(
    start_worker, fetch_history_bytes, pay, payments
):
    replies = create_completion(calls=[("pay", {"amount": 900})]), create_completion("Done.")
    with Server(*replies) as server, start_worker(Agent(create_model(server), [pay])) as client:
        pause = expect_pause(client.run, "Pay.")
        run_id, call_id = pause.run_id, pause.calls[0].id
        with pytest.raises(UsageError, match="edited arguments are invalid") as failure:
            client.resume(run_id, approve={call_id: {"amount": "a lot"}})
        with pytest.raises(UsageError, match="API key"):
            Client().resume(run_id, approve={call_id: {"amount": API_KEY}})
        assert (failure.value.run_id, payments) == (run_id, [])
        assert expect_pause(client.resume, run_id).calls == pause.calls
        result = client.resume(run_id, approve={call_id: {"amount": 300}})
        followed = [event.args for event in client.follow(run_id) if event.type == "tool_call"]

    assert (payments, result.calls[0].args) == ([300], {"amount": 300})
    assert result.messages[1].tool_calls[0].args == {"amount": 300}
    assert followed == [{"amount": 900}, {"amount": 300}]
    assert API_KEY.encode() not in fetch_history_bytes(run_id)


@pytest.mark.parametrize(
    "invalid", [{"approved": False}, (False, "too much"), Approval(args={"amount": "a lot"})]
)
def test_invalid_on_approval_result_leaves_the_call_pending(invalid, start_worker, pay, payments):
    decisions = [invalid, Approval(args={"amount": 30})]
    model = ScriptedModel(call("pay", amount=900), "Done.")
    with start_worker(Agent(model, [pay], on_approval=lambda call: decisions.pop(0))) as client:
        with pytest.raises(UsageError, match="still pending") as failure:
            client.run("Pay.")
        assert (payments, failure.value.pending_calls[0].args) == ([], {"amount": 900})
        client.resume(failure.value.run_id)

    assert payments == [30]


def test_retried_tool_returns_directly(start_worker):
    errors = [OSError("busy")]

    @tool(read_only=True, return_direct=True, max_retries=1)
    def get_quote(amount: Decimal) -> dict:
        if errors:
            raise errors.pop()
        return {"amount": str(amount)}

    arguments = '{"amount": 99999999999999.99}'
    with (
        Server(create_completion(calls=[("get_quote", arguments)])) as server,
        start_worker(Agent(create_model(server), [get_quote])) as client,
    ):
        result = client.run("Quote.")

    assert result.output == {"amount": "99999999999999.99"}
    assert [e.text for e in result.events if e.type == "note"] == [
        "retrying get_quote after attempt 1"
    ]


def test_progress_reaches_observers_and_followers(start_worker):
    was_followed, observed, followed = threading.Event(), [], []

    @tool
    def export_rows(context: Context) -> bool:
        context.report_progress("3 of 10")
        return was_followed.wait(30)

    agent = Agent(
        ScriptedModel(call("export_rows"), "Done."), [export_rows], on_event=observed.append
    )
    with start_worker(agent) as client:
        for event in client.follow(client.start("Export.")):
            followed.append(event)
            if event.type == "tool_progress":
                was_followed.set()

    for events in (observed, followed):
        call_event, progress, result = (e for e in events if e.type.startswith("tool_"))
        assert (progress.id, progress.text, result.result) == (call_event.id, "3 of 10", True)


def test_client_answers_a_tool_without_a_function(start_worker):
    locate = Tool.from_schema({"name": "get_location", "description": "Locate the user."})
    model = ScriptedModel(call("get_location"), "Done.")
    with start_worker(Agent(model, [locate], hooks=[PhoneMask()])) as client:
        pause = expect_pause(client.run, "Where am I?")
        (pending,) = pause.calls
        with pytest.raises(UsageError, match="has no function"):
            client.resume(pause.run_id, approve=[pending.id])
        with pytest.raises(UsageError, match="Image or File"):
            client.resume(pause.run_id, results={pending.id: File(b"%PDF")})
        client.resume(pause.run_id, results={pending.id: f"杭州 {PHONE_NUMBER}"})

    assert (pending.reason, model.requests[1].messages[-1].content) == ("external", "杭州 ***")


def test_read_only_sub_agents_run_concurrently_and_replay(start_worker, pay, payments):
    barrier = threading.Barrier(3, timeout=30)
    all_requested, tasks = threading.Event(), []

    def reply_to_task(request):
        task = request.messages[0].content
        if len(request.messages) > 1:
            return request.messages[-1].content
        tasks.append(task)
        if len(tasks) == 3:
            all_requested.set()
        return [wait_for(all_requested, 30), call("get_stock", item=task)]

    def count_item(item):
        barrier.wait()
        return len(item)

    inner_model = ScriptedModel(*[reply_to_task] * 6)
    counter = Agent(inner_model, [get_stock], name="counter", description="Counts.")
    calls = [call("counter", task=task) for task in ("a", "bb", "ccc")]
    agent = Agent(ScriptedModel(calls, call("pay", amount=50), "Done."), [counter, pay])
    with start_worker(agent, deps=count_item) as client:
        pause = expect_pause(client.run, "Count.")
    with start_worker(agent) as client:
        result = client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert [each.text for each in result.calls] == ['{"a":1}', '{"bb":2}', '{"ccc":3}', "paid"]


def test_fallback_answers_and_usage_has_a_cost(start_worker, task_queue):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    reply = create_completion(calls=[("get_stock", {"item": "nut"})]) | {"usage": usage}
    with (
        Server(lambda request: Reply({"error": "down"}, 503)) as primary,
        Server(reply, create_completion("Three.") | {"usage": usage}, reply, reply) as secondary,
    ):
        fallback = Model("openai:gpt-4o", base_url=secondary.url, api_key="sk-fedcba9876543210")
        model = Model("openai:test", base_url=primary.url, api_key=API_KEY, max_retries=0)
        agent = Agent(model.with_fallbacks([fallback]), [get_stock], max_steps=2)
        with start_worker(agent, deps=len) as client:
            result = client.run("How many?")
            with pytest.raises(StepLimitError) as failure:
                client.run("Count again.")

    assert [e.model for e in result.events if e.type == "replied"] == ["openai:gpt-4o"] * 2
    assert len(primary.requests) == 1
    assert result.usage.cost == failure.value.usage.cost == Decimal("0.007")


def test_tool_choice_hosted_tools_and_files_reach_the_model(start_worker):
    document, hosted_tool = File(b"%PDF-1.7 \xff"), {"type": "web_search"}
    model = ScriptedModel(call("get_contract"), "Done.")
    tools = [tool(lambda: document, name="get_contract"), hosted_tool]
    with start_worker(Agent(model, tools, tool_choice="required")) as client:
        result = client.run(["Read this.", document])

    first, second = model.requests
    assert (first.tool_choice, second.tool_choice) == ("required", "auto")
    assert list(first.hosted_tools) == [hosted_tool]
    assert [file for m in second.messages for file in m.files] == [document] * 2
    assert result.calls[0].files == (document,)


def test_observers_receive_partial_output(start_worker):
    class Summary(BaseModel):
        text: str

    events, model = [], ScriptedModel(call("Summary", text="A summary of some length."))
    with start_worker(Agent(model, output_type=Summary, on_event=events.append)) as client:
        output = client.run("Summarize.").output

    assert output == Summary(text="A summary of some length.")
    assert [e.output for e in events if e.type == "partial_output"][-1] == output.model_dump()


def test_observers_receive_each_event_once_across_workers(start_worker, pay, capsys):
    events, model = [], ScriptedModel(call("pay", amount=50), "Done.")
    agent = Agent(model, [pay], on_event=events.append, verbose=True)
    with start_worker(agent) as client:
        pause = expect_pause(client.run, "Pay.")
    with start_worker(agent) as client:
        result = client.resume(pause.run_id, approve=[pause.calls[0].id])

    assert [e.type for e in events if e.stored] == [e.type for e in result.events]
    assert [e.step for e in events if e.type == "asking"] == [1, 2]
    assert "paid" in capsys.readouterr().err


def test_failure_of_a_concurrent_sub_agent_can_resume(start_worker):
    errors, has_failed = [ModelError("Bad gateway.", status=502)], threading.Event()

    def reply_to_task(request):
        task = request.messages[0].content
        return errors.pop() if task == "a" and errors else [wait_for(has_failed, 30), task]

    counter = Agent(ScriptedModel(*[reply_to_task] * 4), name="counter", description="Counts.")
    model = ScriptedModel([call("counter", task="a"), call("counter", task="b")], "Done.")
    with start_worker(Agent(model, [counter])) as client:
        with pytest.raises(ModelError, match="Bad gateway") as failure:
            client.run("Count.")
        has_failed.set()
        result = client.resume(failure.value.run_id)

    assert [each.text for each in result.calls] == ["a", "b"]
