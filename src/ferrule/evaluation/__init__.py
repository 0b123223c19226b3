"""Measure how accurately a model selects tools and their arguments. No tool is ever executed."""

from ferrule.evaluation.cases import Case, Expected
from ferrule.evaluation.comparison import Comparison, compare
from ferrule.evaluation.files import read_cases
from ferrule.evaluation.report import Rate, Report
from ferrule.evaluation.runner import evaluate
from ferrule.evaluation.scoring import Outcome

__all__ = [
    "Case",
    "Comparison",
    "Expected",
    "Outcome",
    "Rate",
    "Report",
    "compare",
    "evaluate",
    "read_cases",
]
