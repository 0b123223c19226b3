"""What the web app and the gateway share: access checks, body limits, and starting uvicorn."""

from ferrule.errors import require_extra

with require_extra("server", "Serving HTTP"):
    from ferrule.server.body import read_json_body
    from ferrule.server.guard import AccessPolicy, create_guarded_app, is_loopback
    from ferrule.server.launch import check_listen_address, run_server

__all__ = [
    "AccessPolicy",
    "check_listen_address",
    "create_guarded_app",
    "is_loopback",
    "read_json_body",
    "run_server",
]
