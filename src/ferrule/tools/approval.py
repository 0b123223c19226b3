"""Adapt a tool's `approval` option to a function of its validated values and its context."""

from collections.abc import Callable
from inspect import Parameter
from typing import Any, get_origin

from ferrule.errors import ToolDefinitionError
from ferrule.tools.callables import is_async, read_signature, unwrap
from ferrule.tools.context import Context

ApprovalOption = bool | Callable[..., object]


class ApprovalPredicate:
    """Calls `predicate` with the tool parameters that it names, or with all of them as a dict."""

    def __init__(self, predicate: Callable[..., object], tool_name: str, names: set[str]) -> None:
        usage = (
            f"The approval option of {tool_name} must be True, False or a sync function that "
            f"takes some of its parameters ({', '.join(sorted(names)) or 'it has none'}) or all "
            "of them as one dict, and optionally `context`."
        )
        if not callable(predicate) or any(map(is_async, unwrap(predicate))):
            raise ToolDefinitionError(usage)
        self._predicate = predicate
        signature = read_signature(predicate)
        self._takes_all = any(each.kind is Parameter.VAR_KEYWORD for each in signature)
        self._parameters = [
            each
            for each in signature
            if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        ]
        self._context_name = next(
            (each.name for each in self._parameters if _is_context(each, names)), None
        )
        self.takes_context = self._context_name is not None
        others = [each for each in self._parameters if each.name != self._context_name]
        has_named_value = any(each.name in names for each in others)
        unmatched = [p for p in others if p.name not in names and p.default is Parameter.empty]
        self._dict_name = None
        if not unmatched and (has_named_value or self._takes_all or not others):
            if signature and not (self._parameters or self._takes_all):
                raise ToolDefinitionError(usage)
        elif not has_named_value and unmatched in ([], others[:1]):
            self._dict_name, self._takes_all = others[0].name, False
            if others[0].kind is Parameter.KEYWORD_ONLY:
                raise ToolDefinitionError(usage)
        else:
            raise ToolDefinitionError(usage)

    def __call__(self, values: dict[str, Any], context: Context[Any]) -> object:
        available = {self._dict_name: dict(values)} if self._dict_name else dict(values)
        if self._context_name:
            available[self._context_name] = context  # type: ignore[assignment]
        selected = [each for each in self._parameters if each.name in available]
        args = [available.pop(p.name) for p in selected if p.kind is Parameter.POSITIONAL_ONLY]
        if not self._takes_all:
            available = {p.name: available[p.name] for p in selected if p.name in available}
        return self._predicate(*args, **available)


def _is_context(parameter: Parameter, tool_parameter_names: set[str]) -> bool:
    annotation = parameter.annotation
    if (get_origin(annotation) or annotation) is Context:
        return True
    if isinstance(annotation, str) and annotation.partition("[")[0] == "Context":
        return True  # It is quoted, or its module defers all annotations.
    return parameter.name in ("context", "ctx") and parameter.name not in tool_parameter_names
