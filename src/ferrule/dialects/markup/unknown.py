"""Detect a call in markup that no format describes, so that it can be requested again.

The evidence is an offered tool's name with markup before it, arguments after it, and no prose in
between. Nothing that is detected here is executed. All patterns run on windows of a fixed size.
"""

import re
from bisect import bisect
from collections.abc import Iterator
from itertools import islice

from ferrule.providers.tool_mapping import get_original_keys
from ferrule.tools import AnyTool

_MAX_OCCURRENCES = 200
_WINDOW_SIZE = 200
CODE_OR_QUOTE = re.compile(
    r"(?ms)(`{3,}+|~{3,}+).*?(?:\1|\Z)|(`{1,2}+)(?:(?!\n\n).){1,2000}?\2|^> [^\n]*"
    r"|[:：]\r?\n(?:[\r\n]++(?: {4}|\t)[^\n]*+)++"
)
_HTML_ELEMENT = (
    r"(?:[abipqsu]|h[1-6r]|br|em|strong|code|pre|kbd|samp|var|tt|mark|span|div|[uod]l|li|d[td]"
    r"|t[dhr]|table|summary|details|label|option|button|title|caption|form|input|img|section"
    r"|source|cite)[\s/>]"
)
_CALL_WORD = r"(?i:tool|func|fn|call|invo[kc]|action|exec|plugin|调用|工具)"
_TAG = rf"<(?!/?{_HTML_ELEMENT})[^<>\s][^<>\n]{{0,60}}>|\[/?[A-Z_ ]{{3,30}}\]"
_CALL_MARKUP = re.compile(
    rf"<[|｜][^<>\s]{{1,60}}>|<[\w:|｜. -]{{0,30}}?{_CALL_WORD}[\w|｜.-]{{0,30}}+"
    rf"|(?:[\[⟦【✿]|@@|::|###|%%|\{{%) ?\w{{0,12}}?{_CALL_WORD}\w{{0,20}}+|\({_CALL_WORD} (?=\Z)"
    rf"|\b\w{{0,12}}?{_CALL_WORD}\w{{0,12}}+\[(?=\{{)"
)
"""A special token or a tag that refers to calls. Any syntax may follow it."""
_OTHER_MARKUP = re.compile(
    rf"{_TAG}|<(?!{_HTML_ELEMENT})(?:[\w:|｜.-]{{1,40}}+)?|[⟦⟪⟨〈【〔«§◁▶►⦃]|@@|>>>|\[\[|\{{\{{"
    rf"|(?m:^)(?:[@/!]\Z|(?=[A-Z_]{{2,30}}\b){_CALL_WORD}\w*+|{_CALL_WORD}\w{{0,20}}+[:：](?! \*))"
)
"""Markup that also occurs in answers. Only `_SYNTAX_WORD`s may follow it."""
_BARE_CALL_START = re.compile(r"(?:(?<=[.!。！])|(?<=[^:：\s])[ \t\r]*+\n)\s*+(?=[\[{])")
_SENTENCE_START = re.compile(r"(?m)^|(?<!\d)[.!] |[。！]")
_NOT_MARKUP = re.compile(r"""\s*+(?:(?:[-*+•|]|#++|\d++[.)]) |[\[{\s]++["']name["'])""")
"""A list item, a heading, a table row, or a bare JSON call."""
_TAGS = re.compile(rf"{_TAG}|<[^<>]*\Z|\\n")
_WORD = re.compile(r"\w+")
_SYNTAX_WORD = re.compile(
    rf"(?i){_CALL_WORD}\w*|name|id|type|method|recipient|with|json|api|key|to|(?:kw)?arg\w*"
    r"|param\w*|input|payload|参数|名称|函数|\w*\d\w*"
)
_PROSE = re.compile(r"(?i)\b[^\W\d_]+ [^\W\d_]+ [^\W\d_]+ |[.!?]\s|[，。！？]|description")
_TYPE_NAME = r"\s*+(?:str|string|int|integer|float|number|bool|boolean|list|array|dict|object)\b"
_ASSIGNMENT = rf"""\\?["']?(?:\s?[=:：>](?!{_TYPE_NAME})|\s?[<\]|⟧】]|\s(?:\w{{1,12}}=|["']))"""
_ANY_ARGUMENTS = re.compile(r"""\{\s*+["'](?!type|properties)\w+["']\s*:|\(["'\d]""")
_EARLIER_ARGUMENTS = re.compile(r"""["'](?:arg|param)\w*["']\s*:\s*\{.*["']name["']\W*\Z""", re.S)
_EMPTY_ARGUMENTS = re.compile(r"\{\s*\}|\(\)")
_CLOSING_MARKUP = re.compile(r"""["']?\s*+(?:/>|>?\s*+(?:</|<\||\[/))""")
_CALL_VERB = re.compile(r"(?i)call|invo[kc]|tool.?use|use.?tool|调用")


