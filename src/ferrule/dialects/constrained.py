"""The constrained dialect, for small models: a decision under a JSON Schema, then an answer.

The server constrains the decision's syntax, so no call is left in prose. If the decision has no
call, a second request without tools produces the text, which streams.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from msgspec.json import format as format_json
from msgspec.structs import replace

from ferrule.dialects.arguments import convert_to_call, parse_calls
from ferrule.dialects.json_parser import parse_objects
from ferrule.dialects.native import Dialect
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.dialects.stream_filter import StreamFilter
from ferrule.events import Text
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import ModelRequest, RawResponse
from ferrule.providers.json_codec import encode_json
from ferrule.tools import AnyTool, Toolset, wire_name
from ferrule.tools.schemas import Schema, inline_refs, map_children, move_refs, walk_schema

_DECISION_PROMPT = """\
Choose an assistant's next step, as one line of JSON. Copy arguments from the user or from \
results, and never make one up.

Examples, with the tools find_user(name), get_bill(user_id) and ship(item, city):
User: 寄一本书到广州，再查 U7 的账单
{"reason": "ship, get_bill", "given": {"item": "书", "city": "广州", "user_id": "U7"}, \
"missing": "none", "calls": [{"name": "ship", "arguments": {"item": "书", "city": "广州"}}, \
{"name": "get_bill", "arguments": {"user_id": "U7"}}]}
User: What is Tom's bill?
{"reason": "get_bill", "given": {"name": "Tom"}, "missing": "user_id", "source": "find_user", \
"calls": [{"name": "find_user", "arguments": {"name": "Tom"}}]}
User: Ship a lamp.
{"reason": "ship", "given": {"item": "lamp"}, "missing": "city", "source": "user"}
User: Why is the sea salty?
{"reason": "general knowledge", "answer": true}

Your tools:"""
_NEXT_TOOL_PROMPT = "Request: {question}\nWhich tool does the rest of it need: {names}, or none?"
_ACTION_PROMPT = """\
Request: {question}
Is it complete? If it needs a different call now, the action is "call". If it is complete or \
has failed, the action is "answer".\
"""
_MAX_REASON_LENGTH = 200
_MAX_QUESTION_LENGTH = 300
_ANSWER_FIELDS = frozendict(answer=True, action="answer", next_tool="none")
_REASONING_KEYS = ("reason", "given", "missing", "source")

_ENGLISH = frozendict(
    system="You are a helpful assistant. Reply concisely, in the user's language.",
    results="Tool results:\n{results}\n\nUse these results to reply to this message:\n{question}",
    ask='A user wrote:\n{question}\n\nThe value of "{missing}" is missing. Write one short '
    "question that asks the user for it, in the user's language. Write only the question.",
)
_CHINESE = frozendict(
    system="你是一个助手。请用中文简洁地回答。",
    results="工具结果：\n{results}\n\n请根据以上结果，用中文回复：\n{question}",
    ask="用户说：\n{question}\n\n其中缺少“{missing}”的值。请用中文写一个简短的问题，向用户询问它。只写问题。",
)
_HAN = re.compile("[\u4e00-\u9fff]")
_KANA = re.compile("[\u3040-\u30ff]")
_DECISION_KEY = re.compile(r'"(?:action|next_tool|reason|calls|missing|answer)"\s*:')
_DECISION_START = re.compile(r"\s*(?:```\w*\s*)?\{")

_VALUE_CONSTRAINTS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems"),
)


def relax_schema(schema: Schema) -> Schema:
    """Move value constraints into descriptions, and widen `integer` to `number`.

    A grammar enforces `maximum: 100` by ending 2500 after "25". Without the constraint the model
    writes the value that it means, and validation reports it.
    """
    relaxed = map_children(schema, relax_schema)
    constraints = {key: relaxed.pop(key) for key in _VALUE_CONSTRAINTS if key in relaxed}
    types = relaxed.get("type")
    if types == "integer":
        relaxed["type"] = "number"
    elif isinstance(types, list) and "integer" in types:
        relaxed["type"] = list(dict.fromkeys("number" if t == "integer" else t for t in types))
    if constraints:
        relaxed["description"] = f"{relaxed.get('description', '')} {_dump(constraints)}".lstrip()
    return relaxed


class ConstrainedDialect(Dialect):
    """Requests the decision: call tools, ask the user for a value, or answer."""

    name = "constrained"

    def build_request(self, request: ModelRequest) -> ModelRequest:
        if not _needs_decision(request):
            return _ANSWER.build_request(request) if _has_calls(request) else request
        unused_tools = _find_unused_tools(request)
        prompt = _build_prompt(request)
        return replace(
            _remove_tools(request),
            messages=_build_decision_messages(request.messages, prompt, unused_tools),
            response_schema=_build_schema(request, unused_tools.get(len(request.messages) - 1)),
            json_mode=True,
        )

    def create_stream_filter(self, request: ModelRequest, tools: Toolset) -> StreamFilter:
        if not _needs_decision(request):
            return _ANSWER.create_stream_filter(request, tools)
        return _DecisionFilter()

    def parse_response(
        self, response: RawResponse, request: ModelRequest, tools: Toolset
    ) -> ParsedResponse:
        if not _needs_decision(request):
            return _ANSWER.parse_response(response, request, tools)
        parsed = ParsedResponse(response.content, response.reasoning)
        if response.calls or not _DECISION_START.match(response.content):
            # The server ignored the schema, or the model's reasoning precedes the decision.
            parsed = super().parse_response(response, request, tools)
            if parsed.calls or parsed.feedback or not _DECISION_KEY.search(parsed.content):
                return parsed
        text, parsed.content = parsed.content, ""
        try:
            if response.finish == "length":
                raise ValueError("it was cut off by max_tokens")
            _parse_decision(text, tools, parsed)
        except ValueError as error:
            parsed.feedback = f"Your decision was not used and no tool was run: {error}."
        return parsed


class _AnswerDialect(Dialect):
    """Requests text with no tools. If `missing` names a value, the text asks the user for it."""

    name = "constrained"

    def __init__(self, missing: str = "") -> None:
        self._missing = missing

    def build_request(self, request: ModelRequest) -> ModelRequest:
        messages = _build_answer_messages(request.messages, self._missing)
        return replace(_remove_tools(request), messages=messages)

    def create_stream_filter(self, request: ModelRequest, tools: Toolset) -> StreamFilter:
        return super().create_stream_filter(replace(request, tool_choice="none"), tools)

    def parse_response(
        self, response: RawResponse, request: ModelRequest, tools: Toolset
    ) -> ParsedResponse:
        return super().parse_response(response, replace(request, tool_choice="none"), tools)


class _DecisionFilter(StreamFilter):
    """Withholds the decision's JSON from the stream."""

    def __init__(self) -> None:
        pass

    def feed(self, event: Text) -> Sequence[Text]:
        return ()

    def finish(self, parsed: ParsedResponse) -> Sequence[Text]:
        return [Text(parsed.content)] if parsed.content else []


