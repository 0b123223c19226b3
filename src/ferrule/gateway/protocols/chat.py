"""The server side of OpenAI's Chat Completions protocol."""

from typing import Any

from msgspec import Struct, ValidationError, convert

from ferrule.errors import UsageError
from ferrule.gateway.client_request import Fields, RequestParser, parse_arguments, remove_nulls
from ferrule.gateway.client_tools import create_tool, create_tool_type_error
from ferrule.gateway.protocols import openai_common
from ferrule.gateway.protocols.openai_common import ROLES, TokenLimit, parse_file
from ferrule.gateway.protocols.writer import Reply, ResponseWriter, format_arguments
from ferrule.gateway.turn_state import is_token
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall, Usage
from ferrule.providers.openai_chat_decoder import ChatDecoder, get_signatures
from ferrule.tools import AnyTool

_STATE_KEY = "ferrule"
"""The key of a turn's token in `extra_content`."""
_MESSAGE_KEYS = {"role", "content", "tool_call_id"}
_ASSISTANT_FIELDS = ("name", "prefix", "partial", "cache_control")
"""SDKs add their own fields to a response's message, so only these are passed through."""
_PASSED_KEYS = ("reasoning_details", "annotations")
_ASSISTANT_KEYS = {
    *("role", "content", "refusal", "tool_calls", "function_call", "reasoning_content"),
    *("reasoning", *_ASSISTANT_FIELDS, *_PASSED_KEYS),
}
_ASSISTANT_PART_KEYS = {"text", "refusal", "thinking"}


class _PlainFunction(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str


class _PlainCall(Struct, forbid_unknown_fields=True):
    id: str
    function: _PlainFunction
    type: str = ""


class _PlainAssistantMessage(Struct, forbid_unknown_fields=True):
    """The most common form, which parses fastest. Any other goes through the decoder."""

    role: str
    content: str | None = None
    tool_calls: list[_PlainCall] = []


class ChatParser(RequestParser):
    protocol = "chat"
    hint_fields = openai_common.HINT_FIELDS | {"prediction", "verbosity"}

    def parse_fields(self) -> None:
        request = self.request
        self.reject_fields(
            openai_common.LOGPROBS_ADVICE,
            n=1,
            logprobs=False,
            top_logprobs=0,
            modalities=["text"],
            audio=None,
        )
        self.reject_fields("Use `tools` and `tool_choice`.", functions=[], function_call="none")
        self.parse_items(self.pop_field("messages", list[Fields], []), "messages", self._parse_item)
        openai_common.load_openai_tools(self, _parse_tool)
        self.pop_params(
            temperature=float,
            top_p=float,
            top_k=int,
            seed=int,
            max_tokens=TokenLimit,
            max_completion_tokens=TokenLimit,
        )
        for name in "frequency_penalty", "presence_penalty":
            if self.read_field(name, float):  # Many clients send 0 to every server.
                self.pop_params(**{name: float})
        if stop := self.pop_field("stop", str | list[str]):
            request.params["stop"] = stop
        stream_options = self.pop_field("stream_options", Fields, {})
        request.include_usage = bool(stream_options.get("include_usage"))
        request.reasoning_effort = self.read_field("reasoning_effort", str)
        self.set_response_format(self.read_field("response_format", Fields), "response_format")

    def _parse_item(self, item: Fields) -> None:
        role = item["role"]
        if role == "assistant" and self._add_plain_assistant_message(item):
            return
        item = remove_nulls(item)
        other_fields = {key: item[key] for key in item.keys() - _MESSAGE_KEYS}
        if role == "assistant":
            message = self._parse_assistant_message(item)
            other_fields = {key: item[key] for key in _ASSISTANT_FIELDS if key in item}
        elif role == "tool":
            message = self.add_tool_result(item["tool_call_id"], item.get("content"), _parse_part)
            # The protocol has only text here, so the encoder moves attachments to a user message.
            if any(part.value is None for part in (message.extra or {}).get("parts", ())):
                raise UsageError("a tool message takes only text, images and files.")
            message.extra = None
        elif role in ROLES:
            message = self.add_message(ROLES[role], item.get("content"), _parse_part)
        else:
            raise UsageError(f"`role` must be {', '.join(ROLES)}, assistant or tool.")
        if other_fields:
            message.extra = (message.extra or {}) | {"chat_fields": other_fields}
            for key in sorted(other_fields):
                if key in ("name", "cache_control"):
                    self.request.native_hints.add(f"messages.{key}")
                else:
                    self.request.native_features.append(f"the message field `{key:.80}`")

    def _add_plain_assistant_message(self, item: Fields) -> bool:
        try:
            plain = convert(item, _PlainAssistantMessage)
        except ValidationError:
            return False
        calls = [
            ToolCall(call.function.name, parse_arguments(call.function.arguments), call.id)
            for call in plain.tool_calls
        ]
        self.add_assistant_message(Message("assistant", plain.content or "", calls))
        return True

    def _parse_assistant_message(self, item: Fields) -> Message:
        self.ignore_keys(item, "messages", _ASSISTANT_KEYS | get_signatures(item).keys())
        token = ""
        for owner in (item, *(item.get("tool_calls") or ())):
            extra_content = owner.get("extra_content")
            if isinstance(extra_content, dict) and is_token(extra_content.get(_STATE_KEY)):
                token = extra_content.pop(_STATE_KEY)
        content = item.get("content") or item.get("refusal")
        if isinstance(content, list):
            if any(isinstance(p, dict) and _ASSISTANT_PART_KEYS.isdisjoint(p) for p in content):
                raise UsageError("an assistant message takes only text. Use a user message.")
            content = [part["refusal"] if "refusal" in part else part for part in content]
        body = {"choices": [{"message": item | {"content": content, "refusal": None}}]}
        return self.add_assistant_turn(ChatDecoder, body, token)


def _parse_tool(definition: Fields) -> AnyTool | Fields:
    match definition:
        case {"type": "builtin_function"}:
            pass
        case {"function": dict(function)}:
            return create_tool(function, "parameters", "chat")
        case {"type": "custom"}:
            raise create_tool_type_error("custom")
        case {"type": "function"} | {"name": _}:
            raise UsageError('Write each tool as {"type": "function", "function": {"name": ...}}.')
    return definition


def _parse_part(part: Fields) -> str | Image | File | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"image_url": {"url": str(url)} | str(url)}:
            return Image(url=url)
        case {"file": {"file_data": str(data)} as file}:
            return parse_file(data, file.get("filename"))
        case {"input_audio": {"data": str(data), "format": "wav" | "mp3" as extension}}:
            return parse_file(data, f"audio.{extension}")
    return None


