"""What a client is told about a failed run.

An error's own text is for the operator. It can contain the model server's address and response,
a file path or a callback's exception, so a client gets a fixed message for the error's class.
"""

from msgspec import Struct

from ferrule import errors

_MESSAGES: dict[type, str] = {
    errors.ContextOverflowError: "The conversation is too long for the model. Start a new one.",
    errors.ContentFilterError: "The model's content filter rejected this turn. Rephrase it.",
    errors.RateLimitError: "The model's rate limit was exceeded. Retry later.",
    errors.ModelError: "The model request failed. See the server's log.",
    errors.StepLimitError: "The turn reached its step limit without an answer.",
    errors.BudgetError: "The turn exceeded its budget without an answer.",
    errors.RunBusyError: "This conversation has a turn in progress. Retry after it.",
    errors.ToolsChangedError: "A tool has changed since the model called it. Deny the call.",
    errors.JournalError: "The journal is unavailable. See the server's log.",
}


class ClientError(Struct):
    code: str
    """The name of the exception's class."""
    message: str


def describe_error_type(error_type: str) -> str:
    """Return the message for a class name, which is all that a journal stores of the class."""
    bases = getattr(getattr(errors, error_type, None), "__mro__", ())
    messages = (_MESSAGES[base] for base in bases if base in _MESSAGES)
    return next(messages, "The turn failed. See the server's log.")


def describe_error(error: Exception, is_rejection: bool = False) -> ClientError:
    """`is_rejection` means that `error` refused the request before it changed a run."""
    code = type(error).__name__
    describes_request = is_rejection and type(error) is errors.UsageError
    return ClientError(code, str(error) if describes_request else describe_error_type(code))
