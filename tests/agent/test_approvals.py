import asyncio
import threading

import pytest

from ferrule import (
    Agent,
    Approval,
    JournalError,
    Paused,
    ToolCall,
    ToolsChangedError,
    UnknownOutcomeError,
    UsageError,
    tool,
)
from ferrule.testing import ScriptedModel, call


@pytest.fixture
def payments():
    return []


@pytest.fixture(params=["memory", "journal"])
def create_payer(request, tmp_path, payments):
    def create_payer(*replies, approval=True, **options):
        @tool(approval=approval)
        def pay(amount: int):
            payments.append(amount)
            return "paid"

        journal = tmp_path / "runs.db" if request.param == "journal" else None
        return Agent(ScriptedModel(*replies), [pay], journal=journal, **options)

    return create_payer


def get_pause(action, *args, **options):
    with pytest.raises(Paused) as caught:
        action(*args, **options)
    return caught.value


def test_with_no_one_to_ask_the_run_pauses_and_an_approval_runs_the_call_once(
    create_payer, payments, run
):
    agent = create_payer(call("pay", amount=5), "Paid.")

    pause = get_pause(run, agent, "Pay")

    (pending,) = pause.calls
    assert (pending.name, pending.args, pending.reason) == ("pay", {"amount": 5}, "approval")
    assert get_pause(agent.resume, pause.run_id).calls == pause.calls
    assert payments == []
    assert agent.resume(pause.run_id, approve=[pending.id]).output == "Paid."
    assert asyncio.run(agent.aresume(pause.run_id, approve=[pending.id])).output == "Paid."
    assert payments == [5]


def test_an_approval_does_not_cover_the_same_call_asked_again(create_payer, payments):
    again = call("pay", amount=5)
    again.id = "call_0"
    agent = create_payer(again, again)
    first = get_pause(agent.run, "Pay", run_id="r").calls[0]

    for _ in range(2):
        second = get_pause(agent.resume, "r", approve=[first.id]).calls[0]

    assert second.id != first.id
    assert payments == [5]


def test_changing_the_shown_arguments_does_not_change_the_call(create_payer, payments):
    agent = create_payer(call("pay", amount=5), "Paid.")
    pending = get_pause(agent.run, "Pay", run_id="r").calls[0]
    pending.args["amount"] = 500

    agent.resume("r", approve=[pending.id])

    assert payments == [5]


def test_all_waiting_calls_are_listed_and_run_in_order(create_payer, payments):
    calls = [call("pay", amount=amount) for amount in (1, 200, 2, 300, 400)]
    agent = create_payer(calls, "Done.", approval=lambda amount: amount > 100)

    first, second, third = get_pause(agent.run, "Pay", run_id="r").calls
    assert get_pause(agent.resume, "r", approve=[second.id]).calls == [first, third]
    assert payments == [1]
    result = agent.resume("r", approve=[first.id], deny={third.id: "太贵了"})

    assert payments == [1, 200, 2, 300]
    assert "denied it. Reason: 太贵了" in result.messages[-2].content
    assert len(result.calls) == 4


def test_a_pending_call_waits_even_if_its_predicate_later_returns_false(create_payer, payments):
    decisions = [True, False]
    agent = create_payer(call("pay", amount=5), approval=lambda amount: decisions.pop(0))
    get_pause(agent.run, "Pay", run_id="r")

    get_pause(agent.resume, "r")

    assert payments == []


def test_bad_decisions_decide_nothing(create_payer, payments):
    agent = create_payer(call("pay", amount=5), "Paid.")
    id = get_pause(agent.run, "Pay", run_id="r").calls[0].id

    with pytest.raises(UsageError, match="no call 'typo'"):
        agent.resume("r", approve=[id, "typo"])
    with pytest.raises(UsageError, match="two decisions"):
        agent.resume("r", approve=[id], deny=[id])
    with pytest.raises(UsageError, match="list of ids"):
        agent.resume("r", approve={id: False})
    assert payments == []
    agent.resume("r", approve=[id])
    with pytest.raises(UsageError, match="already run"):
        agent.resume("r", deny=[id])


