"""Run a script in a pydantic-monty worker process, which has no access to the system."""

import atexit
import os
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cache
from threading import Lock
from typing import Any

from ferrule.errors import UsageError, require_extra
from ferrule.runtime.code_mode.script import (
    MAX_CALLS,
    MAX_MEMORY_BYTES,
    MAX_OUTPUT_CHARS,
    MAX_SECONDS,
    PARALLEL_FUNCTION_NAME,
    Script,
    ScriptCall,
    ScriptExchange,
    ScriptOutcome,
)
from ferrule.runtime.code_mode.values import MAX_VALUE_BYTES, check_arguments, measure_value
from ferrule.serialization import render_result, to_jsonable

with require_extra("code", "Code mode"):
    import pydantic_monty as monty

MAX_WORKERS = 256
"""A script keeps its worker during tool calls, so a cap near the CPU count would serialize runs."""
MAX_ERROR_CHARS = 4000


@cache
def _create_pool() -> tuple[monty.Monty, int]:
    """Return the worker pool, and the id of the process that owns it."""
    pool = monty.Monty(max_processes=MAX_WORKERS, request_timeout=MAX_SECONDS + 5).__enter__()
    process_id = os.getpid()

    @atexit.register
    def close_pool() -> None:
        if os.getpid() == process_id:
            pool.__exit__(None, None, None)

    return pool, process_id


def _get_pool() -> monty.Monty:
    pool, process_id = _create_pool()
    if process_id != os.getpid():  # Monty's threads do not survive a fork, so a call would hang.
        raise UsageError(
            "Code mode cannot run in a process that was forked after its parent ran a script. "
            'Fork before the first script, or use the "spawn" or "forkserver" start method.'
        )
    return pool


