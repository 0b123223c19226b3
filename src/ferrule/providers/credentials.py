"""Add a provider's API key to the request headers, and remove it from text that comes back."""

import os
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote

from ferrule.errors import AuthenticationError
from ferrule.providers.registry import Provider
from ferrule.redaction import Redactor
from ferrule.secret_detection import REDACTED, is_secret_name, is_secret_value
from ferrule.transport.route import build_basic_auth, check_headers


def build_request_headers(
    provider: Provider, url: SplitResult, api_key: str | None, user_headers: Mapping[str, str]
) -> dict[str, str]:
    """Return the headers of every request, keyed by lowercase name."""
    headers = {"content-type": "application/json"}
    key_header = provider.key_header.lower()
    if key := _resolve_api_key(provider, api_key):
        headers[key_header] = f"Bearer {key}" if key_header == "authorization" else key
    if url.username is not None:
        headers["authorization"] = build_basic_auth(url)
    headers |= check_headers(user_headers)
    if provider.needs_key and headers.keys().isdisjoint(("authorization", key_header)):
        raise AuthenticationError(
            f"there is no key for {url.hostname}. Set {provider.key_variables[0]} or pass api_key=."
        )
    return headers


def _resolve_api_key(provider: Provider, api_key: str | None) -> str:
    source, key = "api_key", api_key
    if key is None:
        variables = ((name, os.environ.get(name, "")) for name in provider.key_variables)
        source, key = next(((name, key) for name, key in variables if key.strip()), ("", ""))
    # Pasted keys often have whitespace, quotes or zero-width characters around them.
    key = key.strip().strip("\"'\ufeff\u200b“”").strip()
    if not (key.isascii() and key.isprintable()):
        raise AuthenticationError(
            f"{source} contains a line break or a character that is not ASCII, so it is not a "
            "key. Copy the key again."
        )
    return key


class Credentials:
    """The credentials in a backend's headers, base URL and proxy URL."""

    def __init__(
        self, headers: Mapping[str, str], url: SplitResult, proxy_secrets: tuple[str, ...]
    ) -> None:
        fields = [*headers.items(), *parse_qsl(url.query)]
        values = {
            value.removeprefix("Bearer ").removeprefix("Basic ")
            for name, value in fields
            if is_secret_name(name)
        }
        values |= {unquote(url.password or ""), *proxy_secrets}
        self.secrets = tuple(sorted(filter(is_secret_value, values)))
        """Excludes placeholders such as `lm-studio`, which also occur in ordinary text."""
        self.redact_text = Redactor(self.secrets).redact_text
        self._all_values = Redactor(values).secrets

    def redact_error(self, text: str) -> str:
        """Also remove short keys and placeholders, where they occur as whole words."""
        text = self.redact_text(text)
        for value in self._all_values:
            text = re.sub(rf"(?<![\w.-]){re.escape(value)}(?![\w-])", REDACTED, text, flags=re.A)
        # Server messages are printed to terminals, so control characters are removed too.
        return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
