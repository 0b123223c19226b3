"""Assemble streamed fragments into tool calls, however a server indexes, names or resends them.

A new id starts a new call. Fragments are concatenated first, and treated as resent only if the
result does not parse. An incomplete value is never closed. Consecutive objects, such as
`{}{"a": 1}`, are left for the dialect to repair, as in a non-streamed response.
"""

from collections.abc import Collection
from itertools import pairwise
from typing import Any, NamedTuple

from ferrule.errors import ReplyError
from ferrule.providers.backend import (
    MAX_CALLS_PER_REPLY,
    MAX_NESTING,
    ArgumentsDelta,
    RawToolCall,
)
from ferrule.providers.json_codec import decode_object, encode_json


class ToolCallDelta(NamedTuple):
    """One entry of a `tool_calls` array. Any field may be empty."""

    call_index: Any = None
    id: str = ""
    name: str = ""
    arguments: Any = None
    extra: dict[str, Any] | None = None


class PartialToolCall:
    """A call whose fragments are still arriving."""

    def __init__(
        self, index: Any = None, id: str = "", original: PartialToolCall | None = None
    ) -> None:
        self.index, self.id, self.name = index, id, ""
        self.original = original
        """The complete call with the same name and id, of which this may be a duplicate."""
        self.extra: dict[str, Any] | None = None
        self.fragments: list[str] = []
        self.value: dict[str, Any] | None = None
        """The arguments, once they form a complete object."""
        self.is_server_parsed = False
        """Whether the server sent an object, which it may have closed itself."""
        self._scanned_count = self._depth = 0
        self._in_string = self._is_invalid = False
        self._emitted: list[str] = []
        self._emitted_length = self._consumed_count = 0

    def append_fragment(self, fragment: str) -> None:
        self.fragments.append(fragment)
        if not (self.value or self._is_invalid) and fragment.rstrip()[-1:] == "}":
            self._scan_fragments()

    def _scan_fragments(self) -> None:
        """Count braces in the new fragments only, so that the arguments are parsed once."""
        parts = _split_at_quotes("".join(self.fragments[self._scanned_count :]))
        unquoted = "".join(parts[self._in_string :: 2])
        self._scanned_count = len(self.fragments)
        self._in_string ^= len(parts) % 2 == 0
        self._depth += unquoted.count("{") - unquoted.count("}")
        if self._depth <= 0 and not self._in_string:
            self.value = decode_object("".join(self.fragments))
            self._is_invalid = self.value is None

    def get_arguments(self, is_truncated: bool) -> str:
        """Return the concatenated fragments, or the last one if it resends the others."""
        joined = "".join(self.fragments)
        if len(self.fragments) < 2 or decode_object(joined) is not None:
            return joined
        *earlier, last = [fragment for fragment in self.fragments if fragment.strip()] or [joined]
        if not is_truncated and decode_object(last) and earlier:
            if all(self.is_snapshot_of(a, b) for a, b in pairwise([*earlier, last])):
                return last
            if _remove_whitespace(last).startswith(_remove_whitespace("".join(earlier))):
                return last
        return joined

    def take_new_text(self) -> str:
        """Return the argument text since the last call, without placeholders and resent text."""
        start = len(self._emitted)
        for fragment in self.fragments[self._consumed_count :]:
            if not self._emitted and fragment.strip() in ("", "{}"):
                continue
            if len(fragment) >= self._emitted_length:
                fragment = fragment.removeprefix("".join(self._emitted))
            self._emitted.append(fragment)
            self._emitted_length += len(fragment)
        self._consumed_count = len(self.fragments)
        return "".join(self._emitted[start:])

    def is_snapshot_of(self, earlier: str, later: str) -> bool:
        """Return whether `later` resends and extends `earlier`, which the server may close."""
        return later.startswith(earlier.rstrip('"]} ') if self.id else earlier)

    def is_duplicate(self) -> bool:
        if self.original is None:
            return False
        if self.value is not None:
            return self.value in ({}, self.original.value)
        return not "".join(self.fragments).lstrip().startswith("{")

    def build_call(self, is_truncated: bool = False) -> RawToolCall:
        return RawToolCall(self.name, self.get_arguments(is_truncated), self.id, self.extra)


