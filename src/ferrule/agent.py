"""An agent: a model, its tools, and the methods that start or resume a run."""

import os
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from copy import copy as shallow_copy
from functools import partial
from importlib import import_module
from inspect import iscoroutinefunction
from typing import Any, Self, TypedDict, Unpack, overload

from ferrule.completion.history import Input, parse_history, parse_input
from ferrule.errors import ToolDefinitionError, UsageError
from ferrule.events import AnyEvent, PendingCall, RunStarted, StreamEvent
from ferrule.journal import open_journal
from ferrule.journal.base import Journal
from ferrule.journal.memory import MemoryJournal
from ferrule.model import Model, parse_tool_choice
from ferrule.result import Result
from ferrule.runner import RunRequest, execute_run
from ferrule.runtime.approvals import Approval, parse_decisions
from ferrule.runtime.config import AgentConfig, BuiltinHandler, Instructions, Limits
from ferrule.runtime.executors import blocking
from ferrule.runtime.executors.local import LocalExecutor, Program
from ferrule.runtime.hooks import Hooks
from ferrule.runtime.tool_search import Ranker
from ferrule.tools import AnyTool, Toolset
lazy from ferrule.runtime.code_mode.tool import create_code_tool, execute_script
lazy from ferrule.runtime.executors import aio
lazy from ferrule.runtime.sub_agents import create_sub_agent_tool, execute_sub_agent
lazy from ferrule.tools.output import create_output_tool
lazy from ferrule.trace.console import Trace

type Approver = Callable[[PendingCall], bool | str | Approval | Awaitable[bool | str | Approval]]
type EventObserver = Callable[[AnyEvent], object]


class RunOptions[Deps](TypedDict, total=False):
    """The keywords of `run`, `arun`, `stream` and `astream`."""

    history: Iterable[Any] | None
    """Earlier messages, such as those of the last result."""
    conversation: str | None
    """Continue from the stored messages of the runs with this id."""
    deps: Deps
    """The value of `Context.deps`."""
    run_id: str | None
    """The id of the run. If it exists with the same input, that run is resumed."""


class ResumeOptions[Deps](TypedDict, total=False):
    """The keywords of the resume methods. The ids are those in `Paused.calls`."""

    approve: Iterable[str] | Mapping[str, Mapping[str, Any]]
    """Ids, or for each id the arguments that replace the call's own."""
    deny: Iterable[str] | Mapping[str, str]
    """Ids, or for each id a reason, which is sent to the model."""
    results: Mapping[str, Any] | None
    """The results of calls that a person has checked or a client has executed."""
    deps: Deps


class AgentOptions[Deps](TypedDict, total=False):
    """The keywords of `Agent` other than `output_type`, for its overloads."""

    instructions: Instructions[Deps] | None
    dialect: str
    max_steps: int
    max_total_steps: int | None
    token_budget: int | None
    max_result_chars: int
    context_window: int | None
    tool_search: bool | Ranker | None
    tool_choice: Any
    code_mode: bool
    hooks: Iterable[Hooks[Deps]]
    journal: str | os.PathLike[str] | Journal | None
    metadata: Mapping[str, Any] | None
    on_approval: Approver | None
    on_event: EventObserver | Iterable[EventObserver] | None
    verbose: bool
    name: str | None
    description: str | None