def _needs_decision(request: ModelRequest) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def _find_unused_tools(request: ModelRequest) -> dict[int, list[str]]:
    """Map the index of each step's last result to the tools not called since the user's message.

    The list is empty if a call in that step failed.
    """
    names = [tool.wire_name for tool in _get_allowed_tools(request)]
    unused, has_error = names, False
    by_index: dict[int, list[str]] = {}
    for index, message in enumerate(request.messages):
        if message.role == "user":
            unused = names
        elif message.tool_calls:
            called = {wire_name(call.name) for call in message.tool_calls}
            unused, has_error = [name for name in unused if name not in called], False
        elif message.role == "tool":
            has_error |= message.is_error
            by_index.pop(index - 1, None)
            by_index[index] = [] if has_error else unused
    return by_index


def _has_calls(request: ModelRequest) -> bool:
    return any(message.tool_calls for message in request.messages)


def _remove_tools(request: ModelRequest) -> ModelRequest:
    return replace(request, tools=(), tool_choice="auto", parallel_calls=True)


def _get_allowed_tools(request: ModelRequest) -> Sequence[AnyTool]:
    return request.tools if isinstance(request.tool_choice, str) else [request.tool_choice]


def _dump(value: Any) -> str:
    return format_json(encode_json(value), indent=0).decode()


def _create_object_schema(**properties: Schema) -> Schema:
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _build_schema(request: ModelRequest, unused_tools: list[str] | None) -> Schema:
    """Return the schema of a decision. The model writes each form's keys in their order here."""
    tools = _get_allowed_tools(request)
    if unused_tools is None:
        forms = _build_first_forms(tools, request.parallel_calls)
    else:
        forms = _build_later_forms(tools, request.parallel_calls, unused_tools)
    allowed_forms = forms if request.tool_choice == "auto" else forms[:1]
    return {
        "anyOf": [_create_object_schema(**form) for form in allowed_forms],
        "$defs": _build_call_definitions(tools),
    }


