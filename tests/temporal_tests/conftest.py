"""A real Temporal server on loopback, and workers on a thread or in their own process."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from ferrule import JournalError, tool
from ferrule.temporal import Client, serve
from ferrule.temporal.connection import connect_client

SERVER_SETTINGS = [
    "frontend.enableServerVersionCheck=false",
    "history.transferProcessorMaxPollRPS=1000",  # By default, each task waits up to 50 ms.
]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_server_ready():
    try:
        return asyncio.run(connect_client(None, None))
    except JournalError:
        return False


@pytest.fixture(scope="session")
def server_address(tmp_path_factory):
    if not (program := shutil.which("temporal")):
        pytest.skip("The `temporal` program is not on PATH. Install conda-forge's temporalio-cli.")
    home, port = tmp_path_factory.mktemp("temporal"), find_free_port()
    command = f"server start-dev --headless --ip 127.0.0.1 --port {port} --log-level error".split()
    command += [f"--dynamic-config-value={setting}" for setting in SERVER_SETTINGS]
    env = {"HOME": str(home), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with pytest.MonkeyPatch.context() as patch, open(home / "log", "w") as log:
        for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
            patch.delenv(name)
        (home / "temporal.toml").touch()
        patch.setenv("TEMPORAL_CONFIG_FILE", str(home / "temporal.toml"))
        patch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
        server = subprocess.Popen([program, *command], env=env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while not is_server_ready():
                assert server.poll() is None, (home / "log").read_text()
                assert time.monotonic() < deadline, "The Temporal server did not start."
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def task_queue(server_address):
    return uuid.uuid4().hex


@pytest.fixture
def start_worker(task_queue):
    """Serve an agent on a thread during a `with` block, which receives a client."""

    @contextmanager
    def start_worker(agent, **options):
        is_ready, stop_requested = threading.Event(), threading.Event()

        async def serve_until_stopped():
            async with serve(agent, task_queue=task_queue, **options):
                is_ready.set()
                await asyncio.to_thread(stop_requested.wait)

        thread = threading.Thread(target=lambda: asyncio.run(serve_until_stopped()))
        thread.start()
        try:
            assert is_ready.wait(30)
            yield Client(agent, task_queue=task_queue)
        finally:
            stop_requested.set()
            thread.join()

    return start_worker


@pytest.fixture
def call_workflow(server_address):
    """Call a method of the SDK's own workflow handle."""

    def call_workflow(run_id, *args, method):
        async def call_method():
            handle = (await connect_client(None, None)).get_workflow_handle(run_id)
            return await getattr(handle, method)(*args)

        return asyncio.run(call_method())

    return call_workflow


@pytest.fixture
def fetch_history(call_workflow):
    return partial(call_workflow, method="fetch_history")


@pytest.fixture
def fetch_history_bytes(fetch_history):
    return lambda run_id: b"".join(e.SerializeToString() for e in fetch_history(run_id).events)


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    @tool(approval=lambda amount: amount > 10)
    def pay(amount: int) -> str:
        """Pay."""
        payments.append(amount)
        return "paid"

    return pay


@pytest.fixture
def start_worker_processes(server_address, tmp_path_factory):
    """Start `ferrule worker` processes, each in its own directory, and wait until they serve."""
    with ExitStack() as stack:

        def start_worker_processes(count, *args, **env):
            workers = []
            for _ in range(count):
                worker = subprocess.Popen(
                    [sys.executable, "-m", "ferrule", "worker", *map(str, args)],
                    env=os.environ | env,
                    cwd=tmp_path_factory.mktemp("worker"),
                    stderr=subprocess.PIPE,
                    text=True,
                )
                workers.append(stack.enter_context(worker))
                stack.callback(worker.kill)
            for worker in workers:
                assert any(line.startswith("Serving") for line in worker.stderr)
            return workers

        yield start_worker_processes
