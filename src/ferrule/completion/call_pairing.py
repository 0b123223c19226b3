"""Make a history valid for any server: unique call ids, and one result after each call."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ferrule.errors import UsageError
from ferrule.messages import Message, ToolCall


def assign_unique_ids(calls: Sequence[ToolCall], used_ids: set[str]) -> list[ToolCall]:
    """Replace each id that is missing or in `used_ids`, and add all ids to `used_ids`."""
    unique_calls = []
    for call in calls:
        number = len(used_ids)
        while not call.id or call.id in used_ids:
            number += 1
            # Nine alphanumeric characters satisfy the strictest server.
            call = replace(call, id=f"call{number:05d}")
        used_ids.add(call.id)
        unique_calls.append(call)
    return unique_calls


def get_call_ids(messages: Iterable[Message]) -> set[str]:
    return {call.id for message in messages for call in message.tool_calls}


def create_error_message(call: ToolCall, text: str) -> Message:
    return Message("tool", text, tool_call_id=call.id, name=call.name, is_error=True)


def pair_calls_with_results(messages: list[Message], used_ids: set[str]) -> list[Message]:
    """Give each call an id that is not in `used_ids`, and one result right after its message."""
    turns: list[tuple[Message, dict[int, Message]]] = []
    open_calls: dict[str, list[tuple[dict[int, Message], int]]] = {}
    for message in messages:
        if message.role != "tool":
            turns.append((message, {}))
            for index, call in reversed(list(enumerate(message.tool_calls))):
                open_calls.setdefault(call.id, []).append((turns[-1][1], index))
        elif candidates := open_calls.get(message.tool_call_id):
            results, index = candidates.pop()
            results[index] = message
        else:
            raise UsageError(
                f"The tool message with id {message.tool_call_id!r} matches no open call. "
                "Put the assistant message before it, and pass one result for each call."
            )
    history: list[Message] = []
    for message, results in turns:
        calls = assign_unique_ids(message.tool_calls, used_ids)
        history.append(replace(message, tool_calls=calls) if calls else message)
        for index, call in enumerate(calls):
            result = results.get(index) or create_error_message(call, "No result was recorded.")
            history.append(replace(result, tool_call_id=call.id, name=call.name))
    return history
