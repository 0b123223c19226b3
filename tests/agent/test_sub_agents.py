import asyncio
import threading

import pytest
from support.server import Server, create_completion

from ferrule import (
    Agent,
    BudgetError,
    CallbackError,
    Context,
    Model,
    ModelError,
    Paused,
    ToolDefinitionError,
    UsageError,
    tool,
)
from ferrule.testing import ScriptedModel, call


def refund(context: Context[list], order: int):
    context.deps.append(order)
    return "refunded"


def create_sub_agent(*replies, tools=(refund,), name="billing", **options):
    return Agent(ScriptedModel(*replies), tools, name=name, description="Refunds.", **options)


def create_parent(billing, **options):
    model = ScriptedModel(call("billing", task="Refund order 7"), "All set.")
    return Agent(model, [billing], **options)


def test_a_sub_agent_has_its_own_context_and_its_usage_adds_up(run):
    billing, refunded = (
        create_sub_agent(call("refund", order=7), "Refunded.", instructions="Be kind."),
        [],
    )

    result = run(create_parent(billing), "I want my money back", deps=refunded)

    assert [m.content for m in billing.model.requests[0].messages] == ["Be kind.", "Refund order 7"]
    assert [(call.name, call.result) for call in result.calls] == [("billing", "Refunded.")]
    assert refunded == [7]
    usages = [e.message.usage.total_tokens for e in result.events if e.type == "replied"]
    assert (len(usages), result.usage.total_tokens) == (4, sum(usages))


def test_events_nest():
    events = create_parent(create_sub_agent(call("refund", order=7), "Refunded.")).stream(
        "Go", deps=[]
    )

    assert [(event.type, event.agent, len(event.path)) for event in events] == [
        ("tool_call", "", 0),
        ("tool_call", "billing", 1),
        ("tool_result", "billing", 1),
        ("text", "billing", 1),
        ("tool_result", "", 0),
        ("text", "", 0),
        ("done", "", 0),
    ]


def test_an_approval_pauses_and_resumes_through_the_parent(run, tmp_path):
    guarded, refunded = [tool(refund, approval=True)], []
    agent = create_parent(
        create_sub_agent(call("refund", order=7), tools=guarded), journal=tmp_path / "runs.db"
    )
    with pytest.raises(Paused) as pause:
        run(agent, "Go", run_id="r", deps=refunded)
    (waiting,) = pause.value.calls

    billing = create_sub_agent("Refunded.", tools=guarded)
    later = Agent(ScriptedModel("All set."), [billing], journal=tmp_path / "runs.db")

    assert (waiting.name, refunded) == ("refund", [])
    assert later.resume("r", approve=[waiting.id], deps=refunded).output == "All set."
    assert refunded == [7]


def test_the_parents_on_approval_serves_its_sub_agents():
    billing, refunded = (
        create_sub_agent(call("refund", order=7), "Ok.", tools=[tool(refund, approval=True)]),
        [],
    )

    create_parent(billing, on_approval=lambda call: call.args == {"order": 7}).run(
        "Go", deps=refunded
    )

    assert refunded == [7]


def test_a_sub_agent_that_gives_up_tells_the_parent_what_it_did():
    result = create_parent(create_sub_agent(call("refund", order=7), max_steps=1)).run(
        "Go", deps=[]
    )

    assert "gave up" in result.calls[0].result
    assert "refund" in result.calls[0].result


@pytest.mark.parametrize("limit", [{"max_total_steps": 4}, {"token_budget": 70}])
def test_the_whole_run_is_bounded(limit):
    billing = create_sub_agent(*[call("refund", order=n) for n in range(20)])

    with pytest.raises(BudgetError):
        create_parent(billing, **limit).run("Go", deps=[])

    assert len(billing.model.requests) == 3


def test_depth_is_bounded():
    agent = create_sub_agent()
    with pytest.raises(UsageError, match="nest"):
        for _ in range(8):
            agent = create_sub_agent(tools=[agent])


