"""When text reaches a client, what a retry does with it, and how a stream ends early."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gateway import SDK_ERRORS
from support.server import (
    Reply,
    create_chunk,
    create_completion,
    create_stream_reply,
    encode_event,
    encode_value,
)

from ferrule import ReplyError
from ferrule.gateway.text_stream import TextStream

REQUEST = {"model": "any", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
BODIES = {
    "/v1/chat/completions": REQUEST,
    "/v1/messages": REQUEST,
    "/v1/responses": {"stream": True, "input": "Hi"},
}
END_EVENTS = [encode_event(create_chunk({}, "stop")), encode_event("[DONE]")]
OSLO = [("get_weather", {"city": "Oslo"})]


def stream_text(*parts, cut=False):
    events = [encode_event(create_chunk({"content": part})) for part in parts]
    return Reply(chunks=events if cut else events + END_EVENTS, cut=cut)


@contextmanager
def send_raw_request(gateway, path, body):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.connect(("127.0.0.1", int(gateway.origin.rpartition(":")[2])))
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(encode_value(body))}"
        )
        connection.sendall(head.encode() + b"\r\n\r\n" + encode_value(body))
        yield connection


@pytest.mark.parametrize("path", BODIES)
def test_text_arrives_before_the_upstream_continues(path, http, start_upstream):
    was_received = threading.Event()

    def generate_chunks():
        yield encode_event(create_chunk({"content": "First"}))
        yield encode_event(
            create_chunk({"content": "Second" if was_received.wait(30) else "Timeout"})
        )
        yield from END_EVENTS

    start_upstream(Reply(chunks=generate_chunks()))
    text = ""
    with http.stream("POST", path, json=BODIES[path]) as response:
        for line in response.iter_lines():
            text += line
            if "First" in line:
                was_received.set()
    assert "Second" in text


def test_retry_that_repeats_the_sent_text_continues_it(stream_client, start_upstream):
    start_upstream(stream_text("It is ", "su", cut=True), stream_text("It", " is sunny", "."))
    assert stream_client.ask("Weather?").text == "It is sunny."


def test_different_answer_after_an_interruption_is_an_error(stream_client, start_upstream):
    start_upstream(stream_text("It is ", "su", cut=True), stream_text("Rain is likely."))
    with pytest.raises(SDK_ERRORS, match="did not continue the text"):
        stream_client.ask("Weather?")


def test_different_preamble_after_an_interruption_keeps_the_call(stream_client, start_upstream):
    start_upstream(stream_text("Let me", cut=True), create_completion("Checking.", OSLO))
    turn = stream_client.ask("Weather?")
    assert (turn.text, len(turn.calls)) == ("Let me\n\nChecking.", 1)


@pytest.mark.parametrize(
    ("second_text", "expected"),
    [("Checking.", "Checking."), (None, "Checking."), ("Again.", "Checking.\n\nAgain.")],
)
def test_text_after_an_invalid_call(second_text, expected, stream_client, start_upstream):
    start_upstream(
        create_completion("Checking.", [("get_weather", {})]), create_completion(second_text, OSLO)
    )
    turn = stream_client.ask("Weather?")
    assert (turn.text, len(turn.calls)) == (expected, 1)


def test_error_after_text_is_an_event_that_the_sdk_raises(stream_client, start_upstream):
    start_upstream(create_completion("Checking.", [("get_weather", {})]))
    with pytest.raises(SDK_ERRORS, match="No usable response"):
        stream_client.ask("Weather?")


CHUNKS = st.lists(st.text("ab \n", min_size=1, max_size=3), max_size=5)


@given(CHUNKS, CHUNKS)
def test_interrupted_answer_is_exact_or_an_error(first_chunks, second_chunks):
    stream = TextStream()
    sent = "".join(map(stream.feed, first_chunks))
    answer = "".join(second_chunks)
    stream.start_attempt(was_interrupted=True)
    try:
        text = sent + "".join(map(stream.feed, second_chunks)) + stream.finish(has_calls=False)
    except ReplyError:
        assert not answer.startswith(sent)
    else:
        assert text.strip() == answer.strip() or not answer.strip()


def test_keepalive_is_sent_while_nothing_can_be(http, start_upstream, monkeypatch):
    monkeypatch.setattr("ferrule.gateway.responder.KEEPALIVE_SECONDS", 0.01)
    was_received = threading.Event()
    start_upstream(lambda request: was_received.wait(30) and create_completion("Hello."))
    lines = []
    with http.stream("POST", "/v1/messages", json=REQUEST) as response:
        for line in response.iter_lines():
            lines.append(line)
            if line == "event: ping":
                was_received.set()
    assert was_received.is_set()
    assert (lines[0], lines[-3]) == ("event: message_start", "event: message_stop")


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_the_upstream_request(stream, gateway, start_upstream):
    has_started = threading.Event()

    def generate_chunks():
        has_started.set()
        while True:  # Until a write fails.
            yield b": processing\n\n"
            threading.Event().wait(0.01)

    upstream = start_upstream(Reply(chunks=generate_chunks()))
    with send_raw_request(gateway, "/v1/chat/completions", REQUEST | {"stream": stream}):
        assert has_started.wait(30)
    assert upstream.wait_until_idle(30)
    assert len(upstream.requests) == 1


def test_client_that_does_not_read_pauses_the_upstream(gateway, start_upstream):
    data, total_count = encode_event(create_chunk({"content": "word " * 20_000})), 600
    progress = threading.Semaphore(0)

    def generate_chunks():
        for _ in range(total_count):
            progress.release()
            yield data

    start_upstream(Reply(chunks=generate_chunks()))
    with send_raw_request(gateway, "/v1/chat/completions", REQUEST):
        sent_count = 0
        while progress.acquire(timeout=1 if sent_count else 30):
            sent_count += 1
    assert 0 < sent_count < total_count / 2  # The rest of it is in the kernel's buffers.


def test_concurrent_streams_are_independent(http, start_upstream):
    stream_count = 50
    barrier = threading.Barrier(stream_count)

    def echo_question(request):
        barrier.wait(60)
        return create_stream_reply(
            create_chunk({"content": request.json["messages"][0]["content"]}, "stop")
        )

    def request_stream(index):
        return http.post("/v1/responses", json={"stream": True, "input": f"number {index}."}).text

    start_upstream(echo_question)
    with ThreadPoolExecutor(stream_count) as pool:
        for index, text in enumerate(pool.map(request_stream, range(stream_count))):
            assert f'"delta":"number {index}."' in text
