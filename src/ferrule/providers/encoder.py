"""The part of encoding a request that all protocols share. Each message is encoded once per run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary
lazy from base64 import b64encode
lazy from hashlib import sha256

from msgspec import Raw, Struct
from msgspec.structs import replace

from ferrule.errors import UsageError
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import ContentPart, MessageConverter, ModelRequest
from ferrule.providers.decoder import ResponseDecoder
from ferrule.providers.json_codec import encode_json, encode_raw
from ferrule.providers.quirks import Quirk
from ferrule.providers.tool_mapping import (
    EncodedTool,
    EncodedToolSet,
    alias_keys_in_error,
    create_key_alias,
    rename_keys,
)
from ferrule.tools import AnyTool, wire_name
from ferrule.tools.toolset import SEARCH_ALIAS
lazy from ferrule.providers import schemas, strict_schemas
lazy from ferrule.providers.attachments import encode_attachments
lazy from ferrule.tools.normalization import normalize_schema

_MAX_TOKENS_ALIASES = ("max_completion_tokens", "max_output_tokens")
_NESTED_OPTIONS = ("reasoning", "output_config", "text")
"""Body fields that hold several options, which `extra_body` extends instead of replacing."""
_MAX_OPENAI_ID_LENGTH = 40
_MAX_CACHED_TOOL_SETS = 16


class EncoderConfig(Struct, frozen=True):
    """Everything besides the request that determines a request body."""

    model: str
    origin: str
    """`provider:model`. Signed reasoning is sent only to the model that generated it."""
    protocol: str = "chat"
    quirks: frozenset[Quirk] = frozenset()
    params: dict[str, Any] = {}
    extra_body: dict[str, Any] = {}
    strict: bool = False


class RequestOptions(Struct):
    """The options that the user set on the model and the request."""

    max_tokens: int | None
    stop: list[str]
    params: dict[str, Any]
    """The other sampling parameters, under the protocol's names."""
    extra_body: dict[str, Any]

    def get_field(self, name: str, default: Any = None) -> Any:
        return self.extra_body.get(name, self.params.get(name, default))

    def apply_to(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Override `fields` with these options. None in `extra_body` removes a field."""
        for name, value in (*self.params.items(), *self.extra_body.items()):
            if value is None:
                fields.pop(name, None)
            elif name in _NESTED_OPTIONS and type(value) is type(fields.get(name)) is dict:
                fields[name] = fields[name] | value
            else:
                fields[name] = value
        return fields


class RequestEncoder[T](ABC):
    """Encodes requests in one protocol. `T` is the type of an encoded message."""

    decoder_type: ClassVar[type[ResponseDecoder]]
    protocol_quirks: ClassVar[frozenset[Quirk]] = frozenset()
    path: str
    headers: dict[str, str] = {}
    stream_headers: ClassVar[dict[str, str]] = {}

    def __init__(self, config: EncoderConfig) -> None:
        self.config, self.quirks = config, config.quirks | self.protocol_quirks
        self.is_strict = config.strict and "no_strict" not in self.quirks
        self._default_options = self._merge_options({}, {})
        # Later runs usually have the same tools, and several agents may share a model.
        self._get_tool_set = lru_cache(_MAX_CACHED_TOOL_SETS)(self._encode_tool_set)
        self._tools_key = object()
        self._portable_schemas: WeakKeyDictionary[AnyTool, dict[str, Any]] = WeakKeyDictionary()
        """With tool search, each run has its own set of tools."""

    @abstractmethod
    def build_fields(self, request: ModelRequest, options: RequestOptions) -> dict[str, Any]:
        """Return the request body."""

    @abstractmethod
    def encode_message(self, message: Message) -> T: ...

    @abstractmethod
    def encode_tools(self, tools: Sequence[AnyTool]) -> list[EncodedTool]: ...

    def encode_text(self, text: str) -> dict[str, Any]:
        return {"type": "text", "text": text}

    @abstractmethod
    def encode_image(self, image: Image) -> dict[str, Any]: ...

    @abstractmethod
    def encode_file(self, file: File, role: str) -> dict[str, Any] | None:
        """Return the content part for `file`, or None if the protocol has none."""

    def rename_params(self, params: dict[str, Any]) -> None:  # noqa: B027
        """Rename the entries of `params` for which the protocol has its own name."""

    def encode_request(self, request: ModelRequest) -> bytes:
        fields = self.build_fields(request, self.get_options(request))
        try:
            return encode_json(fields)
        except TypeError as error:
            raise UsageError(
                f"params, extra_body and hosted tools must be JSON data: {error}."
            ) from None

    def create_decoder(self, request: ModelRequest) -> ResponseDecoder:
        tool_names = self.get_tools(request).by_name
        decoder = self.decoder_type(self.config.origin, tool_names, request.stream_arguments)
        decoder.stream_blocks = request.stream_blocks
        return decoder

    def uses_stream(self, request: ModelRequest) -> bool:
        return "stream_only" in self.quirks or (request.stream and "no_stream" not in self.quirks)

    def uses_json_mode(self, request: ModelRequest) -> bool:
        return request.json_mode and "no_json_mode" not in self.quirks

    def get_response_schema(self, request: ModelRequest) -> dict[str, Any] | None:
        return None if "no_json_schema" in self.quirks else request.response_schema

    def get_stop_sequences(self, request: ModelRequest, options: RequestOptions) -> list[str]:
        # `request.stop` is a dialect's optimization, so a quirk may omit it.
        return options.stop if "no_stop" in self.quirks else [*request.stop, *options.stop]

    def get_options(self, request: ModelRequest) -> RequestOptions:
        if request.params or request.extra_body:
            return self._merge_options(request.params, request.extra_body)
        return self._default_options

    def _merge_options(
        self, overrides: dict[str, Any], extra_body: dict[str, Any]
    ) -> RequestOptions:
        overrides = _normalize_params(overrides)
        merged = _normalize_params(self.config.params) | overrides
        params = {name: value for name, value in merged.items() if value is not None}
        if "fixed_sampling" in self.quirks:
            params.pop("temperature", None)
            params.pop("top_p", None)
        max_tokens, stop = params.pop("max_tokens", None), params.pop("stop", ())
        self.rename_params(params)
        defaults = {k: v for k, v in self.config.extra_body.items() if k not in overrides}
        stop = [stop] if isinstance(stop, str) else list(stop)
        return RequestOptions(max_tokens, stop, params, defaults | extra_body)

    def encode_history(self, request: ModelRequest, messages: list[Message]) -> list[T]:
        key_aliases = self.get_tools(request).key_aliases
        cached_aliases, converter = request.cache.get(self, (None, None))
        if cached_aliases != key_aliases:
            encode = partial(self._encode_aliased_message, key_aliases)
            converter = MessageConverter(encode if key_aliases else self.encode_message)
            request.cache[self] = key_aliases, converter
        encoded: list[T] = converter(messages)
        return encoded

    def _encode_aliased_message(self, aliases: dict[str, dict[str, str]], message: Message) -> T:
        if message.is_error and message.name:
            keys = aliases.get(self.encode_name(message.name), {})
            text = alias_keys_in_error(message.content, wire_name(message.name), keys)
            return self.encode_message(replace(message, content=text))
        calls = [
            replace(call, args=rename_keys(call.args, aliases.get(self.encode_name(call.name), {})))
            for call in message.tool_calls
        ]
        return self.encode_message(replace(message, tool_calls=calls))

    def encode_content(self, message: Message) -> tuple[str, list[dict[str, Any]]]:
        """Return the text of `message`, and a content part for each binary attachment."""
        if message.extra and (parts := message.extra.get("parts")):
            if parts[0].protocol == self.decoder_type.protocol:
                return "", [part.original for part in parts]
            if message.role == "user" and (message.images or message.files):
                return "", [encoded for part in parts for encoded in self._translate_part(part)]
        if not (message.images or message.files):
            return message.content, []
        return encode_attachments(message, self.encode_image, self.encode_file, self.config.origin)

    def _translate_part(self, part: ContentPart) -> list[dict[str, Any]]:
        value = part.value
        images = (value,) if isinstance(value, Image) else ()
        files = (value,) if isinstance(value, File) else ()
        message = Message("user", value if type(value) is str else "", images=images, files=files)
        text, encoded = self.encode_content(message)
        return [self.encode_text(text), *encoded] if text.strip() else encoded

    def get_tools(self, request: ModelRequest) -> EncodedToolSet:
        encoded: EncodedToolSet | None = request.cache.get(self._tools_key)
        if encoded is None or encoded.tools != request.tools:
            encoded = request.cache[self._tools_key] = self._get_tool_set(tuple(request.tools))
        return encoded

    def _encode_tool_set(self, tools: tuple[AnyTool, ...]) -> EncodedToolSet:
        items = self.encode_tools(tools)
        return EncodedToolSet(
            tools, {self.encode_name(item.tool.wire_name): item for item in items}
        )

    def resolve_tool_choice(
        self, request: ModelRequest, may_narrow: bool = True
    ) -> tuple[list[Raw], str | AnyTool]:
        """Return the tools to send, and the closest `tool_choice` that the server supports."""
        choice, quirks, tools = request.tool_choice, self.quirks, self.get_tools(request)
        definitions: list[Any] = [*tools.definitions, *request.hosted_tools]
        if not definitions or (choice == "none" and "no_none_choice" in quirks):
            return [], "auto"
        if may_narrow and not isinstance(choice, str) and "no_named_choice" in quirks:
            (chosen,) = self.encode_tools([choice])
            definitions, choice = [encode_raw(chosen.definition)], "required"
        return definitions, "auto" if choice != "none" and "no_forced_choice" in quirks else choice

    def build_parallel_field(self, request: ModelRequest) -> dict[str, bool]:
        is_needed = not request.parallel_calls or "explicit_parallel" in self.quirks
        if is_needed and "no_parallel_tool_calls" not in self.quirks:
            return {"parallel_tool_calls": request.parallel_calls}
        return {}

    def prepare_tool(self, tool: AnyTool) -> tuple[EncodedTool, dict[str, Any]]:
        """Return `tool` with only its name and description encoded, and its portable schema."""
        schema = self._portable_schemas.get(tool)
        if schema is None:
            schema = schemas.build_portable_schema(normalize_schema(tool.parameters), self.quirks)
            self._portable_schemas[tool] = schema
        key_aliases: dict[str, str] = {}
        if "ascii_property_keys" in self.quirks:
            schema, key_aliases = schemas.alias_property_keys(schema, create_key_alias)
        # This description includes the tool's real name if `wire_name` differs from it.
        description = tool.schema["function"]["description"]
        definition = {"name": self.encode_name(tool.wire_name), "description": description}
        definition |= tool.protocol_fields.get(self.decoder_type.protocol, {})
        if "no_strict" in self.quirks:
            definition.pop("strict", None)
        return EncodedTool(tool, definition, key_aliases), schema

    def encode_function(self, tool: AnyTool) -> EncodedTool:
        """Return `tool` with the function definition of OpenAI's protocols."""
        encoded, schema = self.prepare_tool(tool)
        if self.is_strict and (strict_schema := strict_schemas.convert_for_openai(schema)):
            encoded.definition |= {"parameters": strict_schema, "strict": True}
            encoded.original_schema = normalize_schema(tool.parameters)
        else:
            encoded.definition["parameters"] = schemas.adapt_schema(schema, self.quirks)
        return encoded

    def encode_name(self, name: str) -> str:
        name = wire_name(name)
        return SEARCH_ALIAS if name == "search" and "no_search_name" in self.quirks else name

    def encode_call_id(self, id: str) -> str:
        if "short_ids" in self.quirks and not (len(id) == 9 and id.isascii() and id.isalnum()):
            return hash_call_id(id)
        is_too_long = len(id) > _MAX_OPENAI_ID_LENGTH and "bounded_ids" in self.quirks
        return hash_call_id(id) if is_too_long or not id else id

    def get_extra(self, owner: Message | ToolCall) -> dict[str, Any]:
        """Return the data that this model requires back with `owner`."""
        extra = owner.extra.get(self.decoder_type.protocol) if owner.extra else None
        # Messages that a program passes as dicts have no origin.
        if isinstance(extra, dict) and extra.get("origin") in (self.config.origin, None, ""):
            return extra
        return {}


def hash_call_id(id: str) -> str:
    """Return nine letters and digits that are derived from `id`."""
    return b64encode(sha256(id.encode(errors="replace")).digest(), b"Aa")[:9].decode()


def _normalize_params(params: dict[str, Any]) -> dict[str, Any]:
    params = dict(params)
    for alias in _MAX_TOKENS_ALIASES:
        if (value := params.pop(alias, None)) is not None:
            params["max_tokens"] = value
    return params
