"""Look up the price of a model request in the data that `genai-prices` bundles."""

from datetime import UTC, datetime
from decimal import Decimal
from importlib.util import find_spec

lazy import genai_prices

_PRICE_TABLE_PROVIDERS = {
    "anthropic": "anthropic",
    "azure": "azure",
    "deepseek": "deepseek",
    "gemini": "google",
    "glm": "zai",
    "groq": "groq",
    "kimi": "moonshotai",
    "minimax": "minimax",
    "mistral": "mistral",
    "openai": "openai",
    "openrouter": "openrouter",
    "zhipu": "zhipuai",
}


def calculate_cost(
    model: str, input_tokens: int, output_tokens: int, cached_tokens: int, timestamp: int
) -> Decimal | None:
    """Return US dollars, or None if the price of `model` is unknown or `cost` is not installed."""
    provider, _, name = model.partition(":")
    if provider not in _PRICE_TABLE_PROVIDERS or find_spec("genai_prices") is None:
        return None
    try:
        return genai_prices.calc_price(
            genai_prices.Usage(
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                cache_read_tokens=min(cached_tokens, input_tokens),
            ),
            name,
            provider_id=_PRICE_TABLE_PROVIDERS[provider],
            genai_request_timestamp=datetime.fromtimestamp(timestamp, UTC),
        ).total_price
    except LookupError:
        return None
