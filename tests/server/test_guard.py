"""Access checks and body limits, with in-process clients."""

import asyncio
import socket

import httpx
import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from ferrule.errors import UsageError
from ferrule.server import (
    AccessPolicy,
    check_listen_address,
    create_guarded_app,
    read_json_body,
    run_server,
)

REMOTE_CLIENT = ("192.0.2.7", 4000)


async def echo_body(request):
    return JSONResponse(await read_json_body(request, 100_000))


def create_app(**policy):
    return create_guarded_app(
        [Route("/echo", echo_body, methods=["POST"])],
        AccessPolicy(**policy),
        lambda request, error: JSONResponse({"reason": error.detail}, error.status_code),
        public_routes=[Route("/", lambda request: JSONResponse({}))],
    )


def post_request(app, url="http://127.0.0.1:8000", client=("127.0.0.1", 4000), **options):
    """Call `app` in process. `url` and `client` only fill the ASGI scope."""

    async def send_request():
        transport = httpx.ASGITransport(app, client=client)
        async with httpx.AsyncClient(transport=transport, base_url=url) as session:
            return await session.post("/echo", **{"content": b"{}"} | options)

    return asyncio.run(send_request())


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"host": "LOCALHOST:9"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "[::1]"}, 200),
        ({"origin": "http://127.0.0.1:8000"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "testserver"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "127.0.0.1.other.example:8000"}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "http://127.0.0.1:3000"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_default_policy_accepts_only_loopback_hosts_and_its_own_origin(headers, expected_status):
    assert post_request(create_app(), headers=headers).status_code == expected_status


def test_remote_client_needs_authentication_even_with_a_loopback_host():
    assert "only loopback" in post_request(create_app(), client=REMOTE_CLIENT).json()["reason"]
    app = create_app(has_authentication=True)
    assert post_request(app, "http://chat.example", REMOTE_CLIENT).status_code == 200


def test_in_process_clients_work_with_the_default_policy():
    assert TestClient(create_app()).post("/echo", json={"a": 1}).json() == {"a": 1}
    assert post_request(create_app(), "http://test").status_code == 200
    assert post_request(create_app(), "http://other.example").status_code == 403


def test_allowed_hosts_restrict_an_authenticated_app():
    app = create_app(has_authentication=True, allowed_hosts=["Chat.example"])
    assert post_request(app, "http://chat.example:81").status_code == 200
    assert post_request(app, "http://other.example").status_code == 403


def test_authenticated_app_checks_the_origin_behind_a_proxy():
    app = create_app(has_authentication=True)
    for site, expected_status in [("same-origin", 200), ("same-site", 403), ("cross-site", 403)]:
        headers = {"origin": "https://chat.example", "sec-fetch-site": site}
        assert post_request(app, headers=headers).status_code == expected_status


def test_token_is_required_except_on_public_routes():
    client = TestClient(create_app(token="secret"))
    assert client.get("/").status_code == 200
    for headers in [{}, {"authorization": "Bearer secre"}, {"authorization": b"Bearer \xff"}]:
        response = client.post("/echo", json={}, headers=headers)
        assert response.status_code == 401
        assert response.headers["www-authenticate"].startswith("Bearer")
    for headers in [{"authorization": "bearer secret"}, {"x-api-key": "secret"}]:
        assert client.post("/echo", json={}, headers=headers).status_code == 200


def test_allowed_origin_passes_the_preflight_without_a_token():
    origin = "http://localhost:3000"
    client = TestClient(create_app(token="secret", allowed_origins=[origin]))
    headers = {"origin": origin, "access-control-request-method": "POST"}
    assert client.options("/echo", headers=headers).status_code == 200
    response = client.post("/echo", json={}, headers={"origin": origin, "x-api-key": "secret"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "options", [{"token": ""}, {"allowed_hosts": "a.example"}, {"allowed_origins": ["*"]}]
)
def test_invalid_policy_is_rejected(options):
    with pytest.raises(UsageError):
        AccessPolicy(**options)


@pytest.mark.parametrize(
    ("body", "expected_reason"),
    [
        (b"", "not valid"),
        (b'{"a": "\xff"}', "not valid"),
        (b"[]", "JSON object"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
        (b"[" * 99_000, "nested|not valid"),
        (b" " * 100_001, "100,000 bytes"),
    ],
    ids=["empty", "encoding", "array", "nested", "unclosed", "large"],
)
def test_invalid_body_is_refused(body, expected_reason):
    reason = post_request(create_app(), content=body).json()["reason"]
    assert any(each in reason for each in expected_reason.split("|"))


def test_endless_chunked_body_is_refused():
    async def generate_chunks():
        while True:
            yield b" " * 4096

    assert post_request(create_app(), content=generate_chunks()).status_code == 413


def test_other_addresses_require_a_token():
    check_listen_address("::1", is_authenticated=False, token_variable="TOKEN")
    check_listen_address("0.0.0.0", is_authenticated=True, token_variable="TOKEN")
    for host in ["0.0.0.0", "::", "", "192.0.2.7"]:
        with pytest.raises(UsageError, match="Set TOKEN"):
            check_listen_address(host, is_authenticated=False, token_variable="TOKEN")


def test_port_in_use_is_a_usage_error():
    listener = socket.create_server(("127.0.0.1", 0))
    with listener, pytest.raises(UsageError, match="another --port"):
        run_server(create_app(), "127.0.0.1", listener.getsockname()[1], print)
