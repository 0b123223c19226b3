"""The tools of one agent, and the lookup of a tool by the name that a model wrote."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import FunctionType
from typing import Any

from ferrule.errors import ToolDefinitionError
from ferrule.tools.callables import is_langchain_instance
from ferrule.tools.definition import AnyTool, Tool, as_tool
from ferrule.tools.schemas import JSON_TYPE_NAMES

SEARCH_ALIAS = "search__"
"""The name under which `search` is sent to a provider that reserves that name."""
# Only the prefixes that chat templates add: `staging.delete` must not run `delete`.
_NAMESPACE_PREFIX = r"^(?:functions?|tools?|default_api|api|tool_calls?)(?:\.|::?|/)"
_MAX_LISTED_TOOLS = 20
_FUNCTION_TYPES = {"function", "custom", *JSON_TYPE_NAMES.values()}
# Gemini identifies a hosted tool by its key, in snake case or camel case, and not by a `type`.
_GEMINI_TOOL_KEYS = {
    *("googlesearch", "googlesearchretrieval", "enterprisewebsearch", "googlemaps", "retrieval"),
    *("codeexecution", "urlcontext", "filesearch", "computeruse"),
}


class Toolset:
    """Tools with distinct names, from nested iterables of anything that `as_tool` accepts.

    `hosted_tools` holds the dicts that name a tool which the provider itself executes.
    """

    def __init__(self, items: Any = ()) -> None:
        entries = list(_flatten_items(items))
        self.tools: tuple[AnyTool, ...] = tuple(e for e in entries if isinstance(e, Tool))
        self.hosted_tools = tuple(entry for entry in entries if isinstance(entry, dict))
        self._tools_by_name: dict[str, AnyTool] = {}
        for tool in self.tools:
            for name in {tool.name, tool.wire_name}:
                if name in self._tools_by_name:
                    raise ToolDefinitionError(
                        f"two tools are named {name!r}, so a model cannot distinguish them. "
                        'Remove one, or rename it with tool(fn, name="other_name").'
                    )
                self._tools_by_name[name] = tool

    def __len__(self) -> int:
        return len(self.tools)

    def __iter__(self) -> Iterator[AnyTool]:
        return iter(self.tools)

    def __repr__(self) -> str:
        return f"Toolset({[tool.name for tool in self.tools]})"

    def find(self, name: str) -> AnyTool | None:
        """Return the tool that `name` unambiguously identifies, or None. Never matches fuzzily."""
        if (tool := self._tools_by_name.get(name)) or len(name) > 500:
            return tool
        name = name.partition("<|")[0].strip(" \t\r\n\u3000\"'`“”‘’").removesuffix("()").rstrip()
        unnumbered = re.sub(r":\d+$", "", name)
        for variant in (name, unnumbered, re.sub(_NAMESPACE_PREFIX, "", unnumbered)):
            if tool := self._tools_by_name.get(variant):
                return tool
            if matches := self._tools_by_normalized_name.get(_normalize_name(variant)):
                return next(iter(matches)) if len(matches) == 1 else None
        return self._tools_by_name.get("search") if variant == SEARCH_ALIAS else None

    def describe_unknown_tool(self, name: str) -> str:
        """Return the error text for a call to the unknown tool `name`, listing the valid names."""
        name = name[:100]
        error_text = f"There is no tool named {name!r}."
        if not self.tools:
            return f"{error_text} No tools are available, so answer without one."
        tools, heading = self.tools, "The tools are"
        if len(tools) > _MAX_LISTED_TOOLS:
            name_bigrams = _get_bigrams(name)

            def compute_distance(tool: AnyTool) -> float:
                bigrams = _get_bigrams(tool.name)
                return -len(name_bigrams & bigrams) / len(name_bigrams | bigrams)

            heading = f"The closest of the {len(tools)} tools are"
            tools = tuple(sorted(tools, key=compute_distance)[: _MAX_LISTED_TOOLS // 2])
        return f"{error_text} {heading}: {', '.join(map(_format_name, tools))}."

    @cached_property
    def _tools_by_normalized_name(self) -> dict[str, set[AnyTool]]:
        index: dict[str, set[AnyTool]] = {}
        for name, tool in self._tools_by_name.items():
            index.setdefault(_normalize_name(name), set()).add(tool)
        return index


def flatten_tools(items: Any) -> Iterator[AnyTool]:
    """Yield the tools in nested iterables, in order. Hosted tools are skipped."""
    return (entry for entry in _flatten_items(items) if isinstance(entry, Tool))


def _flatten_items(item: Any) -> Iterator[AnyTool | dict[str, Any]]:
    if isinstance(item, (Tool, FunctionType, str, bytes, type)):
        yield as_tool(item)
    elif isinstance(item, Mapping):
        yield dict(item) if _is_hosted_tool(item) else as_tool(item)
    elif is_langchain_instance(item, "BaseToolkit"):
        yield from _flatten_items(item.get_tools())
    # LangChain tools are Pydantic models, which iterate over their fields.
    elif isinstance(item, Iterable) and not is_langchain_instance(item, "BaseTool"):
        for child in item:
            yield from _flatten_items(child)
        if isinstance(item, Toolset):
            yield from item.hosted_tools
    else:
        yield as_tool(item)


def _is_hosted_tool(spec: Mapping[Any, Any]) -> bool:
    tool_type = spec.get("type")
    if not isinstance(tool_type, str):
        keys = {str(key).replace("_", "").lower() for key in spec}
        return bool(keys) and keys <= _GEMINI_TOOL_KEYS
    if tool_type == "builtin_function":  # Kimi
        return True
    has_schema = "name" in spec and not spec.keys().isdisjoint(("parameters", "input_schema"))
    return not (tool_type in _FUNCTION_TYPES or "function" in spec or has_schema)


def _normalize_name(name: str) -> str:
    return name.casefold().replace("-", "_")


def _get_bigrams(name: str) -> set[str]:
    padded = f" {_normalize_name(name)} "
    return {padded[index : index + 2] for index in range(len(padded) - 1)}


def _format_name(tool: AnyTool) -> str:
    return tool.name if tool.name == tool.wire_name else f"{tool.wire_name} ({tool.name})"
