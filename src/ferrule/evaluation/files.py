"""Read cases from JSON Lines, a JSON array, or CSV as a spreadsheet saves it."""

import csv
import io
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ferrule.decoding import decode_text
from ferrule.dialects.json_parser import JSONReader, ParseError
from ferrule.errors import UsageError
from ferrule.evaluation.cases import Case, extract_fields, get_field_name, locate_errors, parse_case

MAX_BYTES = 64 * 1024 * 1024
_MAX_TITLE_ROWS = 50

type _LocatedRows = Iterator[tuple[str, Any]]


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Return the cases in a file, or raise a `UsageError` that names the first invalid line."""
    path = os.fspath(path)
    text = _read_text(path)
    is_json = path.lower().endswith((".json", ".jsonl", ".ndjson"))
    is_json = is_json or re.match(r"\s*(\[\s*)?\{", text) is not None
    rows = _parse_json_rows(text, path) if is_json else _parse_csv_rows(text, path)
    if cases := [parse_case(row, location) for location, row in rows]:
        return cases
    raise UsageError(f"{path} contains no cases. Add a row for each question.")


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} exceeds the limit of {MAX_BYTES >> 20} MB. Split it.")
    if (text := decode_text(data)) is None:
        raise UsageError(f"{path} is not a text file. Save it as CSV UTF-8.")
    text = re.sub("\r\n?", "\n", text)
    # Cases copied from a chat often keep their Markdown fence. Line numbers do not change.
    return re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)


def _parse_json_rows(text: str, path: str) -> _LocatedRows:
    reader, line_number, row_start = JSONReader(text), 1, 0
    while char := reader.peek():
        if char in "[,]":  # An array of rows is equivalent to one row per line.
            reader.pos += 1
            continue
        line_number += text.count("\n", row_start, reader.pos)
        row_start, location = reader.pos, f"{path}, line {line_number}"
        try:
            row = reader.read_value()
        except ParseError:
            raise UsageError(
                f"{location}: not valid JSON. Check its quotes and brackets."
            ) from None
        yield location, row


def _parse_csv_rows(text: str, path: str) -> _LocatedRows:
    delimiter, header_line_number, headers = _find_header_row(text, path)
    with locate_errors(f"{path}, line {header_line_number}"):
        columns = extract_fields((header, index) for index, header in enumerate(headers))
    lines = islice(io.StringIO(text), header_line_number, None)
    # Without strict=True, an unclosed quote would consume the following rows.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        location = f"{path}, line {header_line_number + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f"{location}: not valid CSV ({error}). Check its quotes.") from None
        if not any(cells) or cells == headers:
            continue
        if any(cells[len(headers) :]) or len(cells) <= columns["calls"]:
            raise UsageError(
                f"{location}: expected {len(headers)} cells, as in the header, but found "
                f"{len(cells)}. Quote any cell that contains {delimiter!r}, and keep empty cells."
            )
        yield (
            location,
            {name: cells[index] for name, index in columns.items() if index < len(cells)},
        )


def _find_header_row(text: str, path: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the header row, which may follow a title."""
    for line_number, line in enumerate(islice(io.StringIO(text), _MAX_TITLE_ROWS), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if {"question", "calls"} <= set(map(get_field_name, cells)):
                return delimiter, line_number, [cell.strip() for cell in cells]
    raise UsageError(f"{path} has no header row. Start it with the columns: question,tool,args")
