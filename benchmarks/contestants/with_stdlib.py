"""The floor: a loop on the standard library, with no timeouts, retries or error handling."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit
lazy import asyncio

from contestants.manual_loop import ManualLoop, Response


def add_message(response, message):
    if message.get("content"):
        response.texts.append(message["content"])
    for call in message.get("tool_calls", ()):
        function = call["function"]
        response.add_call_fragment(call.get("id"), function.get("name"), function["arguments"])


def add_stream_line(response, line):
    if line.startswith(b"data: {") and (choices := json.loads(line[6:])["choices"]):
        add_message(response, choices[0]["delta"])


class Runner(ManualLoop):
    def __init__(self, url, functions, read_only=False):
        super().__init__(url, functions, read_only)
        parts = urlsplit(url)
        self.address, self.path = (parts.hostname, parts.port), f"{parts.path}/chat/completions"
        self.connection = HTTPConnection(*self.address)
        self.idle_streams = []

    def encode_body(self, messages, stream):
        body = {"model": "test", "messages": messages, "tools": self.tools, "stream": stream}
        return json.dumps(body).encode()

    def complete(self, messages, stream):
        headers = {"content-type": "application/json"}
        self.connection.request("POST", self.path, self.encode_body(messages, stream), headers)
        body, response = self.connection.getresponse(), Response()
        if stream:
            for line in body:
                add_stream_line(response, line)
        else:
            add_message(response, json.load(body)["choices"][0]["message"])
        return response

    async def acomplete(self, messages, stream):
        streams = self.idle_streams
        reader, writer = streams.pop() if streams else await asyncio.open_connection(*self.address)
        body, response = self.encode_body(messages, stream), Response()
        head = f"POST {self.path} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        response_head = await reader.readuntil(b"\r\n\r\n")
        if stream:  # The benchmark server sends one event per HTTP chunk.
            while size := int(await reader.readline(), 16):
                add_stream_line(response, await reader.readexactly(size + 2))
            await reader.readline()
        else:
            size = int(response_head.partition(b"Content-Length:")[2].split()[0])
            data = json.loads(await reader.readexactly(size))
            add_message(response, data["choices"][0]["message"])
        streams.append((reader, writer))
        return response
