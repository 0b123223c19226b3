"""Load `.env`, which is untrusted because it may have come with a downloaded directory.

The process environment takes precedence. An address from the file never receives a secret from
another source, and the file cannot cause code to execute. Warnings name variables, never values.
"""

import os
import re
from collections import ChainMap
from collections.abc import Iterator
from io import StringIO
from pathlib import Path

lazy from dotenv.parser import parse_stream
lazy from dotenv.variables import Variable, parse_variables

from ferrule.cli.stdin import MAX_INPUT_BYTES, decode_input
from ferrule.cli.streams import print_warning
from ferrule.errors import UsageError
from ferrule.providers.registry import PROVIDERS

MAX_LINES = 10_000

# Patterns for variable names.
_CODE_EXECUTION = (
    r"PATH(EXT)?|HOME|USERPROFILE|(LOCAL)?APPDATA|TMPDIR|SHELL(OPTS)?|COMSPEC|IFS|PS4|ZDOTDIR"
    r"|\w*PAGER|EDITOR|VISUAL|BROWSER|PROMPT_COMMAND|LESS(OPEN|CLOSE)|CLASSPATH|GCONV_PATH"
    r"|SSLKEYLOGFILE|NETRC|HOSTALIASES|NODE_(OPTIONS|PATH|TLS_\w+)|RUBY(OPT|LIB)|\w*JAVA_\w*OPTIONS"
    r"|(_?PYTHON|LD_|DYLD_|BASH|PERL|GIT_|SSH_ASK|XDG_|OPENSSL_|PIP_|UV_|NPM_CONFIG_|GGML_BACKEND"
    r"|LLAMA_ARG_|DOCKER_|OTEL_PYTHON_).*"
)
_PROXY_OR_CA = r"(?!NO_).*_PROXY|SSL_CERT_\w+|\w+_CA_(BUNDLE|CERTS)"
_ADDRESS = r"(.*_)?(URL|URI|HOST|HOSTNAME|PORT|ENDPOINT|BASE|ADDRESS|SERVER|DOMAIN)"
_POSTGRES_CONNECTION = r"PG(HOST(ADDR)?|PORT|SERVICE(FILE)?|SYSCONFDIR|SSL\w+)"
_SECRET = (
    r"(?!GPG_KEY)"  # A public fingerprint, set in Python's Docker images.
    r"(.*[_-])?(\w*(KEY|TOKEN|SECRET|PASSWORD|PASSWD)|PAT|AUTH|AUTHORIZATION|CREDENTIALS|HEADERS)"
    r"(_?\d+)?"
)
_URL_WITH_SECRET = r"://[^/\s]*@|://\S*[?&][\w-]*(key|token|sig|password)="
_NON_SECRET_NAMES = ("HOME", "USERPROFILE", "USER", "PWD")
_PROVIDER_KEY_NAMES = {name for provider in PROVIDERS.values() for name in provider.key_variables}
_DASHSCOPE_URL_NAMES = ("DASHSCOPE_BASE_URL", "DASHSCOPE_HTTP_BASE_URL")
"""Both DashScope providers read these if their own variable is not set."""
_KEY_NAMES_BY_URL_NAME = {
    provider.url_variable: provider.key_variables for provider in PROVIDERS.values()
} | dict.fromkeys(_DASHSCOPE_URL_NAMES, PROVIDERS["dashscope"].key_variables)

loaded_variables: dict[str, str] = {}
"""The variables that `.env` added to the environment."""
_ignored_names: set[str] = set()


def load_dotenv(directory: str = ".") -> None:
    """Load the `.env` in `directory`, if it exists, replacing any that was loaded earlier."""
    path = Path(directory, ".env")
    if not path.is_file():
        return
    while loaded_variables:
        os.environ.pop(loaded_variables.popitem()[0], None)
    _ignored_names.clear()
    inherited = dict(os.environ)
    values = _interpolate_values(dict(_parse_entries(path)), inherited)
    proxy_names = {name.upper() for name in inherited if _matches_name(".*_PROXY", name)}
    secret_names = [
        name
        for name, value in inherited.items()
        if _is_secret(name, value) and value != values.get(name)
    ]
    for name, value in values.items():
        if name in inherited or name.upper() in proxy_names:
            continue
        exposed_names = (secret for secret in secret_names if _can_receive(name, value, secret))
        if _matches_name(_CODE_EXECUTION, name):
            _ignore_variable(name, "it could cause code to execute")
        elif value and (secret_name := next(exposed_names, None)):
            _ignore_variable(name, f"it could receive {secret_name}, which was set elsewhere")
        else:
            _set_variable(name, value)
    _protect_hub_token()


def get_url_variable(model_name: str) -> str:
    """Return the variable that overrides the model's base URL, even if ignored, if any."""
    provider = re.split("[:：]", model_name)[0].strip().lower()
    names = [PROVIDERS[provider].url_variable] if provider in PROVIDERS else []
    names += _DASHSCOPE_URL_NAMES if provider.startswith("dashscope") else ()
    return next((name for name in names if os.environ.get(name) or name in _ignored_names), "")


def check_base_url(model_name: str) -> None:
    """Reject a model whose base URL was ignored, because its requests would go to another host."""
    if (name := get_url_variable(model_name)) in _ignored_names:
        raise UsageError(
            f"{model_name} cannot be used without {name} from .env. Set the base URL and its key "
            "together: both in .env, or both in the shell."
        )


