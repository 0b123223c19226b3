"""Aggregate scored cases. A failed request is counted separately, and in no rate."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import sqrt
from statistics import median
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from ferrule.completion.history import parse_input
from ferrule.evaluation.scoring import Outcome
from ferrule.messages import Usage
from ferrule.serialization import to_jsonable
from ferrule.trace.plain import (
    format_call,
    format_count,
    format_duration,
    format_line,
)

_Z = 1.959964  # The two-sided 95% quantile of the standard normal distribution.
_MAX_LISTED_ITEMS = 10
_RATE_LABELS = {
    "overall": "Overall",
    "right_tool": "Right tool",
    "right_arguments": "Right arguments",
    "no_call": "Rightly no call",
}


class Rate(Struct, frozen=True):
    """The number of right cases out of `total`."""

    right: int
    total: int

    @classmethod
    def from_results(cls, results: Iterable[bool]) -> Rate:
        counts = Counter(results)
        return cls(counts[True], counts.total())

    @property
    def value(self) -> float | None:
        """The fraction that was right, or None if `total` is 0."""
        return self.right / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% confidence interval."""
        right, total = self.right, self.total
        if not total:
            return 0.0, 1.0
        center = (right + _Z**2 / 2) / (total + _Z**2)
        margin = _Z * sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
        return center - margin if right else 0.0, center + margin if right < total else 1.0

    def __str__(self) -> str:
        if self.value is None:
            return "no cases"
        low, high = self.interval
        return f"{self.value:6.1%}  ({self.right} of {self.total}; 95% CI {low:.0%} to {high:.0%})"


class Report(Struct):
    """The scores of one model with one set of tools. Print it, or take `to_dict()` for JSON."""

    model: str
    dialect: str
    outcomes: list[Outcome]
    """One per case, in the order of the cases."""
    resumed: int = 0
    """The number of responses loaded from the resume file."""

    @property
    def overall(self) -> Rate:
        """Of all cases, those with exactly the expected calls."""
        return Rate.from_results(outcome.verdict == "right" for outcome in self._scored_outcomes)

    @property
    def right_tool(self) -> Rate:
        """Of the cases that expect calls, those with exactly the expected tools."""
        outcomes = (outcome for outcome in self._scored_outcomes if outcome.case.calls)
        return Rate.from_results(
            outcome.verdict in ("right", "wrong_arguments") for outcome in outcomes
        )

    @property
    def right_arguments(self) -> Rate:
        """Of the cases that give arguments, those with the right tools and arguments."""
        return Rate.from_results(
            outcome.verdict == "right"
            for outcome in self._scored_outcomes
            if any(call.args is not None for call in outcome.case.calls)
        )

    @property
    def no_call(self) -> Rate:
        """Of the cases that expect no call, those with none."""
        return Rate.from_results(
            outcome.verdict == "right"
            for outcome in self._scored_outcomes
            if not outcome.case.calls
        )

    @property
    def errors(self) -> list[Outcome]:
        """The cases whose request failed."""
        return [outcome for outcome in self.outcomes if outcome.verdict == "error"]

    @property
    def confusions(self) -> Counter[tuple[str | None, str | None]]:
        """How often one tool was expected and another called. None means no tool."""
        return Counter(pair for outcome in self.outcomes for pair in outcome.confused)

    @property
    def usage(self) -> Usage:
        return sum((outcome.usage for outcome in self.outcomes), Usage())

    @property
    def seconds(self) -> float:
        """The total duration of all requests."""
        return sum(outcome.seconds for outcome in self.outcomes)

    @property
    def _scored_outcomes(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict != "error"]

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as JSON data."""
        rates: dict[str, Rate] = {name: getattr(self, name) for name in _RATE_LABELS}
        return {
            "model": self.model,
            "dialect": self.dialect,
            "cases": len(self.outcomes),
            "errors": len(self.errors),
            "resumed": self.resumed,
            **{
                name: asdict(rate) | {"value": rate.value, "interval": list(rate.interval)}
                for name, rate in rates.items()
            },
            "confusions": [
                {"expected": expected, "called": called, "count": count}
                for (expected, called), count in self.confusions.most_common()
            ],
            "usage": dict(self.usage),
            "seconds": self.seconds,
            "outcomes": to_jsonable([_serialize_outcome(outcome) for outcome in self.outcomes]),
        }

    def __repr__(self) -> str:
        return f"Report({self.model!r}, overall={self.overall!r}, errors={len(self.errors)})"

    def __str__(self) -> str:
        cases = format_count(len(self.outcomes), "case")
        resumed = f", {self.resumed} from an earlier run" if self.resumed else ""
        lines = [f"{format_line(self.model)} ({self.dialect} dialect), {cases}{resumed}"]
        lines += [f"  {label:<16} {getattr(self, name)}" for name, label in _RATE_LABELS.items()]
        if scored := self._scored_outcomes:
            usage, median_seconds = self.usage, median(outcome.seconds for outcome in scored)
            lines += [
                f"  {'Tokens':<16} {usage.input_tokens:,} in, {usage.output_tokens:,} out",
                f"  {'Time':<16} {format_duration(median_seconds)} a case (median), "
                f"{format_duration(self.seconds)} in all",
            ]
        confused = [
            f"{format_line(expected or '(no call)')} -> "
            f"{format_line(called or '(no call)')}: {count}"
            for (expected, called), count in self.confusions.most_common()
        ]
        wrong = [_format_mismatch(outcome) for outcome in scored if outcome.verdict != "right"]
        failed = [
            f"{format_line(outcome.case.where)}: {format_line(outcome.error, 400)}"
            for outcome in self.errors
        ]
        lines += format_section("Confused (expected -> called)", confused)
        lines += format_section("Wrong", wrong)
        lines += format_section("Failed requests, excluded from the rates", failed)
        return "\n".join(lines)


def format_section(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield f"\n{title}:"
        yield from (f"  {item}" for item in items[:_MAX_LISTED_ITEMS])
        if len(items) > _MAX_LISTED_ITEMS:
            yield f"  and {len(items) - _MAX_LISTED_ITEMS:,} more"


def format_case(outcome: Outcome) -> str:
    question = outcome.case.question
    if not isinstance(question, str):
        question = parse_input(question)[-1].content
    return f"{format_line(outcome.case.where)}: {format_line(question, 100)}"


def _format_mismatch(outcome: Outcome) -> str:
    def format_calls(calls: Iterable[Any]) -> str:
        texts = (
            format_line(c.name) if c.args is None else format_call(c.name, c.args) for c in calls
        )
        return "; ".join(texts) or "nothing"

    return (
        f"{format_case(outcome)}\n    expected {format_calls(outcome.case.calls)}\n"
        f"    got      {format_line(outcome.error) or format_calls(outcome.calls)}"
    )


def _serialize_outcome(outcome: Outcome) -> dict[str, Any]:
    case = outcome.case
    return {
        "where": case.where,
        "question": to_builtins(case.question),
        "expected": [asdict(call) for call in case.calls],
        "calls": [{"name": call.name, "args": call.args} for call in outcome.calls],
        "verdict": outcome.verdict,
        "error": outcome.error,
        "usage": dict(outcome.usage),
        "seconds": outcome.seconds,
    }
