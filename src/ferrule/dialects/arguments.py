"""Convert raw tool calls to `ToolCall`s, ready for validation.

Only syntax is repaired. An unfinished value is never completed.
"""

import json
import re
from collections.abc import Iterable
from typing import Any
lazy from decimal import Decimal

from msgspec import Raw

from ferrule.dialects.json_values import TRUNCATED, check_json_value, parse_exact_number
from ferrule.messages import ToolCall
from ferrule.providers.backend import RawToolCall
from ferrule.providers.tool_mapping import get_original_keys, rename_arguments, rename_keys
from ferrule.tools import AnyTool, Toolset
from ferrule.tools.schemas import DECIMAL, EXACT
from ferrule.tools.string_coercion import build_unique_dict
lazy from ferrule.dialects.json_parser import parse_objects
lazy from ferrule.dialects.markup.tag_parser import find_swallowed_key
lazy from ferrule.dialects.type_inference import SchemaCursor

NAME_KEYS = ("name", "tool", "tool_name", "function", "recipient_name", "action")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "tool_input", "action_input")
METADATA_KEYS = ("id", "type", "index", "call_id", "tool_call_id")

_WRAPPER_KEYS = frozenset((*ARGUMENT_KEYS, "properties", "kwargs", ""))
_PARALLEL_NAMES = ("multi_tool_use.parallel", "multi_tool_use_parallel", "parallel")
_MAX_FIXED_POINT_EXPONENT = 100

_decode_json = json.JSONDecoder(object_pairs_hook=build_unique_dict).decode
_decode_exact_json = json.JSONDecoder(
    object_pairs_hook=build_unique_dict, parse_float=parse_exact_number
).decode


def parse_streamed_call(call: RawToolCall, tools: Toolset) -> ToolCall | None:
    """Return the call if its arguments need no repair, so that it can start early."""
    tool = tools.find(call.name)
    args = _decode_object(call.arguments, tool)
    if args is None:
        return None
    if tool is None:
        if call.name in _PARALLEL_NAMES:
            return None
    elif _unwrap_arguments(args, tool) is not None or _describe_overrun(args, tool):
        return None
    return ToolCall(tool.name if tool else call.name, args, call.id, extra=call.extra)


def parse_calls(
    raw_calls: list[RawToolCall], tools: Toolset, is_truncated: bool, notes: list[str]
) -> list[ToolCall]:
    """Parse a response's calls. `is_truncated` means that the token limit ended the response."""
    calls: list[ToolCall] = []
    seen: set[str] = set()
    has_duplicate_ids = len({raw.id for raw in raw_calls}) < len(raw_calls)
    for raw in raw_calls:
        parsed_calls = parse_call(raw, tools, notes, is_truncated and raw is raw_calls[-1])
        if has_duplicate_ids and raw.id:
            # Unlike `==`, JSON text distinguishes 1 from true.
            fields = [(raw.id, call.name, call.args, call.problem) for call in parsed_calls]
            if (key := json.dumps(fields, sort_keys=True, default=repr)) in seen:
                notes.append(f"dropped a second copy of the call to {parsed_calls[0].name}")
                continue
            seen.add(key)
        for call in parsed_calls:
            call.id = raw.id
        parsed_calls[0].extra = raw.extra
        calls += parsed_calls
    return calls


