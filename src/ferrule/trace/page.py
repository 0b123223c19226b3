"""Render a run as HTML that needs no script and no network.

Every untrusted value passes through `_escape_text`. Every CSS rule is scoped to `.ferrule-run`
and inherits its text color, so a fragment fits a light or dark page and does not restyle it.
"""

from collections.abc import Callable, Iterable
from html import escape
from time import gmtime, strftime

from ferrule.events import Event
from ferrule.media import Image
from ferrule.messages import Message
from ferrule.trace.plain import (
    format_count,
    format_duration,
    format_file,
    format_usage,
    truncate_text,
)
from ferrule.trace.timeline import RowKind, Timeline, TimelineRow

MAX_TEXT_LENGTH = 20_000
_TIMED_KINDS: dict[RowKind, str] = {"model": "model", "tool": "tools", "wait": "waiting"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; "
    "form-action 'none'"
)
_STYLE = """
& { font: 14px/1.5 system-ui, sans-serif; text-align: left; overflow-wrap: anywhere }
& .f-model { --f-tint: #4c86e8 }
& .f-tool, & .f-done { --f-tint: #1f9d6b }
& .f-agent { --f-tint: #9a6fe0 }
& .f-note, & .f-wait, & .f-paused, & .f-cancelled, & .f-unfinished,
& .f-unknown { --f-tint: #c9861a }
& .f-failed { --f-tint: #e5534b }
& .f-head { font-size: 18px; font-weight: 600 }
& .f-status { font-size: 12px; margin-left: 10px; padding: 2px 9px; border-radius: 10px;
  vertical-align: 2px; color: var(--f-tint); border: 1px solid }
& .f-totals { display: flex; flex-wrap: wrap; gap: 0 18px; margin: 4px 0 12px; opacity: .8 }
& .f-dot::before { content: ""; display: inline-block; width: 8px; height: 8px;
  margin-right: 7px; border-radius: 2px; background: var(--f-tint) }
& .f-label { margin-top: 8px; font-size: 12px; font-weight: 600; opacity: .65 }
& .f-value { white-space: pre-wrap; padding: 8px 12px; border-radius: 6px; background: #8881;
  max-height: 30em; overflow: auto }
& .f-rows { margin: 16px 0; border-top: 1px solid #8883 }
& details { border-bottom: 1px solid #8883 }
& summary { display: grid; grid-template-columns: minmax(0, 3fr) minmax(0, 2fr) 5em; gap: 12px;
  align-items: center; padding: 5px 4px; cursor: pointer; list-style: none }
& summary:hover { background: #8881 }
& .f-caption { overflow: hidden; white-space: nowrap; text-overflow: ellipsis }
& .f-title, & details .f-value { font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace }
& .f-summary { margin-left: 10px; opacity: .7 }
& .f-track { position: relative; height: 10px; margin-right: 3px }
& .f-bar { position: absolute; height: 100%; min-width: 3px; border-radius: 2px;
  background: var(--f-tint) }
& .f-wait .f-bar { background: repeating-linear-gradient(120deg, var(--f-tint) 0 3px, #0000 0 6px) }
& .f-time { text-align: right; font-size: 12px; opacity: .7; white-space: nowrap }
& .f-details { padding: 0 4px 12px 19px }
& img { display: block; max-width: 100%; max-height: 360px; margin-top: 8px }
""".replace("&", ".ferrule-run")


def page(events: Iterable[Event]) -> str:
    """Return the events of a run as one self-contained HTML page."""
    timeline = Timeline(events)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_render_title(timeline)}</title><style>:root {{ color-scheme: light dark }} "
        "body { max-width: 1100px; margin: 32px auto; padding: 0 20px }</style></head>"
        f"<body>{_render_run(timeline)}</body></html>\n"
    )


def fragment(events: Iterable[Event]) -> str:
    """Return the events of a run as HTML to embed in a notebook or another page."""
    return _render_run(Timeline(events))


def _render_run(timeline: Timeline) -> str:
    get_position, status = timeline.create_scale(), _escape_text(timeline.status)
    questions = timeline.started.input[-1:] if timeline.started else []
    outcome = {"Answer": timeline.answer} if status == "done" else {"Error": timeline.error}
    return "".join(
        [
            # Without these classes, notebooks typeset any text between two dollar signs.
            f'<div class="ferrule-run tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>',
            f'<div class="f-head">{_render_title(timeline)}',
            f'<span class="f-status f-{status}">{status}</span></div>',
            f'<div class="f-totals">{_render_totals(timeline)}</div>',
            *map(_render_question, questions),
            '<div class="f-rows">',
            *(_render_row(row, get_position) for row in timeline.rows),
            f"</div>{_render_fields(outcome)}</div>",
        ]
    )


def _render_title(timeline: Timeline) -> str:
    return f"Run {_escape_text(timeline.started.run_id)}" if timeline.started else "Run"


def _render_totals(timeline: Timeline) -> str:
    items = []
    if started := timeline.started:
        items.append(_escape_text(started.model))
        items.append(strftime("%Y-%m-%d %H:%M:%S UTC", gmtime(started.at)))
    items.append(format_count(sum(row.kind == "model" for row in timeline.rows), "step"))
    items += format_usage(timeline.usage)
    for kind, label in _TIMED_KINDS.items():
        if seconds := sum(end - start for start, end in timeline.merge_intervals(kind)):
            duration = _escape_text(format_duration(seconds))
            items.append(f'<span class="f-dot f-{kind}">{label} {duration}</span>')
    return "".join(f"<span>{item}</span>" for item in items)


def _render_question(message: Message) -> str:
    files = "\n".join(map(format_file, message.files))
    return _render_fields({"Question": message.content, "Files": files}, message.images)


def _render_row(row: TimelineRow, get_position: Callable[[float], float]) -> str:
    left, right = get_position(row.start), get_position(row.end)
    duration = format_duration(row.end - row.start) if row.end > row.start else ""
    classes = " ".join(f"f-{name}" for name in (row.kind, row.status) if name)
    details = row.details | {"Progress": "\n".join(row.progress)}
    return (
        f'<details class="{classes}"{" open" * bool(row.images)}>'
        f'<summary><span class="f-caption" style="padding-left:{22 * row.depth}px">'
        f'<span class="f-title f-dot">{_escape_text(row.title)}</span>'
        f'<span class="f-summary">{_escape_text(row.summary)}</span></span><span class="f-track">'
        f'<span class="f-bar" style="left:{left:.2%};width:{right - left:.2%}"></span></span>'
        f'<span class="f-time">{_escape_text(duration)}</span></summary>'
        f'<div class="f-details">{_render_fields(details, row.images)}</div></details>\n'
    )


def _render_fields(values: dict[str, str], images: Iterable[Image] = ()) -> str:
    fields = (
        f'<div class="f-label">{label}</div><div class="f-value">{_escape_text(value)}</div>'
        for label, value in values.items()
        if value
    )
    return "".join((*fields, *map(_render_image, images)))


def _render_image(image: Image) -> str:
    link = image.link
    if link.startswith("data:image/"):
        return f'<img alt="An image from the run" src="{escape(link)}">'
    return _render_fields({"Image, not loaded": image.url or image.media_type})


def _escape_text(text: str) -> str:
    return escape(truncate_text(text, MAX_TEXT_LENGTH))
