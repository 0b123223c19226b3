"""`ferrule mcp`: serve a file's tools to an MCP client."""

from pathlib import Path

import click

from ferrule.cli.loading import load_tools
from ferrule.cli.streams import print_message, release_stdout, reserve_stdout
from ferrule.mcp import serve
from ferrule.tools import Tool


@click.command("mcp")
@click.argument("paths", nargs=-1, required=True, metavar="FILE.py...")
def command(paths: tuple[str, ...]) -> None:
    """Serve the tools of each FILE.py over MCP, on standard input and output.

    A call that needs approval runs only if the client's user approves it.
    """
    reserve_stdout()  # Output from a file's import would corrupt the protocol.
    items = [item for path in paths for item in load_tools(path)]
    tools = [item for item in items if isinstance(item, Tool)]
    if len(tools) < len(items):
        print_message("warning: agents are not served. To serve one, call it from a tool.")
    release_stdout()
    serve(tools, name=Path(paths[0]).stem)