@pytest.mark.parametrize("decision", [True, False, "no"])
@pytest.mark.parametrize("is_async", [False, True])
def test_on_approval_decides_without_a_pause(create_payer, payments, run, decision, is_async):
    async def decide_async(call):
        await asyncio.sleep(0)
        return decision

    decide = decide_async if is_async else lambda call: decision

    result = run(create_payer(call("pay", amount=5), "Done.", on_approval=decide), "Pay")

    assert payments == ([5] if decision is True else [])
    assert ("denied" in result.messages[2].content) == (decision is not True)


def test_bad_arguments_are_refused_before_anyone_is_asked(create_payer):
    result = create_payer(call("pay", amount="lots"), "Sorry.").run("Pay")

    assert "amount" in result.messages[2].content


@pytest.mark.parametrize("is_async", [False, True])
def test_an_effect_that_times_out_pauses_and_stops_later_calls(run, is_async):
    release, ran = threading.Event(), []

    async def slow_async():
        await asyncio.sleep(30)

    slow = tool(slow_async if is_async else lambda: release.wait(30), name="slow", timeout=0.02)
    after = tool(lambda: ran.append(1), name="after")
    model = ScriptedModel([call("slow"), call("after")], "Done.")
    agent = Agent(model, [slow, after], on_approval=lambda call: True)

    pause = get_pause(run, agent, "Go")
    release.set()

    assert ([pending.reason for pending in pause.calls], ran) == (["unknown_outcome"], [])
    result = agent.resume(pause.run_id, results={pause.calls[0].id: {"ok": True}})
    assert [call.result for call in result.calls] == [{"ok": True}, None]


def test_each_repeat_of_an_unknown_outcome_needs_its_own_approval():
    tries = []

    def send():
        tries.append(1)
        raise UnknownOutcomeError("the line dropped")

    agent = Agent(ScriptedModel(call("send"), "Unsure."), [send])
    first = get_pause(agent.run, "Send", run_id="r").calls[0].id

    for _ in range(3):
        second = get_pause(agent.resume, "r", approve=[first]).calls[0].id

    assert len(tries) == 2
    assert "may have taken effect" in agent.resume("r", deny=[second]).messages[2].content


@pytest.mark.parametrize(
    "decided", [{"approve": True}, {"approve": {"id": False}}, {"deny": [{}]}, {"results": ["id"]}]
)
def test_decisions_of_the_wrong_shape_are_usage_errors(decided):
    with pytest.raises(UsageError, match=r"pause\.calls\[0\]\.id"):
        Agent(ScriptedModel()).resume("r", **decided)


def test_a_models_ids_cannot_make_one_approval_cover_another_call(payments):
    @tool(approval=True)
    def pay(amount: int):
        payments.append(amount)
        raise UnknownOutcomeError("no receipt")

    calls = [ToolCall("pay", {"amount": 1}, "x"), ToolCall("pay", {"amount": 2}, "x~1")]
    agent = Agent(ScriptedModel(calls), [pay])
    with pytest.raises(Paused) as pause:
        agent.run("Pay.", run_id="r")
    for _ in range(2):
        first = pause.value.calls[0]
        with pytest.raises(Paused) as pause:
            agent.resume("r", approve=[first.id])

    assert payments == [1, 1]
    assert pause.value.calls[1].reason == "approval"


@pytest.mark.parametrize("decision", [None, 1, b"n", (False, "too much"), {"approved": False}])
def test_only_true_approves_and_any_other_type_leaves_the_call_pending(
    create_payer, payments, run, decision
):
    agent = create_payer(call("pay", amount=5), "Paid.", on_approval=lambda call: decision)

    with pytest.raises(UsageError, match="still pending"):
        run(agent, "Pay", run_id="r")

    (pending,) = agent.journal.list_pending_calls()
    assert payments == []
    assert agent.resume("r", approve=[pending.id]).output == "Paid."


