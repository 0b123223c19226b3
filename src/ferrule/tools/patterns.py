"""Translate the regular expressions that JavaScript accepts into the validator's stricter syntax.

Without the `u` flag, JavaScript reads malformed syntax as literal text (ECMA-262, Annex B): the
hyphen in `[\\w-.]`, the braces in `{id}`, the letter in `\\e`. jsonschema-rs rejects these.
"""

import re

_ESCAPE = (
    r"\\(?:[pPux]\{[^{}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|k<\w+>|p[LMNPSZC]"
    r"|0[0-7]{1,2}|.)"
)
_TOKEN = rf"(?s){_ESCAPE}|\[(?:\\.|[^\]\\])*+\]|\{{\d+(?:,\d*)?\}}|."
_OCTAL_ESCAPE = r"\\(?:[0-3][0-7]{2}|[0-7]{1,2})"
_CLASS_TOKEN = rf"(?s){_OCTAL_ESCAPE}|{_ESCAPE}|."
_CLASS_ESCAPE = r"\\[dDsSwW]|\\[pP].+"
# JavaScript would read these as letters, but their authors mean Python's or Ruby's anchors.
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}


def translate_pattern(pattern: str) -> str:
    """Return a pattern that jsonschema-rs compiles and that matches the same strings."""
    return re.sub(_TOKEN, _translate_token, pattern)


def _translate_token(match: re.Match[str]) -> str:
    token = match[0]
    if token in ("{", "}"):
        return f"\\{token}"
    if token.startswith("[") and len(token) > 1:
        return _translate_class(token)
    return _ANCHORS.get(token) or _translate_escape(token)


def _translate_class(character_class: str) -> str:
    opening = "[^" if character_class.startswith("[^") else "["
    tokens = re.findall(_CLASS_TOKEN, character_class[len(opening) : -1])
    translated = []
    while tokens:
        is_range = len(tokens) > 2 and tokens[1] == "-"
        operands, tokens = (tokens[:3:2], tokens[3:]) if is_range else (tokens[:1], tokens[1:])
        # A class such as \w cannot bound a range, so a hyphen next to one is literal.
        has_class = any(re.fullmatch(_CLASS_ESCAPE, operand) for operand in operands)
        translated.append((r"\-" if has_class else "-").join(map(_translate_member, operands)))
    return f"{opening}{''.join(translated)}]"


def _translate_member(token: str) -> str:
    """Translate a token of a character class, which has no backreferences and no `\\B`."""
    if re.fullmatch(_OCTAL_ESCAPE, token):
        return f"\\x{int(token[1:], 8):02x}"
    if token in (r"\8", r"\9", r"\B"):
        return token[1]
    return r"\-" if token == "-" else _translate_escape(token)


def _translate_escape(token: str) -> str:
    if re.fullmatch(r"\\0[0-7]+", token):
        return f"\\x{int(token[1:], 8):02x}"
    is_identity_escape = re.fullmatch(r"\\(?![bBdDsSwWfnrtv])[A-Za-z<>\x80-\U0010ffff]", token)
    return token[1] if is_identity_escape else token
