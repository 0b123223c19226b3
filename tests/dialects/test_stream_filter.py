import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.markup import (
    FAMILIES,
    MARKED,
    TOOLS,
    TURNS,
    create_request,
    encode_json,
    get_visible_text,
    run_stream,
)

from ferrule.dialects import get_dialect
from ferrule.events import Text

ANSWER = "Use `<tool_call>` as in:\n```xml\n<tool_call>{}</tool_call>\n```\nIf a[0] < 2. 好😀 " * 4
FRAGMENTS = [
    *("Hi", " ", "\n", ". ", "`", "```", "```py\n", "<", "[", "{", '"', "<think>", "</think>"),
    *("<|im_end|>", "<s>", "</s>", "<tool_call>", "Thought: ", "Final Answer: ", "**", "now"),
    *("<|channel|>final<|message|>", "<|channel|>analysis<|message|>", "<|end|>", "Action: "),
    *("### Thought\n", "### Action\n", "### Final Answer\n", '"{\\"action\\": '),
    *('{"action": "final", "input": "', '"}', "\\n", "x" * 210, MARKED["hermes"]("now", {})),
]


@pytest.mark.parametrize("name", ["native", "react", "json"])
@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join), st.integers(1, 9))
def test_splitting_changes_nothing(name, text, size):
    for chunks in ([text], [text[i : i + size] for i in range(0, len(text), size)]):
        fed_events, final_events, parsed = run_stream(chunks, name)
        assert get_visible_text(fed_events + final_events).strip() == parsed.content.strip()
        if name == "native" and "</think>" not in text and not text.lstrip("[ \n").startswith("{"):
            assert "retry" not in [event.type for event in fed_events + final_events]


@pytest.mark.parametrize("family", [*FAMILIES, *TURNS])
def test_markup_is_never_emitted_at_any_split(family):
    preamble = "One moment. " if family in MARKED else ""
    text = preamble + (FAMILIES | TURNS)[family]("book", {"room": "204"})
    for chunks in [list(text), *([text[:i], text[i:]] for i in range(len(text)))]:
        fed_events, final_events, parsed = run_stream(
            chunks, family if family in TURNS else "native"
        )
        assert (
            "".join(e.text for e in fed_events + final_events if e.type != "reasoning").strip()
            == preamble.strip()
        )
        assert len(parsed.calls) == 1


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize(
    ("name", "text", "thought"),
    [
        ("native", ANSWER, ""),
        ("native", f"<think>Hm.</think>\n{ANSWER}<|im_end|>", "Hm."),
        ("react", ANSWER, ""),
        ("react", f"**Thought:** Hm.\n**Final Answer:** {ANSWER}", "Hm."),
        ("react", f"### Thought\nHm.\n### Final Answer\n{ANSWER}", "Hm."),
        ("react", f"Hm.\nFinal Answer: {ANSWER}", "Hm."),
        ("json", encode_json({"thought": "Hm.", "action": "final", "input": ANSWER}), "Hm."),
        ("json", f"```json\n{encode_json({'action': 'final', 'input': ANSWER})}\n```", ""),
    ],
    ids=range(8),
)
def test_an_answer_streams_incrementally(name, text, thought, size):
    fed_events, final_events, _ = run_stream(
        [text[i : i + size] for i in range(0, len(text), size)], name
    )
    assert get_visible_text(fed_events).strip() == ANSWER.strip()
    assert "retry" not in [event.type for event in fed_events + final_events]
    assert "".join(e.text for e in fed_events if e.type == "reasoning").strip() == thought


def test_an_answer_in_json_streams_too():
    text = '{"name": "Ada", "born": 1815}'
    assert get_visible_text(run_stream(list(text))[0]) == text


def test_a_closer_with_no_opener_retracts_emitted_text():
    fed_events, _, _ = run_stream(["Hm", ".</th", "ink>", "Yes."])
    assert [event.type for event in fed_events] == ["text", "text", "retry", "reasoning", "text"]
    assert get_visible_text(fed_events) == "Yes."


def test_prose_is_returned_as_the_same_event():
    stream_filter, event = (
        get_dialect("native").create_stream_filter(create_request(), TOOLS),
        Text(" world"),
    )
    stream_filter.feed(Text("Hello"))
    assert stream_filter.feed(event)[0] is event


def test_a_plain_native_run_loads_no_parser():
    program = """
import sys
from ferrule.providers.backend import RawToolCall, RawResponse, ModelRequest
from ferrule.dialects import get_dialect
from ferrule.events import Text
from ferrule.tools import Toolset
tools = Toolset([{"name": "now", "description": "x", "parameters": {"type": "object"}}])
native, request = get_dialect("native"), ModelRequest([], tools.tools)
assert native.parse_response(RawResponse(calls=[RawToolCall("now", "{}")]), request, tools).calls
screen = native.create_stream_filter(request, tools)
assert screen.feed(Text("It is noon."))
screen.finish(native.parse_response(RawResponse("It is noon."), request, tools))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "dialects.native" in loaded
    assert not any(name in loaded for name in ("markup.", "json_parser", "dialects.scanner"))
