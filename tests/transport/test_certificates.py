import hashlib
import ssl
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.oid import NameOID
from support.server import Reply, Server, encode_value
from support.transport import HI, create_backend, create_server_context

from ferrule.errors import NetworkError, UsageError
from ferrule.transport import transfer
from ferrule.transport.blocking import send_request


@pytest.fixture
def server(authority):
    with Server(HI, tls=create_server_context(authority)) as server:
        yield server


@pytest.fixture
def ca_directory(authority, tmp_path):
    """A directory in which the certificate is named by OpenSSL's hash of its subject."""
    subject = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject
    canonical = b"".join(
        x509.Name([x509.NameAttribute(each.oid, each.value.lower())]).public_bytes()[2:]
        for each in subject
        if each.oid in (NameOID.ORGANIZATION_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME)
    )
    directory = tmp_path / "证书"
    directory.mkdir()
    subject_hash = hashlib.sha1(canonical).digest()[3::-1].hex()
    authority.cert_pem.write_to_path(directory / f"{subject_hash}.0")
    return str(directory)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_private_authority_is_trusted_only_when_configured(
    complete, server, ca_file, variable, monkeypatch
):
    with pytest.raises(NetworkError, match="SSL_CERT_FILE") as caught:
        complete(create_backend(server))
    assert not caught.value.retryable
    assert caught.value.request_sent is False
    monkeypatch.setenv(variable, ca_file)
    assert [complete(create_backend(server)) for _ in range(2)] == ["Hi", "Hi"]
    assert len({request.port for request in server.requests}) == 1


@pytest.mark.parametrize("variable", ["SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"])
def test_ca_directory_is_trusted(complete, server, ca_directory, variable, monkeypatch):
    monkeypatch.setenv(variable, ca_directory)
    assert complete(create_backend(server)) == "Hi"


@pytest.mark.parametrize("has_file", [True, False])
def test_system_authorities_are_where_python_finds_them(
    complete, server, ca_file, ca_directory, has_file, monkeypatch
):
    paths = ssl.get_default_verify_paths()._replace(
        openssl_cafile=ca_file if has_file else f"{ca_file}.missing",
        openssl_capath=f"{ca_directory}.missing" if has_file else ca_directory,
    )
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    assert complete(create_backend(server)) == "Hi"


def test_system_authorities_of_this_machine_are_found():
    if not ssl.create_default_context().cert_store_stats()["x509_ca"]:
        pytest.skip("Python has no CA file here")
    ca_file, _ = transfer._find_system_authorities()
    assert "BEGIN CERTIFICATE" in Path(ca_file).read_text("utf-8")


def test_certificate_for_another_host_is_rejected(complete, authority, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    context = create_server_context(authority, "other.test")
    with Server(HI, tls=context) as server, pytest.raises(NetworkError):
        complete(create_backend(server))
    assert server.requests == []


@pytest.mark.parametrize("content", [None, "not a certificate"])
def test_unusable_ca_file_is_named(complete, server, content, tmp_path, monkeypatch):
    if content:
        (tmp_path / "broken.pem").write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "broken.pem"))
    with pytest.raises(UsageError, match=r"broken\.pem"):
        complete(create_backend(server))


def test_body_may_end_without_tls_close_notify(complete, authority, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    reply = Reply(raw=[b"HTTP/1.0 200 OK\r\n\r\n", encode_value(HI)])
    with Server(reply, tls=create_server_context(authority)) as server:
        assert complete(create_backend(server)) == "Hi"
        assert send_request("GET", server.url, timeout=5).body == encode_value(HI)


def test_body_shorter_than_its_length_is_an_error_over_tls(authority, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    context = create_server_context(authority)
    with Server(Reply("abc", cut=True), tls=context) as server, pytest.raises(NetworkError):
        send_request("GET", server.url, timeout=5)
