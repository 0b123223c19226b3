"""Compile a JSON Schema into a graph of nodes in which `$ref` and `allOf` are resolved.

Nodes are created on first use and shared, so a recursive schema becomes a finite graph.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ferrule.tools.schemas import (
    JSON_TYPE_NAMES,
    Schema,
    get_alternatives,
    get_conditionals,
    resolve_ref,
)

# Identifies an `anyOf` or `oneOf` by the id of its schema and its keyword.
type UnionKey = tuple[int, str]

_TYPE_SCHEMAS = {name: {"type": name} for name in JSON_TYPE_NAMES.values()}
_EXACT_TYPES = {JSON_TYPE_NAMES[python_type]: python_type for python_type in (str, int, bool)}
_ANNOTATION_KEYWORDS = {"description", "default", "examples", "discriminator"}


class SchemaGraph:
    """The nodes of one draft 2020-12 schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._nodes: dict[object, SchemaNode] = {}
        self.root = self.get_node([schema])
        self.unconstrained = self.get_node([])

    def get_node(
        self, schemas: Iterable[Any], resolved_unions: frozenset[UnionKey] = frozenset()
    ) -> SchemaNode:
        """Return the node for a value that must satisfy all of `schemas`."""
        parts: dict[int, Schema] = {}
        queue = list(schemas)
        for schema in queue:  # the list grows during iteration
            if isinstance(schema, dict) and id(schema) not in parts:
                parts[id(schema)] = schema
                queue += (resolve_ref(schema.get("$ref"), self.schema), *schema.get("allOf", ()))
        key = (frozenset(parts), resolved_unions)
        if key not in self._nodes:
            self._nodes[key] = SchemaNode(self, list(parts.values()), resolved_unions)
        return self._nodes[key]


class SchemaNode:
    """The conjunction of the schemas in `parts`: either a union or a single JSON type."""

    def __init__(
        self, graph: SchemaGraph, parts: list[Schema], resolved_unions: frozenset[UnionKey]
    ) -> None:
        self.parts = parts
        self._graph = graph
        self._resolved_unions = resolved_unions
        self.keywords: Schema = {}
        """The keywords of all parts. If several parts have a keyword, the last one is kept."""
        for part in parts:
            for key, value in part.items():
                if key not in ("$ref", "allOf") and (id(part), key) not in resolved_unions:
                    self.keywords[key] = value
        self._types = _intersect_types(parts)
        self.json_type = self._types[0] if len(self._types) == 1 else None
        if self.json_type:
            self.keywords["type"] = self.json_type
        keywords = self.keywords
        self.choices = [keywords["const"]] if "const" in keywords else keywords.get("enum")
        self.is_union = len(self._types) > 1 or "anyOf" in keywords or "oneOf" in keywords
        self.required = [key for part in parts for key in part.get("required", ())]
        is_simple = keywords.keys() - _ANNOTATION_KEYWORDS == {"type"}
        self.exact_type = _EXACT_TYPES.get(self.json_type or "") if is_simple else None
        """A scalar type whose instances are valid with no further check, if there is one."""

    @cached_property
    def branches(self) -> list[SchemaNode]:
        """The alternatives of a union, each combined with the keywords beside the union."""
        get_node = self._graph.get_node
        for part in self.parts:
            for keyword in ("anyOf", "oneOf"):
                if keyword in part and (id(part), keyword) not in self._resolved_unions:
                    resolved = self._resolved_unions | {(id(part), keyword)}
                    branches = [branch for branch in part[keyword] if branch is not False]
                    return [get_node([*self.parts, branch], resolved) for branch in branches]
        return [
            get_node([*self.parts, _TYPE_SCHEMAS[name]], self._resolved_unions)
            for name in self._types
        ]

    @cached_property
    def properties(self) -> dict[str, SchemaNode | None]:
        """The node of each declared property. None means that the property is forbidden."""
        return {
            key: None if False in schemas else self._graph.get_node(schemas)
            for key, schemas in _group_properties(self.parts).items()
        }

    @cached_property
    def tags(self) -> dict[str, SchemaNode]:
        """The properties that allow only fixed strings, which tell a union's branches apart."""
        return {
            key: node
            for key, node in self.properties.items()
            if node and node.choices and all(type(choice) is str for choice in node.choices)
        }

    @cached_property
    def prefix_items(self) -> list[SchemaNode]:
        return [self._graph.get_node([item]) for item in self.keywords.get("prefixItems", ())]

    @cached_property
    def items(self) -> SchemaNode:
        return self._graph.get_node(part.get("items") for part in self.parts)

    @cached_property
    def branch_properties(self) -> dict[str, SchemaNode]:
        """The properties that any branch declares, each as the union of its declarations."""
        declarations = _group_properties(get_alternatives(self.parts, self._graph.schema))
        return {
            key: self._graph.get_node([{"anyOf": schemas}]) for key, schemas in declarations.items()
        }

    @cached_property
    def conditional_keys(self) -> set[str]:
        """The keys that `required`, a conditional or a dependency mentions."""
        keys: set[str] = set()
        for schema in (*self.parts, *get_conditionals(self.parts, self._graph.schema)):
            for keyword in ("properties", "required", "dependentSchemas"):
                keys.update(schema.get(keyword, ()))
            for key, dependent_keys in schema.get("dependentRequired", {}).items():
                keys.update([key], dependent_keys)
        return keys

    def get_additional_property(self, key: str, is_root: bool) -> SchemaNode | None:
        """Return the node for a `key` that is not in `properties`, or None to reject it."""
        patterns = self.keywords.get("patternProperties", {})
        try:
            matches = [child for pattern, child in patterns.items() if re.search(pattern, key)]
        except re.error:  # syntax that only the full validator supports
            matches = [True]
        if not matches:
            # Empty `properties` means no parameters at the root, and a free-form object below it.
            is_closed = patterns or self.properties or (is_root and "properties" in self.keywords)
            default = key in self.conditional_keys or self.keywords.get(
                "unevaluatedProperties", not is_closed
            )
            matches = [self.keywords.get("additionalProperties", default)]
        return None if False in matches else self._graph.get_node(matches)


def _group_properties(schemas: list[Schema]) -> dict[str, list[Any]]:
    declarations: dict[str, list[Any]] = {}
    for schema in schemas:
        for key, child in schema.get("properties", {}).items():
            declarations.setdefault(key, []).append(child)
    return declarations


def _intersect_types(parts: list[Schema]) -> list[str]:
    """Return the types that all `parts` allow, or an empty list if none names a type."""
    common: list[str] = []
    for part in parts:
        if "type" in part:
            names = [part["type"]] if isinstance(part["type"], str) else part["type"]
            shared = [name for name in names if name in common]
            if "number" not in shared and "integer" not in shared:
                is_numeric = all({"integer", "number"} & {*each} for each in (names, common))
                shared += ["integer"] * is_numeric
            common = shared or names  # the full validator reports a contradiction
    return common
