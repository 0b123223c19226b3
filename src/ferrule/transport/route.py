"""Validate URLs and headers, and resolve a URL's proxy and certificates from the environment.

Credentials are split from URLs here, so that no libcurl error message can contain them.
"""

import os
import re
from binascii import b2a_base64
from collections.abc import Mapping
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit
lazy from ipaddress import ip_address, ip_network

from msgspec import Struct

from ferrule.errors import UsageError

# By URL scheme: libcurl's scheme and the default port. A SOCKS5 proxy always resolves host names,
# because local DNS is often unreliable on networks that need one.
_PROXY_SCHEMES = {
    "http": ("http", 80),
    "https": ("https", 443),
    "socks": ("socks5h", 1080),
    "socks4": ("socks4", 1080),
    "socks4a": ("socks4a", 1080),
    "socks5": ("socks5h", 1080),
    "socks5h": ("socks5h", 1080),
}
_TOKEN_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789!#$%&'*+-.^_`|~")


class Route(Struct, frozen=True, cache_hash=True):
    """How to connect to one origin. Equal routes share connections."""

    origin: str
    host: str
    """Includes the port, if the URL has one."""
    proxy: str | None = None
    proxy_username: bytes = b""
    proxy_password: bytes = b""
    ca_file: str | None = None
    ca_directory: str | None = None

    def __repr__(self) -> str:
        return f"Route({self.origin})"

    @property
    def uses_tls(self) -> bool:
        return self.origin.startswith("https:") or (self.proxy or "").startswith("https:")

    @property
    def proxy_secrets(self) -> tuple[str, ...]:
        """The proxy's password, as plain text and as it appears in a Basic header."""
        if not (self.proxy_username or self.proxy_password):
            return ()
        encoded = _encode_base64(self.proxy_username + b":" + self.proxy_password)
        return self.proxy_password.decode(errors="replace"), encoded


def split_url(url: str, name: str) -> SplitResult:
    """Parse an HTTP URL. The error has `name` and never `url`, which may contain a password."""
    parts = _parse_url(url)
    if parts and parts.scheme in ("http", "https"):
        return parts
    raise UsageError(f"{name} must look like http://host:port/path or https://host/path.")


def build_target(path: str, query: str = "") -> str:
    """Return `path` and `query` as a request target. Existing %XX escapes are preserved."""
    return quote(f"{path}?{query}" if query else path, "%/:@?=&+,;!$'()*")


def is_token(text: str) -> bool:
    """Return whether `text` is valid as a header name or method."""
    return bool(text) and text.isascii() and _TOKEN_CHARACTERS.issuperset(text.lower())


def check_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return `headers` keyed by lowercase name. Reject any that could inject another header."""
    checked = {name.lower(): str(value).strip() for name, value in headers.items()}
    for name, value in checked.items():
        if not (is_token(name) and value.isascii() and value.isprintable()):
            raise UsageError(f"the header {name!r} must be one line of ASCII, under a plain name.")
        if name in ("content-length", "transfer-encoding"):
            raise UsageError(f"the header {name!r} is computed from the request body. Remove it.")
    return checked


def build_basic_auth(url: SplitResult) -> str:
    """Return the Authorization value for the username and password in `url`."""
    return "Basic " + _encode_base64(unquote_to_bytes(f"{url.username}:{url.password or ''}"))


def resolve_route(url: SplitResult, *, use_proxy: bool = True) -> Route:
    """Return the route to `url` under the current environment variables."""
    ca_file = os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE") or None
    ca_directory = os.environ.get("SSL_CERT_DIR") or None
    if ca_file and os.path.isdir(ca_file):
        ca_file, ca_directory = None, ca_file
    host = _format_host(url)
    proxy, username, password = (use_proxy and _find_proxy(url)) or (None, b"", b"")
    return Route(f"{url.scheme}://{host}", host, proxy, username, password, ca_file, ca_directory)


def _parse_url(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.hostname and parts.port != 0
        # URL parsers disagree about the host if it contains any other character.
        return parts if is_valid and re.fullmatch(r"[\w.:%\[\]-]+", _format_host(parts)) else None
    except ValueError:
        return None


def _encode_base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def _format_host(url: SplitResult) -> str:
    host = url.netloc.rpartition("@")[2].lower()
    if host.isascii():
        return host
    name, colon, port = host.partition(":")
    return name.encode("idna").decode() + colon + port


def _get_proxy_variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), "")).strip()


def _find_proxy(url: SplitResult) -> tuple[str, bytes, bytes] | None:
    """Return the address, username and password of the proxy for `url`."""
    variable = next(filter(_get_proxy_variable, (f"{url.scheme}_proxy", "all_proxy")), None)
    if not variable:
        return None
    exclusions = _get_proxy_variable("no_proxy").lower().replace(",", " ").split()
    if any(_matches_no_proxy(entry, url) for entry in exclusions):
        return None
    value = _get_proxy_variable(variable)
    proxy = _parse_url(value if "://" in value else f"http://{value}")
    if not proxy or proxy.scheme not in _PROXY_SCHEMES:
        raise UsageError(
            f"{variable.upper()} must look like http://host:port or socks5://host:port. "
            f"The supported schemes are {', '.join(_PROXY_SCHEMES)}."
        )
    scheme, default_port = _PROXY_SCHEMES[proxy.scheme]
    host = _format_host(proxy) if proxy.port else f"{_format_host(proxy)}:{default_port}"
    username, password = proxy.username or "", proxy.password or ""
    return f"{scheme}://{host}", unquote_to_bytes(username), unquote_to_bytes(password)


def _matches_no_proxy(entry: str, url: SplitResult) -> bool:
    """Return whether a NO_PROXY `entry` (a domain, host:port, network or *) matches `url`."""
    hostname = url.hostname or ""
    try:
        return ip_address(hostname) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        suffix = "." + entry.lstrip("*.")
        return entry == "*" or any(
            f".{name}".endswith(suffix) for name in (hostname, _format_host(url))
        )
