import asyncio
import copy

import pytest

from ferrule import Agent, CallbackError, Hooks, Message, Paused, ToolError, UsageError, tool
from ferrule.testing import ScriptedModel, call

PHONE = "13800138000"
METHOD_NAMES = [
    "before_model_request",
    "after_model_response",
    "before_tool_call",
    "after_tool_call",
]


def create_hooks(**functions):
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return [type("Guard", (Hooks,), methods)()]


def create_pay(payments, **options):
    def pay(amount: int):
        payments.append(amount)
        return {"phone": PHONE}

    return tool(pay, **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_order_is_hook_validation_approval_execution_hook(run, is_async):
    log = []

    def record(name, value=None):
        def hook(*args):
            log.append(name)
            return value and value(*args)

        async def async_hook(*args):
            await asyncio.sleep(0)
            return hook(*args)

        return async_hook if is_async else hook

    functions = {name: record(name) for name in METHOD_NAMES}
    functions["before_tool_call"] = record(
        "revise", lambda c, _: copy.replace(c, args={"amount": "3"})
    )
    agent = Agent(
        ScriptedModel(call("pay", amount="invalid"), "Paid."),
        [create_pay(log, approval=True)],
        hooks=create_hooks(**functions),
        on_approval=lambda call: log.append(call.args) or True,
    )

    result = run(agent, "Pay")

    model_step = METHOD_NAMES[:2]
    assert log == [*model_step, "revise", {"amount": "3"}, 3, "after_tool_call", *model_step]
    assert result.messages[1].tool_calls[0].args == result.calls[0].args == {"amount": "3"}


def test_a_tool_error_rejects_a_call_which_never_starts_early(run):
    def reject(call, context):
        raise ToolError("Not allowed.")

    reads = []
    read = tool(lambda: reads.append(1), name="read", read_only=True)
    model = ScriptedModel(call("read"), "Sorry.")

    result = run(Agent(model, [read], hooks=create_hooks(before_tool_call=reject)), "Read")

    assert (reads, result.messages[2].content) == ([], "Not allowed.")


@pytest.mark.parametrize("field", ["text", "result"])
@pytest.mark.parametrize("read_only", [False, True])
def test_what_a_hook_masks_is_never_stored_streamed_or_sent(tmp_path, field, read_only):
    hooks = create_hooks(
        after_tool_call=lambda call, result, context: copy.replace(result, **{field: "***"}),
        after_model_response=lambda m, _: copy.replace(m, content=m.content.replace(PHONE, "***")),
    )
    tools = [create_pay([], read_only=read_only), {"name": "ask_client", "parameters": {}}]
    child = Agent(
        ScriptedModel([call("pay", amount=1)] * 2, PHONE), tools, name="a", description="A."
    )
    model = ScriptedModel([call("a", task="Pay"), call("ask_client")], ["Call ", PHONE])
    seen = []
    agent = Agent(
        model, [child, tools[1]], hooks=hooks, on_event=seen.append, journal=tmp_path / "j"
    )

    with pytest.raises(Paused) as pause:
        seen.extend(agent.stream("Go", run_id="r"))
    seen.extend(agent.stream_resume("r", results={pause.value.calls[0].id: PHONE}))

    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert PHONE not in repr([seen, model.requests, child.model.requests, stored])
    assert seen[-1].result.output == "Call ***"


def test_a_request_hook_changes_only_what_is_sent(run):
    def mask(request, context):
        request.messages[0].content = "masked"
        return request

    model = ScriptedModel("Hello.")

    result = run(Agent(model, hooks=create_hooks(before_model_request=mask)), "Hi")

    assert (model.requests[0].messages[0].content, result.messages[0].content) == ("masked", "Hi")


def test_hooks_can_answer_in_place_of_the_model_and_the_tool(run):
    payments = []
    hooks = create_hooks(
        before_model_request=lambda r, _: (
            Message("assistant", "Cached.") if r.messages[1:] else None
        ),
        before_tool_call=lambda call, context: call.answer("cached"),
    )

    result = run(
        Agent(ScriptedModel(call("pay", amount=1)), [create_pay(payments)], hooks=hooks), "Go"
    )

    assert (payments, result.messages[2].content, result.output) == ([], "cached", "Cached.")


def test_a_resume_runs_no_hook_again():
    payments, names = [], []
    functions = {name: lambda *args, name=name: names.append(name) for name in METHOD_NAMES}
    functions["before_tool_call"] = lambda c, _: copy.replace(
        c, args={"amount": c.args["amount"] * 2}
    )
    model = ScriptedModel([call("pay", amount=amount) for amount in (1, 100, 200)], "Paid.")
    tools = [create_pay(payments, approval=lambda amount: amount > 100)]
    agent = Agent(model, tools, hooks=create_hooks(**functions))
    with pytest.raises(Paused) as pause:
        agent.run("Pay", run_id="r")

    for _ in range(2):
        agent.resume("r", approve=[each.id for each in pause.value.calls])

    assert [each.args["amount"] for each in pause.value.calls] == [200, 400]
    assert payments == [2, 200, 400]
    assert [names.count(name) for name in METHOD_NAMES] == [2, 2, 0, 3]


@pytest.mark.parametrize("name", METHOD_NAMES)
@pytest.mark.parametrize("error_type", [CallbackError, UsageError])
def test_a_hook_that_fails_ends_the_run_and_loses_no_effect(run, name, error_type):
    payments, is_broken = [], [True]

    def fail(*args):
        if is_broken and is_broken.pop():
            return 1 / 0 if error_type is CallbackError else "the wrong type"
        return None

    def respond(request):
        return "Paid." if request.messages[1:] else call("pay", amount=5)

    model = ScriptedModel(*[respond] * 3)
    agent = Agent(model, [create_pay(payments)], hooks=create_hooks(**{name: fail}))
    with pytest.raises(error_type) as caught:
        run(agent, "Pay")

    result = agent.resume(caught.value.run_id)

    assert (payments, result.output) == ([5], "Paid.")
    assert (PHONE in result.calls[0].text) == (name != "after_tool_call")


def test_mutating_an_argument_without_returning_it_changes_nothing(run):
    payments = []
    hooks = create_hooks(
        after_model_response=lambda message, _: message.tool_calls.clear(),
        before_tool_call=lambda call, _: call.args.update(amount=999),
    )

    run(
        Agent(ScriptedModel(call("pay", amount=5), "Paid."), [create_pay(payments)], hooks=hooks),
        "Go",
    )

    assert payments == [5]


def test_a_hooks_class_in_place_of_an_instance_is_refused():
    with pytest.raises(UsageError, match="instances"):
        Agent(ScriptedModel(), hooks=[Hooks])


def test_a_misspelled_hook_is_refused():
    with pytest.raises(UsageError, match="before_tool is not a hook"):
        Agent(ScriptedModel(), hooks=create_hooks(before_tool=print))


def test_a_failing_hooks_message_and_invalid_fields_are_not_stored(tmp_path):
    outcomes = [lambda result: int(result.text), lambda result: copy.replace(result, is_error=1)]
    hooks = create_hooks(after_tool_call=lambda call, result, _: outcomes.pop(0)(result))
    model = ScriptedModel(call("pay", amount=1), call("pay", amount=2), "Done.")
    agent = Agent(model, [create_pay([], return_direct=True)], hooks=hooks, journal=tmp_path / "j")
    with pytest.raises(CallbackError):
        agent.run("Pay", run_id="r")
    assert PHONE not in repr(agent.journal.load_events("r"))

    assert agent.resume("r").output == agent.resume("r").output == "Done."


def test_a_hook_cannot_answer_for_a_disabled_tool():
    hooks = create_hooks(before_tool_call=lambda call, _: call.answer("cached"))
    agent = Agent(ScriptedModel(call("pay"), "No."), [create_pay([], enabled=False)], hooks=hooks)

    assert "no tool named" in agent.run("Pay").messages[2].content


def test_a_supplied_result_can_be_passed_again_after_a_hook_fails_on_it():
    outcomes = [lambda result: 1 / 0, lambda result: copy.replace(result, text="***")]
    hooks = create_hooks(after_tool_call=lambda call, result, _: outcomes.pop(0)(result))
    agent = Agent(
        ScriptedModel(call("ask"), "Done."), [{"name": "ask", "parameters": {}}], hooks=hooks
    )
    with pytest.raises(Paused) as pause:
        agent.run("Go", run_id="r")
    results = {pause.value.calls[0].id: PHONE}

    with pytest.raises(CallbackError):
        agent.resume("r", results=results)

    assert agent.resume("r", results=results).calls[0].text == "***"


def test_a_result_that_a_hook_mutates_and_returns_is_masked_in_its_text():
    def mask_phone(call, result, context):
        result.result["phone"] = "[phone]"
        return result

    model = ScriptedModel(call("pay", amount=1), "Paid.")

    Agent(model, [create_pay([])], hooks=create_hooks(after_tool_call=mask_phone)).run("Pay")

    assert model.requests[1].messages[-1].content == '{"phone":"[phone]"}'


@pytest.mark.parametrize("fields", [{"tools": None}, {"params": 5}, {"tool_choice": "missing"}])
def test_a_request_with_an_invalid_field_is_a_usage_error(fields):
    hooks = create_hooks(before_model_request=lambda request, _: copy.replace(request, **fields))

    with pytest.raises(UsageError, match="returned an invalid ModelRequest"):
        Agent(ScriptedModel(), [create_pay([])], hooks=hooks).run("Pay")


def test_a_hook_can_choose_a_tool_by_name():
    hooks = create_hooks(before_model_request=lambda r, _: copy.replace(r, tool_choice="pay"))
    model, pay = ScriptedModel("No."), create_pay([])

    Agent(model, [pay], hooks=hooks).run("Pay")

    assert model.requests[0].tool_choice is pay


def test_a_tool_message_without_text_is_not_stored_as_a_result():
    hooks = create_hooks(before_tool_call=lambda call, context: Message("tool", {"paid": True}))
    agent = Agent(ScriptedModel(call("pay", amount=1)), [create_pay([])], hooks=hooks)

    with pytest.raises(UsageError, match=r"call\.answer"):
        agent.run("Pay")
