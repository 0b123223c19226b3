"""Write exceptions to the `ferrule` logger with credentials removed."""

import logging
import traceback

from ferrule.redaction import Redactor

_logger = logging.getLogger("ferrule")


def log_tool_exception(tool_name: str, error: BaseException, redactor: Redactor) -> str:
    """Log `error` if the program has configured logging, and return its redacted traceback."""
    text = _format_traceback(error, redactor)
    if _logger.hasHandlers():
        _log_exception(logging.WARNING, f"Tool {tool_name} raised an exception", error, text)
    return text


def log_observer_exception(run_id: str, error: BaseException, redactor: Redactor) -> None:
    message = f"on_event raised an exception in run {run_id}"
    _log_exception(logging.ERROR, message, error, _format_traceback(error, redactor))


def _format_traceback(error: BaseException, redactor: Redactor) -> str:
    text = "".join(traceback.format_exception(error)).rstrip()
    return redactor.redact_error(text).encode(errors="backslashreplace").decode()


def _log_exception(level: int, message: str, error: BaseException, traceback_text: str) -> None:
    if _logger.isEnabledFor(level):
        exc_info = (type(error), error, error.__traceback__)
        record = _logger.makeRecord(_logger.name, level, __file__, 0, message, (), exc_info)
        record.exc_text = traceback_text  # Formatters use this in place of formatting exc_info.
        _logger.handle(record)
