"""Tool search: offer the few tools that match the question, and a tool that finds the rest.

Tools are appended to the active set, so that prompt caches stay valid. The set is derived from
the messages alone, so it is the same after a resume.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from threading import Lock
from typing import Any

import msgspec

from ferrule.messages import Message, estimate_tokens
from ferrule.tools import AnyTool, Context, Toolset, tool
lazy from ferrule.search import Index

Ranker = Callable[[str, Sequence[AnyTool], int], Sequence[AnyTool]]
"""Takes a query, the tools and `k`, and returns the `k` best tools."""

PAGE_SIZE = 10
MAX_ACTIVE_TOOLS = 40
RANKED_QUESTION_COUNT = 4
BUILTIN_TOOL_COUNT = 4


def count_schema_tokens(tools: Iterable[AnyTool]) -> int:
    return sum(estimate_tokens(msgspec.json.encode(each.schema).decode()) for each in tools)


def create_search_tool(name: str, tools: Sequence[AnyTool], ranker: Ranker | None) -> AnyTool:
    # The index is built by the first search, once, however many runs start together.
    get_index, index_lock = cache(lambda: Index(tools)), Lock()
    conditional_tools = [each for each in tools if each.enabled is not True]

    def find_tools(context: Context[Any], query: str, page: int = 1) -> list[dict[str, str]]:
        limit = max(page, 1) * PAGE_SIZE
        disabled = {each for each in conditional_tools if not each.is_enabled(context)}
        enabled = [each for each in tools if each not in disabled] if disabled else tools
        if ranker:
            ranked = ranker(query, enabled, limit)
        else:
            with index_lock:
                index = get_index()
            ranked = index.rank(query, limit + len(disabled))
        ranked = [each for each in ranked if each not in disabled]
        if len(ranked) < limit:
            # Paging past the matches reaches every tool, whatever its language.
            ranked = list(dict.fromkeys([*ranked, *enabled[: 2 * limit]]))
        return [
            {"name": each.name, "description": each.description[:120]}
            for each in ranked[limit - PAGE_SIZE : limit]
        ]

    description = (
        f"Search all {len(tools)} tools when none of those listed fits. Give keywords for what "
        "you need, in the language of the tools. The tools found can then be called."
    )
    return tool(find_tools, name=name, description=description, read_only=True)


class ActiveToolSet:
    """The tools found so far, oldest first, within `max_tools` and `max_tokens`."""

    def __init__(
        self, tools: Toolset, search_tool_name: str, max_tools: int | None, max_tokens: int | None
    ) -> None:
        self._all_tools = tools
        self._search_tool_name = search_tool_name
        self._max_tools = MAX_ACTIVE_TOOLS
        if max_tools:
            self._max_tools = min(MAX_ACTIVE_TOOLS, max(max_tools - BUILTIN_TOOL_COUNT, 1))
        self._max_tokens = max_tokens
        self.tools: list[AnyTool] = []

    def add_from_messages(self, messages: Iterable[Message]) -> None:
        """Add the tools that `messages` call or find."""
        for message in messages:
            if message.tool_calls:
                self._add_tools(call.name for call in message.tool_calls)
            elif message.name == self._search_tool_name and not message.is_error:
                self.add_search_result(message.content)

    def add_search_result(self, result: str) -> None:
        try:
            entries = msgspec.json.decode(result, type=list[dict[str, str]])
        except msgspec.DecodeError:
            return  # An imported history may have another tool with the same name.
        self._add_tools(entry.get("name", "") for entry in entries)

    def _add_tools(self, names: Iterable[str]) -> None:
        requested = list(dict.fromkeys(filter(None, map(self._all_tools.find, names))))
        new_tools = [each for each in requested if each not in self.tools]
        if not new_tools:
            return
        self.tools += new_tools
        # Evict the oldest first, then the lowest-ranked of `requested`.
        for evicted in [each for each in self.tools if each not in requested] + requested[:0:-1]:
            fits = self._max_tokens is None or count_schema_tokens(self.tools) <= self._max_tokens
            if fits and len(self.tools) <= self._max_tools:
                break
            self.tools.remove(evicted)
