"""Serve an app with uvicorn, for a command."""

import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from ferrule.errors import UsageError
from ferrule.server.guard import is_loopback

SHUTDOWN_TIMEOUT_SECONDS = 5


def check_listen_address(host: str, *, is_authenticated: bool, token_variable: str) -> None:
    """Raise `UsageError` if `host` would expose a server without authentication."""
    if not (is_authenticated or is_loopback(host)):
        raise UsageError(
            f"--host {host} accepts connections from other machines, so it requires a token. "
            f"Set {token_variable} or pass --token."
        )


def run_server(app: ASGIApp, host: str, port: int, on_listening: Callable[[str], object]) -> None:
    """Serve `app` until SIGINT or SIGTERM. `on_listening` receives the base URL.

    Port 0 selects a free port. Requests that outlast `SHUTDOWN_TIMEOUT_SECONDS` are cancelled.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Pass another --port or --host."
        ) from None
    # Accepted sockets inherit this. Without it, each small chunk waits for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    url_host = "localhost" if host in ("", "0.0.0.0", "::") else host
    url_host = f"[{url_host}]" if ":" in url_host else url_host
    with listener, suppress(KeyboardInterrupt):
        on_listening(f"http://{url_host}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])
