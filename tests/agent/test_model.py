import asyncio

import pytest
from pydantic import BaseModel
from support.server import Reply, Server, create_completion

from ferrule import AuthenticationError, Model, ReplyError, UsageError, tool
from ferrule.testing import ScriptedModel, call


class Order(BaseModel):
    """Place an order."""

    qty: int


def add(a: int, b: int) -> int:
    return a + b


WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


@pytest.fixture(params=["invoke", "ainvoke", "stream", "astream"])
def invoke(request):
    async def get_last_event(events):
        return [event async for event in events][-1]

    return {
        "invoke": lambda model, input: model.invoke(input),
        "ainvoke": lambda model, input: asyncio.run(model.ainvoke(input)),
        "stream": lambda model, input: list(model.stream(input))[-1].result,
        "astream": lambda model, input: asyncio.run(get_last_event(model.astream(input))).result,
    }[request.param]


def test_two_rounds_by_hand_with_mixed_tools(invoke):
    calls = [("weather", {"city": "杭州"}), ("Order", {"qty": 2})]
    with Server(create_completion(calls=calls), create_completion("晴")) as server:
        tools = [WEATHER, Order, add, tool(add, name="加法")]
        bound = Model("openai:m", base_url=server.url).bind_tools(tools)

        reply = invoke(bound, "杭州天气？")
        answers = [call.answer({"好": True}) for call in reply.tool_calls]
        final = invoke(bound, ["杭州天气？", reply, *answers])

    assert [(call["name"], call.args) for call in reply.tool_calls] == calls
    assert (final.content, final.usage.total_tokens) == ("晴", 15)
    sent = server.requests[1].json
    assert len(sent["tools"]) == 4
    assert sent["messages"][2] == {
        "role": "tool",
        "tool_call_id": "call_1",
        "content": '{"好":true}',
    }


def test_openai_style_messages_are_cleaned():
    model = ScriptedModel("Fine.")
    signed = {"google": {"thought_signature": "c2ln"}}
    asked = [
        {"id": "a", "function": {"name": "add", "arguments": '{"a": 1}'}, "extra_content": signed},
        {"id": "b", "function": {"name": "add", "arguments": "{oops"}},
    ]
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAEC"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, picture]},
        {"role": "assistant", "content": None, "tool_calls": asked},
        {"role": "tool", "tool_call_id": "b", "content": 7},
    ]

    model.invoke(messages)
    with Server(create_completion("Fine.")) as server:
        Model("openai:m", base_url=server.url).invoke(messages)

    system, user, reply, first, second = model.requests[0].messages
    assert (system.role, user.images[0].data) == ("system", b"\0\1\2")
    assert [call.args for call in reply.tool_calls] == [{"a": 1}, {}]
    assert (first.tool_call_id, first.is_error, second.content) == ("a", True, "7")
    assert server.requests[0].json["messages"][2]["tool_calls"][0]["extra_content"] == signed


def test_a_truncated_call_is_requested_again_and_never_returned(invoke):
    cut = create_completion(calls=[("Order", '{"qty": 25')], finish="length")
    with Server(cut, create_completion(calls=[("Order", {"qty": 2500})]), cut) as server:
        bound = Model("openai:m", base_url=server.url).bind_tools([Order])

        assert [call.args for call in invoke(bound, "Order").tool_calls] == [{"qty": 2500}]
        with pytest.raises(ReplyError):
            invoke(bound, "Order")


@pytest.mark.parametrize(
    "choice", ["required", "Order", Order, {"type": "function", "function": {"name": "Order"}}]
)
@pytest.mark.parametrize("dialect", ["native", "react", "json"])
def test_a_forced_choice_that_the_model_ignores_is_asked_again(choice, dialect):
    model = ScriptedModel("No need.", call("Order", qty=1), dialect=dialect)

    reply = model.bind_tools([add, Order], tool_choice=choice).invoke("Go")

    assert [call.name for call in reply.tool_calls] == ["Order"]


def test_a_choice_of_an_unbound_tool_is_refused():
    with pytest.raises(UsageError, match="'add'"):
        ScriptedModel().bind_tools([add], tool_choice="subtract")


@pytest.mark.parametrize(
    ("dialect", "template"),
    [
        ("native", '<tool_call>{"name": "Order", "arguments": %s}</tool_call>'),
        ("react", "Action: Order\nAction Input: %s"),
        ("react", "Final Answer: %s"),
        ("json", '{"action": "Order", "input": %s}'),
        ("json", '{"action": "final", "input": %s}'),
        ("json", "%s"),
    ],
)
def test_structured_output_asks_again_on_a_validation_error(invoke, dialect, template):
    model = ScriptedModel(template % '{"qty": "many"}', template % '{"qty": 3}', dialect=dialect)

    assert invoke(model.with_structured_output(Order), "Three, please.") == Order(qty=3)
    assert "qty" in model.requests[1].messages[-1].content


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "dashscope"])
def test_a_name_that_the_protocol_forbids_still_reaches_the_model(protocol):
    with Server(Reply({"error": {"message": "no"}}, 401)) as server:
        model = Model("openai:m", base_url=server.url, protocol=protocol)
        with pytest.raises(AuthenticationError):
            model.bind_tools([tool(add, name="加法")]).invoke("1+2?")

    assert '"description":"加法"' in server.requests[0].body.decode()


def test_a_role_and_its_text_are_one_message():
    model = ScriptedModel("One.", "Two.")

    model.invoke(("human", "Hi"))
    model.invoke([{"type": "system", "content": "Be brief."}, ("user", "Hi")])

    assert [[m.role for m in r.messages] for r in model.requests] == [["user"], ["system", "user"]]


def test_a_tool_can_be_invoked_with_a_call():
    assert tool(add).invoke(call("add", a=1, b="2")) == 3
