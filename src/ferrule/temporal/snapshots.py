"""Replay a run with the tools that it had, even if the worker's agent has more.

An added tool could enable tool search, answer a call that was rejected, or make a sub-agent
sequential. Each would change the sequence of activities.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from ferrule.runtime.config import AgentConfig
from ferrule.temporal.payloads import ToolSnapshot
from ferrule.tools import Toolset


def create_snapshot(config: AgentConfig) -> ToolSnapshot:
    sub_agents = {name: create_snapshot(each) for name, each in config.sub_agents.items()}
    return ToolSnapshot([tool.name for tool in config.tools], bool(config.search_tool), sub_agents)


def restrict_config(config: AgentConfig, snapshot: ToolSnapshot) -> AgentConfig:
    """Return `config` without the tools that were added after `snapshot`."""
    if create_snapshot(config) == snapshot:
        return config
    names = set(snapshot.names)
    tools = [tool for tool in config.tools if tool.name in names]
    handlers = {}
    for tool in (*tools, config.code_tool):
        if tool and (handler := config.handlers.get(tool)):
            if handler.sub_agent and (child := snapshot.sub_agents.get(tool.name)):
                handler = replace(handler, sub_agent=restrict_config(handler.sub_agent, child))
            handlers[tool] = handler
    return AgentConfig(
        config.model,
        Toolset([*tools, *config.tools.hosted_tools]),
        limits=config.limits,
        instructions=config.instructions,
        output_tool=config.output_tool,
        tool_search=snapshot.has_search,
        tool_choice=config.tool_choice,
        parallel_calls=config.parallel_calls,
        on_approval=config.on_approval,
        hooks=config.hooks.hooks,
        code_tool=config.code_tool,
        handlers=handlers,
    )


def get_fingerprints(config: AgentConfig, names: Iterable[str]) -> dict[str, str]:
    """Return the fingerprint of each tool in `names`, or "" if `config` has no such tool."""
    find_tool = config.all_tools.callable.find
    return {name: tool.fingerprint if (tool := find_tool(name)) else "" for name in names}
