"""A client's request in protocol-independent form, and the steps that all parsers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from ferrule.completion.call_pairing import create_error_message
from ferrule.dialects.exact_numbers import convert_to_floats, decode_exact_json
from ferrule.errors import ModelError, UsageError
from ferrule.gateway.client_tools import ClientTools, ToolCache, ToolParser
from ferrule.gateway.turn_state import TurnStateStore
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall
from ferrule.model import parse_tool_choice
from ferrule.providers.backend import ContentPart, RawResponse
from ferrule.providers.decoder import ResponseDecoder
from ferrule.tools import Toolset

Fields = dict[str, Any]
type PartParser = Callable[[Fields], str | Image | File | None]

_ROUTING_FIELDS = ("api_base", "base_url", "api_key", "extra_headers")
"""A proxy upstream would accept a URL or a key from these fields, so they are never sent."""
_PART_LIST = list[Fields]
_PART_HINTS = ("detail", "cache_control")
_PLAIN_TEXT_KEYS = {"type", "text"}


class ClientRequest(Struct):
    protocol: str
    model_name: str
    stream: bool
    fields: Fields
    """The body fields that have no attribute here. An upstream of the same protocol gets them."""
    messages: list[Message] = []
    tools: ClientTools = msgspec.field(default_factory=lambda: ClientTools(Toolset()))
    tool_choice: Any = "auto"
    parallel_calls: bool = True
    include_usage: bool = False
    params: Fields = {}
    """Sampling parameters under `Model`'s names."""
    # An upstream of another protocol gets the next three in place of `fields`.
    reasoning_effort: str | None = None
    response_schema: Fields | None = None
    json_mode: bool = False
    native_features: list[str] = []
    """Descriptions of what only an upstream of the same protocol can receive."""
    has_native_parts: bool = False
    """Whether a content part is among `native_features`."""
    native_hints: set[str] = set()
    """The fields that other protocols lack, and that do not affect the response's meaning."""
    ignored_fields: set[str] = set()
    """The fields that no upstream receives."""
    declared_tools: dict[str, Any] = {}
    """What the writer needs to convert a call back, for each tool that became a function."""


