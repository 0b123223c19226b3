"""The embedded model as a `Backend`: an `HTTPBackend` for a server that starts on first use."""

import re
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any
lazy import asyncio
lazy from concurrent.futures import Future

from msgspec.structs import replace

from ferrule.errors import ToolsUnsupportedError, UsageError, require_extra
from ferrule.messages import Message
from ferrule.providers.backend import Backend, ModelRequest, RawResponse, RawToolCall, ResponseChunk
from ferrule.tools import AnyTool, Tool
lazy from ferrule.dialects.constrained import relax_schema
lazy from ferrule.local.control_tokens import ControlTokenEscaper
lazy from ferrule.local.download import get_model_path
lazy from ferrule.local.server import EmbeddedServer
lazy from ferrule.providers.attachments import encode_attachments, has_binary_attachments
lazy from ferrule.providers.http_backend import HTTPBackend

DEFAULT_CONTEXT_WINDOW = 8192
DEFAULT_PARAMS = frozendict(temperature=0, max_tokens=2048)

_NO_TIMEOUT = 7 * 86400  # On a CPU, a long prompt can exceed the default for hosted models.
_PARAM_NAMES = frozenset(
    {"max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"}
    | {"frequency_penalty", "presence_penalty", "repeat_penalty"}
)
_servers: dict[tuple[Path, int], EmbeddedServer] = {}
_servers_lock = threading.Lock()


class LocalBackend(Backend):
    """`source` is `HUB/REPO`, `PATH.gguf`, or empty for the default model."""

    context_window: int
    text_dialect = "constrained"

    def __init__(
        self,
        source: str,
        *,
        context_window: int | None = None,
        timeout: float | None = None,
        params: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        with require_extra("local", "The embedded model"):
            for module in ("xllamacpp", "huggingface_hub", "filelock", "gguf", "numpy"):
                if not find_spec(module):
                    raise ModuleNotFoundError(name=module)
        self._source = _parse_source(source)
        self.name = f"local:{source}" if source else "local"
        self.context_window = context_window or DEFAULT_CONTEXT_WINDOW
        self._timeout = _NO_TIMEOUT if timeout is None else timeout
        self._params = _validate_params(params or {})
        self._options = options
        self._connection: tuple[EmbeddedServer, HTTPBackend] | None = None

    def stream(self, request: ModelRequest) -> Generator[list[ResponseChunk]]:
        server, client = self._connect()
        prepared = self._prepare_request(request, server)
        with server.track_request():
            self._load_prefix(prepared, server)
            with closing(client.stream(prepared)) as batches:
                for chunks in batches:
                    yield _restore_chunks(chunks, request, server.escaper)

    async def astream(self, request: ModelRequest) -> AsyncGenerator[list[ResponseChunk]]:
        server, client = self._connection or await _run_in_daemon_thread(self._connect)
        prepared = self._prepare_request(request, server)
        with server.track_request():
            await _run_in_daemon_thread(lambda: self._load_prefix(prepared, server))
            async with aclosing(client.astream(prepared)) as batches:
                async for chunks in batches:
                    yield _restore_chunks(chunks, request, server.escaper)

    @property
    def quirks(self) -> frozenset[str]:
        return super().quirks.union(self._connection[1].quirks if self._connection else ())

    def settings(self) -> object:
        return self._params

    def _connect(self) -> tuple[EmbeddedServer, HTTPBackend]:
        """Download the model and start its server, once for each file in a process."""
        if self._connection is None:
            key = get_model_path(self._source), self.context_window
            with _servers_lock:
                server = _servers[key] = _servers.get(key) or EmbeddedServer(*key)
            client = HTTPBackend(
                "llamacpp",
                "local",
                base_url=server.base_url,
                api_key=server.api_key,
                timeout=self._timeout,
                params=self._params,
                use_proxy=False,
                **self._options,
            )
            self._connection = server, client
        return self._connection

    def _prepare_request(self, request: ModelRequest, server: EmbeddedServer) -> ModelRequest:
        if not server.supports_tools and (
            request.tools or any(message.tool_calls for message in request.messages)
        ):
            raise ToolsUnsupportedError(
                f'the chat template of {self.name} has no tool calls. Use dialect="auto".'
            )
        escaper, choice = server.escaper, request.tool_choice
        return replace(
            request,
            messages=[_escape_message(message, escaper) for message in request.messages],
            tools=[_prepare_tool(tool, escaper) for tool in request.tools],
            tool_choice=choice if isinstance(choice, str) else _prepare_tool(choice, escaper),
        )

    def _load_prefix(self, request: ModelRequest, server: EmbeddedServer) -> None:
        system = "".join(m.content for m in request.messages[:1] if m.role == "system")
        server.load_prefix(system, [tool.schema for tool in request.tools], self._timeout)


def _parse_source(source: str) -> Path | str:
    if source.lower().endswith(".gguf"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise UsageError(f"there is no model file at {path}. Check the path after 'local:'.")
        return path
    if source and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise UsageError(
            f"'local:{source}' is not a model name. Use local, local:HUB/REPO or local:PATH.gguf."
        )
    return source


def _validate_params(params: dict[str, Any]) -> dict[str, Any]:
    params = {name: value for name, value in params.items() if value is not None}
    if "family" in params:
        raise UsageError("remove family=: the embedded model uses its file's own chat template.")
    if unknown := params.keys() - _PARAM_NAMES:
        raise UsageError(
            f"the embedded model has no option {', '.join(sorted(unknown))}. "
            f"It takes {', '.join(sorted(_PARAM_NAMES))}."
        )
    return {**DEFAULT_PARAMS, **params}


def _escape_message(message: Message, escaper: ControlTokenEscaper) -> Message:
    calls = [
        replace(call, name=escaper.escape(call.name), args=escaper.escape(call.args))
        for call in message.tool_calls
    ]
    content = message.content
    if message.images or message.files:
        # Text files join the content here, so that they are escaped too.
        content, omitted = encode_attachments(message, lambda _: {}, lambda *_: {"": ""}, "local")
        content += "\n\n[An attachment is omitted, because it is not text.]" * len(omitted)
    return Message(message.role, escaper.escape(content), calls, message.tool_call_id, message.name)


def _prepare_tool(tool: AnyTool, escaper: ControlTokenEscaper) -> AnyTool:
    function = tool.schema["function"] | {"parameters": relax_schema(tool.parameters)}
    return Tool.from_schema(escaper.escape(function))


def _restore_chunks(
    chunks: list[ResponseChunk], request: ModelRequest, escaper: ControlTokenEscaper
) -> list[ResponseChunk]:
    """Remove the escapes that the model copied from the prompt."""
    for chunk in chunks:
        if isinstance(chunk, RawResponse):
            chunk.content = escaper.unescape(chunk.content)
            if any(map(has_binary_attachments, request.messages)):
                chunk.notes.append("omitted the attachments that are not text")
        for call in chunk.calls if isinstance(chunk, RawResponse) else [chunk]:
            if isinstance(call, RawToolCall):
                call.arguments = escaper.unescape(call.arguments)
    return chunks


async def _run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for a download to finish."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="ferrule-local", daemon=True).start()
    return await asyncio.wrap_future(future)
