"""Use the tools of Model Context Protocol servers, and serve tools. The SDK loads on first use."""

from typing import Any

from ferrule.errors import require_extra
from ferrule.mcp.config import load_servers
from ferrule.mcp.toolset import MCPServer
lazy from ferrule.mcp.service import ToolService

__all__ = ["MCPServer", "load_servers", "serve"]


def serve(tools: Any, *, name: str = "ferrule", deps: Any = None) -> None:
    """Serve `tools` on standard input and output until the client disconnects.

    A call that needs approval executes only if the client's user approves it.
    """
    with require_extra("mcp", "MCP"):
        service_class = ToolService
    service_class(tools, deps).run(name)
