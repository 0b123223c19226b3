import pytest

from ferrule.providers.registry import PROVIDERS


@pytest.fixture(autouse=True)
def clear_provider_variables(monkeypatch):
    names = ["DASHSCOPE_HTTP_BASE_URL", "DASHSCOPE_REGION", "DASHSCOPE_WORKSPACE"]
    for provider in PROVIDERS.values():
        names += [provider.url_variable, *provider.key_variables]
    for name in names:
        monkeypatch.delenv(name, raising=False)
