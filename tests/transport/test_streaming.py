"""Back-pressure, cancellation and timeouts."""

import asyncio
import gzip
import threading
import time
from contextlib import closing

import pytest
from support.server import Reply, Server, create_stream_reply, encode_event
from support.transport import (
    FINAL_CHUNK,
    HI,
    TEXT_CHUNK,
    NoReaderEventLoop,
    complete_async,
    create_backend,
    create_request,
    repeat_forever,
)

from ferrule.errors import RequestTimeoutError, UsageError
from ferrule.transport import aio, blocking
from ferrule.transport.route import resolve_route, split_url
from ferrule.transport.transfer import MAX_BUFFER_BYTES, HTTPRequest

MEGABYTE = 1 << 20
each_loop_type = pytest.mark.parametrize("loop_factory", [None, NoReaderEventLoop])


def create_http_request(server):
    return HTTPRequest(resolve_route(split_url(server.url, "url")), "GET", "/", {}, None, 60)


@pytest.fixture(params=["blocking", "async", "no_add_reader"])
def read_slowly(request):
    """A function that calls `pause` after the first read, and returns the size of each read."""

    def read_blocking(server, pause):
        with closing(blocking.start_transfer(create_http_request(server))) as transfer:
            sizes = [len(transfer.read())]
            pause()
            return sizes + [len(data) for data in iter(transfer.read, b"")]

    async def read_async(server, pause):
        with closing(await aio.start_transfer(create_http_request(server))) as transfer:
            sizes = [len(await transfer.read())]
            await asyncio.to_thread(pause)
            while data := await transfer.read():
                sizes.append(len(data))
            return sizes

    if request.param == "blocking":
        return read_blocking
    loop_factory = NoReaderEventLoop if request.param == "no_add_reader" else None
    return lambda *args: asyncio.run(read_async(*args), loop_factory=loop_factory)


def test_slow_reader_blocks_the_server(read_slowly):
    sent = []

    def generate_chunks():
        for index in range(96):
            sent.append(index)
            yield bytes(MEGABYTE)

    def wait_until_server_blocks():
        count = None
        while count != (count := len(sent)):
            time.sleep(0.1)
        assert count < 48  # What the kernel's socket buffers can hold.

    with Server(Reply(chunks=generate_chunks())) as server:
        sizes = read_slowly(server, wait_until_server_blocks)
    assert sum(sizes) == 96 * MEGABYTE
    assert max(sizes) <= 2 * MAX_BUFFER_BYTES


def test_highly_compressed_body_is_read_in_bounded_blocks(read_slowly):
    reply = Reply(gzip.compress(bytes(8 * MEGABYTE)), headers={"Content-Encoding": "gzip"})
    with Server(reply) as server:
        sizes = read_slowly(server, lambda: None)
    assert sum(sizes) == 8 * MEGABYTE
    assert max(sizes) <= 2 * MAX_BUFFER_BYTES


def test_stream_cut_after_its_finish_reason_is_complete(complete):
    with Server(create_stream_reply(TEXT_CHUNK, FINAL_CHUNK, cut=True)) as server:
        assert complete(create_backend(server)) == "Hi"


def test_slow_async_reader_gets_the_data_before_a_disconnect():
    is_reading = threading.Event()

    def generate_chunks():
        yield encode_event(TEXT_CHUNK)
        is_reading.wait(5)
        yield encode_event(FINAL_CHUNK)

    async def read_response(server):
        stream = create_backend(server).astream(create_request())
        await anext(stream)
        is_reading.set()
        await asyncio.to_thread(server.wait_until_idle)
        return [batch async for batch in stream][-1][-1]

    with Server(Reply(chunks=generate_chunks(), cut=True)) as server:
        assert asyncio.run(read_response(server)).content == "Hi"


def test_stream_left_open_after_its_terminator_is_closed(complete):
    chunks = repeat_forever(encode_event(TEXT_CHUNK) + encode_event("[DONE]"), ":\n")
    with Server(Reply(chunks=chunks)) as server:
        assert complete(create_backend(server)) == "Hi"
        assert server.wait_until_idle()


def test_closing_a_stream_closes_its_socket():
    with Server(Reply(chunks=repeat_forever(b"", encode_event(TEXT_CHUNK)))) as server:
        stream = create_backend(server).stream(create_request())
        next(stream)
        stream.close()
        assert server.wait_until_idle()


@each_loop_type
@pytest.mark.parametrize("head", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_cancelling_a_request_closes_its_socket(head, loop_factory):
    is_received = threading.Event()

    def respond(request):
        is_received.set()
        return Reply(raw=repeat_forever(head, b"a"))

    async def cancel_request(server):
        task = asyncio.create_task(complete_async(create_backend(server)))
        await asyncio.to_thread(is_received.wait, 5)
        task.cancel()
        await asyncio.wait([task])
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert await asyncio.to_thread(server.wait_until_idle)
        assert await complete_async(create_backend(server)) == "Hi"

    with Server(respond, HI) as server:
        asyncio.run(cancel_request(server), loop_factory=loop_factory)


@pytest.mark.parametrize(
    ("first", "repeated"),
    [
        (b"", b""),
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", b" "),
        (b"HTTP/1.1 200 OK\r\n\r\n", encode_event(TEXT_CHUNK)),
    ],
    ids=["silence", "header", "interim_responses", "body", "stream"],
)
def test_timeout_covers_the_whole_response(complete, first, repeated):
    is_done = threading.Event()
    silence = (b"" for _ in range(1) if is_done.wait(10))
    with Server(HI, Reply(raw=repeat_forever(first, repeated) if repeated else silence)) as server:
        complete(create_backend(server))  # Leaves a later timer behind.
        with pytest.raises(RequestTimeoutError, match=r"within timeout=0\.1 s") as caught:
            complete(create_backend(server, timeout=0.1))
        is_done.set()
        assert server.wait_until_idle()
    assert caught.value.request_sent is True


@pytest.mark.parametrize(
    "prefix",
    [b"", b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n" + encode_event(TEXT_CHUNK)],
)
def test_idle_timeout_fails_a_stalled_response(complete, prefix):
    is_done = threading.Event()

    def generate_response():
        yield prefix
        is_done.wait(30)

    with Server(Reply(raw=generate_response()), HI) as server:
        with pytest.raises(RequestTimeoutError, match=r"idle_timeout=0\.1 s") as caught:
            complete(create_backend(server, idle_timeout=0.1))
        is_done.set()
    assert caught.value.retryable


def test_idle_timeout_restarts_on_headers_and_heartbeats(complete):
    def generate_response():
        for data in b"HTTP/1.1 200 OK\r\n", *[b"x: 1\r\n"] * 12, b"\r\n", *[b":\n\n"] * 12:
            time.sleep(0.05)
            yield data
        yield encode_event(TEXT_CHUNK) + encode_event(FINAL_CHUNK)

    with Server(Reply(raw=generate_response())) as server:
        assert complete(create_backend(server, idle_timeout=0.5)) == "Hi"


@pytest.mark.parametrize("value", [0, -1, "5", float("nan")])
def test_invalid_idle_timeout_is_rejected(value):
    with Server() as server, pytest.raises(UsageError, match="idle_timeout must be"):
        create_backend(server, idle_timeout=value)
