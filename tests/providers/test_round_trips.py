"""Properties of the mappings that a request applies and a response reverses."""

import json

from hypothesis import given
from hypothesis import strategies as st

from ferrule import Tool
from ferrule.providers.anthropic import MessagesEncoder
from ferrule.providers.backend import ArgumentsDelta, ModelRequest, RawToolCall
from ferrule.providers.encoder import EncoderConfig
from ferrule.providers.replay import describe_text, restore_text
from ferrule.providers.tool_mapping import CallRestorer, rename_keys

TEXT = st.text('a城 \n"\\[:', max_size=6)


@given(st.lists(TEXT, max_size=4))
def test_text_parts_are_restored_unless_edited(parts):
    description, content = describe_text(parts), "".join(parts)
    assert restore_text(description, content) == restore_text(description, content.strip()) == parts
    assert restore_text(description, content + "!") is None


@given(st.dictionaries(TEXT, TEXT, min_size=1, max_size=4), st.integers(1, 9))
def test_aliased_keys_are_restored_at_any_fragment_size(arguments, size):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    tool = Tool.from_schema({"name": "run", "parameters": schema}, lambda **_: None)
    tools = MessagesEncoder(EncoderConfig("m", "anthropic:m")).get_tools(ModelRequest([], [tool]))
    aliased = rename_keys(arguments, tools.by_name["run"].key_aliases)
    text = json.dumps(aliased)
    deltas = [ArgumentsDelta(0, "run", text[i : i + size]) for i in range(0, len(text), size)]
    text_call, object_call = RawToolCall("run", text), RawToolCall("run", aliased)
    CallRestorer(tools).restore_chunks([*deltas, text_call, object_call])
    assert json.loads("".join(delta.text for delta in deltas)) == arguments
    assert json.loads(text_call.arguments) == object_call.arguments == arguments
