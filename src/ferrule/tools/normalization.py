"""Convert OpenAPI 3.0 schemas and older JSON Schema drafts to draft 2020-12."""

import re
from typing import Any

from ferrule.tools.schemas import COMBINERS, Schema, map_children, move_refs
lazy from ferrule.tools.patterns import translate_pattern

_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_NULL_REJECTING_KEYWORDS = ("$ref", "const", "not", *COMBINERS)


def normalize_schema(schema: Schema) -> Schema:
    """Return the draft 2020-12 schema that accepts the values that `schema` was written for."""
    node = _convert_components(schema) if "components" in schema else dict(schema)
    node.pop("$schema", None)
    _convert_references(node)
    if isinstance(node.get("items"), list):
        if prefix_items := node.pop("items"):
            node["prefixItems"] = prefix_items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if isinstance(node.get("dependencies"), dict):
        for name, dependency in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            node[keyword] = {**node.get(keyword, {}), name: dependency}
    for keyword, inclusive_keyword in _EXCLUSIVE_BOUNDS.items():
        if isinstance(node.get(keyword), bool) and node.pop(keyword) and inclusive_keyword in node:
            node[keyword] = node.pop(inclusive_keyword)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = translate_pattern(node["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {translate_pattern(k): v for k, v in patterns.items()}
    if not isinstance(node.get("examples", []), list):
        del node["examples"]
    node = map_children(node, normalize_schema)
    _convert_nullable(node)
    return node


def _convert_components(schema: Schema) -> Schema:
    """Move the schemas in OpenAPI's `components` to `$defs`, where they are subschemas."""
    node = dict(schema)
    match schema["components"]:
        case {"schemas": dict(definitions)} if "$defs" not in schema:
            node["$defs"] = definitions
            del node["components"]
            return move_refs(node, "#/components/schemas/", "#/$defs/")
    return node


def _convert_references(node: Schema) -> None:
    if isinstance(node.get("$ref"), str):
        node["$ref"] = re.sub(r"/items/(\d+)(?=/|$)", r"/prefixItems/\1", node["$ref"])
    if "$recursiveRef" in node:
        node["$ref"] = node.pop("$recursiveRef")
    node.pop("$recursiveAnchor", None)
    # Before draft 2019-09, an identifier could be a fragment.
    for keyword in ("id", "$id"):
        if isinstance(node.get(keyword), str) and node[keyword].startswith("#"):
            fragment = node.pop(keyword)[1:]
            if re.fullmatch(r"[A-Za-z_][-\w.]*", fragment):
                node["$anchor"] = fragment


def _convert_nullable(node: Schema) -> None:
    is_nullable = node.pop("nullable", node.pop("x-nullable", None)) is True
    choices: Any = node.get("enum")
    if not is_nullable and not (isinstance(choices, list) and None in choices):
        return
    json_types = [node["type"]] if isinstance(node.get("type"), str) else node.get("type")
    if isinstance(json_types, list) and "null" not in json_types:
        node["type"] = [*json_types, "null"]
    if isinstance(choices, list) and None not in choices:
        node["enum"] = [*choices, None]
    if is_nullable and (keywords := [key for key in _NULL_REJECTING_KEYWORDS if key in node]):
        node["anyOf"] = [{key: node.pop(key) for key in keywords}, {"type": "null"}]
