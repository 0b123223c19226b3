"""The interface between the completion layer and a model, and its request and response types.

A backend reports what the model generated without interpreting it. A dialect parses tool names,
arguments and markup, and the completion layer retries.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import Any, Literal

from msgspec import Struct

from ferrule.errors import ModelError
from ferrule.events import Reasoning, Text
from ferrule.media import File, Image
from ferrule.messages import Message, Usage
from ferrule.tools import AnyTool

MAX_REPLY_BYTES = 64 * 1024 * 1024
MAX_CALLS_PER_REPLY = 256
MAX_NESTING = 64


class ModelRequest(Struct):
    """The input of one model turn. Each call in `messages` is followed by its result."""

    messages: list[Message]
    tools: Sequence[AnyTool] = ()
    """The same object from step to step, until the set of tools changes."""
    tool_choice: Literal["auto", "none", "required"] | AnyTool = "auto"
    parallel_calls: bool = True
    stream: bool = False
    stop: tuple[str, ...] = ()
    json_mode: bool = False
    """Whether to request one JSON object, if the provider supports that."""
    cache: dict[Any, Any] = {}
    """Per-run cache, so that each message is converted once. Several backends may share it."""
    response_schema: dict[str, Any] | None = None
    """A JSON Schema to which the server constrains the response text."""
    hosted_tools: Sequence[dict[str, Any]] = ()
    """Tools that the provider executes, in the provider's own format."""
    params: dict[str, Any] = {}
    """Sampling parameters under `Model`'s names. They override the model's own."""
    extra_body: dict[str, Any] = {}
    """Body fields in the backend's own protocol. They override the model's own."""
    stream_arguments: bool = False
    """Whether a stream also yields `ArgumentsDelta` chunks."""
    headers: dict[str, str] = {}
    """List-valued HTTP headers, in lowercase. They extend the model's own."""
    stream_blocks: bool = False
    """Whether a stream also yields `CompletedBlock` chunks."""


class ContentPart(Struct):
    """A part of a message that arrived in `protocol`. `Message.extra["parts"]` lists them.

    An encoder for the same protocol sends `original`. Any other encodes `value`, in this order.
    """

    protocol: str
    original: dict[str, Any]
    value: str | Image | File | None
    """None if no other protocol has such a part."""


class ArgumentsDelta(Struct):
    """The next fragment of the argument JSON of the call at `index` in the response."""

    index: int
    name: str
    text: str


class CompletedBlock(Struct):
    """A hosted tool's block, or one of Anthropic's text blocks, at its position in the stream."""

    fields: dict[str, Any]


class RawToolCall(Struct):
    """A tool call as the server sent it."""

    name: str
    arguments: Any
    """JSON text, possibly invalid; None; or an object, whose non-integer numbers are `Decimal`."""
    id: str = ""
    extra: dict[str, Any] | None = None


class RawResponse(Struct):
    """A complete response."""

    content: str = ""
    calls: list[RawToolCall] = []
    reasoning: str = ""
    finish: Literal["stop", "length"] = "stop"
    usage: Usage = Usage()
    extra: dict[str, Any] | None = None
    notes: list[str] = []
    """Descriptions of the repairs that the backend made, for the trace."""
    rejected: str = ""
    """The server's message, if it rejected the model's call. `content` may hold that call."""
    announced_call: bool = False
    """Whether the finish reason announced a tool call, but `calls` is empty."""
    used_hosted_tool: bool = False
    """Whether `extra` holds the output of a hosted tool, so that empty `content` is valid."""
    cache_write_tokens: int = 0
    """The input tokens in `usage` that the server wrote to its prompt cache."""


ResponseChunk = Text | Reasoning | ArgumentsDelta | CompletedBlock | RawToolCall | RawResponse


class QuirkEnabledError(ModelError):
    """The server rejected the request, and the backend enabled a quirk. Send it again."""


class Backend(ABC):
    """A connection to a model. One backend serves many threads and tasks concurrently."""

    name: str
    """`provider:model`, for traces. Never contains a key or a URL."""
    context_window: int | None = None
    max_tools: int | None = None
    supports_tools = True
    """False once the server has rejected native tools: `auto` then selects `text_dialect`."""
    text_dialect = "react"
    protocol = ""
    """The name of the wire protocol, if the backend has one."""
    secrets: tuple[str, ...] = ()
    """The credentials that this backend sends, without placeholders."""

    @property
    def quirks(self) -> frozenset[str]:
        """The names of the server's protocol deviations that requests currently allow for."""
        return frozenset() if self.supports_tools else frozenset({"no_native_tools"})

    @property
    def active_protocol(self) -> str:
        """The protocol of the next request. A quirk may replace `protocol`."""
        return self.protocol

    @abstractmethod
    def stream(self, request: ModelRequest) -> Generator[list[ResponseChunk]]:
        """Send `request` once, and yield the chunks of the response in batches.

        A streamed response yields `Text` and `Reasoning` as they arrive, and a `RawToolCall` for
        each call, in order, once its arguments are complete. The last chunk of any response, and
        the only one of a non-streamed response, is the `RawResponse`. The connection is released
        before that chunk. A failure or a truncated stream raises `ModelError`. Closing the
        generator early releases its resources.
        """

    @abstractmethod
    def astream(self, request: ModelRequest) -> AsyncGenerator[list[ResponseChunk]]:
        """The asynchronous form of `stream`."""

    def settings(self) -> object:
        """Return the settings other than `name` that affect responses. They exclude the key."""
        return None

    def redact(self, text: str) -> str:
        """Return `text` without this backend's key."""
        return text


class MessageConverter[T]:
    """Converts a growing list of messages, each one once. Keep it in `ModelRequest.cache`.

    A message is converted again if an unequal one replaces it. The messages of a request are
    never modified in place: hooks and observers receive copies.
    """

    def __init__(self, convert: Callable[[Message], T]) -> None:
        self._convert = convert
        self._messages: list[Message] = []
        self._results: list[T] = []

    def __call__(self, messages: list[Message]) -> list[T]:
        """Return one result per message. The list is reused, so copy it before modifying it."""
        known, results = self._messages, self._results
        if messages[: len(known)] != known:
            del known[len(messages) :], results[len(messages) :]
            for index, message in enumerate(messages[: len(known)]):
                if message != known[index]:
                    results[index], known[index] = self._convert(message), message
        for message in messages[len(known) :]:
            results.append(self._convert(message))
            known.append(message)
        return results
