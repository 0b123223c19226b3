"""One response (reasoning, text and two calls) in each protocol, and helpers that request it."""

import asyncio
import json

from support.server import Reply, Server, create_chunk, encode_value

from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import ModelRequest, QuirkEnabledError
from ferrule.providers.http_backend import HTTPBackend
from ferrule.tools import tool

REASONING, TEXT = "先查天气。", "Let me look 🌦"
CALLS = [
    ("call_1", "get_weather", {"city": "成都"}),
    ("call_2", "get_weather", {"city": 'O"s}lo\\'}),
]
PROVIDER_BY_PROTOCOL = {
    "chat": "openai",
    "responses": "openai",
    "anthropic": "anthropic",
    "dashscope": "dashscope-native",
}


@tool
def get_weather(city: str, unit: str = "celsius") -> str:
    """Return the weather in `city`."""
    return f"Sunny in {city}"


def create_backend(server, name="openai:test", **options):
    options = {"base_url": server.url, "api_key": "sk-test-0123456789"} | options
    return HTTPBackend(*name.split(":"), **options)


def create_protocol_backend(protocol, server, **options):
    return create_backend(
        server, f"{PROVIDER_BY_PROTOCOL[protocol]}:test", protocol=protocol, **options
    )


def build_request(*messages, **options):
    return ModelRequest(
        [Message("user", "Weather?"), *messages], **{"tools": [get_weather]} | options
    )


def get_response(backend, request=None):
    """Return the response. Like the completion layer, retry when the backend enables a quirk."""
    for _ in range(7):
        try:
            return list(backend.stream(request or build_request()))[-1][-1]
        except QuirkEnabledError:
            pass
    raise AssertionError("the backend enabled more than 6 quirks")


async def aget_response(backend, request=None):
    return [batch async for batch in backend.astream(request or build_request())][-1][-1]


def get_response_in_new_loop(backend, request=None):
    return asyncio.run(aget_response(backend, request))


def build_history(response):
    """Return the messages that `response` and the results of its calls add to a history."""
    calls = [
        ToolCall(c.name, json.loads(encode_value(c.arguments)), c.id, extra=c.extra)
        for c in response.calls
    ]
    message = Message(
        "assistant", response.content, calls, reasoning=response.reasoning, extra=response.extra
    )
    return [message, *(call.answer("Sunny") for call in calls)]


def get_sent_body(name, request=None, protocol="chat", **options):
    """Return the JSON body with which the model `name` sends `request`."""
    with Server(SAMPLES[protocol][0]) as server:
        get_response(create_backend(server, name, protocol=protocol, **options), request)
    return server.requests[0].json


def build_tool_turn(name="get_weather", id="functions.get_weather:0", result="Sunny"):
    call = ToolCall(name, {}, id)
    return Message("assistant", tool_calls=[call]), call.answer(result)


def build_error(message, status=400, **fields):
    return Reply({"error": {"message": message, "param": None, **fields}}, status)


def dump_json(value):
    return json.dumps(value, ensure_ascii=False)


def split_in_half(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def build_chat_sample():
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": dump_json(args)}}
        for id, name, args in CALLS
    ]
    message = {"role": "assistant", "content": TEXT, "reasoning_content": REASONING}
    choice = {"index": 0, "message": message | {"tool_calls": calls}, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": 30, "completion_tokens": 9, "total_tokens": 39}
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "test"}
    deltas = [
        {"role": "assistant"},
        *({"reasoning_content": part} for part in split_in_half(REASONING)),
    ]
    deltas += [{"content": part} for part in split_in_half(TEXT)]
    for index, (id, name, args) in enumerate(CALLS):
        start = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        rest = [{"function": {"arguments": part}} for part in split_in_half(dump_json(args))]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in (start, *rest)]
    events = [
        *map(create_chunk, deltas),
        create_chunk({}, "tool_calls"),
        {"choices": [], "usage": usage},
    ]
    return {"choices": [choice], "usage": usage}, [*(head | e for e in events), "[DONE]"]


def build_dashscope_sample():
    body, events = build_chat_sample()
    usage = {"input_tokens": 30, "output_tokens": 9, "total_tokens": 39}

    def wrap_choice(choice):
        message = {"role": "assistant", "content": ""} | choice.get("message", choice.get("delta"))
        choice = {"message": message, "finish_reason": choice["finish_reason"] or "null"}
        return {"request_id": "r", "output": {"choices": [choice]}, "usage": usage}

    return wrap_choice(body["choices"][0]), [
        wrap_choice(event["choices"][0]) for event in events[:-2]
    ]


def build_anthropic_sample():
    blocks = [
        {"type": "thinking", "thinking": REASONING, "signature": "c2ln"},
        {"type": "text", "text": TEXT},
        *({"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in CALLS),
    ]
    usage = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 9}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "test", "usage": usage}
    start_message = head | {"content": [], "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start_message}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        if (block_type := block["type"]) == "tool_use":
            empty, parts = block | {"input": {}}, split_in_half(dump_json(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        else:
            empty = {"type": block_type, block_type: ""}
            deltas = [
                {"type": f"{block_type}_delta", block_type: part}
                for part in split_in_half(block[block_type])
            ]
        if block_type == "thinking":
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop_fields = {"stop_reason": "tool_use"}
    events.append({"type": "message_delta", "delta": stop_fields, "usage": {"output_tokens": 9}})
    return head | stop_fields | {"content": blocks}, [*events, {"type": "message_stop"}]


def build_responses_sample():
    summary = [{"type": "summary_text", "text": REASONING}]
    part = {"type": "output_text", "text": TEXT, "annotations": []}
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "c2ln"},
        {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary"}
        | {"content": [part]},
    ]
    for id, name, args in CALLS:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        items.append(call | {"arguments": dump_json(args)})
    usage = {"input_tokens": 30, "output_tokens": 9, "total_tokens": 39}
    body = {"id": "r", "object": "response", "status": "completed", "output": items, "usage": usage}
    events = [{"type": "response.created", "response": {"id": "r", "output": []}}]
    for index, item in enumerate(items):
        location = {
            "output_index": index,
            "item_id": item["id"],
            "content_index": 0,
            "summary_index": 0,
        }
        empty, name, full_text = {
            "reasoning": (
                {"summary": [], "encrypted_content": ""},
                "reasoning_summary_text",
                REASONING,
            ),
            "message": ({"content": [part | {"text": ""}]}, "output_text", TEXT),
            "function_call": ({"arguments": ""}, "function_call_arguments", item.get("arguments")),
        }[item["type"]]
        events.append({"type": "response.output_item.added", **location, "item": item | empty})
        events += [
            {"type": f"response.{name}.delta", **location, "delta": d}
            for d in split_in_half(full_text)
        ]
        events.append({"type": "response.output_item.done", **location, "item": item})
    return body, [*events, {"type": "response.completed", "response": body}]


SAMPLES = {
    "chat": build_chat_sample(),
    "responses": build_responses_sample(),
    "anthropic": build_anthropic_sample(),
    "dashscope": build_dashscope_sample(),
}
"""The non-streamed body and the stream events of each protocol."""
