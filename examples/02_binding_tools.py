"""Bind three kinds of tool to a model, answer its calls manually, then ask for structured output.

Runs on the embedded model unless FERRULE_MODEL names another.
"""

import os
from datetime import date

from pydantic import BaseModel

from ferrule import Model, Tool, tool

multiply = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiply two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
            "required": ["a", "b"],
        },
    },
}


class CountLetter(BaseModel):
    """Count how often a letter occurs in a word."""

    word: str
    letter: str

    def count(self) -> int:
        return self.word.lower().count(self.letter.lower())


def weekday(day: date) -> str:
    """Get the day of the week of a date."""
    return f"{day:%A}"


class Invoice(BaseModel):
    """Record an invoice."""

    vendor: str
    total: float


model = Model(os.environ.get("FERRULE_MODEL") or "local")
tools = [multiply, CountLetter, weekday]

# First request: the model asks for calls. Nothing has run yet.
question = "Multiply 12 by 34, count the letter r in strawberry, and get the weekday of 2030-01-01."
reply = model.bind_tools(tools).invoke(question)

# The arguments are as the model wrote them, so each of these validates before it runs.
runners = {
    "multiply": Tool.from_schema(multiply, lambda a, b: a * b).invoke,
    "CountLetter": lambda args: CountLetter.model_validate(args).count(),
    "weekday": tool(weekday).invoke,
}
results = []
for call in reply.tool_calls:
    try:
        value = runners[call.name](call.args)
    except (KeyError, ValueError) as error:  # An unknown tool, or bad arguments.
        value = f"{type(error).__name__}: {error}"
    print(f"{call.name}({call.args}) -> {value}")
    results.append(call.answer(value))

# Second request: the model reads the results, and must answer in text.
if results:
    reply = model.bind_tools(tools, tool_choice="none").invoke([question, reply, *results])
print(reply.content)

invoice = model.with_structured_output(Invoice).invoke("Record an invoice from Acme for 12.50.")
print(repr(invoice))
