import asyncio
import gzip
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.server import Reply, Server, create_completion, create_stream_reply, encode_value
from support.transport import (
    FINAL_CHUNK,
    HI,
    TEXT_CHUNK,
    complete_async,
    complete_blocking,
    create_backend,
)

from ferrule.errors import ModelError, NetworkError
from ferrule.transport import blocking

DISCONNECT = Reply(raw=[])


def test_connection_is_shared_by_backends_and_streams(complete):
    with Server(
        HI, create_stream_reply(TEXT_CHUNK, FINAL_CHUNK, "[DONE]"), Reply("no", 500), HI
    ) as server:
        assert [complete(create_backend(server)) for _ in range(2)] == ["Hi", "Hi"]
        with pytest.raises(ModelError):
            complete(create_backend(server))
        complete(create_backend(server))
    assert len({request.port for request in server.requests}) == 1


def test_reused_connection_sends_each_backends_own_key(complete):
    with Server(HI) as server:
        for api_key in "first", "second", "":
            complete(create_backend(server, api_key=api_key))
    keys = [request.headers["Authorization"] for request in server.requests]
    assert keys == ["Bearer first", "Bearer second", None]


def test_dead_reused_connection_is_replaced(complete):
    with Server(HI, DISCONNECT, HI) as server:
        assert [complete(create_backend(server)) for _ in range(2)] == ["Hi", "Hi"]


def test_unsolicited_data_on_an_idle_connection_is_not_a_response(complete):
    is_idle, body = threading.Event(), encode_value(HI)

    def generate_response():
        yield b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        is_idle.wait(5)
        yield b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n"

    with Server(Reply(raw=generate_response()), HI) as server:
        complete(create_backend(server))
        is_idle.set()
        assert server.wait_until_idle()
        assert complete(create_backend(server)) == "Hi"


def test_expired_sessions_are_closed_by_a_request_to_another_host(monkeypatch):
    with Server(HI) as first, Server(HI) as second:
        complete_blocking(create_backend(first))
        monkeypatch.setattr(blocking, "KEEP_ALIVE_SECONDS", 0)
        complete_blocking(create_backend(second))
        assert first.wait_until_idle()


def test_large_request_arrives_complete(complete):
    with Server(HI) as server:
        for _ in range(2):
            complete(create_backend(server, extra_body={"pad": "a" * 9_000_000}))
    assert [len(request.json["pad"]) for request in server.requests] == [9_000_000] * 2
    assert "Expect" not in server.requests[0].headers


def test_request_on_a_new_connection_is_sent_once(complete):
    with Server(DISCONNECT) as server, pytest.raises(NetworkError) as caught:
        complete(create_backend(server))
    assert caught.value.retryable
    assert caught.value.request_sent is True
    assert len(server.requests) == 1


def test_refused_connection_names_the_host(complete):
    with socket.socket() as unused, Server() as server:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(NetworkError, match=host) as caught:
            complete(create_backend(server, base_url=f"http://{host}"))
    assert caught.value.request_sent is False


def test_host_name_is_resolved(complete):
    with Server(HI) as server:
        base_url = server.url.replace("127.0.0.1", "localhost")
        assert complete(create_backend(server, base_url=base_url)) == "Hi"


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.0 200 OK\r\n\r\n",
        b"HTTP/1.1 200 OK\nConnection: close\n\n",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\n",
        b"HTTP/1.0 200 OK\r\nx-folded: a\r\n b\r\n\r\n",
        b"HTTP/1.0 200 OK\r\nset-cookie: " + b"a" * 10_000 + b"\r\n\r\n",
    ],
    ids=["http_1.0", "bare_lf", "continue", "folded_header", "10_kb_header"],
)
def test_unusual_response_head_is_accepted(complete, head):
    with Server(Reply(raw=[head, encode_value(HI)])) as server:
        assert complete(create_backend(server)) == "Hi"


@pytest.mark.parametrize(
    "reply",
    [
        create_stream_reply(TEXT_CHUNK, cut=True),
        create_stream_reply(TEXT_CHUNK),
        Reply('{"choices": [{"mess', cut=True),
        Reply(raw=[b"SSH-2\r\n"]),
        Reply(gzip.compress(b'{"a"') + gzip.compress(b": 1}"), 200, {"Content-Encoding": "gzip"}),
    ],
    ids=["cut_stream", "unfinished_stream", "cut_body", "not_http", "multi_member_gzip"],
)
def test_unreadable_response_is_retryable(complete, reply):
    with Server(reply) as server, pytest.raises(NetworkError) as caught:
        complete(create_backend(server))
    assert caught.value.retryable
    assert caught.value.request_sent is True


def test_compressed_response_is_decompressed(complete):
    text = "天气" * 300_000
    body = gzip.compress(encode_value(create_completion(text)))
    with Server(Reply(chunks=[body[:5], body[5:]], headers={"Content-Encoding": "gzip"})) as server:
        assert complete(create_backend(server)) == text


def test_redirects_and_cookies_are_ignored(complete):
    with Server(HI) as other:
        headers = {"Location": other.url, "Set-Cookie": "a=b"}
        with Server(Reply("", 307, headers), HI) as server:
            with pytest.raises(ModelError, match="Redirects are not followed"):
                complete(create_backend(server))
            complete(create_backend(server))
    assert other.requests == []
    assert "Cookie" not in server.requests[1].headers


@pytest.mark.parametrize("mode", ["threads", "tasks"])
def test_concurrent_requests_neither_queue_nor_reconnect(mode):
    barrier = threading.Barrier(100, timeout=20)

    async def complete_twice_async():
        return [await complete_async(backend) for _ in range(2)]

    async def gather_results():
        return await asyncio.gather(*(complete_twice_async() for _ in range(100)))

    with Server(lambda _: create_completion(str(barrier.wait()))) as server:
        backend = create_backend(server)
        if mode == "tasks":
            results = asyncio.run(gather_results())
        else:
            with ThreadPoolExecutor(100) as pool:
                results = [
                    *pool.map(lambda _: [complete_blocking(backend) for _ in range(2)], range(100))
                ]
    assert [len(set(column)) for column in zip(*results, strict=True)] == [100, 100]
    assert len({request.port for request in server.requests}) == 100


def test_blocking_request_works_without_poll(monkeypatch):
    monkeypatch.delattr(select, "poll", raising=False)
    with Server(HI) as server:
        backend = create_backend(server, extra_body={"pad": "a" * 9_000_000})
        assert [complete_blocking(backend) for _ in range(2)] == ["Hi", "Hi"]
