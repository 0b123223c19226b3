"""Ready-made tools. Each is built on first use, so importing this package costs nothing."""

lazy from ferrule.toolbox.calculator import calculate
lazy from ferrule.toolbox.clock import get_current_time
lazy from ferrule.toolbox.exchange import get_exchange_rate
lazy from ferrule.toolbox.filesystem import files
lazy from ferrule.toolbox.weather import get_location, get_weather

__all__ = [
    "calculate",
    "files",
    "get_current_time",
    "get_exchange_rate",
    "get_location",
    "get_weather",
]


def __getattr__(name: str) -> object:
    raise AttributeError(f"{__name__} has no {name!r}. It has: {', '.join(__all__)}")
