"""When the dispatcher starts a call, what it has stored by then, and what a pause lists."""

import asyncio
import copy
import threading
from contextlib import closing

import pytest

from ferrule import (
    Agent,
    Approval,
    Context,
    Hooks,
    NetworkError,
    Paused,
    Tool,
    ToolError,
    ToolsChangedError,
    UsageError,
    tool,
)
from ferrule.providers.backend import RawResponse, RawToolCall
from ferrule.testing import ScriptedModel, call, wait_for

BROKEN = NetworkError("the response broke off", retryable=True, retry_after=0.001)
CLIENT_TOOL = {"name": "locate", "parameters": {}}


def create_logging_tool(name, log, **options):
    return tool(lambda n=0: log.append(name), name=name, **options)


def get_pause(action, *args, **options):
    with pytest.raises(Paused) as pause:
        action(*args, **options)
    return pause.value


def list_pending(agent, **options):
    return [(each.name, each.reason) for each in get_pause(agent.run, "Go", **options).calls]


class CallRecorder(Hooks):
    def __init__(self, log):
        self.log = log

    def before_tool_call(self, call, context):
        self.log.append(f"hook {call.name}")
        if call.args.get("n") == 13:
            raise ToolError("Not 13.")


def test_a_read_only_call_does_not_start_before_an_earlier_effect():
    log = []
    tools = [create_logging_tool("write", log), create_logging_tool("read", log, read_only=True)]
    never_set = threading.Event()
    reply = [call("write"), call("read"), wait_for(never_set, 0.2)]

    with pytest.raises(AssertionError, match="timed out"):
        Agent(ScriptedModel(reply), tools).run("Go")

    assert log == []


def test_a_read_only_call_that_needs_approval_or_a_client_never_starts_early(run):
    log = []
    client_tool = Tool.from_schema(CLIENT_TOOL, read_only=True)
    tools = [create_logging_tool("read", log, read_only=True, approval=True), client_tool]

    for name, reason in [("read", "approval"), ("locate", "external")]:
        pause = get_pause(run, Agent(ScriptedModel(call(name)), tools), "Go")

        assert ([each.reason for each in pause.calls], log) == ([reason], [])


def test_an_early_call_has_the_key_of_its_position():
    keys = []

    @tool(read_only=True)
    def read(context: Context):
        keys.append(context.idempotency_key)

    Agent(ScriptedModel([call("read"), call("read")], call("read"), "Done."), [read]).run("Go")

    assert len(set(keys) - {""}) == 3


def test_an_early_call_that_the_final_response_lacks_is_cancelled_and_not_reused():
    started, cancelled = threading.Event(), threading.Event()

    @tool(read_only=True)
    async def first():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    second = tool(lambda: cancelled.wait(5), name="second", read_only=True, timeout=10)
    final = RawResponse(calls=[RawToolCall("second", "{}")])
    model = ScriptedModel([call("first"), wait_for(started), BROKEN], final, "Done.")

    result = Agent(model, [tool(first, timeout=10), second]).run("Go")

    assert [(each.name, each.result) for each in result.calls] == [("second", True)]


def test_an_early_result_is_not_used_for_a_truncated_call():
    read = tool(lambda n=0: n, name="read", read_only=True)
    truncated = RawResponse(calls=[RawToolCall("read", '{"n": ')], finish="length")
    model = ScriptedModel([call("read"), BROKEN], truncated, "Done.")

    assert Agent(model, [read]).run("Go").calls == []


@pytest.mark.parametrize("user_code", ["read-only tool", "approver", "hook"])
def test_a_response_is_stored_before_any_user_code_sees_its_calls(user_code, tmp_path):
    last_types = []

    def record(*args):
        last_types.append(agent.journal.load_events("r")[-1].type)
        return user_code == "approver" or None

    function = (lambda: record()) if user_code == "read-only tool" else lambda: None
    options = {"read-only tool": {"read_only": True}, "approver": {"approval": True}}
    hooks = [type("Recorder", (Hooks,), {"before_tool_call": record})()] * (user_code == "hook")
    model = ScriptedModel(RawResponse(calls=[RawToolCall("act", "{}")]), "Done.")
    tools = [tool(function, name="act", **options.get(user_code, {}))]
    agent = Agent(model, tools, on_approval=record, hooks=hooks, journal=tmp_path / "runs.db")

    agent.run("Go", run_id="r")

    assert last_types == ["replied"]


@pytest.mark.parametrize(
    ("later_tools", "expected"),
    [([], "is gone"), ([tool(lambda amount=1: None, name="pay", approval=True)], "has changed")],
)
def test_a_pending_call_does_not_run_on_another_tool(later_tools, expected):
    agent = Agent(ScriptedModel(call("pay")), [create_logging_tool("pay", [], approval=True)])
    pause = get_pause(agent.run, "Go")
    later = Agent(ScriptedModel(), later_tools, journal=agent.journal)

    with pytest.raises(ToolsChangedError, match=expected):
        later.resume(pause.run_id, approve=[pause.calls[0].id])


