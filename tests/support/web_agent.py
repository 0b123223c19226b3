"""An agent for the web tests, also served by `ferrule web` and uvicorn in subprocesses.

The model has no state: the last user message selects a script in `SCRIPTS`. Effects are lines in
the file `ledger` of the directory `WEB_TEST_DIRECTORY`, and a slow tool waits for `gate` there.
"""

import asyncio
import json
import os
import time
from pathlib import Path

from ferrule import Agent, Context, Model, Tool, tool
from ferrule.errors import ModelError
from ferrule.events import Reasoning, Text
from ferrule.providers.backend import Backend, RawResponse, RawToolCall
from ferrule.testing import call
from ferrule.web import create_app

WAIT_FOREVER, WAIT_FOR_GATE, FAIL_ONCE = object(), object(), object()
MARKDOWN = """## Stock report

There are **7 washers** and `0` bolts.

| Item | Count |
|---|--:|
| washer | 7 |

1. Order bolts
   - from [the supplier](https://supplier.example/bolts)

```python
print("<b>")
```"""
MARKUP = (
    '<img src=/planted onerror="window.planted=1"><script>window.planted=1</script> '
    "![chart](/planted) ![chart](https://images.example/a.png) [link](javascript:window.planted=1)"
)
SCRIPTS = {
    "stock": [
        [Reasoning("Check the shelf."), "Checking.", call("count_stock", item="washer")],
        [MARKDOWN[index : index + 7] for index in range(0, len(MARKDOWN), 7)],
    ],
    "markup": [[call("count_stock", item=MARKUP)], [MARKUP]],
    "pay": [[call("pay", to="Acme", amount=500)]],
    "pay by letter": [[call("pay", to="Acme\nLtd\u202e", amount=2**53 + 1)]],
    "pay twice": [[call("pay", to="Acme", amount=1), call("pay", to="Bolt", amount=2)]],
    "delegate": [[call("clerk", task="pay")]],
    "ship": [[call("ship", order=7), call("ship", order=8)]],
    "ship once": [[call("ship", order=7)]],
    "export and pay": [[call("export", order=7), call("pay", to="Acme", amount=500)]],
    "export": [[call("export", order=7)]],
    "locate": [[call("get_location")]],
    "locate and pay": [[call("get_location"), call("pay", to="Acme", amount=500)]],
    "sign": [[call("sign_document")]],
    "theme": [[call("set_theme", color="teal")]],
    "whoami": [[call("get_caller")]],
    "hang": [["Once upon a time", WAIT_FOREVER]],
    "slow": [["Working.", WAIT_FOR_GATE, call("pay", to="Acme", amount=500)]],
    "retry": [[call("count_stock", item="nut")], ["Draft", FAIL_ONCE, " final"]],
    "fail": [[ModelError("models.internal:8080 is overloaded.")]],
}


def get_path(name):
    return Path(os.environ["WEB_TEST_DIRECTORY"], name)


def append_line(name, text):
    with open(get_path(name), "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def read_lines(name):
    path = get_path(name)
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


class RuleBackend(Backend):
    name = "rules"

    def __init__(self):
        self.requests = []

    def stream(self, request):
        raise NotImplementedError("The web app only uses astream.")

    async def astream(self, request):
        self.requests.append(request)
        response = RawResponse()
        for part in self._select_parts(request.messages):
            if isinstance(part, str):
                response.content += part
                yield [Text(part)]
            elif isinstance(part, Reasoning):
                response.reasoning += part.text
                yield [Reasoning(part.text)]
            elif isinstance(part, Exception):
                raise part
            elif part is WAIT_FOREVER:
                try:
                    await asyncio.Event().wait()
                finally:
                    append_line("model", "cancelled")
            elif part is WAIT_FOR_GATE:
                append_line("model", os.getpid())
                while not get_path("gate").exists():
                    await asyncio.sleep(0.1)
            elif part is FAIL_ONCE:
                append_line("attempts", "attempt")
                if len(read_lines("attempts")) % 2:
                    raise ModelError("Connection reset.", retryable=True, retry_after=0.001)
            else:
                # Some servers give every call the same id.
                response.calls.append(RawToolCall(part.name, json.dumps(part.args), "call_0"))
        yield [response]

    def _select_parts(self, messages):
        start = max(index for index, each in enumerate(messages) if each.role == "user")
        script = SCRIPTS.get(messages[start].content, [])
        step = sum(each.role == "assistant" for each in messages[start:])
        return script[step] if step < len(script) else [f"Received: {messages[-1].content}"]


@tool(read_only=True)
def count_stock(item: str, context: Context) -> dict:
    """Count an item."""
    context.report_progress("shelf 1 of 2")
    return {"item": item, "count": 7}


@tool(approval=True)
def pay(to: str, amount: int, context: Context) -> str:
    """Pay a supplier."""
    append_line("ledger", f"{to} {amount}")
    append_line("payers", context.run_id)
    return f"paid {amount}"


@tool
def ship(order: int) -> str:
    """Ship an order."""
    append_line("ledger", f"shipping {order}")
    deadline = time.monotonic() + 60
    while not get_path("gate").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return f"shipped {order}"


def is_export_enabled(context):
    """Fail a resume before any call starts, if the file `fault` exists."""
    if get_path("fault").exists():
        raise OSError("flags.internal is unreachable")
    return True


@tool(approval=True, enabled=is_export_enabled)
def export(order: int) -> str:
    """Ship an order abroad."""
    return ship(order)


@tool(read_only=True)
def get_caller(context: Context) -> str:
    """Return the deps of the run."""
    return str(context.deps)


def create_agent(**options):
    backend = RuleBackend()
    clerk = Agent(Model(backend), [pay], name="clerk", description="Pays suppliers.")
    client_tools = [
        Tool.from_schema({"name": "get_location"}),
        Tool.from_schema({"name": "sign_document"}, approval=True),
    ]
    tools = [count_stock, pay, ship, export, get_caller, clerk, *client_tools]
    return Agent(Model(backend), tools, instructions="Run the shop.", **options)


def create_worker_app():
    return create_app(create_agent(journal=os.environ["FERRULE_JOURNAL"]))


agent = create_agent()
