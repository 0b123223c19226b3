"""Split a response into text, reasoning and calls, in one pass from left to right.

A call consumes its values, so markers inside them are data. Outside calls, markers in code are
quotations. The input may be a partial stream: unless it `is_final`, scanning stops at anything
that is still ambiguous, and at anything that may be a call.
"""

import json
import re

from msgspec import Struct

from ferrule.dialects.arguments import parse_call
from ferrule.dialects.json_values import TRUNCATED
from ferrule.dialects.markup import CHUNK_TRIGGER, is_bare_call_start
from ferrule.dialects.markup.formats import HARMONY_HEADER_PART, HARMONY_MARKERS, WRAPPERS
from ferrule.dialects.markup.tokens import (
    ANSWER_TOKENS,
    CALL_OPENERS,
    DRAFT_TAGS,
    ENDING,
    FRAME_TOKENS,
    INKLING_HEADER,
    PAIRED_STOP_TOKENS,
    REASONING_CLOSERS,
    REASONING_TAGS,
    SECTION_TOKENS,
    STOP_TOKENS,
    build_alternation,
    list_prefixes,
    skip_pattern,
)
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.messages import ToolCall
from ferrule.providers.backend import MAX_CALLS_PER_REPLY, ModelRequest, RawResponse, RawToolCall
from ferrule.tools import Toolset
lazy from ferrule.dialects.markup.call_parser import CallParser
lazy from ferrule.dialects.quotations import is_quoted_call, is_quoted_text

NEED_MORE = -1
"""Returned instead of a position when more text is needed."""

_TOKENS = (
    *(*CALL_OPENERS, *REASONING_TAGS, *REASONING_CLOSERS, *STOP_TOKENS, *FRAME_TOKENS),
    *(*HARMONY_MARKERS, *PAIRED_STOP_TOKENS, *SECTION_TOKENS, *DRAFT_TAGS, *DRAFT_TAGS.values()),
)
MARKERS = rf"``*|~~~+|{build_alternation(*_TOKENS)}"
_PARTIAL_TOKENS = list_prefixes(*(token[:-1] for token in (*_TOKENS, "~~~")))
_MAX_TOKEN_LENGTH = max(map(len, _TOKENS))
_TOKEN_START = re.compile(r"[<\[\]~◁]|\bf|>>")
_LINE_FENCE_INFO = re.compile(r"[^`\n{<]{0,100}(\n|\Z)")
_INLINE_FENCE_INFO = re.compile(r" ?[\w+#.-]{0,20}[ \t\r]{0,20}(\n|\Z)")
_BEFORE_MENTION = " \"'“(（"
_AFTER_MENTION = re.compile(r""" [a-z标]|[,.;:)"'”，。）标]""")
_LINE_END = re.compile(r"[ \t\r]{0,20}(\n|\Z)")
_MESSAGE_HEADER = re.compile(rf"{HARMONY_HEADER_PART}{{0,200}}+(<\|message\|>)?")
_RECIPIENT = re.compile(r"to=([\w.-]*)")
_LEADING_RECIPIENT = re.compile(r"\s*+to=[\w.-]{1,128}+<\|message\|>")
_TEXT_RECIPIENTS = ("self", "user", "commentary", "developer")
_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s*+final\b")
_AUTHOR_NAME = re.compile(r"[\w.-]{0,128}")
_BLOCKQUOTE = re.compile(r"(?m)^> [^\n]*\Z")
_INDENTED_BLOCK_START = re.compile(r"[:：]\r?\n\r?\n(?: {4}|\t)\Z")
_INDENTED_BLOCK = re.compile(r"[^\n]*+(?:[\r\n]++(?: {4}|\t)[^\n]*+)*+")
_QUOTE_PAIRS = ('""', "''", "“”", "「」")
_INLINE_CODE_END = re.compile(r"``*|\n[ \t\r]*\n")


