import subprocess
import sys
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.errors import ToolError
from ferrule.toolbox import get_current_time
from ferrule.toolbox.clock import parse_date_or_time

SHANGHAI = ZoneInfo("Asia/Shanghai")
NOW = datetime(2027, 1, 2, 1, 0, tzinfo=SHANGHAI)


@pytest.mark.parametrize(
    ("name", "hours"),
    [
        *(
            (name, 8)
            for name in ["asia/shanghai", "UTC+8", "ＧＭＴ＋０８：００", "+0800", "Beijing"]
        ),
        *((name, 8) for name in ["北京时间", "Asia/Beijing", "China Standard Time", "hong kong"]),
        *[("UTC", 0), ("UTC−3:30", -3.5), ("Etc/GMT+8", -8), ("Tokyo", 9)],
    ],
)
def test_time_weekday_and_timestamp_agree_in_the_requested_zone(name, hours):
    result = get_current_time.invoke({"timezone": name})
    time = datetime.fromisoformat(result["time"])
    assert time.utcoffset() == timedelta(hours=hours)
    assert result["weekday"] == time.strftime("%A")
    assert result["timestamp_ms"] // 1000 == time.timestamp()


def test_no_zone_means_local_time():
    time = datetime.fromisoformat(get_current_time.invoke({})["time"])
    assert time.utcoffset() == datetime.now().astimezone().utcoffset()


@pytest.mark.parametrize("name", ["CST", "Mars/Tokyo", "UTC+25", "../../etc/passwd", "America"])
def test_unknown_zone_is_not_guessed(name):
    with pytest.raises(ToolError, match="Asia/Shanghai"):
        get_current_time(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, date(2027, 1, 3)) for text in ["Tomorrow", "明天", "2027/1/3", "2027年1月3日"]),
        ("大后天", date(2027, 1, 5)),
        ("tomorrow 9:30", datetime(2027, 1, 3, 9, 30, tzinfo=SHANGHAI)),
        ("2027-01-02T20:00:00Z", datetime(2027, 1, 3, 4, 0, tzinfo=SHANGHAI)),
        (f"{NOW.timestamp() * 1000 + 7_200_000:.0f}", NOW + timedelta(hours=2)),
        ("2027-01-01T17:01:00+00:00", None),
    ],
)
def test_dates_are_parsed_in_the_local_zone(text, expected):
    assert str(parse_date_or_time(text, NOW)) == str(expected)


@pytest.mark.parametrize(
    "text", ["01/02/2027", "2027-02-30", "next week", "明天下午", "2027-01-0215"]
)
def test_ambiguous_date_is_rejected(text):
    with pytest.raises(ToolError, match="2027-01-02"):
        parse_date_or_time(text, NOW)


@given(st.dates())
def test_any_iso_date_is_parsed(day):
    assert parse_date_or_time(day.isoformat(), NOW) == day


def test_importing_the_toolbox_builds_no_tool():
    code = "import sys, ferrule.toolbox; print([m for m in sys.modules if 'toolbox.' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
