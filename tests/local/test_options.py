import subprocess
import sys

import pytest

from ferrule import MissingExtraError, Model, UsageError


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("local:missing.gguf", {}, "no model file"),
        ("local:../x", {}, "not a model name"),
        ("local", {"temprature": 1}, "takes no temprature"),
        ("local", {"family": "qwen3"}, "remove family="),
    ],
)
def test_an_invalid_option_is_reported_when_the_model_is_built(name, options, message):
    with pytest.raises(UsageError, match=message):
        Model(name, **options)


def test_a_missing_extra_is_reported_when_the_model_is_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)

    with pytest.raises(MissingExtraError, match=r"ferrule\[local\]"):
        Model("local")


def test_building_the_model_imports_no_large_dependency():
    code = "import sys, ferrule; ferrule.Model('local'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"xllamacpp", "numpy", "huggingface_hub", "gguf"} & set(loaded)