class CallSpan(Struct):
    """A range of call markup: its complete calls, and why the rest is unparsable, if it is."""

    calls: list[ToolCall]
    problem: str
    source: str
    end: int
    index: int
    """The index of its placeholder in `Scanner.text_parts`."""
    notes: list[str]
    repeated_calls: list[ToolCall] = []
    """Copies of the calls of the span before, which do not run."""


class Scanner:
    """Scans one response. With `tools=None`, nothing in it is a call."""

    trigger = CHUNK_TRIGGER
    markers = re.compile(MARKERS)

    def __init__(self, tools: Toolset | None, request: ModelRequest | None = None) -> None:
        self.tools, self.request = tools, request
        self.text_parts: list[str] = []
        self.reasoning_parts: list[str] = []
        self.spans: list[CallSpan] = []
        self.retraction_count = 0
        self.is_at_start = True  # The text so far is only whitespace.
        self.is_truncated = False
        self.has_literal_calls = False  # Call syntax in the text is known to be content.
        self.fence = self.inline_code = ""  # The delimiter that opened the current code.
        self._reasoning_closer = ""  # The tag that ends the current reasoning block.
        self._has_reasoning = False
        self._is_user_channel = self._is_answer_channel = False
        self._draft_closer = ""  # The tag that ends the current block of `DRAFT_TAGS`.
        self._stray_token_indexes: list[int] = []  # Where `text_parts` has `SECTION_TOKENS`.
        self._mentioned_closers: set[str] = set()  # Their openers occurred as ordinary text.
        self._absent_closers: set[str] = set()
        self._parser: CallParser | None = None

    def parse_response(self, response: RawResponse, parsed: ParsedResponse) -> None:
        """Fill in `parsed` from a complete response."""
        self.is_truncated = response.finish == "length"
        text = response.content
        end = self._find_truncated_opener(text)
        self.scan(text[:end], 0, is_final=True)
        if end < len(text) and not self.is_in_reasoning:
            self.record_calls([], TRUNCATED, text, end, len(text))
        if self.spans or response.calls:
            for index in self._stray_token_indexes:
                token = self.text_parts[index]
                self.text_parts[index] = token[len(token.rstrip()) :]
        content, reasoning = "".join(self.text_parts), "".join(self.reasoning_parts).strip()
        parsed.content = content if content == response.content else content.strip()
        parsed.reasoning = "\n".join(filter(None, (response.reasoning, reasoning)))
        if response.calls:
            if self.spans:
                parsed.notes.append("dropped call markup that accompanied native calls")
            return
        if not (self.spans or content.strip() or self.is_truncated):
            self.spans = self._find_calls_ending_reasoning(parsed.reasoning)
        elif self.spans and self.is_truncated and self._may_be_draft(response):
            self.spans = [CallSpan([], TRUNCATED, "", 0, 0, [])]
        for span in self.spans:
            parsed.calls += span.calls
            parsed.notes += span.notes
            if span.problem:
                parsed.feedback = self.build_feedback(span.problem)

    def build_feedback(self, problem: str) -> str:
        """Return the message that asks the model to correct `problem`."""
        return build_call_feedback(problem)

    @property
    def has_declared_answer(self) -> bool:
        """Whether the model marked its text as the answer, so that bare JSON in it is data."""
        return self._is_answer_channel

    def needs_every_chunk(self) -> bool:
        """Whether even a chunk that does not match `trigger` must be scanned."""
        return bool(self.is_at_start or self._reasoning_closer or self.inline_code)

    @property
    def is_in_reasoning(self) -> bool:
        return bool(self._reasoning_closer)

    def can_emit_text(self) -> bool:
        """Whether `text_parts` may be streamed to the user."""
        return not self.is_at_start

    def scan(self, text: str, pos: int, is_final: bool) -> int:
        """Scan `text` from `pos`, and return the position at which scanning stopped."""
        limit = len(text) if is_final else self.find_partial_marker(text, pos)
        while pos < limit:
            if self._reasoning_closer:
                end = self._scan_reasoning(text, pos, limit, is_final)
            elif self.is_at_start and (end := self.scan_start(text, pos, is_final)) != pos:
                pass
            elif (match := self.markers.search(text, pos)) and match.start() < limit:
                pos = self.keep_as_text(text, pos, match.start())
                end = self.scan_marker(match, is_final)
            else:
                return self.keep_as_text(text, pos, limit)
            if end == NEED_MORE:
                break
            pos = end
        return pos

    def find_partial_marker(self, text: str, pos: int) -> int:
        """Return the start of an incomplete marker at the end of `text`, or else `len(text)`."""
        return _find_partial_token(text, pos)

    def append_text(self, text: str) -> None:
        if text:
            self.text_parts.append(text)
            self.is_at_start = self.is_at_start and text.isspace()
            if "\n" in text:
                self.inline_code = ""

    def keep_as_text(self, text: str, start: int, end: int) -> int:
        """Append `text[start:end]` as ordinary text, and return `end`."""
        self.append_text(text[start:end])
        return end

    def keep_quotation(self, text: str, start: int, end: int) -> int:
        """Handle a call that was copied from the request, and return `end`."""
        self.has_literal_calls = True
        return self.keep_as_text(text, start, end)

    def retract_text(self) -> None:
        """Reclassify all text and calls so far as reasoning."""
        for span in self.spans:
            self.text_parts[span.index] = span.source
        self.reasoning_parts += self.text_parts
        self.text_parts.clear()
        self.spans.clear()
        self._stray_token_indexes.clear()
        self.retraction_count += 1
        self.is_at_start, self.fence, self.inline_code = True, "", ""

    def scan_start(self, text: str, pos: int, is_final: bool) -> int:
        """Scan a call that starts the response with no marker. Return `pos` if there is none."""
        if _LEADING_RECIPIENT.match(text, pos):
            return self._scan_message_header(text, pos, is_final)
        tools = None if self.has_declared_answer else self.tools
        is_call = not self.spans and is_bare_call_start(text, pos, tools, is_final)
        if is_call is None or (is_call and not is_final):
            return NEED_MORE
        if is_call and text.startswith("all\n", pos) and ">>>" in text:
            return pos + len("all\n")  # Functionary's recipient for text.
        return self.scan_call(text, pos, is_leading=True) if is_call else pos

    def scan_marker(self, match: re.Match[str], is_final: bool) -> int:
        """Handle a marker, and return the position at which to continue."""
        text, token, (start, end) = match.string, match[0], match.span()
        if token[0] in "`~":
            return self._scan_code_delimiter(match, is_final)
        if self.fence:
            return self.keep_as_text(text, start, end)
        if self.inline_code and (after := self._find_inline_code_end(text, end, is_final)):
            return after if after == NEED_MORE else self.keep_as_text(text, start, after)
        if token in CALL_OPENERS and self.tools is not None and not self._is_user_channel:
            return self.scan_call(text, start) if is_final else NEED_MORE
        if token in HARMONY_MARKERS:
            return self._scan_message_header(text, start, is_final)
        if token in REASONING_TAGS:
            return self._open_reasoning(match, is_final)
        if token == INKLING_HEADER:
            name_end = skip_pattern(_AUTHOR_NAME, text, end)
            if not is_final and _find_partial_token(text, name_end) == name_end:
                return NEED_MORE
            return name_end if text.startswith("<|content_", name_end) else end
        self._is_answer_channel |= token in ANSWER_TOKENS
        return end if token in FRAME_TOKENS else self._scan_unpaired_tag(match, is_final)

    def scan_call(self, text: str, start: int, is_leading: bool = False) -> int:
        """Scan the call markup at `start`."""
        assert self.tools is not None
        parser = self._parser = self._parser or CallParser(text, self.tools, self.is_truncated)
        parse = parser.parse_leading_call if is_leading else parser.parse_marked_call
        raw_calls, problem, end = parse(start)
        if not (raw_calls or problem):
            if text.startswith("<tool_call>", start):
                self._mentioned_closers.add("</tool_call>")
            return self._keep_token(text, start, end)
        if self._draft_closer and parser.find_closer(self._draft_closer, end):
            self.has_literal_calls = True
            return self.keep_as_text(text, start, end)
        if example_end := self._find_example_call_end(text, start, end):
            self.has_literal_calls = True
            return self.keep_as_text(text, start, example_end)
        if problem and len(self.spans) > MAX_CALLS_PER_REPLY:
            end = len(text)
        if raw_calls and self.request is not None:
            # Other calls do not count as quoting `name(...)`: users write that to request a call.
            is_echo = is_leading and is_quoted_text(text[start:end], self.request)
            if is_echo or is_quoted_call(raw_calls, self.request, self.tools):
                return self.keep_quotation(text, start, end)
        self.record_calls(raw_calls, problem, text, start, end)
        if self.spans[-1].end == end:
            notes = (f"read a call to {raw.name} from the text" for raw in raw_calls)
            self.spans[-1].notes += notes
        return end

    def record_calls(
        self, raw_calls: list[RawToolCall], problem: str, text: str, start: int, end: int
    ) -> None:
        """Record the calls and the problem of `text[start:end]`."""
        notes: list[str] = []
        tools = self.tools or Toolset()
        calls = [call for raw in raw_calls for call in parse_call(raw, tools, notes)]
        repeated: list[ToolCall] = []
        if calls and self.spans and _is_restart(self.spans[-1], calls, text, start):
            notes.append(f"dropped a second copy of the call to {calls[0].name}")
            calls, repeated = [], calls
        index = len(self.text_parts)
        self.spans.append(CallSpan(calls, problem, text[start:end], end, index, notes, repeated))
        self.text_parts.append("")

    def _keep_token(self, text: str, start: int, end: int) -> int:
        """Keep markup that belongs to no call as text, and return `end`."""
        index = len(self.text_parts)
        self.keep_as_text(text, start, end)
        if index < len(self.text_parts) and text[start:end].strip() in SECTION_TOKENS:
            self._stray_token_indexes.append(index)
        return end

    def _find_truncated_opener(self, text: str) -> int:
        """Return the start of a call's first tag if truncation split it, or else `len(text)`."""
        if self.is_truncated and self.tools:
            start = _find_partial_token(text, 0)
            tail = text[start:]
            is_tag = len(tail) > 3 and not tail[0].isalpha()
            if is_tag and any(opener.startswith(tail) for opener in CALL_OPENERS):
                return start
        return len(text)

    def _find_example_call_end(self, text: str, start: int, end: int) -> int:
        """Return where an indented or quoted example around a call ends, or 0 if there is none."""
        context_start = max(start - 200, self.spans[-1].end if self.spans else 0)
        before = text[context_start:start]
        if _INDENTED_BLOCK_START.search(before):
            return skip_pattern(_INDENTED_BLOCK, text, end)
        is_in_quotes = start > 1 and before[-1:] + text[end : end + 1] in _QUOTE_PAIRS
        return end if is_in_quotes or _BLOCKQUOTE.search(text, context_start, start) else 0

    def _scan_unpaired_tag(self, match: re.Match[str], is_final: bool) -> int:
        """Handle a stop token, or a closing tag with no opener."""
        text, token, (start, end) = match.string, match[0], match.span()
        if token in self._mentioned_closers:
            self._mentioned_closers.remove(token)
        elif token in PAIRED_STOP_TOKENS:
            self._mentioned_closers.add(PAIRED_STOP_TOKENS[token])
        elif token in DRAFT_TAGS or token == self._draft_closer:
            self._draft_closer = DRAFT_TAGS.get(token, "")
        elif token in SECTION_TOKENS and self.tools is not None and not self.has_literal_calls:
            if not is_final:
                return NEED_MORE
            if text[max(0, start - 9) : start].rstrip().endswith("}"):
                self.record_calls([], "it has no opening tag", text, start, end)
                return end
            return self._keep_token(text, start, end)
        elif token in STOP_TOKENS:
            end = skip_pattern(ENDING, text, end)
            if not is_final and self.find_partial_marker(text, end) == end:
                return NEED_MORE
            if end == len(text):
                return end
        elif token in REASONING_CLOSERS:
            may_be_mention = start > 0 and text[start - 1] in _BEFORE_MENTION
            if may_be_mention and not is_final and len(text) - end < 2:
                return NEED_MORE
            if not (may_be_mention and _AFTER_MENTION.match(text, end)):
                self.retract_text()  # The opener is in the prompt.
                self._has_reasoning = True
                return end
        return self.keep_as_text(text, start, end)

    def _scan_code_delimiter(self, match: re.Match[str], is_final: bool) -> int:
        text, delimiter, (start, end) = match.string, match[0], match.span()
        info = _LINE_FENCE_INFO if text[start - 1 : start] in ("", "\n") else _INLINE_FENCE_INFO
        rest = (_LINE_END if self.fence else info).match(text, end)
        if not is_final and (end == len(text) or (len(delimiter) > 2 and rest and not rest[1])):
            return NEED_MORE
        if self.fence:
            can_close = rest or (text[start - 1] == "\n" and text[end] == " ")
            if can_close and delimiter.startswith(self.fence):
                self.fence = ""
        elif self.inline_code:
            self.inline_code = "" if delimiter == self.inline_code else self.inline_code
        elif len(delimiter) > 2 and rest:
            self.fence = delimiter
        elif delimiter[0] == "`" and len(delimiter) < 5:
            self.inline_code = delimiter
        return self.keep_as_text(text, start, end)

    def _find_inline_code_end(self, text: str, pos: int, is_final: bool) -> int:
        """Return where the current inline code ends, or 0 if its backtick is unpaired."""
        for match in _INLINE_CODE_END.finditer(text, pos):
            if match.end() == len(text) and not is_final:
                return NEED_MORE
            if match[0] == self.inline_code or match[0][0] == "\n":
                self.inline_code = ""
                return match.end() if match[0][0] == "`" else 0
        if is_final:
            self.inline_code = ""
        return 0 if is_final else NEED_MORE

    def _scan_message_header(self, text: str, start: int, is_final: bool) -> int:
        """Scan a Harmony or Muse header, whose channel and recipient classify the message."""
        header = _MESSAGE_HEADER.match(text, start)
        assert header
        is_complete = bool(header[1])
        is_at_end = len(text) - header.end() < len("<|constrain|>")
        recipient = match[1] if (match := _RECIPIENT.search(header[0])) else None
        is_call = recipient is not None and (
            recipient not in _TEXT_RECIPIENTS or "<|channel|>" in header[0]
        )
        if not is_final and (is_call or (is_at_end and not is_complete)):
            return NEED_MORE
        self._is_user_channel = recipient == "user"
        self._is_answer_channel = self._is_user_channel or bool(_FINAL_CHANNEL.search(header[0]))
        self.has_literal_calls |= self._is_user_channel
        if is_call and self.tools is not None:
            if text[header.end() : header.end() + 20].lstrip().startswith("<atem:"):
                return header.end()  # The body repeats the name.
            return self.scan_call(text, start, is_leading=text[start] != "<")
        if not (is_complete or (is_at_end and self.is_truncated)):
            return self.keep_as_text(text, start, max(header.end(), start + 1))
        if "analysis" in header[0]:
            self._reasoning_closer = "<|end|>"
        elif recipient in ("self", "developer"):
            self._reasoning_closer = "<|eom|>"
        return header.end() if is_complete else len(text)

    def _open_reasoning(self, match: re.Match[str], is_final: bool) -> int:
        text, closer, (start, end) = match.string, REASONING_TAGS[match[0]], match.span()
        if not self.is_at_start and text[start - 1] != "\n":
            # Inside a sentence the tag may be a mention, as in "between <think> and </think>".
            absent = self._absent_closers
            close = -1 if closer in absent else text.find(closer, end)
            if close < 0 and not is_final:
                return NEED_MORE
            if close < 0 and closer not in absent:
                has_draft = any(text.find(opener, end) >= 0 for opener in CALL_OPENERS)
                absent.update(() if has_draft else (closer,))
            if closer in absent or (close >= 0 and _is_filler(text[end:close])):
                self._mentioned_closers.add(closer)
                return self.keep_as_text(text, start, end)
        self._reasoning_closer = closer
        return end

    def _scan_reasoning(self, text: str, pos: int, limit: int, is_final: bool) -> int:
        pattern = re.escape(self._reasoning_closer)
        if self._reasoning_closer in ("<|end|>", "<|eom|>"):  # The next header also ends it.
            pattern += r"|(?P<header><\|(?:start|channel)\|>|to=[\w.-]{1,128}+<\|message\|>)"
        match = re.compile(pattern).search(text, pos)
        if match is None:
            self.reasoning_parts.append(text[pos:limit])
            return limit
        if match.lastgroup and (header := _MESSAGE_HEADER.match(text, match.start())):
            is_at_end = len(text) - header.end() < len("<|constrain|>")
            if not (header[1] or is_final) and is_at_end:
                self.reasoning_parts.append(text[pos : match.start()])
                return match.start() if match.start() > pos else NEED_MORE
            if not (header[1] or "to=" in header[0]) and header.end() < len(text):
                self.reasoning_parts.append(text[pos : match.end()])  # It only mentions the token.
                return match.end()
        self.reasoning_parts += (text[pos : match.start()], "\n")
        self._reasoning_closer, self._has_reasoning = "", True
        return match.start() if match.lastgroup else match.end()

    def _may_be_draft(self, response: RawResponse) -> bool:
        """Whether a truncated response may consist of reasoning whose opener is in the prompt."""
        index = self.spans[0].index
        before, after = "".join(self.text_parts[:index]), "".join(self.text_parts[index:])
        has_reasoning = self._has_reasoning or response.reasoning
        return bool(after.strip() or (before.strip() and not has_reasoning))

    def _find_calls_ending_reasoning(self, reasoning: str) -> list[CallSpan]:
        """Return the calls at the end of `reasoning`. A call with text after it is a draft."""
        if self.tools is None:
            return []
        inner = type(self)(self.tools, self.request)
        inner.scan(reasoning, 0, is_final=True)
        end, spans = len(reasoning), []
        for span in reversed(inner.spans):
            if skip_pattern(ENDING, reasoning, span.end) < end:
                break
            span.notes.append("took a call from the reasoning, since the reply was empty")
            spans.append(span)
            end = span.end - len(span.source)
        return spans[::-1]


