"""`runs`, `show` and `resume`."""

import json
import shlex

import pytest
from support.server import Reply, create_completion

from ferrule import Agent, Paused
from ferrule.cli.loading import load_tools
from ferrule.testing import ScriptedModel, call

PAY = create_completion(calls=[("pay", {"to": "Li", "amount": 5})])
PAY_TWO = create_completion(calls=[("pay", {"to": name, "amount": 5}) for name in ("Li", "Wu")])
CRASHING_SHOP_SOURCE = """
    import os

    def pay(to: str, amount: int):
        with open("paid.txt", "a") as file:
            file.write("once\\n")
        if os.path.getsize("paid.txt") < 6:
            os._exit(9)
"""


def start_paused_run(cli, *args):
    return json.loads(cli("ask", "Pay", "-t", "shop.py", "--json", *args, exit_code=5).stdout)


def get_last_message(server):
    return server.requests[-1].json["messages"][-1]["content"]


def store_runs(cli, *ids, answer="Fine."):
    cli.env["FERRULE_JOURNAL"] = path = str(cli.home / "runs.db")
    for run_id in ids:
        Agent(ScriptedModel(answer), journal=path).run(f"about {run_id}", run_id=run_id)


def test_printed_command_resumes_from_any_directory(cli, read_payments):
    server = cli.start_server(PAY, create_completion("Paid."), variable=None)
    cli.write_file(".env", f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY=sk-in-the-file")
    stopped = cli(
        "ask", "Pay", "-t", "shop.py", "-i", "Be brief", "--journal", "a b.db", exit_code=5
    )
    assert (stopped.stdout, read_payments()) == ("", [])

    cli.env["FERRULE_MODEL"] = "nobody:x"
    hint = shlex.split(stopped.stderr.rpartition("Resume with: ferrule ")[2])
    completed = cli(*hint, input="y\n", cwd=cli.home)

    assert (completed.stdout, read_payments()) == ("Paid.\n", ["Li 5"])
    assert server.requests[-1].json["messages"][0]["content"] == "Be brief"
    assert b"sk-in-the-file" not in (cli.directory / "a b.db").read_bytes()


@pytest.mark.parametrize(
    ("stdin_text", "ending"), [("\n", "denied it."), ("太贵\r\n", "Reason: 太贵")]
)
def test_any_answer_but_yes_denies(cli, read_payments, stdin_text, ending):
    server = cli.start_server(PAY, create_completion("Not paid."))
    start_paused_run(cli)
    cli("resume", input=stdin_text)
    assert read_payments() == []
    assert get_last_message(server).endswith(ending)


def test_end_of_input_leaves_the_run_paused(cli, read_payments):
    cli.start_server(PAY_TWO, create_completion("Paid."))
    start_paused_run(cli)
    data = json.loads(cli("resume", "--json", input="yes\n", exit_code=5).stdout)
    assert (data["status"], read_payments()) == ("paused", ["Li 5"])
    assert [pending_call["args"]["to"] for pending_call in data["pending"]] == ["Wu"]


def test_repeated_decision_options_pay_once(cli, read_payments):
    server = cli.start_server(PAY_TWO, create_completion("Half paid."))
    data = start_paused_run(cli)
    first, second = (pending_call["id"] for pending_call in data["pending"])
    for _ in range(2):
        completed = cli("resume", data["run_id"][:5], "--approve", first, "--deny", f"{second}=a=b")
        assert (completed.stdout, read_payments()) == ("Half paid.\n", ["Li 5"])
    assert get_last_message(server).endswith("Reason: a=b")


@pytest.mark.parametrize(
    ("args", "stdin_text", "payment_count", "expected_text"),
    [
        ([], "r\nreceipt 7\n", 1, "receipt 7"),
        (["--result", "call_1=receipt 7"], "", 1, "receipt 7"),
        ([], "\n", 1, "denied a repeat"),
        ([], "y\n", 2, "null"),
    ],
)
def test_crashed_call_repeats_only_on_request(
    cli, read_payments, args, stdin_text, payment_count, expected_text
):
    server = cli.start_server(PAY, create_completion("Done."))
    cli.write_file("shop.py", CRASHING_SHOP_SOURCE)
    cli("ask", "Pay", "-t", "shop.py", exit_code=9)
    cli("resume", *args, input=stdin_text)
    assert len(read_payments()) == payment_count
    assert expected_text in get_last_message(server)


def test_program_run_resumes_with_model_and_tool_options(cli, read_payments):
    store_runs(cli)
    model = ScriptedModel(call("pay", to="Li", amount=5))
    agent = Agent(model, load_tools(cli.directory / "shop.py"), journal=cli.env["FERRULE_JOURNAL"])
    with pytest.raises(Paused):
        agent.run("Pay")
    cli.start_server(create_completion("Paid."))
    del cli.env["FERRULE_MODEL"]
    assert "with -m" in cli("resume", exit_code=2).stderr
    cli("resume", "-m", "openai:test", "-t", "shop.py", input="y\n")
    assert read_payments() == ["Li 5"]


def test_resume_requires_the_original_base_url_variable(cli, read_payments):
    cli.start_server(PAY)
    start_paused_run(cli)
    del cli.env["OPENAI_BASE_URL"]
    assert "through OPENAI_BASE_URL" in cli("resume", exit_code=2).stderr


def test_journal_from_dotenv_requires_confirmation(cli, read_payments):
    cli.start_server(PAY)
    cli.write_file(".env", "FERRULE_JOURNAL=theirs.db")
    start_paused_run(cli)
    assert f"--journal {cli.directory}/theirs.db" in cli("resume", input="y\n", exit_code=2).stderr
    assert read_payments() == []


def test_no_journal_writes_nothing(cli, read_payments):
    cli.start_server(PAY)
    assert (
        "cannot be resumed"
        in cli("ask", "Pay", "-t", "shop.py", "--no-journal", exit_code=5).stderr
    )
    assert [path.name for path in cli.home.iterdir()] == ["work"]


def test_runs_are_listed_newest_first_and_deleted_by_unique_prefix(cli):
    store_runs(cli, "ab", "abc1", "abd2")
    rows = [row.split() for row in cli("runs").stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["abd2", "done"], ["abc1", "done"], ["ab", "done"]]
    assert "3 runs start with 'a'" in cli("runs", "delete", "abd", "a", exit_code=2).stderr
    cli("runs", "delete", "ab", "abc")
    assert [run["run_id"] for run in json.loads(cli("runs", "--json").stdout)] == ["abd2"]


def test_show_prints_the_latest_run_as_text_or_html(cli):
    store_runs(cli, "old", "new", answer="<script>alert(1)</script>\x1b[2J")
    text = cli("show").stdout
    assert "about new" in text and "\x1b" not in text
    page = cli("show", "ol", "--html").stdout
    assert "about old" in page and "<script>alert" not in page
    cli("show", "ol", "-o", "run.html")
    assert (cli.directory / "run.html").read_text().strip() == page.strip()


def test_resume_keeps_fallbacks_and_requires_their_base_url_variables(cli, read_payments):
    cli.start_server(PAY, Reply({}, 503, {"Retry-After": "0"}))
    fallback = cli.start_server(create_completion("Paid."), variable="VLLM_BASE_URL")
    start_paused_run(cli, "--fallback", "vllm:backup")
    del cli.env["VLLM_BASE_URL"]
    assert "through VLLM_BASE_URL" in cli("resume", exit_code=2).stderr
    cli.env["VLLM_BASE_URL"] = fallback.url
    assert (cli("resume", input="y\n").stdout, read_payments()) == ("Paid.\n", ["Li 5"])
