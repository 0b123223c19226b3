"""Anthropic's Messages protocol. Thinking and hosted tool blocks are sent back unchanged."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall, Usage
from ferrule.providers import schemas
from ferrule.providers.backend import CompletedBlock, ModelRequest
from ferrule.providers.decoder import ResponseDecoder, get_token_count, require_text
from ferrule.providers.encoder import EncoderConfig, RequestEncoder, RequestOptions, hash_call_id
from ferrule.providers.error_response import ErrorResponse, is_error_body
from ferrule.providers.json_codec import decode_object, encode_raw
from ferrule.providers.replay import Block, describe_text, fill_layout, restore_text
from ferrule.providers.tool_calls import PartialToolCall, ToolCallDelta
from ferrule.providers.tool_mapping import EncodedTool
from ferrule.tools import AnyTool
lazy from ferrule.providers import strict_schemas
lazy from ferrule.providers.attachments import PDF

_DEFAULT_MAX_TOKENS, _SMALL_MAX_TOKENS = 16384, 4096
_STRICT_LIMITS = 20, 24, 16
"""The numbers of strict tools, optional properties and unions that one request may have."""
_THINKING_TYPES = ("thinking", "redacted_thinking")


class _StreamedBlock(msgspec.Struct):
    """A block other than a client tool call, and the fragments of each of its fields."""

    fields: Block
    fragments: dict[str, list[str]] = {}

    def append_fragment(self, name: str, text: Any) -> None:
        self.fragments.setdefault(name, []).append(require_text(text))

    def join_fragments(self) -> None:
        for name, fragments in self.fragments.items():
            text = "".join(fragments)
            if name == "partial_json":
                self.fields["input"] = decode_object(text) or self.fields.get("input", {})
            else:
                self.fields[name] = (self.fields.get(name) or "") + text


class MessagesDecoder(ResponseDecoder):
    protocol = "anthropic"

    def __init__(
        self, origin: str, tool_names: Collection[str], stream_arguments: bool = False
    ) -> None:
        super().__init__(origin, tool_names, stream_arguments)
        self._layout: list[Block | str] = []
        self._text_blocks: list[Block] = []
        self._open_blocks: dict[Any, _StreamedBlock] = {}
        self._open_call: PartialToolCall | None = None
        self._container_id = self._stop_sequence = ""

    def decode_body(self, body: dict[str, Any]) -> None:
        if is_error_body(body):
            raise ErrorResponse(body)
        self._update_message(body, body.get("usage"))
        for index, block in enumerate(body["content"] or ()):
            if block.get("type") == "tool_use":
                self._layout.append("call")
                self.add_complete_call(self._parse_call(index, block))
            else:
                self._start_block(index, block)
        self.is_complete = True

    def decode_events(self, events: list[Any]) -> None:
        for event in events:
            match event.get("type"):
                case "content_block_delta":
                    self._decode_delta(event.get("index"), event["delta"])
                case "content_block_start":
                    self._start_block(event.get("index"), event["content_block"])
                case "content_block_stop" if self.stream_blocks:
                    self._emit_block(event.get("index"))
                case "message_start":
                    self._start_message(event["message"])
                case "message_delta":
                    self._update_message(event.get("delta") or {}, event.get("usage"))
                case "message_stop":
                    self.is_complete = True
                case "message":
                    self.decode_body(event)
                case _ if is_error_body(event):
                    raise ErrorResponse(event)
            if self.is_complete:
                return

    def _emit_block(self, index: Any) -> None:
        if block := self._open_blocks.pop(index, None):
            block.join_fragments()
            if not _is_thinking(block.fields):
                self.chunks.append(CompletedBlock(block.fields))

    def _start_message(self, message: dict[str, Any]) -> None:
        self._update_message({"container": message.get("container")}, message.get("usage"))
        # A call from a hosted tool's code arrives complete, with no block events.
        if message.get("stop_reason") and message.get("content"):
            self.decode_body(message)

    def _update_message(self, fields: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self.set_finish_reason(fields.get("stop_reason"))
        self._stop_sequence = fields.get("stop_sequence") or self._stop_sequence
        self.usage |= {name: value for name, value in (usage or {}).items() if value}
        self._container_id = (fields.get("container") or {}).get("id") or self._container_id

    def _parse_call(self, index: Any, block: Block) -> ToolCallDelta:
        extra = {name: block[name] for name in ("caller", "toolset_name") if block.get(name)}
        if extra.get("caller") == {"type": "direct"}:
            del extra["caller"]
        id, name = str(block.get("id") or ""), require_text(block.get("name"))
        return ToolCallDelta(index, id, name, block.get("input"), self.tag_extra(extra))

    def _start_block(self, index: Any, block: Block) -> None:
        if self._open_call and not self._open_call.fragments:
            # The next block has started, so the previous call has no arguments.
            self.add_call_delta(ToolCallDelta(self._open_call.index, arguments="{}"))
        self._open_call = None
        if previous := self._open_blocks.pop(index, None):
            previous.join_fragments()
        block_type = block.get("type")
        if block_type == "tool_use":
            self._layout.append("call")
            call = self._parse_call(index, block)
            self._open_call = self.add_call_delta(call._replace(arguments=call.arguments or None))
            return
        self._open_blocks[index] = _StreamedBlock(block)
        self._layout.append("text" if block_type == "text" else block)
        if block_type == "text":
            self._text_blocks.append(block)
            self.append_text(block.get("text"))
        elif block_type in _THINKING_TYPES:
            self.append_reasoning(block.get("thinking"))
        else:
            self.used_hosted_tool = True

    def _decode_delta(self, index: Any, delta: dict[str, Any]) -> None:
        block = self._open_blocks.get(index)
        match delta.get("type"):
            case "text_delta":
                self.append_text(delta["text"])
                if block:
                    block.append_fragment("text", delta["text"])
                return
            case "input_json_delta" if not block:
                self.add_call_delta(ToolCallDelta(index, arguments=delta["partial_json"]))
            case "thinking_delta":
                self.append_reasoning(delta["thinking"])
            case "citations_delta" if block:
                citations = block.fields["citations"] = block.fields.get("citations") or []
                citations.append(delta["citation"])
        if block:
            for name, value in delta.items():
                if name != "type" and isinstance(value, str):
                    block.append_fragment(name, value)

    def flush_pending(self) -> None:
        for block in self._open_blocks.values():
            block.join_fragments()
        self._open_blocks.clear()

    def parse_usage(self) -> Usage:
        usage = self.usage
        cached_count = get_token_count(usage, "cache_read_input_tokens")
        written_count = get_token_count(usage, "cache_creation_input_tokens")
        return Usage(
            get_token_count(usage, "input_tokens") + written_count + cached_count,
            get_token_count(usage, "output_tokens"),
            cached_count,
            get_token_count(usage, "output_tokens_details", "thinking_tokens"),
        )

    def build_extra(self, content: str) -> dict[str, Any]:
        extra: dict[str, Any] = {"container": self._container_id} if self._container_id else {}
        citations = [block.get("citations") for block in self._text_blocks]
        if any(citations):
            extra["citations"] = citations
        if extra or any(isinstance(slot, dict) for slot in self._layout):
            texts = [block.get("text") or "" for block in self._text_blocks]
            extra |= {"layout": self._layout, "text": describe_text(texts)}
        return extra | {"stop_sequence": self._stop_sequence} if self._stop_sequence else extra


class MessagesEncoder(RequestEncoder[dict[str, Any]]):
    decoder_type = MessagesDecoder
    protocol_quirks = frozenset({"no_root_union", "ascii_property_keys"})
    path = "/v1/messages"

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        # Later API versions reject `temperature` for every model.
        self.headers = {"anthropic-version": "2023-06-01"}
        self._drops_unbound = "drop_unbound" in self.quirks and "no_reasoning" not in self.quirks
        if self._drops_unbound:
            self.headers["anthropic-beta"] = "thinking-binding-controls-2026-08-01"

    def rename_params(self, params: dict[str, Any]) -> None:
        if effort := params.pop("reasoning_effort", None):
            params["output_config"] = {"effort": effort}

    def build_fields(self, request: ModelRequest, options: RequestOptions) -> dict[str, Any]:
        thinking = options.get_field("thinking") or {}
        default_cache = None if "no_cache_control" in self.quirks else {"type": "ephemeral"}
        cache_control = options.get_field("cache_control", default_cache)
        cache_field = {"cache_control": cache_control} if cache_control else {}
        max_tokens = _SMALL_MAX_TOKENS if "small_output" in self.quirks else _DEFAULT_MAX_TOKENS
        fields = {
            "model": self.config.model,
            "max_tokens": options.max_tokens or max_tokens + thinking.get("budget_tokens", 0),
            **self._build_conversation(request, cache_field),
            **self._build_tool_fields(request),
            **cache_field,
        }
        if stop := self.get_stop_sequences(request, options):
            fields["stop_sequences"] = stop
        if self.uses_stream(request):
            fields["stream"] = True
        schema = self.get_response_schema(request)
        if schema and (schema := strict_schemas.convert_for_anthropic(schema)):
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if request.hosted_tools:
            for extra in map(self.get_extra, _get_current_turn(request.messages)):
                fields |= {"container": extra["container"]} if "container" in extra else {}
        fields = options.apply_to(fields)
        if self._must_disable_thinking(request, options):
            del fields["thinking"]
        elif self._drops_unbound:
            binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
            fields["thinking"] = (thinking or {"type": "adaptive"}) | binding
        return fields

    def create_decoder(self, request: ModelRequest) -> ResponseDecoder:
        decoder = super().create_decoder(request)
        if self._must_disable_thinking(request, self.get_options(request)):
            decoder.notes.append("disabled thinking for a turn that began without a thinking block")
        return decoder

    def _must_disable_thinking(self, request: ModelRequest, options: RequestOptions) -> bool:
        """Budgeted thinking is rejected in a turn that began without it, as on another model."""
        if (options.get_field("thinking") or {}).get("type") != "enabled":
            return False
        turn = _get_current_turn(request.messages)
        return bool(turn) and not any(map(_is_thinking, self._get_layout(turn[0])))

    def _build_conversation(self, request: ModelRequest, cache_field: Block) -> dict[str, Any]:
        system: list[Block] = []
        turns: list[dict[str, Any]] = []
        for turn in self.encode_history(request, request.messages):
            if turn["role"] == "system":
                system += turn["content"]
            elif turns and turns[-1]["role"] == turn["role"]:
                turns[-1] = turn | {"content": turns[-1]["content"] + turn["content"]}
            elif turn["content"]:
                turns.append(turn)
        if not system:
            return {"messages": turns}
        # A cache breakpoint here lets other runs share the cached tools and instructions.
        return {"system": [*system[:-1], system[-1] | cache_field], "messages": turns}

    def _build_tool_fields(self, request: ModelRequest) -> dict[str, Any]:
        # Sending only the chosen tool would invalidate the cache and the signed thinking.
        tools, choice = self.resolve_tool_choice(request, may_narrow=False)
        if not tools:
            return {}
        tool_choice: dict[str, Any]
        if isinstance(choice, str):
            tool_choice = {"type": "any" if choice == "required" else choice}
        else:
            tool_choice = {"type": "tool", "name": self.encode_name(choice.wire_name)}
        if choice != "none" and False in self.build_parallel_field(request).values():
            tool_choice["disable_parallel_tool_use"] = True
        if tool_choice == {"type": "auto"}:
            return {"tools": tools}
        return {"tools": tools, "tool_choice": tool_choice}

    def encode_tools(self, tools: Sequence[AnyTool]) -> list[EncodedTool]:
        result, budget = [], list(_STRICT_LIMITS)
        for encoded, schema in map(self.prepare_tool, tools):
            encoded.definition["input_schema"] = schemas.adapt_schema(schema, self.quirks)
            if self.is_strict and (strict_schema := strict_schemas.convert_for_anthropic(schema)):
                costs = 1, *strict_schemas.count_flexible_properties(strict_schema)
                remaining = [limit - cost for limit, cost in zip(budget, costs, strict=True)]
                if min(remaining) >= 0:
                    budget = remaining
                    encoded.definition |= {"input_schema": strict_schema, "strict": True}
            result.append(encoded)
        return result

    def encode_message(self, message: Message) -> dict[str, Any]:
        if message.role == "assistant":
            return {"role": "assistant", "content": self._encode_assistant_blocks(message)}
        text, parts = self.encode_content(message)
        blocks = _build_text_blocks(text)
        if message.role == "system":
            return {"role": "system", "content": blocks}
        blocks += parts
        if message.role == "tool":
            id = self.encode_call_id(message.tool_call_id)
            result = {
                "type": "tool_result",
                "tool_use_id": id,
                "content": blocks if parts else text,
            }
            blocks = [result | {"is_error": True} if message.is_error else result]
        blocks = blocks or _build_text_blocks("(empty)")
        return {"role": "user", "content": [encode_raw(block) for block in blocks]}

    def encode_image(self, image: Image) -> Block:
        return {"type": "image", "source": _build_source(image)}

    def encode_file(self, file: File, role: str) -> Block | None:
        # A URL with no file extension has no media type.
        if file.media_type not in (PDF, ""):
            return None
        title = {"title": file.name} if file.name else {}
        return {"type": "document", "source": _build_source(file), **title}

    def _get_layout(self, message: Message) -> list[Block | str]:
        layout: list[Block | str] = self.get_extra(message).get("layout", [])
        if "no_reasoning" in self.quirks:
            return [slot for slot in layout if not _is_thinking(slot)]
        return layout

    def _encode_assistant_blocks(self, message: Message) -> list[msgspec.Raw]:
        extra = self.get_extra(message)
        texts: Sequence[Block | None] = _build_text_blocks(message.content)
        if parts := restore_text(extra.get("text"), message.content):
            texts = restore_text_blocks(parts, extra.get("citations") or [None] * len(parts))
        calls = [self._build_call(call) for call in message.tool_calls]
        blocks = fill_layout(self._get_layout(message), texts, calls)
        while blocks and _is_thinking(blocks[-1]):  # A turn must not end in thinking.
            blocks.pop()
        return [encode_raw(block) for block in blocks]

    def _build_call(self, call: ToolCall) -> Block:
        block = {name: value for name, value in self.get_extra(call).items() if name != "origin"}
        id, name = self.encode_call_id(call.id), self.encode_name(call.name)
        return block | {"type": "tool_use", "id": id, "name": name, "input": call.args}

    def encode_call_id(self, id: str) -> str:
        is_valid = id.isascii() and id.replace("_", "a").replace("-", "a").isalnum()
        return super().encode_call_id(id) if is_valid and len(id) <= 64 else hash_call_id(id)


def _get_current_turn(messages: list[Message]) -> list[Message]:
    """Return the assistant messages after the last user message."""
    turn = []
    for message in reversed(messages):
        if message.role == "user":
            break
        if message.role == "assistant":
            turn.append(message)
    return turn[::-1]


def _is_thinking(slot: Block | str) -> bool:
    return isinstance(slot, dict) and slot.get("type") in _THINKING_TYPES


def _build_text_blocks(text: str) -> list[Block]:
    """Return the block for `text`, or no block if it is blank, which the server rejects."""
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def restore_text_blocks(parts: list[str], citations: list[Any]) -> list[Block | None]:
    """Return one block per part. A blank part is None, and becomes a prefix of the next."""
    blocks: list[Block | None] = []
    prefix = ""
    for part, part_citations in zip(parts, citations, strict=True):
        block = {"type": "text", "text": prefix + part} if part.strip() else None
        prefix = "" if block else prefix + part
        blocks.append(block | {"citations": part_citations} if block and part_citations else block)
    return blocks


def _build_source(attachment: Image | File) -> Block:
    if not attachment.url:
        return {"type": "base64", "media_type": attachment.media_type, "data": attachment.base64}
    if not attachment.url.startswith("data:"):
        return {"type": "url", "url": attachment.url}
    media_type, _, data = attachment.url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}
