"""The ReAct dialect: Thought, Action, Action Input, Observation, Final Answer."""

import re

from ferrule.dialects.actions import LABELS
from ferrule.dialects.text_dialect import TextDialect, encode_json_line
from ferrule.messages import Message

_TURN_SYNTAX = re.compile(rf"(?i)(?:{'|'.join(LABELS)})[\s\d*_]{{0,9}}[:：(\n]|\"action\"")
_MAX_THOUGHT_LENGTH = 400


class ReactDialect(TextDialect):
    name = "react"
    stop = ("\nObservation:", "\nObservation：")

    def get_call_template(self) -> str:
        return (
            "Thought: what you need next\n"
            "Action: the tool's name\n"
            "Action Input: its arguments, as one JSON object"
        )

    def get_answer_template(self, answer_action: str) -> str:
        return "Thought: I can answer now.\nFinal Answer: your answer"

    def format_turn(self, message: Message, answer_action: str) -> str:
        if not message.tool_calls:
            return f"Final Answer: {message.content}"
        # Models copy their earlier turns, so each keeps a thought, though not a whole think block.
        thought = message.content.strip() or message.reasoning.strip().rpartition("\n")[2]
        actions = (
            f"Action: {c.name}\nAction Input: {encode_json_line(c.args)}"
            for c in message.tool_calls
        )
        return "\n".join(
            [f"Thought: {thought[-_MAX_THOUGHT_LENGTH:] or 'I need a tool.'}", *actions]
        )

    def format_result(self, message: Message) -> str:
        text = message.content
        needs_quotes = not text or _TURN_SYNTAX.search(text)
        return f"Observation: {encode_json_line(text) if needs_quotes else text}"


REACT = ReactDialect()
