"""A lenient parser for JSON as models write it, Python literals, and Gemma's notation.

It tolerates other quotes, trailing commas, comments and letter case. It never completes an
unfinished value, and never evaluates anything.
"""

import re
from typing import Any

from ferrule.dialects.json_values import TOO_DEEP, TRUNCATED, check_json_value, parse_exact_number
from ferrule.providers.backend import MAX_NESTING
from ferrule.tools.string_coercion import build_unique_dict

_SPACE = re.compile(r"(?:[\s\ufeff]+|\\[nrt]|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z))*+", re.S)
_QUOTE = re.compile(r"""([rRuf]?)("{3}|'{3}|["'“]|<\|"\|>|<escape>)""")
_STRING_BODIES = {
    '"': re.compile(r'((?:[^"\\]+|\\.)*+)"', re.S),
    "'": re.compile(r"((?:[^'\\]+|\\.)*+)'", re.S),
    '"""': re.compile(r'((?:[^"\\]+|\\.|"(?!""))*+)"""', re.S),
    "'''": re.compile(r"((?:[^'\\]+|\\.|'(?!''))*+)'''", re.S),
    "“": re.compile(r"((?:[^”\\]+|\\.)*+)”", re.S),
    '<|"|>': re.compile(r'(.*?)<\|"\|>', re.S),
    "<escape>": re.compile(r"(.*?)<escape>", re.S),
}
_WORD = re.compile(r"[\w.+-]+")
_BARE_STRING = re.compile(r"""[^\s,{}\[\]()<"'][^\n,{}\[\]<"']*+(?=[,}\]])""")
_KEY_IN_BARE_STRING = re.compile(r"\s\w++[:=]")  # The comma before this key is missing.
_SET_START = re.compile(r"""\{\s*+(?:'[^'\n]*+'|"[^"\n]*+"|[-+.0-9]++)\s*+[,}]""")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_BARE_KEY = re.compile(
    r"""[^\s:：=,{}\[\]()"'<][^\n:：=,{}\[\]()"'<]{0,127}(?:\[[\w.-]{0,64}\]){0,8}(?=[:：=])"""
)
_KEYWORD = re.compile(r"[\w-]{1,128}\s*[=:]")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|[0-7]{1,3}|.)", re.S)
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_PYTHON_CONTROLS = {**_CONTROLS, "a": "\a", "v": "\v", "\n": ""}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
# After an object, these indicate that it closed too early and left arguments outside.
_STRAY_ARGUMENTS = re.compile(r"""[\s}\]]{0,40}[,，]\s*["']|[^\n<{\[]{0,200}["']\s{0,9}\}""")
_PADDING = re.compile(r"(?:[\s\ufeff,;}\])]+|`+(?:json5?|JSON|python|js)?|<[^<>{}]{1,40}>)*+")


class ParseError(ValueError):
    """Text cannot be parsed. Scanning may resume at `position`."""

    def __init__(self, reason: object, position: int) -> None:
        super().__init__(reason)
        self.position = position


