"""Store responses in a JSON Lines file, so that an interrupted evaluation can resume.

The key of a response is a hash of everything that determines its request. The keys are stored
data: a change to the hashed values discards every existing resume file.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

import msgspec

from ferrule.completion.interfaces import ModelConfig
from ferrule.errors import UsageError
from ferrule.evaluation.scoring import CaseResponse
from ferrule.messages import Message
from ferrule.tools import Toolset

_HEADER = b'{"ferrule_evaluation":1}\n'
_decoder = msgspec.json.Decoder(tuple[str, CaseResponse])


def compute_request_keys(
    config: ModelConfig, tools: Toolset, inputs: Iterable[list[Message]]
) -> list[str]:
    """Return a key for each request. A repeated request gets a new key, as responses vary."""
    backend = config.backend
    config_hash = _compute_hash(
        [backend.name, backend.settings(), config.dialect, [t.schema for t in tools]]
    )
    occurrence_counts: Counter[str] = Counter()
    keys = []
    for messages in inputs:
        key = _compute_hash([config_hash, messages])
        occurrence_counts[key] += 1
        keys.append(f"{key}-{occurrence_counts[key]}")
    return keys


@contextmanager
def open_resume_file(
    path: str | os.PathLike[str] | None,
) -> Iterator[tuple[dict[str, CaseResponse], Callable[[str, CaseResponse], object]]]:
    """Yield the stored responses by key, and a function that appends one if `path` is set."""
    if path is None:
        yield {}, lambda key, response: None
        return
    try:
        file = open(path, "a+b", buffering=0, opener=_open_owner_only)  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    with file:
        file.seek(0)
        data = file.read()
        if _HEADER.startswith(data):
            file.write(_HEADER[len(data) :])
        elif not data.startswith(_HEADER.strip()):
            raise UsageError(f"{path} is not an evaluation's resume file. Name a new file.")
        elif not data.endswith(b"\n"):
            file.write(b"\n")
        responses: dict[str, CaseResponse] = {}
        for line in data.splitlines():
            # The request of a line that a crash truncated is sent again.
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                responses.update([_decoder.decode(line)])
        yield (
            responses,
            lambda key, response: file.write(msgspec.json.encode((key, response)) + b"\n"),
        )


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _compute_hash(value: Any) -> str:
    return sha256(msgspec.json.encode(value, enc_hook=str)).hexdigest()[:32]
