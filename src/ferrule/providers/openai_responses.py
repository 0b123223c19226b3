"""The encoder for OpenAI's Responses protocol. Every request contains the whole history."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import ModelRequest
from ferrule.providers.encoder import RequestEncoder, RequestOptions, hash_call_id
from ferrule.providers.json_codec import encode_json, encode_raw
from ferrule.providers.openai_responses_decoder import ResponsesDecoder, get_texts, replace_texts
from ferrule.providers.replay import Block, describe_text, fill_layout, restore_text
from ferrule.providers.tool_mapping import EncodedTool
from ferrule.tools import AnyTool
lazy from ferrule.providers.attachments import get_audio_format, get_filename

_MAX_CALL_ID_LENGTH = 64


class ResponsesEncoder(RequestEncoder[list[Raw]]):
    decoder_type = ResponsesDecoder
    path = "/responses"

    def rename_params(self, params: dict[str, Any]) -> None:
        if effort := params.pop("reasoning_effort", None):
            params["reasoning"] = {"effort": effort}

    def build_fields(self, request: ModelRequest, options: RequestOptions) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": self.config.model}
        messages = request.messages
        if (schema := self.get_response_schema(request)) is not None:
            json_schema = {"name": "response", "schema": schema, "strict": False}
            fields["text"] = {"format": {"type": "json_schema", **json_schema}}
        elif self.uses_json_mode(request):
            fields["text"] = {"format": {"type": "json_object"}}
        # JSON mode requires the word "JSON" in `input`, so the instructions stay there.
        if "text" not in fields and len(messages) > 1 and messages[0].role == "system":
            fields["instructions"], messages = messages[0].content, messages[1:]
        history = self.encode_history(request, messages)
        fields["input"] = [item for items in history for item in items]
        tools, choice = self.resolve_tool_choice(request)
        if tools:
            fields |= {"tools": tools, **self.build_parallel_field(request)}
        if not isinstance(choice, str):
            fields["tool_choice"] = {"type": "function", "name": self.encode_name(choice.wire_name)}
        elif choice != "auto":
            fields["tool_choice"] = choice
        if options.max_tokens:
            fields["max_output_tokens"] = options.max_tokens
        # The server must store a background response for polling to find it.
        if "no_store" not in self.quirks and not options.get_field("background"):
            fields["store"] = False
        if self.uses_stream(request):
            fields["stream"] = True
        return options.apply_to(fields)

    def encode_tools(self, tools: Sequence[AnyTool]) -> list[EncodedTool]:
        # The server tries strict mode if `strict` is omitted.
        return [
            replace(encoded, definition={"type": "function", "strict": False, **encoded.definition})
            for encoded in map(self.encode_function, tools)
        ]

    def encode_message(self, message: Message) -> list[Raw]:
        if message.role == "assistant":
            return [encode_raw(item) for item in self._build_assistant_items(message)]
        text, parts = self.encode_content(message)
        content = [self.encode_text(text), *parts] if parts and text else parts or text
        if message.role != "tool":
            return [encode_raw({"role": message.role, "content": content})]
        id = self.encode_call_id(message.tool_call_id)
        return [encode_raw({"type": "function_call_output", "call_id": id, "output": content})]

    def encode_text(self, text: str) -> Block:
        return {"type": "input_text", "text": text}

    def encode_image(self, image: Image) -> Block:
        return {"type": "input_image", "image_url": image.link, "detail": "auto"}

    def encode_file(self, file: File, role: str) -> Block | None:
        if get_audio_format(file):
            is_supported = role == "tool" and not file.url
            return {"type": "input_audio", "audio_url": file.link} if is_supported else None
        if file.media_type.startswith("video/") or file.media_type == "application/octet-stream":
            return None
        if file.url:
            return {"type": "input_file", "file_url": file.url}
        return {"type": "input_file", "filename": get_filename(file), "file_data": file.link}

    def encode_call_id(self, id: str) -> str:
        if len(id) > _MAX_CALL_ID_LENGTH or not id:
            return hash_call_id(id)
        return super().encode_call_id(id) if "short_ids" in self.quirks else id

    def _build_assistant_items(self, message: Message) -> list[Block]:
        """Return the original items, or a plain message and calls if one has no counterpart.

        The server rejects reasoning without the item that followed it, and the reverse.
        """
        extra = {} if "no_reasoning" in self.quirks else self.get_extra(message)
        layout = extra.get("layout", [])
        calls = [self._build_call(call) for call in message.tool_calls]
        item_ids = [self.get_extra(call).get("id") for call in message.tool_calls]
        # Calls that were recovered from the text follow the items that contained them.
        has_recovered_calls = bool(calls and not any(item_ids)) and "call" not in layout
        has_recovered_calls &= any(isinstance(slot, dict) for slot in layout)
        texts = _restore_message_items(extra, message.content, has_recovered_calls)
        has_same_calls = has_recovered_calls or (
            layout.count("call") == len(calls) and extra.get("call_item_ids", item_ids) == item_ids
        )
        if texts is None or not has_same_calls:
            text_item = {"type": "message", "role": "assistant", "content": message.content}
            return [text_item, *calls] if message.content.strip() else calls
        for call, id in zip(calls, item_ids, strict=True):
            call |= {"id": id} if id else {}
        items = fill_layout(layout, texts, calls)
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _build_call(self, call: ToolCall) -> Block:
        return {
            "type": "function_call",
            "call_id": self.encode_call_id(call.id),
            "name": self.encode_name(call.name),
            "arguments": encode_json(call.args).decode(),
        }


def _restore_message_items(
    extra: dict[str, Any], content: str, allow_empty: bool
) -> list[Block] | None:
    """Return the message items in `extra` with `content` as their text, if it fits them."""
    items = extra.get("messages") or []
    # Journals of format 1 may hold the text itself instead of its description.
    description = extra.get("text") or describe_text(get_texts(items))
    if (parts := restore_text(description, content)) is not None:
        return replace_texts(items, parts)
    if (len(items) == 1 and content.strip()) or (items and allow_empty):
        return [
            item | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
            for item, text in zip(items, [content, *[""] * len(items)], strict=False)
        ]
    return None
