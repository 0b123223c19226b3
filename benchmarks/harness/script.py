"""The scripted model. It is stateless, and reads any protocol as plain bytes.

The prompt names a job: `job KIND SIZE SEED`. Step N's tool must return `result N is SEED + N.`,
and the answer is sent only if the request contains every correct result.
"""

import json
import re

from harness.protocols import Turn

JOB_PATTERN = re.compile(rb"job (\w+) (\d+) (\d+)")
RESULT_PATTERN = re.compile(rb"result (\d+) is (\d+)\.")
DIALECT_PATTERN = re.compile(rb'"model": ?"(react|json)"')
SCRIPT_TEMPLATE = """
total = sum(get_record(a={seed}, b=number)["amount"] for number in range(1, {size} + 1))
print(f"result 1 is {{total + {offset}}}.")
"""
BYTES_PER_TOKEN = 4


class WrongResultError(Exception):
    pass


def get_next_turn(body):
    job = JOB_PATTERN.search(body)
    kind, size, seed = job[1].decode(), int(job[2]), int(job[3])
    results = {(int(step), int(value)) for step, value in RESULT_PATTERN.findall(body)}
    completed_steps = max((step for step, _ in results), default=0)
    expected = {(step, seed + step) for step in range(1, completed_steps + 1)}
    # Only a run with a bounded context may leave old results out.
    if not (results <= expected if kind == "window" else results == expected):
        raise WrongResultError(f"job {kind} {size} {seed} got wrong results: {results ^ expected}")
    turn = _build_turn(kind, size, seed, completed_steps, len(body))
    if turn.calls and f'"{turn.calls[0][0]}"'.encode() in body:
        raise WrongResultError(
            f"job {kind} {size} {seed} got no result for step {completed_steps + 1}"
        )
    if kind in ("parallel", "script"):
        turn.input_tokens = len(body) // BYTES_PER_TOKEN
    if dialect := DIALECT_PATTERN.search(body):
        return _convert_to_text_dialect(turn, dialect[1].decode())
    if not turn.calls and b'"final_answer"' in body:  # How smolagents takes its answer.
        turn.calls = [("call_final", "final_answer", {"answer": turn.text})]
    return turn


def _build_turn(kind, size, seed, completed_steps, request_bytes):
    def build_call(name, step=completed_steps + 1, **arguments):
        return f"call_{step}", name, {"a": seed, "b": step, **arguments}

    answer, steps = [f"Answer {seed}."], range(1, size + 1)
    match kind:
        case "add" | "fetch" | "pay" if completed_steps < size - 1:
            return Turn(calls=[build_call(kind)])
        case "window" if completed_steps < size - 1:
            return Turn(calls=[build_call("fetch")])
        case "concurrent":
            return (
                Turn(answer, duration=0.05)
                if completed_steps
                else Turn([], [build_call("add")], duration=0.05)
            )
        case "burst" | "paced":
            return Turn(["word "] * (size - 1) + answer, duration=0.002 * size * (kind == "paced"))
        case "save" if not completed_steps:
            return Turn(calls=[build_call("save", text="0123456789" * 4 * size, length=40 * size)])
        case "wait" if completed_steps < 4:
            delays = enumerate([0.75, 0.1, 0.1, 0.1], 1)
            return Turn(
                calls=[build_call("wait", step, seconds=delay) for step, delay in delays],
                duration=1,
            )
        case "delegate" if completed_steps < size - 1:
            task = {"task": f"job specialist {completed_steps + 1} {seed}"}
            return Turn(calls=[(f"call_{completed_steps + 1}", "specialist", task)])
        case "delegate_all" if completed_steps < size:
            tasks = [{"task": f"job slow_specialist {step} {seed}"} for step in steps]
            return Turn(calls=[(f"call_{n}", "specialist", task) for n, task in enumerate(tasks)])
        case "specialist" | "slow_specialist":
            return Turn([f"result {size} is {seed + size}."], duration=0.1 * (kind != "specialist"))
        case "parallel" if completed_steps < size:
            return Turn(calls=[build_call("get_record", step) for step in steps])
        case "script" if not completed_steps:
            code = SCRIPT_TEMPLATE.format(seed=seed, size=size, offset=seed + 1 - sum(steps))
            return Turn(calls=[("call_1", "run_python", {"code": code})])
        case "invoice":
            lines = [{"item": f"washer {n}", "count": n, "price": 0.5} for n in range(size)]
            return Turn(calls=[("call_1", "Invoice", {"number": seed, "lines": lines})])
        case "request_size":
            return Turn([str(request_bytes)])
    return Turn(answer)


def _convert_to_text_dialect(turn, dialect):
    if not turn.calls and dialect == "react":
        return Turn(["Final Answer: ", *turn.text_chunks])
    if not turn.calls:
        return Turn(['{"action": "final", "input": "', *turn.text_chunks, '"}'])
    ((_, name, arguments),) = turn.calls
    text = json.dumps({"action": name, "input": arguments})
    if dialect == "react":
        text = f"Thought: I need a tool.\nAction: {name}\nAction Input: {json.dumps(arguments)}"
    return Turn([text[start : start + 40] for start in range(0, len(text), 40)])
