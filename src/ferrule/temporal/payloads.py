"""What clients, workflows and activities exchange. The encoded names are stored in histories."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, Self

import msgspec
from msgspec import Struct, field
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

from ferrule import errors
from ferrule.completion.interfaces import CompletionResult
from ferrule.events import Note, Retry, RunStarted
from ferrule.messages import ToolCall
from ferrule.runtime.code_mode.script import ScriptOutcome
from ferrule.runtime.invocation import ToolResult

WORKFLOW_TYPE = "ferrule"
DEFAULT_TASK_QUEUE = "ferrule"
DEFAULT_AGENT_NAME = "agent"
MAX_PAYLOAD_BYTES = 1_000_000
"""Half of Temporal's payload limit. The rest is reserved for base64 or encryption."""

Route = tuple[str, ...]
"""The name of a served agent, followed by the names of nested sub-agents."""


def measure_size(value: object) -> int:
    """Return the size in bytes of `value` as a payload."""
    return len(msgspec.json.encode(value))


class WorkflowInput(Struct):
    agent: str
    started: RunStarted = field(name="began")


class WorkflowOutput(Struct, omit_defaults=True):
    output: Any
    events: bytes = b""
    """The events of a short run, so that a client can read them without a worker."""


class ActivityInput(Struct, omit_defaults=True):
    """Identifies an operation. A model request is not included: `ask` queries it."""

    route: Route
    name: str = ""
    args: dict[str, Any] = {}
    id: str = ""
    fingerprint: str = ""
    idempotency_key: str = field(default="", name="key")
    approved: bool = False
    path: tuple[str, ...] = ()
    step: int = 0


class Failure(Struct, omit_defaults=True):
    """The serialized form of a `FerruleError`."""

    type: str
    message: str
    details: dict[str, Any] = {}

    @classmethod
    def from_error(cls, error: errors.FerruleError) -> Self:
        name = next(c.__name__ for c in type(error).__mro__ if c.__module__ == errors.__name__)
        keys = ("status", "retryable", "retry_after", "request_sent")
        return cls(name, str(error), {k: getattr(error, k) for k in keys if hasattr(error, k)})

    def create_error(self) -> errors.FerruleError:
        error: errors.FerruleError = getattr(errors, self.type, errors.FerruleError)(self.message)
        vars(error).update(self.details)
        return error


class ToolSnapshot(Struct, omit_defaults=True):
    """The tools that an agent had when a run started or resumed."""

    names: list[str]
    has_search: bool = False
    sub_agents: dict[str, ToolSnapshot] = {}


class ActivityOutput(Struct, omit_defaults=True):
    """The result of any activity. It also carries errors, so that Temporal never retries them."""

    completion: CompletionResult | None = field(default=None, name="answer")
    fingerprints: dict[str, str] = {}
    """The fingerprint of each tool that this output calls, or "" if there is no such tool."""
    result: ToolResult | None = field(default=None, name="outcome")
    """Its value is boxed, as in the journal."""
    decision: bool | str | dict[str, Any] = field(default=False, name="verdict")
    events: list[Note | Retry] = []
    failure: Failure | None = None
    """With `result`, the error of `after_tool_call`."""
    is_value_in_text: bool = False
    """Whether the value of `result` is omitted because its text is the same JSON."""
    is_truncated: bool = False
    call: ToolCall | None = None
    script: ScriptOutcome | None = None
    snapshot: ToolSnapshot | None = None
    value: Any = None


class RequestHeader(Struct):
    """The first line of the `request` document. Each later line is a message."""

    tools: list[str]
    forced_tool: str | None = field(name="forced")
    stream: bool
    options: dict[str, Any] = {}
    """The other fields of the `ModelRequest`."""
    descriptions: dict[str, str] = {}
    """The description of each tool that the loop generates for this request."""
    callable_tools: list[str] | None = None


class Cursor(Struct):
    """The prefix of a document that a reader has. If that prefix has changed, all is resent."""

    size: int
    digest: str
    path: tuple[str, ...] | None = None
    """Selects among the requests of concurrent sub-agents."""

    @classmethod
    def from_prefix(cls, prefix: bytes | bytearray, path: tuple[str, ...] | None = None) -> Self:
        return cls(len(prefix), sha256(prefix).hexdigest(), path)

    def read_page(self, document: bytes | bytearray) -> Page:
        start = self.size if self.digest == sha256(document[: self.size]).hexdigest() else 0
        return Page(start, bytes(document[start : start + MAX_PAYLOAD_BYTES]), len(document))


class Page(Struct):
    start: int
    data: bytes
    total_size: int = field(name="total")
    failure: Failure | None = None
    """The error that has stopped the run."""
    is_busy: bool = False
    """Whether the workflow is executing, even if its last event is a pause."""


class StructPayloadConverter(PayloadConverter):
    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        metadata = {"encoding": b"json/plain"}
        return [Payload(metadata=metadata, data=msgspec.json.encode(value)) for value in values]

    def from_payloads(
        self, payloads: Sequence[Payload], type_hints: list[type] | None = None
    ) -> list[Any]:
        hints: Iterator[Any] = iter(type_hints or ())
        return [msgspec.json.decode(p.data or b"null", type=next(hints, Any)) for p in payloads]
