"""The provider-independent form of a conversation. Field names are stored in journals."""

from typing import Any, Literal
lazy from decimal import Decimal

from msgspec.structs import replace

from ferrule.data_struct import DataStruct
from ferrule.media import File, Image
from ferrule.serialization import render_result
lazy from ferrule.pricing import calculate_cost


class Usage(DataStruct, frozen=True, omit_defaults=True):  # type: ignore[misc]
    """Token counts. Input includes cached tokens, and output includes reasoning tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    requests: tuple[tuple[str, int, int, int, int], ...] = ()
    """The arguments of `calculate_cost` for each request. Prices depend on size and time."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> Decimal | None:
        """The price in US dollars, or None if that of any request is unknown."""
        if (
            not self.requests
            or sum(each[1] + each[2] for each in self.requests) != self.total_tokens
        ):
            return None
        total = Decimal(0)
        for request in self.requests:
            cost = calculate_cost(*request) if request[1] else None
            if cost is None:
                return None
            total += cost
        return total

    def attribute_to(self, model: str, timestamp: float) -> Usage:
        """Return the usage of one request, with what `cost` needs to price it."""
        counts = self._get_counts()
        return Usage(*counts, ((model, *counts[:3], int(timestamp)),))

    def keys(self) -> tuple[str, ...]:
        return (*self.__struct_fields__[:4], "total_tokens", "cost")

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.requests + other.requests,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and self._get_counts() == other._get_counts()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._get_counts())

    def __repr__(self) -> str:
        fields = zip(self.__struct_fields__, self._get_counts(), strict=False)
        return f"Usage({', '.join(f'{name}={count}' for name, count in fields)})"

    def _get_counts(self) -> tuple[int, int, int, int]:
        return self.input_tokens, self.output_tokens, self.cached_tokens, self.reasoning_tokens


class ToolCall(DataStruct, omit_defaults=True):
    """A model's request to run a tool. `call["name"]` is equivalent to `call.name`."""

    name: str
    args: dict[str, Any]
    id: str = ""
    problem: str = ""
    """The error text for the model, if the call is truncated or cannot be parsed."""
    extra: dict[str, Any] | None = None
    """Data that the provider requires back with the call, such as a signature."""

    def answer(self, value: Any) -> Message:
        """Return the tool message that has `value` as the result of this call."""
        text, images, files = render_result(value)
        return Message(
            "tool", text, tool_call_id=self.id, name=self.name, images=images, files=files
        )


class Message(DataStruct, omit_defaults=True):
    """One message. A `tool` message is the result of the call whose id is `tool_call_id`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    is_error: bool = False
    images: tuple[Image, ...] = ()
    reasoning: str = ""
    extra: dict[str, Any] | None = None
    """JSON data that the provider requires back with the message, keyed by protocol name."""
    usage: Usage = Usage()
    finish: str = ""
    """The finish reason of a response: `stop`, or `length` if the token limit truncated it."""
    files: tuple[File, ...] = ()


def estimate_tokens(text: str) -> int:
    """Return an upper estimate: one token per Chinese character or per three ASCII characters."""
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) // 3 + 1


def copy_json(value: Any) -> Any:
    """Return a deep copy of JSON data."""
    if type(value) is dict:
        return {key: copy_json(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_json(item) for item in value]
    return value


def copy_call(call: ToolCall) -> ToolCall:
    return replace(call, args=copy_json(call.args), extra=copy_json(call.extra))


def copy_message(message: Message) -> Message:
    """Return a copy that user code can mutate without changing the run."""
    calls = [copy_call(call) for call in message.tool_calls]
    return replace(message, tool_calls=calls, extra=copy_json(message.extra))
