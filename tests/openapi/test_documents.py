"""Loading documents, and the requests that their operations send."""

import json
import socket
import threading
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import Reply, Server

from ferrule import (
    Agent,
    ArgumentError,
    Image,
    Paused,
    ToolError,
    UnknownOutcomeError,
    UsageError,
    tool,
)
from ferrule.openapi import is_openapi_file, load_tools
from ferrule.testing import ScriptedModel

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
HEADERS = {"Authorization": "Bearer sk-4f9a8b7c6d5e"}
UNUSED_URL = "http://127.0.0.1:1"
YAML_DOCUMENT = """\
# 订单服务
openapi: 3.0.3
paths:
  /switches/{id}:
    parameters:
      - $ref: '#/components/parameters/Id'
    put:
      summary: 设置开关的状态，并且返回设置之后的结果。
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: '#/components/schemas/Switch'}
      responses:
        200: {description: OK}
components:
  parameters:
    Id: {name: id, in: path, schema: &count {type: integer, minimum: 0, exclusiveMinimum: true}}
  schemas:
    Switch:
      type: object
      required: [serial, on]
      properties:
        serial: {type: string, readOnly: true}
        on: {type: string, enum: [on, NO, 12:30, 2025-01-02, 007]}
        delay: {<<: *count, nullable: true, default: 14, maximum: 1e3}
"""


def create_document(paths, **fields):
    return {"openapi": "3.1.0", "paths": paths, **fields}


def load_operation(base_url, method="get", path="/items", headers=None, timeout=5, **operation):
    document = create_document({path: {method: operation}})
    return load_tools(document, base_url=base_url, headers=headers, timeout=timeout)[0]


