import asyncio

import pytest
import trustme
from support.transport import NoReaderEventLoop, complete_async, complete_blocking

from ferrule.transport.blocking import close_idle_sessions


@pytest.fixture(params=["blocking", "async", "no_add_reader"])
def complete(request):
    """A function from a backend to its response text, for each way to wait for sockets."""
    if request.param == "blocking":
        yield complete_blocking
    else:
        loop_factory = NoReaderEventLoop if request.param == "no_add_reader" else None
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            yield lambda backend: runner.run(complete_async(backend))


@pytest.fixture(autouse=True)
def reset_network_state(monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name in "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)
    yield
    close_idle_sessions()


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def ca_file(authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return str(tmp_path / "ca.pem")
