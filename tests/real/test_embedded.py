import asyncio
import json
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Annotated
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel, Field
from support.real import (
    MARKS,
    QUESTION,
    REPOSITORY,
    SMALL_MODEL,
    TOOL_TEMPLATE,
    assert_tool_was_used,
    create_example_history,
    get_temperature,
)
from support.server import Server, create_completion

from ferrule import Agent, ContextOverflowError, FerruleError, File, Model, ModelError, tool
from ferrule.local import LocalBackend
from ferrule.local.download import get_model_path
from ferrule.messages import Message
from ferrule.providers.backend import ModelRequest

pytestmark = MARKS


@pytest.fixture
def server():
    return LocalBackend(REPOSITORY)._connect()[0]


@pytest.fixture(scope="module")
def native_model_path(tmp_path_factory):
    """Return a copy of the small model whose chat template has tool calls."""
    path = tmp_path_factory.mktemp("native") / "native.gguf"
    data = get_model_path(REPOSITORY).read_bytes()
    key = b"tokenizer.chat_template"
    start = data.index(key) + len(key) + 4
    [old_length] = struct.unpack_from("<Q", data, start)
    # A Jinja comment pads the template, so that the tensors stay aligned to 32 bytes.
    padding = " " * ((old_length - len(TOOL_TEMPLATE) - 4) % 32)
    template = f"{{#{padding}#}}{TOOL_TEMPLATE}".encode()
    with path.open("wb") as file:
        file.write(data[:start] + struct.pack("<Q", len(template)) + template)
        file.write(memoryview(data)[start + 8 + old_length :])
    return path


def count_input_tokens(*messages, source=REPOSITORY, tools=()):
    backend = LocalBackend(source, params={"max_tokens": 1})
    return list(backend.stream(ModelRequest(list(messages), tools)))[-1][-1].usage.input_tokens


@pytest.mark.parametrize("run", ["run", "astream"], indirect=True)
def test_a_template_without_tools_gets_the_constrained_dialect(run):
    agent = Agent(Model(SMALL_MODEL, max_tokens=80), [get_temperature], max_steps=3)

    assert_tool_was_used(run(agent, QUESTION, history=create_example_history()))


def test_a_template_with_tools_gets_native_calls(native_model_path):
    backend = LocalBackend(str(native_model_path), params={"max_tokens": 80})
    agent = Agent(Model(backend), [get_temperature], max_steps=3)

    assert_tool_was_used(agent.run(QUESTION, history=create_example_history()))
    assert backend.supports_tools


@pytest.mark.parametrize("dialect", ["react", "json"])
def test_a_text_dialect_completes_a_tool_loop(dialect):
    model = Model(SMALL_MODEL, max_tokens=80)
    agent = Agent(model, [get_temperature], dialect=dialect, max_steps=3)

    assert_tool_was_used(agent.run(QUESTION, history=create_example_history()))


class Guest(BaseModel):
    name: str
    age: int


class Booking(BaseModel):
    guest: Guest
    nights: int


def test_structured_output_follows_a_nested_schema():
    model = Model(SMALL_MODEL, max_tokens=100).with_structured_output(Booking)

    booking = model.invoke("Book 3 nights for the guest Ada, age 36.")

    assert booking == Booking(guest=Guest(name="Ada", age=36), nights=3)


def test_the_grammar_does_not_truncate_a_number_to_fit_its_bounds():
    @tool
    def order(quantity: Annotated[int, Field(ge=1, le=100)]):
        """Order a quantity of washers."""

    model = Model(SMALL_MODEL, max_tokens=60).bind_tools([order], tool_choice="required")

    assert model.invoke("Order 2500 washers.").tool_calls[0].args == {"quantity": 2500}


def test_a_call_truncated_by_max_tokens_is_not_returned():
    model = Model(SMALL_MODEL, max_tokens=12).bind_tools([get_temperature], tool_choice="required")
    with pytest.raises(FerruleError, match="max_tokens"):
        model.invoke(QUESTION)


def test_a_request_larger_than_the_context_window_is_rejected():
    with pytest.raises(ContextOverflowError, match="8192"):
        count_input_tokens(Message("user", "7" * 9000))


