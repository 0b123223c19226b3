"""The parameters of a tool that is defined by a function's signature."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from inspect import Parameter
from os.path import basename
from typing import Any, Unpack, get_args, get_origin

from ferrule.errors import ToolDefinitionError
from ferrule.tools.callables import find_docstring, read_signature, takes_self, unwrap
from ferrule.tools.coercion import Coercer, Problem
from ferrule.tools.context import Context
from ferrule.tools.docstrings import parse_docstring
from ferrule.tools.hints import AnnotationScope
from ferrule.tools.parameter_spec import EMPTY, ParameterSpec
from ferrule.tools.parameters import Parameters
from ferrule.tools.schema_graph import SchemaGraph
from ferrule.tools.schemas import ALIASES, LENIENT, Schema, remove_keywords
lazy from ferrule.tools.type_adapter import build_model

_PLACEHOLDER_NAME = "_"
_OMITTED = sentinel("_OMITTED")  # the default of an optional key of `**kwargs: Unpack[...]`
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class FunctionParameters(Parameters):
    """The parameters of any callable. Bound values, `self`, `_` and a `Context` are hidden."""

    _var_keyword: ParameterSpec | None = None
    _var_positional_name = ""

    def __init__(self, fn: Any) -> None:
        layers = unwrap(fn)
        innermost = layers[-1]
        self._fn = fn
        self._specs: list[ParameterSpec] = []
        self._context_names: list[str] = []
        self._placeholder_values: dict[str, Any] = {}
        self._signature = read_signature(fn)
        hidden = {key for layer in layers if isinstance(layer, partial) for key in layer.keywords}
        instances = [layer.__self__ for layer in layers if inspect.ismethod(layer)]
        if not instances and takes_self(innermost, self._signature):
            self.unbound_parameter = self._signature.pop(0).name
        if self.unbound_parameter or instances:
            hidden.add(self.unbound_parameter or "self")
        scope = AnnotationScope(innermost, *instances[:1])
        for parameter in self._signature:
            try:
                if parameter.name not in hidden:
                    self._add_parameter(parameter, scope)
            except Exception as error:
                raise _create_definition_error(parameter.name, innermost, error) from error
        scope.clear_locals()
        self.takes_context = bool(self._context_names)
        self._hidden_names = (*hidden, *self._context_names)
        names = hidden | {parameter.name for parameter in self._signature}
        self.description, self._descriptions = parse_docstring(find_docstring(layers), names)
        self.schema = self._build_schema(mark_decimals=False)
        if self._var_keyword or not all(spec.is_json_type for spec in self._specs):
            self.schema = remove_keywords(self.schema, ALIASES, LENIENT)

    def _add_parameter(self, parameter: Parameter, scope: AnnotationScope) -> None:
        name, kind, default = parameter.name, parameter.kind, parameter.default
        annotation = scope.evaluate_annotation(parameter.annotation)
        if scope.is_context(annotation):
            self._context_names.append(name)
        elif name == _PLACEHOLDER_NAME:
            if kind not in _VARIADIC_KINDS:
                self._placeholder_values[name] = None if default is EMPTY else default
        elif kind not in _VARIADIC_KINDS:
            self._specs.append(ParameterSpec(name, annotation, default, scope))
        elif kind is Parameter.VAR_POSITIONAL:
            self._var_positional_name = name
            item_type = Any if annotation is EMPTY else annotation
            self._specs.append(ParameterSpec(name, list[item_type], [], scope))  # type: ignore[valid-type]
        elif get_origin(annotation) is Unpack:
            fields = scope.get_typed_dict_fields(*get_args(annotation))
            for key, (hint, is_required) in fields.items():
                self._specs.append(
                    ParameterSpec(key, hint, EMPTY if is_required else _OMITTED, scope)
                )
        else:
            self._var_keyword = ParameterSpec(name, annotation, EMPTY, scope)

    def _build_schema(self, mark_decimals: bool) -> Schema:
        definitions: Schema = {}

        def build_property(spec: ParameterSpec) -> Schema:
            description = self._descriptions.get(spec.name, "")
            return spec.build_property(description, definitions, mark_decimals)

        properties = {spec.key: build_property(spec) for spec in self._specs}
        schema: Schema = {"type": "object", "properties": properties}
        if required := [spec.key for spec in self._specs if spec.is_required]:
            schema["required"] = required
        if self._var_keyword:
            schema["additionalProperties"] = build_property(self._var_keyword) or True
        if definitions:
            schema["$defs"] = definitions
        return schema

    @cached_property
    def decimal_schema(self) -> Schema | None:
        has_decimal = any(
            spec and spec.decimal_schema for spec in (*self._specs, self._var_keyword)
        )
        return self._build_schema(mark_decimals=True) if has_decimal else None

    @cached_property
    def _graph(self) -> SchemaGraph:
        schema = self._build_schema(mark_decimals=True)
        # Forbidding the hidden names keeps a model from setting them through **kwargs.
        hidden = dict.fromkeys(self._hidden_names, False)
        placeholders = dict.fromkeys(self._placeholder_values, True)
        schema["properties"] = hidden | placeholders | schema["properties"]
        schema[ALIASES] = {spec.name: spec.key for spec in self._specs}
        return SchemaGraph(schema)

    @cached_property
    def _json_type_keys(self) -> set[str]:
        return {spec.key for spec in self._specs if spec.is_json_type}

    @cached_property
    def _positional_names(self) -> list[str]:
        """The parameters that cannot be passed by keyword."""
        flags = self._fn.__code__.co_flags if hasattr(self._fn, "__code__") else 0
        rejects_keywords = flags & inspect.CO_VARARGS and not flags & inspect.CO_VARKEYWORDS
        # A singledispatch function selects its implementation by a positional argument.
        is_all = self._var_positional_name or rejects_keywords or hasattr(self._fn, "dispatch")
        last_kind = Parameter.POSITIONAL_OR_KEYWORD if is_all else Parameter.POSITIONAL_ONLY
        return [parameter.name for parameter in self._signature if parameter.kind <= last_kind]

    @property
    def names(self) -> set[str]:
        return {spec.name for spec in self._specs}

    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        coercer = Coercer(self._graph, float_parameters=self._json_type_keys)
        coerced, problems = coercer.coerce_arguments(args)
        non_json_keys = coercer.non_json_parameters
        values: dict[str, Any] = {}
        for spec in self._specs:
            key = spec.key
            if key not in coerced:
                if not problems and spec.default is not _OMITTED:
                    values[spec.name] = spec.create_default(values)
            elif spec.is_json_type and key not in non_json_keys:
                values[spec.name] = coerced.pop(key)
            else:
                is_json = key not in non_json_keys
                values[spec.name] = spec.adapter.validate(
                    coerced.pop(key), (key,), problems, is_json
                )
        if extra := self._var_keyword:
            for key, value in coerced.items():
                if key in values:  # passed both by alias and by name
                    problems.append(((key,), "is not a parameter"))
                elif key not in self._placeholder_values:
                    if extra.schema:
                        value = extra.adapter.validate(
                            value, (key,), problems, key not in non_json_keys
                        )
                    values[key] = value
        return values, problems

    def call(
        self, fn: Callable[..., Any], values: dict[str, Any], context: Context[Any] | None
    ) -> Any:
        keywords = values | self._placeholder_values
        for name in self._context_names:
            keywords[name] = Context(None) if context is None else context
        positional = [keywords.pop(name) for name in self._positional_names]
        if self._var_positional_name:
            positional += keywords.pop(self._var_positional_name, ())
        return fn(*positional, **keywords)

    def fill_field_defaults(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        # For a default that is written as Field(...), Python would pass the FieldInfo itself.
        for spec in self._specs:
            if spec.has_field_default and spec.name not in kwargs:
                positional_names = [p.name for p in self._signature if p.kind < p.VAR_POSITIONAL]
                if spec.name not in positional_names[: len(args)]:
                    if spec.is_required:
                        raise TypeError(f"missing a required argument: {spec.name!r}")
                    kwargs[spec.name] = spec.create_default(kwargs)
        return kwargs

    def build_args_model(self, name: str) -> Any:
        fields = {}
        for spec in self._specs:
            keywords: dict[str, Any] = {
                "description": spec.description or self._descriptions.get(spec.name)
            }
            if spec.default_factory:
                keywords["default_factory"] = spec.default_factory
            elif not spec.is_required:
                keywords["default"] = spec.default
            fields[spec.key] = (spec.annotation, keywords)
        return build_model(name, fields, allow_extra=bool(self._var_keyword))


def _create_definition_error(name: str, fn: Any, error: Exception) -> ToolDefinitionError:
    code = getattr(fn, "__code__", None)
    location = f" ({basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    reason = str(error).partition("\n")[0].rstrip(".")
    if isinstance(error, NameError):
        reason += ". Define or import the type before the tool, and not under TYPE_CHECKING"
    return ToolDefinitionError(
        f"cannot describe parameter {name!r} of {getattr(fn, '__name__', 'the tool')}{location}: "
        f"{reason}{'' if reason.endswith('?') else '.'}"
    )
