"""The tool with which a model pages through or searches results that its context omits."""

import re
from functools import cache
from itertools import islice
from typing import Any

from ferrule.errors import UsageError
from ferrule.runtime.context_window import ContextWindow
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.tools import AnyTool, tool

MATCH_CONTEXT_CHARS = 150


@cache
def create_paging_tool(name: str) -> AnyTool:
    description = (
        "Read more of an earlier tool result that was shortened: give its id and an offset in "
        "characters. Or give search text, to find it in that result (in all results, with no id)."
    )
    return tool(_declare_parameters, name=name, description=description, read_only=True)


def _declare_parameters(id: str = "", offset: int = 0, search: str = "") -> str:
    raise UsageError("read_result can only be called inside a run.")


async def execute_paging_call(context: Any, invocation: ToolInvocation) -> ToolResult:
    window: ContextWindow = context.window
    result_id, search = invocation.values.get("id", ""), invocation.values.get("search", "")
    offset = max(invocation.values.get("offset", 0), 0)
    if window.load_all_messages and result_id not in window.results:
        window.add_unloaded_results(await context.executor.run_blocking(window.load_all_messages))
    results = window.results
    if result_id not in results and (result_id or not search):
        longest_ids = sorted(results, key=lambda each: -len(results[each]))[:10]
        return ToolResult.from_error(
            f"There is no result with id {result_id!r}. The longest are: {longest_ids}."
        )
    if search:
        results = {result_id: results[result_id]} if result_id else results
        return ToolResult.from_value(_search_results(results, search, offset, window.page_chars))
    return ToolResult.from_value(_read_page(results[result_id], offset, window.page_chars))


def _read_page(text: str, offset: int, page_chars: int) -> str:
    end = offset + page_chars
    if end >= len(text):
        return f"{text[offset:]}\n[The end, at {len(text)} characters.]"
    return f"{text[offset:end]}\n[{len(text) - end} more characters, from offset {end}.]"


def _search_results(results: dict[str, str], search: str, offset: int, page_chars: int) -> str:
    pattern = re.compile(re.escape(search), re.IGNORECASE)
    margin = MATCH_CONTEXT_CHARS
    max_matches = max(page_chars // (2 * margin + len(search) + 60), 1)
    matches = (
        (result_id, match)
        for result_id, text in results.items()
        for match in pattern.finditer(text, offset)
    )
    lines = [
        f'[id "{result_id}", offset {match.start()}] '
        + match.string[max(match.start() - margin, 0) : match.end() + margin]
        for result_id, match in islice(matches, max_matches)
    ]
    if next(matches, None):
        lines.append("[More matches follow: search again from a later offset.]")
    return "\n".join(lines) or f"{search!r} was not found."
