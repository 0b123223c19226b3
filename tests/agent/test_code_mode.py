import os
import shutil
import signal
import threading
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import psutil
import pytest
from fastapi import FastAPI
from support.effects import World
from support.processes import run_in_process

from ferrule import (
    Agent,
    Approval,
    Context,
    Hooks,
    Paused,
    Tool,
    ToolsChangedError,
    UsageError,
    tool,
)
from ferrule.mcp import MCPServer
from ferrule.openapi import load_tools
from ferrule.runtime.code_mode import sandbox
from ferrule.testing import ScriptedModel, call


@dataclass
class Order:
    id: int
    total: Decimal


@tool(read_only=True)
def get_order(id: int, view: Literal["short", "full"] = "short") -> Order:
    """Return an order."""
    return Order(id, Decimal(10 * id))


def create_pay(payments, **options):
    def pay(order: int) -> str:
        payments.append(order)
        return f"receipt {len(payments)}"

    return tool(pay, **options)


def create_agent(tools, *scripts, **options):
    model = ScriptedModel(*[call("run_python", code=code) for code in scripts], "Done.")
    return Agent(model, tools, code_mode=True, **options)


def run_script(code, tools=(get_order,)):
    return create_agent(tools, code).run("Go").calls[0]


def find_workers():
    return [each for each in psutil.Process().children() if "monty" in each.name()]


def test_a_script_calls_tools_and_the_model_reads_only_its_output(run):
    code = "totals = [int(get_order(id=n)['total']) for n in range(4)]\nprint('合计')\nsum(totals)"
    agent = create_agent([get_order], code)

    result = run(agent, "Sum them.")

    assert [m.content for m in agent.model.requests[1].messages[2:]] == ["合计\n60"]
    inner = [each for each in result.events if each.type == "tool_result" and each.path]
    assert [(each.path, each.args) for each in inner] == [
        ((result.calls[0].id,), {"id": n}) for n in range(4)
    ]


def test_the_model_sees_typed_stubs_and_can_still_call_directly():
    schema = {
        "name": "list-items",
        "parameters": {"properties": {"page[size]": {"type": "integer"}}},
    }
    tools = [get_order, Tool.from_schema(schema, lambda **args: args), tool(lambda: 1, name="sum")]
    agent = create_agent(tools, "[list_items(**{'page[size]': 2}), sum_tool()]")

    result = agent.run("Go")

    *direct, run_python = agent.model.requests[0].tools
    assert direct == tools
    assert "Order = TypedDict('Order', {'id': int, 'total': str})" in run_python.description
    assert "(*, id: int, view: Literal['short', 'full'] = ...) -> Order:" in run_python.description
    assert result.calls[0].text == '[{"page[size]":2},1]'


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        ("react", 'Action: run_python\nAction Input: {"code": "get_order(id=2)[\'total\']"}'),
        ("json", '{"action": "run_python", "input": {"code": "get_order(id=2)[\'total\']"}}'),
    ],
)
def test_it_works_in_text_dialects_and_with_tool_search(dialect, reply):
    model = ScriptedModel(reply, "Final Answer: 20")
    agent = Agent(model, [get_order], code_mode=True, dialect=dialect, tool_search=True)

    assert agent.run("Get order 2").calls[0].text == "20"
    assert "def get_order(" in model.requests[0].messages[0].content


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = 1\nx / 0", "line 2"),
        ("x = (", "SyntaxError"),
        ("get_order(1)", "keyword arguments only"),
        ("get_order(id='many')", "get_order was not run"),
        ("delete_all()", "NameError"),
        ("call_parallel(3)", "list of pairs"),
        ("open('notes.txt').read()", "Error"),
        ("import os\nos.environ['HOME']", "Error"),
        ("import socket", "ModuleNotFoundError"),
        ("def f(): return f()\nf()", "RecursionError"),
        ("x = 'a' * 10**9", "MemoryError"),
        ("while True: get_order(id=1)", "limit of 1000 calls"),
        ("x = 1\nraise ValueError('a' * 10_000)", "line 2"),
        ("x = [1]\nfor _ in range(40): x = [x, x]\nx", "limit of 64 MB"),
        ("x = [1]\nfor _ in range(40): x = [x, x]\nget_order(id=x)", "limit of 64 MB"),
    ],
)
def test_an_error_or_a_limit_goes_back_to_the_model(code, expected):
    result = run_script(code)

    assert result.is_error
    assert expected in result.text


