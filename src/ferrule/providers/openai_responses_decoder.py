"""The decoder for OpenAI's Responses protocol.

A stream describes each output item up to four times: when it is added, in deltas, when it is
done, and in the final response. Servers omit any of these, so all are merged by item id.
"""

from collections.abc import Collection
from typing import Any
from urllib.parse import quote

from ferrule.errors import ReplyError
from ferrule.providers.backend import ArgumentsDelta, CompletedBlock, RawToolCall
from ferrule.providers.decoder import ResponseDecoder, require_text
from ferrule.providers.error_response import ErrorResponse, is_error_body
from ferrule.providers.json_codec import decode_object
from ferrule.providers.replay import Block, describe_text
from ferrule.providers.tool_calls import PartialToolCall, is_placeholder

_MAX_ITEM_COUNT = 4096
_SLOT_BY_TYPE = {"message": "text", "function_call": "call"}
_CLIENT_ITEM_TYPES = {
    "computer_call", "local_shell_call", "apply_patch_call", "custom_tool_call",
    "mcp_approval_request",
}  # fmt: skip
"""Items that require an action from the client, for which Ferrule has no tool."""


class _OutputItem:
    """What is known so far about one output item."""

    def __init__(self, type: str, call_index: int) -> None:
        self.type, self.call_index = type, call_index
        self.fields: Block = {"type": type}
        self.is_done = False
        self.text_parts: list[str] = []
        """The text or reasoning that has been emitted."""
        self.streamed_call = PartialToolCall()
        self.final_arguments: Any = None

    def has_other_call_id(self, fields: Block) -> bool:
        own_id, other_id = self.fields.get("call_id"), fields.get("call_id")
        return bool(own_id and other_id and own_id != other_id)

    def set_arguments(self, arguments: Any) -> None:
        if not is_placeholder(arguments) or self.final_arguments in (None, ""):
            self.final_arguments = arguments

    def get_arguments(self, is_truncated: bool = False) -> Any:
        if not is_placeholder(self.final_arguments):
            return self.final_arguments
        return self.streamed_call.get_arguments(is_truncated) or self.final_arguments or ""


