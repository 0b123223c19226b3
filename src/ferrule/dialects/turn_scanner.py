"""Scan a turn in either text dialect. Models mix the two, so one scanner handles both.

The first action outside reasoning is the call: the rest was written without its result. Text with
no label is the answer, unless a label or an action follows it. This module tracks the sections of
a turn; `actions` and `envelopes` parse their content.
"""

import re
from typing import Any, Literal

from ferrule.dialects import actions, envelopes
from ferrule.dialects.actions import BULLET, LABEL, LABELS, get_label_kind, match_label
from ferrule.dialects.json_parser import JSONReader, ParseError, parse_objects, unescape
from ferrule.dialects.markup import CHUNK_TRIGGER
from ferrule.dialects.markup.tokens import ENDING, build_alternation, list_prefixes, skip_pattern
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.dialects.scanner import MARKERS, NEED_MORE, Scanner
from ferrule.dialects.type_inference import SchemaCursor
from ferrule.providers.backend import ModelRequest, RawResponse, RawToolCall
from ferrule.tools import Toolset
lazy from ferrule.dialects.quotations import is_quoted_call

# "answered" follows a JSON answer, and "discarding" is text that follows the first action.
type Section = Literal["preamble", "thought", "answer", "answered", "acted", "discarding"]

_BOUNDARY = r"\n.!?。！？>\]"
_START = rf"(?<![^{_BOUNDARY}])"
_LABEL_PREFIX = build_alternation(*list_prefixes(*LABELS))
_PARTIAL_MARKER = re.compile(
    rf"(?:{_START}{BULLET}[*_]{{0,2}}(?:(?ai:{_LABEL_PREFIX})[ \r\d*_]{{0,8}})?"
    rf"|{envelopes.PARTIAL_OPENING})\Z"
)
_AT_BOUNDARY = re.compile(f"[{_BOUNDARY}]")
_TURN_TRIGGER = re.compile(rf"[{{{_BOUNDARY}]|{CHUNK_TRIGGER.pattern}")
_ANSWER_TRIGGER = re.compile(rf"\n|{CHUNK_TRIGGER.pattern}")
_STRING_TRIGGER = re.compile(r'["\\]')
_NEXT_LINE = re.compile(r"[^\n]{0,500}\n")
_FENCE_OPENER = re.compile(r"(?:`{1,9}\w{0,20}|\[)\s*\Z")
_MAX_BUFFERED_PREAMBLE = 200
"""Unlabelled text is usually a thought, so this many characters are buffered in a stream."""
_QUOTED_ACTION = (
    "its action is copied from a user message or a tool result, and a copied action is never run"
)


def get_answer_action(request: ModelRequest) -> str:
    """Return the action that ends a run: `final`, unless a tool has that name."""
    name = "final"
    while any(tool.name == name for tool in request.tools):
        name += "_answer"
    return name


