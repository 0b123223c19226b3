import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import search
from ferrule.errors import UsageError
from ferrule.search import Index, rank
from ferrule.tools import Toolset, tool

SPECS = [
    {"name": "noop"},
    {"name": "listHTTPProxies"},
    {"name": "geo.reverse_geocode"},
    {"name": "get_weather", "description": "Report the weather."},
    {"name": "convert", "description": "Exchange one currency for another."},
    {"name": "快递", "description": "根据单号查询物流信息"},
    {"name": "plan", "description": "Scheduling of deployments."},
    {"name": "set", "parameters": {"properties": {"mode": {"enum": ["turbo", "eco"]}}}},
    *({"name": f"filler_{n}", "description": "Report a number."} for n in range(200)),
]
INDEX = Index(SPECS)


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("which http proxy?", "listHTTPProxies"),
        ("reverseGeocode", "geo.reverse_geocode"),
        ("ＷＥＡＴＨＥＲ report", "get_weather"),
        ("杭州会下雨吗", "get_weather"),
        ("100 euros in yen", "convert"),
        ("帮我查下这个单号", "快递"),
        ("schedule a deployment", "plan"),
        ("go turbo", "set"),
        ("report number 137", "filler_137"),
        ("pasted " * 100_000 + "and the weather?", "get_weather"),
    ],
    ids=lambda text: text[:20],
)
def test_best_tool_comes_first(query, name):
    assert INDEX.rank(query, 1)[0].name == rank(query, SPECS, 1)[0].name == name


def test_ties_keep_their_order():
    assert [result.name for result in INDEX.rank("number", 3)] == [f"filler_{n}" for n in range(3)]
    assert INDEX.rank("", 2) == list(INDEX.tools[:2])


@given(st.text(), st.integers(0, 300))
def test_any_query_gives_k_distinct_tools(query, k):
    assert len(set(INDEX.rank(query, k))) == min(k, len(SPECS))


def test_functions_and_toolsets_are_ranked():
    def send_email(to: str): ...

    assert rank("mail Bo", [Toolset(SPECS[:3]), send_email], 1)[0].fn is send_email
    assert rank("anything", [], 3) == []


def test_index_is_reused_until_the_tools_change(monkeypatch):
    build_calls, index_class = [], search._InvertedIndex
    monkeypatch.setattr(
        search, "_InvertedIndex", lambda tools: build_calls.append(1) or index_class(tools)
    )
    tools = list(Toolset(SPECS[:3]))
    rank("a", tools, 1), rank("b", tuple(tools), 1)
    assert len(build_calls) == 1
    tools[0] = tool(lambda: 0, name="bake")
    assert rank("bake", tools, 1) == [tools[0]]


def test_ranking_keeps_no_tool_alive():
    tools = [tool(lambda: 0, name="bake")]
    rank("bake", tools, 1)
    reference = weakref.ref(tools.pop())
    gc.collect()
    assert reference() is None


def test_negative_count_is_rejected():
    with pytest.raises(UsageError, match="0 or more"):
        INDEX.rank("a", -1)
