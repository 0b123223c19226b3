"""Map tool names and property keys to ones that a provider accepts, and map calls back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary
lazy from hashlib import sha256

from msgspec import Raw, Struct

from ferrule.providers.backend import ArgumentsDelta, RawResponse, RawToolCall, ResponseChunk
from ferrule.providers.json_codec import decode_object, encode_json
from ferrule.tools import AnyTool
from ferrule.tools.schemas import list_property_keys
lazy from ferrule.providers.strict_schemas import remove_added_nulls

_VALID_KEY = r"[a-zA-Z0-9_.-]{1,64}"
_QUOTED_KEY = r'"(\w{1,64})"(?=\s*:)'
_INCOMPLETE_KEY = r'"\w{0,64}(?:"\s*)?\Z'
_KEY_IN_ERROR = (
    r"""(?<=['.])(?:{0})(?=['.\[])|(?<=[({{ ])(?:{0})(?=\??: )|(?<=")(?:{0})(?=" is a req)"""
)
"""A key in a quoted path, in a signature, or in the JSON Schema validator's message."""

_original_keys_by_tool: WeakKeyDictionary[AnyTool, dict[str, str]] = WeakKeyDictionary()


class EncodedTool(Struct):
    """A tool as it is sent, and the changes that must be reversed in its calls."""

    tool: AnyTool
    definition: dict[str, Any]
    key_aliases: dict[str, str] = {}
    """The alias of each property key that the provider does not accept."""
    original_schema: dict[str, Any] | None = None
    """The tool's own schema, if the one that is sent makes optional properties nullable."""


class EncodedToolSet:
    """The tools of a request, by the names under which they are sent."""

    def __init__(self, tools: Sequence[AnyTool], by_name: dict[str, EncodedTool]) -> None:
        self.tools, self.by_name = tools, by_name
        self.definitions = [Raw(encode_json(tool.definition)) for tool in by_name.values()]
        self.key_aliases = {
            name: tool.key_aliases for name, tool in by_name.items() if tool.key_aliases
        }
        self.is_mapped = any(
            tool.key_aliases or tool.original_schema or name != tool.tool.wire_name
            for name, tool in by_name.items()
        )


class CallRestorer:
    """Reverses the mapping of `tools` in the chunks of one response."""

    def __init__(self, tools: EncodedToolSet) -> None:
        self._tools = tools
        self._original_keys = {
            name: {alias: key for key, alias in aliases.items()}
            for name, aliases in tools.key_aliases.items()
        }
        self._pending_text: dict[int, str] = {}

    def restore_chunks(self, chunks: list[ResponseChunk]) -> None:
        for chunk in chunks:
            if isinstance(chunk, ArgumentsDelta):
                self._restore_delta(chunk)
            elif isinstance(chunk, RawToolCall):
                self._restore_call(chunk)
            elif isinstance(chunk, RawResponse):
                for call in chunk.calls:
                    self._restore_call(call)

    def _restore_call(self, call: RawToolCall) -> None:
        if (encoded := self._tools.by_name.get(call.name)) is None:
            return
        if keys := self._original_keys.get(call.name):
            call.arguments = rename_arguments(call.arguments, keys)
        if encoded.original_schema:
            call.arguments = _remove_nulls(call.arguments, encoded.original_schema)
        call.name = encoded.tool.wire_name

    def _restore_delta(self, delta: ArgumentsDelta) -> None:
        if keys := self._original_keys.get(delta.name):
            # An alias may span deltas, so text that may be a key waits for its colon.
            text = self._pending_text.get(delta.index, "") + delta.text
            incomplete_key = re.search(_INCOMPLETE_KEY, text)
            end = incomplete_key.start() if incomplete_key else len(text)
            delta.text = _rename_keys_in_text(text[:end], keys)
            self._pending_text[delta.index] = text[end:]
        if encoded := self._tools.by_name.get(delta.name):
            delta.name = encoded.tool.wire_name


def create_key_alias(key: str) -> str | None:
    """Return an identifier that stands for `key` only, or None if `key` is valid as it is."""
    if re.fullmatch(_VALID_KEY, key):
        return None
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", key))
    stem = stem if stem[:1].isalpha() else f"key_{stem}".rstrip("_")
    return f"{stem[:55]}_{sha256(key.encode(errors='replace')).hexdigest()[:8]}"


def get_original_keys(tool: AnyTool) -> dict[str, str]:
    """Return the property key for each alias that any provider may be sent for `tool`."""
    if (keys := _original_keys_by_tool.get(tool)) is None:
        declared = list_property_keys(tool.parameters)
        keys = {alias: key for key in declared if (alias := create_key_alias(key))}
        _original_keys_by_tool[tool] = keys
    return keys


def alias_keys_in_error(text: str, tool_name: str, aliases: Mapping[str, str]) -> str:
    """Return a validation error with the keys that the model was sent. Other text is unchanged."""
    keys = sorted(filter(None, aliases), key=len, reverse=True)
    if not (keys and text.startswith(f"{tool_name} was not run: ")):
        return text
    pattern = _KEY_IN_ERROR.format("|".join(map(re.escape, keys)))
    return re.sub(pattern, lambda match: aliases[match[0]], text)


def rename_arguments(arguments: Any, new_keys: Mapping[str, str]) -> Any:
    """Rename the keys in `arguments`, which is JSON text or a parsed value."""
    rename = _rename_keys_in_text if isinstance(arguments, str) else rename_keys
    return rename(arguments, new_keys)


def rename_keys(value: Any, new_keys: Mapping[str, str]) -> Any:
    """Return `value` with its keys renamed at every depth. No key overwrites another."""
    if isinstance(value, list):
        return [rename_keys(item, new_keys) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {}
    for key, item in value.items():
        new_key = new_keys.get(key, key)
        renamed[key if new_key in value else new_key] = rename_keys(item, new_keys)
    return renamed


def _rename_keys_in_text(text: str, new_keys: Mapping[str, str]) -> str:
    """Rename keys without parsing `text`, which may be invalid JSON that a dialect can repair."""
    return re.sub(
        _QUOTED_KEY,
        lambda match: (
            encode_json(new_keys[match[1]]).decode() if match[1] in new_keys else match[0]
        ),
        text,
    )


def _remove_nulls(arguments: Any, schema: dict[str, Any]) -> Any:
    if not isinstance(arguments, str):
        return remove_added_nulls(arguments, schema)
    if "null" not in arguments or (value := decode_object(arguments)) is None:
        return arguments
    pruned = remove_added_nulls(value, schema)
    return arguments if pruned == value else encode_json(pruned).decode()
