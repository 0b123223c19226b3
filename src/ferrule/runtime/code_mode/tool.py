"""The `run_python` tool. Each call that its script makes goes through the dispatcher.

A pause is raised here, outside the sandbox, so no `try` in the script can catch it.
"""

from contextlib import suppress

import msgspec

from ferrule.errors import ToolsChangedError, UsageError
from ferrule.events import CallResult, ScriptStep
from ferrule.messages import ToolCall
from ferrule.runtime.code_mode.script import (
    Script,
    ScriptCall,
    ScriptExchange,
    ScriptOutcome,
    ScriptReply,
)
from ferrule.runtime.code_mode.source_check import check_generators, remove_code_fence
from ferrule.runtime.code_mode.stubs import build_return_schema
from ferrule.runtime.dispatcher import Dispatcher
from ferrule.runtime.effect_guard import REUSED_RESULT_PREFIX
from ferrule.runtime.executor import RunContext
from ferrule.runtime.invocation import ToolInvocation, ToolResult
from ferrule.runtime.run_state import RunState
from ferrule.runtime.transcript import describe_decision, describe_effects
from ferrule.serialization import to_jsonable
from ferrule.tools import AnyTool, tool
from ferrule.tools.schemas import get_alternatives

LONG_OUTPUT_CHARS = 2000


def create_code_tool() -> AnyTool:
    return tool(_declare_parameters, name="run_python", description="Run a Python script.")


def _declare_parameters(code: str) -> str:
    raise UsageError("run_python can only be called inside a run.")


async def execute_script(parent: RunContext, invocation: ToolInvocation) -> ToolResult:
    call, executor = invocation.call, parent.executor
    context = parent.create_script_context(call.id)
    state, steps = context.state, context.state.script_steps
    start_time = executor.get_time()
    code, tool_names = remove_code_fence(call.args["code"]), parent.config.script_tool_names
    tools = {
        function_name: parent.config.tools.find(name)
        for function_name, name in tool_names.items()
        if function_name in code
    }
    effect_names = [name for name, each in tools.items() if each and not each.read_only]
    if not steps and (error_text := check_generators(code, effect_names)):
        return ToolResult.from_error(error_text)
    script = Script(
        parent.state.compute_call_key(call.id),
        code,
        parent.state.responses[-1].at,
        tool_names,
        [_build_exchange(context, step) for step in steps[:-1]],
    )
    dispatcher = Dispatcher(context)
    await dispatcher.update_enabled_tools()
    try:
        outcome = await executor.advance_script(context, script)
        if steps:
            # Only the last recorded step can be open. It runs only if the replay reaches it.
            await _finish_replay(context, dispatcher, script, outcome)
            outcome = await executor.advance_script(context, script) if outcome.calls else outcome
            _check_replay(context, outcome, has_diverged=outcome.has_diverged)
        while outcome.calls:
            await _record_step(context, dispatcher, outcome)
            await _execute_step(context, dispatcher, script)
            outcome = await executor.advance_script(context, script)
            _check_replay(context, outcome, has_diverged=outcome.has_diverged)
    finally:
        executor.close_script(script)
    result = _build_result(state, outcome)
    result.redact(invocation.redactor)
    result.start_time, result.end_time = start_time, executor.get_time()
    return result


async def _finish_replay(
    context: RunContext, dispatcher: Dispatcher, script: Script, outcome: ScriptOutcome
) -> None:
    if not outcome.is_crashed:
        expected = _get_script_calls(context.state.script_steps[-1])
        _check_replay(context, outcome, has_diverged=outcome.calls != expected)
        await _execute_step(context, dispatcher, script)


def _check_replay(context: RunContext, outcome: ScriptOutcome, *, has_diverged: bool) -> None:
    if has_diverged:
        assert context.parent
        pending_id = context.parent.state.get_pending_id(context.state.path[-1])
        version = context.state.script_steps[0].sandbox_version
        names = sorted({call.name for call in context.state.calls.values()})
        sandbox = f" and pydantic-monty {version}" if version != outcome.sandbox_version else ""
        raise ToolsChangedError(
            f"The script of call {pending_id!r} made other calls on replay than it did at first, "
            f"so it was stopped. Restore its tools {names}{sandbox}, or deny that call."
        )


async def _record_step(context: RunContext, dispatcher: Dispatcher, outcome: ScriptOutcome) -> None:
    state = context.state
    # The ids are unique across scripts, for clients that show calls in one list.
    calls = [
        ToolCall(each.name, each.args, f"{state.path[-1]}.{number}")
        for number, each in enumerate(outcome.calls, len(state.calls) + 1)
    ]
    step = ScriptStep(len(state.script_steps) + 1, calls, dispatcher.get_fingerprints(calls))
    if not state.script_steps:
        step.sandbox_version = outcome.sandbox_version
    await context.emitter.emit(step, defer_write=True)


async def _execute_step(context: RunContext, dispatcher: Dispatcher, script: Script) -> None:
    step = context.state.script_steps[-1]
    tools = (context.config.tools.find(call.name) for call in step.calls)
    if context.find_approver() and any(each and each.approval for each in tools):
        context.executor.close_script(script)  # No worker waits for a person. It replays later.
    await dispatcher.execute_tool_calls()
    script.exchanges.append(_build_exchange(context, step))


def _get_script_calls(step: ScriptStep) -> list[ScriptCall]:
    return [ScriptCall(call.name, call.args) for call in step.calls]


def _build_exchange(context: RunContext, step: ScriptStep) -> ScriptExchange:
    replies = [_build_reply(context, context.state.results[call.id]) for call in step.calls]
    return ScriptExchange(_get_script_calls(step), replies)


def _build_reply(context: RunContext, result: CallResult) -> ScriptReply:
    """Return the result as a journal would, so that a replay receives the same value."""
    if result.is_error or result.images or result.files:
        return ScriptReply(result.text, result.is_error)
    value = to_jsonable(result.result)
    if isinstance(value, str) and (source := context.config.tools.find(result.name)):
        # An MCP server, a cache hook or a person may supply the JSON of a typed result as text.
        with suppress(msgspec.DecodeError):
            data = msgspec.json.decode(value)
            schema = build_return_schema(source)
            kinds = {str(each.get("type", "string")) for each in get_alternatives([schema], schema)}
            value = value if not kinds or any("string" in kind for kind in kinds) else data
    return ScriptReply(value, False)


def _build_result(state: RunState, outcome: ScriptOutcome) -> ToolResult:
    results = state.results.values()
    notes = [f"[{each.name}: {each.text:.300}]" for each in results if _is_reused(each)]
    if outcome.error:
        notes += [outcome.error, describe_effects(state) or "No call with effects ran."]
    elif state.approval_counts:
        decisions = (describe_decision(state, call) for call in state.calls.values())
        notes += [f"[{decision}]" for decision in decisions if decision]
    # Truncation keeps the start of a long result, which must then be the notes.
    is_long = len(outcome.output) > LONG_OUTPUT_CHARS
    lines = [*notes, outcome.output] if is_long else [outcome.output, *notes]
    text = "\n".join(filter(None, lines)) or "The script finished and printed nothing."
    result = ToolResult.from_error(text) if outcome.error else ToolResult.from_value(text)
    result.images = tuple(image for each in results for image in each.images)
    result.files = tuple(file for each in results for file in each.files)
    return result


def _is_reused(result: CallResult) -> bool:
    return not result.ran and result.text.startswith(REUSED_RESULT_PREFIX)
