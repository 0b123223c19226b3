"""A customer-service agent: hooks, per-user tools, fallback, an edited approval and typed output.

Set FERRULE_MODEL, and optionally FALLBACK_MODEL, to `provider:model`.
"""

import copy
import os
import re
from dataclasses import dataclass
from decimal import Decimal

from ferrule import (
    Agent,
    CallResult,
    Context,
    Hooks,
    Model,
    Paused,
    Result,
    ToolCall,
    ToolError,
    tool,
)

ORDERS = {"A17": {"owner": "u1", "total": Decimal("480.00"), "phone": "13800138000"}}


@dataclass
class User:
    id: str
    refund_limit: Decimal
    is_manager: bool = False


@dataclass
class Resolution:
    summary: str
    refunded: Decimal


@tool(read_only=True, max_retries=2)
def get_order(context: Context[User], order_id: str) -> dict[str, object]:
    """Return an order."""
    context.report_progress(f"Looking up {order_id}")
    return ORDERS[order_id]


@tool(approval=lambda amount, context: amount > context.deps.refund_limit)
def refund(order_id: str, amount: Decimal) -> str:
    """Refund part or all of an order."""
    return f"Refunded {amount} for {order_id}."


@tool(enabled=lambda context: context.deps.is_manager, return_direct=True)
def export_orders() -> Resolution:
    """List the ids of all orders."""
    return Resolution(f"Orders: {', '.join(ORDERS)}.", refunded=Decimal(0))


class Guard(Hooks[User]):
    def before_tool_call(self, call: ToolCall, context: Context[User]) -> None:
        order = ORDERS.get(str(call.args.get("order_id")), {})
        if "order_id" in call.args and order.get("owner") != context.deps.id:
            raise ToolError("This customer has no such order.")

    def after_tool_call(
        self, call: ToolCall, result: CallResult, context: Context[User]
    ) -> CallResult:
        return copy.replace(result, text=re.sub(r"1[3-9]\d{9}", "[phone]", result.text))


model = Model(os.environ.get("FERRULE_MODEL", "local"))
agent = Agent[User, Resolution](
    model.with_fallbacks(os.environ.get("FALLBACK_MODEL", "").split()),
    [get_order, refund, export_orders],
    instructions=lambda context: f"Help customer {context.deps.id}. Look up an order first.",
    output_type=Resolution,
    hooks=[Guard()],
    journal="customer_service.db",
)


def handle_message(text: str, user: User) -> Result[Resolution]:
    events = agent.stream(text, deps=user)
    while True:
        try:
            for event in events:
                if event.type == "tool_progress":
                    print(f"... {event.text}")
                elif event.type == "partial_output":
                    print(f"\r{event.output}", end="")
                elif event.type == "done":
                    return event.result
        except Paused as pause:
            # A supervisor's decision could come days later, in another process.
            edits = {call.id: call.args | {"amount": "300.00"} for call in pause.calls}
            print(f"A supervisor lowers {pause.calls[0].args} to 300.00.")
            events = agent.stream_resume(pause.run_id, approve=edits, deps=user)


result = handle_message("Order A17 arrived broken. Refund it in full.", User("u1", Decimal(100)))
print(f"\n{result.output.summary} Refunded: {result.output.refunded}. Cost: {result.usage.cost}")
