"""The backend for a model behind an HTTP API. It does the I/O, and `Exchange` the decisions."""

import time
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import closing
from typing import Any, get_args
from urllib.parse import SplitResult
lazy import asyncio

from ferrule.errors import ModelError, UsageError
from ferrule.providers.backend import Backend, ModelRequest, ResponseChunk
from ferrule.providers.base_url import get_provider_headers, resolve_provider
from ferrule.providers.credentials import Credentials, build_request_headers
from ferrule.providers.encoder import EncoderConfig
from ferrule.providers.encoder_selector import EncoderSelector
from ferrule.providers.exchange import Endpoint, Exchange
from ferrule.providers.json_codec import encode_json
from ferrule.providers.quirks import QUIRKS_BY_MODEL_NAME
from ferrule.providers.registry import ProtocolName
from ferrule.transport.route import build_target, resolve_route
lazy from ferrule.transport import aio, blocking

DEFAULT_TIMEOUT = 900.0
_PROTOCOLS = get_args(ProtocolName)
_ENDPOINT_PATHS = ("/chat/completions", "/responses", "/messages")


class HTTPBackend(Backend):
    """Sends requests to `model` at `provider`. The constructor reads the environment."""

    def __init__(
        self,
        provider: str,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        protocol: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        idle_timeout: float | None = None,
        use_proxy: bool = True,
        strict: bool = False,
        context_window: int | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        row, url = resolve_provider(provider, model, base_url, protocol)
        self.name = f"{provider}:{model}"
        self.protocol = protocol or row.protocol
        self.context_window = context_window or row.context_window
        self.max_tools = row.max_tools
        self.timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        self.idle_timeout = idle_timeout
        params, extra_body = dict(params or {}), dict(extra_body or {})
        self._check_options(params, extra_body)

        route = resolve_route(url, use_proxy=use_proxy)
        user_headers = build_request_headers(row, url, api_key, headers or {})
        credentials = Credentials(user_headers, url, route.proxy_secrets)
        self.secrets = credentials.secrets
        self._endpoint = Endpoint(
            route,
            _get_base_path(url, self.protocol),
            build_target("", url.query),
            get_provider_headers(provider) | user_headers,
            credentials,
            self.timeout,
            idle_timeout,
        )
        quirks = frozenset(row.quirks).union(
            *(quirks for part, quirks in QUIRKS_BY_MODEL_NAME.items() if part in model.lower())
        )
        self._selector = EncoderSelector(
            EncoderConfig(model, self.name, self.protocol, quirks, params, extra_body, strict)
        )

    def _check_options(self, params: dict[str, Any], extra_body: dict[str, Any]) -> None:
        for name, seconds in ("timeout", self.timeout), ("idle_timeout", self.idle_timeout):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
                raise UsageError(
                    f"{name} must be a positive number of seconds under 1e9, not {seconds!r}."
                )
        if self.protocol not in _PROTOCOLS:
            raise UsageError(
                f"unknown protocol {self.protocol!r}. Use one of: {', '.join(_PROTOCOLS)}."
            )
        try:
            encode_json([params, extra_body])
        except TypeError as error:
            raise UsageError(f"a model's options must be JSON data: {error}.") from None

    def __repr__(self) -> str:
        return f"HTTPBackend({self.name!r})"

    @property
    def quirks(self) -> frozenset[str]:
        return super().quirks | self._selector.encoder.quirks

    @property
    def active_protocol(self) -> str:
        return self._selector.encoder.decoder_type.protocol

    def stream(self, request: ModelRequest) -> Generator[list[ResponseChunk]]:
        exchange = Exchange(self._endpoint, self._selector, request)
        while exchange.http_request:
            if exchange.delay:
                time.sleep(exchange.delay)
            try:
                with closing(blocking.start_transfer(exchange.http_request)) as response:
                    status = response.status
                    exchange.start_response(status, response.headers if status >= 300 else {})
                    while exchange.needs_data and (data := response.read()):
                        if chunks := exchange.feed(data):
                            yield chunks
                    if exchange.is_complete:
                        response.drain()
            except ModelError as error:
                exchange.error = error
            if chunks := exchange.end_response():
                yield chunks

    async def astream(self, request: ModelRequest) -> AsyncGenerator[list[ResponseChunk]]:
        exchange = Exchange(self._endpoint, self._selector, request)
        while exchange.http_request:
            if exchange.delay:
                await asyncio.sleep(exchange.delay)
            try:
                with closing(await aio.start_transfer(exchange.http_request)) as response:
                    status = response.status
                    exchange.start_response(status, response.headers if status >= 300 else {})
                    while exchange.needs_data and (data := await response.read()):
                        if chunks := exchange.feed(data):
                            yield chunks
                    if exchange.is_complete:
                        await response.drain()
            except ModelError as error:
                exchange.error = error
            if chunks := exchange.end_response():
                yield chunks

    def settings(self) -> object:
        # Evaluation results store a hash of this value, so its shape is fixed.
        config, endpoint = self._selector.encoder.config, self._endpoint
        address = endpoint.route.origin, endpoint.base_path, self.protocol
        return address, config.params, config.extra_body, config.strict

    def redact(self, text: str) -> str:
        return self._endpoint.credentials.redact_text(text)


def _get_base_path(url: SplitResult, protocol: str) -> str:
    path = build_target(url.path.rstrip("/"))
    for endpoint_path in _ENDPOINT_PATHS:
        path = path.removesuffix(endpoint_path)
    return path.removesuffix("/v1") if protocol == "anthropic" else path