def find_unknown_calls(text: str, tools: list[AnyTool]) -> Iterator[tuple[AnyTool, str, int]]:
    """Yield each apparent call in `text`: its tool, its first part, and the end of its name."""
    code_bounds = [bound for code in CODE_OR_QUOTE.finditer(text) for bound in code.span()]
    ends_with_bracket = text.rstrip().endswith(("}", ")]", "}]"))
    for tool in tools:
        names = "|".join(map(re.escape, {tool.name, tool.wire_name}))
        # A name in a closing tag starts no call, and one after \" is inside a JSON string.
        occurrences = re.finditer(rf'(?a:(?<![\w-])(?<!</|\\")(?:{names})(?![\w-]))', text)
        for name in islice(occurrences, _MAX_OCCURRENCES):
            start, end = name.span()
            if bisect(code_bounds, start) % 2:
                continue
            before, after = (
                text[max(0, start - _WINDOW_SIZE) : start],
                text[end : end + _WINDOW_SIZE],
            )
            markup = _find_markup(_CALL_MARKUP, before, is_strict=False)
            is_strict = markup is None
            if is_strict:
                markup = _find_markup(_OTHER_MARKUP, before, is_strict)
            if markup is None and ends_with_bracket:
                markup = _find_markup(_BARE_CALL_START, before, is_strict)
            arguments = None if markup is None else _find_arguments(tool, markup, after, is_strict)
            if arguments is None:
                markup, arguments = _find_delimited_call(tool, before, after)
            if arguments is not None:
                yield tool, f"{markup}{name[0]}{arguments}", end


def _find_markup(pattern: re.Pattern[str], before: str, is_strict: bool) -> str | None:
    """Return `before` from the last match of `pattern`, if only syntax follows that match."""
    matches = list(pattern.finditer(before))
    if matches and _is_syntax(before[matches[-1].end() :], is_strict):
        return before[matches[-1].start() :]
    return None


def _find_delimited_call(tool: AnyTool, before: str, after: str) -> tuple[str, str | None]:
    """Return the markup and the start of the arguments, or None for the arguments.

    A JSON object with the tool's keys is strong evidence, so any delimiters count as markup.
    """
    empty = "" if tool.parameters.get("required") else r"|\}"
    key = rf"""["'](?:{_build_key_pattern(tool)})["']\s*+:(?!\W{{0,2}}{_TYPE_NAME})"""
    if not (arguments := re.search(rf"\{{\s*+(?:{key}{empty})", after)):
        return "", None
    start = [*_SENTENCE_START.finditer(before)][-1].end()
    markup, gap = before[start:], after[: arguments.start()]
    is_introduced = before[:start].rstrip().endswith((":", "："))
    is_label = not markup.strip(" *[{\"'") and gap.lstrip("*\"'").startswith((":", "："))
    if is_introduced or is_label or _NOT_MARKUP.match(markup):
        return "", None
    is_call = _is_syntax(markup, is_strict=True) and _is_syntax(gap, is_strict=True)
    return markup, after[: arguments.end()] if is_call else None


def _build_key_pattern(tool: AnyTool) -> str:
    return "|".join(map(re.escape, (*tool.args, *get_original_keys(tool)))) or "(?!)"


def _find_arguments(tool: AnyTool, markup: str, after: str, is_strict: bool) -> str | None:
    """Return `after` up to the first evidence of arguments, if only syntax precedes it."""
    keys = _build_key_pattern(tool)
    patterns = [re.compile(rf"(?<![^\W_])(?:{keys}){_ASSIGNMENT}")]
    if not is_strict:
        patterns.append(_ANY_ARGUMENTS)
    if not tool.parameters.get("required"):
        patterns.append(_EMPTY_ARGUMENTS)
        if _CALL_VERB.search(markup) and (closer := _CLOSING_MARKUP.match(after)):
            return closer[0]
    for pattern in patterns:
        if (match := pattern.search(after)) and _is_syntax(after[: match.start()], is_strict):
            return after[: match.end()]
    return "" if not is_strict and _EARLIER_ARGUMENTS.search(markup) else None


def _is_syntax(gap: str, is_strict: bool) -> bool:
    if _PROSE.search(gap if "description" in gap else _TAGS.sub("|", gap)):
        return False
    return not is_strict or all(map(_SYNTAX_WORD.fullmatch, _WORD.findall(_TAGS.sub("|", gap))))
