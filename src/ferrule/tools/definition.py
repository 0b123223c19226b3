"""The `Tool` class, and the functions that create one."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property, partial
from inspect import isawaitable, ismethod
from types import CodeType, MethodType
from typing import Any, Concatenate, Self, TypedDict, Unpack, overload

from ferrule.errors import (
    ArgumentError,
    ToolDefinitionError,
    ToolError,
    UnknownOutcomeError,
    UsageError,
)
from ferrule.messages import ToolCall
from ferrule.tools import running
from ferrule.tools.approval import ApprovalOption, ApprovalPredicate
from ferrule.tools.callables import is_async, is_langchain_instance, unwrap
from ferrule.tools.coercion import Problem, format_problems
from ferrule.tools.context import Context
from ferrule.tools.function import FunctionParameters
from ferrule.tools.names import wire_name
from ferrule.tools.parameters import ClassParameters, Parameters, SchemaParameters, has_fields
from ferrule.tools.schemas import Schema, format_properties, format_value, hash_schema
lazy from ferrule.tools.langchain import LangChainParameters

ToolArguments = Mapping[str, Any] | ToolCall | None

_MAX_SIGNATURE_LENGTH = 2000


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `tool` and `Tool.from_schema`."""

    name: str | None
    description: str | None
    read_only: bool
    idempotent: bool
    approval: ApprovalOption
    timeout: float | None
    enabled: bool | Callable[[Context[Any]], object]
    return_direct: bool
    max_retries: int


