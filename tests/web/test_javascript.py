"""Run the Node.js tests: the real AG-UI and AI SDK clients, and the page in Chromium."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["ag_ui", "ai_sdk", "page"])
def test_javascript_suite_passes(name):
    if not (shutil.which("node") and (DIRECTORY / "node_modules").is_dir()):
        pytest.skip("needs Node.js 26, and `npm install --no-package-lock` in tests/web")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or ""
    if name == "page" and not chromium:
        pytest.skip("chromium is not on PATH")
    process = subprocess.run(
        ["node", "--test", "--test-timeout=300000", f"{name}.test.js"],
        cwd=DIRECTORY,
        env=os.environ | {"PYTHON": sys.executable, "CHROMIUM": chromium},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