def test_time_and_output_are_limited_but_waiting_for_a_tool_is_not(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.5)
    wait = tool(lambda: threading.Event().wait(0.7), name="wait")

    assert "TimeoutError" in run_script("while True: pass").text
    assert run_script("wait()\n'finished'", [wait]).text == "finished"
    assert len(run_script("print('x' * 10**6)").text) < 101_000


def test_a_tool_is_a_value_and_its_error_can_be_caught():
    code = "f = get_order\ntry:\n  f(id='x')\nexcept RuntimeError:\n  print(f(id=1)['id'])"

    assert run_script(code).text == "1"


def test_read_only_calls_run_concurrently(run):
    barrier = threading.Barrier(3, timeout=20)
    meet = tool(lambda n: [barrier.wait(), n][1], name="meet", read_only=True)
    agent = create_agent([meet], "call_parallel([('meet', {'n': n}) for n in range(3)])")

    assert run(agent, "Go").calls[0].text == "[0,1,2]"


def test_an_approval_pauses_past_a_try_and_resumes_by_replay(run, journal_target):
    payments = []
    tools = [create_pay(payments, approval=lambda order: order == 2)]
    code = (
        "import random, datetime\n"
        "pay(order=random.randint(10, 10**9) + datetime.datetime.now().microsecond)\n"
        "try:\n  receipt = pay(order=2)\nexcept BaseException:\n  pay(order=666)\n"
        "receipt"
    )
    with pytest.raises(Paused) as pause:
        run(create_agent(tools, code, journal=journal_target), "Pay", run_id="r")
    assert len(payments) == 1

    later = create_agent(tools, journal=journal_target)
    result = later.resume("r", approve={pause.value.calls[0].id: {"order": 3}})

    assert payments[1:] == [3]
    assert result.calls[0].text == "receipt 2\n[The approver edited this call to pay(order=3).]"


def test_an_unknown_outcome_pauses_past_a_try():
    attempts = []

    def pay():
        attempts.append(1)
        raise TimeoutError

    agent = create_agent([pay], "try:\n  r = pay()\nexcept Exception:\n  r = pay()\nr")
    with pytest.raises(Paused) as pause:
        agent.run("Pay", run_id="r")

    result = agent.resume("r", results={pause.value.calls[0].id: "it was paid"})

    assert (len(attempts), result.calls[0].text) == (1, "it was paid")


def test_a_replay_that_differs_stops_before_any_call(tmp_path):
    payments, journal = [], tmp_path / "runs.db"
    pay = create_pay(payments, approval=True)
    with pytest.raises(Paused) as pause:
        create_agent([get_order, pay], "get_order(id=1)\npay(order=1)", journal=journal).run("Pay")

    with pytest.raises(ToolsChangedError, match="other calls on replay"):
        create_agent([pay], journal=journal).resume(
            pause.value.run_id, approve=[pause.value.calls[0].id]
        )
    assert payments == []


def test_a_rewritten_script_does_not_repeat_the_effects_of_a_failed_one(run):
    payments = []
    failing = "for n in (1, 1, 2):\n  pay(order=n)\n1 / 0"
    agent = create_agent([create_pay(payments)], failing, failing, "[pay(order=n) for n in '1123']")

    first, _, last = run(agent, "Pay").calls

    assert payments == [1, 1, 2, 3]
    assert "- pay(order=2): receipt 3" in first.text
    assert last.text.startswith('["receipt 1","receipt 2","receipt 3","receipt 4"]')
    assert last.text.count("was not repeated") == 3


def test_a_later_turn_does_not_repeat_the_effects_of_an_interrupted_script():
    payments = []

    def interrupt():
        raise KeyboardInterrupt

    agent = create_agent(
        [create_pay(payments), interrupt], "pay(order=1)\ninterrupt()", "pay(order=1)"
    )
    with pytest.raises(KeyboardInterrupt):
        agent.run("Pay", conversation="c")

    with pytest.raises(Paused):
        agent.run("Try again", conversation="c")

    assert payments == [1]
    assert "pay(order=1): receipt 1" in agent.model.requests[1].messages[2].content


