import json
from pathlib import Path

import pytest
from support.faults import FaultResponder, create_recording_tools
from support.server import Server

from ferrule import Agent, FerruleError, Model


def load_cases(file):
    lines = (Path(__file__).parent / file).read_text(encoding="utf-8").splitlines()
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines)]


@pytest.fixture(autouse=True)
def disable_backoff(case, monkeypatch):
    """Retry immediately, unless the server specifies a delay."""

    async def skip_sleep(self, seconds):
        pass

    if "Retry-After" not in json.dumps(case):
        for executor in "blocking.BlockingExecutor", "aio.AsyncExecutor":
            monkeypatch.setattr(f"ferrule.runtime.executors.{executor}.sleep", skip_sleep)


def serialize_calls(calls):
    return sorted(json.dumps([call["name"], call["args"]], sort_keys=True) for call in calls)


@pytest.mark.parametrize("read_only", [False, True], ids=["effects", "read_only"])
@pytest.mark.parametrize("case", load_cases("cases.jsonl"))
def test_fault_case(case, read_only, run):
    check_case(case, run, read_only)


@pytest.mark.parametrize("case", load_cases("more_cases.jsonl"))
def test_fault_in_another_form(case, run):
    check_case(case, run, read_only=False)


def check_case(case, run, read_only):
    expected, executed_calls = case["expect"], []
    with Server(FaultResponder(case)) as server:
        model = Model(f"openai:{case.get('model', 'test-model')}", base_url=server.url)
        agent = Agent(
            model,
            create_recording_tools(executed_calls, read_only=read_only),
            dialect=case["dialect"],
        )
        try:
            output, error = run(agent, case["question"]).output, None
        except FerruleError as raised:
            output, error = None, raised

    assert serialize_calls(
        c for c in executed_calls if c not in expected.get("may", ())
    ) == serialize_calls(expected["calls"])
    assert len(server.requests) <= expected["max_requests"]
    for call in expected["calls"]:
        assert call.get("returns", "offline") in server.requests[-1].body.decode()
    if "answer" in expected:
        assert output == expected["answer"], error
    elif "answer_has" in expected:
        assert expected["answer_has"] in output, error
    else:
        assert error is not None
        assert expected.get("error_has", "") in str(error)
