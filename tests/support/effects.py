"""A world with effects, and a model that believes what it is told, for the state machine.

Effects and false statements are appended to a file, so that they survive a killed process.
"""

import asyncio
import json
import os
import re
import signal
from collections import Counter
from contextlib import closing
from itertools import count, islice

from support.processes import create_killer

import ferrule
from ferrule import Agent, ModelError, NetworkError, Paused, UsageError, tool
from ferrule.testing import ScriptedModel, call

MAX_ATTEMPTS_PER_TURN = 2
HOOK_NAMES = ["before_model_request", "after_model_response", "before_tool_call", "after_tool_call"]


class World:
    def __init__(self, log_path, journal):
        self.journal = journal
        self.uses_scripts = False
        self.log_path = log_path
        self.log_path.touch()
        self.tool_faults = []
        """What each of the next tool calls does instead of succeeding."""
        self.is_model_stubborn = False
        """Whether the model also repeats a call that is pending or may have taken effect."""

    def drive_run(self, fault, method_name, argument, options):
        """Run or resume with a new agent while `fault` happens. Return the pending calls."""
        kind, detail = fault or (None, None)
        self.tool_faults = {"tool": detail, "kill in tool": [detail]}.get(kind, []).copy()
        agent = self._create_agent(kind, detail)
        try:
            if kind == "close stream":
                method = agent.stream if method_name == "run" else agent.stream_resume
                with closing(method(argument, **options)) as events:
                    list(islice(events, detail))
            elif kind == "fallback":
                asyncio.run(getattr(agent, f"a{method_name}")(argument, **options))
            else:
                getattr(agent, method_name)(argument, **options)
        except Paused as pause:
            return pause.calls
        except UsageError as error:
            assert any(
                text in str(error)
                for text in ("already run", "no run", "has started", "already decided")
            )
        except ModelError, ferrule.StepLimitError, KeyboardInterrupt:
            pass
        except ferrule.FerruleError as error:
            assert "the hook failed" in str(error)
        return []

    def _create_agent(self, kind, detail):
        replies = [self.respond] * 30
        model, options = ScriptedModel(*replies), {"code_mode": True}
        if kind in ("outage", "fallback"):
            primary = ScriptedModel(*replies[:detail], *[NetworkError("the provider is down")] * 30)
            model = primary.with_fallbacks([model]) if kind == "fallback" else primary
        elif kind == "kill at event":
            options["on_event"] = create_killer(detail)
        elif kind in HOOK_NAMES:
            options["hooks"] = [create_failing_hooks(kind, detail)]
        return Agent(model, self._create_tools(), journal=self.journal, **options)

    def _create_tools(self):
        @tool(approval=True)
        def pay(invoice: int):
            return self._apply_effect("pay", invoice)

        @tool
        def ship(invoice: int):
            return self._apply_effect("ship", invoice)

        @tool(read_only=True)
        def look_up(invoice: int):
            return "found"

        return [pay, ship, look_up]

    def count_effects(self):
        return Counter(tuple(data) for kind, data in self._read_log() if kind == "effect")

    def get_false_statements(self):
        return [data for kind, data in self._read_log() if kind == "false"]

    def respond(self, request):
        """Call each tool that a user asked for, again if it failed or did not run."""
        statuses = self._read_statuses(request.messages)
        self._check_statuses(statuses, request.messages)
        last_user_index = max(i for i, m in enumerate(request.messages) if m.role == "user")
        attempts = Counter(
            intent
            for message in request.messages[last_user_index:]
            for each in message.tool_calls
            for intent in get_intents(each)
        )
        requested = re.findall(
            r"(pay|ship|look_up) (\d+)", request.messages[last_user_index].content
        )
        blocking = {"done"} if self.is_model_stubborn else {"done", "unknown"}
        intents = []
        for intent in dict.fromkeys((name, int(number)) for name, number in requested):
            known = statuses.get(intent, [])
            is_waiting = known[-1:] == ["pending"] and not self.is_model_stubborn
            if not (blocking & {*known} or is_waiting) and attempts[intent] < MAX_ATTEMPTS_PER_TURN:
                intents.append(intent)
        if intents and self.uses_scripts:
            lines = [f"print({name}(invoice={invoice}))" for name, invoice in intents]
            return call("run_python", code="\n".join(lines))
        return [call(name, invoice=invoice) for name, invoice in intents] or "Finished."

    def _apply_effect(self, name, invoice):
        fault = self.tool_faults.pop(0) if self.tool_faults else None
        if fault == "refused":
            raise ConnectionRefusedError("connection refused")
        if fault not in ("timeout before", "kill before"):
            self._append_log("effect", [name, invoice])
        if fault in ("timeout before", "timeout after"):
            raise RuntimeError("the request did not finish") from TimeoutError("timed out")
        if fault in ("kill before", "kill after"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "interrupt":
            raise KeyboardInterrupt
        return f"{name} {invoice} succeeded"

    def _read_statuses(self, messages):
        calls = {each.id: each for message in messages for each in message.tool_calls}
        statuses = {}
        for message in messages:
            if message.role == "tool":
                for intent, status in read_claims(calls[message.tool_call_id], message.content):
                    statuses.setdefault(intent, []).append(status)
        return statuses

    def _check_statuses(self, statuses, messages):
        effects = self.count_effects()
        for intent in effects.keys() | statuses.keys():
            known = Counter(statuses.get(intent, ()))
            is_false = known["done"] and not effects[intent]
            if is_false or (effects[intent] > known["done"] and not known["unknown"]):
                transcript = [message.content for message in messages]
                self._append_log("false", f"{intent} ran {effects[intent]} times: {transcript}")

    def _append_log(self, kind, data):
        with self.log_path.open("a") as file:
            print(json.dumps([kind, data]), file=file)

    def _read_log(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines()]


def get_intents(tool_call):
    if tool_call.name != "run_python":
        return [(tool_call.name, tool_call.args.get("invoice"))]
    return [
        (name, int(n)) for name, n in re.findall(r"(\w+)\(invoice=(\d+)", tool_call.args["code"])
    ]


def read_claims(tool_call, text):
    """Yield each (intent, status) that the result `text` of `tool_call` states."""
    for name, invoice in set(re.findall(r"(pay|ship) (\d+) succeeded", text)):
        yield (name, int(invoice)), "done"
    for name, invoice in re.findall(r"earlier attempt of (\w+)\(invoice=(\d+)", text):
        yield (name, int(invoice)), "unknown"
    for intent in get_intents(tool_call):
        if "ran and succeeded" in text and tool_call.name != "run_python":
            yield intent, "done"
        if "may have taken effect" in text:
            yield intent, "unknown"
        elif "pending" in text:
            yield intent, "pending"
        elif "succeeded" not in text:
            yield intent, "not run"
    for name, invoice, status in re.findall(r"^- (\w+)\(invoice=(\d+)\): (.*)", text, re.M):
        yield from read_claims(call(name, invoice=int(invoice)), status)


def create_failing_hooks(method_name, success_count):
    call_numbers = count()

    def fail(self, *args):
        if next(call_numbers) == success_count:
            raise RuntimeError("the hook failed")

    return type("FailingHooks", (ferrule.Hooks,), {method_name: fail})()