class TurnScanner(Scanner):
    """A `Scanner` that also scans ReAct labels and JSON actions."""

    trigger = _TURN_TRIGGER
    markers = re.compile(rf"{MARKERS}|{envelopes.OPENING}|{_START}{LABEL}")

    def __init__(self, tools: Toolset | None, request: ModelRequest | None = None) -> None:
        super().__init__(tools, request)
        self.answer_action = get_answer_action(request) if request else "final"
        self.templates = "", ""  # How to call and how to answer, for feedback.
        self._known_tools = tools or Toolset()
        self._section: Section = "preamble"
        self._preamble_size = 0
        self._is_in_fence = False  # The whole turn is inside a fence.
        self._had_preamble = self._has_thought_in_answer = self._is_in_bold = False
        self._is_quoting = False  # A colon introduced the labels in the answer.
        # The text up to a thought that follows a preamble, and where `reasoning_parts` has each.
        self._before_thought: tuple[str, int, int] | None = None
        self._is_at_boundary = True
        self._string_position = NEED_MORE  # Offset in a streamed JSON answer.

    def parse_response(self, response: RawResponse, parsed: ParsedResponse) -> None:
        super().parse_response(response, parsed)
        if self._is_in_bold:  # **Final Answer: 4**
            parsed.content = parsed.content.removesuffix("**")
        if self._section == "discarding":
            parsed.notes.append("dropped what followed the first action")
        elif self._section == "thought" and not (self.spans or response.calls):
            parsed.feedback = self.build_feedback(
                "it has a thought, but neither an action nor an answer"
            )

    def build_feedback(self, problem: str) -> str:
        call, answer = self.templates
        call_help = "" if self.tools is None else f"To call a tool, write:\n{call}\n\n"
        return f"Your reply could not be used: {problem}.\n\n{call_help}To answer, write:\n{answer}"

    @property
    def has_declared_answer(self) -> bool:
        # A channel does not count, because the prompt asks for actions in the response text.
        return self._section in ("answer", "answered")

    def needs_every_chunk(self) -> bool:
        return super().needs_every_chunk() or self._is_at_boundary or not self.can_emit_text()

    def can_emit_text(self) -> bool:
        return not self.is_at_start and (
            self._section != "preamble" or self._preamble_size > _MAX_BUFFERED_PREAMBLE
        )

    def find_partial_marker(self, text: str, pos: int) -> int:
        partial = _PARTIAL_MARKER.search(text, max(pos, len(text) - 80))
        return min(
            super().find_partial_marker(text, pos), partial.start() if partial else len(text)
        )

    def scan(self, text: str, pos: int, is_final: bool) -> int:
        if self._string_position == NEED_MORE:
            pos = super().scan(text, pos, is_final)
            if self._string_position == NEED_MORE:
                self._is_at_boundary = bool(_AT_BOUNDARY.match(text[pos - 1 : pos]))
                return pos
            pos, self._is_at_boundary = self._string_position, False
        return self._scan_answer_string(text, pos)

    def append_text(self, text: str) -> None:
        if self._section in ("preamble", "answer"):
            self._preamble_size += len(text)
            super().append_text(text)
            return
        if self._section == "thought":
            self.reasoning_parts.append(text)
        elif self._section == "acted" and text.strip("`]\n\r\t "):
            self._section = "discarding"
        if "\n" in text:
            self.inline_code = ""

    def keep_quotation(self, text: str, start: int, end: int) -> int:
        if self._section == "thought" and self._before_thought:
            # The thought belongs to the quotation, so the preamble began the answer.
            preamble, preamble_index, thought_index = self._before_thought
            thought = "".join(self.reasoning_parts[thought_index:])
            del self.reasoning_parts[preamble_index:]
            self._section = "preamble"
            self.append_text(preamble + thought)
        elif self._section == "thought" or (self._section == "preamble" and self.is_at_start):
            return self._reject_action(_QUOTED_ACTION, text, start, end)
        return super().keep_quotation(text, start, end)

    def retract_text(self) -> None:
        super().retract_text()
        self._before_thought = None
        self._section, self._preamble_size, self.trigger = "preamble", 0, _TURN_TRIGGER
        self._is_quoting = False

    def scan_start(self, text: str, pos: int, is_final: bool) -> int:
        if self._section != "preamble":
            return pos
        if encoded := envelopes.ENCODED.match(text, pos):
            if not is_final:
                return NEED_MORE
            if encoded["confirmed"] and envelopes.ACTION_KEY.search(text, pos, pos + 2000):
                return self._scan_encoded_envelope(text, pos)
        if text[pos : pos + 80].lstrip("[ \r\n\t").startswith(("{", "Action:")):
            return pos
        return super().scan_start(text, pos, is_final)

    def record_calls(
        self, raw_calls: list[RawToolCall], problem: str, text: str, start: int, end: int
    ) -> None:
        if self._section != "discarding":
            if not self.spans:
                self._enter_section("acted")
            if self.tools is None:
                raw_calls, problem = [], "no tool may be called now"
            super().record_calls(raw_calls, problem, text, start, end)

    def scan_marker(self, match: re.Match[str], is_final: bool) -> int:
        text, (start, end) = match.string, match.span()
        if match[0] == "{":
            return self._scan_envelope(text, start, is_final)
        if match["label"]:
            if not is_final and end >= len(text) - 1:
                return NEED_MORE
            return self._scan_label(match, get_label_kind(match), is_final)
        closes_turn = self._is_in_fence and not self.fence and match[0].startswith("```")
        if closes_turn and skip_pattern(ENDING, text, end) == len(text):
            return len(text) if is_final else NEED_MORE
        return super().scan_marker(match, is_final)

    def _may_be_draft(self, response: RawResponse) -> bool:
        return self._had_preamble and not (self._has_reasoning or response.reasoning)

    def _enter_section(self, section: Section) -> None:
        """Start a section of the turn. The text before it was not the answer."""
        self._is_in_fence = self._is_in_fence or bool(self.fence)
        preamble = "".join(self.text_parts)
        self.text_parts[:] = [preamble[:-40] + _FENCE_OPENER.sub("", preamble[-40:])]
        self._had_preamble |= self._section == "preamble" and bool(self.text_parts[0].strip())
        self.retract_text()
        self._section, self.trigger = (
            section,
            _ANSWER_TRIGGER if section == "answer" else _TURN_TRIGGER,
        )

    def _enter_thought(self, label: str) -> None:
        preamble, preamble_index = "".join(self.text_parts), len(self.reasoning_parts)
        has_preamble = self._section == "preamble" and preamble.strip() and not self._is_in_fence
        self._enter_section("thought")
        if has_preamble:
            self._before_thought = preamble + label, preamble_index, len(self.reasoning_parts)

    def _scan_label(self, match: re.Match[str], kind: str, is_final: bool) -> int:
        text, (start, end) = match.string, match.span()
        starts_line = start == 0 or text[start - 1] == "\n" or self.is_at_start
        if match["heading"] and not (starts_line and self._is_label(kind)):
            pass
        elif self._section == "answer":
            if starts_line and not (self.fence or self.inline_code or self._is_quoting):
                return self._scan_label_in_answer(match, kind, is_final)
        elif self.spans or self.inline_code or kind in ("observation", "question"):
            pass
        elif (
            self.fence
            and self._section == "preamble"
            and (after := self._find_example_end(text, end, is_final))
        ):
            return after if after == NEED_MORE else self.keep_as_text(text, start, after)
        elif kind == "action":
            return self._scan_action(text, start, end, is_final)
        elif self._section == "answered":
            pass
        elif kind == "final" or (kind == "answer" and self._section == "thought" and starts_line):
            self._enter_section("answer")
            self._is_in_bold = match[0].count("**") == 1
            return end
        elif kind == "thought" and starts_line:
            self._enter_thought(match[0])
            return end
        elif kind == "input":
            return (
                self._reject_action("it names no action", text, start, end)
                if is_final
                else NEED_MORE
            )
        return self.keep_as_text(text, start, end)

    def _is_label(self, kind: str) -> bool:
        """Whether a heading is a label, and not the title of a section in an answer."""
        if self._section == "answer":
            return kind == "action"
        return self._section != "preamble" or self.is_at_start or kind in ("action", "final")

    def _scan_label_in_answer(self, match: re.Match[str], kind: str, is_final: bool) -> int:
        """Keep a label as part of the answer, unless it clearly starts a new section."""
        text, (start, end) = match.string, match.span()
        if "".join(self.text_parts[-9:]).rstrip().endswith((":", "：")):
            self._is_quoting = True
        elif kind == "action":
            return self._scan_action(text, start, end, is_final)
        elif kind == "final" and (self.is_at_start or self._has_thought_in_answer):
            self._enter_section("answer")
            return end
        elif kind == "question":  # After its answer, the model may generate another task.
            following = skip_pattern(_NEXT_LINE, text, end)
            if not is_final and len(text) - following < (40 if following > end else 500):
                return NEED_MORE
            if get_label_kind(match_label(text, following)) in ("thought", "action"):
                return len(text) if is_final else NEED_MORE
        self._has_thought_in_answer |= kind == "thought"
        return self.keep_as_text(text, start, end)

    def _find_example_end(self, text: str, pos: int, is_final: bool) -> int:
        """Return where the open fence closes, if there is text on both sides of it, else 0."""
        if next((part for part in self.text_parts if not part.isspace()), "") != self.fence:
            if not is_final:
                return NEED_MORE
            close = text.find(f"\n{self.fence}", pos)
            after = close + 1 + len(self.fence)
            if (
                close >= 0
                and skip_pattern(ENDING, text, after) < len(text)
                and not match_label(text, after)
            ):
                return close
        self._is_in_fence, self.fence = True, ""
        return 0

    def _scan_action(self, text: str, start: int, pos: int, is_final: bool) -> int:
        header = actions.parse_header(text, pos)
        if not is_final and len(text) - header.end < 24:  # The next label may be incomplete.
            return NEED_MORE
        name, label = header.name, header.label
        tool = self._known_tools.find(name)
        if self._section == "answer":
            if not (tool and header.has_input):
                return self.keep_as_text(text, start, pos)
        elif self._is_answer_action(name) and (label or header.bracketed is not None):
            self._enter_section("answer")
            self.append_text(header.bracketed or "")
            return label.end() if label else header.end
        elif not tool and name.lower() in actions.NO_ACTION:
            self._enter_section("thought")
            return (
                label.end() if label and header.has_input else header.end if name.isalpha() else pos
            )
        elif (inner := match_label(text, pos)) and get_label_kind(inner) == "final":
            return self.scan_marker(inner, is_final)
        elif not (tool or header.has_input or (self._section == "thought" and " " not in name)):
            return self.keep_as_text(text, start, pos)
        if not is_final:
            return NEED_MORE
        try:
            args, end = actions.parse_arguments(text, header, self._known_tools, self.is_truncated)
        except ParseError as error:
            end = max(error.position, pos)
            if self._section == "answer":
                return self.keep_as_text(text, start, end)
            return self._reject_action(f"{name} was not run, as {error}", text, start, end)
        return self._accept_action(RawToolCall(name, args), text, start, end)

    def _accept_action(self, call: RawToolCall, text: str, start: int, end: int) -> int:
        """Accept an action, unless it is a quotation."""
        if self.request and is_quoted_call([call], self.request, self._known_tools):
            return self.keep_quotation(text, start, end)
        self.record_calls([call], "", text, start, end)
        return end

    def _is_answer_action(self, name: str) -> bool:
        return actions.is_answer_action(name, self._known_tools, self.answer_action)

    def _reject_action(self, problem: str, text: str, start: int, end: int) -> int:
        self.record_calls([], problem, text, start, end)
        return end

    def _scan_envelope(self, text: str, start: int, is_final: bool) -> int:
        if self._section == "answer":
            return self.keep_as_text(text, start, start + 1)
        header = envelopes.ANSWER_PREFIX.match(text, start)
        if header and (self._section == "answered" or not self._is_answer_action(header["action"])):
            header = None
        if not is_final:
            if header and not self.inline_code:
                self._enter_section("answer")
                self.reasoning_parts.append(header["thought"] or "")
                self._string_position, self.trigger = header.end(), _STRING_TRIGGER
            return NEED_MORE
        reader = JSONReader(text, start, exact=True)
        try:
            value = reader.read_body()
        except ParseError as error:
            end = max(error.position, start + 1)
            if header and self.is_truncated and not self.spans:
                self._enter_section("answer")
                self._scan_answer_string(text, header.end())
                return len(text)
            if self.spans or not (
                self.is_at_start or envelopes.ACTION_KEY.search(text, start, end)
            ):
                return self.keep_as_text(text, start, end)
            return self._reject_action(str(error), text, start, end)
        if self.spans or (self.inline_code and text[reader.pos : reader.pos + 9].strip("`.。\n ")):
            return self.keep_as_text(text, start, reader.pos)
        return self._accept_envelope(value, text, start, reader.pos)

    def _scan_encoded_envelope(self, text: str, start: int) -> int:
        """Scan a turn that is an object encoded twice."""
        objects, problem = parse_objects(text[start:], "")
        if problem:
            return self._reject_action(problem, text, start, len(text))
        return self._accept_envelope(objects[0], text, start, len(text))

    def _accept_envelope(self, data: dict[str, Any], text: str, start: int, end: int) -> int:
        try:
            envelope = envelopes.parse_envelope(
                data, self._known_tools, self.answer_action, self.is_at_start, end
            )
        except ParseError as error:
            return self._reject_action(str(error), text, start, end)
        kind, name, value, thought = envelope
        if kind == "answer":
            if self._section != "answered":
                self._enter_section("answer")
                self.reasoning_parts.append(thought)
                self.append_text(value)
                self._section = "answered"
            return end
        if kind == "call" and not (self._section == "thought" or self.fence):
            return (
                self.scan_call(text, start, is_leading=True)
                if self.is_at_start
                else self.keep_as_text(text, start, end)
            )
        if kind == "data":
            return self.keep_as_text(text, start, end)
        try:
            args = actions.bind_input(
                value, SchemaCursor.from_tool(self._known_tools.find(name)), end
            )
        except ParseError as error:
            return self._reject_action(f"{name} was not run, as {error}", text, start, end)
        self.reasoning_parts.append(thought)
        return self._accept_action(RawToolCall(name, args), text, start, end)

    def _scan_answer_string(self, text: str, pos: int) -> int:
        """Append the part of a JSON string that has no incomplete escape."""
        end = skip_pattern(envelopes.STRING_PREFIX, text, pos)
        try:
            self.append_text(unescape(text[pos:end]))
        except ValueError:
            return pos
        return end
