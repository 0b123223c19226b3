"""Detect a call that the response text attempts and that will not run, to request it again.

Nothing that is detected here is executed. A copy of a call that does run is not reported, because
the model would send it again and repeat its effect.
"""

import re
from bisect import bisect
from collections.abc import Iterator
from typing import Any

from ferrule.dialects.arguments import parse_call
from ferrule.dialects.markup.call_parser import CallParser
from ferrule.dialects.markup.unknown import CODE_OR_QUOTE, find_unknown_calls
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.dialects.quotations import compute_call_fingerprint, is_quoted_call, is_quoted_text
from ferrule.dialects.scanner import Scanner
from ferrule.messages import ToolCall
from ferrule.providers.backend import ModelRequest, RawResponse, RawToolCall
from ferrule.tools import AnyTool, Toolset

_MAX_FENCES = 16
_MAX_COPY_LENGTH = 4000
_MAX_VALUE_WORDS = 30
_FENCE = re.compile(
    r"(?s)(?P<delimiter>`{3,}+|~{3,}+)[ \t]*+(?P<info>[^\n`{<\[]{0,100}+)"
    r"(?P<body>.*?)(?:(?P<closer>(?P=delimiter))|\Z)"
)
_CALL_LANGUAGE = re.compile(r"(?i)(?:tool|function)[_-]?(?:code|calls?|use)")
_DATA_LANGUAGE = re.compile(r"(?i)|json[5cl]?|xml")
_PRINT_CALL = re.compile(r"(?m)^[ \t]*+print\(")
_BARE_CALL_START = re.compile(r"(?m)^[ \t]*+(?=\[?\s{0,40}\{|\[?[\w.-]{1,128}\()")
_INTRODUCTION = re.compile(r"[:：]\W*\Z")
_PREDICATE = re.compile(r"[ ,]{0,9}(?:[a-z]|[-=]>|[-–—→:：] |[就即]?是|表示|会|用于|返回)")
"""The rest of a sentence whose subject is the call before it."""
_EXAMPLE_REQUEST = re.compile(
    r"(?i)\b(?:example|sample)s?\b(?!\.\w)|\blooks? like\b|\b(?:what|how) would\b"
    r"|(?:\bnot|n['’]t|\bnever|\bwithout) (?:actually )?(?:run|call|execut|invok|send)"
    r"|\b(?:show|write|print|give|output|generate|draft)\b.{0,40}"
    r"\b(?:call|request|payload|markup|syntax)\b"
    r"|示例|例子|举例|样例|范例|什么样|怎么写|(?:不要|别|不用|无需).{0,4}(?:执行|调用|运行)"
    r"|(?:写|展示|给出|输出|生成).{0,20}(?:调用|请求)"
)


def describe_missed_call(
    response: RawResponse,
    parsed: ParsedResponse,
    scanner: Scanner | None,
    request: ModelRequest,
    tools: Toolset,
) -> str:
    """Return the problem to report about a call in `response` that is not in `parsed`, or ""."""
    finder, text = _CallFinder(parsed.calls, request, tools), parsed.content
    if scanner and response.calls and (name := next(finder.find_in_spans(scanner), "")):
        return f"the call to {name} is in the text, and not among your tool calls"
    if scanner and scanner.has_literal_calls:
        return ""
    if name := next(finder.find_in_unknown_markup(text), ""):
        if _is_example_requested(request) and any(finder.find_bare_calls(text)):
            return ""  # A bare call that ends the text also resembles unknown markup.
        return f"the call to {name} is in a format that is not recognized"
    if scanner and scanner.has_declared_answer:
        return ""
    if name := next(finder.find_bare_calls(text), ""):
        reason = "has no markup, and is not the whole reply"
    elif name := next(finder.find_in_fences(text), ""):
        reason = "is inside a code fence"
    if not name or _is_example_requested(request):
        return ""
    return f"the call to {name} {reason} (if it is only an illustration, introduce it as one)"


