"""Parse arguments that are written as one tag each, with raw text as the value.

A value ends at its own closing tag, and other markers inside it are data. Only where that tag is
missing may the next argument, or the end of the call, end the value instead.
"""

import re
from typing import Any
lazy import html

from ferrule.dialects.json_parser import JSONReader, ParseError
from ferrule.dialects.json_values import TOO_DEEP, TRUNCATED
from ferrule.dialects.markup.formats import M3_PREFIX, TAG_SPACE, TagSyntax
from ferrule.dialects.markup.tokens import CALL_OPENERS, build_alternation
from ferrule.dialects.type_inference import SchemaCursor
from ferrule.providers.backend import MAX_NESTING

_TAG_SPACE = re.compile(TAG_SPACE)
_NEWLINE = re.compile(r"\r?\n")
_ARGUMENT_ELEMENT = r"[^<>\s=]{0,20}? ?(?:param|arg_|argument)"
_MARKUP = re.compile(
    build_alternation(*(opener for opener in CALL_OPENERS if opener[0] in "<[]"))
    + rf"|</?(?:{_ARGUMENT_ELEMENT}|function|invoke)|</[|｜]"
)
_ANY_ARGUMENT = re.compile(
    rf"""<{_ARGUMENT_ELEMENT}[\w:]{{0,30}}+(?: name| key)?[ =>]{{1,3}}["']?"""
    r"(?P<key>[\w.$@\[\]-]{1,128})"
)
"""The start of an argument in any syntax, even a malformed one."""
_CLOSING_TAG = r"</(?P<element>[^<>\n]{0,60}+)>?\s*+"
_LAST_CLOSING_TAG = re.compile(rf"{_CLOSING_TAG}\Z")
_CLOSING_TAG_THEN_ARGUMENT = re.compile(rf"{_CLOSING_TAG}(?=<{_ARGUMENT_ELEMENT})")
_OPENING_TAG = re.compile(r"<([^<>\s=/]{1,60})")
_BARE_KEY_TAG = re.compile(r"(?:<|(?=[\w.-]{1,60}>))([^<>\s=/]{1,60})")
"""A parameter's name as a tag of its own, whose `<` may be missing."""
_CDATA_START = re.compile(r"\s*+<!\[CDATA\[")
_CDATA_END = r"\]\]>"
_CHARACTER_REFERENCE = re.compile(r"&(?:lt|gt|amp|quot|apos|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});")
_M3_TAG = re.compile(rf"{re.escape(M3_PREFIX)}<(/?)([^<>]{{1,128}})>")
_NO_CLOSER = "a value has no matching closing tag"
_BROKEN_TAGS = "its tags are malformed"
_ANY_VALUE = SchemaCursor([], {})


