"""Present the client tools of the Responses protocol to any upstream as plain functions."""

from msgspec import Struct

from ferrule.errors import UsageError
from ferrule.gateway.client_request import Fields, convert_value, remove_nulls
from ferrule.providers.json_codec import encode_json

_TOOL_SEARCH = "tool_search"


class DeclaredTool(Struct):
    """How the client declared a tool that is not a plain function."""

    type: str
    name: str
    namespace: str = ""


def flatten_tools(definitions: list[Fields]) -> tuple[list[Fields], dict[str, DeclaredTool]]:
    """Return function and hosted tool definitions, and each converted tool by its function name."""
    flattened, declared_tools = [], {}
    for entry in definitions:
        namespace, members = {}, [entry]
        if entry.get("type") == "namespace":
            namespace = entry
            members = convert_value(entry.get("tools"), list[Fields], "tools.tools")
        for member in members:
            definition = _convert_to_function(member)
            if definition is not member or namespace:
                name = convert_value(definition.get("name"), str, "tools.name")
                namespace_name = convert_value(namespace.get("name", ""), str, "tools.name")
                function_name = _qualify_name(name, namespace_name)
                description = _join_paragraphs(
                    namespace.get("description"), definition.get("description")
                )
                definition = definition | {"name": function_name, "description": description}
                # The upstream has no search tool that would load a deferred function.
                definition.pop("defer_loading", None)
                tool_type = str(member.get("type"))
                declared_tools[function_name] = DeclaredTool(tool_type, name, namespace_name)
            flattened.append(definition)
    return flattened, declared_tools


def convert_tool_choice(choice: Fields) -> Fields:
    """Return a `tool_choice`, or an entry of its allowed tools, that names only functions."""
    if isinstance(tools := choice.get("tools"), list):
        entries = convert_value(tools, list[Fields], "tool_choice.tools")
        return choice | {"tools": [convert_tool_choice(entry) for entry in entries]}
    if choice.get("type") in ("custom", "function") and "name" in choice:
        return {"type": "function", "name": _qualify_name(choice["name"], choice.get("namespace"))}
    return choice


def convert_call_item(item: Fields) -> Fields:
    """Return an earlier call to a client tool as a `function_call`, and any other item as it is."""
    match item:
        case {"type": "custom_tool_call"}:
            name, arguments = item["name"], encode_json({"input": item["input"]}).decode()
        case {"type": "tool_search_call", "execution": "client"}:
            name, arguments = _TOOL_SEARCH, item["arguments"]
        case {"type": "function_call", "namespace": str()}:
            name, arguments = item["name"], item["arguments"]
        case _:
            return item
    return {
        "type": "function_call",
        "id": item.get("id") if item["type"] == "function_call" else None,
        "call_id": item["call_id"],
        "name": _qualify_name(name, item.get("namespace")),
        "arguments": arguments,
    }


def restore_call_item(item: Fields, args: Fields, tool: DeclaredTool) -> Fields:
    """Return the `function_call` `item` as a call to the tool that the client declared."""
    item = item | {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.type == "custom":
        del item["arguments"]
        return item | {"type": "custom_tool_call", "input": args["input"]}
    if tool.type == _TOOL_SEARCH:
        del item["name"]
        return item | {"type": "tool_search_call", "execution": "client", "arguments": args}
    return item


def _convert_to_function(definition: Fields) -> Fields:
    match definition:
        case {"type": "custom"}:
            fields = remove_nulls(definition)
            schema = _build_input_schema(fields.pop("format", {"type": "text"}))
            note = "Pass the tool's whole free-form text as the string argument `input`."
            description = _join_paragraphs(fields.get("description"), note)
            return fields | {"type": "function", "description": description, "parameters": schema}
        case {"type": "tool_search", "execution": "client"}:
            fields = {key: definition.get(key) for key in ("description", "parameters")}
            return fields | {"type": "function", "name": _TOOL_SEARCH}
    return definition


def _build_input_schema(format: object) -> Fields:
    match format:
        case {"type": "text"}:
            constraint = {}
        case {"syntax": "regex", "definition": str(pattern)}:
            constraint = {"pattern": f"^(?:{pattern})$"}
        case {"syntax": "lark", "definition": str(grammar)}:
            constraint = {"description": f"Text that matches this Lark grammar:\n{grammar}"}
        case _:
            raise UsageError("A custom tool's `format` must be text, or a lark or regex grammar.")
    properties = {"input": {"type": "string", **constraint}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def _qualify_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def _join_paragraphs(*texts: object) -> str:
    return "\n\n".join(str(text) for text in texts if text)
