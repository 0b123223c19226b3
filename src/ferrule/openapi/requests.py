"""Serialize an operation's arguments into an HTTP request. No argument can alter its structure."""

import re
from collections.abc import Iterable
from os import urandom
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ferrule.errors import ArgumentError
from ferrule.openapi.operations import PLACEHOLDER_PATTERN, HTTPParameter, Operation, RequestBody
from ferrule.providers.json_codec import encode_json

_QUERY_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
_FORM_FIELD = HTTPParameter("", "query", "form", explode=True)


class APIRequest(NamedTuple):
    method: str
    path: str
    query: list[tuple[str, str]]
    """Percent-encoded names and values, as are `cookies`."""
    cookies: list[tuple[str, str]]
    headers: dict[str, str]
    body: bytes | None


class UnsafeArgumentError(ArgumentError):
    """The value of the argument `key` would change the meaning of the request."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"The request was not sent: {key!r} {reason}.")
        self.key = key
        self.reason = reason


class RequestFactory:
    """Builds the requests of one document, whose methods and path templates are `routes`."""

    def __init__(self, routes: Iterable[tuple[str, str]]) -> None:
        self._templates: dict[tuple[str, int], list[str]] = {}
        for method, template in routes:
            self._templates.setdefault((method, len(_split_path(template))), []).append(template)

    def build_request(self, operation: Operation, arguments: dict[str, Any]) -> APIRequest:
        pairs: dict[str, list[tuple[str, str]]] = {"query": [], "cookie": []}
        headers: dict[str, str] = {}
        for key, parameter in operation.parameters.items():
            value = arguments.get(key)
            if value is None or parameter.location == "path":
                continue
            if parameter.location == "header":
                headers[parameter.name.lower()] = _serialize_header(key, parameter, value)
            else:
                pairs[parameter.location] += _serialize_pairs(parameter, value)
                _check_exploded_keys(key, value, operation)
        body = None
        body_arguments = {k: v for k, v in arguments.items() if k not in operation.parameters}
        if operation.body and (body_arguments or operation.body.is_required):
            is_flattened = operation.body.is_flattened
            value = body_arguments if is_flattened else next(iter(body_arguments.values()), None)
            headers["content-type"], body = _serialize_body(operation.body, value)
        path = self._build_path(operation, arguments)
        return APIRequest(operation.method, path, pairs["query"], pairs["cookie"], headers, body)

    def _build_path(self, operation: Operation, arguments: dict[str, Any]) -> str:
        keys = {p.name: key for key, p in operation.parameters.items() if p.location == "path"}
        parts = re.split(PLACEHOLDER_PATTERN, operation.path.partition("#")[0])
        for index, part in enumerate(parts):
            if index % 2 == 0:
                parts[index] = quote(part, safe="/%:@!$&'()*+,;=")
                continue
            key = keys[part]
            parts[index] = _serialize_path_value(operation.parameters[key], arguments.get(key))
            # Servers and proxies remove these segments, often after decoding the path.
            segments = re.split(r"[/\\]", unquote(parts[index]))
            if "." in segments or ".." in segments or not (segments[0] and segments[-1]):
                reason = 'must not be empty, start or end with "/", or have a "." or ".." segment'
                raise UnsafeArgumentError(key, reason)
        path = "/" + "".join(parts).removeprefix("/")
        if keys and (template := self._find_other_route(operation, path)):
            slash_keys = [key for key in keys.values() if "/" in str(arguments.get(key))]
            reason = f"would address another operation, {operation.method} {template}"
            raise UnsafeArgumentError([*slash_keys, *keys.values()][0], reason)
        return path

    def _find_other_route(self, operation: Operation, path: str) -> str | None:
        """Return another template that matches `path`. Many servers route %2F like /."""
        segments = _split_path(unquote(path))
        has_slash = len(segments) > len(_split_path(path))
        for template in self._templates.get((operation.method, len(segments)), ()):
            is_more_specific = has_slash or template.count("{") < operation.path.count("{")
            if is_more_specific and all(
                map(_matches_segment, _split_path(template), segments, strict=True)
            ):
                return template
        return None


def _split_path(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]


def _matches_segment(template: str, segment: str) -> bool:
    if "{" not in template:
        return template == segment
    prefix, suffix = template.partition("{")[0], template.rpartition("}")[2]
    return segment.startswith(prefix) and segment.endswith(suffix)


def _format_text(value: Any) -> str:
    return value if isinstance(value, str) else encode_json(value).decode()


def _encode_component(value: Any) -> str:
    return quote(_format_text(value), safe="")


def _list_items(parameter: HTTPParameter, value: Any) -> list[str]:
    """Return the percent-encoded items of `value`, for a style to join with its delimiter."""
    if parameter.style == "json":
        return [quote(encode_json(value), safe="")]
    if not isinstance(value, dict):
        return [*map(_encode_component, value if isinstance(value, list) else [value])]
    separator = "=" if parameter.explode else ","
    return [separator.join(map(_encode_component, pair)) for pair in value.items()]


def _serialize_path_value(parameter: HTTPParameter, value: Any) -> str:
    items = [] if value is None else _list_items(parameter, value)
    if parameter.style == "label":
        return "." + ("." if parameter.explode else ",").join(items)
    if parameter.style == "matrix":
        return "".join(f";{name}={text}" for name, text in _serialize_pairs(parameter, value))
    return ",".join(items)


def _serialize_header(key: str, parameter: HTTPParameter, value: Any) -> str:
    text = unquote(",".join(_list_items(parameter, value)))
    if not (text.isascii() and text.isprintable()):
        raise UnsafeArgumentError(key, "is an HTTP header, so it must be printable ASCII")
    return text


def _serialize_pairs(parameter: HTTPParameter, value: Any) -> list[tuple[str, str]]:
    """Return the percent-encoded names and values of a query, cookie, matrix or form parameter."""
    name = _encode_component(parameter.name)
    if parameter.style == "deepObject":
        return _serialize_deep_object(name, value)
    items = _list_items(parameter, value)
    if parameter.style == "json" or not parameter.explode:
        return [(name, _QUERY_DELIMITERS.get(parameter.style, ",").join(items))]
    if isinstance(value, dict):
        return [
            pair
            for key, item in value.items()
            if item is not None
            for pair in _serialize_form_field(key, item)
        ]
    return [(name, item) for item in items]


def _serialize_form_field(name: str, value: Any) -> list[tuple[str, str]]:
    items = value if isinstance(value, list) else [value]
    return [(_encode_component(name), _encode_component(item)) for item in items]


def _serialize_deep_object(name: str, value: Any) -> list[tuple[str, str]]:
    if not isinstance(value, dict | list):
        return [] if value is None else [(name, _encode_component(value))]
    return [
        pair
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        for pair in _serialize_deep_object(f"{name}%5B{_encode_component(key)}%5D", item)
    ]


def _check_exploded_keys(key: str, value: Any, operation: Operation) -> None:
    """Reject an exploded object that would set another parameter and bypass its schema."""
    parameter = operation.parameters[key]
    if isinstance(value, dict) and parameter.explode and parameter.style == "form":
        for other in operation.parameters.values():
            if (
                other is not parameter
                and other.location == parameter.location
                and other.name in value
            ):
                raise UnsafeArgumentError(key, f"must not contain the parameter {other.name!r}")


def _serialize_body(body: RequestBody, value: Any) -> tuple[str, bytes]:
    """Return the content type and the bytes of the request body."""
    media_type = body.media_type.lower()
    if "*" in media_type:
        return "application/json", encode_json(value)
    if "json" in media_type:
        return body.media_type, encode_json(value)
    if isinstance(value, dict) and "x-www-form-urlencoded" in media_type:
        return body.media_type, "&".join(
            map("=".join, _serialize_pairs(_FORM_FIELD, value))
        ).encode()
    if isinstance(value, dict) and "form-data" in media_type:
        return _serialize_multipart(value, body.file_keys)
    return body.media_type, _format_text(value).encode()


def _serialize_multipart(fields: dict[str, Any], file_keys: frozenset[str]) -> tuple[str, bytes]:
    boundary = urandom(16).hex()
    parts = []
    for key, value in fields.items():
        name = re.sub(r'["\\\r\n]', lambda match: quote(match[0]), key)
        filename = f'; filename="{name}"' if key in file_keys else ""
        header = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"{filename}\r\n\r\n'
        items = value if isinstance(value, list) else [value]
        parts += [f"{header}{_format_text(item)}\r\n" for item in items if item is not None]
    content = "".join([*parts, f"--{boundary}--\r\n"])
    return f"multipart/form-data; boundary={boundary}", content.encode()
