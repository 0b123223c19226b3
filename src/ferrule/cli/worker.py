"""`ferrule worker`: serve a file's agents on a Temporal task queue."""

import signal
from typing import Any
lazy import asyncio

import click

lazy from ferrule.agent import Agent
lazy from ferrule.cli.loading import load_module
lazy from ferrule.temporal import serve

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command("worker")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--address", help="The server. Default: TEMPORAL_ADDRESS, else localhost:7233.")
@click.option("--namespace", help="Default: TEMPORAL_NAMESPACE, else default.")
@click.option("--task-queue", default="ferrule", show_default=True, help="The queue to serve.")
@click.option(
    "--takeover",
    type=click.FloatRange(2, 3600),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="The heartbeat timeout, after which another worker takes over.",
)
def command(file: str, **options: Any) -> None:
    """Serve the agents in FILE as Temporal workflows.

    Tools receive the file's `deps` variable in their Context.
    """
    members = vars(load_module(file))
    agents = [value for value in members.values() if isinstance(value, Agent)]
    asyncio.run(_serve_until_signal(agents, deps=members.get("deps"), **options))


async def _serve_until_signal(agents: list[Agent[Any, Any]], **options: Any) -> None:
    stop_requested, loop = asyncio.Event(), asyncio.get_running_loop()
    async with serve(*agents, **options) as agent_names:
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(stop_requested.set))
        click.echo(f"Serving {', '.join(agent_names)} on queue {options['task_queue']}.", err=True)
        await stop_requested.wait()
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        click.echo("Stopping after the running calls end. Ctrl-C stops now.", err=True)