class ChatWriter(ResponseWriter):
    def build_body(self, reply: Reply) -> Fields:
        message = reply.message
        content = message.content or (None if message.tool_calls else "")
        fields = {"role": "assistant", "content": content, **self._build_final_fields(reply)}
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        choice = {"index": 0, "message": fields, "finish_reason": _get_finish_reason(message)}
        return self._build_object("chat.completion", [choice | {"logprobs": None}]) | {
            "usage": _build_usage(message.usage)
        }

    def write_start(self) -> None:
        self._write_delta({"role": "assistant", "content": ""})

    def write_text(self, text: str) -> None:
        self._write_delta({"content": text})

    def write_reasoning(self, text: str) -> None:
        self._write_delta({"reasoning_content": text})

    def write_end(self, reply: Reply) -> None:
        fields = self._build_final_fields(reply)
        calls = fields.pop("tool_calls", ())
        if fields:
            self._write_delta(fields)
        for index, call in enumerate(calls):
            self._write_delta({"tool_calls": [{"index": index, **call}]})
        self._write_delta({}, _get_finish_reason(reply.message))
        if self.request.include_usage:
            usage = _build_usage(reply.message.usage)
            self.write_event(self._build_object("chat.completion.chunk", []) | {"usage": usage})
        self.output.append(b"data: [DONE]\n\n")

    def _write_delta(self, delta: Fields, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        self.write_event(self._build_object("chat.completion.chunk", [choice]))

    def _build_object(self, object_type: str, choices: list[Fields]) -> Fields:
        return {
            "id": f"chatcmpl-{self.id}",
            "object": object_type,
            "created": self.created_at,
            "model": self.request.model_name,
            "choices": choices,
        }

    def _build_final_fields(self, reply: Reply) -> Fields:
        """Return the message's calls, signatures and state."""
        extra = self.get_native_extra(reply.message)
        fields = get_signatures(extra) | {key: extra[key] for key in _PASSED_KEYS if key in extra}
        calls = [self._build_call(call) for call in reply.message.tool_calls]
        if reply.refusal:
            fields["refusal"] = reply.refusal
        if reply.token:
            # A client that rebuilds the message is more likely to keep the fields of a call.
            owner = calls[0] if calls else fields
            if isinstance(extra_content := owner.get("extra_content", {}), dict):
                owner["extra_content"] = extra_content | {_STATE_KEY: reply.token}
        return fields | {"tool_calls": calls} if calls else fields

    def _build_call(self, call: ToolCall) -> Fields:
        function = {"name": call.name, "arguments": format_arguments(call)}
        signatures = get_signatures(self.get_native_extra(call))
        return {"id": call.id, "type": "function", "function": function, **signatures}


def _get_finish_reason(message: Message) -> str:
    return "tool_calls" if message.tool_calls else message.finish


def _build_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
