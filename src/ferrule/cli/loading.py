"""Load the tools of a Python file or an OpenAPI document."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from ferrule.agent import Agent
from ferrule.cli.streams import join_lines
from ferrule.errors import AuthenticationError, FerruleError, UsageError
from ferrule.tools import Tool, Toolset
from ferrule.tools.callables import is_langchain_instance
lazy from ferrule.mcp import MCPServer
lazy from ferrule.openapi import load_tools as load_openapi_tools

_tool_directories: list[str] = []
"""The directories of the loaded files, most recent first. They are the tail of `sys.path`."""


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def is_openapi_source(source: str) -> bool:
    return is_url(source) or source.lower().endswith((".json", ".yaml", ".yml"))


def load_tools(
    source: str | os.PathLike[str], *, base_url: str = "", headers: Mapping[str, str] | None = None
) -> list[Any]:
    """Return the tools of `source`. `base_url` and `headers` apply to an OpenAPI document."""
    source = os.fspath(source)
    if is_openapi_source(source):
        try:
            return list(load_openapi_tools(source, base_url=base_url or None, headers=headers))
        except UsageError as error:
            error.add_note("Related options: --openapi-url, --openapi-header, --mcp.")
            raise
    items = {id(item): item for item in _flatten_items(_find_tool_definitions(source))}
    return [tool for item in items.values() for tool in _convert_to_tools(item)]


def load_module(path: str | os.PathLike[str]) -> ModuleType:
    """Import the Python file at `path`, at most once."""
    file = Path(path).expanduser().resolve()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Specify a Python file.") from None
    _add_import_directory(file)
    name = _get_module_name(file)
    if name not in sys.modules:
        # Dataclasses and deferred annotations look up their module while it executes.
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise _create_load_error(error, file) from error
    return sys.modules[name]


def _find_tool_definitions(path: str) -> list[Any]:
    """Return the file's tools and named agents or, if it has none, its own public functions."""
    module = load_module(path)
    names = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    try:
        members = {name: getattr(module, name) for name in names}
    except (Exception, SystemExit) as error:  # A lazy import executes on first access.
        raise _create_load_error(error, Path(path).expanduser().resolve()) from error
    definitions = [value for value in members.values() if _is_tool_definition(value)] or [
        value
        for name, value in members.items()
        if name != "main"
        and inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == module.__name__
    ]
    if not definitions:
        raise UsageError(f"{path} has no tools. Define a function, and decorate it with @tool.")
    return definitions


def _add_import_directory(file: Path) -> None:
    """Make the siblings of `file` importable, even if an earlier file had some of the same name."""
    directory = str(file.parent)
    for name, module in list(sys.modules.items()):
        parent, filename = os.path.split(inspect.getattr_static(module, "__file__", None) or "")
        is_earlier_sibling = parent != directory and parent in _tool_directories
        if is_earlier_sibling and filename != file.name and Path(directory, filename).exists():
            del sys.modules[name]
    if directory not in sys.path or directory in _tool_directories:
        # Appended, so that a sibling named email.py cannot shadow a library.
        _tool_directories[:] = dict.fromkeys([directory, *_tool_directories])
        libraries = [entry for entry in sys.path if entry not in _tool_directories]
        sys.path[:] = [*libraries, *_tool_directories]


def _get_module_name(file: Path) -> str:
    """Return the name by which siblings import `file`, or a unique one if that name is in use."""
    stem, origin = file.stem, None
    if stem in sys.modules:
        origin = getattr(sys.modules[stem], "__file__", None)
    elif stem.isidentifier() and (spec := find_spec(stem)):
        origin = spec.origin
    return stem if origin and Path(origin).resolve() == file else f"_file_{crc32(bytes(file)):x}"


def _is_tool_definition(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_tool_definition, value)) and all(
            callable(item) or _is_tool_definition(item) for item in value
        )
    if isinstance(value, Agent):
        return bool(value.name and value.description)
    return isinstance(value, Tool | Toolset | MCPServer) or any(
        is_langchain_instance(value, name) for name in ("BaseTool", "BaseToolkit")
    )


def _flatten_items(items: Any) -> Iterator[Any]:
    for item in items:
        yield from _flatten_items(item) if isinstance(item, list | tuple | Toolset) else [item]


def _convert_to_tools(item: Any) -> list[Any]:
    return [item] if isinstance(item, Agent) else list(Toolset([item]))


def _create_load_error(error: BaseException, file: Path) -> FerruleError:
    """Return an error that names the innermost line of the user's code in the traceback."""
    locations = [
        (frame.filename, frame.lineno)
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent == file.parent
    ]
    filename, line_number = locations[-1] if locations else (str(file), 1)
    message = str(error) if isinstance(error, FerruleError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
        filename, line_number = error.filename, error.lineno
        message = f"{type(error).__name__}: {error.msg}"
    elif isinstance(error, SystemExit):
        message = 'the file exits when imported. Put its script under if __name__ == "__main__":'
    error_class = AuthenticationError if isinstance(error, AuthenticationError) else UsageError
    return error_class(f"{filename}:{line_number or 1}: {join_lines(message)}")
