import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from ferrule import (
    Agent,
    AuthenticationError,
    Context,
    Image,
    Model,
    NetworkError,
    Paused,
    RateLimitError,
    RepeatedCallError,
    ReplyError,
    StepLimitError,
    ToolCall,
    ToolsUnsupportedError,
    UsageError,
    tool,
)
from ferrule.providers.backend import RawResponse
from ferrule.testing import ScriptedModel, ScriptError, call, wait_for

BROKEN = NetworkError("the reply broke off", retryable=True, retry_after=0.001)


def add(a: int, b: int) -> int:
    return a + b


class Invoice(BaseModel):
    total: int


def test_a_call_runs_and_its_result_reaches_the_model(run):
    model = ScriptedModel(call("add", a=3, b="4"), "七")

    result = run(Agent(model, [add], instructions="Be brief."), "3+4?")

    assert result.output == "七"
    assert [(c.name, c.args, c.result) for c in result.calls] == [("add", {"a": 3, "b": "4"}, 7)]
    assert [m.content for m in model.requests[1].messages] == ["Be brief.", "3+4?", "", "7"]
    assert [m.role for m in result.messages] == ["user", "assistant", "tool", "assistant"]
    assert result.usage == result.messages[1].usage + result.messages[3].usage


def test_a_stream_gives_only_the_public_events_in_order():
    model = ScriptedModel(["Half", BROKEN], ["Adding.", call("add", a=1, b=2)], ["Thr", "ee."])

    types = [event.type for event in Agent(model, [add]).stream("1+2?")]

    assert " ".join(types) == "text retry text tool_call tool_result text text done"


def test_history_continues_without_repeating_instructions_or_ids(run):
    again = ToolCall("add", {"a": 1, "b": 1}, "call_0")
    model = ScriptedModel(again, "Two.", again, "Two again.")
    agent = Agent(model, [add], instructions="Be brief.")

    second = run(agent, "Again?", history=run(agent, "1+1?").messages)

    assert [m.role for m in model.requests[-1].messages].count("system") == 1
    assert len({m.tool_call_id for m in second.messages if m.role == "tool"}) == 2


def test_errors_unknown_tools_and_bad_arguments_go_back_to_the_model(run):
    divide = tool(lambda: 1 / 0, name="divide")
    model = ScriptedModel([call("divide"), call("nothing"), call("add", a=1)], "Sorry.")

    result = run(Agent(model, [add, divide]), "Go")

    raised, unknown, refused = (message.content for message in result.messages[2:5])
    assert "ZeroDivisionError" in raised
    assert "add, divide" in unknown
    assert "add(a: integer, b: integer)" in refused
    assert [call.name for call in result.calls] == ["divide"]


def test_the_step_limit_carries_a_history_that_can_continue(run):
    model = ScriptedModel(*[call("add", a=n, b=n) for n in range(3)])

    with pytest.raises(StepLimitError) as caught:
        run(Agent(model, [add], max_steps=3), "Go")

    assert [m.content for m in caught.value.messages if m.role == "tool"] == ["0", "2", "4"]


def test_a_repeated_failing_call_is_told_so_then_stopped(run):
    model = ScriptedModel(*[call("add", a="x")] * 10)

    with pytest.raises(RepeatedCallError):
        run(Agent(model, [add]), "Go")

    assert "Do not repeat" not in model.requests[1].messages[-1].content
    assert "Do not repeat" in model.requests[2].messages[-1].content
    assert len(model.requests) == 4


@pytest.mark.parametrize(
    "replies",
    [["", " ", "\n"], [RawResponse("The answer is", finish="length")]],
    ids=["empty", "cut"],
)
def test_an_empty_or_half_answer_is_an_error(run, replies):
    with pytest.raises(ReplyError):
        run(Agent(ScriptedModel(*replies)), "Go")


@pytest.mark.parametrize(
    ("error", "requests"),
    [
        (BROKEN, 3),
        (AuthenticationError("bad key"), 1),
        (RateLimitError("come back tomorrow", retryable=True, retry_after=86400), 1),
    ],
)
def test_only_transient_failures_are_retried(run, error, requests):
    model = ScriptedModel(*[error] * 5)

    with pytest.raises(type(error)):
        run(Agent(model), "Go")

    assert len(model.requests) == requests


def test_a_failed_run_resumes_without_repeating_its_effect():
    sent = []
    model = ScriptedModel(call("send"), AuthenticationError("bad key"), "Sent.")
    agent = Agent(model, [tool(lambda: sent.append(1), name="send")])
    with pytest.raises(AuthenticationError) as caught:
        agent.run("Send")

    assert agent.resume(caught.value.run_id).output == "Sent."
    assert sent == [1]


def test_auto_switches_to_a_text_dialect_and_remembers(run):
    action = 'Action: add\nAction Input: {"a": 1, "b": 2}'
    model = ScriptedModel(ToolsUnsupportedError("no tools"), action, *["Final Answer: 3"] * 2)
    agent = Agent(model, [add])

    first, second = run(agent, "1+2?"), run(agent, "Again?")

    assert (first.calls[0].result, first.output, second.output) == (3, "3", "3")
    assert [bool(request.tools) for request in model.requests] == [True, False, False, False]
    assert any("switched to react" in e.text for e in first.events if e.type == "note")


