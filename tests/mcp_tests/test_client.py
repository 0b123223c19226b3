import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from ferrule.errors import ArgumentError, ToolError, UnknownOutcomeError, UsageError
from ferrule.mcp import MCPServer, load_servers
from ferrule.media import File, Image

FAULTY_SERVER = str(Path(__file__).with_name("faulty_server.py"))
IMAGE_BLOCK = {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}


def create_text_block(text):
    return {"type": "text", "text": text}


def call_tool(server, name, **arguments):
    return asyncio.run({tool.name: tool for tool in server}[name].ainvoke(arguments))


def wait_until(condition):
    """Poll `condition`, which depends on another process."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_exited(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")


@pytest.fixture
def log_path(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.fixture
def server(log_path):
    with MCPServer(sys.executable, [FAULTY_SERVER, log_path]) as server:
        yield server


def test_every_page_is_listed_and_unusable_tools_are_skipped(server, caplog):
    assert [tool.name for tool in server] == [
        "reply",
        "pids",
        "crash",
        "ignore",
        "freeze",
        "refuse",
    ]
    assert "bad_type" in caplog.text


def test_an_endless_list_is_refused(log_path):
    with pytest.raises(UsageError, match="does not end"):
        list(MCPServer(sys.executable, [FAULTY_SERVER, log_path, "endless"]))


def test_hints_apply_only_when_trusted(server, log_path):
    assert not next(iter(server)).read_only
    options = {"trust_hints": True, "prefix": "x_", "approval": ["crash"]}
    with MCPServer(sys.executable, [FAULTY_SERVER, log_path], **options) as trusted:
        assert [tool.name for tool in trusted if tool.read_only] == ["x_reply"]
        assert [tool.name for tool in trusted if tool.approval] == ["x_crash"]


def test_a_misspelt_name_for_approval_is_reported(log_path):
    server = MCPServer(sys.executable, [FAULTY_SERVER, log_path], approval=["crahs"])
    with server, pytest.raises(UsageError, match="crahs"):
        list(server)


@pytest.mark.parametrize(
    ("content", "structured", "value"),
    [
        ([create_text_block("一"), create_text_block("二")], None, "一\n二"),
        ([], {"a": 1}, {"a": 1}),
        ([create_text_block('{"a": 1}')], {"a": 1}, '{"a": 1}'),
        ([create_text_block("7")], {"result": 7}, "7"),
        ([create_text_block("Done")], {"result": 7}, ["Done", {"result": 7}]),
        ([create_text_block("A dot"), IMAGE_BLOCK], None, ["A dot", Image(b"\x89PNG")]),
        ([{"type": "resource", "resource": {"uri": "a:b", "text": "inside"}}], None, "inside"),
        (
            [{"type": "audio", "data": "T2dnUw==", "mimeType": "audio/ogg"}],
            None,
            File(b"OggS"),
        ),
    ],
)
def test_results_are_complete_and_deduplicated(server, content, structured, value):
    extra = {"structuredContent": structured} if structured else {}
    assert call_tool(server, "reply", content=content, **extra) == value


def test_errors_reach_the_model_with_a_known_outcome(server):
    with pytest.raises(ToolError, match="no stock") as failed:
        call_tool(server, "reply", content=[create_text_block("no stock")], isError=True)
    with pytest.raises(ToolError, match="not today") as refused:
        call_tool(server, "refuse")
    assert failed.type is refused.type is ToolError


def test_a_call_that_crashes_the_server_is_not_resent_and_the_next_one_works(server, log_path):
    with pytest.raises(UnknownOutcomeError):
        call_tool(server, "crash")
    assert call_tool(server, "reply", content=[create_text_block("back")]) == "back"
    assert log_path.read_text().split() == ["crash", "reply"]


def test_a_server_that_exited_while_idle_is_restarted(server):
    pids = call_tool(server, "pids")["pids"]
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, pids)))
    assert call_tool(server, "pids")["pids"] != pids


def test_a_timeout_cancels_the_call_and_keeps_the_session(log_path):
    with MCPServer(sys.executable, [FAULTY_SERVER, log_path], timeout=0.5) as server:
        before = call_tool(server, "pids")
        with pytest.raises(UnknownOutcomeError, match="timed out"):
            call_tool(server, "ignore")
        assert call_tool(server, "pids") == before
    assert "cancelled" in log_path.read_text()


@pytest.mark.parametrize("termination", ["cancel", "close"])
def test_a_pending_call_does_not_block_the_loop_and_can_be_aborted(server, log_path, termination):
    async def main():
        async with server:
            task = asyncio.create_task(next(t for t in server if t.name == "ignore").ainvoke({}))
            await asyncio.to_thread(wait_until, lambda: "ignore" in log_path.read_text())
            if termination == "cancel":
                task.cancel()
                await asyncio.to_thread(wait_until, lambda: "cancelled" in log_path.read_text())
        return (await asyncio.gather(task, return_exceptions=True))[0]

    expected = asyncio.CancelledError if termination == "cancel" else UnknownOutcomeError
    assert isinstance(asyncio.run(main()), expected)


def test_threads_share_one_process_and_close_releases_threads_and_processes(server):
    threads = set(threading.enumerate())
    with ThreadPoolExecutor(8) as pool:
        (pids,) = set(pool.map(lambda _: tuple(call_tool(server, "pids")["pids"]), range(32)))
    server.close()
    assert set(threading.enumerate()) <= threads
    wait_until(lambda: all(map(has_exited, pids)))


@pytest.mark.parametrize("termination", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_program(log_path, termination):
    program = f"""
