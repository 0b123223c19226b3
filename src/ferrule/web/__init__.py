"""Serve an agent over HTTP: AG-UI, the AI SDK's UI message stream, and a chat page."""

from ferrule.errors import require_extra

with require_extra("server", "The web app"):
    from ferrule.web.app import create_app

__all__ = ["create_app"]
