"""One shared agent behaves differently for each run's `deps`, and tools have per-tool options."""

import asyncio
import threading

import pytest

from ferrule import (
    Agent,
    CallbackError,
    Context,
    Paused,
    ReplyError,
    Tool,
    ToolDefinitionError,
    ToolError,
    UsageError,
    tool,
)
from ferrule.testing import ScriptedModel, call, wait_for

add = tool(lambda a, b: a + b, name="add", read_only=True)


def create_manager_tool(calls, **options):
    def is_manager(context):
        return context.deps == "manager"

    return tool(lambda: calls.append(1), name="wipe_orders", enabled=is_manager, **options)


def get_offered_names(request):
    return [each.name for each in request.tools]


def test_instructions_and_tools_come_from_the_context(run):
    model = ScriptedModel("One.", "Two.")
    agent = Agent(
        model, [add, create_manager_tool([])], instructions=lambda c: f"Serve a {c.deps}."
    )

    for deps in ("manager", "guest"):
        run(agent, "Hi", deps=deps)

    assert [(each.messages[0].content, get_offered_names(each)) for each in model.requests] == [
        ("Serve a manager.", ["add", "wipe_orders"]),
        ("Serve a guest.", ["add"]),
    ]


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    "reply",
    [call("wipe_orders"), call("Wipe-Orders"), '<tool_call>{"name": "wipe_orders"}</tool_call>'],
)
def test_a_disabled_tool_cannot_be_searched_or_called(run, reply, read_only):
    calls = []
    model = ScriptedModel(call("find_tools", query="wipe orders"), reply, "Sorry.")
    agent = Agent(model, [add, create_manager_tool(calls, read_only=read_only)], tool_search=True)

    result = run(agent, "Wipe the orders", deps="guest")

    assert calls == []
    assert "wipe" not in result.calls[0].text + repr([*map(get_offered_names, model.requests)])
    assert result.messages[-2].content.endswith("The tools are: add.")


def test_a_tool_that_is_disabled_at_the_resume_does_not_run():
    calls = []
    agent = Agent(
        ScriptedModel(call("wipe_orders"), "No."), [create_manager_tool(calls, approval=True)]
    )
    with pytest.raises(Paused) as pause:
        agent.run("Wipe", deps="manager")

    agent.resume(pause.value.run_id, approve=[pause.value.calls[0].id], deps="guest")

    assert calls == []


def test_an_enabled_predicate_that_raises_ends_the_run():
    agent = Agent(ScriptedModel(), [tool(add, enabled=lambda context: context.deps.role)])

    with pytest.raises(CallbackError, match="enabled of add raised AttributeError"):
        agent.run("Hi")


def needs_review(amount, run: Context[int]):
    return amount > run.deps


@pytest.mark.parametrize(
    "predicate",
    [
        lambda amount, context: amount > context.deps,
        lambda ctx, args: args["amount"] > ctx.deps,
        needs_review,
    ],
)
def test_an_approval_predicate_reads_deps(run, predicate):
    pay = tool(lambda amount: "paid", name="pay", approval=predicate)
    agent = Agent(ScriptedModel(call("pay", amount=50), "Paid.", call("pay", amount=50)), [pay])

    assert run(agent, "Pay", deps=100).output == "Paid."
    with pytest.raises(Paused):
        run(agent, "Pay", deps=10)


def test_a_resume_without_deps_spends_no_approval():
    users = []

    @tool(approval=True)
    def refund(context: Context[str]):
        users.append(context.deps)

    agent = Agent(ScriptedModel(call("refund"), call("refund"), "Done."), [refund])
    with pytest.raises(Paused) as pause:
        agent.run("Refund", deps="alice", run_id="r")
    ids = [pause.value.calls[0].id]

    with pytest.raises(UsageError, match="deps="):
        agent.resume("r", approve=ids)
    assert agent.journal.list_pending_calls() == list(pause.value.calls)
    with pytest.raises(Paused) as pause:
        agent.resume("r", approve=ids, deps="alice")
    assert agent.resume("r", deny=[pause.value.calls[0].id]).output == "Done."
    assert users == ["alice"]


def test_return_direct_ends_the_run_with_the_first_successful_result(run):
    get_rows = tool(lambda count: [1 / count], name="get_rows", return_direct=True)
    model = ScriptedModel(
        call("get_rows", count=0), [call("get_rows", count=2), call("add", a=1, b=1)]
    )
    agent = Agent(model, [get_rows, add])

    result = run(agent, "Go", run_id="r")

    assert result.output == agent.resume("r").output == [0.5]
    assert len(result.calls) == 3


@pytest.mark.parametrize(("error", "attempt_count"), [(OSError("busy"), 3), (ToolError("No."), 1)])
def test_max_retries_repeats_a_failure_under_one_key(run, error, attempt_count):
    keys = []

    @tool(idempotent=True, max_retries=2)
    def save(context: Context):
        keys.append(context.idempotency_key)
        raise error

    run(Agent(ScriptedModel(call("save"), "It failed."), [save]), "Save")

    assert (len(keys), len(set(keys))) == (attempt_count, 1)


