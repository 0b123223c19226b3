"""Distinguish a call that the model makes from one that it quotes.

A call in the response text is a quotation if a user message or a tool result contains the same
call. Both sides are parsed and compared by name and arguments, so that another spacing, escaping
or dialect does not hide the match.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any
lazy import html
lazy from decimal import Decimal

from ferrule.dialects import actions, envelopes
from ferrule.dialects.arguments import parse_call
from ferrule.dialects.json_parser import JSONReader, ParseError
from ferrule.dialects.markup.formats import HARMONY_MARKERS
from ferrule.dialects.markup.tokens import CALL_OPENERS, build_alternation, skip_pattern
from ferrule.dialects.type_inference import SchemaCursor
from ferrule.messages import Message
from ferrule.providers.backend import MessageConverter, ModelRequest, RawToolCall
from ferrule.tools import AnyTool, Toolset
lazy from ferrule.dialects.markup.call_parser import CallParser

_MAX_ESCAPE_DEPTH = 3
_MAX_RESCAN_FACTOR = 8
_MAX_INPUT_PREFIXES = 16
_LABEL_DISTANCE = 200
_SOURCE_ROLES = ("user", "tool")
_CALL_START = (
    rf"(?P<marker>{build_alternation(*CALL_OPENERS, *HARMONY_MARKERS)})"
    r"""|(?P<object>\{(?=\s*+(?:["'“]|//|\w{1,30}\s?:)))|(?P<python>\[(?=\s*+[\w.-]{1,128}\())"""
    r"|(?P<leading>\bcall:|\bto=)"
)
_NAME_KEY = r"(?:name|tool|function|action)\W++[\w .:/-]{0,80}?"
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\(.)", re.S)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_LINE_PREFIX = re.compile(r"(?m)^[ \t]*+(?:>+ |\d{1,9}[:|\t→]|[#+] |// )")
_INPUT_DECORATION = re.compile(r"[\s`]*+(?:json)?")
_INPUT_BOUNDARY = re.compile(r"""[\s"'`”,;，。；<]|\.(?!\w)|\Z""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")


def is_quoted_call(raw_calls: list[RawToolCall], request: ModelRequest, tools: Toolset) -> bool:
    """Whether a user message or a tool result in `request` contains one of `raw_calls`."""
    for raw in raw_calls:
        for call in parse_call(raw, tools, []):
            if call.problem or not (tool := tools.find(call.name)):
                continue
            key = __name__, tool.name
            if key not in request.cache:
                request.cache[key] = MessageConverter(partial(_index_message, tool, tools))
            if indexes := list(filter(None, request.cache[key](request.messages))):
                fingerprint = compute_call_fingerprint(call.args, tool)
                if any(fingerprint in index for index in indexes):
                    return True
    return False


def is_quoted_text(source: str, request: ModelRequest) -> bool:
    """Whether a user message or a tool result contains `source`, ignoring spacing and escaping."""
    source = "".join(source.split())
    return any(
        source in "".join(text.split())
        for message in request.messages
        if message.role in _SOURCE_ROLES
        for text in _decode_variants(message.content)
    )


def _index_message(tool: AnyTool, tools: Toolset, message: Message) -> set[str] | None:
    """Return the fingerprints of the calls to `tool` in `message`."""
    if message.role not in _SOURCE_ROLES:
        return None
    # `Toolset.find` ignores letter case and separators, so only these words must be present.
    words = {max(re.split(r"[\W_]", name.lower()), key=len) for name in (tool.name, tool.wire_name)}
    content = message.content.lower()
    if not any(part in content for part in (*words, "\\u", "&#")):
        return None
    # An object can be a call only if a key such as `name` or `action` has the tool as its value.
    name_field = re.compile(rf"(?i){_NAME_KEY}(?:{'|'.join(words)})")
    return {
        compute_call_fingerprint(call.args, tool)
        for text in _decode_variants(message.content)
        if any(word in text.lower() for word in words)
        for raw in chain(
            _find_markup_calls(text, tools, bool(name_field.search(text))),
            _find_react_actions(text, tools),
        )
        for call in parse_call(raw, tools, [])
        if call.name == tool.name and not call.problem
    }


def _decode_variants(text: str) -> set[str]:
    """Return `text`, and `text` after each layer of escaping or line prefixes is removed."""
    variants = {text}
    for _ in range(_MAX_ESCAPE_DEPTH):
        variants.add(_LINE_PREFIX.sub("", text))
        if "&" in text:
            variants.add(html.unescape(text))
        if "\\" not in text:
            break
        text = _ESCAPE.sub(_resolve_escape, text)
        variants.add(text)
    return variants


def _resolve_escape(escape: re.Match[str]) -> str:
    return _CONTROLS.get(escape[1], escape[1]) if escape[1] else json.loads(f'"{escape[0]}"')


def _find_markup_calls(text: str, tools: Toolset, has_objects: bool) -> Iterator[RawToolCall]:
    """Yield the calls in any markup, and the JSON actions, wherever they occur in `text`."""
    parser, pos = CallParser(text, tools, is_truncated=False), 0
    parser.allows_trailing_text = True
    # Malformed markup and enclosing objects must not hide a call, but rescans must stay linear.
    rescan_budget = _MAX_RESCAN_FACTOR * len(text)
    while match := re.compile(_CALL_START).search(text, pos):
        start = match.start()
        if match["marker"]:
            calls, _, pos = parser.parse_marked_call(start)
        elif match["leading"]:
            calls, _, pos = parser.parse_leading_call(start)
        elif match["python"]:
            calls, _, pos = parser.parse_bare_calls(start)
        elif has_objects:
            calls, pos = _parse_object(text, start, tools)
        else:
            calls, pos = [], start + 1
        yield from calls
        if rescan_budget > 0:
            rescan_budget -= pos - start
            pos = start + 1 if match["object"] else match.end()


def _parse_object(text: str, start: int, tools: Toolset) -> tuple[list[RawToolCall], int]:
    """Return the calls that the object at `start` or a nested one represents, and its end."""
    reader = JSONReader(text, start, exact=True)
    try:
        values = [reader.read_value()]
    except ParseError as error:
        return [], max(error.position, start + 1)
    calls = []
    for value in values:  # Grows during iteration.
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += value.values()
            calls += envelopes.list_possible_calls(value, tools)
    return calls, reader.pos


def _find_react_actions(text: str, tools: Toolset) -> Iterator[RawToolCall]:
    """Yield the ReAct actions in `text`, including those with other text between the labels."""
    lowercase = text.lower()
    if not any(label in lowercase for label, kind in actions.LABELS.items() if kind == "action"):
        return
    labels = list(re.finditer(actions.LABEL, text))
    kinds = [actions.get_label_kind(label) for label in labels]
    starts = [index for index, kind in enumerate(kinds) if kind == "action"]
    rescan_budget = _MAX_RESCAN_FACTOR * len(text)
    for index in starts:
        header = actions.parse_header(text, labels[index].end())
        name = header.name if tools.find(header.name) else re.split(r"[^\w.-]", header.name)[0]
        if not (tool := tools.find(name)):
            continue
        header = header._replace(name=name)
        if kinds[index + 1 : index + 2] == ["input"]:
            label = labels[index + 1]
            if label.start() - header.end < _LABEL_DISTANCE:
                header = header._replace(label=label)
                yield from _list_input_prefixes(text, label.end(), tool)
        # Text after the input would make the model's own action invalid, but not a source's.
        input_start = header.label.end() if header.label and header.has_input else header.end
        reader = JSONReader(text, skip_pattern(_INPUT_DECORATION, text, input_start), exact=True)
        end = header.end
        if rescan_budget > 0:
            with suppress(ParseError):
                schema = SchemaCursor.from_tool(tool)
                yield RawToolCall(name, actions.bind_input(reader.read_value(), schema, end))
            try:
                args, end = actions.parse_arguments(text, header, tools, is_truncated=False)
                yield RawToolCall(name, args)
            except ParseError as error:
                end = error.position
        rescan_budget -= max(end, reader.pos) - header.end


def _list_input_prefixes(text: str, start: int, tool: AnyTool) -> Iterator[RawToolCall]:
    """Yield a call for each position at which a bare input may end, since it has no delimiter."""
    schema = SchemaCursor.from_tool(tool)
    source = text[start : start + 2000].lstrip().lstrip("\"'`“")
    for boundary in islice(_INPUT_BOUNDARY.finditer(source), _MAX_INPUT_PREFIXES):
        if prefix := source[: boundary.start()]:
            with suppress(ParseError):
                yield RawToolCall(tool.name, actions.bind_input(prefix, schema, start))


def compute_call_fingerprint(args: dict[str, Any], tool: AnyTool) -> str:
    """Return a key that ignores key order, explicit defaults, spacing and scalar types."""
    normalized = {}
    for key, value in args.items():
        schema = tool.args.get(key)
        default = schema.get("default") if isinstance(schema, dict) else None
        if (item := _normalize_value(value)) != _normalize_value(default):
            normalized[key] = item
    return json.dumps(normalized, sort_keys=True)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_value(item) for item in value]
    if isinstance(value, Decimal):
        value = str(value)
    text = "".join(value.split()) if isinstance(value, str) else json.dumps(value)
    if len(text) < 100 and _NUMBER.fullmatch(text):
        return str(Decimal(text).as_integer_ratio())
    return text
