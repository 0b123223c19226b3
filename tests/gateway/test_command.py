"""`ferrule gateway` in a subprocess."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest
from support.gateway import ChatClient, GatewayServer
from support.real import QUESTION, SMALL_MODEL, create_example_history, get_temperature
from support.server import Reply, Server, create_completion

from ferrule.providers.encoder import EncoderConfig
from ferrule.providers.openai_chat import ChatEncoder

COMMAND = [sys.executable, "-m", "ferrule", "gateway", "--port", "0"]


@contextmanager
def start_command(directory, *arguments, **variables):
    with subprocess.Popen(
        [*COMMAND, *arguments], cwd=directory, env=variables, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            first_line = process.stderr.readline()
            port = re.search(r"at http://127\.0\.0\.1:(\d+)$", first_line)
            assert port, first_line
            yield GatewayServer(port[1]), process.stderr
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_command_serves_models_with_a_fallback_and_logs(tmp_path):
    def answer_request(request):
        name = request.json["model"]
        return (
            Reply("down", 503, {"retry-after": "60"}) if name == "down" else create_completion(name)
        )

    arguments = ["-m", "openai:up", "-m", "openai:down", "--fallback", "openai:spare"]
    with (
        Server(answer_request) as upstream,
        start_command(tmp_path, *arguments, OPENAI_BASE_URL=upstream.url) as (gateway, stderr),
    ):
        assert [ChatClient(gateway).ask("Hi", model=n).text for n in ("up", "down")] == [
            "up",
            "spare",
        ]
        lines = [stderr.readline() for _ in range(4)]
    assert lines[0].strip() == f"OPENAI_BASE_URL={gateway.origin}/v1"
    assert "chat model=openai:up status=200" in lines[2]
    assert "fell back to openai:spare" in lines[3]


def test_token_is_read_from_the_environment(tmp_path):
    with Server(create_completion("Hello.")) as upstream:
        variables = {"OPENAI_BASE_URL": upstream.url, "FERRULE_GATEWAY_TOKEN": "secret"}
        with start_command(tmp_path, FERRULE_MODEL="openai:test", **variables) as (gateway, _):
            with pytest.raises(openai.AuthenticationError):
                gateway.openai.models.list()
            assert gateway.openai.with_options(api_key="secret").models.list().data


def test_other_address_requires_a_token(tmp_path):
    with Server() as upstream:
        process = subprocess.run(
            [*COMMAND, "-m", "openai:test", "--host", "0.0.0.0"],
            cwd=tmp_path,
            env={"OPENAI_BASE_URL": upstream.url},
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert process.returncode == 2
    assert "FERRULE_GATEWAY_TOKEN" in process.stderr


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_sdk_completes_a_tool_loop_on_the_embedded_model(tmp_path):
    calls = []
    encoder = ChatEncoder(EncoderConfig("test", "test"))
    history = [json.loads(bytes(encoder.encode_message(m)[1])) for m in create_example_history()]

    def execute_call(name, args):
        calls.append((name, args))
        return get_temperature(**args)

    with start_command(tmp_path, "-m", SMALL_MODEL, **os.environ) as (gateway, _):
        client = ChatClient(gateway, True, [get_temperature], history=history)
        answer = client.run_loop(QUESTION, execute_call, max_turns=2)
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
        with pytest.raises(openai.BadRequestError, match="an image"):
            ChatClient(gateway).ask([image])
    assert calls == [("get_temperature", {"city": "Paris"})]
    assert "23" in answer
