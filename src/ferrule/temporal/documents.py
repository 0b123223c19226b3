"""Encode a model request as JSON lines, which `ask` queries so that the history omits it."""

from functools import lru_cache

import msgspec

from ferrule.completion.interfaces import CompletionRequest
from ferrule.errors import ToolsChangedError
from ferrule.messages import Message
from ferrule.providers.backend import ModelRequest
from ferrule.runtime.config import AgentConfig
from ferrule.temporal.payloads import RequestHeader
from ferrule.tools import AnyTool, Toolset, tool

_message_decoder = msgspec.json.Decoder(Message)


def encode_request(config: AgentConfig, completion: CompletionRequest) -> bytes:
    request = completion.request
    options = msgspec.structs.asdict(request)
    for name in ("messages", "tools", "stream", "cache"):
        del options[name]
    forced_tool = None if isinstance(request.tool_choice, str) else options.pop("tool_choice").name
    find_tool = config.all_tools.callable.find
    header = RequestHeader(
        [each.name for each in request.tools],
        forced_tool,
        request.stream,
        options,
        {each.name: each.description for each in request.tools if each is not find_tool(each.name)},
        [each.name for each in completion.tools],
    )
    return msgspec.json.Encoder().encode_lines([header, *request.messages])


def decode_request(config: AgentConfig, document: bytes) -> CompletionRequest:
    first_line, _, message_lines = document.partition(b"\n")
    header = msgspec.json.decode(first_line, type=RequestHeader)
    tools = {name: get_tool(config, name) for name in header.tools}
    for name, description in header.descriptions.items():
        tools[name] = tool(tools[name], description=description)
    messages = _message_decoder.decode_lines(message_lines)
    request = ModelRequest(messages, [*tools.values()], stream=header.stream, **header.options)
    request.stop = tuple(request.stop)
    if header.forced_tool:
        request.tool_choice = tools[header.forced_tool]
    callable_tools = config.all_tools.callable
    if header.callable_tools is not None:
        callable_tools = _select_tools(config, tuple(header.callable_tools))
    return CompletionRequest(config.model, request, callable_tools, output_tool=config.output_tool)


def get_tool(config: AgentConfig, name: str) -> AnyTool:
    if found := config.all_tools.callable.find(name):
        return found
    raise create_mismatch_error(name)


def create_mismatch_error(name: str) -> ToolsChangedError:
    return ToolsChangedError(
        f"{name} is missing or different on one worker, so it was not run. Serve the same agents "
        "on all workers of the task queue, then resume."
    )


@lru_cache(maxsize=64)
def _select_tools(config: AgentConfig, names: tuple[str, ...]) -> Toolset:
    return Toolset(filter(None, map(config.all_tools.callable.find, names)))
