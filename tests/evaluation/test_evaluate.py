import json
from datetime import date
from itertools import permutations
from threading import Barrier, Lock
from typing import Literal
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field
from support.server import Server, create_completion

from ferrule import Agent, AuthenticationError, Model, ModelError, UsageError, tool
from ferrule.evaluation import Case, Expected, Rate, compare, evaluate
from ferrule.evaluation.resume import compute_request_keys
from ferrule.providers.backend import RawResponse, RawToolCall
from ferrule.testing import ScriptedModel, call
from ferrule.tools import Toolset


class Guest(BaseModel):
    name: str
    adult: bool = True


def weather(city: str, unit: Literal["C", "F"] = "C", days: int = 1):
    """Look up the weather."""
    pytest.fail("a tool was executed")


def book(day: date, guests: list[Guest], note=None, id: str = Field(default_factory=uuid4)):
    pytest.fail("a tool was executed")


def clock():
    pytest.fail("a tool was executed")


TOOLS = [weather, book, clock]
PARIS, ROME = call("weather", city="Paris"), call("weather", city="Rome")
EITHER = call("weather", city={"any_of": ["Paris", "Rome"]})
ANN, BO = {"name": "Ann"}, {"name": "Bo"}


def create_booking_call(*guests, **args):
    return call("book", day="2027-03-01", guests=list(guests), **args)


def create_cases(count):
    return [Case(f"Question {number}") for number in range(count)]


@pytest.mark.parametrize(
    ("expected", "reply", "verdict"),
    [
        (PARIS, call("weather", city="Paris", unit="C", days="1"), "right"),
        (call("weather", city="Paris", days="1"), PARIS, "right"),
        (PARIS, call("weather", city="Paris", unit="F"), "wrong_arguments"),
        (PARIS, call("weather", town="Paris"), "wrong_arguments"),
        (PARIS, ROME, "wrong_arguments"),
        ("weather", ROME, "right"),
        (EITHER, ROME, "right"),
        (EITHER, call("weather", city="Oslo"), "wrong_arguments"),
        (call("weather", city=["Paris", "Rome"]), ROME, "right"),
        (create_booking_call(ANN), create_booking_call(ANN | {"adult": True}), "right"),
        (create_booking_call(ANN, BO), create_booking_call(ANN), "wrong_arguments"),
        (create_booking_call(note=1), create_booking_call(note=True), "wrong_arguments"),
        (create_booking_call(note=[1, 2]), create_booking_call(note=1), "wrong_arguments"),
        ([PARIS, ROME], [PARIS, PARIS], "wrong_arguments"),
        (PARIS, [PARIS, PARIS], "wrong_tool"),
        (PARIS, "It is sunny.", "wrong_tool"),
        ([], "Hello.", "right"),
        ([], call("invented"), "wrong_tool"),
        ([], ModelError("refused"), "error"),
        ([], RawResponse("Let me first", finish="length"), "error"),
    ],
)
def test_arguments_are_compared_after_validation(expected, reply, verdict):
    report = evaluate([{"question": "Q", "calls": expected}], TOOLS, ScriptedModel(reply))
    assert report.outcomes[0].verdict == verdict


@pytest.mark.parametrize("reply", [*permutations([PARIS, ROME, call("weather", city="Oslo")])])
def test_calls_are_matched_in_any_order(reply):
    cases = [{"question": "Q", "calls": ["weather", EITHER, PARIS]}]
    assert evaluate(cases, TOOLS, ScriptedModel(list(reply))).overall == Rate(1, 1)


def test_unparsable_calls_are_wrong_and_not_errors():
    model = ScriptedModel(*[RawResponse(calls=[RawToolCall("weather", '{"city": "Pa')])] * 5)
    report = evaluate(create_cases(1), TOOLS, model)
    assert (report.no_call, report.errors) == (Rate(0, 1), [])


def test_sub_agent_is_offered_and_not_run():
    clerk = Agent(idle := ScriptedModel(), name="clerk", description="Files things.")
    model = ScriptedModel(call("clerk", task="File it."))
    assert evaluate([Case("Q", [Expected("clerk")])], [clerk], model).overall == Rate(1, 1)
    assert not idle.requests


def test_each_rate_has_its_own_denominator():
    script = [
        (PARIS, PARIS),
        (PARIS, ROME),
        (PARIS, call("clock")),
        ("clock", call("clock")),
        ("clock", "Noon."),
        ([], "Hi."),
        ([], PARIS),
        ([], ModelError("refused")),
    ]
    cases = [{"question": "Q\x1b[2J", "calls": calls} for calls, _ in script]
    report = evaluate(cases, TOOLS, ScriptedModel(*(reply for _, reply in script)))
    assert (report.right_tool, report.right_arguments) == (Rate(3, 5), Rate(1, 3))
    assert (report.no_call, report.overall) == (Rate(1, 2), Rate(3, 7))
    assert report.confusions == {("weather", "clock"): 1, ("clock", None): 1, (None, "weather"): 1}
    assert "weather -> clock: 1" in str(report) and "case 8: refused" in str(report)
    assert "\x1b" not in str(report)
    assert json.loads(json.dumps(report.to_dict()))["right_tool"]["value"] == 0.6


