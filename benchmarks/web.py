"""Measure the CPU time of the web app's endpoints, called in process with a scripted model.

python benchmarks/web.py
"""

import asyncio
import json
import statistics
import tempfile
import time
from itertools import count
from pathlib import Path

from ferrule import Agent, tool
from ferrule.testing import ScriptedModel, call
from ferrule.web import create_app

REPEAT_COUNT = 21
_ids = (str(number) for number in count())


@tool(read_only=True)
def count_stock(item: str) -> int:
    """Count an item."""
    return 7


def create_agent(journal, chunk_count):
    def create_reply(request):
        if request.messages[-1].role == "user":
            return call("count_stock", item="washer")
        return ["word "] * chunk_count

    model = ScriptedModel(*[create_reply] * 10_000)
    return Agent(model, [count_stock], journal=journal, context_window=8000)


def create_body(thread_id, earlier_turn_count=0):
    """Return a request that is valid for both protocols."""
    roles = ["user", "assistant"] * earlier_turn_count + ["user"]
    text = "word " * 20
    messages = [
        {"id": next(_ids), "role": role, "content": text, "parts": [{"type": "text", "text": text}]}
        for role in roles
    ]
    return json.dumps({"id": thread_id, "threadId": thread_id, "messages": messages}).encode()


async def call_app(app, path, body=b""):
    messages, responses = [{"type": "http.request", "body": body}], []

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        responses.append(message)

    path, _, query = path.partition("?")
    scope = {"type": "http", "method": "POST" if body else "GET", "path": path}
    scope |= {"query_string": query.encode(), "headers": [(b"host", b"localhost")]}
    await app(scope | {"client": ("127.0.0.1", 1)}, receive, send)
    assert responses[0]["status"] == 200, responses
    assert b'"errorText"' not in responses[-1]["body"] and b"RUN_ERROR" not in responses[-1]["body"]


async def print_cpu_time(label, function, arguments):
    samples = []
    for argument in arguments:
        start_time = time.process_time()
        await function(argument)
        samples.append(time.process_time() - start_time)
    print(f"{label:<52}{statistics.median(samples) * 1000:7.1f} ms")


async def measure_endpoints(directory, scale):
    chunk_count, turn_count = 200 * scale, 30 * scale
    agent = create_agent(directory / f"chunks-{scale}.db", chunk_count)
    app = create_app(agent)

    async def drain_stream(conversation):
        async for _ in agent.astream("word", conversation=conversation):
            pass

    threads = [next(_ids) for _ in range(REPEAT_COUNT)]
    await print_cpu_time(f"astream alone, {chunk_count} chunks", drain_stream, threads)
    for path in ("/ag-ui", "/ai-sdk"):
        bodies = [create_body(next(_ids)) for _ in range(REPEAT_COUNT)]
        label = f"{path}, {chunk_count} chunks"
        await print_cpu_time(label, lambda body, path=path: call_app(app, path, body), bodies)
    long_app = create_app(create_agent(directory / f"turns-{scale}.db", 200))
    for _ in range(turn_count):
        await call_app(long_app, "/ag-ui", create_body("long"))
    paths = [f"/api/conversations/long?limit={turn_count}"] * REPEAT_COUNT
    await print_cpu_time(f"load {turn_count} turns", lambda path: call_app(long_app, path), paths)
    for path in ("/ag-ui", "/ai-sdk"):
        bodies = [create_body("long", turn_count) for _ in range(REPEAT_COUNT)]
        label = f"{path}, 200 chunks after {turn_count} turns"
        await print_cpu_time(label, lambda body, path=path: call_app(long_app, path, body), bodies)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for scale in (1, 10):
            asyncio.run(measure_endpoints(Path(name), scale))
