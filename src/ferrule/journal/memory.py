"""The journal of an agent that has no `journal=`: its runs last as long as the agent.

Only runs that a caller may return to are kept, so that a busy agent's memory stays bounded.
"""

from itertools import islice
from threading import RLock

from ferrule.events import Event, RunEnded, RunStarted
from ferrule.journal.base import (
    ConversationInfo,
    Journal,
    RunInfo,
    RunLease,
    RunStatus,
    check_limit,
    check_status,
    create_busy_error,
    create_missing_run_error,
    find_latest_turn,
    get_question,
    get_run_status,
)
from ferrule.runtime.emitter import copy_event

MAX_UNNAMED_RUNS = 100
"""How many unnamed runs are kept after they fail, are cancelled, or finish on a resume."""


class MemoryJournal(Journal):
    performs_io = False

    def __init__(self) -> None:
        self._runs: dict[str, list[Event]] = {}
        self._named_ids: set[str] = set()
        self._evictable_ids: dict[str, None] = {}
        self._conversations: dict[str, dict[str, list[Event]]] = {}
        """The runs of each conversation. Both levels are in order of their latest turn."""
        self._locked_runs: set[str] = set()
        self._locked_conversations: set[str] = set()
        # Reentrant, because the garbage collector may close a dropped stream at any point.
        self._lock = RLock()

    def acquire_run(
        self, run_id: str, conversation: str = "", *, is_named: bool = True
    ) -> RunLease:
        with self._lock:
            events = self._runs.get(run_id)
            conversation = _get_started(events).conversation if events else conversation
            self._check_unlocked(run_id, conversation)
            self._locked_runs.add(run_id)
            if conversation:
                self._locked_conversations.add(conversation)
            return _MemoryLease(self, run_id, conversation, is_named, events or [])

    def load_events(self, run_id: str) -> list[Event]:
        return [copy_event(event) for event in self._runs.get(str(run_id), ())]

    def load_recent_runs(self, conversation: str, limit: int | None) -> list[list[Event]]:
        with self._lock:
            runs = reversed(self._conversations.get(str(conversation), {}).values())
            return [events.copy() for events in islice(runs, check_limit(limit))]

    def list_runs(
        self,
        status: RunStatus | None = None,
        conversation: str | None = None,
        limit: int | None = 50,
    ) -> list[RunInfo]:
        check_status(status)
        with self._lock:
            runs = (_create_run_info(events) for events in reversed(self._runs.values()))
            matches = (
                run
                for run in runs
                if status in (None, run.status)
                and (conversation is None or str(conversation) == run.conversation)
            )
            return list(islice(matches, check_limit(limit)))

    def list_conversations(
        self, prefix: str = "", limit: int | None = 50
    ) -> list[ConversationInfo]:
        with self._lock:
            ids = (id for id in reversed(self._conversations) if id.startswith(prefix))
            return [self._create_conversation_info(id) for id in islice(ids, check_limit(limit))]

    def find_run_ids(self, prefix: str, limit: int) -> list[str]:
        with self._lock:
            return sorted(id for id in self._runs if id.startswith(prefix))[:limit]

    def delete_run(self, run_id: str) -> None:
        run_id = str(run_id)
        with self._lock:
            if run_id not in self._runs:
                raise create_missing_run_error(run_id)
            conversation = _get_started(self._runs[run_id]).conversation
            self._check_unlocked(run_id, conversation)
            self._remove_run(run_id)
            if conversation:
                del self._conversations[conversation][run_id]
                if not self._conversations[conversation]:
                    del self._conversations[conversation]

    def delete_conversation(self, conversation: str) -> None:
        conversation = str(conversation)
        with self._lock:
            self._check_unlocked("", conversation)
            for run_id in self._conversations.pop(conversation, ()):
                self._remove_run(run_id)

    def _check_unlocked(self, run_id: str, conversation: str) -> None:
        if run_id in self._locked_runs:
            raise create_busy_error(run_id)
        if conversation in self._locked_conversations:
            raise create_busy_error(run_id, conversation)

    def _create_conversation_info(self, conversation: str) -> ConversationInfo:
        runs = list(self._conversations[conversation].values())
        first = min(map(_get_started, runs), key=lambda started: started.turn)
        latest_turn = find_latest_turn(runs[-1]) or first
        return ConversationInfo(conversation, get_question(first), latest_turn.at)

    def _store_run(self, lease: _MemoryLease) -> None:
        """Index the run of `lease`, which has started a turn."""
        with self._lock:
            self._runs[lease.run_id] = lease.stored_events
            self._evictable_ids.pop(lease.run_id, None)
            if lease.is_named or lease.conversation:
                self._named_ids.add(lease.run_id)
            if lease.conversation:
                runs = self._conversations.pop(lease.conversation, {})
                runs.pop(lease.run_id, None)
                runs[lease.run_id] = lease.stored_events
                self._conversations[lease.conversation] = runs

    def _release_run(self, lease: _MemoryLease) -> None:
        run_id = lease.run_id
        with self._lock:
            self._locked_runs.discard(run_id)
            self._locked_conversations.discard(lease.conversation)
            if run_id in self._named_ids or run_id not in self._runs:
                return
            last = lease.stored_events[-1]
            status = last.status if isinstance(last, RunEnded) else None
            if status == "done" and not lease.events:
                self._remove_run(run_id)
            elif status != "paused":
                self._evictable_ids[run_id] = None
                if len(self._evictable_ids) > MAX_UNNAMED_RUNS:
                    self._remove_run(next(iter(self._evictable_ids)))

    def _remove_run(self, run_id: str) -> None:
        del self._runs[run_id]
        self._named_ids.discard(run_id)
        self._evictable_ids.pop(run_id, None)


class _MemoryLease(RunLease):
    def __init__(
        self,
        journal: MemoryJournal,
        run_id: str,
        conversation: str,
        is_named: bool,
        events: list[Event],
    ) -> None:
        self.run_id = run_id
        self.conversation = conversation
        self.is_named = is_named
        self.events = events.copy()
        self.stored_events = events
        self._journal = journal
        self._is_indexed = False
        self._is_released = False

    def append(self, events: list[Event]) -> None:
        self.stored_events += events
        if not self._is_indexed:
            self._is_indexed = True
            self._journal._store_run(self)

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._journal._release_run(self)


def _get_started(events: list[Event]) -> RunStarted:
    assert isinstance(events[0], RunStarted)
    return events[0]


def _create_run_info(events: list[Event]) -> RunInfo:
    started, last = _get_started(events), events[-1]
    return RunInfo(
        started.run_id, get_run_status(last), started.conversation, started, copy_event(last)
    )
