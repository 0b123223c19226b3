"""Refuse requests from other origins, other hosts and unauthenticated remote clients.

An app without authentication trusts whoever can reach it. It therefore requires a loopback
client and a loopback `Host` header, which also stops a page that uses DNS rebinding.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from hmac import compare_digest
from ipaddress import ip_address
from typing import cast

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from ferrule.errors import UsageError

type ErrorFormatter = Callable[[Request, HTTPException], Response]


@dataclass(frozen=True, kw_only=True)
class AccessPolicy:
    """Which requests an app accepts."""

    token: str | None = field(default=None, repr=False)
    """Required as `Authorization: Bearer TOKEN` or `X-Api-Key: TOKEN`."""
    has_authentication: bool = False
    """Whether the application authenticates each request itself."""
    allowed_hosts: Collection[str] | None = None
    """The accepted `Host` names besides loopback. None accepts any, if there is authentication."""
    allowed_origins: Collection[str] = ()
    """Other origins whose pages may call the app, such as `http://localhost:3000`."""

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (token and all("!" <= each <= "~" for each in token)):
            raise UsageError("token must be non-empty printable ASCII, without spaces.")
        if isinstance(self.allowed_hosts, str) or isinstance(self.allowed_origins, str):
            raise UsageError("allowed_hosts and allowed_origins take a list, not a string.")
        for origin in self.allowed_origins:
            if origin.count("/") != 2 or "://" not in origin or "*" in origin:
                raise UsageError(
                    f"Allowed origin {origin!r} must be a scheme, a host and an optional port, "
                    "such as 'http://localhost:3000'."
                )

    @property
    def is_authenticated(self) -> bool:
        return self.has_authentication or self.token is not None


def create_guarded_app(
    routes: Sequence[BaseRoute],
    policy: AccessPolicy,
    create_error_response: ErrorFormatter,
    *,
    public_routes: Sequence[BaseRoute] = (),
    lifespan: Lifespan[Starlette] | None = None,
) -> Starlette:
    """Return an app that enforces `policy`. `public_routes` need no token.

    `create_error_response` formats each refusal, and each `HTTPException` from a route.
    """

    async def handle_error(request: Request, error: Exception) -> Response:
        http_error = cast(HTTPException, error)
        response = create_error_response(request, http_error)
        response.headers.update(http_error.headers or {})
        return response

    def create_guard(app: ASGIApp) -> ASGIApp:
        async def guard_request(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                if scope["type"] == "http":
                    _check_request(scope, policy, public_routes)
            except HTTPException as error:
                response = await handle_error(Request(scope), error)
                await response(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guard_request

    middleware = [Middleware(create_guard)]
    if policy.allowed_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=policy.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
        )
        middleware.insert(0, cors)
    return Starlette(
        routes=[*routes, *public_routes],
        middleware=middleware,
        exception_handlers={HTTPException: handle_error},
        lifespan=lifespan,
    )


def is_loopback(host: str) -> bool:
    """Return whether the name or IP address `host` can only be this machine."""
    if host in ("127.0.0.1", "localhost") or host.endswith(".localhost"):
        return True
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False


def _check_request(scope: Scope, policy: AccessPolicy, public_routes: Sequence[BaseRoute]) -> None:
    headers = Headers(scope=scope)
    authority = headers.get("host", "").lower()
    host = _parse_host(authority)
    is_in_process = _is_test_client(scope, host)
    if policy.allowed_hosts is not None or not policy.is_authenticated:
        is_allowed = any(host == _parse_host(each.lower()) for each in policy.allowed_hosts or ())
        if not (is_allowed or is_in_process or is_loopback(host)):
            raise HTTPException(
                403,
                f"Host {host[:100]!r} is not allowed. Use localhost, or configure the server with "
                "a token or other authentication for this host name.",
            )
    client = scope.get("client")
    if not (policy.is_authenticated or is_in_process or (client and is_loopback(client[0]))):
        raise HTTPException(
            403,
            "This server has no authentication, so it accepts only loopback clients. Configure it "
            "with a token or other authentication.",
        )
    _check_origin(headers, authority, policy)
    if policy.token is None or _has_token(headers, policy.token):
        return
    if not any(route.matches(scope)[0] is Match.FULL for route in public_routes):
        raise HTTPException(
            401,
            "The token is missing or incorrect. Send the header 'Authorization: Bearer TOKEN'.",
            {"WWW-Authenticate": 'Bearer realm="ferrule"'},
        )


def _parse_host(authority: str) -> str:
    name, separator, port = authority.rpartition(":")
    return (name if separator and port.isdigit() else authority).strip("[]")


def _is_test_client(scope: Scope, host: str) -> bool:
    """Return whether the request has no socket, and a placeholder host such as `testserver`.

    A test client copies `scope["server"]` from its URL. For a socket it is an address or a path.
    """
    server = scope.get("server")
    if not server or server[0] != host or ":" in host or "/" in host:
        return False
    return ("." not in host or host.endswith(".test")) and bool(scope.get("client"))


def _check_origin(headers: Headers, authority: str, policy: AccessPolicy) -> None:
    origin = headers.get("origin")
    if origin is None or origin in policy.allowed_origins:
        return
    if origin.lower() in (f"http://{authority}", f"https://{authority}"):
        return
    # A reverse proxy may rewrite `Host`. A page cannot set this header.
    if policy.is_authenticated and headers.get("sec-fetch-site") == "same-origin":
        return
    raise HTTPException(
        403, f"Origin {origin[:100]!r} is not allowed. Add it to the server's allowed origins."
    )


def _has_token(headers: Headers, token: str) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    candidates = (credentials if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(compare_digest(each.strip().encode(), token.encode()) for each in candidates)
