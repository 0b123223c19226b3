"""Run the example notebook in a real Jupyter kernel, with scripted replies."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TESTS = Path(__file__).parents[1]
SCRIPT = """
from pytest import MonkeyPatch
from support.scripted import script_all_models

script_all_models(
    MonkeyPatch(),
    {"name": "find_course", "args": {"title": "Databases"}},
    lambda request: "It is in " + request.messages[-1].content.split('"')[-2],
)
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The kernel's working directory, and its directory for temporary files."""
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def outputs(directory, tmp_path_factory):
    """Each cell's outputs, by the cell's id."""
    notebook = nbformat.read(TESTS.parent / "examples/01_defining_tools.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SCRIPT))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # Not the developer's own kernels.
            patch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
        patch.setenv("PYTHONPATH", str(TESTS))
        patch.setenv("TMPDIR", str(directory))
        NotebookClient(notebook, timeout=60).execute(cwd=directory)
    return {cell.id: cell.get("outputs") for cell in notebook.cells}


@pytest.mark.parametrize(
    ("cell", "start"),
    [
        ("invoke", "7 7\nadd was not run"),
        ("name", "multiply(a: number, b: number) gives 10.0\n"),
        ("bmi", "22.9\nbmi was not run: 'height'"),
        ("fahrenheit", "{'celsius': {'type': 'number', 'description': '摄氏温度'}} 98.6\n"),
        ("lookup", "[{'item': 'stapler', 'quantity': 7}]\n[{'title': 'Linear Algebra', "),
        ("notes", "买订书钉\n../campus.db is outside"),
        ("description", "Add two integers.\nAdd two whole numbers."),
    ],
)
def test_a_cell_prints(outputs, cell, start):
    printed = "".join(output.text for output in outputs[cell])

    assert printed[: len(start)] == start


def test_run_awaits_an_async_tool_in_jupyter_and_is_shown_as_html(outputs):
    [output] = outputs["agent"]

    assert "output='It is in B204'" in output.data["text/plain"]
    assert "find_course" in output.data["text/html"]
    assert "Thursday" in output.data["text/html"]


def test_no_file_is_left_behind(outputs, directory):
    assert not list(directory.iterdir())
