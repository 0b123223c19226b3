"""Test an agent with no model: script the responses, then inspect the requests."""

import json
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from threading import Event
from typing import Any
lazy import asyncio

from msgspec import Struct

from ferrule.errors import FerruleError
from ferrule.events import Text
from ferrule.messages import ToolCall, Usage, estimate_tokens
from ferrule.model import Model
from ferrule.providers.backend import (
    ArgumentsDelta,
    Backend,
    ModelRequest,
    RawResponse,
    RawToolCall,
    ResponseChunk,
)

__all__ = ["ScriptError", "ScriptedModel", "call", "wait_for"]

_DELTA_CHARS = 8


class ScriptError(FerruleError, AssertionError):
    """The run deviated from the script."""


class _EventWait(Struct):
    event: Event
    timeout: float

    def __call__(self) -> None:
        if not self.event.wait(self.timeout):
            raise ScriptError(f"wait_for timed out after {self.timeout:g} seconds.")


def call(name: str, /, **args: Any) -> ToolCall:
    """Script a call to the tool `name`."""
    return ToolCall(name, args)


def wait_for(event: Event, timeout: float = 5) -> _EventWait:
    """Script a pause within a reply, until `event` is set."""
    return _EventWait(event, timeout)


class ScriptedModel(Model):
    """Returns `replies` in order, one for each request, and records the requests.

    A reply is text, a `call(...)`, an exception to raise, or a list of those and
    `wait_for(...)`. It may also be a function that takes the request and returns a reply.
    Keywords are `Model`'s, such as `dialect`.
    """

    def __init__(self, *replies: Any, **options: Any) -> None:
        self._script = _ScriptedBackend(replies)
        super().__init__(self._script, **options)

    @property
    def requests(self) -> list[ModelRequest]:
        """The requests so far: each has `messages`, `tools` and `tool_choice`."""
        return self._script.requests

    def assert_finished(self) -> None:
        """Raise if some replies were never requested."""
        if unused := self._script.replies:
            raise ScriptError(
                f"{len(unused)} scripted replies were not used, starting with {unused[0]!r}."
            )


class _ScriptedBackend(Backend):
    name = "scripted"

    def __init__(self, replies: tuple[Any, ...]) -> None:
        self.replies = deque(replies)
        self.requests: list[ModelRequest] = []

    def stream(self, request: ModelRequest) -> Generator[list[ResponseChunk]]:
        for step in self._generate_chunks(request):
            if isinstance(step, _EventWait):
                step()
            else:
                yield [step]

    async def astream(self, request: ModelRequest) -> AsyncGenerator[list[ResponseChunk]]:
        for step in self._generate_chunks(request):
            if isinstance(step, _EventWait):
                await asyncio.to_thread(step)
            else:
                yield [step]

    def _generate_chunks(self, request: ModelRequest) -> Generator[ResponseChunk | _EventWait]:
        parts = self._pop_reply(request)
        reply = RawResponse()
        for part in parts if isinstance(parts, list | tuple) else [parts]:
            chunk: ResponseChunk
            match part:
                case str():
                    reply.content += part
                    chunk = Text(part)
                case ToolCall(name=name, args=args) | {"name": name, "args": args}:
                    id = part.id if isinstance(part, ToolCall) else ""
                    chunk = RawToolCall(name, json.dumps(args, ensure_ascii=False), id)
                    if request.stream and request.stream_arguments:
                        for start in range(0, len(chunk.arguments), _DELTA_CHARS):
                            text = chunk.arguments[start : start + _DELTA_CHARS]
                            yield ArgumentsDelta(len(reply.calls), name, text)
                    reply.calls.append(chunk)
                case _EventWait() | RawResponse():
                    yield part
                    continue
                case BaseException():
                    raise part
                case _:
                    raise ScriptError(f"Cannot script {part!r}. Use text, call() or wait_for().")
            if request.stream:
                yield chunk
        input_tokens = sum(estimate_tokens(message.content) for message in request.messages)
        reply.usage = Usage(input_tokens, estimate_tokens(reply.content) + 10 * len(reply.calls))
        yield reply

    def _pop_reply(self, request: ModelRequest) -> Any:
        self.requests.append(request)
        try:
            reply: Callable[[ModelRequest], Any] | Any = self.replies.popleft()
        except IndexError:
            raise ScriptError(
                f"request {len(self.requests)} has no scripted reply. It ends with: "
                f"{request.messages[-1].content:.300}"
            ) from None
        return reply(request) if callable(reply) and not isinstance(reply, _EventWait) else reply
