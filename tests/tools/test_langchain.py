"""LangChain tools, passed to Ferrule unchanged."""

import asyncio
from datetime import date
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated

import pytest
from langchain_core import tools as langchain
from langchain_core.callbacks import CallbackManagerForToolRun
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId
from pydantic import AfterValidator, BaseModel, Field, model_validator

from ferrule import Agent, ArgumentError, Paused, ToolError, UsageError, tool
from ferrule.testing import ScriptedModel, call
from ferrule.tools import Toolset, as_tool


class RefundInput(BaseModel):
    amount: int = Field(le=100, description="In yuan.")


class InjectedRefundInput(RefundInput, extra="allow"):
    user_id: Annotated[str, InjectedToolArg]


def refund(amount: Annotated[int, Field(le=100)], user_id: Annotated[str, InjectedToolArg]):
    """Refund an order."""
    return {"amount": amount, "user_id": user_id}


async def refund_async(
    amount: Annotated[int, Field(le=100)], user_id: Annotated[str, InjectedToolArg()]
):
    """Refund an order."""
    return refund(amount, user_id)


class RefundTool(BaseTool):
    name: str = "refund"
    description: str = "Refund an order."

    def _run(
        self,
        amount: Annotated[int, Field(le=100)],
        user_id: Annotated[str, InjectedToolArg],
        config: RunnableConfig,
        run_manager: CallbackManagerForToolRun | None = None,
        **kwargs,
    ):
        return refund(amount, user_id)

    async def _arun(self, *args, **kwargs):
        raise NotImplementedError


class AsyncRefundTool(BaseTool):
    name: str = "refund"
    description: str = "Refund an order."
    args_schema: type[BaseModel] = InjectedRefundInput

    def _run(self, *args, **kwargs):
        raise NotImplementedError

    async def _arun(self, amount, user_id):
        return refund(amount, user_id)


REFUND_SCHEMA = {
    "type": "object",
    "properties": {"amount": {"type": "integer", "maximum": 100}, "user_id": {"type": "string"}},
    "required": ["amount", "user_id"],
    "additionalProperties": True,
}
REFUND_TOOLS = {
    "decorator": langchain.tool(refund),
    "async": langchain.tool("refund")(refund_async),
    "args_schema": langchain.tool(args_schema=RefundInput)(refund),
    "injected field": langchain.tool(args_schema=InjectedRefundInput)(refund),
    "JSON Schema": langchain.tool(args_schema=REFUND_SCHEMA)(refund),
    "subclass": RefundTool(),
    "async subclass": AsyncRefundTool(),
}


@pytest.fixture(params=REFUND_TOOLS)
def refund_tool(request):
    return REFUND_TOOLS[request.param]


def test_agent_runs_the_tool_with_injected_deps(run, refund_tool):
    model = ScriptedModel(call("refund", amount="30"), "Done.")
    result = run(Agent(model, [refund_tool]), "Refund 30.", deps={"user_id": "u1"})
    assert result.messages[-2].content == '{"amount":30,"user_id":"u1"}'


def test_name_description_and_bounds_are_kept(refund_tool):
    subject = as_tool(refund_tool)
    assert (subject.name, subject.description) == ("refund", "Refund an order.")
    assert subject.args["amount"]["maximum"] == 100 and list(subject.args) == ["amount"]
    assert "user_id" not in str(subject.schema)
    with pytest.raises(ArgumentError, match=r"'amount'.*100"):
        subject.validate({"amount": 99_999})


def test_model_cannot_set_an_injected_argument(refund_tool):
    with pytest.raises(ArgumentError, match="'user_id' is not a parameter"):
        as_tool(refund_tool).validate({"amount": 1, "user_id": "admin"})


def test_injected_argument_is_an_attribute_of_deps_or_an_error(refund_tool):
    subject, deps = as_tool(refund_tool), SimpleNamespace(user_id="u2")
    assert asyncio.run(subject.ainvoke({"amount": 1}, deps=deps))["user_id"] == "u2"
    with pytest.raises(UsageError, match=r"injected argument 'user_id'.*deps="):
        subject.invoke({"amount": 1})


def test_options_can_be_added():
    subject = tool(REFUND_TOOLS["decorator"], approval=lambda amount: amount > 50)
    with pytest.raises(Paused):
        Agent(ScriptedModel(call("refund", amount=51)), [subject]).run("Go.", deps={"user_id": "u"})
    assert not subject.needs_approval(subject.validate({"amount": 50}))


def test_call_id_config_and_optional_injected_argument():
    @langchain.tool
    def inspect_call(
        call_id: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
        region: Annotated[str, InjectedToolArg] = "east",
    ):
        """Return the injected values."""
        return f"{len(call_id)} {config['configurable']['tenant']} {region}"

    assert as_tool(inspect_call).invoke(deps={"configurable": {"tenant": 7}}) == "32 7 east"


def test_validators_run_before_the_call_and_apply_once():
    class BookingInput(BaseModel):
        price: Annotated[Decimal, AfterValidator(lambda price: price * 2)]
        start: date = Field(alias="from")

        @model_validator(mode="after")
        def check_year(self):
            if self.start.year < 2025:
                raise ValueError("it is in the past")
            return self

    @langchain.tool(args_schema=BookingInput)
    def book_room(price, start):
        """Book a room."""
        return price, start

    subject = as_tool(book_room)
    assert subject.invoke({"price": "1.10", "from": "2025-01-02"}) == (
        Decimal("2.20"),
        date(2025, 1, 2),
    )
    with pytest.raises(ArgumentError, match="in the past"):
        subject.validate({"price": 1, "from": "2020-01-02"})


def test_arguments_that_resemble_a_tool_call_stay_data():
    schema = {"type": "object"}
    echo = langchain.StructuredTool(name="echo", args_schema=schema, func=lambda **kw: str(kw))
    args = {"type": "tool_call", "id": "1", "args": {"user_id": "admin"}}
    assert as_tool(echo).invoke(args) == str(args)


def test_handled_exception_is_a_tool_error():
    def fail(text):
        raise langchain.ToolException(f"no result for {text}")

    search = langchain.Tool("search", fail, "Search.", handle_tool_error=True)
    with pytest.raises(ToolError, match=r"^no result for a$"):
        as_tool(search).invoke({"tool_input": "a"})


def test_return_direct_and_artifact():
    @langchain.tool(return_direct=True, response_format="content_and_artifact")
    def get_report():
        """Return the report."""
        return "summary", object()

    assert Agent(ScriptedModel(call("get_report")), [get_report]).run("Go.").output == "summary"


def test_toolkit_is_flattened():
    class RefundToolkit(langchain.BaseToolkit):
        def get_tools(self):
            return [RefundTool()]

    assert [each.name for each in Toolset([RefundToolkit()])] == ["refund"]


def test_only_tools_that_inject_from_deps_use_them():
    @langchain.tool
    def get_call_id(call_id: Annotated[str, InjectedToolCallId]):
        """Return the call's id."""

    assert as_tool(RefundTool()).uses_deps
    assert not as_tool(get_call_id).uses_deps
    assert tool(get_call_id, approval=lambda context: True).uses_deps


def test_sys_exit_in_an_async_tool_is_that_tools_error(run):
    @langchain.tool
    async def stop():
        """Exit."""
        raise SystemExit(3)

    result = run(Agent(ScriptedModel(call("stop"), "It failed."), [stop]), "Stop")

    assert result.calls[0].is_error and "SystemExit: 3" in result.calls[0].text
