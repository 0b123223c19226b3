"""Parse a ReAct action: its label, its name, and an object, keywords or a bare value as input."""

import re
from typing import Any, NamedTuple

from ferrule.dialects.json_parser import JSONReader, ParseError, parse_json
from ferrule.dialects.json_values import TRUNCATED
from ferrule.dialects.markup.tokens import (
    REASONING_CLOSERS,
    STOP_TOKENS,
    build_alternation,
    skip_pattern,
)
from ferrule.dialects.type_inference import SchemaCursor, bind_positional_arguments
from ferrule.tools import Toolset

LABELS = {
    **dict.fromkeys(("action input", "action_input", "action-input", "actioninput"), "input"),
    **dict.fromkeys(("tool input", "行动输入", "动作输入", "工具输入"), "input"),
    **dict.fromkeys(("final answer", "final_answer", "最终答案", "最终回答", "最终回复"), "final"),
    **dict.fromkeys(("observation", "观察结果", "观察"), "observation"),
    **dict.fromkeys(("action", "行动", "动作"), "action"),
    **dict.fromkeys(("thought", "思考", "想法"), "thought"),
    **dict.fromkeys(("question", "问题"), "question"),
    "answer": "answer",
}
BULLET = r"[ \t\u3000#>-]{0,8}(?:\d{1,2}[.)] )?"
LABEL = (
    rf"{BULLET}(?P<bold>\*\*?|__)?(?P<label>(?ai:{'|'.join(LABELS)}))(?: ?\d{{1,2}})?"
    r"(?:(?:(?P=bold) ?[:：]| ?[:：](?P=bold)?)[ \t\u3000]*|(?P=bold)?[ \r]{0,3}(?P<heading>\n))"
)
"""A label ends in a colon or, as a `heading`, with its line."""
NO_ACTION = ("", "none", "null", "n/a", "无", "no action", "no action needed")

_ANSWER_ACTIONS = ("final", "final_answer", "finish", "answer", "最终答案")
_LABEL = re.compile(rf"\s*?{LABEL}")
_NAME = re.compile(
    r"\s{0,9}((?:(?![ ,，]?\**(?i:action input|行动输入|动作输入))[^\n({<]){0,200})[,，]?"
)
_REMARK = re.compile(r"\([^\n()]{0,200}\)")
_BRACKETED = re.compile(r"([\w.-]+)\[(.*)\]")
_INLINE_INPUT_PREFIX = re.compile(r"\s*(?:(?i:input|arguments|args|参数|输入)[:：]\s*|```\w*\s*)?")
# A server may include a prefix of its stop sequence in the text.
_BARE_INPUT_END = re.compile(
    rf"\n{LABEL}|(?: |(?<=\S))(?:Observation|Final Answer)[:：]|\n#* ?\**Observ\w{{0,9}}\**\s*\Z"
    rf"|\n```(?![^`]*+```)|{build_alternation(*REASONING_CLOSERS)}"
    rf"|(?<!<s>)(?:{build_alternation(*STOP_TOKENS)})\s{{0,9}}\Z"
)
_SPACE = re.compile(r"\s*")
_FENCE = re.compile(r"```(?:\w{0,20}[ \t\r]*\n|json)?(?:\s*(?=\{)|(.*?)\r?\n?```)", re.S)
_LINE_END = re.compile(r"[.。]?[ \t\r]*(\n|\Z)")
_OBJECT = re.compile(r"""(?:`|json\s*)?(?=\{\{\s*["']|\{\s*(?:["'“\\}]|[\w-]*\s*(?:[:=]|\Z)))""")
_FIRST_KEY = re.compile(r"""[(\[]?\s*+\{*+\s*+["']?([\w-]+)["']?\s*[=:：]""")
_SINGLE_STRING_LIST = re.compile(r"""\[["'][^"']*["']\]""")
_TRAILING_PROSE = re.compile(
    r"\n\s*\n|\n(?:```|[A-Z][a-z']* [a-z]|[^\n]{0,200}[。…]|[(（]|(?:PAUSE|STOP)\Z)"
    r"|\n(?:[A-Z][A-Za-z ]{1,20}:|\w{1,8}：|---|<\w)|<\|"
    r"""|\A(?:"[^"]*"|'[^']*')(?: [(#]|[,，])|\A\w+=["'].*["']\Z"""
)
"""Indicates that a bare input contains more than its value."""
_INNER_KEY = re.compile(r"""(?:[{(]|\A-)\s*+["']?([\w-]++)["']?\s*[=:：]""")
_EMPTY_INPUTS = ("", "none", "null", "n/a", "无", "()", "no input", "-")
_ONE_OBJECT = "its input must be one JSON object, with a key for each parameter"


class ActionHeader(NamedTuple):
    """The text between `Action:` and the input."""

    name: str
    end: int
    label: re.Match[str] | None
    """The label that comes next."""
    bracketed: str | None
    """The input, if it was written as `name[input]`."""

    @property
    def has_input(self) -> bool:
        return get_label_kind(self.label) == "input"


def match_label(text: str, pos: int) -> re.Match[str] | None:
    return _LABEL.match(text, pos)


def get_label_kind(label: re.Match[str] | None) -> str:
    return LABELS[label["label"].lower()] if label else ""


def is_answer_action(name: str, tools: Toolset, answer_action: str) -> bool:
    """Whether the action `name` ends the run."""
    return name == answer_action or (
        name.lower().replace(" ", "_") in _ANSWER_ACTIONS and not tools.find(name)
    )


