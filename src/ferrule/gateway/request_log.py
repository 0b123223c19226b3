"""The log line of a request. It names each repair, and contains no message text or key."""

import logging
import re
from time import monotonic

from msgspec import Struct, field

from ferrule.messages import Usage
from ferrule.tools import Toolset

logger = logging.getLogger("ferrule.gateway")

_QUOTED_TEXT = re.compile(r"(?s), because .*| ['\"].*['\"](?= as )")
"""A server's message or a model's spelling of a name, either of which may contain content."""
_TOOL_NAME = re.compile(r"(?s)(call to|arguments of) (.*?)(?=( from the text|, which held .*)?\Z)")


class RequestLog(Struct):
    protocol: str
    model_name: str = "-"
    status: int = 200
    error_code: str = ""
    usage: Usage = Usage()
    upstream_request_count: int = 0
    was_retried: bool = False
    call_count: int = 0
    notes: list[str] = []
    ignored_fields: list[str] = []
    start_time: float = field(default_factory=monotonic)

    def add_note(self, note: str, tools: Toolset) -> None:
        """Add a note from the completion layer, without the text that it quotes."""
        note = _TOOL_NAME.sub(
            lambda match: f"{match[1]} {getattr(tools.find(match[2]), 'name', '(unknown)')}", note
        )
        self.notes.append(_QUOTED_TEXT.sub("", note))

    def write_line(self) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        line = (
            f"{self.protocol} model={self.model_name} status={self.status} "
            f"ms={(monotonic() - self.start_time) * 1000:.0f} "
            f"requests={self.upstream_request_count} calls={self.call_count} "
            f"tokens={self.usage.input_tokens}+{self.usage.output_tokens}"
        )
        if self.error_code:
            line += f" error={self.error_code}"
        if self.ignored_fields:
            line += f" ignored={','.join(self.ignored_fields)}"
        if self.notes:
            line += f" repairs={'; '.join(self.notes)!r}"  # `repr` escapes line breaks.
        logger.info(line)