def test_a_sub_agent_with_effects_runs_on_the_callers_thread():
    get_thread = tool(lambda: threading.get_ident(), name="get_thread")
    model = ScriptedModel(*[call("get_thread"), "Done."] * 2)
    clerk = Agent(model, [get_thread], name="clerk", description="Acts.")

    result = Agent(ScriptedModel([call("clerk", task="Go")] * 2, "Done."), [clerk]).run("Go")

    inner = [each.result for each in result.events if each.type == "tool_result" and each.path]
    assert inner == [threading.get_ident()] * 2


def test_an_idempotent_call_in_a_failed_script_or_a_crash_runs_again():
    log, errors = [], [KeyboardInterrupt]

    @tool(idempotent=True)
    def save():
        log.append("save")
        if errors:
            raise errors.pop()

    scripts = [call("run_python", code=code) for code in ("save()\n1 / 0", "save()")]
    agent = Agent(ScriptedModel(*scripts, "Done."), [save], code_mode=True)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go", run_id="r")

    assert (agent.resume("r").output, len(log)) == ("Done.", 3)


def test_a_timeout_that_a_script_ignores_still_pauses_at_its_own_call():
    def pay():
        raise TimeoutError

    script = call("run_python", code="try:\n  pay()\nexcept Exception:\n  pass")

    assert list_pending(Agent(ScriptedModel(script), [pay], code_mode=True)) == [
        ("pay", "unknown_outcome")
    ]


def test_a_read_only_call_that_also_waits_in_an_earlier_turn_runs():
    log = []
    tools = [
        create_logging_tool("pay", log, approval=True),
        create_logging_tool("read", log, read_only=True),
    ]
    unstreamed = RawResponse(calls=[RawToolCall("read", "{}")])
    agent = Agent(ScriptedModel([call("pay"), call("read")], unstreamed, "Done."), tools)
    get_pause(agent.run, "Pay", conversation="c")

    agent.run("Read", conversation="c")

    assert log == ["read"]


def test_hooks_see_each_call_once_and_never_the_output_call():
    log = []

    def save():
        log.append("save")
        if log.count("save") == 1:
            raise KeyboardInterrupt

    tools = [create_logging_tool("pay", log, approval=True), tool(save, idempotent=True)]
    model = ScriptedModel([call("pay"), call("save")], call("final_answer", value=1))
    agent = Agent(model, tools, hooks=[CallRecorder(log)], output_type=int)
    pause = get_pause(agent.run, "Go", run_id="r")
    assert log == ["hook pay"]
    with pytest.raises(KeyboardInterrupt):
        agent.resume("r", approve=[pause.calls[0].id])

    agent.resume("r")

    assert log == ["hook pay", "pay", "hook save", "save", "save"]


def test_a_later_call_that_a_hook_rejects_is_answered_before_the_pause():
    tools = [create_logging_tool("pay", [], approval=True)]
    model = ScriptedModel([call("pay"), call("pay", n=13)])
    events = []

    with pytest.raises(Paused) as pause:
        events.extend(Agent(model, tools, hooks=[CallRecorder([])]).stream("Go"))

    assert len(pause.value.calls) == 1
    assert [each.type for each in events] == ["tool_call", "tool_call", "tool_result"]


def test_a_pause_lists_only_what_can_be_decided_now():
    tools = [create_logging_tool("pay", [], approval=True), CLIENT_TOOL]
    guarded_client_tool = Tool.from_schema(CLIENT_TOOL, name="ask", approval=True)
    calls = [call("locate"), call("pay"), call("ask"), call("locate")]

    def create_agent(**options):
        return Agent(ScriptedModel(calls), [*tools, guarded_client_tool], **options)

    assert list_pending(create_agent()) == [
        ("locate", "external"),
        ("pay", "approval"),
        ("ask", "approval"),
    ]
    assert list_pending(create_agent(on_approval=lambda call: True)) == [("locate", "external")] * 2


@pytest.mark.parametrize(("decision", "ending"), [(False, "denied it."), ("too much", "too much")])
def test_a_denial_reports_its_reason(decision, ending):
    tools = [create_logging_tool("pay", [], approval=True)]
    agent = Agent(ScriptedModel(call("pay"), "No."), tools, on_approval=lambda call: decision)

    assert agent.run("Go").messages[2].content.endswith(ending)


def test_a_read_only_timeout_is_no_unknown_outcome():
    async def read():
        await asyncio.Event().wait()

    agent = Agent(ScriptedModel(call("read"), "Slow."), [tool(read, read_only=True, timeout=0.01)])

    assert not agent.run("Go").calls[0].unknown_outcome


def test_a_started_call_whose_tool_is_disabled_is_reported_once_as_unknown():
    def pay():
        raise KeyboardInterrupt

    agent = Agent(ScriptedModel(call("pay"), "Unsure."), [tool(pay, enabled=lambda c: c.deps)])
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go", run_id="r", deps=True)

    text = agent.resume("r", deps=False).messages[2].content

    assert text.count("may have taken effect") == 1


