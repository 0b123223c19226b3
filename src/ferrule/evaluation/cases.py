"""Parse a row, in any of the supported shapes, into a `Case`.

An ambiguous row is rejected, because a misread row would change a score without any sign.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from msgspec import Struct

from ferrule.completion.history import parse_input
from ferrule.dialects.json_parser import JSONReader, ParseError, parse_json
from ferrule.errors import UsageError
from ferrule.messages import ToolCall
from ferrule.tools.schemas import format_value
from ferrule.tools.string_coercion import build_unique_dict

_HEADER_ALIASES = {
    "question": "question input query prompt messages 问题 提问 输入",
    "calls": "call tool toolcall toolname function functionname expected 工具 工具名 工具名称 "
    "函数 调用 工具调用 期望 预期",
    "args": "arg argument param parameter toolarg toolargument toolinput 参数 工具参数",
}
_FIELD_BY_ALIAS = {
    alias: field for field, aliases in _HEADER_ALIASES.items() for alias in aliases.split()
}
_EMPTY_MARKERS = {
    *("", "-", "—", "/", "none", "null", "no", "n/a", "no tool", "no call", "无", "不调用"),
}
_CURLY_QUOTES = str.maketrans("“”„‘’", '"""\'\'')
_CALL_SEPARATORS = ",;，；、|+"
_TOOL_NAME = re.compile(rf"[^\n({_CALL_SEPARATORS}]+")


class Expected(Struct):
    """A call that the model should make. If `args` is None, any arguments are accepted."""

    name: str
    args: dict[str, Any] | None = None


class Case(Struct):
    """A question, or a list of messages, and the calls expected in the response, in any order."""

    question: Any
    calls: list[Expected] = []
    where: str = ""
    """The location of the case, such as its file and line, for error messages."""


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Convert a `ValueError` in the block to a `UsageError` that starts with `location`."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{location}: {str(error).rstrip('.')}.") from None


@lru_cache(256)
def get_field_name(header: str) -> str | None:
    """Return `question`, `calls` or `args` for a column header or key, or None if it is unknown."""
    alias = re.sub(r"\(.*\)|[\W_]", "", normalize("NFKC", header[:100]).casefold())
    alias = re.sub(r"^(?:expected|user|期望的?|预期的?|用户)(?=.)", "", alias)
    return _FIELD_BY_ALIAS.get(alias) or _FIELD_BY_ALIAS.get(alias.removesuffix("s"))


