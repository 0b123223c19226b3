"""Load an OpenAPI document from a dict, a file or a URL."""

import json
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ferrule.decoding import decode_text
from ferrule.errors import UsageError
from ferrule.openapi.client import MAX_DOCUMENT_BYTES, APIClient
lazy from ferrule.openapi.yaml_loader import parse_yaml


def is_url(spec: str) -> bool:
    return spec.lower().startswith(("http://", "https://"))


def is_openapi_file(path: str | PathLike[str]) -> bool:
    """Return whether `path` is a JSON or YAML file with a top-level `openapi` or `swagger` key."""
    try:
        document = _parse_document(_read_file(path), fspath(path))
    except UsageError:
        return False
    return isinstance(document, dict) and not document.keys().isdisjoint(("openapi", "swagger"))


def load_document(spec: Any, client: APIClient | None) -> dict[str, Any]:
    """Return the document as JSON data. `client` downloads it if `spec` is a URL."""
    source = "spec"
    if isinstance(spec, Mapping):
        document = _convert_to_json_data(dict(spec), source)
    elif client and isinstance(spec, str) and is_url(spec):
        source = "the document at the spec URL"
        document = _parse_document(client.download_document(spec), source)
    elif isinstance(spec, str | PathLike):
        source = fspath(spec)
        document = _parse_document(_read_file(spec), source)
    else:
        raise UsageError(f"spec must be a dict, a path or a URL, not {type(spec).__name__}.")
    if isinstance(document, dict) and "swagger" in document:
        raise UsageError(f"{source} is a Swagger 2.0 document. Convert it to OpenAPI 3.0 or 3.1.")
    if not isinstance(document, dict) or not str(document.get("openapi")).startswith("3"):
        raise UsageError(f"{source} is not an OpenAPI 3 document: it has no 'openapi: 3.x' field.")
    if not isinstance(document.get("paths"), dict):
        raise UsageError(f"{source} has no 'paths' object, so it defines no operation.")
    return document


def _read_file(path: str | PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(
            f"cannot read the OpenAPI document {fspath(path)[:200]!r}: {reason}. "
            "Pass a dict, the path of a file, or an http(s) URL."
        ) from None
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UsageError(f"{fspath(path)} exceeds the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
    return data


def _parse_document(data: bytes, source: str) -> Any:
    if (text := decode_text(data)) is None:
        raise UsageError(f"{source} is not a text file. Save it as JSON or YAML, in UTF-8.")
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        document = parse_yaml(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON or YAML: {error}") from None
    return _convert_to_json_data(document, source)


def _convert_to_json_data(document: Any, source: str) -> Any:
    """Copy `document` with string keys, and with dates from other YAML parsers as strings."""
    try:
        return json.loads(json.dumps(document, default=str))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not JSON data: {error}") from None
