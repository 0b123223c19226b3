import copy
import logging
import re
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from support.server import Server, create_completion

from ferrule import Agent, File, Hooks, Message, Model, Paused, ToolError, tool
from ferrule.completion.chunk_redactor import ChunkRedactor
from ferrule.events import Text
from ferrule.redaction import Redactor
from ferrule.testing import ScriptedModel, call

KEY = "sk-0123456789abcdef"
SECRET = "Zx81hunter2Qq"


@dataclass(frozen=True)
class Settings:
    key: str
    port: int = 80


class Account(BaseModel):
    settings: list[Settings]


def read_journal(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir()).decode(errors="replace")


@pytest.mark.parametrize("error_type", [RuntimeError, ToolError])
@pytest.mark.parametrize(
    "template",
    [
        "401 Client Error for url: https://api.test/v1?city=Paris&key={}",
        "GET /v1?access_token={}&x=1 failed",
        "https://api.test/?X-Amz-Signature={}",
        "cannot connect to postgresql://app:{}@db.test/shop",
        "redis://:p@ss{}@cache.test",
        "headers={{'Authorization': 'Bearer {}'}}",
        '{{"authorization": "Basic {}"}}',
        "X-Api-Key: {}",
        "host=db password={} user=app",
        "mysql://app:a/b{}@db.test/shop",
        "https://app.test/#access_token={}",
        "https://app.test/?next=https://api.test/?key={}",
        "https://api.telegram.org/bot123456:{}abcdef/sendMessage",
        "Authorization: APPCODE {}",
        "Authorization: SSWS {}",
        "Authorization: AWS4-HMAC-SHA256 Credential=AK/2020, SignedHeaders=host, Signature={}",
        'Authorization: Digest username="app", response="{}"',
        "PRIVATE-TOKEN: {}",
        "Cookie: theme=dark; session={}",
        "environment",
    ],
)
def test_a_tools_exception_loses_its_credentials(
    template, error_type, tmp_path, monkeypatch, caplog
):
    if template == "environment":
        monkeypatch.setenv("SHOP_CLIENT_SECRET", SECRET)
        template = "the server rejected {}"

    def fetch():
        raise error_type(template.format(SECRET))

    model, events = ScriptedModel(call("fetch"), "Sorry."), []
    agent = Agent(model, [fetch], journal=tmp_path / "runs.db", on_event=events.append)

    result = agent.run("Fetch")

    assert "[redacted]" in result.calls[0].text
    assert SECRET not in repr([model.requests, events, caplog.text, read_journal(tmp_path)])


@pytest.mark.parametrize(
    "text",
    [
        "404 for https://api.test/v1?city=Paris&keyword=monkey&max_tokens=5&author=someone",
        "KeyError: 'token'",
        "no such directory: .cache/lm-studio",
        "the bearer of this letter is unknown",
        "mail someone@example.test at http://example.test:8080/a@b",
    ],
)
def test_an_ordinary_error_is_unchanged(text, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "lm-studio")

    def fetch():
        raise ToolError(text)

    assert Agent(ScriptedModel(call("fetch"), "Sorry."), [fetch]).run("Go").calls[0].text == text


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": "lm-studio"},
        {"api_key": "not-needed"},
        {"api_key": "sk-no-key-required"},
        {"api_key": KEY, "headers": {"x-portkey-provider": "anthropic"}},
    ],
)
def test_a_placeholder_or_a_routing_header_is_no_secret(options):
    value = {"a": ".cache/lm-studio", "b": "not-needed", "c": "anthropic sk-no-key-required"}
    with Server(create_completion(calls=[("get", {})]), create_completion("Done.")) as server:
        model = Model("openai:m", base_url=server.url, **options)

        assert Agent(model, [tool(lambda: value, name="get")]).run("Go").calls[0].result is value


