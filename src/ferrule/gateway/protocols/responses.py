"""The server side of OpenAI's Responses protocol. No response is stored."""

from typing import Any

from ferrule.errors import UsageError
from ferrule.gateway.client_request import (
    ClientRequest,
    Fields,
    RequestParser,
    convert_value,
    remove_nulls,
)
from ferrule.gateway.client_tools import create_tool, create_tool_type_error
from ferrule.gateway.error_mapping import ErrorReply
from ferrule.gateway.protocols import openai_common, responses_tools
from ferrule.gateway.protocols.openai_common import LOGPROBS_ADVICE, ROLES, TokenLimit, parse_file
from ferrule.gateway.protocols.writer import Reply, ResponseWriter, format_arguments
from ferrule.gateway.turn_state import TOKEN_PREFIX, is_token
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall
from ferrule.providers.openai_responses_decoder import ResponsesDecoder, get_texts, replace_texts
from ferrule.providers.replay import fill_layout, restore_text
from ferrule.tools import AnyTool, Tool

_CLIENT_TOOL_PREFIXES = ("custom", "namespace", "computer", "local_shell", "shell", "apply_patch")
_INCOMPLETE_REASONS = frozendict(length="max_output_tokens", content_filter="content_filter")
_STREAMED_CALL_KEYS = frozendict(function_call="arguments", custom_tool_call="input")
_GENERATED_ID_INFIX = "_ferrule"
"""Marks the item ids that no upstream knows."""
_STATELESS_ADVICE = "It stores no responses: send the whole conversation in `input`."


class ResponsesParser(RequestParser):
    protocol = "responses"
    hint_fields = openai_common.HINT_FIELDS | {"include", "truncation", "client_metadata"}

    def parse_fields(self) -> None:
        request = self.request
        self.reject_fields(
            _STATELESS_ADVICE, previous_response_id="", conversation="", background=False
        )
        self.reject_fields(LOGPROBS_ADVICE, top_logprobs=0)
        if "message.output_text.logprobs" in self.read_field("include", list[str], ()):
            raise UsageError(f"The gateway cannot `include` logprobs. {LOGPROBS_ADVICE}")
        if instructions := self.pop_field("instructions", str):
            request.messages.append(Message("system", instructions))
        items = self.pop_field("input", str | list[Fields], [])
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        self._output_items: list[Fields] = []
        """The consecutive items that form the current assistant turn."""
        self._last_item = items[-1] if items else None
        self._found_tools: dict[str, Fields] = {}
        """The functions that the client's tool searches returned, by name."""
        self.parse_items(items, "input", self._parse_item)
        self._parse_tools()
        self.pop_params(temperature=float, top_p=float, max_output_tokens=TokenLimit)
        reasoning = self.read_options("reasoning", {"effort"}, {"summary", "generate_summary"})
        request.reasoning_effort = reasoning.get("effort")
        text = self.read_options("text", {"format"}, {"verbosity"})
        self.set_response_format(text.get("format"), "text.format")

    def _parse_tools(self) -> None:
        definitions = self._flatten_tools(self.pop_field("tools", list[Fields], []))
        for definition in definitions if self._found_tools else ():
            if self._found_tools.pop(str(definition.get("name")), None):
                definition.pop("defer_loading", None)
        self.fields["tools"] = [*definitions, *self._found_tools.values()]
        if isinstance(choice := self.fields.get("tool_choice"), dict):
            self.fields["tool_choice"] = responses_tools.convert_tool_choice(choice)
        openai_common.load_openai_tools(self, _parse_tool)

    def _flatten_tools(self, definitions: list[Fields]) -> list[Fields]:
        definitions, declared_tools = responses_tools.flatten_tools(definitions)
        self.request.declared_tools |= declared_tools
        return definitions

    def _add_search_result(self, item: Fields) -> None:
        definitions = self._flatten_tools(convert_value(item["tools"], list[Fields], "tools"))
        found_tools = {each["name"]: each | {"defer_loading": None} for each in definitions}
        self._found_tools |= found_tools
        text = f"These tools are now available: {', '.join(found_tools) or '(none)'}."
        self.add_tool_result(item["call_id"], text, _parse_part)

    def _parse_item(self, item: Fields) -> None:
        is_last, item = item is self._last_item, responses_tools.convert_call_item(item)
        item_type = item.get("type") or "message"
        if item_type in ("function_call_output", "custom_tool_call_output"):
            self._end_assistant_turn()
            self.add_tool_result(item["call_id"], item.get("output"), _parse_part)
        elif item_type == "tool_search_output" and item.get("execution") == "client":
            self._end_assistant_turn()
            self._add_search_result(item)
        elif item_type == "message" and item["role"] != "assistant":
            self._end_assistant_turn()
            if item["role"] not in ROLES:
                raise UsageError(f"`role` must be {', '.join(ROLES)} or assistant.")
            self.ignore_keys(item, "input", {"type", "id", "status", "role", "content"})
            self.add_message(ROLES[item["role"]], item["content"], _parse_part)
        elif item_type == "item_reference":
            raise UsageError(f"the gateway cannot resolve an item_reference. {_STATELESS_ADVICE}")
        elif item_type.endswith(("_output", "_response")) or item_type.startswith(
            _CLIENT_TOOL_PREFIXES
        ):
            raise UsageError(f"the gateway supports no item of type {item_type!r:.80}.")
        else:
            self._output_items.append(_normalize_output_item(item, item_type))
            if is_last:
                self._end_assistant_turn()

    def _end_assistant_turn(self) -> None:
        token, reasoning, native_items = "", "", []
        for item in self._output_items:
            state = item.get("encrypted_content") or ("id" not in item and TOKEN_PREFIX)
            if item["type"] == "reasoning" and is_token(state):
                token = max(token, str(state), key=len)
                reasoning += "".join(get_texts([item]))
            else:
                native_items.append(item)
        self._output_items = []
        if native_items:
            body = {"status": "completed", "output": native_items}
            self.add_assistant_turn(ResponsesDecoder, body, token, reasoning)


