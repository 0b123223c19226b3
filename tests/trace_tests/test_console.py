import io
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unicodedata import category, east_asian_width

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.trace_events import create_detailed_events, create_interleaved_events, patch_cost

from ferrule import Agent, Context, Paused, ReplyError, StepLimitError, tool
from ferrule.events import CallResult
from ferrule.providers.backend import RawResponse, RawToolCall
from ferrule.testing import ScriptedModel, call
from ferrule.trace.console import Trace
from ferrule.trace.plain import visible


@tool
def echo(text: str) -> str:
    return text


@tool(approval=True)
def pay(amount: int) -> str:
    return "paid"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def create_echo_agent(text, **options):
    model = ScriptedModel(["Let me see.", call("echo", text=text)], "All done.")
    return Agent(model, [echo], **options)


def get_labels(output):
    return [row.split()[0] for row in output.getvalue().splitlines()]


@given(st.text(st.characters(max_codepoint=0x2070) | st.characters(categories=["Cs"])))
def test_visible_removes_all_control_characters(text):
    escaped = visible(text)
    assert not {c for c in escaped if category(c) in ("Cc", "Cs", "Zl", "Zp")} - {"\n", "\t"}
    assert visible(escaped) == escaped


def test_visible_escapes_controls_and_preserves_text():
    assert visible("\x1b[2J\x9b\u202e\u2066\r") == r"\x1b[2J\x9b\u202e\u2066\r"
    assert visible("成都\u3000👩‍💻\r\n\tنص") == "成都\u3000👩‍💻\n\tنص"


def test_verbose_prints_each_step_to_the_current_stderr(run, monkeypatch):
    agent = create_echo_agent("成都", verbose=True)
    monkeypatch.setattr(sys, "stderr", output := io.StringIO())
    run(agent, "Say it.")
    assert get_labels(output) == ["run", "step", "thought", "call", "result", "step", "done"]
    for part in ('echo(text="成都")', "echo: 成都", "Let me see.", "tokens in", "2 steps"):
        assert part in output.getvalue()
    assert "All done." not in output.getvalue() and "Say it." not in output.getvalue()


def test_stored_run_prints_like_the_live_run(tmp_path):
    live, stored = io.StringIO(), io.StringIO()
    agent = create_echo_agent(
        "x", on_event=Trace(live, dialogue=True), journal=tmp_path / "runs.db"
    )
    agent.run("Say it.", run_id="one")
    replay = Trace(stored, dialogue=True)
    for event in agent.journal.load_events("one"):
        replay(event)
    assert stored.getvalue() == live.getvalue()
    assert "Say it." in stored.getvalue() and "All done." in stored.getvalue()


def test_retries_repairs_refusals_and_failures_are_printed():
    repaired = RawResponse(calls=[RawToolCall("nope", "{}")], notes=["mended a quote"])
    model = ScriptedModel(ReplyError("it was empty", retryable=True), repaired)
    with pytest.raises(StepLimitError):
        Agent(model, [echo], max_steps=1, on_event=Trace(output := io.StringIO())).run("Go.")
    assert get_labels(output) == ["run", "retry", "step", "repair", "call", "refused", "failed"]
    assert "StepLimitError" in output.getvalue()


def test_sub_agent_pause_is_nested_and_leaves_no_state():
    model = ScriptedModel(call("pay", amount=17), "Paid.")
    clerk = Agent(model, [pay], name="clerk", description="Pays.")
    trace = Trace(output := io.StringIO())
    agent = Agent(ScriptedModel(call("clerk", task="Pay."), "Done."), [clerk], on_event=trace)
    with pytest.raises(Paused) as pause:
        agent.run("Pay.", run_id="r")
    (pending_call,) = pause.value.calls
    assert f"pay(amount=17) needs approval  id {pending_call.id}" in output.getvalue()
    assert not trace._runs
    agent.resume("r", approve=[pending_call.id])
    assert "\n  |   result   pay: paid" in output.getvalue()
    assert "\n  result   clerk: Paid." in output.getvalue()
    assert not trace._runs


def test_lines_of_concurrent_runs_follow_their_run_heading():
    barrier = Barrier(8)

    @tool
    def meet(who: str) -> str:
        barrier.wait(10)
        return who

    def respond(request):
        last = request.messages[-1]
        return call("meet", who=last.content) if last.role == "user" else "Met."

    agent = Agent(ScriptedModel(*[respond] * 16), [meet], on_event=Trace(output := io.StringIO()))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda id: agent.run(id, run_id=id), "abcdefgh"))
    heading, seen = None, []
    for words in map(str.split, output.getvalue().splitlines()):
        heading = words[1] if words[0] == "run" else heading
        seen += [(heading, words[2])] if words[0] == "result" else []
    assert sorted(seen) == [(id, id) for id in "abcdefgh"]


