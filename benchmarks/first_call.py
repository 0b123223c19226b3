"""Time `ferrule ask` to its first tool call, with the prompt cache empty and then filled.

    python benchmarks/first_call.py

The model is fetched beforehand, and each run is a new process.
"""

import os
import re
import subprocess
import sys
import tempfile
import time

from ferrule.local.download import get_model_path

PAIR_COUNT = 3
QUESTIONS = ("What time is it, and what is 123 * 456?", "What time is it, and what is 78 * 91?")


def measure_first_call_seconds(model, question, cache):
    command = [sys.executable, "-m", "ferrule", "ask", "--no-journal", "-m", model, question]
    env = os.environ | {"FERRULE_CACHE": cache}
    started = time.time()
    trace = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True, check=True).stderr
    # The trace lists calls after the response ends; the clock's result has the execution time.
    if not (match := re.search(r'"timestamp_ms":(\d+)', trace)):
        sys.exit(f"the clock was not called for {question!r}")
    return int(match[1]) / 1000 - started


def main():
    model = f"local:{get_model_path('')}"
    for _ in range(PAIR_COUNT):
        with tempfile.TemporaryDirectory() as cache:
            first, second = (measure_first_call_seconds(model, each, cache) for each in QUESTIONS)
        print(f"first {first:.1f} s, second {second:.1f} s: {first / second:.1f} times faster")


if __name__ == "__main__":
    main()
