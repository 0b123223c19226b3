"""Three wire protocols against llama.cpp's standalone server."""

import re
import shutil
import subprocess
import threading

import pytest
from support.real import (
    MARKS,
    QUESTION,
    REPOSITORY,
    TOOL_TEMPLATE,
    assert_tool_was_used,
    create_example_history,
    get_temperature,
)

from ferrule import Agent, Model
from ferrule.local.download import get_model_path

pytestmark = MARKS

API_KEY = "a-key-for-this-test"


@pytest.fixture(scope="module")
def url():
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH (conda-forge has it, in llama.cpp)")
    command = [
        "llama-server",
        "-m",
        get_model_path(REPOSITORY),
        "--chat-template",
        TOOL_TEMPLATE,
        "--jinja",
    ]
    command += ["--host", "127.0.0.1", "--port", "0", "--api-key", API_KEY, "--offline"]
    # One thread does not spin waiting for another on a busy machine.
    command += ["--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--no-warmup"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, **pipes) as server:
        reader = threading.Thread(target=server.stdout.read)
        try:
            log = ""
            while not (match := re.search(r"listening on (http://[\d.:]+)", log)):
                line = server.stdout.readline()
                assert line, f"llama-server did not start:\n{log}"
                log += line
            reader.start()
            yield match[1]
        finally:
            server.kill()
            if reader.is_alive():
                reader.join()


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("openai:x", {}), ("openai:x", {"protocol": "responses"}), ("anthropic:x", {})],
    ids=["chat", "responses", "messages"],
)
def test_a_protocol_completes_a_tool_loop(url, name, options, streamed):
    model = Model(
        name, base_url=f"{url}/v1", api_key=API_KEY, temperature=0, max_tokens=80, **options
    )
    agent = Agent(model, tools=[get_temperature], dialect="native", max_steps=3)

    if streamed:
        result = list(agent.stream(QUESTION, history=create_example_history()))[-1].result
    else:
        result = agent.run(QUESTION, history=create_example_history())

    assert_tool_was_used(result)
