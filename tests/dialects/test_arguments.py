import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.markup import MARKED, TOOLS, create_request, list_runnable_calls, parse_text

from ferrule.dialects import parse_json_response, parse_streamed_call
from ferrule.providers.backend import RawToolCall

GRAZ = ("weather", {"city": "Graz"})
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def parse_native_call(arguments, name="weather", **response):
    return parse_text(calls=[RawToolCall(name, arguments, "c1")], **response)


@pytest.mark.parametrize(
    "arguments",
    [
        "{'city': 'Graz'}",
        '{city: "Graz", /* here */}',
        "{“city”：“Graz”}",
        '```json\n{"city": "Graz"}\n```',
        '{"city": "Graz"}\n</tool_call>',
        '{"city": "Graz"}}<|call|>',
        '{"city": "Graz"} I will wait.',
        '{"city": "Graz"}{"city": "Graz"}',
        '{}{"city": "Graz"}',
        '{"city": "Graz"}""',
        '[{"city": "Graz"}]',
        '{\\"city\\": \\"Graz\\"}',
        '"{"city": "Graz"}"',
        '{\\n  "city": "Graz"\\n}',
        'city="Graz"',
        'weather(city="Graz")',
        'Here they are: {"city": "Graz"}',
        '{"weather": {"city": "Graz"}}',
        '{"arguments": {"city": "Graz"}}',
        '{"name": "weather", "arguments": "{\\"city\\": \\"Graz\\"}"}',
        json.dumps(json.dumps(json.dumps({"city": "Graz"}))),
    ],
)
def test_syntax_is_repaired_and_noted(arguments):
    parsed = parse_native_call(arguments)
    assert [(c.name, c.args) for c in parsed.calls] == [GRAZ]
    assert parsed.notes
    assert parse_streamed_call(RawToolCall("weather", arguments), TOOLS) is None


@pytest.mark.parametrize("arguments", ["", " ", None, "null", "{}", {}, "[]", '""', '{"": {}}'])
def test_no_arguments(arguments):
    assert list_runnable_calls(parse_native_call(arguments, "now")) == [("now", {})]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Graz"',
        '{"city": , : "}',
        '{"city": "Graz"}, "unit": "fahrenheit"}',
        '{"city": "a "b" c"}',
        '{"city": "Graz", "city": "Linz"}',
        '{"city": 1, "city": true}',
        '{"city": NaN}',
        '{"city": "\\x41"}',
        '{"city": 1e999}',
        '{"city": 007}',
        '{"city": "\\ud83d"}',
        '{"city": "C:\\new\\dir"}',
        {"city": float("inf")},
        '{"city":' + "[" * 100 + "]" * 100 + "}",
        pytest.param("[" * 100_000, id="deep"),
        "Graz",
        '"Graz"',
        "[1]",
        "```json\n",
        "<parameter=city>",
        7,
    ],
)
def test_unparsable_arguments_do_not_run(arguments):
    (only,) = parse_native_call(arguments).calls
    assert only.args == {} and only.id == "c1" and "weather was not run" in only.problem
    assert parse_streamed_call(RawToolCall("weather", arguments), TOOLS) is None


@given(st.dictionaries(st.text(), values, max_size=3), st.sampled_from([json.dumps, repr]))
def test_values_survive_and_their_prefixes_never_run(args, write):
    args = {"first": 1, **args}
    text = write(args)
    assert repr(list_runnable_calls(parse_native_call(text, "other"))) == repr([("other", args)])
    assert repr(parse_json_response(f"Here:\n```json\n{text}\n```")) == repr(args)
    for end in range(1, len(text)):
        assert not list_runnable_calls(parse_native_call(text[:end], "other"))


def test_line_breaks_and_lone_backslashes_in_a_string_are_kept():
    assert list_runnable_calls(parse_native_call('{"city": "a\n\\d+"}')) == [
        ("weather", {"city": "a\n\\d+"})
    ]


