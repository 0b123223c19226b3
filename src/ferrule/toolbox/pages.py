"""Read one page of a text file without decoding the pages before it.

Pages start at fixed byte offsets, each adjusted to a line or character boundary.
"""

import codecs
import os
import re
from typing import BinaryIO

from ferrule.decoding import decode_text, detect_encoding
from ferrule.errors import ToolError

_PAGE_BYTES = 16_000
_LOOKAHEAD_BYTES = 2_000  # maximum distance from a page offset to its line boundary


def read_page(file: BinaryIO, name: str, page: int) -> str:
    """Return the 1-based `page` of `file`. `name` identifies the file in errors."""
    size = file.seek(0, os.SEEK_END)
    page_count = max(1, -((_LOOKAHEAD_BYTES - size) // _PAGE_BYTES))
    if not 1 <= page <= page_count:
        raise ToolError(f"{name} has no page {page}. Its pages are 1 to {page_count}.")
    text = None
    if encoding := _detect_file_encoding(file, page):
        start = 0 if page == 1 else _find_boundary(file, (page - 1) * _PAGE_BYTES, encoding)
        end = size if page == page_count else _find_boundary(file, page * _PAGE_BYTES, encoding)
        text = decode_text(_read_range(file, start, end - start), encoding)
    if text is None:
        raise ToolError(f"{name} is binary, or mixes text encodings. Save it as UTF-8.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if page_count == 1:
        return text
    hint = f" Call again with page={page + 1} for more." if page < page_count else ""
    return f"{text}\n[Page {page} of {page_count}.{hint}]"


def _read_range(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _detect_file_encoding(file: BinaryIO, page: int) -> str | None:
    """Return a BOM-less codec, detected where the file first departs from ASCII."""
    sample = _read_range(file, 0, 2 * _PAGE_BYTES)
    page_offset = (page - 1) * _PAGE_BYTES
    if sample.isascii() and not _read_range(file, page_offset, 2 * _PAGE_BYTES).isascii():
        file.seek(0)
        while (sample := file.read(_PAGE_BYTES)) and sample.isascii():
            pass
        sample += file.read(_PAGE_BYTES)
    encoding = detect_encoding(sample)
    if encoding in ("utf-16", "utf-32"):  # Only the first page has the BOM.
        return encoding + ("-le" if sample.startswith(codecs.BOM_LE) else "-be")
    return encoding and encoding.removesuffix("-sig")


def _find_boundary(file: BinaryIO, offset: int, encoding: str) -> int:
    """Return the start of the next line, or in a very long line of the character at `offset`."""
    newline = "\n".encode(encoding)
    for match in re.finditer(newline, _read_range(file, offset, _LOOKAHEAD_BYTES)):
        if match.start() % len(newline) == 0:
            return offset + match.end()
    start = offset - 4 if encoding.startswith("utf") else _find_sync_offset(file, offset)
    decoder = codecs.getincrementaldecoder(encoding)("ignore")
    for position in range(start, offset, _PAGE_BYTES):
        decoder.decode(_read_range(file, position, min(_PAGE_BYTES, offset - position)))
    return offset - len(decoder.getstate()[0])


def _find_sync_offset(file: BinaryIO, offset: int) -> int:
    """Return a character boundary before `offset`, for encodings that mark no lead byte."""
    for start in range(offset - _PAGE_BYTES, 0, -_PAGE_BYTES):
        # In GBK, Big5 and Shift JIS, no byte below 0x30 is part of a multibyte character.
        if match := re.search(rb"[\0-\x2f]", _read_range(file, start, _PAGE_BYTES)):
            return start + match.start()
    return 0
