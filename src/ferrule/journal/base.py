"""The interface that every journal backend implements."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, get_args

from msgspec.structs import replace

from ferrule.data_struct import DataStruct
from ferrule.errors import RunBusyError, UsageError
from ferrule.events import Event, PendingCall, RunEnded, RunResumed, RunStarted
from ferrule.messages import Message
lazy from ferrule.runtime.conversation import build_messages

type RunStatus = Literal["done", "paused", "failed", "cancelled", "unfinished"]


class RunInfo(DataStruct):
    """A summary of one stored run."""

    id: str
    status: RunStatus
    """`unfinished` means that the run is in progress or that its process crashed."""
    conversation: str
    started: RunStarted
    """The first event. Its `history` may be omitted; `Journal.load_events` returns it."""
    last_event: Event


class ConversationInfo(DataStruct):
    """A summary of one stored conversation."""

    id: str
    question: str
    """The text of the first user message, truncated to `MAX_QUESTION_LENGTH` characters."""
    updated_at: float
    """When its latest turn started or resumed, in seconds since the epoch."""


MAX_QUESTION_LENGTH = 500
_NO_LIMIT = 2**62


class RunLease(ABC):
    """The exclusive right to drive one run, and to take a turn in its conversation."""

    events: list[Event]
    """The events stored before the lease was acquired; empty for a new run."""

    @abstractmethod
    def append(self, events: list[Event]) -> None:
        """Store all of `events` or none. Raise `JournalError` if the lock or storage is lost.

        Threads may call it one at a time. After a failure, it may be called again with the same
        events followed by more.
        """

    @abstractmethod
    def release(self) -> None:
        """Release the locks. It is idempotent and never raises."""


class Journal(ABC):
    """Stores the events of runs, and locks runs and conversations.

    `Agent` stores an integer or UUID id as `str(id)`, so queries and deletions convert it too.
    """

    performs_io: ClassVar[bool] = True
    """Whether methods may block, so that async runs must call them on worker threads."""

    @abstractmethod
    def acquire_run(
        self, run_id: str, conversation: str = "", *, is_named: bool = True
    ) -> RunLease:
        """Lock a run and its conversation without waiting, or raise `RunBusyError`.

        `conversation` is used only if the run is not stored yet. `is_named` is False for a
        generated `run_id` and for a resume.
        """

    @abstractmethod
    def load_events(self, run_id: str) -> list[Event]:
        """Return the stored events of a run, or an empty list if there is no such run."""

    @abstractmethod
    def load_recent_runs(self, conversation: str, limit: int | None) -> list[list[Event]]:
        """Return the events of a conversation's runs, by descending turn and creation order."""

    @abstractmethod
    def list_runs(
        self,
        status: RunStatus | None = None,
        conversation: str | None = None,
        limit: int | None = 50,
    ) -> list[RunInfo]:
        """Return the runs that match `status` and `conversation`, newest first."""

    @abstractmethod
    def list_conversations(
        self, prefix: str = "", limit: int | None = 50
    ) -> list[ConversationInfo]:
        """Return the conversations whose ids start with `prefix`, most recently active first."""

    @abstractmethod
    def find_run_ids(self, prefix: str, limit: int) -> list[str]:
        """Return the run ids that start with `prefix`, in ascending order."""

    @abstractmethod
    def delete_run(self, run_id: str) -> None:
        """Erase a run. Raise `RunBusyError` if it is locked, and `UsageError` if it is absent."""

    @abstractmethod
    def delete_conversation(self, conversation: str) -> None:
        """Erase all runs of `conversation`. Raise `RunBusyError` if a turn is in progress."""

    def list_pending_calls(self) -> list[PendingCall]:
        """Return the calls that paused runs are waiting for, newest run first."""
        return [
            replace(call, run_id=run.id)
            for run in self.list_runs(status="paused", limit=None)
            if isinstance(run.last_event, RunEnded)
            for call in run.last_event.pending
        ]

    def get_messages(self, conversation: str) -> list[Message]:
        """Return the messages of `conversation`, oldest first."""
        return build_messages(self.load_recent_runs(conversation, None))


def check_status(status: RunStatus | None) -> None:
    statuses = get_args(RunStatus.__value__)
    if status is not None and status not in statuses:
        raise UsageError(f"status must be one of {', '.join(statuses)}, not {status!r}.")


def check_limit(limit: int | None) -> int:
    """Return the number of rows that `limit` allows."""
    if limit is None:
        return _NO_LIMIT
    if not isinstance(limit, int) or limit < 0:
        raise UsageError(f"limit must be None or a non-negative integer, not {limit!r}.")
    return min(limit, _NO_LIMIT)


def get_run_status(last_event: Event) -> RunStatus:
    """Return the status of a run whose last stored event is `last_event`."""
    if isinstance(last_event, RunEnded) and not last_event.path:
        return last_event.status
    return "unfinished"


def find_latest_turn(events: list[Event]) -> RunStarted | RunResumed | None:
    """Return the root agent's start or resume event with the highest `turn`, if there is one."""
    turns = [e for e in events if isinstance(e, RunStarted | RunResumed) and not e.path]
    return max(reversed(turns), key=lambda event: event.turn, default=None)


def get_question(started: RunStarted) -> str:
    """Return `ConversationInfo.question` for a conversation that `started` opens."""
    texts = (m.content for m in (*started.history, *started.input) if m.role == "user")
    return next(texts, "")[:MAX_QUESTION_LENGTH]


def create_busy_error(run_id: str, conversation: str = "") -> RunBusyError:
    """Return the error for a locked run, or for a locked `conversation` if one is given."""
    subject = f"Conversation {conversation!r}" if conversation else f"Run {run_id!r}"
    error = RunBusyError(f"{subject} is locked by another process or thread. Retry when it stops.")
    error.run_id = run_id
    return error


def create_missing_run_error(run_id: str) -> UsageError:
    return UsageError(f"The journal has no run {run_id!r}. List the runs with: ferrule runs")