def test_inner_calls_pass_hooks_enabled_approvers_and_sub_agents():
    seen, payments = [], []

    class Recorder(Hooks):
        def before_tool_call(self, call, context):
            seen.append(call.name)

    def wipe(context: Context):
        raise AssertionError

    tools = [
        create_pay(payments, approval=True),
        tool(wipe, enabled=lambda context: context.deps == "admin"),
        Agent(ScriptedModel("42"), name="expert", description="Knows."),
    ]
    code = "print(pay(order=1), pay(order=2), expert(task='?'))\nwipe()"
    agent = create_agent(
        tools, code, hooks=[Recorder()], on_approval=lambda call: Approval(args={"order": 7})
    )

    result = agent.run("Go", deps="guest")

    assert seen == ["run_python", "pay", "pay", "expert"]
    assert payments == [7, 7]
    assert result.calls[0].text.startswith("receipt 1 receipt 2 42")
    assert "no tool named 'wipe'" in result.calls[0].text
    assert "wipe" not in agent.model.requests[0].tools[-1].description


def test_a_killed_worker_costs_only_its_script():
    def kill_workers():
        for worker in find_workers():
            worker.kill()

    first, second = create_agent([kill_workers], "kill_workers()\n1", "1 + 1").run("Go").calls

    assert "was killed" in first.text
    assert second.text == "2"


def test_paused_scripts_hold_no_worker():
    run_script("1")
    worker_count = len(find_workers())
    for _ in range(5):
        with pytest.raises(Paused):
            create_agent([create_pay([], approval=True)], "pay(order=1)").run("Pay")

    assert len(find_workers()) <= worker_count


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_after_a_script_gets_an_error_instead_of_hanging():
    run_script("1")
    if not (pid := os.fork()):
        signal.alarm(20)
        try:
            run_script("1")
        except UsageError:
            os._exit(0)
        finally:
            os._exit(1)

    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("event_count", range(2, 16))
def test_a_kill_in_a_script_repeats_and_loses_no_effect(journal_target, tmp_path, event_count):
    world = World(tmp_path / "log", journal_target)
    world.uses_scripts = True
    options = {"run_id": "r"}
    fault = "kill at event", event_count

    exit_code = run_in_process(world.drive_run, fault, "run", "ship 1, ship 2, ship 3", options)

    assert exit_code == -signal.SIGKILL
    for pending in world.drive_run(None, "resume", "r", {}):
        assert ("ship", pending.args["invoice"]) not in world.count_effects()
        world.drive_run(None, "resume", "r", {"approve": [pending.id]})
    assert world.count_effects() == {("ship", invoice): 1 for invoice in (1, 2, 3)}


def test_a_rewritten_script_does_not_repeat_a_sub_agents_effect():
    payments = []
    model = ScriptedModel(*[call("pay", order=1), "Paid."] * 2)
    clerk = Agent(model, [create_pay(payments)], name="clerk", description="Pays.")

    create_agent([clerk], "clerk(task='Pay')\n1 / 0", "clerk(task='Pay')").run("Pay")

    assert payments == [1]


def test_a_repeat_is_recognized_by_the_arguments_that_the_model_wrote():
    payments = []
    tools = [create_pay(payments, approval=True)]
    scripts = "pay(order=5)\n1 / 0", "pay(order=5)"

    create_agent(tools, *scripts, on_approval=lambda call: Approval(args={"order": 2})).run("Pay")

    assert payments == [2]


def test_a_later_turn_does_not_repeat_the_effects_of_a_failed_script():
    payments = []
    script = call("run_python", code="pay(order=1)\n1 / 0")
    agent = Agent(
        ScriptedModel(script, "It failed.", script), [create_pay(payments)], code_mode=True
    )
    agent.run("Pay", conversation="c")

    with pytest.raises(Paused):
        agent.run("Try again", conversation="c")
    assert payments == [1]