def _build_first_forms(tools: Sequence[AnyTool], parallel: bool) -> list[dict[str, Schema]]:
    """Return the forms of a decision that follows a user message, with the plain call first."""
    text: Schema = {"type": "string", "maxLength": _MAX_REASON_LENGTH}
    given: Schema = {"type": "object", "additionalProperties": True}
    calls = _build_call_list(range(len(tools)), parallel)
    # "none" is a string so that it competes with the parameter names, and not with all strings.
    forms = [
        {"reason": text, "given": given, "missing": {"const": "none"}, "calls": calls},
        {"reason": text, "answer": {"const": True}},
    ]
    required = [tool.parameters.get("required", ()) for tool in tools]
    for tool, parameters in zip(tools, required, strict=True):
        for name in parameters:
            start = {
                "reason": {"const": tool.wire_name},
                # A parameter cannot be both given and missing.
                "given": {**given, "properties": {name: {"type": "null"}}},
                "missing": {"const": name},
            }
            forms.append({**start, "source": {"const": "user"}})
            # A tool that requires the missing value cannot be called in the same step.
            if indexes := [index for index, names in enumerate(required) if name not in names]:
                source = {"enum": [tools[index].wire_name for index in indexes]}
                calls = _build_call_list(indexes, parallel)
                forms.append({**start, "source": source, "calls": calls})
    return forms


def _build_later_forms(
    tools: Sequence[AnyTool], parallel: bool, unused_tools: list[str]
) -> list[dict[str, Schema]]:
    """Return the forms after results. With a reason here, a small model repeats its calls."""
    # Choosing a tool by name keeps a small model from answering early, but if none is unused, or
    # after an error, it chooses the same tool again.
    key, call = "action", ["call"]
    if unused_tools:
        # Naming a used tool leads to a repeated call, which is harmless only if it is read-only.
        key = "next_tool"
        call = [t.wire_name for t in tools if t.read_only or t.wire_name in unused_tools]
    return [
        {key: {"enum": call}, "calls": _build_call_list(range(len(tools)), parallel)},
        {key: {"enum": call}, "ask_user": {"type": "string", "minLength": 1}},
        {key: {"const": "none" if unused_tools else "answer"}},
    ]


def _build_call_list(tool_indexes: Iterable[int], parallel: bool) -> Schema:
    options = [{"$ref": f"#/$defs/call{index}"} for index in tool_indexes]
    limit = {} if parallel else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": options}, "minItems": 1, **limit}


def _build_call_definitions(tools: Sequence[AnyTool]) -> dict[str, Schema]:
    definitions = {}
    for index, tool in enumerate(tools):
        reference = f"#/$defs/arguments{index}"
        parameters = relax_schema(inline_refs(tool.parameters))
        definitions[f"arguments{index}"] = move_refs(parameters, "#", reference)
        definitions[f"call{index}"] = _create_object_schema(
            name={"const": tool.wire_name}, arguments={"$ref": reference}
        )
    return definitions


def _build_prompt(request: ModelRequest) -> str:
    lines = [_DECISION_PROMPT]
    for tool in _get_allowed_tools(request):
        lines.append(f"- {tool.signature}: {tool.description}")
        lines += dict.fromkeys(
            f"  {name}: {child['description']}"
            for node in walk_schema(relax_schema(tool.parameters))
            for name, child in node.get("properties", {}).items()
            if isinstance(child, dict) and child.get("description")
        )
    return "\n".join(lines)


def _parse_decision(text: str, tools: Toolset, parsed: ParsedResponse) -> None:
    """Set `parsed.calls` or `parsed.next_dialect`, or raise `ValueError`."""
    decisions, problem = parse_objects(text, "")
    # A decision inside prose may be a quotation, so it is requested again.
    if problem or len(decisions) != 1 or not _DECISION_START.match(text):
        raise ValueError("it must be exactly one complete JSON object")
    decision = decisions[0]
    source = decision.get("source")
    parsed.reasoning = str(decision.get("reason") or parsed.reasoning)
    if entries := decision.get("calls"):
        raw_calls = (
            [convert_to_call(entry) for entry in entries] if isinstance(entries, list) else [None]
        )
        if not all(raw_calls):
            raise ValueError('"calls" must be a list of {"name": ..., "arguments": {...}}')
        parsed.calls = parse_calls(list(filter(None, raw_calls)), tools, False, parsed.notes)
        if fields := {key: decision[key] for key in _REASONING_KEYS if key in decision}:
            parsed.calls[0].extra = {"constrained": fields}
    elif missing := decision.get("ask_user") or (source == "user" and decision.get("missing")):
        parsed.next_dialect = _AnswerDialect(str(missing))
    elif entries == [] or any(decision.get(key) == value for key, value in _ANSWER_FIELDS.items()):
        parsed.next_dialect = _ANSWER
    else:
        raise ValueError('it needs one of the keys "calls", "missing" and "answer"')


