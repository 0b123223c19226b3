import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import Reply, Server, create_completion

from ferrule import Agent, ContextOverflowError, Message, Model, ToolCall, tool
from ferrule.completion.history import parse_history
from ferrule.runtime.context_window import ContextWindow
from ferrule.testing import ScriptedModel, call


def page(n: int):
    return f"page {n}: " + "lorem ipsum " * 150


def test_a_50_mb_result_is_kept_whole_and_can_be_read_and_searched(run, tmp_path):
    log = "x" * 25_000_000 + " 订单 A-17 failed " + "y" * 25_000_000
    model = ScriptedModel(
        ToolCall("logs", {}, "big"),
        [call("read_result", id="big", offset=25_000_000), call("read_result", search="a-17")],
        "Order A-17.",
    )

    result = run(Agent(model, [tool(lambda: log, name="logs")]), "What failed?")

    shown, read, found = (m.content for m in model.requests[2].messages if m.role == "tool")
    assert shown.startswith("x" * 40_000 + f"\n[{len(log) - 40_000} more characters")
    assert read.startswith(" 订单 A-17 failed ")
    assert '[id "big", offset 25000004]' in found
    assert result.calls[0].result == result.messages[2].content == log
    assert [len(request.tools) for request in model.requests] == [1, 2, 2]


def test_the_paging_tool_is_renamed_for_a_users_tool_of_that_name():
    mine = tool(lambda: "z" * 500, name="read_result")
    model = ScriptedModel(call("read_result"), "Done.")

    Agent(model, [mine], max_result_chars=100).run("Go")

    assert "call read_result_2" in model.requests[1].messages[-1].content


@pytest.mark.parametrize("known", [None, 8000], ids=["learned", "known"])
def test_500_steps_fit_a_window_of_8000_tokens(known):
    refused, steps = [], iter(range(500))

    def create_response(request):
        if len(request.body) > 4 * 8000:
            refused.append(request)
            return Reply({"error": {"message": "maximum context length is 8000 tokens"}}, 400)
        step = next(steps, None)
        return (
            create_completion("Read.")
            if step is None
            else create_completion(calls=[("page", {"n": step})])
        )

    with Server(create_response) as server:
        model = Model("openai:m", base_url=server.url, context_window=known)
        result = Agent(model, [page], instructions="Be brief.", max_steps=501).run("Read it all.")

    assert (result.output, len(result.calls), len(result.messages)) == ("Read.", 500, 1002)
    assert len(refused) == (0 if known else 1)
    assert any(
        "truncated the context" in event.text for event in result.events if event.type == "note"
    )
    last = server.requests[-1].json["messages"]
    assert [message["content"] for message in last[:2]] == ["Be brief.", "Read it all."]
    assert last[-1]["content"] == page(499)
    assert "Earlier calls are left out" in json.dumps(last)
    asked = [message["tool_calls"][0]["id"] for message in last[2::2]]
    assert asked == [message["tool_call_id"] for message in last[3::2]]


def test_the_oldest_result_is_shortened_first_and_can_be_read_again():
    pages = [ToolCall("page", {"n": n}, f"p{n}") for n in range(4)]
    overflow = ContextOverflowError("too long")
    model = ScriptedModel(*pages, overflow, call("read_result", id="p0", offset=5), "Done.")

    result = Agent(model, [page]).run("Go")

    shown = [m.content for m in model.requests[5].messages if m.role == "tool"]
    assert "more characters" in shown[0]
    assert shown[-1] == page(3)
    assert result.calls[-1].result.startswith("0: lorem")


def test_a_question_that_cannot_fit_is_an_error():
    with pytest.raises(ContextOverflowError, match="too long"):
        Agent(ScriptedModel(ContextOverflowError("too long")), [page]).run("Go")
    with pytest.raises(ContextOverflowError, match="context_window="):
        Agent(ScriptedModel(), context_window=1000).run("word " * 5000)


def test_a_server_that_counts_more_tokens_tightens_the_budget():
    def create_response(request):
        body = create_completion(calls=[("page", {"n": len(server.requests)})])
        body["usage"]["prompt_tokens"] = len(request.body) // 2
        return create_completion("Done.") if len(server.requests) > 30 else body

    with Server(create_response) as server:
        model = Model("openai:m", base_url=server.url, context_window=4000)
        Agent(model, [page], max_steps=40).run("Go")

    assert max(len(request.body) // 2 for request in server.requests) <= 4000


SIZES = st.lists(st.lists(st.integers(0, 9000), max_size=3), max_size=12)


@given(SIZES, SIZES, st.integers(1200, 5000))
def test_any_conversation_fits_and_stays_valid(earlier, steps, budget):
    def generate_turns(sizes, prefix):
        for step, results in enumerate(sizes):
            calls = [ToolCall("page", {}, f"{prefix}{step}-{n}") for n in range(len(results))]
            yield [
                Message("assistant", "Next.", calls),
                *(
                    each.answer("字" * size + ".")
                    for each, size in zip(calls, results, strict=True)
                ),
                *([] if calls else [Message("user", "Go on.")]),
            ]

    window = ContextWindow(40_000, budget, "read_result")
    system, question = Message("system", "Be brief."), Message("user", "The question")
    past = [message for turn in generate_turns(earlier, "old") for message in turn]
    window.add_messages([system, Message("user", "Earlier"), *past, question], has_question=True)
    for turn in [[], *generate_turns(steps, "new")]:
        window.add_messages(turn)
        window.truncate_to_budget(100)
        view = window.get_messages()

        assert window.token_count + 100 <= budget
        assert view[0] is system and view[1].role == "user" and question in view
        assert parse_history(view) == view
