"""The client against a scripted streamable HTTP server (protocol 2025-11-25)."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ferrule import Agent, Paused
from ferrule.errors import ToolError, UnknownOutcomeError
from ferrule.mcp import MCPServer
from ferrule.testing import ScriptedModel, call

PAY_SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": ["string", "null"], "default": None},
        "amount": {"type": "integer", "default": 5},
        "context": {"type": "string"},
    },
}
PAID = {"content": [{"type": "text", "text": "paid"}]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_json(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Mcp-Session-Id", str(self.server.session_count))
        self.end_headers()
        self.wfile.write(data)

    def send_rpc(self, status=200, **fields):
        self.send_json(status, {"jsonrpc": "2.0", "id": self.message["id"], **fields})

    def start_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def send_event(self, **fields):
        self.wfile.write(f"data: {json.dumps({'jsonrpc': '2.0', **fields})}\n\n".encode())

    def do_GET(self):
        self.send_json(405, {})

    do_DELETE = do_GET

    def do_POST(self):
        self.message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        params, server = self.message.get("params", {}), self.server
        match self.message["method"] if "id" in self.message else None:
            case None:
                self.send_json(202, {})
            case "initialize":
                server.session_count += 1
                info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
                self.send_rpc(result={"protocolVersion": "2025-11-25", **info})
            case "tools/list" if params.get("cursor") in server.pages:
                names, cursor = server.pages[params.get("cursor")]
                tools = [{"name": name, "inputSchema": PAY_SCHEMA} for name in names]
                self.send_rpc(result={"tools": tools, "nextCursor": cursor})
            case "tools/call":
                server.received.append(params.get("arguments"))
                if server.responders:
                    return server.responders.pop(0)(self)
                self.send_rpc(result=PAID)
            case _:
                self.send_rpc(error={"code": -32601, "message": "Not found"})


@pytest.fixture
def remote():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.session_count, server.received, server.responders = 0, [], []
        server.pages = {None: (["pay"], None)}
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(remote):
    with MCPServer(remote.url) as client:
        yield client


@pytest.mark.parametrize("arguments", [{}, {"note": None}, {"amount": 7, "context": "a"}])
def test_the_server_receives_only_the_arguments_that_the_model_sent(remote, client, arguments):
    Agent(ScriptedModel(call("pay", **arguments), "Done."), tools=[client]).run("Pay.")
    assert remote.received == [arguments]


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: (["a"], ""), "": (["b"], None)}, ["a", "b"]),
        ({None: (["a"], ""), "": (["a"], "")}, ["a"]),
        ({None: (["a"], "1"), "1": (["b"], ""), "": (["a"], "1")}, ["a", "b"]),
        ({None: (["a"], "")}, ["a"]),
    ],
    ids=["valid", "end_marker", "end_marker_after_pages", "rejected"],
)
def test_an_empty_cursor_is_followed(remote, client, pages, names):
    remote.pages = pages
    assert [tool.name for tool in client] == names


@pytest.mark.parametrize("status", [401, 403, 413, 429])
@pytest.mark.parametrize("is_rpc_error", [False, True])
def test_a_refusal_reports_its_status_and_does_not_pause(remote, client, status, is_rpc_error):
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Denied"}}
    remote.responders = [lambda h: h.send_json(status, body if is_rpc_error else {"error": "x"})]
    model = ScriptedModel(call("pay"), call("pay"), "Done.")
    result = Agent(model, tools=[client]).run("Pay.")
    assert f"refused the request (HTTP {status})" in model.requests[1].messages[-1].content
    assert (result.calls[1].result, remote.session_count) == ("paid", 1)


@pytest.mark.parametrize(
    "respond",
    [
        lambda handler: handler.send_json(408, {}),
        lambda handler: handler.send_json(502, {}),
        lambda handler: handler.send_rpc(504, error={"code": -32603, "message": "No upstream"}),
        lambda handler: handler.send_rpc(error={"code": -32000, "message": "Connection closed"}),
        lambda handler: handler.send_rpc(error={"code": -32001, "message": "Request timed out"}),
        lambda handler: handler.start_stream(),
        lambda handler: None,
    ],
)
def test_a_lost_response_is_an_unknown_outcome(remote, client, respond):
    remote.responders = [respond]
    with pytest.raises(UnknownOutcomeError):
        next(iter(client)).invoke({})
    assert len(remote.received) == 1


def test_a_crash_during_a_resumable_stream_pauses_the_run(remote, client):
    def crash(handler):
        handler.start_stream()
        handler.wfile.write(b"id: 1\nretry: 1\ndata: \n\n")
        remote.shutdown()
        remote.socket.close()

    remote.responders = [crash]
    with pytest.raises(Paused) as paused:
        Agent(ScriptedModel(call("pay"), call("pay"), "Done."), tools=[client]).run("Pay.")
    assert paused.value.calls[0].reason == "unknown_outcome"


@pytest.mark.parametrize(
    ("status", "error", "session_count"),
    [
        (400, {"code": -32000, "message": "Bad Request: No valid session ID provided"}, 2),
        (400, "Bad Request", 2),
        (404, "Not Found", 2),
        (400, {"code": -32602, "message": "amount is too large"}, 1),
    ],
)
def test_only_an_expired_session_is_replaced(remote, client, status, error, session_count):
    remote.responders = [lambda handler: handler.send_rpc(status, error=error)]
    (pay,) = client
    with pytest.raises(ToolError, match="did not run") as raised:
        pay.invoke({})
    assert raised.type is ToolError
    assert (pay.invoke({}), remote.session_count) == ("paid", session_count)
    assert client.tools_version == session_count - 1


def test_replacing_a_session_does_not_abort_a_call_in_flight(remote, client):
    started, replaced = threading.Event(), threading.Event()

    def respond_late(handler):
        started.set()
        replaced.wait(30)
        handler.send_rpc(result=PAID)

    remote.responders = [respond_late, lambda handler: handler.send_json(400, {})]
    (pay,) = client
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(pay.invoke, {})
        assert started.wait(30)
        with pytest.raises(ToolError, match="400"):
            pay.invoke({})
        assert pay.invoke({}) == "paid"
        replaced.set()
        assert pending.result() == "paid"


def change_tool_list(handler, pages):
    handler.server.pages = pages
    handler.start_stream()
    handler.send_event(method="notifications/tools/list_changed")
    handler.send_event(id=handler.message["id"], result=PAID)


def test_a_long_lived_agent_follows_tool_list_changes(remote):
    remote.responders = [lambda handler: change_tool_list(handler, {None: (["refund"], None)})]
    with MCPServer(remote.url, approval=["pay"]) as client:
        model = ScriptedModel(call("pay"), "Paid.", call("refund"), "Refunded.")
        agent = Agent(model, tools=[client], on_approval=lambda call: True)
        agent.run("Pay.")
        assert [tool.name for tool in client] == ["refund"]
        assert agent.run("Refund.").calls[0].result == "paid"


def test_a_failed_refresh_keeps_the_previous_list_and_is_retried(remote, client):
    remote.responders = [lambda handler: change_tool_list(handler, {})]
    next(iter(client)).invoke({})
    version = client.tools_version
    assert [tool.name for tool in client] == ["pay"]
    assert client.tools_version > version
    remote.pages = {None: (["refund"], None)}
    assert [tool.name for tool in client] == ["refund"]
