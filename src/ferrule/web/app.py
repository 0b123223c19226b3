"""The ASGI app: its routes, and the application's callbacks for each request."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from inspect import isawaitable, iscoroutinefunction
from typing import Any
from uuid import UUID

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from ferrule.agent import Agent
from ferrule.dialects.arguments import resolve_numbers
from ferrule.errors import FerruleError, UsageError
from ferrule.providers.json_codec import encode_json
from ferrule.server import AccessPolicy, create_guarded_app, read_json_body
from ferrule.tools import Tool
from ferrule.web import ag_ui, ai_sdk, page
from ferrule.web.client_input import ClientInput, decode_exact_json
from ferrule.web.conversations import (
    RunAction,
    get_conversation_id,
    get_conversation_prefix,
    list_threads,
    plan_actions,
)
from ferrule.web.execution import Execution, call_journal
from ferrule.web.response import EventStreamResponse, convert_error
from ferrule.web.updates import StreamEncoder

type RequestCallback[T] = Callable[[Request], T | Awaitable[T]]
type RequestParser = Callable[[dict[str, Any]], tuple[ClientInput, StreamEncoder]]

MAX_BODY_BYTES = 8 * 2**20
MAX_CLIENT_TOOLS = 128
MAX_LIST_LIMIT = 100_000

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
        "require-trusted-types-for 'script'"
    ),
    "cache-control": "no-cache",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def create_app[Deps](
    agent: Agent[Deps, Any],
    *,
    get_deps: RequestCallback[Deps] | None = None,
    get_user_id: RequestCallback[str | int | UUID | None] | None = None,
    namespace: str = "",
    token: str | None = None,
    allowed_hosts: Collection[str] | None = None,
    allowed_origins: Collection[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
) -> Starlette:
    """Return an ASGI app with `POST /ag-ui`, `POST /ai-sdk` and a chat page at `/`.

    Without `get_user_id` or `token`, it serves only loopback clients that name a loopback host.

    Args:
        agent: The agent to serve. Its journal stores the conversations.
        get_deps: Returns the `deps` of a run from the Starlette request. Sync or async.
        get_user_id: Authenticates a request and returns its user's id, or None to refuse it.
            A user has access only to their own conversations. Sync or async.
        namespace: Separates the conversations of apps that share a journal.
        token: A secret that clients send as `Authorization: Bearer TOKEN`.
        allowed_hosts: The only `Host` names to accept, besides loopback.
        allowed_origins: Other origins whose pages may call the app.
        max_body_bytes: The size above which a request is refused.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"create_app takes an Agent, not {type(agent).__name__}.")
    if not isinstance(max_body_bytes, int) or max_body_bytes < 1:
        raise UsageError(f"max_body_bytes must be a positive integer, not {max_body_bytes!r}.")
    policy = AccessPolicy(
        token=token,
        has_authentication=get_user_id is not None,
        allowed_hosts=allowed_hosts,
        allowed_origins=allowed_origins,
    )
    service = _AgentService(agent, get_deps, get_user_id, namespace, max_body_bytes)
    routes = [
        Route("/ag-ui", partial(service.stream_turn, ag_ui.parse_request), methods=["POST"]),
        Route("/ai-sdk", partial(service.stream_turn, ai_sdk.parse_request), methods=["POST"]),
        Route("/api/turns", partial(service.stream_turn, page.parse_request), methods=["POST"]),
        Route("/api/conversations", service.list_conversations),
        Route("/api/conversations/{id:path}", service.get_conversation),
        Route("/api/conversations/{id:path}", service.delete_conversation, methods=["DELETE"]),
    ]
    return create_guarded_app(
        routes,
        policy,
        _create_error_response,
        public_routes=_create_static_routes(),
        lifespan=service.wait_for_runs_at_exit,
    )