class TagParser(JSONReader):
    """Reads tagged arguments. If the text `is_truncated`, no missing closing tag is repaired."""

    def __init__(self, text: str, is_truncated: bool) -> None:
        super().__init__(text, exact=True)
        self.is_truncated = is_truncated
        self._search_cache: dict[str, tuple[int, re.Match[str] | None]] = {}

    def search_ahead(self, pattern: str) -> re.Match[str] | None:
        """Return the next match of `pattern`. The cache keeps repeated searches linear."""
        origin, match = self._search_cache.get(pattern, (len(self.text) + 1, None))
        if origin > self.pos or (match and match.start() < self.pos):
            match = re.compile(pattern).search(self.text, self.pos)
            self._search_cache[pattern] = self.pos, match
        return match

    def read_tagged_arguments(self, syntax: TagSyntax, schema: SchemaCursor) -> dict[str, Any]:
        """Read arguments up to and including the end of the call."""
        argument, call_end = re.compile(syntax.argument), re.compile(syntax.call_end)
        pairs, raw_values = [], []
        missing_keys = set(schema.keys)
        while self.consume(_TAG_SPACE) and not self.consume(call_end):
            if not (tag := self.consume(argument)):
                raise self.create_error(_BROKEN_TAGS)
            key, kind = _resolve_references(tag["key"].strip()), tag.groupdict().get("kind")
            key = schema.get_original_key(key)
            missing_keys.discard(key)
            if (raw := self._read_cdata(syntax)) is None:
                raw = self._read_value_text(syntax, missing_keys)
                raw_values.append((key, raw))
                raw = _resolve_references(raw) if syntax.is_xml else raw
            if kind in ("true", "string"):
                value = schema.get_property(key).parse_string(raw)
            else:
                value = (_ANY_VALUE if kind else schema.get_property(key)).parse_tag_value(raw)
            pairs.append((key, value))
        if any(_is_overrun(key, raw, missing_keys) for key, raw in raw_values):
            raise ParseError(_NO_CLOSER, self.pos - 1)
        return self._build_object(pairs)

    def _read_cdata(self, syntax: TagSyntax) -> str | None:
        """Read a value that consists of CDATA sections, or return None if there is none."""
        sections = []
        while syntax.is_xml and (opener := self.consume(_CDATA_START)):
            if not (closer := self.search_ahead(_CDATA_END)):
                raise ParseError(TRUNCATED, len(self.text))
            sections.append(self.text[opener.end() : closer.start()])
            self.pos = closer.end()
        if not sections:
            return None
        self.consume(re.compile(rf"\s*+{syntax.value_end}"))
        return "".join(sections)

    def _read_value_text(self, syntax: TagSyntax, missing_keys: set[str]) -> str:
        if not (syntax.block and (newline := self.consume(_NEWLINE))):
            return self._read_until_closer(syntax, missing_keys)
        self.pos -= 1  # An empty value may share its one newline with its closing tag.
        block = syntax.block
        if self.search_ahead(block.value_end) or self.search_ahead(block.call_end):
            raw = self._read_until_closer(block, missing_keys, syntax.value_end)[1:]
            return raw.removesuffix("\r") if newline[0] == "\r\n" else raw
        raw = self._read_until_closer(syntax, missing_keys)[1:]  # No closing tag starts a line.
        if _MARKUP.search(raw):
            raise ParseError(TRUNCATED, len(self.text))
        return raw

    def _read_until_closer(
        self, syntax: TagSyntax, missing_keys: set[str], inline_closer: str = ""
    ) -> str:
        """Read one value. `inline_closer` is given for a block value, and may end its last line."""
        text, start = self.text, self.pos
        closer = self.search_ahead(syntax.value_end)
        limit = closer.start() if closer else len(text)
        tags = re.compile(syntax.argument).finditer(text, start, limit)
        next_tag = next(tags, None)
        call_end = None
        if next_tag or not closer:
            end = next_tag.start() if next_tag else limit
            call_end = re.compile(syntax.call_end).search(text, start, end)
        if closer and next_tag and not (call_end or syntax.is_strict):
            candidates = (next_tag, *tags)
            next_tag = next((tag for tag in candidates if tag["key"] in missing_keys), None)
        if closer and next_tag is None:
            self.pos = closer.end()
            return text[start:limit]

        boundary = call_end or next_tag
        if boundary is None or (self.is_truncated and closer is None):
            raise ParseError(TRUNCATED, len(text))
        self.pos = boundary.start()
        raw = text[start : self.pos]
        inline = inline_closer and re.search(rf"(?:{inline_closer})\s*+\Z", raw)
        if inline:
            raw = raw[: inline.start()].rstrip(" ")
        if _MARKUP.search(raw) or (not inline and _find_unpaired_tags(_LAST_CLOSING_TAG, raw)):
            raise ParseError(_NO_CLOSER, closer.end() if closer else len(text))
        return raw if inline_closer else raw.removesuffix("\n")

    def read_element(self, name: str, schema: SchemaCursor, depth: int = 0) -> Any:
        """Read the content and the closing tag of the MiniMax M3 element `name`."""
        if depth >= MAX_NESTING:
            raise self.create_error(TOO_DEEP)
        pairs: list[tuple[str, Any]] = []
        may_be_list = depth and ("array" in schema.types or "object" not in schema.types)
        is_list = "array" in schema.types and "object" not in schema.types
        while tag := _M3_TAG.search(self.text, self.pos):
            raw, is_closing, key = self.text[self.pos : tag.start()], tag[1], tag[2]
            self.pos = tag.end()
            is_leaf = is_closing and depth and not pairs
            if (is_closing and key != name) or (raw.strip() and not is_leaf):
                raise self.create_error(_BROKEN_TAGS)
            if not is_closing:
                is_item = is_list or (may_be_list and key == "item")
                child = schema.get_item(len(pairs)) if is_item else schema.get_property(key)
                pairs.append((key, self.read_element(key, child, depth + 1)))
            elif pairs and (is_list or (may_be_list and all(key == "item" for key, _ in pairs))):
                return [value for _, value in pairs]
            elif not is_leaf:
                return self._build_object(_group_repeated_keys(pairs, schema))
            elif raw.strip() or "string" in schema.types or not schema.types & {"array", "object"}:
                return schema.parse_tag_value(raw)
            else:
                return [] if "array" in schema.types else {}
        raise ParseError(TRUNCATED, len(self.text))


