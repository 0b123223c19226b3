import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from support.server import Server, create_completion
from support.trace_events import create_detailed_events, create_interleaved_events, patch_cost

from ferrule import Agent, Model, ModelError, Paused, ReplyError, tool
from ferrule.events import RunEnded
from ferrule.testing import ScriptedModel, call
from ferrule.trace.otel import Spans


@tool(read_only=True)
def find_word(word: str) -> str:
    return f"found {word}"


@tool
def raise_error(word: str) -> str:
    raise ValueError(word)


@tool(approval=True)
def pay() -> str:
    return "paid"


class SpanRecorder(SpanProcessor):
    def __init__(self):
        self.provider, self.exporter, self.started = TracerProvider(), InMemorySpanExporter(), []
        self.provider.add_span_processor(self)

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.exporter.export([span])

    def create_agent(self, model, *tools, content=False):
        self.observer = Spans(self.provider, content)
        return Agent(model, tools, on_event=self.observer)

    @property
    def spans(self):
        spans = self.exporter.get_finished_spans()
        assert len(spans) == len(self.started), "a span was left open"
        assert not self.observer._runs
        return spans

    def get_span_paths(self):
        """Return the path from the root and the error type of each span."""
        by_id = {span.context.span_id: span for span in self.spans}

        def get_path(span):
            return (
                f"{get_path(by_id[span.parent.span_id])} > {span.name}"
                if span.parent
                else span.name
            )

        return [(get_path(span), span.attributes.get("error.type")) for span in self.spans]


@pytest.fixture
def recorder():
    return SpanRecorder()


def test_spans_nest_under_the_current_span_and_through_sub_agents(run, recorder):
    model = ScriptedModel(call("find_word", word="a"), "Found.")
    searcher = Agent(model, [find_word], name="searcher", description="Looks.")
    agent = recorder.create_agent(ScriptedModel(call("searcher", task="Look."), "Done."), searcher)
    with recorder.provider.get_tracer("app").start_as_current_span("request"):
        result = run(agent, "Go.")
    outer = "request > invoke_agent"
    inner = f"{outer} > execute_tool searcher > invoke_agent searcher"
    assert [path for path, _ in recorder.get_span_paths()] == [
        f"{outer} > chat scripted",
        f"{inner} > chat scripted",
        f"{inner} > execute_tool find_word",
        f"{inner} > chat scripted",
        inner,
        f"{outer} > execute_tool searcher",
        f"{outer} > chat scripted",
        outer,
        "request",
    ]
    by_id = {span.context.span_id: span for span in recorder.spans}
    for span in recorder.spans[:-2]:
        parent = by_id[span.parent.span_id]
        assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time
    chats = [span for span in recorder.spans if span.kind == SpanKind.CLIENT]
    assert (
        sum(s.attributes["gen_ai.usage.input_tokens"] for s in chats) == result.usage.input_tokens
    )


def test_chat_span_has_provider_model_and_usage(recorder):
    with Server(create_completion("Hello.")) as server:
        model = Model("openai:qwen:7b", base_url=server.url, api_key="k")
        recorder.create_agent(model).run("Hi.", conversation="c1")
    chat, agent = recorder.spans
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "qwen:7b",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.response.finish_reasons": ("stop",),
    }
    assert agent.attributes["gen_ai.conversation.id"] == "c1"


@pytest.mark.parametrize("content", [False, True])
def test_content_and_error_messages_are_recorded_only_on_request(run, recorder, content):
    model = ScriptedModel(
        ReplyError("秘密 retry", retryable=True),
        [
            "秘密 thought",
            call("find_word", word="秘密"),
            call("raise_error", word="秘密"),
            call("find_word"),
        ],
        ModelError("秘密 refusal"),
    )
    with pytest.raises(ModelError):
        run(recorder.create_agent(model, find_word, raise_error, content=content), "秘密 question")
    errors = [error for _, error in recorder.get_span_paths()]
    assert errors == [None, None, "tool_error", "not_run", "ModelError", "ModelError"]
    assert recorder.spans[-1].status.status_code == StatusCode.ERROR
    dumps = [json.dumps(json.loads(span.to_json()), ensure_ascii=False) for span in recorder.spans]
    assert ["秘密" in dump for dump in dumps] == [content] * 3 + [False] + [content] * 2
    assert [event.name for event in recorder.spans[0].events] == ["ferrule.retry"]