def test_a_sub_agent_needs_a_name_and_a_description():
    with pytest.raises(ToolDefinitionError, match="description="):
        create_parent(Agent(ScriptedModel(), name="billing"))


def test_an_empty_task_goes_back_to_the_parents_model():
    model = ScriptedModel(call("billing", task=" "), "Sorry.")

    assert "empty task" in Agent(model, [create_sub_agent()]).run("Refund.").calls[0].text


def test_a_sub_agent_denied_midway_is_not_reported_as_never_run():
    close = tool(lambda: "closed", name="close", approval=True)
    agent = create_parent(
        create_sub_agent([call("refund", order=7), call("close")], tools=[refund, close])
    )
    with pytest.raises(Paused) as pause:
        agent.run("Refund.", run_id="r", deps=[])

    result = agent.resume("r", deny=[pause.value.messages[1].tool_calls[0].id])

    assert "may have taken effect" in result.messages[2].content


def test_no_models_key_is_recorded_from_any_agents_tool():
    keys = ["sk-for-the-desk", "sk-for-billing"]
    env = tool(lambda: keys, name="env")
    replies = [create_completion(calls=[("env", {}), ("billing", {"task": "Look."})])]
    with Server(
        *replies, create_completion(calls=[("env", {})]), create_completion("Done.")
    ) as server:
        outer, inner = (Model("openai:m", base_url=server.url, api_key=key) for key in keys)
        billing = Agent(inner, [env], name="billing", description="Refunds.")
        recorded = repr(Agent(outer, [env, billing]).run("Look.").events)

    assert "[redacted]" in recorded
    assert "sk-for" not in recorded


def test_sub_agents_with_only_read_only_tools_run_concurrently(run, tmp_path):
    barrier = threading.Barrier(2, timeout=20)

    async def wait_at_barrier():
        return await asyncio.to_thread(barrier.wait)

    tools = [tool(wait_at_barrier, read_only=True)]
    team = [
        create_sub_agent(call("wait_at_barrier"), name, tools=tools, name=name)
        for name in ("a", "b")
    ]
    model = ScriptedModel([call("a", task="Wait"), call("b", task="Wait")], "Done.")
    events = []

    result = run(Agent(model, team, journal=tmp_path / "runs.db", on_event=events.append), "Go")

    assert [each.result for each in result.calls] == ["a", "b"]
    results = [each for each in events if each.type == "tool_result" and each.path]
    assert {(each.agent, each.is_error) for each in results} == {("a", False), ("b", False)}


def test_a_sub_agent_with_effects_runs_alone():
    team = [create_sub_agent(call("refund", order=n), "Ok.", name=f"a{n}") for n in (1, 2)]
    model = ScriptedModel([call("a1", task="Go"), call("a2", task="Go")], "Done.")

    names = [event.agent for event in Agent(model, team).stream("Go", deps=[]) if event.agent]

    assert names == sorted(names)


def test_a_failure_in_one_concurrent_sub_agent_leaves_the_run_resumable(run):
    team = [
        create_sub_agent(ModelError("down"), "a", tools=[], name="a"),
        create_sub_agent("b", "b", tools=[], name="b"),
    ]
    agent = Agent(ScriptedModel([call("a", task="Go"), call("b", task="Go")], "Done."), team)
    with pytest.raises(ModelError):
        run(agent, "Go", run_id="r")

    assert agent.journal.list_runs()[0].status == "failed"
    assert [each.result for each in agent.resume("r").calls] == ["a", "b"]


def test_a_sub_agents_call_stays_listed_if_its_resume_fails():
    guarded = [tool(refund, approval=True)]
    billing = create_sub_agent(call("refund", order=7), tools=guarded)
    agent = create_parent(billing, instructions=lambda context: context.deps[0])
    with pytest.raises(Paused) as pause:
        agent.run("Go", run_id="r", deps=["Be kind."])

    with pytest.raises(CallbackError):
        agent.resume("r", deps=[])

    assert agent.journal.list_pending_calls() == list(pause.value.calls)
