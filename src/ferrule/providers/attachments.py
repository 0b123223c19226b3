"""Convert the images and files of a message into text and protocol-specific content parts."""

from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import unquote_to_bytes
lazy import mimetypes
lazy from base64 import b64decode

from msgspec.structs import replace

from ferrule.errors import UsageError
from ferrule.media import File, Image
from ferrule.messages import Message
lazy from ferrule.decoding import decode_text

PDF = "application/pdf"
Part = dict[str, Any]
_TEXT_SUFFIXES = ("/json", "+json", "/xml", "+xml", "/yaml", "/toml", "/sql", "/javascript")
_AUDIO_FORMATS = {"mpeg": "mp3", "wave": "wav", "vnd.wave": "wav", "mp4": "m4a"}


def encode_attachments(
    message: Message,
    encode_image: Callable[[Image], Part],
    encode_file: Callable[[File, str], Part | None],
    model_name: str,
) -> tuple[str, list[Part]]:
    """Return the text of `message`, including its text files, and its other attachments.

    `encode_file` takes a file and the message's role, and returns None if the protocol cannot
    carry it. That is an error in user input. In a tool result, a note replaces the file.
    """
    texts, parts = [message.content], [encode_image(image) for image in message.images]
    for file in map(_decode_data_url, message.files):
        if (text := _decode_text_file(file)) is not None:
            texts.append(f"[File: {get_filename(file)}]\n{text}")
        elif file.media_type.startswith("image/"):
            parts.append(encode_image(Image(file.data, file.media_type, file.url)))
        elif part := encode_file(file, message.role):
            parts.append(part)
        elif message.role == "tool":
            texts.append(_format_omission(file))
        else:
            advice = "Pass its bytes, or use" if file.url else "Convert it to text, or use"
            raise UsageError(
                f"{model_name} cannot receive {_describe_attachment(file)} in a {message.role} "
                f"message, because its protocol has no such input. {advice} another model or "
                "protocol=."
            )
    return "\n\n".join(filter(None, texts)), parts


def omit_tool_attachments(messages: list[Message], call_ids: Collection[str]) -> list[Message]:
    """Replace the binary attachments in the results of `call_ids` with notes for the model."""

    def omit_attachments(message: Message) -> Message:
        text_files = tuple(file for file in message.files if _is_text_file(file))
        binary_files = [file for file in message.files if not _is_text_file(file)]
        notes = [*map(_format_omission, message.images), *map(_format_omission, binary_files)]
        content = "\n\n".join(filter(None, [message.content, *notes]))
        return replace(message, content=content, images=(), files=text_files, extra=None)

    return [
        omit_attachments(message) if message.tool_call_id in call_ids else message
        for message in messages
    ]


def has_binary_attachments(message: Message) -> bool:
    return bool(message.images) or not all(map(_is_text_file, message.files))


def get_filename(file: File) -> str:
    return file.name or f"file{mimetypes.guess_extension(file.media_type) or ''}"


def get_audio_format(file: File) -> str | None:
    """Return the format name that providers use, such as "mp3", or None if `file` is not audio."""
    main_type, _, subtype = file.media_type.partition("/")
    subtype = subtype.partition(";")[0].removeprefix("x-")
    return _AUDIO_FORMATS.get(subtype, subtype) if main_type == "audio" else None


def _decode_data_url(file: File) -> File:
    if not file.url.startswith("data:"):
        return file
    header, _, payload = file.url.removeprefix("data:").partition(",")
    try:
        data = unquote_to_bytes(payload)
        data = b64decode(data + b"==") if header.endswith(";base64") else data
    except ValueError:
        return file
    media_type = header.partition(";")[0] or file.media_type or "application/octet-stream"
    return File(data, media_type, name=file.name)


def _is_text_file(file: File) -> bool:
    media_type = file.media_type.partition(";")[0]
    return not file.url and (media_type.startswith("text/") or media_type.endswith(_TEXT_SUFFIXES))


def _decode_text_file(file: File) -> str | None:
    return decode_text(file.data) if _is_text_file(file) else None


def _describe_attachment(attachment: File | Image) -> str:
    name = attachment.name if isinstance(attachment, File) else ""
    source = "URL" if attachment.url else f"{len(attachment.data)} bytes"
    return f"{name or 'a file'} ({attachment.media_type or 'unknown type'}, {source})"


def _format_omission(attachment: File | Image) -> str:
    return (
        f"[The tool returned {_describe_attachment(attachment)}, which this model cannot receive.]"
    )
