"""Recognize credentials by their name, their value or the text around them."""

import os
import re
from collections.abc import Iterable
from functools import cache
from urllib.parse import quote, quote_plus

import msgspec

REDACTED = "[redacted]"

_MIN_SECRET_LENGTH = 8
_MIN_PASSWORD_LENGTH = 6
_PASSWORD_NAME = r"(?:passw(?:or)?d|pass|pwd|secret|token|api_?key)$"
_SECRET_NAME = (
    r"(?:^|[^a-z])(?:\w*(?:secrets?|passw(?:or)?d|passphrase|api_?keys?|token|signature|credentials?)"
    r"|(?:access|secret|private|app|auth|sub)?key|auth|authorization|sig|sign|pwd|pass|cookie"
    r"|appid|ak|sk|jwt|pat)(?:$|[^a-z])"
)
_PLACEHOLDER_WORD = r"[-_](?:no|not|none|dummy|placeholder|unused|empty|x{3,})(?:[-_ ]|$)"
_PLACEHOLDER_KEY = r"lm-?studio|(?:sk-)?(?:not?|dummy)(?:[-_ ](?:api|key|needed|required|used))+"
_NON_SECRET_SUFFIX = r"[-_](?:path|file|dir|url|uri|host|sock|name|type|mode|limit|count|header)$"
_HEADER_SEPARATOR = r"\\?[\"']?\s{0,4}[:=,]\s{0,4}b?\\?[\"']?"
_CREDENTIAL_PATTERNS = (
    # The user information of a URL. A password may itself contain "@" or "/".
    r"(://[^\s/:@'\"]{0,256}:)(?:[^\s/'\"]{1,2048}|(?!\d*/)[^\s@'\"]{1,256})(?=@)",
    r"(https?://|://(?=[\w.~%-]{16}))[\w.~%-]{1,2048}(?=@)",
    # The path of a Telegram, Slack, Discord or Feishu webhook.
    r"(/bot\d{5,16}:|slack\.com/services/|/api/webhooks/\d+/|/bot/v2/hook/)[\w%/-]{16,}",
    # A header whose value is a list of name=value pairs, as for Digest, AWS and cookies.
    rf"((?:authorization|cookie){_HEADER_SEPARATOR}(?:[\w-]{{1,32}} +)?)"
    r"[\w.-]{1,64}=\\?\"?[^\s\"'\\,;]+(?:\\?\"?[,;] ?[\w.-]{1,64}=\\?\"?[^\s\"'\\,;]+)+",
    # Any other header. A word is its scheme if the word is a known one, or precedes a token.
    r"((?:authorization|x-[\w-]{0,40}(?:key|token|secret)|api[-_]?key|cookie"
    rf"|(?:private|access|auth)-token|subscription-key){_HEADER_SEPARATOR}"
    r"(?:(?:bearer|basic|token|digest|apikey|key|oauth|negotiate|ntlm|appcode) +"
    r"|[a-z]{2,12} +(?=[\w.~+/=:-]{12})(?=[a-z]{0,64}\d))?+)"
    r"(?!(?:[\w-]{1,32} )?\[redacted)(?=[^\s\"'\\]{6})[^\s\"'\\,;&)}]+",
    r"(\bbearer +)(?=[a-z]{0,64}[\d._~+/=-])[\w.~+/=-]{8,}",
    r"(\b(?:password|passwd|pwd)=)[^\s&;\"']+",
)
_QUERY_PARAMETER = r"([?&;#]([\w.\[\]-]{1,64})=)[^\s?&#\"'<>)]+"


@cache
def is_secret_name(name: str) -> bool:
    """Return whether a header, query parameter or environment variable holds a credential."""
    name = name.lower()
    return bool(re.search(_SECRET_NAME, name)) and not re.search(_NON_SECRET_SUFFIX, name)


def is_secret_value(value: str) -> bool:
    """Return False for a placeholder such as `lm-studio`, which may occur in ordinary text."""
    if len(value) < _MIN_SECRET_LENGTH:
        return False
    if re.search(r"^sk-|secret", value, re.IGNORECASE):
        return not re.search(_PLACEHOLDER_WORD, value, re.IGNORECASE)
    words = re.split(r"[-_. ]", value)
    return not all(
        word.isalpha() and len(word) < 16 and (word[1:].islower() or word.isupper() or not word[1:])
        for word in words
    )


def list_secret_forms(secrets: Iterable[str]) -> list[str]:
    """Return `secrets` and their escaped forms, longest first, since one may contain another."""
    forms = {form for secret in secrets for form in _list_escaped_forms(secret)}
    return sorted(filter(None, forms), key=len, reverse=True)


def redact_credentials(text: str) -> str:
    """Remove credentials in URLs and headers, and secret environment values, from an error text."""
    variables = ((name, value.strip()) for name, value in os.environ.items())
    secrets = [value for name, value in variables if _is_secret_variable(name, value)]
    # A variable may list several keys.
    secrets += filter(is_secret_value, re.split(r"[,;\s]+", " ".join(secrets)))
    for form in list_secret_forms(secrets):
        text = text.replace(form, REDACTED)
    for pattern in _CREDENTIAL_PATTERNS:
        text = re.sub(pattern, rf"\1{REDACTED}", text, flags=re.IGNORECASE)
    return re.sub(_QUERY_PARAMETER, _redact_query_parameter, text)


def _list_escaped_forms(secret: str) -> tuple[str, ...]:
    secret = secret.encode(errors="backslashreplace").decode()  # An environment may have any bytes.
    return (
        secret,
        quote(secret, ""),
        quote_plus(secret),
        repr(secret)[1:-1],
        msgspec.json.encode(secret).decode()[1:-1],
        secret.replace("/", "\\/"),
    )


def _is_secret_variable(name: str, value: str) -> bool:
    if name == "PWD" or not is_secret_name(name):
        return False
    if len(value) < _MIN_SECRET_LENGTH:  # Most such values are settings, as in AUTH_MODE=oauth2.
        return len(value) >= _MIN_PASSWORD_LENGTH and bool(re.search(_PASSWORD_NAME, name.lower()))
    return not re.fullmatch(_PLACEHOLDER_KEY, value, re.IGNORECASE)


def _redact_query_parameter(match: re.Match[str]) -> str:
    return match[1] + REDACTED if is_secret_name(match[2]) else match[0]
