"""Resolve a provider's base URL from `base_url=`, the environment and the provider table."""

import os
import re
from urllib.parse import SplitResult

from msgspec.structs import replace

from ferrule.errors import UsageError
from ferrule.providers.registry import PROVIDERS, Provider
from ferrule.transport.route import split_url

_NATIVE_PATH, _COMPATIBLE_PATH = "/api/v1", "/compatible-mode/v1"
_ANTHROPIC_PATH = "/apps/anthropic"
_DASHSCOPE_PATHS = {"dashscope": _NATIVE_PATH, "anthropic": _ANTHROPIC_PATH}
_DEFAULT_REGION = "cn-beijing"
_SHARED_HOSTS = {
    _DEFAULT_REGION: "dashscope.aliyuncs.com",
    "cn-hongkong": "cn-hongkong.dashscope.aliyuncs.com",
    **dict.fromkeys(
        ("ap-southeast-1", "ap-northeast-1", "us-east-1", "eu-central-1"),
        "dashscope-intl.aliyuncs.com",
    ),
}


def resolve_provider(
    name: str, model: str, base_url: str | None, protocol: str | None
) -> tuple[Provider, SplitResult]:
    """Return the table row of provider `name`, adjusted to its base URL, and that URL."""
    if name not in PROVIDERS:
        raise UsageError(
            f"unknown provider {name!r}. Use one of: local, {', '.join(sorted(PROVIDERS))}. "
            'For any other compatible server, use Model("openai:NAME", base_url=...).'
        )
    provider = PROVIDERS[name]
    if name.startswith("dashscope") and not base_url:
        return _resolve_dashscope(provider, protocol)
    url = split_url(str(base_url), "base_url") if base_url else _read_url(provider.url_variable)
    if not (url or provider.url):
        raise UsageError(
            f"{name} has no default base URL: set {provider.url_variable} or base_url=."
        )
    url = url or split_url(provider.url, provider.url_variable)
    if name == "openai" and not _is_in_domain(url, "api.openai.com"):
        provider = replace(provider, protocol="chat", quirks=(), needs_key=False)
    if name == "ollama" and (
        model.endswith(("-cloud", ":cloud")) or _is_in_domain(url, "ollama.com")
    ):
        provider = replace(provider, context_window=None)
    return provider, url


def get_provider_headers(name: str) -> dict[str, str]:
    """Return the headers that the environment sets for provider `name`."""
    workspace = _read_label("DASHSCOPE_WORKSPACE") if name.startswith("dashscope") else ""
    return {"x-dashscope-workspace": workspace} if workspace else {}


def _resolve_dashscope(provider: Provider, protocol: str | None) -> tuple[Provider, SplitResult]:
    """Read the variables of DashScope's SDK, in which a base URL has the native path."""
    path = _DASHSCOPE_PATHS.get(protocol or provider.protocol, _COMPATIBLE_PATH)
    is_native = provider.protocol == "dashscope"
    if is_native and (url := _read_url(provider.url_variable)):
        return provider, url
    url = _read_url("DASHSCOPE_BASE_URL") or _read_url("DASHSCOPE_HTTP_BASE_URL")
    if url:
        url_path = url.path.rstrip("/")
        is_standard_path = url_path in ("", _NATIVE_PATH, _COMPATIBLE_PATH, _ANTHROPIC_PATH)
        if is_standard_path and _is_in_domain(url, "aliyuncs.com"):
            return provider, url._replace(path=path)
        has_native_path = url_path.endswith(_NATIVE_PATH)
        if has_native_path and not (is_native or protocol):
            # A private gateway may serve only the native protocol.
            return replace(provider, quirks=(*provider.quirks, "native_url")), url
        if has_native_path or not is_native:
            return provider, url
    return provider, split_url(f"https://{_build_dashscope_host()}{path}", provider.url_variable)


def _build_dashscope_host() -> str:
    region = _read_label("DASHSCOPE_REGION") or _DEFAULT_REGION
    if workspace := _read_label("DASHSCOPE_WORKSPACE"):
        return f"{workspace}.{region}.maas.aliyuncs.com"
    if region not in _SHARED_HOSTS:
        raise UsageError(
            f"DASHSCOPE_REGION={region} has no shared host. Use one of {', '.join(_SHARED_HOSTS)}, "
            "or set DASHSCOPE_WORKSPACE."
        )
    return _SHARED_HOSTS[region]


def _read_url(variable: str) -> SplitResult | None:
    value = os.environ.get(variable, "").strip()
    return split_url(value, variable) if value else None


def _read_label(variable: str) -> str:
    """Return the value of `variable`, which becomes part of a host name."""
    value = os.environ.get(variable, "").strip()
    if value and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", value):
        raise UsageError(
            f"{variable} must be an id of letters, digits and hyphens. For a URL, set "
            "DASHSCOPE_BASE_URL."
        )
    return value


def _is_in_domain(url: SplitResult, domain: str) -> bool:
    return f".{url.hostname}".endswith(f".{domain}")
