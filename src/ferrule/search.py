"""Rank tools for a query, with no model: BM25 over weighted fields.

Tools and queries are split into the same terms, each with a marker that selects its query weight:
English stems, their prefixes and bigrams; Chinese characters and their bigrams; and the
concepts of `search_concepts.txt`, through which "euro" and 汇率 both match "currency".
"""

import re
import sys
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from heapq import nlargest
from math import log
from types import FunctionType
from typing import Any
from unicodedata import normalize
from weakref import ref
lazy from pkgutil import get_data

from ferrule.errors import UsageError
from ferrule.tools import AnyTool, Tool, as_tool
from ferrule.tools.schemas import Schema, map_children
from ferrule.tools.toolset import flatten_tools

_FIELD_WEIGHTS = {"name": 5.0, "description": 1.0, "keys": 1.2, "notes": 0.4, "choices": 1.5}
_WORD, _CONCEPT, _CHARACTER, _PREFIX, _PAIR, _NUMBER = "=#@*+0"
_TERM_WEIGHTS = {_WORD: 1.0, _CONCEPT: 0.9, _CHARACTER: 0.5, _PREFIX: 0.4, _PAIR: 0.4, _NUMBER: 0.2}
_IMPLIED_WEIGHT = 0.8
_SATURATION, _LENGTH_PENALTY = 1.5, 0.2  # BM25's k1 and b
_QUERY_EDGE_LENGTH = 1000  # characters read at each end of a long query

_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TOKEN = rf"[{_CJK}]+|[A-Z]+s?(?![a-z])|[A-Z]?[^\W\d_A-Z{_CJK}]+|\d+"
_SUFFIX = (
    r"(?<=...)(?:i[sz]ation|ational|ation|ating|ated|ate|ment|ical|ing|ion|ity|ive|ial|al|ed|er"
    r"|or|ly|ic|e|y|i)$"
)
_STOP_TEXT = """a about all also am an and any are as at be been but by can could d do does e for
from g had has have help how i if in into is it its just know let like ll m me might my need of on
one or our please s should so some t than that the their them then there these they this to us ve
want was we were what when where which while who will with would you your
的 了 吗 呢 吧 我 你 请 帮 把 是 在 有 个 一 下 和 帮我 一下"""
_STOP_WORDS = frozenset(_STOP_TEXT.split())
# A query contains values, whereas a tool's parameters name their types.
_IMPLIED = {
    "date": r"(?i)\d[-/.]\d\d?[-/.]\d|\d(st|nd|rd|th)\b|\b(tomorrow|yesterday"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]* \d)",
    "time": r"(?i)\d:\d\d|\d ?[ap]m\b",
    "year": r"\b(in|of|for) (1\d|20)\d\d\b",
    "city location": r"\b(in|near|at) [A-Z]|, [A-Z]{2}\b",
    "amount currency": r"[$€£¥]|\b(USD|EUR|dollars|euros?)\b",
    "email": r"\w@\w",
}


class Index:
    """A reusable search index over tools."""

    def __init__(self, tools: Iterable[Any]) -> None:
        self.tools = tuple(flatten_tools(tools))
        self._index = _InvertedIndex(self.tools)

    def rank(self, query: str, k: int = 10) -> list[AnyTool]:
        """Return the `k` best tools, best first. Ties keep their original order."""
        return [self.tools[position] for position in self._index.find_top_positions(query, k)]


_index_cache: deque[tuple[list[Any], _InvertedIndex]] = deque(maxlen=4)


def rank(query: str, tools: Iterable[Any], k: int = 10) -> list[AnyTool]:
    """Return the `k` best of `tools` for `query`. The last few lists of tools stay indexed."""
    items = list(tools)
    if not set(map(type, items)) <= {Tool, FunctionType, dict}:
        items = list(flatten_tools(items))
    # Weak references, so that the cache keeps no tool or closure alive.
    keys = [item if type(item) is dict else ref(item) for item in items]
    index = next((index for cached_keys, index in tuple(_index_cache) if cached_keys == keys), None)
    if index is None:
        index = _InvertedIndex([as_tool(item) for item in items])
        _index_cache.appendleft((keys, index))
    return [as_tool(items[position]) for position in index.find_top_positions(query, k)]


