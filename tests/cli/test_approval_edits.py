"""Editing the arguments of a pending call, and answering an external call."""

import json
import threading

import pytest
from support.server import Reply, create_chunk, create_completion, encode_event

PAY = create_completion(calls=[("pay", {"to": "Li", "amount": 5})])
PAY_TWO = create_completion(calls=[("pay", {"to": name, "amount": 5}) for name in ("Li", "Wu")])
EDITED = '{"to": "李", "amount": 3}'
CLEAR_LINE = "\x15"


def start_paused_run(cli):
    cli("ask", "Pay", "-t", "shop.py", exit_code=5)


@pytest.mark.parametrize(
    ("args", "stdin_text"), [([], f"e\n{EDITED}\n"), (["--approve", f"call_1={EDITED}"], "")]
)
def test_resume_runs_the_edited_arguments(cli, read_payments, args, stdin_text):
    server = cli.start_server(PAY, create_completion("Paid."))
    start_paused_run(cli)
    assert cli("resume", *args, input=stdin_text).stdout == "Paid.\n"
    assert read_payments() == ["李 3"]
    (sent_call,) = server.requests[-1].json["messages"][-2]["tool_calls"]
    assert json.loads(sent_call["function"]["arguments"]) == json.loads(EDITED)
    assert 'revised  pay(to="李", amount=3)  by approver' in cli("show").stdout


@pytest.mark.parametrize("text", ['{"to": "Li", "amount": "many"}', '{"to": "Li", "amo', "[3]", ""])
def test_invalid_piped_edit_runs_nothing_and_keeps_the_calls_pending(cli, read_payments, text):
    cli.start_server(PAY_TWO, create_completion("Paid."))
    start_paused_run(cli)
    cli("resume", input=f"e\n{text}\ny\n", exit_code=2)
    assert read_payments() == []
    cli("resume", input=f"e\n{EDITED}\ny\n")
    assert read_payments() == ["李 3", "Wu 5"]


def test_options_combine_an_edit_and_a_plain_approval(cli, read_payments):
    cli.start_server(PAY_TWO, create_completion("Paid."))
    start_paused_run(cli)
    cli("resume", "--approve", "call_1=", exit_code=2)
    cli("resume", "--approve", "call_1", "--approve", f"call_2={EDITED}")
    assert read_payments() == ["Li 5", "李 3"]
    assert cli("show").stdout.count("revised") == 1


@pytest.mark.parametrize("args", [[], ["--no-journal"]])
def test_chat_can_resume_a_call_that_an_invalid_edit_left_pending(cli, read_payments, args):
    cli.start_server(PAY, create_completion("Paid."))
    stdin_text = 'Pay\ne\n{"amount": 1}\n/resume\ny\n'
    completed = cli("chat", "-t", "shop.py", *args, input=stdin_text, exit_code=2)
    assert "type /resume" in completed.stderr
    assert (completed.stdout, read_payments()) == ("Paid.\n", ["Li 5"])


def test_piped_chat_runs_the_edited_arguments(cli, read_payments):
    cli.start_server(PAY, create_completion("Paid."))
    assert cli("chat", "-t", "shop.py", input=f"Pay\ne\n{EDITED}\n").stdout == "Paid.\n"
    assert read_payments() == ["李 3"]


@pytest.mark.parametrize("command", ["chat", "resume"])
def test_terminal_prefills_the_arguments_and_prompts_again_after_an_invalid_edit(
    cli, read_payments, command
):
    cli.start_server(PAY, create_completion("Paid."))
    if command == "resume":
        start_paused_run(cli)
    terminal = cli.open_terminal(command, "-t", "shop.py")
    if command == "chat":
        terminal.send_keys("Pay\r", after=">")
    terminal.send_keys("e\r", after="Run it?")
    terminal.send_keys('\x7f\x7f"x"}\r', after='Arguments: {"to": "Li", "amount": 5}')
    terminal.wait_for_text("ferrule: ")
    assert read_payments() == []
    terminal.send_keys("e\r", after="Run it?")
    terminal.send_keys(f"{CLEAR_LINE}{EDITED}\r", after='"amount": "x"}')
    terminal.wait_for_text("Paid.")
    assert read_payments() == ["李 3"]


