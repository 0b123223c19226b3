"""Open-Meteo, QWeather and Frankfurter on loopback, with invented weather and rates.

    with services() as environment:  # services(qweather=True) selects QWeather
        subprocess.run(..., env=os.environ | environment)

Everywhere it is now 8.4 °C with light rain. A day's high, and an hour's temperature, are
its day of the month and its hour, so that a test sees which one was picked.
"""

import gzip
import json
import threading
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

lazy import jwt

QWEATHER_KEY = "qweather-test-key"
PER_DOLLAR = {"USD": 1, "CNY": 7.01, "EUR": 0.9, "JPY": 150}
COUNTRIES = {
    "CN": ("China|中国", "Asia/Shanghai"),
    "FR": ("France|法国", "Europe/Paris"),
    "US": ("United States|美国", "America/Chicago"),
}
# Namesakes come first, as they have in real replies.
LOCATIONS = [
    ("Beijing|北京", "Chongqing|重庆市", "CN", 30.72, 108.67, "PPL", None),
    ("Beijing|北京市", "Beijing|北京市", "CN", 39.91, 116.4, "PPLC", 19_000_000),
    ("Chengdu|成都", "Sichuan|四川", "CN", 30.67, 104.07, "PPLA", 13_000_000),
    ("Nanjing|南京", "Jiangsu|江苏", "CN", 32.06, 118.78, "PPLA", 9_000_000),
    ("Hangzhou|杭州", "Zhejiang|浙江", "CN", 30.29, 120.16, "PPLA", 9_000_000),
    ("Shanghai|上海", "Shanghai|上海市", "CN", 31.22, 121.46, "PPLA", 24_000_000),
    ("Paris|巴黎", "Texas|得克萨斯州", "US", 33.66, -95.56, "PPLA2", 25_000),
    ("Paris|巴黎", "Île-de-France|法兰西岛", "FR", 48.85, 2.35, "PPLC", 2_100_000),
]


def list_locations(language):
    for name, region, code, latitude, longitude, feature, population in LOCATIONS:
        country, zone = COUNTRIES[code]
        names = [text.split("|")[language == "zh"] for text in (name, region, country)]
        yield {
            **dict(zip(("name", "admin1", "country"), names, strict=True)),
            "latitude": latitude,
            "longitude": longitude,
            "timezone": zone,
            "feature_code": feature,
            "country_code": code,
            **({"population": population} if population else {}),
        }


def find_nearest(latitude, longitude):
    target = complex(float(latitude), float(longitude))
    return min(
        list_locations("en"), key=lambda p: abs(complex(p["latitude"], p["longitude"]) - target)
    )


def handle_geocoding(query):
    name, _, region = (part.strip().lower() for part in query["name"].partition(","))
    matches = [
        location
        for location in list_locations(query.get("language"))
        if (location["name"].lower().startswith(name) if name[2:] else location["name"] == name)
        and region in ("", location["admin1"].lower(), location["country"].lower())
    ]
    return 200, {"generationtime_ms": 0.3} | ({"results": matches} if matches else {})


def handle_forecast(query, archive):
    location = find_nearest(query["latitude"], query["longitude"])
    zone = location["timezone"] if query.get("timezone") == "auto" else "GMT"
    now = datetime.now(ZoneInfo(zone))
    day = date.fromisoformat(query.get("start_date", str(now.date())))
    if not archive and not -92 <= (day - now.date()).days < 16:
        return 400, {"error": True, "reason": "Parameter 'start_date' is out of allowed range"}
    values = {
        "weather_code": 61,
        "temperature_2m": 8.4,
        "apparent_temperature": 6.0,
        "relative_humidity_2m": 81,
        "wind_speed_10m": 13.0,
        "precipitation_sum": 2.1,
        "temperature_2m_min": -1.0,
        "temperature_2m_max": day.day,
        "precipitation_probability_max": None,
    }
    response = {"timezone": zone}
    for kind in query.keys() & {"current", "hourly", "daily"}:
        row = {name: values[name] for name in query[kind].split(",")}
        if kind == "current":
            response[kind] = {"time": f"{now:%Y-%m-%dT%H}:00", **row}
        elif kind == "daily":
            response[kind] = {"time": [str(day)], **{name: [row[name]] for name in row}}
        else:
            response[kind] = {name: [row[name]] * 24 for name in row} | {
                "time": [f"{day}T{hour:02}:00" for hour in range(24)],
                "temperature_2m": list(range(24)),
            }
    return 200, response


def create_problem(status, title, detail=""):
    return status, {"error": {"status": status, "title": title, "detail": detail}}


