"""The `Parameters` interface, and its implementations for JSON Schemas and classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, get_origin

lazy from pydantic import model_validator

from ferrule.errors import ToolDefinitionError
from ferrule.tools.coercion import Coercer, Problem, format_problems
from ferrule.tools.context import Context
from ferrule.tools.docstrings import parse_docstring
from ferrule.tools.hints import AnnotationScope
from ferrule.tools.schema_graph import SchemaGraph
from ferrule.tools.schemas import ALIASES, LENIENT, Schema, remove_keywords, repair_keywords
lazy from ferrule.tools.schema_validator import JSONSchemaValidator
lazy from ferrule.tools.type_adapter import build_model, get_adapter

_OBJECT_KEYWORDS = {"type", "properties", "additionalProperties", "$ref", "allOf", "anyOf", "oneOf"}


class Parameters(ABC):
    """Describes a tool's parameters, validates arguments, and passes them to the function."""

    schema: Schema
    """The JSON Schema that is sent to a model."""
    declared_schema: Schema | None = None
    """`schema` as it was before `repair_keywords`. Stored fingerprints hash this form."""
    description = ""
    takes_context = False
    uses_deps = True
    """False if the function takes a `Context` but never reads its `deps`."""
    unbound_parameter = ""
    """`self` or `cls` if the function is a method that has not been bound yet."""
    takes_exact_numbers = False
    """Whether `validate` takes a `Decimal` for each number that a float would alter."""

    @property
    def names(self) -> set[str]:
        """The keys that validated values may have."""
        return set(self.schema.get("properties", ()))

    @cached_property
    def decimal_schema(self) -> Schema | None:
        """`schema` with each Decimal marked by the `DECIMAL` keyword, or None if it has none."""
        return None

    @abstractmethod
    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        """Return the Python values of a model's arguments, and their problems."""

    @abstractmethod
    def build_args_model(self, name: str) -> Any:
        """Return the parameters as a Pydantic model."""

    def call(
        self, fn: Callable[..., Any], values: dict[str, Any], context: Context[Any] | None
    ) -> Any:
        """Call `fn` with the `values` that `validate` returned."""
        return fn(**values)

    def fill_field_defaults(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for a direct call of the function."""
        return kwargs


class SchemaParameters(Parameters):
    """The parameters in a hand-written JSON Schema.

    A remote tool sets `fill_defaults=False`: its server applies its own defaults, and would read
    a default of null as a request to clear the field.
    """

    def __init__(self, name: str, schema: Any, *, fill_defaults: bool = True) -> None:
        self._name = name
        self._fill_defaults = fill_defaults
        if isinstance(schema, dict):
            schema = {key: value for key, value in schema.items() if value is not None}
        if not (
            isinstance(schema, dict)
            and str(schema.get("type", "object")).lower() == "object"
            and isinstance(schema.get("properties", {}), dict)
            and (schema.keys() & _OBJECT_KEYWORDS)
        ):
            raise ToolDefinitionError(
                f"the parameters of {name} are not the JSON Schema of an object. "
                'Write them as {"type": "object", "properties": {...}}.'
            )
        self.declared_schema = {"type": "object"} | remove_keywords(schema, "title")
        self.schema = repair_keywords(self.declared_schema)

    def check_schema(self) -> None:
        """Raise `ToolDefinitionError` if the schema is invalid, instead of at the first call."""
        _ = self._validator

    @cached_property
    def _validator(self) -> JSONSchemaValidator:
        return JSONSchemaValidator(self._name, self.schema)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        properties = self.schema.get("properties", {}).items() if self._fill_defaults else ()
        defaults = {
            k: v["default"] for k, v in properties if isinstance(v, dict) and "default" in v
        }
        # A default is often a placeholder, such as null for a string.
        invalid_keys = self._validator.find_invalid_keys(defaults)
        return {key: value for key, value in defaults.items() if key not in invalid_keys}

    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        values, problems = self._validator.validate_arguments(args)
        missing = {k: deepcopy(v) for k, v in self._defaults.items() if k not in values}
        # A default must not violate a constraint between parameters, such as `oneOf`.
        if missing and not problems and self._validator.is_valid(values | missing):
            values |= missing
        return values, problems

    def build_args_model(self, name: str) -> Any:
        def validate_arguments(args: Any) -> Any:
            values, problems = self.validate(args)
            if problems:
                raise ValueError(format_problems(problems))
            return values

        required = self.schema.get("required", ())
        fields = {
            key: (Any, {} if key in required else {"default": None})
            for key in self.schema.get("properties", ())
        }
        namespace = {
            "_validate_arguments": model_validator(mode="before")(validate_arguments),
            "model_json_schema": staticmethod(lambda *_, **__: deepcopy(self.schema)),
        }
        return type(name, (build_model(name, fields, allow_extra=True),), namespace)


class ValidatedFields(dict[str, Any]):
    """The fields of a validated instance, with what is needed to avoid validating it again."""

    instance: Any
    coerced_args: dict[str, Any]


class ClassParameters(Parameters):
    """The fields of a Pydantic model, dataclass or TypedDict. A call returns the instance."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        try:
            self._adapter = get_adapter(cls, AnnotationScope(cls))
        except Exception as error:
            raise ToolDefinitionError(f"cannot describe {cls.__name__}: {error}") from error
        self.schema = remove_keywords(self._adapter.schema, ALIASES, LENIENT)
        properties = self.schema.get("properties", {})
        docstring = self.schema.pop("description", "")
        self.description, descriptions = parse_docstring(docstring, properties)
        for name in properties.keys() & descriptions.keys():
            properties[name].setdefault("description", descriptions[name])

    @property
    def names(self) -> set[str]:
        return set(getattr(self._cls, "model_fields", None) or super().names)

    @cached_property
    def decimal_schema(self) -> Schema | None:
        return self._adapter.decimal_schema

    @cached_property
    def _graph(self) -> SchemaGraph:
        return SchemaGraph(self.decimal_schema or self._adapter.schema)

    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        coercer = Coercer(self._graph)
        coerced, problems = coercer.coerce_arguments(args)
        instance = self._adapter.validate(coerced, (), problems, not coercer.non_json_parameters)
        if problems:
            return {}, problems
        names = getattr(instance, "__dataclass_fields__", None)
        values = ValidatedFields(
            instance if names is None else {name: getattr(instance, name, None) for name in names}
        )
        values.instance, values.coerced_args = instance, coerced
        return values, problems

    def call(
        self, fn: Callable[..., Any], values: dict[str, Any], context: Context[Any] | None
    ) -> Any:
        if isinstance(values, ValidatedFields):
            return values.instance
        return self._adapter.type_adapter.validate_python(values, by_name=True)

    def build_args_model(self, name: str) -> Any:
        if hasattr(self._cls, "model_fields"):
            return self._cls
        return SchemaParameters(name, self.schema).build_args_model(name)


def has_fields(annotation: Any) -> bool:
    """Return whether `annotation` is a Pydantic model, dataclass or TypedDict, generic or not."""
    cls = get_origin(annotation) or annotation
    if not isinstance(cls, type) or getattr(cls, "__pydantic_root_model__", False):
        return False
    markers = ("__pydantic_fields__", "__dataclass_fields__", "__required_keys__")
    return any(hasattr(cls, marker) for marker in markers)
