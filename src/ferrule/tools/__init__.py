"""Define tools from functions, schemas and classes, and validate their arguments."""

from ferrule.tools.context import Context
from ferrule.tools.definition import AnyTool, Tool, as_tool, tool
from ferrule.tools.names import wire_name
from ferrule.tools.schemas import inline_refs
from ferrule.tools.toolset import Toolset

__all__ = ["AnyTool", "Context", "Tool", "Toolset", "as_tool", "inline_refs", "tool", "wire_name"]
