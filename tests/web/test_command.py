"""`ferrule web` in a subprocess."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
from support import web_agent
from support.server import Server, create_completion
from support.web_agent import get_path, read_lines
from support.web_client import create_body, get_text, parse_events, wait_until

from ferrule.journal import open_journal

COMMAND = [sys.executable, "-m", "ferrule", "web", "--port", "0"]


@contextmanager
def start_command(*args, **variables):
    environment = os.environ | {"FERRULE_JOURNAL": str(get_path("runs.db"))} | variables
    options = {"stderr": subprocess.PIPE, "text": True, "env": environment, "cwd": get_path("")}
    with subprocess.Popen([*COMMAND, *args], **options) as process:
        try:
            line = process.stderr.readline()
            match = re.search(r"http://127\.0\.0\.1:\d+", line)
            assert match, line
            with httpx.Client(base_url=match[0], timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def get_error(*args):
    process = subprocess.run([*COMMAND, *args], capture_output=True, text=True, timeout=60)
    assert process.returncode == 2
    return process.stderr


def test_file_with_only_tools_is_served_with_the_built_in_tools():
    get_path("tools.py").write_text("def greet(name: str): ...")
    with (
        Server(create_completion("Hello.")) as model,
        start_command("tools.py", "-m", "openai:test", OPENAI_BASE_URL=model.url) as (_, client),
    ):
        assert get_text(parse_events(client.post("/ag-ui", json=create_body("hi")))) == "Hello."
        assert client.get("/", headers={"host": "other.example"}).status_code == 403
    names = {each["function"]["name"] for each in model.requests[0].json["tools"]}
    assert {"greet", "calculate"} <= names


def test_sigterm_waits_for_a_running_effect():
    with start_command(web_agent.__file__) as (process, client):
        with client.stream("POST", "/ag-ui", json=create_body("ship")):
            wait_until(lambda: read_lines("ledger"))
            process.send_signal(signal.SIGTERM)
            assert "timeout graceful shutdown" in process.stderr.readline()
        get_path("gate").touch()
        process.wait(60)
    journal = open_journal(get_path("runs.db"))
    messages = journal.get_messages(journal.list_conversations()[0].id)
    assert "shipped 7" in [each.content for each in messages]
    assert read_lines("ledger") == ["shipping 7"]


def test_invalid_usage_is_reported_before_listening():
    get_path("two.py").write_text(
        "from ferrule import Agent, testing\n"
        "first, second = Agent(testing.ScriptedModel()), Agent(testing.ScriptedModel())"
    )
    assert "several agents: first, second" in get_error(get_path("two.py"))
    get_path("tools.py").write_text("def get_user_id(name: str): ...")
    assert "FERRULE_WEB_TOKEN" in get_error(get_path("tools.py"), "--host", "0.0.0.0")
    assert "defines an agent" in get_error(web_agent.__file__, "-m", "openai:test")


def test_missing_extra_names_the_install_command():
    code = "import sys, ferrule.cli; sys.modules['starlette'] = None; ferrule.cli.main(['web'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.endswith('pip install ".[server]")\n')


def test_missing_local_extra_suggests_another_model():
    code = "import sys, ferrule.cli; sys.modules['xllamacpp'] = None; ferrule.cli.main(['web'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "The embedded model requires the 'local' extra" in process.stderr
    assert process.stderr.endswith("pass -m or set FERRULE_MODEL.\n")
