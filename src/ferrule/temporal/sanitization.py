"""Prepare values for the history: within the payload limit, and without secrets."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ferrule.errors import UsageError
from ferrule.journal import codec
from ferrule.redaction import Redactor
from ferrule.runtime.emitter import redact_struct
from ferrule.runtime.invocation import ToolResult
from ferrule.temporal.payloads import MAX_PAYLOAD_BYTES, ActivityOutput, Failure, measure_size

MAX_TRUNCATED_CHARS = 100_000
"""The length to which an oversized text is truncated. JSON needs up to 6 bytes per character."""


def encode_result(tool_name: str, result: ToolResult) -> ActivityOutput:
    """Return an output within the payload limit, without the traceback or the error object."""
    failure = Failure.from_error(result.hook_error) if result.hook_error else None
    wrapped = codec.wrap_result(result.value, result.text, result.images)
    result = replace(result, value=wrapped, traceback="", hook_error=None)
    output = ActivityOutput(result=result, failure=failure)
    with suppress(msgspec.DecodeError):
        if wrapped and msgspec.json.decode(result.text) == wrapped[0]:
            result.value, output.is_value_in_text = None, True
    if measure_size(result) > MAX_PAYLOAD_BYTES:
        result.value = None
    if (size := measure_size(result)) > MAX_PAYLOAD_BYTES:
        output.is_truncated, output.is_value_in_text = True, False
        result.images, result.files = (), ()
        result.text = (
            f"[{tool_name} ran, but its result of {size:,} bytes is too large to store. "
            f"Only the start of its text follows.]\n{result.text[:MAX_TRUNCATED_CHARS]}"
        )
    return output


def decode_result(output: ActivityOutput) -> ToolResult:
    result = output.result
    assert result
    if output.is_value_in_text:
        result.value = msgspec.json.decode(result.text)
    else:
        result.value = codec.unwrap_result(result.value, result.text)
    result.hook_error = output.failure.create_error() if output.failure else None
    return result


def check_arguments(source: str, args: object, redactor: Redactor) -> None:
    """Raise `UsageError` if the edited `args` from `source` must not enter the history."""
    if redact_struct(args, redactor) is not args:
        raise UsageError(f"The arguments from {source} contain an API key. Pass it in deps.")
    check_size(f"The arguments from {source}", args)


def check_size(subject: str, value: object) -> None:
    try:
        size = measure_size(value)
    except (TypeError, UnicodeEncodeError) as error:
        raise UsageError(f"{subject} cannot be encoded as JSON: {error}") from None
    if size > MAX_PAYLOAD_BYTES:
        raise UsageError(
            f"{subject} would take {size:,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,} bytes. "
            "Pass a reference to the data instead."
        )
