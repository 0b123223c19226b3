"""Read the `mcpServers` JSON file that MCP clients share."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from ferrule.errors import UsageError
from ferrule.mcp.toolset import MCPServer

_Scalar = str | int | float | bool


class _ServerEntry(msgspec.Struct, rename="camel"):
    command: str = ""
    args: list[_Scalar] | None = None
    env: dict[str, _Scalar] | None = None
    cwd: str | None = None
    url: str = ""
    server_url: str = ""
    http_url: str = ""
    base_url: str = ""
    headers: dict[str, _Scalar] | None = None
    type: str = ""
    disabled: bool = False
    enabled: bool = True


def load_servers(
    path: str | os.PathLike[str], *, taken: Collection[str] = (), **options: Any
) -> list[MCPServer]:
    """Return the file's enabled servers, each built with `options` and not yet started.

    A tool whose name is in `taken`, or on another of the servers, becomes SERVER_TOOL.
    """
    servers = []
    for name, fields in _read_entries(Path(path).expanduser()).items():
        try:
            entry = msgspec.convert(fields, _ServerEntry)
            if entry.enabled and not entry.disabled:
                servers.append(_create_server(name, entry, options))
        except (msgspec.ValidationError, ValueError) as error:
            raise UsageError(f"{path}, server {name!r}: {error}") from None
    for server in servers:
        server.reserve_names(servers, taken)
    return servers


def _read_entries(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not JSON ({error}). Save it as UTF-8, with no comments or trailing commas."
        ) from None
    for key in ("mcpServers", "servers"):
        if isinstance(document, dict) and isinstance(document.get(key), dict):
            return dict(document[key])
    raise UsageError(f'{path} must contain {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}.')


def _create_server(name: str, entry: _ServerEntry, options: dict[str, Any]) -> MCPServer:
    url = entry.url or entry.server_url or entry.http_url or entry.base_url
    if entry.type.lower() == "sse":
        raise UsageError("the legacy SSE transport is not supported. Use its streamable HTTP URL.")
    if bool(url) == bool(entry.command):
        raise UsageError('set exactly one of "command" and "url".')
    return MCPServer(
        os.path.expanduser(_expand_variables(entry.command)),
        [_expand_variables(argument) for argument in entry.args or ()],
        env={key: _expand_variables(value) for key, value in (entry.env or {}).items()},
        cwd=os.path.expanduser(_expand_variables(entry.cwd or "")),
        url=_expand_variables(url),
        headers={key: _expand_variables(value) for key, value in (entry.headers or {}).items()},
        name=name,
        **options,
    )


def _expand_variables(value: _Scalar) -> str:
    """Substitute ${NAME}, ${env:NAME} and ${NAME:-default} from the environment."""

    def get_variable(match: re.Match[str]) -> str:
        variable = os.environ.get(match[1], match[2])
        if variable is None:
            raise UsageError(f"the environment variable {match[1]} is not set.")
        return variable or match[2] or ""

    text = value if isinstance(value, str) else json.dumps(value)
    return re.sub(r"\$\{(?:env:)?([\w:]+?)(?::-([^}]*))?\}", get_variable, text)