@pytest.mark.parametrize("is_inline", [False, True])
def test_an_edited_approval_shows_everywhere_what_ran(create_payer, payments, run, is_inline):
    on_approval = (lambda call: Approval(args={"amount": 3})) if is_inline else None
    agent = create_payer(call("pay", amount=5), "Paid.", on_approval=on_approval)
    if not is_inline:
        id = get_pause(run, agent, "Pay", run_id="r").calls[0].id
        for _ in range(2):
            agent.resume("r", approve={id: {"amount": 3}})
        with pytest.raises(UsageError, match="already decided"):
            agent.resume("r", approve={id: {"amount": 4}})

    run(agent, "Pay", run_id="r")

    stored = agent.resume("r")
    _, sent_call, sent_result = agent.model.requests[1].messages
    assert payments == [3]
    assert stored.calls[0].args == stored.messages[1].tool_calls[0].args == {"amount": 3}
    assert sent_call.tool_calls[0].args == {"amount": 3}
    assert "edited" in sent_result.content


@pytest.mark.parametrize("args", [{"amount": "lots"}, {}, {"amount": 3, "to": "me"}])
def test_invalid_edited_arguments_decide_nothing(create_payer, payments, args):
    agent = create_payer([call("pay", amount=5), call("pay", amount=6)], "Paid.")
    calls = get_pause(agent.run, "Pay", run_id="r").calls

    with pytest.raises(UsageError, match="edited arguments"):
        agent.resume("r", approve={calls[0].id: {"amount": 1}, calls[1].id: args})

    assert get_pause(agent.resume, "r").calls == calls
    assert payments == []


def test_the_arguments_of_a_started_call_cannot_be_edited():
    def pay(amount: int):
        raise UnknownOutcomeError("no receipt")

    agent = Agent(ScriptedModel(call("pay", amount=5)), [pay])
    id = get_pause(agent.run, "Pay", run_id="r").calls[0].id

    with pytest.raises(UsageError, match="has started"):
        agent.resume("r", approve={id: {"amount": 3}})


def test_a_resume_streams_its_new_events(create_payer):
    async def collect(events):
        return [event async for event in events]

    agent = create_payer(*[call("pay", amount=5), "Paid."] * 2)
    for run_id in ("sync", "async"):
        decisions = {"approve": [get_pause(agent.run, "Pay", run_id=run_id).calls[0].id]}
        if run_id == "sync":
            events = list(agent.stream_resume(run_id, **decisions))
        else:
            events = asyncio.run(collect(agent.astream_resume(run_id, **decisions)))

        assert [event.type for event in events] == ["tool_call", "tool_result", "text", "done"]


def test_a_pause_that_cannot_be_stored_is_a_journal_error(tmp_path, run):
    def delete_journal():
        for path in tmp_path.iterdir():
            path.unlink()
        return True

    pay = tool(lambda: None, name="pay", approval=delete_journal)

    with pytest.raises(JournalError):
        run(Agent(ScriptedModel(call("pay")), [pay], journal=tmp_path / "runs.db"), "Pay")


def test_a_decision_that_repeats_what_happened_is_accepted(create_payer, payments):
    agent = create_payer(call("pay", amount=5), "Denied.")
    id = get_pause(agent.run, "Pay", run_id="r").calls[0].id

    for _ in range(2):
        assert agent.resume("r", deny=[id]).output == "Denied."
    with pytest.raises(UsageError, match="already decided"):
        agent.resume("r", approve={id: {"amount": 1}})
    assert agent.resume("r").messages[2].content.endswith("denied it.")
    assert payments == []


def test_a_started_call_can_be_approved_with_its_own_arguments():
    errors = [UnknownOutcomeError("no receipt")]

    def pay(amount: int):
        if errors:
            raise errors.pop()

    agent = Agent(ScriptedModel(call("pay", amount=5), "Paid."), [pay])
    (pending,) = get_pause(agent.run, "Pay", run_id="r").calls

    assert agent.resume("r", approve={pending.id: pending.args}).output == "Paid."


def test_editing_a_call_whose_tool_is_gone_is_an_error(create_payer):
    agent = create_payer(call("pay", amount=5))
    id = get_pause(agent.run, "Pay", run_id="r").calls[0].id

    with pytest.raises(ToolsChangedError, match="no longer exists"):
        Agent(ScriptedModel(), journal=agent.journal).resume("r", approve={id: {"amount": 1}})
