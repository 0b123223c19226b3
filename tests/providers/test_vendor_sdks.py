"""Given the same response, Ferrule and each vendor's SDK send the same second request."""

import json

import pytest
from support.server import Server, create_stream_reply
from support.wire import SAMPLES, build_history, create_protocol_backend, get_response, get_weather

from ferrule.messages import Message
from ferrule.providers.backend import ModelRequest

KEY = "sk-test-0123456789"
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "天气？"}
FUNCTION = get_weather.schema["function"]


def build_chat_results(calls):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in calls]


def summarize_chat_message(message, tokens):
    functions = [(call["id"], call["function"]) for call in message["tool_calls"]]
    calls = [(id, f["name"], json.loads(f["arguments"])) for id, f in functions]
    return message["content"], calls, tokens


def run_chat_sdk(server, streamed):
    from openai import OpenAI

    options = {"model": "test", "tools": [get_weather.schema], "max_tokens": 99}
    with OpenAI(base_url=server.url, api_key=KEY) as client:
        chat = client.chat.completions
        if streamed:
            options["stream_options"] = {"include_usage": True}
            with chat.stream(messages=[SYSTEM, USER], **options) as stream:
                response = stream.get_final_completion()
        else:
            response = chat.create(messages=[SYSTEM, USER], **options)
        message = response.choices[0].message.model_dump(exclude_none=True)
        for call in message["tool_calls"]:
            call.pop("index", None)
        history = [SYSTEM, USER, message, *build_chat_results(message["tool_calls"])]
        chat.create(messages=history, stream=streamed, **options)
    return summarize_chat_message(message, response.usage.total_tokens)


def run_responses_sdk(server, streamed):
    from openai import OpenAI

    tools = [{"type": "function", "strict": False, **FUNCTION}]
    options = {"model": "test", "tools": tools, "max_output_tokens": 99, "store": False}
    options["instructions"] = SYSTEM["content"]
    with OpenAI(base_url=server.url, api_key=KEY) as client:
        response = client.responses.create(input=[USER], stream=streamed, **options)
        response = list(response)[-1].response if streamed else response
        calls = [item for item in response.output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "Sunny"} for c in calls
        ]
        client.responses.create(
            input=[USER, *response.output, *results], stream=streamed, **options
        )
    calls = [(call.call_id, call.name, json.loads(call.arguments)) for call in calls]
    return response.output_text, calls, response.usage.total_tokens


def run_anthropic_sdk(server, streamed):
    from anthropic import Anthropic

    cached = {"cache_control": {"type": "ephemeral"}}
    tool = {"name": "get_weather", "description": get_weather.description}
    options = {"model": "test", "max_tokens": 99, **cached}
    options["tools"] = [tool | {"input_schema": get_weather.parameters}]
    options["system"] = [{"type": "text", "text": SYSTEM["content"], **cached}]
    user = {"role": "user", "content": [{"type": "text", "text": USER["content"]}]}
    with Anthropic(base_url=server.origin, api_key=KEY) as client:
        if streamed:
            with client.messages.stream(messages=[user], **options) as stream:
                response = stream.get_final_message()
        else:
            response = client.messages.create(messages=[user], **options)
        calls = [(b.id, b.name, b.input) for b in response.content if b.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c[0], "content": "Sunny"} for c in calls]
        turns = [
            {"role": "assistant", "content": response.content},
            {"role": "user", "content": results},
        ]
        client.messages.create(messages=[user, *turns], stream=streamed, **options)
    usage = response.usage
    tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    return response.content[1].text, calls, tokens


def run_dashscope_sdk(server, streamed):
    from dashscope import Generation

    options = {"model": "test", "tools": [get_weather.schema], "max_tokens": 99, "api_key": KEY}
    options |= {"result_format": "message", "parallel_tool_calls": True, "base_address": server.url}
    if streamed:
        # With incremental_output=False, this SDK requests deltas and joins them itself.
        options |= {"stream": True, "incremental_output": False}

    def send_request(messages):
        response = Generation.call(messages=messages, **options)
        return list(response)[-1] if streamed else response

    response = send_request([SYSTEM, USER])
    message = dict(response.output.choices[0].message)
    for call in message["tool_calls"]:
        call.pop("index", None)
    send_request([SYSTEM, USER, message, *build_chat_results(message["tool_calls"])])
    return summarize_chat_message(
        message, response.usage.input_tokens + response.usage.output_tokens
    )


def normalize_body(value):
    """Remove insignificant differences: whitespace in arguments, and `stream: false`."""
    if isinstance(value, list):
        return [normalize_body(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: json.loads(item) if name == "arguments" else normalize_body(item)
        for name, item in value.items()
        if (name, item) != ("stream", False)
    }


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", SAMPLES)
def test_request_and_response_match_the_vendor_sdk(protocol, streamed):
    body, events = SAMPLES[protocol]
    with Server(create_stream_reply(*events) if streamed else body) as server:
        sdk_summary = globals()[f"run_{protocol}_sdk"](server, streamed)
        sdk_request = server.requests[-1]

        backend = create_protocol_backend(protocol, server, params={"max_tokens": 99})
        history = [Message(**SYSTEM), Message(**USER)]
        response = get_response(backend, ModelRequest(history, [get_weather], stream=streamed))
        history += build_history(response)
        get_response(backend, ModelRequest(history, [get_weather], stream=streamed))
        own_request = server.requests[-1]

    calls = [(call.id, call.name, call.args) for call in history[2].tool_calls]
    assert (response.content, calls, response.usage.total_tokens) == sdk_summary
    assert (own_request.path, normalize_body(own_request.json)) == (
        sdk_request.path,
        normalize_body(sdk_request.json),
    )
    assert own_request.headers["X-DashScope-SSE"] == sdk_request.headers["X-DashScope-SSE"]
    key = own_request.headers["Authorization"] or f"Bearer {own_request.headers['X-Api-Key']}"
    assert key == sdk_request.headers["Authorization"]
