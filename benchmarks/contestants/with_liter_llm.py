"""A hand-written loop on liter-llm. It has only an async API, so sync runs use an event loop."""

import asyncio
import json

import liter_llm
from contestants.manual_loop import ManualLoop, Response


class Runner(ManualLoop):
    def __init__(self, url, functions, read_only=False):
        super().__init__(url, functions, read_only)
        self.client = liter_llm.create_client("none", base_url=url)
        self.async_runner = asyncio.Runner()

    def complete(self, messages, stream):
        return self.async_runner.get_loop().run_until_complete(self.acomplete(messages, stream))

    async def acomplete(self, messages, stream):
        fields = {"model": "test", "messages": messages, "tools": self.tools}
        request, response = (
            liter_llm.ChatCompletionRequest.from_json(json.dumps(fields)),
            Response(),
        )
        if stream:
            async for chunk in liter_llm.chat_stream(self.client, request):
                if choices := chunk.choices:
                    response.add_delta(choices[0].delta)
        else:
            response.add_delta((await liter_llm.chat(self.client, request)).choices[0].message)
        return response
