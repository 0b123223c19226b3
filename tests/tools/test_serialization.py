import enum
import itertools
import json
import sqlite3
from collections import deque, namedtuple
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import PurePosixPath

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from ferrule.media import Image
from ferrule.serialization import render_result, to_jsonable


@dataclass
class City:
    name: object


class Login(BaseModel):
    day: date
    key: SecretStr


class Plain:
    def __init__(self):
        self.size, self._private = 1, 2


class BrokenRepr:
    def __repr__(self):
        raise RuntimeError


CASES = [
    ("杭州\n", "杭州\n"), ("", "(empty string)"), ("\n", '"\\n"'), (None, "null"), (0, "0"),
    (False, "false"), ([], "[]"), (City("杭州"), '{"name":"杭州"}'), (Decimal("1.10"), "1.10"),
    (Login(day=date(2025, 1, 2), key="sk"), '{"day":"2025-01-02","key":"**********"}'),
    (datetime(2025, 1, 2, 3, 4), "2025-01-02T03:04:00"), (timedelta(hours=1), "1:00:00"),
    ({10, 9}, "[9,10]"), ({"b", "a"}, '["a","b"]'), (deque([1]), "[1]"), (range(2), "[0,1]"),
    ("中".encode(), "中"), (b"\xff\0", "[2 bytes of binary data: ff00]"),
    ([float("nan"), float("-inf")], '["NaN","-Infinity"]'), (10**5000, "1" + "0" * 5000),
    ((n for n in (1, 2)), "[1,2]"), ({(1, 2): 3, None: 4}, '{"[1,2]":3,"null":4}'),
    ({1: "a", "1": "b"}, '{"1 (key 1)":"a","1":"b"}'), ("a\ud800", "a\\ud800"),
    (numpy.array([[1.5], [2]]), "[[1.5],[2.0]]"), (numpy.int64(3), "3"),
    (numpy.float64(0.5), "0.5"),
    (numpy.array(["2025"], "datetime64[ns]"), '["2025-01-01T00:00:00.000000000"]'),
    (enum.Enum("Color", {"RED": "红"}).RED, "红"), (namedtuple("P", "x")(1), '{"x":1}'),
    (PurePosixPath("a/b"), "a/b"), (Plain(), '{"size":1}'), ([BrokenRepr()], '["<BrokenRepr>"]'),
    (KeyError("a"), "KeyError: 'a'"), (City, str(City)),
]  # fmt: skip


@pytest.mark.parametrize(("value", "text"), CASES, ids=[text[:20] for _, text in CASES])
def test_result_is_rendered_as_text(value, text):
    assert render_result(value) == (text, (), ())


def test_database_rows_keep_their_columns():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert to_jsonable(db.execute("select 1 as a, 2 as b")) == [{"a": 1, "b": 2}]
        assert to_jsonable(db.execute("select 1 as id, 2 as id")) == [[["id", "id"], [1, 2]]]


def test_images_are_found_at_any_depth():
    image = Image(b"\x89PNG")
    assert render_result(image) == ("[image]", (image,), ())
    assert render_result({"a": (City(image), 1)}) == ('{"a":[{"name":"[image]"},1]}', (image,), ())


def test_shared_value_is_shown_each_time():
    shared = [1]
    assert to_jsonable([shared, shared]) == [[1], [1]]


def test_cyclic_deep_and_infinite_values_are_truncated():
    graph = [[] for _ in range(30)]
    for node in graph:
        node += graph
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert "repeats a value above" in render_result(graph)[0]
    assert "too deeply" in render_result(deep)[0]
    assert render_result(itertools.count())[0].endswith('left out]"]')


SCALARS = (
    st.none()
    | st.floats()
    | st.integers()
    | st.binary()
    | st.decimals(allow_nan=False)
    | st.text(st.characters())
)


@given(
    st.recursive(
        SCALARS, lambda inner: st.lists(inner) | st.dictionaries(SCALARS, inner), max_leaves=8
    )
)
def test_any_value_is_strict_json_and_utf8(value):
    data = to_jsonable(value)
    assert json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode()) == data
    assert render_result(value)[0].encode().strip()
