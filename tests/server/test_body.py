"""Decoding of request bodies."""

import json

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from ferrule.server.body import parse_json_object

FRAGMENTS = [r"\ud83d", r"\uDE00", r"\uD83D", r"\udc00", r"\\", r"\"", r"\u0041", "ud83d", "词"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
@example(r"\\ud83d\ude00")
def test_lone_surrogate_escape_becomes_the_replacement_character(escaped_text):
    body = f'{{"{escaped_text}": "{escaped_text}"}}'.encode()
    utf16 = json.loads(f'"{escaped_text}"').encode("utf-16", "surrogatepass")
    expected = utf16.decode("utf-16", "replace")
    assert parse_json_object(body, msgspec.json.decode) == {expected: expected}


def test_invalid_json_with_a_lone_surrogate_is_refused():
    with pytest.raises(HTTPException, match="not valid"):
        parse_json_object(rb'{"text": "\ud83d",}', msgspec.json.decode)
