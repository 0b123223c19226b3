"""A model's turn in each protocol: as a whole body, and as the events of a stream."""

import json
from dataclasses import dataclass, field

USAGE = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}


@dataclass
class Turn:
    text_chunks: list[str] = field(default_factory=list)
    """The text, one item a chunk."""
    calls: list[tuple[str, str, dict]] = field(default_factory=list)
    """The id, name and arguments of each call."""
    duration: float = 0
    """Seconds over which the response is sent."""
    input_tokens: int = 10
    """Only Chat Completions reports another value."""

    @property
    def text(self):
        return "".join(self.text_chunks)


def split_arguments(arguments):
    text = json.dumps(arguments)
    return [text[start : start + 40] for start in range(0, len(text), 40)]


def _build_chat_parts(turn):
    message = {"role": "assistant", "content": turn.text or None}
    parts = [
        {"role": "assistant", "content": ""},
        *({"content": text} for text in turn.text_chunks),
    ]
    for index, (id, name, arguments) in enumerate(turn.calls):
        call = {"id": id, "type": "function"}
        function = {"name": name, "arguments": json.dumps(arguments)}
        message.setdefault("tool_calls", []).append(call | {"function": function})
        fragments = [call | {"function": function | {"arguments": ""}}]
        fragments += [{"function": {"arguments": delta}} for delta in split_arguments(arguments)]
        parts += [{"tool_calls": [{"index": index, **fragment}]} for fragment in fragments]
    return message, parts, "tool_calls" if turn.calls else "stop"


def encode_chat(turn):
    message, parts, finish_reason = _build_chat_parts(turn)
    usage = {"prompt_tokens": turn.input_tokens, "completion_tokens": 5}
    usage["total_tokens"] = turn.input_tokens + 5
    envelope = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "test"}

    def build_chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return envelope | {"object": "chat.completion.chunk", "choices": [choice]}

    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    final_events = [
        build_chunk({}, finish_reason),
        build_chunk({}) | {"choices": [], "usage": usage},
        "[DONE]",
    ]
    return (
        envelope | {"choices": [choice], "usage": usage},
        [*map(build_chunk, parts)],
        final_events,
    )


def encode_dashscope(turn):
    message, parts, finish_reason = _build_chat_parts(turn)

    def wrap_message(message, finish_reason="null"):
        choice = {"message": {"role": "assistant", "content": ""} | message}
        output = {"choices": [choice | {"finish_reason": finish_reason}]}
        return {"request_id": "1", "output": output, "usage": USAGE}

    return (
        wrap_message(message, finish_reason),
        [*map(wrap_message, parts)],
        [wrap_message({}, finish_reason)],
    )


def encode_anthropic(turn):
    envelope = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "test",
        "usage": USAGE,
    }
    blocks, events = [], [{"type": "message_start", "message": envelope | {"content": []}}]

    def add_block(block, initial_fields, parts):
        position = {"index": len(blocks)}
        blocks.append(block)
        events.append(
            {"type": "content_block_start", **position, "content_block": block | initial_fields}
        )
        events.extend({"type": "content_block_delta", **position, "delta": part} for part in parts)
        events.append({"type": "content_block_stop", **position})

    if turn.text_chunks:
        parts = [{"type": "text_delta", "text": text} for text in turn.text_chunks]
        add_block({"type": "text", "text": turn.text}, {"text": ""}, parts)
    for id, name, arguments in turn.calls:
        parts = [
            {"type": "input_json_delta", "partial_json": part}
            for part in split_arguments(arguments)
        ]
        add_block(
            {"type": "tool_use", "id": id, "name": name, "input": arguments}, {"input": {}}, parts
        )
    stop = {"stop_reason": "tool_use" if turn.calls else "end_turn"}
    final_events = [
        {"type": "message_delta", "delta": stop, "usage": USAGE},
        {"type": "message_stop"},
    ]
    return envelope | stop | {"content": blocks}, events, final_events


def encode_responses(turn):
    items, events = [], [{"type": "response.created", "response": {"id": "resp_1", "output": []}}]

    def add_item(item, initial_fields, kind, parts):
        position = {"output_index": len(items), "item_id": item["id"], "content_index": 0}
        items.append(item)
        events.append(
            {"type": "response.output_item.added", **position, "item": item | initial_fields}
        )
        events.extend(
            {"type": f"response.{kind}.delta", **position, "delta": part} for part in parts
        )
        events.append({"type": "response.output_item.done", **position, "item": item})

    if turn.text_chunks:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
        add_item(item, {"content": []}, "output_text", turn.text_chunks)
    for id, name, arguments in turn.calls:
        item = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        item["arguments"] = json.dumps(arguments)
        add_item(item, {"arguments": ""}, "function_call_arguments", split_arguments(arguments))
    body = {"id": "resp_1", "object": "response", "status": "completed"}
    body |= {"output": items, "usage": USAGE}
    return body, events, [{"type": "response.completed", "response": body}]


ENCODERS_BY_PATH = {
    "completions": encode_chat,
    "generation": encode_dashscope,
    "messages": encode_anthropic,
    "responses": encode_responses,
}
"""Keyed by the last URL segment. Each returns the body, stream events and final events."""
