"""Expose an agent as a tool of another agent."""

from ferrule.errors import ReplyError, StepLimitError, UsageError
from ferrule.events import RunStarted
from ferrule.messages import Message
from ferrule.runtime.executor import RunContext
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.runtime.loop import run_agent
from ferrule.runtime.transcript import describe_effects
from ferrule.tools import AnyTool, tool


def create_sub_agent_tool(name: str, description: str) -> AnyTool:
    return tool(_declare_parameters, name=name, description=description)


def _declare_parameters(task: str) -> str:
    """
    Args:
        task: What to do, with all the facts needed: the specialist sees nothing else.
    """
    raise UsageError("A sub-agent runs only inside its parent's run. Call its run() instead.")


async def execute_sub_agent(parent: RunContext, invocation: ToolInvocation) -> ToolResult:
    name, task = invocation.tool.name, invocation.call.args["task"]
    if not task.strip():  # Servers reject an empty question.
        return ToolResult.from_error(f"{name} got an empty task. Say what it should do.")
    context = parent.create_child(invocation.call.id, name)
    started = RunStarted(context.config.model.backend.name, [Message("user", task)])
    start_time = context.executor.get_time()
    try:
        result = ToolResult.from_value(await run_agent(context, started))
    except (StepLimitError, ReplyError) as error:
        effects = describe_effects(context.state)
        result = ToolResult.from_error(f"{name} gave up: {error} {effects}".rstrip())
    result.start_time, result.end_time = start_time, context.executor.get_time()
    return result
