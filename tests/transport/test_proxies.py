import select
import socket
from base64 import b64encode

import pytest
from support.server import Handler, ReceivedRequest, Reply, Server, create_completion
from support.transport import HI, create_backend, create_server_context, repeat_forever

from ferrule.errors import ModelError, NetworkError, RequestTimeoutError, UsageError
from ferrule.transport.route import resolve_route, split_url

PROXY_AUTHORIZATION = "Basic " + b64encode(b"me:p@ssword").decode()


class TunnelHandler(Handler):
    """An HTTP proxy that answers plain requests itself, and tunnels to loopback ports."""

    def do_CONNECT(self):
        reply = self.server.select_reply(
            ReceivedRequest("CONNECT", self.path, self.headers, b"", 0)
        )
        self.close_connection = True
        for data in reply.raw or [b"HTTP/1.1 %d Proxy\r\n\r\n" % reply.status]:
            self.wfile.write(data)
        if reply.status == 200:
            self.relay_to(int(self.path.split(":")[1]))

    def relay_to(self, port):
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            peers = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(peers, [], [])[0][0]).recv(65536):
                peers[source].sendall(data)


class Socks5Handler(TunnelHandler):
    """Records the host name and credentials, and connects to that port on loopback."""

    def handle(self):
        read, credentials = self.rfile.read, b""
        if 2 in read(read(2)[1]):
            self.wfile.write(b"\5\2")
            credentials = read(read(2)[1]) + b":" + read(read(1)[0])
            self.wfile.write(b"\1\0")
        else:
            self.wfile.write(b"\5\0")
        host = read(read(1)[0]).decode() if read(4)[3] == 3 else socket.inet_ntoa(read(4))
        port = int.from_bytes(read(2))
        self.server.select_reply(ReceivedRequest("SOCKS", host, None, credentials, port))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        self.relay_to(port)


def add_credentials(url):
    return url.replace("//", "//me:p%40ssword@")


def get_proxy(url):
    return resolve_route(split_url(url, "url")).proxy


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "ALL_PROXY", "all_proxy"])
def test_http_uses_the_proxy_unless_excluded(complete, variable, monkeypatch):
    with Server(HI) as server, Server(create_completion("Proxy")) as proxy:
        monkeypatch.setenv(variable, add_credentials(proxy.origin))
        assert complete(create_backend(server)) == "Proxy"
        assert complete(create_backend(server, use_proxy=False)) == "Hi"
        monkeypatch.setenv("NO_PROXY", f"other.test, 127.0.0.1:{server.server_port}")
        assert complete(create_backend(server)) == "Hi"
    (request,) = proxy.requests
    assert request.path == f"{server.url}/chat/completions"
    assert request.headers["Proxy-Authorization"] == PROXY_AUTHORIZATION
    assert "Proxy-Authorization" not in server.requests[0].headers


@pytest.mark.parametrize("proxy_uses_tls", [False, True])
def test_https_is_tunnelled_and_credentials_reach_only_their_host(
    complete, authority, ca_file, proxy_uses_tls, monkeypatch
):
    context = create_server_context(authority)
    with (
        Server(HI, tls=context) as server,
        Server("", tls=proxy_uses_tls and context, handler=TunnelHandler) as proxy,
    ):
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
        monkeypatch.setenv("https_proxy", add_credentials(proxy.origin))
        assert [complete(create_backend(server)) for _ in range(2)] == ["Hi", "Hi"]
    (request,) = proxy.requests
    assert request.headers["Proxy-Authorization"] == PROXY_AUTHORIZATION
    assert "Authorization" not in request.headers
    assert "Proxy-Authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [("HTTPS_PROXY", "socks5"), ("ALL_PROXY", "socks5h"), ("all_proxy", "socks")],
)
def test_socks5_proxy_authenticates_and_resolves_the_host(
    complete, authority, ca_file, variable, scheme, monkeypatch
):
    with (
        Server(HI, tls=create_server_context(authority, "localhost")) as server,
        Server("", handler=Socks5Handler) as proxy,
    ):
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
        monkeypatch.setenv(variable, add_credentials(proxy.origin.replace("http", scheme)))
        base_url = server.url.replace("127.0.0.1", "localhost")
        assert complete(create_backend(server, base_url=base_url)) == "Hi"
    (request,) = proxy.requests
    assert (request.path, request.body) == ("localhost", b"me:p@ssword")


def test_rejecting_proxy_is_named_without_its_password(complete, authority, monkeypatch):
    with (
        Server(HI, tls=create_server_context(authority)) as server,
        Server(Reply(status=407), handler=TunnelHandler) as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", add_credentials(proxy.origin))
        with pytest.raises(NetworkError, match=f"proxy {proxy.origin}.*407") as caught:
            complete(create_backend(server))
    assert "ssword" not in str(caught.value)
    assert caught.value.request_sent is False


def test_proxy_password_is_redacted_from_error_responses(complete, monkeypatch):
    with Server(Reply(f"bad login p@ssword, {PROXY_AUTHORIZATION}", 407)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", add_credentials(proxy.origin))
        with pytest.raises(ModelError, match=r"bad login \[redacted\], Basic \[redacted\]"):
            complete(create_backend(proxy))


def test_timeout_covers_a_slow_tunnel(complete, monkeypatch):
    reply = Reply(raw=repeat_forever(b"HTTP/1.1 200 OK\r\n", b"x-wait: 1\r\n"))
    with Server(reply, handler=TunnelHandler) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.origin)
        base_url = proxy.url.replace("http", "https")
        with pytest.raises(RequestTimeoutError) as caught:
            complete(create_backend(proxy, base_url=base_url, timeout=0.15))
    assert caught.value.request_sent is False


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("*", "http://a.test", True),
        (".a.test", "http://b.a.test", True),
        ("A.test", "http://a.test:81", True),
        ("b.test a.test", "http://a.test", True),
        ("a.test", "http://ba.test", False),
        ("a.test:81", "http://a.test:81", True),
        ("a.test:81", "http://a.test:82", False),
        ("127.0.0.0/8", "http://127.0.0.2", True),
        ("::1", "http://[::1]:81", True),
        ("[::1]", "http://[::1]:81", True),
        ("", "http://a.test.", False),
    ],
)
def test_no_proxy_matches_domains_ports_and_networks(no_proxy, url, is_direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert get_proxy(url) == (None if is_direct else "http://proxy.test:3128")


def test_scheme_variable_takes_precedence_over_all_proxy(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://first.test")
    monkeypatch.setenv("ALL_PROXY", "socks5://second.test")
    assert get_proxy("https://a.test") == "http://first.test:80"
    assert get_proxy("http://a.test") == "socks5h://second.test:1080"


@pytest.mark.parametrize("value", ["ftp://me:hunter2@proxy.test", "http://me:hunter2@:x"])
def test_invalid_proxy_error_names_the_variable(value, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(UsageError, match="ALL_PROXY must look like") as caught:
        get_proxy("https://a.test")
    assert "hunter2" not in str(caught.value)
