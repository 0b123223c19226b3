"""Decide whether a tool's exception leaves its effect unknown.

Exceptions are matched by class name, so that no client library has to be imported. A failure to
connect is definite. A timeout or a connection lost after that is not.
"""

import errno
import re
from collections.abc import Iterator

from ferrule.errors import NetworkError, Paused, UnknownOutcomeError

_CONNECT_FAILURE_CLASS = (
    r"ConnectionRefused|Connect(ion)?Timeout|ConnectError|ClientConnector|NewConnection"
    r"|NameResolution|gaierror|PoolTimeout|EmptyPool|EndpointConnection|ServerSelectionTimeout"
    r"|CertVerification|CannotConnect"
)
_INTERRUPTION_CLASS = (
    r"Timeout|TimedOut|DeadlineExceeded|Connection(Reset|Aborted|Closed|Lost|DoesNotExist)"
    r"|BrokenPipe|Disconnect|IncompleteRead|ChunkedEncoding|RemoteProtocol|ClientPayload"
    r"|^(Read|Write)Error$|BadStatusLine|SSL(EOF|ZeroReturn)|AutoReconnect|AdminShutdown"
    r"|^EOFError$"  # ftplib and multiprocessing raise it for a closed connection.
)
_TRANSPORT_CLASS = r"Connection(Error|Failure|Exception)|^ProtocolError$|^NetworkError$"
"""Classes that libraries raise both before and after a request is sent."""
_DRIVER_CLASS = r"^(Operational|Interface|URL|Rpc|SSL)Error$|\A(DatabaseError|error|abort)$"
"""Classes whose message alone says what happened."""
_CONNECT_FAILURE_TEXT = (
    r"refused|(could not|couldn't|can't|cannot|failed to|unable to) (connect|resolve|translate)"
    r"|connection failed|name or service not known|failed to establish"
)
_INTERRUPTION_TEXT = (
    r"timed? ?out|deadline.exceeded|lost|gone away|closed|reset|terminat|broken pipe|\beof\b"
    r"|consuming input|empty reply|recv failure|communication link"
)
_SOCKET_INTERRUPTION_TEXT = r"timed out|connection (reset|lost|closed)|socket (is )?closed"
GATEWAY_STATUSES = (502, 504, 524)


def is_outcome_unknown(error: BaseException) -> bool:
    """Return whether `error`, or an exception that it wraps, interrupted a request in progress."""
    if type(error).__name__ == "CancelledError":  # The tool cancelled its own request.
        return True
    has_transport_error = has_connect_failure = False
    visited: set[int] = set()
    stack = [(error, False)]
    while stack:
        error, is_connect_timeout_cause = stack.pop()
        if id(error) in visited:
            continue
        visited.add(id(error))
        class_names = "\n".join(cls.__name__ for cls in type(error).__mro__)
        is_connect_failure = _is_connect_failure(error, class_names)
        if is_connect_failure:
            has_connect_failure = True
        elif is_connect_timeout_cause and isinstance(error, TimeoutError):
            is_connect_timeout_cause = False
        elif _is_interruption(error, class_names):
            return True
        elif _search_pattern(_TRANSPORT_CLASS, class_names):
            has_transport_error = True
        # Libraries raise their connect timeout from the socket's plain TimeoutError.
        is_connect_timeout_cause |= is_connect_failure and "Timeout" in type(error).__name__
        stack += [(cause, is_connect_timeout_cause) for cause in _get_causes(error)]
    return has_transport_error and not has_connect_failure


def _is_connect_failure(error: BaseException, class_names: str) -> bool:
    if isinstance(error, NetworkError):
        return not error.request_sent
    if _search_pattern(_CONNECT_FAILURE_CLASS, class_names):
        return True
    if getattr(error, "errno", None) in (errno.ECONNREFUSED, errno.ENETUNREACH):
        return True
    return _search_pattern(f"{_TRANSPORT_CLASS}|{_DRIVER_CLASS}", class_names) and _search_pattern(
        _CONNECT_FAILURE_TEXT, _get_text(error)
    )


def _is_interruption(error: BaseException, class_names: str) -> bool:
    if isinstance(error, UnknownOutcomeError) or _search_pattern(_INTERRUPTION_CLASS, class_names):
        return True
    if isinstance(error, Paused):  # The tool ran another agent.
        return any(call.reason == "unknown_outcome" for call in error.calls)
    if type(error) is OSError:
        is_interrupted = _search_pattern(_SOCKET_INTERRUPTION_TEXT, _get_text(error))
        return is_interrupted or error.errno == errno.ENETRESET
    response = getattr(error, "response", None)
    statuses = [getattr(response, "status_code", None)]
    statuses += [getattr(error, name, None) for name in ("status", "status_code")]
    if any(status in GATEWAY_STATUSES for status in statuses):
        return True
    if type(error).__module__ == "sqlite3":  # It has no connection to lose.
        return False
    return _search_pattern(_DRIVER_CLASS, class_names) and _search_pattern(
        _INTERRUPTION_TEXT, _get_text(error)
    )


def _get_causes(error: BaseException) -> Iterator[BaseException]:
    wrapped = [error.__cause__, error.__context__, *error.args]
    wrapped += [getattr(error, name, None) for name in ("reason", "orig")]
    if isinstance(error, BaseExceptionGroup):
        wrapped += error.exceptions
    return (each for each in wrapped if isinstance(each, BaseException))


def _get_text(error: BaseException) -> str:
    # Drivers append the SQL statement, whose words must not count.
    return str(error)[:2000].lower().partition("[sql:")[0].partition("\nline ")[0]


def _search_pattern(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.MULTILINE) is not None
