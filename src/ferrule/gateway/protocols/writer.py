"""The interface of a protocol's response writer."""

import time
from abc import ABC, abstractmethod
from secrets import token_hex
from typing import Any

from msgspec import Struct

from ferrule.events import Reasoning, Text
from ferrule.gateway.client_request import ClientRequest, Fields
from ferrule.gateway.error_mapping import ErrorReply
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import CompletedBlock
from ferrule.providers.json_codec import encode_json

type Delta = Text | Reasoning | CompletedBlock

_OPENAI_ERROR_TYPES = frozendict(
    {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
)


class Reply(Struct):
    message: Message
    token: str
    """The turn's state, which the client is to send back, or "" if it has none."""
    refusal: str = ""
    """The provider's explanation, if it blocked the response."""
    has_rejected_call: bool = False
    """Whether `token` holds state that the upstream's own signature cannot replace."""
    streamed_block_count: int = 0
    """The number of hosted tool blocks that `write_native_block` has received."""
    cache_write_tokens: int = 0


class ResponseWriter(ABC):
    """Builds one response. The `write_` methods buffer the events of a stream."""

    def __init__(self, request: ClientRequest) -> None:
        self.request = request
        self.id, self.created_at = token_hex(12), int(time.time())
        self.has_started = False
        self.output: list[bytes] = []

    @abstractmethod
    def build_body(self, reply: Reply) -> Fields:
        """Return the body of a non-streamed response."""

    @abstractmethod
    def write_start(self) -> None: ...

    @abstractmethod
    def write_text(self, text: str) -> None: ...

    @abstractmethod
    def write_reasoning(self, text: str) -> None: ...

    @abstractmethod
    def write_end(self, reply: Reply) -> None:
        """Write the state, the calls and the usage. The text has been written."""

    def write_native_block(self, block: Fields) -> None:  # noqa: B027
        """Write a complete block from an upstream of the same protocol. Chat has no blocks."""

    def write_error(self, error: ErrorReply) -> None:
        self.write_event(self.build_error(error))

    def write_keepalive(self) -> None:
        self.output.append(b": keepalive\n\n")

    @staticmethod
    def build_error(error: ErrorReply) -> Fields:
        default_type = "invalid_request_error" if error.status < 500 else "server_error"
        error_type = _OPENAI_ERROR_TYPES.get(error.status, default_type)
        fields = {"message": error.message, "type": error_type, "param": None, "code": error.code}
        return {"error": fields}

    def write_event(self, event: Fields) -> None:
        if "type" in event:
            self.output.append(b"event: %b\n" % event["type"].encode())
        self.output.append(b"data: %b\n\n" % encode_json(event))

    def take_output(self) -> bytes:
        data = b"".join(self.output)
        self.output.clear()
        return data

    def get_native_extra(self, owner: Message | ToolCall) -> dict[str, Any]:
        """Return the upstream's data for `owner`, if the upstream has the client's protocol."""
        extra: dict[str, Any] = (owner.extra or {}).get(self.request.protocol, {})
        return extra


def format_arguments(call: ToolCall) -> str:
    return encode_json(call.args).decode()