def parse_header(text: str, pos: int) -> ActionHeader:
    line = _NAME.match(text, pos)
    assert line
    # A fence contains the action as JSON, which is scanned separately.
    name = "" if line[1].startswith("```") else line[1].strip(" \t\r\u3000*`'\"“”。")
    label = match_label(text, skip_pattern(_REMARK, text, line.end()))
    if bracketed := _BRACKETED.fullmatch(name):
        return ActionHeader(bracketed[1], line.end(), label, bracketed[2])
    return ActionHeader(name.strip("[]."), line.end(), label, None)


def parse_arguments(
    text: str, header: ActionHeader, tools: Toolset, is_truncated: bool
) -> tuple[Any, int]:
    """Return the arguments of the action that `header` starts, and their end position."""
    schema = SchemaCursor.from_tool(tools.find(header.name))
    if header.label and header.has_input:
        return _read_input(text, header.label, schema, is_truncated)
    if header.bracketed is not None:
        return bind_input(header.bracketed, schema, header.end), header.end
    reader = JSONReader(text, header.end, exact=True)
    if text.startswith("(", header.end):
        args = reader.read_call_arguments()
        return bind_positional_arguments(header.name, args, tools), reader.pos
    reader.consume(_INLINE_INPUT_PREFIX)
    if text.startswith("{", reader.pos):
        return reader.read_body(), reader.pos
    if is_truncated:
        raise ParseError(TRUNCATED, len(text))
    if schema.keys:
        raise ParseError("it has no input", header.end)
    return {}, header.end


def _read_input(
    text: str, label: re.Match[str], schema: SchemaCursor, is_truncated: bool
) -> tuple[Any, int]:
    pos = label.end()
    reader = JSONReader(text, pos, exact=True)
    reader.consume(_SPACE)
    fence = reader.consume(_FENCE)
    if fence and fence[1] is not None:
        return bind_input(fence[1], schema, pos), reader.pos
    if reader.consume(_OBJECT):
        return bind_input(reader.read_body(), schema, pos), reader.pos
    if text.startswith(('"', "'", "“"), reader.pos):
        start = reader.pos
        try:  # In quotes, a label is data.
            value = reader.read_value()
            if (line := _LINE_END.match(text, reader.pos)) and (line[1] or not is_truncated):
                return bind_input(value, schema, pos), reader.pos
        except ParseError:
            if is_truncated:
                raise
        reader.pos = start
    end = _BARE_INPUT_END.search(text, label.start("heading") if label["heading"] else pos)
    if is_truncated and (end is None or "```" in text[pos : end.end()]):
        raise ParseError(TRUNCATED, len(text))
    stop = end.start() if end else len(text)
    if end and end["heading"] and not label["heading"]:  # It may be a line of the value.
        raise ParseError(_ONE_OBJECT, stop)
    return _parse_bare_input(text[pos:stop].strip(), schema, stop), stop


def _parse_bare_input(raw: str, schema: SchemaCursor, position: int) -> Any:
    if raw.count("`") == 2 and raw[0] == raw[-1] == "`":
        raw = raw[1:-1]
    if raw.endswith("**") and raw.removeprefix("**").count("**") == 1:
        raw = raw[:-2].removeprefix("**").strip()
    if raw.lower() in _EMPTY_INPUTS and not (raw and schema.required):
        return {}
    if raw[0] in "\"'" and raw.count(raw[0]) == 1:
        raise ParseError(TRUNCATED, position)
    is_named = _is_parameter_name(_FIRST_KEY.match(raw), schema)
    is_ambiguous = _TRAILING_PROSE.search(raw) or _is_parameter_name(_INNER_KEY.search(raw), schema)
    if is_ambiguous and not is_named:  # The end of the value is ambiguous.
        raise ParseError(_ONE_OBJECT, position)
    return bind_input(raw, schema, position)


def _is_parameter_name(key: re.Match[str] | None, schema: SchemaCursor) -> bool:
    return key is not None and key[1] in schema.keys


def bind_input(value: Any, schema: SchemaCursor, position: int) -> Any:
    """Return the arguments that `value` represents. A bare value binds to the only parameter."""
    names = schema.required or schema.keys
    if value is None or value == "":
        return {}
    parameter = schema.get_property(names[0]) if len(names) == 1 else None
    if isinstance(value, str):
        value = _parse_named_input(value, schema, parameter, position)
    if isinstance(value, dict):
        is_nested = (
            parameter and "object" in parameter.types and value and not value.keys() & schema.keys
        )
        return {names[0]: value} if is_nested else value
    if not names:
        return {}
    if parameter is None:
        raise ParseError(_ONE_OBJECT, position)
    return {names[0]: parameter.parse_value(value) if isinstance(value, str) else value}


def _parse_named_input(
    text: str, schema: SchemaCursor, parameter: SchemaCursor | None, position: int
) -> Any:
    """Return the arguments that `text` gives by name, or `text` itself if it is a bare value."""
    source = text.strip()
    is_list = parameter and "array" in parameter.types and source.startswith("[")
    if _is_parameter_name(_FIRST_KEY.match(source), schema) and not is_list:
        if source[0] + source[-1] in ("()", "[]"):
            source = source[1:-1].strip()
        try:
            return parse_json(source if source[0] == "{" else f"{{{source}}}", exact=True)
        except ParseError:
            raise ParseError(_ONE_OBJECT, position) from None
    if parameter and "string" in parameter.types and _SINGLE_STRING_LIST.fullmatch(source):
        raise ParseError(_ONE_OBJECT, position)
    return {} if source == "{}" else text