class ToolCallAccumulator:
    """The calls of one streamed response. `tool_names` are the names in the request."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self.calls: list[PartialToolCall] = []
        self._tool_names = tool_names
        self._by_index: dict[Any, PartialToolCall] = {}
        """Each call is also its own key, which is what `infer_indexes` returns."""
        self._by_id: dict[str, PartialToolCall] = {}
        self._emitted_count = 0
        self._batch: list[PartialToolCall] = []
        """The calls that started in the last array that started any."""
        self._batch_end = 0

    def add_delta(self, delta: ToolCallDelta) -> tuple[PartialToolCall, bool]:
        """Return the call that `delta` belongs to, and whether it was complete before."""
        index, id, name, fragment, extra = delta
        is_object = isinstance(fragment, dict)
        if type(fragment) is not str:
            fragment = "" if fragment is None else encode_json(fragment).decode()
        call = self._find_call(index, id, name, fragment)
        was_complete = bool(call.value and call.name)
        call.is_server_parsed |= is_object
        if id and not call.id:
            call.id, self._by_id[id] = id, call
        if name and name != call.name:
            call.name = name if name.startswith(call.name) else call.name + name
        if fragment:
            call.append_fragment(fragment)
        call.extra = extra or call.extra
        return call, was_complete

    def try_append(self, index: Any, fragment: str) -> bool:
        """Append `fragment` if it cannot complete its call. This is the fast path."""
        call = self._by_index.get(index)
        if call is None or not fragment or fragment.rstrip()[-1:] == "}":
            return False
        call.fragments.append(fragment)
        return True

    def infer_indexes(self, deltas: list[ToolCallDelta]) -> list[ToolCallDelta]:
        """Give each entry of one array that has no index and no id the call at its position."""
        if len(self.calls) > self._batch_end:
            self._batch, self._batch_end = self.calls[self._batch_end :], len(self.calls)
        targets = self._get_positional_targets(len(deltas))
        result = []
        for position, delta in enumerate(deltas):
            if delta.call_index is None and not delta.id:
                target = targets[position] if targets else None
                if target and (not delta.name or (len(deltas) > 1 and delta.name == target.name)):
                    delta = delta._replace(call_index=target)
                elif delta.name and position:
                    delta = delta._replace(call_index=object())  # No call has this index.
            result.append(delta)
        return result

    def _get_positional_targets(self, count: int) -> list[PartialToolCall]:
        if len(self._batch) <= count:
            return self.calls[-count:] if len(self.calls) >= count else []
        # An array shorter than the batch omits the calls that are complete or not started.
        incomplete = [call for call in self._batch if call.value is None]
        started = [call for call in incomplete if call.fragments]
        candidates = (started, incomplete, self._batch[-count:])
        return next(calls for calls in candidates if len(calls) >= count)

    def _find_call(self, index: Any, id: str, name: str, fragment: str) -> PartialToolCall:
        last = self.calls[-1] if self.calls else None
        call = last if index is None else self._by_index.get(index)
        same_id = self._by_id.get(id)
        if same_id and not (call and call.id == id):
            call = same_id if not name or index in (None, same_id.index) else call
        if call is None:
            # Some servers increment the index for each fragment.
            is_continuation = last and last.value is None and not (id or name)
            return last if last and is_continuation else self._start_call(index, id)
        may_start = not fragment or fragment.lstrip().startswith("{")
        if id and call.id and id != call.id:
            # Some servers generate an id for every fragment, even with the name.
            if name:
                is_continuation = name == call.name and not may_start
            else:
                is_continuation = not (call.value and may_start)
            return call if is_continuation else self._start_call(index, id)
        if name and call.name and name != call.name:
            return call if self._continues_name(call, name) else self._start_call(index, id)
        if name and call.name and call.value and may_start:
            return self._start_call(index, id or call.id, original=call)
        return call

    def _continues_name(self, call: PartialToolCall, name: str) -> bool:
        names = self._tool_names
        joined = name if name.startswith(call.name) else call.name + name
        if call.value is not None and call.name in names:
            return False
        if any(tool_name.startswith(joined) for tool_name in names):
            return True
        return not call.fragments and call.name not in names and name not in names

    def _start_call(
        self, index: Any, id: str, original: PartialToolCall | None = None
    ) -> PartialToolCall:
        check_call_count(len(self.calls) // 2)  # Each call may have a duplicate.
        call = PartialToolCall(index, id, original)
        self._by_index[index] = self._by_index[call] = call
        if id:
            self._by_id[id] = call
        self.calls.append(call)
        return call

    def take_arguments_delta(self, call: PartialToolCall) -> list[ArgumentsDelta]:
        """Return the new argument text of `call`, unless it may be a duplicate."""
        may_be_duplicate = call.original and (call.value is None or call.is_duplicate())
        if not call.name or may_be_duplicate or not (text := call.take_new_text()):
            return []
        earlier_calls = self.calls[: self.calls.index(call)]
        index = sum(not earlier.is_duplicate() for earlier in earlier_calls)
        return [ArgumentsDelta(index, call.name, text)]

    def take_completed_calls(self) -> list[RawToolCall]:
        """Return the calls that have become complete, up to the first incomplete one."""
        completed = []
        while self._emitted_count < len(self.calls):
            call = self.calls[self._emitted_count]
            has_successor = call is not self.calls[-1]
            if not (has_successor and call.original and not call.fragments):
                if not call.name or call.value is None or not (call.value or has_successor):
                    break
                if not call.is_duplicate():
                    completed.append(call.build_call())
            self._emitted_count += 1
        return completed

    def build_calls(self, is_truncated: bool) -> list[RawToolCall]:
        """Return every call, complete or not. `is_truncated` means a token limit was reached."""
        calls: dict[PartialToolCall, RawToolCall] = {}
        for partial in self.calls:
            original = calls.get(partial.original) if partial.original else None
            if partial.is_duplicate():
                if original and partial.extra:
                    original.extra = partial.extra
                continue
            calls[partial] = call = partial.build_call(is_truncated)
            if (
                partial.original
                and original
                and partial.is_snapshot_of(original.arguments, call.arguments)
            ):
                del calls[partial.original]
        for partial, call in calls.items():
            if is_truncated and partial.is_server_parsed:
                call.arguments = partial.value
        return list(calls.values())


def is_placeholder(arguments: Any) -> bool:
    """Return whether `arguments` is null, blank or an empty object."""
    if isinstance(arguments, str):
        return arguments.strip() in ("", "{}", "null")
    return arguments is None or arguments == {}


def check_call_count(count: int) -> None:
    if count > MAX_CALLS_PER_REPLY:
        raise ReplyError(f"the response exceeds the limit of {MAX_CALLS_PER_REPLY} tool calls.")


def check_nesting(value: Any) -> None:
    """Raise `ReplyError` if `value`, as JSON text or data, is nested deeper than the limit."""
    text = value if isinstance(value, str) else encode_json(value).decode()
    if text.count("{") + text.count("[") <= MAX_NESTING:
        return
    depth = 0
    for character in "".join(_split_at_quotes(text)[::2]):
        if character in "]}":
            depth -= 1
        elif character in "[{" and (depth := depth + 1) > MAX_NESTING:
            raise create_nesting_error()


def create_nesting_error() -> ReplyError:
    return ReplyError(f"the response nests deeper than the limit of {MAX_NESTING} levels.")


def _split_at_quotes(text: str) -> list[str]:
    return text.replace("\\\\", "").replace('\\"', "").split('"')


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