@pytest.mark.parametrize(("decision", "error"), [("approve", None), ("deny", "not_run")])
def test_pause_ends_spans_without_an_error(run, recorder, decision, error):
    clerk = Agent(ScriptedModel(call("pay"), "Ok."), [pay], name="clerk", description="Pays.")
    agent = recorder.create_agent(ScriptedModel(call("clerk", task="Pay."), "Done."), clerk)
    with pytest.raises(Paused) as pause:
        run(agent, "Pay.", run_id="r")
    assert {error for _, error in recorder.get_span_paths()} == {None}
    assert recorder.spans[-1].attributes["ferrule.run.status"] == "paused"
    agent.resume("r", **{decision: [pause.value.calls[0].id]})
    assert [e for path, e in recorder.get_span_paths() if path.endswith("execute_tool pay")] == [
        error
    ]
    assert recorder.spans[-1].attributes["ferrule.run.resumed"]


@pytest.mark.parametrize("read_only", [False, True])
def test_cancellation_ends_the_tool_span(recorder, read_only):
    async def main():
        started = asyncio.Event()

        @tool(read_only=read_only)
        async def hang():
            started.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(
            recorder.create_agent(ScriptedModel(call("hang")), hang).arun("Go.")
        )
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert recorder.get_span_paths()[1:] == [
        ("invoke_agent > execute_tool hang", "cancelled"),
        ("invoke_agent", "cancelled"),
    ]


def test_closing_a_stream_ends_the_chat_span(recorder):
    stream = recorder.create_agent(ScriptedModel(["One, ", "two."])).stream("Count.")
    next(stream)
    stream.close()
    assert [error for _, error in recorder.get_span_paths()] == ["cancelled", "cancelled"]


def test_concurrent_runs_have_separate_traces(recorder):
    def respond(request):
        return call("find_word", word="a") if len(request.messages) == 1 else "Done."

    agent = recorder.create_agent(ScriptedModel(*[respond] * 40), find_word)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(agent.run, ["Go."] * 20))
    traces = [span.context.trace_id for span in recorder.spans]
    assert [traces.count(id) for id in set(traces)] == [4] * 20


@pytest.mark.parametrize("content", [False, True])
def test_tool_traceback_is_an_exception_event(run, recorder, content):
    model = ScriptedModel(call("raise_error", word="private text"), "Failed.")
    run(recorder.create_agent(model, raise_error, content=content), "Go.")
    (event,) = recorder.spans[1].events
    stacktrace = event.attributes["exception.stacktrace"]
    assert (event.name, event.attributes["exception.type"]) == ("exception", "ValueError")
    assert f'File "{__file__}", line ' in stacktrace and "in raise_error" in stacktrace
    assert ("private text" in stacktrace) == content


def replay_events(recorder, events):
    recorder.observer = Spans(recorder.provider, content=True)
    for event in events:
        recorder.observer(event)
    return {span.name: span for span in recorder.spans}


def test_interleaved_sub_agents_and_script_calls_have_their_own_parents(recorder):
    replay_events(recorder, create_interleaved_events())
    paths = [path for path, _ in recorder.get_span_paths()]
    assert {
        "invoke_agent > execute_tool east > invoke_agent east > execute_tool east_stock",
        "invoke_agent > execute_tool west > invoke_agent west > execute_tool west_stock",
        "invoke_agent > execute_tool run_python > execute_tool refund",
    } <= set(paths)
    assert sum(path.endswith("run_python") for path in paths) == 1


@pytest.mark.parametrize("status", ["paused", "cancelled"])
def test_run_that_stops_after_any_event_ends_every_span(status):
    events = create_interleaved_events()
    for count in range(1, len(events)):
        assert replay_events(SpanRecorder(), [*events[:count], RunEnded(status)])


def test_spans_record_fallback_progress_revision_files_and_unknown_outcome(recorder):
    spans = replay_events(recorder, create_detailed_events())
    chat, pay = spans["chat main"], spans["execute_tool pay"]
    assert chat.attributes["gen_ai.provider.name"] == "deepseek"
    assert chat.attributes["gen_ai.response.model"] == "backup"
    assert [dict(event.attributes) for event in pay.events] == [
        {"ferrule.arguments": '{"amount": 3}', "ferrule.revised_by": "approver"},
        {"ferrule.progress": "1 of 2"},
    ]
    assert pay.attributes["error.type"] == "unknown_outcome"
    assert pay.attributes["ferrule.tool.file_types"] == ("application/pdf",)


def test_cost_is_read_once_and_includes_sub_agents(recorder, monkeypatch):
    reads = patch_cost(monkeypatch)
    spans = replay_events(recorder, create_interleaved_events())
    assert (spans["invoke_agent"].attributes["ferrule.usage.cost"], len(reads)) == (0.0045, 1)


def test_failing_span_processor_does_not_end_the_run(recorder):
    recorder.on_end = lambda span: 1 / 0
    assert recorder.create_agent(ScriptedModel("Fine.")).run("Go.").output == "Fine."
    assert not recorder.observer._runs
