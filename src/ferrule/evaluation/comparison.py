"""Test whether two reports on the same cases differ significantly."""

from typing import Any

from msgspec import Struct

from ferrule.errors import UsageError
from ferrule.evaluation.report import Report, format_case, format_section
from ferrule.evaluation.scoring import Outcome
from ferrule.trace.plain import format_count

SIGNIFICANCE_LEVEL = 0.05


class Comparison(Struct):
    """Report B against report A, on the cases in which neither request failed."""

    cases: int
    gained: list[Outcome]
    """B's outcomes where only B was right."""
    lost: list[Outcome]
    """B's outcomes where only A was right."""

    @property
    def difference(self) -> float:
        """B's fraction of right cases minus A's."""
        return (len(self.gained) - len(self.lost)) / (self.cases or 1)

    @property
    def p_value(self) -> float:
        """The two-sided p-value of McNemar's exact test."""
        discordant_count, coefficient, tail_sum = len(self.gained) + len(self.lost), 1, 0
        for k in range(min(len(self.gained), len(self.lost)) + 1):
            tail_sum += coefficient
            coefficient = coefficient * (discordant_count - k) // (k + 1)
        return min(2 * tail_sum / (1 << discordant_count), 1.0)

    @property
    def significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as JSON data."""
        return {
            "cases": self.cases,
            "gained": [outcome.case.where for outcome in self.gained],
            "lost": [outcome.case.where for outcome in self.lost],
            "difference": self.difference,
            "p_value": self.p_value,
            "significant": self.significant,
        }

    def __str__(self) -> str:
        conclusion = "The difference could be noise"
        if self.significant:
            conclusion = f"B is {'better' if self.difference > 0 else 'worse'}, by more than noise"
        lines = [
            f"B against A on {format_count(self.cases, 'case')}: "
            f"{100 * self.difference:+.1f} points "
            f"({len(self.gained)} gained, {len(self.lost)} lost).",
            f"{conclusion} (p = {self.p_value:.2g}, exact paired test).",
            *format_section("Right only in B", [*map(format_case, self.gained)]),
            *format_section("Right only in A", [*map(format_case, self.lost)]),
        ]
        return "\n".join(lines)


def compare(a: Report, b: Report) -> Comparison:
    """Compare two reports case by case. They must have the same questions in the same order."""
    if _get_questions(a) != _get_questions(b):
        raise UsageError("Reports a and b have different cases. Evaluate the same list for both.")
    pairs = [
        (outcome_a.verdict == "right", outcome_b)
        for outcome_a, outcome_b in zip(a.outcomes, b.outcomes, strict=True)
        if "error" not in (outcome_a.verdict, outcome_b.verdict)
    ]
    changed = [outcome for was_right, outcome in pairs if was_right != (outcome.verdict == "right")]
    return Comparison(
        len(pairs),
        gained=[outcome for outcome in changed if outcome.verdict == "right"],
        lost=[outcome for outcome in changed if outcome.verdict != "right"],
    )


def _get_questions(report: Report) -> list[Any]:
    return [outcome.case.question for outcome in report.outcomes]
