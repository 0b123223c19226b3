"""The current time, and parsers for time zones and dates."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache
from unicodedata import normalize
from zoneinfo import ZoneInfo, available_timezones

from ferrule.errors import ToolError
from ferrule.tools import tool

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_ZONE_ALIASES = {
    "UTC": "z gmt 协调世界时 世界 格林尼治 格林威治",
    "Asia/Shanghai": "china beijing peking chengdu nanjing hangzhou guangzhou shenzhen wuhan xian "
    "tianjin 中国 东八区 北京 上海 成都 南京 杭州 广州 深圳 武汉 西安 天津 重庆",
    "Asia/Hong_Kong": "hkt 香港",
    "Asia/Taipei": "台北",
    "Asia/Tokyo": "jst 东京 日本",
    "Asia/Seoul": "kst 首尔 韩国",
    "Asia/Singapore": "sgt 新加坡",
    "Asia/Kolkata": "india delhi new_delhi mumbai 印度",
    "Asia/Dubai": "迪拜",
    "Australia/Sydney": "悉尼",
    "Europe/London": "uk 伦敦 英国",
    "Europe/Paris": "france cest 巴黎 法国",
    "Europe/Berlin": "germany 柏林 德国",
    "Europe/Moscow": "莫斯科",
    "America/New_York": "et est edt 纽约 美东 美国东部",
    "America/Los_Angeles": "pt pst pdt san_francisco seattle 洛杉矶 旧金山 美西",
}
_DAY_OFFSETS = {
    "yesterday": -1,
    "today": 0,
    "tomorrow": 1,
    "day after tomorrow": 2,
    "前天": -2,
    "昨天": -1,
    "昨日": -1,
    "今天": 0,
    "今日": 0,
    "明天": 1,
    "明日": 1,
    "后天": 2,
    "大后天": 3,
}


@tool(read_only=True)
def get_current_time(timezone: str = "") -> dict[str, str | int]:
    """Get the current date and time.

    Args:
        timezone: Such as Asia/Shanghai. Omit for local time.
    """
    zone = resolve_timezone(timezone)
    now = datetime.now(UTC).astimezone(zone)
    return {
        "time": now.isoformat(timespec="seconds"),
        "weekday": _WEEKDAYS[now.weekday()],
        "timezone": str(zone or "local"),
        "timestamp_ms": int(now.timestamp() * 1000),
    }


def resolve_timezone(name: str) -> tzinfo | None:
    """Return the zone for an IANA name, an offset or a well-known city; None for local time."""
    key = normalize("NFKC", name).strip().lower().replace("−", "-")
    key = re.sub(r"( standard)? time$|(标准)?时[间区]$|市$", "", key)
    if key in ("", "local", "本地", "当地"):
        return None
    offset = re.fullmatch(r"(?:utc|gmt)? ?([+-]) ?(0?\d|1[0-4])(?::?([0-5]\d))?", key)
    if offset:
        delta = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(delta if offset[1] == "+" else -delta)
    key = key.replace(" ", "_")
    # Models invent names such as Asia/Beijing, so the city alone also matches.
    region, _, city = key.rpartition("/")
    zones = _build_timezone_index()
    if key in zones:
        return ZoneInfo(zones[key])
    if region and zones.get(city, "").lower().startswith(region):
        return ZoneInfo(zones[city])
    raise ToolError(
        f"Unknown or ambiguous time zone {name[:60]!r}. "
        "Use a name such as Asia/Shanghai or America/Chicago, or an offset such as UTC+8."
    )


@cache
def _build_timezone_index() -> dict[str, str]:
    names = sorted(available_timezones())
    # Etc/GMT+8 is eight hours behind UTC and US/Central is one of many: neither names a city.
    cities = [name for name in names if name.startswith(("A", "Eu", "Indian/", "Pacific/"))]
    return {
        **{name.rpartition("/")[2].lower(): name for name in cities},
        **{name.lower(): name for name in names},
        **{alias: name for name, aliases in _ZONE_ALIASES.items() for alias in aliases.split()},
    }


def parse_date_or_time(text: str, now: datetime) -> datetime | date | None:
    """Return the date or time in `text`, in the zone of `now`; None means the current time."""
    text = normalize("NFKC", text).strip().lower()
    if text in ("", "now", "current", "现在", "当前"):
        return None
    try:
        parsed = _parse_normalized(text, now)
    except ValueError, OverflowError:
        raise ToolError(
            f"Cannot parse the date {text[:60]!r}. Use today, tomorrow, {now:%Y-%m-%d} "
            f"or {now:%Y-%m-%dT%H:%M}, or omit it for now."
        ) from None
    if isinstance(parsed, datetime) and abs(parsed - now) < timedelta(minutes=15):
        return None
    return parsed


def _parse_normalized(text: str, now: datetime) -> datetime | date:
    if re.fullmatch(r"\d{10}|\d{13}", text):
        return datetime.fromtimestamp(int(text[:10]), now.tzinfo)
    if relative := re.match("|".join(_DAY_OFFSETS), text):
        day = now.date() + timedelta(_DAY_OFFSETS[relative[0]])
        rest = text[relative.end() :]
    elif absolute := re.match(r"(\d{4})[-/年](\d\d?)[-/月](\d\d?)(?!\d)[日号]?", text):
        day = date(*map(int, absolute.groups()))
        rest = text[absolute.end() :]
    else:
        return date.fromisoformat(text)
    if not rest:
        return day
    time_of_day = time.fromisoformat(re.sub(r"^(?=\d:)", "0", rest.lstrip("t ")).upper())
    return datetime.combine(day, time_of_day, time_of_day.tzinfo or now.tzinfo).astimezone(
        now.tzinfo
    )
