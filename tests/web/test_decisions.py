"""Edits, results and conflicting answers in each protocol, and the text of errors."""

import json
from decimal import Decimal

import pytest
from starlette.testclient import TestClient
from support.web_agent import read_lines
from support.web_client import (
    create_body,
    create_message,
    create_resume_body,
    get_interrupt,
    get_text,
    parse_events,
)

from ferrule import Agent, tool
from ferrule.errors import AuthenticationError, ContextOverflowError, NetworkError
from ferrule.testing import ScriptedModel, call
from ferrule.web import create_app

EDIT = json.dumps({"editedArgs": {"to": "Acme", "amount": 7}})


def start_approval(client, text="pay", **options):
    response = client.post("/ag-ui", json=create_body(text), **options)
    return get_interrupt(parse_events(response))["id"]


def create_part(id, approved=True, reason=None):
    approval = {"id": id, "approved": approved, "reason": reason}
    return {
        "type": "tool-pay",
        "toolCallId": id,
        "state": "approval-responded",
        "approval": approval,
    }


def create_chat_body(*parts, **fields):
    return {"id": "thread", "messages": [{"id": "a", "role": "assistant", "parts": parts}]} | fields


def post_with_number(client, path, body, literal):
    """Replace the string NUMBER, at any level of escaping, with the JSON number `literal`."""
    text = json.dumps(body).replace(r"\"NUMBER\"", literal).replace('"NUMBER"', literal)
    return client.post(path, content=text)


