"""Run the Python blocks of every page, with each model replaced by the page's scripted replies."""

import json
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from support.scripted import script_all_models
from support.services import services

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
BLOCK = re.compile(r"(?:^<!-- replies: ([^\n]*) -->\n)?^```python\n(.*?)^```$", re.M | re.S)


def find_blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(find_blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch, tmp_path):
    script = script_all_models(monkeypatch)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    with services() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        for replies, code in find_blocks(page):
            script.replies += json.loads(replies or "[]")
            exec(compile(code, page.name, "exec"), vars(module))
            assert not script.replies, code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), anchor
