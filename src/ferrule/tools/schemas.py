"""Traverse, rewrite, hash and format JSON Schemas. No function mutates its input."""

from collections.abc import Callable
from typing import Any
lazy from hashlib import sha256
lazy from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]

JSON_TYPE_NAMES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
COMBINERS = ("anyOf", "oneOf", "allOf")

# Internal keywords, which are removed before a schema is sent to a model.
ALIASES = "x-ferrule-aliases"  # maps alternative property names to the declared ones
LENIENT = "x-ferrule-lenient"  # a user's validator reads the raw value, so any type may be valid
DECIMAL = "x-ferrule-decimal"  # the value becomes a Decimal, so its digits must be preserved
EXACT = "x-ferrule-exact"  # the value is sent on as a JSON number, so it must not be rounded

# Stored fingerprints depend on these three collections.
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_SCHEMA_MAP_KEYWORDS = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    *_DEFINITION_KEYWORDS,
}
_SUBSCHEMA_KEYWORDS = {
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties", "contentSchema"),
    *(*COMBINERS, "not", "if", "then", "else"),
}
_MAX_INLINED_SUBSCHEMAS = 2000  # inlining is exponential if each definition has two references


def map_children(schema: Schema, transform: Callable[[Schema], Any]) -> Schema:
    """Copy `schema` with `transform` applied to each direct subschema, and never to data."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMA_KEYWORDS:
            result[key] = _map_child(value, transform)
        elif key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[key] = {name: _map_child(child, transform) for name, child in value.items()}
    return result


def _map_child(child: Any, transform: Callable[[Schema], Any]) -> Any:
    if isinstance(child, dict):
        return transform(child)
    return [_map_child(item, transform) for item in child] if isinstance(child, list) else child


def walk_schema(schema: Schema) -> list[Schema]:
    """Return `schema` and all its subschemas. References are not followed."""
    nodes = [schema]
    for node in nodes:  # the list grows during iteration
        map_children(node, nodes.append)
    return nodes


def list_property_keys(schema: Schema) -> list[str]:
    """Return the keys that `schema` declares at any depth."""
    return [key for node in walk_schema(schema) for key in node.get("properties", ())]


def remove_keywords(schema: Schema, *keywords: str) -> Schema:
    """Copy `schema` without `keywords` at any depth. Properties with those names are kept."""

    def remove(node: Schema) -> Schema:
        node = map_children(node, remove)
        for keyword in keywords:
            node.pop(keyword, None)
        return node

    return remove(schema)


def repair_keywords(schema: Schema) -> Schema:
    """Copy `schema` without three common errors whose meaning is clear.

    They are a null keyword, a boolean `required` on a property, and an uppercase type name.
    """
    node = {k: v for k, v in schema.items() if v is not None or k in ("const", "default")}
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(types := node.get("type"), str):
        node["type"] = types.lower()
    elif isinstance(types, list):
        node["type"] = [name.lower() if isinstance(name, str) else name for name in types]
    properties, required = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        for key, child in properties.items():
            if isinstance(child, dict) and child.get("required") is True and key not in required:
                required = node["required"] = [*required, key]
    return map_children(node, repair_keywords)


def resolve_ref(ref: Any, root: Schema) -> Schema | None:
    """Return the target of `ref`, or None if it is not a JSON Pointer to an object in `root`."""
    if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
        return None
    node: Any = root
    try:
        for token in ref.split("/")[1:]:
            node = node[int(token) if isinstance(node, list) else _unescape_token(token)]
    except LookupError, TypeError, ValueError:
        return None
    return node if isinstance(node, dict) else None


def _unescape_token(token: str) -> str:
    return (unquote(token) if "%" in token else token).replace("~1", "/").replace("~0", "~")


def get_alternatives(schemas: list[Any], root: Schema) -> list[Schema]:
    """Return `schemas` and every schema reachable through `$ref` and combiners, each once."""
    visited: dict[int, Schema] = {}
    stack = schemas[::-1]
    while stack:
        schema = stack.pop()
        if isinstance(schema, dict) and id(schema) not in visited:
            visited[id(schema)] = schema
            for key in COMBINERS:
                if key in schema:
                    stack += schema[key][::-1]
            if "$ref" in schema:
                stack.append(resolve_ref(schema["$ref"], root))
    return list(visited.values())


def get_conditionals(schemas: list[Schema], root: Schema) -> list[Schema]:
    """Return the alternatives of every conditional and dependency in `schemas`, at any depth."""
    visited: dict[int, Schema] = {}
    queue = list(schemas)
    for schema in queue:  # the list grows during iteration
        children = [*map(schema.get, ("if", "then", "else"))]
        for keyword in ("dependentSchemas", "dependencies"):
            children += schema.get(keyword, {}).values()
        for child in get_alternatives(children, root):
            if id(child) not in visited:
                visited[id(child)] = child
                queue.append(child)
    return list(visited.values())


def move_refs(schema: Schema, old_prefix: str, new_prefix: str) -> Schema:
    """Replace `old_prefix` with `new_prefix` in each reference."""
    result = map_children(schema, lambda child: move_refs(child, old_prefix, new_prefix))
    if isinstance(ref := result.get("$ref"), str) and ref.startswith(old_prefix):
        result["$ref"] = new_prefix + ref.removeprefix(old_prefix)
    return result


def inline_refs(schema: Schema) -> Schema:
    """Replace each `$ref` with its target. Recursive references stay, with their `$defs`."""
    remaining_count = _MAX_INLINED_SUBSCHEMAS
    retained_refs: list[str] = []
    direct_refs: dict[str, set[str]] = {}
    recursive_refs: dict[str, bool] = {}

    def get_direct_refs(ref: str) -> set[str]:
        if ref not in direct_refs:
            nodes = walk_schema(resolve_ref(ref, schema) or {})
            direct_refs[ref] = {n["$ref"] for n in nodes if isinstance(n.get("$ref"), str)}
        return direct_refs[ref]

    def is_recursive(ref: str) -> bool:
        if ref not in recursive_refs:
            visited, frontier = set[str](), get_direct_refs(ref)
            while frontier and ref not in frontier:
                visited |= frontier
                frontier = set().union(*map(get_direct_refs, frontier)) - visited
            recursive_refs[ref] = bool(frontier)
        return recursive_refs[ref]

    def expand_node(node: Schema, is_root: bool = False) -> Schema:
        nonlocal remaining_count
        remaining_count -= 1
        node = map_children(node, expand_node)
        if (target := resolve_ref(node.get("$ref"), schema)) is None:
            return node
        if not is_root and (remaining_count < 0 or is_recursive(node["$ref"])):
            retained_refs.append(node["$ref"])
            return node
        del node["$ref"]
        target = expand_node(target)
        shared = (node.keys() & target.keys()) - {"description", "title", "default", "examples"}
        has_conflict = any(node[key] != target[key] for key in shared)
        return {"allOf": [target, node]} if has_conflict else target | node

    body = {key: value for key, value in schema.items() if key not in _DEFINITION_KEYWORDS}
    result = expand_node(body, is_root=True)
    for ref in retained_refs:  # the list grows as definitions are expanded
        tokens = ref.split("/")[:3]
        if len(tokens) == 3 and tokens[1] in _DEFINITION_KEYWORDS:
            definitions, name = result.setdefault(tokens[1], {}), _unescape_token(tokens[2])
            if name not in definitions:
                definitions[name] = expand_node(schema[tokens[1]][name])
    return result


def hash_schema(schema: Schema, extra: Any) -> str:
    """Hash `schema` and `extra`, ignoring descriptions, examples and order.

    Journals and Temporal histories store the result, so it must never change.
    """
    encode = msgspec.json.Encoder(order="sorted", enc_hook=str).encode

    def canonicalize(node: Schema) -> Schema:
        node = map_children(node, canonicalize)
        for key in ("enum", "required", "type", "anyOf", "oneOf"):
            if isinstance(node.get(key), list):
                node[key] = sorted(node[key], key=encode)
        return node

    canonical_schema = canonicalize(remove_keywords(schema, "description", "examples"))
    return sha256(encode([canonical_schema, extra])).hexdigest()[:16]


def format_value(value: Any) -> str:
    """Format a JSON value for an error message, truncated to 80 characters."""
    if isinstance(value, float):
        return repr(value)
    try:
        text = msgspec.json.encode(value[:80] if isinstance(value, str) else value).decode()
    except TypeError, ValueError, RecursionError, OverflowError:
        return f"a value of type {type(value).__name__}"
    return text if len(text) <= 80 else f"{text[:77]}..."


def format_properties(schema: Schema, root: Schema, depth: int = 0) -> str:
    """Format an object's properties, as in `city: string, unit?: "C" | "F"`."""
    required = schema["required"] if isinstance(schema.get("required"), list) else ()
    return ", ".join(
        f"{name}{'' if name in required else '?'}: {format_type(child, root, depth)}"
        for name, child in (schema.get("properties") or {}).items()
    )


