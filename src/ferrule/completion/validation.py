"""Get a response for a caller that executes the calls itself.

Such a caller would execute a truncated or unparsable call with no arguments, so it never
receives one: the request is repeated with the error.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ferrule.completion.call_pairing import assign_unique_ids, create_error_message, get_call_ids
from ferrule.completion.interfaces import CompletionRequest, CompletionResult, EventSink, ModelIO
from ferrule.completion.requests import request_completion
from ferrule.errors import ReplyError
from ferrule.events import Retry
from ferrule.messages import Message, ToolCall, Usage
from ferrule.tools import Tool

MAX_INVALID_RESPONSES = 3
"""How many consecutive responses may be unusable."""


class ValidationOptions(Struct, frozen=True):
    check_call: Callable[[ToolCall], str] = lambda call: ""
    """Returns the error text for the model, or "" for a valid call."""
    allow_parallel_calls: bool = True
    allow_partial_result: bool = False
    """Whether valid calls are returned beside rejected ones, which have a `problem`.

    The caller must send each `problem`, and the result's `feedback`, with the other results.
    """
    on_rejection: Callable[[str], None] = lambda description: None
    """Receives a description of each fault, which contains no text from the model."""


_DEFAULT_OPTIONS = ValidationOptions()


async def request_valid_completion(
    io: ModelIO,
    sink: EventSink,
    completion: CompletionRequest,
    options: ValidationOptions = _DEFAULT_OPTIONS,
) -> CompletionResult:
    """Return a response whose calls are complete, match `tool_choice` and satisfy `options`."""
    request = completion.request
    used_ids = get_call_ids(request.messages)
    usage = Usage()
    for _ in range(MAX_INVALID_RESPONSES):
        result = await request_completion(io, sink, completion)
        usage += result.message.usage
        calls = assign_unique_ids(result.message.tool_calls, used_ids)
        result.message = replace(result.message, tool_calls=calls, usage=usage)
        if not (error_text := _validate_result(result, completion, options)):
            return result
        await sink.emit(Retry(error_text))
        call_error = error_text
        if request.tool_choice != "none":
            is_parallel = options.allow_parallel_calls
            next_step = "all of them again" if is_parallel else "them again, one at a time"
            call_error += f" No call was run: send {next_step}."
        feedback = [create_error_message(call, call_error) for call in calls]
        request.messages = [
            *request.messages,
            result.message,
            *(feedback or [Message("user", error_text)]),
        ]
    error = create_invalid_response_error(error_text)
    error.messages, error.usage = request.messages, usage
    raise error


def _validate_result(
    result: CompletionResult, completion: CompletionRequest, options: ValidationOptions
) -> str:
    """Set the `problem` of each invalid call. Return the error text if `result` is unusable."""
    calls, request = result.message.tool_calls, completion.request
    if request.tool_choice == "none" and calls:
        options.on_rejection("a call with tool_choice=none")
        return check_tool_choice(calls, "none")
    if result.feedback:
        options.on_rejection("an unparsable or missing call")
    for call in calls:
        fault = "the truncated or unparsable" if call.problem else "the invalid"
        call.problem = call.problem or options.check_call(call)
        if call.problem:
            tool = completion.tools.find(call.name)
            options.on_rejection(
                f"{fault} arguments of {tool.name}" if tool else "a call to an unknown tool"
            )
    valid_calls = [call for call in calls if not call.problem]
    problems = dict.fromkeys(call.problem for call in calls if call.problem)
    if (result.feedback or problems) and not (valid_calls and options.allow_partial_result):
        return result.feedback or " ".join(problems)
    # A hosted tool satisfies `required` without a call in the response.
    is_satisfied_upstream = request.tool_choice == "required" and bool(request.hosted_tools)
    if not is_satisfied_upstream and (text := check_tool_choice(valid_calls, request.tool_choice)):
        options.on_rejection("a response that violates tool_choice")
        return text
    if len(calls) > 1 and not options.allow_parallel_calls:
        options.on_rejection("several calls with parallel calls off")
        return "Call only one tool in each response."
    return ""


def check_tool_choice(calls: list[ToolCall], tool_choice: object) -> str:
    """Return the error text for the model if `calls` violate `tool_choice`."""
    if isinstance(tool_choice, Tool) and {call.name for call in calls} != {tool_choice.name}:
        return f"You must call {tool_choice.wire_name}, and no other tool."
    if tool_choice == "required" and not calls:
        return "You must call one of the tools."
    if tool_choice == "none" and calls:
        return "Answer in words, and call no tool."
    return ""


def create_invalid_response_error(last_error: str) -> ReplyError:
    return ReplyError(
        f"No usable response in {MAX_INVALID_RESPONSES} attempts. The last error: {last_error}"
    )
