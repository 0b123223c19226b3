"""Stop a model that keeps failing in the same way."""

import msgspec

from ferrule.completion.validation import MAX_INVALID_RESPONSES, create_invalid_response_error
from ferrule.errors import RepeatedCallError
from ferrule.messages import ToolCall

MAX_REPEATED_FAILURES = 4
"""In how many consecutive steps the same call may fail."""


class FailureTracker:
    """Counts consecutive failures. A resume resets the counts, so that the run can continue."""

    def __init__(self) -> None:
        self._invalid_response_count = 0
        self._failure_counts: dict[bytes, int] = {}
        self._step_failures: dict[bytes, tuple[ToolCall, str]] = {}

    def record_failure(self, call: ToolCall, text: str) -> str:
        """Count a failed call. Return its error `text`, with a warning if it has failed before."""
        key = msgspec.json.encode([call.name, call.args], order="sorted")
        self._step_failures[key] = call, text
        if key not in self._failure_counts:
            return text
        return (
            f"{text}\nThis same call has now failed {self._failure_counts[key] + 1} times. Do not "
            "repeat it: change the arguments, use another tool, or say what went wrong."
        )

    def end_step(self, response_error: str) -> None:
        """Raise if a limit is reached. `response_error` is why the whole response was unusable."""
        self._invalid_response_count = self._invalid_response_count + 1 if response_error else 0
        if self._invalid_response_count >= MAX_INVALID_RESPONSES:
            raise create_invalid_response_error(response_error)
        if not self._step_failures:
            self._failure_counts.clear()
        while self._step_failures:
            key, (call, text) = self._step_failures.popitem()
            self._failure_counts[key] = self._failure_counts.get(key, 0) + 1
            if self._failure_counts[key] >= MAX_REPEATED_FAILURES:
                raise RepeatedCallError(
                    f"The model repeated a failing call to {call.name} {MAX_REPEATED_FAILURES} "
                    f"times. Clarify the tool's description or error. The error: {text:.500}"
                )
