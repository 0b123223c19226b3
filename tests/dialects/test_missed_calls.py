"""Calls that do not run must be reported, and drafts, copies and examples must not run."""

import pytest
from support.markup import (
    MARKED,
    TOOLS,
    create_request,
    get_visible_text,
    list_runnable_calls,
    parse_text,
    run_stream,
)

from ferrule import Agent, Tool, tool
from ferrule.dialects import extract_calls, parse_streamed_call
from ferrule.dialects.markup.tokens import DRAFT_TAGS, REASONING_TAGS, STOP_TOKENS
from ferrule.messages import Message
from ferrule.providers.backend import RawToolCall
from ferrule.testing import ScriptedModel, call
from ferrule.tools import Toolset

GRAZ = ("weather", {"city": "Graz"})
BARE = '{"name": "weather", "arguments": {"city": "Graz"}}'
TAGGED = f"<tool_call>{BARE}</tool_call>"
NATIVE_CALLS = [RawToolCall("weather", '{"city": "Graz"}', "a")]
UNMARKED_CALLS = [
    BARE,
    f"[{BARE}]",
    '[weather(city="Graz")]',
    "<acme_call>weather<k>city</k><v>Graz</v></acme_call>",
    '<weather city="Graz"/>',
    f"```json\n{BARE}\n```",
]
MISSED_CALLS = [
    f"{BARE}\nI will report back.",
    f"{BARE} One moment.",
    f"[{BARE}]\n\n请稍等。",
    f"Let me check.\n{BARE}\nOne moment.",
    'weather(city="Graz")\nOne moment.',
    f"```json\n{BARE}\n```",
    f"```json {BARE}```",
    f"```\n[{BARE}]\n```\n",
    f"~~~xml\n{TAGGED}\n~~~",
    '```xml\n<weather city="Graz"/>\n```',
    "```tool_code\nweather(city='Graz')\n```",
    "Let me check.\n```tool_code\nprint(default_api.weather(city='Graz'))\n```",
    f"```python\nx = 1\n{TAGGED}",
    f"The script:\n```sh\nls\n\nNow the forecast. {MARKED['qwen'](*GRAZ)}",
]
ANSWERS = [
    f"{BARE} is the request.",
    f"{BARE} 是请求体。",
    f"The request:\n\n{BARE}\n\nIt names a city.",
    f"Like this:\n```json\n{BARE}\n```",
    f"```json\n{BARE}\n```\nThat is the request.",
    '```python\nweather(city="Graz")\n```',
    '```python\nweather(city="Graz")\nprint("unfinished',
    '```json\n{"name": "weather", "description": "Forecast.", "parameters": {}}\n```',
    '```json\n{"name": "forecast", "arguments": {"topic": "weather"}}\n```',
    '```json\n{"city": "Graz", "weather": "sunny"}\n```',
    "```xml\n<weather>sunny</weather>\n```",
    'weather(city="Graz") returned rain.',
    "These exist.\nnow()\nweather(city)",
    "<answer>Rain</answer><source>weather</source><city>Graz</city>",
]


@pytest.mark.parametrize("text", MISSED_CALLS)
def test_a_call_that_does_not_run_is_requested_again(text):
    parsed = parse_text(text)
    assert not parsed.calls
    assert "the call to weather" in parsed.feedback


@pytest.mark.parametrize("text", ANSWERS)
def test_an_answer_that_contains_call_syntax_is_accepted(text):
    parsed = parse_text(text)
    assert (parsed.content, parsed.calls, parsed.feedback) == (text, [], "")


@pytest.mark.parametrize(
    ("question", "is_example"),
    [
        ("Give me an example for Graz.", True),
        ("Write the JSON call for Graz.", True),
        ("Prepare it, but don't run it.", True),
        ("给我一个示例", True),
        (f"Reformat {BARE}", True),
        ("Show me the weather in Graz.", False),
        ("Mail the forecast to a@example.com", False),
    ],
)
@pytest.mark.parametrize("text", [f"```json\n{BARE}\n```", f"Sure.\n{BARE}"])
def test_an_unmarked_call_is_the_answer_if_the_user_asked_for_it(text, question, is_example):
    parsed = parse_text(text, request=create_request(Message("user", question)))
    assert (parsed.calls, not parsed.feedback) == ([], is_example)


