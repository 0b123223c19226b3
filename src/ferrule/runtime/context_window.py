"""Truncate the messages of a request to a token budget. The run keeps every result.

The oldest results are shortened first, then the oldest steps are dropped. System messages and
the question stay, and a call never loses its result. The paging tool can read what is omitted.
"""

from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ferrule.messages import Message, estimate_tokens

STUB_CHARS = 80
NOTICE_CHARS = 200
ATTACHMENT_TOKENS = 1000
TARGET_RATIO = 0.7
"""Truncation frees more than is needed, so that prompt caches stay valid for several steps."""


class ContextWindow:
    """The messages of one agent's run, and the subset that is sent to the model."""

    def __init__(self, max_result_chars: int, budget: int | None, paging_tool_name: str) -> None:
        self.budget = budget
        """The maximum tokens of a request, once known."""
        self._token_count = 0
        self._uncounted: list[Message] = []
        self.results: dict[str, str] = {}
        self.is_truncated = False
        self.load_all_messages: Callable[[], list[Message]] | None = None
        """Set while the oldest turns of the conversation are not loaded."""
        self._max_result_chars = max_result_chars
        self._paging_tool_name = paging_tool_name
        self._messages: list[Message] = []
        self._question: Message | None = None
        self._dropped_calls: Counter[str] | None = None
        self._notice: tuple[int, Message] | None = None

    @property
    def token_count(self) -> int:
        """The estimated size of the messages. A run with no budget never needs it."""
        while self._uncounted:
            self._token_count += _count_tokens(self._uncounted.pop())
        return self._token_count

    @property
    def page_chars(self) -> int:
        """The maximum size of one result of the paging tool."""
        available = min(self._max_result_chars - NOTICE_CHARS, (self.budget or 80_000) // 4)
        return max(available, STUB_CHARS)

    def add_messages(self, messages: list[Message], *, has_question: bool = False) -> None:
        """Append `messages`. With `has_question`, their last user message is never dropped."""
        for message in messages:
            if message.role == "tool":
                self.results[message.tool_call_id] = message.content
                if len(message.content) > self._max_result_chars:
                    message = self._truncate_result(message, self._max_result_chars)
                    self.is_truncated = True
            elif has_question and message.role == "user":
                self._question = message
            self._messages.append(message)
            self._uncounted.append(message)

    def add_unloaded_results(self, messages: list[Message]) -> None:
        """Make the results in `messages` readable. Their ids may collide with loaded ones."""
        known_texts = set(self.results.values())
        for index, message in enumerate(messages):
            if message.role == "tool" and message.content not in known_texts:
                self.results[f"earlier-{index}"] = message.content
        self.load_all_messages = None

    def get_messages(self) -> list[Message]:
        messages = self._messages.copy()
        if self._notice:
            messages[self._notice[0]] = self._notice[1]
        return messages

    def truncate_to_budget(self, reserved_tokens: int) -> str:
        """Fit in `budget` minus `reserved_tokens` if possible, and return a note for the trace."""
        if self.budget is None or self.token_count + reserved_tokens <= self.budget:
            return ""
        available = self.budget - reserved_tokens
        last_step_index = len(self._messages)
        for index, message in enumerate(self._messages):
            if message.role == "assistant":
                last_step_index = index
            elif message is self._question:
                last_step_index = len(self._messages)
        result_indexes = [i for i, message in enumerate(self._messages) if message.role == "tool"]
        shortened_count = 0
        for index in result_indexes:
            if index < last_step_index and self._token_count > available * TARGET_RATIO:
                shortened_count += self._shorten_result(index, 0)
        latest_indexes = [index for index in result_indexes if index > last_step_index]
        if self._token_count > available and latest_indexes:
            pinned_tokens = sum(map(_count_tokens, filter(self._is_pinned, self._messages)))
            share = int((available - pinned_tokens) * TARGET_RATIO / len(latest_indexes))
            shortened_count += sum(self._shorten_result(index, share) for index in latest_indexes)
        dropped_count = 0
        if self._token_count > available * (TARGET_RATIO + 1) / 2:
            end_index = last_step_index if latest_indexes else len(self._messages)
            dropped_count = self._drop_oldest(available * TARGET_RATIO, end_index)
        if not (shortened_count or dropped_count):
            return ""
        self._update_notice()
        return (
            f"truncated the context: {shortened_count} results shortened, "
            f"{dropped_count} messages dropped"
        )

    def _is_pinned(self, message: Message) -> bool:
        return message.role == "system" or message is self._question

    def _shorten_result(self, index: int, target_tokens: int) -> bool:
        message = self._messages[index]
        old_tokens = _count_tokens(message)
        max_chars = len(message.content) * target_tokens // old_tokens - NOTICE_CHARS
        shortened = self._truncate_result(message, max(max_chars, STUB_CHARS))
        shortened = replace(shortened, images=(), files=())
        new_tokens = _count_tokens(shortened)
        if new_tokens >= old_tokens:
            return False
        self.is_truncated = True
        self._messages[index] = shortened
        self._token_count += new_tokens - old_tokens
        return True

    def _truncate_result(self, message: Message, max_chars: int) -> Message:
        call_id = message.tool_call_id
        text = self.results[call_id]
        if len(text) <= max_chars:
            return message
        notice = (
            f"[{len(text) - max_chars} more characters. To see them, call {self._paging_tool_name} "
            f'with id "{call_id}" and offset {max_chars}, or with search.]'
        )
        return replace(message, content=f"{text[:max_chars]}\n{notice}")

    def _drop_oldest(self, target_tokens: float, end_index: int) -> int:
        """Drop messages before `end_index` with their results. A user message comes first after."""
        kept: list[Message] = []
        dropped_calls = self._dropped_calls = self._dropped_calls or Counter()
        dropped_count = 0
        is_dropping = has_user_message = False
        for index, message in enumerate(self._messages):
            if message.role != "tool":
                is_orphan = (
                    dropped_count > 0 and not has_user_message and message.role == "assistant"
                )
                is_excess = self._token_count > target_tokens or is_orphan
                is_dropping = is_excess and index < end_index and not self._is_pinned(message)
                dropped_count += is_dropping
            if is_dropping:
                self._token_count -= _count_tokens(message)
                dropped_calls.update(call.name for call in message.tool_calls)
            else:
                kept.append(message)
                has_user_message |= message.role == "user"
        self._messages = kept
        self.is_truncated |= bool(dropped_calls)
        return dropped_count

    def _update_notice(self) -> None:
        """List the dropped calls in the first result, so that the model does not repeat them."""
        self._notice = None
        index = next((i for i, m in enumerate(self._messages) if m.role == "tool"), None)
        if self._dropped_calls and index is not None:
            counts = self._dropped_calls.most_common(10)
            content = (
                f"{self._messages[index].content}\n[Earlier calls are left out to save room: "
                f"{', '.join(f'{name} x{count}' for name, count in counts)}. "
                f"{self._paging_tool_name} can search their results.]"
            )
            self._notice = index, replace(self._messages[index], content=content)


def _count_tokens(message: Message) -> int:
    tokens = 4 + estimate_tokens(message.content)
    tokens += ATTACHMENT_TOKENS * (len(message.images) + len(message.files))
    for call in message.tool_calls:
        tokens += 16 + (len(call.name) + len(msgspec.json.encode(call.args))) // 3
    return tokens + estimate_tokens(message.reasoning) if message.reasoning else tokens
