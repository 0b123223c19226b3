import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types

from ferrule import Agent, File, Paused
from ferrule.mcp import MCPServer
from ferrule.testing import ScriptedModel, call

ARGUMENTS = ["-m", "ferrule", "mcp", str(Path(__file__).with_name("served_tools.py"))]
APPROVAL = types.ElicitResult(action="accept", content={"approve": True})


def run_client(use_client, **options):
    async def main():
        server = StdioServerParameters(command=sys.executable, args=ARGUMENTS)
        async with Client(server, **options) as client:
            await use_client(client)

    asyncio.run(main())


async def call_for_text(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    return ("error: " if result.is_error else "") + result.content[0].text


def test_the_sdk_client_lists_and_calls_tools(caplog):
    async def use_client(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["add"].description == "计算两个整数的和。"
        assert [name for name in tools if tools[name].annotations.read_only_hint] == ["add"]
        assert await call_for_text(client, "add", a=3, b="4") == "7"
        assert (await call_for_text(client, "add", a=3)).startswith("error: add was not run")
        assert (await call_for_text(client, "nope")).startswith("error: There is no tool")
        assert (
            await call_for_text(client, "draw", fail=True)
            == "error: draw failed: OSError: out of ink"
        )
        assert (await client.call_tool("draw")).content[1].mime_type == "image/png"
        assert "may have taken effect" in await call_for_text(client, "hang")
        assert await call_for_text(client, "fail_once") == "2"
        assert "cannot ask" in await call_for_text(client, "pay", amount=100)
        assert await call_for_text(client, "pay", amount=1) == "1"

    run_client(use_client)
    assert "Failed to parse" not in caplog.text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_only_a_call_that_the_user_approves_runs(mode):
    responses = [
        types.ElicitResult(action="decline"),
        types.ElicitResult(action="cancel"),
        types.ElicitResult(action="accept", content={"approve": False}),
        APPROVAL,
    ]

    async def handle_elicitation(context, params):
        assert params.message == 'Run pay with {"amount": 100}?'
        return responses.pop(0)

    async def use_client(client):
        for _ in range(3):
            assert "was not given" in await call_for_text(client, "pay", amount=100)
        assert await call_for_text(client, "pay", amount=100) == "100"

    run_client(use_client, mode=mode, elicitation_callback=handle_elicitation)


def test_an_approval_is_valid_for_one_call_with_the_arguments_shown():
    async def handle_elicitation(context, params):
        return APPROVAL

    async def use_client(client):
        async def pay(amount, state=None):
            fields = {"input_responses": {"approval": APPROVAL}, "request_state": state}
            return await client.session.call_tool(
                "pay", {"amount": amount}, allow_input_required=True, **fields
            )

        assert (await pay(999, (await pay(20)).request_state)).is_error
        state = (await pay(20)).request_state
        assert (await pay(20, state)).content[0].text == "20"
        assert (await pay(20, state)).is_error

    run_client(use_client, elicitation_callback=handle_elicitation)


def test_a_disabled_tool_is_neither_listed_nor_callable():
    async def use_client(client):
        assert "void_payments" not in [tool.name for tool in (await client.list_tools()).tools]
        assert (await call_for_text(client, "void_payments")).startswith("error: There is no tool")
        assert "void_payments" not in await call_for_text(client, "unknown")

    run_client(use_client)


def test_ctrl_c_stops_the_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *ARGUMENTS], **pipes, bufsize=0) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert server.stdout.readline().startswith(b'{"jsonrpc"')
        server.send_signal(signal.SIGINT)
        assert server.wait(20) != 0


@pytest.fixture(scope="module")
def server():
    with MCPServer(sys.executable, ARGUMENTS, approval=["pay"]) as server:
        yield server


def test_an_agent_uses_a_server_as_a_toolset(run, server):
    model = ScriptedModel(call("add", a=3, b="4"), "Seven.")
    assert run(Agent(model, tools=[server]), "3+4?").calls[0].result == "7"


def test_an_agent_pauses_for_a_tool_named_for_approval(run, server):
    with pytest.raises(Paused):
        run(Agent(ScriptedModel(call("pay", amount=1)), tools=[server]), "Pay.")


def test_progress_and_files_pass_from_a_served_tool_to_an_agent(server):
    events = list(Agent(ScriptedModel(call("export"), "Done."), tools=[server]).stream("Export."))
    assert [event.text for event in events if event.type == "tool_progress"] == ["file 1", "file 2"]
    files = events[-1].result.calls[0].result[1:]
    assert files == [File(b"%PDF-1.7", name="report.pdf"), File(b"RIFF")]
