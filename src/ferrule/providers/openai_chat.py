"""The encoder for OpenAI's Chat Completions protocol, which most other servers implement too."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import ModelRequest
from ferrule.providers.encoder import RequestEncoder, RequestOptions
from ferrule.providers.json_codec import encode_json, encode_raw
from ferrule.providers.openai_chat_decoder import ChatDecoder, get_signatures
from ferrule.providers.tool_mapping import EncodedTool
from ferrule.tools import AnyTool
lazy from ferrule.providers.attachments import PDF, get_audio_format, get_filename
lazy from ferrule.providers.replay import restore_text

_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_SEPARATOR_MESSAGE = encode_raw({"role": "assistant", "content": "I have the results."})

EncodedMessage = tuple[str, Raw, Raw | None]
"""The role, the message, and the user message that carries a tool result's attachments."""


class ChatEncoder(RequestEncoder[EncodedMessage]):
    decoder_type = ChatDecoder
    path = "/chat/completions"

    def build_fields(self, request: ModelRequest, options: RequestOptions) -> dict[str, Any]:
        fields = {"model": self.config.model, "messages": self.build_messages(request)}
        fields |= self.build_parameters(request, options)
        if self.uses_stream(request):
            fields |= self._build_stream_fields()
        return options.apply_to(fields)

    def _build_stream_fields(self) -> dict[str, Any]:
        if "no_stream_options" in self.quirks:
            return {"stream": True}
        return {"stream": True, "stream_options": {"include_usage": True}}

    def build_parameters(self, request: ModelRequest, options: RequestOptions) -> dict[str, Any]:
        tools, choice = self.resolve_tool_choice(request)
        fields: dict[str, Any] = {"tools": tools} if tools else {}
        if tools and request.tools:
            fields |= self.build_parallel_field(request)
        if not isinstance(choice, str):
            name = self.encode_name(choice.wire_name)
            fields["tool_choice"] = {"type": "function", "function": {"name": name}}
        elif choice != "auto":
            fields["tool_choice"] = choice
        if stop := self.get_stop_sequences(request, options):
            fields["stop"] = stop
        if (schema := self.get_response_schema(request)) is not None:
            json_schema = {"name": "response", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        elif self.uses_json_mode(request):
            fields["response_format"] = {"type": "json_object"}
        if options.max_tokens:
            is_renamed = "max_completion_tokens" in self.quirks and "max_tokens" not in self.quirks
            fields["max_completion_tokens" if is_renamed else "max_tokens"] = options.max_tokens
        return fields

    def rename_params(self, params: dict[str, Any]) -> None:
        if "random_seed" in self.quirks and "seed" in params:
            params["random_seed"] = params.pop("seed")

    def create_decoder(self, request: ModelRequest) -> ChatDecoder:
        decoder = super().create_decoder(request)
        assert isinstance(decoder, ChatDecoder)
        decoder.has_alternatives = self.get_options(request).get_field("n") not in (None, 1)
        return decoder

    def encode_tools(self, tools: Sequence[AnyTool]) -> list[EncodedTool]:
        return [
            replace(encoded, definition={"type": "function", "function": encoded.definition})
            for encoded in map(self.encode_function, tools)
        ]

    def build_messages(self, request: ModelRequest) -> list[Raw]:
        messages = request.messages
        if "no_system" in self.quirks or "single_system" in self.quirks:
            messages = _merge_system_messages(messages, into_user="no_system" in self.quirks)
        history = self.encode_history(request, messages)
        needs_separator = "no_user_after_tool" in self.quirks
        if not (needs_separator or any(map(itemgetter(2), history))):
            return list(map(itemgetter(1), history))
        # No message may come between tool results, so attachments follow the last one.
        result: list[Raw] = []
        pending: list[Raw] = []
        previous_role = ""
        for role, encoded, attachments in [*history, ("end", _SEPARATOR_MESSAGE, None)]:
            if previous_role == "tool" and role != "tool":
                if needs_separator and (pending or role == "user"):
                    result.append(_SEPARATOR_MESSAGE)
                result += pending
                pending = []
            if attachments is not None:
                pending.append(attachments)
            result.append(encoded)
            previous_role = role
        return result[:-1]

    def encode_message(self, message: Message) -> EncodedMessage:
        role = message.role
        # The fields of a gateway client's message that have no counterpart in `Message`.
        other_fields = (message.extra or {}).get(f"{self.decoder_type.protocol}_fields", {})
        if role == "assistant":
            return role, encode_raw(self._build_assistant_message(message) | other_fields), None
        text, parts = self.encode_content(message)
        if not text and "nonempty_content" in self.quirks and (role == "tool" or not parts):
            text = "(empty)"
        if role != "tool":
            fields = {"role": role, "content": self.build_content(text, parts)}
            return role, encode_raw(fields | other_fields), None
        id, attachments = self.encode_call_id(message.tool_call_id), None
        if parts:
            content = self.build_content(f"The result of call {id} includes:", parts)
            attachments = encode_raw({"role": "user", "content": content})
        fields = {"role": role, "tool_call_id": id, "content": self.build_content(text)}
        return role, encode_raw(fields | other_fields), attachments

    def build_content(self, text: str, parts: Sequence[dict[str, Any]] = ()) -> Any:
        if not parts:
            return text
        return [self.encode_text(text), *parts] if text else parts

    def encode_image(self, image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": image.link}}

    def encode_file(self, file: File, role: str) -> dict[str, Any] | None:
        if audio_format := get_audio_format(file):
            if "audio_as_url" in self.quirks:
                data = file.url or f"data:;base64,{file.base64}"
            elif file.url:
                return None
            else:
                data = file.base64
            return {"type": "input_audio", "input_audio": {"data": data, "format": audio_format}}
        if file.media_type != PDF:
            return None
        if "pdf_as_document_url" in self.quirks:
            return {"type": "document_url", "document_url": file.link}
        if "pdf_as_image_url" in self.quirks:
            return {"type": "image_url", "image_url": {"url": file.link}}
        if file.url and "file_urls" not in self.quirks:
            return None
        return {"type": "file", "file": {"filename": get_filename(file), "file_data": file.link}}

    def _build_assistant_message(self, message: Message) -> dict[str, Any]:
        quirks, extra, text = self.quirks, self.get_extra(message), message.content
        fields: dict[str, Any] = {"role": "assistant"}
        sends_reasoning = "no_reasoning" not in quirks
        if sends_reasoning and (extra or "needs_reasoning" in quirks):
            fields |= self._build_reasoning_fields(message, extra)
            if "content" in extra and "</think>" not in text:
                think_block = "".join(extra["content"].partition("</think>")[:2])
                text = think_block + "".join(restore_text(extra.get("text"), text) or text)
        if extra and "no_signature" not in quirks:
            fields |= get_signatures(extra)
        if not text and "nonempty_content" in quirks:
            text = "..."
        is_null = not text and message.tool_calls and "string_content" not in quirks
        fields["content"] = None if is_null else self.build_content(text)
        if sends_reasoning and extra.get("thinking") and message.reasoning:
            part = {"type": "thinking", "thinking": [{"type": "text", "text": message.reasoning}]}
            fields["content"] = [part, {"type": "text", "text": text}] if text else [part]
        if message.tool_calls:
            calls = fields["tool_calls"] = [self._build_call(call) for call in message.tool_calls]
            needs_signature = "needs_signature" in quirks and "no_signature" not in quirks
            if needs_signature and not (get_signatures(fields) or get_signatures(calls[0])):
                calls[0]["extra_content"] = _PLACEHOLDER_SIGNATURE
        return fields

    def _build_reasoning_fields(self, message: Message, extra: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name in extra.keys() & {"reasoning_content", "reasoning"}:
            fields[name] = message.reasoning if extra[name] else ""
        if "needs_reasoning" in self.quirks and not fields.get("reasoning_content"):
            needs_filler = "nonempty_reasoning" in self.quirks and message.tool_calls
            fields["reasoning_content"] = message.reasoning or (" " if needs_filler else "")
        if "reasoning_details" in extra:
            fields["reasoning_details"] = extra["reasoning_details"]
        return fields

    def _build_call(self, call: ToolCall) -> dict[str, Any]:
        function = {
            "name": self.encode_name(call.name),
            "arguments": encode_json(call.args).decode(),
        }
        fields = {"id": self.encode_call_id(call.id), "type": "function", "function": function}
        if call.extra and "no_signature" not in self.quirks:
            fields |= get_signatures(self.get_extra(call))
        return fields


def _merge_system_messages(messages: list[Message], into_user: bool) -> list[Message]:
    """Merge the system messages into one first message, or into the first user message."""
    others = [message for message in messages if message.role != "system"]
    if len(others) == len(messages):
        return messages
    text = "\n\n".join(message.content for message in messages if message.role == "system")
    if into_user and others and others[0].role == "user":
        content = f"{text}\n\n{others[0].content}"
        return [replace(others[0], content=content, extra=None), *others[1:]]
    return [Message("user" if into_user else "system", text), *others]
