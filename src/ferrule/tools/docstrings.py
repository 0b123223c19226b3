"""Split a docstring into a tool's description and the description of each parameter.

Google, NumPy, Sphinx and Chinese styles are supported. Only the parameter entries are removed:
notes, examples and the return value stay in the description, unchanged.
"""

import re
from collections.abc import Container
from inspect import cleandoc

_HEADINGS = {
    *("args", "arguments", "parameters", "params", "other parameters", "attributes", "inputs"),
    *("keyword args", "keyword arguments", "kwargs"),
    *(
        "参数",
        "参数说明",
        "参数列表",
        "输入参数",
        "输入",
        "入参",
        "可选参数",
        "属性",
        "字段",
        "參數",
    ),
}
_NAME_PATTERN = r"[\\*`]*\w+[*`]*"
_ENTRY_PATTERN = (
    rf"(?:[-*•]\s+|\d+[.、]\s*)?({_NAME_PATTERN}(?:, *{_NAME_PATTERN})*)\s*(?:[(（].*?[)）])?"
    r"(?:\s*([:：]|[-–—]+)\s*|\s+|$)(.*)"
)
_FIELD_PATTERN = r"[:@](\w+)\s*([^:：]*)[:：]\s*(.*)"
_PARAMETER_FIELDS = ("param", "parameter", "arg", "argument", "key", "keyword")


def parse_docstring(docstring: str | None, names: Container[str]) -> tuple[str, dict[str, str]]:
    """Return the description of the tool, and the description of each parameter in `names`."""
    docstring = docstring or ""
    if docstring.isprintable() and not re.search("[:：]", docstring) and not _is_heading(docstring):
        return docstring.strip(), {}  # the common one-line docstring
    lines = cleandoc(docstring).splitlines()
    description_lines: list[str] = []
    descriptions: dict[str, str] = {}
    index, in_other_section = 0, False
    while index < len(lines):
        line = lines[index].strip()
        if not line:
            description_lines.append("")
            index += 1
        elif line.startswith((":", "@")) and (field := re.fullmatch(_FIELD_PATTERN, line)):
            text, index = _join_continuation(field[3], lines, index)
            tag, name = field[1], field[2].strip().rpartition(" ")[2].lstrip("\\*")
            if tag in _PARAMETER_FIELDS:
                descriptions[name] = text
            elif tag not in ("type", "rtype"):
                description_lines.append(f"{tag.capitalize()} {field[2]}".strip() + f": {text}")
        elif (end := _parse_section(lines, index, names, descriptions, description_lines)) > index:
            index = end
        elif index and not in_other_section and (entry := _match_standalone_entry(line, names)):
            descriptions[entry[1]], index = _join_continuation(entry[3], lines, index)
        else:
            # From `Returns:` on, `city: ...` describes the result and not the parameter.
            in_other_section |= line.endswith((":", "：")) or _is_underline(lines, index)
            description_lines.append(lines[index].rstrip())
            index += 1
    return re.sub(r"\n\n\n+", "\n\n", "\n".join(description_lines)).strip(), descriptions


def _match_standalone_entry(line: str, names: Container[str]) -> re.Match[str] | None:
    """Match `city: text` outside a section."""
    entry = re.fullmatch(_ENTRY_PATTERN, line) if ":" in line or "：" in line else None
    return entry if entry and entry[1] in names and entry[2] in (":", "：") else None


def _parse_section(
    lines: list[str],
    start: int,
    names: Container[str],
    descriptions: dict[str, str],
    description_lines: list[str],
) -> int:
    """Parse the parameter section at line `start`. Return its end, or `start` if there is none."""
    title, _, inline = lines[start].partition("：" if "：" in lines[start].split(":")[0] else ":")
    if not _is_heading(title):
        return start
    inline = inline.strip("* \t\u3000")
    index, section_indent = start + 1, _get_indent(lines[start])
    is_numpy_style = _is_underline(lines, index)
    index += is_numpy_style
    for part in re.split(r"[;；,，]\s*(?=\w+\s*[:：(（])", inline) if inline else ():
        entry = re.fullmatch(_ENTRY_PATTERN, part)
        if not entry or entry[1] not in names:
            return start
        descriptions[entry[1]] = entry[3]
    unparsed_lines: list[str] = []
    while index < len(lines):
        if not (line := lines[index].strip()):
            index += 1
            continue
        entry = re.fullmatch(_ENTRY_PATTERN, line)
        entry_names = [name.strip("\\*` ") for name in entry[1].split(",")] if entry else []
        is_parameter = any(name in names for name in entry_names)
        if _is_underline(lines, index + 1) or (
            _get_indent(lines[index]) <= section_indent and not (is_parameter or is_numpy_style)
        ):
            break
        # In NumPy's style the rest of the line is the type.
        first = entry[3] if entry and is_parameter else line
        text, end = _join_continuation(
            "" if is_numpy_style and is_parameter else first, lines, index
        )
        if is_parameter:
            descriptions |= dict.fromkeys(entry_names, text or first)
        elif (
            descriptions and not is_numpy_style and not (entry and entry[2])
        ):  # a line wrapped with no indent
            descriptions[next(reversed(descriptions))] += f" {text}"
        else:
            unparsed_lines += lines[index:end]
        index = end
    description_lines += [lines[start], *unparsed_lines, ""] if unparsed_lines else [""]
    return index


def _join_continuation(first: str, lines: list[str], start: int) -> tuple[str, int]:
    """Join `first` with the lines indented under line `start`. Return the text and its end."""
    end, section_indent = start + 1, _get_indent(lines[start])
    while end < len(lines) and (not lines[end].strip() or _get_indent(lines[end]) > section_indent):
        end += 1
    if end == start + 1:
        return first.strip(), end
    return " ".join(filter(None, map(str.strip, [first, *lines[start + 1 : end]]))), end


def _is_heading(text: str) -> bool:
    return text.strip("#*【】 \t\u3000").lower() in _HEADINGS


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underline(lines: list[str], index: int) -> bool:
    return index < len(lines) and "--" in lines[index] and not lines[index].strip("- ")
