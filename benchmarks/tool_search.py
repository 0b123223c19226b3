"""Measure tool search: recall in English and Chinese, and query time with 10,000 tools.

The English data is the Berkeley Function Calling Leaderboard's (Gorilla project, UC Berkeley,
Apache 2.0), installed into a cache directory on first use. Its odd-numbered questions are kept for
outside checks: only their functions are used, to fill the catalogue.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from platformdirs import user_cache_path

from ferrule.search import rank
from ferrule.tools import Tool

PACKAGE = "bfcl-eval==2026.3.23"
SETS = ("simple_python", "multiple", "live_multiple")
TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def read_rows(name):
    cache_directory = user_cache_path("ferrule") / "bfcl"
    data = cache_directory / "bfcl_eval" / "data"
    if not data.exists():
        install = [
            "install",
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--target",
            cache_directory,
            PACKAGE,
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def convert_types(node):
        kind = node.get("type")
        return node | {"type": TYPES.get(kind, kind)} if isinstance(kind, str) else node

    with open(data / name, encoding="utf-8") as lines:
        return [json.loads(line, object_hook=convert_types) for line in lines]


def load_bfcl():
    """Return a tool per name and the even-numbered questions as (number, text, expected name)."""
    specs, questions = {}, []
    for name in SETS:
        answers = {row["id"]: row for row in read_rows(f"possible_answer/BFCL_v4_{name}.json")}
        for row in read_rows(f"BFCL_v4_{name}.json"):
            for spec in row["function"]:
                specs.setdefault(spec["name"], spec)
            number = int(re.search(r"\d+", row["id"])[0])
            if number % 2 == 0:
                turns = [turn["content"] for turn in row["question"][0] if turn["role"] == "user"]
                [expected_name] = answers[row["id"]]["ground_truth"][0]
                questions.append((number, "\n".join(turns), expected_name))
    return [Tool.from_schema(spec) for spec in specs.values()], questions


def load_chinese():
    """Return the model-labelled tools, and their questions as (number, text, expected name)."""
    path = Path(__file__).with_name("tool_search_zh.tsv")
    lines = path.read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    tools = [Tool.from_schema({"name": name, "description": text}) for name, text, _ in rows]
    return tools, [(number, row[2], row[0]) for number, row in enumerate(rows)]


def report_recall(label, tools, questions):
    rankings = [
        ([tool.name for tool in rank(text, tools, 10)], expected_name)
        for _, text, expected_name in questions
    ]
    recalls = [
        statistics.mean(expected_name in names[:k] for names, expected_name in rankings)
        for k in (1, 5, 10)
    ]
    print(f"{label:44}{len(tools):6}{len(questions):10}", *(f"{r:7.1%}" for r in recalls))


def report_speed(tools, questions):
    catalogue = [
        Tool.from_schema(tool.schema, name=f"{tool.name}_v{copy}")
        for copy in range(10)
        for tool in tools
    ][:10_000]
    times = []
    for text in ("", *(text for _, text, _ in questions)):
        start = time.process_time()
        rank(text, catalogue, 10)
        times.append((time.process_time() - start) * 1000)
    build, *queries = times
    percentiles = statistics.quantiles(queries, n=100)
    print(
        f"\n{len(catalogue):,} tools, CPU time: index {build:.0f} ms once; a query "
        f"{percentiles[49]:.2f} ms at the median, {percentiles[98]:.2f} ms at the 99th percentile"
    )


def main():
    tools, questions = load_bfcl()
    chinese_tools, chinese_questions = load_chinese()
    print(f"{'Recall':44}{'tools':>6}{'questions':>10}", *(f"{f'at {k}':>7}" for k in (1, 5, 10)))
    report_recall(
        "BFCL, tuned on (numbers 0, 4, 8...)", tools, [q for q in questions if q[0] % 4 == 0]
    )
    report_recall(
        "BFCL, not tuned on (numbers 2, 6, 10...)", tools, [q for q in questions if q[0] % 4]
    )
    report_recall("BFCL, all even numbers", tools, questions)
    report_recall("Chinese, model-labelled", chinese_tools, chinese_questions)
    report_recall("Chinese, among BFCL's tools too", [*tools, *chinese_tools], chinese_questions)
    report_speed(tools, questions + chinese_questions)


if __name__ == "__main__":
    main()