def test_native_does_not_switch():
    with pytest.raises(ToolsUnsupportedError):
        Agent(ScriptedModel(ToolsUnsupportedError("no tools")), [add], dialect="native").run("Go")


def test_a_read_only_tool_starts_before_the_reply_ends_and_once_across_a_retry(run):
    started, runs = threading.Event(), []

    @tool(read_only=True)
    def stock(item: str):
        runs.append(item)
        started.set()
        return 7

    asking = [call("stock", item="washer"), wait_for(started)]
    result = run(Agent(ScriptedModel([*asking, BROKEN], asking, "Seven."), [stock]), "How many?")

    assert (runs, result.calls[0].result) == (["washer"], 7)


def test_an_early_result_is_not_given_to_other_arguments(run):
    double = tool(lambda n: 2 * n, name="double", read_only=True)
    model = ScriptedModel([call("double", n=1), BROKEN], call("double", n=5), "Ten.")

    assert [call.result for call in run(Agent(model, [double]), "Go").calls] == [10]


def test_an_effect_does_not_start_from_a_broken_reply(run):
    sent = []
    model = ScriptedModel([call("send"), BROKEN], "Never mind.")

    run(Agent(model, [tool(lambda: sent.append(1), name="send")]), "Go")

    assert sent == []


@pytest.mark.parametrize("is_async", [False, True])
def test_read_only_calls_run_concurrently(run, is_async):
    barrier = asyncio.Barrier(3) if is_async else threading.Barrier(3, timeout=5)

    async def wait_async():
        return await barrier.wait()

    wait_at_barrier = tool(
        wait_async if is_async else lambda: barrier.wait(), name="wait_at_barrier", read_only=True
    )

    result = run(
        Agent(ScriptedModel([call("wait_at_barrier")] * 3, "Done."), [wait_at_barrier]), "Go"
    )

    assert sorted(call.result for call in result.calls) == [0, 1, 2]


def test_effects_run_on_the_callers_thread():
    async def get_thread_id():
        return threading.get_ident()

    tools = [tool(lambda: threading.get_ident(), name="now"), get_thread_id]
    result = Agent(ScriptedModel([call("now"), call("get_thread_id")], "Done."), tools).run("Go")

    assert [call.result for call in result.calls] == [threading.get_ident()] * 2


def test_async_tools_of_a_run_share_one_event_loop(run):
    async def get_loop_id():
        return id(asyncio.get_running_loop())

    tools = [
        tool(get_loop_id, name="read", read_only=True),
        tool(get_loop_id, name="write"),
        tool(lambda: get_loop_id(), name="wrapped", read_only=True),
    ]
    calls = [call(name) for name in ("read", "wrapped", "write", "read", "write", "wrapped")]

    result = run(Agent(ScriptedModel(calls, "Done."), tools), "Go")

    assert len({call.result for call in result.calls}) == 1
    assert isinstance(result.calls[0].result, int)


def test_run_works_inside_a_running_event_loop():
    async def fetch():
        await asyncio.sleep(0)
        return "page"

    async def notebook_cell():
        return Agent(ScriptedModel(call("fetch"), "Done."), [fetch]).run("Go")

    assert asyncio.run(notebook_cell()).calls[0].result == "page"


@pytest.mark.parametrize("option", ["read_only", "idempotent"])
def test_a_safe_tool_that_times_out_is_cancelled_and_the_model_is_told(run, option):
    cancelled = threading.Event()

    async def sleep_past_timeout():
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.set()

    model = ScriptedModel(call("sleep_past_timeout"), "Too slow.")

    result = run(Agent(model, [tool(sleep_past_timeout, timeout=0.1, **{option: True})]), "Go")

    assert "timed out" in result.messages[2].content
    assert cancelled.is_set()


def test_a_tools_own_timeout_error_is_an_ordinary_failure(run):
    async def fetch():
        raise TimeoutError("upstream")

    result = run(Agent(ScriptedModel(call("fetch"), "Down."), [tool(fetch, timeout=30)]), "Go")

    assert "TimeoutError: upstream" in result.messages[2].content


def test_tools_see_deps_and_context_variables(run):
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")

    @tool(read_only=True)
    def who(context: Context[str]):
        return [context.deps, context.run_id, tenant.get()]

    model = ScriptedModel([call("who"), call("who")], "Done.")

    result = run(Agent(model, [who]), "Go", deps="db", run_id="r")

    assert [call.result for call in result.calls] == [["db", "r", "acme"]] * 2


def test_an_image_result_reaches_the_model():
    picture = Image(b"\x89PNG")
    model = ScriptedModel(call("snap"), "A cat.")

    Agent(model, [tool(lambda: picture, name="snap")]).run("Look")

    assert model.requests[1].messages[-1].images == (picture,)


