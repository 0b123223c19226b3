"""The gateway's routes, and the lifetime of one request."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from secrets import token_hex
from traceback import format_tb
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ferrule.dialects.exact_numbers import decode_exact_json
from ferrule.errors import FerruleError, UsageError
from ferrule.gateway.client_request import ClientRequest, RequestParser
from ferrule.gateway.client_tools import ToolCache
from ferrule.gateway.error_mapping import ErrorReply, convert_error
from ferrule.gateway.protocols.chat import ChatParser, ChatWriter
from ferrule.gateway.protocols.messages import MessagesParser, MessagesWriter
from ferrule.gateway.protocols.responses import ResponsesParser, ResponsesWriter
from ferrule.gateway.protocols.writer import Reply, ResponseWriter
from ferrule.gateway.request_log import RequestLog, logger
from ferrule.gateway.responder import Responder
from ferrule.gateway.token_estimate import estimate_input_tokens
from ferrule.gateway.turn_state import TurnStateStore
from ferrule.gateway.upstream import UpstreamSession
from ferrule.model import Model
from ferrule.server import AccessPolicy, create_guarded_app, read_json_body

MAX_BODY_BYTES = 32 * 1024 * 1024
_CLIENT_CLOSED_REQUEST = 499
_PROTOCOLS: dict[str, tuple[type[RequestParser], type[ResponseWriter]]] = {
    "/chat/completions": (ChatParser, ChatWriter),
    "/messages": (MessagesParser, MessagesWriter),
    "/responses": (ResponsesParser, ResponsesWriter),
}

type Models = Model | str | Iterable[Model | str] | Mapping[str, Model | str]


def create_app(
    models: Models,
    *,
    token: str | None = None,
    allowed_hosts: Collection[str] | None = None,
    allowed_origins: Collection[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
) -> Starlette:
    """Return an ASGI app that serves Chat Completions, Messages and Responses from `models`.

    Args:
        models: One model, several, or a mapping from the names that clients use to models.
        token: The API key that clients must send. Without it, only loopback clients are served.
        allowed_hosts: The accepted `Host` names besides loopback.
        allowed_origins: The origins whose pages may call the gateway.
        max_body_bytes: The size limit of a request body.
    """
    gateway = _Gateway(_name_models(models), max_body_bytes)
    routes = []
    for prefix in "/v1", "":  # Clients disagree on whether the base URL ends in /v1.
        routes += [
            Route(prefix + path, _ProtocolApp(gateway, *types), methods=["POST"])
            for path, types in _PROTOCOLS.items()
        ]
        routes.append(
            Route(f"{prefix}/messages/count_tokens", gateway.count_tokens, methods=["POST"])
        )
        routes.append(Route(f"{prefix}/models", gateway.list_models))
        routes.append(Route(f"{prefix}/models/{{name:path}}", gateway.get_model))
    policy = AccessPolicy(token=token, allowed_hosts=allowed_hosts, allowed_origins=allowed_origins)
    return create_guarded_app(routes, policy, _create_error_response)


class _Gateway:
    """The state that all requests share."""

    def __init__(self, models: dict[str, Model], max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.tool_cache, self.states = ToolCache(), TurnStateStore()
        self.via = f"1.1 ferrule-{token_hex(4)}"
        self._models, self._start_time = models, int(time.time())
        short_names = {name: name.partition(":")[2] for name in models}
        counts = Counter(short_names.values())
        self._models_by_name = {
            short_name: models[name]
            for name, short_name in short_names.items()
            if short_name and counts[short_name] == 1
        } | models

    def select_model(self, name: str) -> Model:
        if len(self._models) == 1:
            return next(iter(self._models.values()))
        if model := self._models_by_name.get(name):
            return model
        raise HTTPException(
            404, f"There is no model {name!r:.100}. Use one of: {', '.join(self._models)}."
        )

    def build_upstream_headers(self, request: Request) -> dict[str, str]:
        """Return the only headers that derive from a client's. They contain no key."""
        via = ",".join(request.headers.getlist("via"))
        if self.via in via:
            raise HTTPException(
                508, "The gateway's upstream URL is the gateway itself. Correct its base URL."
            )
        headers = {"via": ",".join([*re.findall(r"1\.1 ferrule-[0-9a-f]{8}", via), self.via])}
        betas = re.findall(r"[A-Za-z0-9._-]+", ",".join(request.headers.getlist("anthropic-beta")))
        return headers | {"anthropic-beta": ",".join(betas)} if betas else headers

    async def parse_request(
        self, request: Request, parser_type: type[RequestParser]
    ) -> ClientRequest:
        body = await read_json_body(request, self.max_body_bytes, decode_exact_json)
        return parser_type(body, self.tool_cache, self.states).parse_request()

    async def count_tokens(self, request: Request) -> Response:
        log = RequestLog("count_tokens")
        try:
            client = await self.parse_request(request, MessagesParser)
            log.model_name = self.select_model(client.model_name).name
            return JSONResponse({"input_tokens": estimate_input_tokens(client)})
        except Exception as error:
            reply = _record_error(error, log)
            return JSONResponse(MessagesWriter.build_error(reply), reply.status)
        finally:
            log.write_line()

    async def list_models(self, request: Request) -> Response:
        names = list(self._models)
        data = [self._describe_model(name) for name in names]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JSONResponse({"object": "list", "data": data, **page})

    async def get_model(self, request: Request) -> Response:
        self.select_model(request.path_params["name"])
        return JSONResponse(self._describe_model(request.path_params["name"]))

    def _describe_model(self, name: str) -> dict[str, Any]:
        """Return the fields of both OpenAI's and Anthropic's model object."""
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._start_time))
        return {
            "id": name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "ferrule",
            "type": "model",
            "display_name": name,
            "created_at": created_at,
        }


