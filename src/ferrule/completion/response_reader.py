"""Send one request, publish its chunks as they arrive, and parse the complete response."""

from ferrule.completion.interfaces import CompletionRequest, EventSink, ModelIO
from ferrule.dialects import Dialect, ParsedResponse
from ferrule.events import Event, Reasoning, Text
from ferrule.providers.backend import ArgumentsDelta, Backend, RawResponse, RawToolCall
lazy from ferrule.completion.chunk_redactor import ChunkRedactor
lazy from ferrule.completion.partial_output import PartialOutputParser


async def read_response(
    io: ModelIO, sink: EventSink, completion: CompletionRequest, backend: Backend, dialect: Dialect
) -> tuple[RawResponse, ParsedResponse]:
    request, tools = completion.request, completion.tools
    is_published = sink.has_listeners and completion.publishes_chunks
    output_parser = None
    if is_published and completion.output_tool:
        output_parser = PartialOutputParser(completion.output_tool)
    redactor = ChunkRedactor(completion.redactor) if is_published and completion.redactor else None
    stream_filter = None
    has_streamed_reasoning = False
    call_index = 0
    if completion.relay:
        sent_request, request = completion.relay.adapt_request(request, backend, dialect)
    else:
        sent_request = dialect.build_request(request)
    await io.send_request(backend, sent_request)
    while True:
        chunks = await io.receive_chunks()
        raw = chunks[-1] if chunks and type(chunks[-1]) is RawResponse else None
        events: list[Event] = []
        for chunk in chunks:
            if type(chunk) is Text:
                if is_published:
                    stream_filter = stream_filter or dialect.create_stream_filter(request, tools)
                    events += stream_filter.feed(chunk)
                if output_parser:
                    events += output_parser.feed_raw_text(chunk.text)
            elif type(chunk) is RawToolCall:
                # An early start gains nothing once the response is complete.
                if completion.on_tool_call and raw is None:
                    completion.on_tool_call(call_index, chunk)
                call_index += 1
            elif type(chunk) is Reasoning and is_published:
                has_streamed_reasoning = True
                events.append(chunk)
            elif type(chunk) is ArgumentsDelta and output_parser:
                events += output_parser.feed_arguments(chunk)
        if output_parser:
            events += output_parser.feed_text(events)
        if raw is not None:
            break
        if redactor:
            events = redactor.redact_events(events)
        if events:
            await sink.publish_chunks(events)
    parsed = dialect.parse_response(raw, request, tools)
    if stream_filter:
        events += stream_filter.finish(parsed)
    elif is_published:
        if parsed.reasoning and not has_streamed_reasoning:
            events.append(Reasoning(parsed.reasoning))
        if parsed.content:
            events.append(Text(parsed.content))
    if output_parser:
        events += output_parser.finish(parsed)
    if redactor:
        events = redactor.redact_events(events) + redactor.flush_buffer()
    if events:
        await sink.publish_chunks(events)
    return raw, parsed
