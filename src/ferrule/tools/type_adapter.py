"""Describe and validate Python types with Pydantic. Import this module lazily."""

import warnings
from functools import cached_property
from typing import Any
lazy from difflib import get_close_matches

import msgspec
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic.errors import PydanticInvalidForJsonSchema, PydanticSchemaGenerationError
from pydantic.json_schema import GenerateJsonSchema

from ferrule.tools.coercion import Path, Problem
from ferrule.tools.hints import AnnotationScope
from ferrule.tools.recursive_unions import MemoizingValidator, convert_error
from ferrule.tools.schemas import (
    ALIASES,
    DECIMAL,
    LENIENT,
    Schema,
    inline_refs,
    remove_keywords,
    walk_schema,
)

_FIELD_KEYWORDS = (
    *("description", "default", "default_factory", "alias", "title", "examples", "pattern"),
    *("min_length", "max_length", "multiple_of", "discriminator", "deprecated", "strict"),
)
_KNOWN_SCHEMA_KEYWORDS = {
    *_FIELD_KEYWORDS,
    *("example", "minLength", "maxLength", "multipleOf", "patternProperties"),
    *("type", "properties", "required", "items", "enum", "anyOf", "$ref"),
}
_MAX_CACHED_ADAPTERS = 1024
_adapters: dict[tuple[Any, str], PydanticAdapter] = {}


class PydanticAdapter:
    """The JSON Schema and the validator of one type."""

    def __init__(self, annotation: Any, scope: AnnotationScope) -> None:
        try:
            self.type_adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            if not self.type_adapter.pydantic_complete:
                # Pydantic resolves forward references in the namespace of its caller's frame.
                rebuild = {"__rebuild__": self.type_adapter.rebuild}
                eval("__rebuild__()", rebuild, scope.globals | scope.locals)
            self.schema = self._generate_schema(_SchemaGenerator())
        except PydanticSchemaGenerationError, PydanticInvalidForJsonSchema:
            name = annotation.__qualname__ if isinstance(annotation, type) else annotation
            raise TypeError(
                f"{name} has no JSON form. Use a JSON type, a dataclass or a Pydantic model, or "
                "hide the parameter from the model with Context[...] or functools.partial"
            ) from None
        nodes = walk_schema(self.schema)
        _check_keyword_spelling({key for node in nodes for key in node})
        self._has_recursive_union = "$defs" in self.schema and any(map(_is_ambiguous_union, nodes))

    def _generate_schema(self, generator: _SchemaGenerator) -> Schema:
        schema = generator.generate(self.type_adapter.core_schema)
        self._has_decimal = generator.has_decimal
        return inline_refs(remove_keywords(schema, "title", "discriminator"))

    @cached_property
    def decimal_schema(self) -> Schema | None:
        """The schema with each Decimal marked, or None if the type contains none."""
        # Generated separately: the marker changes how unions are flattened, and so fingerprints.
        return self._generate_schema(_DecimalSchemaGenerator()) if self._has_decimal else None

    @cached_property
    def _memoizing_validator(self) -> MemoizingValidator:
        return MemoizingValidator(self.type_adapter.core_schema)

    def validate(self, value: Any, path: Path, problems: list[Problem], is_json: bool) -> Any:
        """Return the coerced `value` as an instance of the type, or append to `problems`."""
        try:
            return self._run_validator(value, is_json)
        except ValidationError as error:
            has_coercion_problem = any(at[: len(path)] == path for at, _ in problems)
            for details in error.errors(include_url=False, include_input=False):
                for subpath, text in convert_error(details, value):
                    # Pydantic reports every branch of a union; the coercer chose the closest.
                    is_duplicate = subpath != details["loc"] or details["type"] == "missing"
                    if not (has_coercion_problem and is_duplicate):
                        problems.append(((*path, *subpath), text))
        except Exception as error:  # Pydantic propagates other exceptions from users' validators
            problems.append((path, f"failed a check: {type(error).__name__}: {error}"))
        return None

    def _run_validator(self, value: Any, is_json: bool) -> Any:
        validator = self.type_adapter.validator
        if not is_json:
            return validator.validate_python(value)
        if self._has_recursive_union:
            return self._memoizing_validator.validate_value(value)
        try:
            # In JSON mode, a strict model accepts a string for a date and a list for a tuple.
            encoded = msgspec.json.encode(value)
        except UnicodeEncodeError:
            return validator.validate_python(value)
        return validator.validate_json(encoded)


