"""Build each request of a run: the messages that fit, and the tools to offer."""

from typing import Any

from ferrule.errors import ContextOverflowError, UsageError
from ferrule.events import Note
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import ModelRequest
from ferrule.runtime.config import EnabledTools
from ferrule.runtime.executor import PROMPT_RATIO, RunContext
from ferrule.runtime.invocation import ToolInvocation
from ferrule.runtime.tool_search import (
    RANKED_QUESTION_COUNT,
    ActiveToolSet,
    count_schema_tokens,
)
from ferrule.tools import AnyTool, Tool

MAX_OVERFLOW_RATIO = 1.4
"""The token estimate is high, so only a clear excess is rejected without asking the server."""
MAX_QUERY_CHARS = 4000


class RequestBuilder:
    def __init__(self, context: RunContext) -> None:
        config = context.config
        self._context = context
        self._config = config
        self._window = context.window
        self._token_limit = config.model.context_window
        self._active_tools = None
        if config.search_tool:
            self._active_tools = ActiveToolSet(
                config.tools,
                config.search_tool.name,
                config.model.backend.max_tools,
                self._token_limit // 3 if self._token_limit else None,
            )
        self._offered_tools: tuple[AnyTool, ...] = ()
        self._tool_tokens: int | None = None
        self._offers_read_only_tool = False
        self._cache: dict[Any, Any] = {}

    async def add_input(self, messages: list[Message]) -> None:
        """Add the instructions and `messages`, whose last user message is the question."""
        context, instructions = self._context, self._config.instructions
        if callable(instructions):
            instructions = await context.executor.resolve_instructions(context)
        else:
            instructions = context.emitter.log.redactor.redact_text(instructions)
        if messages[0].role == "system" and instructions:
            # Some chat templates allow only one system message.
            if instructions not in messages[0].content:
                merged = Message("system", f"{instructions}\n\n{messages[0].content}")
                messages = [merged, *messages[1:]]
        elif instructions:
            messages = [Message("system", instructions), *messages]
        self._window.add_messages(messages, has_question=True)
        if self._active_tools:
            user_indexes = [index for index, each in enumerate(messages) if each.role == "user"]
            for index, message in enumerate(messages):
                if index in user_indexes[-RANKED_QUESTION_COUNT:]:
                    self._active_tools.add_search_result(await self._search_tools(message.content))
                self._active_tools.add_from_messages([message])

    def add_messages(self, messages: list[Message]) -> None:
        self._window.add_messages(messages)
        if self._active_tools:
            self._active_tools.add_from_messages(messages)

    def estimate_tokens(self) -> int:
        if self._tool_tokens is None:
            self._tool_tokens = count_schema_tokens(self._offered_tools)
        return self._window.token_count + self._tool_tokens

    async def build_request(self, enabled: EnabledTools, tool_choice: Any) -> ModelRequest:
        config, is_streaming = self._config, self._context.executor.is_streaming
        self._select_tools(enabled, tool_choice)
        if self._window.budget is not None and await self._truncate_messages():
            self._select_tools(enabled, tool_choice)
        if self._token_limit and self.estimate_tokens() > MAX_OVERFLOW_RATIO * self._token_limit:
            raise ContextOverflowError(
                f"The question, instructions and tools take about {self.estimate_tokens()} tokens, "
                f"and the context window is {self._token_limit}. Shorten them, or set a larger "
                "window with Model(..., context_window=)."
            )
        return ModelRequest(
            self._window.get_messages(),
            self._offered_tools,
            tool_choice,
            config.parallel_calls,
            is_streaming or self._offers_read_only_tool,
            cache=self._cache,
            hosted_tools=config.tools.hosted_tools,
            stream_arguments=bool(config.output_tool) and self._context.emitter.has_listeners,
        )

    async def reduce_budget(self) -> bool:
        """Truncate after the server rejected a request as too long. Return whether it shrank."""
        self._window.budget = int(self.estimate_tokens() * PROMPT_RATIO)
        return await self._truncate_messages()

    def calibrate_budget(self, input_tokens: int) -> None:
        """Reduce the budget if the server counted more `input_tokens` than were estimated."""
        window = self._window
        if self._token_limit and window.budget and input_tokens > self.estimate_tokens():
            budget = self._token_limit * PROMPT_RATIO * self.estimate_tokens() / input_tokens
            window.budget = min(window.budget, int(budget))

    async def _truncate_messages(self) -> bool:
        note = self._window.truncate_to_budget(self.estimate_tokens() - self._window.token_count)
        if note:
            await self._context.emitter.emit(Note(note))
        return bool(note)

    def _select_tools(self, enabled: EnabledTools, tool_choice: Any) -> None:
        config, window = self._config, self._window
        tools = enabled.declared.tools
        if self._active_tools and config.search_tool:
            active = [t for t in self._active_tools.tools if enabled.declared.find(t.name) is t]
            tools = (config.search_tool, *active)
        if config.code_tool:
            tools += (config.describe_code_tool(tools),)
        if config.output_tool:
            tools += (config.output_tool,)
        if isinstance(tool_choice, Tool) and tool_choice not in tools:
            tools += (tool_choice,)
        if (window.is_truncated or window.load_all_messages) and (
            config.tools.tools or config.code_tool
        ):
            tools += (config.paging_tool,)
        if tools != self._offered_tools:
            self._offered_tools, self._tool_tokens = tools, None
            self._offers_read_only_tool = not config.early_start_tools.isdisjoint(tools)

    async def _search_tools(self, question: str) -> str:
        context, tool = self._context, self._config.search_tool
        assert tool
        if len(question) >= MAX_QUERY_CHARS:
            question = question[: MAX_QUERY_CHARS // 2] + question[-MAX_QUERY_CHARS // 2 :]
        # A custom ranker may perform I/O, so the executor runs it. No hook sees a call with no id.
        call = ToolCall(tool.name, {"query": question})
        invocation = ToolInvocation(
            tool,
            call,
            tool.validate(call.args),
            context.create_user_context(),
            context.emitter.log.redactor,
        )
        result = await context.executor.execute_tool(context, invocation)
        if result.is_error:
            raise UsageError(f"Tool search could not rank the tools: {result.text}")
        return result.text
