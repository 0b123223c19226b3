"""Use a LangChain tool as a Ferrule tool. Import this module only when one is passed.

Calls go through the tool's own `invoke`, so its validators, callbacks and error handlers run.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, wraps
from typing import Any, get_args, get_origin

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    ToolException,
)
from langchain_core.tools import Tool as SingleInputTool
from pydantic import BaseModel, ValidationError, create_model

from ferrule.errors import ToolError, UsageError
from ferrule.tools.callables import read_signature, unwrap
from ferrule.tools.coercion import Problem
from ferrule.tools.context import Context
from ferrule.tools.failure_classifier import is_outcome_unknown
from ferrule.tools.hints import AnnotationScope
from ferrule.tools.parameters import ClassParameters, Parameters, SchemaParameters, ValidatedFields
from ferrule.tools.schemas import Schema

_MISSING = sentinel("_MISSING")


class _InjectedArgument:
    """An argument that the program supplies. `key` is its name in the tool's input."""

    def __init__(self, key: str, metadata: list[Any], is_required: bool) -> None:
        self.key = key
        self.is_call_id = _has_marker(metadata, InjectedToolCallId)
        self.is_required = is_required


class LangChainParameters(Parameters):
    """The parameters of a LangChain tool, without the injected ones. `function` invokes it."""

    def __init__(self, langchain_tool: BaseTool) -> None:
        self._tool = _exclude_unknown_outcomes(langchain_tool)
        self._injected: dict[str, _InjectedArgument] = {}
        self._framework_names: set[str] = set()
        implementation, is_async = _select_implementation(langchain_tool)
        if is_async:
            self._tool = _contain_system_exit(self._tool)
        self._read_signature(implementation)
        self._visible = self._build_visible_parameters()
        self.takes_context = bool(self._injected or self._framework_names)
        has_only_call_id = all(map(self._is_call_id, self._injected))
        self.uses_deps = bool(self._framework_names) or not has_only_call_id
        self.schema = self._visible.schema
        self.description = langchain_tool.description
        self.function: Callable[..., Any] = self._ainvoke_tool if is_async else self._invoke_tool

    def _read_signature(self, implementation: Any) -> None:
        """Find the injected parameters, which an explicit `args_schema` need not mention."""
        scope = AnnotationScope(unwrap(implementation)[-1])
        for parameter in read_signature(implementation):
            try:
                annotation = scope.evaluate_annotation(parameter.annotation)
            except NameError:
                continue
            name, metadata = parameter.name, list(get_args(annotation)[1:])
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_runtime = (
                getattr(get_origin(annotation) or annotation, "__name__", "") == "ToolRuntime"
            )
            if annotation is RunnableConfig or (is_variadic and not self._tool.args_schema):
                self._framework_names.add(name)
            elif is_runtime or _has_marker(metadata, InjectedToolArg):
                is_required = parameter.default is parameter.empty
                self._injected[name] = _InjectedArgument(name, metadata, is_required)

    def _build_visible_parameters(self) -> Parameters:
        tool = self._tool
        if isinstance(tool, SingleInputTool) and tool.args_schema is None:
            return self._build_schema_parameters(
                {"properties": tool.args, "required": [*tool.args]}
            )
        if isinstance(tool.args_schema, dict):
            return self._build_schema_parameters(tool.args_schema)
        model: Any = tool.get_input_schema()
        visible_names = tool.args.keys()
        if not issubclass(model, BaseModel):  # a Pydantic 1 model
            for name, field in model.__fields__.items():
                if name not in visible_names and field.alias not in visible_names:
                    self._injected.setdefault(name, _InjectedArgument(name, [], field.required))
            return self._build_schema_parameters(tool.tool_call_schema.schema())  # type: ignore[union-attr]
        fields: dict[str, Any] = {}
        for name, field in model.model_fields.items():
            if name in self._injected or _has_marker(field.metadata, InjectedToolArg):
                key, is_required = field.alias or name, field.is_required()
                metadata = [InjectedToolCallId] if self._is_call_id(name) else field.metadata
                self._injected[name] = _InjectedArgument(key, metadata, is_required)
            elif name not in self._framework_names:
                fields[name] = (field.annotation, field)
        if len(fields) < len(model.model_fields):
            # The model's validators may read injected fields, so they run only in `invoke`.
            model = create_model(model.__name__, __config__=model.model_config, **fields)
        return ClassParameters(model)

    def _is_call_id(self, name: str) -> bool:
        return name in self._injected and self._injected[name].is_call_id

    def _build_schema_parameters(self, schema: Schema) -> Parameters:
        schema = {"properties": {}} if not schema else dict(schema)
        if "properties" in schema:
            properties = schema["properties"].items()
            schema["properties"] = {k: v for k, v in properties if k not in self._injected}
        if "required" in schema:
            schema["required"] = [key for key in schema["required"] if key not in self._injected]
        # LangChain fills in no defaults for a JSON Schema, which often describes a remote tool.
        parameters = SchemaParameters(self._tool.name, schema, fill_defaults=False)
        parameters.check_schema()
        return parameters

    @property
    def names(self) -> set[str]:
        return self._visible.names

    @cached_property
    def decimal_schema(self) -> Schema | None:
        return self._visible.decimal_schema

    @cached_property
    def _injected_keys(self) -> set[str]:
        return {*self._injected, *(argument.key for argument in self._injected.values())}

    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        values, problems = self._visible.validate(args)
        problems += [((key,), "is not a parameter") for key in args if key in self._injected_keys]
        return values, problems

    def build_args_model(self, name: str) -> Any:
        return self._visible.build_args_model(name)

    def call(
        self, fn: Callable[..., Any], values: dict[str, Any], context: Context[Any] | None
    ) -> Any:
        # LangChain validates its input, and a validator must not be applied to its own output.
        return fn(
            context, **(values.coerced_args if isinstance(values, ValidatedFields) else values)
        )

    def _invoke_tool(self, context: Context[Any] | None = None, /, **arguments: Any) -> Any:
        with self._hide_injected_values():
            return _unwrap_result(self._tool.invoke(*self._build_input(context, arguments)))

    async def _ainvoke_tool(self, context: Context[Any] | None = None, /, **arguments: Any) -> Any:
        with self._hide_injected_values():
            return _unwrap_result(await self._tool.ainvoke(*self._build_input(context, arguments)))

    @contextmanager
    def _hide_injected_values(self) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            if not self._injected or error.__context__:
                raise
            # Pydantic's own message quotes the input.
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError(f"{self._tool.name} failed validation. {'; '.join(problems)}") from None

    def _build_input(
        self, context: Context[Any] | None, arguments: dict[str, Any]
    ) -> tuple[Any, RunnableConfig | None]:
        """Return the input and the config for `invoke`."""
        tool, context = self._tool, context or Context.create_standalone(None)
        arguments = {k: v for k, v in arguments.items() if k not in self._injected_keys}
        for name, argument in self._injected.items():
            value = (
                context.idempotency_key if argument.is_call_id else _get_entry(context.deps, name)
            )
            if value is not _MISSING:
                arguments[argument.key] = value
            elif argument.is_required:
                raise UsageError(
                    f"{tool.name} was not run: its injected argument {name!r} has no value. Pass "
                    f"deps={{{name!r}: ...}}, or deps that have the attribute {name}."
                )
        configurable = _get_entry(context.deps, "configurable")
        config = None if configurable is _MISSING else RunnableConfig(configurable=configurable)
        # A plain dict preserves the result's type. Only a ToolCall has an id and an error status,
        # and LangChain would mistake arguments that contain "type": "tool_call" for one.
        if (
            tool.handle_tool_error
            or tool.handle_validation_error
            or any(map(self._is_call_id, self._injected))
            or arguments.get("type") == "tool_call"
        ):
            call = {"type": "tool_call", "id": context.idempotency_key, "name": tool.name}
            return call | {"args": arguments}, config
        return arguments, config