def test_result_cannot_inject_escapes_or_lines():
    create_echo_agent(
        "\x1b]0;x\x07\u202e\ndone  forged", on_event=Trace(output := io.StringIO())
    ).run("Go.")
    assert not set(output.getvalue()) & set("\x1b\x07\u202e")
    assert get_labels(output).count("done") == 1


def test_large_result_is_truncated_without_a_copy():
    event = CallResult("1", "dump", {}, "é\n" * 10_000_000)
    tracemalloc.start()
    Trace(output := io.StringIO())(event)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000 and "(20,000,000 characters)" in output.getvalue()


def test_closed_stream_does_not_end_the_run():
    (output := io.StringIO()).close()
    assert create_echo_agent("x", on_event=Trace(output)).run("Go.").output == "All done."


def test_ascii_stream_receives_escaped_text():
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    create_echo_agent("成", on_event=Trace(output)).run("Go.")
    assert rb"echo: \u6210" in output.buffer.getvalue()


@pytest.mark.parametrize(
    ("file", "no_color", "has_color"),
    [(FakeTerminal, "", True), (FakeTerminal, "1", False), (io.StringIO, "", False)],
)
def test_color_requires_a_terminal(monkeypatch, file, no_color, has_color):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    create_echo_agent("x", on_event=Trace(output := file())).run("Go.")
    assert ("\x1b[" in output.getvalue()) == has_color


def test_wide_characters_wrap_within_the_terminal(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    create_echo_agent("晴 天气" * 30, on_event=Trace(output := FakeTerminal())).run("Go.")
    rows = output.getvalue().splitlines()
    assert max(sum(1 + (east_asian_width(c) == "W") for c in row) for row in rows) <= 80
    assert output.getvalue().count("晴") == 60


def test_error_names_its_tool_once():
    @tool
    def divide(a: int, b: int) -> float:
        return a / b

    model = ScriptedModel([call("divide", a=1, b=0), call("divide", a=1)], "Sorry.")
    Agent(model, [divide], on_event=Trace(output := io.StringIO())).run("Divide.")
    text_by_label = dict(row.split(maxsplit=1) for row in output.getvalue().splitlines())
    assert text_by_label["error"].startswith("divide failed: ZeroDivisionError")
    assert text_by_label["refused"].startswith("divide was not run")


def print_events(events):
    trace = Trace(output := io.StringIO())
    for event in events:
        trace(event)
    return [" ".join(row.split()) for row in output.getvalue().splitlines()]


def test_interleaved_sub_agents_and_script_calls_follow_their_own_heading():
    assert [row for row in print_events(create_interleaved_events()) if row[0] == "|"] == [
        "| agent east openai:main, id e",
        "| agent west openai:main, id w",
        "| step 1 <1 ms, 10 tokens in, 5 out",
        "| call west_stock()",
        "| in east id e",
        "| step 1 <1 ms, 10 tokens in, 5 out",
        "| repair east note",
        "| call east_stock()",
        "| in west id w",
        "| result west_stock: 2 <1 ms",
        "| in run_python id s",
        "| call refund(order=7)",
        "| result refund: sent <1 ms",
        "| in east id e",
        "| result east_stock: 1 <1 ms",
    ]


def test_fallback_revision_progress_unknown_outcome_and_files_are_printed():
    assert print_events(create_detailed_events())[1:-1] == [
        "step 1 deepseek:backup <1 ms, 10 tokens in, 5 out",
        "call pay(amount=5)",
        "revised pay(amount=3) by approver",
        "progress pay: 1 of 2",
        "unknown pay: timed out <1 ms",
        "file receipt.pdf, application/pdf, 8 bytes",
    ]


def test_cost_is_read_once_and_includes_sub_agents(monkeypatch):
    reads = patch_cost(monkeypatch)
    assert print_events(create_interleaved_events())[-1].endswith("45 tokens, $0.0045")
    assert len(reads) == 1


def test_progress_of_a_running_tool_is_printed(run):
    @tool
    def import_rows(context: Context) -> str:
        context.report_progress("3 of 10")
        return "imported"

    model = ScriptedModel(call("import_rows"), "Done.")
    run(Agent(model, [import_rows], on_event=Trace(output := io.StringIO())), "Go.")
    assert get_labels(output) == ["run", "step", "call", "progress", "result", "step", "done"]
