"""The type, default, description and schema of one function parameter."""

import sys
from collections.abc import Callable, Hashable
from copy import deepcopy
from enum import Enum
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

lazy from pydantic import Field

from ferrule.serialization import to_jsonable
from ferrule.tools.hints import AnnotationScope, build_json_type_schema
from ferrule.tools.schemas import Schema, move_refs
lazy from ferrule.tools.type_adapter import PydanticAdapter, get_adapter

EMPTY: Any = Parameter.empty
# A default such as os.environ["API_KEY"] must not be sent in the schema.
_SECRET_SUFFIXES = ("key", "token", "secret", "password", "passwd", "auth", "credentials", "dsn")
_PUBLISHED_DEFAULT_TYPES = (str, int, float, list, tuple, dict, Enum)
_TYPE_BY_DEFAULT: dict[type, Any] = {bool: bool, str: str, int: int | float, float: int | float}
_NUMBER_BOUND_KEYWORDS = {
    "Ge": "minimum",
    "Gt": "exclusiveMinimum",
    "Le": "maximum",
    "Lt": "exclusiveMaximum",
}
_BOUND_KEYWORDS: dict[Any, dict[str, str]] = {
    "integer": _NUMBER_BOUND_KEYWORDS,
    "number": _NUMBER_BOUND_KEYWORDS,
    "string": {"MinLen": "minLength", "MaxLen": "maxLength"},
    "array": {"MinLen": "minItems", "MaxLen": "maxItems"},
}


class ParameterSpec:
    """A parameter whose value a model supplies. `key` is its name in the schema."""

    description = ""
    default_factory: Callable[..., Any] | None = None
    _factory_takes_values = False
    _adapter: PydanticAdapter | None = None

    def __init__(self, name: str, annotation: Any, default: Any, scope: AnnotationScope) -> None:
        self.name = self.key = name
        self.default = default
        self.has_field_default = default is not EMPTY and _is_field_info(default)
        self._scope = scope
        metadata = []
        if type(annotation) is not type and get_origin(annotation) is Annotated:
            annotation, *metadata = get_args(annotation)
        if self.has_field_default:
            metadata, self.default = [*metadata, default], EMPTY
        constraints = [each for item in metadata for each in self._read_metadata(item)]
        self.is_required = self.default is EMPTY and self.default_factory is None
        if annotation is EMPTY:
            annotation = _TYPE_BY_DEFAULT.get(type(self.default), Any)
        schema = build_json_type_schema(annotation)
        if schema is None:
            annotation = scope.evaluate_recursively(annotation)
        self.annotation = Annotated[annotation, *constraints] if constraints else annotation
        self.is_json_type = schema is not None and not constraints
        """Whether coercion alone validates the parameter, without Pydantic."""
        if schema is None or (constraints and not _add_bounds(schema, constraints)):
            schema = self.adapter.schema
        self.schema = schema

    def _read_metadata(self, item: Any) -> list[Any]:
        """Apply one `Annotated` metadata item to the parameter, and return its constraints."""
        if isinstance(text := getattr(item, "documentation", item), str):
            self.description = text
            return []
        if not _is_field_info(item):
            return [item]
        self.description = item.description or self.description
        if isinstance(alias := item.validation_alias or item.alias, str):
            self.key = alias
        if item.default_factory:
            self.default_factory = item.default_factory
            self._factory_takes_values = item.default_factory_takes_validated_data
        elif not item.is_required() and self.default is EMPTY:
            self.default = item.default
        keys = ("discriminator", "json_schema_extra", "examples")
        keywords = {key: getattr(item, key) for key in keys if getattr(item, key)}
        return [*item.metadata, Field(**keywords)] if keywords else item.metadata

    @property
    def adapter(self) -> PydanticAdapter:
        if self._adapter is None:
            self._adapter = get_adapter(self.annotation, self._scope)
        return self._adapter

    @property
    def decimal_schema(self) -> Schema | None:
        return self._adapter.decimal_schema if self._adapter else None

    def create_default(self, values: dict[str, Any]) -> Any:
        """Return the default for one call. `values` holds the preceding parameters."""
        if factory := self.default_factory:
            return factory(values) if self._factory_takes_values else factory()
        # Unhashable implies mutable. Sentinels and clients are hashable and keep their identity.
        return self.default if isinstance(self.default, Hashable) else deepcopy(self.default)

    def build_property(
        self, docstring_text: str, definitions: Schema, mark_decimals: bool
    ) -> Schema:
        """Return the parameter's schema, and move its recursive types into `definitions`."""
        schema = dict((mark_decimals and self.decimal_schema) or self.schema)
        if own_definitions := schema.get("$defs"):
            if any(definitions.get(k, child) != child for k, child in own_definitions.items()):
                schema = move_refs(schema, "#/$defs/", f"#/$defs/{self.name}_")
                schema["$defs"] = {f"{self.name}_{k}": v for k, v in schema["$defs"].items()}
            definitions |= schema.pop("$defs")
        if description := self.description or docstring_text:
            schema["description"] = description
        if isinstance(default := self.default, _PUBLISHED_DEFAULT_TYPES) and not (
            isinstance(default, str) and self.name.lower().endswith(_SECRET_SUFFIXES)
        ):
            schema["default"] = to_jsonable(default)
        return schema


def _is_field_info(value: Any) -> bool:
    fields = sys.modules.get("pydantic.fields")  # no FieldInfo exists until its module is imported
    return fields is not None and isinstance(value, getattr(fields, "FieldInfo", ()))


def _add_bounds(schema: Schema, constraints: list[Any]) -> bool:
    """Write `constraints` into `schema` and return True if all of them are simple bounds.

    This defers building a Pydantic validator until the first call.
    """
    for constraint in constraints:
        keyword = _BOUND_KEYWORDS.get(schema.get("type"), {}).get(type(constraint).__name__)
        if not keyword or type(constraint).__module__ != "annotated_types":
            return False
        schema[keyword] = getattr(constraint, next(iter(constraint.__dataclass_fields__)))
        if type(schema[keyword]) not in (int, float):
            return False
    return True