class SandboxSession:
    """One execution of a script. A new session replays `Script.exchanges` from the start."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._lock = Lock()
        self._is_closed = False
        self._snapshot: Any = None
        self._calls: list[ScriptCall] = []
        self._exchange_count = 0
        self._call_count = 0
        self._value_bytes = 0
        self._output = ""

    def advance(self, script: Script) -> ScriptOutcome:
        """Answer the exchanges not yet answered, and run until the next calls or the end."""
        try:
            with self._lock:
                outcome = self._run_script(script)
        finally:
            if self._is_closed:
                self.close()
        outcome.sandbox_version = monty.__version__
        return outcome

    def close(self) -> None:
        """Release the worker. If `advance` is running on another thread, it does so on return."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            try:
                with suppress(monty.MontyError):
                    self._resources.close()
            finally:
                self._lock.release()

    def _run_script(self, script: Script) -> ScriptOutcome:
        try:
            if self._snapshot is None:
                self._run_to_calls(script, self._start_script(script))
            while self._exchange_count < len(script.exchanges):
                exchange = script.exchanges[self._exchange_count]
                if self._calls != exchange.calls:
                    return ScriptOutcome(has_diverged=True)
                self._exchange_count += 1
                self._run_to_calls(script, self._snapshot.resume(self._build_reply(exchange)))
            if self._call_count > MAX_CALLS:
                return self._create_failure(f"The script exceeded the limit of {MAX_CALLS} calls.")
            if self._value_bytes > MAX_VALUE_BYTES:
                return self._create_failure(
                    "The script's arguments and last expression exceeded the limit of "
                    f"{MAX_VALUE_BYTES >> 20} MB."
                )
            if self._calls:
                return ScriptOutcome(self._calls)
            if (value := self._snapshot.output) is not None:
                self._write_output("", render_result(value)[0])
            return ScriptOutcome(output=self._get_output())
        except monty.MontyCrashedError as error:
            cause = f"exceeded {MAX_SECONDS} seconds" if error.timed_out else "was killed"
            failure = self._create_failure(f"The script's process {cause}.")
            failure.is_crashed = True
            return failure
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            text = error.display().replace("feed time limit", "the script's time limit")
            failure = self._create_failure(text)
            failure.has_diverged = self._exchange_count < len(script.exchanges)
            return failure
        except monty.MontyError as error:
            return self._create_failure(str(error))

    def _start_script(self, script: Script) -> Any:
        session = _get_pool().checkout(
            script_name="script.py",
            limits={
                "max_feed_duration_secs": MAX_SECONDS,
                "max_memory": MAX_MEMORY_BYTES,
                "max_suspensions": 4 * MAX_CALLS,
            },
            os_policy={
                "datetime": datetime.fromtimestamp(script.timestamp, UTC),
                "random_start": {"seed": int(script.key[:12], 16)},
                "sleep": "zero",
            },
        )
        self._resources.enter_context(session)
        # A function must be bound to a name before the script can use it as a value.
        names = (*script.tool_names, PARALLEL_FUNCTION_NAME)
        functions = {name: _create_placeholder(name) for name in names if name in script.code}
        return session.feed_start(script.code, inputs=functions, print_callback=self._write_output)

    def _run_to_calls(self, script: Script, snapshot: Any) -> None:
        """Resume `snapshot` until it calls tools, completes or exceeds `MAX_VALUE_BYTES`."""
        self._calls = []
        while not isinstance(snapshot, monty.MontyComplete):
            if not isinstance(snapshot, monty.FunctionSnapshot) or snapshot.is_os_function:
                snapshot = snapshot.resume_auto()  # With no handler, this refuses the access.
                continue
            self._value_bytes += measure_value((snapshot.args, snapshot.kwargs))
            if self._value_bytes > MAX_VALUE_BYTES:
                break
            try:
                self._calls = _parse_calls(script, snapshot)
            except (NameError, TypeError) as error:
                snapshot = snapshot.resume({"exception": error})
                continue
            if self._calls:
                break
            snapshot = snapshot.resume({"return_value": []})
        else:
            self._value_bytes += measure_value(snapshot.output)
        self._snapshot = snapshot
        self._call_count += len(self._calls)

    def _build_reply(self, exchange: ScriptExchange) -> Any:
        for reply in exchange.replies:
            if reply.is_error:
                return {"exception": RuntimeError(reply.value)}
        values = [reply.value for reply in exchange.replies]
        is_parallel = self._snapshot.function_name == PARALLEL_FUNCTION_NAME
        return {"return_value": values if is_parallel else values[0]}

    def _write_output(self, stream: str, text: str) -> None:
        if len(self._output) <= MAX_OUTPUT_CHARS:
            self._output += text[: MAX_OUTPUT_CHARS + 1]

    def _get_output(self) -> str:
        if len(self._output) <= MAX_OUTPUT_CHARS:
            return self._output.rstrip()
        notice = f"[Output truncated at {MAX_OUTPUT_CHARS} characters.]"
        return f"{self._output[:MAX_OUTPUT_CHARS]}\n{notice}"

    def _create_failure(self, error_text: str) -> ScriptOutcome:
        if len(error_text) > MAX_ERROR_CHARS:  # Either end may have the line or the message.
            half = MAX_ERROR_CHARS // 2
            error_text = f"{error_text[:half]}\n[...]\n{error_text[-half:]}"
        return ScriptOutcome(output=self._get_output(), error=error_text)


def _create_placeholder(name: str) -> Any:
    def placeholder() -> None:
        """Never called: the sandbox suspends at a call to it, and reports its name."""

    placeholder.__name__ = name
    return placeholder


def _parse_calls(script: Script, snapshot: Any) -> list[ScriptCall]:
    name = snapshot.function_name
    if name != PARALLEL_FUNCTION_NAME:
        call = _create_call(script, name, snapshot.kwargs)
        if snapshot.args:
            raise TypeError(f"{name}() takes keyword arguments only")
        return [call]
    match [*snapshot.args, *snapshot.kwargs.values()]:
        case [list(pairs) | tuple(pairs)] if all(map(_is_name_and_arguments, pairs)):
            return [_create_call(script, *pair) for pair in pairs]
    raise TypeError(f'{name}() takes one list of pairs, such as [("function_name", {{"x": 1}})]')


def _is_name_and_arguments(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and list(map(type, pair)) == [str, dict]


def _create_call(script: Script, function_name: str, args: dict[str, Any]) -> ScriptCall:
    if function_name not in script.tool_names:
        raise NameError(f"name {function_name!r} is not defined")
    check_arguments(function_name, args, script.code)
    return ScriptCall(script.tool_names[function_name], to_jsonable(args))
