from contextlib import ExitStack

import httpx
import pytest
from support.gateway import CLIENT_TYPES, create_model, start_gateway_server
from support.server import Server
from support.wire import get_weather

from ferrule.gateway import create_app


@pytest.fixture(scope="session")
def gateway():
    with start_gateway_server() as server:
        yield server


@pytest.fixture(scope="session")
def http(gateway):
    with httpx.Client(base_url=gateway.origin, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(autouse=True)
def disable_backoff(request, monkeypatch):
    async def skip_sleep(self, seconds):
        pass

    if "Retry-After" not in str(getattr(getattr(request.node, "callspec", None), "params", "")):
        monkeypatch.setattr("ferrule.runtime.executors.aio.AsyncExecutor.sleep", skip_sleep)


@pytest.fixture
def start_upstream(gateway):
    """Return a function that starts an upstream with replies, and points the gateway at it."""
    with ExitStack() as stack:

        def start(*replies, protocol="chat", **model_options):
            upstream = stack.enter_context(Server(*replies))
            gateway.app = create_app(create_model(upstream, protocol, **model_options))
            return upstream

        yield start


@pytest.fixture(params=CLIENT_TYPES)
def client_protocol(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "stream"])
def client(request, gateway, client_protocol):
    return CLIENT_TYPES[client_protocol](gateway, request.param, [get_weather])


@pytest.fixture
def stream_client(gateway, client_protocol):
    return CLIENT_TYPES[client_protocol](gateway, True, [get_weather])
