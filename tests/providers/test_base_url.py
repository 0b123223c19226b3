import pytest
from support.server import Reply, Server, create_completion
from support.wire import SAMPLES, get_response

from ferrule.errors import UsageError
from ferrule.providers.base_url import resolve_provider
from ferrule.providers.http_backend import HTTPBackend

INTERNATIONAL = "https://dashscope-intl.aliyuncs.com"


@pytest.mark.parametrize(
    ("provider", "path"), [("dashscope", "/compatible-mode/v1"), ("dashscope-native", "/api/v1")]
)
@pytest.mark.parametrize(
    ("variables", "origin"),
    [
        ({}, "https://dashscope.aliyuncs.com"),
        ({"BASE_URL": f"{INTERNATIONAL}/api/v1/"}, INTERNATIONAL),
        (
            {"BASE_URL": f"{INTERNATIONAL}/compatible-mode/v1", "REGION": "cn-hongkong"},
            INTERNATIONAL,
        ),
        ({"HTTP_BASE_URL": f"{INTERNATIONAL}/api/v1"}, INTERNATIONAL),
        ({"REGION": "ap-southeast-1"}, INTERNATIONAL),
        ({"WORKSPACE": "ws-1"}, "https://ws-1.cn-beijing.maas.aliyuncs.com"),
        ({"WORKSPACE": "ws-1", "REGION": "xx-1"}, "https://ws-1.xx-1.maas.aliyuncs.com"),
    ],
)
def test_dashscope_url_follows_the_sdk_variables(provider, path, variables, origin, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"DASHSCOPE_{name}", value)
    assert resolve_provider(provider, "m", None, None)[1].geturl() == origin + path


@pytest.mark.parametrize(
    ("name", "value"), [("DASHSCOPE_WORKSPACE", "a.invalid/"), ("DASHSCOPE_REGION", "xx-1")]
)
def test_invalid_dashscope_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        resolve_provider("dashscope", "m", None, None)


@pytest.mark.parametrize(
    ("responses", "path"),
    [
        ([SAMPLES["dashscope"][0]], "/api/v1/services/aigc/text-generation/generation"),
        ([Reply("Not Found", 404), create_completion("Hi")], "/api/v1/chat/completions"),
    ],
)
def test_private_gateway_at_the_native_path_may_use_either_protocol(responses, path, monkeypatch):
    with Server(*responses) as server:
        monkeypatch.setenv("DASHSCOPE_BASE_URL", f"{server.origin}/api/v1")
        monkeypatch.setenv("DASHSCOPE_WORKSPACE", "ws-1")
        assert get_response(HTTPBackend("dashscope", "m", api_key="key")).content
    request = server.requests[-1]
    assert (request.path, request.headers["X-DashScope-WorkSpace"]) == (path, "ws-1")


@pytest.mark.parametrize(
    ("model", "base_url", "context_window"),
    [
        ("gpt-oss:120b-cloud", None, None),
        ("glm-5:cloud", None, None),
        ("gpt-oss:120b", "https://ollama.com/v1", None),
        ("cloudy:7b", None, 4096),
    ],
)
def test_ollama_window_applies_only_to_local_models(model, base_url, context_window):
    assert resolve_provider("ollama", model, base_url, None)[0].context_window == context_window
