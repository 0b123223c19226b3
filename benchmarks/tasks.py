"""Score whole agent runs: is the answer correct, and in the language of the question?

    python benchmarks/tasks.py build/tasks.jsonl      # run again to resume

The tasks in tasks.jsonl are model-labelled. Only those marked `tuning` may be used for tuning.
A run is correct if its answer matches every pattern in `answer`, and its calls to tools with
effects are exactly `effects`. A task of kind `none` must also make no call.
"""

import argparse
import json
import re
from pathlib import Path

from scoring import print_score, run_cases
from task_tools import TOOLSETS

from ferrule import Agent, FerruleError, Model

KINDS = ("one", "two", "chain", "effect", "missing", "error", "none")


def contains_chinese(text):
    return bool(re.search("[\u4e00-\u9fff]", text))


def score_task(model, task):
    tools = TOOLSETS[task["tools"]]
    effect_names = {tool.__name__ for tool in tools if not getattr(tool, "read_only", False)}
    try:
        result = Agent(model, tools=tools, max_steps=6).run(task["question"])
        messages, output = result.messages, result.output
    except FerruleError as error:
        messages, output = error.messages, None
    calls = [call for message in messages for call in message.tool_calls]
    effects = [
        {call.name: call.args} for call in calls if call.name in effect_names and not call.problem
    ]
    expected_effects = task.get("effects", [])
    is_correct = (
        output is not None
        and all(re.search(pattern, output) for pattern in task["answer"])
        and contains_chinese(output) == contains_chinese(task["question"])
        and effects == expected_effects
        and not (calls and task["kind"] == "none")
    )
    return {
        "correct": is_correct,
        "wrong_effect": bool(effects) and effects != expected_effects,
        "output": output,
        "calls": [{call.name: call.args} for call in calls],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", help="a JSON Lines file, one for each configuration")
    parser.add_argument("-m", "--model", default="local")
    parser.add_argument("--base-url")
    parser.add_argument("--dialect", default="auto")
    parser.add_argument("--tuning", action="store_true", help="run the tuning tasks")
    options = parser.parse_args()

    lines = Path(__file__).with_suffix(".jsonl").read_text(encoding="utf-8").splitlines()
    tasks = [task | {"id": task["question"]} for task in map(json.loads, lines)]
    tasks = [task for task in tasks if task.get("tuning", False) == options.tuning]
    model = Model(
        options.model,
        base_url=options.base_url,
        dialect=options.dialect,
        temperature=0,
        max_tokens=300,
    )
    results = run_cases(tasks, lambda task: score_task(model, task), options.results)
    for kind in KINDS:
        print_score(kind, [result for result in results if result["kind"] == kind])
    print_score("English", [result for result in results if not contains_chinese(result["id"])])
    print_score("Chinese", [result for result in results if contains_chinese(result["id"])])
    print_score("all", results)
    print(
        f"{sum(result['wrong_effect'] for result in results)} runs made a wrong call with effects"
    )


if __name__ == "__main__":
    main()
