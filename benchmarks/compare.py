"""Compare Ferrule with its peers, interleaved, against one loopback server.

python benchmarks/compare.py --baseline d291d4a
python benchmarks/compare.py --only ferrule lm15 stdlib --rows step burst-sync --rounds 3
"""

import argparse
import json
import math
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from statistics import median
from subprocess import PIPE
from typing import NamedTuple

from harness import environments
from harness.environments import CONTESTANTS
from harness.report import (
    DOCS_PAGE,
    ROOT,
    describe_machine,
    format_number,
    format_table,
    publish_section,
    render_chart,
)
from harness.server import start_server
from harness.workloads import TIMEOUT_SECONDS

ROW_BUDGET_SECONDS = {"framework": 1.5, "client": 2.5}
"""A peer that has spent this long on a row skips its remaining rounds."""
BASELINE_TOLERANCE = 1.15
FRAMEWORK_TARGET = 10
FLOOR_TOLERANCE = 1.15
RUNS_PER_SECOND = "runs per CPU second"
UNIT_SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6}
COLD_START_SCRIPT = """
from contestants.with_{} import Runner
from harness.functions import THREE_FUNCTIONS
assert Runner({!r}, THREE_FUNCTIONS).run("job add 2 7") == "Answer 7."
"""


class Row(NamedTuple):
    label: str
    unit: str
    target: float | str | None = None
    """The minimum ratio to the fastest library, "floor", or the maximum wall time in seconds."""
    workload: dict = {}
    divisor: int = 1
    has_framework_target: bool = False


def create_rows(name, row, method, kind, size):
    """Return `row` for the sync `method` and for its async counterpart."""
    return {
        f"{name}-{suffix}": row._replace(
            label=f"{row.label}, {suffix}",
            workload={"kind": kind, "mode": mode, "size": size},
            divisor=1 if row.unit == "s" else size,
            has_framework_target=method == "run",
        )
        for suffix, mode in (("sync", method), ("async", f"a{method}"))
    }


CONCURRENT = {"kind": "concurrent", "mode": "arun", "concurrency": 200}
ROWS = {
    "cold": Row("Cold process: import, 3 tools, a 2-step run", "ms", 2, has_framework_target=True),
    "memory": Row("Its peak memory", "MB"),
    **create_rows("step", Row("A step of 20, with 10 tools", "ms", 2), "run", "add", 20),
    **create_rows("long", Row("A step of 200, with 2 KB results", "ms", 4), "run", "fetch", 200),
    **create_rows("burst", Row("A chunk of 5,000 in a burst", "µs", 10), "stream", "burst", 5000),
    **create_rows("paced", Row("A chunk, 2 ms apart", "µs", "floor"), "stream", "paced", 250),
    "concurrent-async": Row(
        "200 concurrent runs, async tools", RUNS_PER_SECOND, 1.3, CONCURRENT, 200, True
    ),
    "concurrent-sync": Row(
        "200 concurrent runs, sync tools",
        RUNS_PER_SECOND,
        None,
        CONCURRENT | {"sync_tools": True},
        200,
        True,
    ),
    **create_rows("arguments", Row("A 40-byte argument delta", "µs"), "stream", "save", 5000),
    "define": Row("Defining a tool, with its schema", "µs", None, {"kind": "define"}),
    **create_rows(
        "early", Row("Wall time of 4 calls streamed over 1 s", "s", 1.15), "stream", "wait", 4
    ),
    "size": Row("Installed size, with bytecode", "MB"),
    "size-bare": Row("Installed size, without bytecode", "MB"),
}


class Worker:
    """Takes one contestant's measurements, in a process that stays warm between them."""

    def __init__(self, name, url):
        self.name, self.url, self.process = name, url, None
        self.module = "ferrule" if name == "baseline" else name

    def measure_row(self, row):
        """Return seconds or bytes, None if the mode is unsupported, or infinity on timeout."""
        if row.startswith("size"):
            return environments.measure_installed_bytes(self.name, include_bytecode=row == "size")
        if row in ("cold", "memory"):
            script = COLD_START_SCRIPT.format(self.module, self.url)
            if row == "memory" and sys.platform == "linux":
                return environments.measure_peak_memory(self.name, script)
            process = environments.start_python(self.name, "-c", script)
            return environments.wait_for_usage(process)[row == "memory"]
        if not self.process:
            arguments = "-m", "harness.workloads", self.module, self.url
            self.process = environments.start_python(self.name, *arguments, stdin=PIPE, stdout=PIPE)
        print(json.dumps(ROWS[row].workload), file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            return json.loads(line)
        if self.process.wait() != -signal.SIGALRM:
            sys.exit(f"{self.name} failed in row {row}.")
        self.close()
        return math.inf

    def close(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.process = None


def measure_medians(names, rows, round_count):
    """Return the median seconds or bytes per unit of work, by row and contestant."""
    medians = {}
    with start_server() as (url, _), ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(name, url))) for name in names]
        for row in rows:
            samples, elapsed = defaultdict(list), Counter()
            # Sizes, and wall time that consists of sleeps, barely vary between rounds.
            for _ in range(1 if ROWS[row].unit in ("MB", "s") else round_count):
                for worker in workers:
                    budget = ROW_BUDGET_SECONDS.get(CONTESTANTS[worker.name].category, math.inf)
                    if elapsed[worker] < budget:
                        started_at = time.monotonic()
                        if (value := worker.measure_row(row)) is not None:
                            samples[worker.name].append(value / ROWS[row].divisor)
                        elapsed[worker] += time.monotonic() - started_at
                workers.append(workers.pop(0))
            medians[row] = {name: median(values) for name, values in samples.items()}
            cells = {name: format_cell(ROWS[row], value) for name, value in medians[row].items()}
            print(row, cells, file=sys.stderr)
    return medians


