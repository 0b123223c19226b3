"""Create the backend for a model name, and reject misspelled options."""

from typing import Any
lazy from difflib import get_close_matches

from ferrule.errors import UsageError
from ferrule.providers.backend import Backend
lazy from ferrule.local import LocalBackend
lazy from ferrule.providers.http_backend import HTTPBackend

_HTTP_ONLY_OPTIONS = ("base_url", "api_key", "protocol", "headers", "extra_body")
_SAMPLING_PARAMETERS = (
    *("temperature", "top_p", "top_k", "min_p", "stop", "seed", "reasoning_effort", "n"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "presence_penalty"),
    *("frequency_penalty", "repetition_penalty", "repeat_penalty", "top_logprobs", "logprobs"),
)
_OPTIONS = (
    *_HTTP_ONLY_OPTIONS,
    "dialect",
    "timeout",
    "idle_timeout",
    "max_retries",
    "strict",
    "context_window",
)
_MISPLACED_KEYWORD_HINTS = {
    **dict.fromkeys(("model", "model_name", "model_provider"), 'Write Model("provider:model")'),
    **dict.fromkeys(("stream", "streaming"), "Call stream() instead of invoke()"),
    **dict.fromkeys(("tools", "tool_choice"), "Pass it to bind_tools()"),
    "messages": "Pass them to invoke()",
}


def create_backend(name: str, params: dict[str, Any], **options: Any) -> Backend:
    """Return the backend for `provider:model`. Options that are None keep their defaults."""
    provider, _, model = (part.strip() for part in name.replace("：", ":").partition(":"))
    _check_keywords(params)
    options = {key: value for key, value in options.items() if value is not None}
    if provider.lower() == "local":
        if invalid_keys := [key for key in _HTTP_ONLY_OPTIONS if key in options]:
            raise UsageError(
                f"The embedded model takes no {invalid_keys[0]}. For a server on this machine, use "
                '"ollama:NAME", or "openai:NAME" with base_url=.'
            )
        options.pop("strict", None)  # Its grammar makes every call strict.
        return LocalBackend(model, params=params, **options)
    if not model:
        raise UsageError(
            f"Cannot parse a provider and a model from {name!r}. Write them as provider:model, "
            'such as "dashscope:qwen-plus", or use "local".'
        )
    return HTTPBackend(provider.lower(), model, params=params, **options)


def _check_keywords(params: dict[str, Any]) -> None:
    """Reject a misspelled keyword, which could send a key or a URL as a parameter."""
    for key in params.keys() - _SAMPLING_PARAMETERS:
        if key in _MISPLACED_KEYWORD_HINTS:
            raise UsageError(f"Model takes no {key}=. {_MISPLACED_KEYWORD_HINTS[key]}.")
        suggestions = get_close_matches(key, (*_SAMPLING_PARAMETERS, *_OPTIONS), 1, 0.85)
        suggestions += ["api_key"] * key.endswith("api_key")
        suggestions += ["base_url"] * key.endswith(("api_base", "url"))
        if suggestions:
            raise UsageError(
                f"Model takes no {key}=. Did you mean {suggestions[0]}=? If the server "
                "takes it, put it in extra_body=."
            )
