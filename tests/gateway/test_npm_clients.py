"""Real JavaScript clients and a coding agent, against an upstream that leaves calls in its text."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.faults import iterate_deltas
from support.server import create_chunk, create_stream_reply

DIRECTORY = Path(__file__).parent
MODULES_DIRECTORY = DIRECTORY / "node_modules"
pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and MODULES_DIRECTORY.is_dir()),
    reason="needs Node.js, and `npm install --no-package-lock` in tests/gateway",
)


def stream_text(text):
    deltas = [
        {"role": "assistant"},
        *iterate_deltas({"content": text, "reasoning_content": "Hmm."}),
    ]
    return create_stream_reply(*map(create_chunk, deltas), create_chunk({}, "stop"), "[DONE]")


def format_qwen_call(name, **args):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in args.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def run_node(*arguments, cwd=None, **variables):
    process = subprocess.run(
        ["node", *arguments],
        cwd=cwd,
        env={"PATH": os.environ["PATH"], **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("name", ["openai", "ai"])
def test_client_completes_a_task_only_through_the_gateway(name, gateway, start_upstream):
    replies = format_qwen_call("get_weather", city="Oslo"), "It is sunny."
    direct_url = start_upstream(*map(stream_text, replies)).url
    upstream = start_upstream(*map(stream_text, replies))
    direct, relayed = (
        json.loads(run_node(DIRECTORY / "run_client.mjs", name, url))
        for url in (direct_url, f"{gateway.origin}/v1")
    )
    assert direct["cities"] == []
    assert relayed == {"answer": "It is sunny.", "cities": ["Oslo"]}
    *_, call_message, result_message = upstream.requests[1].json["messages"]
    assert call_message["reasoning_content"] == "Hmm."
    assert "Sunny in Oslo" in result_message["content"]


@pytest.mark.parametrize("api", ["openai-completions", "anthropic-messages", "openai-responses"])
def test_coding_agent_reads_and_writes_files(api, gateway, start_upstream, tmp_path):
    replies = (
        "I will read it.\n" + format_qwen_call("read", path="question.txt", limit=5),
        format_qwen_call("write", path="answer.txt"),  # It lacks `content`.
        format_qwen_call("write", path="answer.txt", content="四十二"),
        "The answer is written.",
    )
    upstream = start_upstream(*map(stream_text, replies))
    (tmp_path / "question.txt").write_text("six times seven")
    base_url = gateway.origin + "/v1" * api.startswith("openai")
    models = [{"id": "any", "reasoning": True}]
    provider = {"baseUrl": base_url, "api": api, "apiKey": "unused", "models": models}
    (tmp_path / "models.json").write_text(json.dumps({"providers": {"ferrule": provider}}))
    output = run_node(
        MODULES_DIRECTORY / "@mariozechner/pi-coding-agent/dist/cli.js",
        *("--provider", "ferrule", "--model", "any", "--no-session", "-p", "Answer question.txt"),
        cwd=tmp_path,
        HOME=str(tmp_path),
        PI_CODING_AGENT_DIR=str(tmp_path),
        PI_OFFLINE="1",
        PI_TELEMETRY="0",
    )
    assert output.strip() == "The answer is written."
    assert (tmp_path / "answer.txt").read_text(encoding="utf-8") == "四十二"
    assert "six times seven" in upstream.requests[1].json["messages"][-1]["content"]
