"""Rewrite a tool's schema for servers that accept only part of JSON Schema.

Arguments are validated against the original schema, so a keyword that is dropped here still holds.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from ferrule.providers.json_codec import encode_json
from ferrule.tools.schemas import (
    COMBINERS,
    JSON_TYPE_NAMES,
    Schema,
    get_alternatives,
    inline_refs,
    list_property_keys,
    map_children,
)

STRUCTURE_KEYWORDS = {"type", "description", "enum", "properties", "required", "items", "anyOf"}
BOUND_KEYWORDS = {"minimum", "maximum", "minItems", "maxItems"}
_GEMINI_KEYWORDS = STRUCTURE_KEYWORDS | BOUND_KEYWORDS | {"nullable"}
_CONSTRAINT_KEYWORDS = BOUND_KEYWORDS | {
    *("pattern", "patternProperties", "propertyNames", "format", "minLength", "maxLength"),
    *("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems", "contains"),
    *("minProperties", "maxProperties", "dependentRequired", "not", "if", "then", "else"),
}
_ROOT_FORBIDDEN_KEYWORDS = {*COMBINERS, "not", "enum"}
_UNDESCRIBED_KEYWORDS = {
    *("title", "$schema", "$id", "$defs", "definitions", "$ref"),
    *("discriminator", "additionalProperties"),
}
_UNPORTABLE_REGEX = r"\(\?(<?[=!]|P?<|>)|\\[1-9pPk]"
"""Lookaround, named and atomic groups, backreferences and Unicode properties."""
_ANY_VALUE_FOR_GEMINI = [{"type": name} for name in ("string", "number", "boolean", "object")]


def build_portable_schema(schema: Schema, quirks: Collection[str]) -> Schema:
    """Return a draft 2020-12 `schema` without the forms that servers commonly reject."""
    adds_items = "no_added_items" not in quirks

    def convert_node(node: Schema) -> Schema:
        if adds_items and _has_type(node, "array") and not isinstance(node.get("items"), dict):
            _add_items(node)
        for keyword in ("anyOf", "oneOf"):  # Zod writes `undefined` as a branch with no values.
            if branches := [branch for branch in node.get(keyword, ()) if branch != {"not": {}}]:
                node[keyword] = branches
        if any(re.search(_UNPORTABLE_REGEX, key) for key in node.get("patternProperties", ())):
            node["additionalProperties"] = True
            node = keep_keywords(node, node.keys() - {"patternProperties"})
        if "pattern" in node and re.search(_UNPORTABLE_REGEX, str(node["pattern"])):
            return keep_keywords(node, node.keys() - {"pattern"})
        return node

    schema = _transform_schema(inline_refs(schema) if "$ref" in schema else schema, convert_node)
    schema["type"] = "object"  # Also if the root is nullable.
    schema.setdefault("properties", {})
    return schema


def adapt_schema(schema: Schema, quirks: Collection[str]) -> Schema:
    """Return the non-strict form of a portable schema that `quirks` require."""
    if "no_root_union" in quirks and not _ROOT_FORBIDDEN_KEYWORDS.isdisjoint(schema):
        schema = _merge_root_union(inline_refs(schema))
    if "inline_refs" in quirks or "gemini_schemas" in quirks:
        schema = inline_refs(schema)
    if "no_schema_constraints" in quirks:
        schema = _transform_schema(schema, _remove_constraints)
    if "explicit_properties" in quirks:
        schema = _transform_schema(schema, _add_properties)
    if "gemini_schemas" in quirks:
        schema = _transform_schema(schema, _flatten_combiners)
        schema = _transform_schema(schema, _convert_for_gemini)
    return schema


def alias_property_keys(
    schema: Schema, create_alias: Callable[[str], str | None]
) -> tuple[Schema, dict[str, str]]:
    """Return `schema` with its property keys replaced by aliases, and the alias of each key."""
    aliases: dict[str, str] = {}

    def get_alias(key: str) -> str:
        alias = create_alias(key)
        return key if alias is None else aliases.setdefault(key, alias)

    def rename_properties(node: Schema) -> Schema:
        if isinstance(node.get("required"), list):
            node["required"] = [get_alias(key) for key in node["required"]]
        properties = {}
        for key, child in node.get("properties", {}).items():
            if (alias := get_alias(key)) != key and isinstance(child, dict):
                description = f"{key}: {child['description']}" if "description" in child else key
                child = child | {"description": description}
            properties[alias] = child
        return node | {"properties": properties} if properties else node

    if any(map(create_alias, list_property_keys(schema))):
        # A reference may point through a key that is about to change.
        schema = _transform_schema(inline_refs(schema), rename_properties)
    return schema, aliases


def keep_keywords(node: Schema, keywords: Collection[str]) -> Schema:
    """Return `node` with only `keywords`. The others move into its description."""
    kept = {name: value for name, value in node.items() if name in keywords}
    moved = {
        name: value
        for name, value in node.items()
        if name not in keywords and name not in _UNDESCRIBED_KEYWORDS
    }
    if moved:
        kept["description"] = (
            f"{node.get('description', '')} {encode_json(moved).decode()}".lstrip()
        )
    return kept


def _transform_schema(schema: Schema, transform: Callable[[Schema], Schema]) -> Schema:
    """Apply `transform` to a copy of each subschema, innermost first."""
    return transform(map_children(schema, lambda child: _transform_schema(child, transform)))


def _has_type(node: Schema, name: str) -> bool:
    types = node.get("type")
    return types == name or (isinstance(types, list) and name in types)


def _add_items(node: Schema) -> None:
    """Add the `items` that OpenAI and Gemini require, without changing the valid values."""
    prefix = node.get("prefixItems", [])
    if node.get("items") is False:
        node.setdefault("maxItems", len(prefix))
    is_tuple = prefix and node.get("maxItems", len(prefix) + 1) <= len(prefix)
    node["items"] = _create_union(prefix) if is_tuple else {}


def _create_union(schemas: list[Schema]) -> Schema:
    unique = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    return unique[0] if len(unique) == 1 and isinstance(unique[0], dict) else {"anyOf": unique}


def _add_properties(node: Schema) -> Schema:
    if _has_type(node, "object") and "properties" not in node:
        return {"additionalProperties": True, **node, "properties": {}}
    return node


def _remove_constraints(node: Schema) -> Schema:
    if "patternProperties" in node:
        node["additionalProperties"] = True
    return keep_keywords(node, node.keys() - _CONSTRAINT_KEYWORDS)


def _merge_root_union(schema: Schema) -> Schema:
    """Return one object schema with the properties of every branch of `schema`."""
    variants: dict[str, list[Schema]] = {}
    for branch in get_alternatives([schema], schema):
        for key, child in branch.get("properties", {}).items():
            variants.setdefault(key, []).append(child)
    merged = keep_keywords(schema, schema.keys() - _ROOT_FORBIDDEN_KEYWORDS)
    return merged | {"properties": {key: _create_union(item) for key, item in variants.items()}}


def _merge_intersection(node: Schema, parts: list[Any]) -> Schema:
    """Return one schema for `node` and all of `parts`. In a conflict, `node` takes precedence."""
    merged: Schema = {}
    for part in (*parts, node):
        if isinstance(part, dict):
            combined: Schema = {}
            if "properties" in part:
                combined["properties"] = merged.get("properties", {}) | part["properties"]
            if "required" in part:
                required = [*merged.get("required", ()), *part["required"]]
                combined["required"] = list(dict.fromkeys(required))
            if "description" in part and "description" in merged:
                combined["description"] = f"{part['description']} {merged['description']}"
            merged |= part | combined
    return merged


def _flatten_combiners(node: Schema) -> Schema:
    """Merge `allOf`, and a union of one branch, into `node`."""
    parts = list(node.pop("allOf", ()))
    for keyword in ("anyOf", "oneOf"):
        if len(node.get(keyword, ())) == 1:
            parts += node.pop(keyword)
    return _merge_intersection(node, parts) if parts else node


def _infer_type(node: Schema) -> None:
    """Add the `type` that the other keywords of `node` imply, if it has none."""
    if "type" in node or "anyOf" in node:
        return
    if "properties" in node or "$ref" in node:  # Only recursive references remain after inlining.
        node["type"] = "object"
    elif "items" in node:
        node["type"] = "array"
    elif names := sorted({JSON_TYPE_NAMES.get(type(v), "string") for v in node.get("enum", ())}):
        node["type"] = names[0] if len(names) == 1 else names


def _ensure_type(schema: Any, parent_type: str | None = None) -> Schema:
    """Return `schema` with a `type` or a union, one of which Gemini requires everywhere."""
    node = schema if isinstance(schema, dict) else {}
    if "type" in node or "anyOf" in node:
        return node
    return node | ({"type": parent_type} if parent_type else {"anyOf": _ANY_VALUE_FOR_GEMINI})


def _convert_for_gemini(node: Schema) -> Schema:
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "items" in node:
        node["items"] = _ensure_type(node["items"])
    if "properties" in node:
        node["properties"] = {key: _ensure_type(item) for key, item in node["properties"].items()}
    if None in node.get("enum", ()):
        node |= {"enum": [value for value in node["enum"] if value is not None], "nullable": True}
    _infer_type(node)
    if isinstance(types := node.get("type"), list):
        shared = {name: node.pop(name) for name in ("items",) if name in node}
        node["anyOf"] = [{"type": name} | (shared if name == "array" else {}) for name in types]
        del node["type"]
    if {"type": "null"} in node.get("anyOf", ()):
        others = [branch for branch in node.pop("anyOf") if branch != {"type": "null"}]
        node = _create_union(others or [{}]) | node | {"nullable": True}
    if "anyOf" in node:
        node["anyOf"] = [_ensure_type(branch, node.get("type")) for branch in node["anyOf"]]
    if "required" in node:
        node["required"] = [key for key in node["required"] if key in node.get("properties", ())]
    has_string_enum = all(isinstance(value, str) for value in node.get("enum", ()))
    return keep_keywords(node, _GEMINI_KEYWORDS if has_string_enum else _GEMINI_KEYWORDS - {"enum"})
