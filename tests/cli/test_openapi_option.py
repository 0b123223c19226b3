"""`-t` with an OpenAPI document."""

import json

import pytest
from support.server import Reply, create_completion

TOKEN = "tok-5c1e9a7f3b"
ID_PARAMETER = {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}
DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "Shop", "version": "1"},
    "paths": {"/orders/{id}": {"get": {"operationId": "get_order", "parameters": [ID_PARAMETER]}}},
}
GET_ORDER = create_completion(calls=[("get_order", {"id": 7})])


@pytest.mark.parametrize("name", ["api.json", "API.YAML"])
def test_header_reaches_the_service_and_is_required_again_on_resume(cli, name):
    service = cli.start_server({"total": 12}, variable=None)
    cli.start_server(Reply({}, 401), GET_ORDER, create_completion("Twelve."))
    cli.write_file(name, json.dumps(DOCUMENT))
    header = ["--openapi-header", f"Authorization: Bearer {TOKEN}"]
    cli("ask", "Total?", "-t", name, "--openapi-url", service.url, *header, exit_code=3)
    assert "--openapi-header 'Authorization: " in cli("resume", exit_code=2).stderr

    data = json.loads(cli("resume", "--json", *header, cwd=cli.home).stdout)

    assert data["calls"][0]["result"] == {"total": 12}
    (request,) = service.requests
    assert (request.path, request.headers["Authorization"]) == ("/v1/orders/7", f"Bearer {TOKEN}")
    assert not any(
        TOKEN.encode() in path.read_bytes() for path in cli.home.rglob("runs.db*") if path.is_file()
    )


def test_document_can_be_a_url(cli):
    service = cli.start_server(DOCUMENT, variable=None)
    assert "get_order(id: integer)" in cli("tools", "-t", f"{service.origin}/openapi.json").stdout


@pytest.mark.parametrize(
    ("args", "expected_text"),
    [
        ([], "--openapi-url"),
        (["--openapi-header", TOKEN], "Name: value"),
        (["--openapi-url", f"http://user:{TOKEN}@127.0.0.1:9"], "contains a credential"),
        (["-t", "other.json", "--openapi-url", "http://127.0.0.1:9"], "exactly one"),
    ],
)
def test_invalid_openapi_options_are_rejected(cli, args, expected_text):
    server = cli.start_server(create_completion("Hi."))
    cli.write_file("api.json", json.dumps(DOCUMENT))
    stderr = cli("ask", "hi", "-t", "api.json", *args, exit_code=2).stderr
    assert expected_text in stderr and TOKEN not in stderr
    assert not server.requests
