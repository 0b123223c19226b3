"""The native fault cases, through a loop that runs whatever it receives."""

import json
from pathlib import Path

import pytest
from support.faults import FaultResponder, Item, create_recording_tools
from support.gateway import CLIENT_TYPES, SDK_ERRORS

CASES = [
    pytest.param(case, id=case["id"])
    for path in sorted((Path(__file__).parent.parent / "faults").glob("*.jsonl"))
    for case in map(json.loads, path.read_text(encoding="utf-8").splitlines())
    if case["dialect"] == "native"
]


def serialize_calls(calls):
    return sorted(json.dumps([call["name"], call["args"]], sort_keys=True) for call in calls)


@pytest.mark.parametrize("case", CASES)
def test_fault_case(case, client_protocol, gateway, start_upstream):
    expected, executed_calls = case["expect"], []
    tools = {tool.name: tool for tool in create_recording_tools(executed_calls)}

    def execute_call(name, args):
        if name == "create_order":
            args["items"] = [Item(**item) for item in args["items"]]
        try:
            return tools[name].fn(**args)
        except RuntimeError as error:
            return str(error)

    upstream = start_upstream(FaultResponder(case), name=case.get("model", "test-model"))
    client = CLIENT_TYPES[client_protocol](gateway, case["stream"], list(tools.values()))
    try:
        answer, error = client.run_loop(case["question"], execute_call), None
    except SDK_ERRORS as raised:
        answer, error = None, raised

    optional_calls = expected.get("may", ())
    required_calls = [call for call in executed_calls if call not in optional_calls]
    assert serialize_calls(required_calls) == serialize_calls(expected["calls"]), error
    assert len(upstream.requests) <= expected["max_requests"]
    for call in expected["calls"]:
        assert call.get("returns", "offline") in upstream.requests[-1].body.decode()
    if expected.get("error") == "must":
        assert error is not None
        assert expected.get("error_has", "") in str(error)
    elif answer is None:
        assert expected.get("error") == "may", error
    elif "answer" in expected:
        assert answer.strip() == expected["answer"]
    else:
        assert expected["answer_has"] in answer