@pytest.mark.parametrize("arguments", ["", None, "{}", {"city": "Gr"}])
def test_the_last_call_of_a_truncated_response_needs_complete_json_text(arguments):
    parsed = parse_text(
        calls=[RawToolCall("now", ""), RawToolCall("weather", arguments)], finish="length"
    )
    assert list_runnable_calls(parsed) == [("now", {})]
    assert "cut off" in parsed.calls[1].problem


def test_consecutive_objects_are_calls_and_a_truncated_one_is_reported():
    parsed = parse_native_call('{"city": "Graz"}{"city": "Linz"},{"city": "Wi')
    assert list_runnable_calls(parsed) == [GRAZ, ("weather", {"city": "Linz"})]
    assert "cut off" in parsed.calls[2].problem


def test_only_a_call_with_the_same_id_and_arguments_is_a_copy():
    sent = [("a", '{"n": 1}'), ("a", '{"n":1}'), ("a", '{"n": 2}'), ("b", '{"n": 1}')]
    parsed = parse_text(calls=[RawToolCall("square", arguments, id) for id, arguments in sent])
    assert [(c.id, c.args["n"]) for c in parsed.calls] == [("a", 1), ("a", 2), ("b", 1)]


def test_a_parallel_wrapper_is_unpacked():
    uses = [
        {"recipient_name": "functions.weather", "parameters": {"city": "Graz"}},
        {"recipient_name": "functions.now", "parameters": {}},
    ]
    parsed = parse_native_call(json.dumps({"tool_uses": uses}), "multi_tool_use.parallel")
    assert list_runnable_calls(parsed) == [GRAZ, ("now", {})]


@pytest.mark.parametrize(
    "raw",
    [
        RawToolCall("functions.weather:0", '{"city": "Graz"}'),
        RawToolCall("weather<|channel|>commentary", '{"city": "Graz"}'),
        RawToolCall("<tool_call>weather", '{"city": "Graz"}'),
        RawToolCall('weather(city="Graz")', "{}"),
        RawToolCall("", '{"city": "Graz"}', "functions.weather:3"),
    ],
)
def test_malformed_names_are_recovered(raw):
    assert list_runnable_calls(parse_text(calls=[raw])) == [GRAZ]


def test_an_early_call_is_the_call_that_is_read_later():
    raw = RawToolCall("functions.square", f'{{"n": {2**80}}}', "c1", {"signature": "s"})
    fed_events = parse_streamed_call(raw, TOOLS)
    assert [fed_events] == parse_text(calls=[raw]).calls
    assert (fed_events.args, fed_events.extra) == ({"n": 2**80}, {"signature": "s"})


def test_markup_beside_real_calls_is_dropped():
    parsed = parse_text(MARKED["hermes"](*GRAZ), calls=[RawToolCall("now", "{}")])
    assert (list_runnable_calls(parsed), parsed.content) == ([("now", {})], "")


def test_a_call_against_tool_choice_none_does_not_run():
    assert (
        parse_native_call("{}", "now", request=create_request(tool_choice="none")).calls[0].problem
    )


def test_a_rejected_call_is_recovered_or_explained():
    assert list_runnable_calls(
        parse_text('<function=weather {"city": "Graz"}', rejected="bad")
    ) == [GRAZ]
    assert "no such luck" in parse_text("weather: Graz", rejected="no such luck").feedback


@pytest.mark.parametrize(
    "text", ['{"a": 1}', 'As [1] says: {"a": 1}.', '<think>{}</think>{"a": 1}']
)
def test_parse_json_response_finds_the_value(text):
    assert parse_json_response(parse_text(text).content) == {"a": 1}


@pytest.mark.parametrize("text", ["", "No.", '{"a": {"b": 1}', '{"a": 1} or {"a": 2}', "[[1], [2"])
def test_parse_json_response_rejects_missing_partial_or_multiple_values(text):
    with pytest.raises(ValueError):
        parse_json_response(text)
