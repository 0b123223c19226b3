"""Score a model on the Berkeley Function Calling Leaderboard, with the leaderboard's own checker.

    pip install --no-deps bfcl-eval==2026.3.23      # its data and checker (Apache 2.0)
    python benchmarks/bfcl.py build/bfcl.jsonl      # run again to resume

The sample is a seeded random choice of even-numbered cases. Odd-numbered cases are held out.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from contextlib import closing
from importlib.resources import files
from types import SimpleNamespace

import jsonschema_rs
from scoring import print_score, run_cases

from ferrule import Model, ReplyError

CALL_CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple")
CATEGORIES = (*CALL_CATEGORIES, "irrelevance")
MAX_TEXT_LENGTH = 20
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def read_rows(name):
    text = (files("bfcl_eval") / "data" / name).read_text(encoding="utf-8")
    rows = map(json.loads, text.splitlines())
    return [row for row in rows if int(row["id"].rpartition("_")[2]) % 2 == 0]


def sample_cases(category, count):
    name = f"BFCL_v4_{category}.json"
    answers = read_rows(f"possible_answer/{name}") if category in CALL_CATEGORIES else []
    truths = {row["id"]: row["ground_truth"] for row in answers}
    rows = read_rows(name)
    random.Random(1).shuffle(rows)
    return [row | {"category": category, "truth": truths.get(row["id"])} for row in rows[:count]]


def convert_schema(schema):
    schema = dict(schema)
    if "type" in schema:
        schema["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        schema["properties"] = {k: convert_schema(v) for k, v in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = convert_schema(schema["items"])
    return schema


def check_calls(case, calls):
    if case["category"] not in CALL_CATEGORIES:
        return not calls
    # The checker's model table imports every vendor's SDK, and it reads only this one flag.
    models = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    from bfcl_eval.eval_checker.ast_eval.ast_checker import Language, ast_checker

    verdict = ast_checker(
        case["function"], calls, case["truth"], Language.PYTHON, case["category"], "model"
    )
    return verdict["valid"]


def request_calls(bound_model, messages):
    """Return the response's calls, or none once it has streamed `MAX_TEXT_LENGTH` characters."""
    text_length = 0
    with closing(bound_model.stream(messages)) as events:
        for event in events:
            if event.type == "done":
                return event.result.tool_calls
            text_length += len(event.text) if event.type == "text" else 0
            if text_length >= MAX_TEXT_LENGTH:
                break
    return []


def score_case(model, case):
    schemas = {f["name"]: convert_schema(f["parameters"]) for f in case["function"]}
    tools = [
        {"type": "function", "function": function | {"parameters": schemas[function["name"]]}}
        for function in case["function"]
    ]
    try:
        tool_calls = request_calls(model.bind_tools(tools), case["question"][0])
    except ReplyError as error:
        return {"correct": False, "calls": [], "invalid_count": 0, "error": str(error)}
    calls = [{call.name: call.args} for call in tool_calls]
    invalid = sum(
        call.name not in schemas or not jsonschema_rs.is_valid(schemas[call.name], call.args)
        for call in tool_calls
    )
    return {"correct": check_calls(case, calls), "calls": calls, "invalid_count": invalid}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", help="a JSON Lines file, one for each configuration")
    parser.add_argument("-m", "--model", default="local")
    parser.add_argument("--base-url")
    parser.add_argument("-n", type=int, default=10, help="cases per category")
    options = parser.parse_args()

    model = Model(options.model, base_url=options.base_url, temperature=0)
    samples = [sample_cases(name, options.n) for name in CATEGORIES]
    cases = [case for row in zip(*samples, strict=False) for case in row]
    results = run_cases(cases, lambda case: score_case(model, case), options.results)
    for category in CATEGORIES:
        print_score(category, [result for result in results if result["category"] == category])
    print_score("all four with calls", [r for r in results if r["category"] in CALL_CATEGORIES])
    calls, invalid = sum(len(r["calls"]) for r in results), sum(r["invalid_count"] for r in results)
    print(f"{calls - invalid} of {calls} calls are valid against their schemas")


if __name__ == "__main__":
    main()