def _format_results(messages: Iterable[Message], *, with_arguments: bool) -> dict[int, str]:
    """Return one line for each tool message, by index, that names the call and its result."""
    calls: dict[str, ToolCall] = {}
    lines = {}
    for index, message in enumerate(messages):
        calls |= {call.id: call for call in message.tool_calls}
        if message.role == "tool":
            call = calls.get(message.tool_call_id)
            name = call.name if call else message.name
            label = f"{call.name}({_dump(call.args)})" if call and with_arguments else name
            # A quoted result cannot start a line that looks like another result.
            content = message.content if message.content.isprintable() else _dump(message.content)
            lines[index] = f"{label} {'failed' if message.is_error else 'returned'}: {content}"
    return lines


def _format_decision(message: Message, unused_tools: list[str] | None) -> str:
    """Return the decision as the model wrote it, so that the server's prompt cache matches."""
    calls = [{"name": call.name, "arguments": call.args} for call in message.tool_calls]
    if unused_tools is None:
        start = {"reason": calls[0]["name"], "given": calls[0]["arguments"], "missing": "none"}
        start = (message.tool_calls[0].extra or {}).get("constrained", start)
    else:
        start = {"next_tool": calls[0]["name"]} if unused_tools else {"action": "call"}
    return _dump({**start, "calls": calls})


def _build_decision_messages(
    messages: list[Message], prompt: str, unused_tools: dict[int, list[str]]
) -> list[Message]:
    results = _format_results(messages, with_arguments=False)
    turns = [Message("system", prompt), *(m for m in messages if m.role == "system")]
    question = ""
    for index, message in enumerate(messages):
        if message.role == "user":
            question = message.content[-_MAX_QUESTION_LENGTH:]
        if message.role == "tool":
            turns.append(_create_user_turn(results[index], [message]))
            if index + 1 == len(messages) or messages[index + 1].role == "assistant":
                names = ", ".join(unused_tools[index])
                template = _NEXT_TOOL_PROMPT if names else _ACTION_PROMPT
                turns.append(Message("user", template.format(question=question, names=names)))
        elif message.tool_calls:
            decision = _format_decision(message, unused_tools.get(index - 1))
            turns.append(Message("assistant", decision))
        elif message.role != "system":
            if message.role == "assistant" and index - 1 in unused_tools:
                # Without it, the history shows only decisions to call, and a small model copies.
                answer = {"next_tool": "none"} if unused_tools[index - 1] else {"action": "answer"}
                turns.append(Message("assistant", _dump(answer)))
            turns.append(message)
    return _merge_adjacent_turns(turns)


def _build_answer_messages(messages: list[Message], missing: str) -> list[Message]:
    """Put each question's results above it, and omit the assistant's calls."""
    results = _format_results(messages, with_arguments=True)
    turns: list[Message] = []
    result_indexes: dict[int, list[int]] = {}
    for index, message in enumerate(messages):
        if message.role == "tool":
            if not turns or turns[-1].role != "user":
                turns.append(Message("user"))
            result_indexes.setdefault(len(turns) - 1, []).append(index)
        elif message.role != "system" and not message.tool_calls:
            turns.append(message)
    question = next((turn.content for turn in reversed(turns) if turn.role == "user"), "")
    templates = _CHINESE if _HAN.search(question) and not _KANA.search(question) else _ENGLISH
    for position, indexes in result_indexes.items():
        lines = "\n".join(results[index] for index in indexes)
        content = templates["results"].format(results=lines, question=turns[position].content)
        turns[position] = _create_user_turn(
            content, [turns[position], *(messages[index] for index in indexes)]
        )
    if missing and turns:
        content = templates["ask"].format(question=turns[-1].content, missing=missing)
        turns[-1] = _create_user_turn(content, turns[-1:])
    instructions = [message for message in messages if message.role == "system"]
    return _merge_adjacent_turns(
        [*(instructions or [Message("system", templates["system"])]), *turns]
    )


def _create_user_turn(content: str, sources: list[Message]) -> Message:
    """Return a user message with `content` and the attachments of `sources`."""
    images = tuple(image for source in sources for image in source.images)
    files = tuple(file for source in sources for file in source.files)
    return Message("user", content, images=images, files=files)


def _merge_adjacent_turns(turns: list[Message]) -> list[Message]:
    """Join consecutive messages of one role, because many chat templates require alternation."""
    merged = []
    for role, group in groupby(turns, lambda turn: turn.role):
        sources = list(group)
        turn = _create_user_turn("\n\n".join(source.content for source in sources), sources)
        merged.append(replace(turn, role=role))
    return merged


CONSTRAINED = ConstrainedDialect()
_ANSWER = _AnswerDialect()