def parse_call(
    raw: RawToolCall, tools: Toolset, notes: list[str], is_truncated: bool = False
) -> list[ToolCall]:
    """Parse one raw call into one or more calls, and append each repair to `notes`."""
    name, arguments = raw.name, raw.arguments
    tool = tools.find(name)
    if tool is None:
        tool, arguments = _recover_tool_name(raw, tools)
    if tool and name not in (tool.name, tool.wire_name):
        notes.append(f"read the tool name {name[:80]!r} as {tool.name}")
    name = tool.name if tool else name
    # A server that sends an object may have completed it after the truncation.
    if is_truncated and not (isinstance(arguments, str) and arguments.strip()):
        return [_create_rejected_call(name, TRUNCATED)]
    if isinstance(arguments, Raw):
        arguments = str(arguments, errors="surrogateescape")
    # The backend restores aliased keys only in native calls whose keys are in double quotes.
    if original_keys := get_original_keys(tool) if tool else {}:
        arguments = rename_arguments(arguments, original_keys)

    problem = ""
    is_parallel = tool is None and name in _PARALLEL_NAMES
    if not is_parallel and (args := _decode_object(arguments, tool)) is not None:
        objects = [args]
    else:
        objects, problem = parse_objects(arguments, name)
        if is_parallel and not problem and (inner := _unpack_parallel_calls(objects, tools)):
            notes.append(f"unpacked {name}")
            return inner
        objects = [resolve_numbers(rename_keys(args, original_keys), tool) for args in objects]
        if objects and (arguments or tool is None or tool.args):
            split = f", which held {len(objects)} calls" if len(objects) > 1 else ""
            notes.append(f"repaired the arguments of {name}{split}")
    if is_truncated and objects == [{}] and tool and tool.args:
        return [_create_rejected_call(name, TRUNCATED)]

    calls = []
    for args in objects:
        if tool and (unwrapped := _unwrap_arguments(args, tool)) is not None:
            notes.append(f"unwrapped the arguments of {name}")
            args = unwrapped
        overrun = tool and _describe_overrun(args, tool)
        calls.append(_create_rejected_call(name, overrun) if overrun else ToolCall(name, args))
    return [*calls, _create_rejected_call(name, problem)] if problem else calls


def convert_to_call(value: Any) -> RawToolCall | None:
    """Return the call that an object such as `{"name": ..., "arguments": ...}` represents."""
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("function"), dict):
        return convert_to_call(value["function"])
    name_key = next((key for key in NAME_KEYS if isinstance(value.get(key), str)), None)
    if name_key is None:
        return None
    rest = {key: item for key, item in value.items() if key != name_key}
    arguments_key = next((key for key in ARGUMENT_KEYS if key in rest), None)
    if arguments_key is None:
        rest.pop("tool_call_id", None)
        flat = {key: item for key, item in rest.items() if (key, item) != ("type", "function")}
        return RawToolCall(value[name_key], flat)
    # Any other key may be a misplaced argument, which must not be dropped.
    if rest.keys() - {arguments_key, *METADATA_KEYS}:
        return None
    return RawToolCall(value[name_key], rest[arguments_key])


def resolve_numbers(value: Any, tool: AnyTool | None) -> Any:
    """Return the arguments `value` as plain JSON data.

    Each `Decimal` becomes a string of its digits where `tool.decimal_schema` needs them, and a
    float elsewhere. A string survives the journal, the history and any other JSON round trip.
    """
    if tool and tool.takes_exact_numbers:
        return value
    if tool is None or tool.decimal_schema is None:
        return _replace_decimals(value, None)
    root = tool.decimal_schema
    schema = SchemaCursor([root], root)
    if isinstance(value, dict) and (key := _find_wrapper_key(value, tool)) is not None:
        return _replace_decimals(value, None) | {key: _replace_decimals(value[key], schema)}
    return _replace_decimals(value, schema)


def resolve_edited_numbers(
    args: dict[str, Any], tool_name: str, toolsets: Iterable[Toolset]
) -> dict[str, Any]:
    """Apply `resolve_numbers` to a person's edit of a call to a tool in one of `toolsets`."""
    tools = (tool for each in toolsets if (tool := each.find(tool_name)) and tool.decimal_schema)
    # An agent and its sub-agents may have different tools with one name.
    tool = max(tools, key=lambda tool: len(args.keys() & tool.args.keys()), default=None)
    resolved: dict[str, Any] = resolve_numbers(args, tool)
    return resolved


def _replace_decimals(value: Any, schema: SchemaCursor | None) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {
            key: _replace_decimals(item, schema and schema.get_property(key))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            _replace_decimals(item, schema and schema.get_item(index))
            for index, item in enumerate(value)
        ]
    number = float(value)
    needs_digits = schema and (
        schema.has_keyword(DECIMAL)
        or (schema.has_keyword(EXACT) and Decimal(repr(number)) != value)
    )
    return _format_decimal(value) if needs_digits else number


