"""An HTTP gateway that gives any client complete, schema-valid tool calls from any model."""

from ferrule.errors import require_extra

with require_extra("server", "The gateway"):
    from ferrule.gateway.app import create_app

__all__ = ["create_app"]
