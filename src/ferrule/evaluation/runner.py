"""Send the cases to a model concurrently, and score the responses."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from ferrule.agent import Agent
from ferrule.completion.history import parse_input
from ferrule.errors import (
    AuthenticationError,
    ModelError,
    NetworkError,
    QuotaError,
    ReplyError,
    UsageError,
)
from ferrule.evaluation.cases import Case, parse_case
from ferrule.evaluation.files import read_cases
from ferrule.evaluation.report import Report
from ferrule.evaluation.resume import compute_request_keys, open_resume_file
from ferrule.evaluation.scoring import CaseResponse, CaseScorer, Outcome
from ferrule.messages import Message
from ferrule.model import Model
from ferrule.providers.http_backend import HTTPBackend
from ferrule.threads import start_thread

MAX_CONCURRENCY = 256
MAX_CONSECUTIVE_OUTAGES = 8
"""After this many consecutive authentication, quota or network errors, no request is sent."""


def evaluate(
    cases: str | os.PathLike[str] | Iterable[Any],
    tools: Iterable[Any],
    model: Model | str = "local",
    *,
    dialect: str = "auto",
    instructions: str | None = None,
    concurrency: int | None = None,
    resume: str | os.PathLike[str] | None = None,
    on_outcome: Callable[[Outcome], object] | None = None,
) -> Report:
    """Send each question to `model` once, and score the calls in its response without running them.

    Args:
        cases: A file path, or an iterable of `Case` objects or dicts like the rows of a file.
        tools: Anything that an `Agent` accepts as tools.
        model: A `Model`, or its name. Its fallbacks are not used.
        dialect: Overrides the dialect of `model`.
        instructions: The system prompt.
        concurrency: The number of concurrent requests: by default 4, or 1 for the embedded model.
        resume: A file that stores each response, so that a later call sends only missing requests.
        on_outcome: Called on the caller's thread with each outcome as it becomes available.
    """
    case_list, agent = _load_cases(cases), Agent(model, tools)
    scorers = [CaseScorer(case, agent.tools) for case in case_list]
    model = agent.model.bind_tools(agent.tools)
    config = model.config = replace(model.create_config(dialect), fallbacks=())
    if concurrency is None:
        concurrency = 4 if isinstance(config.backend, HTTPBackend) else 1
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise UsageError(f"concurrency must be 1 to {MAX_CONCURRENCY}, not {concurrency}.")
    system_messages = [Message("system", instructions)] if instructions else []
    inputs = [system_messages + parse_input(case.question) for case in case_list]
    keys = compute_request_keys(config, agent.tools, inputs)
    outcomes: dict[int, Outcome] = {}

    def record_response(index: int, response: CaseResponse) -> None:
        outcomes[index] = scorers[index].score_response(response)
        if on_outcome:
            on_outcome(outcomes[index])

    with open_resume_file(resume) as (stored_responses, store_response):
        for index, key in enumerate(keys):
            if key in stored_responses:
                record_response(index, stored_responses[key])
        resumed_count = len(outcomes)
        unsent = deque(item for item in enumerate(inputs) if item[0] not in outcomes)
        for index, response in _send_requests(model, unsent, concurrency):
            if not response.error:
                store_response(keys[index], response)
            record_response(index, response)
    ordered_outcomes = [outcomes[index] for index in sorted(outcomes)]
    return Report(model.name, config.dialect, ordered_outcomes, resumed_count)


def _load_cases(source: str | os.PathLike[str] | Iterable[Any]) -> list[Case]:
    if isinstance(source, str | os.PathLike):
        return read_cases(source)
    cases = []
    for number, row in enumerate(source, 1):
        location = f"case {number}"
        if isinstance(row, Case):
            location = row.where or location
            row = {"question": row.question, "calls": row.calls}
        cases.append(parse_case(row, location))
    if not cases:
        raise UsageError("cases is empty. Pass a file path, or a list of cases.")
    return cases


def _send_requests(
    model: Model, unsent: deque[tuple[int, list[Message]]], concurrency: int
) -> Iterator[tuple[int, CaseResponse]]:
    """Yield responses in completion order. Ctrl-C abandons the threads instead of joining them."""
    completed: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()

    def enqueue_result(index: int, response: Any, error: BaseException | None) -> None:
        completed.put((index, response, error))

    active_count = outage_count = 0
    while unsent or active_count:
        while unsent and active_count < concurrency:
            index, messages = unsent.popleft()
            start_thread(partial(_send_request, model, messages), partial(enqueue_result, index))
            active_count += 1
        index, response, error = completed.get()
        active_count -= 1
        if error and not isinstance(error, ModelError):
            raise error
        yield index, CaseResponse(error=str(error) or type(error).__name__) if error else response
        is_outage = isinstance(error, AuthenticationError | QuotaError | NetworkError)
        outage_count = outage_count + 1 if is_outage else 0
        while unsent and outage_count >= MAX_CONSECUTIVE_OUTAGES:
            message = f"Not sent, after {outage_count} consecutive failures."
            yield unsent.popleft()[0], CaseResponse(error=message)


def _send_request(model: Model, messages: list[Message]) -> CaseResponse:
    start_time = time.perf_counter()
    try:
        message: Message = model.invoke(messages)
    except ReplyError as error:
        # The error has further messages only if the model repeated an invalid call after feedback.
        if not (attempts := error.messages[len(messages) :]):
            raise
        usage = max((attempt.usage for attempt in attempts), key=lambda usage: usage.total_tokens)
        return CaseResponse([], usage, time.perf_counter() - start_time, unreadable=str(error))
    if message.finish == "length" and not message.tool_calls:
        raise ReplyError(
            "The token limit truncated the response before any call. Raise max_tokens."
        )
    calls = [replace(call, id="", extra=None) for call in message.tool_calls]
    return CaseResponse(calls, message.usage, time.perf_counter() - start_time)