import asyncio, sys
from ferrule.mcp import MCPServer
server = MCPServer(sys.executable, [{FAULTY_SERVER!r}, {str(log_path)!r}])
tools = {{tool.name: tool for tool in server}}
print(asyncio.run(tools["pids"].ainvoke({{}}))["pids"], flush=True)
if {bool(termination)}:
    asyncio.run(tools["freeze"].ainvoke({{}}))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        pids = json.loads(parent.stdout.readline())
        if termination:
            wait_until(lambda: "freeze" in log_path.read_text())
            parent.send_signal(termination)
    wait_until(lambda: all(map(has_exited, pids)))


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["no-such-command"], "No such file"),
        (
            [sys.executable, "-c", "import os; exit('bad key ' + os.environ['KEY'])"],
            r"key \[redacted\]",
        ),
        (["sleep", "60"], "start_timeout=1 seconds"),
    ],
)
def test_a_failed_start_names_its_cause(command, reason):
    with pytest.raises(UsageError, match=reason):
        list(MCPServer(command[0], command[1:], env={"KEY": "sk-123456"}, start_timeout=1))


@contextmanager
def run_http_server(port=0):
    import uvicorn
    from mcp.server.mcpserver import MCPServer as SDKServer

    sdk_server = SDKServer("adder", log_level="ERROR")

    @sdk_server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    app = sdk_server.streamable_http_app()

    async def gateway(scope, receive, send):
        if scope["type"] == "http" and (b"x-key", b"open") not in scope["headers"]:
            queued_statuses.append(401)
        if not queued_statuses:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": queued_statuses.pop(), "headers": []})
        await send({"type": "http.response.body"})

    queued_statuses = []
    runner = uvicorn.Server(uvicorn.Config(gateway, log_config=None, timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1], queued_statuses
        finally:
            runner.should_exit = True
            thread.join()


def test_http_sends_headers_and_distinguishes_unsent_calls_from_unknown_outcomes():
    with run_http_server() as (port, queued_statuses):
        url = f"http://127.0.0.1:{port}/mcp"
        with pytest.raises(UsageError, match="401"):
            list(MCPServer(url))
        server = MCPServer(url, headers={"X-Key": "open"})
        assert call_tool(server, "add", a=1, b=2) == "3"
        queued_statuses.append(504)
        with pytest.raises(UnknownOutcomeError):
            call_tool(server, "add", a=1, b=2)
    with pytest.raises(ToolError, match="did not run"):
        call_tool(server, "add", a=1, b=2)
    with run_http_server(port), server:
        assert call_tool(server, "add", a=2, b=2) == "4"


@pytest.mark.skipif(not shutil.which("mcp-server-time"), reason="mcp-server-time is not on PATH")
def test_mcp_server_time():
    with MCPServer("mcp-server-time") as server:
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Shanghai"}
        assert "T20:00:00+08:00" in call_tool(server, "convert_time", time="12:00", **zones)
        with pytest.raises(ArgumentError):
            call_tool(server, "convert_time", **zones)
        with pytest.raises(ToolError, match="Mars"):
            call_tool(server, "get_current_time", timezone="Mars")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_file_prefixes_conflicting_tool_names(tmp_path, log_path, monkeypatch, encoding):
    monkeypatch.setenv("PYTHON", sys.executable)
    entry = {
        "command": "${PYTHON}",
        "args": [FAULTY_SERVER, str(log_path)],
        "env": {"PORT": 1},
        "note": "注",
    }
    config = {"mcpServers": {"a": entry, "b": entry, "off": {"command": "x", "disabled": True}}}
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    a, b = load_servers(path)
    with a, b:
        assert call_tool(a, "a_pids") != call_tool(b, "b_pids")


def test_only_a_taken_name_is_prefixed(tmp_path, log_path):
    entry = {"command": sys.executable, "args": [FAULTY_SERVER, str(log_path)]}
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": {"a": entry}}))
    with load_servers(tmp_path / "mcp.json", taken=["pids"])[0] as server:
        assert [tool.name for tool in server][:2] == ["reply", "a_pids"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"mcpServers": {},}', "line 1"),
        ("[]", "mcpServers"),
        ('{"mcpServers": {"a": {}}}', "'a'.*command"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', "args"),
        ('{"mcpServers": {"a": {"command": "${FERRULE_UNSET}"}}}', "FERRULE_UNSET is not set"),
        ('{"mcpServers": {"a": {"type": "sse", "url": "http://127.0.0.1/sse"}}}', "SSE"),
    ],
)
def test_an_invalid_config_file_is_reported_with_its_cause(tmp_path, content, reason):
    (tmp_path / "mcp.json").write_text(content)
    with pytest.raises(UsageError, match=reason):
        load_servers(tmp_path / "mcp.json")


def test_list_changes_arrive_by_subscription_in_the_current_protocol():
    program = """
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("growing")

@server.tool()
async def grow(context: Context) -> None:
    server.add_tool(lambda: 1, name="added")
    await context.notify_tools_changed()

server.run()
"""
    with MCPServer(sys.executable, ["-c", program]) as server:
        call_tool(server, "grow")
        wait_until(lambda: [tool.name for tool in server] == ["grow", "added"])
        assert server.tools_version > 0
