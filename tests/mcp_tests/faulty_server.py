"""A stdio MCP server, without the SDK, that injects faults on request. It logs calls to argv[1]."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import count

OPEN_SCHEMA = {"type": "object", "additionalProperties": True}
PAGES = [
    [
        {"name": "reply", "inputSchema": OPEN_SCHEMA, "annotations": {"readOnlyHint": True}},
        {"name": "bad_type", "inputSchema": {"type": "object", "properties": {"a": {"type": "x"}}}},
        {"name": "bad_root", "inputSchema": {"type": "array"}},
        {"inputSchema": OPEN_SCHEMA},
        {"name": "task", "inputSchema": OPEN_SCHEMA, "execution": {"taskSupport": "required"}},
        {"name": "widget", "inputSchema": OPEN_SCHEMA, "_meta": {"ui": {"visibility": ["app"]}}},
        "not an object",
    ],
    [{"name": name, "inputSchema": {}} for name in ("pids", "crash", "ignore", "freeze", "refuse")],
]
cursors = count(1)
child = subprocess.Popen(["sleep", "60"])  # It inherits the pipes, and keeps them open.


def append_log(line):
    with open(sys.argv[1], "a") as file:
        print(line, file=file)


def handle_call(name, arguments):
    append_log(name)
    if name == "crash":
        os._exit(1)
    if name == "freeze":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(60)
    if name == "pids":
        return {"result": {"content": [], "structuredContent": {"pids": [os.getpid(), child.pid]}}}
    if name == "refuse":
        return {"error": {"code": -32602, "message": "not today"}}
    return {"result": arguments} if name == "reply" else None


def handle_request(method, params):
    if method == "initialize":
        info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "faulty", "version": "1"}}
        return {"result": {"protocolVersion": "2025-06-18", **info}}
    if method == "tools/list" and "endless" in sys.argv:
        return {"result": {"tools": [], "nextCursor": str(next(cursors) % 5)}}
    if method == "tools/list":
        pagination = {} if params.get("cursor") else {"nextCursor": "1"}
        return {"result": {"tools": PAGES[int(params.get("cursor", 0))], **pagination}}
    if method == "tools/call":
        return handle_call(params["name"], params.get("arguments"))
    if method == "notifications/cancelled":
        append_log("cancelled")
    return {"error": {"code": -32601, "message": "no such method"}}


for line in sys.stdin:
    request = json.loads(line)
    reply = handle_request(request["method"], request.get("params") or {})
    if reply and "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