class _ProtocolApp:
    """The ASGI app of one protocol."""

    def __init__(
        self, gateway: _Gateway, parser_type: type[RequestParser], writer_type: type[ResponseWriter]
    ) -> None:
        self._gateway, self._parser_type, self._writer_type = gateway, parser_type, writer_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log, request = RequestLog(self._parser_type.protocol), Request(scope, receive)
        try:
            client = await self._gateway.parse_request(request, self._parser_type)
            model = self._gateway.select_model(client.model_name)
            headers = self._gateway.build_upstream_headers(request)
        except Exception as error:
            reply = _record_error(error, log)
            response = JSONResponse(self._writer_type.build_error(reply), reply.status)
            await response(scope, receive, send)
        else:
            log.model_name, client.model_name = model.name, client.model_name or model.name
            responder = Responder(send, self._writer_type(client), log)
            log.status = _CLIENT_CLOSED_REQUEST  # Unless a result replaces it.
            async with asyncio.TaskGroup() as group:
                group.create_task(_cancel_on_disconnect(receive, group))
                keepalives = client.stream and group.create_task(responder.send_keepalives())
                session = UpstreamSession(client, log, responder.send_deltas)
                result: Reply | ErrorReply
                try:
                    result = await session.request_reply(
                        model.config, headers, self._gateway.states
                    )
                    log.status = 200
                except Exception as error:
                    result = _record_error(error, log)
                if keepalives:
                    keepalives.cancel()
                await responder.send_result(result)
                group.cancel()
        finally:
            log.write_line()


async def _cancel_on_disconnect(receive: Receive, group: asyncio.TaskGroup) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    group.cancel()


def _name_models(models: Models) -> dict[str, Model]:
    def create_model(model: Model | str) -> Model:
        return model if isinstance(model, Model) else Model(model)

    if isinstance(models, Mapping):
        pairs = [(name, create_model(model)) for name, model in models.items()]
    else:
        items = [models] if isinstance(models, Model | str) else models
        pairs = [(model.name, model) for model in map(create_model, items)]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise UsageError(
            f"The gateway needs at least one model, and distinct names: {[n for n, _ in pairs]}."
        )
    return dict(pairs)


def _record_error(error: Exception, log: RequestLog) -> ErrorReply:
    reply = convert_error(error, log.was_retried)
    log.status, log.error_code = reply.status, reply.code
    if not isinstance(error, FerruleError | HTTPException):
        # The exception's message may contain content.
        logger.error("%s\n%s", reply.message, "".join(format_tb(error.__traceback__)))
    return reply


def _create_error_response(request: Request, error: HTTPException) -> Response:
    """Format a refusal by the access policy or the router."""
    is_anthropic = "anthropic-version" in request.headers or "/messages" in request.scope["path"]
    log = RequestLog("-")
    reply = _record_error(error, log)
    log.write_line()
    if error.detail in ("Not Found", "Method Not Allowed"):
        reply.message = f"No such route. POST to /v1{', /v1'.join(_PROTOCOLS)}, or GET /v1/models."
    writer_type = MessagesWriter if is_anthropic else ChatWriter
    return JSONResponse(writer_type.build_error(reply), reply.status)
