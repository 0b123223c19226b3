"""A Responses stream may describe an item in any subset of its events."""

from itertools import combinations

import pytest
from support.server import encode_event

from ferrule.events import Text
from ferrule.providers.backend import RawToolCall
from ferrule.providers.openai_responses_decoder import ResponsesDecoder

ARGUMENTS = '{"queue": "mail"}'
SOURCES = ("added", "delta", "field_done", "item_done", "completed")
SOURCE_SETS = [sources for count in range(1, 6) for sources in combinations(SOURCES, count)]


def decode_events(*events):
    decoder = ResponsesDecoder("test", {"purge"})
    return decoder.feed(b"".join(map(encode_event, events))) + decoder.close()


def build_call(arguments, id="fc_1", call_id="call_1"):
    return {
        "type": "function_call",
        "id": id,
        "call_id": call_id,
        "name": "purge",
        "arguments": arguments,
    }


def build_message(text, id="msg_1"):
    return {"type": "message", "id": id, "content": [{"type": "output_text", "text": text}]}


def build_event(type, index=0, **fields):
    return {"type": f"response.{type}", "output_index": index, **fields}


def build_completed(*output):
    return {"type": "response.completed", "response": {"output": output}}


@pytest.mark.parametrize("placeholder", ["", "{}"])
@pytest.mark.parametrize("sources", SOURCE_SETS, ids="+".join)
def test_arguments_are_taken_from_any_event(sources, placeholder):
    if {"added", "delta"} <= set(sources):
        sources = sources[1:]  # Deltas extend the arguments of the added item.
    values = {source: ARGUMENTS if source in sources else placeholder for source in SOURCES}
    *chunks, response = decode_events(
        build_event("output_item.added", item=build_call(values["added"])),
        build_event(
            "function_call_arguments.delta", item_id="fc_1", delta=ARGUMENTS * ("delta" in sources)
        ),
        build_event("function_call_arguments.done", item_id="fc_1", arguments=values["field_done"]),
        build_event("output_item.done", item=build_call(values["item_done"])),
        build_completed(build_call(values["completed"])),
    )
    assert [(call.id, call.arguments) for call in response.calls] == [("call_1", ARGUMENTS)]
    assert [item for item in chunks if isinstance(item, RawToolCall)] in ([], response.calls)


@pytest.mark.parametrize("changes_ids", [False, True])
@pytest.mark.parametrize("sources", SOURCE_SETS[1:], ids="+".join)
def test_text_is_emitted_once_from_any_events(sources, changes_ids):
    ids = {source: f"msg_{source}" if changes_ids else "msg_1" for source in SOURCES}
    events = {
        "added": build_event("output_item.added", item=build_message("", ids["added"])),
        "delta": build_event("output_text.delta", item_id=ids["delta"], delta="Hi"),
        "field_done": build_event("output_text.done", item_id=ids["field_done"], text="Hi"),
        "item_done": build_event("output_item.done", item=build_message("Hi", ids["item_done"])),
    }
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    output = [reasoning, build_message("Hi", ids["completed"])] * ("completed" in sources)
    *chunks, response = decode_events(
        *(events[source] for source in sources if source in events), build_completed(*output)
    )
    assert (chunks, response.content) == ([Text("Hi")], "Hi")


def test_interleaved_calls_with_one_output_index_are_matched_by_id():
    response = decode_events(
        build_event("output_item.added", item=build_call("")),
        build_event("output_item.added", item=build_call("", "fc_2", "call_2")),
        build_event("function_call_arguments.delta", item_id="fc_1", delta='{"a":1}'),
        build_event("function_call_arguments.delta", item_id="fc_2", delta='{"a":2}'),
        build_completed(),
    )[-1]
    assert [(c.id, c.arguments) for c in response.calls] == [
        ("call_1", '{"a":1}'),
        ("call_2", '{"a":2}'),
    ]


@pytest.mark.parametrize(
    ("final_call", "expected_count"),
    [
        (build_call(ARGUMENTS, "fc_2", "call_2"), 1),
        (build_call('{"queue": "jobs"}', "fc_2", "call_2"), 2),
    ],
)
def test_final_call_with_new_ids_is_a_duplicate_only_if_its_arguments_match(
    final_call, expected_count
):
    done = build_event("output_item.done", item=build_call(ARGUMENTS))
    assert len(decode_events(done, build_completed(final_call))[-1].calls) == expected_count


def test_identical_calls_with_distinct_ids_are_both_kept():
    calls = [build_call(ARGUMENTS), build_call(ARGUMENTS, "fc_2", "call_2")]
    done = build_event("output_item.done", item=calls[1])
    assert [c.id for c in decode_events(done, build_completed(*calls))[-1].calls] == [
        "call_1",
        "call_2",
    ]


def test_messages_merged_in_the_final_response_do_not_duplicate_text():
    events = [
        build_event("output_item.done", i, item=build_message(t, t)) for i, t in enumerate("AB")
    ]
    assert decode_events(*events, build_completed(build_message("AB")))[-1].content == "AB"


def test_deltas_before_their_added_event_belong_to_that_item():
    response = decode_events(
        build_event("output_text.delta", item_id="msg_1", delta="Hi"),
        build_event("output_item.added", item=build_message("")),
        build_event("output_item.done", item=build_message("Hi")),
        build_event("function_call_arguments.delta", 1, item_id="fc_1", delta=ARGUMENTS),
        build_event("output_item.added", 1, item=build_call("")),
        build_completed(),
    )[-1]
    assert response.content == "Hi"
    assert [(call.name, call.arguments) for call in response.calls] == [("purge", ARGUMENTS)]


def test_name_is_taken_from_the_arguments_event():
    done = build_event("function_call_arguments.done", name="purge", arguments=ARGUMENTS)
    (call,) = decode_events(done, build_completed())[-1].calls
    assert (call.name, call.arguments) == ("purge", ARGUMENTS)
