"""Send the updates of an `Execution` as server-sent events, and stop it at a disconnect."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.errors import FerruleError, JournalError, RunBusyError, ToolsChangedError, UsageError
from ferrule.providers.json_codec import encode_json
from ferrule.web.error_messages import describe_error
from ferrule.web.execution import Execution
from ferrule.web.updates import StreamEncoder, WireEvent

HEARTBEAT_SECONDS = 15
"""Proxies close a connection that is idle, as it is during a long tool call."""

_STREAM_HEADERS = {"cache-control": "no-store, no-transform", "x-accel-buffering": "no"}
_ERROR_STATUSES = (
    (RunBusyError, 409),
    (ToolsChangedError, 409),
    (JournalError, 503),
    (UsageError, 400),
    (FerruleError, 500),
)
_logger = logging.getLogger("ferrule")


def convert_error(error: FerruleError) -> HTTPException:
    """Return the HTTP form of an error that occurred before a stream started."""
    status = next(status for base, status in _ERROR_STATUSES if isinstance(error, base))
    if not isinstance(error, RunBusyError) and type(error) is not UsageError:
        _log_error(error)
    return HTTPException(status, describe_error(error, is_rejection=True).message)


def _log_error(error: Exception) -> None:
    _logger.error("A request failed with %s: %s", type(error).__name__, error)


class EventStreamResponse(Response):
    """The status line waits for the first update, so an earlier error has its own HTTP status."""

    def __init__(self, start_execution: Callable[[], Execution], encoder: StreamEncoder) -> None:
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers(_STREAM_HEADERS | encoder.headers)
        self._start_execution = start_execution
        self._encoder = encoder
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        execution = self._start_execution()
        listener = asyncio.create_task(_stop_at_disconnect(receive, execution))
        try:
            with suppress(OSError):  # ASGI servers may report a disconnect this way.
                await self._send_stream(execution, send)
        finally:
            listener.cancel()
            execution.request_stop()
            # A server that shuts down waits for its requests, and so for a running effect.
            if not execution.task.done():
                await asyncio.wait([execution.task])

    async def _send_stream(self, execution: Execution, send: Send) -> None:
        encoder, get_time = self._encoder, asyncio.get_running_loop().time
        heartbeat_time = None
        try:
            while (updates := await execution.receive_updates()) is not None:
                if updates:
                    await self._start_response(send)
                    events = (event for each in updates for event in encoder.encode_update(each))
                    await _send_body(send, _format_events(events))
                    heartbeat_time = get_time() + HEARTBEAT_SECONDS
                try:
                    async with asyncio.timeout_at(heartbeat_time):
                        await execution.wait_until_readable()
                except TimeoutError:
                    await _send_body(send, b": heartbeat\n\n")
                    heartbeat_time = get_time() + HEARTBEAT_SECONDS
            error = execution.error
        except JournalError as replay_error:
            error = replay_error
        if error and not self._has_started:
            raise convert_error(error) if isinstance(error, FerruleError) else error
        if error:
            _log_error(error)
        client_error = describe_error(error, execution.is_rejected) if error else None
        await self._start_response(send)
        body = _format_events(encoder.finish_stream(client_error)) + encoder.trailer
        await send({"type": "http.response.body", "body": body})

    async def _start_response(self, send: Send) -> None:
        if not self._has_started:
            self._has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await _send_body(send, _format_events(self._encoder.start_stream()))


async def _stop_at_disconnect(receive: Receive, execution: Execution) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    execution.request_stop()


async def _send_body(send: Send, body: bytes) -> None:
    if body:
        await send({"type": "http.response.body", "body": body, "more_body": True})


def _format_events(events: Iterable[WireEvent]) -> bytes:
    return b"".join(b"data: %b\n\n" % encode_json(event) for event in events)
