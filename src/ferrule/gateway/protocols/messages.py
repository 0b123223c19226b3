"""The server side of Anthropic's Messages protocol."""

from collections.abc import Sequence
from typing import Any

from ferrule.errors import UsageError
from ferrule.gateway.client_request import ClientRequest, Fields, RequestParser, convert_value
from ferrule.gateway.client_tools import create_tool, create_tool_type_error
from ferrule.gateway.error_mapping import ErrorReply
from ferrule.gateway.protocols.openai_common import TokenLimit
from ferrule.gateway.protocols.writer import Reply, ResponseWriter
from ferrule.gateway.turn_state import TOKEN_PREFIX, is_token
from ferrule.media import File, Image
from ferrule.messages import ToolCall, Usage
from ferrule.providers.anthropic import MessagesDecoder, restore_text_blocks
from ferrule.providers.attachments import PDF
from ferrule.providers.json_codec import encode_json
from ferrule.providers.replay import fill_layout, restore_text
from ferrule.tools import AnyTool

_CONTENT_TYPE = str | list[Fields]
_THINKING_TYPES = ("thinking", "redacted_thinking")
_CLIENT_TOOL_PREFIXES = ("bash_", "text_editor_", "computer_", "memory_")
_LOW_BUDGET_TOKENS, _MEDIUM_BUDGET_TOKENS = 4096, 16384
_STOP_REASONS = frozendict(stop="end_turn", length="max_tokens")
_ERROR_TYPES = frozendict(
    {
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        504: "timeout_error",
        529: "overloaded_error",
    }
)


class MessagesParser(RequestParser):
    protocol = "anthropic"
    hint_fields = frozenset(
        {"metadata", "service_tier", "speed", "cache_control", "context_management"}
    )

    def parse_fields(self) -> None:
        if system := self.pop_field("system", str | list[Fields]):
            self.add_message("system", self._lift_cache_control(system), _parse_block)
        self.parse_items(self.pop_field("messages", list[Fields], []), "messages", self._parse_item)
        self._parse_tools()
        self.pop_params(max_tokens=TokenLimit, temperature=float, top_p=float, top_k=int)
        if stop := self.pop_field("stop_sequences", list[str]):
            self.request.params["stop"] = stop
        output = self.read_options("output_config", {"effort", "format"}, set())
        self.set_response_format(output.get("format"), "output_config.format")
        thinking_effort = self._convert_thinking()
        self.request.reasoning_effort = output.get("effort") or thinking_effort

    def _convert_thinking(self) -> str | None:
        """Return the reasoning effort that corresponds to the thinking budget."""
        match self.read_field("thinking", Fields):
            case {"budget_tokens": budget, **options}:
                self.request.native_hints |= {f"thinking.{k}" for k in options if k != "type"}
                budget = convert_value(budget, int, "thinking.budget_tokens")
                if budget <= _LOW_BUDGET_TOKENS:
                    return "low"
                return "medium" if budget <= _MEDIUM_BUDGET_TOKENS else "high"
            case dict():  # Other protocols have no common form of "disabled" or "adaptive".
                self.request.native_hints.add("thinking")
        return None

    def _parse_tools(self) -> None:
        definitions = self._lift_cache_control(self.pop_field("tools", list[Fields], []))
        options = self.pop_field("tool_choice", Fields, {"type": "auto"})
        choice: Any
        match options:
            case {"type": "auto" | "any" | "none" as choice}:
                pass
            case {"type": "tool", "name": str(name)}:
                choice = {"name": name}
            case _:
                raise UsageError("`tool_choice.type` must be auto, any, none, or tool with a name.")
        self.load_tools(definitions, _parse_tool, choice)
        self.request.parallel_calls = not options.get("disable_parallel_tool_use")

    def _lift_cache_control[T](self, blocks: T) -> T:
        """Move cache breakpoints to the request. The encoder sets its own, and four are allowed."""
        for block in blocks if isinstance(blocks, list) else ():
            if isinstance(block, dict) and (cache_control := block.pop("cache_control", None)):
                self.fields.setdefault("cache_control", cache_control)
        return blocks

    def _parse_item(self, item: Fields) -> None:
        role = item["role"]
        content = convert_value(item["content"], _CONTENT_TYPE, "content")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        blocks = self._lift_cache_control(content)
        self.ignore_keys(item, "messages", {"role", "content"})
        if role == "assistant":
            self._parse_assistant_blocks(blocks)
            return
        if role not in ("user", "system"):
            raise UsageError("`role` must be user, assistant or system.")
        other_blocks = [block for block in blocks if block["type"] != "tool_result"]
        for block in blocks:
            if block["type"] == "tool_result":
                result = self._lift_cache_control(block.get("content"))
                message = self.add_tool_result(block["tool_use_id"], result, _parse_block)
                message.is_error = bool(block.get("is_error"))
        if other_blocks or not blocks:
            self.add_message(role, other_blocks, _parse_block)

    def _parse_assistant_blocks(self, blocks: list[Fields]) -> None:
        token, reasoning, native_blocks = "", "", []
        for block in blocks:
            signature = block.get("signature") or block.get("data") or TOKEN_PREFIX
            if block["type"] in _THINKING_TYPES and is_token(signature):
                token = max(token, signature, key=len)
                reasoning += block.get("thinking") or ""
            else:
                native_blocks.append(block)
        self.add_assistant_turn(MessagesDecoder, {"content": native_blocks}, token, reasoning)


