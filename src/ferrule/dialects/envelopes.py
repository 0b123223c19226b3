"""Classify a JSON object in a text dialect's turn as an action, an answer or data."""

import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from ferrule.dialects.actions import NO_ACTION, bind_input, is_answer_action
from ferrule.dialects.arguments import ARGUMENT_KEYS, convert_to_call
from ferrule.dialects.json_parser import ParseError
from ferrule.dialects.type_inference import SchemaCursor
from ferrule.providers.backend import RawToolCall
from ferrule.tools import Toolset

OPENING = r"""\{(?=\s{0,40}(?:["'“]\w{1,30}["'”]|action)\s{0,3}[:：]|\s{0,40}// )"""
PARTIAL_OPENING = r"""\{\s{0,40}["'“]?\w{0,30}["'”]?\s{0,3}"""
ACTION_KEY = re.compile(r"""["'{\s]action\\?["']?\s*:""")
ENCODED = re.compile(r'\s*+(?:"?\{(?:\s|\\n)*+(?:(?P<confirmed>\\")|\\?\Z)|"\Z)')
"""The start of an object that was encoded twice. Without `confirmed`, more text is needed."""
ANSWER_PREFIX = re.compile(
    r'\{\s*(?:"(?:thought|reasoning)"\s*:\s*"(?P<thought>(?:[^"\\]+|\\.)*+)"\s*,\s*)?'
    r'"action"\s*:\s*"(?P<action>[^"]{1,40})"\s*,\s*"(?:action_)?input"\s*:\s*"'
)
"""An envelope up to the string of its input, so that an answer can stream from there."""
STRING_PREFIX = re.compile(
    r'(?i)(?:[^"\\]+|\\(?-i:u)(?:d[89ab]..\\u....|(?!d[89ab])....)|\\(?-i:[^u]))*+'
)

_ANSWER_KEYS = (*ARGUMENT_KEYS, "answer", "output", "content", "text", "response", "message")
_THOUGHT_KEYS = ("thought", "thoughts", "reasoning", "reason")
_WRAPPERS = {"actions", "steps", "response", "tool_call", "tool_calls"}
_IGNORED_KEYS = {"observation", "result", "final", "final_answer", "explanation"}
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Envelope(NamedTuple):
    """A classified object. A `call` names its tool as native calls do, not under `action`."""

    kind: Literal["action", "call", "answer", "data"]
    name: str = ""
    value: Any = None
    """The input of an action or call, or the text of an answer."""
    thought: str = ""


def parse_envelope(
    data: dict[str, Any], tools: Toolset, answer_action: str, is_at_start: bool, position: int
) -> Envelope:
    """Classify `data`. Raises `ParseError` for an action that cannot run."""
    if is_at_start:
        data = _unwrap_action(data, tools)
    fields = {_normalize_key(key): item for key, item in data.items()}
    name: Any = fields.pop("action", None)
    parameters = SchemaCursor.from_tool(tools.find(name) if isinstance(name, str) else None).keys
    thought_keys = [key for key in _THOUGHT_KEYS if key in fields and key not in parameters]
    thought = " ".join(str(fields.pop(key)) for key in thought_keys)
    if inner := convert_to_call(name):
        name, fields = inner.name, {"input": inner.arguments}
    key = next((key for key in ARGUMENT_KEYS if key in fields), None)

    if not isinstance(name, str):
        is_action = is_at_start and "input" in fields
        if key and (call := convert_to_call(fields)) and tools.find(call.name):
            return Envelope("action" if is_action else "call", call.name, call.arguments, thought)
        if len(fields) == 1 and fields.keys() <= {answer_action, "final_answer"}:
            return _create_answer(fields.popitem()[1], thought)
        if is_action or (is_at_start and not fields):
            raise ParseError("it names no action", position)
        return Envelope("data")
    if is_answer_action(name, tools, answer_action) or (
        name.lower() in NO_ACTION and not tools.find(name)
    ):
        return _create_answer(
            next((fields[k] for k in _ANSWER_KEYS if k in fields), fields), thought
        )
    if key is None:
        is_action = bool(tools.find(name)) or (is_at_start and not fields)
        return Envelope("action", name, fields, thought) if is_action else Envelope("data")
    if fields.keys() - {key} - _IGNORED_KEYS.difference(parameters):
        raise ParseError(f"all arguments of {name} belong inside {key!r}", position)
    return Envelope("action", name, fields[key], thought)


def list_possible_calls(data: dict[str, Any], tools: Toolset) -> list[RawToolCall]:
    """Return each call to one of `tools` that a dialect could read from `data`."""
    calls = []
    # Without an arguments key, an object with a name and other fields is a record or a definition.
    is_explicit = len(data) == 1 or not data.keys().isdisjoint(ARGUMENT_KEYS)
    if is_explicit and (call := convert_to_call(data)) and tools.find(call.name):
        calls.append(call)
    if any(_normalize_key(key) in ("action", "input") for key in data):
        with suppress(ParseError):
            _, name, value, _ = parse_envelope(data, tools, "", True, 0)
            if tool := tools.find(name):
                calls.append(RawToolCall(name, bind_input(value, SchemaCursor.from_tool(tool), 0)))
    return calls


def _unwrap_action(data: dict[str, Any], tools: Toolset) -> dict[str, Any]:
    """Return the first action in a wrapper such as `{"actions": [...]}`, or else `data`."""
    if len(data) == 1 and data.keys() <= _WRAPPERS:
        (inner,) = data.values()
        first = inner[0] if inner and isinstance(inner, list) else inner
        if isinstance(first, dict) and tools.find(str(first.get("action"))):
            return first
    return data


def _create_answer(value: Any, thought: str) -> Envelope:
    if not isinstance(value, str):
        value = (
            "" if value in (None, {}) else msgspec.json.format(_encode(value), indent=0).decode()
        )
    return Envelope("answer", value=value, thought=thought)


def _normalize_key(key: str) -> str:
    """Return the canonical form of an envelope key. Any other key is an argument, and is kept."""
    normalized = key.lower().replace(" ", "_")
    return normalized if normalized in ("action", "input", "action_input", "thought") else key
