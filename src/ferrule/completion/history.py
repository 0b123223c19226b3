"""Parse the input and history that a program passes, in any supported form, into messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from ferrule.completion.call_pairing import pair_calls_with_results
from ferrule.errors import UsageError
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall, copy_call, copy_json, copy_message
from ferrule.serialization import render_result

Input = str | Message | Mapping[str, Any] | Sequence[Any]
"""A question, or a list of `Message` objects, OpenAI-style dicts and user strings."""

_ROLES: dict[str, Any] = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "ai": "assistant",
}


def parse_input(value: Input) -> list[Message]:
    """Return `value` as a list of at least one message."""
    if isinstance(value, str):
        messages = [_parse_message(value)]
    else:
        is_single = isinstance(value, Message | Mapping) or _is_role_and_content(value)
        messages = parse_history([value] if is_single else value)
    if not any(message.content.strip() or message.images or message.files for message in messages):
        raise UsageError("The input is empty. Pass text or a list of messages.")
    return messages


def parse_history(value: object) -> list[Message]:
    """Return `value` as messages in which each call has its own id and exactly one result."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise UsageError(f"Expected a list of messages, not {type(value).__name__}.")
    return pair_calls_with_results([_parse_message(item) for item in value], set())


def _is_role_and_content(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and item[0] in tuple(_ROLES)


def _parse_message(item: Any) -> Message:
    if isinstance(item, str):
        item = Message("user", item)
    elif isinstance(item, Image):
        item = Message("user", images=(item,))
    elif isinstance(item, File):
        item = Message("user", files=(item,))
    elif _is_role_and_content(item):
        item = {"role": item[0], "content": item[1]}
    elif hasattr(item, "model_dump"):
        item = item.model_dump()
    try:
        message = copy_message(item) if isinstance(item, Message) else _parse_openai_message(item)
        message.content.encode()
        message.reasoning.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"A message is not valid text ({error}). Check its encoding.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot parse {item!r:.200} as a message ({type(error).__name__}: {error}). "
            'Pass a string, a Message, or a dict such as {"role": "user", "content": "..."}.'
        ) from None
    return message


def _parse_openai_message(item: Mapping[str, Any]) -> Message:
    role = _ROLES.get(item.get("role") or item.get("type", ""))
    if role is None:
        raise ValueError("the role is not system, user, assistant or tool")
    content = item.get("content")
    if content is None or isinstance(content, str):
        text = content or ""
        images = msgspec.convert(item.get("images", ()), tuple[Image, ...])
        files = msgspec.convert(item.get("files", ()), tuple[File, ...])
    elif role == "tool" and not _is_content_parts(content):
        text, images, files = render_result(content)
    else:
        text, images, files = _parse_content_parts(content)
    return Message(
        role,
        text,
        [_parse_call(call) for call in item.get("tool_calls") or ()],
        tool_call_id=_parse_id(item.get("tool_call_id")),
        is_error=bool(item.get("is_error")),
        images=images,
        files=files,
        reasoning=item.get("reasoning_content") or item.get("reasoning") or "",
        extra=item.get("extra"),
    )


def _is_content_parts(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in ("text", "image_url") for part in content
    )


def _parse_content_parts(parts: Iterable[Any]) -> tuple[str, tuple[Image, ...], tuple[File, ...]]:
    texts, images, files = [], [], []
    for part in parts:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case Image():
                images.append(part)
            case {"image_url": {"url": str(url)} | str(url)}:
                images.append(_parse_image_url(url))
            case File():
                files.append(part)
            case {"file": {"file_data": str(url)} as file}:
                data, media_type = _parse_data_url(url) or (msgspec.convert(url, bytes), "")
                files.append(File(data, media_type, name=file.get("filename") or ""))
            case {"input_audio": {"data": str(encoded), "format": str(extension)}}:
                files.append(File(msgspec.convert(encoded, bytes), name=f"audio.{extension}"))
            case _:
                raise ValueError("a content part is not text, an image_url, a file or input_audio")
    return "\n".join(texts), tuple(images), tuple(files)


def _parse_image_url(url: str) -> Image:
    decoded = _parse_data_url(url)
    return Image(*decoded) if decoded else Image(url=url)


def _parse_data_url(url: str) -> tuple[bytes, str] | None:
    """Return the bytes and media type of a base64 data URL, or None for any other URL."""
    header, separator, data = url.partition(";base64,")
    if not (separator and header.startswith("data:")):
        return None
    return msgspec.convert(data, bytes), header.removeprefix("data:")


def _parse_call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return copy_call(call)
    function = call.get("function", call)
    args = function.get("arguments") or function.get("args") or {}
    if isinstance(args, str):
        try:
            args = msgspec.json.decode(args, type=dict[str, Any])
        except msgspec.DecodeError:
            args = {}  # Servers reject a history with invalid argument JSON.
    signature = call.get("extra_content")
    extra = {"chat": {"extra_content": signature}} if signature else None
    id = _parse_id(call.get("id"))
    return ToolCall(function["name"], copy_json(args), id, extra=call.get("extra", extra))


def _parse_id(id: Any) -> str:
    return "" if id is None else str(id)
