"""The JSON form of stored events and messages."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ferrule.errors import UsageError
from ferrule.events import CallResult, Event, RunStarted, StoredEvent
from ferrule.media import Image
from ferrule.messages import Message
from ferrule.serialization import to_jsonable

_event_decoder = msgspec.json.Decoder(StoredEvent)
_messages_decoder = msgspec.json.Decoder(list[Message])


def wrap_result(value: Any, text: str, images: tuple[Image, ...]) -> list[Any] | None:
    """Return None if `text` or `images` represents `value`, or else a list of its JSON form."""
    return None if images or (isinstance(value, str) and value == text) else [to_jsonable(value)]


def unwrap_result(wrapped: list[Any] | None, text: str) -> Any:
    return text if wrapped is None else wrapped[0]


def encode_event(event: Event) -> bytes:
    if isinstance(event, CallResult):
        event = replace(event, result=wrap_result(event.result, event.text, event.images))
    try:
        data = msgspec.json.encode(event)
        # It holds the caller's unvalidated values, and a resume must be able to read it.
        if isinstance(event, RunStarted):
            _event_decoder.decode(data)
    except (TypeError, UnicodeEncodeError, msgspec.ValidationError) as error:
        raise _create_encoding_error(error) from None
    return data


def decode_event(data: bytes | str) -> Event:
    event: Event = _event_decoder.decode(data)
    if isinstance(event, CallResult):
        event.result = unwrap_result(event.result, event.text)
    return event


def encode_message(message: Message) -> bytes:
    try:
        return msgspec.json.encode(message)
    except (TypeError, UnicodeEncodeError) as error:
        raise _create_encoding_error(error) from None


def decode_messages(data: bytes | str) -> list[Message]:
    try:
        return _messages_decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _create_encoding_error(error) from None


def _create_encoding_error(error: Exception) -> UsageError:
    return UsageError(f"The journal cannot store this run: {error}. Check messages and metadata.")
