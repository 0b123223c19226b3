"""Evaluate annotations, and build the schemas of JSON types without importing Pydantic."""

import inspect
import re
import sys
import typing
from annotationlib import ForwardRef
from functools import cached_property, lru_cache
from types import CodeType, NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    ReadOnly,
    Required,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
)

from ferrule.tools.context import Context
from ferrule.tools.schemas import JSON_TYPE_NAMES, Schema

_SCALAR_TYPES = (str, int, float, bool, NoneType)


class AnnotationScope:
    """The namespaces in which the string annotations of a function or class are evaluated."""

    def __init__(self, owner: Any, instance: Any = None) -> None:
        self._owner = owner
        self._instance = instance
        module = sys.modules.get(getattr(owner, "__module__", ""))
        self.globals: dict[str, Any] = getattr(owner, "__globals__", vars(module) if module else {})

    @cached_property
    def locals(self) -> dict[str, Any]:
        """The variables of the enclosing functions and class bodies that are still executing."""
        names = {var.__name__: var for var in getattr(self._owner, "__type_params__", ())}
        for cls in type(self._instance).__mro__:
            names |= {k: v for k, v in vars(cls).items() if isinstance(v, type)}
            names[cls.__name__] = cls
        qualname = getattr(self._owner, "__qualname__", "")
        frame = inspect.currentframe() if "." in qualname else None
        while frame:
            if qualname.startswith(f"{frame.f_code.co_qualname}."):
                # A class body's methods would shadow types of the same name, such as `list`.
                in_class = "__qualname__" in frame.f_locals
                variables = frame.f_locals.items()
                names = {k: v for k, v in variables if not (in_class and _is_method(v))} | names
            frame = frame.f_back
        return names

    def clear_locals(self) -> None:
        """Release the enclosing functions' variables, which a tool must not keep alive."""
        self.locals = {}

    def evaluate_annotation(self, annotation: Any) -> Any:
        """Resolve a string or an alias to a type. Nested strings are not resolved."""
        if not isinstance(annotation, (str, ForwardRef, TypeAliasType)):
            return annotation
        if isinstance(annotation, TypeAliasType):
            is_generic = bool(annotation.__type_params__)
            return annotation if is_generic else self.evaluate_annotation(annotation.__value__)
        source = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        try:
            code = _compile_annotation(source)
            return self.evaluate_annotation(eval(code, self.globals, self.locals))
        except NameError:
            # Context[Database] is valid even if Database is imported only for type checkers.
            origin = re.match(r"(?:Optional\[)?([\w.]*Context)\[", source)
            if origin and self.evaluate_annotation(origin[1]) is Context:
                return Context
            raise

    def evaluate_recursively(self, annotation: Any) -> Any:
        """Resolve the strings at every depth of `annotation`."""
        reference = ForwardRef("__annotation__")
        names = self.locals | {"__annotation__": annotation}
        return typing.evaluate_forward_ref(reference, globals=self.globals, locals=names)

    def is_context(self, annotation: Any) -> bool:
        if type(annotation) is type:
            return annotation is Context
        annotation = self.evaluate_annotation(annotation)
        origin = get_origin(annotation)
        if origin is Annotated:
            return self.is_context(get_args(annotation)[0])
        if origin is Union:
            return any(map(self.is_context, get_args(annotation)))
        return (origin or annotation) is Context

    def get_typed_dict_fields(self, typed_dict: Any) -> dict[str, tuple[Any, bool]]:
        """Return the type of each key, and whether the key is required."""
        fields = {}
        for key, hint in typing.get_type_hints(typed_dict, None, self.locals, True).items():
            is_required = key in typed_dict.__required_keys__
            while (qualifier := get_origin(hint)) in (Required, NotRequired, ReadOnly):
                is_required = is_required if qualifier is ReadOnly else qualifier is Required
                hint = get_args(hint)[0]
            fields[key] = (hint, is_required)
        return fields


def _is_method(value: Any) -> bool:
    return hasattr(value, "__get__") and not isinstance(value, type)


@lru_cache(maxsize=1024)
def _compile_annotation(source: str) -> CodeType:
    return compile(source.strip(), "<annotation>", "eval")


def build_json_type_schema(annotation: Any) -> Schema | None:
    """Return the schema of a type whose values are JSON data, or None for any other type."""
    if type(annotation) is type and annotation in _SCALAR_TYPES:
        return {"type": JSON_TYPE_NAMES[annotation]}
    if annotation is Any or annotation is object:
        return {}
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        json_types = {JSON_TYPE_NAMES.get(type(choice)) for choice in args}
        is_uniform = len(json_types) == 1 and None not in json_types
        return {"type": json_types.pop(), "enum": list(args)} if is_uniform else None
    children = [build_json_type_schema(NoneType if arg is None else arg) for arg in args]
    if None in children:
        return None
    if origin is Union:
        return {"anyOf": children}
    if origin is list:
        return {"type": "array", "items": children[0] if children else {}}
    if origin is dict and args[:1] in ((), (str,)):
        return {"type": "object", "additionalProperties": (children and children[-1]) or True}
    return None
