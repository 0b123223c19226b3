"""The encodings that need no server."""

from dataclasses import dataclass
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporal_tests.helpers import get_stock

from ferrule import Agent, File, Image, Message
from ferrule.completion.interfaces import CompletionRequest
from ferrule.providers.backend import ModelRequest
from ferrule.runtime.invocation import ToolResult
from ferrule.temporal.documents import decode_request, encode_request
from ferrule.temporal.operations import compute_digest
from ferrule.temporal.payloads import ActivityOutput, Cursor, ToolSnapshot
from ferrule.temporal.sanitization import decode_result, encode_result
from ferrule.temporal.snapshots import restrict_config
from ferrule.testing import ScriptedModel

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=8,
)


@given(st.binary(), st.binary())
def test_page_contains_only_the_new_suffix(prefix, suffix):
    page = Cursor.from_prefix(prefix).read_page(prefix + suffix)

    assert (page.start, page.data) == (len(prefix), suffix)


@given(st.binary(), st.binary())
def test_page_replaces_a_stale_copy(copy, document):
    page = Cursor.from_prefix(copy).read_page(document)

    assert copy[: page.start] + page.data == document


@given(JSON_VALUES)
def test_result_survives_encoding(value):
    payload = msgspec.json.encode(encode_result("fetch", ToolResult.from_value(value)))

    assert repr(decode_result(msgspec.json.decode(payload, type=ActivityOutput)).value) == repr(
        value
    )


@pytest.mark.parametrize("tool_choice", ["required", "none", get_stock])
def test_request_document_carries_every_field(tool_choice):
    config = Agent(ScriptedModel(), [get_stock]).config
    fields = {
        "messages": [Message("user", "看", images=(Image(b"\x89PNG"),), files=(File(b"%PDF"),))],
        "tools": [get_stock],
        "tool_choice": tool_choice,
        "parallel_calls": False,
        "stream": True,
        "stop": ("END",),
        "json_mode": True,
        "response_schema": {"type": "object"},
        "hosted_tools": [{"type": "web_search"}],
        "params": {"temperature": 0.5},
        "extra_body": {"seed": 1},
        "stream_arguments": True,
        "stream_blocks": True,
        "headers": {"X-Trace": "1"},
    }
    completion = CompletionRequest(config.model, ModelRequest(**fields), config.tools)

    decoded = decode_request(config, encode_request(config, completion))

    assert {*fields, "cache"} == set(ModelRequest.__struct_fields__)
    assert decoded.request == completion.request
    assert decoded.tools.tools == (get_stock,)


def test_restricted_config_differs_only_in_its_tools(pay):
    options = {"instructions": "Be brief.", "code_mode": True, "tool_choice": "required"}
    model = ScriptedModel()
    expected = Agent(model, [get_stock], on_approval=bool, **options).config
    extended = Agent(model, [get_stock, pay], on_approval=bool, **options).config

    restricted = restrict_config(extended, ToolSnapshot(["get_stock"]))

    assert restricted.tools.tools == (get_stock,)
    for name in vars(expected).keys() - {"tools", "all_tools", "hooks", "handlers"}:
        assert repr(getattr(restricted, name)) == repr(getattr(extended, name)), name


def test_digest_is_equal_only_for_equal_values():
    @dataclass
    class Payment:
        amount: Decimal

    def digest_payment(amount):
        return compute_digest({"payments": [Payment(Decimal(amount))], "tags": {"b", "a"}})

    assert digest_payment("5") == digest_payment("5.00") != digest_payment("5.01")
    assert compute_digest({"a": 1, "b": 2.0}) == compute_digest({"b": 2, "a": 1})
    assert compute_digest({"a": float("inf")}) != compute_digest({"a": 10**400})
