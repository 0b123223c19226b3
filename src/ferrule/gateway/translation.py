"""Build the request for one upstream backend. What it cannot receive is an error, not dropped."""

from urllib.parse import quote

from msgspec.structs import replace

from ferrule.completion.interfaces import ModelConfig
from ferrule.dialects import Dialect
from ferrule.errors import UsageError
from ferrule.gateway.client_request import ClientRequest
from ferrule.local import LocalBackend
from ferrule.messages import Message
from ferrule.providers.backend import Backend, ModelRequest
lazy from ferrule.providers.strict_schemas import convert_for_anthropic

_MAX_IGNORED_COUNT, _MAX_NAME_LENGTH = 24, 40
_PENALTIES = ("frequency_penalty", "presence_penalty")
_MISSING_PARAMS = frozendict(
    anthropic=frozenset({"seed", *_PENALTIES}),
    responses=frozenset({"seed", "stop", "top_k", *_PENALTIES}),
)


def select_models(client: ClientRequest, model: ModelConfig, notes: list[str]) -> ModelConfig:
    """Return `model` without the fallbacks that cannot receive `client`'s request."""
    fallbacks = []
    for fallback in model.fallbacks:
        if _find_unsupported_feature(client, fallback.backend):
            notes.append(f"excluded the fallback {fallback.backend.name}")
        else:
            fallbacks.append(fallback)
    _check_features(client, model.backend)
    return replace(model, fallbacks=tuple(fallbacks)) if model.fallbacks else model


def translate_messages(
    client: ClientRequest, messages: list[Message], backend: Backend, dialect: Dialect
) -> tuple[list[Message], list[str]]:
    """Rewrite as text what `backend` has no field for, and return a note for each rewrite."""
    is_native, protocol = dialect.name == "native", backend.active_protocol
    notes = []
    if client.protocol == "anthropic" and not (is_native and protocol == "anthropic"):
        messages = [
            replace(m, content=f"Error: {m.content}", extra=None) if m.is_error else m
            for m in messages
        ]
    keeps_position = is_native and protocol in ("chat", "responses", "dashscope")
    if not keeps_position or backend.quirks & {"single_system", "no_system"}:
        start = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        if any(message.role == "system" for message in messages[start:]):
            messages = [*messages[:start], *_inline_system_messages(messages[start:])]
            notes.append("sent a mid-conversation system message as user text")
    return messages, notes


def _inline_system_messages(messages: list[Message]) -> list[Message]:
    """Convert each system message to user text. Some chat templates require alternating roles."""
    result: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message.role == "system"
        if is_system:
            message = Message("user", f"<system>\n{message.content}\n</system>")
        is_adjacent = (is_system or follows_system) and result[-1].role == message.role == "user"
        if is_adjacent and not (result[-1].extra or message.extra):
            message = Message("user", f"{result.pop().content}\n\n{message.content}")
        result.append(message)
        follows_system = is_system
    return result


def translate_request(
    client: ClientRequest, request: ModelRequest, backend: Backend
) -> ModelRequest:
    """Return `request`, which a dialect has built, with the client's options for `backend`."""
    _check_features(client, backend)  # A quirk may have changed the protocol.
    is_text_dialect = bool(client.tools.toolset.tools) and not request.tools
    if is_text_dialect:
        _check_text_dialect(client, backend)
    if backend.active_protocol == client.protocol:
        return replace(request, params=client.params, extra_body=client.fields, stream_blocks=True)
    effort = {"reasoning_effort": client.reasoning_effort} if client.reasoning_effort else {}
    return replace(
        request,
        params=client.params | effort,
        # The constrained dialect has its own schema for the step that selects the calls.
        response_schema=request.response_schema or client.response_schema,
        json_mode=request.json_mode or client.json_mode,
        headers={"via": request.headers["via"]},
    )


def list_ignored_fields(client: ClientRequest, backend: Backend) -> list[str]:
    """Return the names of the fields that `backend` does not receive, safe for a header or log."""
    hints = () if backend.active_protocol == client.protocol else client.native_hints
    names = sorted({*client.ignored_fields, *hints})[:_MAX_IGNORED_COUNT]
    return [quote(name[:_MAX_NAME_LENGTH]) for name in names]


def _check_features(client: ClientRequest, backend: Backend) -> None:
    if feature := _find_unsupported_feature(client, backend):
        raise UsageError(
            f"Cannot translate {feature} from the {client.protocol} protocol for {backend.name}, "
            f"which uses {backend.active_protocol or 'its own'}. Remove it, or use another model."
        )


def _find_unsupported_feature(client: ClientRequest, backend: Backend) -> str:
    protocol = backend.active_protocol
    if protocol == client.protocol:
        return ""
    if client.native_features:
        return client.native_features[0]
    if missing_names := client.params.keys() & _MISSING_PARAMS.get(protocol, ()):
        return f"the sampling option `{min(missing_names)}`"
    if protocol == "anthropic":
        if client.json_mode:
            return "a JSON response format with no schema"
        if client.response_schema is not None and not convert_for_anthropic(client.response_schema):
            return "the schema of the response format"
    if isinstance(backend, LocalBackend) and any(m.images for m in client.messages):
        return "an image"
    return ""


def _check_text_dialect(client: ClientRequest, backend: Backend) -> None:
    has_format = client.json_mode or client.response_schema is not None
    if has_format and client.tool_choice != "none" and backend.text_dialect != "constrained":
        feature = "a response format together with tools"
    elif client.has_native_parts:
        feature = "a content part other than text, an image or a file"
    else:
        return
    raise UsageError(
        f"{backend.name} receives tools through a text dialect, which cannot carry {feature}. "
        "Remove it, or use a model with native tool calling."
    )
