"""Validate Pydantic types that contain recursive unions in linear time.

Pydantic validates a value against every branch of a union, including the subtrees of branches
that have already failed, so its time is exponential in the depth even for valid input. This module
rewrites the core schema so that each union validates each value once.
"""

from abc import ABCMeta
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import msgspec
from pydantic_core import PydanticCustomError, SchemaValidator, ValidationError, core_schema

from ferrule.tools.coercion import Path, Problem

type CoreSchema = dict[str, Any]

UNION_ERROR_TYPE = "ferrule_union"
_SUBSCHEMA_KEYS = {
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "steps"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema", "arguments_schema"),
    *("fields", "choices", "definitions"),
}
# Maps (union, id(input)) to (input, output, problems). Holding the input keeps its id unique.
_union_results: ContextVar[dict[tuple[object, int], tuple[Any, Any, list[Problem]]]] = ContextVar(
    "union_results"
)


class MemoizingValidator:
    """Validates coerced JSON data against a core schema, with each union's results memoized."""

    def __init__(self, schema: Any) -> None:
        self._unions: dict[str, _MemoizedUnion] = {}
        self._definitions: list[Any] = []
        rewritten = self._rewrite_schema(schema, None)
        self._definitions += rewritten.get("definitions", ())
        self._validator = SchemaValidator(rewritten)

    def validate_value(self, value: Any) -> Any:
        token = _union_results.set({})
        try:
            # Strict models accept a string for a date only in JSON mode, where values have no
            # identity to memoize by. The coercer has already checked the JSON types.
            return self._validator.validate_python(value, strict=False)
        finally:
            _union_results.reset(token)

    def _rewrite_schema(self, schema: Any, config: Any) -> Any:
        if isinstance(schema, list | tuple):
            return type(schema)(self._rewrite_schema(item, config) for item in schema)
        if not isinstance(schema, dict):
            return schema
        if not isinstance(schema.get("type"), str):  # a mapping of field names or tags to schemas
            return {key: self._rewrite_schema(child, config) for key, child in schema.items()}
        config = schema.get("config", config)
        result = dict(schema)
        for key in _SUBSCHEMA_KEYS & schema.keys():
            result[key] = self._rewrite_schema(schema[key], config)
        if schema["type"] in ("model", "dataclass") and not schema.get("custom_init"):
            result["cls"] = _create_proxy_class(schema["cls"])
        if schema["type"] != "union":
            return result
        ref = result.pop("ref", None)
        union = _MemoizedUnion(result, self._definitions, config)
        # Each branch of `And | Or` repeats that union. Sharing it also shares its results.
        choices = result["choices"]
        if all(isinstance(choice, dict) and "schema_ref" in choice for choice in choices):
            union = self._unions.setdefault(repr(result), union)
        return core_schema.no_info_plain_validator_function(union.validate_value, ref=ref)


class _MemoizedUnion:
    def __init__(self, schema: CoreSchema, definitions: list[Any], config: Any) -> None:
        self._schema = schema
        self._definitions = definitions
        self._config = config

    @cached_property
    def _validator(self) -> SchemaValidator:
        schema = core_schema.definitions_schema(self._schema, self._definitions)
        return SchemaValidator(schema, self._config)

    def validate_value(self, value: Any) -> Any:
        results, key = _union_results.get(), (self, id(value))
        if (result := results.get(key)) is None:
            try:
                result = (value, self._run_validator(value), [])
            except ValidationError as error:
                result = (value, None, _select_closest_branch(error, value))
            if type(value) in (dict, list):  # equal scalars may be one object
                results[key] = result
        if result[2]:
            raise PydanticCustomError(
                UNION_ERROR_TYPE, "no branch matches", {"problems": result[2]}
            )
        return result[1]

    def _run_validator(self, value: Any) -> Any:
        if type(value) is str and value.isascii():  # only JSON mode reads `date | str` as a date
            return self._validator.validate_json(msgspec.json.encode(value))
        return self._validator.validate_python(value, strict=False)


def convert_error(details: Any, value: Any) -> list[Problem]:
    """Convert one entry of `ValidationError.errors()` for `value` to problems."""
    path = _get_data_path(details["loc"], value, details["type"] == "missing")
    if details["type"] == UNION_ERROR_TYPE:
        return [((*path, *subpath), text) for subpath, text in details["ctx"]["problems"]]
    return [(path, f"failed a check: {details['msg'].removeprefix('Value error, ')}")]


def _get_data_path(location: Path, value: Any, is_missing: bool) -> Path:
    """Return `location` without the labels of union branches."""
    path = []
    for position, key in enumerate(location, 1):
        if (isinstance(value, dict) and key in value) or (
            isinstance(value, list) and isinstance(key, int) and key < len(value)
        ):
            value = value[key]  # type: ignore[index]
            path.append(key)
        elif is_missing and position == len(location):
            path.append(key)
    return tuple(path)


def _select_closest_branch(error: ValidationError, value: Any) -> list[Problem]:
    """Return the problems of the branch that `value` was most likely meant for."""
    errors_by_branch: dict[Path, list[Any]] = {}
    for details in error.errors(include_url=False, include_input=False):
        errors_by_branch.setdefault(details["loc"][:1], []).append(details)

    def count_mismatches(errors: list[Any]) -> tuple[bool, int, int]:
        types = [details["type"] for details in errors]
        has_wrong_type = len(errors[0]["loc"]) < 2 and types[0].endswith(("_type", "_parsing"))
        return has_wrong_type, types.count("literal_error") + types.count("missing"), len(types)

    closest = min(errors_by_branch.values(), key=count_mismatches)
    return [problem for details in closest for problem in convert_error(details, value)]


def _create_proxy_class(cls: Any) -> type:
    """Return a class that instantiates `cls`.

    Given a model class, pydantic-core uses that class's own validator and ignores the schema.
    """
    if not hasattr(cls, "__pydantic_validator__"):
        return cls  # type: ignore[no-any-return]
    proxy = ABCMeta(cls.__name__, (), {"__new__": lambda _: cls.__new__(cls)})
    proxy.register(cls)
    return proxy