def test_run_streams_only_where_that_helps():
    model = ScriptedModel("One.", "Two.")

    Agent(model, [add]).run("Go")
    Agent(model, [tool(add, read_only=True)]).run("Go")

    assert [request.stream for request in model.requests] == [False, True]


@pytest.mark.parametrize(
    ("output_type", "replies", "output"),
    [
        (Invoice, [call("Invoice", total="7")], Invoice(total=7)),
        (Invoice, ['```json\n{"total": 7}\n```'], Invoice(total=7)),
        (Invoice, ["Seven.", call("Invoice", total=7.5), '{"total": 7}'], Invoice(total=7)),
        (
            Invoice,
            [[call("add", a=3, b=4), call("Invoice", total=9)], call("Invoice", total=7)],
            Invoice(total=7),
        ),
        (list[int], ["[1, 2]"], [1, 2]),
        (int, [call("final_answer", value=0)], 0),
        (Literal["yes", "no"], ["no"], "no"),
    ],
)
def test_output_type(run, output_type, replies, output):
    model = ScriptedModel(*replies)

    result = run(Agent(model, [add], output_type=output_type), "Go")

    assert result.output == output
    assert {call.name for call in result.calls} <= {"add"}
    model.assert_finished()


def test_output_that_never_fits_is_an_error():
    model = ScriptedModel(*[call("Invoice", total=word) for word in "abc"])

    with pytest.raises(ReplyError, match="total"):
        Agent(model, output_type=Invoice).run("Go")


def test_one_agent_serves_many_threads_and_tasks():
    def create_response(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("add", a=int(last.content), b=1)

    agent = Agent(ScriptedModel(*[create_response] * 400), [tool(add, read_only=True)])
    questions = [str(n) for n in range(100)]

    async def run_all():
        return await asyncio.gather(*map(agent.arun, questions))

    with ThreadPoolExecutor(16) as pool:
        results = [*pool.map(agent.run, questions), *asyncio.run(run_all())]

    assert [int(result.output) for result in results] == [*range(1, 101)] * 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Agent(ScriptedModel(), dialect="xml"),
        lambda: Agent(ScriptedModel(), max_steps=0),
        lambda: Agent(ScriptedModel(), [add, add]),
        lambda: Agent("qwen-plus"),
        lambda: Agent(ScriptedModel().bind_tools([add])),
        lambda: Model(model="ollama:qwen3"),
        lambda: Model("ollama:qwen3", temprature=0),
        lambda: Model("ollama:qwen3", openai_api_key="sk-secret"),
        lambda: Agent(ScriptedModel()).run("  "),
        lambda: Agent(ScriptedModel()).run(None),
        lambda: Agent(ScriptedModel()).run("\udcff"),
        lambda: Agent(ScriptedModel()).run([{"role": "robot", "content": "Hi"}]),
        lambda: Agent(ScriptedModel()).run("Hi", history=[{"role": "tool", "content": "7"}]),
    ],
)
def test_mistakes_are_usage_errors(mistake):
    with pytest.raises(UsageError):
        mistake()


def test_a_script_that_runs_out_or_is_left_over_says_so():
    with pytest.raises(ScriptError, match="request 1 has no scripted reply"):
        Agent(ScriptedModel()).run("Hi")
    with pytest.raises(ScriptError, match="not used"):
        ScriptedModel("Hello.").assert_finished()


KINDS = st.sampled_from(["read", "write", "guarded", "unknown"])
IDS = st.sampled_from(["", "call_0", "call_1", "call00001", "a/b", "call_0~1"])
STEPS = st.lists(
    st.tuples(st.lists(st.tuples(KINDS, IDS), min_size=1, max_size=5), st.booleans()), max_size=5
)


@given(STEPS, st.booleans())
def test_any_script_runs_each_effect_once_in_order_with_a_paired_history(steps, use_async):
    effects, script, asked = [], [], []
    tools = [
        tool(lambda n: len(effects), name="read", read_only=True),
        tool(lambda n: effects.append(n), name="write"),
        tool(lambda n: effects.append(n), name="guarded", approval=True),
    ]
    for kinds, breaks_once in steps:
        calls = [ToolCall(kind, {"n": len(asked) + n}, id) for n, (kind, id) in enumerate(kinds)]
        asked += calls
        script += [[*calls, BROKEN], calls] if breaks_once else [calls]
    agent = Agent(ScriptedModel(*script, "Done."), tools)
    approved, result = [], None
    while result is None:
        try:
            if not approved:
                result = agent.run("Go", run_id="r")
            elif use_async:
                result = asyncio.run(agent.aresume("r", approve=approved))
            else:
                result = agent.resume("r", approve=approved)
        except Paused as pause:
            approved.append(pause.calls[-1].id)

    expected = [c.args["n"] for c in asked if c.name in ("write", "guarded")]
    assert effects == expected
    for read in (each for each in result.calls if each.name == "read"):
        assert read.result == sum(n < read.args["n"] for n in expected)
    ids = [call.id for message in result.messages for call in message.tool_calls]
    assert ids == [m.tool_call_id for m in result.messages if m.role == "tool"]
    assert len(set(ids)) == len(asked)
