"""`ferrule gateway`: serve models over the OpenAI and Anthropic protocols."""

import logging
import os
import sys
from typing import Any
lazy import resource

import click

from ferrule.cli import environment
from ferrule.cli.shared_options import DIALECT_CHOICE
from ferrule.cli.streams import print_message
from ferrule.model import Model
lazy from ferrule.gateway import create_app
lazy from ferrule.server import check_listen_address, run_server

_MAX_OPEN_FILES = 10_240
_TOKEN_VARIABLE = "FERRULE_GATEWAY_TOKEN"


@click.command("gateway")
@click.option(
    "-m",
    "--model",
    "model_names",
    multiple=True,
    metavar="PROVIDER:MODEL",
    help="A model to serve. Repeatable. Default: FERRULE_MODEL, else local.",
)
@click.option(
    "--fallback",
    "fallback_names",
    multiple=True,
    metavar="PROVIDER:MODEL",
    help="A model to use if the previous ones are unavailable. Repeatable.",
)
@click.option("--dialect", type=DIALECT_CHOICE, default="auto", help="The tool calling format.")
@click.option(
    "--timeout", type=float, metavar="SECONDS", help="The timeout of each upstream request."
)
@click.option(
    "--idle-timeout",
    type=float,
    metavar="SECONDS",
    help="Fail an upstream request that receives no data for this long.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any other than loopback requires a token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8400,
    show_default=True,
    metavar="PORT",
    help="The port to listen on. 0 selects a free one.",
)
@click.option(
    "--token",
    envvar=_TOKEN_VARIABLE,
    metavar="KEY",
    help=f"The API key that clients must send. Default: {_TOKEN_VARIABLE}.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let pages from this origin call the gateway. Repeatable.",
)
def command(
    model_names: tuple[str, ...],
    fallback_names: tuple[str, ...],
    host: str,
    port: int,
    token: str | None,
    allowed_origins: tuple[str, ...],
    **model_options: Any,
) -> None:
    """Serve Chat Completions, Messages and Responses, with complete and valid tool calls.

    The client executes the tools. The request's `model` selects among several -m.
    """

    def create_model(name: str) -> Model:
        environment.check_base_url(name)
        return Model(name, **model_options)

    def print_settings(url: str) -> None:
        print_message(f"Serving {', '.join(model.name for model in models)} at {url}")
        print_message(f"  OPENAI_BASE_URL={url}/v1\n  ANTHROPIC_BASE_URL={url}")

    names = model_names or [os.environ.get("FERRULE_MODEL", "").strip() or "local"]
    fallbacks = [create_model(name) for name in fallback_names]
    models = [create_model(name).with_fallbacks(fallbacks) for name in names]
    app = create_app(models, token=token, allowed_origins=allowed_origins)
    check_listen_address(host, is_authenticated=token is not None, token_variable=_TOKEN_VARIABLE)
    _raise_open_file_limit()
    _enable_request_log()
    run_server(app, host, port, print_settings)


def _raise_open_file_limit() -> None:
    """Each stream takes two sockets, and the default limit is 256 on macOS and 1,024 on Linux."""
    if sys.platform != "win32":
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        new_limit = max(soft_limit, min(hard_limit, _MAX_OPEN_FILES))
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def _enable_request_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("ferrule.gateway")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
