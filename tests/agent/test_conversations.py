import threading

import pytest

from ferrule import Agent, ContentFilterError, ModelError, Paused, RunBusyError, ToolCall, tool
from ferrule.journal.memory import MemoryJournal
from ferrule.testing import ScriptedModel, call


@pytest.fixture
def refunds():
    return []


@pytest.fixture(params=["memory", "sqlite"])
def create_agent(request, tmp_path, refunds):
    journal = MemoryJournal() if request.param == "memory" else tmp_path / "runs.db"

    @tool(approval=True)
    def refund(order: str, amount: float = 500):
        refunds.append(order)
        return f"refunded {order}"

    notify = tool(lambda: refunds.append("notice"), name="notify")
    get_news = tool(lambda: "FLAGGED", name="get_news")

    def create_agent(*replies, tools=(), **options):
        model = ScriptedModel(*replies)
        return Agent(model, [refund, notify, get_news, *tools], journal=journal, **options)

    return create_agent


def get_pause(agent, question):
    with pytest.raises(Paused) as pause:
        agent.run(question, conversation="c")
    return pause.value


def get_contents(agent, index=-1):
    return [message.content for message in agent.model.requests[index].messages]


def test_a_second_turn_is_refused_while_one_is_in_progress(create_agent):
    started, release = threading.Event(), threading.Event()
    wait = tool(lambda: [started.set(), release.wait(20)], name="wait")
    paused = get_pause(create_agent(call("refund", order="A")), "Refund A")
    first = create_agent(call("wait"), "Done.", tools=[wait])
    thread = threading.Thread(target=lambda: first.run("Wait", conversation="c"))
    thread.start()
    started.wait(20)

    with pytest.raises(RunBusyError):
        create_agent().run("Hello", conversation="c")
    with pytest.raises(RunBusyError):
        create_agent().resume(paused.run_id, approve=[paused.calls[0].id])
    assert create_agent("Hi.").run("Hello", conversation="other").output == "Hi."
    release.set()
    thread.join()
    assert create_agent("Hi.").run("Hello", conversation="c").output == "Hi."


def test_a_new_message_leaves_calls_pending_and_creates_no_second_approval(create_agent, refunds):
    pause = get_pause(create_agent([call("refund", order="A"), call("notify")]), "Refund A")
    repeats = [call("refund", order="A", amount="500"), call("notify")]
    second = create_agent(repeats, "It is waiting.")

    second.run("Why is it not refunded?", conversation="c")

    told = [m.content for m in second.model.requests[1].messages if m.role == "tool"]
    assert ["pending" in text for text in told] == [True] * 4
    assert second.journal.list_pending_calls() == list(pause.calls)
    assert refunds == []
    create_agent("Refunded.").resume(pause.run_id, approve=[pause.calls[0].id])
    assert refunds == ["A", "notice"]


def test_a_duplicate_behind_another_approval_does_not_run_later(create_agent, refunds):
    first = get_pause(create_agent([call("refund", order="A"), call("notify")]), "Refund A")
    calls = [call("refund", order="B"), call("refund", order="A"), call("notify")]
    second = get_pause(create_agent(calls), "Refund B and A")

    for pause in (first, second):
        create_agent("Done.").resume(pause.run_id, approve=[each.id for each in pause.calls])

    assert refunds == ["A", "notice", "B"]


@pytest.mark.parametrize(("decision", "outcome"), [("approve", "refunded A"), ("deny", "denied")])
def test_a_late_decision_enters_the_conversation_when_it_happens(create_agent, decision, outcome):
    pause = get_pause(create_agent(call("refund", order="A")), "Refund A")
    create_agent("Still waiting.").run("Any news?", conversation="c")
    resumed, last = create_agent("Decided."), create_agent("Bye.")

    result = resumed.resume(pause.run_id, **{decision: [pause.calls[0].id]})
    final = last.run("Thanks", conversation="c")

    contents = get_contents(last)
    assert "waiting for approval" in contents[2]
    assert contents[3:5] == ["Any news?", "Still waiting."]
    assert outcome in contents[-3]
    assert get_contents(resumed) == contents[:-2] == [m.content for m in result.messages[:-1]]
    assert [m.content for m in last.journal.get_messages("c")] == [
        m.content for m in final.messages
    ]
    ids = [each.id for message in final.messages for each in message.tool_calls]
    assert len(set(ids)) == len(ids) == 2


def test_a_call_reported_as_not_run_never_runs(create_agent, refunds):
    events = create_agent(call("notify")).stream("Notify", conversation="c", run_id="r")
    next(events)
    events.close()
    second = create_agent(call("notify"), "Sent.")
    second.run("Try again", conversation="c")

    create_agent("It is already sent.").resume("r")

    assert "was not run" in get_contents(second)[2]
    assert refunds == ["notice"]


def test_a_resumed_run_sees_the_turns_that_followed_its_failure(create_agent):
    with pytest.raises(ModelError):
        create_agent(ModelError("down")).run("First", conversation="c", run_id="r")
    create_agent("Two.").run("Second", conversation="c")
    resumed = create_agent("One.")

    resumed.resume("r")

    assert get_contents(resumed) == ["Second", "Two.", "First"]


@pytest.mark.parametrize("max_steps", [1, 20], ids=["a later turn sends it", "its turn sends it"])
def test_a_result_that_moderation_rejects_fails_one_turn(create_agent, max_steps):
    def respond(request):
        if "FLAGGED" in repr(request.messages):
            raise ContentFilterError("inappropriate content")
        return call("get_news") if request.messages[-1].content == "News" else "Hello."

    agent, errors = create_agent(*[respond] * 9, max_steps=max_steps), []
    for question in ("News", "Hi", "Hi", "Hi"):
        try:
            agent.run(question, conversation="c")
        except Exception as error:
            errors.append(type(error))

    assert errors.count(ContentFilterError) == 1
    assert "get_news ran, but" in get_contents(agent)[2]


def test_old_turns_are_not_loaded_but_still_count(create_agent, refunds, monkeypatch):
    read_secret = tool(lambda: "the code is 4711", name="read_code")
    first = create_agent(call("read_code"), "Noted.", tools=[read_secret])
    first.run([("system", "Speak French."), "Read it"], conversation="c")
    pause = get_pause(create_agent(call("refund", order="A")), "Refund A")
    replies = ["An answer. " * 20] * 80
    calls = [call("refund", order="A"), ToolCall("read_result", {"search": "4711"})]
    agent = create_agent(*replies, calls, "Done.", context_window=1500, tool_search=False)
    for _ in replies:
        agent.run("A question", conversation="c")
    limits, load_recent_runs = [], agent.journal.load_recent_runs
    monkeypatch.setattr(
        agent.journal,
        "load_recent_runs",
        lambda id, limit: limits.append(limit) or load_recent_runs(id, limit),
    )

    result = agent.run("Refund A", conversation="c")

    assert max(limits[:-1]) < 50 and limits[-1] is None  # Only read_result loads everything.
    assert get_contents(agent)[0] == "Speak French."
    assert "the code is 4711" in result.calls[0].text
    assert agent.journal.list_pending_calls() == list(pause.calls)
    assert len(result.messages) == 5 + 3 + 2 * 80 + 5
