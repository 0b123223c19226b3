"""Every error that Ferrule raises. A message states the cause, then the next step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrule.events import PendingCall
    from ferrule.messages import Message, Usage


class FerruleError(Exception):
    """The base class. An error that ends a run has its `run_id`, `usage` and `messages`."""

    run_id: str = ""
    usage: Usage = None  # type: ignore[assignment]
    pending_calls: Sequence[PendingCall] = ()
    """The call that stays pending because `on_approval` failed."""
    load_messages: Callable[[], Sequence[Message]] = tuple

    @cached_property
    def messages(self) -> Sequence[Message]:
        """The conversation up to the error."""
        return self.load_messages()

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            type(self),
            self.args,
            vars(self) | {"messages": self.messages, "load_messages": tuple},
        )


class UsageError(FerruleError, ValueError):
    """The program passed an invalid argument or configuration."""


class ToolDefinitionError(UsageError):
    """A function or schema cannot be converted to a tool."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""

    extra: str = ""


class CallbackError(FerruleError):
    """A hook or another callback raised the exception in `__cause__`."""


class ToolError(FerruleError):
    """Raised in a tool or in `before_tool_call` to send exactly this text to the model."""


class ArgumentError(ToolError, ValueError):
    """The arguments failed validation, so the tool did not run."""


class UnknownOutcomeError(ToolError):
    """A call was abandoned in progress, so it may still take effect."""


class ModelError(FerruleError):
    """A model request failed. `retryable` is True if repeating it may succeed."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class AuthenticationError(ModelError):
    """The key is missing, or the provider rejected it."""


class RateLimitError(ModelError):
    """The provider's rate limit was exceeded."""


class QuotaError(ModelError):
    """The account has no credit or quota left."""


class ContextOverflowError(ModelError):
    """The request exceeds the model's context window."""


class ContentFilterError(ModelError):
    """The provider's moderation rejected the request or the response."""


class ToolsUnsupportedError(ModelError):
    """The server reports that the model has no native tool calling."""


class NetworkError(ModelError):
    """The connection failed, or closed before the response was complete."""

    request_sent: bool = True
    """False if the server cannot have received the request."""


class RequestTimeoutError(NetworkError):
    """The request exceeded `timeout` or `idle_timeout`."""


class ReplyError(ModelError):
    """The response was empty, truncated, invalid or over a limit."""


class StepLimitError(FerruleError):
    """The run exceeded `max_steps` without a final response."""


class RepeatedCallError(StepLimitError):
    """The model kept repeating a failing call after a warning."""


class BudgetError(FerruleError):
    """The run and its sub-agents exceeded `token_budget` or `max_total_steps`."""


class Paused(FerruleError):
    """The run awaits a decision on `calls`. Continue it with `Agent.resume`."""

    calls: Sequence[PendingCall] = ()


class JournalError(FerruleError):
    """The journal cannot be read or written."""


class RunBusyError(JournalError):
    """Another process or thread holds the lock on this run or its conversation."""


class ToolsChangedError(JournalError):
    """The tool of a pending call has changed since the model requested the call."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a failed import in the block to an error with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = MissingExtraError(
            f"{feature} requires the '{extra}' extra ({error.name} is missing). In this "
            f'environment, run: pip install "ferrule[{extra}]" '
            f'(in a clone: pip install ".[{extra}]")'
        )
        missing.extra = extra
        raise missing from error
