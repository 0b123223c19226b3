"""A JSON-action agent and its guards: a tool that raises, the step limit and an unknown tool.

Runs on the embedded model unless FERRULE_MODEL names another.
"""

import os

from ferrule import Agent, Model, StepLimitError, tool
from ferrule.testing import ScriptedModel


@tool(read_only=True)
def divide(a: float, b: float) -> float:
    """Divide a by b."""
    return a / b


def run_question(model: Model, question: str, max_steps: int = 5) -> None:
    agent = Agent(
        model,
        tools=[divide],
        instructions='Once you have an observation, your next action is "final".',
        dialect="json",
        max_steps=max_steps,
    )
    try:
        result = agent.run(question)
        messages, outcome = result.messages, f"Answer: {result.output}"
    except StepLimitError as error:
        messages, outcome = error.messages, f"Stopped: {error}"
    for message in messages:
        if message.role == "tool":
            print(f"  The model was told: {message.content}")
    print(f"  {outcome}")


model = Model(os.environ.get("FERRULE_MODEL") or "local")

print("A run that goes well")
run_question(model, "Divide 1001 by 7.")

print("A tool that raises")
run_question(model, "Divide 1001 by 0.")

print("The step limit")
run_question(model, "Divide 1001 by 7.", max_steps=1)  # The call uses up the only step.

print("An unknown tool")
# No real model invents a tool reliably, so this one is scripted.
scripted_model = ScriptedModel(
    '{"action": "quotient", "input": {"a": 1001, "b": 7}}',
    '{"action": "divide", "input": {"a": 1001, "b": 7}}',
    '{"action": "final", "input": "It is 143."}',
)
run_question(scripted_model, "Divide 1001 by 7.")
