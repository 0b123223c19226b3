"""What observers, streams and web frameworks receive."""

import json
import pickle
import sys
import threading
import time
from decimal import Decimal

import msgspec
import pytest
from fastapi import FastAPI
from fastapi.encoders import jsonable_encoder
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from ferrule import Agent, FerruleError, File, Image, Message, Paused, Result, tool
from ferrule.testing import ScriptedModel, call


class Report(BaseModel):
    title: str
    lines: list[str]


def get_partial_outputs(reply, output_type=Report):
    events = Agent(ScriptedModel(reply), output_type=output_type).stream("Go")
    return [event.output for event in events if event.type == "partial_output"]


def test_an_event_encodes_with_its_own_type():
    events = []
    model = ScriptedModel(["Looking.", call("look")], "Done.")
    streamed = list(
        Agent(model, [tool(lambda: 1, name="look")], on_event=events.append).stream("Go")
    )

    assert len({event.type for event in events}) == 8
    for event in events + streamed:
        assert json.loads(msgspec.json.encode(event))["type"] == event.type
    assert [jsonable_encoder(event)["type"] for event in streamed] == [e.type for e in streamed]


def test_results_and_messages_pass_through_fastapi_and_back():
    value = [Image(b"\x89PNG\xff"), File(b"%PDF\xff"), object()]
    agent = Agent(
        ScriptedModel(call("scan"), "Done.", "Again."), [tool(lambda: value, name="scan")]
    )
    result, app = agent.run("Scan"), FastAPI()

    @app.get("/typed")
    def get_typed() -> Result:
        return result

    @app.get("/messages")
    def get_messages() -> list[Message]:
        return result.messages

    app.get("/plain")(lambda: result)
    client = TestClient(app)

    body = client.get("/plain").json()
    assert body == client.get("/typed").json()
    assert body["messages"] == client.get("/messages").json()
    assert (body["output"], body["calls"][0]["name"]) == ("Done.", "scan")
    restored = agent.run("Again", history=body["messages"]).messages[2]
    assert (restored.images, restored.files) == ((value[0],), (value[1],))


def test_nothing_that_the_run_hands_out_can_change_its_arguments(run):
    received = []

    def mutate(event):
        calls = [event, *getattr(event, "pending", ())]
        for message in getattr(event, "messages", [getattr(event, "message", None)]):
            calls += message.tool_calls if message else []
        for each in calls:
            if isinstance(getattr(each, "args", None), dict):
                each.args["items"].append("planted")

    @tool(approval=lambda items: items.append("planted") or True)
    def order(items: list[str]):
        received.append(items.copy())
        items.append("planted")

    model = ScriptedModel(call("order", items=["tea"]), "Done.")
    agent = Agent(model, [order], on_event=mutate)
    with pytest.raises(Paused) as pause:
        run(agent, "Order", run_id="r")
    mutate(pause.value)
    mutate(pause.value.calls[0])

    for event in agent.stream_resume("r", approve=[pause.value.calls[0].id]):
        mutate(event)

    assert received == [["tea"]]
    assert "planted" not in repr([model.requests[1].messages, agent.journal.load_events("r")])


def test_an_observer_that_raises_is_logged(run, caplog):
    result = run(Agent(ScriptedModel("Hello."), on_event=lambda event: 1 / 0), "Hi")

    assert result.output == "Hello."
    assert "ZeroDivisionError" in caplog.text


def test_every_error_that_ends_a_run_has_its_id_and_usage(run):
    model = ScriptedModel(call("look"), KeyError("unexpected"))

    with pytest.raises(FerruleError, match="KeyError") as caught:
        run(Agent(model, [tool(lambda: 1, name="look")]), "Go", run_id="r")

    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.run_id, error.usage.output_tokens, len(error.messages)) == ("r", 11, 3)


@pytest.mark.parametrize("read_only", [False, True])
def test_sys_exit_is_the_tools_error(run, read_only):
    async def exit_async():
        sys.exit(3)

    tools = [tool(exit_async, read_only=read_only), tool(lambda: sys.exit(3), name="exit")]

    result = run(Agent(ScriptedModel([call("exit_async"), call("exit")], "Done."), tools), "Go")

    assert ["SystemExit: 3" in each.text for each in result.calls] == [True, True]


def test_a_step_of_the_wall_clock_causes_no_timeout(run, monkeypatch):
    stepped, get_time = threading.Event(), time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + 3600 * stepped.is_set())
    tools = [
        tool(lambda: stepped.set(), name="step", read_only=True),
        tool(
            lambda: stepped.wait(20) and time.sleep(0.05), name="wait", read_only=True, timeout=30
        ),
    ]

    result = run(Agent(ScriptedModel([call("step"), call("wait")], "Done."), tools), "Go")

    assert not result.calls[1].is_error and result.calls[1].seconds < 30


@given(st.text(), st.lists(st.text(), max_size=5), st.booleans())
def test_partial_outputs_grow_to_the_whole_value(title, lines, is_text):
    value = {"title": title, "lines": lines}
    text = json.dumps(value)
    chunks = [text[start : start + 5] for start in range(0, len(text), 5)]

    outputs = get_partial_outputs(chunks if is_text else call("Report", **value))

    assert outputs[-1] == value
    assert all(title.startswith(output.get("title", "")) for output in outputs)


@pytest.mark.parametrize(
    ("dialect", "template"),
    [
        ("react", "Thought: I can write it.\nAction: Report\nAction Input: %s\n"),
        ("json", '{"action": "Report", "input": %s}'),
        ("native", '<tool_call>{"name": "Report", "arguments": %s}</tool_call>'),
    ],
)
def test_partial_outputs_grow_while_a_call_streams_as_text(dialect, template):
    value = {"title": "Quarterly sales", "lines": ["north", "south"]}
    model = ScriptedModel(list(template % json.dumps(value)), dialect=dialect)

    events = Agent(model, output_type=Report).stream("Go")

    outputs = [event.output for event in events if event.type == "partial_output"]
    assert {"title": "Quarterly"} in outputs
    assert outputs[-1] == value


def test_partial_outputs_take_linear_space_and_unwrap_a_plain_type():
    numbers = list(range(20_000))

    outputs = get_partial_outputs(call("final_answer", value=numbers), list[int])

    assert outputs[-1] == numbers
    assert len(outputs) > 100 and sum(map(len, outputs)) < 50 * len(numbers)


def test_a_decimal_output_keeps_its_digits_in_fastapi():
    get_total = tool(lambda: [Decimal("99999999999999.99")], name="get_total", return_direct=True)
    agent = Agent(ScriptedModel(call("get_total")), [get_total])

    result = agent.run("Go", run_id="r")

    assert jsonable_encoder(result)["output"] == ["99999999999999.99"]
    assert result == agent.resume("r")
