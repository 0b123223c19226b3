"""Find a model's file in the cache, or download it from the Hugging Face hub.

A model is cached once its `model.gguf` exists. That file appears only by a rename, after the
download and conversion, so an interruption cannot leave a partial model.
"""

import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path
lazy import huggingface_hub
lazy from filelock import FileLock

from ferrule.errors import FerruleError, ModelError, NetworkError
lazy from ferrule.local import convert

DEFAULT_REPOSITORY = "Qwen/Qwen3-1.7B-GGUF"
DEFAULT_FILENAME = "Qwen3-1.7B-Q8_0.gguf"
FALLBACK_REPOSITORY = "ibm-granite/granite-3.3-2b-instruct"

_LATENCY_NOTICE = "The first answer can take a minute or more on a small CPU."
_REFUSAL_STATUSES = (401, 403, 404, 451)
_MAX_HUB_TIMEOUT = 7 * 86400
_CHECKPOINT_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


class DownloadRefusedError(ModelError):
    """The hub is reachable and denies access to the repository."""


def get_cache_directory() -> Path:
    override = os.environ.get("FERRULE_CACHE")
    return Path(override).expanduser().absolute() if override else user_cache_path("ferrule", False)


def get_model_path(source: Path | str) -> Path:
    """Return the GGUF file for a path, a repository name, or "" for the default model."""
    if isinstance(source, Path):
        return source
    return _download_model(source) if source else _download_default_model()


@cache
def _report_once(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _download_default_model() -> Path:
    """Use the fallback only if the hub refuses the default; a network error is raised."""
    default_path = _get_cache_path(DEFAULT_REPOSITORY)
    refusal_marker = default_path.with_name("refused")
    has_fallback = refusal_marker.exists() and _get_cache_path(FALLBACK_REPOSITORY).exists()
    if default_path.exists() or not has_fallback:
        try:
            path = _download_model(DEFAULT_REPOSITORY)
        except DownloadRefusedError as error:
            _report_once(f"The hub refused {DEFAULT_REPOSITORY} (status {error.status}).")
            refusal_marker.touch()
        else:
            _report_once(f"Using {DEFAULT_REPOSITORY}. {_LATENCY_NOTICE}")
            return path
    _report_once(f"Using {FALLBACK_REPOSITORY}. {_LATENCY_NOTICE}")
    return _download_model(FALLBACK_REPOSITORY)


def _download_model(repository: str) -> Path:
    """Return the GGUF file for `repository`, without using the network if it is cached."""
    path = _get_cache_path(repository)
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")):
            if not path.exists():
                work_directory = path.with_name("partial")
                _fetch_gguf(repository, work_directory).replace(path)
                shutil.rmtree(work_directory, ignore_errors=True)
    except FerruleError:
        raise
    except Exception as error:  # The hub's client also raises its HTTP library's errors.
        raise _translate_error(error, repository) from error
    return path


def _get_cache_path(repository: str) -> Path:
    return get_cache_directory() / "models" / repository.replace("/", "--") / "model.gguf"


def _fetch_gguf(repository: str, directory: Path) -> Path:
    """Download a GGUF file into `directory`, or convert the repository's checkpoint there."""
    _configure_hub_client()

    def download_files(*filenames: str) -> list[Path]:
        return [
            Path(huggingface_hub.hf_hub_download(repository, filename, local_dir=directory))
            for filename in filenames
        ]

    def download_weights(*filenames: str) -> list[Path]:
        urls = (huggingface_hub.hf_hub_url(repository, filename) for filename in filenames)
        size = sum(huggingface_hub.get_hf_file_metadata(url, timeout=60).size or 0 for url in urls)
        _report_once(f"Downloading {repository} ({size / 1e9:.1f} GB) to {directory.parent}.")
        return download_files(*filenames)

    is_default = repository == DEFAULT_REPOSITORY
    filenames = [DEFAULT_FILENAME] if is_default else huggingface_hub.list_repo_files(repository)
    if filename := _select_gguf(filenames):
        [path] = download_weights(filename)
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        if not is_gguf:  # A captive portal or a broken mirror.
            shutil.rmtree(directory)
            raise NetworkError(f"the download of {repository} is not GGUF. Check HF_ENDPOINT.")
        return path
    shard_names = sorted(filter(_CHECKPOINT_SHARD.fullmatch, filenames))
    if not (shard_names and set(convert.METADATA_FILES) <= set(filenames)):
        raise convert.create_unsupported_error(repository)
    download_files(*convert.METADATA_FILES)
    convert.check_convertible(directory, repository)
    shards = download_weights(*shard_names)
    _report_once(f"Converting {repository} to GGUF.")
    convert.convert_checkpoint(directory, shards, directory / "converted")
    return directory / "converted"


def _configure_hub_client() -> None:
    """Set the variables that `huggingface_hub` reads when it is first imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # A timeout of more than 24 days, set to mean "never", overflows the client's selector.
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > _MAX_HUB_TIMEOUT:
            os.environ[name] = str(_MAX_HUB_TIMEOUT)


def _select_gguf(filenames: list[str]) -> str | None:
    """Prefer Q8_0, then Q4_K_M. Vision projectors and shards are not complete models."""
    candidates = [n for n in filenames if n.endswith(".gguf") and not re.search("mmproj|-of-", n)]
    return min(
        candidates, key=lambda n: ("q8_0" not in n.lower(), "q4_k_m" not in n.lower()), default=None
    )


def _translate_error(error: Exception, repository: str) -> ModelError:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = getattr(response, "status_code", None)
    if status in _REFUSAL_STATUSES:
        return DownloadRefusedError(
            f"the hub refused {repository} (status {status}). Check the name; a private or gated "
            "model needs HF_TOKEN.",
            status=status,
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return ModelError(
            f"cannot store {repository}: {error}. Set FERRULE_CACHE to another directory."
        )
    return NetworkError(
        f"cannot download {repository}: {error}\n"
        "Run again to retry, or set HF_ENDPOINT to a mirror.",
        status=status,
    )
