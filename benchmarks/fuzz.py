"""Fuzz Ferrule's own parsers with atheris (`pip install atheris`).

    python benchmarks/fuzz.py TARGET [-max_total_time=180] [other libFuzzer flags]

An input that breaks a target is saved in the current directory as `crash-*`. Pass that file in
place of the flags to replay it. `tests/dialects/test_fuzz_targets.py` runs the targets without
atheris.
"""

import json
import sys
from contextlib import nullcontext, suppress
from decimal import Decimal

lazy import atheris

with atheris.instrument_imports(include=["ferrule"]) if __name__ == "__main__" else nullcontext():
    import msgspec

    from ferrule.dialects import (
        extract_calls,
        get_dialect,
        parse_json_response,
        parse_streamed_call,
        quotations,  # noqa: F401  (a lazy import is not instrumented)
    )
    from ferrule.dialects.markup import call_parser, formats, tokens, unknown  # noqa: F401
    from ferrule.errors import ReplyError, ToolError
    from ferrule.events import Text
    from ferrule.messages import Message
    from ferrule.providers.backend import ModelRequest, RawResponse, RawToolCall
    from ferrule.providers.sse import SSEDecoder
    from ferrule.toolbox import calculate
    from ferrule.tools import Toolset

    DIALECTS = [get_dialect(name) for name in ("native", "react", "json")]


def book(room: str, seats: int = 1, tags: list[str] | None = None, fee: Decimal = Decimal(0)):
    """Book a room."""


def now():
    """Tell the time."""


TOOLS = Toolset([book, now])
JSON = [
    *"{}[]():,\"'\\ \n",
    '{"room": "a"}',
    '"room"',
    "true",
    "1e9",
    "1.10",
    '"fee"',
    "\\u",
    "d83d",
    "```",
    "好",
]
MARKUP = [
    *(*JSON, *sorted(tokens.CALL_OPENERS), *formats.HARMONY_MARKERS, *tokens.STOP_TOKENS),
    *(*tokens.FRAME_TOKENS, *tokens.REASONING_TAGS, *sorted(tokens.REASONING_CLOSERS)),
    *('<function name="book">', '<param name="room">', "</param>", "<![CDATA[", "]]>", "&lt;"),
    *("<escape>", "call:book", ' name="book">', '<atem:parameter name="room">', "</atem:invoke>"),
    *("</atem:parameter>", "<tool_sep>", "<ifm|arg_key>room</ifm|arg_key>", "<ifm|arg_value>"),
    *("</ifm|arg_value>", "</ifm|tool_call>", " to=self", " to=user", "all\n", '{"book": '),
    *("<think>", "</think>", "book", "now", "room", '{"name": "book", "arguments": ', "[ARGS]"),
    *("</tool_call>", "<function=book>", "</function>", "<parameter=room>", "</parameter>"),
    *("<arg_key>room</arg_key>", "<arg_value>", "</arg_value>", '<invoke name="book">'),
    *("</invoke>", '<parameter name="tags">', "<tags>", "</tags>", "<item>", "</item>"),
    *("<|message|>", " to=functions.book", "analysis", "<|tool_call>call:book", '<|"|>'),
    *("<tool_call|>", "Thought: ", "\nAction: ", "\nAction Input: ", "\nFinal Answer: "),
    *("\nObservation: ", '{"action": ', '"final"', '"book"', ', "input": ', "**", "None"),
]
ARITHMETIC = ["**", "sqrt(", "log(", "factorial(", "mod(", "round(", "pi", "1e308", "9999", "万"]
STREAM = ["data: ", "\n\n", "\r\n", "[DONE]", "event: error\n", '{"a": "', '"}', "\\ud83d"]


def decode_text(data, vocabulary):
    """Map bytes to tokens, since coverage does not guide a fuzzer through regular expressions.

    A byte below 128 is ASCII. Any other byte and the next one select a token from `vocabulary`.
    """
    remaining = iter(data)
    return "".join(
        chr(byte) if byte < 128 else vocabulary[(byte + 128 * next(remaining, 0)) % len(vocabulary)]
        for byte in remaining
    )


def split_chunks(content, data):
    size = 1 + len(data) % 7
    return [content[start : start + size] for start in range(0, len(content), size)]


def assert_plain_json(calls):
    for call in calls:
        assert isinstance(call.args, dict) and not (call.problem and call.args)
        assert json.loads(msgspec.json.encode(call.args)) == call.args


def parse_text(dialect, text, request):
    return dialect.parse_response(RawResponse(text), request, TOOLS)


def fuzz_markup(data):
    text = decode_text(data, MARKUP)
    assert_plain_json(extract_calls(text, TOOLS))
    request = ModelRequest([Message("user", text)], TOOLS.tools)
    for dialect in DIALECTS[:2]:  # No call runs if the response only repeats the user's message.
        assert all(
            c.problem or not TOOLS.find(c.name) for c in parse_text(dialect, text, request).calls
        )


def fuzz_dialects(data):
    text, request = decode_text(data, MARKUP), ModelRequest([], TOOLS.tools)
    for finish in ("stop", "length"):
        assert_plain_json(
            DIALECTS[1].parse_response(RawResponse(text, finish=finish), request, TOOLS).calls
        )
    assert_plain_json(DIALECTS[2].parse_response(RawResponse(reasoning=text), request, TOOLS).calls)
    DIALECTS[2].parse_response(RawResponse(text), ModelRequest([], TOOLS.tools, "none"), TOOLS)


def fuzz_stream_filter(data):
    text, request = decode_text(data, MARKUP), ModelRequest([], TOOLS.tools)
    for dialect in DIALECTS[:2]:
        parsed, stream_filter = (
            dialect.parse_response(RawResponse(text), request, TOOLS),
            dialect.create_stream_filter(request, TOOLS),
        )
        events = [
            event for chunk in split_chunks(text, data) for event in stream_filter.feed(Text(chunk))
        ]
        visible_text = ""
        for event in [*events, *stream_filter.finish(parsed)]:
            if event.type != "reasoning":
                visible_text = visible_text + event.text if event.type == "text" else ""
        assert visible_text.strip() == parsed.content.strip()


def fuzz_arguments(data):
    text = decode_text(data, JSON)
    raw = RawToolCall("book", text)
    calls = (
        DIALECTS[0]
        .parse_response(RawResponse(calls=[raw]), ModelRequest([], TOOLS.tools), TOOLS)
        .calls
    )
    assert calls
    assert_plain_json(calls)
    if early_call := parse_streamed_call(raw, TOOLS):
        assert calls == [early_call]
        assert parse_json_response(text, TOOLS.find("book")) == early_call.args
        assert parse_json_response(text) == json.loads(text)
    with suppress(ValueError):
        parse_json_response(text)


def fuzz_sse(data):
    def decode_events(chunks):
        events = SSEDecoder()
        try:
            return repr(
                [value for chunk in chunks for value in events.feed(chunk)] + events.close()
            )
        except ReplyError:
            return None

    body = decode_text(data, STREAM).encode()
    assert decode_events([body]) == decode_events(split_chunks(body, data))


def fuzz_calculator(data):
    with suppress(ToolError):
        assert isinstance(calculate(decode_text(data, ARITHMETIC)), int | float | str)


TARGETS = {
    name.removeprefix("fuzz_"): f for name, f in globals().items() if name.startswith("fuzz_")
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    flags = ["-max_total_time=180", "-max_len=200", "-len_control=0", "-timeout=10", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], *flags], TARGETS[sys.argv[1]])
    atheris.Fuzz()
