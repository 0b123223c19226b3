"""Three uvicorn workers on one PostgreSQL journal."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest
from support.web_agent import get_path, read_lines
from support.web_client import (
    create_body,
    create_resume_body,
    get_interrupt,
    get_text,
    parse_events,
    wait_until,
)

from ferrule.journal import open_journal

CONVERSATION_COUNT = 200


@pytest.fixture
def server_url(postgres_url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    log_path = get_path("uvicorn.log")
    options = f"--factory --workers 3 --port {port} --no-access-log --timeout-worker-healthcheck 60"
    command = [sys.executable, "-m", "uvicorn", "support.web_agent:create_worker_app"]
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [*command, *options.split()],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"FERRULE_JOURNAL": postgres_url},
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            wait_until(lambda: log_path.read_text().count("startup complete") == 3)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


async def post_until_accepted(client, body, failures):
    """Send `body` again after a lost connection or a busy conversation, as a client would."""
    while True:
        try:
            response = await client.post("/ag-ui", json=body)
            if response.status_code != 409:
                return parse_events(response)
        except httpx.TransportError as error:
            failures.append(error)


@pytest.mark.timeout(300)
def test_conversations_survive_a_killed_worker_and_racing_approvals_pay_once(
    server_url, postgres_url
):
    failures = []

    async def hold_conversation(client, thread, approval_count):
        events = await post_until_accepted(client, create_body("slow", thread), failures)
        approval = create_resume_body(get_interrupt(events)["id"], thread=thread)
        racing = [post_until_accepted(client, approval, failures) for _ in range(approval_count)]
        return {get_text(events) for events in await asyncio.gather(*racing)}

    async def kill_worker():
        await asyncio.to_thread(wait_until, lambda: len(read_lines("model")) == CONVERSATION_COUNT)
        ((process_id, victim_count),) = Counter(read_lines("model")).most_common(1)
        os.kill(int(process_id), signal.SIGKILL)
        get_path("gate").touch()
        return victim_count

    async def run_clients():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=server_url, timeout=120, limits=limits) as client:
            conversations = [
                hold_conversation(client, f"thread-{index}", 1 if index % 20 else 9)
                for index in range(CONVERSATION_COUNT)
            ]
            return await asyncio.gather(kill_worker(), *conversations)

    victim_count, *answers = asyncio.run(run_clients())

    assert len(failures) >= victim_count > 0
    assert answers == [{"Received: paid 500"}] * CONVERSATION_COUNT
    runs = open_journal(postgres_url).list_runs(limit=None)
    assert [run.status for run in runs] == ["done"] * CONVERSATION_COUNT
    assert sorted(read_lines("payers")) == sorted(run.id for run in runs)
