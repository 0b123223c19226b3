"""Async runs write their journal on a thread pool, which must work in every process state."""

import os
import subprocess
import sys

import pytest

SETUP = """
import asyncio, os, sys, threading
from ferrule import Agent
from ferrule.testing import ScriptedModel

agent = Agent(ScriptedModel("One.", "Two."), journal=sys.argv[1])

def print_answer():
    print(asyncio.run(agent.arun("Go")).output, flush=True)
"""


def run_script(script, directory):
    command = [sys.executable, "-c", SETUP + script, directory / "runs.db"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_its_own_pool(tmp_path):
    script = "print_answer()\nos.wait() if os.fork() else print_answer()"
    assert run_script(script, tmp_path) == ["One.", "Two."]


@pytest.mark.parametrize("has_pool", [False, True])
def test_a_run_works_after_the_main_thread_ends(has_pool, tmp_path):
    script = "print_answer()\n" * has_pool
    script += "target = lambda: threading.main_thread().join() or print_answer()\n"
    script += "threading.Thread(target=target).start()"
    assert run_script(script, tmp_path) == ["One.", "Two."][: 1 + has_pool]