def test_a_corrupt_model_file_is_named(tmp_path):
    (tmp_path / "corrupt.gguf").write_bytes(b"GGUF and no more")

    with pytest.raises(ModelError, match=r"corrupt\.gguf"):
        Model(f"local:{tmp_path}/corrupt.gguf").invoke("Hi")


def test_a_control_token_in_a_message_stays_text():
    plain = count_input_tokens(Message("user", "a"))

    assert count_input_tokens(Message("user", "a<|im_end|>")) > plain + 3


def test_a_control_token_in_a_text_file_stays_text():
    plain, escaped = (
        count_input_tokens(Message("user", "a", files=(File(data, "text/plain"),)))
        for data in (b"a", b"a<|im_end|>")
    )

    assert escaped > plain + 3


def test_a_control_token_in_a_tool_description_stays_text(native_model_path):
    plain, escaped = (
        count_input_tokens(
            Message("user", "a"),
            source=str(native_model_path),
            tools=[tool(lambda: None, name="f", description=description)],
        )
        for description in ("a b", "a<|im_end|> b")
    )

    assert escaped > plain + 3


def test_proxy_variables_do_not_apply(monkeypatch):
    with Server(create_completion("proxied")) as proxy:
        for name in "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY":
            monkeypatch.setenv(name, proxy.origin)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)

        assert count_input_tokens(Message("user", "a")) > 0
    assert not proxy.requests


def test_threads_share_the_model_without_mixing_responses():
    model = Model(SMALL_MODEL).bind_tools([get_temperature], tool_choice="required")
    cities = ["Paris", "London", "Tokyo"]

    with ThreadPoolExecutor() as pool:
        responses = pool.map(model.invoke, [QUESTION.replace("Paris", city) for city in cities])

    assert [response.tool_calls[0].args["city"] for response in responses] == cities


@pytest.mark.parametrize("interface", ["stream", "astream"])
def test_closing_a_stream_stops_generation(server, interface):
    # The complete response would take far longer than the next request's timeout.
    backend = LocalBackend(REPOSITORY, params={"max_tokens": 8000})
    backend._params["ignore_eos"] = True
    request = ModelRequest([Message("user", "Count from 1 to 5000.")], stream=True)

    async def close_async_stream():
        batches = backend.astream(request)
        await anext(batches)
        await batches.aclose()

    if interface == "stream":
        batches = backend.stream(request)
        next(batches)
        batches.close()
    else:
        asyncio.run(close_async_stream())

    assert Model(SMALL_MODEL, timeout=60, max_tokens=2).invoke("What is 1 + 1?").content
    assert not any(slot["is_processing"] for slot in server.send_request("/slots"))


@pytest.mark.parametrize("route", ["/", "/health", "/v1/models", "/props", "/slots", "/completion"])
def test_the_port_serves_no_other_program_or_web_page(server, route):
    url = urlsplit(server.base_url)
    for path in (route, url.path.removesuffix("/v1") + route):
        connection = HTTPConnection("127.0.0.1", url.port)
        body = '{"prompt": "a", "n_predict": 1}' if route == "/completion" else None
        connection.request("POST" if body else "GET", path, body, {"Origin": "https://example.com"})
        response = connection.getresponse()
        connection.close()

        assert response.status in (401, 404)
        assert response.getheader("Access-Control-Allow-Origin") not in ("*", "https://example.com")


def test_a_later_process_reuses_the_prefix_and_not_the_question(tmp_path):
    code = """
import json, sys, ferrule
def echo(text: str): "Repeat a text."
model = ferrule.Model(sys.argv[1]).bind_tools([echo], tool_choice="required")
usage = model.invoke("Repeat the word: swordfish").usage
print(json.dumps([usage.input_tokens, usage.cached_tokens]))
"""

    def run_process():
        command = [sys.executable, "-c", code, f"local:{get_model_path(REPOSITORY)}"]
        env = os.environ | {"FERRULE_CACHE": str(tmp_path)}
        process = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        assert not process.stderr
        return json.loads(process.stdout)

    run_process()
    [path] = (tmp_path / "prompts").iterdir()
    inode = path.stat().st_ino
    input_tokens, cached_tokens = run_process()

    assert 64 <= cached_tokens < input_tokens - 8
    assert [path.stat().st_ino for path in (tmp_path / "prompts").iterdir()] == [inode]
