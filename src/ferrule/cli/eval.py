"""`ferrule eval`: measure tool selection on a file of cases, or compare two configurations."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import click
import msgspec
from platformdirs import user_cache_path

from ferrule.agent import Agent
from ferrule.cli import shared_options
from ferrule.cli.agent_options import AgentSettings
from ferrule.cli.error_reporting import ExitCode
from ferrule.cli.streams import print_json, print_output, print_warning, reserve_stdout
from ferrule.evaluation import Case, Outcome, Report, compare, evaluate, read_cases
from ferrule.evaluation.runner import MAX_CONCURRENCY
from ferrule.evaluation.scoring import CaseScorer
from ferrule.trace.plain import format_count, format_line

# A resume file's name is a hash of this text, so it is stored data and no field may be added.
# The keys inside the file distinguish requests that differ in any other option.
_FILE_NAME_TEMPLATE = (
    "Recipe(model={model!a}, dialect={dialect!a}, temperature={temperature!a}, "
    "max_tokens={max_tokens!a}, timeout={timeout!a}, tools={tools!a}, files={files!a}, "
    "mcp={mcp!a}, default_tools={default_tools!a}, instructions={instructions!a}, "
    "max_steps=20, folder='', url_variable='')"
)


def _parse_fraction(text: str) -> float:
    fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= fraction <= 1:
        raise ValueError("give a fraction from 0 to 1, such as 0.9, or a percentage, such as 90%.")
    return fraction


@click.command("eval")
@click.argument("cases_path", metavar="CASES")
@click.argument("tool_files", nargs=-1, metavar="[FILE]...")
@shared_options.model_options
@shared_options.tool_options
@click.option("--vs-tools", multiple=True, metavar="FILE", help="Compare with these tools.")
@click.option("--vs-model", metavar="PROVIDER:MODEL", help="Compare with this model.")
@click.option("--vs-dialect", type=shared_options.DIALECT_CHOICE, help="Compare with this dialect.")
@click.option(
    "-j",
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    metavar="N",
    help="The number of concurrent requests. Default: 4, or 1 on the embedded model.",
)
@click.option(
    "--threshold",
    type=_parse_fraction,
    metavar="FRACTION",
    help="Exit with 1 if the overall rate is lower, as in 0.9 or 90%.",
)
@click.option("--fresh", is_flag=True, help="Discard the responses of an unfinished evaluation.")
@shared_options.json_option
def command(
    cases_path: str,
    tool_files: tuple[str, ...],
    vs_tools: tuple[str, ...],
    vs_model: str | None,
    vs_dialect: str | None,
    concurrency: int | None,
    threshold: float | None,
    fresh: bool,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Measure how accurately a model calls the tools on CASES, a CSV or JSON Lines file.

    No tool is executed. The built-in tools are offered only if no others are specified. A --vs
    option repeats every case with that change, and tests whether the difference is significant.
    """
    reserve_stdout()
    cases = read_cases(cases_path)
    overrides["tools"] = [*tool_files, *(overrides["tools"] or ())] or None
    variants = [AgentSettings.create_for_inspection(overrides)]
    vs_options = {"tools": list(vs_tools), "model": vs_model, "dialect": vs_dialect}
    if changes := {name: value for name, value in vs_options.items() if value}:
        variants.append(AgentSettings.create_for_inspection(overrides | changes))
    agents = [_build_validated_agent(options, cases) for options in variants]
    resume_path = _get_resume_path(cases_path, variants)
    if fresh:
        resume_path.unlink(missing_ok=True)
    with _show_progress(len(cases) * len(agents)) as record_outcome:
        reports = [
            evaluate(
                cases,
                agent.tools,
                agent.model,
                instructions=options.instructions,
                concurrency=concurrency,
                resume=resume_path,
                on_outcome=record_outcome,
            )
            for options, agent in zip(variants, agents, strict=True)
        ]
    _print_reports(reports, variants, as_json)
    if error_count := sum(len(report.errors) for report in reports):
        requests = format_count(error_count, "request")
        print_warning(f"{requests} failed. Run the command again to retry only those.")
        raise click.exceptions.Exit(ExitCode.UNAVAILABLE)
    resume_path.unlink(missing_ok=True)
    if threshold is not None and (score := reports[-1].overall.value or 0) < threshold - 1e-12:
        print_warning(f"The overall rate is {score:.1%}, below the threshold of {threshold:.1%}.")
        raise click.exceptions.Exit(ExitCode.FAILED)


def _build_validated_agent(options: AgentSettings, cases: list[Case]) -> Agent[Any, Any]:
    """Validate `cases` against the tools, so that an error in B precedes any request for A."""
    agent = options.build_agent()
    for case in cases:
        CaseScorer(case, agent.tools)
    return agent


def _get_resume_path(cases_path: str, variants: list[AgentSettings]) -> Path:
    directory = user_cache_path("ferrule", appauthor=False) / "evaluations"
    directory.mkdir(parents=True, exist_ok=True)
    options = ", ".join(map(_FILE_NAME_TEMPLATE.format_map, msgspec.to_builtins(variants)))
    digest = sha256(f"({os.path.realpath(cases_path)!a}, [{options}])".encode()).hexdigest()
    return directory / f"{digest[:32]}.jsonl"


@contextmanager
def _show_progress(case_count: int) -> Iterator[Callable[[Outcome], None]]:
    verdict_counts: Counter[str] = Counter()

    def format_counts(_: object) -> str:
        failures = f", {verdict_counts['error']} failed" if verdict_counts["error"] else ""
        return f"{verdict_counts['right']} right{failures}"

    def record_outcome(outcome: Outcome) -> None:
        verdict_counts[outcome.verdict] += 1
        progress_bar.update(1)

    with click.progressbar(
        length=case_count,
        show_pos=True,
        item_show_func=format_counts,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
    ) as progress_bar:
        yield record_outcome


def _print_reports(reports: list[Report], variants: list[AgentSettings], as_json: bool) -> None:
    match reports:
        case [report] if as_json:
            print_json(report.to_dict())
        case [report]:
            print_output(str(report))
        case [a, b] if as_json:
            print_json({"a": a.to_dict(), "b": b.to_dict(), "comparison": compare(a, b).to_dict()})
        case [a, b]:
            for label, report, options in zip("AB", reports, variants, strict=True):
                files = [format_line(os.path.basename(path)) for path in options.tools]
                print_output(f"{label}: {', '.join([*files, str(report)])}\n\n")
            print_output(str(compare(a, b)))
