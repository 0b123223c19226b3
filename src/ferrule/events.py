"""The events of a run. One sequence feeds streams, traces, spans and the journal.

`Agent.stream` yields the events marked `streamed`, and `on_event` receives all of them. The
tags and fields of those marked `stored` are the journal format: changing one needs a migration.
"""

from typing import Any, ClassVar, Literal

from ferrule.data_struct import DataStruct
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall
from ferrule.serialization import to_jsonable

PauseReason = Literal["approval", "unknown_outcome", "external"]


class Event(DataStruct, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base class of all events. `type` identifies the subclass."""

    type: ClassVar[str]
    streamed: ClassVar[bool] = False
    stored: ClassVar[bool] = False

    run_id: str = ""
    path: tuple[str, ...] = ()
    """The ids of the enclosing sub-agent and script calls; empty for the root agent."""
    agent: str = ""
    """The name of the sub-agent; empty for the root agent."""
    at: float = 0.0
    """Seconds since the epoch. Text and reasoning events have no timestamp."""

    def keys(self) -> tuple[str, ...]:
        return ("type", *self.__struct_fields__)


class Text(Event, tag="text"):
    """A chunk of the response text, without call markup."""

    type: ClassVar[Literal["text"]] = "text"
    streamed = True
    text: str


class Reasoning(Event, tag="reasoning"):
    """A chunk of the model's reasoning."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    streamed = True
    text: str


class PartialOutput(Event, tag="partial_output"):
    """The structured output received so far, as unvalidated JSON data."""

    type: ClassVar[Literal["partial_output"]] = "partial_output"
    streamed = True
    output: Any


class ToolCallRequested(Event, tag="tool_call"):
    """The model requested a tool call."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    streamed = True
    id: str
    name: str
    args: dict[str, Any]


class ToolProgress(Event, tag="tool_progress"):
    """The tool of call `id` called `Context.report_progress`."""

    type: ClassVar[Literal["tool_progress"]] = "tool_progress"
    streamed = True
    id: str
    name: str
    text: str


class CallResult(Event, tag="tool_result"):
    """A call has a result, whether or not its tool ran. `at` is its end time."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    streamed, stored = True, True
    id: str
    name: str
    args: dict[str, Any]
    text: str
    """The untruncated result or error text for the model."""
    result: Any = None
    """The return value (its JSON form, if loaded from a journal), or the error text."""
    is_error: bool = False
    ran: bool = True
    """False if the call was rejected or denied."""
    images: tuple[Image, ...] = ()
    seconds: float = 0.0
    files: tuple[File, ...] = ()
    unknown_outcome: bool = False
    """True if the model was told that the call may have taken effect."""
    settles: dict[str, bool] = {}
    """The keys of the guarded calls that this call repeats (True) or only follows (False)."""
    traceback: str = ""
    """The redacted traceback, if the tool raised. Only observers receive it."""

    def __getitem__(self, key: str) -> Any:
        return to_jsonable(self.result) if key == "result" else super().__getitem__(key)


class Retry(Event, tag="retry"):
    """The model request is repeated: discard the text since the last result."""

    type: ClassVar[Literal["retry"]] = "retry"
    streamed, stored = True, True
    reason: str


class Done[T](Event, tag="done"):
    """The last event of a stream."""

    type: ClassVar[Literal["done"]] = "done"
    streamed = True
    result: T


class RunStarted(Event, tag="began"):
    """A run, or a sub-agent's part of one, started."""

    type: ClassVar[Literal["began"]] = "began"
    stored = True
    model: str
    input: list[Message]
    history: list[Message] = []
    conversation: str = ""
    metadata: dict[str, Any] = {}
    instructions: str = ""
    has_deps: bool = False
    turn: int = 0
    """The 1-based index in `conversation`, counting starts and resumes. 0 in format 1."""
    referenced_runs: list[str] = []
    """Earlier runs that later turns must load however old they are: see `conversation.py`."""


class RunResumed(Event, tag="resumed"):
    """A paused, failed or crashed run continues. See `RunStarted` for the fields."""

    type: ClassVar[Literal["resumed"]] = "resumed"
    stored = True
    model: str
    turn: int = 0
    referenced_runs: list[str] = []


class ModelRequested(Event, tag="asking"):
    """A request is about to be sent to the model."""

    type: ClassVar[Literal["asking"]] = "asking"
    step: int
    model: str
    messages: list[Message]


class ModelResponded(Event, tag="replied"):
    """The model's response is complete. `at` is its end time."""

    type: ClassVar[Literal["replied"]] = "replied"
    stored = True
    step: int
    message: Message
    seconds: float = 0.0
    feedback: str = ""
    """The error text for the model, if the response is neither an answer nor a call."""
    fingerprints: dict[str, str] = {}
    """The fingerprint of each called tool, to detect a changed tool on resume."""
    model: str = ""
    """The model that responded, which may be a fallback. Empty in format 1."""


class ScriptStep(Event, tag="script_step"):
    """The script of the call at the end of `path` made `calls`."""

    type: ClassVar[Literal["script_step"]] = "script_step"
    stored = True
    step: int
    calls: list[ToolCall]
    fingerprints: dict[str, str] = {}
    sandbox_version: str = ""
    """Set in the first step."""


class Note(Event, tag="note"):
    """Ferrule repaired a response, switched dialect or model, or truncated the context."""

    type: ClassVar[Literal["note"]] = "note"
    stored = True
    text: str


class CallRevised(Event, tag="call_revised"):
    """A hook or an approver replaced the name or arguments of call `id`."""

    type: ClassVar[Literal["call_revised"]] = "call_revised"
    stored = True
    id: str
    name: str
    args: dict[str, Any]
    by: Literal["hook", "approver"]
    fingerprint: str = ""


class Approved(Event, tag="approved"):
    """A person allowed call `id` to start once."""

    type: ClassVar[Literal["approved"]] = "approved"
    stored = True
    id: str


class CallStarted(Event, tag="call_started"):
    """A call with effects is about to start."""

    type: ClassVar[Literal["call_started"]] = "call_started"
    stored = True
    id: str


class PendingCall(DataStruct):
    """A call that awaits a decision or a result. Pass its `id` to `Agent.resume`."""

    id: str
    name: str
    args: dict[str, Any]
    reason: PauseReason
    run_id: str = ""

    @property
    def why(self) -> str:
        """`reason` as a phrase that follows the tool name."""
        return _REASON_PHRASES[self.reason]


_REASON_PHRASES = {
    "approval": "needs approval",
    "unknown_outcome": "may or may not have taken effect already, in this call or an earlier one",
    "external": "needs a result from the client",
}


class RunEnded(Event, tag="ended"):
    """A run, or a sub-agent's part of one, stopped. Only `done` is final."""

    type: ClassVar[Literal["ended"]] = "ended"
    stored = True
    status: Literal["done", "paused", "failed", "cancelled"]
    error_type: str = ""
    error: str = ""
    pending: list[PendingCall] = []


type StreamEvent[T] = (
    Text
    | Reasoning
    | PartialOutput
    | ToolCallRequested
    | ToolProgress
    | CallResult
    | Retry
    | Done[T]
)
"""What a stream yields. Type checkers narrow the union on `type`."""

StoredEvent = (
    RunStarted
    | RunResumed
    | ModelResponded
    | ScriptStep
    | Retry
    | Note
    | CallRevised
    | Approved
    | CallStarted
    | CallResult
    | RunEnded
)

type AnyEvent = StreamEvent[Any] | StoredEvent | ModelRequested
"""What an observer receives."""
