"""Score a response against a case. Arguments are compared as the tool would receive them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product, zip_longest
from math import prod
from typing import Any, Literal

from msgspec import Struct

from ferrule.errors import ArgumentError
from ferrule.evaluation.cases import Case, Expected, locate_errors
from ferrule.messages import ToolCall, Usage
from ferrule.tools import AnyTool, Toolset
from ferrule.tools.schemas import format_type

MAX_COMBINATIONS = 1000
_CHOICE_KEYS = ({"any_of"}, {"one_of"}, {"anyOf"}, {"oneOf"})

Verdict = Literal["right", "wrong_tool", "wrong_arguments", "unreadable", "error"]


class CaseResponse(Struct, omit_defaults=True):
    """The model's response to one case. The field names are stored in resume files."""

    calls: list[ToolCall] = []
    usage: Usage = Usage()
    seconds: float = 0.0
    unreadable: str = ""
    """The error message, if the model's calls could not be parsed even after feedback."""
    error: str = ""
    """The error message, if the request failed. Such a case counts in no rate."""


class Outcome(Struct):
    """One scored case."""

    case: Case
    verdict: Verdict
    calls: list[ToolCall]
    """The calls that the model made."""
    confused: list[tuple[str | None, str | None]]
    """Pairs of an expected tool and the tool called in its place. None means no tool."""
    error: str
    usage: Usage
    seconds: float


class CaseScorer:
    """Scores responses to one case. The constructor validates `case` against `tools`."""

    def __init__(self, case: Case, tools: Toolset) -> None:
        self._case = case
        self._tools = tools
        with locate_errors(case.where):
            self._matchers = [_CallMatcher(call, tools) for call in case.calls]

    def score_response(self, response: CaseResponse) -> Outcome:
        calls, error = response.calls, response.error or response.unreadable
        names = [getattr(self._tools.find(call.name), "name", call.name) for call in calls]
        actual, expected = Counter(names), Counter(matcher.tool.name for matcher in self._matchers)
        verdict: Verdict = "right"
        confused: list[tuple[str | None, str | None]] = []
        if error:
            verdict = "error" if response.error else "unreadable"
        elif actual != expected:
            verdict = "wrong_tool"
            confused += zip_longest((expected - actual).elements(), (actual - expected).elements())
        elif not _has_perfect_matching([[*m.find_matches(names, calls)] for m in self._matchers]):
            verdict = "wrong_arguments"
        return Outcome(
            self._case, verdict, calls, confused, error, response.usage, response.seconds
        )


class _CallMatcher:
    """An expected call, with each accepted combination of arguments validated."""

    def __init__(self, call: Expected, tools: Toolset) -> None:
        if (tool := tools.find(call.name)) is None:
            raise ValueError(tools.describe_unknown_tool(call.name))
        self.tool = tool
        self._expected_args = call.args
        choices = {key: _get_choices(tool, key, value) for key, value in (call.args or {}).items()}
        if not 0 < prod(map(len, choices.values())) <= MAX_COMBINATIONS:
            raise ValueError(f"the accepted values must make 1 to {MAX_COMBINATIONS} combinations")
        try:
            self._accepted_args = [
                tool.validate(dict(zip(choices, values, strict=True)))
                for values in product(*choices.values())
                if call.args is not None
            ]
        except ArgumentError as error:
            reason = str(error).partition(": ")[2].partition("\n")[0]
            raise ValueError(
                f"the expected arguments are invalid for {tool.signature}: {reason} "
                "Correct them, or omit them all to check only the tool name"
            ) from None

    def find_matches(self, names: list[str], calls: list[ToolCall]) -> Iterator[int]:
        """Yield the index of each matching call. `names` holds the resolved tool names."""
        for index, (name, call) in enumerate(zip(names, calls, strict=True)):
            with suppress(ArgumentError):
                if name == self.tool.name and self._accepts_args(call.args):
                    yield index

    def _accepts_args(self, args: dict[str, Any]) -> bool:
        if self._expected_args is None:
            return True
        values = self.tool.validate(args)
        # A parameter that both omit is equal, even if its default is the time or a random id.
        omitted = dict.fromkeys(self.tool.args.keys() - args.keys() - self._expected_args.keys())
        return any(_is_equal(values | omitted, other | omitted) for other in self._accepted_args)


def _get_choices(tool: AnyTool, key: str, value: Any) -> list[Any]:
    """Return the accepted values: those under `any_of`, or a list for a non-list parameter."""
    if isinstance(value, dict) and value.keys() in _CHOICE_KEYS:
        (choices,) = value.values()
        return choices if isinstance(choices, list) else [choices]
    if isinstance(value, list):
        type_text = format_type(tool.args.get(key), tool.parameters, depth=3)
        if "[" not in type_text and "any" not in type_text.split(" | "):
            return value
    return [value]


def _is_equal(a: Any, b: Any) -> bool:
    """Compare like `==`, but distinguish True from 1, and compare Pydantic models by field."""
    if type(a) is type(b) and hasattr(type(a), "model_fields"):
        return _is_equal(dict(a), dict(b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_equal, a, b, strict=True))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def _has_perfect_matching(candidates: list[list[int]]) -> bool:
    """Return whether each expected call can be assigned a distinct call among its `candidates`."""
    assignments: dict[int, int] = {}

    def find_augmenting_path(expected_index: int, visited: set[int]) -> bool:
        for index in candidates[expected_index]:
            if index not in visited:
                visited.add(index)
                if index not in assignments or find_augmenting_path(assignments[index], visited):
                    assignments[index] = expected_index
                    return True
        return False

    return all(find_augmenting_path(index, set()) for index in range(len(candidates)))