@pytest.mark.parametrize(
    "literal", ["99999999999999.99", "1.123456789012345678", "10.50", "0.00001"]
)
@pytest.mark.parametrize("path", ["/ag-ui", "/ai-sdk", "/api/turns"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_edit_preserves_the_digits_of_a_decimal(path, literal, is_nested):
    received = []

    @tool(approval=True)
    def pay(amount: Decimal, details: dict):
        received.append((str(amount), details["rate"]))

    model = ScriptedModel(call("pay", amount=1, details={}), "Paid.")
    agent = Agent(model, [pay], name="clerk", description="Pays.")
    if is_nested:
        agent = Agent(ScriptedModel(call("clerk", task="Pay"), "Paid."), [agent])
    client = TestClient(create_app(agent))
    id = start_approval(client)
    args = {"amount": "NUMBER", "details": {"rate": "NUMBER"}}
    bodies = {
        "/ag-ui": create_resume_body(id, {"approved": True, "editedArgs": args}),
        "/ai-sdk": create_chat_body(create_part(id, reason=json.dumps({"editedArgs": args}))),
        "/api/turns": {
            "id": "thread",
            "decisions": {id: {"approved": True, "editedArgs": json.dumps(args)}},
        },
    }
    for _ in range(2):  # The repeated edit equals the stored one.
        assert "Paid." in post_with_number(client, path, bodies[path], literal).text
    assert received == [(literal, float(literal))]


@pytest.mark.parametrize(
    ("literal", "expected"),
    [("99999999999999.99", '"99999999999999.99"'), ("10.50", '"10.50"'), ("0.00001", "0.00001")],
)
def test_supplied_result_preserves_digits(client, literal, expected):
    events = parse_events(client.post("/ag-ui", json=create_body("locate")))
    (id,) = events[-1]["outcome"]["pendingToolCallIds"]
    body = create_resume_body(id, {"result": ["NUMBER"]})
    events = parse_events(post_with_number(client, "/ag-ui", body, literal))
    assert get_text(events) == f"Received: [{expected}]"


def test_client_tool_schema_can_have_any_finite_number(agent, client):
    schema = {"type": "object", "properties": {"level": {"type": "number", "maximum": "NUMBER"}}}
    body = create_body("hello", tools=[{"name": "set_level", "parameters": schema}])
    assert post_with_number(client, "/ag-ui", body, "1e999").status_code == 400
    parse_events(post_with_number(client, "/ag-ui", body, "0.50"))
    assert agent.config.model.backend.requests[0].tools[-1].args["level"]["maximum"] == 0.5


@pytest.mark.parametrize(
    "answers",
    [
        [(False, None), (True, EDIT)],
        [(True, None), (False, None)],
        [(False, '{"approved": true}')],
        [(True, '{"approved": false}')],
        [(True, EDIT), (True, None)],
        [(True, EDIT[:-1])],
        [(True, json.dumps(EDIT))],
        [(True, "[object Object]")],
        [(True, '{"amount": 7}')],
        [(True, '{"result": "paid"}')],
    ],
)
def test_denied_conflicting_or_malformed_answer_runs_nothing(client, answers):
    id = start_approval(client)
    body = create_chat_body(*(create_part(id, *answer) for answer in answers))
    types = {each["type"] for each in parse_events(client.post("/ai-sdk", json=body))}
    assert "tool-output-denied" in types or {"tool-approval-request", "error"} <= types
    assert read_lines("ledger") == []


def test_denial_in_an_earlier_message_overrides_an_approval(client):
    id = start_approval(client)
    body = create_chat_body(create_part(id))
    body["messages"].insert(0, {"id": "0", "role": "assistant", "parts": [create_part(id, False)]})
    assert "tool-output-denied" in client.post("/ai-sdk", json=body).text
    assert read_lines("ledger") == []


def test_approval_can_have_a_plain_reason(client):
    client.post(
        "/ai-sdk", json=create_chat_body(create_part(start_approval(client), True, "Fine."))
    )
    assert read_lines("ledger") == ["Acme 500"]


def test_edit_outside_its_part_is_refused(client):
    id = start_approval(client)
    body = create_chat_body(create_part(id), decisions={id: json.loads(EDIT)})
    assert (client.post("/ai-sdk", json=body).status_code, read_lines("ledger")) == (400, [])


def test_edit_of_a_decided_call_is_refused(client):
    id = start_approval(client)
    client.post("/ag-ui", json=create_resume_body(id))
    payload = {"approved": True} | json.loads(EDIT)
    for path, body in [
        ("/ag-ui", create_resume_body(id, payload)),
        ("/api/turns", {"id": "thread", "decisions": {id: payload}}),
    ]:
        response = client.post(path, json=body)
        assert (response.status_code, "already decided" in response.text) == (400, True)
    assert read_lines("ledger") == ["Acme 500"]


def test_another_users_call_is_not_found(agent):
    client = TestClient(create_app(agent, get_user_id=lambda request: request.headers["user"]))
    body = create_chat_body(create_part(start_approval(client, headers={"user": "ann"})))
    assert client.post("/ai-sdk", json=body, headers={"user": "bob"}).status_code == 404
    assert read_lines("ledger") == []


def test_old_answers_to_many_runs_do_not_block_a_message(client):
    body = create_chat_body(*(create_part(f"run{index}:call") for index in range(40)))
    body["messages"].append({"role": "user", "parts": [{"type": "text", "text": "hello"}]})
    assert "Received: hello" in client.post("/ai-sdk", json=body).text


def test_client_result_after_a_later_turn_takes_effect(client):
    events = parse_events(client.post("/ag-ui", json=create_body("locate")))
    (id,) = events[-1]["outcome"]["pendingToolCallIds"]
    later = create_message("hello")
    client.post("/ag-ui", json=create_body(history=[later]))
    history = [{"id": "r", "role": "tool", "toolCallId": id, "content": "Hangzhou"}, later]
    events = parse_events(client.post("/ag-ui", json=create_body("again", history=history)))
    assert get_text(events) == "Received: HangzhouReceived: again"


@pytest.mark.parametrize(
    ("error_type", "expected"),
    [
        (NetworkError, "model request failed"),
        (AuthenticationError, "model request failed"),
        (ContextOverflowError, "too long"),
    ],
)
def test_error_text_goes_to_the_log_and_not_to_the_client(error_type, expected, caplog):
    def raise_error(request):
        raise error_type("models.internal refused the request.")

    client = TestClient(create_app(Agent(ScriptedModel(*[raise_error] * 20))))
    message = {"role": "user", "parts": [{"type": "text", "text": "hello"}]}
    for response in [
        client.post("/ag-ui", json=create_body("hello")),
        client.post("/ai-sdk", json={"id": "thread", "message": message}),
        client.post("/api/turns", json={"id": "thread", "text": "hello"}),
        client.get("/api/conversations/thread"),
    ]:
        assert expected in response.text
        assert "models.internal" not in response.text
    assert caplog.text.count("models.internal") == 3