class _InvertedIndex:
    """For each term, the positions of the tools that contain it, and its impact (1 to 255)."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self._size = len(tools)
        documents = [
            {f: _extract_terms(text) for f, text in _extract_fields(tool).items()} for tool in tools
        ]
        total = {f: sum(len(document[f]) for document in documents) or 1 for f in _FIELD_WEIGHTS}
        postings: dict[str, array[int]] = defaultdict(lambda: array("I"))
        for position, document in enumerate(documents):
            counts: dict[str, float] = {}
            for field, terms in document.items():
                length = len(terms) * self._size / total[field]
                weight = _FIELD_WEIGHTS[field] / (1 + _LENGTH_PENALTY * (length - 1))
                for term, count in Counter(terms).items():
                    counts[term] = counts.get(term, 0) + weight * count
            for term, weighted in counts.items():
                impact = 1 + int(254 * weighted / (weighted + _SATURATION))
                postings[term].append(position << 8 | impact)
        self._document_counts = {term: len(entries) for term, entries in postings.items()}
        common = [term for term, count in self._document_counts.items() if count * 32 > self._size]
        self._dense_postings = {term: self._pack_postings(postings.pop(term)) for term in common}
        self._sparse_postings = dict(postings)

    def _pack_postings(self, postings: Iterable[int]) -> int:
        """Pack impacts into one integer, 32 bits per tool, so that one addition scores all.

        For a common term that is several times faster than a loop, and it needs no NumPy.
        """
        impacts = array("I", bytes(4 * self._size))
        for posting in postings:
            impacts[posting >> 8] = posting & 255
        return int.from_bytes(impacts, sys.byteorder)

    def find_top_positions(self, query: str, k: int) -> list[int]:
        if not isinstance(query, str) or not isinstance(k, int) or k < 0:
            raise UsageError("query must be a string, and k an integer of 0 or more.")
        factors = {}
        for term, weight in _extract_query_terms(query).items():
            if count := self._document_counts.get(term):
                idf = log(1 + (self._size - count + 0.5) / (count + 0.5))
                factors[term] = round(32 * weight * idf) or 1
        packed = sum(
            factors[term] * self._dense_postings[term]
            for term in factors
            if term in self._dense_postings
        )
        scores = array("I", packed.to_bytes(4 * self._size, sys.byteorder)).tolist()
        for term, factor in factors.items():
            for posting in self._sparse_postings.get(term, ()):
                scores[posting >> 8] += factor * (posting & 255)
        return nlargest(k, range(self._size), key=scores.__getitem__)


def _extract_fields(tool: AnyTool) -> dict[str, str]:
    parts: dict[str, list[Any]] = {"keys": [], "notes": [], "choices": []}

    def collect_text(schema: Schema) -> None:
        parts["keys"] += schema.get("properties") or ()
        parts["notes"].append(schema.get("description") or "")
        parts["choices"] += schema.get("enum") or ()
        map_children(schema, collect_text)

    collect_text(tool.parameters)
    texts = {field: " ".join(map(str, values)) for field, values in parts.items()}
    return {"name": tool.name, "description": tool.description, **texts}


def _extract_query_terms(query: str) -> dict[str, float]:
    if len(query) > 2 * _QUERY_EDGE_LENGTH:
        query = f"{query[:_QUERY_EDGE_LENGTH]} {query[-_QUERY_EDGE_LENGTH:]}"
    kinds = " ".join(words for words, pattern in _IMPLIED.items() if re.search(pattern, query))
    implied = {_WORD + _stem_word(word): _IMPLIED_WEIGHT for word in kinds.split()}
    return implied | {term: _TERM_WEIGHTS[term[0]] for term in _extract_terms(query)}


def _extract_terms(text: str) -> list[str]:
    terms: list[str] = []
    previous = ""
    for token in re.findall(_TOKEN, normalize("NFKC", text)):
        if token[0] >= "\u3040":
            terms += _extract_cjk_terms(token)
        elif word_terms := _extract_word_terms(token[:40]):
            terms += word_terms
            if previous:
                terms.append(sys.intern(f"{_PAIR}{previous}{word_terms[0]}"))
            previous = word_terms[0]
    return terms


@lru_cache(maxsize=20_000)
def _extract_word_terms(token: str) -> tuple[str, ...]:
    if (word := token.lower()) in _STOP_WORDS:
        return ()
    if word.isdigit():
        return (_NUMBER + word,)
    stem, prefix = _stem_word(word), [_PREFIX + word[:5]] * (len(word) >= 5)
    return (_WORD + stem, *prefix, *_load_concepts().get(stem, ()))


def _extract_cjk_terms(run: str) -> list[str]:
    """Tokenize Chinese, Japanese or Korean without a dictionary: most words are two characters."""
    terms: list[str] = []
    concepts = _load_concepts()
    for size, marker in ((1, _CHARACTER), (2, _WORD), (3, "")):
        for offset in range(len(run) - size + 1):
            ngram = run[offset : offset + size]
            terms += concepts.get(ngram, ())
            if marker and ngram not in _STOP_WORDS:
                terms.append(sys.intern(marker + ngram))
    return terms


def _stem_word(word: str) -> str:
    word = re.sub(r"(?<=..)(?<![su])s$", "", word)
    word = re.sub(_SUFFIX, "", re.sub(_SUFFIX, "", word))
    return word[:-1] if len(word) > 3 and word[-1] == word[-2] else word


@cache
def _load_concepts() -> dict[str, set[str]]:
    concepts: dict[str, set[str]] = {}
    for line in (get_data("ferrule", "search_concepts.txt") or b"").decode().splitlines():
        words = line.partition("#")[0].split()
        for word in words:
            concepts.setdefault(_stem_word(word), set()).add(_CONCEPT + words[0])
    return concepts