class _CallFinder:
    """Each method yields the tool names of the calls that are neither copies nor quotations."""

    def __init__(self, calls: list[ToolCall], request: ModelRequest, tools: Toolset) -> None:
        self._calls, self._request, self._tools = calls, request, tools
        self._fingerprints: set[tuple[str, str]] | None = None

    def find_in_spans(self, scanner: Scanner) -> Iterator[str]:
        for span in scanner.spans:
            yield from (call.name for call in span.calls if not self._is_copy(call))
            if span.problem:
                yield from self.find_in_unknown_markup(span.source)

    def find_in_unknown_markup(self, text: str) -> Iterator[str]:
        mentioned = [t for t in self._tools.tools if t.name in text or t.wire_name in text]
        for tool, source, name_end in find_unknown_calls(text, mentioned) if mentioned else ():
            if not self._has_known_values(tool, source, text, name_end):
                if is_quoted_text(source, self._request):
                    return
                yield tool.name

    def find_bare_calls(self, text: str) -> Iterator[str]:
        """Find JSON or Python calls that start a line, and that no colon introduces."""
        parser, pos = CallParser(text, self._tools, is_truncated=False), 0
        code_bounds = [bound for code in CODE_OR_QUOTE.finditer(text) for bound in code.span()]
        while match := _BARE_CALL_START.search(text, pos):
            start = match.end()
            raw_calls, _, pos = parser.parse_bare_calls(start)
            before = text[max(0, start - 40) : start]
            if not raw_calls or bisect(code_bounds, start) % 2 or _INTRODUCTION.search(before):
                continue
            is_listed = text[start] not in "[{" and before.strip()  # As in a list of signatures.
            if is_listed or _PREDICATE.match(text, pos):
                continue
            for name in self._filter_calls(raw_calls):
                if is_quoted_text(text[start:pos], self._request):
                    return
                yield name

    def find_in_fences(self, text: str) -> Iterator[str]:
        """Find calls in a fence that is unclosed, is marked as a call, or is the whole text."""
        fences = list(_FENCE.finditer(text))[:_MAX_FENCES]
        is_whole = not _FENCE.sub("", text).strip()
        for fence in fences:
            language, body = fence["info"].strip(), fence["body"].strip()
            is_call = bool(is_whole and _DATA_LANGUAGE.fullmatch(language))
            is_call |= bool(_CALL_LANGUAGE.fullmatch(language))
            if (is_call or not fence["closer"]) and not is_quoted_text(body, self._request):
                scanner = Scanner(self._tools, self._request)
                scanner.is_at_start = False  # A bare call in source code is ordinary code.
                scanner.scan(body, 0, is_final=True)
                yield from filter(self._tools.find, self.find_in_spans(scanner))
                if is_call:
                    yield from self.find_bare_calls(_PRINT_CALL.sub("", body))
                    yield from self.find_in_unknown_markup(body)

    def _filter_calls(self, raw_calls: list[RawToolCall]) -> Iterator[str]:
        for raw in raw_calls:
            for call in parse_call(raw, self._tools, []) if self._tools.find(raw.name) else ():
                if not (self._is_copy(call) or is_quoted_call([raw], self._request, self._tools)):
                    yield call.name

    def _is_copy(self, call: ToolCall) -> bool:
        if self._fingerprints is None:
            self._fingerprints = set(map(self._compute_fingerprint, self._calls))
        return self._compute_fingerprint(call) in self._fingerprints

    def _compute_fingerprint(self, call: ToolCall) -> tuple[str, str]:
        tool = self._tools.find(call.name)
        return call.name, compute_call_fingerprint(call.args, tool) if tool else ""

    def _has_known_values(self, tool: AnyTool, source: str, text: str, name_end: int) -> bool:
        """Whether unparsable markup contains all the values of one of the response's calls."""
        following = text[name_end : name_end + _MAX_COPY_LENGTH]
        following = re.split(rf"(?<!</){re.escape(tool.wire_name)}", following, maxsplit=1)[0]
        words = set(_list_words(source + " " + following))
        return any(
            call.name == tool.name and words.issuperset(_list_value_words(call.args))
            for call in self._calls
        )


def _list_words(text: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"\\[nrt]", " ", text).lower())


def _list_value_words(value: Any) -> list[str]:
    """Return the first words of each scalar in `value`. Markup may escape the other characters."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [word for item in items for word in _list_value_words(item)]
    return [] if value is None else _list_words(str(value))[:_MAX_VALUE_WORDS]


def _is_example_requested(request: ModelRequest) -> bool:
    question = next((m.content for m in reversed(request.messages) if m.role == "user"), "")
    return bool(_EXAMPLE_REQUEST.search(question))