def handle_city_lookup(query):
    name = query["location"].lower().removesuffix("市")
    matches = [
        location
        for location in list_locations(query["lang"])
        if location["name"].lower().startswith(name) and query.get("adm", "") in location["admin1"]
    ]
    if "," in name:
        matches = [find_nearest(*reversed(name.split(",")))]
    keys = {"name": "name", "lat": "latitude", "lon": "longitude", "tz": "timezone"}
    keys |= {"adm1": "admin1", "country": "country"}
    matches.sort(key=lambda location: -location.get("population", 0))
    rows = [{key: str(location[source]) for key, source in keys.items()} for location in matches]
    return (
        (200, {"code": "200", "location": rows})
        if rows
        else create_problem(400, "No Such Location")
    )


def handle_qweather(kind, latitude, longitude, query):
    def create_temperature(value):
        return {"value": value, "unit": "°C"}

    def format_utc(time):
        return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M}Z"

    now = datetime.now(ZoneInfo(find_nearest(latitude, longitude)["timezone"])).replace(minute=0)
    conditions = {
        "condition": {"text": "小雨" if query["lang"] == "zh" else "light rain", "code": "305"},
        "temperature": create_temperature(8.4),
        "feelsLike": create_temperature(6.0),
        "humidity": 0.81,
        "wind": {"speed": {"value": 3.6, "unit": "m/s"}},
        "precipitation": {"probability": 0.7},
    }
    if kind == "hourly":
        times = [now + timedelta(hours=n + 1) for n in range(int(query["hours"]))]
        rows = [
            {"forecastTime": format_utc(t), "temperature": create_temperature(t.hour)}
            for t in times
        ]
        return 200, {"hours": [conditions | row for row in rows]}
    if kind == "daily":
        times = [now.replace(hour=0) + timedelta(n) for n in range(int(query["days"]))]
        rows = [
            {"forecastStartTime": format_utc(t), "temperatureMax": create_temperature(t.day)}
            for t in times
        ]
        common = {"temperatureMin": create_temperature(-1.0), "daytime": conditions}
        return 200, {"days": [common | row for row in rows]}
    return 200, conditions


def handle_rate(base, quote, query):
    if unknown := query.keys() - {"date"} or {base, quote} - PER_DOLLAR.keys():
        return 422, {"status": 422, "message": f"invalid currency or parameter: {min(unknown)}"}
    day = date.fromisoformat(query.get("date", str(date.today())))
    day -= timedelta(max(0, day.weekday() - 4))
    value = round(PER_DOLLAR[quote] / PER_DOLLAR[base], 5)
    return 200, {"date": str(day), "base": base, "quote": quote, "rate": value}


def get_authorization_error(headers, public_key):
    """Verify a request as QWeather documents it. The error echoes the credential."""
    api_key, token = headers["X-QW-Api-Key"], headers.get("Authorization", "")[len("Bearer ") :]
    if not token:
        return None if api_key == QWEATHER_KEY else f"{api_key} is not a key"
    try:
        key = jwt.Key.load(public_key, "EdDSA")
        decoded = jwt.decode_complete(token, key, ["EdDSA"], subject="PROJECT")
    except jwt.InvalidTokenError:
        return f"{token} is not a valid token"
    claims = decoded["payload"]
    is_valid = (
        api_key is None
        and decoded["header"] == {"alg": "EdDSA", "kid": "CREDENTIAL"}
        and claims.keys() == {"sub", "iat", "exp"}
        and claims["exp"] - claims["iat"] <= 86_400
    )
    return None if is_valid else "unexpected fields"


def route_request(path, query, authorization_error):
    match path.strip("/").split("/"):
        case ["v1", "search"]:
            return handle_geocoding(query)
        case ["v1", "forecast" | "archive" as kind]:
            return handle_forecast(query, archive=kind == "archive")
        case ["v2", "rate", base, quote]:
            return handle_rate(base, quote, query)
        case ["geo" | "weather", *_] if authorization_error:
            return create_problem(401, "Unauthorized", authorization_error)
        case ["geo", "v2", "city", "lookup"]:
            return handle_city_lookup(query)
        case ["weather", "v1", kind, latitude, longitude]:
            return handle_qweather(kind, latitude, longitude, query)
    return 404, {"message": "not found"}


@contextmanager
def services(qweather=False, response=None, public_key=None):
    """Yield the toolbox's environment variables. `response` overrides every (status, body)."""

    class ServiceHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            error = get_authorization_error(self.headers, public_key)
            status, body = response or route_request(url.path, dict(parse_qsl(url.query)), error)
            data = gzip.compress(body if isinstance(body, bytes) else json.dumps(body).encode())
            self.send_response(status)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ServiceHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {
                **dict.fromkeys(
                    ("OPEN_METEO_URL", "OPEN_METEO_GEOCODING_URL", "FRANKFURTER_URL"), url
                ),
                **dict.fromkeys(
                    ("QWEATHER_PROJECT_ID", "QWEATHER_KEY_ID", "QWEATHER_PRIVATE_KEY"), ""
                ),
                "QWEATHER_API_HOST": url if qweather else "",
                "QWEATHER_API_KEY": QWEATHER_KEY if qweather else "",
            }
        finally:
            server.shutdown()
