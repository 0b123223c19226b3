"""The parameters of a connection to one MCP server."""

import re
from dataclasses import dataclass
from functools import cached_property

from ferrule.redaction import Redactor


@dataclass(repr=False)
class ConnectionSettings:
    """Either `command` or `url` is set. Any field except `name` may contain a credential."""

    name: str
    command: list[str]
    env: dict[str, str]
    cwd: str | None
    url: str
    headers: dict[str, str]
    start_timeout: float

    @cached_property
    def redactor(self) -> Redactor:
        """Removes the configured values from error messages and the server's log."""
        values = " ".join([*self.env.values(), *self.headers.values(), self.url])
        return Redactor(re.findall(r"[^\s?&=]{8,}", values))
