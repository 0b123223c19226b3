"""Resume files outlive a release, so their fields and keys are fixed. Version 0.1.0 wrote these."""

import json
import shutil
from pathlib import Path

import pytest

from ferrule import Message, Model
from ferrule.evaluation import Rate, evaluate
from ferrule.evaluation.resume import compute_request_keys
from ferrule.testing import ScriptedModel, call
from ferrule.tools import Toolset

FIXTURE = Path(__file__).with_name("resume-format-1.jsonl")
CASES = [
    {"question": "3 加 4？", "tool": "add", "args": {"a": 3, "b": 4}},
    {"question": "Hello", "calls": []},
    {"question": "Hello", "calls": []},
]


def add(a: int, b: int) -> int:
    """Add two integers."""


def read_entries(path):
    header, *entries = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    for _, fields in entries:
        fields["seconds"] = 0
        fields["usage"].pop("requests", None)  # Optional, and used only for the cost.
    return header, entries


def test_released_resume_file_answers_every_case(tmp_path):
    path = shutil.copy(FIXTURE, tmp_path)
    report = evaluate(CASES, [add], ScriptedModel(), instructions="Be brief.", resume=path)
    assert (report.resumed, report.overall, report.usage.input_tokens) == (3, Rate(2, 3), 20)


def test_new_resume_file_has_the_released_keys_and_fields(tmp_path):
    model = ScriptedModel(call("add", a=3, b=4), "Hi", call("add", a=1, b=1))
    evaluate(CASES, [add], model, instructions="Be brief.", resume=tmp_path / "new.jsonl")
    assert read_entries(tmp_path / "new.jsonl") == read_entries(FIXTURE)


@pytest.mark.parametrize(
    ("name", "url_path", "options", "expected_key"),
    [
        ("openai:test", "/v1", {"temperature": 0}, "3a5395be81ef93bf4c50152fc994ad47-1"),
        ("anthropic:test", "", {"max_tokens": 9}, "daac64580488c6e4d0a75210d6215c6e-1"),
    ],
)
def test_http_model_has_the_released_key(name, url_path, options, expected_key):
    model = Model(name, base_url=f"http://127.0.0.1:9{url_path}", api_key="k", **options)
    messages = [Message("system", "Be brief."), Message("user", "3 加 4？")]
    assert compute_request_keys(model.config, Toolset([add]), [messages]) == [expected_key]
