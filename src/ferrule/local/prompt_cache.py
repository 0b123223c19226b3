"""Store llama.cpp's state for prompt prefixes on disk, with least-recently-used eviction.

A file is named KEY-CHECKSUM.kv, because llama.cpp does not detect a corrupt state file.
"""

import hashlib
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

MAX_BYTES = 1024**3


class PromptCache:
    def __init__(self, directory: Path, model_path: Path) -> None:
        self.directory = directory
        stat = model_path.stat()
        self._model_id = (str(model_path), stat.st_size, stat.st_mtime_ns, version("xllamacpp"))
        with suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def find_file(self, tokens: list[int]) -> str | None:
        """Return the name of an intact state file for `tokens`, and delete corrupt ones."""
        with suppress(OSError):
            for path in self.directory.glob(f"{self._compute_key(tokens)}-*.kv"):
                if path.name == self._compute_filename(tokens, path):
                    path.touch()
                    return path.name
                path.unlink()
        return None

    @contextmanager
    def add_file(self, tokens: list[int]) -> Iterator[str]:
        """Yield a file name to write, and store that file for `tokens` unless the block raises."""
        path = self.directory / f"{secrets.token_hex(8)}.partial"
        try:
            yield path.name
            path.replace(self.directory / self._compute_filename(tokens, path))
        finally:
            path.unlink(missing_ok=True)
        total_bytes = 0
        for path in sorted(self.directory.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            total_bytes += path.stat().st_size
            if total_bytes > MAX_BYTES:
                path.unlink()

    def _compute_key(self, tokens: list[int]) -> str:
        return hashlib.sha256(repr((self._model_id, tokens)).encode()).hexdigest()[:32]

    def _compute_filename(self, tokens: list[int], path: Path) -> str:
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        return f"{self._compute_key(tokens)}-{checksum:08x}.kv"
