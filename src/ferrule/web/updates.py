"""Reduce a run's events, live or stored, to the updates that every client protocol encodes."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, Protocol

from msgspec import Struct

from ferrule.events import (
    Approved,
    CallResult,
    CallRevised,
    CallStarted,
    Done,
    Event,
    ModelResponded,
    PartialOutput,
    PendingCall,
    Reasoning,
    Retry,
    RunEnded,
    RunResumed,
    RunStarted,
    ScriptStep,
    Text,
    ToolCallRequested,
    ToolProgress,
)
from ferrule.messages import Message
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.run_state import RunState
from ferrule.web.client_input import format_public_id
from ferrule.web.error_messages import ClientError

type TextKind = Literal["text", "reasoning"]
type WireEvent = dict[str, Any]


class TurnStart(Struct):
    run_id: str
    turn: int
    input: list[Message]
    is_late: bool = False
    """Whether the run continues after later turns. `input` is then its original input."""
    is_resumed: bool = False


class TextDelta(Struct):
    step_id: str
    """Identifies a model response. It is used again after a `TextWithdrawal`."""
    kind: TextKind
    text: str


class TextWithdrawal(Struct):
    step_id: str


class OutputUpdate(Struct):
    """The structured output: partial, or validated if `is_final`."""

    id: str
    output: Any
    is_final: bool = False


class CallUpdate(Struct):
    """The current state of a call."""

    id: str
    step_id: str
    parent_id: str
    """The enclosing sub-agent or script call, or ""."""
    name: str
    args: dict[str, Any]
    result: CallResult | None
    is_denied: bool
    progress: str = ""
    pending: PendingCall | None = None
    """Set if the run ended waiting for this call. Its `id` is public."""


class TurnEnd(Struct):
    run_id: str
    ended: RunEnded | None
    """None if the run is in progress or its process crashed."""


type Update = TurnStart | TextDelta | TextWithdrawal | OutputUpdate | CallUpdate | TurnEnd


class StreamEncoder(Protocol):
    """Converts the updates of one response to the events of a client protocol."""

    headers: dict[str, str]
    trailer: bytes

    def start_stream(self) -> Iterable[WireEvent]: ...

    def encode_update(self, update: Update) -> Iterable[WireEvent]: ...

    def finish_stream(self, error: ClientError | None) -> Iterable[WireEvent]: ...


class UpdateBuilder:
    """Converts the events of one run. The text of sub-agents is omitted; their calls are not."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._state = RunState()
        self._run_id = ""
        self._step_id = ""
        self._has_streamed_text = False
        self._ended: RunEnded | None = None

    def convert_event(self, event: Event) -> Iterator[Update]:
        self._run_id = self._run_id or event.run_id
        previous_turn = self._state.turn
        if event.stored:
            self._state.apply_event(event)
            self._ended = event if isinstance(event, RunEnded) and not event.path else None
        match event:
            case ToolCallRequested() | CallStarted() | CallResult() | CallRevised() | Approved():
                state = self._find_state(event.path)
                # A client executes its own tool on sight, so that call is shown only at the pause.
                if event.id in state.results or not self._is_client_call(event.path, event.id):
                    yield self._describe_call(event.path, event.id)
            case ToolProgress() if event.id in self._find_state(event.path).calls:
                yield self._describe_call(event.path, event.id, progress=event.text)
            case RunStarted() | ScriptStep(step=1) if event.path:
                yield self._describe_call(event.path[:-1], event.path[-1])
            case _ if not event.path:
                yield from self._convert_root_event(event, previous_turn)

    def finish_run(self) -> Iterator[Update]:
        """Yield the calls that the run is waiting for after its last event, then its status."""
        pending_calls = {call.id: call for call in self._ended.pending} if self._ended else {}
        open_calls = {
            state.get_pending_id(call.id): (state.path, call.id)
            for state in self._state.walk_states()
            for call in state.get_open_calls()
        }
        for id, call in pending_calls.items():
            public = PendingCall(self._format_id(id), call.name, call.args, call.reason)
            yield self._describe_call(*open_calls[id], pending=public)
        yield TurnEnd(self._run_id, self._ended)

    def _convert_root_event(self, event: Event, previous_turn: int) -> Iterator[Update]:
        match event:
            case Text() | Reasoning() if event.text:
                if not self._has_streamed_text:
                    self._has_streamed_text, self._step_id = True, self._create_step_id()
                yield TextDelta(self._step_id, event.type, event.text)
            case ModelResponded(message=message):
                if not self._has_streamed_text:
                    self._step_id = self._create_step_id(is_recorded=True)
                    if message.reasoning:
                        yield TextDelta(self._step_id, "reasoning", message.reasoning)
                    if message.content:
                        yield TextDelta(self._step_id, "text", message.content)
                self._has_streamed_text = False
            case Retry():
                responses = self._state.responses
                is_rejected = responses and responses[-1].feedback and self._step_id
                if self._has_streamed_text or is_rejected:
                    yield TextWithdrawal(self._step_id)
                self._has_streamed_text, self._step_id = False, ""
            case PartialOutput():
                yield OutputUpdate(self._format_id("output"), event.output)
            case Done(result=result):
                responses = self._state.responses
                if self._config.output_tool or (responses and responses[-1].message.tool_calls):
                    yield OutputUpdate(self._format_id("output"), result.output, is_final=True)
            case RunStarted():
                yield TurnStart(self._run_id, event.turn, event.input)
            case RunResumed() if self._state.started:
                is_late = event.turn != previous_turn
                yield TurnStart(self._run_id, event.turn, self._state.started.input, is_late, True)

    def _create_step_id(self, is_recorded: bool = False) -> str:
        step = len(self._state.responses) + (not is_recorded)
        return self._format_id(f"step-{step}")

    def _describe_call(self, path: tuple[str, ...], call_id: str, **fields: Any) -> CallUpdate:
        state = self._find_state(path)
        call, result = state.calls[call_id], state.results.get(call_id)
        is_denied = bool(
            result
            and result.is_error
            and not (result.ran or result.unknown_outcome)
            and state.get_pending_id(call_id) in state.pause_reasons
        )
        parent_id = self._format_call_id(path[:-1], path[-1]) if path else ""
        id = self._format_call_id(path, call_id)
        return CallUpdate(
            id, self._step_id, parent_id, call.name, call.args, result, is_denied, **fields
        )

    def _is_client_call(self, path: tuple[str, ...], call_id: str) -> bool:
        config, state = self._config, self._state
        for parent_id in path:
            config = config.sub_agents.get(state.calls[parent_id].name, config)
            state = state.get_child(parent_id)
        tool = config.tools.find(state.calls[call_id].name)
        return tool is not None and tool.fn is None

    def _find_state(self, path: tuple[str, ...]) -> RunState:
        state = self._state
        for call_id in path:
            state = state.get_child(call_id)
        return state

    def _format_call_id(self, path: tuple[str, ...], call_id: str) -> str:
        return self._format_id(self._find_state(path).get_pending_id(call_id, 0))

    def _format_id(self, local_id: str) -> str:
        return format_public_id(self._run_id, local_id)
