import gzip
import socket
import threading

import pytest
from support.server import Reply, Server

from ferrule.errors import NetworkError, RequestTimeoutError, UsageError
from ferrule.transport.blocking import send_request


def test_get_returns_the_status_and_decompressed_body():
    with Server(Reply(gzip.compress(b"gone"), 404, {"Content-Encoding": "gzip"})) as server:
        url = f"{server.url}/城?q=a%20b"
        response = send_request("GET", url, headers={"X-Key": "k"}, timeout=5)
    assert (response.status, response.body) == (404, b"gone")
    (request,) = server.requests
    assert (request.path, request.headers["X-Key"]) == ("/v1/%E5%9F%8E?q=a%20b", "k")


def test_reused_handle_sends_each_method_and_body_as_given():
    requests = [("PUT", b"a\0b"), ("PUT", b"c"), ("GET", None), ("DELETE", b"d"), ("DELETE", None)]
    requests += [("HEAD", None), ("POST", None), ("PATCH", bytes(99_999)), ("GET", None)]
    with Server("") as server:
        for method, body in requests:
            assert send_request(method.lower(), server.url, body=body, timeout=5).status == 200
    assert [(each.method, each.body or None) for each in server.requests] == requests
    assert not any("Content-Type" in each.headers for each in server.requests)


def test_url_and_headers_are_sent_as_given():
    with Server("") as server:
        url = server.origin.replace("//", "//me:pw@") + "/a/../b%2Fc#fragment"
        send_request("GET", url, headers={"X-Empty": "", "Accept": "text/csv"}, timeout=5)
    (request,) = server.requests
    assert request.path == "/a/../b%2Fc"
    assert request.headers["X-Empty"] == ""
    assert request.headers.get_all("Accept") == ["text/csv"]
    assert request.headers["Authorization"] == "Basic bWU6cHc="


def test_redirect_is_returned_with_only_its_own_headers():
    interim = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    head = b"HTTP/1.1 302 Found: x\r\nLocation: /b\r\nVary: a\r\nVary: b\r\n\r\n"
    with Server(Reply(raw=[interim, head])) as server:
        response = send_request("GET", server.url, timeout=5)
    assert (response.status, response.headers) == (302, {"location": "/b", "vary": "a, b"})


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_request_with_effects_is_not_resent_on_a_reused_connection(method):
    with Server("", Reply(raw=[]), "") as server:
        send_request("GET", server.url, timeout=5)
        with pytest.raises(NetworkError, match="without a response") as caught:
            send_request(method, server.url, timeout=5)
    assert caught.value.request_sent is True
    assert [request.method for request in server.requests] == ["GET", method]


def test_get_is_resent_on_a_new_connection():
    with Server("", Reply(raw=[]), "ok") as server:
        send_request("GET", server.url, timeout=5)
        assert send_request("GET", server.url, timeout=5).body == b"ok"


def test_request_with_effects_skips_a_connection_that_is_already_closed():
    with Server(Reply(raw=[b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"])) as server:
        for _ in range(2):
            assert send_request("POST", server.url, timeout=5).status == 200
            assert server.wait_until_idle()


def test_request_sent_distinguishes_a_refused_connection_from_a_timeout():
    with socket.socket() as unused, pytest.raises(NetworkError) as refused:
        unused.bind(("127.0.0.1", 0))
        send_request("POST", f"http://127.0.0.1:{unused.getsockname()[1]}", timeout=5)
    is_done = threading.Event()
    with Server(lambda _: is_done.wait(10)) as server:
        with pytest.raises(RequestTimeoutError) as timed_out:
            send_request("POST", server.url, timeout=0.2)
        is_done.set()
    assert (refused.value.request_sent, timed_out.value.request_sent) == (False, True)


def test_max_bytes_applies_after_decompression():
    with Server(Reply(gzip.compress(bytes(1001)), headers={"Content-Encoding": "gzip"})) as server:
        assert len(send_request("GET", server.url, timeout=5, max_bytes=1001).body) == 1001
        with pytest.raises(NetworkError, match="more than the limit of 1,000 bytes") as caught:
            send_request("GET", server.url, timeout=5, max_bytes=1000)
    assert caught.value.request_sent is True


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "GET / HTTP/1.1\r\n"},
        {"url": "ftp://127.0.0.1"},
        {"url": "http://127.0.0.1 x/"},
        {"headers": {"x": "a\r\nb: c"}},
        {"headers": {"x;": "a"}},
        {"headers": {"Content-Length": "0"}},
        {"timeout": 0},
    ],
)
def test_invalid_argument_is_rejected_before_sending(arguments):
    with Server("") as server, pytest.raises(UsageError):
        send_request(**{"method": "GET", "url": server.url, "timeout": 5} | arguments)
    assert server.requests == []


def test_use_proxy_false_ignores_the_proxy_variables(monkeypatch):
    with Server("direct") as server, Server("proxied") as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.origin)
        assert send_request("GET", server.url, timeout=5).body == b"proxied"
        assert send_request("GET", server.url, timeout=5, use_proxy=False).body == b"direct"
