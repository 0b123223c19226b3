"""The chat page's own protocol. A conversation is a list of items, each with a unique id.

A stream sends `put` (add or replace an item), `append` (extend its text) and `remove`. A stored
conversation is those operations already applied, so both look the same on the page.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from ferrule.errors import RunBusyError
from ferrule.events import Event, RunEnded
from ferrule.journal import Journal
from ferrule.journal.base import get_run_status
from ferrule.messages import Message
from ferrule.providers.json_codec import encode_json
from ferrule.runtime.config import AgentConfig
from ferrule.web.client_input import (
    ClientInput,
    UserMessage,
    convert_value,
    format_public_id,
    parse_decision,
)
from ferrule.web.error_messages import ClientError, describe_error_type
from ferrule.web.updates import (
    CallUpdate,
    TextDelta,
    TextWithdrawal,
    TurnEnd,
    TurnStart,
    Update,
    UpdateBuilder,
    WireEvent,
)

MAX_RESULT_CHARS = 20_000


class _PageRequest(Struct, rename="camel"):
    id: str
    message_id: str = ""
    text: str | None = None
    decisions: dict[str, dict[str, Any]] = {}
    run_id: str = ""


def parse_request(body: dict[str, Any]) -> tuple[ClientInput, PageEncoder]:
    request = convert_value(body, _PageRequest, "chat request")
    client = ClientInput(request.id, resumed_run_id=request.run_id)
    if request.text is not None:
        client.messages = [UserMessage(request.message_id, Message("user", request.text))]
    client.decisions = [parse_decision(id, payload) for id, payload in request.decisions.items()]
    return client, PageEncoder()


def load_items(
    journal: Journal, config: AgentConfig, conversation: str, run_limit: int
) -> dict[str, Any]:
    """Return the items of the latest `run_limit` runs, in the order of their turns."""
    runs = journal.load_recent_runs(conversation, run_limit + 1)
    running_id = ""
    if runs and get_run_status(runs[0][-1]) == "unfinished":
        if _is_locked(journal, runs[0][0].run_id):
            running_id = runs[0][0].run_id
        else:  # It may have ended since it was loaded.
            runs[0] = journal.load_events(runs[0][0].run_id)
    items: dict[str, WireEvent] = {}
    turns: dict[str, int] = {}
    for events in reversed(runs[:run_limit]):
        encoder, turn = PageEncoder(running_id), 0
        for update in _replay_run(config, events):
            turn = update.turn if isinstance(update, TurnStart) else turn
            for operation in encoder.encode_update(update):
                if operation["type"] == "remove":
                    items.pop(operation["id"], None)
                    turns.pop(operation["id"], None)
                else:
                    items[operation["item"]["id"]] = operation["item"]
                    turns.setdefault(operation["item"]["id"], turn)
    return {
        "items": sorted(items.values(), key=lambda item: turns[item["id"]]),
        "hasEarlier": len(runs) > run_limit,
        "isRunning": bool(running_id),
    }


def _replay_run(config: AgentConfig, events: list[Event]) -> Iterator[Update]:
    """Yield the updates that the streams of a run and of its resumes have sent."""
    builder = UpdateBuilder(config)
    for event in events:
        yield from builder.convert_event(event)
        if event is events[-1] or get_run_status(event) != "unfinished":
            yield from builder.finish_run()


def _is_locked(journal: Journal, run_id: str) -> bool:
    try:
        journal.acquire_run(run_id, is_named=False).release()
    except RunBusyError:
        return True
    return False


class PageEncoder:
    headers: dict[str, str] = {}
    trailer = b""

    def __init__(self, running_id: str = "") -> None:
        self._running_id = running_id
        self._text_ids: set[str] = set()
        self._open_calls: dict[str, WireEvent] = {}
        self._has_stored_error = False

    def start_stream(self) -> Iterator[WireEvent]:
        yield from ()

    def encode_update(self, update: Update) -> Iterator[WireEvent]:
        match update:
            case TurnStart():
                yield from _encode_turn_start(update)
            case TextDelta():
                id = f"{update.step_id}:{update.kind}"
                if id in self._text_ids:
                    yield {"type": "append", "id": id, "text": update.text}
                else:
                    self._text_ids.add(id)
                    yield _put_item({"id": id, "kind": update.kind, "text": update.text})
            case TextWithdrawal():
                for id in (f"{update.step_id}:text", f"{update.step_id}:reasoning"):
                    self._text_ids.discard(id)
                    yield {"type": "remove", "id": id}
            case CallUpdate():
                item = self._open_calls[update.id] = _create_call_item(update)
                if item["status"] != "running":
                    del self._open_calls[update.id]
                yield _put_item(item)
            case TurnEnd() if update.ended or update.run_id != self._running_id:
                yield from self._encode_turn_end(update.run_id, update.ended)

    def finish_stream(self, error: ClientError | None) -> Iterator[WireEvent]:
        text = error.message if error and not self._has_stored_error else ""
        yield {"type": "finish", "error": text}

    def _encode_turn_end(self, run_id: str, ended: RunEnded | None) -> Iterator[WireEvent]:
        status = ended.status if ended else "interrupted"
        for item in self._open_calls.values():
            yield _put_item(item | {"status": "waiting" if status == "paused" else "interrupted"})
        self._open_calls.clear()
        if status not in ("done", "paused"):
            text = describe_error_type(ended.error_type) if ended and ended.error_type else ""
            self._has_stored_error = bool(text)
            id = format_public_id(run_id, "status")
            yield _put_item({"id": id, "kind": status, "text": text, "runId": run_id})


def _encode_turn_start(start: TurnStart) -> Iterator[WireEvent]:
    messages = [message for message in start.input if message.role == "user"]
    text = "\n\n".join(message.content for message in messages)
    if not start.is_resumed:
        attachment_count = sum(len(message.images) + len(message.files) for message in messages)
        id = format_public_id(start.run_id, "input")
        yield _put_item({"id": id, "kind": "user", "text": text, "attachments": attachment_count})
        return
    yield {"type": "remove", "id": format_public_id(start.run_id, "status")}
    if start.is_late:
        id = format_public_id(start.run_id, f"turn-{start.turn}")
        yield _put_item({"id": id, "kind": "resumed", "text": text[:200]})


def _create_call_item(call: CallUpdate) -> WireEvent:
    item: WireEvent = {
        "id": call.id,
        "kind": "call",
        "parentId": call.parent_id,
        "name": call.name,
        "args": msgspec.json.format(encode_json(call.args), indent=2).decode(),
        "status": "running",
        "progress": call.progress,
    }
    if result := call.result:
        status = "denied" if call.is_denied else "error" if result.is_error else "done"
        item |= {
            "status": "unknown" if result.unknown_outcome else status,
            "result": _indent_json(result.text[:MAX_RESULT_CHARS]),
            "omittedChars": max(len(result.text) - MAX_RESULT_CHARS, 0),
            "seconds": result.seconds if result.ran else None,
            "images": [image.link for image in result.images if not image.url],
        }
    elif call.pending:
        item |= {"status": call.pending.reason, "pendingId": call.pending.id}
    return item


def _indent_json(text: str) -> str:
    try:
        indented = msgspec.json.format(text, indent=2)
    except ValueError, RecursionError:
        return text
    return indented if len(indented) < 4 * MAX_RESULT_CHARS else text


def _put_item(item: WireEvent) -> WireEvent:
    return {"type": "put", "item": item}
