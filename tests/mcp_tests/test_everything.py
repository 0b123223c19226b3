"""The client against npm's @modelcontextprotocol/server-everything, over stdio and HTTP."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from ferrule import Agent, Image, ToolError
from ferrule.mcp import MCPServer
from ferrule.testing import ScriptedModel, call

COMMAND = shutil.which("mcp-server-everything")
pytestmark = pytest.mark.skipif(not COMMAND, reason="mcp-server-everything is not on PATH")

# The server has no option for its address, and would listen on every interface.
BIND_TO_LOOPBACK = """data:text/javascript,import{Server}from'node:net';
const listen=Server.prototype.listen;
Server.prototype.listen=function(port,done){return listen.call(this,port,'127.0.0.1',done)}"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_http_server(port):
    with subprocess.Popen(
        ["node", "--import", BIND_TO_LOOPBACK, COMMAND, "streamableHttp"],
        env={"PATH": os.environ["PATH"], "PORT": str(port)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert any(b"listening" in line for line in process.stderr)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["stdio", "http"])
def tools(request):
    if request.param == "stdio":
        with MCPServer(COMMAND, ["stdio"], timeout=2) as server:
            yield {tool.name: tool for tool in server}
    else:
        with run_http_server(find_free_port()) as url, MCPServer(url, timeout=2) as server:
            yield {tool.name: tool for tool in server}


def test_a_tool_that_requires_tasks_is_skipped(tools):
    assert "echo" in tools and "simulate-research-query" not in tools


def test_text_structured_and_binary_results(tools):
    assert tools["echo"].invoke({"message": "你好"}) == "Echo: 你好"
    assert "humidity" in tools["get-structured-content"].invoke({"location": "Chicago"})
    assert tools["get-tiny-image"].invoke({})[-1].data.startswith(b"\x89PNG")
    assert isinstance(tools["get-tiny-image"].invoke({})[-1], Image)
    blob_arguments = {"resourceType": "Blob", "resourceId": 2}
    assert "This is a base64 blob" in tools["get-resource-reference"].invoke(blob_arguments)


def test_progress_extends_the_timeout_and_reaches_the_stream(tools):
    name = "trigger-long-running-operation"
    agent = Agent(ScriptedModel(call(name, duration=2.5, steps=10), "Done."), [tools[name]])
    events = list(agent.stream("Run it."))
    progress = [event.text for event in events if event.type == "tool_progress"]
    assert progress[:9] == [f"{step} of 10" for step in range(1, 10)]
    assert "completed" in events[-1].result.calls[0].result


def test_the_client_reconnects_after_a_restart():
    port = find_free_port()
    with MCPServer(f"http://127.0.0.1:{port}/mcp") as server:
        with run_http_server(port):
            echo = next(tool for tool in server if tool.name == "echo")
        with run_http_server(port):
            with pytest.raises(ToolError, match=r"HTTP 400.*did not run"):
                echo.invoke({"message": "a"})
            assert echo.invoke({"message": "b"}) == "Echo: b"
