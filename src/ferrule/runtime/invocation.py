"""A validated tool call, and the result of executing it."""

from collections.abc import Awaitable
from typing import Any
lazy import asyncio

from msgspec import Struct, field

from ferrule.errors import FerruleError, ToolError, UnknownOutcomeError
from ferrule.events import CallResult
from ferrule.media import File, Image
from ferrule.messages import ToolCall
from ferrule.redaction import Redactor
from ferrule.serialization import render_result, to_jsonable
from ferrule.tools import AnyTool, Context
from ferrule.tools.running import is_awaitable
lazy from ferrule.runtime.logs import log_tool_exception
lazy from ferrule.tools.failure_classifier import is_outcome_unknown

WITHHELD_NOTICE = "Its output is unavailable."


class ToolResult(Struct, omit_defaults=True):
    """The outcome of one call. The encoded field names are stored in Temporal histories."""

    text: str
    value: Any = None
    images: tuple[Image, ...] = ()
    is_error: bool = False
    is_abandoned: bool = field(default=False, name="unknown")
    """The call timed out or was interrupted, and may still be in progress."""
    start_time: float = field(default=0.0, name="started")
    end_time: float = field(default=0.0, name="ended")
    files: tuple[File, ...] = ()
    ran: bool = True
    unknown_outcome: bool = False
    """The call failed in a way that does not show whether it took effect."""
    is_retryable: bool = False
    settles: dict[str, bool] = {}
    traceback: str = ""
    hook_error: Any = None
    """The `FerruleError` from `after_tool_call`, to raise once this result is recorded."""

    @classmethod
    def from_value(cls, value: Any) -> ToolResult:
        text, images, files = render_result(value)
        return cls(text, value, images, files=files)

    @classmethod
    def from_error(cls, text: str, **fields: Any) -> ToolResult:
        text = render_result(text)[0]
        return cls(text, text, is_error=True, **fields)

    def redact(self, redactor: Redactor) -> None:
        if (text := redactor.redact_text(self.text)) != self.text:
            self.text, self.value = text, redactor.redact_value(self.value)
        if self.files or self.images:
            self.value = redactor.redact_value(self.value)
            self.files, self.images = redactor.redact_value((self.files, self.images))

    def withhold(self, tool_name: str, error: FerruleError) -> None:
        """Discard the content, which the hook that raised `error` may have had to mask."""
        status = "reported an error" if self.is_error else "succeeded"
        self.text = self.value = f"{tool_name} ran and {status}. {WITHHELD_NOTICE}"
        self.images, self.files, self.traceback, self.hook_error = (), (), "", error

    def create_event(self, call: ToolCall) -> CallResult:
        return CallResult(
            call.id,
            call.name,
            call.args,
            self.text,
            self.value,
            self.is_error,
            self.ran,
            self.images,
            self.end_time - self.start_time,
            self.files,
            self.unknown_outcome,
            self.settles,
            traceback=self.traceback,
            at=self.end_time,
        )


class ToolInvocation(Struct):
    tool: AnyTool
    call: ToolCall
    values: dict[str, Any]
    context: Context[Any] | None = None
    redactor: Redactor = Redactor()

    def call_function(self) -> ToolResult | Awaitable[Any]:
        """Call the tool. An async tool returns an awaitable to pass to `await_function`."""
        try:
            value = self.tool.call(self.values, self.context)
            return value if is_awaitable(value) else ToolResult.from_value(value)
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            return self._create_failure(error)

    async def await_function(self, awaitable: Awaitable[Any]) -> ToolResult:
        """Await the tool. A cancellation that did not target this task is the tool's failure."""
        task = asyncio.current_task()
        assert task
        cancellation_count = task.cancelling()
        try:
            return ToolResult.from_value(await awaitable)
        except (Exception, SystemExit, BaseExceptionGroup, asyncio.CancelledError) as error:
            if task.cancelling() <= cancellation_count or not _follows_cancellation(error):
                return self._create_failure(error)
            if isinstance(error, asyncio.CancelledError):
                raise
            # If it were reported as a failure, the model would repeat a possible effect.
            raise asyncio.CancelledError from error

    def create_timeout_result(self) -> ToolResult:
        text = f"{self.tool.name} timed out: no result after {self.tool.timeout:g} seconds."
        return ToolResult.from_error(text, is_abandoned=True, is_retryable=True)

    def _create_failure(self, error: BaseException) -> ToolResult:
        if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
            raise error
        name, redact = self.tool.name, self.redactor.redact_error
        if isinstance(error, UnknownOutcomeError):
            return ToolResult.from_error(redact(str(error)), is_abandoned=True, is_retryable=True)
        is_unknown = not self.tool.read_only and is_outcome_unknown(error)
        if isinstance(error, ToolError):
            return ToolResult.from_error(redact(str(error)), unknown_outcome=is_unknown)
        verb = "was interrupted" if is_unknown else "failed"
        return ToolResult.from_error(
            redact(f"{name} {verb}: {to_jsonable(error)}"),
            unknown_outcome=is_unknown,
            is_retryable=True,
            traceback=log_tool_exception(name, error, self.redactor),
        )


def _follows_cancellation(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None