class Tool[**P, R]:
    """A function that a model can call. Create one with `tool` or `Tool.from_schema`."""

    protocol_fields: Mapping[str, Mapping[str, Any]] = frozendict()
    """Additional fields of the definition, by the name of the protocol that receives them."""

    def __init__(
        self,
        fn: Callable[P, R] | None,
        parameters: Parameters,
        name: str | None,
        description: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        approval: ApprovalOption = False,
        timeout: float | None = None,
        enabled: bool | Callable[[Context[Any]], object] = True,
        return_direct: bool = False,
        max_retries: int = 0,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or name == "<lambda>":
            raise ToolDefinitionError(
                'a tool needs a name. Pass one: tool(fn, name="what_it_does").'
            )
        if not isinstance(description, str | None):
            raise ToolDefinitionError(f"the description of {name} must be a string.")
        if timeout is not None and (type(timeout) not in (int, float) or not 0 < timeout < 1e9):
            raise ToolDefinitionError(
                f"the timeout of {name} must be a positive number of seconds under 1e9, or None "
                f"for no limit, not {timeout!r}."
            )
        if not isinstance(enabled, bool) and (not callable(enabled) or is_async(enabled)):
            raise ToolDefinitionError(
                f"The enabled option of {name} must be a bool or a sync function of a Context."
            )
        if type(max_retries) is not int or max_retries < 0:
            raise ToolDefinitionError(
                f"The max_retries of {name} must be a non-negative integer, not {max_retries!r}."
            )
        if max_retries and not (read_only or idempotent):
            raise ToolDefinitionError(
                f"max_retries could repeat an effect of {name}. It requires read_only=True or "
                "idempotent=True."
            )
        self.fn = fn
        self.name = self.__name__ = name
        self.wire_name = wire_name(name)
        self.description = self.__doc__ = description or parameters.description
        self.parameters = parameters.schema
        self.read_only = read_only
        self.idempotent = idempotent
        self.approval = approval
        self.timeout = timeout
        self.enabled = enabled
        self.return_direct = return_direct
        self.max_retries = max_retries
        self.takes_context = parameters.takes_context
        self._parameters = parameters
        self.approval_predicate = (
            None
            if isinstance(approval, bool)
            else ApprovalPredicate(approval, name, parameters.names)
        )
        self.output_schema: Schema | None = None
        """The JSON Schema of the result, if a remote service declares one."""
        self._strict: bool | None = None
        layers = [] if fn is None else unwrap(fn)
        self.is_async = any(map(is_async, layers))
        # A sync wrapper of an async function may return the coroutine or run its own event
        # loop. Both work on a thread.
        outermost = next((layer for layer in layers if hasattr(layer, "__code__")), None)
        self._start_on_thread = self.is_async and not is_async(outermost)
        if fn is not None:
            self.__wrapped__ = fn
            self.__module__ = getattr(fn, "__module__", __name__)
            self.__qualname__: str = getattr(fn, "__qualname__", name)

    @staticmethod
    def from_schema[T](
        schema: Mapping[str, Any],
        fn: Callable[..., T] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool[..., T]:
        """Create a tool from an OpenAI, Anthropic or MCP definition. `fn` takes keywords."""
        spec = schema.get("function", schema) if isinstance(schema, Mapping) else None
        if not isinstance(spec, Mapping) or not (spec.get("name") or options.get("name")):
            raise ToolDefinitionError(
                f"{format_value(schema)} is not a tool definition. Write it as "
                '{"name": ..., "description": ..., "parameters": {"type": "object", ...}}.'
            )
        options["name"] = name = options.get("name") or spec["name"]
        options["description"] = options.get("description") or spec.get("description")
        if fn is not None and not callable(fn):
            raise ToolDefinitionError(f"the function of {name} is not callable.")
        json_schema = spec.get("parameters") or spec.get("input_schema") or spec.get("inputSchema")
        other_values = (value for key, value in spec.items() if key != "outputSchema")
        if not json_schema and any(
            type(v) is dict and "properties" in v for v in (spec, *other_values)
        ):
            raise ToolDefinitionError(f'the schema of {name} must be under the key "parameters".')
        parameters = SchemaParameters(name, json_schema or {"properties": {}})
        if fn is not None:  # without a function the schema is only sent, and a server may accept it
            parameters.check_schema()
        new_tool = Tool(fn, parameters, **options)
        new_tool._strict = spec.get("strict")
        return new_tool

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The tool definition in the Chat Completions format."""
        description = self.description
        if self.wire_name != self.name:
            description = f"{self.name}: {description}" if description else self.name
        function = {
            "name": self.wire_name,
            "description": description,
            "parameters": self.parameters,
        }
        strict = {} if self._strict is None else {"strict": self._strict}
        return {"type": "function", "function": function | strict}

    @property
    def args(self) -> dict[str, Schema]:
        """The JSON Schema of each parameter."""
        properties: dict[str, Schema] = self.parameters.get("properties", {})
        return properties

    @property
    def decimal_schema(self) -> Schema | None:
        """The schema of the arguments that are `Decimal`, whose digits a parser must keep."""
        return self._parameters.decimal_schema

    @property
    def takes_exact_numbers(self) -> bool:
        """Whether a parser must return a `Decimal` for each number that a float would alter."""
        return self._parameters.takes_exact_numbers

    @cached_property
    def args_schema(self) -> Any:
        """The parameters as a Pydantic model."""
        return self._parameters.build_args_model(self.wire_name)

    @cached_property
    def signature(self) -> str:
        """The call signature, as in `get_weather(city: string, unit?: "C" | "F")`."""
        fields = format_properties(self.parameters, self.parameters)
        if len(fields) > _MAX_SIGNATURE_LENGTH:
            fields = format_properties(self.parameters, self.parameters, depth=3)
        is_truncated = len(fields) > _MAX_SIGNATURE_LENGTH
        return f"{self.wire_name}({fields[:_MAX_SIGNATURE_LENGTH]}{'...' * is_truncated})"

    @cached_property
    def fingerprint(self) -> str:
        """A stored hash of the schema and the safety options. Descriptions do not affect it."""
        flags = (self.read_only, self.idempotent, self.approval is not False)
        schema = self._parameters.declared_schema or self.parameters
        return hash_schema(schema, [bool(flag) for flag in flags])

    def __repr__(self) -> str:
        return f"<Tool {self.signature}>"

    def __reduce__(self) -> str:
        # Like a function, a tool is pickled by name and is not copied.
        return self.__qualname__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        keywords = self._parameters.fill_field_defaults(
            args[1:] if self._parameters.unbound_parameter else args, kwargs
        )
        result: R = self._get_function()(*args, **keywords)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__[T, **Q](
        self: Tool[Concatenate[T, Q], R], instance: T, owner: type | None = None
    ) -> Tool[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if not self._parameters.unbound_parameter:
            return self
        if self._parameters.unbound_parameter == "cls" and not isinstance(instance, type):
            instance = owner
        if instance is None:
            return self
        bound = object.__new__(Tool)
        vars(bound).update(vars(self))
        bound.fn = bound.__wrapped__ = MethodType(self._get_function(), instance)
        bound._parameters = copy(self._parameters)
        bound._parameters.unbound_parameter = ""
        return bound

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return the Python values for `args`, or raise `ArgumentError` with text for the model."""
        problems: list[Problem]
        if type(args) is dict or isinstance(args, Mapping):
            values, problems = self._parameters.validate(args if type(args) is dict else dict(args))
            if not problems:
                return values
        else:
            problems = [((), f"must be a JSON object, not {format_value(args)}")]
        raise ArgumentError(
            f"{self.wire_name} was not run: {format_problems(problems)}.\n"
            f"Call it as {self.signature}."
        )

    def is_enabled(self, context: Context[Any]) -> bool:
        """Return whether the run that `context` describes may use this tool."""
        decision = self.enabled(context) if callable(self.enabled) else self.enabled
        if isawaitable(decision):  # It is truthy, whatever its result would be.
            raise UsageError(
                f"The enabled option of {self.name} returned an awaitable, not a bool."
            )
        return bool(decision)

    def needs_approval(self, values: dict[str, Any], context: Context[Any] | None = None) -> bool:
        """Return whether a call with `values` needs approval. It does if the predicate raises."""
        if self.approval_predicate is None:
            return bool(self.approval)
        try:
            decision = self.approval_predicate(values, context or Context(None))
            return isawaitable(decision) or bool(decision)
        except Exception:
            return True

    @cached_property
    def uses_context(self) -> bool:
        """Whether the function or its approval predicate takes a `Context`."""
        predicate = self.approval_predicate
        return self.takes_context or bool(predicate and predicate.takes_context)

    @property
    def uses_deps(self) -> bool:
        """Whether the function or its approval predicate may read `Context.deps`."""
        predicate = self.approval_predicate
        function_uses_deps = self.takes_context and self._parameters.uses_deps
        return function_uses_deps or bool(predicate and predicate.takes_context)

    @cached_property
    def reports_progress(self) -> bool:
        """Whether the function's own code refers to `Context.report_progress`."""
        layers = unwrap(self.fn) if self.takes_context else []
        return any(
            _references_name(layer.__code__, "report_progress")
            for layer in layers
            if hasattr(layer, "__code__")
        )

    def call(self, values: dict[str, Any], context: Context[Any] | None = None) -> Any:
        """Call the function with validated `values`. An async tool returns a coroutine."""
        if self.is_async:
            start = partial(self._parameters.call, self._get_function(), values, context)
            return running.await_result(start, in_thread=self._start_on_thread)
        return running.collect_result(self._parameters.call(self._get_function(), values, context))

    def invoke(self, args: ToolArguments = None, *, deps: Any = None) -> Any:
        """Validate `args` and run the tool, sync or async. No approval is requested."""
        if self.timeout is not None:
            return running.run_sync(self.ainvoke(args, deps=deps))
        result = self._bind_arguments(args, deps)()
        return running.run_sync(result) if isawaitable(result) else result

    run = invoke

    async def ainvoke(self, args: ToolArguments = None, *, deps: Any = None) -> Any:
        """The async form of `invoke`. A sync tool runs on a thread."""
        result = running.await_result(self._bind_arguments(args, deps), in_thread=not self.is_async)
        try:
            return await running.await_with_timeout(result, self.timeout)
        except running.ToolTimeoutError:
            raise self._create_timeout_error() from None

    def _bind_arguments(self, args: ToolArguments, deps: Any) -> Callable[[], Any]:
        self._require_bound()
        if isinstance(args, ToolCall):
            args = args.args
        context = Context.create_standalone(deps) if self.takes_context else None
        return partial(self.call, self.validate({} if args is None else args), context)

    def _get_function(self) -> Callable[..., Any]:
        if self.fn is None:
            raise UsageError(
                f"{self.name} is only a schema. To execute it, use Tool.from_schema(schema, fn)."
            )
        return self.fn

    def _require_bound(self) -> None:
        if self._parameters.unbound_parameter:
            raise ToolDefinitionError(
                f"{self.name} is an unbound method. Access it from an instance, not from the class."
            )

    def _create_timeout_error(self) -> ToolError:
        text = f"{self.name} did not finish within {self.timeout} seconds."
        if self.read_only or self.idempotent:
            return ToolError(text)
        return UnknownOutcomeError(f"{text} It may still take effect.")


AnyTool = Tool[..., Any]


@overload
def tool[**P, R](fn: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool[**P, R](
    fn: str | None = None, /, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Create a tool from a function: `@tool`, `@tool("name", read_only=True)` or `tool(fn)`.

    `read_only` declares no effects, and `idempotent` that they are safe to repeat. `approval`,
    a bool or a predicate on the arguments, makes a call wait for a person. `timeout` is in seconds.
    `enabled`, a bool or a predicate on the `Context`, selects the runs that may use the tool.
    `return_direct` makes the result the run's output. `max_retries` repeats a failed call.
    """
    if unknown_names := options.keys() - ToolOptions.__optional_keys__:
        raise ToolDefinitionError(
            f"tool has no option {min(unknown_names)!r}. "
            f"It takes {', '.join(ToolOptions.__annotations__)}."
        )
    if fn is None or isinstance(fn, str):
        return partial(tool, **({"name": fn} | options))
    if isinstance(fn, Tool):
        new_tool = Tool(fn.fn, fn._parameters, **_inherit_options(fn, fn._parameters, options))
        new_tool._strict = fn._strict
        return new_tool
    if isinstance(fn, classmethod | staticmethod):
        fn = fn.__func__
    parameters: Parameters
    if is_langchain_instance(fn, "BaseTool"):
        parameters = LangChainParameters(fn)
        options = {
            "return_direct": fn.return_direct,
            **options,
            "name": options.get("name") or fn.name,
        }
        fn = parameters.function
    elif has_fields(fn):
        parameters = ClassParameters(fn)
    elif callable(fn) and not isinstance(fn, type):
        parameters = FunctionParameters(fn)
    else:
        subject = (
            f"the class {fn.__name__}" if isinstance(fn, type) else f"a {type(fn).__name__} value"
        )
        raise ToolDefinitionError(
            f"cannot create a tool from {subject}. Pass a function (without calling it), "
            "a bound method, a Pydantic model, a LangChain tool or a tool definition."
        )
    for layer in unwrap(fn):
        if isinstance(layer, Tool):  # a partial or a decorator must keep the approval option
            return Tool(fn, parameters, **_inherit_options(layer, parameters, options))
    options["name"] = options.get("name") or _get_callable_name(fn)
    return Tool(fn, parameters, **options)


def as_tool(item: Any) -> Tool[..., Any]:
    """Convert a function, Pydantic model, LangChain tool or tool definition to a `Tool`."""
    if ismethod(item) and isinstance(item.__func__, Tool):  # @classmethod above @tool
        item = item.__func__.__get__(item.__self__)
    if isinstance(item, Mapping):
        return Tool.from_schema(item)
    if item is None or isinstance(item, str):
        raise ToolDefinitionError(
            f"{format_value(item)} is not a tool. Pass the function itself, without calling it."
        )
    new_tool: Tool[..., Any] = item if isinstance(item, Tool) else tool(item)
    new_tool._require_bound()
    return new_tool


def _inherit_options(
    original: Tool[..., Any], parameters: Parameters, options: ToolOptions
) -> dict[str, Any]:
    """Return the options of `original`, overridden by `options`."""
    inherited = {key: getattr(original, key) for key in ToolOptions.__optional_keys__}
    if callable(original.approval) and parameters.names != original._parameters.names:
        inherited["approval"] = True  # the predicate would not receive the bound values
    return {**inherited, **options, "name": options.get("name") or original.name}


def _get_callable_name(fn: Any) -> str:
    while isinstance(fn, partial) and not hasattr(fn, "__name__"):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def _references_name(code: CodeType, name: str) -> bool:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in code.co_names or any(_references_name(each, name) for each in nested)
