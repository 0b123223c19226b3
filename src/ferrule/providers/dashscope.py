"""DashScope's native protocol: an envelope around the objects of Chat Completions."""

from collections.abc import Sequence
from typing import Any

from ferrule.media import File, Image
from ferrule.providers.backend import ModelRequest
from ferrule.providers.encoder import EncoderConfig, RequestOptions
from ferrule.providers.json_codec import JSON_DECODER
from ferrule.providers.openai_chat import ChatEncoder
from ferrule.providers.openai_chat_decoder import ChatDecoder

_MULTIMODAL_NAMES = ("-vl", "qvq", "-omni", "-audio", "qwen3.6-plus")


class DashScopeDecoder(ChatDecoder):
    protocol = "dashscope"
    event_decoder = body_decoder = JSON_DECODER

    def get_choices(self, body: dict[str, Any]) -> list[Any]:
        output = body.get("output") or {}
        if "text" in output and not output.get("choices"):
            return [{**output, "message": {"content": output["text"]}}]
        return output.get("choices") or []


class DashScopeEncoder(ChatEncoder):
    decoder_type = DashScopeDecoder
    protocol_quirks = frozenset({"string_content"})
    stream_headers = {"x-dashscope-sse": "enable", "accept": "text/event-stream"}

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        has_multimodal_name = any(part in config.model.lower() for part in _MULTIMODAL_NAMES)
        self._is_multimodal = has_multimodal_name or "multimodal" in self.quirks
        self._is_incremental = "no_incremental_output" not in self.quirks
        service = "multimodal" if self._is_multimodal else "text"
        self.path = f"/services/aigc/{service}-generation/generation"

    def build_fields(self, request: ModelRequest, options: RequestOptions) -> dict[str, Any]:
        parameters = {"result_format": "message", **self.build_parameters(request, options)}
        if self.uses_stream(request) and self._is_incremental:
            parameters["incremental_output"] = True
        return {
            "model": self.config.model,
            "input": {"messages": self.build_messages(request)},
            "parameters": options.apply_to(parameters),
        }

    def create_decoder(self, request: ModelRequest) -> ChatDecoder:
        decoder = super().create_decoder(request)
        options = self.get_options(request)
        decoder.may_be_cumulative = not options.get_field(
            "incremental_output", self._is_incremental
        )
        return decoder

    def build_content(self, text: str, parts: Sequence[dict[str, Any]] = ()) -> Any:
        if not text and any("text" in part for part in parts):
            return parts
        return [*parts, self.encode_text(text)] if self._is_multimodal or parts else text

    def encode_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def encode_image(self, image: Image) -> dict[str, Any]:
        return {"image": image.link}

    def encode_file(self, file: File, role: str) -> dict[str, Any] | None:
        main_type = file.media_type.partition("/")[0]
        return {main_type: file.link} if main_type in ("audio", "video") else None
