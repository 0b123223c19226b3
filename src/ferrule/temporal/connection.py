"""Connect to the Temporal server, and query a workflow's documents through it."""

import asyncio
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowHandle, WorkflowQueryFailedError
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.converter import DataConverter
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from ferrule.errors import JournalError, ToolsChangedError
from ferrule.temporal.payloads import Cursor, Page, StructPayloadConverter

QUERY_TIMEOUT_SECONDS = 120.0
"""How long a reader waits for any worker to answer."""
ABORTED_STATUSES = (Status.CANCELED, Status.TERMINATED, Status.TIMED_OUT)
_DEADLOCK_ERROR_CODE = "TMPRL1101"

type Handle = WorkflowHandle[Any, Any]


async def connect_client(address: str | None, namespace: str | None, **options: Any) -> Client:
    """Connect with Temporal's standard settings, which the arguments override."""
    try:
        settings = {**ClientConfig.load_client_connect_config(), **options}
    except RuntimeError as error:
        raise JournalError(f"Cannot read Temporal's settings: {error}") from None
    address = settings["target_host"] = address or settings.get("target_host") or "localhost:7233"
    namespace = settings["namespace"] = namespace or settings.get("namespace") or "default"
    converter = settings.get("data_converter", DataConverter.default)
    settings["data_converter"] = replace(converter, payload_converter_class=StructPayloadConverter)
    try:
        client = await Client.connect(**settings)
        request = DescribeNamespaceRequest(namespace=namespace)
        await client.workflow_service.describe_namespace(request)
    except RPCError as error:
        raise JournalError(f"Cannot use the Temporal namespace {namespace!r}: {error}") from None
    except (RuntimeError, ValueError) as error:
        raise JournalError(
            f"Cannot reach a Temporal server at {address}. Start one with `temporal server "
            "start-dev`, or check TEMPORAL_ADDRESS and the TLS settings."
        ) from error
    return client


async def update_document(
    handle: Handle, query: str, document: bytearray, path: tuple[str, ...] | None = None
) -> Page:
    """Make `document` equal to the workflow's, and return the last page."""
    start_time = time.monotonic()
    while True:
        page = await _query_page(handle, query, Cursor.from_prefix(document, path), start_time)
        document[page.start :] = page.data
        if len(document) == page.total_size:
            return page


def create_closed_error(run_id: str, status: Status | None) -> JournalError:
    description = status.name.lower().replace("_", " ") if status else "closed"
    return JournalError(f"Run {run_id} is {description} in Temporal. Start a new run.")


async def _query_page(handle: Handle, query: str, cursor: Cursor, start_time: float) -> Page:
    deadline = time.monotonic() + QUERY_TIMEOUT_SECONDS
    while (now := time.monotonic()) < deadline:
        # A dead worker may hold the first query. Later timeouts are longer, to allow a replay.
        timeout = timedelta(seconds=2 + min(now - start_time, 60))
        failure_message = ""
        try:
            page: Page = await handle.query(query, cursor, result_type=Page, rpc_timeout=timeout)
            return page
        except WorkflowQueryFailedError as error:
            failure_message = error.message
        except RPCError as error:
            if error.status in (RPCStatusCode.NOT_FOUND, RPCStatusCode.PERMISSION_DENIED):
                raise
        failure_message = await _diagnose_workflow(handle, failure_message)
        if failure_message and _DEADLOCK_ERROR_CODE not in failure_message:
            raise ToolsChangedError(
                f"A worker cannot continue run {handle.id}: {failure_message:.500}. Nothing is "
                "lost: start a worker with the agent as it was when the run began, then resume."
            )
        await asyncio.sleep(0.5)
    raise JournalError(
        f"No worker answered for run {handle.id} in {QUERY_TIMEOUT_SECONDS:g} seconds. Nothing is "
        "lost: start `ferrule worker FILE.py` on the same task queue, then resume."
    )


async def _diagnose_workflow(handle: Handle, failure_message: str) -> str:
    """Raise if the workflow was aborted. Else return why its query or its current task failed."""
    try:
        description = await handle.describe()
        if description.status in ABORTED_STATUSES:
            raise create_closed_error(handle.id, description.status)
        if not failure_message and description.raw_description.pending_workflow_task.attempt > 1:
            for event in reversed((await handle.fetch_history()).events):
                if event.HasField("workflow_task_timed_out_event_attributes"):
                    break
                if event.HasField("workflow_task_failed_event_attributes"):
                    return event.workflow_task_failed_event_attributes.failure.message
    except RPCError:
        pass  # The server may be restarting. The caller's deadline limits the retries.
    return failure_message
