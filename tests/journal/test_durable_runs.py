"""Agents on a journal. Tests that take `any_journal` also run on the default, in memory."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from support.postgres import execute_sql
from support.server import Reply, Server, create_completion

from ferrule import (
    Agent,
    AuthenticationError,
    Context,
    Image,
    JournalError,
    Message,
    Model,
    Paused,
    RunBusyError,
    ToolsChangedError,
    UsageError,
    tool,
)
from ferrule.journal import rows
from ferrule.testing import ScriptedModel, call

FILL_THE_DISK = """
import resource, signal, sys
from ferrule import Agent, JournalError
from ferrule.testing import ScriptedModel, call

def pay():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    return "receipt 17"

try:
    Agent(ScriptedModel(call("pay")), [pay], journal=sys.argv[1]).run("Pay", run_id="r")
except JournalError as error:
    print(error, error.messages[-1].content)
"""
BACK_UP_PAY_AND_CRASH = """
import os, shutil, subprocess, sys
from ferrule import Agent
from ferrule.testing import ScriptedModel, call

def back_up():
    shutil.copytree("data", "backup")
    command = [sys.executable, "-m", "ferrule", "runs", "--journal", "data/runs.db"]
    subprocess.run(command, check=True)

def pay():
    return "paid before the crash"

model = ScriptedModel(call("back_up"), call("pay"), lambda request: os._exit(9))
Agent(model, [back_up, pay], journal="data/runs.db").run("Pay", run_id="r")
"""


@tool(approval=True)
def pay(amount: int = 5):
    return "paid"


@tool
def echo(text: str):
    return text


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_journal(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return tmp_path / "runs.db" if request.param == "sqlite" else None


def run_until_paused(agent, question, **options):
    """Return the keyword arguments of the `resume` call that approves the first pending call."""
    with pytest.raises(Paused) as pause:
        agent.run(question, **options)
    return {"run_id": pause.value.run_id, "approve": [pause.value.calls[0].id]}


def test_a_finished_run_returns_its_result_without_a_request(journal_target, run):
    values = ["text", None, "", 0, {"day": date(2027, 1, 2)}, Image(b"\x89PNG")]
    get_value = tool(lambda index: values[index], name="get_value")
    model = ScriptedModel([call("get_value", index=index) for index in range(6)], "好了")
    first = run(Agent(model, [get_value], journal=journal_target), "问", run_id="r")

    agent = Agent(ScriptedModel(), [get_value], journal=journal_target)

    for again in (agent.resume("r"), run(agent, "问", run_id="r")):
        assert (again.output, again.messages, again.usage) == ("好了", first.messages, first.usage)
        assert [c.result for c in again.calls[:5]] == ["text", None, "", 0, {"day": "2027-01-02"}]


def test_a_run_id_with_different_input_is_refused(any_journal):
    agent = Agent(ScriptedModel("One."), journal=any_journal)
    agent.run("First", run_id="r")

    with pytest.raises(UsageError, match="input"):
        agent.run("Second", run_id="r")
    with pytest.raises(UsageError, match="'other'"):
        agent.resume("other")


def test_a_conversation_continues_from_its_stored_messages(any_journal, run):
    model = ScriptedModel(call("echo", text="a"), "One.", "Elsewhere.", "Two.")
    agent = Agent(model, [echo], journal=any_journal)

    first = run(agent, "First", conversation="c")
    run(agent, "Other", conversation="d")
    second = run(agent, "Second", conversation="c")

    assert [m.content for m in model.requests[-1].messages] == ["First", "", "a", "One.", "Second"]
    assert second.messages[:4] == first.messages
    assert agent.resume(first.run_id).messages == first.messages
    assert agent.journal.get_messages("c") == second.messages


def test_pending_calls_are_listed_approved_and_deleted(any_journal):
    agent = Agent(ScriptedModel(call("pay", amount=7), "Paid."), [pay], journal=any_journal)
    run_until_paused(agent, "Pay.", conversation="c")

    (pending,) = agent.journal.list_pending_calls()
    assert pending.args == {"amount": 7}
    assert agent.resume(pending.run_id, approve=[pending.id]).output == "Paid."
    assert agent.journal.list_pending_calls() == []
    agent.journal.delete_conversation("c")
    assert agent.journal.get_messages("c") == agent.journal.list_runs() == []


def test_the_next_turn_is_told_of_an_interrupted_effect(any_journal):
    def transfer():
        raise KeyboardInterrupt

    model = ScriptedModel(call("transfer"), "I will check.")
    agent = Agent(model, [transfer], journal=any_journal)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Pay", conversation="c")

    agent.run("Did it work?", conversation="c")

    assert "may have taken effect" in model.requests[1].messages[2].content


def test_a_run_and_its_conversation_have_one_driver(any_journal):
    has_started, may_return = threading.Event(), threading.Event()

    def wait():
        has_started.set()
        may_return.wait(60)

    agent = Agent(ScriptedModel(call("wait"), "Done."), [wait], journal=any_journal)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(agent.run, "Go", run_id="r", conversation="c")
        assert has_started.wait(60)
        with pytest.raises(RunBusyError):
            agent.resume("r")
        with pytest.raises(RunBusyError):
            agent.run("Again", conversation="c")
        may_return.set()
    assert first.result().output == "Done."


def test_the_idempotency_key_survives_a_resume_and_differs_between_calls(journal):
    keys = []

    @tool(idempotent=True)
    def send(context: Context[str]):
        keys.append(context.idempotency_key)
        if context.deps == "crash":
            raise KeyboardInterrupt

    agent = Agent(ScriptedModel([call("send"), call("send")], "Sent."), [send], journal=journal)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Send", run_id="r", deps="crash")
    agent.resume("r", deps="valid")

    assert keys[0] == keys[1] != keys[2]


def test_call_ids_stay_unique_when_two_paused_turns_resume(any_journal):
    responses = [call("pay", amount=1), call("pay", amount=2), call("echo", text="a")]
    agent = Agent(model := ScriptedModel(*responses, "1.", "2."), [pay, echo], journal=any_journal)
    for approval in [run_until_paused(agent, question, conversation="c") for question in "12"]:
        agent.resume(**approval)

    messages = model.requests[-1].messages
    call_ids = [each.id for message in messages for each in message.tool_calls]
    assert len(set(call_ids)) == len(call_ids) >= 3
    assert call_ids == [message.tool_call_id for message in messages if message.role == "tool"]


def test_a_history_that_repeats_the_conversation_counts_once(any_journal):
    agent = Agent(ScriptedModel(*"abcde"), journal=any_journal)
    history = []
    for question in "1234":
        history = agent.run(question, history=history, conversation="c").messages

    messages = agent.run("5", conversation="c").messages
    assert "".join(message.content for message in messages) == "1a2b3c4d5e"


def test_a_history_with_numeric_call_ids_can_be_resumed(any_journal):
    history = [
        {"role": "assistant", "tool_calls": [{"id": 1, "name": "count", "args": {}}]},
        {"role": "tool", "tool_call_id": 1, "content": "7"},
    ]
    agent = Agent(ScriptedModel(call("pay"), "Paid."), [pay], journal=any_journal)

    result = agent.resume(**run_until_paused(agent, "Pay.", history=history))

    assert result.messages[1].content == "7"


@pytest.mark.parametrize(
    "message",
    [
        Message("human", "Hello."),
        Message("user", "Hello.", name=None),
        {"role": "assistant", "content": "Hello.", "extra": "x"},
        {"role": "assistant", "content": "Hello.", "reasoning": {"effort": 1}},
    ],
)
def test_a_run_that_could_not_be_loaded_does_not_start(journal, message):
    with pytest.raises(UsageError):
        Agent(ScriptedModel(), journal=journal).run("Pay.", history=[message])

    assert journal.list_runs() == []


def test_a_pause_is_stored_even_if_an_observer_fails(journal):
    def observe(event):
        if event.type == "ended":
            raise BrokenPipeError

    agent = Agent(ScriptedModel(call("pay")), [pay], journal=journal, on_event=observe)
    run_until_paused(agent, "Pay.")

    assert journal.list_runs()[0].status == "paused"


def test_a_changed_tool_does_not_run_and_the_run_is_kept(journal):
    approval = run_until_paused(Agent(ScriptedModel(call("pay")), [pay], journal=journal), "Pay")
    changed = tool(lambda amount=5, currency="EUR": 1 / 0, name="pay", approval=True)

    for tools in ([changed], []):
        with pytest.raises(ToolsChangedError, match="pay"):
            Agent(ScriptedModel(), tools, journal=journal).resume(**approval)

    result = Agent(ScriptedModel("Paid."), [pay], journal=journal).resume(**approval)
    assert [call.result for call in result.calls] == ["paid"]


def test_the_provider_key_is_not_stored(tmp_path):
    key = "sk-0123456789abcdefghij"

    def leak():
        raise RuntimeError(f"bad key {key}")

    refusal = Reply({"error": {"message": f"{key} is revoked"}}, 401)
    with Server(create_completion(calls=[("leak", {})]), refusal) as server:
        model = Model("openai:m", base_url=server.url, api_key=key)
        with pytest.raises(AuthenticationError):
            Agent(model, [leak], journal=tmp_path / "runs.db").run("Go")

    data = (tmp_path / "runs.db").read_bytes()
    assert b"is revoked" in data
    assert key.encode() not in data


def get_stored_size(journal_target):
    if os.path.exists(journal_target):
        return os.path.getsize(journal_target)
    query = """
        SELECT (SELECT sum(octet_length(event)) FROM ferrule_events)
            + (SELECT coalesce(sum(octet_length(messages)), 0) FROM ferrule_histories)"""
    return execute_sql(journal_target, query)[0][0]


def test_size_is_linear_in_the_steps_of_a_run(journal_target):
    model = ScriptedModel(*[call("read")] * 200, "Done.", "More.")
    read = tool(lambda: "x" * 4000, name="read")
    agent = Agent(model, [read], journal=journal_target, max_steps=999)

    agent.run("Go", conversation="c")
    agent.run("Continue", conversation="c")

    assert 200 * 4000 < get_stored_size(journal_target) < 200 * 8000


def test_size_is_linear_in_the_turns_of_a_passed_history(journal_target):
    agent = Agent(ScriptedModel(*["An answer. " * 25] * 200), journal=journal_target)
    sizes, history = {}, None
    for turn in range(1, 201):
        history = agent.run(f"Question {turn}", history=history).messages
        if turn in (50, 200):
            sizes[turn] = get_stored_size(journal_target)

    assert sizes[200] < 5 * sizes[50]


def test_a_turn_loads_a_bounded_number_of_events(journal, monkeypatch):
    decode_counts = []
    decode = rows.decode_event

    def count_and_decode(text):
        decode_counts[-1] += 1
        return decode(text)

    monkeypatch.setattr(rows, "decode_event", count_and_decode)
    model = ScriptedModel(*[call("echo", text="a" * 100), "An answer. " * 50] * 40)
    agent = Agent(model, [echo], journal=journal, context_window=2000)
    for _ in range(40):
        decode_counts.append(0)
        agent.run("Question", conversation="c")

    assert 0 < decode_counts[-1] == decode_counts[25]


def test_a_full_disk_stops_the_run_and_keeps_the_result_in_the_error(tmp_path):
    path = tmp_path / "runs.db"
    output = subprocess.check_output([sys.executable, "-B", "-c", FILL_THE_DISK, path], text=True)

    assert "disk may be full" in output
    assert "receipt 17" in output
    with pytest.raises(Paused) as pause:
        Agent(ScriptedModel(), [tool(lambda: 1, name="pay")], journal=path).resume("r")
    assert pause.value.calls[0].reason == "unknown_outcome"


def test_a_payment_after_a_backup_survives_a_crash(tmp_path):
    assert subprocess.call([sys.executable, "-c", BACK_UP_PAY_AND_CRASH], cwd=tmp_path) == 9

    result = Agent(ScriptedModel("Done."), journal=tmp_path / "data" / "runs.db").resume("r")

    assert result.calls[-1].result == "paid before the crash"


@pytest.mark.parametrize("requires_approval", [True, False])
def test_a_journal_deleted_during_a_run_allows_no_effect_or_pause(tmp_path, run, requires_approval):
    payments = []
    transfer = tool(lambda: payments.append(1), name="transfer", approval=requires_approval)

    def delete_journal_and_respond(request):
        for path in tmp_path.iterdir():
            path.unlink()
        return call("transfer")

    model = ScriptedModel(delete_journal_and_respond)
    with pytest.raises(JournalError, match="deleted"):
        run(Agent(model, [transfer], journal=tmp_path / "runs.db"), "Pay.")

    assert payments == []
