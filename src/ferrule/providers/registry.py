"""The provider table."""

from typing import Literal

from msgspec import Struct

from ferrule.providers.quirks import Quirk

ProtocolName = Literal["chat", "responses", "anthropic", "dashscope"]


class Provider(Struct, frozen=True):
    url: str
    """The default base URL, or "" if each customer has their own."""
    url_variable: str
    key_variables: tuple[str, ...]
    """The first variable that is set supplies the key."""
    quirks: tuple[Quirk, ...] = ()
    protocol: ProtocolName = "chat"
    needs_key: bool = True
    key_header: str = "Authorization"
    context_window: int | None = None
    max_tools: int | None = None


_AUTO_ONLY: tuple[Quirk, ...] = ("no_named_choice", "no_forced_choice", "no_none_choice")
_DASHSCOPE: tuple[Quirk, ...] = (
    "explicit_parallel",
    "no_search_name",
    "quota_is_throttling",
    "inline_refs",
    "audio_as_url",
)
_OPENAI: tuple[Quirk, ...] = ("max_completion_tokens", "bounded_ids", "no_root_union")

PROVIDERS: dict[str, Provider] = {
    "openai": Provider(
        "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",),
        _OPENAI, protocol="responses", max_tools=128,
    ),
    "azure": Provider(
        "", "AZURE_BASE_URL", ("AZURE_OPENAI_API_KEY",),
        _OPENAI, key_header="api-key", max_tools=128,
    ),
    "anthropic": Provider(
        "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",),
        protocol="anthropic", key_header="x-api-key",
    ),
    "dashscope": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_BASE_URL",
        ("DASHSCOPE_API_KEY",), _DASHSCOPE,
    ),
    "dashscope-native": Provider(
        "https://dashscope.aliyuncs.com/api/v1", "DASHSCOPE_NATIVE_BASE_URL",
        ("DASHSCOPE_API_KEY",), _DASHSCOPE, protocol="dashscope",
    ),
    "siliconflow": Provider(
        "https://api.siliconflow.cn/v1", "SILICONFLOW_BASE_URL", ("SILICONFLOW_API_KEY",),
        ("no_none_choice",), max_tools=128,
    ),
    "deepseek": Provider(
        "https://api.deepseek.com", "DEEPSEEK_BASE_URL", ("DEEPSEEK_API_KEY",),
        ("needs_reasoning",), max_tools=128,
    ),
    "kimi": Provider(
        "https://api.moonshot.ai/v1", "KIMI_BASE_URL", ("MOONSHOT_API_KEY", "KIMI_API_KEY"),
        ("fixed_sampling", "inline_refs"), max_tools=128,
    ),
    "glm": Provider(
        "https://api.z.ai/api/paas/v4", "GLM_BASE_URL", ("ZAI_API_KEY", "ZHIPUAI_API_KEY"),
        (*_AUTO_ONLY, "inline_refs", "no_strict"), max_tools=128,
    ),
    "zhipu": Provider(
        "https://open.bigmodel.cn/api/paas/v4", "ZHIPU_BASE_URL", ("ZHIPUAI_API_KEY",),
        (*_AUTO_ONLY, "inline_refs", "no_strict"), max_tools=128,
    ),
    "ark": Provider("https://ark.cn-beijing.volces.com/api/v3", "ARK_BASE_URL", ("ARK_API_KEY",)),
    "minimax": Provider(
        "https://api.minimax.io/v1", "MINIMAX_BASE_URL", ("MINIMAX_API_KEY",),
        (*_AUTO_ONLY, "inline_refs", "no_strict", "no_json_mode"),
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_BASE_URL",
        ("GEMINI_API_KEY",),
        ("needs_signature", "gemini_schemas", "ascii_property_keys", "no_root_union", "no_strict",
         "pdf_as_image_url"),
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", ("OPENROUTER_API_KEY",),
        ("file_urls",),
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1", "GROQ_BASE_URL", ("GROQ_API_KEY",), max_tools=128,
    ),
    "mistral": Provider(
        "https://api.mistral.ai/v1", "MISTRAL_BASE_URL", ("MISTRAL_API_KEY",),
        ("short_ids", "no_user_after_tool", "no_stream_options", "random_seed",
         "pdf_as_document_url"), max_tools=128,
    ),
    "ollama": Provider(
        "http://localhost:11434/v1", "OLLAMA_BASE_URL", ("OLLAMA_API_KEY",),
        (*_AUTO_ONLY, "no_strict"), needs_key=False, context_window=4096,
    ),
    "vllm": Provider(
        "http://localhost:8000/v1", "VLLM_BASE_URL", ("VLLM_API_KEY",),
        ("single_system",), needs_key=False,
    ),
    "llamacpp": Provider(
        "http://localhost:8080/v1", "LLAMACPP_BASE_URL", ("LLAMACPP_API_KEY",),
        ("no_named_choice", "explicit_parallel", "no_added_items"), needs_key=False,
    ),
    "lmstudio": Provider(
        "http://localhost:1234/v1", "LMSTUDIO_BASE_URL", ("LM_API_TOKEN",),
        ("no_named_choice", "no_json_mode"), needs_key=False,
    ),
}  # fmt: skip
