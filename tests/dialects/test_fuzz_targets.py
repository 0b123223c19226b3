import random
import runpy
from pathlib import Path

import pytest

TARGETS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "fuzz.py"))["TARGETS"]


@pytest.mark.parametrize("name", TARGETS)
def test_fuzz_target_accepts_seeded_random_input(name):
    generator = random.Random(0)
    for _ in range(500):
        TARGETS[name](generator.randbytes(generator.randrange(40)))
