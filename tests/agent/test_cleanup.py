import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
from support.server import Reply, Server, create_chunk, create_completion, encode_event

from ferrule import Agent, Model, tool
from ferrule.testing import ScriptedModel, call


class StalledRun:
    """A run in mid-reply, with an async tool under way and a sync one done."""

    def __init__(self):
        self.started, self.stopped, self.release = (threading.Event() for _ in range(3))
        self.counted = threading.Event()
        self.on_stall = lambda: None
        self.server = Server(Reply(chunks=self.generate_chunks()))

        @tool(read_only=True)
        async def watch(n: int):
            self.started.set()
            try:
                await asyncio.sleep(60)
            finally:
                self.stopped.set()

        count = tool(lambda n: self.counted.set(), name="count", read_only=True)
        self.agent = Agent(Model("openai:m", base_url=self.server.url), [count, watch])

    def generate_chunks(self):
        for index, name in enumerate(["count", "watch"]):
            function = {"name": name, "arguments": '{"n": 1}'}
            yield encode_event(
                create_chunk({"tool_calls": [{"index": index, "id": name, "function": function}]})
            )
        self.started.wait(10)
        self.counted.wait(10)
        yield encode_event(create_chunk({"content": "Working on it. "}))
        self.on_stall()
        self.release.wait(10)

    def assert_resources_are_freed(self):
        assert self.stopped.is_set()
        self.release.set()
        assert self.server.wait_until_idle()
        for thread in threading.enumerate():
            # The journal pool keeps its idle threads.
            if thread.name.startswith("ferrule") and "journal" not in thread.name:
                thread.join(5)
                assert not thread.is_alive()


@pytest.fixture
def stalled():
    stalled = StalledRun()
    with stalled.server:
        yield stalled


def test_an_abandoned_stream_frees_its_resources(stalled):
    for _ in stalled.agent.stream("Go"):
        break

    stalled.assert_resources_are_freed()


def test_ctrl_c_frees_its_resources(stalled):
    stalled.on_stall = lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        stalled.agent.run("Go")

    stalled.assert_resources_are_freed()


@pytest.mark.parametrize("how", ["cancel arun", "cancel astream", "close astream"])
def test_an_async_run_that_is_cancelled_frees_its_resources(stalled, how):
    async def consume_events():
        async for _ in stalled.agent.astream("Go"):
            pass

    async def main():
        if how == "close astream":
            events = stalled.agent.astream("Go")
            await anext(events)
            await events.aclose()
        else:
            task = asyncio.create_task(
                stalled.agent.arun("Go") if "arun" in how else consume_events()
            )
            await asyncio.to_thread(stalled.started.wait, 10)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert asyncio.all_tasks() == {asyncio.current_task()}
        await asyncio.to_thread(stalled.assert_resources_are_freed)

    asyncio.run(main())


def test_a_stream_abandoned_before_a_call_starts_resumes_without_a_pause(tmp_path):
    sent = []
    send = tool(lambda: sent.append(1), name="send")
    agent = Agent(ScriptedModel(call("send"), "Sent."), [send], journal=tmp_path / "runs.db")
    assert next(agent.stream("Send", run_id="r")).type == "tool_call"

    assert (agent.resume("r").output, sent) == ("Sent.", [1])


def test_a_finished_run_is_freed_at_once(run):
    class Big:
        pass

    agent = Agent(ScriptedModel(call("make"), "Done."), [tool(lambda: Big(), name="make")])
    made = weakref.ref(run(agent, "Go").calls[0].result)

    gc.collect()

    assert made() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_connections_work_after_a_fork():
    def create_response(request):
        done = request.json["messages"][-1]["role"] == "tool"
        return create_completion("Done.") if done else create_completion(calls=[("ping", {})] * 2)

    with Server(create_response) as server:
        ping = tool(lambda: "pong", name="ping", read_only=True)
        agent = Agent(Model("openai:m", base_url=server.url), [ping])
        agent.run("Go")
        if not (pid := os.fork()):
            signal.alarm(20)
            try:
                os._exit(agent.run("Go").output != "Done.")
            finally:
                os._exit(2)

        assert os.waitpid(pid, 0)[1] == 0
        assert len({request.port for request in server.requests}) == 2


PLAIN_RUN = """
import sys
from ferrule import Agent, Model, tool

@tool
def add(a: int, b: int) -> int:
    '''Add two numbers.'''
    return a + b

assert Agent(Model("openai:m", base_url=sys.argv[1]), [add]).run("1+2?").calls[0].result == 3
print(*sys.modules)
"""


def test_a_plain_run_imports_nothing_heavy():
    with Server(
        create_completion(calls=[("add", {"a": 1, "b": 2})]), create_completion("Three.")
    ) as server:
        loaded = subprocess.check_output([sys.executable, "-c", PLAIN_RUN, server.url], text=True)

    heavy = {"aiohttp", "asyncio", "click", "jsonschema_rs", "pydantic", "rich", "sqlite3"}
    assert heavy.isdisjoint(loaded.split())
