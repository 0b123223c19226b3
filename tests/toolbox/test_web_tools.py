import os
from contextlib import contextmanager
from datetime import datetime, timedelta
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from support.services import services

from ferrule.errors import ToolError
from ferrule.toolbox import get_current_time, get_exchange_rate, get_location, get_weather


@contextmanager
def use_services(**options):
    with services(**options) as environment, patch.dict(os.environ, environment):
        yield environment


@pytest.fixture(params=["Open-Meteo", "QWeather"])
def source(request):
    with use_services(qweather=request.param == "QWeather"):
        yield request.param


@pytest.mark.parametrize(
    ("name", "latitude"),
    [
        *((name, 39.91) for name in ["北京", "北京市", "beijing", "中国北京", "中国，北京"]),
        *((name, 30.67) for name in ["成都市", "四川省成都市", "四川成都", "Chengdu China"]),
        *((name, 48.85) for name in ["Paris", "Paris, France", "巴黎，法国", "法国巴黎"]),
        *((name, 33.66) for name in ["Paris, Texas, United States", "Paris, TX", "Paris TX"]),
        ("北京, 重庆", 30.72),
    ],
)
def test_a_name_resolves_to_the_most_prominent_location(source, name, latitude):
    location_result = get_location(name)
    assert location_result["latitude"] == latitude
    assert source in location_result["source"]


@pytest.mark.parametrize("name", ["Atlantis", "Paris, Japan", "Paris, CA", "江苏成都"])
def test_an_unknown_location_is_not_substituted(source, name):
    with pytest.raises(ToolError, match="No place named"):
        get_weather(name)


def test_current_weather_uses_the_language_of_the_query(source):
    report = get_weather.invoke({"location": "成都"})
    assert report["place"] == "成都, 四川, 中国"
    assert (report["weather"], report["temperature"], report["humidity"]) == (
        "小雨",
        "8.4°C",
        "81%",
    )
    assert report["wind"] == "13 km/h"
    report = get_weather("Paris", unit="℉")
    assert (report["weather"], report["temperature"]) == ("light rain", "47.1°F")


@pytest.mark.parametrize("location", ["Paris, Texas", "33.66, -95.56"])
def test_tomorrow_is_the_next_day_at_the_location(source, location):
    tomorrow = datetime.now(ZoneInfo("America/Chicago")).date() + timedelta(1)
    report = get_weather(location, "明天")
    assert (report["date"], report["high"]) == (str(tomorrow), f"{tomorrow.day}°C")


def test_a_time_is_converted_to_the_zone_of_the_location(source):
    day = datetime.now().date() + timedelta(2)
    report = get_weather("南京", f"{day}T06:50:00Z")
    assert (report["time"], report["temperature"]) == (f"{day}T15:00", "15°C")


@pytest.mark.parametrize("field", ["time", "timestamp_ms"])
def test_the_output_of_get_current_time_selects_current_weather(source, field):
    arguments = {"location": "南京", "date": get_current_time("UTC-5")[field]}
    assert get_weather.invoke(arguments)["temperature"] == "8.4°C"


def test_a_date_beyond_the_forecast_is_an_error(source):
    with pytest.raises(ToolError, match=source):
        get_weather("南京", "2999-01-01")


def test_an_old_date_comes_from_the_archive():
    with use_services():
        assert get_weather("南京", "2020-05-17")["high"] == "17°C"


def test_the_key_is_not_in_an_error_even_if_the_service_echoes_it():
    with use_services(qweather=True), patch.dict(os.environ, QWEATHER_API_KEY="wrong-secret"):
        with pytest.raises(ToolError, match="401") as raised:
            get_weather("南京")
        assert "wrong-secret" not in str(raised.value)


def format_pem(key):
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


@pytest.fixture
def private_key():
    """Serve QWeather with JWT authentication, and return the PEM key that it accepts."""
    key = Ed25519PrivateKey.generate()
    with use_services(qweather=True, public_key=key.public_key()):
        os.environ.update(QWEATHER_PROJECT_ID="PROJECT", QWEATHER_KEY_ID="CREDENTIAL")
        yield format_pem(key)


@pytest.mark.parametrize("form", ["pem", "escaped", "path"])
@pytest.mark.parametrize("api_key", ["", "revoked-key"])
def test_jwt_authentication_replaces_the_api_key(private_key, tmp_path, form, api_key):
    path = tmp_path / "key.pem"
    path.write_text(private_key, "utf-8-sig", newline="\r\n")
    forms = {"pem": private_key, "escaped": private_key.replace("\n", r"\n"), "path": str(path)}
    os.environ.update(QWEATHER_PRIVATE_KEY=forms[form], QWEATHER_API_KEY=api_key)
    assert get_weather("南京")["source"].startswith("QWeather")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"QWEATHER_KEY_ID": ""}, "requires QWEATHER_KEY_ID"),
        ({"QWEATHER_PRIVATE_KEY": "MC4CAQAw"}, "PEM format"),
        ({"QWEATHER_PRIVATE_KEY": "-----BEGIN PRIVATE KEY-----\nMC4CAQAw"}, "PEM format"),
        ({"QWEATHER_PRIVATE_KEY": format_pem(Ed25519PrivateKey.generate())}, "401"),
    ],
)
def test_a_jwt_error_names_its_cause_without_the_key_or_token(private_key, variables, reason):
    os.environ.update({"QWEATHER_PRIVATE_KEY": private_key} | variables)
    with pytest.raises(ToolError, match=reason) as raised:
        get_weather("南京")
    assert "MC4CAQAw" not in str(raised.value) and "eyJ" not in str(raised.value)


CALLS = [lambda: get_weather("南京"), lambda: get_exchange_rate("USD", "CNY")]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("response", [(503, b"<html>"), (200, b"<html>"), (200, {"results": [{}]})])
def test_an_invalid_response_is_an_error(call, response):
    with use_services(response=response), pytest.raises(ToolError, match=r"Open-Meteo|Frankfurter"):
        call()


@pytest.mark.parametrize("call", CALLS)
def test_a_stopped_service_is_an_error(call):
    with services() as environment:
        pass
    with patch.dict(os.environ, environment), pytest.raises(ToolError, match="cannot be reached"):
        call()


@pytest.mark.parametrize(
    ("base", "quote"), [("usd", "RMB"), ("美元", "人民币"), ("ＵＳＤ", " cny")]
)
def test_conversion_gives_the_date_of_the_rate_itself(base, quote):
    with use_services():
        result = get_exchange_rate(base, quote, amount=1.1, date="2024-06-02")
    assert (result["rate"], result["converted"], result["date"]) == (7.01, 7.711, "2024-05-31")


@pytest.mark.parametrize("currency", ["XYZ", "$", "../x"])
def test_unknown_currency_is_not_guessed(currency):
    with use_services(), pytest.raises(ToolError, match="currency"):
        get_exchange_rate(currency, "CNY")