def contains_call_markup(text: str, tools: Toolset) -> bool:
    """Return whether `text`, which may be truncated, contains a call or the start of one."""
    scanner = Scanner(tools)
    scanner.parse_response(RawResponse(text, finish="length"), ParsedResponse())
    return bool(scanner.spans)


def build_call_feedback(problem: str) -> str:
    """Return the message that asks again for one call. The response's other calls may have run."""
    return (
        f"A tool call in your reply was not run: {problem}. Send that call again, whole, "
        "but do not repeat any call that has a result."
    )


def _is_restart(previous: CallSpan, calls: list[ToolCall], text: str, start: int) -> bool:
    """Whether the markup at `start` repeats `previous`, whose opening tag was never closed."""
    for opener, closer in WRAPPERS.items():
        if text.startswith(opener, start) and previous.source.startswith(opener):
            if closer in previous.source[-200:]:
                return False
            # Unlike `==`, JSON text distinguishes 1 from true.
            first, second = (
                json.dumps([(call.name, call.args) for call in group], sort_keys=True, default=repr)
                for group in (previous.calls or previous.repeated_calls, calls)
            )
            return first == second
    return False


def _find_partial_token(text: str, pos: int) -> int:
    for match in _TOKEN_START.finditer(text, max(pos, len(text) - _MAX_TOKEN_LENGTH)):
        if text[match.start() :] in _PARTIAL_TOKENS:
            return match.start()
    return len(text)


def _is_filler(text: str) -> bool:
    return text.strip(" .…") in ("", "and", "和", "与")
