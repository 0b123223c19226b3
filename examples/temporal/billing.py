"""An agent to serve with `ferrule worker billing.py`. It has no Temporal-specific code."""

import os

from ferrule import Agent, Context, tool

deps = {17: 120.0, 18: 45.5}


@tool(read_only=True)
def get_amount_due(context: Context[dict[int, float]], invoice: int) -> float:
    """Look up the amount of an invoice."""
    return context.deps[invoice]


@tool(approval=True)
def pay_invoice(invoice: int, amount: float) -> str:
    """Pay an invoice."""
    return f"Paid {amount:.2f} for invoice {invoice}."


agent = Agent(
    os.environ.get("FERRULE_MODEL", "local"), tools=[get_amount_due, pay_invoice], name="billing"
)