def test_max_retries_is_refused_for_a_tool_with_effects():
    with pytest.raises(ToolDefinitionError, match="idempotent=True"):
        tool(lambda: None, name="pay", max_retries=1)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_progress_reaches_the_stream_while_the_tool_runs(read_only, is_async):
    received = threading.Event()

    def export(context: Context):
        context.report_progress("3 of 10")
        return received.wait(20)

    def create_agent():
        received.clear()
        model = ScriptedModel([call("export")] * 2, "Done.")
        return Agent(model, [tool(export, read_only=read_only)])

    def record(event):
        if event.type == "tool_progress":
            received.set()
        return event

    async def collect():
        return [record(event) async for event in create_agent().astream("Go")]

    events = asyncio.run(collect()) if is_async else [*map(record, create_agent().stream("Go"))]

    calls = events[-1].result.calls
    progress = {(each.id, each.text) for each in events if each.type == "tool_progress"}
    assert progress == {(each.id, "3 of 10") for each in calls}
    assert [each.result for each in calls] == [True, True]


def test_progress_from_a_call_that_starts_early_follows_the_call_and_has_its_id(run):
    reported, events = threading.Event(), []

    def report_row(context):
        context.report_progress("3 of 10")
        reported.set()

    @tool(read_only=True)
    def export(context: Context):
        report_row(context)

    model = ScriptedModel([call("export"), wait_for(reported, 20)], "Done.")

    result = run(Agent(model, [export], on_event=events.append), "Go")

    assert [(each.type, each.id) for each in events if each.type.startswith("tool_")] == [
        (type, result.calls[0].id) for type in ("tool_call", "tool_progress", "tool_result")
    ]


def test_a_tool_with_no_function_is_answered_by_the_client(run):
    locate = Tool.from_schema(
        {"name": "locate", "parameters": {"properties": {"n": {"type": "integer"}}}}
    )
    model = ScriptedModel(
        [call("locate", n="x"), call("locate", n="1"), call("locate", n=2)], "Paris."
    )
    agent = Agent(model, [locate], on_approval=lambda call: True)
    with pytest.raises(Paused) as pause:
        run(agent, "Where am I?", run_id="r")
    calls = pause.value.calls

    with pytest.raises(UsageError, match="results="):
        agent.resume("r", approve=[calls[0].id])
    result = agent.resume("r", results={each.id: {"city": "Paris"} for each in calls})

    assert [(each.reason, each.args["n"]) for each in calls] == [("external", 1), ("external", 2)]
    assert [each.result for each in result.calls] == [{"city": "Paris"}] * 2


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_forced_tool_choice_holds_until_one_call_has_run(run, is_bound):
    model = ScriptedModel("No need.", call("add", a=1, b=2), "3")
    if is_bound:
        agent = Agent(model.bind_tools([add], tool_choice="add", parallel_tool_calls=False), [add])
    else:
        agent = Agent(model, [add], tool_choice="required")

    assert run(agent, "1+2?").output == "3"
    expected = add if is_bound else "required"
    assert [each.tool_choice for each in model.requests] == [expected, expected, "auto"]
    assert {each.parallel_calls for each in model.requests} == {not is_bound}


def test_a_call_that_violates_the_tool_choice_does_not_run():
    calls = []
    tools = [add, tool(lambda: calls.append(1), name="pay")]
    model = ScriptedModel(call("pay"), *["No."] * 3)

    with pytest.raises(ReplyError):
        Agent(model, tools, tool_choice="add").run("Go")

    assert calls == []


def test_an_agent_follows_a_tool_source_that_changes():
    class Source:
        tools_version = 0

        def __iter__(self):
            return iter([tool(add, name=f"add_{self.tools_version}")])

    source = Source()
    child = Agent(ScriptedModel("One.", "Two."), [source], name="child", description="Adds.")
    parent = Agent(ScriptedModel(*[call("child", task="Add"), "Done."] * 2), [child])

    parent.run("Go")
    source.tools_version = 1
    parent.run("Go")

    assert [*map(get_offered_names, child.model.requests)] == [["add_0"], ["add_1"]]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_enabled_predicate_that_returns_an_awaitable_enables_nothing():
    agent = Agent(ScriptedModel(), [tool(add, enabled=lambda context: asyncio.sleep(0))])

    with pytest.raises(CallbackError, match="awaitable"):
        agent.run("Hi")


def test_a_call_stays_listed_if_its_resume_fails_before_it_starts():
    calls = []
    wipe = tool(create_manager_tool(calls, approval=True), enabled=lambda context: 1 / context.deps)
    agent = Agent(ScriptedModel(call("wipe_orders"), "Done."), [wipe])
    with pytest.raises(Paused) as pause:
        agent.run("Wipe", deps=1)
    with pytest.raises(CallbackError):
        agent.resume(pause.value.run_id, approve=[pause.value.calls[0].id], deps=0)

    (pending,) = agent.journal.list_pending_calls()
    agent.resume(pending.run_id, approve=[pending.id], deps=1)

    assert calls == [1]


def test_an_approval_predicate_may_quote_its_context_annotation():
    def is_over_limit(amount, run: "Context[int]"):  # noqa: UP037
        return amount > run.deps

    pay = tool(lambda amount: "paid", name="pay", approval=is_over_limit)

    result = Agent(ScriptedModel(call("pay", amount=1), "Paid."), [pay]).run("Pay", deps=5)

    assert result.calls[0].result == "paid"
