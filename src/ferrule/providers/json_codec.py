"""The JSON encoding of request and response bodies, which preserves the digits of numbers."""

from typing import Any
lazy import json
lazy from decimal import Decimal

import msgspec
from msgspec import Raw


def parse_decimal(text: str) -> Decimal:
    try:
        return Decimal(text)
    except ArithmeticError:
        raise ValueError("the exponent is out of range") from None


JSON_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=parse_decimal)
decode_json = JSON_DECODER.decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def encode_json(value: Any) -> bytes:
    """Return `value` as JSON. A lone surrogate, as in a non-UTF-8 file name, becomes "?"."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        text = json.dumps(value, ensure_ascii=False, default=lambda item: json.loads(_encode(item)))
        return text.encode(errors="replace")


def encode_raw(value: Any) -> Raw:
    """Return `value` pre-encoded, for use inside another value."""
    return Raw(encode_json(value))


def decode_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object in `text`, or None if `text` is anything else."""
    try:
        value = decode_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