def _normalize_output_item(item: Fields, item_type: str) -> Fields:
    item = remove_nulls(item) | {"type": item_type}
    if _GENERATED_ID_INFIX in item.get("id", ""):
        del item["id"]
    if item_type == "message":
        content = item["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        item["content"] = [
            _build_text_part(part["refusal"] if "refusal" in part else part["text"])
            | {"annotations": part.get("annotations") or []}
            for part in parts
        ]
    return item


def _parse_tool(definition: Fields) -> AnyTool | Fields:
    tool_type = definition.get("type") or "function"
    if tool_type == "function":
        return create_tool(definition, "parameters", "responses")
    if str(tool_type).startswith(_CLIENT_TOOL_PREFIXES):
        raise create_tool_type_error(tool_type)
    return definition


def _parse_part(part: Fields) -> str | Image | File | None:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return Image(url=url)
        case {"type": "input_file", "file_data": str(data)}:
            return parse_file(data, part.get("filename"))
        case {"type": "input_file", "file_url": str(url)}:
            return File(url=url, name=str(part.get("filename") or ""))
    return None


class ResponsesWriter(ResponseWriter):
    def __init__(self, request: ClientRequest) -> None:
        super().__init__(request)
        self._items: list[Fields] = []
        self._item_count = self._event_count = 0
        self._open_item: Fields = {}
        self._text_parts: list[str] = []

    def build_body(self, reply: Reply) -> Fields:
        message, extra = reply.message, self.get_native_extra(reply.message)
        if parts := restore_text(extra.get("text"), message.content):
            texts = replace_texts(extra["messages"], parts)
        else:
            texts = [self._build_message_item(message.content)] if message.content else []
        layout = extra.get("layout", [])
        has_native_reasoning = any(map(_is_reasoning_item, layout))
        if not has_native_reasoning and (message.reasoning or reply.token):
            layout = [self._build_reasoning_item(message.reasoning, reply.token), *layout]
        elif reply.has_rejected_call:
            layout = [self._build_reasoning_item("", reply.token), *layout]
        self._items = fill_layout(layout, texts, [*map(self._build_call, message.tool_calls)])
        return self._build_final_response(reply)

    def write_start(self) -> None:
        response = self._build_response("in_progress")
        self._write("response.created", response=response)
        self._write("response.in_progress", response=response)

    def write_text(self, text: str) -> None:
        if self._open_item.get("type") != "message":
            self._start_item(self._build_message_item("") | {"content": []})
            self._write_for_item("content_part.added", content_index=0, part=_build_text_part(""))
        self._text_parts.append(text)
        self._write_for_item("output_text.delta", content_index=0, delta=text, logprobs=[])

    def write_reasoning(self, text: str) -> None:
        if self._open_item.get("type") != "reasoning":
            self._start_item(self._build_reasoning_item("", ""))
            part = {"type": "summary_text", "text": ""}
            self._write_for_item("reasoning_summary_part.added", summary_index=0, part=part)
        self._text_parts.append(text)
        self._write_for_item("reasoning_summary_text.delta", summary_index=0, delta=text)

    def write_native_block(self, block: Fields) -> None:
        self._start_item(block)
        self._close_item()

    def write_end(self, reply: Reply) -> None:
        message, extra = reply.message, self.get_native_extra(reply.message)
        if self._open_item.get("type") == "message":
            self._close_text_item(extra.get("messages") or [{}])
        if reply.token:
            if not self._open_item:
                self._start_item(self._build_reasoning_item("", ""))
            self._open_item["encrypted_content"] = reply.token
        items = [slot for slot in extra.get("layout", ()) if isinstance(slot, dict)]
        hosted_items = [item for item in items if not _is_reasoning_item(item)]
        for item in hosted_items[reply.streamed_block_count :]:
            self._start_item(item)
        for call in message.tool_calls:
            self._write_call(self._build_call(call))
        self._close_item()
        response = self._build_final_response(reply)
        self._write(f"response.{response['status']}", response=response)

    def _write_call(self, call: Fields) -> None:
        if (key := _STREAMED_CALL_KEYS.get(call["type"])) is None:
            self._start_item(call)
            return
        self._start_item(call | {key: ""})
        self._open_item[key] = call[key]
        self._write_for_item(f"{call['type']}_{key}.delta", delta=call[key])
        self._write_for_item(f"{call['type']}_{key}.done", name=call["name"], **{key: call[key]})

    def write_error(self, error: ErrorReply) -> None:
        # SDKs raise for an event with `error`, and some clients read only `response.failed`.
        fields = self.build_error(error)["error"]
        self._write("error", code=error.code, message=error.message, param=None, error=fields)
        failure = {"error": {"code": error.code, "message": error.message}}
        self._write("response.failed", response=self._build_response("failed") | failure)

    def _write(self, event_type: str, **fields: Any) -> None:
        self.write_event({"type": event_type, "sequence_number": self._event_count, **fields})
        self._event_count += 1

    def _write_for_item(self, name: str, /, **fields: Any) -> None:
        item_id, index = self._open_item["id"], len(self._items)
        self._write(f"response.{name}", item_id=item_id, output_index=index, **fields)

    def _start_item(self, item: Fields) -> None:
        self._close_item()
        self._open_item = item
        added_item = item | {"status": "in_progress"} if "status" in item else item
        self._write("response.output_item.added", output_index=len(self._items), item=added_item)

    def _close_item(self) -> None:
        item = self._open_item
        if item.get("type") == "message" and not item["content"]:
            self._close_text_item([{}])
            return
        if item.get("type") == "reasoning" and self._text_parts:
            text = "".join(self._text_parts)
            part = {"type": "summary_text", "text": text}
            item["summary"] = [part]
            self._write_for_item("reasoning_summary_text.done", summary_index=0, text=text)
            self._write_for_item("reasoning_summary_part.done", summary_index=0, part=part)
        if item:
            self._write("response.output_item.done", output_index=len(self._items), item=item)
            self._items.append(item)
        self._open_item, self._text_parts = {}, []

    def _close_text_item(self, upstream_items: list[Fields]) -> None:
        text = "".join(self._text_parts)
        annotations = [
            annotation
            for item in upstream_items
            for part in item.get("content", ())
            for annotation in part.get("annotations") or ()
        ]
        part = _build_text_part(text) | {"annotations": annotations}
        self._open_item["content"] = [part]
        if phase := upstream_items[-1].get("phase"):
            self._open_item["phase"] = phase
        self._write_for_item("output_text.done", content_index=0, text=text, logprobs=[])
        self._write_for_item("content_part.done", content_index=0, part=part)
        self._close_item()

    def _create_item_id(self, prefix: str) -> str:
        self._item_count += 1
        return f"{prefix}{_GENERATED_ID_INFIX}{self.id}{self._item_count}"

    def _build_message_item(self, text: str) -> Fields:
        return {
            "type": "message",
            "id": self._create_item_id("msg"),
            "role": "assistant",
            "status": "completed",
            "content": [_build_text_part(text)],
        }

    def _build_reasoning_item(self, text: str, token: str) -> Fields:
        return {
            "type": "reasoning",
            "id": self._create_item_id("rs"),
            "summary": [{"type": "summary_text", "text": text}] if text else [],
            "encrypted_content": token or TOKEN_PREFIX,
        }

    def _build_call(self, call: ToolCall) -> Fields:
        item = {
            "type": "function_call",
            "id": self.get_native_extra(call).get("id") or self._create_item_id("fc"),
            "call_id": call.id,
            "name": call.name,
            "arguments": format_arguments(call),
            "status": "completed",
        }
        tool = self.request.declared_tools.get(call.name)
        return responses_tools.restore_call_item(item, call.args, tool) if tool else item

    def _build_response(self, status: str) -> Fields:
        request, choice = self.request, self.request.tool_choice
        if isinstance(choice, Tool):
            tool = request.declared_tools.get(choice.name)
            choice = {"type": tool.type if tool else "function", "name": (tool or choice).name}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created_at,
            "model": request.model_name,
            "status": status,
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": request.parallel_calls,
            "tool_choice": choice,
            "tools": [],
            "store": False,
        }

    def _build_final_response(self, reply: Reply) -> Fields:
        message = reply.message
        reason = None if message.tool_calls else _INCOMPLETE_REASONS.get(message.finish)
        usage = message.usage
        return self._build_response("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": reply.cache_write_tokens,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }


def _build_text_part(text: str) -> Fields:
    return {"type": "output_text", "text": text, "annotations": []}


def _is_reasoning_item(slot: Fields | str) -> bool:
    return isinstance(slot, dict) and slot.get("type") == "reasoning"
