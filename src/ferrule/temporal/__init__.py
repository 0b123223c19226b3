"""Run agents as Temporal workflows, so that any worker can continue a run."""

from ferrule.errors import require_extra

with require_extra("temporal", "Temporal"):
    from ferrule.temporal.client import Client
    from ferrule.temporal.worker import serve

__all__ = ["Client", "serve"]
