import pytest
from starlette.testclient import TestClient
from support.web_agent import create_agent

from ferrule.web import create_app


@pytest.fixture(autouse=True)
def effect_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WEB_TEST_DIRECTORY", str(tmp_path))
    yield tmp_path
    (tmp_path / "gate").touch()


@pytest.fixture
def agent(tmp_path):
    return create_agent(journal=tmp_path / "runs.db")


@pytest.fixture
def client(agent):
    with TestClient(create_app(agent)) as client:
        yield client
