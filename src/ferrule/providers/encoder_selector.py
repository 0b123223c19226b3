"""Select a backend's encoder, and replace it when an error reveals a quirk."""

import threading
from typing import Any

from msgspec.structs import replace

from ferrule.providers.backend import ModelRequest
from ferrule.providers.encoder import EncoderConfig, RequestEncoder
from ferrule.providers.error_response import ErrorResponse
from ferrule.providers.quirks import QUIRK_DETECTION_RULES, Quirk
lazy from ferrule.providers.anthropic import MessagesEncoder
lazy from ferrule.providers.dashscope import DashScopeEncoder
lazy from ferrule.providers.openai_chat import ChatEncoder
lazy from ferrule.providers.openai_responses import ResponsesEncoder

AnyEncoder = RequestEncoder[Any]


class EncoderSelector:
    """Holds the current encoder. A request keeps the encoder with which it began."""

    def __init__(self, config: EncoderConfig) -> None:
        self.encoder = create_encoder(config)
        self._lock = threading.Lock()

    def enable_quirk(self, quirk: Quirk) -> None:
        with self._lock:
            if quirk not in self.encoder.quirks:
                self.encoder = _add_quirk(self.encoder, quirk)


def create_encoder(config: EncoderConfig) -> AnyEncoder:
    protocol, quirks = config.protocol, config.quirks
    if protocol == "anthropic":
        return MessagesEncoder(config)
    if protocol == "dashscope" or ("native_url" in quirks and "chat_at_native_url" not in quirks):
        return DashScopeEncoder(config)
    if protocol == "responses" or "responses" in quirks:
        return ResponsesEncoder(config)
    return ChatEncoder(config)


def detect_quirk(
    error: ErrorResponse, encoder: AnyEncoder, request: ModelRequest
) -> tuple[Quirk, str] | None:
    """Return the quirk that `error` indicates, and a note for the trace.

    `encoder` is the one that encoded `request`. Another thread may have replaced it since.
    """
    request = replace(request, cache={})
    rejected = encoder.path, encoder.encode_request(request)
    for pattern, quirk, note in QUIRK_DETECTION_RULES:
        if quirk in encoder.quirks or not error.matches(pattern):
            continue
        if quirk == "responses" and encoder.get_options(request).stop:
            continue  # That protocol cannot carry the user's `stop`.
        candidate = _add_quirk(encoder, quirk)
        if (candidate.path, candidate.encode_request(request)) != rejected:
            return quirk, note
    return None


def _add_quirk(encoder: AnyEncoder, quirk: Quirk) -> AnyEncoder:
    return create_encoder(replace(encoder.config, quirks=encoder.config.quirks | {quirk}))
