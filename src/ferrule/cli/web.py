"""`ferrule web`: serve an agent with a chat page."""

from pathlib import Path
from typing import Any
from zlib import crc32

import click

from ferrule.cli import shared_options
from ferrule.cli.streams import print_message
from ferrule.errors import UsageError
lazy from ferrule.agent import Agent
lazy from ferrule.cli.agent_options import AgentSettings
lazy from ferrule.cli.loading import load_module
lazy from ferrule.cli.run_lookup import resolve_journal
lazy from ferrule.journal.memory import MemoryJournal
lazy from ferrule.server import check_listen_address, is_loopback, run_server
lazy from ferrule.web import create_app

_TOKEN_VARIABLE = "FERRULE_WEB_TOKEN"


@click.command("web")
@click.argument(
    "file",
    required=False,
    metavar="[FILE.py]",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any but loopback requires a token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="PORT",
    help="0 selects a free port.",
)
@click.option(
    "--token",
    envvar=_TOKEN_VARIABLE,
    help=f"The secret that clients must send. Default: {_TOKEN_VARIABLE}.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Accept this Host header, as behind a reverse proxy. Repeatable.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    metavar="ORIGIN",
    help="Accept requests from pages at this origin. Repeatable.",
)
@shared_options.agent_options
@shared_options.journal_option
@shared_options.no_journal_option
def command(
    file: str | None,
    host: str,
    port: int,
    token: str | None,
    allowed_hosts: tuple[str, ...],
    allowed_origins: tuple[str, ...],
    journal_location: str | None,
    no_journal: bool,
    **overrides: Any,
) -> None:
    """Serve the agent or the tools of FILE.py with a chat page, AG-UI and AI SDK streams.

    The file may also define `deps` or `get_deps`, and `get_user_id`. Without a file, the agent
    has the built-in tools.
    """
    members = vars(load_module(file)) if file else {}
    agent, namespace = _load_agent(file, members, overrides), ""
    # A tool may have the name of a callback, and must not count as authentication.
    get_user_id, get_deps = (
        None if agent.tools.find(name) else members.get(name)
        for name in ("get_user_id", "get_deps")
    )
    deps = members.get("deps")
    is_authenticated = token is not None or get_user_id is not None
    check_listen_address(host, is_authenticated=is_authenticated, token_variable=_TOKEN_VARIABLE)
    if no_journal:
        agent = agent.copy(journal=MemoryJournal())
    elif journal_location or isinstance(agent.journal, MemoryJournal):
        agent = agent.copy(journal=resolve_journal(journal_location))
        if not journal_location:  # Every command and every file shares the default journal.
            namespace = f"{crc32(bytes(Path(file))):08x}" if file else "default"
    agent.journal.list_conversations(limit=1)  # Reports an unusable journal before serving.
    app = create_app(
        agent,
        get_deps=get_deps or (None if deps is None else lambda _: deps),
        get_user_id=get_user_id,
        namespace=namespace,
        token=token,
        allowed_hosts=allowed_hosts if allowed_hosts or is_loopback(host) else None,
        allowed_origins=allowed_origins,
    )
    run_server(app, host, port, lambda url: print_message(f"Serving on {url}/ (Ctrl-C stops it)"))


def _load_agent(
    file: str | None, members: dict[str, Any], overrides: dict[str, Any]
) -> Agent[Any, Any]:
    agent = _find_root_agent(members)
    if agent is None:
        tools = [*([file] if file else []), *(overrides["tools"] or ())]
        return AgentSettings().apply_overrides(overrides | {"tools": tools}).build_agent()
    if any(value is not None for value in overrides.values()):
        raise UsageError(
            f"{file} defines an agent, so model and tool options do not apply. Set them in the "
            "file, or pass it with -t to use only its tools."
        )
    return agent


def _find_root_agent(members: dict[str, Any]) -> Agent[Any, Any] | None:
    """Return the variable `agent`, or else the only agent that is not another's sub-agent."""
    agents = {name: value for name, value in members.items() if isinstance(value, Agent)}
    if "agent" in agents:
        return agents["agent"]
    nested = [config for each in agents.values() for config in each.config.sub_agents.values()]
    roots = {each: name for name, each in agents.items() if each.config not in nested}
    if len(roots) > 1:
        raise UsageError(
            f"The file defines several agents: {', '.join(roots.values())}. Assign the one to "
            "serve to the variable `agent`."
        )
    return next(iter(roots), None)
