"""Disconnects and concurrent requests, over loopback sockets."""

import asyncio

import httpx
import pytest
from support.web_agent import get_path, read_lines
from support.web_client import create_body, get_text, parse_events, serve_app, wait_until

from ferrule import Agent, tool
from ferrule.testing import ScriptedModel, call
from ferrule.web import create_app, execution, response


def read_until(lines, text):
    assert any(text in line for line in lines)


def get_status(agent):
    return agent.journal.list_runs()[0].status


def test_disconnect_cancels_the_model_request(agent):
    with serve_app(create_app(agent)) as url:
        with httpx.stream("POST", f"{url}/ag-ui", json=create_body("hang"), timeout=60) as stream:
            read_until(stream.iter_lines(), "Once upon")
        wait_until(lambda: read_lines("model") == ["cancelled"])
    assert get_status(agent) == "cancelled"


def test_disconnect_records_a_running_sync_effect_and_starts_no_other(agent, monkeypatch):
    stops, request_stop = [], execution.Execution.request_stop
    monkeypatch.setattr(
        execution.Execution, "request_stop", lambda self: stops.append(request_stop(self))
    )
    body = create_body("ship")
    with serve_app(create_app(agent)) as url:
        with httpx.stream("POST", f"{url}/ag-ui", json=body, timeout=60):
            wait_until(lambda: read_lines("ledger"))
        wait_until(lambda: stops)
        get_path("gate").touch()
        wait_until(lambda: get_status(agent) == "cancelled")
        assert "shipped 7" in [each.content for each in agent.journal.get_messages("thread")]
        assert read_lines("ledger") == ["shipping 7"]
        events = parse_events(httpx.post(f"{url}/ag-ui", json=body, timeout=60))
    assert get_text(events) == "Received: shipped 8"
    assert read_lines("ledger") == ["shipping 7", "shipping 8"]


@pytest.mark.parametrize("later_calls", [[], [call("ship")]])
def test_disconnect_cancels_a_read_only_tool(later_calls):
    states = []

    @tool(read_only=True)
    async def count_stock(item: str):
        states.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            states.append("cancelled")

    model = ScriptedModel([call("count_stock", item="tea"), *later_calls])
    ship = tool(lambda: states.append("shipped"), name="ship")
    with serve_app(create_app(Agent(model, [count_stock, ship]))) as url:
        with httpx.stream("POST", f"{url}/ag-ui", json=create_body("stock"), timeout=60):
            wait_until(lambda: states)
        wait_until(lambda: states == ["started", "cancelled"])


def test_call_that_is_approved_after_a_disconnect_does_not_start(monkeypatch):
    states, request_stop = [], execution.Execution.request_stop
    monkeypatch.setattr(
        execution.Execution, "request_stop", lambda self: states.append(request_stop(self))
    )

    def approve_after_stop(pending):
        states.append("waiting")
        return wait_until(lambda: None in states)

    ship = tool(lambda: states.append("shipped"), name="ship", approval=True)
    agent = Agent(ScriptedModel(call("ship")), [ship], on_approval=approve_after_stop)
    with serve_app(create_app(agent)) as url:
        with httpx.stream("POST", f"{url}/ag-ui", json=create_body("ship"), timeout=60):
            wait_until(lambda: states)
        wait_until(lambda: get_status(agent) == "cancelled")
    assert "shipped" not in states


@pytest.mark.parametrize("iteration_count", range(0, 60, 5))
def test_disconnect_at_any_moment_leaves_no_unknown_outcome(agent, iteration_count):
    """The disconnect arrives some event loop iterations after the call is announced."""
    get_path("gate").touch()

    async def call_app():
        is_announced = asyncio.Event()
        request = httpx.Request("POST", "http://test/ag-ui", json=create_body("ship"))
        messages = [{"type": "http.request", "body": request.read()}]

        async def receive():
            if messages:
                return messages.pop()
            await is_announced.wait()
            for _ in range(iteration_count**2 // 10):
                await asyncio.sleep(0)
            return {"type": "http.disconnect"}

        async def send(message):
            if b"TOOL_CALL_START" in message.get("body", b""):
                is_announced.set()

        scope = {"type": "http", "method": "POST", "path": "/ag-ui", "client": ("127.0.0.1", 1)}
        await create_app(agent)(scope | {"headers": [(b"host", b"localhost")]}, receive, send)

    asyncio.run(call_app())
    events = agent.journal.load_events(agent.journal.list_runs()[0].id)
    counts = [sum(each.type == name for each in events) for name in ("call_started", "tool_result")]
    assert counts == [len(read_lines("ledger"))] * 2


def test_idle_stream_has_heartbeats_and_blocks_a_second_turn(agent, monkeypatch):
    monkeypatch.setattr(response, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(execution, "BUSY_RETRY_DELAYS", (0,))
    with serve_app(create_app(agent)) as url, httpx.Client(base_url=url, timeout=60) as client:
        with client.stream("POST", "/ag-ui", json=create_body("hang")) as stream:
            lines = stream.iter_lines()
            read_until(lines, ": heartbeat")
            assert client.post("/ag-ui", json=create_body("hello")).status_code == 409
            assert client.delete("/api/conversations/thread").status_code == 409
            assert client.get("/api/conversations/thread").json()["isRunning"]
        wait_until(lambda: not client.get("/api/conversations/thread").json()["isRunning"])