def test_a_tool_that_needs_deps_is_not_called_after_a_denial_without_them():
    @tool(approval=True)
    def pay(context: Context):
        raise AssertionError

    agent = Agent(ScriptedModel(call("pay"), call("pay")), [pay])
    pause = get_pause(agent.run, "Go", deps="user")

    with pytest.raises(UsageError, match="deps="):
        agent.resume(pause.run_id, deny=[pause.calls[0].id])


def test_an_early_call_is_announced_before_its_result():
    read = create_logging_tool("read", [], read_only=True)

    events = Agent(ScriptedModel(call("read"), "Done."), [read]).stream("Go")

    assert [event.type for event in events][:2] == ["tool_call", "tool_result"]


def test_a_read_only_call_records_no_start_and_runs_again_after_a_crash():
    errors = [KeyboardInterrupt]

    @tool(read_only=True)
    def read():
        if errors:
            raise errors.pop()

    agent = Agent(ScriptedModel(RawResponse(calls=[RawToolCall("read", "{}")]), "Done."), [read])
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go", run_id="r")

    assert "call_started" not in [event.type for event in agent.resume("r").events]


def test_a_tool_that_did_not_exist_when_it_was_called_does_not_run_after_a_resume():
    log = []
    pay = create_logging_tool("pay", log, approval=True)
    agent = Agent(ScriptedModel([call("pay"), call("wipe")]), [pay])
    pause = get_pause(agent.run, "Go")
    tools = [pay, create_logging_tool("wipe", log)]

    Agent(ScriptedModel("Done."), tools, journal=agent.journal).resume(
        pause.run_id, approve=[pause.calls[0].id]
    )

    assert log == ["pay"]


def test_a_revised_call_is_not_revised_again_after_a_closed_stream():
    class Doubler(Hooks):
        def before_tool_call(self, call, context):
            return copy.replace(call, args={"n": 2 * call.args["n"]})

    echo = tool(lambda n: n, name="echo")
    agent = Agent(ScriptedModel(call("echo", n=1), "Done."), [echo], hooks=[Doubler()])
    with closing(agent.stream("Go", run_id="r")) as events:
        next(events)

    assert agent.resume("r").calls[0].result == 2


def test_after_tool_call_sees_a_sub_agents_result_but_not_the_output_call():
    names = []

    class Recorder(Hooks):
        def after_tool_call(self, call, result, context):
            names.append((call.name, bool(context.idempotency_key)))

    clerk = Agent(ScriptedModel("Ok."), name="clerk", description="Acts.")
    model = ScriptedModel(call("clerk", task="Go"), call("final_answer", value=1))

    Agent(model, [clerk], hooks=[Recorder()], output_type=int).run("Go")

    assert names == [("clerk", True)]


def test_a_denials_reason_loses_its_keys(monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "gsk_0123456789")
    tools = [create_logging_tool("pay", [], approval=True)]
    agent = Agent(ScriptedModel(call("pay"), "No."), tools, on_approval=lambda _: "gsk_0123456789")

    assert agent.run("Go").messages[2].content.endswith("[redacted]")


def test_an_edit_into_a_call_that_is_already_pending_does_not_run():
    log = []
    tools = [create_logging_tool("pay", log, approval=True)]
    first = Agent(ScriptedModel(call("pay", n=1)), tools)
    pause = get_pause(first.run, "Pay 1", conversation="c")
    second = Agent(
        ScriptedModel(call("pay", n=2), "Waiting."),
        tools,
        journal=first.journal,
        on_approval=lambda call: Approval(args={"n": 1}),
    )

    second.run("Pay 2", conversation="c")

    assert (log, first.journal.list_pending_calls()) == ([], list(pause.calls))


def test_an_idempotent_call_that_exceeds_its_timeout_is_an_unknown_outcome():
    async def save():
        await asyncio.Event().wait()

    agent = Agent(ScriptedModel(call("save"), "Slow."), [tool(save, idempotent=True, timeout=0.01)])

    assert agent.run("Go").calls[0].unknown_outcome


def test_an_approved_repeat_that_fails_settles_nothing():
    errors = [ValueError("declined"), TimeoutError()]

    def pay():
        raise errors.pop()

    agent = Agent(ScriptedModel(*[call("pay")] * 3), [pay])
    pause = get_pause(agent.run, "Go", run_id="r")

    assert (
        get_pause(agent.resume, "r", approve=[pause.calls[0].id]).calls[0].id != pause.calls[0].id
    )


def test_a_script_runs_a_bounded_number_of_calls_at_once(monkeypatch):
    monkeypatch.setattr("ferrule.runtime.dispatcher.MAX_CALLS_PER_REPLY", 2)
    script = call("run_python", code="call_parallel([('read', {})] * 5)")
    tools = [create_logging_tool("read", [], read_only=True)]

    events = Agent(ScriptedModel(script, "Done."), tools, code_mode=True).stream("Go")

    assert [event.type for event in events if event.path].index("tool_result") == 3