@pytest.mark.parametrize(
    ("rate", "interval"),
    [(Rate(8, 10), (0.4902, 0.9433)), (Rate(0, 10), (0, 0.2775)), (Rate(20, 20), (0.8389, 1))],
)
def test_interval_is_the_wilson_interval(rate, interval):
    assert rate.interval == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("wether", "no tool named 'wether'"),
        (call("weather", town="Paris"), "'town' is not a parameter"),
        (call("weather", city={"any_of": []}), "accepted values"),
    ],
)
def test_invalid_case_is_reported_before_any_request(calls, cause):
    model = ScriptedModel()
    with pytest.raises(UsageError, match=f"case 2: .*{cause}"):
        evaluate([Case("Q"), {"question": "Q", "calls": calls}], TOOLS, model)
    assert not model.requests


def create_report(verdict_codes):
    replies = {"+": "Hi.", "-": PARIS, "!": ModelError("refused")}
    return evaluate(
        create_cases(len(verdict_codes)), TOOLS, ScriptedModel(*map(replies.get, verdict_codes))
    )


@pytest.mark.parametrize(
    ("a", "b", "p_value", "expected_text"),
    [
        ("+-", "+-", 1, "could be noise"),
        ("-----+", "++++++", 2 / 32, "could be noise"),
        ("------", "++++++", 2 / 64, "B is better"),
        ("+++++++++-", "---------+", 22 / 1024, "B is worse"),
        ("!!!!!!+", "+++++++", 1, "on 1 case:"),
    ],
)
def test_comparison_is_an_exact_test_of_discordant_cases(a, b, p_value, expected_text):
    comparison = compare(create_report(a), create_report(b))
    assert comparison.p_value == p_value and expected_text in str(comparison)


def test_reports_of_different_cases_are_not_compared():
    with pytest.raises(UsageError, match="different cases"):
        compare(create_report("+"), create_report("++"))


def test_concurrency_is_limited_and_outcomes_keep_their_order():
    barrier, lock, active, active_counts = Barrier(3), Lock(), set(), []

    def respond(request):
        with lock:
            active.add(question := request.messages[-1].content)
            active_counts.append(len(active))
        barrier.wait(10)
        active.remove(question)
        return call("weather", city=question)

    cases = [{"question": city, "calls": call("weather", city=city)} for city in "abcdefghi"]
    report = evaluate(cases, TOOLS, ScriptedModel(*[respond] * 9), concurrency=3)
    assert max(active_counts) == 3 and report.overall == Rate(9, 9)
    assert [outcome.case.question for outcome in report.outcomes] == list("abcdefghi")


def test_rejected_key_stops_further_requests():
    model = ScriptedModel(*[AuthenticationError("bad key")] * 50)
    assert len(evaluate(create_cases(50), TOOLS, model).errors) == 50
    assert len(model.requests) == 8


def test_nothing_is_written_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "cases.csv").write_text("question,tool\nHi,\n")
    assert evaluate("cases.csv", TOOLS, ScriptedModel("Hi.")).overall == Rate(1, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["cases.csv"]


def test_resume_requests_only_failed_truncated_or_missing_cases(tmp_path):
    resume_path = tmp_path / "resume.jsonl"
    first = ScriptedModel(PARIS, ModelError("refused"), "Hi.", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        evaluate(create_cases(4), TOOLS, first, resume=resume_path)
    resume_path.write_bytes(resume_path.read_bytes()[:-9])
    second = ScriptedModel(*["Hi."] * 3)
    report = evaluate(create_cases(4), TOOLS, second, resume=resume_path)
    assert [request.messages[0].content[-1] for request in second.requests] == ["1", "2", "3"]
    assert (report.overall, report.resumed) == (Rate(3, 4), 1)
    assert (
        evaluate(create_cases(4), TOOLS, ScriptedModel(), resume=resume_path).outcomes
        == report.outcomes
    )


def test_changed_expectation_is_scored_again(tmp_path):
    resume_path = tmp_path / "resume.jsonl"
    assert evaluate([Case("Q")], TOOLS, ScriptedModel(PARIS), resume=resume_path).overall == Rate(
        0, 1
    )
    corrected = [Case("Q", [Expected("weather")])]
    assert evaluate(corrected, TOOLS, ScriptedModel(), resume=resume_path).overall == Rate(1, 1)


def test_response_is_reused_only_for_an_identical_request(tmp_path):
    with Server(create_completion("Final Answer: Hi.")) as server:

        def create_model(name="openai:a", **options):
            return Model(name, **{"base_url": server.url, "api_key": "sk-secret-1234"} | options)

        defaults = {"cases": [Case("Q")], "tools": TOOLS, "model": create_model()}
        changes = [
            {},
            {"model": create_model("openai:b")},
            {"model": create_model(temperature=1)},
            {"model": create_model(base_url=f"{server.origin}/other")},
            {"dialect": "react"},
            {"instructions": "Be brief."},
            {"tools": [tool(weather, description="Reworded."), book, clock]},
            {"cases": [Case("Another")]},
            {"cases": [Case("Q"), Case("Q")]},
        ]
        for number, change in enumerate(changes * 2, 1):
            evaluate(**defaults | change, resume=tmp_path / "resume.jsonl")
            assert len(server.requests) == min(number, len(changes))
    assert "secret" not in (tmp_path / "resume.jsonl").read_text()


def test_unrelated_file_is_not_used_as_resume_file(tmp_path):
    (other := tmp_path / "cases.jsonl").write_text('{"question": "Q"}')
    with pytest.raises(UsageError, match="not an evaluation's resume file"):
        evaluate(other, TOOLS, ScriptedModel(), resume=other)
    assert other.read_text() == '{"question": "Q"}'


def test_local_model_sampling_is_part_of_the_resume_key():
    models = [Model("local"), Model("local"), Model("local", temperature=1)]
    keys = [compute_request_keys(model.config, Toolset(), [[]]) for model in models]
    assert keys[0] == keys[1] != keys[2]
