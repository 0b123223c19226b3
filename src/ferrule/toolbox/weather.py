"""The weather and location tools. Services report in °C, %, km/h and mm."""

from datetime import datetime, timedelta
from typing import Any
from unicodedata import normalize
from zoneinfo import ZoneInfo

from ferrule.errors import ToolError
from ferrule.toolbox import qweather_auth
from ferrule.toolbox.clock import parse_date_or_time
from ferrule.toolbox.locations import find_locations, is_chinese
from ferrule.toolbox.open_meteo import OpenMeteo
from ferrule.toolbox.qweather import QWeather
from ferrule.toolbox.service import validate_response
from ferrule.tools import tool

_TEMPERATURES = ("temperature", "feels_like", "low", "high")
_UNITS = {"humidity": "%", "precipitation_chance": "%", "wind": " km/h", "precipitation": " mm"}


@tool(read_only=True)
def get_weather(location: str, date: str | int = "", unit: str = "celsius") -> dict[str, str]:
    """Get the weather of a place.

    Args:
        location: City name.
        date: today, tomorrow, or an ISO date or time. Omit for now.
        unit: celsius or fahrenheit.
    """
    fahrenheit = _is_fahrenheit(unit)
    service = _select_service(location)
    with validate_response(service.name):
        match = find_locations(location, service.search_locations)[0]
        now = datetime.now(ZoneInfo(match.timezone or service.fetch_timezone(match)))
        requested_time = parse_date_or_time(str(date), now)
        if requested_time is None:
            report = service.fetch_current(match)
        elif isinstance(requested_time, datetime):
            hour = (requested_time + timedelta(minutes=30)).replace(
                minute=0, second=0, microsecond=0
            )
            report = service.fetch_hourly(match, hour, now)
        else:
            report = service.fetch_daily(match, requested_time, now)
        fields = {k: _format_value(k, v, fahrenheit) for k, v in report.items() if v is not None}
    if fields.keys() <= {"time", "date"}:
        raise ToolError(f"{service.name} has no data for {match} at that time.")
    return {"place": str(match), **fields, "source": service.attribution}


@tool(read_only=True)
def get_location(location: str) -> dict[str, Any]:
    """Get the coordinates and time zone of a place.

    Args:
        location: City name.
    """
    service = _select_service(location)
    with validate_response(service.name):
        match, *others = find_locations(location, service.search_locations)
        namesakes = [str(other) for other in others if other.name == match.name][:2]
        return {
            "place": str(match),
            "latitude": match.latitude,
            "longitude": match.longitude,
            "timezone": match.timezone or service.fetch_timezone(match),
            **({"same_name": namesakes} if namesakes else {}),
            "source": service.attribution,
        }


def _select_service(location: str) -> OpenMeteo | QWeather:
    language = "zh" if is_chinese(location) else "en"
    return QWeather(language) if qweather_auth.is_configured() else OpenMeteo(language)


def _is_fahrenheit(unit: str) -> bool:
    name = normalize("NFKC", unit).lower().strip("°度 ")
    if name in ("f", "fahrenheit", "imperial", "华氏"):
        return True
    if name in ("", "c", "celsius", "centigrade", "metric", "摄氏"):
        return False
    raise ToolError(f"Unknown unit {unit[:30]!r}. Use celsius or fahrenheit.")


def _format_value(field: str, value: Any, fahrenheit: bool) -> str:
    if field in _TEMPERATURES:
        degrees, scale = (value * 1.8 + 32, "F") if fahrenheit else (value, "C")
        return f"{round(degrees, 1):zg}°{scale}"
    return f"{round(value, 1):g}{_UNITS[field]}" if field in _UNITS else str(value)
