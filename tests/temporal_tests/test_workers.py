"""`ferrule worker` processes, killed during an activity."""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.server import Server, create_completion

from ferrule import Paused
from ferrule.temporal import Client

AGENT_PATH = Path(__file__).with_name("served_agent.py")
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "temporal"


def reply_in_order(*replies):
    """Select the reply by the number of tool results, so that a repeated request is consistent."""
    return lambda request: replies[sum(m["role"] == "tool" for m in request.json["messages"])]


@pytest.fixture
def kill_worker_at(start_worker_processes, task_queue):
    """Serve a run on two workers, and kill the first that reaches a checkpoint."""
    select_reply = reply_in_order(
        create_completion(calls=[("reserve", {})]),
        create_completion(calls=[("pay", {})]),
        create_completion("Paid."),
    )
    workers, kill_target = {}, []

    def kill_at_checkpoint(checkpoint, pid):
        if kill_target == [checkpoint]:
            kill_target.append(pid)
            workers[pid].kill()
            workers[pid].wait()

    def answer_model_request(request):
        kill_at_checkpoint(f"request {len(model.requests)}", int(request.headers["Pid"]))
        return select_reply(request)

    def answer_bank_request(request):
        kill_at_checkpoint(request.json["tool"], request.json["pid"])
        return "ok"

    def kill_worker_at(checkpoint):
        kill_target.append(checkpoint)
        args = (AGENT_PATH, "--task-queue", task_queue, "--takeover", 4)
        for worker in start_worker_processes(2, *args, MODEL_URL=model.url, BANK_URL=bank.url):
            workers[worker.pid] = worker
        return Client(task_queue=task_queue), model.requests, bank.requests

    with Server(answer_model_request) as model, Server(answer_bank_request) as bank:
        yield kill_worker_at
    assert workers[kill_target[1]].returncode == -signal.SIGKILL


def test_model_request_is_repeated_by_the_other_worker(kill_worker_at):
    client, model_requests, bank_requests = kill_worker_at("request 3")

    assert client.run("Pay.").output == "Paid."

    assert [each.json["tool"] for each in bank_requests] == ["reserve", "pay"]
    assert len(model_requests) == 4 and model_requests[2].json == model_requests[3].json
    assert model_requests[2].headers["Pid"] != model_requests[3].headers["Pid"]


def test_idempotent_tool_is_repeated_with_the_same_key(kill_worker_at):
    client, model_requests, bank_requests = kill_worker_at("reserve")

    assert client.run("Pay.").output == "Paid."

    first, second, payment = (each.json for each in bank_requests)
    assert [first["tool"], second["tool"], payment["tool"]] == ["reserve", "reserve", "pay"]
    assert first["pid"] != second["pid"]
    assert first["key"] == second["key"] != payment["key"]
    assert len(model_requests) == 3


def test_tool_with_effects_is_not_repeated(kill_worker_at):
    client, model_requests, bank_requests = kill_worker_at("pay")

    with pytest.raises(Paused) as pause:
        client.run("Pay.")
    (call,) = pause.value.calls
    result = client.resume(pause.value.run_id, results={call.id: "The bank has it."})

    assert (call.name, call.reason) == ("pay", "unknown_outcome")
    assert result.output == "Paid."
    assert [each.json["tool"] for each in bank_requests] == ["reserve", "pay"]
    assert model_requests[-1].json["messages"][-1]["content"] == "The bank has it."


def test_stopping_worker_finishes_its_call(start_worker_processes, task_queue):
    stopped = threading.Event()

    def answer_bank_request(request):
        worker.terminate()
        if any(line.startswith("Stopping") for line in worker.stderr):
            stopped.set()
        return "receipt"

    select_reply = reply_in_order(
        create_completion(calls=[("pay", {})]), create_completion("Paid.")
    )
    with Server(select_reply) as model, Server(answer_bank_request) as bank:
        args = (AGENT_PATH, "--task-queue", task_queue, "--takeover", 4)
        env = {"MODEL_URL": model.url, "BANK_URL": bank.url}
        (worker,) = start_worker_processes(1, *args, **env)
        client = Client(task_queue=task_queue)
        run_id = client.start("Pay.")
        assert stopped.wait(60) and worker.wait(60) == 0
        start_worker_processes(1, *args, **env)

        assert [call.result for call in client.resume(run_id).calls] == ["receipt"]
        assert len(bank.requests) == 1


def test_example_pays_after_approval(start_worker_processes):
    select_reply = reply_in_order(
        create_completion(calls=[("get_amount_due", {"invoice": 17})]),
        create_completion(calls=[("pay_invoice", {"invoice": 17, "amount": 120})]),
        create_completion("Invoice 17 is paid."),
    )
    with Server(select_reply) as model:
        env = {"FERRULE_MODEL": "openai:test", "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "-"}
        start_worker_processes(1, EXAMPLE_DIRECTORY / "billing.py", **env)
        command = [sys.executable, EXAMPLE_DIRECTORY / "pay_invoice.py"]
        output = subprocess.check_output(command, input="y\n", text=True)

    assert output.startswith("get_amount_due: 120.0\nRun pay_invoice(")
    assert output.endswith("Invoice 17 is paid.\n")
    assert model.requests[-1].json["messages"][-1]["content"] == "Paid 120.00 for invoice 17."


@pytest.mark.parametrize("fault", ["server", "namespace", "agents"])
def test_worker_reports_why_it_cannot_start(fault, server_address, tmp_path):
    (tmp_path / "empty.py").touch()
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        closed_address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        args, expected_message = {
            "server": (
                [AGENT_PATH, "--address", closed_address],
                f"server at {closed_address}",
            ),
            "namespace": ([AGENT_PATH, "--namespace", "nowhere"], "namespace 'nowhere'"),
            "agents": (["empty.py"], "needs an Agent"),
        }[fault]
        process = subprocess.run(
            [sys.executable, "-m", "ferrule", "worker", *args],
            env=os.environ | {"MODEL_URL": f"http://{closed_address}"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    assert process.returncode != 0
    assert expected_message in process.stderr and "Traceback" not in process.stderr


def test_script_continues_after_its_worker_is_killed(start_worker_processes, task_queue):
    def answer_bank_request(request):
        if len(bank.requests) == 2:
            next(each for each in workers if each.pid == request.json["pid"]).kill()
        return "ok"

    script_call = ("run_python", {"code": "[pay(), reserve(), pay()]"})
    select_reply = reply_in_order(
        create_completion(calls=[script_call]), create_completion("Paid.")
    )
    with Server(select_reply) as model, Server(answer_bank_request) as bank:
        args = (AGENT_PATH, "--task-queue", task_queue, "--takeover", 4)
        env = {"MODEL_URL": model.url, "BANK_URL": bank.url, "CODE_MODE": "1"}
        workers = start_worker_processes(1, *args, **env)
        client = Client(task_queue=task_queue)
        run_id = client.start("Pay twice.")
        assert workers[0].wait(60) == -signal.SIGKILL
        start_worker_processes(1, *args, **env)
        result = client.resume(run_id)

    assert result.calls[0].text == '["ok","ok","ok"]'
    assert [each.json["tool"] for each in bank.requests] == ["pay", "reserve", "reserve", "pay"]
