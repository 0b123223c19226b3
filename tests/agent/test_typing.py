"""mypy and pyright reject each line that ends in `# error`, and accept the rest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
TYPED_PAGES = ["agents.md", "hooks.md", "durable-runs.md", "code-mode.md"]
PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from ferrule import Agent, Approval, Context, Hooks, ToolCall
from ferrule.temporal import Client


@dataclass
class Bill:
    total: float


@dataclass
class User:
    name: str


def greet(context: Context[User]) -> str:
    return context.deps.name


class Guard(Hooks[User]):
    async def before_tool_call(self, call: ToolCall, context: Context[User]) -> None:
        print(context.deps.nam)  # error


agent = Agent("local", output_type=Bill, instructions=greet, hooks=[Guard()])
assert_type(agent.run("Hi", deps=User("a")).output, Bill)
assert_type(Client(agent).run("Hi").output, Bill)
assert_type(Agent("local").run("Hi").output, str)
assert_type(Agent("local", output_type=list[int]).resume("r").output, list[int])
assert_type(Agent[User, Bill]("local", output_type=Bill).run("Hi").output, Bill)
Agent("local", output_type={"type": "object"}).run("Hi").output["anything"]
Agent("local", on_approval=lambda call: Approval(args={"amount": 1}))
agent.run("Hi").output.totl  # error
agent.run("Hi", deps="a string")  # error
agent.resume("r", deps=3)  # error
Agent("local").run("Hi").output.total  # error

for event in agent.stream("Hi"):
    if event.type == "text":
        assert_type(event.text, str)
        event.args  # error
    elif event.type == "done":
        assert_type(event.result.output, Bill)
    if event.type == "txet":  # error
        pass
"""
COMMANDS = {
    "mypy": ["mypy", "--config-file=", "--strict", "--allow-untyped-defs", "--allow-untyped-calls"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", COMMANDS)
def test_a_type_checker_finds_exactly_the_mistakes(checker, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Skips its online version check.
    (tmp_path / "pyrightconfig.json").write_text('{"reportUnnecessaryComparison": "error"}')
    (tmp_path / "program.py").write_text(PROGRAM)
    for name in TYPED_PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```$", (DOCS / name).read_text(), re.M | re.S)
        (tmp_path / f"{re.sub(r'\W', '_', name)}.py").write_text("\n".join(blocks))

    command = [sys.executable, "-m", *COMMANDS[checker], "."]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    actual = set(re.findall(r"(\w+)\.py:(\d+)(?::\d+ -|:) error", output))
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert actual == {("program", str(n)) for n, line in lines if line.endswith("# error")}, output
