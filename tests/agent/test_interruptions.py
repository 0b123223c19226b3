import asyncio
import threading
from contextlib import suppress

import anyio
import pytest

from ferrule import Agent, CallbackError, ModelError, Paused, UsageError, tool
from ferrule.testing import ScriptedModel, call

pay = tool(lambda: "paid", name="pay", approval=True)


def test_a_cancelled_tool_whose_clean_up_fails_still_stops_the_run():
    started = asyncio.Event()

    async def send():
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise ConnectionError("could not roll back") from None

    async def cancel():
        running = asyncio.create_task(agent.arun("Send it.", run_id="r"))
        await started.wait()
        running.cancel()
        await running

    agent = Agent(ScriptedModel(call("send"), "Sent."), [send])
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    with pytest.raises(Paused, match="may or may not"):
        agent.resume("r")


def test_cancellations_inside_a_tool_do_not_cancel_the_run(run):
    async def fail():
        raise OSError("down")

    async def run_task_group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail())

    async def exceed_timeout():
        async with asyncio.timeout(0):
            await asyncio.Event().wait()

    async def await_cancelled_future():
        shared = asyncio.Future()
        shared.cancel()
        await shared

    model = ScriptedModel(
        [call("run_task_group"), call("exceed_timeout"), call("await_cancelled_future")],
        "All failed.",
    )
    result = run(Agent(model, [run_task_group, exceed_timeout, await_cancelled_future]), "Go.")

    errors = [each.text.split(": ")[1] for each in result.calls]
    assert errors == ["ExceptionGroup", "TimeoutError", "CancelledError"]


def test_an_exception_that_cannot_be_printed_goes_back_to_the_model(run):
    class UnprintableError(Exception):
        def __str__(self):
            return self.missing

    def fail():
        raise UnprintableError

    result = run(Agent(ScriptedModel(call("fail"), "It failed."), [fail]), "Go.")
    assert "UnprintableError" in result.calls[0].text


def test_an_approval_callback_that_runs_out_of_answers_does_not_hang(run):
    agent = Agent(ScriptedModel(call("pay")), [pay], on_approval=lambda _: next(iter([])))
    with pytest.raises(CallbackError, match="StopIteration"):
        run(agent, "Pay.")


def test_an_abandoned_stream_resumes_with_no_journal_and_no_name():
    agent = Agent(ScriptedModel(call("count"), "One."), [tool(lambda: 1, name="count")])
    events = agent.stream("Count.")
    run_id = next(events).run_id
    events.close()

    assert agent.resume(run_id).output == "One."


def test_a_paused_run_survives_a_mistaken_decision_and_many_failures():
    agent = Agent(ScriptedModel(call("pay"), *[ModelError("down")] * 150, "Paid."), [pay])
    with pytest.raises(Paused) as caught:
        agent.run("Pay.")
    pause = caught.value
    with pytest.raises(UsageError):
        agent.resume(pause.run_id, approve=["typo"])
    for _ in range(150):
        with suppress(ModelError):
            agent.run("Hello.")

    assert agent.resume(pause.run_id, approve=[pause.calls[0].id]).output == "Paid."


def test_an_approver_that_is_not_callable_is_refused():
    with pytest.raises(UsageError, match="on_approval must be a function"):
        Agent(ScriptedModel(), on_approval=True)


def test_an_async_observer_is_refused():
    with pytest.raises(UsageError, match="never awaited"):
        Agent(ScriptedModel(), on_event=asyncio.Queue().put)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_while_the_tools_event_loop_starts_is_still_ctrl_c(monkeypatch):
    def interrupt(thread):
        raise KeyboardInterrupt

    async def read_value():
        return 1

    model = ScriptedModel(call("read_value"))
    monkeypatch.setattr(threading.Thread, "start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Agent(model, [tool(read_value, read_only=True)]).run("Look.")


@pytest.mark.parametrize("location", ["effect", "read-only", "concurrent", "approver", "uncancel"])
def test_a_cancelled_run_starts_no_call_even_if_user_code_suppresses_it(location):
    started, payments = asyncio.Event(), []

    async def wait(*args):
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        if location == "uncancel":
            asyncio.current_task().uncancel()
        return True

    async def cancel():
        running = asyncio.create_task(agent.arun("Pay."))
        await started.wait()
        running.cancel()
        await running

    wait_tool = tool(lambda: wait(), name="wait", read_only=location != "effect")
    charge = tool(lambda: payments.append(1), name="charge", approval=location == "approver")
    replies = {"concurrent": [[call("wait"), call("charge")]], "approver": [call("charge")]}
    model = ScriptedModel(*replies.get(location, [call("wait"), call("charge")]), "Paid.")
    agent = Agent(model, [wait_tool, charge], on_approval=wait)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert payments == []


def test_a_shielded_cleanup_finishes_when_anyio_cancels_the_run():
    async def cancel_run():
        cleaned_up = asyncio.Event()

        async def send():
            try:
                scope.cancel()
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.01)
                    cleaned_up.set()

        with anyio.CancelScope() as scope:
            await Agent(ScriptedModel(call("send")), [send]).arun("Send it.")
        await cleaned_up.wait()
        return scope.cancelled_caught

    assert asyncio.run(cancel_run())
