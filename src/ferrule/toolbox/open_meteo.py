"""Locations and weather from Open-Meteo, which needs no key."""

from datetime import date, datetime, timedelta
from math import log10
from typing import Any

from ferrule.toolbox.locations import Location, is_chinese, strip_division_suffix
from ferrule.toolbox.service import fetch_json, get_origin

_FEATURE_WEIGHTS = {"PPLC": 2.5, "PPLA": 2.0, "PPLA2": 1.0}
_HOURLY_VARIABLES = {
    "weather": "weather_code",
    "temperature": "temperature_2m",
    "feels_like": "apparent_temperature",
    "humidity": "relative_humidity_2m",
    "wind": "wind_speed_10m",
}
_DAILY_VARIABLES = {
    "weather": "weather_code",
    "low": "temperature_2m_min",
    "high": "temperature_2m_max",
    "precipitation": "precipitation_sum",
}
_WMO_CODES = {
    0: ("clear", "晴"),
    1: ("mostly clear", "晴间多云"),
    2: ("partly cloudy", "多云"),
    3: ("overcast", "阴"),
    45: ("fog", "雾"),
    48: ("rime fog", "冻雾"),
    51: ("light drizzle", "小毛毛雨"),
    53: ("drizzle", "毛毛雨"),
    55: ("dense drizzle", "大毛毛雨"),
    56: ("light freezing drizzle", "小冻毛毛雨"),
    57: ("dense freezing drizzle", "大冻毛毛雨"),
    61: ("light rain", "小雨"),
    63: ("moderate rain", "中雨"),
    65: ("heavy rain", "大雨"),
    66: ("light freezing rain", "小冻雨"),
    67: ("heavy freezing rain", "大冻雨"),
    71: ("light snow", "小雪"),
    73: ("moderate snow", "中雪"),
    75: ("heavy snow", "大雪"),
    77: ("snow grains", "米雪"),
    80: ("light showers", "小阵雨"),
    81: ("showers", "阵雨"),
    82: ("violent showers", "强阵雨"),
    85: ("light snow showers", "小阵雪"),
    86: ("heavy snow showers", "大阵雪"),
    95: ("thunderstorm", "雷暴"),
    96: ("thunderstorm with light hail", "雷暴伴小冰雹"),
    99: ("thunderstorm with heavy hail", "雷暴伴大冰雹"),
}


class OpenMeteo:
    name = "Open-Meteo"
    attribution = "Open-Meteo.com"

    def __init__(self, language: str) -> None:
        self.language = language

    def search_locations(self, name: str) -> list[Location]:
        url = get_origin("OPEN_METEO_GEOCODING_URL", "geocoding-api.open-meteo.com") + "/v1/search"
        # The index holds either 成都 or 成都市, and a search for one misses the other.
        spellings = (
            [name, strip_division_suffix(name), strip_division_suffix(name) + "市"]
            if is_chinese(name)
            else [name]
        )
        rows = [
            row
            for spelling in dict.fromkeys(spellings)
            for row in fetch_json(
                self.name, url, {"name": spelling, "language": self.language, "count": 30}
            ).get("results", [])
        ]

        def score_location(row: dict[str, Any]) -> float:
            exact = (
                strip_division_suffix(row["name"]).casefold()
                == strip_division_suffix(name.split(",")[0]).casefold()
            )
            size = log10(row.get("population") or 1)
            return 3 * exact + size + _FEATURE_WEIGHTS.get(row.get("feature_code", ""), 0)

        locations = (
            Location(
                row["name"],
                row["latitude"],
                row["longitude"],
                row.get("timezone", ""),
                tuple(row[key] for key in ("admin2", "admin1", "country") if key in row),
                row.get("country_code", ""),
            )
            for row in sorted(rows, key=score_location, reverse=True)
        )
        return list(dict.fromkeys(locations))

    def fetch_timezone(self, location: Location) -> str:
        return str(self._fetch_forecast(location, current="temperature_2m")["timezone"])

    def fetch_current(self, location: Location) -> dict[str, Any]:
        row = self._fetch_forecast(location, current=",".join(_HOURLY_VARIABLES.values()))[
            "current"
        ]
        return {"time": row["time"], **self._extract_fields(row, _HOURLY_VARIABLES)}

    def fetch_hourly(self, location: Location, hour: datetime, now: datetime) -> dict[str, Any]:
        return self._fetch_series(
            location, "hourly", _HOURLY_VARIABLES, f"{hour:%Y-%m-%dT%H:}", now
        )

    def fetch_daily(self, location: Location, day: date, now: datetime) -> dict[str, Any]:
        chance = {"precipitation_chance": "precipitation_probability_max"}
        fields = _DAILY_VARIABLES | chance if day >= now.date() else _DAILY_VARIABLES
        return self._fetch_series(location, "daily", fields, day.isoformat(), now)

    def _fetch_series(
        self, location: Location, kind: str, fields: dict[str, str], time_prefix: str, now: datetime
    ) -> dict[str, Any]:
        day = time_prefix[:10]
        archived = day < str(now.date() - timedelta(92))
        query = {kind: ",".join(fields.values()), "start_date": day, "end_date": day}
        columns = self._fetch_forecast(location, archived, **query)[kind]
        index = [time[: len(time_prefix)] for time in columns["time"]].index(time_prefix)
        row = {name: column[index] for name, column in columns.items()}
        return {
            "time" if kind == "hourly" else "date": row["time"],
            **self._extract_fields(row, fields),
        }

    def _fetch_forecast(self, location: Location, archived: bool = False, /, **query: str) -> Any:
        host, path = ("archive-api", "archive") if archived else ("api", "forecast")
        url = f"{get_origin('OPEN_METEO_URL', f'{host}.open-meteo.com')}/v1/{path}"
        coordinates = {
            "latitude": location.latitude,
            "longitude": location.longitude,
            "timezone": "auto",
        }
        return fetch_json(self.name, url, coordinates | query)

    def _extract_fields(self, row: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
        values = {name: row.get(variable) for name, variable in fields.items()}
        if (code := values["weather"]) is not None:
            labels = _WMO_CODES.get(code, (f"WMO code {code}",) * 2)
            values["weather"] = labels[self.language == "zh"]
        return values
