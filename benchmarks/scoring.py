"""Resumable result files and score output for the embedded model's benchmarks."""

import json
import sys
import time
from pathlib import Path

from ferrule.evaluation import Rate


def run_cases(cases, score_case, path):
    """Score each case that has no result in the file at `path`, and return the results of all."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", encoding="utf-8") as file:
        file.seek(0)
        results = {result["id"]: result for result in map(json.loads, file)}
        for number, case in enumerate(cases, 1):
            if case["id"] not in results:
                started = time.monotonic()
                result = {"id": case["id"], **score_case(case)}
                results[case["id"]] = result | {"seconds": round(time.monotonic() - started, 1)}
                print(json.dumps(results[case["id"]], ensure_ascii=False), file=file, flush=True)
                print(f"{number}/{len(cases)} {case['id']}: {result['correct']}", file=sys.stderr)
    return [case | results[case["id"]] for case in cases]


def print_score(label, results):
    """Print the proportion of correct results, with its 95% Wilson interval."""
    print(f"{label:<20}{Rate.from_results(result['correct'] for result in results)}")