def test_a_fenced_call_runs_once_after_the_model_sends_it_again():
    model = ScriptedModel(f"```json\n{BARE}\n```", call("weather", city="Graz"), "Rain.")
    result = Agent(model, TOOLS.tools).run("Weather in Graz?")
    assert (result.output, [each.args for each in result.calls]) == ("Rain.", [GRAZ[1]])


@pytest.mark.parametrize("second", UNMARKED_CALLS)
def test_a_second_call_is_reported_unless_it_is_a_copy(second):
    copied = parse_text(f"{TAGGED}\n{second}")
    assert (list_runnable_calls(copied), copied.feedback) == ([GRAZ], "")
    other = parse_text(f"{TAGGED}\n{second.replace('Graz', 'Linz')}")
    assert list_runnable_calls(other) == [GRAZ]
    assert "was not run" in other.feedback


@pytest.mark.parametrize("text", [*UNMARKED_CALLS, *(write(*GRAZ) for write in MARKED.values())])
def test_a_leaked_call_beside_a_native_call_is_reported_unless_it_is_a_copy(text):
    copied = parse_text(text, calls=NATIVE_CALLS)
    assert (list_runnable_calls(copied), copied.feedback) == ([GRAZ], "")
    other = parse_text(text.replace("Graz", "Linz"), calls=NATIVE_CALLS)
    assert list_runnable_calls(other) == [GRAZ]
    assert "was not run" in other.feedback


@pytest.mark.parametrize("text", [f"[{BARE}]]", f"{BARE}]", f"{BARE}}}\n"])
def test_extra_closing_brackets_are_ignored(text):
    assert list_runnable_calls(parse_text(text)) == [GRAZ]


@pytest.mark.parametrize(("opener", "closer"), [*REASONING_TAGS.items(), *DRAFT_TAGS.items()])
def test_a_draft_in_reasoning_does_not_run(opener, closer):
    text = f"{opener}\nMaybe {TAGGED}, but no.{closer}No need."
    fed_events, final_events, parsed = run_stream(list(text))
    assert (parsed.calls, parsed.feedback) == ([], "")
    expected = text if opener in DRAFT_TAGS else "No need."
    assert get_visible_text(fed_events + final_events) == expected
    assert list_runnable_calls(parse_text(f"{opener}\nHm.{closer}{TAGGED}")) == [GRAZ]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<tool_call>{BARE}\n{TAGGED}", 1),
        ('<tool_call>weather\n{"city": "Graz"}\n' * 3 + "</tool_call>", 1),
        (f"<tool_call>{BARE.replace('Graz', 'Linz')}\n{TAGGED}", 2),
        (TAGGED * 2, 2),
        ('[TOOL_CALLS]weather[ARGS]{"city": "Graz"}' * 2, 2),
    ],
)
def test_an_unclosed_call_that_starts_again_runs_once(text, count):
    assert len(parse_text(text).calls) == count


@pytest.mark.parametrize(
    "header",
    ["<|channel|>final<|message|>", " to=user<|message|>", "<|START_RESPONSE|>"],
)
def test_json_in_an_answer_channel_is_the_answer(header):
    fed_events, final_events, parsed = run_stream(list(header + BARE))
    assert (parsed.calls, parsed.feedback) == ([], "")
    assert get_visible_text(fed_events + final_events).strip() == BARE


def test_a_text_dialect_reads_its_action_from_the_final_channel():
    text = '<|channel|>final<|message|>{"action": "weather", "input": {"city": "Graz"}}'
    assert list_runnable_calls(parse_text(text, "json")) == [GRAZ]


@pytest.mark.parametrize(
    "text",
    [
        *(TAGGED + token for token in (*STOP_TOKENS, "<|acme_eos|>", "\n<｜a｜><｜b｜>\n")),
        f"[TOOL_CALLS][{BARE}][/TOOL_CALLS]",
        f"<|channel|>analysis<|message|>Not <|channel|>final yet.<|end|>{TAGGED}",
    ],
)
def test_tokens_around_a_call_are_not_streamed(text):
    fed_events, final_events, parsed = run_stream(list(text))
    assert list_runnable_calls(parsed) == [GRAZ]
    assert [event for event in fed_events + final_events if event.type == "text"] == []


