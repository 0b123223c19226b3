"""The tool loop that all client libraries share. It validates nothing."""

import json
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

JSON_TYPES = {int: "integer", float: "number", bool: "boolean", list[str]: "array"}


def build_schema(function):
    """Stand in for a schema that was typed out."""
    summary, _, _, *lines = function.__doc__.strip().splitlines()
    annotations = function.__annotations__
    properties = {
        name: {"type": JSON_TYPES.get(annotations[name], "string"), "description": text}
        for name, text in (line.strip().split(": ") for line in lines)
    }
    parameters = {"type": "object", "properties": properties}
    return {"name": function.__name__, "description": summary, "parameters": parameters}


class Response:
    """Accumulates text, and each tool call as its id, name and argument fragments."""

    def __init__(self):
        self.texts, self.calls = [], []

    def add_call_fragment(self, call_id, name, arguments):
        if call_id:
            self.calls.append((call_id, name, []))
        self.calls[-1][2].append(arguments or "")

    def add_delta(self, delta):
        """Add a message or delta object that has the Chat Completions attributes."""
        if content := delta.content:
            self.texts.append(str(content))
        for call in delta.tool_calls or ():
            function = call.function
            self.add_call_fragment(call.id, function.name, function.arguments)


class ManualLoop:
    """A subclass implements `complete` and `acomplete`, which return a `Response`."""

    def __init__(self, url, functions, read_only=False):
        self.url = url
        self.functions = {function.__name__: function for function in functions}
        self.schemas = [*map(build_schema, functions)]
        self.tools = [{"type": "function", "function": schema} for schema in self.schemas]
        self.map = ThreadPoolExecutor().map if read_only else map

    def build_user_message(self, prompt):
        return {"role": "user", "content": prompt}

    def build_step_messages(self, calls, results):
        tool_calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": "".join(parts)}}
            for id, name, parts in calls
        ]
        yield {"role": "assistant", "tool_calls": tool_calls}
        for call, result in zip(calls, results, strict=True):
            yield {"role": "tool", "tool_call_id": call[0], "content": result}

    def parse_arguments(self, parts):
        return json.loads("".join(parts))

    def call_tool(self, call):
        _, name, parts = call
        return self.functions[name](**self.parse_arguments(parts))

    def run(self, prompt, stream=False):
        messages = [self.build_user_message(prompt)]
        while (response := self.complete(messages, stream)).calls:
            results = self.map(self.call_tool, response.calls)
            messages += self.build_step_messages(response.calls, results)
        return "".join(response.texts)

    async def arun(self, prompt, stream=False):
        messages = [self.build_user_message(prompt)]
        while (response := await self.acomplete(messages, stream)).calls:
            results = [*map(self.call_tool, response.calls)]
            if not isinstance(results[0], str):
                results = await asyncio.gather(*results) if results[1:] else [await results[0]]
            messages += self.build_step_messages(response.calls, results)
        return "".join(response.texts)

    def stream(self, prompt):
        return self.run(prompt, stream=True)

    async def astream(self, prompt):
        return await self.arun(prompt, stream=True)
