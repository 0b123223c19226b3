"""The agent loop: request a response, execute its calls, and repeat until one is final.

The loop awaits only its executor, and reads its position from the run state. Starting and
resuming are therefore the same code, and a finished run returns its output again.
"""

from typing import Any

from msgspec.structs import replace

from ferrule.completion.call_pairing import (
    assign_unique_ids,
    get_call_ids,
)
from ferrule.completion.interfaces import CompletionRequest, CompletionResult
from ferrule.completion.validation import check_tool_choice
from ferrule.errors import (
    ArgumentError,
    BudgetError,
    CallbackError,
    ContextOverflowError,
    FerruleError,
    Paused,
    ReplyError,
    StepLimitError,
    ToolsChangedError,
)
from ferrule.events import CallResult, ModelResponded, Retry, RunEnded, RunResumed, RunStarted
from ferrule.messages import Message, copy_json
from ferrule.runtime.approvals import Decisions, list_undecided_calls
from ferrule.runtime.config import AgentConfig
from ferrule.runtime.dispatcher import Dispatcher
from ferrule.runtime.executor import RunContext
from ferrule.runtime.invocation import WITHHELD_NOTICE, ToolResult
from ferrule.runtime.request_builder import RequestBuilder
from ferrule.runtime.run_state import RunState
from ferrule.runtime.transcript import (
    build_step_messages,
    describe_interrupted_call,
    describe_skipped_call,
)
from ferrule.runtime.turns import build_current_turn, build_earlier_messages
from ferrule.tools import Tool
lazy from ferrule.runtime.decisions import check_decisions, record_decisions


async def run_agent(
    context: RunContext, started: RunStarted | None, decisions: Decisions | None = None
) -> Any:
    """Start the run in `context.state` with `started`, or resume it. Return its output."""
    state, emitter, conversation = context.state, context.emitter, context.conversation
    decided_calls = await check_decisions(context, decisions) if decisions else []
    if state.is_done:
        return await _build_output(context)
    turn = 0 if context.parent else conversation.turn
    referenced_runs = conversation.get_referenced_ids() if turn else []
    try:
        if state.started:
            await emitter.emit(RunResumed(context.config.model.backend.name, turn, referenced_runs))
        else:
            assert started
            started.turn, started.referenced_runs = turn, referenced_runs
            await emitter.emit(started)
        if decisions:
            await record_decisions(context, decisions, decided_calls)
        if state.superseded_ids:
            await _close_superseded_calls(context)
        output = await AgentLoop(context).run_steps()
        await emitter.emit(RunEnded("done"))
        return output
    except Paused as pause:
        # A pause that cannot be stored cannot be resumed, so a `JournalError` replaces it.
        await emitter.emit(_create_end_event(context, pause))
        raise
    except BaseException as error:
        emitter.emit_final(_create_end_event(context, error))
        raise