class RequestParser(ABC):
    """Parses one request body. A subclass implements `parse_fields` for its protocol."""

    protocol: str
    hint_fields: frozenset[str]
    """The body fields that belong in `ClientRequest.native_hints`."""

    def __init__(self, body: Fields, tool_cache: ToolCache, states: TurnStateStore) -> None:
        self.fields = remove_nulls(body)
        self._tool_cache, self._states = tool_cache, states
        self._upstream_ids: dict[str, str] = {}
        self._translated_fields: set[str] = set()
        self._feedback: list[tuple[int, Message]] = []
        """Each message about a turn's unparsable call, and the index that follows that turn."""
        model_name, stream = self.pop_field("model", str, ""), self.pop_field("stream", bool, False)
        self.request = ClientRequest(self.protocol, model_name, stream, self.fields)

    @abstractmethod
    def parse_fields(self) -> None:
        """Move the fields that other protocols share from `fields` to `request`."""

    def parse_request(self) -> ClientRequest:
        """Return the request, or raise `UsageError` with the field that is invalid."""
        request = self.request
        request.ignored_fields |= {name for name in _ROUTING_FIELDS if self.fields.pop(name, None)}
        self.parse_fields()
        if not request.messages:
            raise UsageError("The request has no messages. Send at least one.")
        for index, feedback in reversed(self._feedback):
            request.messages.insert(index, feedback)  # Pairing moves the results before it.
        request.native_hints |= self.fields.keys() & self.hint_fields
        request.native_hints |= {f"tools.{name}" for name in request.tools.field_names}
        for name in sorted(self.fields.keys() - self._translated_fields - self.hint_fields):
            request.native_features.append(f"the field `{name:.80}`")
        if request.tools.toolset.hosted_tools:
            tool_type = request.tools.toolset.hosted_tools[0].get("type")
            request.native_features.append(f"the hosted tool {tool_type!r:.80}")
        return request

    def pop_field(self, name: str, type: Any, default: Any = None) -> Any:
        """Remove a body field, and return its value, which must be of `type`."""
        return convert_value(self.fields.pop(name), type, name) if name in self.fields else default

    def read_field(self, name: str, type: Any, default: Any = None) -> Any:
        """Return a field that the caller translates, and keep it for a matching upstream."""
        self._translated_fields.add(name)
        return convert_value(self.fields[name], type, name) if name in self.fields else default

    def read_options(self, name: str, translated: set[str], hints: set[str]) -> Fields:
        """Return an object field, and classify each key of it that is not in `translated`."""
        options = remove_nulls(self.read_field(name, dict, {}))
        for key in sorted(options.keys() - translated):
            if key in hints:
                self.request.native_hints.add(f"{name}.{key}")
            else:
                self.request.native_features.append(f"the field `{name}.{key:.80}`")
        return options

    def pop_params(self, **types: Any) -> None:
        for name in self.fields.keys() & types:
            self.request.params[name] = self.pop_field(name, types[name])

    def reject_fields(self, advice: str, **default_values: Any) -> None:
        """Remove the fields that have their default value, and raise for any that does not."""
        for name, default in default_values.items():
            if self.fields.pop(name, default) != default:
                raise UsageError(f"The gateway does not support this value of `{name}`. {advice}")

    def load_tools(self, definitions: list[Fields], parse_tool: ToolParser, choice: Any) -> None:
        """Set the tools, and `tool_choice`: "auto", "none", "required" or `{"name": ...}`."""
        self.request.tools = tools = self._tool_cache.load_tools(definitions, parse_tool)
        self.request.tool_choice = parse_tool_choice(choice, tools.toolset)

    def set_response_format(self, format: Any, field_name: str) -> None:
        match format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                self.request.json_mode = True
            case {"json_schema": {"schema": dict(schema)} as options} | (
                {"schema": dict(schema)} as options
            ):
                if description := options.get("description"):
                    schema = {"description": description} | schema
                self.request.response_schema = convert_to_floats(schema)
            case _:
                self.request.native_features.append(f"this value of `{field_name}`")

    def parse_items(self, items: list[Fields], name: str, parse: Callable[[Fields], None]) -> None:
        """Call `parse` with each of `items`, and add the item's location to its errors."""
        for index, item in enumerate(items):
            try:
                parse(item)
            except KeyError as error:
                raise UsageError(f"`{name}[{index}]` lacks the field {error}.") from None
            except (AttributeError, TypeError, ValueError) as error:
                raise UsageError(f"`{name}[{index}]` is invalid: {error}") from None

    def ignore_keys(self, item: Fields, name: str, known_keys: set[str]) -> None:
        """Report the fields of a message in `name` that no upstream receives."""
        for key in item.keys() - known_keys:
            if item[key] is not None:
                self.request.ignored_fields.add(f"{name}.{key}")

    def add_message(self, role: Any, content: Any, parse_part: PartParser) -> Message:
        """Append a system, user or tool message whose `content` is text or a list of parts."""
        message = Message(role, content if type(content) is str else "")
        self.request.messages.append(message)
        if type(content) is str or content is None:
            return message
        content = convert_value(content, _PART_LIST, "content")
        parts = [ContentPart(self.protocol, part, parse_part(part)) for part in content]
        values = [part.value for part in parts]
        message.content = "\n".join(value for value in values if isinstance(value, str))
        message.images = tuple(value for value in values if isinstance(value, Image))
        message.files = tuple(value for value in values if isinstance(value, File))
        if role == "system" and not all(isinstance(value, str) for value in values):
            raise UsageError("a system message takes only text. Move the rest to a user message.")
        for part in parts:
            if part.value is None:
                self.request.has_native_parts = True
                part_type = part.original.get("type")
                self.request.native_features.append(f"this content part of type {part_type!r:.80}")
            if not (isinstance(part.value, str) and part.original.keys() == _PLAIN_TEXT_KEYS):
                message.extra = {"parts": parts}
                self.request.native_hints |= _list_part_hints(part.original)
        return message

    def add_tool_result(self, call_id: Any, content: Any, parse_part: PartParser) -> Message:
        message = self.add_message("tool", content, parse_part)
        call_id = str(call_id)
        message.tool_call_id = self._upstream_ids.get(call_id, call_id)
        return message

    def add_assistant_turn(
        self, decoder_type: type[ResponseDecoder], body: Fields, token: str, reasoning: str = ""
    ) -> Message:
        """Append an earlier response, which `body` presents as the protocol's response body."""
        decoder = decoder_type("", ())  # With no origin, any model of the protocol receives it.
        try:
            decoder.decode_body(body)
            raw = decoder.close()[-1]
        except ModelError as error:
            raise UsageError(str(error)) from None
        assert isinstance(raw, RawResponse)
        calls = [
            ToolCall(call.name, parse_arguments(call.arguments), call.id, extra=call.extra)
            for call in raw.calls
        ]
        message = Message(
            "assistant", raw.content, calls, reasoning=raw.reasoning or reasoning, extra=raw.extra
        )
        if not self.add_assistant_message(message, token) and raw.used_hosted_tool:
            self.request.native_features.append("the output of a hosted tool in the history")
        return message

    def add_assistant_message(self, message: Message, token: str = "") -> bool:
        """Append `message`, and return whether its state was found in `token` or the cache."""
        self.request.messages.append(message)
        if (state := self._states.restore_state(message, token, self._upstream_ids)) is None:
            return False
        self.request.messages += [
            create_error_message(call, call.problem) for call in message.tool_calls if call.problem
        ]
        if state.feedback:
            self._feedback.append((len(self.request.messages), Message("user", state.feedback)))
        return True


def _list_part_hints(part: Fields) -> set[str]:
    image = part.get("image_url")
    fields = part | image if isinstance(image, dict) else part
    return {f"content.{name}" for name in _PART_HINTS if fields.get(name) not in (None, "auto")}


def parse_arguments(arguments: Any) -> Fields:
    """Return the arguments of an earlier call. Servers reject a history with invalid ones."""
    if isinstance(arguments, str):
        try:
            arguments = decode_exact_json(arguments)
        except ValueError, RecursionError:
            return {}
    return arguments if isinstance(arguments, dict) else {}


def convert_value(value: Any, type: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, type)
    except msgspec.ValidationError as error:
        raise UsageError(f"`{name}` has the wrong type or value: {error}.") from None


def remove_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