def test_edit_preserves_the_digits_of_a_decimal(cli):
    cli.write_file(
        "shop.py",
        """
        from decimal import Decimal
        from ferrule import tool

        @tool(approval=True)
        def pay(to: str, amount: Decimal) -> str:
            return f"sent {amount} to {to}"
        """,
    )
    arguments = '{"amount": 99999999999999.99, "to": "Li"}'
    cli.start_server(create_completion(calls=[("pay", arguments)]), create_completion("Paid."))
    start_paused_run(cli)
    terminal = cli.open_terminal("resume")
    terminal.wait_for_text("99999999999999.99")
    terminal.send_keys("e\r", after="Run it?")
    terminal.send_keys('\x7f\x7f\x7f\x7fWu"}\r', after='"Li"}')
    terminal.wait_for_text("sent 99999999999999.99 to Wu")


@pytest.mark.parametrize("literal", ["99999999999999.99", "10.50"])
@pytest.mark.parametrize("source", ["option", "prompt", "chat"])
def test_edited_number_keeps_its_digits_only_for_a_decimal(cli, source, literal):
    cli.write_file(
        "shop.py",
        """
        from decimal import Decimal
        from ferrule import tool

        @tool(approval=True)
        def pay(amount: Decimal, details: dict) -> str:
            return f"sent {amount} at {details['rate']!r}"
        """,
    )
    arguments = {"amount": 1, "details": {}}
    server = cli.start_server(
        create_completion(calls=[("pay", arguments)]), create_completion("Paid.")
    )
    edit = f'{{"amount": {literal}, "details": {{"rate": 0.50}}}}'
    if source == "chat":
        cli("chat", "-t", "shop.py", input=f"Pay\ne\n{edit}\n")
    else:
        start_paused_run(cli)
        options = ["--approve", f"call_1={edit}"] if source == "option" else []
        cli("resume", *options, input=f"e\n{edit}\n")
    result_text = server.requests[-1].json["messages"][-1]["content"]
    assert result_text.splitlines()[0] == f"sent {literal} at 0.5"


def test_resume_streams_the_answer_to_a_terminal_once(cli, read_payments):
    first_chunk_shown = threading.Event()

    def generate_chunks():
        yield encode_event(create_chunk({"content": "First block.\n\nSecond"}))
        first_chunk_shown.wait(60)
        yield encode_event(create_chunk({"content": " block."}, "stop"))

    cli.start_server(PAY, Reply(chunks=generate_chunks()))
    start_paused_run(cli)
    terminal = cli.open_terminal("resume", "--approve", "call_1")
    terminal.wait_for_text("Second")
    first_chunk_shown.set()
    terminal.wait_for_text("since resuming")
    assert terminal.process.wait(30) == 0
    assert "First block" not in terminal.read_remaining_text()


def test_resume_of_a_finished_run_prints_its_answer_to_a_terminal(cli):
    cli.start_server(create_completion("Stored answer."))
    run_id = json.loads(cli("ask", "hi", "--json").stdout)["run_id"]
    terminal = cli.open_terminal("resume", run_id)
    assert "Stored answer." in terminal.read_remaining_text()


@pytest.mark.parametrize(
    ("args", "stdin_text", "expected_text"),
    [
        ([], "y\n成都\n", "成都"),
        (["--result", "call_1=成都"], "", "成都"),
        ([], "private\n", "Reason: private"),
    ],
)
def test_external_call_takes_a_result_or_a_denial(cli, args, stdin_text, expected_text):
    server = cli.start_server(
        create_completion(calls=[("get_city", {})]), create_completion("Fine.")
    )
    cli.write_file(
        "shop.py",
        """
        from ferrule import Tool
        get_city = Tool.from_schema({"name": "get_city", "parameters": {"type": "object"}})
        """,
    )
    start_paused_run(cli)
    cli("resume", *args, input=stdin_text)
    assert server.requests[-1].json["messages"][-1]["content"].endswith(expected_text)
