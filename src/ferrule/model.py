"""A model on its own: one response at a time, with the program executing any calls."""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from copy import copy
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from ferrule.backend_factory import create_backend
from ferrule.completion.history import Input, parse_input
from ferrule.completion.interfaces import DIALECT_NAMES, CompletionRequest, ModelConfig
from ferrule.completion.validation import request_valid_completion
from ferrule.errors import UsageError
from ferrule.events import RunStarted, StreamEvent, ToolCallRequested
from ferrule.journal.memory import MemoryJournal
from ferrule.messages import Message
from ferrule.providers.backend import Backend, ModelRequest
from ferrule.runner import RunRequest, execute_run
from ferrule.runtime.config import AgentConfig, Limits
from ferrule.runtime.emitter import EventEmitter, EventLog
from ferrule.runtime.executors import blocking
from ferrule.runtime.executors.local import LocalExecutor, Program
from ferrule.tools import AnyTool, Tool, Toolset, as_tool
lazy from ferrule.runtime.executors import aio
lazy from ferrule.tools.output import create_output_tool


class Model:
    """A language model, named `provider:model`, or `local` for the embedded one.

    Other keywords, such as `temperature` and `max_tokens`, are sent with each request.

    Args:
        base_url: The provider's address, if it is not the default.
        api_key: The key, if it is not in the provider's environment variable.
        protocol: `chat`, `responses`, `anthropic` or `dashscope`, in place of the provider's.
        dialect: How tools are called: `auto`, `native`, `react`, `json` or `constrained`.
        timeout: The maximum seconds for one whole request.
        idle_timeout: The maximum seconds between two chunks of a response.
        max_retries: How many times a failed request is repeated.
        strict: Send strict schemas, if the provider supports them.
        context_window: The model's window in tokens, to truncate requests before they overflow.
        headers: Additional HTTP headers.
        extra_body: Additional fields for the request body.
    """

    def __init__(
        self,
        name: str | Backend = "local",
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        protocol: str | None = None,
        dialect: str = "auto",
        timeout: float | None = None,
        idle_timeout: float | None = None,
        max_retries: int = 2,
        strict: bool = False,
        context_window: int | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **params: Any,
    ) -> None:
        if isinstance(name, str):
            name = create_backend(
                name,
                params,
                base_url=base_url,
                api_key=api_key,
                protocol=protocol,
                timeout=timeout,
                idle_timeout=idle_timeout,
                strict=strict,
                context_window=context_window,
                headers=headers,
                extra_body=extra_body,
            )
        elif not isinstance(name, Backend):
            raise UsageError(
                f'A model name is "provider:model" or "local", not a {type(name).__name__}.'
            )
        self.config = ModelConfig(name, "auto", max_retries, name.context_window)
        self.config = self.create_config(dialect, context_window)
        # These three are set by `bind_tools`.
        self.tools = Toolset()
        self.tool_choice: Any = "auto"
        self.parallel_tool_calls = True
        self._output_tool: AnyTool | None = None

    @property
    def name(self) -> str:
        return self.config.backend.name

    @property
    def supports_tools(self) -> bool:
        """False once the server has reported that the model has no native tool calling."""
        return self.config.backend.supports_tools

    @property
    def quirks(self) -> frozenset[str]:
        """The request adjustments in effect: the provider's, and those learned from errors."""
        return frozenset(self.config.backend.quirks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def create_config(
        self, dialect: str = "auto", context_window: int | None = None
    ) -> ModelConfig:
        """Return `config` with an agent's `dialect` and `context_window` applied."""
        if dialect not in DIALECT_NAMES:
            raise UsageError(f"Unknown dialect {dialect!r}. Use {', '.join(DIALECT_NAMES)}.")
        config = replace(self.config, context_window=context_window or self.config.context_window)
        if dialect == "auto":
            return config
        fallbacks = tuple(
            replace(each, dialect=dialect) if each.dialect == "auto" else each
            for each in config.fallbacks
        )
        return replace(config, dialect=dialect, fallbacks=fallbacks)

    def with_fallbacks(self, fallbacks: Iterable[Model | str]) -> Self:
        """Return a model that tries `fallbacks` after an outage, rate limit or quota error."""
        if isinstance(fallbacks, str) or not isinstance(fallbacks, Iterable):
            fallbacks = [fallbacks]
        configs = list(self.config.fallbacks)
        for each in fallbacks:
            config = (each if isinstance(each, Model) else Model(each)).config
            configs += [replace(config, fallbacks=()), *config.fallbacks]
        model = copy(self)
        model.config = replace(self.config, fallbacks=tuple(configs))
        return model

    def bind_tools(
        self, tools: Iterable[Any], *, tool_choice: Any = "auto", parallel_tool_calls: bool = True
    ) -> Self:
        """Return a model that is offered `tools`: tools, functions, Pydantic models or dicts.

        `tool_choice` is `auto`, `none`, `required`, or the one tool to call.
        """
        model = copy(self)
        model.tools, model._output_tool = Toolset(tools), None
        model.tool_choice = parse_tool_choice(tool_choice, model.tools)
        model.parallel_tool_calls = parallel_tool_calls
        return model

    def with_structured_output(self, output_type: Any) -> Self:
        """Return a model whose responses are values of `output_type`, or a `ReplyError`."""
        model = copy(self)
        model._output_tool = create_output_tool(output_type)
        return model

    def invoke(self, input: Input) -> Any:
        """Return the response to a question or a list of messages: a `Message`, or the output."""
        return blocking.run_program(self._create_program(input))

    async def ainvoke(self, input: Input) -> Any:
        """The async form of `invoke`."""
        return await aio.run_program(self._create_program(input))

    def stream(self, input: Input) -> Generator[StreamEvent[Any]]:
        """Yield the events of a response. The last is `done`, with what `invoke` returns."""
        return blocking.stream_program(self._create_program(input))

    def astream(self, input: Input) -> AsyncGenerator[StreamEvent[Any]]:
        """The async form of `stream`."""
        return aio.stream_program(self._create_program(input))

    def _create_program(self, input: Input) -> Program[Any]:
        request = self._request_output if self._output_tool else self._request_message
        return partial(request, parse_input(input))

    async def _request_output(self, messages: list[Message], executor: LocalExecutor) -> Any:
        config = AgentConfig(self.config, Toolset(), limits=Limits(), output_tool=self._output_tool)
        request = RunRequest("", RunStarted(self.name, messages))
        return (await execute_run(executor, config, MemoryJournal(), (), request)).output

    async def _request_message(self, messages: list[Message], executor: LocalExecutor) -> Message:
        request = ModelRequest(
            messages,
            self.tools.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            executor.is_streaming,
            hosted_tools=self.tools.hosted_tools,
        )
        emitter = EventEmitter(executor, EventLog())
        completion = CompletionRequest(self.config, request, self.tools)
        message = (await request_valid_completion(executor, emitter, completion)).message
        for call in message.tool_calls:
            await emitter.emit(ToolCallRequested(call.id, call.name, call.args))
        return message


def parse_tool_choice(choice: Any, tools: Toolset) -> Any:
    """Return `choice` as `auto`, `none`, `required` or one of `tools`."""
    match choice:
        case None | False | "auto":
            return "auto"
        case "none":
            return "none"
        case True | "required" | "any" if tools.tools or tools.hosted_tools:
            return "required"
        case str(name) | {"function": {"name": name}} | {"name": name} | Tool(name=name):
            pass
        case _:
            name = as_tool(choice).name
    if chosen := tools.find(name):
        return chosen
    raise UsageError(
        f"tool_choice {name!r} is not among the tools. Use auto, none, required, or one of "
        f"{[each.name for each in tools]}."
    )
