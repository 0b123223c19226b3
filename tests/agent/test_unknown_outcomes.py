"""A timeout or a lost connection inside a tool with effects is never reported as a failure."""

import asyncio
import imaplib
import socket
import sqlite3
import ssl
import threading
import urllib.request
from contextlib import contextmanager

import aiohttp
import httpx
import psycopg
import pytest
import requests
from langchain_core.tools import StructuredTool, ToolException

from ferrule import Agent, Context, Paused, ToolError, tool
from ferrule.testing import ScriptedModel, call


async def post_with_aiohttp(url, timeout):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
        await session.post(url)


CLIENTS = {
    "urllib": lambda url, timeout: urllib.request.urlopen(url, b"", timeout),
    "requests": lambda url, timeout: requests.post(url, timeout=timeout),
    "httpx": lambda url, timeout: httpx.post(url, timeout=timeout),
    "aiohttp": lambda url, timeout: asyncio.run(post_with_aiohttp(url, timeout)),
}


@contextmanager
def serve_fault(fault):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if fault != "refused":
            listener.listen()

        def drop_connection():
            with listener.accept()[0] as connection:
                connection.recv(65536)

        if fault == "dropped":
            threading.Thread(target=drop_connection, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/pay"


def call_once(function, **options):
    agent = Agent(ScriptedModel(call("pay"), "Done."), [tool(function, name="pay", **options)])
    return agent.run("Pay").calls[0]


def create_flaky_tool(attempts, **options):
    def pay(context: Context, invoice: int = 1):
        attempts.append((invoice, context.idempotency_key))
        if len(attempts) == 1:
            raise TimeoutError("timed out")
        return "paid"

    return tool(pay, **options)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", ["silent", "dropped", "refused"])
@pytest.mark.parametrize("wrapper", [None, RuntimeError, ToolError])
def test_only_a_refused_connection_is_a_plain_failure(client, fault, wrapper, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    def pay():
        try:
            with serve_fault(fault) as url:
                CLIENTS[client](url, 0.3 if fault == "silent" else 20)
        except Exception:
            if wrapper:
                raise wrapper("the payment service did not answer") from None
            raise

    result = call_once(pay)

    assert result.is_error
    assert (
        result.unknown_outcome == ("may have taken effect" in result.text) == (fault != "refused")
    )


def test_a_lost_database_connection_is_unknown_and_a_rejected_statement_is_not(postgres_url):
    def execute(statement):
        with psycopg.connect(postgres_url) as connection:
            connection.execute(statement)

    def connect_to_closed_port():
        with serve_fault("refused") as url:
            psycopg.connect(url.replace("http", "postgresql"))

    assert call_once(
        lambda: execute("SELECT pg_terminate_backend(pg_backend_pid())")
    ).unknown_outcome
    assert not call_once(lambda: execute("SELECT closed FROM lost")).unknown_outcome
    assert not call_once(connect_to_closed_port).unknown_outcome
    assert not call_once(
        lambda: sqlite3.connect("").execute("SELECT * FROM timeouts")
    ).unknown_outcome


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("timeout must be positive"), False),
        (httpx.ConnectTimeout(""), False),
        (ConnectionResetError(), True),
        (ExceptionGroup("tasks", [ValueError(), TimeoutError()]), True),
    ],
)
def test_exceptions_are_classified_by_type(error, expected):
    def pay():
        raise error

    assert call_once(pay).unknown_outcome == expected
    assert not call_once(pay, read_only=True).unknown_outcome


def test_a_timeout_followed_by_a_refused_retry_is_still_unknown():
    def pay():
        try:
            raise TimeoutError
        except TimeoutError:
            raise ConnectionRefusedError from None

    assert call_once(pay).unknown_outcome


def test_calling_the_tool_again_pauses_and_an_approved_repeat_keeps_the_key(run):
    attempts = []
    model = ScriptedModel(call("pay"), call("pay", invoice="1"), call("pay"), "Paid.")
    agent = Agent(model, [create_flaky_tool(attempts)], on_approval=lambda call: True)

    with pytest.raises(Paused) as pause:
        run(agent, "Pay", run_id="r")
    assert ([each.reason for each in pause.value.calls], len(attempts)) == (["unknown_outcome"], 1)
    agent.resume("r", approve=[pause.value.calls[0].id])

    assert attempts[0] == attempts[1] != attempts[2]


def test_a_later_turn_pauses_too_and_a_denial_does_not_settle_the_outcome(journal_target):
    attempts = []
    model = ScriptedModel(call("pay"), "Unsure.", "Hello.", call("pay"), "Denied.", call("pay"))
    agent = Agent(model, [create_flaky_tool(attempts)], journal=journal_target)
    agent.run("Pay", conversation="c")
    agent.run("Hello", conversation="c")

    with pytest.raises(Paused) as pause:
        agent.run("Pay again", conversation="c")
    agent.resume(pause.value.run_id, deny=[pause.value.calls[0].id])
    with pytest.raises(Paused):
        agent.run("Pay again", conversation="c")

    assert len(attempts) == 1


