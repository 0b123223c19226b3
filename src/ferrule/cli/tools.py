"""`ferrule tools`: print the tool definitions that a model receives, and lint them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import click

from ferrule.agent import Agent
from ferrule.cli import shared_options
from ferrule.cli.agent_options import AgentSettings
from ferrule.cli.streams import print_json, print_message, print_output, reserve_stdout
from ferrule.messages import estimate_tokens
from ferrule.testing import ScriptedModel
from ferrule.tools import AnyTool
from ferrule.trace.plain import format_count

_TYPE_KEYWORDS = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_MIN_JACCARD_SIMILARITY = 0.8
_NAME_SEPARATOR = r"(?<=[a-z])(?=[A-Z])|s\b|s_|[vV]?\d+$"
"""Matches a camelCase boundary, a plural ending or a version suffix."""


@click.command("tools")
@click.argument("paths", nargs=-1, metavar="[FILE]...")
@shared_options.tool_options
@shared_options.json_option
def command(paths: tuple[str, ...], as_json: bool, **overrides: Any) -> None:
    """Show the tools of each FILE, or the built-in tools, as a model receives them."""
    reserve_stdout()
    overrides["tools"] = [*paths, *(overrides["tools"] or ())] or None
    options = AgentSettings.create_for_inspection(overrides)
    tools = Agent(ScriptedModel(), options.load_tools()).tools.tools
    token_counts = [estimate_tokens(json.dumps(tool.schema, ensure_ascii=False)) for tool in tools]
    warnings = [warning for tool in tools for warning in _lint_tool(tool)]
    warnings += _lint_similar_tools(tools)
    total_tokens = sum(token_counts)
    if as_json:
        schemas = [tool.schema for tool in tools]
        print_json({"tools": schemas, "tokens": total_tokens, "warnings": warnings})
        return
    summary = f"{format_count(len(tools), 'tool')}, about {total_tokens:,} tokens in every request"
    print_output("\n\n".join([*map(_format_tool, tools, token_counts, strict=True), summary]))
    for warning in warnings:
        print_message(f"warning: {warning}")


def _format_tool(tool: AnyTool, token_count: int) -> str:
    labels = {
        tool.name: tool.name != tool.wire_name,
        "read-only": tool.read_only,
        "idempotent": tool.idempotent and not tool.read_only,
        "may need approval" if callable(tool.approval) else "needs approval": tool.approval,
        f"about {token_count:,} tokens": True,
    }
    label_text = ", ".join(label for label, applies in labels.items() if applies)
    lines = [f"{tool.signature}  [{label_text}]", *tool.description.splitlines()]
    for name, schema in tool.args.items():
        lines.append(f"- {name}: {json.dumps(schema, ensure_ascii=False)}")
    return "\n  ".join(lines)


def _lint_tool(tool: AnyTool) -> Iterator[str]:
    if not tool.description.strip():
        yield f"{tool.name} has no description. Add a docstring that says when to use it."
    for name, schema in tool.args.items():
        if not isinstance(schema, dict) or _TYPE_KEYWORDS.isdisjoint(schema):
            yield f"{tool.name}: the parameter {name!r} is untyped. Annotate it."


def _lint_similar_tools(tools: Sequence[AnyTool]) -> Iterator[str]:
    texts_by_field = {
        "names": [re.sub(_NAME_SEPARATOR, " ", tool.name) for tool in tools],
        "descriptions": [tool.description for tool in tools],
    }
    reported_indexes: set[int] = set()
    for field, texts in texts_by_field.items():
        for earlier_index, index in _find_near_duplicates(texts):
            if index not in reported_indexes:
                reported_indexes.add(index)
                yield (
                    f"{tools[earlier_index].name} and {tools[index].name} have near-identical "
                    f"{field}. Merge them, or describe how they differ."
                )


def _find_near_duplicates(texts: list[str]) -> Iterator[tuple[int, int]]:
    """Yield `(earlier_index, index)` for each text that has almost the words of an earlier one."""
    word_sets = [set(re.findall(r"[a-z0-9]+|[^\W_]", text.lower())) for text in texts]
    inverted_index: dict[str, list[int]] = {}
    for index, words in enumerate(word_sets):
        # A near duplicate lacks at most a fifth of the words, so it has one of the rarest.
        by_frequency = sorted(words, key=lambda word: (len(inverted_index.get(word, ())), word))
        rare_words = by_frequency[: len(words) // 5 + 1]
        for candidate in (i for word in rare_words for i in inverted_index.get(word, ())):
            other_words = word_sets[candidate]
            if len(words & other_words) >= _MIN_JACCARD_SIMILARITY * len(words | other_words):
                yield candidate, index
                break
        for word in words:
            inverted_index.setdefault(word, []).append(index)
