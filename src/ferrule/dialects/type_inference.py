"""Use a tool's schema to type and name values that the model wrote as untyped text."""

import re
from contextlib import suppress
from typing import Any

from ferrule.dialects.json_parser import parse_json, unescape
from ferrule.providers.tool_mapping import create_key_alias
from ferrule.tools import AnyTool, Toolset
from ferrule.tools.schemas import JSON_TYPE_NAMES, Schema, get_alternatives, get_conditionals

_CONTAINER_TYPES = {"[": "array", "{": "object"}
_ALIAS_SUFFIX = re.compile(r"_[0-9a-f]{8}\Z")
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


class SchemaCursor:
    """What a JSON Schema allows at one path, across its references and alternatives."""

    def __init__(self, schemas: list[Any], root: Schema) -> None:
        self._root = root
        self._options = get_alternatives(schemas, root)
        self.types: set[str] = set()
        for option in self._options:
            declared = option.get("type", ())
            self.types.update([declared] if isinstance(declared, str) else declared)
            choices = [option["const"]] if "const" in option else option.get("enum", ())
            self.types.update(JSON_TYPE_NAMES.get(type(choice), "other") for choice in choices)
        if self.types and any(o.get("nullable") or o.get("x-nullable") for o in self._options):
            self.types.add("null")

    @classmethod
    def from_tool(cls, tool: AnyTool | None) -> SchemaCursor:
        """Return the root of `tool`'s parameters, or an unconstrained node for None."""
        return cls([tool.parameters], tool.parameters) if tool else cls([], {})

    @property
    def keys(self) -> list[str]:
        return [key for option in self._options for key in option.get("properties", ())]

    @property
    def required(self) -> list[str]:
        return [key for option in self._options for key in option.get("required", ())]

    def has_keyword(self, keyword: str) -> bool:
        return any(keyword in option for option in self._options)

    def get_original_key(self, key: str) -> str:
        """Return the property of which `key` is the provider's alias, or else `key`."""
        if not _ALIAS_SUFFIX.search(key):
            return key
        return next((name for name in self.keys if create_key_alias(name) == key), key)

    def get_property(self, key: str) -> SchemaCursor:
        options, key = self._options, self.get_original_key(key)
        declared = _find_declarations(options, key) or _find_declarations(
            get_conditionals(options, self._root), key
        )
        patterned = (s for o in options for s in o.get("patternProperties", {}).values())
        additional = (option.get("additionalProperties") for option in options)
        return SchemaCursor(declared or [*patterned, *additional], self._root)

    def get_item(self, index: int) -> SchemaCursor:
        options = self._options
        positional = [s for o in options for s in o.get("prefixItems", [])[index : index + 1]]
        return SchemaCursor(positional or [option.get("items") for option in options], self._root)

    def parse_value(self, raw: str) -> Any:
        """Convert the untyped text `raw`. Text that does not convert is left for validation."""
        is_container = _CONTAINER_TYPES.get(raw.lstrip()[:1]) in self.types
        if "string" in self.types and not is_container:
            return None if "null" in self.types and raw in ("null", "None") else raw
        with suppress(ValueError):
            return parse_json(raw, exact=True)
        if is_container and '\\"' in raw and "string" not in self.types:
            with suppress(ValueError):  # JSON that was escaped once more.
                return parse_json(unescape(raw), exact=True)
        return raw

    def parse_tag_value(self, raw: str) -> Any:
        """Convert the text of a tag, in which a string has no quotes to distinguish it.

        A number or a boolean takes precedence over a string, unless that would lose characters,
        as in `007` or `1.10`.
        """
        if "string" not in self.types or any(raw in o.get("enum", ()) for o in self._options):
            return self.parse_value(raw)
        if "boolean" in self.types and raw in _BOOLEANS:
            return _BOOLEANS[raw]
        if not self.types.isdisjoint(("integer", "number")):
            with suppress(ValueError):
                number = parse_json(raw)
                allowed_types = (int, float) if "number" in self.types else (int,)
                if type(number) in allowed_types and repr(number) == raw:
                    return number
        return self.parse_value(raw)

    def parse_string(self, raw: str) -> Any:
        """Convert text that the markup declares a string, but only if no string is allowed."""
        return self.parse_value(raw) if self.types and "string" not in self.types else raw


def _find_declarations(schemas: list[Schema], key: str) -> list[Any]:
    return [schema["properties"][key] for schema in schemas if key in schema.get("properties", ())]


def bind_positional_arguments(name: str, args: dict[Any, Any], tools: Toolset) -> dict[str, Any]:
    """Replace the integer keys of `args` with the parameter names of the tool `name`."""
    parameters = enumerate(SchemaCursor.from_tool(tools.find(name)).keys)
    unbound = {index: key for index, key in parameters if key not in args}
    return {str(unbound.get(key, key)): value for key, value in args.items()}
