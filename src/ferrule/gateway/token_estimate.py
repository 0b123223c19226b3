"""Estimate the size of a request, without a tokenizer or an upstream request."""

from ferrule.gateway.client_request import ClientRequest
from ferrule.messages import estimate_tokens
from ferrule.providers.json_codec import encode_json

_MESSAGE_OVERHEAD_TOKENS = 4
_ATTACHMENT_TOKENS = 1600


def estimate_input_tokens(client: ClientRequest) -> int:
    toolset = client.tools.toolset
    values: list[object] = [*toolset.hosted_tools, *(tool.schema for tool in toolset)]
    count = 0
    for message in client.messages:
        values += [(call.name, call.args) for call in message.tool_calls]
        count += _MESSAGE_OVERHEAD_TOKENS + estimate_tokens(message.content + message.reasoning)
        count += _ATTACHMENT_TOKENS * len(message.images)
        for file in message.files:
            is_text = file.media_type.startswith("text/")
            text = file.data.decode(errors="replace") if is_text else ""
            count += estimate_tokens(text) if text else _ATTACHMENT_TOKENS
    return count + estimate_tokens(encode_json(values).decode())
