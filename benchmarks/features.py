"""Time Ferrule's features at a usual size and at ten times that. Needs the `test` extra."""

import argparse
import gc
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from feature_cases import code_mode, operations, runs, web
from feature_cases.fixtures import MODES, create_fixtures
from harness.report import describe_machine, format_number, format_table, publish_section


def get_sizes(case):
    return (case.size, 10 * case.size) if case.size else (0,)


def format_sizes(case):
    return " / ".join(f"{size:,}" for size in get_sizes(case) if size)


def measure_cells(case, argument_lists, round_count, scale):
    """Return a cell for each argument list. Rounds interleave, so drift affects all equally."""
    samples, sizes = defaultdict(list), get_sizes(case)
    gc.freeze()  # Or each measurement would start by traversing every imported module.
    for _ in range(round_count):
        for arguments in argument_lists:
            for size in sizes:
                samples[arguments, size].append(case.measure(*arguments, size))
    return [
        " / ".join(format_number(median(samples[arguments, size]) * scale) for size in sizes)
        for arguments in argument_lists
    ]


def build_unit_table(cases, columns, round_count):
    rows = []
    for case in cases:
        for column in case.columns:
            case.measure(column, 2)
        measured = measure_cells(case, [(each,) for each in case.columns], round_count, 1e6)
        cells = dict(zip(case.columns, measured, strict=True))
        rows.append([case.label, format_sizes(case), *(cells.get(each, "") for each in columns)])
    return rows and format_table(["CPU (µs)", "Sizes", *(f"`{each}`" for each in columns)], rows)


def build_operation_table(cases, round_count):
    rows = [
        [case.label, format_sizes(case), *measure_cells(case, [()], round_count, 1e3)]
        for case in cases
    ]
    return rows and format_table(["Operation", "Sizes", "CPU, unless stated (ms)"], rows)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], help="parts of the rows' labels")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--postgres", metavar="URL", help="a disposable database to measure too")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    if options.write and not ("" in options.rows and options.postgres):
        parser.error("--write needs every row, and --postgres")
    return options


def main():
    options = parse_options()

    def is_selected(label):
        return any(text.lower() in label.lower() for text in options.rows)

    def select_cases(*generators):
        return [case for each in generators for case in each(fixtures) if is_selected(case.label)]

    with ExitStack() as stack:
        fixtures = create_fixtures(stack, options.postgres)
        run_cases = select_cases(runs.generate_run_cases, code_mode.generate_code_mode_cases)
        operation_cases = select_cases(
            operations.generate_agent_cases,
            operations.generate_file_cases,
            operations.generate_command_cases,
        )
        sections = [
            build_unit_table(run_cases, MODES, options.rounds),
            build_unit_table(select_cases(web.generate_web_cases), web.ENDPOINTS, options.rounds),
            build_operation_table(operation_cases, options.rounds),
            is_selected("Code mode") and code_mode.compare_input_tokens(fixtures.url),
            is_selected("Tool search") and operations.compare_request_sizes(fixtures.url),
            describe_machine(),
        ]
    publish_section("features", "\n\n".join(filter(None, sections)), options.write)


if __name__ == "__main__":
    main()
