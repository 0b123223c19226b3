"""What the command line stores outlives a release. Version 0.1.0 wrote these values."""

import json

import pytest
from support.server import create_completion

from ferrule import Agent, Paused
from ferrule.cli.agent_options import AgentSettings
from ferrule.cli.eval import _get_resume_path
from ferrule.cli.loading import load_tools
from ferrule.journal import open_journal
from ferrule.testing import ScriptedModel, call


def build_released_options(cli):
    return {
        "model": "openai:test",
        "dialect": "native",
        "temperature": 0.5,
        "max_tokens": 99,
        "timeout": 60.0,
        "tools": [str(cli.directory / "shop.py")],
        "files": str(cli.directory),
        "mcp": "",
        "default_tools": False,
        "instructions": "简短",
        "max_steps": 7,
        "folder": str(cli.directory),
        "url_variable": "OPENAI_BASE_URL",
    }


def test_agent_options_are_stored_under_the_released_names(cli, read_payments):
    cli.start_server(create_completion("Hi."))
    cli(
        *("ask", "hi", "--journal", "runs.db", "-t", "shop.py", "--files", ".", "-i", "简短"),
        *("--dialect", "native", "--temperature", "0.5", "--max-tokens", "99", "--timeout", "60"),
        *("--no-default-tools", "--max-steps", "7"),
    )
    (run,) = open_journal(cli.directory / "runs.db").list_runs()
    stored = json.loads(run.started.metadata["ferrule.cli"])
    assert stored.items() >= build_released_options(cli).items()


def test_run_with_released_options_resumes_in_its_directory(cli, read_payments):
    journal_path = str(cli.home / "runs.db")
    agent = Agent(
        ScriptedModel(call("pay", to="Li", amount=5)),
        load_tools(cli.directory / "shop.py"),
        journal=journal_path,
        metadata={"ferrule.cli": json.dumps(build_released_options(cli))},
    )
    with pytest.raises(Paused):
        agent.run("Pay")
    server = cli.start_server(create_completion("Paid."))
    cli("resume", "--journal", journal_path, input="y\n", cwd=cli.home)
    assert read_payments() == ["Li 5"]
    body = server.requests[0].json
    assert (body["temperature"], body["messages"][0]["content"]) == (0.5, "简短")


def test_unfinished_evaluation_has_the_released_file_name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = AgentSettings(
        model="openai:test", temperature=0.0, tools=["/shop/工具.py"], default_tools=False
    )
    path = _get_resume_path("/shop/cases.csv", [options])
    assert path.name == "d8e356a5048a6f1084ec512f24b1e45c.jsonl"
