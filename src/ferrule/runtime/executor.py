"""The interface between the loop and all I/O: models, tools, user callbacks, time and storage.

The loop contains all control flow, and awaits only its executor. It may be closed at any await,
after which it cannot await again, so the executor frees open responses and unfinished tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ferrule.completion.interfaces import CompletionRequest, CompletionResult
from ferrule.events import Event, PendingCall
from ferrule.messages import Message, ToolCall
from ferrule.runtime.approvals import ApprovalDecision
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.context_window import ContextWindow
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.emitter import EventEmitter
from ferrule.runtime.hooks import HookChain
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.runtime.run_state import RunState
from ferrule.tools import AnyTool, Context
lazy from ferrule.completion.structured_output import parse_output
lazy from ferrule.runtime.code_mode.script import Script, ScriptOutcome

PROMPT_RATIO = 0.8
"""The rest of a model's context window is reserved for its response."""

type TaskFunction = Callable[[RunContext], Coroutine[Any, Any, ToolResult]]


class RunContext(Struct, frozen=True):
    """Everything that one agent's part of a run refers to. A sub-agent gets its own."""

    executor: Executor
    emitter: EventEmitter
    config: AgentConfig
    state: RunState
    window: ContextWindow
    hooks: HookChain
    """The hooks of all ancestors, then this agent's own."""
    deps: Any = None
    conversation: Conversation = Conversation()
    parent: RunContext | None = None

    @classmethod
    def create_root(
        cls,
        executor: Executor,
        emitter: EventEmitter,
        config: AgentConfig,
        deps: Any = None,
        conversation: Conversation | None = None,
    ) -> RunContext:
        state, window = emitter.log.state, _create_window(config)
        conversation = conversation or _NO_CONVERSATION
        return cls(executor, emitter, config, state, window, config.hooks, deps, conversation)

    def create_child(self, call_id: str, agent_name: str) -> RunContext:
        """Return the context of the sub-agent that call `call_id` starts."""
        config, state = self.config.sub_agents[agent_name], self.state.get_child(call_id)
        log, observers = self.emitter.log, self.emitter.observers
        return replace(
            self,
            emitter=EventEmitter(self.executor, log, observers, state.path, agent_name),
            config=config,
            state=state,
            window=_create_window(config),
            hooks=HookChain(self.hooks.hooks + config.hooks.hooks),
            parent=self,
        )

    def create_script_context(self, call_id: str) -> RunContext:
        """Return the context of the calls that the script of call `call_id` makes."""
        state, old = self.state.get_child(call_id), self.emitter
        emitter = EventEmitter(self.executor, old.log, old.observers, state.path, old.agent)
        return replace(self, emitter=emitter, state=state, parent=self)

    def with_executor(self, executor: Executor) -> RunContext:
        old = self.emitter
        emitter = EventEmitter(executor, old.log, old.observers, old.path, old.agent)
        return replace(self, executor=executor, emitter=emitter)

    def create_user_context(self, idempotency_key: str = "", **options: Any) -> Context[Any]:
        """Return the `Context` for a tool, a hook or another callback."""
        emitter = self.emitter
        return Context(
            self.deps, emitter.log.run_id, idempotency_key, agent=emitter.agent, **options
        )

    def get_lineage(self) -> list[RunContext]:
        """Return this context and its ancestors, ending with the root."""
        return [self, *self.parent.get_lineage()] if self.parent else [self]

    def find_approver(self) -> Callable[[PendingCall], Any] | None:
        """Return the nearest `on_approval` callback in the lineage."""
        return next(filter(None, (each.config.on_approval for each in self.get_lineage())), None)


_NO_CONVERSATION = Conversation()


def _create_window(config: AgentConfig) -> ContextWindow:
    limit = config.model.context_window
    budget = int(limit * PROMPT_RATIO) if limit else None
    return ContextWindow(config.limits.max_result_chars, budget, config.paging_tool.name)


class Executor(ABC):
    """Performs each operation that is not deterministic. Temporal maps them to activities."""

    is_streaming = False

    @abstractmethod
    def get_time(self) -> float:
        """Return the seconds since the epoch."""

    @abstractmethod
    async def resolve_instructions(self, context: RunContext) -> str:
        """Call `config.instructions`, which is a function."""

    @abstractmethod
    async def find_disabled_tools(self, context: RunContext) -> frozenset[str]:
        """Return the names of the `config.conditional_tools` that are not enabled."""

    @abstractmethod
    async def request_completion(
        self, context: RunContext, completion: CompletionRequest, step: int
    ) -> CompletionResult:
        """Return one response, with the model hooks applied and secrets removed."""

    @abstractmethod
    async def apply_call_hooks(
        self, context: RunContext, call: ToolCall, idempotency_key: str
    ) -> ToolCall | ToolResult:
        """Apply `before_tool_call`. Return the call to execute, or the result that replaces it."""

    @abstractmethod
    async def needs_approval(self, context: RunContext, invocation: ToolInvocation) -> bool: ...

    @abstractmethod
    async def request_approval(self, context: RunContext, call: PendingCall) -> ApprovalDecision:
        """Call `context.find_approver()`."""

    @abstractmethod
    async def execute_tool(self, context: RunContext, invocation: ToolInvocation) -> ToolResult:
        """Call the tool's function with its timeout and retries, then `apply_result_hooks`."""

    @abstractmethod
    async def apply_result_hooks(
        self, context: RunContext, call: ToolCall, result: ToolResult, idempotency_key: str
    ) -> ToolResult:
        """Apply `after_tool_call`. An error is returned in `ToolResult.hook_error`."""

    @abstractmethod
    async def advance_script(self, context: RunContext, script: Script) -> ScriptOutcome:
        """Run `script` in the sandbox, past its `exchanges`, to its next calls or its end."""

    @abstractmethod
    def close_script(self, script: Script) -> None:
        """Release the sandbox worker of `script`. `advance_script` can replay it afterwards."""

    @abstractmethod
    def start_task(self, context: RunContext, function: TaskFunction) -> Any:
        """Run `function` concurrently. Return a handle for `join_task` or `cancel_task`."""

    @abstractmethod
    async def join_task(self, handle: Any) -> ToolResult: ...

    @abstractmethod
    def cancel_task(self, handle: Any) -> None: ...

    async def validate_arguments(
        self, context: RunContext, tool: AnyTool, args: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the tool's Python values for `args`, or raise `ArgumentError`."""
        return tool.validate(args)

    async def parse_output(self, context: RunContext, tool: AnyTool, message: Message) -> Any:
        """Return the structured output in `message`, or raise `ArgumentError`."""
        return parse_output(tool, message)

    def normalize_arguments(self, tool: AnyTool, args: dict[str, Any]) -> object:
        """Return a value that is equal for all `args` that validate to equal values."""
        return tool.validate(args)

    def is_replaying_format_1(self) -> bool:
        """Return whether the loop must schedule calls as a Temporal history of format 1 did."""
        return False

    async def run_blocking[T](self, function: Callable[[], T]) -> T:
        """Call a short blocking `function`. It finishes even if the run is cancelled."""
        return function()

    async def stream_events(self, events: list[Event]) -> None:
        """Yield `events` to the consumer of the stream."""
        self.post_events(events)

    def post_events(self, events: list[Event]) -> None:  # noqa: B027
        """Queue `events` for the consumer of the stream. Any thread may call this."""

    def raise_if_cancelled(self) -> None:  # noqa: B027
        """Raise if user code has suppressed a cancellation of the run."""
