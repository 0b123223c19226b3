"""QWeather credentials from the environment: a JSON Web Token, or else an API key."""

import os
import time
from pathlib import Path

lazy import jwt

from ferrule.errors import MissingExtraError, ToolError, require_extra

_JWT_VARIABLES = ("QWEATHER_PROJECT_ID", "QWEATHER_KEY_ID", "QWEATHER_PRIVATE_KEY")
_CLOCK_SKEW_SECONDS = 30
_TOKEN_LIFETIME_SECONDS = 900


def is_configured() -> bool:
    """Return whether the host and any credential variable are set."""
    credentials = map(_get_variable, ("QWEATHER_API_KEY", *_JWT_VARIABLES))
    return bool(_get_variable("QWEATHER_API_HOST")) and any(credentials)


def create_auth_headers() -> dict[str, str]:
    """Return exactly one credential: QWeather may reject a request that has both."""
    api_key = _get_variable("QWEATHER_API_KEY")
    if _get_variable("QWEATHER_PRIVATE_KEY") or not api_key:
        return {"Authorization": f"Bearer {_sign_token()}"}
    if not (api_key.isascii() and api_key.isprintable()):
        raise ToolError(
            "QWEATHER_API_KEY contains a control or non-ASCII character. Copy it again."
        )
    return {"X-QW-Api-Key": api_key}


def _sign_token() -> str:
    if missing := [name for name in _JWT_VARIABLES if not _get_variable(name)]:
        raise ToolError(f"QWeather's JWT authentication also requires {' and '.join(missing)}.")
    project_id, key_id, private_key = map(_get_variable, _JWT_VARIABLES)
    issued_at = int(time.time()) - _CLOCK_SKEW_SECONDS
    claims = {"sub": project_id, "iat": issued_at, "exp": issued_at + _TOKEN_LIFETIME_SECONDS}
    try:
        with require_extra("qweather", "QWeather's JWT authentication"):
            load_key = jwt.Key.load
    except MissingExtraError as error:
        raise ToolError(f"QWeather's JWT authentication: {error}") from None
    try:
        key = load_key(_read_pem(private_key), "EdDSA")
        return jwt.encode(claims, key, "EdDSA", {"kid": key_id, "typ": None})
    except OSError, ValueError, TypeError, jwt.InvalidKeyError:
        # The cause is omitted because it may quote the key.
        raise ToolError(
            "QWEATHER_PRIVATE_KEY must be an unencrypted Ed25519 private key in PEM format, "
            "or the path of a readable file that contains one."
        ) from None


def _read_pem(value: str) -> str:
    if "-----BEGIN" in value:
        return value.replace("\\n", "\n")  # A one-line variable often has escaped line breaks.
    return Path(value).expanduser().read_text(encoding="utf-8-sig")


def _get_variable(name: str) -> str:
    return os.environ.get(name, "").strip()