class _AgentService:
    def __init__(
        self,
        agent: Agent[Any, Any],
        get_deps: RequestCallback[Any] | None,
        get_user_id: RequestCallback[str | int | UUID | None] | None,
        namespace: str,
        max_body_bytes: int,
    ) -> None:
        self._agent = agent
        self._get_deps = get_deps
        self._get_user_id = get_user_id
        self._namespace = namespace
        self._max_body_bytes = max_body_bytes
        self._run_tasks: set[asyncio.Task[None]] = set()

    async def stream_turn(self, parse_request: RequestParser, request: Request) -> Response:
        prefix = await self._authenticate_user(request)
        body = await read_json_body(request, self._max_body_bytes, decode_exact_json)
        client, encoder = parse_request(body)
        conversation = get_conversation_id(prefix, client.thread_id)
        deps = None
        if self._get_deps:
            deps = await _invoke_callback(self._get_deps, _restore_body(request, body))
        agent = self._agent
        if client.tools:
            agent = await run_in_threadpool(_add_client_tools, agent, client.tools)
        actions = await self._query_journal(plan_actions, agent.config, conversation, client)
        start = partial(self._start_execution, agent, conversation, deps, actions)
        return EventStreamResponse(start, encoder)

    async def list_conversations(self, request: Request) -> Response:
        prefix, limit = await self._authenticate_user(request), _parse_limit(request)
        threads = await self._query_journal(list_threads, prefix, limit + 1)
        conversations = [
            {"id": each.id, "title": each.question[:100], "updatedAt": each.updated_at}
            for each in threads[:limit]
        ]
        agent = self._agent
        return _create_json_response(
            {
                "conversations": conversations,
                "hasMore": len(threads) > limit,
                "agent": {"name": agent.name, "model": agent.model.name},
            }
        )

    async def get_conversation(self, request: Request) -> Response:
        conversation, limit = await self._find_conversation(request), _parse_limit(request)
        content = await self._query_journal(
            page.load_items, self._agent.config, conversation, limit
        )
        if not content["items"]:
            raise HTTPException(404, "There is no such conversation.")
        return _create_json_response(content)

    async def delete_conversation(self, request: Request) -> Response:
        conversation = await self._find_conversation(request)
        await self._query_journal(lambda journal: journal.delete_conversation(conversation))
        return Response(status_code=204)

    @asynccontextmanager
    async def wait_for_runs_at_exit(self, app: Starlette) -> AsyncIterator[None]:
        """Let a running effect finish after the server has cancelled its request."""
        yield
        if self._run_tasks:
            await asyncio.wait(self._run_tasks)

    def _start_execution(
        self, agent: Agent[Any, Any], conversation: str, deps: Any, actions: list[RunAction]
    ) -> Execution:
        execution = Execution(agent, conversation, deps, actions)
        self._run_tasks.add(execution.task)
        execution.task.add_done_callback(self._run_tasks.discard)
        return execution

    async def _authenticate_user(self, request: Request) -> str:
        """Return the prefix of the conversations that `request` may access."""
        if self._get_user_id is None:
            return get_conversation_prefix(self._namespace, "")
        user_id = await _invoke_callback(self._get_user_id, request)
        if user_id is None or user_id == "":
            raise HTTPException(401, "The request is not authenticated. Sign in and retry.")
        if isinstance(user_id, bool) or not isinstance(user_id, str | int | UUID):
            raise UsageError(
                f"get_user_id returned a {type(user_id).__name__}. Return the user's id as a "
                "string, an integer or a UUID, or None to refuse the request."
            )
        return get_conversation_prefix(self._namespace, str(user_id))

    async def _find_conversation(self, request: Request) -> str:
        return get_conversation_id(
            await self._authenticate_user(request), request.path_params["id"]
        )

    async def _query_journal[T](self, function: Callable[..., T], *args: Any) -> T:
        journal = self._agent.journal
        try:
            return await call_journal(journal, partial(function, journal, *args))
        except FerruleError as error:
            raise convert_error(error) from error


async def _invoke_callback(callback: RequestCallback[Any], request: Request) -> Any:
    is_async = iscoroutinefunction(callback)
    value = callback(request) if is_async else await run_in_threadpool(callback, request)
    return await value if isawaitable(value) else value


def _restore_body(request: Request, body: dict[str, Any]) -> Request:
    """Return a copy of `request` whose body can be read again."""

    async def receive_body() -> Message:
        return {"type": "http.request", "body": encode_json(body)}

    return Request(request.scope, receive_body)


def _add_client_tools(agent: Agent[Any, Any], specs: Sequence[dict[str, Any]]) -> Agent[Any, Any]:
    if len(specs) > MAX_CLIENT_TOOLS:
        raise HTTPException(400, f"A request can declare at most {MAX_CLIENT_TOOLS} tools.")
    try:
        tools: list[Tool[..., Any]] = [Tool.from_schema(resolve_numbers(s, None)) for s in specs]
        # A client cannot replace a tool of the server.
        new_tools = [tool for tool in tools if not agent.config.all_tools.callable.find(tool.name)]
        return agent.copy(tools=new_tools)
    except UsageError as error:
        raise HTTPException(400, f"Invalid client tool: {error}") from None


def _parse_limit(request: Request) -> int:
    text = request.query_params.get("limit", "50")
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= MAX_LIST_LIMIT):
        raise HTTPException(400, f"limit must be an integer from 1 to {MAX_LIST_LIMIT}.")
    return int(text)


def _create_static_routes() -> list[Route]:
    async def send_file(content: bytes, media_type: str, request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return [
        Route(
            "/" if file.name == "index.html" else f"/static/{file.name}",
            partial(send_file, file.read_bytes(), media_type),
        )
        for file in (files("ferrule.web") / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    ]


def _create_json_response(content: Any, status_code: int = 200) -> Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(encode_json(content), status_code, headers, "application/json")


def _create_error_response(request: Request, error: HTTPException) -> Response:
    return _create_json_response({"error": error.detail}, error.status_code)
