"""The `Hooks` base class, and the order and type rules for applying a list of hooks."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from ferrule.completion.history import parse_history
from ferrule.errors import UsageError
from ferrule.events import CallResult
from ferrule.media import File, Image
from ferrule.messages import Message, ToolCall, copy_call, copy_json, copy_message
from ferrule.providers.backend import ModelRequest
from ferrule.serialization import render_result, to_jsonable
from ferrule.tools import Context, Tool

type MaybeAwaitable[T] = T | Awaitable[T]
type InvokeCallback = Callable[..., Awaitable[Any]]


class Hooks[Deps = Any]:
    """Intercepts a run. Override any method, sync or async. Returning None changes nothing."""

    def before_model_request(
        self, request: ModelRequest, context: Context[Deps]
    ) -> MaybeAwaitable[ModelRequest | Message | None]:
        """Return another request, or an assistant message to use without a request."""
        return None

    def after_model_response(
        self, message: Message, context: Context[Deps]
    ) -> MaybeAwaitable[Message | None]:
        """Return another assistant message."""
        return None

    def before_tool_call(
        self, call: ToolCall, context: Context[Deps]
    ) -> MaybeAwaitable[ToolCall | Message | None]:
        """Return another call, or `call.answer(value)` to skip it. `ToolError` rejects it."""
        return None

    def after_tool_call(
        self, call: ToolCall, result: CallResult, context: Context[Deps]
    ) -> MaybeAwaitable[CallResult | None]:
        """Return another result, such as `copy.replace(result, text=...)`."""
        return None


class HookChain:
    """The overridden methods of `hooks`. Each receives a copy of the previous one's output."""

    def __init__(self, hooks: Sequence[Hooks[Any]] = ()) -> None:
        for each in hooks:
            if not isinstance(each, Hooks):
                raise UsageError(f"hooks takes instances of a Hooks subclass, not {each!r}.")
            for name in dir(each):
                if (
                    name.startswith(("before_", "after_"))
                    and callable(getattr(each, name))
                    and not hasattr(Hooks, name)
                ):
                    raise UsageError(
                        f"{type(each).__name__}.{name} is not a hook. Rename it to one of "
                        f"{[name for name in vars(Hooks) if name[0] != '_']}."
                    )
        self.hooks = tuple(hooks)
        self.before_model_request = self._find_overrides("before_model_request")
        self.after_model_response = self._find_overrides("after_model_response")
        self.before_tool_call = self._find_overrides("before_tool_call")
        self.after_tool_call = self._find_overrides("after_tool_call")

    async def apply_to_request(
        self, invoke: InvokeCallback, request: ModelRequest, context: Context[Any]
    ) -> ModelRequest | Message:
        for hook in self.before_model_request:
            messages = [copy_message(message) for message in request.messages]
            given = replace(request, messages=messages, params=copy_json(request.params))
            returned = await invoke(hook, given, context)
            if isinstance(returned, Message):
                return _check_response(hook, returned)
            if returned is not None:
                request = _check_request(hook, returned, request.messages)
        return request

    async def apply_to_response(
        self, invoke: InvokeCallback, message: Message, context: Context[Any]
    ) -> Message:
        for hook in self.after_model_response:
            returned = await invoke(hook, copy_message(message), context)
            if returned is not None and returned != message:
                # `extra` may hold the provider's copy of text that the hook masked.
                message = replace(_check_response(hook, returned), extra=None, usage=message.usage)
        return message

    async def apply_to_call(
        self, invoke: InvokeCallback, call: ToolCall, context: Context[Any]
    ) -> ToolCall | Message:
        for hook in self.before_tool_call:
            returned = await invoke(hook, copy_call(call), context)
            if isinstance(returned, Message) and returned.role == "tool":
                if not isinstance(returned.content, str):
                    raise _create_type_error(hook, returned, "call.answer(value)")
                return returned
            if returned is not None:
                revised = _check_call(hook, returned)
                call = replace(call, name=revised.name, args=revised.args)
        return call

    async def apply_to_result(
        self, invoke: InvokeCallback, call: ToolCall, result: CallResult, context: Context[Any]
    ) -> CallResult:
        for hook in self.after_tool_call:
            given = replace(result, args=copy_json(result.args))
            rendered = render_result(result.result)
            returned = await invoke(hook, copy_call(call), given, context)
            if returned is None:
                continue
            if not (isinstance(returned, CallResult) and isinstance(returned.text, str)):
                raise _create_type_error(hook, returned, "copy.replace(result, text=<str>)")
            # `text` and `result` are two forms of one value, so masking one masks both.
            if returned.text == result.text:
                text, images, files = render_result(returned.result)
                if (text, images, files) != rendered:  # The hook may have mutated the value.
                    returned = replace(returned, text=text, images=images, files=files)
            elif returned.result is result.result:
                returned = replace(returned, result=_parse_like(returned.text, result.result))
            images, files = tuple(returned.images), tuple(returned.files)
            if not all(isinstance(each, Image | File) for each in (*images, *files)):
                raise _create_type_error(hook, returned, "a result with Image and File attachments")
            result = replace(returned, is_error=bool(returned.is_error), images=images, files=files)
        return result

    def _find_overrides(self, name: str) -> tuple[Callable[..., Any], ...]:
        methods = (getattr(each, name) for each in self.hooks)
        default = getattr(Hooks, name)
        return tuple(each for each in methods if getattr(each, "__func__", None) is not default)


def _parse_like(text: str, original: Any) -> Any:
    """Return `text` as JSON data if `original` was not a string and `text` is still JSON."""
    with suppress(msgspec.DecodeError):
        return text if isinstance(original, str) else msgspec.json.decode(text)
    return text


def _check_request(
    hook: Callable[..., Any], request: object, original_messages: list[Message]
) -> ModelRequest:
    if not (
        isinstance(request, ModelRequest)
        and request.messages
        and isinstance(request.tools, Sequence)
        and all(isinstance(each, Tool) for each in request.tools)
        and isinstance(request.params, dict)
    ):
        expected = "copy.replace(request, ...) with messages, a list of tools and a dict of params"
        raise _create_type_error(hook, request, expected)
    choice: object = request.tool_choice
    if not (isinstance(choice, Tool) or choice in ("auto", "none", "required")):
        chosen = next((each for each in request.tools if each.name == choice), None)
        if chosen is None:
            expected = "a request whose tool_choice is auto, none, required or one of its tools"
            raise _create_type_error(hook, request, expected)
        request = replace(request, tool_choice=chosen)
    if request.messages == original_messages:  # Comparing is much faster than parsing.
        return replace(request, messages=original_messages)
    return replace(request, messages=parse_history(request.messages))


def _check_response(hook: Callable[..., Any], message: Any) -> Message:
    if not (
        isinstance(message, Message)
        and message.role == "assistant"
        and isinstance(message.content, str)
        and (message.content.strip() or message.tool_calls)
    ):
        raise _create_type_error(hook, message, "a non-empty assistant Message")
    return replace(message, tool_calls=[_check_call(hook, call) for call in message.tool_calls])


def _check_call(hook: Callable[..., Any], call: Any) -> ToolCall:
    if not (isinstance(call, ToolCall) and isinstance(call.name, str) and type(call.args) is dict):
        raise _create_type_error(hook, call, "a ToolCall whose args is a dict")
    return replace(call, args=to_jsonable(call.args))


def _create_type_error(hook: Callable[..., Any], value: Any, expected: str) -> UsageError:
    return UsageError(
        f"{getattr(hook, '__qualname__', hook)} returned an invalid {type(value).__name__}. "
        f"Return None or {expected}, then resume the run."
    )