class ResponsesDecoder(ResponseDecoder):
    protocol = "responses"

    def __init__(
        self, origin: str, tool_names: Collection[str], stream_arguments: bool = False
    ) -> None:
        super().__init__(origin, tool_names, stream_arguments)
        self._items: list[_OutputItem] = []
        self._call_items: list[_OutputItem] = []
        self._by_key: dict[tuple[str, Any, Any], _OutputItem] = {}
        """The last item by type, id and output index. None is a wildcard, and "" means absent."""
        self._emitted_call_count = 0

    def decode_body(self, body: dict[str, Any]) -> None:
        status = body.get("status")
        if is_error_body(body) or status == "failed":
            raise ErrorResponse(body.get("error") or body)
        self.is_complete = True
        if status in ("queued", "in_progress") and body.get("id"):
            self.poll_path = f"/responses/{quote(str(body['id']), safe='')}"
            return
        self._merge_final_output((body.get("output") if self.is_stream else body["output"]) or [])
        if body.get("usage"):
            self.usage = body["usage"]
        reason = (body.get("incomplete_details") or {}).get("reason")
        self.set_finish_reason(reason if reason == "content_filter" else status)

    def decode_events(self, events: list[Any]) -> None:
        for event in events:
            match event_type := event.get("type"):
                case "response.output_text.delta":
                    self._append_item_text(self._get_item("message", event), event["delta"])
                case "response.function_call_arguments.delta":
                    self._append_arguments(self._get_item("function_call", event), event["delta"])
                case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                    self._append_item_text(self._get_item("reasoning", event), event["delta"])
                case "response.function_call_arguments.done":
                    item = self._get_item("function_call", event)
                    item.set_arguments(event.get("arguments"))
                    item.fields["name"] = item.fields.get("name") or event.get("name")
                case "response.output_text.done":
                    if not (item := self._get_item("message", event)).text_parts:
                        self._append_item_text(item, event.get("text"))
                case "response.output_item.added":
                    self._start_item(event["item"], event.get("output_index"))
                case "response.output_item.done":
                    self._finish_item(event["item"], event.get("output_index"))
                case "response.completed" | "response.incomplete" | "response.failed":
                    status = event_type.removeprefix("response.")
                    self.decode_body(event["response"] | {"status": status})
                case None if "output" in event:
                    self.decode_body(event)
                case _ if is_error_body(event):
                    raise ErrorResponse(event)
            if self.is_complete:
                return

    def _create_item(self, type: str, id: Any = None, index: Any = None) -> _OutputItem:
        if len(self._items) >= _MAX_ITEM_COUNT:
            raise ReplyError(f"the response exceeds the limit of {_MAX_ITEM_COUNT} output items.")
        item = _OutputItem(type, len(self._call_items))
        self._items.append(item)
        if type == "function_call":
            self._call_items.append(item)
        for id_key, index_key in (id, index), (id, None), (None, index), (None, None):
            self._by_key[type, id_key, index_key] = item
        if id is None and index is None:
            self._by_key[type, "", ""] = item
        return item

    def _find_item(self, type: str, id: Any, index: Any) -> _OutputItem | None:
        by_key = self._by_key
        item = by_key.get((type, id, index)) or (id and by_key.get((type, id, None)))
        if item:
            return item
        # Some gateways change the id in every event, and some omit it from deltas.
        item = by_key.get((type, None, index)) or by_key.get((type, "", ""))
        return item if item and not item.is_done else None

    def _get_item(self, type: str, event: dict[str, Any]) -> _OutputItem:
        id, index = event.get("item_id") or None, event.get("output_index")
        item = self._by_key.get((type, id, index)) or self._find_item(type, id, index)
        return item or self._create_item(type, id, index)

    def _start_item(self, fields: Block, index: Any) -> None:
        type, id = require_text(fields.get("type")), fields.get("id") or None
        item = self._by_key.get((type, id, None)) if id else None
        if item is None or "id" in item.fields:  # Otherwise its deltas arrived before this event.
            item = self._create_item(type, id, index)
        item.fields = fields
        if item.type == "function_call":
            if call_id := fields.get("call_id"):
                self._by_key[item.type, call_id, None] = item
            item.set_arguments(fields.get("arguments"))
            if isinstance(item.final_arguments, str) and not is_placeholder(item.final_arguments):
                # These may be the first fragment or all of the arguments.
                fragment, item.final_arguments = item.final_arguments, None
                self._append_arguments(item, fragment)

    def _finish_item(self, fields: Block, index: Any) -> None:
        type, id = require_text(fields.get("type")), fields.get("id") or None
        item = self._by_key.get((type, fields.get("call_id") or "-", None))
        if item is None or item.is_done or self._by_key.get((type, id, index), item) is not item:
            item = self._find_item(type, id, index) or item
        if item is None or item.has_other_call_id(fields) or (item.is_done and not id):
            item = self._create_item(type, id, index)
        self._update_item(item, fields)
        self._emit_completed_calls()
        if self.stream_blocks and type not in (*_SLOT_BY_TYPE, "reasoning"):
            self.chunks.append(CompletedBlock(item.fields))

    def _merge_final_output(self, output: list[Block]) -> None:
        unmatched = list(self._items)
        matches = [_pop_item_by_id(unmatched, fields) for fields in output]
        # A server may split or merge messages, which then have the same text under other ids.
        messages = [fields for fields in output if fields.get("type") == "message"]
        has_new_text = "".join(get_texts(messages)) != "".join(self.text_parts)
        ordered = []
        for fields, item in zip(output, matches, strict=True):
            item = item or _pop_similar_item(unmatched, fields)
            item = item or self._create_item(require_text(fields.get("type")))
            self._update_item(item, fields, emits_text=has_new_text or item.type != "message")
            ordered.append(item)
        if not unmatched:
            self._items = ordered

    def _update_item(self, item: _OutputItem, fields: Block, emits_text: bool = True) -> None:
        """Merge a complete description of `item`, and emit the text that no delta contained."""
        if item.type == "function_call":
            item.set_arguments(fields.get("arguments"))
            item.fields = item.fields | {name: value for name, value in fields.items() if value}
        elif item.is_done and item.type != "message":
            item.fields = fields | {name: value for name, value in item.fields.items() if value}
        elif not item.is_done or fields.get("content"):
            item.fields = fields
        item.is_done = True
        if emits_text and item.type in ("message", "reasoning"):
            text, emitted_text = "".join(get_texts([fields])), "".join(item.text_parts)
            if text.startswith(emitted_text):
                self._append_item_text(item, text[len(emitted_text) :])

    def _append_item_text(self, item: _OutputItem, text: Any) -> None:
        if text:
            (self.append_text if item.type == "message" else self.append_reasoning)(text)
            item.text_parts.append(text)

    def _append_arguments(self, item: _OutputItem, fragment: Any) -> None:
        item.streamed_call.fragments.append(require_text(fragment))
        name = require_text(item.fields.get("name")) if self.stream_arguments else ""
        if name and (text := item.streamed_call.take_new_text()):
            self.chunks.append(ArgumentsDelta(item.call_index, name, text))

    def _emit_completed_calls(self) -> None:
        # A call without arguments is not emitted, because the final response may supply them.
        for item in self._call_items[self._emitted_call_count :]:
            call = self._build_call(item) if item.is_done else None
            if not (call and isinstance(call.arguments, str) and decode_object(call.arguments)):
                return
            self.chunks.append(call)
            self._emitted_call_count += 1

    def _build_call(self, item: _OutputItem) -> RawToolCall:
        fields = item.fields
        return RawToolCall(
            require_text(fields.get("name")),
            item.get_arguments(self.finish_reason == "incomplete"),
            str(fields.get("call_id") or fields.get("id") or ""),
            self.tag_extra({"id": fields["id"]} if fields.get("id") else {}),
        )

    def flush_pending(self) -> None:
        for item in self._items:
            if item.type == "function_call":
                self.complete_calls.append(self._build_call(item))
            elif item.type == "message":
                parts = item.fields.get("content") or ()
                self.refusal += "".join(part.get("refusal") or "" for part in parts)
            elif item.type in _CLIENT_ITEM_TYPES:
                self.notes.append(f"did not execute a {item.type} item, which needs a client tool")
            elif item.type != "reasoning":
                self.used_hosted_tool = True

    def build_extra(self, content: str) -> dict[str, Any]:
        items = [item for item in self._items if item.is_done or item.type == "function_call"]
        messages = [item.fields for item in items if item.type == "message"]
        texts = get_texts(messages)
        return {
            "layout": [_SLOT_BY_TYPE.get(item.type, item.fields) for item in items],
            "messages": replace_texts(messages, [""] * len(texts)),
            "text": describe_text(texts),
            "call_item_ids": [
                i.fields.get("id") or None for i in items if i.type == "function_call"
            ],
        }


