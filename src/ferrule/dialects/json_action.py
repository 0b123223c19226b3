"""The JSON dialect: one object a turn, `{"action": TOOL or "final", "input": ...}`."""

from ferrule.dialects.text_dialect import TextDialect, encode_json_line
from ferrule.messages import Message


class JSONDialect(TextDialect):
    name = "json"
    json_mode = True

    def get_call_template(self) -> str:
        return '{"action": "<tool name>", "input": <its arguments, as one JSON object>}'

    def get_answer_template(self, answer_action: str) -> str:
        form = encode_json_line({"action": answer_action, "input": "<your answer>"})
        return f"{form}\n\nEvery reply is one JSON object and nothing else."

    def format_turn(self, message: Message, answer_action: str) -> str:
        actions: list[tuple[str, object]] = [(call.name, call.args) for call in message.tool_calls]
        return "\n".join(
            encode_json_line({"action": action, "input": value})
            for action, value in actions or [(answer_action, message.content)]
        )

    def format_result(self, message: Message) -> str:
        return encode_json_line({"observation": message.content})


JSON = JSONDialect()
