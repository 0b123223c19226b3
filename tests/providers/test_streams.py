import json
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import create_chunk, create_completion, encode_event, encode_value
from support.wire import CALLS, REASONING, SAMPLES, TEXT, dump_json, split_in_half

from ferrule.dialects import get_dialect
from ferrule.errors import ContentFilterError, ModelError, NetworkError, ReplyError
from ferrule.messages import Usage
from ferrule.providers.anthropic import MessagesDecoder
from ferrule.providers.backend import (
    MAX_CALLS_PER_REPLY,
    MAX_NESTING,
    ArgumentsDelta,
    ModelRequest,
    RawToolCall,
)
from ferrule.providers.dashscope import DashScopeDecoder
from ferrule.providers.openai_chat_decoder import ChatDecoder
from ferrule.providers.openai_responses_decoder import ResponsesDecoder
from ferrule.tools import Toolset

DECODERS = {
    r.protocol: r for r in (ChatDecoder, ResponsesDecoder, MessagesDecoder, DashScopeDecoder)
}
CALL_IDS = [id for id, _, _ in CALLS]
each_protocol = pytest.mark.parametrize("protocol", DECODERS)


def decode_response(*parts, protocol="chat"):
    decoder = DECODERS[protocol]("test", {"get_time", "get_weather"})
    return [item for part in parts for item in decoder.feed(encode_value(part))] + decoder.close()


def build_stream(protocol="chat"):
    return b"".join(map(encode_event, SAMPLES[protocol][1]))


def build_delta(arguments=None, name=None, id=None, index=0):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return create_chunk({"tool_calls": [call]})


def decode_chunks(*chunks, finish="stop"):
    return decode_response(*map(encode_event, [*chunks, create_chunk({}, finish), "[DONE]"]))


@each_protocol
def test_streamed_and_non_streamed_bodies_decode_to_the_same_response(protocol):
    *chunks, response = decode_response(build_stream(protocol), protocol=protocol)
    (plain,) = decode_response(SAMPLES[protocol][0], protocol=protocol)
    assert (plain.extra, plain.usage) == (response.extra, response.usage)
    for result in plain, response:
        assert (result.content, result.reasoning) == (TEXT, REASONING)
        assert [
            (c.id, c.name, json.loads(encode_value(c.arguments))) for c in result.calls
        ] == CALLS
    assert (response.usage.input_tokens, response.usage.output_tokens) == (30, 9)
    assert [item for item in chunks if isinstance(item, RawToolCall)] == response.calls


FRAMINGS = {
    "plain": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "no space": lambda data: data.replace(b"data: ", b"data:"),
    "no blank lines": lambda data: data.replace(b"\n\n", b"\n"),
    "no last line break": lambda data: data.rstrip(),
    "comments": lambda data: data.replace(b"\n\n", b"\n\n: wait\nid: 1\n\ndata: ping\n\ndata:\n\n"),
    "multi-line": lambda data: data.replace(b', "', b',\r\ndata: "'),
}


@each_protocol
@pytest.mark.parametrize("framing", FRAMINGS)
def test_framing_does_not_affect_the_result_at_any_read_size(protocol, framing):
    data = FRAMINGS[framing](build_stream(protocol))
    expected = decode_response(build_stream(protocol), protocol=protocol)
    assert decode_response(data, protocol=protocol) == expected
    assert (
        decode_response(*(data[i : i + 1] for i in range(len(data))), protocol=protocol) == expected
    )


