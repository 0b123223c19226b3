"""An agent for worker processes. Its tools send requests to a server that the test observes."""

import json
import os
from urllib.request import ProxyHandler, build_opener

from ferrule import Agent, Context, Model, tool

deps = build_opener(ProxyHandler({}))


def send_to_bank(context, name):
    body = {"tool": name, "pid": os.getpid(), "key": context.idempotency_key}
    with context.deps.open(os.environ["BANK_URL"], json.dumps(body).encode()) as response:
        return response.read().decode()


@tool(idempotent=True)
def reserve(context: Context) -> str:
    """Reserve the money."""
    return send_to_bank(context, "reserve")


@tool
def pay(context: Context) -> str:
    """Pay."""
    return send_to_bank(context, "pay")


model = Model("openai:test", base_url=os.environ["MODEL_URL"], headers={"Pid": str(os.getpid())})
agent = Agent(model, tools=[reserve, pay], code_mode="CODE_MODE" in os.environ)
