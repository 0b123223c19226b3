"""Resolve a location name, independently of the geocoding service."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unicodedata import normalize

from ferrule.errors import ToolError

_COUNTRY_ALIASES = {"usa": "us", "uk": "gb", "prc": "cn", "uae": "ae"}
# Models write "San Francisco, CA", and the services index only full names.
_US_STATES = {
    "al": "alabama", "ak": "alaska", "az": "arizona", "ar": "arkansas", "ca": "california",
    "co": "colorado", "ct": "connecticut", "de": "delaware", "dc": "district of columbia",
    "fl": "florida", "ga": "georgia", "hi": "hawaii", "id": "idaho", "il": "illinois",
    "in": "indiana", "ia": "iowa", "ks": "kansas", "ky": "kentucky", "la": "louisiana",
    "me": "maine", "md": "maryland", "ma": "massachusetts", "mi": "michigan", "mn": "minnesota",
    "ms": "mississippi", "mo": "missouri", "mt": "montana", "ne": "nebraska", "nv": "nevada",
    "nh": "new hampshire", "nj": "new jersey", "nm": "new mexico", "ny": "new york",
    "nc": "north carolina", "nd": "north dakota", "oh": "ohio", "ok": "oklahoma", "or": "oregon",
    "pa": "pennsylvania", "ri": "rhode island", "sc": "south carolina", "sd": "south dakota",
    "tn": "tennessee", "tx": "texas", "ut": "utah", "vt": "vermont", "va": "virginia",
    "wa": "washington", "wv": "west virginia", "wi": "wisconsin", "wy": "wyoming",
}  # fmt: skip


@dataclass(frozen=True)
class Location:
    name: str
    latitude: float
    longitude: float
    timezone: str = ""
    regions: tuple[str, ...] = ()  # smallest first
    country_code: str = ""

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(filter(None, (self.name, *self.regions))))

    def is_in_region(self, region: str) -> bool:
        expected = region.casefold()
        names = [name.casefold() for name in (*self.regions, self.country_code)]
        if is_chinese(expected):
            return any(name.startswith(strip_division_suffix(expected)) for name in names)
        return (
            _COUNTRY_ALIASES.get(expected, expected) in names or _US_STATES.get(expected) in names
        )


def is_chinese(text: str) -> bool:
    return any("一" <= character <= "鿿" for character in text)


def strip_division_suffix(name: str) -> str:
    """Return 成都 for 成都市. At least two characters remain, so 沙市 is unchanged."""
    return re.sub(r"(?<=..)[省市区县]$", "", name)


def find_locations(text: str, search: Callable[[str], list[Location]]) -> list[Location]:
    """Return the locations that match `text`, most likely first."""
    parts = [part.strip() for part in re.split("[,、]", normalize("NFKC", text)) if part.strip()]
    if not parts or len(text) > 200:
        raise ToolError("Give a place name, such as 北京 or 'Paris, France'.")
    if len(parts) == 2 and all(re.fullmatch(r"-?\d+(\.\d+)?", part) for part in parts):
        latitude, longitude = map(float, parts)
        if abs(latitude) > 90 or abs(longitude) > 180:
            raise ToolError("Give coordinates as 'latitude, longitude', such as '39.9, 116.4'.")
        return [Location(", ".join(parts), latitude, longitude)]
    similar: list[Location] = []
    for name, regions in _generate_queries(parts):
        candidates = search(name)
        if matches := [
            location for location in candidates if all(map(location.is_in_region, regions))
        ]:
            return matches
        similar = similar or candidates
    hint = f" Similar: {'; '.join(map(str, similar[:3]))}." if similar else ""
    raise ToolError(
        f"No place named {text!r} was found.{hint} "
        "Try the city's name in English, as in 'Paris, France'."
    )


def _generate_queries(parts: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield a name and the regions that must contain it, most literal interpretation first."""
    first_part = parts[0]
    yield first_part, parts[1:]
    if len(parts) > 1:
        yield f"{first_part}, {parts[1]}", parts[2:]  # larger namesakes may fill the results
        yield parts[-1], parts[:-1]  # 中国, 北京
    elif not is_chinese(first_part):
        if " " in first_part:
            name, region = first_part.rsplit(" ", 1)  # Chengdu China
            yield name, [region]
    elif len(units := re.sub(r"(?<=\S\S)(省|市|自治区)", r"\1 ", first_part).split()) > 1:
        yield units[-1], [re.sub("^中国(?=.)", "", unit) for unit in units[:-1]]  # 四川省成都市
    else:
        yield from (
            (first_part[index:], [first_part[:index]])
            for index in (2, 3, 4)
            if first_part[index + 1 :]
        )
