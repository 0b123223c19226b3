import os
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import Agent, Context, Paused
from ferrule.decoding import decode_text
from ferrule.errors import ToolError, UsageError
from ferrule.testing import ScriptedModel, call
from ferrule.toolbox import files

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk"]


class Workspace:
    def __init__(self, root):
        root.mkdir()
        self.root = root
        self.read, self.write, self.list = files(root)

    def save_text(self, text, encoding="utf-8"):
        bom = "\ufeff" if encoding == "utf-16-be" else ""
        (self.root / "a.txt").write_bytes((bom + text).encode(encoding))

    def read_all(self):
        pages = [self.read("a.txt")]
        while pages[-1].endswith("for more.]"):
            pages.append(self.read("a.txt", len(pages) + 1))
        return "".join(re.sub(r"\n\[Page \d+ of .*\]$", "", page) for page in pages)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "root")


def test_write_creates_directories_and_leaves_no_temporary_file(workspace):
    workspace.write.invoke({"file_path": "笔记/a.txt", "content": "你好\n"})
    assert workspace.read.invoke({"file_path": str(workspace.root / "笔记/a.txt")}) == "你好\n"
    assert workspace.list.invoke({}) == "笔记/\n笔记/a.txt (7 bytes)"
    assert os.listdir(workspace.root / "笔记") == ["a.txt"]


def test_a_missing_root_is_reported_immediately(tmp_path):
    with pytest.raises(UsageError, match="not a directory"):
        files(tmp_path / "typo")


@pytest.mark.parametrize(
    "path", ["../secret", "ABSOLUTE", "out", "up/secret", ".env", "x/../.env", "env", "git/config"]
)
def test_outside_and_hidden_files_are_inaccessible(workspace, path):
    root = workspace.root
    (root / ".git").mkdir()
    secrets = [root.parent / "secret", root / ".env", root / ".git/config"]
    for secret in secrets:
        secret.write_text("secret")
    for link, target in {"out": "../secret", "up": "..", "env": ".env", "git": ".git"}.items():
        (root / link).symlink_to(target)
    path = path.replace("ABSOLUTE", str(secrets[0]))
    for attempt in (workspace.read, workspace.list, lambda path: workspace.write(path, "changed")):
        with pytest.raises(ToolError, match=r"outside|hidden"):
            attempt(path)
    assert [secret.read_text() for secret in secrets] == ["secret"] * 3
    assert workspace.list() == "No files."


@pytest.mark.parametrize("path", ["pipe", "loop", ".", "a\0b", "a" * 300, "\ud800", "pipe/a"])
def test_a_non_regular_file_is_rejected(workspace, path):
    os.mkfifo(workspace.root / "pipe")
    (workspace.root / "loop").symlink_to("loop")
    with pytest.raises(ToolError):
        workspace.read(path)
    with pytest.raises(ToolError):
        workspace.write(path, "text")
    assert sorted(os.listdir(workspace.root)) == ["loop", "pipe"]


def test_only_overwriting_needs_approval_and_it_keeps_the_mode(workspace):
    values = {"file_path": "a.txt", "content": "new"}
    assert not workspace.write.needs_approval(values)
    workspace.save_text("old")
    (workspace.root / "a.txt").chmod(0o770)
    assert workspace.write.needs_approval(values)
    workspace.write(**values)
    assert workspace.read("a.txt") == "new"
    assert (workspace.root / "a.txt").stat().st_mode & 0o777 == 0o770


def test_a_second_write_in_one_reply_waits_for_approval(run, workspace):
    writes = [call("write_text_file", file_path="a.txt", content=text) for text in ("1", "2")]
    agent = Agent(ScriptedModel(writes, "Done."), tools=[workspace.write])
    with pytest.raises(Paused) as paused:
        run(agent, "Write twice.")
    assert workspace.read("a.txt") == "1"
    agent.resume(paused.value.run_id, approve=[paused.value.calls[0].id])
    assert workspace.read("a.txt") == "2"


def test_a_file_created_after_the_approval_check_is_kept(workspace):
    values = {"file_path": "a.txt", "content": "new"}
    assert not workspace.write.needs_approval(values)
    workspace.save_text("someone else's")
    with pytest.raises(ToolError, match="created concurrently"):
        workspace.write.call(values, Context(None, approved=False))
    assert workspace.read("a.txt") == "someone else's"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        *("", "你好", "北京", "张三,90\r\n", "25°C", "None"),
        *(
            "第一行，line one\r\n" * 4000,
            "a" + "朱镕基的中文讲话" * 4000,
            "ascii\n" * 9000 + "末尾的中文",
        ),
    ],
    ids=lambda text: text[:6],
)
def test_text_is_identical_in_each_encoding(workspace, encoding, text):
    workspace.save_text(text, encoding)
    assert workspace.read_all() == text.replace("\r\n", "\n")


@pytest.mark.parametrize(
    "template",
    ["question,tool,args\n{},,\n", "{}\n" + "7,2027-01-02,49.5\n" * 3000, "log\n" * 20_000 + "{}"],
    ids=["short", "numeric_rows", "late_text"],
)
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1252", text) for text in ("Müller", "Müller in Zürich", "It’s 25°C today")),
        *(("gbk", text) for text in ("张三", "姓名,年龄", "姓名,编号", "订单号,客户,备注")),
        ("shift_jis", "東京の天気"),
        ("big5", "台北天氣"),
        ("euc_kr", "서울 날씨"),
        ("cp1251", "Москва"),
        ("utf-32", "北京"),
    ],
)
def test_legacy_encodings_are_detected(workspace, template, encoding, text):
    text = template.format(text)
    workspace.save_text(text, encoding)
    assert workspace.read_all() == text
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("encoding", "text"), [("shift_jis", "東京の天気は晴れです"), ("big5", "今天台北的天氣很好")]
)
def test_page_boundaries_never_split_a_multibyte_character(workspace, encoding, text):
    workspace.save_text("a" + text * 3000, encoding)
    assert workspace.read_all() == "a" + text * 3000


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1),
    st.sampled_from([1, 40_000]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_pages_concatenate_to_the_file(tmp_path_factory, fragment, size, encoding):
    workspace = Workspace(tmp_path_factory.mktemp("pages") / "root")
    text = fragment * (1 + size // len(fragment.encode()))
    workspace.save_text(text, encoding)
    assert workspace.read_all() == text


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a\0b", b"\xff\xd8\xff\xe0"])
def test_binary_file_is_rejected(workspace, data):
    (workspace.root / "a.txt").write_bytes(data)
    with pytest.raises(ToolError, match="binary"):
        workspace.read("a.txt")


def test_a_late_page_of_one_long_line_uses_little_memory(workspace):
    workspace.save_text("长" * 7_000_000)
    workspace.read("a.txt")
    tracemalloc.start()
    page = workspace.read("a.txt", page=1300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert page.startswith("长长") and "[Page 1300 of 1313." in page
    assert peak < 2_000_000


def test_a_long_listing_is_paged(workspace):
    for number in range(201):
        (workspace.root / f"{number:03}").touch()
    assert workspace.list().endswith("199 (0 bytes)\n[Call again with page=2 for more.]")
    assert workspace.list(page=2) == "200 (0 bytes)"
