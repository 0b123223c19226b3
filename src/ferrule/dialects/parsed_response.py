"""The result of parsing a model response."""

from typing import TYPE_CHECKING

from msgspec import Struct

from ferrule.messages import ToolCall

if TYPE_CHECKING:
    from ferrule.dialects.native import Dialect


class ParsedResponse(Struct):
    """A response, split into text, reasoning and calls."""

    content: str = ""
    """The response text, without call markup, stop tokens and think blocks."""
    reasoning: str = ""
    calls: list[ToolCall] = []
    """A call with a `problem` must be answered with it, and not run."""
    notes: list[str] = []
    """One line for each repair, for the trace."""
    feedback: str = ""
    """A message for the model about response text that was neither an answer nor a call."""
    next_dialect: Dialect | None = None
    """If set, this response is discarded and the request is sent again in that dialect."""
