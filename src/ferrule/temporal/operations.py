"""The bodies of the local activities. The last parameter of each is the activity's context."""

from dataclasses import asdict, is_dataclass
from decimal import Decimal
from hashlib import sha256
from math import isfinite
from typing import Any

from ferrule.messages import Message, ToolCall
from ferrule.runtime.code_mode.script import Script, ScriptOutcome
from ferrule.runtime.executor import Executor, RunContext
from ferrule.runtime.invocation import ToolResult
from ferrule.serialization import to_jsonable
from ferrule.temporal.payloads import MAX_PAYLOAD_BYTES, ActivityOutput, ToolSnapshot, measure_size
from ferrule.temporal.sanitization import check_size, encode_result
from ferrule.temporal.snapshots import create_snapshot, get_fingerprints
from ferrule.tools import AnyTool


async def take_snapshot(previous: ToolSnapshot | None, context: RunContext) -> ActivityOutput:
    snapshot = create_snapshot(context.config)
    return ActivityOutput(snapshot=None if snapshot == previous else snapshot)


async def resolve_instructions(context: RunContext) -> ActivityOutput:
    text = await context.executor.resolve_instructions(context)
    check_size("The instructions", text)
    return ActivityOutput(value=context.emitter.log.redactor.redact_text(text))


async def find_disabled_tools(context: RunContext) -> ActivityOutput:
    return ActivityOutput(value=sorted(await context.executor.find_disabled_tools(context)))


async def apply_call_hooks(
    call: ToolCall, idempotency_key: str, context: RunContext
) -> ActivityOutput:
    revised = await context.executor.apply_call_hooks(context, call, idempotency_key)
    if isinstance(revised, ToolResult):
        return encode_result(call.name, revised)
    if revised == call:
        return ActivityOutput()
    check_size("The call from before_tool_call", revised)
    return ActivityOutput(
        call=revised, fingerprints=get_fingerprints(context.config, [revised.name])
    )


async def apply_result_hooks(
    call: ToolCall, result: ToolResult, idempotency_key: str, context: RunContext
) -> ActivityOutput:
    result = await context.executor.apply_result_hooks(context, call, result, idempotency_key)
    return encode_result(call.name, result)


async def validate_arguments(
    tool: AnyTool, args: dict[str, Any], context: RunContext
) -> ActivityOutput:
    values = await context.executor.validate_arguments(context, tool, args)
    return ActivityOutput(value=compute_digest(values))


async def parse_output(tool: AnyTool, message: Message, context: RunContext) -> ActivityOutput:
    output = to_jsonable(await context.executor.parse_output(context, tool, message))
    check_size("The output", output)
    return ActivityOutput(value=output)


async def advance_script(executor: Executor, script: Script, context: RunContext) -> ActivityOutput:
    """`executor` outlives the activity, and keeps the script's sandbox between its calls."""
    outcome = await executor.advance_script(context, script)
    if (size := measure_size(outcome)) > MAX_PAYLOAD_BYTES:
        outcome = ScriptOutcome(
            error=f"The script was stopped: the arguments of its next calls take {size:,} bytes, "
            f"over the limit of {MAX_PAYLOAD_BYTES:,}."
        )
    names = [call.name for call in outcome.calls]
    return ActivityOutput(script=outcome, fingerprints=get_fingerprints(context.config, names))


def compute_digest(values: dict[str, Any]) -> str:
    """Return a hash that is the same for equal `values`, such as `5` and `Decimal("5.0")`."""
    return sha256(repr(_normalize_value(values)).encode()).hexdigest()[:32]


def _normalize_value(value: Any) -> Any:
    match value:
        case int() | float() | Decimal() if type(value) is int or isfinite(value):
            return value.as_integer_ratio()
        case dict():
            return {str(key): _normalize_value(value[key]) for key in sorted(value, key=str)}
        case list() | tuple():
            return [_normalize_value(item) for item in value]
    if hasattr(value, "model_dump"):
        return _normalize_value(value.model_dump())
    if is_dataclass(value) and not isinstance(value, type):
        return _normalize_value(asdict(value))
    return to_jsonable(value)
