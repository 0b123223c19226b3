"""The decoder for OpenAI's Chat Completions protocol, and the variants of compatible servers."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from ferrule.events import Text
from ferrule.providers.backend import RawToolCall
from ferrule.providers.decoder import INVALID_CALL_REASONS, ResponseDecoder
from ferrule.providers.error_response import ErrorResponse, is_error_body
from ferrule.providers.tool_calls import ToolCallDelta, check_call_count, is_placeholder
lazy from ferrule.providers.replay import describe_text

_SIGNATURE_FIELDS = ("extra_content", "thought_signature", "encrypted_content", "reasoning_opaque")
"""Opaque fields of a message or call, which the server requires back."""
_OPTIONAL_FIELDS = frozenset(
    ("reasoning_content", "reasoning", "reasoning_details", "refusal", "annotations")
).union(_SIGNATURE_FIELDS)


class _FunctionFragment(Struct, forbid_unknown_fields=True, gc=False):
    arguments: str
    name: Literal[""] | None = None


class _CallFragment(Struct, forbid_unknown_fields=True, gc=False):
    index: int
    function: _FunctionFragment
    id: str | None = None
    type: str | None = None


class _MessageDelta(Struct, forbid_unknown_fields=True, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[_CallFragment, ...] | None = None
    role: str | None = None
    refusal: None = None
    function_call: None = None


class _DeltaChoice(Struct, gc=False):
    delta: _MessageDelta
    index: Literal[0] = 0
    finish_reason: Literal[""] | None = None
    message: None = None
    error: None = None


class _DeltaEvent(Struct, gc=False):
    """The most common event, which decodes fastest. Any other is decoded as a dict."""

    choices: tuple[_DeltaChoice]
    usage: dict[str, Any] | None = None
    error: None = None
    base_resp: None = None


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _Call(Struct, forbid_unknown_fields=True, gc=False):
    id: str
    function: _Function
    index: int | None = None
    type: str | None = None


class _ChatMessage(Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str | None = None
    tool_calls: tuple[_Call, ...] | None = None
    refusal: None = None
    annotations: tuple[()] | None = None


class _Choice(Struct, forbid_unknown_fields=True, gc=False):
    message: _ChatMessage
    finish_reason: Literal["stop", "tool_calls"]
    index: int = 0
    logprobs: None = None


class _Completion(Struct, gc=False):
    """The most common body, which decodes fastest. Any other is decoded as a dict."""

    choices: tuple[_Choice]
    usage: dict[str, Any]
    error: None = None
    base_resp: None = None
    object: Literal["chat.completion"] = "chat.completion"
    type: None = None


class ChatDecoder(ResponseDecoder):
    protocol = "chat"
    event_decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(_DeltaEvent)
    body_decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(_Completion)

    def __init__(
        self, origin: str, tool_names: Collection[str], stream_arguments: bool = False
    ) -> None:
        super().__init__(origin, tool_names, stream_arguments)
        self.may_be_cumulative = True
        """Whether a `message` in a stream may contain all the text so far."""
        self.has_alternatives = False
        """Whether the request set `n`, so that each choice is a response of its own."""
        self._extra: dict[str, Any] = {}
        self._reasoning_field = ""
        """The field in which the reasoning arrived, and in which it is sent back."""
        self._later_choices: dict[Any, list[dict[str, Any]]] = {}
        """The streamed fragments of each choice after the first."""

    def decode_events(self, events: list[Any]) -> None:
        for event in events:
            if type(event) is not _DeltaEvent:
                if isinstance(event, dict):
                    self._decode_event_dict(event)
                continue
            delta = event.choices[0].delta
            if reasoning := delta.reasoning_content or delta.reasoning:
                name = "reasoning_content" if delta.reasoning_content else "reasoning"
                self._reasoning_field = name
                self.append_reasoning(reasoning)
            elif delta.reasoning_content == "" and not self._reasoning_field:
                self._reasoning_field = "reasoning_content"
            if text := delta.content:
                self.text_parts.append(text)
                self.chunks.append(Text(text))
            if delta.tool_calls:
                for call in delta.tool_calls:
                    index, fragment = call.index, call.function.arguments
                    needs_slow_path = call.id or self.stream_arguments
                    if needs_slow_path or not self.accumulator.try_append(index, fragment):
                        self._add_nonempty_delta(ToolCallDelta(index, call.id or "", "", fragment))
            if event.usage:
                self.usage = event.usage

    def decode_body(self, body: _Completion | dict[str, Any]) -> None:
        if not isinstance(body, _Completion):
            self._decode_body_dict(body)
            return
        (choice,) = body.choices
        self.text_parts += filter(None, [choice.message.content])
        for call in choice.message.tool_calls or ():
            function = call.function
            self.complete_calls.append(RawToolCall(function.name, function.arguments, call.id))
        self.usage, self.finish_reason, self.is_complete = body.usage, choice.finish_reason, True

    def _decode_body_dict(self, body: dict[str, Any]) -> None:
        if not (choices := self._read_envelope(body)):
            return
        first = choices[0]
        self._decode_text_fields(_get_message(first))
        self._set_choice_finish_reason(first)
        for call in self._parse_nonempty_calls(first):
            self.add_complete_call(call)
        if len(choices) > 1:
            self._add_later_calls(choices)
        self.is_complete = True

    def _add_later_calls(self, choices: list[dict[str, Any]]) -> None:
        """Gateways to Claude put the text and each call in a choice of its own."""
        first, first_has_calls = choices[0], self.has_calls
        for choice in choices[1:]:
            has_own_index = choice.get("index") != first.get("index")
            if self.has_calls and (self.has_alternatives or (first_has_calls and has_own_index)):
                return
            earlier_calls = [(call.name, call.arguments) for call in self.complete_calls]
            check_call_count(len(earlier_calls))
            for call in self._parse_nonempty_calls(choice):
                if (call.name, call.arguments) not in earlier_calls:
                    self.add_complete_call(call)
                    self._set_choice_finish_reason(choice)

    def flush_pending(self) -> None:
        """Take the calls of later streamed choices, if the first choice has none."""
        if self.has_calls:
            return
        for choice_index, fragments in self._later_choices.items():
            previous_count = len(self.accumulator.calls)
            for fragment in fragments:
                for delta in self._parse_calls(_get_message(fragment)):
                    index = choice_index, delta.call_index
                    self._add_nonempty_delta(delta._replace(call_index=index))
                if len(self.accumulator.calls) > previous_count:
                    self._set_choice_finish_reason(fragment)
            if self.has_calls and self.has_alternatives:
                break

    def get_choices(self, body: dict[str, Any]) -> list[Any]:
        return body.get("choices") or []

    def _read_envelope(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """Raise the error in `body`, or record its usage and return its choices."""
        if is_error_body(body):
            raise ErrorResponse({name: body[name] for name in body if name != "choices"})
        choices = list(filter(None, self.get_choices(body)))
        first = choices[0] if choices else {}
        if first.get("error"):
            raise ErrorResponse(first["error"])
        usage = body.get("usage") or first.get("usage") or (body.get("x_groq") or {}).get("usage")
        if isinstance(usage, dict):
            self.usage = usage
        return choices

    def _decode_event_dict(self, event: dict[str, Any]) -> None:
        for choice in self._read_envelope(event):
            if choice_index := choice.get("index"):
                self._later_choices.setdefault(choice_index, []).append(choice)
                continue
            is_last = bool(choice.get("finish_reason"))
            delta = choice.get("delta") or self._remove_resent_text(_get_message(choice), is_last)
            self._decode_text_fields(delta)
            if calls := self._parse_calls(delta):
                for call in self.accumulator.infer_indexes(calls):
                    self._add_nonempty_delta(call)
            if is_last:
                self._set_choice_finish_reason(choice)

    def _add_nonempty_delta(self, delta: ToolCallDelta) -> None:
        if delta.id or delta.name or delta.extra or delta.arguments not in (None, ""):
            self.add_call_delta(delta)

    def _set_choice_finish_reason(self, choice: dict[str, Any]) -> None:
        # OpenRouter reports Gemini's invalid call only in native_finish_reason.
        native_reason = choice.get("native_finish_reason")
        is_invalid_call = native_reason and str(native_reason).lower() in INVALID_CALL_REASONS
        self.set_finish_reason(native_reason if is_invalid_call else choice.get("finish_reason"))

    def _parse_calls(self, message: dict[str, Any]) -> list[ToolCallDelta]:
        """Return one delta per entry of `tool_calls`, so that each retains its position."""
        entries = message.get("tool_calls") or message.get("function_call") or ()
        deltas = []
        for entry in [entries] if isinstance(entries, dict) else entries:
            entry = entry or {}
            function = entry.get("function") or entry
            if not isinstance(function, dict):
                function = {**entry, "name": function}
            deltas.append(
                ToolCallDelta(
                    entry.get("index"),
                    str(entry.get("id") or ""),
                    str(function.get("name") or ""),
                    function.get("arguments", function.get("parameters")),
                    self.tag_extra(get_signatures(entry)),
                )
            )
        return deltas

    def _parse_nonempty_calls(self, choice: dict[str, Any]) -> list[ToolCallDelta]:
        calls = self._parse_calls(_get_message(choice))
        return [call for call in calls if call.name or not is_placeholder(call.arguments)]

    def _remove_resent_text(self, message: dict[str, Any], is_last: bool) -> dict[str, Any]:
        """Remove from a streamed `message` the text that earlier events contained."""
        fields = ("content", self.text_parts), (self._reasoning_field, self.reasoning_parts)
        for name, parts in fields:
            text = message.get(name)
            if self.may_be_cumulative and parts and text and isinstance(text, str):
                previous = "".join(parts)
                self.may_be_cumulative = text.startswith(previous) and (
                    text != previous or is_last or len(parts) > 1
                )
                if self.may_be_cumulative:
                    message[name] = text[len(previous) :]
        return message

    def _decode_text_fields(self, message: dict[str, Any]) -> None:
        if not _OPTIONAL_FIELDS.isdisjoint(message):
            self._decode_optional_fields(message)
        if (content := message.get("content")) is not None:
            self._decode_content(content)

    def _decode_optional_fields(self, message: dict[str, Any]) -> None:
        for name in "reasoning_content", "reasoning":
            if (reasoning := message.get(name)) and isinstance(reasoning, str):
                self._reasoning_field = name
                self.append_reasoning(reasoning)
                break
        else:
            reasoning = None
            if message.get("reasoning_content") == "" and not self._reasoning_field:
                self._reasoning_field = "reasoning_content"
        for position, detail in enumerate(message.get("reasoning_details") or ()):
            self._add_reasoning_detail(detail, may_continue=position == 0)
            if not reasoning:
                self.append_reasoning(detail.get("text") or detail.get("summary"))
        self.refusal += message.get("refusal") or ""
        self._extra |= get_signatures(message)
        if annotations := message.get("annotations"):
            self._extra.setdefault("annotations", []).extend(annotations)

    def _decode_content(self, content: Any, is_reasoning: bool = False) -> None:
        if isinstance(content, list):
            for part in content:
                self._decode_content(part, is_reasoning)
        elif isinstance(content, dict):
            if isinstance(content.get("thinking"), list):
                self._reasoning_field = "thinking"  # Mistral's content part type.
            self._decode_content(content.get("thinking"), True)
            is_reasoning = is_reasoning or content.get("type") == "reasoning"
            self._decode_content(content.get("text"), is_reasoning)
            self.refusal += content.get("refusal") or ""
        elif content is not None:
            (self.append_reasoning if is_reasoning else self.append_text)(str(content))

    def _add_reasoning_detail(self, detail: dict[str, Any], may_continue: bool) -> None:
        """Store an entry of `reasoning_details`, joining the fragments of a streamed one."""
        details = self._extra.setdefault("reasoning_details", [])
        last = details[-1] if details else {}
        is_same = last and all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not (may_continue and is_same) or "data" in detail or last.get("signature"):
            details.append(dict(detail))
            return
        for name, value in detail.items():
            if name in ("text", "summary"):
                # After pop() the string has one reference, so CPython extends it in place.
                joined = last.pop(name, None) or ""
                joined += value or ""
                last[name] = joined
            elif value:
                last[name] = value

    def build_extra(self, content: str) -> dict[str, Any]:
        # Some servers require the reasoning field back with a call even if it was empty.
        if self._reasoning_field and (self.reasoning_parts or self.has_calls):
            self._extra[self._reasoning_field] = bool(self.reasoning_parts)
        if "</think>" in content and content.lstrip().startswith("<think>"):
            reasoning, tag, answer = content.partition("</think>")
            self._extra |= {"content": reasoning + tag, "text": describe_text([answer])}
        return self._extra


def get_signatures(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in filter(fields.get, _SIGNATURE_FIELDS)}


def _get_message(choice: dict[str, Any]) -> dict[str, Any]:
    return choice.get("message") or choice.get("delta") or {}