def compare_with_best(values, *categories):
    """Return Ferrule's ratio to the best peer in `categories` and that peer's title, or None."""
    peers = [name for name in values if CONTESTANTS[name].category in categories]
    if "ferrule" in values and peers:
        best = min(peers, key=values.get)
        return values[best] / values["ferrule"], CONTESTANTS[best].title
    return None


def format_cell(row, value):
    if value is None:
        return ""
    if value == math.inf:
        return f"over {TIMEOUT_SECONDS} s"
    return format_number(
        1 / value if row.unit == RUNS_PER_SECOND else value * UNIT_SCALES[row.unit]
    )


def format_target(row, values, ratio):
    if row.target is None or (row.target == "floor" and "stdlib" not in values):
        return ""
    if row.target == "floor":
        text = f"the floor + {FLOOR_TOLERANCE - 1:.0%}"
        is_met = values["ferrule"] <= values["stdlib"] * FLOOR_TOLERANCE
    elif row.unit == "s":
        text, is_met = f"{row.target} s", values["ferrule"] <= row.target
    else:
        text, is_met = f"{row.target}x", ratio >= row.target
    return text if is_met else f"{text}, missed"


def format_results(names, medians):
    lines = []
    for name, values in medians.items():
        row, verdict = ROWS[name], ["", "", "", ""]
        if comparison := compare_with_best(values, "client", "framework"):
            ratio, title = comparison
            verdict[:3] = title, f"**{ratio:.1f}x**", format_target(row, values, ratio)
        if comparison := compare_with_best(values, "framework"):
            is_missed = row.has_framework_target and comparison[0] < FRAMEWORK_TARGET
            verdict[3] = f"{comparison[0]:.1f}x" + f", under {FRAMEWORK_TARGET}x" * is_missed
        cells = [format_cell(row, values.get(contestant)) for contestant in names]
        lines.append([f"{row.label} ({row.unit})", *cells, *verdict])
    titles = [CONTESTANTS[name].title for name in names]
    header = ["Workload", *titles, "Best library", "Ratio", "Target", "Ratio to best framework"]
    return format_table(header, lines)


def format_baseline_ratios(medians):
    """Return Ferrule's cost on each row as a multiple of the baseline's."""
    lines = []
    for name, values in medians.items():
        row, ratio = ROWS[name], values["ferrule"] / values["baseline"]
        cells = [format_cell(row, values[contestant]) for contestant in ("ferrule", "baseline")]
        verdict = f"{ratio:.2f}" + ", regression" * (ratio > BASELINE_TOLERANCE)
        lines.append([f"{row.label} ({row.unit})", *cells, verdict])
    return format_table(["Workload", "Ferrule", "Baseline", "Relative cost"], lines)


def parse_options():
    names = [name for name in CONTESTANTS if name != "baseline"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", nargs="+", default=[""], help=f"prefixes of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--baseline", help="another Ferrule to time: a directory or git revision")
    parser.add_argument("--install-only", action="store_true", help="only build the environments")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    options.rows = [row for row in ROWS if row.startswith(tuple(options.rows))]
    if not options.rows or options.rounds < 1:
        parser.error("choose at least one row and one round")
    if options.write and (len(options.rows) < len(ROWS) or set(options.only) != set(names)):
        parser.error("--write needs every row and contestant")
    return options


def main():
    options = parse_options()
    selected = {*options.only, *(["ferrule", "baseline"] if options.baseline else [])}
    names = [name for name in CONTESTANTS if name in selected]
    for name in names:
        if CONTESTANTS[name].category == "ferrule":
            environments.install_ferrule(name, ROOT if name == "ferrule" else options.baseline)
        else:
            environments.install_peer(name)
    if options.install_only:
        return
    medians = measure_medians(names, options.rows, options.rounds)
    pins = dict.fromkeys(f"`{pin}`" for name in names for pin in CONTESTANTS[name].requirements)
    notes = describe_machine() + f" Peers: {', '.join(pins)}." * bool(pins)
    if options.baseline:
        names.remove("baseline")
        print(format_baseline_ratios(medians), end="\n\n")
    publish_section("compare", f"{format_results(names, medians)}\n\n{notes}", options.write)
    if options.write:
        ratios = [
            (ROWS[row].label, compare_with_best(values, "client", "framework")[0])
            for row, values in medians.items()
            if ROWS[row].target
        ]
        DOCS_PAGE.with_suffix(".svg").write_text(render_chart(ratios), "utf-8")


if __name__ == "__main__":
    main()
