import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from dataclasses import dataclass
from html import escape, unescape
from html.parser import HTMLParser

import pytest
from support.trace_events import create_detailed_events, create_interleaved_events, patch_cost

from ferrule import Agent, File, Image, Message, PendingCall, ToolCall, tool
from ferrule.events import (
    CallResult,
    CallRevised,
    CallStarted,
    ModelResponded,
    Note,
    Retry,
    RunEnded,
    RunResumed,
    RunStarted,
    ToolProgress,
)
from ferrule.testing import ScriptedModel, call
from ferrule.trace.page import fragment, page
from ferrule.trace.timeline import Timeline

PIXEL = b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
MARKUP = "\"'></title></style><script>top.ran=1</script><img src=x onerror=top.ran=1>\x1b"
DAY = 86400


def create_response(step, *calls, text="", **fields):
    return ModelResponded(step, Message("assistant", text, list(calls)), seconds=1, **fields)


def create_paused_run_events():
    """One second each of model, tool, sub-agent's model and model, around a pause."""
    pay, clerk = ToolCall("pay", {}, "1"), ToolCall("clerk", {}, "2")
    later = 3 * DAY
    return [
        RunStarted("m", [Message("user", "Pay.")], run_id="r"),
        create_response(1, pay, clerk, at=1),
        RunEnded("paused", pending=[PendingCall("1", "pay", {}, "approval")], at=1),
        RunResumed("m", at=later),
        CallStarted("1", at=later),
        CallResult("1", "pay", {}, "[image]", images=(Image(PIXEL),), seconds=1, at=later + 1),
        RunStarted("m", [], path=("2",), agent="clerk", at=later + 1),
        create_response(1, text="Filed.", path=("2",), at=later + 2),
        RunEnded("done", path=("2",), at=later + 2),
        CallResult("2", "clerk", {}, "Filed.", seconds=1, at=later + 2),
        create_response(2, text="Paid.", at=later + 3),
        RunEnded("done", at=later + 3),
    ]


def create_events_with_text(text):
    images = (Image(url=text), Image(PIXEL, f"image/{text}"))
    tool_call = ToolCall(text, {text: text}, text)
    return [
        RunStarted(text, [Message("user", text, images=images)], run_id=text),
        Note(text),
        Retry(text),
        ModelResponded(
            1, Message("assistant", text, [tool_call], reasoning=text), model=f"{text}2"
        ),
        RunStarted(text, [], path=(text,), agent=text),
        CallResult(text, text, tool_call.args, text, images=images),
        CallResult(text, text, tool_call.args, text, is_error=True),
        CallRevised(text, text, tool_call.args, text),
        ToolProgress(text, text, text),
        CallResult(
            text, text, {}, text, files=(File(b"1", text, name=text),), unknown_outcome=True
        ),
        RunEnded("paused", pending=[PendingCall(text, text, tool_call.args, "approval")]),
        RunResumed(text),
        RunEnded("failed", text, text),
    ]


def parse_structure(html):
    parser, elements = HTMLParser(), []
    parser.handle_starttag = lambda tag, attrs: elements.append((tag, [name for name, _ in attrs]))
    parser.feed(html)
    return elements


