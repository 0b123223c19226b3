"""The immutable configuration of an agent, which serves many runs at once."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from msgspec import Struct

from ferrule.completion.interfaces import ModelConfig
from ferrule.errors import UsageError
from ferrule.events import PendingCall
from ferrule.runtime.hooks import HookChain, Hooks
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.runtime.result_paging import create_paging_tool, execute_paging_call
from ferrule.runtime.tool_search import Ranker, count_schema_tokens, create_search_tool
from ferrule.tools import AnyTool, Context, Toolset, tool
lazy from ferrule.runtime.code_mode.stubs import assign_function_names, build_description

MAX_AGENT_DEPTH = 8

type Instructions[Deps] = str | Callable[[Context[Deps]], str | Awaitable[str] | None]


class Limits(Struct, frozen=True):
    max_steps: int = 20
    max_total_steps: int | None = None
    token_budget: int | None = None
    max_result_chars: int = 40_000


class BuiltinHandler(Struct, frozen=True):
    """Executes a tool inside the loop, where it has access to the `RunContext`."""

    execute: Callable[[Any, ToolInvocation], Awaitable[ToolResult]]
    sub_agent: AgentConfig | None = None


class EnabledTools(Struct, frozen=True):
    """The tools that one step of one run may use."""

    declared: Toolset
    """Those that the program passed."""
    callable: Toolset
    """`declared` and the built-in ones."""


class AgentConfig:
    def __init__(
        self,
        model: ModelConfig,
        tools: Toolset,
        *,
        limits: Limits,
        instructions: Instructions[Any] = "",
        output_tool: AnyTool | None = None,
        tool_search: bool | Ranker | None = False,
        tool_choice: Any = "auto",
        parallel_calls: bool = True,
        on_approval: Callable[[PendingCall], Any] | None = None,
        hooks: Sequence[Hooks[Any]] = (),
        code_tool: AnyTool | None = None,
        handlers: Mapping[AnyTool, BuiltinHandler] = frozendict(),
    ) -> None:
        self.model = model
        self.tools = tools
        self.limits = limits
        self.instructions = instructions
        self.output_tool = output_tool
        self.code_tool = code_tool
        self.tool_choice = tool_choice
        self.parallel_calls = parallel_calls
        self.on_approval = on_approval
        self.hooks = HookChain(hooks)
        self.sub_agents = {
            tool.name: handler.sub_agent for tool, handler in handlers.items() if handler.sub_agent
        }
        self.depth: int = 1 + max((each.depth for each in self.sub_agents.values()), default=0)
        if self.depth > MAX_AGENT_DEPTH:
            raise UsageError(f"Sub-agents nest more than {MAX_AGENT_DEPTH} deep. Remove a level.")
        self.conditional_tools = [tool for tool in tools if tool.enabled is not True]
        self.paging_tool = create_paging_tool(self._find_unused_name("read_result"))
        self.search_tool = None
        if tools.tools and (tool_search or (tool_search is None and not self._do_tools_fit())):
            ranker = tool_search if callable(tool_search) else None
            self.search_tool = create_search_tool(
                self._find_unused_name("find_tools"), tools.tools, ranker
            )
        self.handlers = {**handlers, self.paging_tool: BuiltinHandler(execute_paging_call)}
        if output_tool:
            self.handlers[output_tool] = BuiltinHandler(_accept_output)
        builtins = [self.search_tool, self.paging_tool] if tools.tools or code_tool else []
        self._builtin_tools = [tool for tool in (*builtins, code_tool, output_tool) if tool]
        self.all_tools = EnabledTools(tools, Toolset([*tools, *self._builtin_tools]))

    @cached_property
    def select_tools(self) -> Callable[[frozenset[str]], EnabledTools]:
        """Returns the tools whose names are not in its argument."""

        @lru_cache(maxsize=64)
        def select_tools(disabled_names: frozenset[str]) -> EnabledTools:
            tools = [tool for tool in self.tools if tool.name not in disabled_names]
            return EnabledTools(Toolset(tools), Toolset([*tools, *self._builtin_tools]))

        return select_tools

    @cached_property
    def early_start_tools(self) -> frozenset[AnyTool]:
        """The tools for which a response is streamed, so that their calls can start early."""
        return frozenset(tool for tool in self.tools if tool.read_only).difference(self.handlers)

    @cached_property
    def script_tool_names(self) -> dict[str, str]:
        """The name of each tool by its function name in a script."""
        return assign_function_names(self.tools)

    @cached_property
    def describe_code_tool(self) -> Callable[[tuple[AnyTool, ...]], AnyTool]:
        """Returns `code_tool` with a stub for each tool in its argument."""

        @lru_cache(maxsize=64)
        def describe_code_tool(tools: tuple[AnyTool, ...]) -> AnyTool:
            assert self.code_tool
            return tool(
                self.code_tool, description=build_description(tools, self.script_tool_names)
            )

        return describe_code_tool

    @cached_property
    def is_read_only(self) -> bool:
        """Whether this agent can neither have an effect nor pause."""
        return all(
            self.sub_agents[tool.name].is_read_only
            if tool.name in self.sub_agents
            else tool.read_only and tool.fn and not tool.approval
            for tool in self.tools
        )

    @cached_property
    def tools_use_deps(self) -> bool:
        """Whether a tool of this agent or a sub-agent receives a `Context`."""
        return any(tool.uses_deps for each in self.walk_configs() for tool in each.tools)

    @cached_property
    def callbacks_use_deps(self) -> bool:
        """Whether a hook, `instructions` or `enabled` receives a `Context`."""
        return any(
            each.hooks.hooks
            or callable(each.instructions)
            or any(callable(tool.enabled) for tool in each.conditional_tools)
            for each in self.walk_configs()
        )

    @cached_property
    def secrets(self) -> tuple[str, ...]:
        """The credentials of every model that this agent or a sub-agent may use."""
        return tuple(
            secret
            for config in self.walk_configs()
            for model in (config.model, *config.model.fallbacks)
            for secret in model.backend.secrets
        )

    def walk_configs(self) -> Iterator[AgentConfig]:
        """Yield this configuration and those of all its sub-agents."""
        yield self
        for sub_agent in self.sub_agents.values():
            yield from sub_agent.walk_configs()

    def _find_unused_name(self, name: str) -> str:
        while self.tools.find(name):
            name += "_2"
        return name

    def _do_tools_fit(self) -> bool:
        max_tools = self.model.backend.max_tools
        # The built-in tools count towards the limit.
        if (
            max_tools
            and len(self.tools) + 1 + bool(self.output_tool) + bool(self.code_tool) > max_tools
        ):
            return False
        window = self.model.context_window
        running_totals = accumulate(count_schema_tokens([tool]) for tool in self.tools)
        return window is None or all(total <= window // 2 for total in running_totals)


async def _accept_output(context: Any, invocation: ToolInvocation) -> ToolResult:
    if len(context.state.last_step_calls) > 1:
        name = invocation.tool.wire_name
        text = f"Not accepted: call {name} once and alone, after reading the results."
        return ToolResult.from_error(text, ran=False)
    return ToolResult("Accepted.", ran=False)