@pytest.mark.parametrize(
    "create_value",
    [
        lambda key: {"key": key, "ports": (1, 2)},
        Settings,
        lambda key: Account(settings=[Settings(key)]),
    ],
)
def test_a_redacted_result_keeps_its_type(create_value, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    get = tool(lambda: create_value(KEY), name="get")

    result = Agent(ScriptedModel(call("get"), "Done."), [get]).run("Go")

    assert result.calls[0].result == create_value("[redacted]")


def test_no_providers_key_is_stored_whichever_message_holds_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    saved = []
    tools = [
        tool(lambda key: saved.append(key), name="save"),
        tool(lambda: None, name="confirm", approval=True),
    ]
    model = ScriptedModel([KEY, call("save", key=KEY), call("confirm"), call("confirm")], KEY)
    agent = Agent(model, tools, instructions=KEY, metadata={"k": KEY}, journal=tmp_path / "runs.db")
    options = {"history": [f"Earlier {KEY}"], "run_id": "r"}
    with pytest.raises(Paused) as pause:
        agent.run(f"Why does {KEY} fail?", **options)
    first, second = pause.value.calls

    agent.resume("r", deny={first.id: KEY}, results={second.id: [KEY]})

    assert agent.run(f"Why does {KEY} fail?", **options).output == "[redacted]"
    assert KEY not in read_journal(tmp_path)
    assert saved == []  # A tool receives the values that the model wrote, or does not run.


def test_a_tools_traceback_reaches_the_logger_and_observers_only(caplog, tmp_path):
    def read_total(order):
        return order["total"]

    events, get_amount = [], tool(lambda: read_total({}), name="get_amount")
    model = ScriptedModel(call("get_amount"), "Sorry.")

    Agent(model, [get_amount], on_event=events.append, journal=tmp_path / "runs.db").run("Go")

    assert [(each.name, each.levelno) for each in caplog.records] == [("ferrule", logging.WARNING)]
    assert "read_total" in caplog.text and "read_total" in repr(events)
    assert "read_total" not in repr(model.requests) + read_journal(tmp_path)


@pytest.mark.parametrize("password", ["hunter2", "a'b\\c d+efgh"])
def test_a_short_or_escaped_password_from_the_environment_is_redacted(password, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", password)

    def connect():
        raise ToolError(f"{password} {[password]}")

    text = Agent(ScriptedModel(call("connect"), "Sorry."), [connect]).run("Go").calls[0].text

    assert text.replace('"', "'") == "[redacted] ['[redacted]']"


def test_each_key_in_an_environment_list_is_redacted(monkeypatch):
    monkeypatch.setenv("MAPS_API_KEYS", f"{KEY}, {SECRET}")

    def fetch():
        raise ToolError(f"{SECRET} has expired")

    result = Agent(ScriptedModel(call("fetch"), "Sorry."), [fetch]).run("Go")

    assert result.calls[0].text == "[redacted] has expired"


def test_a_key_reaches_no_observer_through_chunks_instructions_or_hooks(run, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)

    class AddKey(Hooks):
        def before_model_request(self, request, context):
            return copy.replace(request, messages=[*request.messages, Message("user", KEY)])

    for options in ({"instructions": KEY}, {"instructions": lambda _: KEY}, {"hooks": [AddKey()]}):
        events, model = [], ScriptedModel(["Use ", KEY[:8], KEY[8:], ", not ", KEY[:8]])

        run(Agent(model, on_event=events.append, **options), "Go")

        text = "".join(each.text for each in events if each.type == "text")
        assert text == f"Use [redacted], not {KEY[:8]}"
        assert KEY not in repr(events)


@given(st.lists(st.sampled_from([KEY, KEY[:3], KEY[:9], "a "])), st.integers(1, 30))
def test_chunks_of_any_size_lose_only_the_key(parts, size):
    text, redactor = "".join(parts), ChunkRedactor(Redactor([KEY]))

    events = redactor.redact_events([Text(text[i : i + size]) for i in range(0, len(text), size)])

    output = "".join(each.text for each in events + redactor.flush_buffer())
    expected = f"(?:{'|'.join(KEY[:length] for length in range(6))})\\[redacted\\]"
    assert re.fullmatch(text.replace(KEY, expected), output)


def test_a_key_reaches_no_partial_output_and_no_call_that_starts_early(monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    received = []
    look_up = tool(lambda key: received.append(key), name="look_up", read_only=True)
    replies = call("look_up", key=KEY), call("Settings", key=KEY), call("Settings", key="none")

    events = list(Agent(ScriptedModel(*replies), [look_up], output_type=Settings).stream("Go"))

    assert KEY[:6] not in repr(events)
    assert received == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_key_in_a_file_is_not_stored(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)

    def create_files(key):
        return File(f"KEY={key}".encode(encoding), name="env.txt"), File(
            url=f"https://a.test/{key}"
        )

    read = tool(lambda: create_files(KEY), name="read")
    agent = Agent(ScriptedModel(call("read"), "Done."), [read], journal=tmp_path / "runs.db")

    result = agent.run([Message("user", "Go", files=create_files(KEY))])

    started, *events = agent.journal.load_events(result.run_id)
    stored = next(each for each in events if each.type == "tool_result")
    assert started.input[0].files == stored.files == create_files("[redacted]")
    assert result.calls[0].result == create_files("[redacted]")


def test_an_exception_inside_a_result_loses_its_credentials():
    error = RuntimeError(f"401 for https://api.test/?key={SECRET} (attempt 1)")

    def generate_rows():
        yield 1
        raise error

    fetch = tool(lambda: {"gathered": [1, error], "rows": generate_rows()}, name="fetch")

    text = Agent(ScriptedModel(call("fetch"), "Sorry."), [fetch]).run("Go").calls[0].text

    assert text.count("?key=[redacted] (attempt 1)") == 2
