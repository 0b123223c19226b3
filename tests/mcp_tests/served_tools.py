"""The tools that test_serve.py serves."""

import os
import sqlite3
import threading
from itertools import count

from ferrule.media import File, Image
from ferrule.tools import Context, tool

print("loading")
ledger = sqlite3.connect(":memory:")
ledger.execute("create table paid (amount)")


@tool(read_only=True)
def add(a: int, b: int) -> int:
    """计算两个整数的和。"""
    print("a print without its newline", end="")
    os.write(1, b"{ straight to the descriptor")
    return a + b


@tool(approval=lambda amount: amount > 10)
def pay(amount: int) -> int:
    """Pay, and return the total paid."""
    ledger.execute("insert into paid values (?)", [amount])
    return ledger.execute("select sum(amount) from paid").fetchone()[0]


@tool(timeout=0.05)
def hang() -> None:
    """Never return."""
    threading.Event().wait()


@tool
async def draw(fail: bool = False):
    """Return an image."""
    if fail:
        raise OSError("out of ink")
    return Image(b"\x89PNG")


@tool
def export(context: Context):
    """Report progress, and return two files."""
    for index in (1, 2):
        context.report_progress(f"file {index}")
    return [File(b"%PDF-1.7", name="report.pdf"), File(b"RIFF")]


@tool(enabled=lambda context: context.deps == "manager")
def void_payments() -> None:
    """Delete all payments."""
    ledger.execute("delete from paid")


attempts = count(1)


@tool(idempotent=True, max_retries=1)
def fail_once() -> int:
    """Fail on the first attempt."""
    if (attempt := next(attempts)) == 1:
        raise OSError("busy")
    return attempt
