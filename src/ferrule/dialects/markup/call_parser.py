"""Parse the calls that start at a marker, in any of the formats in `formats`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ferrule.dialects.arguments import ARGUMENT_KEYS, convert_to_call
from ferrule.dialects.json_parser import ParseError
from ferrule.dialects.json_values import TRUNCATED
from ferrule.dialects.markup.formats import (
    LEADING_FORMATS,
    MARKED_FORMATS,
    NAME,
    QWEN_SYNTAX,
    SEED_SYNTAX,
    WRAPPED_FORMATS,
    WRAPPERS,
    CallFormat,
    TagSyntax,
)
from ferrule.dialects.markup.tag_parser import TagParser
from ferrule.dialects.markup.tokens import (
    CALL_OPENERS,
    ENDING,
    REASONING_CLOSERS,
    STOP_TOKENS,
    build_alternation,
    skip_pattern,
)
from ferrule.dialects.type_inference import SchemaCursor, bind_positional_arguments
from ferrule.providers.backend import RawToolCall
from ferrule.tools import Toolset

_OPENERS = re.compile(rf"(?:(?:{build_alternation(*WRAPPERS)})[\s▁]*+)*+")
_CLOSER = "|".join(
    [
        build_alternation(*filter(None, WRAPPERS.values()), "</tools>", "[/TOOL_CALLS]"),
        *(row.closer for row in MARKED_FORMATS.values() if row.closer),
    ]
)
_CLOSERS = re.compile(
    rf"(?:(?:[\s`}}\])>;]|\\n){{0,80}}?(?:{_CLOSER}|{build_alternation(*STOP_TOKENS)}))*+"
)
_RESUME_PATTERN = rf"{_CLOSER}|(?={build_alternation(*REASONING_CLOSERS, '[TOOL_CALLS]')})"
_NEXT_OPENER_PATTERN = rf"""([^<{{\["']{{0,200}}?)(?={build_alternation(*CALL_OPENERS)})"""
_SPACE = re.compile(r"[\s\ufeff]*")
_NEXT_OBJECT = re.compile(r"[\s,;]*+(?=\{)")
_NEXT_PYTHON_CALL = re.compile(rf"[\s,;]*+{NAME}(?=\()")
_LIST_START = re.compile(r"[\s\ufeff]*+(\[?)\s*")
_LIST_END = re.compile(r"[\s,]*+\]")
_STRAY_PUNCTUATION = re.compile(r"[\s;\]}]*+")
_FINAL_SPECIAL_TOKENS = re.compile(
    rf"(?:\s*+(?!{build_alternation(*CALL_OPENERS, *REASONING_CLOSERS)})"
    r"<[|｜][^<>\s]{1,60}[|｜]>){1,8}+\s*+\Z"
)
"""The end-of-sequence tokens of a model that is not in `STOP_TOKENS`."""
_FENCE_END = re.compile(r"\s*+```")
_NAME_FIELD = re.compile(r"""["'](?:name|tool)["']\s*:\s*["']([^"']{1,128})["']""")
# After an opener, these indicate a malformed call. Anything else is a sentence about the tag.
_CALL_ATTEMPT = re.compile(
    r"\Z|[<{\[\]`]|(?:call)?:\w|(?a:[\w.:-]{1,128})(?<![.:])(?:\s*+(?:\Z|<(?!/tool_call>)|[\[({])|=)"
)
_GEMMA_TOKEN = r'<\|"\|>|<tool_call\|>|<escape>'
_TWO_WORDS = re.compile(r"\w+ \w")
_NOT_A_CALL = 'it is not one object with a "name" and its "arguments"'
_UNCLOSED_LIST = "its list is not closed"


class MarkupResult(NamedTuple):
    """The result of parsing at one position. With no calls and no problem, it is ordinary text."""

    calls: list[RawToolCall]
    problem: str
    """Why the markup after `calls` could not be parsed."""
    end: int


class CallParser(TagParser):
    """Parses the calls in one text."""

    def __init__(self, text: str, tools: Toolset, is_truncated: bool) -> None:
        super().__init__(_decode_token_dump(text), is_truncated)
        self.tools = tools
        self._wrapper = ""

    def parse_marked_call(self, start: int) -> MarkupResult:
        """Parse the markup whose marker is at `start`."""
        if self.text.startswith("<tools>", start):
            return self._parse_tools_element(start + len("<tools>"))
        self.pos = start
        return self._collect_calls(self._read_marked_calls(), start)

    def parse_leading_call(self, start: int) -> MarkupResult:
        """Parse a call that starts the response with no marker."""
        self.pos = skip_pattern(_SPACE, self.text, start)
        if not (found := self._match_header(LEADING_FORMATS.values())):
            return self._parse_whole_response(start)
        row, header = found
        # If the server removed Gemma's special tokens, its strings have lost their delimiters.
        follows_reasoning = "<channel|>" in self.text[max(0, start - 40) : start]
        if row.body == "gemma" and not (follows_reasoning or self.search_ahead(_GEMMA_TOKEN)):
            return MarkupResult([], "", start + 1)
        result = self._collect_calls(self._read_body(row, header), start)
        if not row.is_ambiguous or result.problem:
            return result
        end = skip_pattern(ENDING, self.text, skip_pattern(_FENCE_END, self.text, result.end))
        is_whole = end == len(self.text) or self.text.startswith(row.markers, end)
        return result._replace(end=end) if is_whole else MarkupResult([], "", result.end)

    def find_closer(self, closer: str, start: int) -> int:
        """Return the end of the first `closer` after `start`, or 0 if there is none."""
        self.pos = start
        match = self.search_ahead(re.escape(closer))
        return match.end() if match else 0

    def parse_bare_calls(self, start: int) -> MarkupResult:
        """Parse JSON or Python calls that have no markup."""
        self.pos = start
        is_list = self._consume_list_start()
        is_python = not self.text.startswith("{", self.pos)
        try:
            calls = list(self._read_python_calls() if is_python else self._read_objects(True))
            if is_list and not self.consume(_LIST_END):
                raise self.create_error(_UNCLOSED_LIST)
        except ParseError as error:
            problem = str(error)
            if is_python:
                is_attempt = is_list or problem == TRUNCATED
            else:
                name = _NAME_FIELD.search(self.text, start, min(error.position, start + 200))
                is_attempt = bool(name and self.tools.find(name[1])) and problem != _NOT_A_CALL
            return MarkupResult([], problem if is_attempt else "", max(error.position, start + 1))
        return MarkupResult(calls, "", max(self.pos, start + 1))

    def _parse_tools_element(self, start: int) -> MarkupResult:
        """Qwen2.5-Coder puts calls in `<tools>`, which may also contain definitions or any XML."""
        calls, problem, end = self.parse_bare_calls(start)
        if not (problem or self._are_offered(calls)):
            return MarkupResult([], "", start)
        end = len(self.text) if problem else skip_pattern(_CLOSERS, self.text, end)
        return MarkupResult(calls, problem, end)

    def _parse_whole_response(self, start: int) -> MarkupResult:
        calls, problem, end = self.parse_bare_calls(start)
        if problem and (problem == TRUNCATED or self.text[-200:].rstrip().endswith(("}", "]"))):
            return MarkupResult([], problem, len(self.text))
        self.consume(_STRAY_PUNCTUATION)
        self.consume(_CLOSERS)
        self.consume(_FINAL_SPECIAL_TOKENS)
        self.consume(ENDING)
        if self.pos == len(self.text) and self._are_offered(calls):
            return MarkupResult(calls, "", self.pos)
        return MarkupResult([], "", end)

    def _are_offered(self, calls: list[RawToolCall]) -> bool:
        return bool(calls) and all(self.tools.find(call.name) for call in calls)

    def _collect_calls(self, reader: Iterator[RawToolCall], start: int) -> MarkupResult:
        calls: list[RawToolCall] = []
        try:
            calls.extend(reader)
        except ParseError as error:
            self._skip_malformed_call(start, max(error.position, start + 1))
            return MarkupResult(calls, str(error), self.pos)
        if calls:
            self.consume(_CLOSERS)
            self.consume(_FINAL_SPECIAL_TOKENS)
        return MarkupResult(calls, "", max(self.pos, start + 1))

    def _skip_malformed_call(self, start: int, error_position: int) -> None:
        """Move past the call at `start`, but never to a marker that may be inside its values."""
        text = self.text
        opener = re.compile(_NEXT_OPENER_PATTERN).match(text, error_position)
        has_strings = re.search(r"""["']""", text[start:error_position])
        if opener and not (has_strings and opener[1].strip()):
            self.pos = opener.end()
        elif not self.is_truncated and (
            resume := re.compile(_RESUME_PATTERN).search(text, error_position)
        ):
            self.pos = skip_pattern(_CLOSERS, text, resume.end())
        else:
            self.pos = len(text)

    def _read_marked_calls(self) -> Iterator[RawToolCall]:
        text, start = self.text, self.pos
        self.consume(_OPENERS)
        is_wrapped = self.pos > start
        if is_wrapped:
            if _TWO_WORDS.match(text, self.pos):
                return
            self._wrapper = text[start : start + 40]
        rows = [row for row in MARKED_FORMATS.values() if text.startswith(row.markers, self.pos)]
        candidates = [*rows, *WRAPPED_FORMATS.values()] if is_wrapped else rows
        if found := self._match_header(candidates):
            yield from self._read_body(*found)
        elif (
            _CALL_ATTEMPT.match(text, self.pos)
            if is_wrapped
            else not all(row.is_ambiguous for row in rows)
        ):
            raise self.create_error("its markup is malformed")

    def _match_header(self, rows: Iterable[CallFormat]) -> tuple[CallFormat, re.Match[str]] | None:
        """Consume the header of the first format in `rows` that matches."""
        for row in rows:
            if header := re.compile(row.header).match(self.text, self.pos):
                name = header.groupdict().get("name")
                if not (row.is_ambiguous and name) or self.tools.find(name):
                    self.pos = header.end()
                    return row, header
        return None

    def _read_body(self, row: CallFormat, header: re.Match[str]) -> Iterator[RawToolCall]:
        if row.body in ("list", "keyed_list"):
            yield from self._read_list(is_keyed=row.body == "keyed_list")
            return
        name = header["name"]
        tool = self.tools.find(name)
        schema = SchemaCursor.from_tool(tool)
        match row.body:
            case TagSyntax() as syntax:
                # As in "between <tool_call> and </tool_call>" and "<tool_call>...</tool_call>".
                is_mention = not row.markers and (
                    name.startswith(".")
                    or (
                        self.text[header.start() - 1] == " "
                        and self.text.startswith("</", self.pos)
                    )
                )
                if tool or not is_mention:
                    is_empty = header[0].endswith("/>")
                    yield RawToolCall(name, {} if is_empty else self._read_tags(syntax, schema))
            case "elements":
                yield RawToolCall(name, self.read_element("invoke", schema))
            case "gemma":
                yield RawToolCall(name, self._read_gemma_arguments(schema))
            case "kimi":
                arguments = self._read_json_arguments()
                name, colon, _ = name.removeprefix("functions.").partition(":")
                if not (colon or tool):
                    raise ParseError("it names no tool", self.pos)
                yield RawToolCall(name, arguments)
            case _:
                yield RawToolCall(name, self._read_json_arguments())

    def _read_tags(self, syntax: TagSyntax, schema: SchemaCursor) -> Any:
        self.consume(_SPACE)
        if self.text.startswith("{", self.pos):  # Models mix a tagged header with a JSON body.
            arguments = self.read_body()
            if re.compile(rf"\s*+{syntax.argument}").match(self.text, self.pos):
                raise self.create_error("it has both a JSON body and argument tags")
            return arguments
        if syntax is QWEN_SYNTAX and "seed:" in self._wrapper:
            syntax = SEED_SYNTAX
        return self.read_tagged_arguments(syntax, schema)

    def _read_json_arguments(self) -> Any:
        closers = self.text[self.pos : skip_pattern(_CLOSERS, self.text, self.pos)]
        if closers and not any(token in closers for token in STOP_TOKENS):
            return {}
        if self.peek() not in ("{", '"'):
            raise self.create_error("its arguments are not a JSON object")
        return self.read_body(closer="<tool_call|>")

    def _read_gemma_arguments(self, schema: SchemaCursor) -> dict[str, Any]:
        self.allows_bare_strings = True
        try:
            arguments = self._read_json_arguments()
        finally:
            self.allows_bare_strings = False
        # FunctionGemma also delimits numbers and booleans as strings.
        return {
            key: schema.get_property(key).parse_string(value) if isinstance(value, str) else value
            for key, value in arguments.items()
        }

    def _consume_list_start(self) -> bool:
        start = self.consume(_LIST_START)
        return bool(start and start[1])

    def _read_list(self, is_keyed: bool) -> Iterator[RawToolCall]:
        """Read JSON objects or Python calls, with or without brackets around them."""
        is_list = self._consume_list_start()
        if is_keyed and self.text.startswith("{", self.pos):
            yield from self._read_keyed_objects()
        elif self.text.startswith("{", self.pos):
            yield from self._read_objects()
        elif _NEXT_PYTHON_CALL.match(self.text, self.pos):
            yield from self._read_python_calls()
        else:
            raise self.create_error(_NOT_A_CALL)
        if is_list and not self.consume(_LIST_END) and (self.is_truncated or self.peek() == ","):
            raise self.create_error(_UNCLOSED_LIST)

    def _read_objects(self, is_bare: bool = False) -> Iterator[RawToolCall]:
        """Read objects such as `{"name": ..., "arguments": ...}`."""
        while self.consume(_NEXT_OBJECT):
            value = self.read_body(closer="</tool_call>")
            inner = value.get("tool_calls") or value.get("function_call") or value
            for item in inner if isinstance(inner, list) else [inner]:
                call = convert_to_call(item)
                if call is None or (is_bare and not self._is_explicit_call(call, item)):
                    raise ParseError(_NOT_A_CALL, self.pos)
                yield call

    def _read_keyed_objects(self) -> Iterator[RawToolCall]:
        """Read objects of the form `{NAME: ARGUMENTS}`."""
        while self.consume(_NEXT_OBJECT):
            value = self.read_body()
            call = RawToolCall(*value.popitem()) if len(value) == 1 else convert_to_call(value)
            if call is None:
                raise ParseError(_NOT_A_CALL, self.pos)
            yield call

    def _is_explicit_call(self, call: RawToolCall, item: dict[str, Any]) -> bool:
        """Whether `item` has an arguments key, or names a tool that has no parameters."""
        if item.keys() == {"name"}:
            return not SchemaCursor.from_tool(self.tools.find(call.name)).keys
        return not item.keys().isdisjoint((*ARGUMENT_KEYS, "function"))

    def _read_python_calls(self) -> Iterator[RawToolCall]:
        while header := self.consume(_NEXT_PYTHON_CALL):
            name = header["name"].removesuffix(".call")
            args = bind_positional_arguments(name, self.read_call_arguments(), self.tools)
            yield RawToolCall(name, args)


def _decode_token_dump(text: str) -> str:
    """Replace a tokenizer's whitespace symbols, where the markup itself contains them."""
    if '":▁' in text and "[TOOL_CALLS]" in text:
        return text.replace("▁", " ")
    if "<functionĠname" in text:
        return text.replace("Ġ", " ").replace("Ċ", "\n")
    return text
