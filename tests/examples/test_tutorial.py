"""tests/test_docs.py runs the tutorial's code. This checks that its two languages match."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENGLISH, CHINESE = (
    (ROOT / "docs" / name).read_text(encoding="utf-8")
    for name in ("tutorial.md", "tutorial.zh-CN.md")
)


def test_both_languages_have_the_same_code():
    block = re.compile(r"^```.*?^```$", re.M | re.S)

    assert block.findall(ENGLISH) == block.findall(CHINESE) != []


def test_both_languages_link_to_every_example_in_order():
    link = re.compile(r"\(\.\./examples/(.*?)\)")
    examples = sorted(path.name for path in ROOT.glob("examples/[0-9]*"))

    assert link.findall(ENGLISH) == link.findall(CHINESE) == examples
