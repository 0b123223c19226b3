"""Serve agents on a task queue."""

from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from ferrule.agent import Agent
from ferrule.errors import UsageError
from ferrule.events import Event
from ferrule.runner import create_redactor
from ferrule.runtime.emitter import Observer, copy_event
from ferrule.runtime.logs import log_observer_exception
from ferrule.temporal import workflow
from ferrule.temporal.activities import HEARTBEATS_PER_TIMEOUT, WorkerState, create_activities
from ferrule.temporal.connection import connect_client
from ferrule.temporal.payloads import DEFAULT_AGENT_NAME, DEFAULT_TASK_QUEUE

SHUTDOWN_GRACE_PERIOD = timedelta(seconds=30)
"""How long a stopping worker lets its activities finish."""
MAX_STICKY_TIMEOUT = timedelta(seconds=5)
MAX_HEARTBEAT_THROTTLE = timedelta(seconds=1)
"""The longest delay of a progress event."""


@asynccontextmanager
async def serve(
    *agents: Agent[Any, Any],
    deps: Any = None,
    address: str | None = None,
    namespace: str | None = None,
    task_queue: str = DEFAULT_TASK_QUEUE,
    takeover: float = 30,
    **options: Any,
) -> AsyncIterator[list[str]]:
    """Serve `agents` during an `async with` block, which receives their names.

    Args:
        deps: The value of `Context.deps` in tools, hooks and other callbacks.
        takeover: The heartbeat timeout in seconds, after which another worker takes over.
        options: More keywords for `temporalio.client.Client.connect`.
    """
    agents_by_name = {agent.name or DEFAULT_AGENT_NAME: agent for agent in agents}
    if not agents or len(agents_by_name) < len(set(agents)):
        raise UsageError("A worker needs an Agent. If there are several, give each its own name=.")
    if task_queue in workflow.workers:
        raise UsageError(f"This process already serves {task_queue!r}. Use another task_queue.")
    timeout = timedelta(seconds=takeover)
    # A workflow must not block, so observers receive the events in order on their own thread.
    observer_thread = ThreadPoolExecutor(1, "ferrule-observers")

    def queue_event(agent: Agent[Any, Any], event: Event) -> None:
        observer_thread.submit(_notify_observers, agent, event)

    observers = {
        name: [partial(queue_event, agent)] if agent.observers else []
        for name, agent in agents_by_name.items()
    }
    configs = {name: agent.config for name, agent in agents_by_name.items()}
    state = workflow.workers[task_queue] = WorkerState(configs, observers, deps, timeout)
    try:
        async with Worker(
            await connect_client(address, namespace, **options),
            task_queue=task_queue,
            workflows=[workflow.RunWorkflow],
            activities=create_activities(state),
            workflow_runner=UnsandboxedWorkflowRunner(),
            sticky_queue_schedule_to_start_timeout=min(timeout / 2, MAX_STICKY_TIMEOUT),
            max_heartbeat_throttle_interval=min(
                timeout / HEARTBEATS_PER_TIMEOUT, MAX_HEARTBEAT_THROTTLE
            ),
            graceful_shutdown_timeout=SHUTDOWN_GRACE_PERIOD,
        ):
            yield list(agents_by_name)
    finally:
        del workflow.workers[task_queue]
        observer_thread.shutdown()


def _notify_observers(agent: Agent[Any, Any], event: Event) -> None:
    observers: Sequence[Observer] = agent.observers
    for observer in observers:
        try:
            observer(copy_event(event))
        except Exception as error:
            log_observer_exception(event.run_id, error, create_redactor(agent.config))
