"""Shared parts of the tests on a real model, SmolLM2-360M with greedy decoding."""

import pytest

from ferrule import Message, ToolCall, tool

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = f"local:{REPOSITORY}"
QUESTION = "What is the temperature in Paris?"
# The first test to run downloads and converts the model.
MARKS = [pytest.mark.real_model, pytest.mark.timeout(900)]
# SmolLM2's own template ignores tools. The server derives its call parser from this one.
TOOL_TEMPLATE = r"""
{%- if tools -%}
  {{- '<|im_start|>system\nYou can call these tools:\n' + (tools | tojson) + '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '<|im_start|>user\nThe tool returned: ' + message.content -}}
  {%- else -%}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' -}}
    {{- (call.function.arguments | tojson) + '}\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
""".strip()


@tool
def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    return "23 degrees" if "paris" in city.lower() else "5 degrees"


def create_example_history():
    """Return few-shot turns, from which the model learns a format that it was not trained on."""
    messages = []
    for city, degrees in (("Oslo", 4), ("Rome", 31)):
        call = ToolCall("get_temperature", {"city": city}, f"call_{city}")
        messages += [
            Message("user", f"What is the temperature in {city}?"),
            Message("assistant", tool_calls=[call]),
            call.answer(f"{degrees} degrees"),
            Message("assistant", f"It is {degrees} degrees in {city}."),
        ]
    return messages


def assert_tool_was_used(result):
    assert [(call.name, call.args) for call in result.calls] == [
        ("get_temperature", {"city": "Paris"})
    ]
    assert "23" in result.output
    assert result.usage.output_tokens > 0
