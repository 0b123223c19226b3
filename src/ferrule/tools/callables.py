"""Inspect callables through partials, bound methods and decorators."""

import inspect
import sys
from annotationlib import Format
from functools import partial
from inspect import Parameter
from types import FunctionType
from typing import Any

from ferrule.errors import ToolDefinitionError


def unwrap(fn: Any) -> list[Any]:
    """Return `fn` and each callable that it wraps, outermost first."""
    layers = [fn]
    if type(fn) is FunctionType and not hasattr(fn, "__wrapped__"):
        return layers
    while len(layers) < 100:
        if isinstance(fn, partial):
            fn = fn.func
        elif inspect.ismethod(fn):
            fn = fn.__func__
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif not isinstance(fn, type) and inspect.isfunction(type(fn).__call__):
            fn = fn.__call__
        else:
            break
        layers.append(fn)
    return layers


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)


def read_signature(fn: Any) -> list[Parameter]:
    try:
        # The return annotation may name an undefined type.
        return list(inspect.signature(fn, annotation_format=Format.FORWARDREF).parameters.values())
    except (TypeError, ValueError) as error:
        raise ToolDefinitionError(
            f"cannot read the parameters of {getattr(fn, '__name__', type(fn).__name__)}. "
            "Wrap it in a function with annotated parameters."
        ) from error


def takes_self(fn: Any, parameters: list[Parameter]) -> bool:
    owner = getattr(fn, "__qualname__", "").rpartition(".")[0]
    in_class = bool(owner) and not owner.endswith("<locals>")
    return in_class and bool(parameters) and parameters[0].name in ("self", "cls")


def find_docstring(layers: list[Any]) -> str | None:
    """Return the outermost docstring in `layers` that does not belong to a wrapper's class."""
    for layer in layers:
        if _is_routine(layer):
            # getdoc finds the docstring of the method that this one overrides.
            text = layer.__doc__ or (layer.__name__ != "__call__" and inspect.getdoc(layer))
        else:
            text = getattr(layer, "__dict__", {}).get("__doc__")
        if text:
            return text
    objects = [layer for layer in layers if not (_is_routine(layer) or isinstance(layer, partial))]
    return objects[-1].__doc__ if objects else None


def is_langchain_instance(item: Any, class_name: str) -> bool:
    """Return whether `item` is an instance of a LangChain tool class, without importing it."""
    return isinstance(item, getattr(sys.modules.get("langchain_core.tools.base"), class_name, ()))


def _is_routine(layer: Any) -> bool:
    # inspect.isroutine is also true for a partial.
    return inspect.isroutine(layer) and not isinstance(layer, partial)
