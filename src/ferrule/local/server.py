"""Start llama.cpp's server in this process, and load its prompt prefixes from disk.

The server always opens a loopback port. Every route is behind a random key and a random path,
and no web origin is allowed, so only this process can use it.
"""

import atexit
import json
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

lazy import xllamacpp  # type: ignore[import-untyped]

from ferrule.errors import ModelError
from ferrule.local.control_tokens import ControlTokenEscaper, read_control_tokens
from ferrule.local.download import get_cache_directory
from ferrule.local.prompt_cache import PromptCache
from ferrule.transport import blocking

_BATCH_SIZE = 64  # A cancelled request ends between batches.
_MEMORY_CACHE_MIB = 512
_MIN_PREFIX_TOKENS = 64


class EmbeddedServer:
    """One loaded model. The server queues concurrent requests and runs one at a time."""

    def __init__(self, path: Path, context_window: int) -> None:
        self.api_key, self._root = secrets.token_hex(24), "/" + secrets.token_hex(12)
        self._prompt_cache = PromptCache(get_cache_directory() / "prompts", path)
        self._loaded_prefixes: set[int] = set()
        self._prefix_lock = threading.Lock()
        self._active_requests: set[object] = set()
        self._server = self._start(path, context_window)
        atexit.register(self.close)
        port = self._server.listening_address.rpartition(":")[2]
        self._root_url = f"http://127.0.0.1:{port}{self._root}"
        self.base_url = f"{self._root_url}/v1"
        properties = self.send_request("/props")
        capabilities = properties["chat_template_caps"]
        self.supports_tools = capabilities["supports_tools"] and capabilities["supports_tool_calls"]
        self.escaper = ControlTokenEscaper(read_control_tokens(path, properties["chat_template"]))

    def close(self) -> None:
        """Stop the server's threads, which must not outlive the interpreter."""
        self._server = None

    def send_request(self, route: str, body: Any = None, timeout: float = 600) -> Any:
        """Return the JSON response of one of llama.cpp's management routes."""
        response = blocking.send_request(
            "GET" if body is None else "POST",
            self._root_url + route,
            headers={"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"},
            body=None if body is None else json.dumps(body).encode(),
            timeout=timeout,
            use_proxy=False,
        )
        if response.status != 200:
            raise ModelError(f"the embedded server failed on {route}: {response.body[:300]!r}")
        return json.loads(response.body)

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Mark a chat request as active, so that no prefix is saved with its text in the slot."""
        request_id = object()
        self._active_requests.add(request_id)
        try:
            yield
        finally:
            self._active_requests.remove(request_id)

    def load_prefix(self, system: str, tools: list[Any], timeout: float) -> None:
        """Load the state for `system` and `tools` from disk, or compute and store it.

        Call it inside `track_request`. It acts once for each prefix, after which llama.cpp's
        memory cache has the state. A failure only leaves the prefix to the chat request.
        """
        key = hash((system, json.dumps(tools)))
        with self._prefix_lock, suppress(ModelError, OSError):
            if key in self._loaded_prefixes or len(self._active_requests) > 1:
                return
            tokens = self._tokenize_prefix(system, tools)
            if len(tokens) >= _MIN_PREFIX_TOKENS:
                self._restore_or_store(tokens, timeout)
            self._loaded_prefixes.add(key)

    def _tokenize_prefix(self, system: str, tools: list[Any]) -> list[int]:
        """Return the tokens that precede the first user message."""
        prompts = []
        for question in "a", "7":
            messages = [{"role": "system", "content": system}] if system else []
            messages.append({"role": "user", "content": question})
            body = {"messages": messages, "tools": tools, "parallel_tool_calls": True}
            prompt = self.send_request("/apply-template", body)["prompt"]
            body = {"content": prompt, "add_special": True}
            prompts.append(self.send_request("/tokenize", body)["tokens"])
        pairs = zip(*prompts, strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def _restore_or_store(self, tokens: list[int], timeout: float) -> None:
        if filename := self._prompt_cache.find_file(tokens):
            if self._loaded_prefixes:
                # A restore overwrites the slot; a completion first moves it to the memory cache.
                self.send_request("/completion", {"prompt": tokens[:1], "n_predict": 0}, timeout)
            self.send_request("/slots/0?action=restore", {"filename": filename})
            return
        # Evaluating the prefix alone also drops from the slot whatever followed it.
        self.send_request("/completion", {"prompt": tokens, "n_predict": 0}, timeout)
        with self._prompt_cache.add_file(tokens) as filename:
            self.send_request("/slots/0?action=save", {"filename": filename})

    def _start(self, path: Path, context_window: int) -> Any:
        # OpenMP reads this when it loads. With its default, a long spin, a waiting thread starves
        # the working one whenever other programs use the cores too.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        params = xllamacpp.CommonParams()
        params.model.path = str(path)
        params.n_ctx = context_window
        params.n_batch = params.n_ubatch = _BATCH_SIZE
        params.n_parallel = 1
        params.cpuparams.poll = params.cpuparams_batch.poll = 0
        params.cache_ram_mib = _MEMORY_CACHE_MIB
        if self._prompt_cache.directory.is_dir():
            params.slot_save_path = f"{self._prompt_cache.directory}/"
        params.use_jinja, params.prefill_assistant = True, False
        params.enable_reasoning = 0
        params.default_template_kwargs = {"enable_thinking": "false"}
        params.api_keys, params.api_prefix = [self.api_key], self._root
        params.cors_origins, params.cors_origins_explicit = "http://none.invalid", True
        params.ui = params.cors_credentials = params.warmup = False
        params.offline = True
        params.verbosity = -1
        try:
            return xllamacpp.Server(params)
        except RuntimeError as error:
            raise ModelError(
                f"llama.cpp cannot load {path}: the file is corrupt, is not a GGUF chat model, or "
                "does not fit in memory. Download it again, or set a smaller context_window."
            ) from error
