import threading
from io import StringIO
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import Reply, create_chunk, create_completion, encode_event

from ferrule.cli import markdown
from ferrule.events import Retry, Text

PAY = create_completion(calls=[("pay", {"to": "Li", "amount": 5})])
DOCUMENT = "# 标题\n\nUse <name>.\n\n1. one\n\n   more\n\n2. two\n\n```\na\n\n# b\n```\n\n**End**"


def get_sent_texts(server):
    return [message["content"] for message in server.requests[-1].json["messages"]]


def render_markdown(*events):
    file = StringIO()
    view = markdown.LiveMarkdown(file)
    for item in events:
        view(item)
    view.close()
    return [line.strip() for line in file.getvalue().splitlines() if line.strip()]


def test_piped_lines_are_turns_and_an_error_ends_only_its_turn(cli):
    server = cli.start_server(create_completion("一"), Reply({}, 401), create_completion("三"))
    completed = cli("chat", input="one\n\ntwo\nthree\n", exit_code=3)
    assert completed.stdout == "一\n三\n"
    assert get_sent_texts(server) == ["one", "一", "three"]


def test_continue_restores_conversation_and_options(cli):
    server = cli.start_server(create_completion("Yes."))
    cli("chat", "-i", "Be brief", input="old\n/new\nfirst\n/exit\nnever\n")
    cli("ask", "aside")
    cli("chat", "-c", input="second\n", cwd=cli.home)
    assert get_sent_texts(server) == ["Be brief", "first", "Yes.", "second"]


def test_end_of_input_denies_approval(cli, read_payments):
    cli.start_server(PAY, create_completion("Not paid."))
    assert cli("chat", "-t", "shop.py", input="Pay\n").stdout == "Not paid.\n"
    assert read_payments() == []


def test_terminal_supports_streaming_cancellation_line_editing_and_approval(cli, read_payments):
    finished = threading.Event()

    def generate_stalled_chunks():
        yield encode_event(create_chunk({"content": "Half **an** answer"}))
        finished.wait(60)

    server = cli.start_server(
        create_completion("记住了"),
        Reply(chunks=generate_stalled_chunks()),
        PAY,
        create_completion("Paid."),
    )
    terminal = cli.open_terminal("chat", "-t", "shop.py")
    terminal.send_keys("我叫李四\x7f明\r", after=">")
    terminal.wait_for_text("记住了")
    terminal.send_keys("stall\r", after=">")
    terminal.send_keys("\x03", after="Half an answer")
    terminal.wait_for_text("Stopped.")
    finished.set()
    terminal.send_keys("pay\r", after=">")
    terminal.send_keys("ｙ\r", after="Run it?")
    terminal.wait_for_text("Paid.")
    terminal.send_keys("\x04", after=">")
    terminal.wait_for_text("ferrule chat -c")

    assert terminal.process.wait(30) == 0
    assert get_sent_texts(server)[:3] == ["我叫李明", "记住了", "pay"]
    assert read_payments() == ["Li 5"]
    (history,) = cli.home.rglob("history")
    assert "我叫李明" in history.read_text()
    assert history.stat().st_mode & 0o777 == 0o600


@given(st.lists(st.integers(0, len(DOCUMENT)), max_size=8))
def test_markdown_is_independent_of_chunk_boundaries(split_points):
    boundaries = [0, *sorted(split_points), len(DOCUMENT)]
    chunks = [Text(DOCUMENT[start:end]) for start, end in pairwise(boundaries)]
    assert render_markdown(*chunks) == [
        "标题",
        "Use <name>.",
        "1 one",
        "more",
        "2 two",
        "a",
        "# b",
        "End",
    ]


def test_retried_and_sub_agent_text_is_not_rendered():
    events = Text("Wrong"), Retry("cut"), Text("Aside", path=("call_1",)), Text("Right\x1b[2J")
    assert render_markdown(*events) == [r"Right\x1b[2J"]


def test_retry_marks_printed_text_as_discarded():
    first, notice, last = render_markdown(Text("Wrong\n\nmore"), Retry("cut"), Text("Right"))
    assert (first, last) == ("Wrong", "Right")
    assert "discarded" in notice


def test_parsing_cost_is_linear(monkeypatch):
    parse, sizes = markdown._PARSER.parse, []
    monkeypatch.setattr(markdown._PARSER, "parse", lambda t: sizes.append(len(t)) or parse(t))
    text = "Some words in a paragraph.\n\n" * 500
    assert (
        len(render_markdown(*(Text(text[index : index + 3]) for index in range(0, len(text), 3))))
        == 500
    )
    assert sum(sizes) < 2 * len(text)


def test_unknown_command_prints_help_and_path_is_a_question(cli):
    server = cli.start_server(create_completion("A file."))
    assert "/new starts a new conversation" in cli("chat", input="/clear\n/etc/hosts\n").stderr
    assert get_sent_texts(server) == ["/etc/hosts"]


@pytest.mark.parametrize(("count", "is_highlighted"), [(10, True), (1000, False)])
def test_long_code_block_is_complete_and_not_highlighted(monkeypatch, count, is_highlighted):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    output = "".join(render_markdown(Text("```python\n" + "total = price + 1\n" * count + "```")))
    assert output.count("price") >= count
    assert ("total = price + 1" not in output) == is_highlighted
