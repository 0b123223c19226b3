"""Calls and reasoning that a model wrote in its own markup, and the server left in the text.

This module has only the cheap checks that decide whether the scanner must be loaded.
"""

import re

from ferrule.dialects.arguments import ARGUMENT_KEYS, METADATA_KEYS, NAME_KEYS
from ferrule.tools import Toolset

TRIGGER = re.compile(r"[<\[\]`~◁]")
"""Every marker contains one of these characters, except Functionary's `>>>`."""
# A pattern that starts with a character set is searched several times faster.
CHUNK_TRIGGER = re.compile(r"[<\[\]`~◁f](?:(?<!f)|(?<!\wf)(?:u[nctiols]{0,7}+(?: [cal]{0,4})?)?\Z)")
"""`TRIGGER`, or the start of `functools[` or `function call<|role_sep|>` at the end of a chunk."""

_FIRST_WORD = re.compile(r"[\s\ufeff]*+\[?\s*+([\w.-]*+)(.?)", re.S)
_FIRST_KEY = r"""\s*+(?:["'](\w*+)(?:["']\s*+(?::\s*+(?:["']([^"']{0,128})(["'])?)?)?)?)?"""
_CALL_KEYS = {*NAME_KEYS, *ARGUMENT_KEYS, *METADATA_KEYS, "tool_calls", "function_call"}
_LEADING_MARKERS = ("call:", "to=", "Action:", "all\n", ">>>")
"""How the `LEADING_FORMATS` start, unless they start with a tool's name."""


def is_bare_call_start(text: str, pos: int, tools: Toolset | None, is_final: bool) -> bool | None:
    """Whether the response at `pos` may be a call with no marker. None: more text is needed."""
    start = _FIRST_WORD.match(text, pos)
    assert start
    word, following = start.groups()
    if tools is None:
        return False if word or following or is_final else None
    opening = text[start.start(1) : start.start(1) + 8]
    if opening.startswith(_LEADING_MARKERS):
        return True
    if not is_final and any(marker.startswith(opening) for marker in _LEADING_MARKERS):
        return None
    if not following:
        stems = ("functions.", *(tool.name.lower() for tool in tools.tools))
        word = word.lower()
        is_prefix = word.startswith("functions.") or any(stem.startswith(word) for stem in stems)
        return None if is_prefix and not is_final else False
    if word or following != "{":
        return following in "(<\n" and bool(word and tools.find(word))
    if is_final:
        return True
    first_key = re.compile(_FIRST_KEY).match(text, start.end())
    assert first_key
    if first_key[1] == "name" and first_key[3]:
        return bool(tools.find(first_key[2]))
    return None if first_key.end() == len(text) else first_key[1] in _CALL_KEYS
