"""The agents of the histories in `histories/`, which version 0.1.0 wrote in format 1.

The histories store each tool's fingerprint, so keep its name, parameters and options.
"""

import asyncio
from dataclasses import dataclass

from ferrule import Agent, ContextOverflowError, ModelError, tool
from ferrule.testing import ScriptedModel, call


@tool(read_only=True)
def get_amount_due(invoice: int) -> float:
    """Look up the amount of an invoice."""
    return {17: 120.0, 18: 45.5}[invoice]


@tool(approval=True)
def pay_invoice(invoice: int, amount: float) -> str:
    """Pay an invoice."""
    return f"Paid {amount:.2f} for invoice {invoice}."


@tool(timeout=0.5)
async def transfer(amount: int) -> str:
    """Transfer money. An amount of 1 never returns."""
    if amount == 1:
        await asyncio.Event().wait()
    return "transferred"


@dataclass
class Receipt:
    total: float


def create_model(*replies):
    """Select the reply by the number of earlier replies, so that any worker can continue."""

    def select_reply(request):
        reply = replies[sum(message.role == "assistant" for message in request.messages)]
        return reply(request) if callable(reply) else reply

    return ScriptedModel(*[select_reply] * 30)


def create_agents(*added_tools, fails_once=False):
    """Return the agents by name. With `fails_once`, some callbacks and requests fail at first."""
    approval_errors = [OSError("The approval service is down.")] * fails_once
    model_errors = [ModelError("Bad gateway.", status=502)] * fails_once
    overflows = [ContextOverflowError("The prompt is too long.")] * fails_once
    pay = call("pay_invoice", invoice=17, amount=120.0)
    look_up = call("get_amount_due", invoice=17)

    def approve_small_amount(pending):
        if approval_errors:
            raise approval_errors.pop()
        return pending.args["amount"] < 200 or "over budget"

    def create_agent(name, *replies, tools=(), **options):
        tools = [get_amount_due, pay_invoice, *tools, *added_tools]
        return Agent(create_model(*replies), tools, name=name, **options)

    auditor = Agent(
        create_model([look_up, call("get_amount_due", invoice=18)], "Audited."),
        [get_amount_due],
        name="auditor",
        description="Audits.",
    )
    clerk = Agent(create_model(pay, "Settled."), [pay_invoice], name="clerk", description="Pays.")
    export = tool(lambda: "row " * 5000, name="export", read_only=True)
    agents = [
        create_agent("billing", [look_up, call("get_amount_due", invoice=18)], pay, "Done."),
        create_agent(
            "sub_agents",
            [look_up, call("auditor", task="First."), call("auditor", task="Second."), look_up],
            [call("auditor", task="Third."), call("clerk", task="Pay."), pay],
            "Done.",
            tools=[auditor, clerk],
        ),
        create_agent(
            "tool_search", call("find_tools", query="pay"), pay, "Done.", tool_search=True
        ),
        create_agent(
            "on_approval",
            [look_up, pay, call("pay_invoice", invoice=18, amount=900.0)],
            "Done.",
            on_approval=approve_small_amount,
        ),
        create_agent(
            "structured_output",
            call("Receipt", total="unknown"),
            [pay, call("Receipt", total=1)],
            "No JSON here.",
            call("Receipt", total="120"),
            output_type=Receipt,
        ),
        create_agent("unknown_outcome", call("transfer", amount=1), "Done.", tools=[transfer]),
        create_agent(
            "repeat_after_denial",
            call("transfer", amount=1),
            call("transfer", amount=2),
            "Done.",
            tools=[transfer],
        ),
        create_agent(
            "rejected_calls",
            [call("get_balance"), call("get_amount_due", invoice="x"), look_up],
            [pay, call("pay_invoice", invoice="x"), look_up, pay],
            "Done.",
        ),
        create_agent(
            "model_errors",
            call("export"),
            lambda request: overflows.pop() if overflows else look_up,
            lambda request: model_errors.pop() if model_errors else "Done.",
            tools=[export],
        ),
    ]
    return {agent.name: agent for agent in agents}