class JSONReader:
    """Reads values from `text`, and advances `pos` past each.

    With `exact`, a number that a float would alter is returned as a `Decimal`.
    """

    def __init__(self, text: str, pos: int = 0, *, exact: bool = False) -> None:
        self.text, self.pos = text, pos
        self.allows_bare_strings = self.allows_trailing_text = False
        self._parse_float = parse_exact_number if exact else float
        self._python_escapes = False

    def create_error(self, reason: object) -> ParseError:
        return ParseError(TRUNCATED if self.pos >= len(self.text) else reason, self.pos)

    def consume(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Advance past `pattern`, if it matches at `pos`."""
        if match := pattern.match(self.text, self.pos):
            self.pos = match.end()
        return match

    def peek(self) -> str:
        """Skip whitespace and comments, and return the next character."""
        self.consume(_SPACE)
        return self.text[self.pos : self.pos + 1]

    def read_value(self, depth: int = 0, closer: str = "") -> Any:
        """Read any value. The tag `closer` may replace the last brace of an object."""
        first = self.peek()
        if depth == 0:
            self._python_escapes = False
        if first in _CLOSERS:
            if depth >= MAX_NESTING:
                raise self.create_error(TOO_DEEP)
            return self._read_container(first, depth + 1, closer)
        if quote := self.consume(_QUOTE):
            return self._read_string(quote)
        return self._read_scalar()

    def _read_scalar(self) -> Any:
        bare = self.consume(_BARE_STRING) if self.allows_bare_strings else None
        if not (match := bare or self.consume(_WORD)):
            raise self.create_error("a value is missing")
        word = match[0].rstrip()
        if word.lower() in _CONSTANTS:
            return _CONSTANTS[word.lower()]
        if not (number := _NUMBER.fullmatch(word)):
            if bare and not _KEY_IN_BARE_STRING.search(word):
                return word
            raise self.create_error(f"{word[:40]} is not a JSON value")
        try:
            value = self._parse_float(word) if number.lastindex else int(word)
            check_json_value(value)
        except ValueError:
            raise self.create_error("a number is too large") from None
        return value

    def read_body(self, closer: str = "") -> Any:
        """Read a call or its arguments, and reject it if more arguments follow its end."""
        value = self.read_value(closer=closer)
        if not self.allows_trailing_text and _STRAY_ARGUMENTS.match(self.text, self.pos):
            raise self.create_error("its quotes or braces do not match")
        return value

    def read_call_arguments(self) -> dict[Any, Any]:
        """Read `(a, key=b)`. The key of a positional argument is its index."""
        self.pos += 1
        self._python_escapes = True
        pairs: list[tuple[Any, Any]] = []
        while self._advance_to_item(")", bool(pairs)):
            key = self.consume(_KEYWORD)
            pairs.append((key[0][:-1].rstrip() if key else len(pairs), self.read_value(1)))
        return self._build_object(pairs)

    def _read_container(self, opener: str, depth: int, closer: str) -> Any:
        is_set = self._python_escapes and _SET_START.match(self.text, self.pos)
        is_object = opener == "{" and not is_set
        self.pos += 1
        if is_object and self.text.startswith("{", self.pos):  # A template doubles braces.
            inner = self.read_value(depth)
            if self.peek() != "}":
                raise self.create_error("a key is missing")
            self.pos += 1
            return inner
        items: list[Any] = []
        while not (closer and items and self.peek() and self.text.startswith(closer, self.pos)):
            if not self._advance_to_item(_CLOSERS[opener], bool(items)):
                break
            key = self._read_key() if is_object else None
            value = self.read_value(depth)
            items.append((key, value) if is_object else value)
        return self._build_object(items) if is_object else items

    def _advance_to_item(self, closer: str, after_item: bool) -> bool:
        """Advance to the next item and return True, or past `closer` and return False."""
        char = self.peek()
        if after_item and char != closer:
            if char not in (",", "，"):
                raise self.create_error(f"a comma or {closer} is missing")
            self.pos += 1
            char = self.peek()
        self.pos += char == closer
        return char != closer

    def _read_key(self) -> str:
        if quote := self.consume(_QUOTE):
            key = self._read_string(quote)
        elif bare := self.consume(_BARE_KEY):
            key = bare[0].rstrip()
        else:
            self.consume(_WORD)
            raise self.create_error("a key is missing")
        if self.peek() not in (":", "：", "="):
            raise self.create_error("a colon is missing")
        self.pos += 1
        return key

    def _build_object(self, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        try:
            return build_unique_dict(pairs)
        except ValueError as error:
            raise ParseError(error, self.pos) from None

    def _read_string(self, quote: re.Match[str]) -> str:
        if not (body := self.consume(_STRING_BODIES[quote[2]])):
            raise ParseError(TRUNCATED, len(self.text))
        if quote[1] == "f" and re.search("[{}]", body[1]):
            raise ParseError("an f-string is not a literal", self.pos)
        is_raw = quote[2][0] == "<" or quote[1] in ("r", "R")
        self._python_escapes |= quote[2] != '"'
        # A line break shows that the writer escapes nothing, so `\n` may be two characters.
        is_unescaped = self._python_escapes and len(quote[2]) == 1 and "\n" in body[1]
        if is_unescaped and not is_raw and "n" in _ESCAPE.findall(body[1]):
            raise ParseError("a string has both a line break and \\n, which is ambiguous", self.pos)
        try:
            text = body[1] if is_raw else unescape(body[1], self._python_escapes)
            check_json_value(text)
        except ValueError as error:
            raise ParseError(error, self.pos) from None
        return text


def unescape(body: str, python: bool = False) -> str:
    """Resolve a string's escapes. A backslash that starts no escape is literal."""
    if "\\" not in body:
        return body
    controls = _PYTHON_CONTROLS if python else _CONTROLS
    kinds = set()

    def resolve_escape(match: re.Match[str]) -> str:
        code = match[1]
        if code in controls:
            kinds.add("control")
            return controls[code]
        if code in "\\\"'" or (code == "/" and not python):
            return code
        if len(code) > 1 and (code[0] == "u" or (python and code[0] in "xU")):
            return chr(min(int(code[1:], 16), 0x110000))
        if python and code[0] in "01234567":
            return chr(int(code, 8))
        kinds.update(("stray", "control") if len(code) > 1 and code[0] in "xU" else ("stray",))
        return match[0]

    text = _ESCAPE.sub(resolve_escape, body)
    if len(kinds) == 2 and not python:  # In "C:\new\dir", is \n a line break?
        raise ValueError("a backslash in a string must be written twice")
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise ValueError("a string contains half of a surrogate pair") from None


def parse_json(text: str, *, exact: bool = False) -> Any:
    """Parse `text`, which must be exactly one value. `exact` is as for `JSONReader`."""
    reader = JSONReader(text, exact=exact)
    value = reader.read_value()
    if text[reader.pos :].strip():
        raise reader.create_error("text follows the value")
    return value


def find_json_value(text: str) -> Any:
    """Parse the one value in `text`, which may be in a fence or in prose. Numbers are exact."""
    fence = re.search(r"(?ms)^ {0,8}```\w{0,20}\s(.*)```", text) if text.count("```") == 2 else None
    for candidate in (text, fence[1]) if fence else (text,):
        try:
            return parse_json(candidate, exact=True)
        except ParseError:
            continue
    reader, values = JSONReader(text, exact=True), []
    opener = re.compile(r"""\{\s*(?:["'“}]|\w+\s*:|\Z)|\[\s*(?:[-\d"'{\[\]]|true|false|\Z)""")
    while match := opener.search(text, reader.pos):
        reader.pos = match.start()
        values.append(reader.read_body())
    # Beside an object, "[1]" is a footnote.
    values = [value for value in values if "{" in repr(value)] or values
    if not values:
        raise ValueError("the reply contains no JSON value")
    if any(value != values[0] for value in values):
        raise ValueError("the reply contains several JSON values, not one")
    return values[0]


def parse_objects(arguments: Any, name: str, depth: int = 0) -> tuple[list[dict[str, Any]], str]:
    """Return the objects in a call's arguments, and the problem with the rest, if any."""
    values: list[Any] = []
    problem = ""
    try:
        if isinstance(arguments, str):
            _read_values(_strip_decoration(arguments.strip(), name), values)
        else:
            check_json_value(arguments)
            values.append(arguments)
    except ValueError as error:
        problem = str(error)
    objects: dict[str, dict[str, Any]] = {}
    for value in values:
        found = value if isinstance(value, list) else [] if value is None else [value]
        if isinstance(value, str) and depth < 3:  # Encoded twice.
            found, inner = parse_objects(value, name, depth + 1)
            problem = problem or inner
        if not all(isinstance(item, dict) for item in found):
            return [], "its arguments are not a JSON object"
        objects.update((repr(item), item) for item in found if item)
    return list(objects.values()) or ([] if problem else [{}]), problem


def _strip_decoration(text: str, name: str) -> str:
    if text.startswith(('{\\"', '"{"')):  # Half of a second encoding: escapes, or quotes.
        return f'"{text}"' if text[0] == "{" else text.strip('"')
    if text.startswith((f"{name}(", f"{name}{{")):
        return text[len(name) :]
    if re.match(r"""\w+ ?= ?["'].*["']\Z""", text):
        return f"({text})"
    preamble = re.match(r"(?:json|\w+ [\w ,.]{1,200}[:.])\s*(?=[{`])", text)
    return text[preamble.end() :] if preamble else text


def _read_values(text: str, values: list[Any]) -> None:
    reader = JSONReader(text, exact=True)
    while True:
        start = reader.pos
        reader.consume(_PADDING)
        if reader.pos == len(text):
            if text and not values and not text.startswith("</"):
                raise reader.create_error(TRUNCATED)
            return
        if values and text[reader.pos] not in "{[" and text[reader.pos :] != '""':
            if re.search(r"""["{:=]|<\w""", text[start:]):
                values.clear()
                raise reader.create_error("text follows its arguments")
            return
        if text[reader.pos] == "(":
            read_call_arguments = reader.read_call_arguments()
            named = {
                key: value for key, value in read_call_arguments.items() if isinstance(key, str)
            }
            values += [
                named,
                *(read_call_arguments[key] for key in read_call_arguments if key not in named),
            ]
        else:
            values.append(reader.read_body())
