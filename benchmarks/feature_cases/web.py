"""The CPU time of the web endpoints. The app is called directly, with no ASGI server."""

import asyncio
import json
import uuid
from functools import partial

from contestants.with_ferrule import Runner
from feature_cases.fixtures import Case, measure_mean_time
from harness import workloads
from harness.functions import TEN_FUNCTIONS

from ferrule.web import create_app

ENDPOINTS = ("/ag-ui", "/ai-sdk")


def build_request_body(path, prompt):
    thread_id, message = uuid.uuid4().hex, {"id": "1", "role": "user"}
    if path == "/ag-ui":
        return {"threadId": thread_id, "runId": "1", "messages": [message | {"content": prompt}]}
    return {"id": thread_id, "messages": [message | {"parts": [{"type": "text", "text": prompt}]}]}


async def post_prompt(app, path, prompt):
    """Start a new conversation, and return the response body."""
    body, parts, incoming = json.dumps(build_request_body(path, prompt)), [], asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body.encode()})
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(b"host", b"127.0.0.1"), (b"content-type", b"application/json")],
        "client": ("127.0.0.1", 1),
    }

    async def send(message):
        parts.append(message.get("body", b""))

    await app(scope, incoming.get, send)
    return b"".join(parts)


def measure_per_unit(app, kind, path, size):
    def request_answer():
        body = workloads.async_runner.run(post_prompt(app, path, f"job {kind} {size} 7"))
        assert b"Answer 7." in body, body[-500:]

    return measure_mean_time(request_answer) / size


def generate_web_cases(fixtures):
    for name, journal in ({"no": None} | fixtures.journals).items():
        app = create_app(Runner(fixtures.url, TEN_FUNCTIONS, journal=journal).agent)
        measure = partial(measure_per_unit, app)
        yield Case(f"Web, {name} journal: a step", 2, partial(measure, "add"), ENDPOINTS)
        if journal is None:
            yield Case("Web: a chunk", 500, partial(measure, "burst"), ENDPOINTS)
