"""Track which models are down, so that requests go to a fallback without waiting for them."""

import time

from ferrule.errors import ModelError, NetworkError, QuotaError, RateLimitError

INITIAL_COOLDOWN_SECONDS = 60.0
MAX_COOLDOWN_SECONDS = 900.0


class Availability:
    """A circuit breaker for one model, shared by all of its runs."""

    def __init__(self) -> None:
        self._cooldown_seconds = 0.0
        self._retry_time = 0.0

    @property
    def is_cooling_down(self) -> bool:
        return time.monotonic() < self._retry_time

    def record_success(self) -> None:
        self._cooldown_seconds = self._retry_time = 0.0

    def record_outage(self, error: ModelError) -> None:
        if self.is_cooling_down:  # Concurrent requests report the same outage.
            return
        doubled_seconds = 2 * self._cooldown_seconds or INITIAL_COOLDOWN_SECONDS
        self._cooldown_seconds = min(doubled_seconds, MAX_COOLDOWN_SECONDS)
        seconds = min(error.retry_after or self._cooldown_seconds, MAX_COOLDOWN_SECONDS)
        self._retry_time = time.monotonic() + seconds


def is_outage(error: ModelError) -> bool:
    """Return whether `error` is the provider's failure, which another model may not share."""
    if isinstance(error, NetworkError | RateLimitError | QuotaError):
        return True
    return error.retryable or (type(error) is ModelError and (error.status or 0) >= 500)
