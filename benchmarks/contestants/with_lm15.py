"""A hand-written loop on lm15."""

from functools import cached_property

import lm15
from contestants.manual_loop import ManualLoop, Response
lazy from lm15.transports import StdlibAsyncTransport


def convert_response(body):
    response = Response()
    response.calls = [(call.id, call.name, call.input) for call in body.tool_calls]
    response.texts = [] if response.calls else [body.text]
    return response


def add_event(response, event):
    if isinstance(event, lm15.StreamDeltaEvent):
        delta = event.delta
        if isinstance(delta, lm15.TextDelta):
            response.texts.append(delta.text)
        elif isinstance(delta, lm15.ToolCallDelta):
            response.add_call_fragment(delta.id, delta.name, delta.input)


class Runner(ManualLoop):
    def __init__(self, url, functions, read_only=False):
        super().__init__(url, functions, read_only)
        self.tools = tuple(lm15.FunctionTool(**schema) for schema in self.schemas)

    @cached_property
    def client(self):
        return lm15.OpenAIChatLM(api_key="none", base_url=self.url)

    @cached_property
    def async_client(self):
        transport = StdlibAsyncTransport(max_connections=1000)
        return lm15.AsyncOpenAIChatLM(api_key="none", base_url=self.url, transport=transport)

    def build_user_message(self, prompt):
        return lm15.Message.user(prompt)

    def build_step_messages(self, calls, results):
        parts = [
            lm15.ToolCallPart(id, name, self.parse_arguments(data)) for id, name, data in calls
        ]
        yield lm15.Message.assistant(parts)
        yield lm15.Message.tool({c[0]: result for c, result in zip(calls, results, strict=True)})

    def parse_arguments(self, parts):
        return parts if isinstance(parts, dict) else super().parse_arguments(parts)

    def build_request(self, messages):
        return lm15.Request(model="test", messages=tuple(messages), tools=self.tools)

    def complete(self, messages, stream):
        if not stream:
            return convert_response(self.client.complete(self.build_request(messages)))
        response = Response()
        for event in self.client.stream(self.build_request(messages)):
            add_event(response, event)
        return response

    async def acomplete(self, messages, stream):
        if not stream:
            return convert_response(await self.async_client.complete(self.build_request(messages)))
        response = Response()
        async for event in self.async_client.stream(self.build_request(messages)):
            add_event(response, event)
        return response
