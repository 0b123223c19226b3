"""Ask an MCP client's user to approve a call."""

import json
from contextlib import suppress
from secrets import token_hex
from typing import Any

from mcp import MCPError, types

from ferrule.errors import ToolError

_MAX_PENDING_PROMPTS = 1000
_FORM_SCHEMA = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run this call"}},
    "required": ["approve"],
}


class ElicitationApprover:
    def __init__(self) -> None:
        self._pending_prompts: dict[str, str] = {}  # by single-use request state

    async def request_approval(
        self, request_context: Any, params: types.CallToolRequestParams, tool_name: str
    ) -> types.InputRequiredResult | None:
        """Return None if approved, or an input request that the client answers by calling again.

        Raises `ToolError` if the call is not approved.
        """
        session, prompt = request_context.session, _format_prompt(tool_name, params.arguments or {})
        refusal = f"{params.name} was not run: it needs the user's approval"
        form = types.ElicitationCapability(form=types.FormElicitationCapability())
        if not session.check_client_capability(types.ClientCapabilities(elicitation=form)):
            raise ToolError(f"{refusal}, and this client cannot ask for one (by elicitation).")
        response: Any = None
        if session.can_send_request:
            with suppress(MCPError):
                response = await session.elicit_form(
                    prompt, _FORM_SCHEMA, request_context.request_id
                )
        elif params.request_state is None:
            return self._create_input_request(prompt)
        elif self._pending_prompts.pop(params.request_state, None) == prompt:
            response = (params.input_responses or {}).get("approval")
        is_accepted = isinstance(response, types.ElicitResult) and response.action == "accept"
        if not (is_accepted and (response.content or {}).get("approve") is True):
            raise ToolError(f"{refusal}, which was not given.")
        return None

    def _create_input_request(self, prompt: str) -> types.InputRequiredResult:
        if len(self._pending_prompts) >= _MAX_PENDING_PROMPTS:
            del self._pending_prompts[next(iter(self._pending_prompts))]
        self._pending_prompts[request_state := token_hex(16)] = prompt
        params = types.ElicitRequestFormParams(message=prompt, requested_schema=_FORM_SCHEMA)
        return types.InputRequiredResult(
            input_requests={"approval": types.ElicitRequest(params=params)},
            request_state=request_state,
        )


def _format_prompt(tool_name: str, arguments: dict[str, Any]) -> str:
    """Escape non-printable characters, which could hide part of the arguments from the user."""
    text = json.dumps(arguments, ensure_ascii=False, sort_keys=True)
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return f"Run {tool_name} with {escaped}?"