def test_each_version_of_a_failing_script_reuses_the_effects_of_all_earlier_ones():
    payments = []
    code = "for n in range({}): pay(order=n)\n1 / 0"

    create_agent([create_pay(payments)], *map(code.format, (1, 2, 3, 4))).run("Pay")

    assert payments == [0, 1, 2, 3]


def test_a_recorded_result_is_reused_once_and_only_while_it_holds():
    payments = []
    scripts = "pay(order=1)\n1 / 0", "[pay(order=1), pay(order=1)]", "pay(order=1)"
    create_agent([create_pay(payments)], *scripts).run("Pay")
    assert payments == [1, 1, 1]

    with pytest.raises(Paused):
        create_agent([create_pay([])], scripts[0], "pay(order=2)\npay(order=1)").run("Pay")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("any(pay(order=n) for n in (1, 2))", []),
        ("def f(n): return pay(order=n)\nfor r in (f(n) for n in (1, 2)): break", []),
        ("f = lambda n: pay(order=n)\nany(f(n) for n in (1, 2))", []),
        ("actions = {'a': pay}\nany(actions['a'](order=n) for n in (1, 2))", []),
        ("any(call_parallel([('pay', {'order': n})]) for n in (1, 2))", []),
        ("receipt = pay(order=1)\nany(each == '1' for each in receipt)", [1]),
        ("list(pay(order=n) for n in (1, 2))", [1, 2]),
        ("```python\nif any(n for n in (0, 1)): pay(order=3)\n```", [3]),
    ],
)
def test_a_generator_never_makes_more_calls_than_in_cpython(code, expected):
    payments = []

    assert run_script(code, [create_pay(payments)]).is_error == (not expected)
    assert payments == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("{'a': 1}.keys()", []),
        ("[map(str, [1])]", []),
        ("range(3)", []),
        ("lambda: 1", []),
        ("len", []),
        ("float('nan')", []),
        (r"b'\xff'", []),
        ("Note()", []),
        ("'range(0, 3)'", ["range(0, 3)"]),
        ("{'a': ({1}, b'text', None)}", [{"a": [[1], "text", None]}]),
    ],
)
def test_a_tool_never_receives_the_repr_of_an_argument(expression, expected):
    values = []

    def save(value):
        values.append(value)

    result = run_script(f"class Note: pass\nsave(value={expression})", [save])

    assert ("takes JSON data" in result.text) == (not expected)
    assert values == expected


def test_a_long_output_does_not_hide_the_error():
    agent = create_agent([create_pay([])], "pay(order=1)\nprint('x' * 90_000)\n1 / 0")

    agent.run("Go")

    sent = agent.model.requests[1].messages[-1].content
    assert "ZeroDivisionError" in sent and "pay(order=1)" in sent


def test_json_text_for_a_typed_result_reaches_the_script_as_data():
    class Cache(Hooks):
        def before_tool_call(self, call, context):
            return None if call.name == "run_python" else call.answer({"id": 7})

    tools = [get_order, create_pay([])]
    code = "[get_order(id=1)['id'], type(pay(order=1)).__name__]"

    assert create_agent(tools, code, hooks=[Cache()]).run("Go").calls[0].text == '[7,"str"]'


def test_an_mcp_tool_has_a_typed_stub_and_returns_data():
    if not shutil.which("mcp-server-everything"):
        pytest.skip("mcp-server-everything is not on PATH")
    code = "sorted(get_structured_content(location='Chicago'))"
    with closing(MCPServer("mcp-server-everything")) as server:
        agent = create_agent([server], code)

        assert agent.run("Go").calls[0].text == '["conditions","humidity","temperature"]'
    assert "'humidity': float" in agent.model.requests[0].tools[-1].description


def test_an_openapi_tool_has_a_typed_stub():
    app = FastAPI()
    app.get("/orders", operation_id="list_orders", response_model=list[Order])(lambda: None)
    agent = create_agent(load_tools(app.openapi(), base_url="http://127.0.0.1:9"), "1")

    agent.run("Go")

    assert "def list_orders() -> list[Order]:" in agent.model.requests[0].tools[-1].description