class Agent[Deps = Any, Output = Any]:
    """Lets a model call tools until it answers a question. One agent serves many runs at once.

    Args:
        model: A `Model`, or its name.
        tools: Tools, functions, toolsets, and agents that have a name and a description.
        instructions: The system prompt, or a function that builds it from the run's `Context`.
        dialect: How tools are called: `auto`, `native`, `react`, `json` or `constrained`.
        output_type: The type of `Result.output`, if it is not text.
        max_steps: The maximum number of responses in a run.
        max_total_steps: The same, including sub-agents. The default is ten times `max_steps`.
        token_budget: No request starts once a run and its sub-agents have used this many tokens.
        max_result_chars: The size to which a result is truncated. The model can read the rest.
        context_window: The model's window in tokens, to truncate requests before they overflow.
        tool_search: Offer only the tools that match. None does so if all of them do not fit, and
            a function `(query, tools, k)` replaces the ranking.
        tool_choice: `auto`, `none`, or until one call has run, `required` or a tool.
        code_mode: Offer `run_python`, a sandbox in which one script calls many tools.
        hooks: `Hooks` instances, applied in order, also to sub-agents.
        journal: A SQLite path, a `postgresql://` URL or a `Journal` that stores the runs.
        metadata: JSON data that is stored with each run.
        on_approval: Decides on a call that needs approval.
        on_event: One or more functions that receive every event.
        verbose: Print a trace to standard error.
        name: The tool name under which a parent agent calls this one.
        description: The tool description that a parent agent's model reads.
    """

    @overload
    def __init__[D = Any](
        self: Agent[D, str],
        model: Model | str = "local",
        tools: Iterable[Any] = (),
        *,
        output_type: None = None,
        **options: Unpack[AgentOptions[D]],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Model | str = "local",
        tools: Iterable[Any] = (),
        *,
        output_type: type[Output],
        **options: Unpack[AgentOptions[Deps]],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Model | str = "local",
        tools: Iterable[Any] = (),
        *,
        output_type: object,
        **options: Unpack[AgentOptions[Deps]],
    ) -> None: ...
    def __init__(  # type: ignore[misc]
        self,
        model: Model | str = "local",
        tools: Iterable[Any] = (),
        *,
        instructions: Instructions[Deps] | None = None,
        dialect: str = "auto",
        output_type: Any = None,
        max_steps: int = 20,
        max_total_steps: int | None = None,
        token_budget: int | None = None,
        max_result_chars: int = 40_000,
        context_window: int | None = None,
        tool_search: bool | Ranker | None = None,
        tool_choice: Any = None,
        code_mode: bool = False,
        hooks: Iterable[Hooks[Deps]] = (),
        journal: str | os.PathLike[str] | Journal | None = None,
        metadata: Mapping[str, Any] | None = None,
        on_approval: Approver | None = None,
        on_event: EventObserver | Iterable[EventObserver] | None = None,
        verbose: bool = False,
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.model = model if isinstance(model, Model) else Model(model)
        self.name = name
        self.description = description
        _check_positive(
            max_steps=max_steps,
            max_total_steps=max_total_steps,
            token_budget=token_budget,
            max_result_chars=max_result_chars,
            context_window=context_window,
        )
        if not (instructions is None or isinstance(instructions, str) or callable(instructions)):
            raise UsageError("instructions must be a string or a function of a Context.")
        if not (on_approval is None or callable(on_approval)):
            raise UsageError("on_approval must be a function, such as lambda call: True.")
        self._tool_sources = list(_flatten_collections(tools or ()))
        self._changing_sources = [each for each in self._tool_sources if _get_version(each)]
        self._tool_choice = self.model.tool_choice if tool_choice is None else tool_choice
        if code_mode:
            import_module("ferrule.runtime.code_mode.sandbox")  # Fails now if the extra is missing.
        self._code_tool = create_code_tool() if code_mode else None
        self._create_config = partial(
            AgentConfig,
            self.model.create_config(dialect, context_window),
            limits=Limits(
                max_steps, max_total_steps or 10 * max_steps, token_budget, max_result_chars
            ),
            instructions=instructions or "",
            output_tool=None if output_type in (None, str) else create_output_tool(output_type),
            tool_search=tool_search,
            parallel_calls=self.model.parallel_tool_calls,
            on_approval=on_approval,
            code_tool=self._code_tool,
            hooks=list(hooks) if isinstance(hooks, Iterable) else [hooks],
        )
        self._load_tools()
        self._metadata = dict(metadata or {})
        self.observers = [on_event] if callable(on_event) else list(on_event or ())
        if any(map(iscoroutinefunction, self.observers)):
            raise UsageError("on_event is never awaited. Pass a sync function, or use astream().")
        if verbose:
            self.observers.append(Trace())
        self.journal: Journal = MemoryJournal() if journal is None else open_journal(journal)

    def __repr__(self) -> str:
        return f"Agent({self.model.name!r}, tools={[each.name for each in self.tools]})"

    def copy(
        self,
        *,
        tools: Iterable[Any] = (),
        on_event: EventObserver | None = None,
        journal: Journal | None = None,
    ) -> Self:
        """Return a copy with `tools` and `on_event` added. It shares the journal by default."""
        agent = shallow_copy(self)
        if added_sources := list(_flatten_collections(tools)):
            agent._tool_sources = self._tool_sources + added_sources
            agent._changing_sources = [each for each in agent._tool_sources if _get_version(each)]
            agent._load_tools()
        agent.observers = [*self.observers, *filter(None, [on_event])]
        agent.journal = self.journal if journal is None else journal
        return agent

    def run(self, input: Input, **options: Unpack[RunOptions[Deps]]) -> Result[Output]:
        """Answer a question or a list of messages. Raise `Paused` if a decision is needed."""
        return blocking.run_program(self._create_start_program(input, **options))

    async def arun(self, input: Input, **options: Unpack[RunOptions[Deps]]) -> Result[Output]:
        """The async form of `run`."""
        return await aio.run_program(self._create_start_program(input, **options))

    def stream(
        self, input: Input, **options: Unpack[RunOptions[Deps]]
    ) -> Generator[StreamEvent[Result[Output]]]:
        """Yield the events of a run as they happen. The last is `done`, with the `result`."""
        return blocking.stream_program(self._create_start_program(input, **options))

    def astream(
        self, input: Input, **options: Unpack[RunOptions[Deps]]
    ) -> AsyncGenerator[StreamEvent[Result[Output]]]:
        """The async form of `stream`."""
        return aio.stream_program(self._create_start_program(input, **options))

    def resume(self, run_id: str, **options: Unpack[ResumeOptions[Deps]]) -> Result[Output]:
        """Continue a run that paused, failed or crashed. A finished run returns its result."""
        return blocking.run_program(self._create_resume_program(run_id, **options))

    async def aresume(self, run_id: str, **options: Unpack[ResumeOptions[Deps]]) -> Result[Output]:
        """The async form of `resume`."""
        return await aio.run_program(self._create_resume_program(run_id, **options))

    def stream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions[Deps]]
    ) -> Generator[StreamEvent[Result[Output]]]:
        """Continue a run as `resume` does, and yield its new events as `stream` does."""
        return blocking.stream_program(self._create_resume_program(run_id, **options))

    def astream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions[Deps]]
    ) -> AsyncGenerator[StreamEvent[Result[Output]]]:
        """The async form of `stream_resume`."""
        return aio.stream_program(self._create_resume_program(run_id, **options))

    def _create_start_program(
        self,
        input: Input,
        *,
        history: Iterable[Any] | None = None,
        conversation: str | None = None,
        deps: Any = None,
        run_id: str | None = None,
    ) -> Program[Result[Output]]:
        instructions = self.config.instructions
        started = RunStarted(
            self.model.name,
            parse_input(input),
            parse_history(history) if history else [],
            "" if conversation is None else str(conversation),
            self._metadata,
            instructions if isinstance(instructions, str) else "",
            deps is not None,
        )
        is_named = run_id not in (None, "")
        run_id = str(run_id) if is_named else os.urandom(8).hex()
        return partial(self._execute_run, RunRequest(run_id, started, None, deps, is_named))

    def _create_resume_program(
        self, run_id: str, *, deps: Any = None, **decisions: Any
    ) -> Program[Result[Output]]:
        request = RunRequest(str(run_id), None, parse_decisions(**decisions), deps)
        return partial(self._execute_run, request)

    async def _execute_run(self, request: RunRequest, executor: LocalExecutor) -> Result[Output]:
        if self._changing_sources and self._get_tool_versions() != self._tool_versions:
            await executor.call_function(self._load_tools)
        return await execute_run(executor, self.config, self.journal, self.observers, request)

    def _get_tool_versions(self) -> list[Any]:
        return [_get_version(source) for source in self._changing_sources]

    def _load_tools(self) -> None:
        """Build `tools` and `config` from the current tools of each source."""
        versions = self._get_tool_versions()
        handlers: dict[AnyTool, BuiltinHandler] = {}
        if self._code_tool:
            handlers[self._code_tool] = BuiltinHandler(execute_script)
        items = [_convert_sub_agent(source, handlers) for source in self._tool_sources]
        tools = Toolset([*items, *self.model.tools.hosted_tools])
        if missing := [each.name for each in self.model.tools if not tools.find(each.name)]:
            raise UsageError(
                f"An agent does not use the tools bound to its model: {', '.join(missing)}. "
                "Pass them as Agent(model, tools=[...])."
            )
        tool_choice = parse_tool_choice(self._tool_choice, tools)
        self.config = self._create_config(tools, tool_choice=tool_choice, handlers=handlers)
        self.tools, self._tool_versions = tools, versions


def _flatten_collections(items: Any) -> Iterator[Any]:
    if isinstance(items, list | tuple | set | Iterator | type({}.values())):
        for item in items:
            yield from _flatten_collections(item)
    else:
        yield items


def _get_version(source: Any) -> list[Any]:
    """Return a value that changes with the tools of `source`. It is empty if they are fixed."""
    if isinstance(source, Agent):
        return source._get_tool_versions()
    return [source.tools_version] if hasattr(source, "tools_version") else []


def _convert_sub_agent(source: Any, handlers: dict[AnyTool, BuiltinHandler]) -> Any:
    if not isinstance(source, Agent):
        return source
    if not (source.name and source.description):
        raise ToolDefinitionError(
            "An agent in tools=[...] needs name= and description=, which tell the model when to "
            "call it."
        )
    if source._get_tool_versions() != source._tool_versions:
        source._load_tools()
    tool = create_sub_agent_tool(source.name, source.description)
    handlers[tool] = BuiltinHandler(execute_sub_agent, source.config)
    return tool


def _check_positive(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise UsageError(f"{name} must be a positive integer, not {value!r}.")