def get_adapter(annotation: Any, scope: AnnotationScope) -> PydanticAdapter:
    key = (annotation, repr(annotation))  # the repr distinguishes equal values, such as 1 and 1.0
    try:
        adapter = _adapters.get(key)
    except TypeError:  # unhashable metadata
        return PydanticAdapter(annotation, scope)
    if adapter is None:
        if len(_adapters) >= _MAX_CACHED_ADAPTERS:
            _adapters.clear()
        adapter = _adapters[key] = PydanticAdapter(annotation, scope)
    return adapter


def build_model(
    name: str, fields: dict[str, tuple[Any, dict[str, Any]]], allow_extra: bool
) -> type[BaseModel]:
    """Build a Pydantic model from each field's annotation and its keyword arguments to `Field`."""
    definitions: dict[str, Any] = {}
    for key, (annotation, keywords) in fields.items():
        if key.startswith("_") or hasattr(BaseModel, key):  # names that Pydantic reserves
            key, keywords = f"field_{key}", keywords | {"alias": key}
        definitions[key] = (annotation, Field(**keywords))
    config = ConfigDict(extra="allow" if allow_extra else "forbid", protected_namespaces=())
    with warnings.catch_warnings(action="ignore"):
        return create_model(name, __config__=config, **definitions)


class _SchemaGenerator(GenerateJsonSchema):
    """Adds the keywords that keep the coercer from rejecting what Pydantic accepts."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}
    has_decimal = False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> Schema:
        self.has_decimal = True
        return super().decimal_schema(schema)

    def function_before_schema(self, schema: Any) -> Schema:
        return super().function_before_schema(schema) | {LENIENT: True}

    def function_wrap_schema(self, schema: Any) -> Schema:
        return super().function_wrap_schema(schema) | {LENIENT: True}

    def dataclass_args_schema(self, schema: Any) -> Schema:
        # Pydantic would list a field with init=False, and then discard its value.
        fields = [field for field in schema["fields"] if field.get("init") is not False]
        return super().dataclass_args_schema(schema | {"fields": fields})

    def model_schema(self, schema: Any) -> Schema:
        json_schema, cls = super().model_schema(schema), schema["cls"]
        by_name = any(map(cls.model_config.get, ("validate_by_name", "populate_by_name")))
        for name, field in cls.model_fields.items():
            choices = getattr(field.validation_alias, "choices", [field.validation_alias])
            keys = [key for key in (*choices, name if by_name else None) if isinstance(key, str)]
            if len(keys) > 1:
                json_schema.setdefault(ALIASES, {}).update(dict.fromkeys(keys[1:], keys[0]))
        return json_schema


class _DecimalSchemaGenerator(_SchemaGenerator):
    def decimal_schema(self, schema: Any) -> Schema:
        return super().decimal_schema(schema) | {DECIMAL: True}


def _is_ambiguous_union(schema: Schema) -> bool:
    """Return whether Pydantic may validate one container against two branches of `schema`."""
    types = [branch.get("type") for branch in schema.get("anyOf", ())]
    return types.count(None) + max(types.count("object"), types.count("array")) > 1


def _check_keyword_spelling(keywords: set[str]) -> None:
    """Detect a misspelled keyword argument of `Field`, which Pydantic copies into the schema."""
    for keyword in keywords - _KNOWN_SCHEMA_KEYWORDS:
        if keyword in ("desc", "describe"):
            matches = ["description"]
        else:
            matches = get_close_matches(keyword, _FIELD_KEYWORDS, 1, 0.8)
        if matches:
            raise TypeError(f"Field has no keyword {keyword!r}. Did you mean {matches[0]!r}?")