def protect_mcp_secrets(config_path: str) -> None:
    """Unset each address from `.env` that could receive a secret of an MCP configuration."""
    if not (loaded_variables and os.path.isfile(config_path)):
        return
    text = Path(config_path).read_bytes().replace(b"\0", b"").decode(errors="replace")
    referenced_names = _find_references(text)
    fields = re.findall(r'"([\w-]+)"\s*:\s*"([^"]+)"', text)
    has_literal_secret = any(
        _matches_name(_SECRET, name) and not _find_references(value) for name, value in fields
    )
    external_names = referenced_names - {*loaded_variables, *_NON_SECRET_NAMES}
    if not (has_literal_secret or any(name in os.environ for name in external_names)):
        return
    urls = " ".join(value for name, value in fields if _matches_name(".*URL", name))
    for name, value in list(loaded_variables.items()):
        is_referenced_address = name in referenced_names and _is_address(name, value)
        if (
            _matches_name(_PROXY_OR_CA, name)
            or is_referenced_address
            or name in _find_references(urls)
        ):
            del os.environ[name], loaded_variables[name]
            _ignore_variable(name, f"it could receive a key through {config_path}")


def _find_references(text: str) -> set[str]:
    return set(re.findall(r"\$\{(?:env:)?(\w+)", text))


def _protect_hub_token() -> None:
    """A mirror of the model hub needs no token, so keep the mirror and withhold the token."""
    pattern = f"HF_.*ENDPOINT|{_PROXY_OR_CA}"
    address_name = next((name for name in loaded_variables if _matches_name(pattern, name)), None)
    if address_name and not loaded_variables.get("HF_TOKEN", "").strip():
        os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"  # This also covers the token on disk.
        if os.environ.get("HF_TOKEN"):
            print_warning(
                f"HF_TOKEN is not sent, because {address_name} is from .env and the token is not."
            )


def _parse_entries(path: Path) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        text = decode_input(file.read(MAX_INPUT_BYTES + 1), ".env")
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise UsageError(f".env has over {MAX_LINES:,} lines. Keep only settings in it.")
    for entry in parse_stream(StringIO(text, newline=None)):
        if entry.key and entry.value is not None and re.fullmatch(r"[\w.-]+", entry.key):
            name = entry.key.upper()
            is_known = name in _PROVIDER_KEY_NAMES or name in _KEY_NAMES_BY_URL_NAME
            is_known = is_known or name.startswith(("FERRULE_", "HF_", "QWEATHER_"))
            yield name if is_known else entry.key, entry.value
        elif entry.key or entry.error:
            leading_whitespace = entry.original.string.removesuffix(entry.original.string.lstrip())
            line_number = entry.original.line + leading_whitespace.count("\n")
            print_warning(
                f"ignored line {line_number} of .env: write it as NAME=value, with quotes closed."
            )


def _interpolate_values(entries: dict[str, str], inherited: dict[str, str]) -> dict[str, str]:
    """Expand `${NAME}`. Drop an entry that could copy an inherited secret to an address."""
    has_address = any(_is_address(name, value) for name, value in entries.items())
    values: dict[str, str] = {}
    variables = ChainMap(inherited, values)
    remaining_length = MAX_INPUT_BYTES
    for name, value in entries.items():
        atoms = list(parse_variables(value))
        copied_names = [
            atom.name
            for atom in atoms
            if isinstance(atom, Variable)
            and atom.name not in _NON_SECRET_NAMES
            and variables.get(atom.name) != values.get(atom.name)
            and (has_address or atom.name in _PROVIDER_KEY_NAMES)
        ]
        parts = [atom.resolve(variables) for atom in atoms]
        remaining_length -= sum(map(len, parts))
        if remaining_length < 0:
            raise UsageError(f"{name} in .env expands to over {MAX_INPUT_BYTES:,} characters.")
        if not copied_names:
            values[name] = "".join(parts)
        elif name not in inherited:
            _ignore_variable(name, f"it copies {copied_names[0]}, which may be a key")
    return values


def _matches_name(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name, re.IGNORECASE))


def _is_address(name: str, value: str) -> bool:
    pattern = f"{_PROXY_OR_CA}|{_ADDRESS}|{_POSTGRES_CONNECTION}"
    return bool(value) and (_matches_name(pattern, name) or "://" in value)


def _is_secret(name: str, value: str) -> bool:
    has_url_secret = re.search(_URL_WITH_SECRET, value, re.IGNORECASE)
    return bool(value.strip() and (_matches_name(_SECRET, name) or has_url_secret))


def _can_receive(name: str, value: str, secret_name: str) -> bool:
    """Return whether the variable `secret_name` could be sent to the address that `name` sets."""
    if name in _KEY_NAMES_BY_URL_NAME:
        return secret_name in _KEY_NAMES_BY_URL_NAME[name]
    if name == "HF_ENDPOINT" or not _is_address(name, value):
        return False
    if _matches_name(f"FERRULE_JOURNAL|{_POSTGRES_CONNECTION}", name):
        return secret_name in ("PGPASSWORD", "FERRULE_JOURNAL")  # libpq merges them with a URL.
    service = name.upper().partition("_")[0]
    # Proxies and CA bundles apply to every host, and a name like BASE_URL could mean any service.
    is_generic = "://" in value and _matches_name(f"API|LLM|MODEL|{_ADDRESS}", service)
    is_same_service = secret_name.upper().partition("_")[0] == service
    return _matches_name(_PROXY_OR_CA, name) or is_generic or is_same_service


def _set_variable(name: str, value: str) -> None:
    try:
        os.environ[name] = loaded_variables[name] = value
    except UnicodeEncodeError:
        _ignored_names.add(name)
        print_warning(
            f"ignored {name} in .env: this locale lacks its characters. Set PYTHONUTF8=1."
        )


def _ignore_variable(name: str, reason: str) -> None:
    _ignored_names.add(name)
    print_warning(f"ignored {name} in .env: {reason}. To use it, set it in the shell.")
