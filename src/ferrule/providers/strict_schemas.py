"""Convert a schema to the strict form of OpenAI or Anthropic, which the server enforces."""

from collections.abc import Callable
from typing import Any

from ferrule.providers.schemas import (
    BOUND_KEYWORDS,
    STRUCTURE_KEYWORDS,
    keep_keywords,
)
from ferrule.tools.schemas import COMBINERS, Schema, get_alternatives, inline_refs, walk_schema

_STRICT_KEYWORDS = STRUCTURE_KEYWORDS | {"const", "$ref", "$defs", "additionalProperties"}
_OPENAI_KEYWORDS = (
    _STRICT_KEYWORDS | BOUND_KEYWORDS | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_MAX_DEPTH = 10


class _NoStrictFormError(Exception):
    """The schema allows values that a strict schema cannot."""


def convert_for_openai(schema: Schema) -> Schema | None:
    """Return the strict form, in which optional properties are nullable, or None if none exists."""
    return _convert_schema(schema, _convert_openai_node)


def convert_for_anthropic(schema: Schema) -> Schema | None:
    """Return the strict form, or None if none exists, as for a recursive schema."""
    return _convert_schema(inline_refs(schema), _convert_anthropic_node)


def count_flexible_properties(schema: Schema) -> tuple[int, int]:
    """Return the numbers of optional properties and of unions, at any depth."""
    nodes = walk_schema(schema)
    optional_count = sum(
        len(node.get("properties", {}).keys() - node.get("required", ())) for node in nodes
    )
    union_count = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
    return optional_count, union_count


def remove_added_nulls(arguments: Any, schema: Schema) -> Any:
    """Remove each null that stands for an omitted property. A null that `schema` allows stays."""

    def prune_value(value: Any, schemas: list[Any]) -> Any:
        if not isinstance(value, dict | list):
            return value
        branches = get_alternatives(schemas, schema)
        if isinstance(value, list):
            item_schemas = [branch["items"] for branch in branches if "items" in branch]
            return [prune_value(item, item_schemas) for item in value]
        branches = [b for b in branches if value.keys() <= b.get("properties", {}).keys()]
        pruned = {}
        for key, item in value.items():
            children = [branch["properties"][key] for branch in branches]
            is_optional = any(key not in branch.get("required", ()) for branch in branches)
            if item is not None or not is_optional or _accepts_null(children, schema):
                pruned[key] = prune_value(item, children)
        return pruned

    return prune_value(arguments, [schema])


def _accepts_null(schemas: list[Any], root: Schema) -> bool:
    for branch in get_alternatives(schemas, root):
        if "enum" in branch or "const" in branch:
            if None in branch.get("enum", [branch.get("const")]):
                return True
        elif "null" in branch.get("type", ()):
            return True
    return False


def _convert_schema(schema: Schema, convert: Callable[[Schema, int], Schema]) -> Schema | None:
    def convert_node(child: Any, depth: int) -> Schema:
        node = dict(child) if isinstance(child, dict) else {}
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        for name in node.keys() & {"properties", "$defs"}:
            node[name] = {key: convert_node(item, depth + 1) for key, item in node[name].items()}
        if "anyOf" in node:
            node["anyOf"] = [convert_node(branch, depth) for branch in node["anyOf"]]
        if "items" in node:
            node["items"] = convert_node(node["items"], depth + 1)
        return convert(node, depth)

    if any(name in schema for name in COMBINERS):
        return None
    try:
        return convert_node({"properties": {}, **schema}, 0)
    except _NoStrictFormError:
        return None


def _close_object(node: Schema, depth: int) -> Schema:
    types = node.get("type", ())
    is_open = node.get("additionalProperties", "properties" not in node) is not False
    if (
        depth > _MAX_DEPTH
        or node.keys().isdisjoint(("type", "anyOf", "$ref", "enum", "const"))
        or not node.keys().isdisjoint(("allOf", "prefixItems", "patternProperties"))
        or ("object" in types and is_open)
        or ("array" in types and "items" not in node)
    ):
        raise _NoStrictFormError
    return node | {"additionalProperties": False} if "object" in types else node


def _convert_openai_node(node: Schema, depth: int) -> Schema:
    if reference := node.get("$ref"):
        if reference != "#" and (not reference.startswith("#/$defs/") or reference.count("/") > 2):
            raise _NoStrictFormError
        if depth:
            return {"$ref": reference}
    node = keep_keywords(_close_object(node, depth), _OPENAI_KEYWORDS)
    if "properties" in node:
        for key, child in node["properties"].items():
            if key not in node.get("required", ()) and not _accepts_null([child], {}):
                node["properties"][key] = _make_nullable(child)
        node["required"] = list(node["properties"])
    return node


def _make_nullable(node: Schema) -> Schema:
    description = {"description": node.pop("description")} if "description" in node else {}
    return {"anyOf": [node, {"type": "null"}], **description}


def _convert_anthropic_node(node: Schema, depth: int) -> Schema:
    if "$ref" in node:
        raise _NoStrictFormError
    extra_keywords = {"minItems"} if node.get("minItems") in (0, 1) else set()
    return keep_keywords(_close_object(node, depth), _STRICT_KEYWORDS | extra_keywords)
