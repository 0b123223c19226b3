"""Turn the operations of an OpenAPI 3.0 or 3.1 document into tools."""

import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any

from ferrule.errors import UsageError
from ferrule.openapi.client import APIClient, select_base_url
from ferrule.openapi.document import is_openapi_file, is_url, load_document
from ferrule.openapi.operations import Operation, OperationParser
from ferrule.openapi.parameters import OperationParameters
from ferrule.openapi.requests import RequestFactory
from ferrule.tools import AnyTool, Tool

__all__ = ["is_openapi_file", "load_tools"]

logger = logging.getLogger("ferrule.openapi")


def load_tools(
    spec: Mapping[str, Any] | str | PathLike[str],
    *,
    base_url: str | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> list[AnyTool]:
    """Return one tool per operation. GET is read-only, and other methods have effects.

    Args:
        spec: The document as a dict, or the path or URL of a JSON or YAML file.
        base_url: The URL that paths are appended to. The default is the document's first server.
        headers: Sent with every request to the origin of `base_url`, and never to another.
        timeout: The limit for one request, in seconds.
    """
    spec_url = spec if isinstance(spec, str) and is_url(spec) else None
    if origin_url := base_url or spec_url:
        document = load_document(spec, APIClient(origin_url, headers, timeout))
    else:
        document = load_document(spec, None)
    base_url = base_url or select_base_url(document, spec_url, has_headers=bool(headers))
    client = APIClient(base_url, headers, timeout)
    parser = OperationParser(document, client.preset_parameters)
    request_factory = RequestFactory(parser.list_routes())
    tools: dict[str, AnyTool] = {}
    errors = []
    for method, path in parser.list_routes():
        try:
            operation = parser.parse_operation(method, path)
            name = _get_unique_name(operation.name, tools)
            tools[name] = _create_tool(name, operation, request_factory, client)
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            reason = error if isinstance(error, UsageError) else f"it is malformed ({error!r})"
            errors.append(f"{method} {path}: {reason}")
    if not tools:
        cause = errors[0] if errors else "'paths' is empty."
        raise UsageError(f"the OpenAPI document has no usable operation. {cause}")
    for error_text in errors:
        logger.warning("Skipped the OpenAPI operation %s", error_text)
    return list(tools.values())


def _create_tool(
    name: str, operation: Operation, request_factory: RequestFactory, client: APIClient
) -> AnyTool:
    def call_operation(**arguments: Any) -> Any:
        return client.execute_request(request_factory.build_request(operation, arguments))

    parameters = OperationParameters(name, operation, request_factory)
    parameters.check_schema()
    is_read_only = operation.method == "GET"
    tool = Tool(call_operation, parameters, name, operation.description, read_only=is_read_only)
    tool.output_schema = operation.response_schema
    return tool


def _get_unique_name(name: str, tools: Mapping[str, AnyTool]) -> str:
    candidate, number = name, 1
    while candidate in tools:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
