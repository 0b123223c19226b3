"""The result of a finished run."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

from msgspec.structs import replace

from ferrule.data_struct import DataStruct
from ferrule.events import CallResult, Event
from ferrule.messages import Message, Usage
from ferrule.runtime.emitter import copy_event
from ferrule.serialization import to_jsonable
lazy from ferrule.trace.page import fragment


class Result[Output = Any](DataStruct, dict=True):
    """The output of a run, with its messages, calls and usage."""

    output: Output
    """The answer text, or a value of the agent's `output_type`."""
    usage: Usage
    """The tokens used, including those of sub-agents."""
    run_id: str

    @classmethod
    def from_run(
        cls,
        output: Output,
        messages: list[Message] | Callable[[], list[Message]],
        usage: Usage,
        run_id: str,
        events: list[Event],
    ) -> Self:
        """Return a result that builds its `messages` and `events` when they are first read."""
        result = cls(output, usage, run_id)
        vars(result).update(_messages=messages, _events=events)
        return result

    @cached_property
    def messages(self) -> list[Message]:
        """The whole conversation without the instructions, for the next run's `history`."""
        source = vars(self)["_messages"]
        messages: list[Message] = source() if callable(source) else source
        return messages

    @cached_property
    def events(self) -> list[Event]:
        """The stored events of the run."""
        return [copy_event(event) for event in vars(self)["_events"]]

    @property
    def calls(self) -> list[CallResult]:
        """Each call that the agent executed, with its `name`, `args` and `result`."""
        return get_executed_calls(self.events)

    def keys(self) -> tuple[str, ...]:
        return "output", "messages", "calls", "usage", "run_id", "events"

    def __getitem__(self, key: str) -> Any:
        # FastAPI's own encoder would convert a Decimal to a float.
        return to_jsonable(self.output) if key == "output" else super().__getitem__(key)

    def __replace__(self, **changes: Any) -> Self:
        result = replace(self, **changes)
        vars(result).update(vars(self))
        return result

    __copy__ = __replace__

    def __reduce__(self) -> tuple[Any, ...]:
        return Result.from_run, (self.output, self.messages, self.usage, self.run_id, self.events)

    def __str__(self) -> str:
        return str(self.output)

    def __repr__(self) -> str:
        calls = [call.name for call in self.calls]
        return f"Result(output={self.output!r}, calls={calls}, run_id={self.run_id!r})"

    def _repr_html_(self) -> str:
        return fragment(self.events)


def get_executed_calls(events: Iterable[Event]) -> list[CallResult]:
    """Return the calls that the root agent executed."""
    return [each for each in events if isinstance(each, CallResult) and each.ran and not each.path]