@pytest.fixture
def evaluate_in_browser(tmp_path):
    """Open HTML in a frame, and return the value of a script that inspects it."""
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None
    )
    if not executable:
        pytest.skip("Chromium is not on PATH")

    def evaluate_script(html, script, *flags):
        (tmp_path / "probe.html").write_text(
            f'<meta charset="utf-8"><iframe width=1000 height=900 srcdoc="{escape(html)}"></iframe>'
            "<output></output><script>onload = () => { const doc = frames[0].document;"
            "const all = (query) => [...doc.querySelectorAll(query)];"
            f"document.querySelector('output').textContent = JSON.stringify({script}) }}</script>",
            encoding="utf-8",
        )
        command = [executable, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
        command += ["--disable-background-networking", "--disable-component-update"]
        command += ["--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", *flags]
        command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command += ["--dump-dom", (tmp_path / "probe.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=90).stdout.decode()
        return json.loads(unescape(re.findall("<output>(.*?)</output>", dom)[-1]))

    return evaluate_script


@pytest.mark.parametrize("render", [page, fragment])
def test_markup_in_any_field_adds_no_element_or_attribute(render):
    html = render(create_events_with_text(MARKUP))
    assert parse_structure(html) == parse_structure(render(create_events_with_text("plain")))


def test_page_loads_no_external_resource():
    html = page(create_events_with_text("https://example.invalid/a.png"))
    assert "default-src 'none'" in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}


def test_every_prefix_of_a_run_renders():
    events = create_paused_run_events()
    pages = [page(events[:end]) for end in range(len(events) + 1)]
    assert ">unfinished<" in pages[0] and ">paused<" in pages[3] and ">done<" in pages[-1]
    assert "no result recorded" in pages[5]


def test_crash_renders_as_a_wait_and_a_call_without_result():
    events = [*create_paused_run_events()[:2], CallStarted("1", at=1), RunResumed("m", at=DAY + 1)]
    for part in ("interrupted", "after 1.0 days", "no result recorded"):
        assert part in page(events)


def test_notebook_view_truncates_long_values():
    dump = tool(lambda: "x" * 1_000_000, name="dump")
    html = Agent(ScriptedModel(call("dump"), "成都晴"), [dump]).run("天气？")._repr_html_()
    assert "天气？" in html and "成都晴" in html and "(1,000,000 characters)" in html
    assert len(html) < 50_000


def test_browser_compresses_a_pause_and_indents_a_sub_agent(evaluate_in_browser):
    measurements = evaluate_in_browser(
        page(create_paused_run_events()),
        """{
            track: all('.f-track')[0].offsetWidth,
            bars: all('.f-model .f-bar, .f-tool .f-bar').map(e => [e.offsetLeft, e.offsetWidth]),
            titles: all('.f-model .f-title').map(e => e.offsetLeft),
            image: all('img')[0].naturalWidth,
            text: doc.body.innerText,
        }""",
    )
    assert len(measurements["bars"]) == 4 and sorted(measurements["bars"]) == measurements["bars"]
    assert all(0.2 < width / measurements["track"] <= 0.25 for _, width in measurements["bars"])
    assert measurements["titles"][1] > measurements["titles"][0] == measurements["titles"][2]
    assert measurements["image"] == 1 and "waiting 3.0 days" in measurements["text"]


def test_browser_applies_the_dark_color_scheme(evaluate_in_browser):
    script = "getComputedStyle(all('.f-head')[0]).color"
    assert evaluate_in_browser(page([]), script, "--force-dark-mode") == "rgb(255, 255, 255)"


def test_browser_runs_no_script_and_fragment_styles_only_itself(evaluate_in_browser):
    measurements = evaluate_in_browser(
        "<details><summary class='f-head'><img></summary></details>"
        + fragment(create_events_with_text(MARKUP)),
        """{
            ran: Boolean(window.ran),
            text: doc.body.innerText,
            styled: [...doc.styleSheets[0].cssRules].flatMap(rule => all(rule.selectorText))
                .map(element => Boolean(element.closest('.ferrule-run'))),
        }""",
    )
    assert not measurements["ran"] and "<script>top.ran=1</script>" in measurements["text"]
    assert set(measurements["styled"]) == {True}


def test_answer_is_the_direct_result_or_the_structured_output():
    @dataclass
    class Bill:
        total: int

    find_order = tool(lambda id: "shipped", name="find_order", return_direct=True)
    direct = Agent(ScriptedModel(call("find_order", id=7)), [find_order]).run("Where is it?")
    structured = Agent(ScriptedModel(call("Bill", total=3)), output_type=Bill).run("Total?")
    assert Timeline(direct.events).answer == "shipped"
    assert json.loads(Timeline(structured.events).answer) == {"total": 3}


def test_interleaved_sub_agents_and_script_calls_follow_their_own_row():
    assert [(row.depth, row.title) for row in Timeline(create_interleaved_events()).rows] == [
        (0, "step 1"),
        (0, "east()"),
        (1, "repair"),
        (1, "step 1"),
        (1, "east_stock()"),
        (0, "west()"),
        (1, "step 1"),
        (1, "west_stock()"),
        (0, "run_python()"),
        (1, "refund(order=7)"),
    ]


def test_page_shows_fallback_revision_progress_unknown_outcome_files_and_cost(monkeypatch):
    reads = patch_cost(monkeypatch)
    html = page(create_detailed_events())
    for text in ("step 1 (deepseek:backup)", "revised by approver", "pay(amount=3)", "1 of 2"):
        assert f">{text}<" in html
    for text in ("Unknown outcome", "receipt.pdf, application/pdf, 8 bytes", "$0.0015"):
        assert f">{text}<" in html
    assert len(reads) == 1
