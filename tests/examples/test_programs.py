"""Run each example program with scripted replies, and read what it prints."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from support.scripted import script_all_models
from support.server import Server, create_chunk, create_completion, create_stream_reply
from support.services import services

from ferrule.testing import call

EXAMPLES = Path(__file__).parents[2] / "examples"
REACT = (
    "Thought: I need the time.\nAction: get_current_time\nAction Input: {}",
    'Thought: Now the weather.\nAction: get_weather\nAction Input: {"location": "Nanjing"}',
    "Final Answer: It is raining.",
)


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    """Run an example in an empty directory, which must stay empty."""

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert not list(tmp_path.iterdir())
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    with services() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield run_example


@pytest.fixture
def run_scripted(run_example, monkeypatch):
    def run_scripted(name, replies, *arguments):
        script = script_all_models(monkeypatch, *replies)
        output = run_example(name, *arguments)
        assert not script.replies
        return output

    return run_scripted


def apply_docstring_exports(name, monkeypatch, url_variable, server):
    """Set the variables that an example's docstring exports, with its provider on loopback."""
    source = (EXAMPLES / name).read_text(encoding="utf-8")
    for variable, value in re.findall(r"export (\w+)=(\S+)", source):
        monkeypatch.setenv(variable, "test-key" if value == "..." else value)
    monkeypatch.setenv(url_variable, server.url)


def test_three_kinds_of_tool_are_answered_manually(run_scripted):
    calls = [
        call("multiply", a=12, b="34"),
        call("CountLetter", word="strawberry", letter="r"),
        call("weekday", day="2030-01-01"),
    ]

    def repeat_results(request):
        return " / ".join(message.content for message in request.messages[2:])

    invoice = call("Invoice", vendor="Acme", total="12.50")
    output = run_scripted("02_binding_tools.py", [calls, repeat_results, invoice])

    assert output.out.splitlines() == [
        "multiply({'a': 12, 'b': '34'}) -> 408",
        "CountLetter({'word': 'strawberry', 'letter': 'r'}) -> 3",
        "weekday({'day': '2030-01-01'}) -> Tuesday",
        "408 / 3 / Tuesday",
        "Invoice(vendor='Acme', total=12.5)",
    ]


def test_the_exchange_manually_survives_wrong_calls(run_scripted):
    calls = [call("times"), call("CountLetter"), call("weekday", day="soon")]

    output = run_scripted(
        "02_binding_tools.py", [calls, "Sorry.", call("Invoice", vendor="A", total=1)]
    )

    errors = re.findall(r"-> (\w+):", output.out)
    assert errors == ["KeyError", "ValidationError", "ArgumentError"]


def test_the_react_agent_traces_the_time_and_then_the_weather(run_scripted):
    output = run_scripted("03_react_agent.py", REACT)

    assert output.out == "It is raining.\n"
    steps = r"I need the time.*get_current_time.*timestamp_ms.*get_weather.*Jiangsu.*8\.4"
    assert re.search(steps, output.err, re.S)


def test_the_react_agent_reaches_siliconflow_as_its_docstring_says(run_example, monkeypatch):
    with Server(*map(create_completion, REACT)) as server:
        apply_docstring_exports("03_react_agent.py", monkeypatch, "SILICONFLOW_BASE_URL", server)
        output = run_example("03_react_agent.py")

    assert output.out == "It is raining.\n"
    assert server.requests[0].headers["Authorization"] == "Bearer test-key"
    assert "tools" not in server.requests[0].json


def test_the_json_agent_shows_each_guard(run_scripted):
    def format_action(name, value):
        return json.dumps({"action": name, "input": value})

    by_seven, by_zero = (format_action("divide", {"a": 1001, "b": b}) for b in (7, 0))
    replies = [
        by_seven,
        format_action("final", "143."),
        by_zero,
        format_action("final", "Undefined."),
        by_seven,
    ]

    output = run_scripted("04_json_agent.py", replies)

    success, raises, limit, unknown = re.split(r"\n(?=\S)", output.out)
    assert re.search(r"told: 143.0\n  Answer: 143\.$", success)
    assert re.search(r"told: divide failed: ZeroDivisionError.*\n  Answer: Undefined", raises)
    assert re.search(r"told: 143.0\n  Stopped: Run exceeded max_steps=1", limit)
    assert re.search(r"told: .*quotient.*divide.*told: 143.0\n  Answer: It is 143", unknown, re.S)


def test_native_calls_reach_dashscope_as_the_docstring_says(run_example, monkeypatch):
    calls = create_completion(
        calls=[("get_current_time", {}), ("get_weather", {"location": "成都"})]
    )
    answer = create_stream_reply(
        create_chunk({"content": "成都"}), create_chunk({"content": "有小雨。"}, "stop"), "[DONE]"
    )
    with Server(calls, answer) as server:
        apply_docstring_exports("05_native_calling.py", monkeypatch, "DASHSCOPE_BASE_URL", server)
        time, weather, answer_line = run_example("05_native_calling.py").out.splitlines()

    assert re.match(r"\[get_current_time\].*\d\d:\d\d:\d\d", time)
    assert re.match(r"\[get_weather\].*四川.*8\.4°C", weather)
    assert answer_line == "成都有小雨。"
    request = server.requests[0]
    assert request.headers["Authorization"] == "Bearer test-key"
    assert request.json["model"] == "qwen-plus"
    assert request.json["messages"][-1]["content"] == "现在几点？成都天气如何？"


@pytest.mark.parametrize(
    ("specialist", "tool_call", "expected"),
    [
        ("forecaster", call("get_weather", location="Hangzhou"), "8.4°C"),
        ("cashier", call("get_exchange_rate", from_currency="USD", to_currency="CNY"), "7.01"),
        ("mathematician", call("calculate", expression="123 * 456"), "56088"),
    ],
)
def test_the_front_desk_passes_on_what_a_specialist_finds(
    run_scripted, specialist, tool_call, expected
):
    def delegate_task(request):
        return call(specialist, task=request.messages[-1].content)

    def repeat_result(request):
        return request.messages[-1].content

    output = run_scripted(
        "06_front_desk.py",
        [delegate_task, tool_call, repeat_result, repeat_result],
        "Please",
        "help.",
    )

    answer, asked, _ = output.out.splitlines()
    assert expected in answer
    assert asked == f"Asked: {specialist}"
    assert re.search(rf"{specialist}.*Please help\..*{tool_call.name}", output.err, re.S)
