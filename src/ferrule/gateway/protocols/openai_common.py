"""What the request formats of Chat Completions and Responses share."""

from typing import Annotated, Any

from msgspec import Meta

from ferrule.errors import UsageError
from ferrule.gateway.client_request import Fields, RequestParser, convert_value
from ferrule.gateway.client_tools import ToolParser
from ferrule.media import File

TokenLimit = Annotated[int, Meta(ge=1)]
ROLES = frozendict(system="system", developer="system", user="user")
HINT_FIELDS = frozenset(
    {"metadata", "user", "safety_identifier", "store", "service_tier", "stream_options"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
LOGPROBS_ADVICE = "It returns one text response, with no log probabilities."


def load_openai_tools(parser: RequestParser, parse_tool: ToolParser) -> None:
    definitions = parser.pop_field("tools", list[Fields], [])
    choice = parser.pop_field("tool_choice", str | Fields, "auto")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        options = convert_value(choice.get("allowed_tools", choice), Fields, "allowed_tools")
        allowed_tools = convert_value(options.get("tools"), list[Fields], "allowed_tools.tools")
        allowed_keys = [_get_tool_key(each) for each in allowed_tools]
        definitions = [each for each in definitions if _get_tool_key(each) in allowed_keys]
        choice = options.get("mode") or "auto"
    match choice:
        case str():
            pass
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            choice = {"name": name}
        case _:
            raise UsageError('`tool_choice` must be "auto", "none", "required" or a function.')
    parser.load_tools(definitions, parse_tool, choice)
    parser.request.parallel_calls = parser.pop_field("parallel_tool_calls", bool, True)


def parse_file(data: str, name: Any) -> File:
    """Return the file in `data`, which is a data URL or plain base64."""
    header, _, payload = data.rpartition(";base64,")
    content = convert_value(payload, bytes, "file_data")
    return File(content, header.removeprefix("data:"), name=str(name or ""))


def _get_tool_key(definition: Fields) -> tuple[Any, Any]:
    function = definition.get("function")
    fields = function if isinstance(function, dict) else definition
    return definition.get("type"), fields.get("name")