def _group_repeated_keys(
    pairs: list[tuple[str, Any]], schema: SchemaCursor
) -> list[tuple[str, Any]]:
    """Merge sibling elements of one name into a list, unless `schema` declares another type."""
    groups: dict[str, list[Any]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    merged: list[tuple[str, Any]] = []
    for key, values in groups.items():
        is_list = len(values) > 1 and not schema.get_property(key).types
        merged += [(key, values)] if is_list else [(key, value) for value in values]
    return merged


def find_swallowed_key(key: str, value: str, missing_keys: set[str]) -> str | None:
    """Return the one of `missing_keys` whose tag a server's parser left in the argument `key`.

    A document may contain such a tag, so it must be unclosed or follow an unpaired closing tag.
    """
    last_closer = value.rfind("</")
    for tag in _ANY_ARGUMENT.finditer(value):
        if tag["key"] in missing_keys and tag.start() > last_closer:
            return tag["key"]
    opened, first_tag = set(_OPENING_TAG.findall(value)), value.find("<")
    for closer in re.finditer(_CLOSING_TAG, value):
        if tag_match := _ANY_ARGUMENT.match(value, closer.end()):
            is_unpaired = closer["element"] not in opened or closer.start() == first_tag
            if tag_match["key"] in missing_keys and is_unpaired:
                return tag_match["key"]
        elif closer["element"] not in opened and _can_close_argument(closer["element"], key):
            element = _BARE_KEY_TAG.match(value, closer.end())
            if element and element[1] in missing_keys:
                return element[1]
    return None


def _is_overrun(key: str, raw: str, missing_keys: set[str]) -> bool:
    """Whether the value `raw` includes a mismatched closing tag or one of `missing_keys`."""
    return "<" in raw and bool(
        any(tag["key"] in missing_keys for tag in _ANY_ARGUMENT.finditer(raw))
        or _find_unpaired_tags(_CLOSING_TAG_THEN_ARGUMENT, raw)
        or any(
            _can_close_argument(element, key)
            for element in _find_unpaired_tags(_LAST_CLOSING_TAG, raw)
        )
    )


def _can_close_argument(element: str, key: str) -> bool:
    return element == key or bool(re.match(_ARGUMENT_ELEMENT, element))


def _find_unpaired_tags(closing_tag: re.Pattern[str], raw: str) -> set[str]:
    """Return the elements that `closing_tag` closes in `raw` and that `raw` never opens."""
    elements = {tag["element"] for tag in closing_tag.finditer(raw)}
    return elements and elements - set(_OPENING_TAG.findall(raw))


def _resolve_references(text: str) -> str:
    return _CHARACTER_REFERENCE.sub(lambda reference: html.unescape(reference[0]), text)