class AgentLoop:
    """The steps of one agent in a run. Each sub-agent has its own."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._config = context.config
        self._state = context.state
        self._builder = RequestBuilder(context)
        self._dispatcher = Dispatcher(context)
        self._used_ids: set[str] = set()

    async def run_steps(self) -> Any:
        context, state, dispatcher = self._context, self._state, self._dispatcher
        await self._load_input()
        is_resumed = bool(state.responses)
        if is_resumed:
            await dispatcher.update_enabled_tools()
        response = state.responses[-1] if is_resumed else await self._request_response(False)
        while True:
            if response.message.tool_calls:
                await dispatcher.execute_tool_calls()
            elif response.feedback:
                await context.emitter.emit(Retry(response.feedback))
            if self._is_final(response):
                return await _build_output(context)
            response_error = self._get_response_error(response)
            dispatcher.failure_tracker.end_step(response_error)
            if is_resumed:
                # The steps before the resume are added now that their results are final.
                self._builder.add_messages(build_current_turn(state).step_messages)
                is_resumed = False
            else:
                self._builder.add_messages(build_step_messages(state, response))
            response = await self._request_response(force_output=bool(response_error))

    async def _load_input(self) -> None:
        """Give the request builder every message up to the question of the current turn."""
        context, state = self._context, self._state
        other_turns = () if context.parent else context.conversation.turns
        turn = build_current_turn(state)
        messages = build_earlier_messages(state, turn, other_turns) + turn.input_messages
        self._used_ids = get_call_ids(messages) | state.calls.keys()
        if not context.parent:
            context.window.load_all_messages = context.conversation.load_all_messages
        await self._builder.add_input(messages)

    async def _request_response(self, force_output: bool) -> ModelResponded:
        context, dispatcher = self._context, self._dispatcher
        step = len(self._state.responses) + 1
        context.executor.raise_if_cancelled()
        _check_limits(context, step)
        await dispatcher.update_enabled_tools()
        tool_choice = self._get_tool_choice(force_output)
        start_time = context.executor.get_time()
        result = await self._request_within_window(step, tool_choice)
        message = result.message
        message.tool_calls = assign_unique_ids(message.tool_calls, self._used_ids)
        if message.usage.input_tokens:
            self._builder.calibrate_budget(message.usage.input_tokens)
        else:
            for each in context.get_lineage():
                if each.config.limits.token_budget:
                    each.state.token_count += self._builder.estimate_tokens()
        feedback = result.feedback or await self._check_response(message, tool_choice)
        response = ModelResponded(
            step,
            message,
            context.executor.get_time() - start_time,
            feedback,
            dispatcher.get_fingerprints(message.tool_calls),
            result.model,
        )
        await context.emitter.emit(response, defer_write=dispatcher.can_defer_write(message))
        return response

    async def _request_within_window(self, step: int, tool_choice: Any) -> CompletionResult:
        context, config, dispatcher = self._context, self._config, self._dispatcher
        while True:
            completion = CompletionRequest(
                config.model,
                await self._builder.build_request(dispatcher.tools, tool_choice),
                dispatcher.tools.callable,
                # No call starts before the hooks have seen it, or against a forced choice.
                None if context.hooks.hooks or tool_choice != "auto" else dispatcher.start_early,
                config.output_tool,
            )
            try:
                return await context.executor.request_completion(context, completion, step)
            except ContextOverflowError as error:
                if not await self._builder.reduce_budget():
                    raise
                await context.emitter.emit(Retry(str(error)))

    def _get_tool_choice(self, force_output: bool) -> Any:
        config, tools = self._config, self._dispatcher.tools.declared
        choice = config.tool_choice
        has_tools = tools.tools or config.tools.hosted_tools or config.code_tool
        if config.output_tool and (force_output or choice == "none" or not has_tools):
            return config.output_tool
        if choice in ("auto", "none"):
            return choice
        # A forced choice applies until one call has run. Otherwise the run could never end.
        is_available = (
            tools.find(choice.name) is choice if isinstance(choice, Tool) else tools.tools
        )
        has_run = any(
            result.ran or self._state.get_pause_reasons(id)
            for id, result in self._state.results.items()
        )
        return choice if is_available and not has_run else "auto"

    async def _check_response(self, message: Message, tool_choice: Any) -> str:
        """Return the error text for the model if `message` has no call and is not an answer."""
        output_tool = self._config.output_tool
        is_forced = tool_choice not in ("auto", "none") and tool_choice is not output_tool
        if is_forced and (error_text := check_tool_choice(message.tool_calls, tool_choice)):
            problem = f"The call was not run. {error_text}"
            message.tool_calls = [replace(call, problem=problem) for call in message.tool_calls]
            return "" if message.tool_calls else error_text
        if message.tool_calls:
            return ""
        if message.finish == "length":
            raise ReplyError(
                "The answer reached the token limit. Increase max_tokens, or ask for less. "
                f"It ended with: {message.content[-200:]!r}"
            )
        try:
            if output_tool:
                await self._context.executor.parse_output(self._context, output_tool, message)
        except ArgumentError as error:
            return str(error)
        return ""

    def _is_final(self, response: ModelResponded) -> bool:
        calls, output_tool = response.message.tool_calls, self._config.output_tool
        if response.feedback or not calls:
            return not response.feedback
        is_output_call = output_tool and calls[0].name == output_tool.name
        if is_output_call and not self._state.results[calls[0].id].is_error:
            return True
        return find_direct_result(self._config, self._state) is not None

    def _get_response_error(self, response: ModelResponded) -> str:
        """Return why `response` as a whole was unusable, or ""."""
        calls, output_tool = response.message.tool_calls, self._config.output_tool
        if not calls:
            return response.feedback
        if output_tool and all(call.name == output_tool.name for call in calls):
            return self._state.results[calls[0].id].text
        return ""


async def _build_output(context: RunContext) -> Any:
    """Return the output of a run whose last response is final."""
    config, state = context.config, context.state
    message = state.responses[-1].message
    if direct_result := find_direct_result(config, state):
        return direct_result.result
    if config.output_tool is None:
        return copy_json(message.tool_calls[0].args) if message.tool_calls else message.content
    try:
        return await context.executor.parse_output(context, config.output_tool, message)
    except ArgumentError as error:
        raise ToolsChangedError(f"The stored answer does not match output_type: {error}") from None


def find_direct_result(config: AgentConfig, state: RunState) -> CallResult | None:
    for call in state.responses[-1].message.tool_calls:
        result = state.results[call.id]
        tool = config.tools.find(result.name)
        has_value = result.ran and not (result.is_error or result.text.endswith(WITHHELD_NOTICE))
        if tool and tool.return_direct and has_value:
            return result
    return None


def _check_limits(context: RunContext, step: int) -> None:
    if step > context.config.limits.max_steps:
        raise StepLimitError(
            f"Run exceeded max_steps={context.config.limits.max_steps} without a final response. "
            "Increase max_steps or inspect error.messages."
        )
    for each in context.get_lineage():
        limits, state = each.config.limits, each.state
        if limits.max_total_steps and state.step_count >= limits.max_total_steps:
            raise BudgetError(
                f"Run reached max_total_steps={limits.max_total_steps}, including sub-agents, "
                "without a final response. Increase max_total_steps."
            )
        if limits.token_budget and state.token_count >= limits.token_budget:
            raise BudgetError(
                f"Run used {state.token_count} tokens without a final response. "
                f"Increase token_budget={limits.token_budget}."
            )


async def _close_superseded_calls(context: RunContext) -> None:
    """Close the calls that a later turn was told did not run, since it may have repeated them."""
    state = context.state
    for call in state.get_open_calls():
        if call.id in state.superseded_ids and call.id not in state.start_counts:
            has_started = state.has_started(call)
            text = (
                describe_interrupted_call(state, call)
                if has_started
                else describe_skipped_call(call)
            )
            result = ToolResult.from_error(text, ran=False, unknown_outcome=has_started)
            await context.emitter.emit(result.create_event(call), defer_write=True)


def _create_end_event(context: RunContext, error: BaseException) -> RunEnded:
    if isinstance(error, Paused):
        return RunEnded("paused", pending=[replace(c, args=copy_json(c.args)) for c in error.calls])
    # Calls that were pending before this error stay listed, so that someone decides on them.
    pending = list(error.pending_calls) if isinstance(error, FerruleError) else []
    pending = pending or list_undecided_calls(context.emitter.log.run_id, context.state)
    if not isinstance(error, Exception):
        return RunEnded("paused" if pending else "cancelled", pending=pending)
    # A hook's exception may quote the text that the hook had to mask.
    text = str(error).partition(": ")[0] if isinstance(error, CallbackError) else str(error)
    return RunEnded("paused" if pending else "failed", type(error).__name__, text, pending)
