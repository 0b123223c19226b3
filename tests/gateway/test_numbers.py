"""A number keeps its digits from the model to the client, and back in the history."""

import json
from decimal import Decimal

import pytest
from support.gateway import PATHS
from support.server import create_completion

NUMBERS = ["99999999999999.99", "1.123456789012345678", "1E-400", "2.50", "1" * 30]
CALL_FORMATS = {
    "native": lambda n: create_completion(calls=[("pay", f'{{"amounts": [{n}]}}')]),
    "repaired": lambda n: create_completion(calls=[("pay", f"{{'amounts': [{n}],}}")]),
    "quoted number": lambda n: create_completion(calls=[("pay", {"amounts": [n]})]),
    "quoted array": lambda n: create_completion(calls=[("pay", {"amounts": f"[{n}]"})]),
    "leaked": lambda n: create_completion(
        f"<tool_call><function=pay><parameter=amounts>[{n}]</parameter></function></tool_call>"
    ),
}


def build_request(protocol, **item_schema):
    items = {"type": "number"} | item_schema
    schema = {"properties": {"amounts": {"type": "array", "items": items}}}
    function = {"name": "pay", "parameters": schema}
    tool = {
        "chat": {"type": "function", "function": function},
        "responses": function,
        "anthropic": {"name": "pay", "input_schema": schema},
    }[protocol]
    key = "input" if protocol == "responses" else "messages"
    return {key: [{"role": "user", "content": "Pay"}], "tools": [tool]}


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_client_receives_the_digits(call_format, client_protocol, http, start_upstream):
    upstream = start_upstream(*map(CALL_FORMATS[call_format], NUMBERS))
    for number in NUMBERS:
        response = http.post(PATHS[client_protocol], json=build_request(client_protocol))
        assert f"[{number}]" in response.text
    assert len(upstream.requests) == len(NUMBERS)


@pytest.mark.parametrize("dialect", ["native", "react", "json", "constrained"])
def test_history_keeps_the_digits(dialect, client_protocol, http, start_upstream):
    upstream = start_upstream(create_completion("Paid."), dialect=dialect)
    arguments = '{"amounts": [99999999999999.99]}'
    call = {"name": "pay", "arguments": arguments}
    body = build_request(client_protocol)
    body["input" if client_protocol == "responses" else "messages"].append(
        {
            "chat": {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
            "responses": {"type": "function_call", "call_id": "a", **call},
            "anthropic": {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "pay", "input": "INPUT"}],
            },
        }[client_protocol]
    )
    http.post(PATHS[client_protocol], content=json.dumps(body).replace('"INPUT"', arguments))
    assert b"[99999999999999.99]" in upstream.requests[0].body


@pytest.mark.parametrize(
    ("schema", "number", "expected"),
    [
        ({"maximum": 1}, "1.00000000000000000001", None),
        ({"type": "integer"}, "1.00000000000000000001", None),
        ({"type": "integer"}, "1e-400", None),
        ({"type": "string"}, "1.10", None),
        ({"type": "integer"}, "5.00", 5),
        ({"exclusiveMinimum": 0}, "1e-400", Decimal("1e-400")),
        ({"enum": [0.1]}, "0.10", Decimal("0.10")),
    ],
)
def test_schema_applies_to_the_exact_value(schema, number, expected, http, start_upstream):
    start_upstream(CALL_FORMATS["native"](number))
    response = http.post(PATHS["anthropic"], json=build_request("anthropic", **schema))
    if expected is None:
        assert response.status_code == 502
    else:
        (actual,) = response.json(parse_float=Decimal)["content"][0]["input"]["amounts"]
        assert repr(actual) == repr(expected)
