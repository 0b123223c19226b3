"""Locations and weather from QWeather (和风天气), with an account's own host and credentials."""

from datetime import date, datetime, timedelta
from typing import Any

from ferrule.errors import ToolError
from ferrule.toolbox.locations import Location
from ferrule.toolbox.qweather_auth import create_auth_headers
from ferrule.toolbox.service import ServiceStatusError, fetch_json, get_origin

_FORECAST_DAYS = 10


class QWeather:
    name = "QWeather"
    attribution = "QWeather (https://www.qweather.com)"

    def __init__(self, language: str) -> None:
        self.language = language

    def search_locations(self, name: str) -> list[Location]:
        name, _, region = name.partition(", ")
        query = {"location": name, "number": 20} | ({"adm": region} if region else {})
        try:
            rows = self._fetch_endpoint("geo/v2/city/lookup", **query)["location"]
        except ServiceStatusError as error:
            if error.status == 400:  # the status for an unknown location
                return []
            raise
        return [
            Location(
                row["name"],
                float(row["lat"]),
                float(row["lon"]),
                row["tz"],
                tuple(row[key] for key in ("adm2", "adm1", "country") if key in row),
            )
            for row in rows
        ]

    def fetch_timezone(self, location: Location) -> str:
        coordinates = f"{location.longitude:.2f},{location.latitude:.2f}"
        return self.search_locations(coordinates)[0].timezone

    def fetch_current(self, location: Location) -> dict[str, Any]:
        return _extract_conditions(self._fetch_weather("current", location))

    def fetch_hourly(self, location: Location, hour: datetime, now: datetime) -> dict[str, Any]:
        for row in self._fetch_weather("hourly", location, hours=24 * _FORECAST_DAYS)["hours"]:
            start = datetime.fromisoformat(row["forecastTime"]).astimezone(now.tzinfo)
            if abs(start - hour) <= timedelta(minutes=30):
                return {"time": f"{start:%Y-%m-%dT%H:%M}", **_extract_conditions(row)}
        raise _create_range_error(f"{hour:%Y-%m-%dT%H:%M}")

    def fetch_daily(self, location: Location, day: date, now: datetime) -> dict[str, Any]:
        forecast = self._fetch_weather("daily", location, days=_FORECAST_DAYS, localTime="true")
        for row in forecast["days"]:
            start = datetime.fromisoformat(row["forecastStartTime"]).astimezone(now.tzinfo)
            if start.date() == day:
                chance = row["daytime"].get("precipitation", {}).get("probability")
                return {
                    "date": day.isoformat(),
                    "weather": row["daytime"]["condition"]["text"],
                    "low": row["temperatureMin"]["value"],
                    "high": row["temperatureMax"]["value"],
                    "precipitation_chance": chance and chance * 100,
                }
        raise _create_range_error(day.isoformat())

    def _fetch_weather(self, kind: str, location: Location, **query: Any) -> Any:
        return self._fetch_endpoint(
            f"weather/v1/{kind}/{location.latitude:.2f}/{location.longitude:.2f}", **query
        )

    def _fetch_endpoint(self, path: str, **query: Any) -> Any:
        url = f"{get_origin('QWEATHER_API_HOST', '')}/{path}"
        response = fetch_json(
            self.name, url, query | {"lang": self.language}, create_auth_headers()
        )
        if (code := int(response.get("code", 200))) != 200:
            raise ToolError(f"QWeather returned no data (code {code}).")
        return response


def _extract_conditions(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "weather": row["condition"]["text"],
        "temperature": row["temperature"]["value"],
        "feels_like": row["feelsLike"]["value"],
        "humidity": row["humidity"] * 100,
        "wind": row["wind"]["speed"]["value"] * 3.6,
    }


def _create_range_error(when: str) -> ToolError:
    return ToolError(
        f"QWeather has no data for {when}: it covers now and {_FORECAST_DAYS} days ahead."
    )
