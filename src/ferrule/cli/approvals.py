"""Prompt the user for a decision on each pending call."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from threading import Lock
from typing import Any
from unicodedata import normalize

from msgspec import Struct

from ferrule.agent import Agent
from ferrule.cli.stdin import is_interactive, read_line
from ferrule.cli.streams import format_json_line, print_message, print_warning
from ferrule.errors import Paused, UsageError
from ferrule.events import PendingCall
from ferrule.result import Result
from ferrule.runtime.approvals import Approval
lazy from ferrule.dialects.arguments import resolve_edited_numbers
lazy from ferrule.dialects.json_parser import ParseError, parse_json

_YES_ANSWERS = ("y", "yes", "是", "好", "同意")
_NO_ANSWERS = ("", "n", "no", "否", "不")
_EDIT_ANSWERS = ("e", "edit", "改", "修改")
_RESULT_ANSWERS = ("r", "result")

_PROMPTS = {
    "approval": "Run it? [y/N, e to edit, or a reason to deny] ",
    "unknown_outcome": "Run it again? [y/N, e to edit, r to give its result, or a reason to deny] ",
    "external": "Give its result? [y/N, or a reason to deny] ",
}


class UserDecisions(Struct):
    """Decisions by pending id."""

    approved: list[str] = []
    edited: dict[str, Mapping[str, Any]] = {}
    denied: dict[str, str] = {}
    results: dict[str, str] = {}

    def build_resume_keywords(self, pending_calls: Iterable[PendingCall]) -> dict[str, Any]:
        approve: Any = self.approved
        if self.edited:
            # `approve` is either ids or arguments by id, so the other calls repeat their own.
            arguments = {call.id: call.args for call in pending_calls if call.id in self.approved}
            if unknown_ids := [call_id for call_id in self.approved if call_id not in arguments]:
                raise UsageError(f"Call {unknown_ids[0]!r} is not pending. Omit it.")
            approve = arguments | self.edited
        return {"approve": approve, "deny": self.denied, "results": self.results}


class ApprovalPrompt:
    """Asks about pending calls, as an `on_approval` callback or after a pause."""

    def __init__(self, get_agent: Callable[[], Agent[Any, Any]]) -> None:
        self._get_agent = get_agent
        self._lock = Lock()  # Concurrent sub-agents share one terminal.
        self._was_edited = False
        """Whether the latest decision was an edit, which the run may reject."""
        self._drafts: dict[str, str] = {}

    def request_approval(self, call: PendingCall) -> Approval | bool | str:
        """The `on_approval` callback. The end of input denies the call."""
        with self._lock, suppress(EOFError):
            return self._read_decision(call)
        return False

    def run_to_completion(
        self, start: Callable[[], Result[Any]], resume: Callable[..., Result[Any]]
    ) -> Result[Any]:
        """Call `start`, then `resume` after each pause. If input ends, raise the `Paused`."""
        self._drafts.clear()
        self._was_edited = False
        run_id, decisions = "", UserDecisions()
        calls: Sequence[PendingCall] = ()
        while True:
            try:
                if not run_id:
                    return start()
                return resume(run_id, **decisions.build_resume_keywords(calls))
            except Paused as pause:
                run_id, calls, decisions = pause.run_id, pause.calls, self._collect_decisions(pause)
            except UsageError as error:
                # In a pipe, the next line answers another prompt, so asking again is unsafe.
                if not (self._was_edited and is_interactive()):
                    raise
                print_warning(str(error))
                decisions.edited.clear()
                run_id, self._was_edited = run_id or error.run_id, False

    def _collect_decisions(self, pause: Paused) -> UserDecisions:
        decisions = UserDecisions()
        with suppress(EOFError):
            for call in pause.calls:
                match self._read_decision(call):
                    case Approval(args=Mapping() as args):
                        decisions.edited[call.id] = args
                        break  # Validate the edit before the next prompt.
                    case True:
                        decisions.approved.append(call.id)
                    case str(answer) if _requests_result(call, answer):
                        decisions.results[call.id] = read_line("Result: ")
                    case reason:
                        decisions.denied[call.id] = reason if isinstance(reason, str) else ""
        if decisions == UserDecisions():
            raise pause
        return decisions

    def _read_decision(self, call: PendingCall) -> Approval | bool | str:
        """Return an edit, a bool, or any other text that the user typed."""
        self._was_edited = False
        # JSON escapes prevent a newline in an argument from forging another argument or a prompt.
        arguments = json.dumps(call.args, ensure_ascii=False, indent=2)
        print_message(f"{call.name} ({call.id}) {call.why}:\n{arguments}")
        while True:
            answer = read_line(_PROMPTS[call.reason]).strip()
            keyword = _normalize_answer(answer)
            if keyword in _NO_ANSWERS:
                return False
            if call.reason == "external":
                return "r" if keyword in _YES_ANSWERS else answer
            if keyword not in _EDIT_ANSWERS:
                return keyword in _YES_ANSWERS or answer
            if (args := self._read_arguments(call)) is not None:
                self._was_edited = True
                return Approval(args=args)

    def _read_arguments(self, call: PendingCall) -> dict[str, Any] | None:
        """Return the edited arguments, or None to ask for the decision again."""
        initial_text = self._drafts.get(call.id) or format_json_line(call.args)
        text = self._drafts[call.id] = read_line("Arguments: ", initial_text=initial_text)
        try:
            return resolve_arguments(self._get_agent(), call.name, parse_arguments(text))
        except UsageError as error:
            if not is_interactive():
                raise
            print_warning(str(error))
            return None


def parse_arguments(text: str) -> dict[str, Any]:
    """Return the JSON object in `text` with exact numbers, for `resolve_arguments`."""
    with suppress(ParseError):
        if isinstance(args := parse_json(text, exact=True), dict):
            return args
    raise UsageError('The edited arguments must be a JSON object, such as {"amount": 300}.')


def resolve_arguments(
    agent: Agent[Any, Any], tool_name: str, args: Mapping[str, Any]
) -> dict[str, Any]:
    toolsets = (config.all_tools.callable for config in agent.config.walk_configs())
    return resolve_edited_numbers(dict(args), tool_name, toolsets)


def _requests_result(call: PendingCall, answer: str) -> bool:
    return call.reason != "approval" and _normalize_answer(answer) in _RESULT_ANSWERS


def _normalize_answer(answer: str) -> str:
    return normalize("NFKC", answer).lower()  # A Chinese input method types full-width letters.
