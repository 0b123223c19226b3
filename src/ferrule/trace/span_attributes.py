"""Convert Ferrule's values to attributes of the OpenTelemetry semantic conventions."""

import json
import re
from typing import Any

from ferrule.messages import Message, Usage

MAX_TEXT_LENGTH = 20_000
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "kimi": "moonshot_ai",
    "dashscope-native": "dashscope",
}
# An exception group prefixes its lines with "|".
_FRAME_LINE = re.compile(r'^[ |]+File "[^"\n]*", line \d+, in \S+$', re.MULTILINE)
_EXCEPTION_TYPE = re.compile(r"^(?: +\| )?([\w.<>]+)(?::|$)", re.MULTILINE)


def split_model_name(model: str) -> tuple[str, str]:
    """Return the conventional provider name and the model name of `provider:model`."""
    provider, _, name = model.partition(":")
    return _PROVIDER_NAMES.get(provider, provider), name or model


def build_usage_attributes(usage: Usage, *, include_details: bool) -> dict[str, int]:
    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    if include_details:
        counts["cache_read.input_tokens"] = usage.cached_tokens
        counts["reasoning.output_tokens"] = usage.reasoning_tokens
    return {f"gen_ai.usage.{key}": count for key, count in counts.items() if count}


def build_exception_attributes(traceback: str, *, include_content: bool) -> dict[str, str]:
    """Without `include_content`, keep only the frames: an exception message may hold user data."""
    frames = list(_FRAME_LINE.finditer(traceback))
    match = _EXCEPTION_TYPE.search(traceback, frames[-1].end() if frames else 0)
    if not include_content:
        traceback = "\n".join(frame[0] for frame in frames)
    return {
        "exception.type": match[1] if match else "Exception",
        "exception.stacktrace": truncate_attribute(traceback),
    }


def get_finish_reason(message: Message) -> str:
    return "tool_call" if message.tool_calls and message.finish != "length" else message.finish


def convert_message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        response = {"id": message.tool_call_id, "response": truncate_attribute(message.content)}
        return {"role": "tool", "parts": [{"type": "tool_call_response", **response}]}
    texts = {"reasoning": message.reasoning, "text": message.content}
    parts: list[dict[str, Any]] = [
        {"type": kind, "content": truncate_attribute(text)} for kind, text in texts.items() if text
    ]
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.args}
        for call in message.tool_calls
    ]
    finish = {"finish_reason": get_finish_reason(message)} if message.finish else {}
    return {"role": message.role, "parts": parts, **finish}


def truncate_attribute(text: str) -> str:
    return _escape_surrogates(text[:MAX_TEXT_LENGTH])


def encode_attribute(value: Any) -> str:
    return _escape_surrogates(json.dumps(value, ensure_ascii=False, default=str))


def _escape_surrogates(text: str) -> str:
    """Exporters reject strings that are not valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()
