"""Decode text files whose encoding is not declared."""

import codecs
import re

lazy import chardet

# No byte below 0x30 is part of a character in UTF-8, GBK, Big5 or Shift JIS.
_NON_ASCII_WORD = rb"(?<![\x30-\xff])[\x30-\x7f]*+[\x80-\xff][\x30-\xff]*"


def detect_encoding(data: bytes) -> str | None:
    """Return the codec name for `data`, or None if no encoding fits."""
    if not (b"\0" in data or data.startswith((codecs.BOM_LE, codecs.BOM_BE))):
        # Score only these words: the digits of a CSV file would outweigh its GBK header.
        # Spaces between them would make Chinese score as Korean.
        data = b"\n".join(dict.fromkeys(re.findall(_NON_ASCII_WORD, data)))
    return chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
    )["encoding"]


def decode_text(data: bytes, encoding: str | None = None) -> str | None:
    """Return `data` as text, or None if it is binary. `encoding` is detected by default."""
    encoding = encoding or detect_encoding(data)
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeDecodeError:
        return None
    return None if text is None or "\0" in text else text