@each_protocol
@given(st.sampled_from(list(FRAMINGS)), st.lists(st.floats(0, 1), max_size=8))
def test_split_offsets_do_not_affect_the_result(protocol, framing, fractions):
    data = FRAMINGS[framing](build_stream(protocol))
    offsets = sorted(int(fraction * len(data)) for fraction in fractions)
    parts = [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    assert decode_response(*parts, protocol=protocol) == decode_response(data, protocol=protocol)


@each_protocol
def test_stream_truncated_at_any_offset_is_complete_or_retryable(protocol):
    data, complete_response = (
        build_stream(protocol),
        decode_response(build_stream(protocol), protocol=protocol)[-1],
    )
    outcomes = set()
    for end in range(len(data)):
        try:
            assert (
                decode_response(data[:end], protocol=protocol)[-1].calls == complete_response.calls
            )
            outcomes.add("whole")
        except NetworkError as error:
            outcomes.add(error.retryable)
    assert outcomes == {True, "whole"}


A, B = '{"city": "A"}', '{"city": "B"}'
W, T = "get_weather", "get_time"
NONSTANDARD_DELTAS = {
    "no index": ([build_delta(A, W, "a", None), build_delta(B, W, "b", None)], [A, B]),
    "no index or id": ([build_delta(A, W, None, None), build_delta(B, W, None, None)], [A, B]),
    "constant index": (
        [build_delta("", W, "a"), build_delta(A), build_delta("", W, "b"), build_delta(B)],
        [A, B],
    ),
    "one id and index": (
        [build_delta("", W, "a"), build_delta(A), build_delta("", W, "a"), build_delta(B)],
        [A, B],
    ),
    "one id": ([build_delta(A, W, "a", 0), build_delta(B, W, "a", 1)], [A, B]),
    "index a fragment": (
        [build_delta("", W, "a"), build_delta(A[:5], index=1), build_delta(A[5:], index=2)],
        [A],
    ),
    "repeated name": (
        [build_delta(A[:5], W, "a"), build_delta(A[5:], W, "a"), build_delta("", W, "a")],
        [A],
    ),
    "split name": ([build_delta("", "get_", "a"), build_delta("", "weather"), build_delta(A)], [A]),
    "growing name": ([build_delta("", "get_", "a"), build_delta("", W), build_delta(A)], [A]),
    "late name": ([build_delta(A, None, "a"), build_delta(None, W)], [A]),
    "late id": ([build_delta("", W), build_delta(A, id="a")], [A]),
    "id, then name": ([build_delta(A, W, "a"), build_delta(id="b"), build_delta(B, W)], [A, B]),
    "changing ids": (
        [build_delta("", W, "a"), build_delta(A[:5], id="b"), build_delta(A[5:], id="c")],
        [A],
    ),
    "changing ids with names": ([build_delta(A[:5], W, "a"), build_delta(A[5:], W, "b")], [A]),
    "empty ids": (
        [build_delta("", W, "a"), build_delta(A[:5], "", ""), build_delta(A[5:], "", "")],
        [A],
    ),
    "cumulative": (
        [
            build_delta("", W, "a"),
            build_delta(A[:3]),
            build_delta(A[:8]),
            build_delta(A),
            build_delta(A),
        ],
        [A],
    ),
    "closed snapshots": ([build_delta('{"city": ""}', W, "a"), build_delta(A)], [A]),
    "resent": ([build_delta(A[:5], W, "a"), build_delta(A[5:]), build_delta('{"city":"A"}')], [A]),
    "resent with its name": (
        [build_delta(A[:5], W, "a"), build_delta(A[5:]), build_delta(A, W, "a")],
        [A],
    ),
    "resent in part": ([build_delta(A[:3], W, "a"), build_delta(A[3:6]), build_delta(A)], [A]),
    "resent after another": (
        [build_delta(A, W, "a"), build_delta(B, W, "b", 1), build_delta(A, W, "a")],
        [A, B],
    ),
    "placeholder": ([build_delta("{}", W, "a"), build_delta(A[:5]), build_delta(A[5:])], [A]),
    "trailing placeholder": ([build_delta(A, W, "a"), build_delta("{}")], [A]),
    "object": ([build_delta({}, W, "a"), build_delta({"city": "A"})], [A]),
    "interleaved": (
        [
            build_delta(A[:5], W, "a"),
            build_delta(B[:5], W, "b", 1),
            build_delta(B[5:], index=1),
            build_delta(A[5:]),
        ],
        [A, B],
    ),
    "interleaved by id": (
        [
            build_delta(A[:5], W, "a"),
            build_delta(B[:5], W, "b"),
            build_delta(A[5:], id="a"),
            build_delta(B[5:], id="b"),
        ],
        [A, B],
    ),
    "legacy": (
        [
            create_chunk({"function_call": {"name": W}}),
            create_chunk({"function_call": {"arguments": A}}),
        ],
        [A],
    ),
    "nulls": (
        [
            {"choices": None},
            create_chunk(None),
            create_chunk({"tool_calls": [None]}),
            build_delta(A, W),
            build_delta(),
        ],
        [A],
    ),
    "message": ([create_completion(calls=[(W, A), (W, B)])], [A, B]),
    "message after deltas": ([build_delta(A, W, "call_1"), create_completion(calls=[(W, A)])], [A]),
    "message after two calls": (
        [
            build_delta(A, W, "call_1"),
            build_delta(B, W, "call_2", 1),
            create_completion(calls=[(W, A), (W, B)]),
        ],
        [A, B],
    ),
    "message after cumulative deltas": (
        [build_delta(A[:4], W, "call_1"), build_delta(A), create_completion(calls=[(W, A)])],
        [A],
    ),
}


@pytest.mark.parametrize("name", NONSTANDARD_DELTAS)
def test_nonstandard_deltas_decode_to_the_expected_calls(name):
    chunks, expected = NONSTANDARD_DELTAS[name]
    calls = (
        get_dialect("native")
        .parse_response(decode_chunks(*chunks)[-1], ModelRequest([]), Toolset())
        .calls
    )
    assert [(c.name, c.args) for c in calls] == [
        (W, json.loads(arguments)) for arguments in expected
    ]


def test_call_without_arguments_is_not_a_name_fragment():
    calls = decode_chunks(build_delta("", T, None, None), build_delta(A, W, None, None))[-1].calls
    assert [(call.name, call.arguments) for call in calls] == [(T, ""), (W, A)]


JSON = st.recursive(
    st.integers(0, 1000) | st.text('{}"\\ 0a成'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a{"), inner, max_size=3),
)


@given(st.dictionaries(st.text("a}"), JSON, min_size=1), st.integers(1, 9), st.booleans())
def test_call_is_emitted_exactly_at_its_last_fragment(args, size, repeat):
    text, decoder = json.dumps(args), ChatDecoder("test", {W})
    assert decoder.feed(encode_event(build_delta("", W, "a"))) == []
    header = (W, "a") if repeat else ()
    fragments = [build_delta(text[i : i + size], *header) for i in range(0, len(text), size)]
    *before, last = [decoder.feed(encode_event(fragment)) for fragment in fragments]
    assert not any(before)
    assert last == [RawToolCall(W, text, "a")]
    decoder.feed(encode_event("[DONE]"))
    assert decoder.close()[-1].calls == last


def test_call_is_not_emitted_before_an_earlier_incomplete_call():
    decoder = ChatDecoder("test", {W})
    assert (
        decoder.feed(
            encode_event(build_delta(A[:5], W, "a")) + encode_event(build_delta(B, W, "b", 1))
        )
        == []
    )
    assert [call.id for call in decoder.feed(encode_event(build_delta(A[5:])))] == ["a", "b"]


def test_call_with_empty_arguments_is_emitted_when_the_next_starts():
    decoder = ChatDecoder("test", {W})
    assert decoder.feed(encode_event(build_delta("{}", T, "a"))) == []
    assert decoder.feed(encode_event(build_delta("", W, "b", 1))) == [RawToolCall(T, "{}", "a")]


def test_truncated_arguments_are_not_treated_as_resent():
    response = decode_chunks(build_delta('{"a":', W, "a"), build_delta('{"a":1}'), finish="length")[
        -1
    ]
    assert (response.finish, response.calls[0].arguments) == ("length", '{"a":{"a":1}')


def test_invalid_event_raises():
    with pytest.raises(ReplyError, match="not JSON"):
        decode_chunks(
            build_delta('{"n": 25', W, "a"), json.dumps(build_delta("00"))[:-9], build_delta("}")
        )


def test_surrogate_pair_split_between_deltas_is_joined():
    parts = [create_chunk({"content": "a\ud83d"}), create_chunk({"content": "\ude00\udc00"})]
    parts += [build_delta('{"city": "\ud83d', W, "a"), build_delta('\ude00"}')]
    response = decode_chunks(*map(json.dumps, parts))[-1]
    assert (response.content, response.calls[0].arguments) == ("a😀\ufffd", '{"city": "😀"}')


def test_content_may_be_a_list_of_parts():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    response = decode_response(create_completion([thought, {"type": "text", "text": "Yes"}, "."]))[
        -1
    ]
    assert (response.reasoning, response.content) == ("Hm.", "Yes.")


@pytest.mark.parametrize("texts", [["哈", "哈", "!"], ["哈", "哈哈", "哈哈!", "哈哈!"]])
def test_streamed_messages_may_be_incremental_or_cumulative(texts):
    chunks = [{"choices": [{"message": {"content": text}}]} for text in texts]
    assert decode_chunks(*chunks)[-1].content == "哈哈!"


def test_final_message_does_not_duplicate_text():
    assert (
        decode_chunks(create_chunk({"content": "Hi"}), create_completion("Hi"))[-1].content == "Hi"
    )


def test_text_comes_from_the_first_choice_only():
    other = {"choices": [{"index": 1, "delta": {"content": "No"}}]}
    assert decode_chunks(create_chunk({"content": "Yes"}), other)[-1].content == "Yes"


@pytest.mark.parametrize("reason", ["length", "MAX_TOKENS", "model_context_window_exceeded"])
def test_truncation_reasons_map_to_length(reason):
    assert decode_chunks(create_chunk({"content": "Hal"}, reason))[-1].finish == "length"


@pytest.mark.parametrize(
    "body",
    [
        create_completion("", finish="content_filter"),
        create_completion("x", finish="sensitive"),
        create_completion(refusal="No."),
    ],
)
def test_blocked_response_raises_content_filter_error(body):
    with pytest.raises(ContentFilterError):
        decode_response(body)


@pytest.mark.parametrize("reason", ["error", "network_error", "insufficient_system_resource"])
def test_aborted_response_is_retryable(reason):
    with pytest.raises(ModelError, match=reason) as caught:
        decode_response(create_completion("Half an ans", finish=reason))
    assert caught.value.retryable


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 100_000])
@pytest.mark.parametrize("quoted", [True, False])
def test_arguments_over_the_nesting_limit_raise(depth, quoted):
    nested = '{"a":' * depth + "1" + "}" * depth
    body = json.dumps(create_completion(calls=[(W, nested if quoted else "@")]))
    with pytest.raises(ReplyError, match="nests"):
        decode_response(body.replace('"@"', nested))


def test_calls_over_the_count_limit_raise():
    calls = [(W, A)] * MAX_CALLS_PER_REPLY
    assert len(decode_response(create_completion(calls=calls))[-1].calls) == MAX_CALLS_PER_REPLY
    for body in (
        create_completion(calls=[*calls, (W, A)]),
        encode_event(create_completion(calls=calls * 3)),
    ):
        with pytest.raises(ReplyError, match="calls"):
            decode_response(body)


def generate_mutations(value):
    """Yield `value` with each of its parts replaced, in turn, by values of other types."""
    yield from (None, 7, "x", [], [[1]], {}, {"a": 1})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for changed in generate_mutations(value[key]):
                copy = value.copy()
                copy[key] = changed
                yield copy


@each_protocol
def test_mutated_field_gives_a_valid_response_or_model_error(protocol):
    body, events = SAMPLES[protocol]
    streams = [
        b"".join(map(encode_event, e)) for e in generate_mutations(events) if isinstance(e, list)
    ]
    outcomes = Counter()
    for data in [*streams, *map(json.dumps, generate_mutations(body))]:
        try:
            *chunks, response = decode_response(data, protocol=protocol)
        except ModelError:
            outcomes["error"] += 1
            continue
        outcomes["intact" if [call.id for call in response.calls] == CALL_IDS else "changed"] += 1
        assert all(isinstance(call.name + call.id, str) for call in response.calls)
        assert all(isinstance(getattr(item, "text", ""), str) for item in chunks)
    # Most mutations are in fields that do not affect the calls, and must not lose them.
    assert outcomes["intact"] > outcomes["error"] > 0


def parse_calls(response):
    return [(call.name, json.loads(call.arguments or "{}")) for call in response.calls]


def build_array(*entries):
    """Return a chunk with entries that have no index. Each is a fragment or (name, id)."""
    calls = [
        {"id": entry[1], "function": {"name": entry[0], "arguments": ""}}
        if isinstance(entry, tuple)
        else entry and {"function": {"arguments": entry}}
        for entry in entries
    ]
    return create_chunk({"tool_calls": calls})


@pytest.mark.parametrize("ids", ["ab", [None, None]])
@pytest.mark.parametrize("names", [(W, T), (W, W)])
@pytest.mark.parametrize(
    "fragments",
    [
        [(A, B)],
        [(A[:5], B[:5]), (A[5:], B[5:])],
        [(None, B), (A, None)],
        [(A, B[:5]), (B[5:],)],
        [(A[:5],), (A[5:],), (B,)],
    ],
)
def test_fragments_without_index_are_matched_by_position(ids, names, fragments):
    arrays = [build_array(*entries) for entries in [zip(names, ids, strict=True), *fragments]]
    expected = [(names[0], {"city": "A"}), (names[1], {"city": "B"})]
    assert parse_calls(decode_chunks(*arrays)[-1]) == expected


def test_array_of_fragments_matches_calls_that_started_separately():
    response = decode_chunks(build_array((W, "a")), build_array((T, "b")), build_array(A, B))[-1]
    assert parse_calls(response) == [(W, {"city": "A"}), (T, {"city": "B"})]


@pytest.mark.parametrize("arguments", ["", None, "{}", "null"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_empty_function_call_is_not_a_call(arguments, is_stream):
    body = create_completion("12", function_call={"name": "", "arguments": arguments})
    response = decode_response(encode_event(body) if is_stream else body)[-1]
    assert (response.content, response.calls, response.announced_call) == ("12", [], False)


def build_choices(*arguments_per_choice, indexes=range(9)):
    """Return a body with one choice per item: a call with those arguments, or text for None."""
    bodies = [
        create_completion(calls=[(W, a)]) if a else create_completion("Hi")
        for a in arguments_per_choice
    ]
    choices = [body["choices"][0] | {"index": i} for body, i in zip(bodies, indexes, strict=False)]
    for number, choice in enumerate(choices):
        for call in choice["message"].get("tool_calls", ()):
            call["id"] = f"call_{number}"
    return {"choices": choices}


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("choices", "has_alternatives", "expected"),
    [
        ((None, A), False, [A]),
        ((None, A, B), False, [A, B]),
        ((None, A, B), True, [A]),
        ((A, B), True, [A]),
    ],
)
def test_call_in_a_later_choice_is_found(choices, has_alternatives, expected, is_stream):
    decoder, body = ChatDecoder("test", {W}), build_choices(*choices)
    decoder.has_alternatives = has_alternatives
    decoder.feed(encode_event(body) if is_stream else encode_value(body))
    assert [call.arguments for call in decoder.close()[-1].calls] == expected


def test_choices_with_one_index_are_merged_without_duplicates():
    response = decode_response(build_choices(A, B, A, indexes=[0, 0, 0]))[-1]
    assert [call.arguments for call in response.calls] == [A, B]


def test_stream_that_ends_inside_a_later_choice_is_retryable():
    later = {"choices": [build_delta("", W, "a")["choices"][0] | {"index": 1}]}
    with pytest.raises(NetworkError):
        decode_response(encode_event(create_chunk({"content": "Hi"}, "stop")), encode_event(later))


def test_finish_reason_without_a_call_sets_announced_call():
    assert decode_response(create_completion("Booking.", finish="tool_calls"))[-1].announced_call
    assert not decode_response(create_completion(calls=[(W, A)]))[-1].announced_call


@pytest.mark.parametrize(
    "reason", ["function_call_filter: MALFORMED_FUNCTION_CALL", "MALFORMED_FUNCTION_CALL"]
)
def test_gemini_invalid_call_is_a_rejected_call(reason):
    response = decode_chunks(create_chunk({"content": "Checking."}, reason))[-1]
    assert (response.rejected, response.announced_call) == (reason, True)
    with pytest.raises(ModelError, match="MALFORMED") as caught:
        decode_response(create_completion(calls=[(W, A)], finish=reason))
    assert caught.value.retryable


def test_gemini_prefixed_content_filter_raises():
    with pytest.raises(ContentFilterError, match="RECITATION"):
        decode_response(create_completion("It was", finish="content_filter: RECITATION"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"total_tokens": 930}, Usage(10, 920, 0, 900)),
        ({"total_tokens": 30, "num_cached_tokens": 8}, Usage(10, 20, 8)),
        ({"prompt_token_details": {"cached_tokens": 8}}, Usage(10, 20, 8)),
        (
            {"total_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 5}},
            Usage(10, 20, 0, 5),
        ),
        ({"total_tokens": 0}, Usage(10, 20)),
    ],
)
def test_usage_is_parsed_from_each_variant(fields, expected):
    usage = {"prompt_tokens": 10, "completion_tokens": 20, **fields}
    assert decode_response(create_completion("Hi") | {"usage": usage})[-1].usage == expected


def test_object_arguments_keep_their_digits():
    block = '{"type": "tool_use", "id": "a", "name": "pay", "input": {"sum": 99999999999999.99}}'
    response = decode_response(f'{{"content": [{block}]}}', protocol="anthropic")[-1]
    assert response.calls[0].arguments == {"sum": Decimal("99999999999999.99")}


def join_argument_deltas(data, protocol="chat"):
    decoder, texts = DECODERS[protocol]("test", {W}, stream_arguments=True), {}
    for item in decoder.feed(data) + decoder.close():
        if isinstance(item, ArgumentsDelta):
            texts.setdefault((item.index, item.name), []).append(item.text)
    return texts


@each_protocol
def test_argument_deltas_are_emitted_only_on_request(protocol):
    expected = {
        (i, name): list(split_in_half(dump_json(args))) for i, (_, name, args) in enumerate(CALLS)
    }
    assert join_argument_deltas(build_stream(protocol), protocol) == expected
    chunks = decode_response(build_stream(protocol), protocol=protocol)
    assert not any(isinstance(item, ArgumentsDelta) for item in chunks)


@pytest.mark.parametrize(
    "name",
    [
        "cumulative",
        "resent with its name",
        "placeholder",
        "late name",
        "interleaved",
        "one id and index",
    ],
)
def test_argument_deltas_contain_no_resent_text(name):
    chunks, expected = NONSTANDARD_DELTAS[name]
    texts = join_argument_deltas(b"".join(map(encode_event, [*chunks, "[DONE]"])))
    assert {key: "".join(parts) for key, parts in texts.items()} == {
        (index, W): arguments for index, arguments in enumerate(expected)
    }


@pytest.mark.parametrize("content", [None, "", "Hi", "<think>A</think>Hi"])
@pytest.mark.parametrize("calls", [[], [(W, {"city": "北京"}), ("", {}), (W, "{")]])
def test_a_typed_body_decodes_like_a_dict(content, calls):
    body = create_completion(content, calls)
    (choice,) = body["choices"]
    responses = []
    for each in (choice, choice | {"unknown_field": 1}):
        decoder = ChatDecoder("test", {W})
        decoder.feed(json.dumps(body | {"choices": [each]}).encode())
        responses.append(decoder.close())
    assert responses[0] == responses[1]
