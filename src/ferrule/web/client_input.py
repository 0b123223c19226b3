"""The part of a client's request that the server uses, in a form that all protocols share.

A client's history is never sent to the model. It is read only for the newest user messages, and
for answers to calls that the journal lists as pending.
"""

from binascii import a2b_base64
from collections.abc import Sequence
from decimal import Decimal
from math import isfinite
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec
from msgspec import UNSET, Struct
from starlette.exceptions import HTTPException

from ferrule.media import File, Image
from ferrule.messages import Message
from ferrule.providers.json_codec import parse_decimal
from ferrule.server.body import parse_json_object

MAX_NEW_MESSAGES = 16

type DecisionSource = Literal["request", "approval_part", "tool_output"]
"""The last two are in the history, so they may be old or forged, and may answer no call."""


class UserMessage(Struct):
    id: str
    """The client's id, which makes a repeated request idempotent. It may be empty."""
    message: Message


class Decision(Struct):
    """A client's answer to the pending call with the public id `id`."""

    id: str
    action: Literal["approve", "deny", "result", "invalid"]
    value: Any = None
    """The edited arguments or None, the reason for a denial, the result, or the parse error."""
    source: DecisionSource = "request"


class ClientInput(Struct):
    thread_id: str
    messages: Sequence[UserMessage] = ()
    """The user messages at the end of the client's history."""
    decisions: Sequence[Decision] = ()
    """The answers that this request was sent to deliver."""
    tools: Sequence[dict[str, Any]] = ()
    """The definitions of tools that the client executes."""
    resumed_run_id: str = ""
    """A stopped run to continue without a decision."""
    regenerates: bool = False
    earlier_decisions: Sequence[Decision] = ()
    """The answers in the rest of the history. They count only while their calls are pending."""


class _DecisionPayload(Struct, rename="camel", forbid_unknown_fields=True):
    approved: bool | None = None
    edited_args: dict[str, Any] | str | None = None
    """JavaScript would round a long number, so this may be JSON text."""
    reason: str | None = None
    result: Any = UNSET


def _parse_number(text: str) -> float | Decimal:
    """Return a float if it has the same digits as `text`, in any notation."""
    number = float(text)
    if repr(number) == text:
        return number
    if not isfinite(number):
        raise ValueError("a number is out of range")
    exact = parse_decimal(text)
    return number if Decimal(repr(number)).as_tuple() == exact.as_tuple() else exact


decode_exact_json = msgspec.json.Decoder(float_hook=_parse_number).decode


def parse_embedded_object(text: str, description: str) -> dict[str, Any]:
    """Return the JSON object in a string field, or raise `HTTPException` with status 400."""
    try:
        return parse_json_object(text.encode(), decode_exact_json)
    except HTTPException:
        raise HTTPException(400, f"{description} must be a JSON object.") from None


def format_public_id(run_id: str, local_id: str) -> str:
    """Qualify the id of a call or message, since a model may reuse an id in a later run."""
    return f"{quote(run_id, safe='')}:{local_id}"


def parse_public_id(public_id: str) -> tuple[str, str]:
    run_id, _, local_id = public_id.partition(":")
    return unquote(run_id), local_id


def convert_value[T](value: Any, schema: type[T], description: str) -> T:
    """Return `value` as `schema`, or raise `HTTPException` with status 400."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"Invalid {description}: {str(error)[:300]}") from None


def parse_decision(public_id: str, payload: Any) -> Decision:
    """Parse a boolean, `{approved, editedArgs?, reason?}` or `{result}`."""
    payload = {"approved": payload} if isinstance(payload, bool) else payload
    description = f"decision for {public_id[:100]!r}"
    parsed = convert_value(payload, _DecisionPayload, description)
    if (parsed.approved is None) == (parsed.result is UNSET):
        raise HTTPException(400, f'The {description} needs exactly one of "approved" and "result".')
    if parsed.approved is None and parsed.edited_args is not None:
        raise HTTPException(400, f'The {description} cannot have "editedArgs" and "result".')
    if parsed.approved is None:
        return Decision(public_id, "result", parsed.result)
    if parsed.approved:
        if isinstance(parsed.edited_args, str):
            parsed.edited_args = parse_embedded_object(parsed.edited_args, "The edited arguments")
        return Decision(public_id, "approve", parsed.edited_args)
    return Decision(public_id, "deny", parsed.reason or "")


def create_client_result(public_id: str, value: Any, error_text: str | None) -> Decision:
    """Return the outcome of a client-side tool, as found in the client's history."""
    if error_text is not None:
        value = f"Error in the client's tool: {error_text}"
    return Decision(public_id, "result", value, "tool_output")


def count_trailing_user_messages(roles: Sequence[str]) -> int:
    count = 0
    while count < len(roles) and roles[-count - 1] == "user":
        count += 1
    return count


def create_user_message(id: str, parts: Sequence[str | Image | File]) -> UserMessage:
    message = Message(
        "user",
        "\n".join(part for part in parts if isinstance(part, str)),
        images=tuple(part for part in parts if isinstance(part, Image)),
        files=tuple(part for part in parts if isinstance(part, File)),
    )
    return UserMessage(id, message)


def decode_attachment(base64_text: str, media_type: str, name: str = "") -> Image | File:
    try:
        data = a2b_base64(base64_text, strict_mode=True)
    except ValueError:
        raise HTTPException(400, "An attachment is not valid base64.") from None
    if media_type.startswith("image/"):
        return Image(data, media_type)
    return File(data, media_type or "application/octet-stream", name=name)


def decode_data_url(url: str, name: str = "") -> Image | File:
    header, separator, base64_text = url.partition(";base64,")
    if not (separator and header.startswith("data:")):
        # The model's server would fetch the URL from inside the operator's network.
        raise HTTPException(400, "An attachment must be inline base64 data, not a link.")
    return decode_attachment(base64_text, header.removeprefix("data:").partition(";")[0], name)