@pytest.mark.parametrize("token", ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"])
@pytest.mark.parametrize(("markup", "calls"), [(TAGGED, []), ("", NATIVE_CALLS)])
def test_a_section_token_outside_a_call_is_removed(token, markup, calls):
    fed_events, final_events, parsed = run_stream(
        list(f"So{token} one moment{markup}"), calls=calls
    )
    assert list_runnable_calls(parsed) == [GRAZ]
    assert "".join(event.text for event in fed_events + final_events) == "So one moment"


@pytest.mark.parametrize("token", STOP_TOKENS)
def test_a_stop_token_after_an_answer_is_not_streamed(token):
    fed_events, final_events, _ = run_stream(list(f"Rain.{token}"))
    assert "".join(event.text for event in fed_events + final_events) == "Rain."


def test_a_paired_closing_tag_stays_in_an_answer():
    assert parse_text("<assistant>Hi</assistant>").content == "<assistant>Hi</assistant>"


def test_a_python_string_with_both_kinds_of_newline_is_rejected():
    parsed = parse_text("<|tool_call_start|>[write(path='a', content='x\ny\\n')]<|tool_call_end|>")
    assert not parsed.calls
    assert "ambiguous" in parsed.feedback


@pytest.mark.parametrize(
    ("annotation", "raw", "expected"),
    [
        (str | int, "42", 42),
        (str | int, "007", "007"),
        (str | int, "1.5", "1.5"),
        (str | int, "true", "true"),
        (str | int, "2 items", "2 items"),
        (str | float, "-1.5", -1.5),
        (str | float, "1.10", "1.10"),
        (str | bool, "true", True),
        (str, "42", "42"),
    ],
)
@pytest.mark.parametrize("family", ["qwen", "glm-4.7", "minimax-m3"])
def test_a_tag_value_prefers_a_number_or_boolean_if_nothing_is_lost(
    family, annotation, raw, expected
):
    @tool
    def store(value: annotation):
        """Store a value."""

    (extracted,) = extract_calls(MARKED[family]("store", {"value": raw}), [store])
    assert repr(extracted.args["value"]) == repr(expected)


@pytest.mark.parametrize(
    ("parameters", "raw", "expected"),
    [
        ({"properties": {"value": {"type": "string", "nullable": True}}}, "null", None),
        ({"properties": {"value": {"type": "string", "nullable": False}}}, "null", "null"),
        ({"if": {}, "then": {"properties": {"value": {"type": "string"}}}}, "204", "204"),
        ({"dependencies": {"value": {"properties": {"value": {"type": "string"}}}}}, "7", "7"),
    ],
)
def test_a_tag_value_is_typed_by_nullable_and_by_conditionals(parameters, raw, expected):
    store = Tool.from_schema({"name": "store", "parameters": {"type": "object", **parameters}})
    (extracted,) = extract_calls(MARKED["qwen"]("store", {"value": raw}), [store])
    assert extracted.args == {"value": expected}


def test_a_key_with_brackets_is_read_and_is_never_swallowed():
    properties = {"query": {"type": "string"}, "page[size]": {"type": "integer"}}
    find = Tool.from_schema({"name": "find", "parameters": {"properties": properties}})
    (extracted,) = extract_calls("<|tool_call>call:find{page[size]:5}<tool_call|>", [find])
    assert extracted.args == {"page[size]": 5}
    raw = RawToolCall("find", {"query": 'a</parameter><parameter name="page[size]">5'})
    assert parse_streamed_call(raw, Toolset([find])) is None


@pytest.mark.parametrize(
    ("room", "is_rejected"),
    [
        ('204</room>\n<parameter name="seats">6', True),
        ('204</parameter>\n<parameter name="seats">6</parameter>', True),
        ("204\n<parameter=seats>\n6", True),
        ("204</arg_value><arg_key>seats</arg_key><arg_value>6", True),
        ("204</room><seats>6</seats>", True),
        ("204\n</parameter>\n<seats>\n6", True),
        ("204\n</parameter>\nseats>\n6", True),
        ("204\n</parameter>\nseats are extra", False),
        ('<a><param name="x">1</param><param name="seats">6</param></a>', False),
        ("<room>204</room><seats>6</seats>", False),
        ('204</room><parameter name="floor">2', False),
    ],
)
def test_a_native_string_that_includes_another_parameter_is_rejected(room, is_rejected):
    raw = RawToolCall("book", {"room": room})
    (parsed_call,) = parse_text(calls=[raw]).calls
    assert ("'seats'" in (parsed_call.problem or "")) == is_rejected
    assert (parse_streamed_call(raw, TOOLS) is None) == is_rejected