def extract_fields(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Map `(header, value)` pairs to field names. Unknown headers are ignored."""
    headers: dict[str, Any] = {}
    values: dict[str, Any] = {}
    unknown_headers = []
    for header, value in items:
        if (field := get_field_name(str(header))) is None:
            unknown_headers.append(str(header).strip().casefold())
        elif field in values:
            raise ValueError(f"{headers[field]!r} and {header!r} both give the {field}. Keep one")
        else:
            headers[field], values[field] = header, value
    for header in () if "args" in values else unknown_headers:
        if get_close_matches(header, ["args", "arguments", "parameters"], 1, 0.8):
            raise ValueError(f"unknown header {header!r}. For the arguments, write 'args'")
    return values


def parse_case(row: Any, location: str) -> Case:
    with locate_errors(location):
        if not isinstance(row, Mapping):
            raise ValueError(
                f'{format_value(row)} is not a case. Write {{"question": ..., "calls": [...]}}'
            )
        fields = extract_fields(row.items())
        question = fields.get("question")
        question = question.strip() if isinstance(question, str) else question
        if not question or not isinstance(question, str | list):
            raise ValueError("the question is missing. Give its text under 'question'")
        parse_input(question)
        if "calls" not in fields and len(row) > 1:
            raise ValueError("no calls are given. List them under 'calls', or [] to expect none")
        calls = _attach_args(_parse_calls(fields.get("calls")), fields.get("args"))
        return Case(question, calls, location)


def _parse_calls(value: Any) -> list[Expected]:
    match value:
        case None | False:
            return []
        case str():
            return [] if _is_empty(value) else _parse_calls(_parse_cell(value, _parse_call_text))
        case Expected() | ToolCall():
            return [Expected(value.name, value.args)]
        case list() | tuple():
            return [call for item in value for call in _parse_calls(item)]
        case {"function": Mapping() as function}:
            return _parse_calls(function)
        case Mapping():
            return _parse_call_object(value) if value else []
    raise ValueError(f'{format_value(value)} is not a call. Write {{"name": ..., "args": {{...}}}}')


def _parse_call_object(call: Mapping[str, Any]) -> list[Expected]:
    aliases = {"name": "tool", "input": "args"}
    fields = extract_fields((aliases.get(key.lower(), key), value) for key, value in call.items())
    if not fields and all(isinstance(args, Mapping) for args in call.values()):
        return [Expected(name, dict(args)) for name, args in call.items()]
    # Without `args`, the other keys may be arguments, which would not be checked.
    if "calls" not in fields or ("args" not in fields and len(call.keys() - {"id", "type"}) > 1):
        raise ValueError(f'cannot parse the call {format_value(call)}. Give it "name" and "args"')
    return _attach_args(_parse_calls(fields["calls"]), fields.get("args"))


def _attach_args(calls: list[Expected], args: Any) -> list[Expected]:
    if isinstance(args, str):
        args = None if _is_empty(args) else _parse_cell(args, _parse_args_text)
    if args is None or args == [] or (args == {} and not calls):
        return calls
    args_list = args if isinstance(args, list) else [args]
    if not calls:
        raise ValueError("there are arguments but no tool. Name the tool")
    if any(call.args is not None for call in calls):
        raise ValueError("the arguments are given twice. Keep one")
    calls = calls * len(args_list) if len(calls) == 1 else calls
    if len(args_list) != len(calls) or not all(isinstance(a, Mapping | None) for a in args_list):
        raise ValueError(f"give one object of arguments for each tool, not {format_value(args)}")
    return [Expected(call.name, args) for call, args in zip(calls, args_list, strict=True)]


def _is_empty(text: str) -> bool:
    return text.strip().strip("()（）").casefold() in _EMPTY_MARKERS


def _parse_cell(text: str, parse: Callable[[str], Any]) -> Any:
    """Parse `text`. Curly quotes become ASCII quotes only if it does not parse with them."""
    for candidate in (text, text.translate(_CURLY_QUOTES)):
        try:
            return parse(candidate.strip())
        except ParseError:
            continue
    raise ValueError(
        f'cannot parse {format_value(text)}. Write arguments as {{"city": "Paris"}}, '
        'and a whole call as get_weather(city="Paris")'
    )


def _parse_call_text(text: str) -> list[Any]:
    """Parse JSON, or names and calls as in `get_time; add(a=3, b=4)`."""
    reader, calls = JSONReader(text), []
    while char := reader.peek():
        if char in _CALL_SEPARATORS:
            reader.pos += 1
        elif char in "[{\"'":
            calls.append(reader.read_value())
        elif name := reader.consume(_TOOL_NAME):
            args = _read_keyword_arguments(reader) if reader.peek() == "(" else None
            calls.append(Expected(name[0].strip(), args))
        else:
            raise reader.create_error("a tool name is missing")
    return calls


def _parse_args_text(text: str) -> Any:
    """Parse JSON, or pairs as in `city="Paris", days=2`, in which plain words need no quotes."""
    if text[0] in "[{":
        return parse_json(text)
    pairs = [re.split("[=:：]", pair, maxsplit=1) for pair in re.split("[,;，；\n]", text)]
    if re.search(r"""["'“‘\[{]""", text) or any(len(pair) < 2 for pair in pairs):
        return parse_json(f"{{{text}}}")
    return build_unique_dict([(key.strip(), value.strip()) for key, value in pairs])


def _read_keyword_arguments(reader: JSONReader) -> dict[str, Any]:
    args: dict[Any, Any] = reader.read_call_arguments()
    if not all(isinstance(key, str) for key in args):
        raise ValueError("an argument has no name. Write a call as add(a=3, b=4)")
    return args