def test_approving_another_call_narrows_the_pause_to_the_same_arguments():
    attempts = []
    replies = [call("pay", invoice=invoice) for invoice in (1, 2, 3, 1)]
    agent = Agent(ScriptedModel(*replies), [create_flaky_tool(attempts)])
    with pytest.raises(Paused) as first:
        agent.run("Pay", run_id="r")

    with pytest.raises(Paused) as second:
        agent.resume("r", approve=[first.value.calls[0].id])

    assert [invoice for invoice, _ in attempts] == [1, 2, 3]
    assert second.value.calls[0].args == {"invoice": 1}


def test_an_idempotent_tool_is_repeated_under_the_same_key():
    attempts = []
    model = ScriptedModel(call("pay"), call("pay"), call("pay"), "Paid.")

    Agent(model, [create_flaky_tool(attempts, idempotent=True)]).run("Pay")

    assert attempts[0] == attempts[1] != attempts[2]


def test_a_sub_agents_unknown_outcome_pauses_the_parents_repeat():
    attempts = []
    pay = create_flaky_tool(attempts)
    clerk = Agent(
        ScriptedModel(call("pay"), "It failed."), [pay], name="clerk", description="Pays."
    )

    with pytest.raises(Paused):
        Agent(ScriptedModel(call("clerk", task="Pay"), call("pay")), [clerk, pay]).run("Pay")

    assert len(attempts) == 1


def test_a_failed_repeat_of_an_interrupted_call_is_still_unknown():
    errors = [KeyboardInterrupt(), ValueError("declined")]

    def pay():
        raise errors.pop(0)

    agent = Agent(ScriptedModel(call("pay"), "Unsure."), [pay])
    with pytest.raises(KeyboardInterrupt):
        agent.run("Pay", run_id="r")
    with pytest.raises(Paused) as pause:
        agent.resume("r")

    assert agent.resume("r", approve=[pause.value.calls[0].id]).calls[0].unknown_outcome


def test_an_approval_from_before_the_unknown_outcome_does_not_cover_it():
    attempts = []
    model = ScriptedModel(call("pay", invoice=500), call("pay"), "Unsure.", "Paid.")
    agent = Agent(model, [create_flaky_tool(attempts, approval=lambda invoice: invoice > 100)])
    with pytest.raises(Paused) as first:
        agent.run("Pay 500", conversation="c", run_id="r")
    agent.run("Pay 1", conversation="c")

    for _ in range(2):
        with pytest.raises(Paused) as second:
            agent.resume("r", approve=[first.value.calls[0].id])

    assert (second.value.calls[0].reason, len(attempts)) == ("unknown_outcome", 1)
    assert agent.resume("r", approve=[second.value.calls[0].id]).output == "Paid."


def test_an_unknown_outcome_in_a_history_pauses_until_it_is_settled():
    attempts = []
    model = ScriptedModel(call("pay"), "Unsure.", *[call("pay"), "Paid."] * 2)
    agent = Agent(model, [create_flaky_tool(attempts)])
    history = agent.run("Pay").messages
    with pytest.raises(Paused) as pause:
        agent.run("Again", history=history)

    history = agent.resume(pause.value.run_id, approve=[pause.value.calls[0].id]).messages

    assert agent.run("Once more", history=history).output == "Paid."


def test_a_tool_that_cancels_its_own_request_has_an_unknown_outcome():
    async def pay():
        request = asyncio.create_task(asyncio.Event().wait())
        request.cancel()
        await request

    assert call_once(pay).unknown_outcome


@pytest.mark.parametrize(("cause", "expected"), [(TimeoutError(), True), (ValueError(), False)])
def test_a_langchain_error_handler_does_not_hide_a_timeout(cause, expected):
    def pay():
        """Pay."""
        raise ToolException("payment failed") from cause

    result = call_once(StructuredTool.from_function(pay, handle_tool_error=True))

    assert (result.unknown_outcome, "payment failed" in result.text) == (expected, True)


def test_a_repeat_that_is_edited_into_another_call_settles_nothing():
    attempts = []
    agent = Agent(ScriptedModel(*[call("pay")] * 3), [create_flaky_tool(attempts)])
    with pytest.raises(Paused) as pause:
        agent.run("Pay", run_id="r")

    with pytest.raises(Paused):
        agent.resume("r", approve={pause.value.calls[0].id: {"invoice": 2}})

    assert [invoice for invoice, _ in attempts] == [1, 2]


@pytest.mark.parametrize(
    ("error", "is_unknown"),
    [
        (EOFError(), True),
        (imaplib.IMAP4.abort("socket error: EOF"), True),
        (ssl.SSLError("The read operation timed out"), True),
        (OSError("Connection reset by peer"), True),
        (OSError("No space left on device"), False),
        (ssl.SSLCertVerificationError("certificate verify failed"), False),
    ],
)
def test_other_connection_errors_of_the_standard_library(error, is_unknown):
    def pay():
        raise error

    assert call_once(pay).unknown_outcome == is_unknown


def test_the_unknown_outcome_of_an_agent_that_a_tool_runs_is_the_tools_too():
    inner = Agent(ScriptedModel(call("pay"), call("pay")), [create_flaky_tool([])])

    assert call_once(lambda: inner.run("Pay")).unknown_outcome