def _exclude_unknown_outcomes(tool: BaseTool) -> BaseTool:
    """Return `tool` with a `handle_tool_error` that does not report a timeout as a failure."""
    handler = tool.handle_tool_error
    if not handler:
        return tool

    def handle_error(error: ToolException) -> Any:
        if is_outcome_unknown(error):
            raise error
        if callable(handler):
            return handler(error)
        return handler if isinstance(handler, str) else str(error) or "Tool execution error"

    return tool.model_copy(update={"handle_tool_error": handle_error})


def _contain_system_exit(tool: BaseTool) -> BaseTool:
    """Return `tool` with an `_arun` that converts `SystemExit` to an ordinary exception.

    LangChain awaits `_arun` in a new task, from which `SystemExit` would stop the event loop.
    """

    @wraps(tool._arun)
    async def call_arun(*args: Any, **kwargs: Any) -> Any:
        try:
            return await tool._arun(*args, **kwargs)
        except SystemExit as error:
            raise RuntimeError(f"SystemExit: {error}") from error

    guarded = tool.model_copy()
    vars(guarded)["_arun"] = call_arun
    return guarded


def _select_implementation(tool: BaseTool) -> tuple[Any, bool]:
    """Return the function that implements `tool`, and whether it is async."""
    if isinstance(tool, StructuredTool | SingleInputTool) and (tool.func or tool.coroutine):
        return (tool.func, False) if tool.func else (tool.coroutine, True)
    # `_run` and `_arun` are the documented methods that a subclass implements. `_run` is abstract,
    # so an async-only tool defines one that raises.
    has_async_method = type(tool)._arun is not BaseTool._arun and not _is_stub(tool._arun)
    return (tool._arun, True) if has_async_method else (tool._run, False)


def _is_stub(method: Any) -> bool:
    return "NotImplementedError" in inspect.unwrap(method).__code__.co_names


def _has_marker(metadata: list[Any], marker: type) -> bool:
    return any(
        issubclass(item if isinstance(item, type) else type(item), marker) for item in metadata
    )


def _get_entry(deps: Any, name: str) -> Any:
    return deps.get(name, _MISSING) if isinstance(deps, Mapping) else getattr(deps, name, _MISSING)


def _unwrap_result(result: Any) -> Any:
    if not isinstance(result, ToolMessage):
        return result
    if result.status == "error":
        raise ToolError(str(result.text))
    return result.content
