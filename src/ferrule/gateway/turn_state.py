"""Carry reasoning, signatures and rejected calls from a response to the next request.

The state of a turn is encoded as a token, in a field that the client's protocol returns unchanged.
Many clients drop such fields, so the token is also cached under the id of each call. That id must
be unique among all clients, or one client would receive another's reasoning.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ferrule.dialects.json_values import parse_exact_number
from ferrule.gateway.cache import SizedCache
from ferrule.messages import Message, ToolCall
from ferrule.providers.json_codec import encode_json

TOKEN_PREFIX = "ferrule."
"""Alone, it is the signature of reasoning that has no state."""
_CACHE_BYTES = 32 * 1024 * 1024
_ENTRY_OVERHEAD_BYTES = 256
_RANDOM_ID = re.compile(r"[\w-]{0,20}?(?=[A-Za-z]*\d)[A-Za-z0-9]{20,}", re.ASCII)
_DERIVABLE_KEYS = {
    *("origin", "reasoning", "reasoning_content", "content", "text", "stop_sequence"),
    *("annotations", "layout", "messages", "call_item_ids"),
}
"""The keys of `Message.extra` that no provider requires back after a final answer."""


class TurnState(Struct, array_like=True):
    reasoning: str
    extra: dict[str, dict[str, Any]] | None
    calls: dict[str, tuple[str, dict[str, dict[str, Any]] | None]]
    """The upstream id and the `extra` of each call, by the id that the client received."""
    rejected_calls: list[tuple[int, ToolCall]] = []
    """Each call that the client did not receive, and its index in the response."""
    feedback: str = ""
    """The error text for the model about a call that could not be parsed."""


_decode_state = msgspec.json.Decoder(TurnState, float_hook=parse_exact_number).decode


class TurnStateStore:
    def __init__(self) -> None:
        self._tokens = SizedCache[str, str](_CACHE_BYTES)

    def save_state(self, message: Message, feedback: str) -> tuple[Message, str]:
        """Return `message` as the client receives it, and its token, or "" if it needs none."""
        state = TurnState(message.reasoning, message.extra, {}, feedback=feedback)
        calls = []
        for index, call in enumerate(message.tool_calls):
            if call.problem:
                state.rejected_calls.append((index, call))
                continue
            client_id = call.id if _RANDOM_ID.fullmatch(call.id) else f"call_{token_hex(12)}"
            state.calls[client_id] = call.id, call.extra
            calls.append(replace(call, id=client_id))
        is_required = feedback or state.rejected_calls or _has_required_state(message)
        if not is_required and calls == message.tool_calls:
            return message, ""
        # A replaced id alone is only cached, because an upstream also accepts the client's id.
        token = TOKEN_PREFIX + urlsafe_b64encode(encode_json(state)).decode()
        for call in calls:
            self._tokens.put(call.id, token, len(token) // len(calls) + _ENTRY_OVERHEAD_BYTES)
        return replace(message, tool_calls=calls), token if is_required else ""

    def restore_state(
        self, message: Message, token: str, upstream_ids: dict[str, str]
    ) -> TurnState | None:
        """Update the assistant `message` in place, and add its calls to `upstream_ids`."""
        state = _decode_token(token)
        for call in message.tool_calls:
            if state is None and (cached_token := self._tokens.get(call.id)):
                state = _decode_token(cached_token)
        if state is None:
            return None
        message.reasoning, message.extra = state.reasoning, state.extra
        for call in message.tool_calls:
            if entry := state.calls.get(call.id):
                upstream_ids[call.id] = entry[0]
                call.id, call.extra = entry
        for index, call in state.rejected_calls:
            message.tool_calls.insert(index, call)
        return state


def is_token(value: object) -> bool:
    return isinstance(value, str) and value.startswith(TOKEN_PREFIX)


def _decode_token(token: str) -> TurnState | None:
    if len(token) <= len(TOKEN_PREFIX):
        return None
    try:
        data = urlsafe_b64decode(token.removeprefix(TOKEN_PREFIX))
        state = _decode_state(data)
    except ValueError, RecursionError:
        return None
    # Only the decoders' entries, which have an origin, may come back from a client.
    return state if all("origin" in entry for entry in (state.extra or {}).values()) else None


def _has_required_state(message: Message) -> bool:
    if message.tool_calls and message.reasoning:
        return True
    for protocol, extra in (message.extra or {}).items():
        has_opaque_block = any(isinstance(slot, dict) for slot in extra.get("layout", ()))
        if has_opaque_block or extra.keys() - _DERIVABLE_KEYS:
            return True
        if message.tool_calls and protocol != "responses":
            return True
    # The id of a Responses item is required only beside its reasoning item.
    return any(call.extra and "responses" not in call.extra for call in message.tool_calls)
