"""The run information that tools, hooks and per-run callbacks receive."""

from collections.abc import Callable
from os import urandom
from typing import Any


class Context[Deps = Any]:
    """A parameter annotated `Context[Deps]` receives one, and is hidden from the model.

    `idempotency_key` identifies one call, and is stable across resumes. `approved` is True if a
    person approved the call or the program invoked it. `agent` is the name of the sub-agent.
    """

    __slots__ = ("_on_progress", "agent", "approved", "deps", "idempotency_key", "run_id")

    def __init__(
        self,
        deps: Deps,
        run_id: str = "",
        idempotency_key: str = "",
        approved: bool = False,
        *,
        agent: str = "",
        on_progress: Callable[[str], object] | None = None,
    ) -> None:
        self.deps = deps
        self.run_id = run_id
        self.idempotency_key = idempotency_key
        self.approved = approved
        self.agent = agent
        self._on_progress = on_progress

    @classmethod
    def create_standalone(cls, deps: Deps) -> Context[Deps]:
        """Return the context of a call outside a run, with a random `idempotency_key`."""
        return cls(deps, "", urandom(16).hex(), approved=True)

    def report_progress(self, text: str) -> None:
        """Emit a `tool_progress` event. Any thread may call this."""
        if self._on_progress:
            self._on_progress(str(text))

    def __repr__(self) -> str:
        # `deps` is omitted because it often holds credentials.
        return f"Context(run_id={self.run_id!r}, idempotency_key={self.idempotency_key!r})"
