"""A gateway on a loopback port, and a minimal client on each official SDK."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai
import uvicorn
from openai.lib.streaming.chat import ChatCompletionStreamState
from support.server import Reply, create_stream_reply
from support.wire import PROVIDER_BY_PROTOCOL, SAMPLES

from ferrule import Model

UPSTREAM_KEY, CLIENT_KEY = "sk-upstream-0123456789", "sk-client-9876543210"
PATHS = {"chat": "/v1/chat/completions", "anthropic": "/v1/messages", "responses": "/v1/responses"}
SDK_ERRORS = (openai.APIError, anthropic.APIError)


class GatewayServer:
    """Serves whichever ASGI app is in `app`, so that many tests share one server."""

    def __init__(self, port):
        self.app = None
        self.origin = f"http://127.0.0.1:{port}"
        options = {"api_key": CLIENT_KEY, "max_retries": 0}
        self.openai = openai.OpenAI(base_url=f"{self.origin}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.origin, **options)

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


@contextmanager
def start_gateway_server():
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        gateway = GatewayServer(listener.getsockname()[1])
        config = uvicorn.Config(
            gateway, lifespan="off", log_config=None, ws="none", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
        thread.start()
        with gateway.openai, gateway.anthropic:
            yield gateway
        server.should_exit = True
        thread.join()


def create_model(upstream, protocol="chat", name="test", **options):
    return Model(
        f"{PROVIDER_BY_PROTOCOL[protocol]}:{name}",
        base_url=upstream.url,
        api_key=UPSTREAM_KEY,
        protocol=protocol,
        **options,
    )


def reply_with_sample(protocol):
    """Return an upstream reply with signed reasoning, text and two calls."""
    body, events = SAMPLES[protocol]
    return lambda request: (
        create_stream_reply(*events) if is_stream_request(request) else Reply(body)
    )


def is_stream_request(request):
    return request.json.get("stream") or request.headers.get("x-dashscope-sse")


@dataclass
class Turn:
    text: str
    calls: list
    """The id, name and arguments of each call."""
    stop_reason: str
    reasoning: str
    usage: tuple
    response: Any


@dataclass
class Client:
    """Repairs and validates nothing. With `keeps_state`, it sends each response back whole."""

    gateway: GatewayServer
    stream: bool = False
    tools: list = field(default_factory=list)
    keeps_state: bool = True
    history: list = field(default_factory=list)

    def ask(self, content, **options):
        self.history.append({"role": "user", "content": content})
        return self.request_turn(**options)

    def run_loop(self, question, execute_call, max_turns=5):
        turn = self.ask(question)
        for _ in range(max_turns):
            if not turn.calls:
                return turn.text
            self.add_results([(id, execute_call(name, args)) for id, name, args in turn.calls])
            turn = self.request_turn()
        return None

    def list_functions(self):
        return [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in self.tools
        ]


class ChatClient(Client):
    def list_tools(self):
        return [{"type": "function", "function": each} for each in self.list_functions()]

    def request_turn(self, **options):
        tools = self.list_tools()
        options = {"model": "any", "messages": self.history, "tools": tools} | options
        completions = self.gateway.openai.chat.completions
        if self.stream:
            state = ChatCompletionStreamState()
            usage_option = {"include_usage": True}
            for chunk in completions.create(stream=True, stream_options=usage_option, **options):
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        else:
            response = completions.create(**options)
        choice = response.choices[0]
        message, calls = choice.message.to_dict(), choice.message.tool_calls or []
        reasoning = message.get("reasoning_content", "")
        if not self.keeps_state:
            message = {"role": "assistant", "content": message.get("content")}
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.to_dict()}
                for call in calls
            ]
        self.history.append(message)
        return Turn(
            choice.message.content or "",
            [(call.id, call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason,
            reasoning,
            (response.usage.prompt_tokens, response.usage.completion_tokens),
            response,
        )

    def add_results(self, results):
        self.history += [{"role": "tool", "tool_call_id": i, "content": t} for i, t in results]


class MessagesClient(Client):
    def list_tools(self):
        return [{"input_schema": each.pop("parameters"), **each} for each in self.list_functions()]

    def request_turn(self, **options):
        tools = self.list_tools()
        defaults = {"model": "any", "max_tokens": 999, "messages": self.history, "tools": tools}
        if self.stream:
            with self.gateway.anthropic.messages.stream(**defaults | options) as stream:
                response = stream.get_final_message()
        else:
            response = self.gateway.anthropic.messages.create(**defaults | options)
        blocks, usage = response.content, response.usage
        kept = [b for b in blocks if self.keeps_state or b.type in ("text", "tool_use")]
        self.history.append({"role": "assistant", "content": kept})
        return Turn(
            "".join(block.text for block in blocks if block.type == "text"),
            [(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"],
            response.stop_reason,
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens),
            response,
        )

    def add_results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in results]
        self.history.append({"role": "user", "content": blocks})


class ResponsesClient(Client):
    def list_tools(self):
        return [{"type": "function", **each} for each in self.list_functions()]

    def request_turn(self, **options):
        tools = self.list_tools()
        options = {"model": "any", "input": self.history, "tools": tools} | options
        if self.stream:
            with self.gateway.openai.responses.stream(**options) as stream:
                events = list(stream)
            response = events[-1].response
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == response.output_text
            assert [event.sequence_number for event in events] == list(range(len(events)))
        else:
            response = self.gateway.openai.responses.create(**options)
        items = response.output
        self.history += [i for i in items if self.keeps_state or i.type != "reasoning"]
        calls = [item for item in items if item.type == "function_call"]
        return Turn(
            response.output_text,
            [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            response.incomplete_details.reason if response.incomplete_details else response.status,
            "".join(p.text for item in items if item.type == "reasoning" for p in item.summary),
            (response.usage.input_tokens, response.usage.output_tokens),
            response,
        )

    def add_results(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": i, "output": t} for i, t in results
        ]


CLIENT_TYPES = {"chat": ChatClient, "anthropic": MessagesClient, "responses": ResponsesClient}