@pytest.fixture(scope="module")
def server():
    with Server({}) as server:
        yield server


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_yaml_document_in_openapi_3_0(tmp_path, server, encoding):
    path = tmp_path / "api.YML"
    path.write_bytes(YAML_DOCUMENT.replace("\n", "\r\n").encode(encoding))
    (put_switch,) = load_tools(path, base_url=f"{server.url}/")
    assert is_openapi_file(path)
    assert (put_switch.name, put_switch.description[:4]) == ("put_switches_id", "设置开关")
    assert list(put_switch.args) == ["id", "on", "delay"]
    assert put_switch.args["on"]["enum"] == ["on", "NO", "12:30", "2025-01-02", "007"]
    put_switch.invoke({"id": 1, "on": "NO", "delay": None})
    request = server.requests[-1]
    assert (request.method, request.path) == ("PUT", "/v1/switches/1")
    assert request.json == {"on": "NO", "delay": None}
    with pytest.raises(ArgumentError, match=r"'id'.*'delay'"):
        put_switch.validate({"id": 0, "on": "on", "delay": 1001})


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "not an OpenAPI 3 document"),
        ("<html></html>", "not an OpenAPI 3 document"),
        ('{"swagger": "2.0"}', "Swagger 2.0"),
        ('{"openapi": "3.1.0",', "not valid JSON or YAML"),
        ("openapi: 3.1.0\n  paths: [", "line 2"),
        ("openapi: 3.1.0", "no 'paths'"),
        ("openapi: 3.1.0\npaths: {}", "no usable operation"),
        ("openapi: 3.1.0\npaths: {/a: {get: 1}}", "GET /a: it is malformed"),
        ("openapi: 3.1.0\npaths: {/a: {$ref: other.yaml}}", "Bundle"),
        ("a: &a [*a]", "not JSON data"),
        ("a: !!python/name:os.getcwd", "not valid JSON or YAML"),
        ("[" * 500 + "]" * 500, "exceeds 200 levels"),
        (ALIAS_BOMB, "10,000,000 nodes"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_document_is_a_usage_error(tmp_path, content, expected):
    (tmp_path / "api.yaml").write_text(content)
    with pytest.raises(UsageError, match=expected):
        load_tools(str(tmp_path / "api.yaml"), base_url=UNUSED_URL)


def test_other_files_are_not_recognized(tmp_path):
    (tmp_path / "mcp.json").write_text('{"mcpServers": {}}')
    assert not any(map(is_openapi_file, [tmp_path / "mcp.json", tmp_path / "missing", tmp_path]))


def test_unusable_operation_is_skipped_with_a_warning(caplog):
    parameters = [{"name": "scale", "in": "query", "schema": {"type": "fraction"}}]
    paths = {f"/{name}": {"get": {"operationId": "list"}} for name in "ab"}
    paths |= {"/c": {"get": {"parameters": parameters}}, "/d": {"$ref": "other.yaml"}}
    tools = load_tools(create_document(paths), base_url=UNUSED_URL)
    assert [each.name for each in tools] == ["list", "list_2"]
    assert "GET /c" in caplog.text and "properties.scale" in caplog.text and "/d" in caplog.text


@pytest.mark.parametrize(
    ("location", "options", "value", "expected"),
    [
        ("query", {}, ["a,b", 1], "/items/?x=a%2Cb&x=1"),
        ("query", {"explode": False}, ["a,b", True], "/items/?x=a%2Cb,true"),
        ("query", {"style": "pipeDelimited"}, [1, 2], "/items/?x=1%7C2"),
        ("query", {"style": "spaceDelimited"}, [1, 2], "/items/?x=1%202"),
        ("query", {}, {"a": 1, "b": [2, 3]}, "/items/?a=1&b=2&b=3"),
        ("query", {"style": "deepObject"}, {"a": {"b": 1}}, "/items/?x%5Ba%5D%5Bb%5D=1"),
        ("query", {"content": {"application/json": {}}}, {"a": 1}, "/items/?x=%7B%22a%22%3A1%7D"),
        ("query", {}, None, "/items/"),
        ("path", {}, "group/project", "/items/group%2Fproject"),
        ("path", {}, {"a": 1, "b": 2}, "/items/a,1,b,2"),
        ("path", {"style": "label", "explode": True}, [1, 2], "/items/.1.2"),
        ("path", {"style": "matrix", "explode": True}, [1, 2], "/items/;x=1;x=2"),
    ],
)
def test_parameter_style(server, location, options, value, expected):
    path = "/items/{x}" if location == "path" else "/items/"
    parameters = [{"name": "x", "in": location, **options}]
    load_operation(server.origin, path=path, parameters=parameters).invoke({"x": value})
    assert server.requests[-1].path == expected


@given(st.text())
def test_any_text_round_trips_or_is_rejected(server, text):
    parameters = [{"name": "id", "in": "query", "schema": STRING}]
    get_item = load_operation(server.origin, path="/items/{id}", parameters=parameters)
    try:
        get_item.invoke({"id": text, "id_query": text})
    except ArgumentError:
        assert not text or {".", "/", "\\"} & set(text)
        return
    path, query = server.requests[-1].path.split("?")
    assert [*map(unquote, path.split("/"))] == ["", "items", text]
    assert parse_qsl(query) == [("id", text)]


def test_path_argument_cannot_select_a_literal_route():
    paths = {"/users/{id}": {"delete": {}}, "/users/all": {"delete": {}}}
    delete_user, _ = load_tools(create_document(paths), base_url=UNUSED_URL)
    with pytest.raises(ArgumentError, match="another operation, DELETE /users/all"):
        delete_user.validate({"id": "all"})


def test_supplied_parameters_are_hidden_and_cannot_be_overridden(server):
    names = [("header", "X-Tenant"), ("header", "Host"), ("query", "key"), ("cookie", "sid")]
    parameters = [{"name": name, "in": location, "required": True} for location, name in names]
    parameters += [{"name": name, "in": "query"} for name in ("filter", "limit")]
    parameters += [{"name": "theme", "in": "cookie"}]
    headers = {"x-tenant": "7", "Cookie": "sid=1"}
    list_items = load_operation(f"{server.url}?key=k", headers=headers, parameters=parameters)
    assert list(list_items.args) == ["filter", "limit", "theme"]
    list_items.invoke({"limit": 1, "theme": "a; sid=2"})
    request = server.requests[-1]
    assert (request.path, request.headers["x-tenant"]) == ("/v1/items?key=k&limit=1", "7")
    assert request.headers["cookie"] == "sid=1; theme=a%3B%20sid%3D2"
    for key in ("key", "limit"):
        with pytest.raises(ToolError, match=f"'{key}'"):
            list_items.invoke({"filter": {key: 1}})
    assert server.requests[-1] is request


def test_credentials_go_only_to_base_url():
    with Server({}) as other:
        paths = {"/items": {"servers": [{"url": other.url}], "get": {}}}
        document = create_document(paths, servers=[{"url": other.url}])
        redirect = Reply(status=302, headers={"Location": other.url})
        with Server(document) as spec_host, Server(redirect) as api:
            (list_items,) = load_tools(spec_host.url, base_url=api.url, headers=HEADERS)
            with pytest.raises(ToolError, match="HTTP 302: redirect to"):
                list_items.invoke()
            assert "authorization" not in spec_host.requests[0].headers
            assert api.requests[0].headers["authorization"] == HEADERS["Authorization"]
            for spec in (document, spec_host.url):
                with pytest.raises(UsageError, match="Pass base_url="):
                    load_tools(spec, headers=HEADERS)
        assert not other.requests


def test_default_base_url_is_the_first_server(server):
    servers = [{"url": server.origin + "/{version}", "variables": {"version": {"default": "v2"}}}]
    load_tools(create_document({"/items": {"get": {}}}, servers=servers))[0].invoke()
    assert server.requests[-1].path == "/v2/items"
    with pytest.raises(UsageError, match="Pass base_url="):
        load_tools(create_document({"/items": {"get": {}}}))


@pytest.mark.parametrize(
    ("method", "status", "request_count"), [("get", 302, 2), ("post", 307, 2), ("post", 303, 1)]
)
def test_redirect_never_repeats_an_effect(method, status, request_count):
    with Server(Reply(status=status, headers={"Location": "/next"}), {}) as api:
        load_operation(api.url, method).invoke()
    assert len(api.requests) == request_count


@pytest.mark.parametrize(("method", "error"), [("get", ToolError), ("post", UnknownOutcomeError)])
@pytest.mark.parametrize("failure", ["timeout", "closed", "truncated", "gateway timeout"])
def test_lost_response_to_a_request_with_effects_is_an_unknown_outcome(method, error, failure):
    release = threading.Event()
    reply = {
        "timeout": lambda request: release.wait(10),
        "closed": Reply(raw=[]),
        "truncated": Reply({}, cut=True),
        "gateway timeout": Reply(status=504),
    }[failure]
    with Server(reply) as api:
        with pytest.raises(ToolError) as caught:
            load_operation(api.url, method, timeout=0.5 if failure == "timeout" else 10).invoke()
        release.set()
    assert caught.type is error
    assert method == "get" or len(api.requests) == 1


def test_refused_connection_is_a_plain_failure():
    with socket.socket() as unlistened, pytest.raises(ToolError) as caught:
        unlistened.bind(("127.0.0.1", 0))
        load_operation(f"http://127.0.0.1:{unlistened.getsockname()[1]}", "post").invoke()
    assert caught.type is ToolError


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        ("application/json", "[1.5, 99999999999999.99]", [1.5, "99999999999999.99"]),
        ("application/json", json.dumps(HEADERS), {"Authorization": "Bearer [redacted]"}),
        ("application/json", "{", "{"),
        ("text/plain; charset=GBK", "杭州".encode("gbk"), "杭州"),
        ("image/png", b"\x89PNG\0", Image(b"\x89PNG\0")),
    ],
)
def test_response_is_decoded(content_type, body, expected):
    with Server(Reply(body, headers={"Content-Type": content_type})) as api:
        assert load_operation(api.url, headers=HEADERS).invoke() == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number"},
        {"type": "number", "nullable": True, "minimum": 0},
        {"anyOf": [INTEGER, {"type": "number"}]},
    ],
)
@pytest.mark.parametrize(
    ("literal", "stored", "sent"),
    [
        ("99999999999999.99", "99999999999999.99", "99999999999999.99"),
        ("1.000000000000000001", "1.000000000000000001", "1.000000000000000001"),
        ("10.50", 10.5, "10.5"),
    ],
)
def test_number_is_not_rounded(run, server, schema, literal, stored, sent):
    body = {"type": "object", "properties": {"amounts": {"type": "array", "items": schema}}}
    operation = load_operation(
        server.origin,
        method="post",
        parameters=[{"name": "limit", "in": "query", "schema": schema}],
        requestBody={"content": {"application/json": {"schema": body}}},
    )
    arguments = f'{{"limit": {literal}, "amounts": [{literal}]}}'
    text = f'<tool_call>{{"name": "{operation.name}", "arguments": {arguments}}}</tool_call>'
    agent = Agent(ScriptedModel(text, "Paid."), [tool(operation, approval=True)])

    with pytest.raises(Paused) as pause:
        run(agent, "Pay.")
    (pending,) = pause.value.calls
    agent.resume(pause.value.run_id, approve=[pending.id])

    assert pending.args == {"limit": stored, "amounts": [stored]}
    assert server.requests[-1].path.endswith(f"?limit={sent}")
    assert server.requests[-1].body == f'{{"amounts":[{sent}]}}'.encode()


def test_parameter_location_is_validated(server):
    load_operation(server.origin, parameters=[{"name": "x", "in": "Query"}]).invoke({"x": "1"})
    assert server.requests[-1].path == "/items?x=1"
    with pytest.raises(UsageError, match=r"name='x' and in='body'\. It needs"):
        load_operation(server.origin, parameters=[{"name": "x", "in": "body"}])
