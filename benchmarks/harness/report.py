"""Format results as Markdown and SVG, and write them to docs/benchmarks.md."""

import os
import platform
import re
from html import escape
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS_PAGE = ROOT / "docs" / "benchmarks.md"


def format_number(value, unit=""):
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f} {unit}".strip()


def format_table(header, rows):
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def describe_machine():
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    name = model[1] if model else platform.machine()
    return (
        f"Measured on {os.cpu_count()} cores ({name}), {platform.system()}, "
        f"Python {platform.python_version()}."
    )


def publish_section(name, text, write, page=DOCS_PAGE):
    """Print `text`, and with `write` put it between the page's markers for `name`."""
    print(text)
    if write:
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        before, rest = page.read_text("utf-8").split(start)
        page.write_text(f"{before}{start}{text}\n{end}{rest.split(end)[1]}", "utf-8")


def render_chart(ratios):
    """Return a bar for each (label, ratio), with a line at the fastest library's 1x."""
    left, height = 400, 24 * len(ratios) + 56
    scale = 340 / max(ratio for _, ratio in ratios)
    shapes = [
        f'<rect width="800" height="{height}" fill="#fff"/>',
        '<text x="400" y="24" text-anchor="middle" font-weight="bold">'
        "How many times better than the fastest library (the line)</text>",
    ]
    for index, (label, ratio) in enumerate(ratios):
        y, width = 42 + 24 * index, round(ratio * scale)
        shapes += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{width}" height="17" fill="#2f6f9f"/>',
            f'<text x="{left + width + 6}" y="{y + 13}">{ratio:.1f}x</text>',
        ]
    shapes.append(f'<path d="M{left + round(scale)} 36V{height - 12}" stroke="#e08a00"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" fill="#222" '
        'font-family="sans-serif" font-size="13">\n' + "\n".join(shapes) + "\n</svg>\n"
    )
