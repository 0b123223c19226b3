import copy
import json
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from support.markup import FAMILIES, TURNS
from support.server import Reply, Server

from ferrule import Agent, Model, Paused, tool
from ferrule.dialects import get_dialect, parse_json_response, parse_streamed_call
from ferrule.providers.backend import ModelRequest, RawResponse, RawToolCall
from ferrule.testing import ScriptedModel
from ferrule.tools import Toolset

AMOUNT = "99999999999999.99"


@dataclass
class Fee:
    amount: Decimal
    rate: float


@tool
def pay(amount: Decimal, rate: float = 0.0, fees: list[Fee] | None = None):
    """Pay an amount."""
    return amount, rate, fees


TOOLS = Toolset([pay])


def parse_arguments(response, dialect="native"):
    parsed = get_dialect(dialect).parse_response(response, ModelRequest([], TOOLS.tools), TOOLS)
    (call,) = parsed.calls
    return call.args


def call_after_round_trip(args):
    return pay.call(pay.validate(json.loads(json.dumps(copy.deepcopy(args)))))


@pytest.mark.parametrize("family", [*FAMILIES, *TURNS])
def test_digits_survive_every_format(family):
    args = {"amount": 1.25, "rate": 2.25, "fees": [{"amount": 3.25, "rate": 2.25}]}
    text = (FAMILIES | TURNS)[family]("pay", args)
    text = text.replace("1.25", AMOUNT).replace("2.25", "0.10").replace("3.25", "10.50")
    args = parse_arguments(RawResponse(text), family if family in TURNS else "native")
    expected = Decimal(AMOUNT), 0.1, [Fee(Decimal("10.50"), 0.1)]
    assert repr(call_after_round_trip(args)) == repr(expected)


@settings(max_examples=60)
@given(st.from_regex(r"-?[1-9][0-9]{0,24}(\.[0-9]{1,24})?(e-?[0-9]{1,2})?", fullmatch=True))
def test_digits_survive_every_form_of_native_arguments(literal):
    text = f'{{"amount": {literal}}}'
    for arguments in (
        text,
        Raw(text.encode()),
        json.loads(text, parse_float=Decimal),
        json.dumps(text),
        f"{{amount: {literal},}}",
        f'{{"arguments": {text}}}',
        json.dumps({"arguments": text}),
    ):
        args = parse_arguments(RawResponse(calls=[RawToolCall("pay", arguments)]))
        assert call_after_round_trip(args)[0].as_tuple() == Decimal(literal).as_tuple()
        early_call = parse_streamed_call(RawToolCall("pay", arguments), TOOLS)
        assert early_call is None or early_call.args == args


def test_digits_survive_a_parallel_wrapper():
    uses = f'{{"tool_uses": [{{"recipient_name": "pay", "parameters": {{"amount": {AMOUNT}}}}}]}}'
    response = RawResponse(calls=[RawToolCall("multi_tool_use.parallel", uses)])
    assert parse_arguments(response) == {"amount": AMOUNT}


@pytest.mark.parametrize(
    "text",
    [
        f"Action: pay\nAction Input: {AMOUNT}",
        f"Action: pay\nAction Input: amount={AMOUNT}",
        f"Action: pay({AMOUNT})",
        f'{{"action": "pay", "input": {AMOUNT}}}',
    ],
)
def test_digits_survive_a_bare_input(text):
    assert parse_arguments(RawResponse(text), "react") == {"amount": AMOUNT}


def test_only_a_number_that_a_float_would_alter_becomes_a_string():
    arguments = '{"amount": 19.99, "rate": 0.10, "fees": [{"amount": 0.00000010, "rate": 1e3}]}'
    args = parse_arguments(RawResponse(calls=[RawToolCall("pay", arguments)]))
    expected = {"amount": 19.99, "rate": 0.1, "fees": [{"amount": "0.00000010", "rate": 1000.0}]}
    assert repr(args) == repr(expected)


def test_a_json_response_is_plain_data():
    text = f'Here: {{"amount": {AMOUNT}, "rate": 0.10}}'
    assert parse_json_response(text, pay) == {"amount": AMOUNT, "rate": 0.1}
    assert parse_json_response(text) == {"amount": float(AMOUNT), "rate": 0.1}


@pytest.mark.parametrize("template", ["{}", '{{"action": "final", "input": {}}}'])
def test_digits_survive_structured_output_in_text(template):
    model = ScriptedModel(template.format(f'{{"amount": {AMOUNT}, "rate": 0.10}}'))
    result = Agent(model, output_type=Fee, dialect="json").run("What is the fee?")
    assert result.output == Fee(Decimal(AMOUNT), 0.1)


RESUME_PROGRAM = '''
import sys
from decimal import Decimal
from ferrule import Agent, Model, tool

@tool(approval=True)
def transfer(amount: Decimal):
    """Transfer an amount."""
    print(repr(amount))

url, journal, run_id, call_id = sys.argv[1:]
agent = Agent(Model("openai:test", base_url=url), [transfer], journal=journal)
agent.resume(run_id, approve=[call_id])
'''


@pytest.mark.parametrize("arguments", [f'{{"amount": {AMOUNT}}}', f'"{{\\"amount\\": {AMOUNT}}}"'])
def test_digits_survive_a_resume_in_another_process_and_reach_the_history(arguments, tmp_path):
    @tool(approval=True)
    def transfer(amount: Decimal):
        """Transfer an amount."""

    def respond(request):
        message = '{"content": "Done."}'
        if len(request.json["messages"]) == 1:
            function = f'{{"name": "transfer", "arguments": {arguments}}}'
            message = f'{{"tool_calls": [{{"id": "c1", "function": {function}}}]}}'
        return Reply(f'{{"choices": [{{"message": {message}, "finish_reason": "stop"}}]}}')

    journal = str(tmp_path / "runs.db")
    with Server(respond) as server:
        agent = Agent(Model("openai:test", base_url=server.url), [transfer], journal=journal)
        with pytest.raises(Paused) as paused:
            agent.run("Transfer it.")
        argv = [server.url, journal, paused.value.run_id, "c1"]
        output = subprocess.check_output([sys.executable, "-c", RESUME_PROGRAM, *argv], text=True)
    assert output.strip() == repr(Decimal(AMOUNT))
    assert AMOUNT in server.requests[-1].body.decode()
