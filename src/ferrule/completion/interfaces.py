"""The inputs and outputs of a completion, and the I/O that it needs from its caller."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct, field

from ferrule.completion.availability import Availability
from ferrule.dialects import Dialect, ParsedResponse
from ferrule.events import Event
from ferrule.messages import Message
from ferrule.providers.backend import Backend, ModelRequest, RawResponse, RawToolCall, ResponseChunk
from ferrule.redaction import Redactor
from ferrule.tools import AnyTool, Toolset

DIALECT_NAMES = ("auto", "native", "react", "json", "constrained")


class ModelConfig(Struct, frozen=True):
    """A backend, with the settings for requests to it."""

    backend: Backend
    dialect: str = "auto"
    max_retries: int = 2
    context_window: int | None = None
    fallbacks: tuple[ModelConfig, ...] = ()
    availability: Availability = field(default_factory=Availability)


class Relay(Protocol):
    """A caller that passes the response on to a client, such as the gateway."""

    def adapt_request(
        self, request: ModelRequest, backend: Backend, dialect: Dialect
    ) -> tuple[ModelRequest, ModelRequest]:
        """Return the request to send to `backend`, and the one to parse the response against."""

    def accepts_empty_response(self, raw: RawResponse, parsed: ParsedResponse) -> bool:
        """Return whether a response with no text and no call is a result instead of an error."""


class CompletionRequest(Struct):
    model: ModelConfig
    request: ModelRequest
    tools: Toolset
    """Every tool that the response may call. With tool search, `request` offers a subset."""
    on_tool_call: Callable[[int, RawToolCall], None] | None = None
    """Receives each streamed call and its index as soon as its arguments are complete."""
    output_tool: AnyTool | None = None
    """The tool whose arguments are published as `PartialOutput` events."""
    publishes_chunks: bool = True
    relay: Relay | None = None
    redactor: Redactor | None = None
    """Removes secrets from the published chunks."""


class CompletionResult(Struct, omit_defaults=True):
    """A parsed response. Its field names are stored in Temporal histories."""

    message: Message
    feedback: str = ""
    """The error text for the model, if the response contains a failed attempt at a call."""
    model: str = ""
    """The name of the model that responded."""


class ModelIO(Protocol):
    """Sync or async access to backends. It has one response open at a time."""

    async def send_request(self, backend: Backend, request: ModelRequest) -> None:
        """Start `request`, and close the previous response."""

    async def receive_chunks(self) -> list[ResponseChunk]: ...

    async def sleep(self, seconds: float) -> None: ...


class EventSink(Protocol):
    has_listeners: bool
    """False if nothing receives chunks, so that they need not be filtered."""

    async def emit(self, event: Event) -> None: ...

    async def publish_chunks(self, events: list[Event]) -> None:
        """Publish text, reasoning and partial output, which are not stored."""
