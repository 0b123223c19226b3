"""Parse an OpenAPI operation into a tool's schema and the location of each argument."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from ferrule.errors import ToolDefinitionError
from ferrule.tools.normalization import normalize_schema
from ferrule.tools.schemas import Schema, inline_refs, map_children, resolve_ref, walk_schema

PLACEHOLDER_PATTERN = r"\{([^{}]+)\}"

_METHODS = ("get", "post", "put", "patch", "delete", "head", "options")
_DEFAULT_STYLES = {"path": "simple", "header": "simple", "query": "form", "cookie": "form"}
_RESERVED_HEADERS = {
    *("accept", "authorization", "connection", "content-length", "content-type", "cookie"),
    *("expect", "host", "proxy-authorization", "transfer-encoding", "upgrade"),
}
_OMITTED_KEYWORDS = {"xml", "externalDocs", "discriminator", "readOnly", "writeOnly", "$id"}
_FLAT_BODY_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "example",
    "examples",
}
_MEDIA_TYPE_PREFERENCE = ("json", "x-www-form-urlencoded", "form-data")
_MAX_REFERENCE_HOPS = 50
_MAX_INLINED_DEFINITIONS = 8  # inlining repeats a shared definition at each use


class HTTPParameter(NamedTuple):
    name: str
    location: str
    style: str
    """An OpenAPI serialization style, or "json"."""
    explode: bool


class RequestBody(NamedTuple):
    media_type: str
    is_required: bool
    is_flattened: bool
    """Whether each property of the body is an argument. Otherwise the body is one argument."""
    file_keys: frozenset[str]


class Operation(NamedTuple):
    name: str
    description: str
    method: str
    path: str
    schema: Schema
    parameters: dict[str, HTTPParameter]
    """The path, query, header and cookie parameters, by argument name."""
    body: RequestBody | None
    response_schema: Schema | None


class OperationParser:
    """Parses the operations of one document.

    `preset_parameters` holds the `(location, lowercase name)` pairs that the program supplies.
    Like the document's API keys, they are hidden from the model.
    """

    def __init__(
        self, document: dict[str, Any], preset_parameters: Container[tuple[str, str]]
    ) -> None:
        self._document = document
        self._preset_parameters = preset_parameters
        self._definition_names: dict[str, str] = {}
        self._refs_by_name: dict[str, str] = {}
        self._definitions: dict[str, tuple[Schema, list[str]]] = {}
        schemes = resolve_ref("#/components/securitySchemes", document) or {}
        self._api_keys = {
            (scheme.get("in"), str(scheme.get("name")).lower())
            for scheme in schemes.values()
            if isinstance(scheme, dict) and scheme.get("type") == "apiKey"
        }

    def list_routes(self) -> list[tuple[str, str]]:
        """Return the method and path template of each operation."""
        routes = []
        for path, item in self._document["paths"].items():
            if isinstance(item, dict) and not path.startswith("x-"):
                try:
                    methods = [key.upper() for key in self._dereference(item) if key in _METHODS]
                except ToolDefinitionError:
                    methods = ["*"]  # `parse_operation` reports the error
                routes += [(method, path) for method in methods]
        return routes

    def parse_operation(self, method: str, path: str) -> Operation:
        """Raise `ToolDefinitionError` if the operation cannot be called."""
        item = self._dereference(self._document["paths"][path])
        spec = item[method.lower()]
        schema: Schema = {"type": "object", "properties": {}, "required": []}
        parameters = self._add_parameters(schema, path, [item, spec])
        body = None
        if spec.get("requestBody") and method not in ("GET", "HEAD"):
            body = self._add_body(schema, self._dereference(spec["requestBody"]))
        if not schema["required"]:
            del schema["required"]
        if definitions := self._collect_definitions(schema):
            schema["$defs"] = definitions
            if len(definitions) <= _MAX_INLINED_DEFINITIONS:
                schema = inline_refs(schema)
        name = spec.get("operationId") or "_".join([method.lower(), *re.findall(r"\w+", path)])
        texts = dict.fromkeys(
            str(spec.get(key) or "").strip() for key in ("summary", "description")
        )
        description = "\n\n".join(filter(None, texts)) or f"{method} {path}"
        return Operation(
            str(name),
            description,
            method,
            path,
            schema,
            parameters,
            body,
            self._get_response_schema(spec),
        )

    def _get_response_schema(self, spec: dict[str, Any]) -> Schema | None:
        match spec.get("responses"):
            case {"200": response} | {"201": response}:
                match response:
                    case {"content": {"application/json": {"schema": dict(schema)}}}:
                        # Its references point into the document's components.
                        return schema | {"components": self._document.get("components")}
        return None

    def _add_parameters(
        self, schema: Schema, path: str, owners: list[dict[str, Any]]
    ) -> dict[str, HTTPParameter]:
        # Documents often omit the declaration of a path parameter.
        path_names = re.findall(PLACEHOLDER_PATTERN, path)
        specs: dict[tuple[str, str], Any] = {
            ("path", name): {"schema": {"type": "string"}} for name in path_names
        }
        for owner in owners:
            for spec in map(self._dereference, owner.get("parameters") or ()):
                location, name = str(spec.get("in")).lower(), spec.get("name")
                if location not in _DEFAULT_STYLES or not isinstance(name, str):
                    raise ToolDefinitionError(
                        f"a parameter has name={name!r} and in={spec.get('in')!r}. It needs a "
                        "string as 'name', and path, query, header or cookie as 'in'."
                    )
                if location != "path" or name in path_names:
                    specs[location, name] = spec
        parameters = {}
        for (location, name), spec in specs.items():
            if self._is_hidden(location, name):
                continue
            key = name
            while key in parameters:
                key = f"{key}_{location}"
            style = spec.get("style", _DEFAULT_STYLES[location])
            source = spec
            if spec.get("content"):
                media_type, source = next(iter(spec["content"].items()))
                style = "json" if "json" in media_type else style
            parameters[key] = HTTPParameter(
                name, location, style, spec.get("explode", style == "form")
            )
            schema["properties"][key] = self._convert_schema(source.get("schema") or {})
            _copy_description(spec, schema["properties"][key])
            if location == "path" or spec.get("required") is True:
                schema["required"].append(key)
        return parameters

    def _is_hidden(self, location: str, name: str) -> bool:
        key = (location, name.lower())
        is_reserved = location == "header" and name.lower() in _RESERVED_HEADERS
        return is_reserved or key in self._preset_parameters or key in self._api_keys

    def _add_body(self, schema: Schema, spec: dict[str, Any]) -> RequestBody | None:
        if not spec.get("content"):
            return None
        media_type = min(spec["content"], key=_rank_media_type)
        body_schema = self._convert_schema((spec["content"][media_type] or {}).get("schema") or {})
        target = body_schema
        if "$ref" in body_schema and body_schema.keys() <= {"$ref", "title", "description"}:
            target = self._get_definition(body_schema["$ref"].removeprefix("#/$defs/"))[0]
        properties, is_required = target.get("properties", {}), spec.get("required") is True
        file_keys = frozenset(key for key, child in properties.items() if _is_file(child))
        can_flatten = (
            properties
            and all(key in _FLAT_BODY_KEYWORDS or value is False for key, value in target.items())
            and properties.keys().isdisjoint(schema["properties"])
            and properties.keys() >= set(target.get("required", ()))
            and (is_required or not target.get("required"))
        )
        if can_flatten:
            schema["properties"] |= properties
            schema["required"] += target.get("required", ())
            return RequestBody(media_type, is_required, True, file_keys)
        key = "body"
        while key in schema["properties"]:
            key = f"request_{key}"
        _copy_description(spec, body_schema)
        schema["properties"][key] = body_schema
        schema["required"] += [key] * is_required
        return RequestBody(media_type, is_required, False, file_keys)

    def _convert_schema(self, schema: Schema) -> Schema:
        """Return `schema` for a request, in draft 2020-12 and with references into `$defs`."""
        return normalize_schema(self._convert_node(schema))

    def _convert_node(self, schema: Schema) -> Schema:
        node = {k: v for k, v in schema.items() if k not in _OMITTED_KEYWORDS and k[:2] != "x-"}
        if "discriminator" in schema and "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")  # the branches may overlap, as the tag decides
        if not isinstance(node.get("required", []), list):
            del node["required"]
        if isinstance(properties := node.get("properties"), dict):
            read_only = {key for key, child in properties.items() if self._is_read_only(child)}
            node["properties"] = {k: v for k, v in properties.items() if k not in read_only}
            if "required" in node:
                node["required"] = [key for key in node["required"] if key not in read_only]
        if "$ref" in node:
            node["$ref"] = f"#/$defs/{self._get_definition_name(node['$ref'])}"
        return map_children(node, self._convert_node)

    def _is_read_only(self, schema: Any) -> bool:
        return isinstance(schema, dict) and self._dereference(schema).get("readOnly") is True

    def _get_definition_name(self, ref: str) -> str:
        if ref not in self._definition_names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", ref.rpartition("/")[2])
            while name in self._refs_by_name:
                name = f"{name}_{len(self._refs_by_name)}"
            self._definition_names[ref], self._refs_by_name[name] = name, ref
        return self._definition_names[ref]

    def _get_definition(self, name: str) -> tuple[Schema, list[str]]:
        """Return a converted component, and the names of the definitions that it refers to."""
        if name not in self._definitions:
            schema = self._convert_schema(self._resolve_reference(self._refs_by_name[name]))
            self._definitions[name] = schema, _list_referenced_names(schema)
        return self._definitions[name]

    def _collect_definitions(self, schema: Schema) -> Schema:
        definitions: Schema = {}
        names = _list_referenced_names(schema)
        for name in names:  # the list grows during iteration
            if name not in definitions:
                definitions[name], referenced_names = self._get_definition(name)
                names += referenced_names
        return definitions

    def _dereference(self, node: dict[str, Any]) -> dict[str, Any]:
        for _ in range(_MAX_REFERENCE_HOPS):
            if "$ref" not in node:
                return node
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            node = self._resolve_reference(node["$ref"]) | siblings
        raise ToolDefinitionError(f"$ref {node.get('$ref')!r} is circular.")

    def _resolve_reference(self, ref: Any) -> dict[str, Any]:
        if (target := resolve_ref(ref, self._document)) is None:
            raise ToolDefinitionError(
                f"$ref {ref!r} does not point into the document. Bundle other files into it."
            )
        return target


def _list_referenced_names(schema: Schema) -> list[str]:
    return [node["$ref"].removeprefix("#/$defs/") for node in walk_schema(schema) if "$ref" in node]


def _copy_description(spec: dict[str, Any], schema: Schema) -> None:
    if spec.get("description"):
        schema["description"] = str(spec["description"])


def _rank_media_type(media_type: str) -> list[bool]:
    return [name not in media_type.lower() for name in _MEDIA_TYPE_PREFERENCE]


def _is_file(schema: Any) -> bool:
    nodes = walk_schema(schema) if isinstance(schema, dict) else ()
    return any(node.get("format") == "binary" or "contentMediaType" in node for node in nodes)
