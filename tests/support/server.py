"""A loopback HTTP server that keeps connections alive, sends scripted replies and records requests.

    with Server(completion(calls=[("add", {"a": 1})]), completion("One.")) as server:
        Model("openai:test", base_url=server.url)

A reply is a `Reply`, a JSON body, or a function from a `ReceivedRequest` to either.
The last one is repeated.
"""

import json
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class ReceivedRequest:
    method: str
    path: str
    headers: Message
    body: bytes
    port: int
    """The client's port, which identifies the connection."""

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    body: Any = b""
    """Bytes, text, or data to send as JSON."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    chunks: Iterable | None = None
    """Sent instead of `body`, one HTTP chunk for each item."""
    cut: bool = False
    """Close the connection before the end of the body."""
    raw: Iterable | None = None
    """Bytes to write instead of an HTTP response. The connection is then closed."""


def encode_value(value):
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()


def encode_event(data):
    """Return one server-sent event, named after its `type` if it has one."""
    name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
    return name.encode() + b"data: " + encode_value(data) + b"\n\n"


def create_stream_reply(*events, cut=False):
    return Reply(chunks=[encode_event(data) for data in events], cut=cut)


def create_chunk(delta, finish=None):
    """Return a Chat Completions stream chunk."""
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def create_completion(content=None, calls=(), finish=None, **fields):
    """Return a Chat Completions body. `calls` holds (name, arguments) pairs."""
    message = {"role": "assistant", "content": content, **fields}
    for number, (name, arguments) in enumerate(calls, 1):
        function = {"name": name, "arguments": encode_value(arguments).decode()}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    finish = finish or ("tool_calls" if calls else "stop")
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
    }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = ReceivedRequest(
            self.command, self.path, self.headers, body, self.client_address[1]
        )
        reply = self.server.select_reply(request)
        self.close_connection |= reply.cut or reply.raw is not None
        for data in self.encode_reply(reply) if reply.raw is None else reply.raw:
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_POST

    def encode_reply(self, reply):
        body = encode_value(reply.body)
        if reply.chunks is None:
            headers = {"Content-Type": "application/json", "Content-Length": len(body) + reply.cut}
        else:
            headers = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | reply.headers).items())
        yield f"HTTP/1.1 {reply.status} Reply\r\n{lines}\r\n".encode() + body
        if reply.chunks is not None:
            yield from (
                b"%x\r\n%b\r\n" % (len(data), data)
                for data in filter(None, map(encode_value, reply.chunks))
            )
            if not reply.cut:
                yield b"0\r\n\r\n"

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """`url` ends in /v1 and `origin` has no path. `tls` is a server-side `ssl.SSLContext`."""

    request_queue_size = 2048
    daemon_threads = True

    def __init__(self, *replies, tls=None, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/v1"
        self.replies = list(replies)
        self.requests = []
        self._open_connections = set()
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True)

    def select_reply(self, request):
        with self._condition:
            reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
            self.requests.append(request)
        reply = reply(request) if callable(reply) else reply
        return reply if isinstance(reply, Reply) else Reply(reply)

    def wait_until_idle(self, timeout=5):
        """Return whether every connection was closed within `timeout` seconds."""
        with self._condition:
            return self._condition.wait_for(lambda: not self._open_connections, timeout)

    def process_request(self, request, address):
        with self._condition:
            self._open_connections.add(request)
        super().process_request(request, address)

    def finish_request(self, request, address):
        with suppress(OSError):  # A client may disconnect.
            super().finish_request(request, address)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        with self._condition:
            self._open_connections.discard(request)
            self._condition.notify_all()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        with self._condition:
            for connection in self._open_connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self.server_close()
        self._thread.join()
