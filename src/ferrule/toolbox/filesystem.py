"""File tools confined to one directory, excluding its hidden files.

A write that needed no approval because its file did not exist never replaces a file.
"""

import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ferrule.errors import ToolError, UsageError
from ferrule.toolbox.pages import read_page
from ferrule.tools import AnyTool, Context, tool

_ENTRIES_PER_PAGE = 200
# Opening a FIFO would wait for a writer.
_READ_FLAGS = sum(getattr(os, name, 0) for name in ("O_NONBLOCK", "O_NOFOLLOW"))


def files(root: str | os.PathLike[str]) -> list[AnyTool]:
    """Return read_text_file, write_text_file and list_files for the directory `root`."""
    root_directory = Path(root).expanduser().resolve()
    if not root_directory.is_dir():
        raise UsageError(f"{root_directory} is not a directory. Create it, or pass another root.")

    def is_overwrite(file_path: str) -> bool:
        with suppress(ToolError), _translate_os_errors(file_path):
            return _resolve_path(root_directory, file_path).is_file()
        return False

    @tool(read_only=True)
    def read_text_file(file_path: str, page: int = 1) -> str:
        """Read a text file. A long file has several pages."""
        with _translate_os_errors(file_path):
            path = _resolve_path(root_directory, file_path)
            _require_file(path, file_path)
            with open(path, "rb", opener=lambda p, flags: os.open(p, flags | _READ_FLAGS)) as file:
                return read_page(file, file_path, page)

    @tool(approval=is_overwrite)
    def write_text_file(file_path: str, content: str, context: Context[Any] | None = None) -> str:
        """Write a text file, replacing what it held."""
        may_replace = context is None or context.approved
        with _translate_os_errors(file_path):
            path = _resolve_path(root_directory, file_path)
            if file_path.endswith(("/", "\\")) or "\0" in content:
                raise ToolError("Give a file's name, and text without NUL characters.")
            _write_atomically(path, file_path, content.encode(), may_replace)
        return f"Wrote {len(content)} characters to {path.relative_to(root_directory).as_posix()}."

    @tool(read_only=True)
    def list_files(directory: str = ".", page: int = 1) -> str:
        """List the files in a folder and its subfolders."""
        start_index = (max(page, 1) - 1) * _ENTRIES_PER_PAGE
        with _translate_os_errors(directory):
            entries = _walk_directory(root_directory, _resolve_path(root_directory, directory))
            page_entries = islice(entries, start_index, start_index + _ENTRIES_PER_PAGE)
            lines = [_format_entry(root_directory, entry) for entry in page_entries]
            if next(entries, None):
                lines.append(f"[Call again with page={max(page, 1) + 1} for more.]")
        return "\n".join(lines) or "No files."

    return [read_text_file, write_text_file, list_files]


def _resolve_path(root_directory: Path, name: str) -> Path:
    """Return the real path for `name`, or raise if it or its target is hidden or outside."""
    requested_path = Path(os.path.normpath(root_directory / name))
    real_path = Path(os.path.realpath(requested_path))
    if not real_path.is_relative_to(root_directory) or name.startswith(("~/", "~\\")):
        raise ToolError(
            f"{name} is outside the root directory. Use a relative path, such as notes/a.txt."
        )
    for path in (requested_path, real_path):
        parts = (
            path.relative_to(root_directory).parts if path.is_relative_to(root_directory) else ()
        )
        if any(part.startswith(".") for part in parts):
            raise ToolError(f"{name} is hidden, and hidden files are not accessible.")
    return real_path


@contextmanager
def _translate_os_errors(name: str) -> Iterator[None]:
    """Convert an OSError to a ToolError that omits the root directory's path."""
    if len(name) > 1000 or any(character < " " for character in name):
        raise ToolError("That is not a valid path: it is too long or has control characters.")
    try:
        yield
    except FileNotFoundError:
        raise ToolError(
            f"{name} does not exist. Use list_files to see the existing files."
        ) from None
    except OSError as error:
        raise ToolError(f"Cannot use {name}: {error.strerror}.") from None
    except UnicodeError:
        raise ToolError("The path or text is not valid Unicode.") from None


def _require_file(path: Path, name: str) -> os.stat_result:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise ToolError(f"{name} is {kind}, not a file.")
    return status


def _write_atomically(path: Path, name: str, data: bytes, may_replace: bool) -> None:
    old_status = _require_file(path, name) if os.path.lexists(path) else None
    if old_status and not os.access(path, os.W_OK):
        raise ToolError(f"{name} is read-only.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".ferrule-{os.urandom(8).hex()}")
    mode = stat.S_IMODE(old_status.st_mode) & 0o777 if old_status else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda p, flags: os.open(p, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old_status and may_replace:
            with suppress(AttributeError, PermissionError):  # not on Windows, nor for every user
                os.chown(temporary_path, old_status.st_uid, old_status.st_gid)
            temporary_path.chmod(mode)
            os.replace(temporary_path, path)
        else:
            _create_exclusively(temporary_path, path)
    except FileExistsError:
        raise ToolError(
            f"{name} was created concurrently, so nothing was written. Call again to overwrite it."
        ) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_exclusively(temporary_path: Path, path: Path) -> None:
    """Move `temporary_path` to `path` atomically, or fail if `path` exists."""
    try:
        os.link(temporary_path, path)
    except OSError:  # FAT and many network drives have no hard links.
        path.touch(exist_ok=False)
        os.replace(temporary_path, path)


def _walk_directory(root_directory: Path, start: Path) -> Iterator[os.DirEntry[str]]:
    """Yield accessible entries breadth-first, without following directory symlinks."""
    os.scandir(start).close()  # Raise for `start`; unreadable subdirectories are skipped.
    queue = deque([str(start)])
    while queue:
        with suppress(PermissionError):
            for entry in sorted(os.scandir(queue.popleft()), key=lambda entry: entry.name):
                if not entry.name.startswith(".") and _is_reachable(root_directory, entry):
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        queue.append(entry.path)


def _is_reachable(root_directory: Path, entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            _resolve_path(root_directory, entry.path)
        entry.name.encode()  # A name that is not Unicode cannot be sent to a model.
        return min(entry.name) >= " " and (entry.is_file() or entry.is_dir())
    except ToolError, OSError, UnicodeError:
        return False


def _format_entry(root_directory: Path, entry: os.DirEntry[str]) -> str:
    name = Path(entry.path).relative_to(root_directory).as_posix()
    return f"{name}/" if entry.is_dir() else f"{name} ({entry.stat().st_size} bytes)"
