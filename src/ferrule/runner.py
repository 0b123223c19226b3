"""Execute a run in this process: lock it in the journal, load it, and drive the loop."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct

from ferrule.errors import FerruleError, UsageError
from ferrule.events import Event, RunEnded, RunStarted
from ferrule.journal.base import Journal, RunLease
from ferrule.messages import Message, Usage
from ferrule.providers.registry import PROVIDERS
from ferrule.redaction import Redactor
from ferrule.result import Result
from ferrule.runtime.approvals import Decisions
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.conversation import Conversation, load_conversation, load_earlier_turns
from ferrule.runtime.dispatcher import create_missing_deps_error
from ferrule.runtime.emitter import EventEmitter, EventLog, Observer, redact_struct
from ferrule.runtime.executor import Executor, RunContext
from ferrule.runtime.loop import run_agent
from ferrule.runtime.run_state import RunState
from ferrule.runtime.turns import build_run_messages
from ferrule.secret_detection import is_secret_value

_KEY_VARIABLES = tuple({name for each in PROVIDERS.values() for name in each.key_variables})


class RunRequest(Struct):
    """A request to start a run with `started`, or to resume one."""

    run_id: str
    started: RunStarted | None = None
    decisions: Decisions | None = None
    deps: Any = None
    is_named: bool = False


async def execute_run(
    executor: Executor,
    config: AgentConfig,
    journal: Journal,
    observers: Sequence[Observer],
    request: RunRequest,
) -> Result[Any]:
    """Return the result of the run. Every error is a `FerruleError` with `run_id` and `usage`."""
    run = _LockedRun(config, journal, request)
    try:
        await executor.run_blocking(run.load) if journal.performs_io else run.load()
        assert run.lease
        log = EventLog(
            request.run_id,
            run.state,
            run.append_events,
            performs_io=journal.performs_io,
            redactor=run.redactor,
        )
        emitter = EventEmitter(executor, log, observers)
        context = RunContext.create_root(executor, emitter, config, request.deps, run.conversation)
        output = await run_agent(context, request.started, request.decisions)
        if journal.performs_io and not log.is_closed:
            await executor.run_blocking(run.lease.release)
    except FerruleError as error:
        run.describe_error(error)
        raise
    except Exception as error:
        failure = FerruleError(f"The run failed with {type(error).__name__}: {error}")
        run.describe_error(failure)
        raise failure from error
    finally:
        if run.lease:
            run.lease.release()
    state = run.state
    load_messages = run.get_message_loader()
    return Result.from_run(output, load_messages, state.sum_usage(), request.run_id, state.events)


class _LockedRun:
    def __init__(self, config: AgentConfig, journal: Journal, request: RunRequest) -> None:
        self._config = config
        self._journal = journal
        self._request = request
        self.redactor = create_redactor(config)
        self.lease: RunLease | None = None
        self.state = RunState()
        self.conversation: Conversation | None = None

    def load(self) -> None:
        request, config, journal = self._request, self._config, self._journal
        conversation_id = request.started.conversation if request.started else ""
        self.lease = journal.acquire_run(request.run_id, conversation_id, is_named=request.is_named)
        if self.lease.events:
            self.state = RunState(self.lease.events)
        started = check_same_run(request.run_id, self.state.started, request.started, self.redactor)
        if self.state.is_done:
            return
        if started.has_deps and request.deps is None and self._needs_deps():
            raise create_missing_deps_error(request.run_id)
        if started.conversation:
            # A history may repeat the whole conversation, which must be loaded to detect that.
            window = None if started.history else config.model.context_window
            self.conversation = load_conversation(
                journal, started.conversation, request.run_id, window
            )

    def append_events(self, events: list[Event]) -> None:
        assert self.lease
        self.lease.append(events)
        if isinstance(events[-1], RunEnded) and not events[-1].path:
            self.lease.release()  # Here, it saves an async run a switch to a worker thread.

    def _needs_deps(self) -> bool:
        decisions = self._request.decisions
        # After denials and results alone, the dispatcher checks each tool that the model calls.
        may_execute = not decisions or bool(decisions.approve)
        return self._config.callbacks_use_deps or (may_execute and self._config.tools_use_deps)

    def get_message_loader(self) -> Callable[[], list[Message]]:
        state, journal, conversation = self.state, self._journal, self.conversation
        if conversation and not conversation.load_all_messages:
            return partial(build_run_messages, state, conversation.turns)
        if state.started and state.started.conversation:
            return lambda: build_run_messages(state, load_earlier_turns(journal, state))
        return partial(build_run_messages, state)

    def describe_error(self, error: FerruleError) -> None:
        error.run_id = self._request.run_id
        error.usage = self.state.sum_usage() if self.state.events else Usage()
        error.load_messages = self.get_message_loader()
        vars(error).pop("messages", None)
        if error.args and isinstance(error.args[0], str):
            error.args = (self.redactor.redact_text(error.args[0]), *error.args[1:])


def create_redactor(config: AgentConfig | None) -> Redactor:
    """Return a redactor for the keys of the agent's models and of every provider's variable."""
    secrets = config.secrets if config else ()
    return _create_redactor(secrets, tuple(map(os.environ.get, _KEY_VARIABLES)))


@lru_cache(maxsize=16)
def _create_redactor(secrets: tuple[str, ...], variables: tuple[str | None, ...]) -> Redactor:
    keys = (value.strip().strip("\"'") for value in variables if value)
    return Redactor([*secrets, *filter(is_secret_value, keys)])


def check_same_run(
    run_id: str, stored: RunStarted | None, requested: RunStarted | None, redactor: Redactor
) -> RunStarted:
    """Return the start event of the run. Raise if `stored` and `requested` have other inputs."""

    def get_identity(started: RunStarted) -> object:
        messages = redact_struct(started.history + started.input, redactor)
        return started.conversation, [(m.role, m.content, m.images, m.files) for m in messages]

    if stored and requested and get_identity(stored) != get_identity(requested):
        raise UsageError(
            f"Run {run_id!r} already exists with another input. Choose a new run_id, or resume "
            "that run."
        )
    if started := stored or requested:
        return started
    raise UsageError(
        f"There is no run {run_id!r}. Check the id and the journal. Without a journal, only the "
        "agent that started a run can resume it."
    )