def get_texts(items: list[Block]) -> list[str]:
    """Return the text of each part of the message or reasoning `items`."""
    return [
        require_text(part["text"])
        for item in items
        for part in (*(item.get("summary") or ()), *(item.get("content") or ()))
        if "text" in part
    ]


def replace_texts(items: list[Block], texts: list[str]) -> list[Block]:
    """Return copies of the message `items` in which the parts have `texts`."""
    remaining = iter(texts)

    def replace_part(part: Block) -> Block:
        # Log probabilities spell out the text.
        logprobs: Block = {"logprobs": []} if "logprobs" in part else {}
        return part | logprobs | {"text": next(remaining, "")} if "text" in part else part

    return [
        item | {"content": list(map(replace_part, item.get("content") or ()))} for item in items
    ]


def _pop_item_by_id(items: list[_OutputItem], fields: Block) -> _OutputItem | None:
    for index, item in enumerate(items):
        has_same_id = any(
            fields.get(name) and fields[name] == item.fields.get(name) for name in ("id", "call_id")
        )
        if has_same_id and item.type == fields.get("type") and not item.has_other_call_id(fields):
            return items.pop(index)
    return None


def _pop_similar_item(items: list[_OutputItem], fields: Block) -> _OutputItem | None:
    """Remove and return the first item that `fields` repeats under another id."""
    for index, item in enumerate(items):
        if item.type != fields.get("type"):
            continue
        if item.type == "message":
            is_similar = "".join(get_texts([fields])).startswith("".join(item.text_parts))
        elif item.type == "function_call":
            has_same_name = item.fields.get("name") in (None, "", fields.get("name"))
            is_similar = has_same_name and _may_be_same_arguments(
                item.get_arguments(), fields.get("arguments")
            )
        else:
            is_similar = True
        if is_similar:
            return items.pop(index)
    return None


def _may_be_same_arguments(*candidates: Any) -> bool:
    first, second = (decode_object(item) if isinstance(item, str) else item for item in candidates)
    return not first or not second or bool(first == second)
