"""Send one response over ASGI, as a JSON body or as server-sent events."""

import asyncio
from time import monotonic
from typing import Any

from starlette.types import Send

from ferrule.events import Reasoning, Text
from ferrule.gateway.error_mapping import ErrorReply
from ferrule.gateway.protocols.writer import Delta, Reply, ResponseWriter
from ferrule.gateway.request_log import RequestLog
from ferrule.providers.json_codec import encode_json

KEEPALIVE_SECONDS = 15.0
_STREAM_HEADERS = frozendict(
    {
        "content-type": "text/event-stream; charset=utf-8",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",
    }
)


class Responder:
    """A stream's headers are sent with its first event, so an earlier error keeps its status.

    Each write waits for the client's socket, and no upstream data is read meanwhile.
    """

    def __init__(self, send: Send, writer: ResponseWriter, log: RequestLog) -> None:
        self._send, self._writer, self._log = send, writer, log
        self._lock = asyncio.Lock()
        self._has_started = False
        self._last_write_time = monotonic()

    async def send_deltas(self, deltas: list[Delta]) -> None:
        writer = self._writer
        self._start_stream()
        for delta in deltas:
            match delta:
                case Text():
                    writer.write_text(delta.text)
                case Reasoning():
                    writer.write_reasoning(delta.text)
                case _:
                    writer.write_native_block(delta.fields)
        await self._flush()

    async def send_result(self, result: Reply | ErrorReply) -> None:
        if isinstance(result, ErrorReply):
            await self._send_error(result)
        elif self._writer.request.stream:
            self._start_stream()
            self._writer.write_end(result)
            await self._flush(is_last=True)
        else:
            await self._send_json(200, self._writer.build_body(result), {})

    async def _send_error(self, error: ErrorReply) -> None:
        if self._writer.has_started:
            self._writer.write_error(error)
            await self._flush(is_last=True)
        else:
            await self._send_json(error.status, self._writer.build_error(error), error.headers)

    async def send_keepalives(self) -> None:
        """Keep the client's read timeout from expiring while a long call is held back."""
        while True:
            await asyncio.sleep(self._last_write_time + KEEPALIVE_SECONDS - monotonic())
            if monotonic() - self._last_write_time >= KEEPALIVE_SECONDS:
                self._start_stream()
                self._writer.write_keepalive()
                await self._flush()

    def _start_stream(self) -> None:
        if not self._writer.has_started:
            self._writer.has_started = True
            self._writer.write_start()

    async def _flush(self, is_last: bool = False) -> None:
        async with self._lock:
            if not self._has_started:
                await self._send_headers(200, {**_STREAM_HEADERS})
            body = self._writer.take_output()
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
            self._last_write_time = monotonic()

    async def _send_json(self, status: int, value: Any, headers: dict[str, str]) -> None:
        body = encode_json(value)
        content_headers = {"content-type": "application/json", "content-length": str(len(body))}
        await self._send_headers(status, headers | content_headers)
        await self._send({"type": "http.response.body", "body": body})

    async def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        if self._log.ignored_fields:
            headers["x-ferrule-ignored"] = ", ".join(self._log.ignored_fields)
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        self._has_started = True