def _format_decimal(number: Decimal) -> str:
    """Return text that `Decimal` parses back to the same digits: 0.00000010, not 1.0E-7."""
    exponent = int(number.as_tuple().exponent)
    return f"{number:f}" if -_MAX_FIXED_POINT_EXPONENT < exponent <= 0 else str(number)


def _decode_object(arguments: Any, tool: AnyTool | None) -> dict[str, Any] | None:
    """Return `arguments` as plain JSON data if it is one valid object, and otherwise None."""
    try:
        if isinstance(arguments, Raw):
            arguments = str(arguments, "utf-8")
        is_text = isinstance(arguments, str)
        is_plain = is_text and not (tool and (tool.decimal_schema or tool.takes_exact_numbers))
        if is_text:
            arguments = (_decode_json if is_plain else _decode_exact_json)(arguments)
        check_json_value(arguments)
    except ValueError, RecursionError:
        return None
    if not isinstance(arguments, dict):
        return None
    return arguments if is_plain else resolve_numbers(arguments, tool)


def _describe_overrun(args: dict[str, Any], tool: AnyTool) -> str:
    """Return the problem if a string in `args` includes the markup of an omitted parameter."""
    for key, value in args.items():
        if type(value) is str and "<" in value:
            missing_keys = tool.args.keys() - args.keys()
            if missing_keys and (swallowed := find_swallowed_key(key, value, missing_keys)):
                return f"the value of {key!r:.100} includes the tag of the parameter {swallowed!r}"
    return ""


def _create_rejected_call(name: str, reason: str) -> ToolCall:
    problem = (
        f"{name} was not run: {reason}. Call it again, with one complete JSON object as input."
    )
    return ToolCall(name, {}, problem=problem)


def _unpack_parallel_calls(objects: list[dict[str, Any]], tools: Toolset) -> list[ToolCall]:
    """Return the calls under `tool_uses`, or an empty list if any of them is malformed."""
    calls = []
    for args in objects:
        uses = args.get("tool_uses")
        for raw in map(convert_to_call, uses if isinstance(uses, list) else [None]):
            if raw is None:
                return []
            calls += parse_call(raw, tools, [])
    return calls


def _recover_tool_name(raw: RawToolCall, tools: Toolset) -> tuple[AnyTool | None, Any]:
    """Find a name that is joined to markup or arguments, or that occurs only in the id."""
    match = re.match(r"(?s)(?:\s|<[^<>]{0,40}>)*([\w.-]+)(?::\d+)?\s*(.*)", raw.name or raw.id)
    if match and (tool := tools.find(match[1])):
        rest = match[2]
        if not rest or rest == "()" or rest.startswith(("<|", "</", "[ARGS]")):
            return tool, raw.arguments
        if rest[0] in "({" and raw.arguments in (None, "", "{}", {}, Raw(b"{}")):
            return tool, rest
    return None, raw.arguments


def _find_wrapper_key(args: dict[str, Any], tool: AnyTool) -> str | None:
    """Return the key, such as `arguments`, under which all of `args` may be nested."""
    if _WRAPPER_KEYS.isdisjoint(args) and tool.name not in args:
        return None
    keys = args.keys() & {*_WRAPPER_KEYS, tool.name}
    if len(keys) != 1 or len(args) != 1 + (args.get("name") == tool.name):
        return None
    schema = tool.parameters
    if schema.get("additionalProperties", "properties" not in schema) or args.keys() & tool.args:
        return None
    return keys.pop()


def _unwrap_arguments(args: dict[str, Any], tool: AnyTool) -> dict[str, Any] | None:
    if (key := _find_wrapper_key(args, tool)) is None:
        return None
    inner = _decode_object(args[key] or {}, tool)
    return inner if inner is not None and inner.keys() <= tool.args.keys() else None
