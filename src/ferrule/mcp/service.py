"""Serve tools over stdio.

The protocol runs on a dedicated thread. As in a sync run, tools with effects execute one at a time
on the caller's thread, so they can use its thread-bound resources, such as a sqlite3 connection.
"""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from queue import SimpleQueue
from secrets import token_hex
from threading import Thread
from typing import Any
from urllib.parse import quote

from mcp import stdio_server, types
from mcp.server.lowlevel import Server
from msgspec.structs import replace

from ferrule.errors import ToolError
from ferrule.mcp.elicitation import ElicitationApprover
from ferrule.media import File, Image
from ferrule.messages import ToolCall
from ferrule.redaction import Redactor
from ferrule.runtime.executors.local import (
    INITIAL_RETRY_DELAY_SECONDS,
    MAX_RETRY_DELAY_SECONDS,
    call_tool_async,
)
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.tools import AnyTool, Context, Toolset

logger = logging.getLogger("ferrule.mcp")


class ToolService:
    def __init__(self, tools: Any, deps: Any) -> None:
        self._tools = Toolset(tools)
        self._deps = deps
        self._run_id = token_hex(8)
        self._caller_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._effect_lock = asyncio.Lock()
        self._approver = ElicitationApprover()

    def run(self, name: str) -> None:
        """Serve until the client disconnects, executing queued tool calls on this thread."""
        finished: Future[None] = Future()
        finished.add_done_callback(lambda _: self._caller_queue.put(None))
        serve = partial(_resolve_future, finished, lambda: asyncio.run(self._serve(name)))
        Thread(target=serve, name="ferrule-mcp", daemon=True).start()
        while function := self._caller_queue.get():
            function()
        finished.result()

    async def _serve(self, name: str) -> None:
        server: Server[Any] = Server(
            name, on_list_tools=self._handle_list, on_call_tool=self._handle_call
        )
        async with stdio_server() as (read_stream, write_stream):
            with redirect_stdout(sys.stderr):
                await server.run(read_stream, write_stream, server.create_initialization_options())

    async def _handle_list(self, request_context: Any, params: Any) -> types.ListToolsResult:
        tools = filter(self._is_available, self._tools)
        return types.ListToolsResult(tools=[_encode_tool(tool) for tool in tools])

    async def _handle_call(self, request_context: Any, params: types.CallToolRequestParams) -> Any:
        arguments, call_id = params.arguments or {}, token_hex(8)
        tool = self._tools.find(params.name)
        try:
            if tool is None or not self._is_available(tool):
                available_tools = Toolset(filter(self._is_available, self._tools))
                raise ToolError(available_tools.describe_unknown_tool(params.name))
            values = tool.validate(arguments)
            is_approved = bool(params.request_state) or tool.needs_approval(
                tool.validate(arguments) if callable(tool.approval) else values,
                Context(self._deps, self._run_id, call_id),
            )
            if is_approved and (
                request := await self._approver.request_approval(request_context, params, tool.name)
            ):
                return request
        except Exception as error:
            return _encode_result(ToolResult.from_error(Redactor().redact_error(str(error))))
        call = ToolCall(name=tool.name, args=arguments, id=call_id)
        async with (
            nullcontext() if tool.read_only else self._effect_lock,
            _forward_progress(request_context.session)
            if tool.takes_context
            else nullcontext() as on_progress,
        ):
            context = Context(
                self._deps, self._run_id, call_id, is_approved, on_progress=on_progress
            )
            result = await self._execute_with_retries(ToolInvocation(tool, call, values, context))
        if (result.is_abandoned or result.unknown_outcome) and not (
            tool.read_only or tool.idempotent
        ):
            result.text += " It may have taken effect, so check before calling it again."
        return _encode_result(result)

    def _is_available(self, tool: AnyTool) -> bool:
        try:
            return tool.fn is not None and tool.is_enabled(Context(self._deps, self._run_id))
        except Exception:
            logger.exception("The enabled predicate of %s raised, so it is disabled.", tool.name)
            return False

    async def _execute_with_retries(self, invocation: ToolInvocation) -> ToolResult:
        tool, result = invocation.tool, await self._execute_once(invocation)
        for attempt in range(tool.max_retries):
            if not result.is_retryable:
                break
            delay = min(INITIAL_RETRY_DELAY_SECONDS * 2**attempt, MAX_RETRY_DELAY_SECONDS)
            await asyncio.sleep(delay)
            values = tool.validate(invocation.call.args)
            result = await self._execute_once(replace(invocation, values=values))
        return result

    async def _execute_once(self, invocation: ToolInvocation) -> ToolResult:
        tool = invocation.tool
        if tool.is_async or tool.read_only or tool.timeout:
            return await call_tool_async(invocation)
        future: Future[Any] = Future()
        self._caller_queue.put(partial(_resolve_future, future, invocation.call_function))
        result = await asyncio.wrap_future(future)
        return result if isinstance(result, ToolResult) else await invocation.await_function(result)


@asynccontextmanager
async def _forward_progress(session: Any) -> AsyncIterator[Callable[[str], None]]:
    """Yield a thread-safe callback whose reports are sent in order, before the block exits."""
    loop = asyncio.get_running_loop()
    reports: asyncio.Queue[str | None] = asyncio.Queue()

    def enqueue_report(text: str | None) -> None:
        with suppress(RuntimeError):  # An abandoned tool may outlive the loop.
            if not sender.done():
                loop.call_soon_threadsafe(reports.put_nowait, text)

    async def send_reports() -> None:
        report_count = 0
        while (text := await reports.get()) is not None:
            report_count += 1
            await session.report_progress(report_count, message=text)

    sender = loop.create_task(send_reports())
    try:
        yield enqueue_report
        enqueue_report(None)
        await sender
    finally:
        sender.cancel()


def _resolve_future(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():  # A call cancelled in the queue never executes.
        try:
            future.set_result(function())
        except (Exception, SystemExit) as error:
            future.set_exception(error)


def _encode_tool(tool: AnyTool) -> types.Tool:
    return types.Tool(
        name=tool.wire_name,
        description=tool.description,
        input_schema=tool.schema["function"]["parameters"],
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only, idempotent_hint=tool.read_only or tool.idempotent
        ),
    )


def _encode_result(result: ToolResult) -> types.CallToolResult:
    attachments: list[Image | File] = [*result.images, *result.files]
    content = [types.TextContent(text=result.text), *map(_encode_attachment, attachments)]
    return types.CallToolResult(content=content, is_error=result.is_error)


def _encode_attachment(media: Image | File) -> types.ContentBlock:
    if media.url:
        name = media.name or "file" if isinstance(media, File) else "image"
        return types.ResourceLink(name=name, uri=media.url)
    if isinstance(media, Image):
        return types.ImageContent(data=media.base64, mime_type=media.media_type)
    if media.media_type.startswith("audio/"):
        return types.AudioContent(data=media.base64, mime_type=media.media_type)
    resource = types.BlobResourceContents(
        uri=f"attachment:/{quote(media.name)}", blob=media.base64, mime_type=media.media_type
    )
    return types.EmbeddedResource(resource=resource)