def _parse_tool(definition: Fields) -> AnyTool | Fields:
    tool_type = definition.get("type") or "custom"
    if tool_type == "custom" or "input_schema" in definition:
        return create_tool(definition, "input_schema", "anthropic")
    if tool_type == "function":
        raise UsageError('Write each tool as {"name": ..., "input_schema": {...}}.')
    if str(tool_type).startswith(_CLIENT_TOOL_PREFIXES):
        raise create_tool_type_error(tool_type)
    return definition


def _parse_block(block: Fields) -> str | Image | File | None:
    name = str(block.get("title") or "")
    match block.get("type"), block.get("source", block):
        case "text", {"text": str(text)}:
            return text
        case "tool_reference", {"tool_name": str(tool_name)}:  # Other upstreams defer no tool.
            return f"The tool {tool_name} is available."
        case "image", {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            return Image(url=f"data:{media_type};base64,{data}")
        case "image", {"type": "url", "url": str(url)}:
            return Image(url=url)
        case "document", _ if block.get("context") or (block.get("citations") or {}).get("enabled"):
            return None
        case "document", {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            return File(convert_value(data, bytes, "source.data"), media_type, name=name)
        case "document", {"type": "text", "data": str(data)}:
            return File(data.encode(), "text/plain", name=name)
        case "document", {"type": "url", "url": str(url)}:
            return File(media_type=PDF, url=url, name=name)
    return None


class MessagesWriter(ResponseWriter):
    def __init__(self, request: ClientRequest) -> None:
        super().__init__(request)
        self._index = -1
        self._open_type = ""
        self._has_native_text = False

    def build_body(self, reply: Reply) -> Fields:
        message, extra = reply.message, self.get_native_extra(reply.message)
        texts: Sequence[Fields | None] = []
        if parts := restore_text(extra.get("text"), message.content):
            texts = restore_text_blocks(parts, extra.get("citations") or [None] * len(parts))
        elif message.content.strip():
            texts = [{"type": "text", "text": message.content}]
        layout = extra.get("layout", [])
        if "layout" not in extra and message.reasoning:
            signature = reply.token or TOKEN_PREFIX
            layout = [{"type": "thinking", "thinking": message.reasoning, "signature": signature}]
        elif reply.token and (reply.has_rejected_call or "layout" not in extra):
            layout = [{"type": "redacted_thinking", "data": reply.token}, *layout]
        content = fill_layout(layout, texts, [*map(self._build_call, message.tool_calls)])
        usage = _build_usage(message.usage, reply.cache_write_tokens)
        return self._build_message(content, usage) | self._build_stop_fields(reply)

    def write_start(self) -> None:
        message = self._build_message([], _build_usage(Usage(), 0))
        self.write_event({"type": "message_start", "message": message})

    def write_text(self, text: str) -> None:
        if self._open_type != "text":
            self._start_block({"type": "text", "text": ""})
        self._write_delta({"type": "text_delta", "text": text})

    def write_reasoning(self, text: str) -> None:
        if self._open_type != "thinking":
            self._start_block({"type": "thinking", "thinking": "", "signature": ""})
        self._write_delta({"type": "thinking_delta", "thinking": text})

    def write_native_block(self, block: Fields) -> None:
        if block.get("type") != "text":
            self._write_block(block)
        elif self._open_type == "text":  # Its text has been written.
            self._write_citations(block.get("citations"))
            self._stop_block()
            self._has_native_text = True

    def _write_citations(self, citations: list[Fields] | None) -> None:
        for citation in citations or ():
            self._write_delta({"type": "citations_delta", "citation": citation})

    def write_end(self, reply: Reply) -> None:
        message, extra = reply.message, self.get_native_extra(reply.message)
        if self._open_type == "text" and not self._has_native_text:
            for citations in extra.get("citations", ()):
                self._write_citations(citations)
        if reply.token and self._open_type == "thinking":
            self._stop_block(reply.token)
        elif reply.token:
            self._start_block({"type": "redacted_thinking", "data": reply.token})
        blocks = [slot for slot in extra.get("layout", ()) if isinstance(slot, dict)]
        hosted_blocks = [block for block in blocks if block.get("type") not in _THINKING_TYPES]
        for block in hosted_blocks[reply.streamed_block_count :]:
            self._write_block(block)
        for call in message.tool_calls:
            self._write_block(self._build_call(call))
        self._stop_block()
        delta = self._build_stop_fields(reply)
        usage = _build_usage(message.usage, reply.cache_write_tokens)
        self.write_event({"type": "message_delta", "delta": delta, "usage": usage})
        self.write_event({"type": "message_stop"})

    def write_keepalive(self) -> None:
        self.write_event({"type": "ping"})

    @staticmethod
    def build_error(error: ErrorReply) -> Fields:
        default_type = "invalid_request_error" if error.status < 500 else "api_error"
        # The protocol has no error code, so clients detect an overflow by this text.
        prefix = "prompt is too long: " * (error.code == "context_length_exceeded")
        error_type = _ERROR_TYPES.get(error.status, default_type)
        return {"type": "error", "error": {"type": error_type, "message": prefix + error.message}}

    def _write_block(self, block: Fields) -> None:
        if "input" not in block:
            self._start_block(block)
            return
        self._start_block(block | {"input": {}})
        partial_json = encode_json(block["input"]).decode()
        self._write_delta({"type": "input_json_delta", "partial_json": partial_json})

    def _start_block(self, block: Fields) -> None:
        self._stop_block()
        self._index, self._open_type = self._index + 1, block["type"]
        event = {"type": "content_block_start", "index": self._index, "content_block": block}
        self.write_event(event)

    def _write_delta(self, delta: Fields) -> None:
        self.write_event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _stop_block(self, signature: str = TOKEN_PREFIX) -> None:
        if self._open_type == "thinking":
            self._write_delta({"type": "signature_delta", "signature": signature})
        if self._open_type:
            self.write_event({"type": "content_block_stop", "index": self._index})
        self._open_type = ""

    def _build_message(self, content: list[Fields], usage: Fields) -> Fields:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _build_stop_fields(self, reply: Reply) -> Fields:
        message = reply.message
        if reply.refusal:
            details = {"type": "refusal", "explanation": reply.refusal}
            return {"stop_reason": "refusal", "stop_sequence": None, "stop_details": details}
        sequence = self.get_native_extra(message).get("stop_sequence")
        if message.tool_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if sequence in self.request.params.get("stop", ()):  # Not one that a dialect added.
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        return {"stop_reason": _STOP_REASONS[message.finish], "stop_sequence": None}

    def _build_call(self, call: ToolCall) -> Fields:
        block = {k: v for k, v in self.get_native_extra(call).items() if k != "origin"}
        return block | {"type": "tool_use", "id": call.id, "name": call.name, "input": call.args}


def _build_usage(usage: Usage, cache_write_tokens: int) -> Fields:
    return {
        "input_tokens": max(usage.input_tokens - usage.cached_tokens - cache_write_tokens, 0),
        "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": cache_write_tokens,
    }
