"""A hand-written loop on the OpenAI SDK."""

from functools import cached_property

from contestants.manual_loop import ManualLoop, Response
from openai import AsyncOpenAI, OpenAI


class Runner(ManualLoop):
    @cached_property
    def client(self):
        return OpenAI(base_url=self.url, api_key="none").chat.completions

    @cached_property
    def async_client(self):
        return AsyncOpenAI(base_url=self.url, api_key="none").chat.completions

    def complete(self, messages, stream):
        response = Response()
        body = self.client.create(model="test", messages=messages, tools=self.tools, stream=stream)
        if stream:
            for chunk in body:
                if chunk.choices:
                    response.add_delta(chunk.choices[0].delta)
        else:
            response.add_delta(body.choices[0].message)
        return response

    async def acomplete(self, messages, stream):
        response = Response()
        body = await self.async_client.create(
            model="test", messages=messages, tools=self.tools, stream=stream
        )
        if stream:
            async for chunk in body:
                if chunk.choices:
                    response.add_delta(chunk.choices[0].delta)
        else:
            response.add_delta(body.choices[0].message)
        return response
