import json
import os
import signal
import subprocess
import sys
from threading import Event

import pytest
from support.server import Reply, Server, create_completion

TOOLS = '''
def weather(city: str):
    """{}"""
    open("executed", "w")
'''
CITIES = ["北京", "成都", "南京", "Paris", "Rome", "Oslo"]


def respond_by_description(request):
    question = request.json["messages"][-1]["content"]
    if question in CITIES and b"forecast" in request.body:
        return create_completion(calls=[("weather", {"city": question})])
    return create_completion("Hello.")


@pytest.fixture
def start_eval(tmp_path):
    (tmp_path / "vague.py").write_text(TOOLS.format("Does things."))
    (tmp_path / "clear.py").write_text(TOOLS.format("The forecast."))
    rows = ["问题;工具;参数", *(f"{city};weather;city={city}" for city in CITIES), "你好;无;"]
    (tmp_path / "cases.csv").write_bytes("\r\n".join(rows).encode("gbk"))

    def start_eval(server, *args):
        env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "k", "FERRULE_MODEL": "openai:m"}
        env |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
        return subprocess.Popen(
            [sys.executable, "-c", "from ferrule.cli import main; main()", "eval", *args],
            cwd=tmp_path,
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    yield start_eval
    assert not (tmp_path / "executed").exists()


def wait_for_exit(process):
    stdout, stderr = process.communicate(timeout=60)
    return process.returncode, stdout, stderr


def test_score_below_threshold_fails_and_prints_the_report(start_eval):
    with Server(respond_by_description) as server:
        exit_code, stdout, stderr = wait_for_exit(
            start_eval(server, "cases.csv", "-t", "vague.py", "--threshold", "90%")
        )
    assert exit_code == 1 and "below the threshold of 90.0%" in stderr
    assert "weather -> (no call): 6" in stdout and "cases.csv, line 2: 北京" in stdout
    assert [schema["function"]["name"] for schema in server.requests[0].json["tools"]] == [
        "weather"
    ]


def test_comparison_applies_the_threshold_to_b(start_eval, tmp_path):
    args = ["cases.csv", "vague.py", "--vs-tools", "clear.py", "--threshold", "1", "--json"]
    with Server(respond_by_description) as server:
        exit_code, stdout, stderr = wait_for_exit(start_eval(server, *args))
    result = json.loads(stdout)
    assert (exit_code, stderr) == (0, "")
    assert (result["a"]["overall"]["right"], result["b"]["overall"]["right"]) == (1, 7)
    assert result["b"]["usage"]["input_tokens"] == 70
    assert result["comparison"]["p_value"] == 2 / 64 and result["comparison"]["significant"]
    assert not list((tmp_path / "home").rglob("*.jsonl"))


def test_tool_missing_from_b_is_detected_before_any_request(start_eval, tmp_path):
    (tmp_path / "other.py").write_text("def clock(): ...")
    with Server(respond_by_description) as server:
        exit_code, _, stderr = wait_for_exit(
            start_eval(server, "cases.csv", "clear.py", "--vs-tools", "other.py")
        )
    assert exit_code == 2 and "cases.csv, line 2" in stderr and stderr.count("\n") == 1
    assert not server.requests


def test_failed_request_sets_exit_code_and_is_retried_alone(start_eval):
    with Server(Reply({"error": {"message": "No."}}, 400), respond_by_description) as server:
        exit_code, stdout, _ = wait_for_exit(start_eval(server, "cases.csv", "clear.py", "--json"))
        assert (exit_code, json.loads(stdout)["errors"]) == (4, 1)
        exit_code, stdout, _ = wait_for_exit(start_eval(server, "cases.csv", "clear.py"))
    assert exit_code == 0 and "7 of 7" in stdout and len(server.requests) == 8


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_exits_immediately_and_keeps_responses(start_eval):
    waiting, released = Event(), Event()

    def block_response(request):
        waiting.set()
        released.wait(60)
        return create_completion("Late.")

    with Server(*[respond_by_description] * 3, block_response, respond_by_description) as server:
        process = start_eval(server, "cases.csv", "clear.py", "-j", "1")
        assert waiting.wait(60)
        process.send_signal(signal.SIGINT)
        assert wait_for_exit(process)[0] == 130
        released.set()
        exit_code, stdout, _ = wait_for_exit(start_eval(server, "cases.csv", "clear.py"))
    assert exit_code == 0 and "3 from an earlier run" in stdout and len(server.requests) == 8
