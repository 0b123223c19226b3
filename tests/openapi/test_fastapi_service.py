"""`load_tools` against a FastAPI service on loopback."""

import socket
import threading
from datetime import date
from typing import Annotated, Literal

import pytest
import uvicorn
from fastapi import Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, UploadFile
from fastapi.security import APIKeyHeader
from pydantic import BaseModel, Field

from ferrule import Agent, ArgumentError, ToolError
from ferrule.openapi import load_tools
from ferrule.testing import ScriptedModel, call

API_KEY = "sk-4f9a8b7c6d5e"


class OrderPatch(BaseModel):
    quantity: Annotated[int, Field(gt=0, le=100)] = 1
    note: str | None = None
    status: Literal["open", "closed"] = "open"


class Category(BaseModel):
    name: str
    children: list[Category] = []


def check_api_key(key: Annotated[str, Depends(APIKeyHeader(name="X-API-Key"))]):
    if key != API_KEY:
        raise HTTPException(401, f"invalid key {key}")


app = FastAPI(
    dependencies=[Depends(check_api_key)], generate_unique_id_function=lambda route: route.name
)


@app.get("/orders/{order_id}")
def get_order(
    order_id: str,
    tags: Annotated[list[str] | None, Query()] = None,
    since: date | None = None,
    is_paid: bool | None = None,
    x_trace: Annotated[str | None, Header()] = None,
    region: Annotated[str | None, Cookie()] = None,
):
    """查询订单。"""
    return {key: value for key, value in locals().items() if value is not None}


@app.get("/orders/{order_id}/audit")
def get_audit_log(order_id: str):
    return "audit log"


@app.patch("/orders/{order_id}")
def patch_order(order_id: int, patch: OrderPatch):
    if order_id == 404:
        raise HTTPException(404, "订单不存在")
    return patch.model_dump(exclude_unset=True)


@app.delete("/orders/{order_id}", status_code=204)
def delete_order(order_id: int): ...


@app.put("/categories/{name}")
def put_category(name: str, category: Category):
    return [name, category]


@app.post("/login")
def log_in(user: Annotated[str, Form()], scopes: Annotated[list[str], Form()]):
    return [user, scopes]


@app.post("/notes")
async def upload_note(file: UploadFile, title: Annotated[str, Form()]):
    return [title, (await file.read()).decode()]


@pytest.fixture(scope="module")
def base_url():
    # The socket is already listening, so requests wait until the server accepts them.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def tools(base_url):
    loaded = load_tools(f"{base_url}/openapi.json", headers={"X-API-Key": API_KEY})
    return {each.name: each for each in loaded}


def test_only_get_is_read_only(tools):
    assert [name for name in tools if tools[name].read_only] == ["get_order", "get_audit_log"]
    assert len(tools) == 7 and not any(each.idempotent for each in tools.values())
    assert "查询订单。" in tools["get_order"].description


def test_agent_calls_the_service(run, tools):
    model = ScriptedModel(call("patch_order", order_id="7", quantity=3), "Done.")
    result = run(Agent(model, tools.values()), "Order three.")
    assert result.messages[-2].content == '{"quantity":3}'


@pytest.mark.parametrize(
    "text", ["杭州 1", "a?b=c#d", "a&is_paid=true", "%2e%2e", "a;b,c+d", "..."]
)
def test_argument_stays_data_in_the_path_and_query(tools, text):
    args = {"order_id": text, "tags": [text, "b"], "is_paid": False, "since": "2025-01-02"}
    assert tools["get_order"].invoke(args) == args


def test_header_and_cookie_parameters_arrive(tools):
    result = tools["get_order"].invoke({"order_id": "1", "x-trace": "a: b%", "region": "east"})
    assert result == {"order_id": "1", "x_trace": "a: b%", "region": "east"}


@pytest.mark.parametrize("order_id", ["", ".", "..", "../login", "1/audit", "1//audit", "1/"])
def test_path_argument_cannot_select_another_route(tools, order_id):
    with pytest.raises(ArgumentError, match="not run: 'order_id'"):
        tools["get_order"].validate({"order_id": order_id})


def test_header_argument_cannot_add_a_header(tools):
    with pytest.raises(ArgumentError, match="printable ASCII"):
        tools["get_order"].validate({"order_id": "1", "x-trace": "a\r\nX-Admin: 1"})


def test_body_has_only_the_arguments_that_were_sent(tools):
    assert tools["patch_order"].invoke({"order_id": 1}) == {}
    assert tools["patch_order"].invoke({"order_id": 1, "note": None}) == {"note": None}
    with pytest.raises(ArgumentError, match="maximum of 100"):
        tools["patch_order"].invoke({"order_id": 1, "quantity": 101})


def test_body_that_shares_a_name_with_a_parameter_is_one_argument(tools):
    body = {"name": "b", "children": [{"name": "c", "children": []}]}
    assert tools["put_category"].invoke({"name": "a", "body": body}) == ["a", body]


def test_form_and_multipart_bodies(tools):
    assert tools["log_in"].invoke({"user": "李&a=b", "scopes": ["r", "w"]}) == [
        "李&a=b",
        ["r", "w"],
    ]
    assert tools["upload_note"].invoke({"title": "标题", "file": "a\r\n--"}) == ["标题", "a\r\n--"]


def test_empty_and_error_responses(tools):
    assert tools["delete_order"].invoke({"order_id": 1}) == "HTTP 204"
    with pytest.raises(ToolError, match=r"HTTP 404: .*订单不存在"):
        tools["patch_order"].invoke({"order_id": 404})


def test_echoed_key_is_redacted(base_url):
    get_order, *_ = load_tools(
        app.openapi(), base_url=base_url, headers={"X-API-Key": "sk-0a1b2c3d"}
    )
    with pytest.raises(ToolError, match=r"HTTP 401: .*invalid key \[redacted\]"):
        get_order.invoke({"order_id": "1"})