def format_type(schema: Any, root: Schema, depth: int = 0) -> str:
    """Format `schema` as a TypeScript-like type, which models read well."""
    if not isinstance(schema, dict) or depth > 4:
        return "any"
    if schema.get("nullable") is True:
        return f"{format_type(schema | {'nullable': False}, root, depth)} | null"
    if (target := resolve_ref(schema.get("$ref"), root)) is not None:
        return format_type(target, root, depth + 1)
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " | ".join([*map(format_value, choices[:30]), *["..."] * (len(choices) > 30)])
    if "properties" not in schema and (branches := schema.get("anyOf") or schema.get("oneOf")):
        return " | ".join(dict.fromkeys(format_type(branch, root, depth) for branch in branches))
    json_type = schema.get("type", "object" if "properties" in schema else "any")
    if isinstance(json_type, list):
        return " | ".join(format_type(schema | {"type": name}, root, depth) for name in json_type)
    if json_type == "object" and schema.get("properties") and depth < 3:
        return f"{{{format_properties(schema, root, depth + 1)}}}"
    if json_type == "array":
        items = schema.get("prefixItems", schema.get("items"))
        if isinstance(items, list):
            return f"[{', '.join(format_type(item, root, depth + 1) for item in items)}]"
        item_type = format_type(items, root, depth + 1)
        return (
            f"({item_type})[]" if " | " in item_type and item_type[0] != "{" else f"{item_type}[]"
        )
    if json_type == "object" and isinstance(schema.get("additionalProperties"), dict):
        return f"{{[key]: {format_type(schema['additionalProperties'], root, depth + 1)}}}"
    return f"{json_type} ({schema['format']})" if "format" in schema else str(json_type)
