"""Build requests for the web app, read its streams, and serve it on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from uuid import uuid4

import uvicorn


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"The condition is false after {timeout} seconds."
        time.sleep(0.01)
    return value


def create_message(text):
    return {"id": uuid4().hex, "role": "user", "content": text}


def create_body(text=None, thread="thread", history=(), **fields):
    """Return an AG-UI request."""
    messages = [*history, *([] if text is None else [create_message(text)])]
    return {"threadId": thread, "runId": uuid4().hex, "messages": messages, **fields}


def create_resume_body(interrupt_id, payload=True, **fields):
    entry = {"interruptId": interrupt_id, "status": "resolved", "payload": payload}
    return create_body(resume=[entry], **fields)


def parse_events(response):
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def get_text(events):
    return "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT")


def get_interrupt(events):
    return events[-1]["outcome"]["interrupts"][0]


@contextmanager
def serve_app(app):
    """Serve `app` on a thread, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(60)
