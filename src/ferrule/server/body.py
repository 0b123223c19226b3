"""Read a JSON request body within limits on size and nesting."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

MAX_BODY_DEPTH = 128

_HIGH_SURROGATE, _LOW_SURROGATE = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|(?<!%b)%b" % (_HIGH_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE),
    re.IGNORECASE,
)


async def read_json_body(
    request: Request, max_bytes: int, decode: Callable[[bytes], Any] = msgspec.json.decode
) -> dict[str, Any]:
    """Return the JSON object in the body, or raise `HTTPException` with status 400 or 413."""
    return parse_json_object(await _read_body(request, max_bytes), decode)


def parse_json_object(body: bytes, decode: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        value = _decode_with_replacement(body.removeprefix(BOM_UTF8), decode)
    except RecursionError:
        raise _create_depth_error() from None
    except ValueError as error:
        raise HTTPException(400, f"The request body is not valid UTF-8 JSON: {error}") from None
    if not isinstance(value, dict):
        raise HTTPException(400, "The request body must be a JSON object.")
    if body.count(b"{") + body.count(b"[") > MAX_BODY_DEPTH:
        _check_depth(value)
    return value


def _decode_with_replacement(body: bytes, decode: Callable[[bytes], Any]) -> Any:
    """Decode a lone surrogate escape as U+FFFD. JavaScript writes one for a sliced emoji."""
    try:
        return decode(body)
    except ValueError:
        if b"\\ud" not in body.lower():
            raise
    # Without escaped backslashes, every remaining backslash starts an escape.
    return decode(_LONE_SURROGATE.sub("\ufffd".encode(), body.replace(b"\\\\", rb"\u005c")))


async def _read_body(request: Request, max_bytes: int) -> bytes:
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdecimal() and int(declared_length[:20]) > max_bytes:
        raise _create_size_error(max_bytes)
    chunks, byte_count = [], 0
    try:
        async for chunk in request.stream():
            byte_count += len(chunk)
            if byte_count > max_bytes:
                raise _create_size_error(max_bytes)
            chunks.append(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The connection closed before the end of the body.") from None
    return b"".join(chunks)


def _check_depth(value: Any) -> None:
    containers = [value]
    for _ in range(MAX_BODY_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not containers:
            return
    raise _create_depth_error()


def _create_size_error(max_bytes: int) -> HTTPException:
    return HTTPException(413, f"The request body exceeds the limit of {max_bytes:,} bytes.")


def _create_depth_error() -> HTTPException:
    return HTTPException(400, f"The request body is nested more than {MAX_BODY_DEPTH} levels deep.")
