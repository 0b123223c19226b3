"""The native dialect: the server parses tool calls, and text is scanned only for leaked ones."""

import re

from ferrule.dialects.arguments import parse_calls
from ferrule.dialects.markup import TRIGGER, is_bare_call_start
from ferrule.dialects.parsed_response import ParsedResponse
from ferrule.providers.backend import ModelRequest, RawResponse
from ferrule.tools import Toolset
lazy from ferrule.dialects.missed_calls import describe_missed_call
lazy from ferrule.dialects.scanner import Scanner, build_call_feedback
lazy from ferrule.dialects.stream_filter import StreamFilter

_ARGUMENT_SYNTAX = re.compile(r"[<\[{(=:：]")


class Dialect:
    """A way to offer tools and parse calls. It is stateless, so runs share one instance."""

    name = "native"

    def build_request(self, request: ModelRequest) -> ModelRequest:
        """Return `request` as the backend should send it."""
        return request

    def create_stream_filter(self, request: ModelRequest, tools: Toolset) -> StreamFilter:
        """Return a filter for the streamed text of the response to `request`."""
        return StreamFilter(
            lambda: self._create_scanner(request, tools),
            get_callable_tools(request, tools),
            eager=self._uses_text_format(request),
        )

    def parse_response(
        self, reply: RawResponse, request: ModelRequest, tools: Toolset
    ) -> ParsedResponse:
        """Parse `reply`. `request` is the request as it was before `build_request()`."""
        parsed = ParsedResponse(reply.content, reply.reasoning)
        scanner = None
        if self._needs_scan(reply, request, tools):
            scanner = self._create_scanner(request, tools)
            scanner.parse_response(reply, parsed)
        if reply.calls:
            parsed.calls = parse_calls(reply.calls, tools, reply.finish == "length", parsed.notes)
            if request.tool_choice == "none":
                for call in parsed.calls:
                    call.args, call.problem = {}, "No tool may be called now. Answer in words."
        elif reply.rejected and not parsed.calls:
            parsed.content = ""
            parsed.feedback = (
                f"The server refused your tool call: {reply.rejected}\nCorrect it and call again."
            )
        if not parsed.feedback and get_callable_tools(request, tools):
            if reply.announced_call and not (reply.used_hosted_tool or parsed.calls):
                problem = "the reply ended as a tool call, but no call arrived"
            elif (scanner and scanner.spans) or _may_contain_call(parsed.content, tools):
                problem = describe_missed_call(reply, parsed, scanner, request, tools)
            else:
                return parsed
            if problem and parsed.calls:
                parsed.feedback = build_call_feedback(problem)
            elif problem:
                scanner = scanner or self._create_scanner(request, tools)
                parsed.feedback = scanner.build_feedback(problem)
        return parsed

    def _needs_scan(self, response: RawResponse, request: ModelRequest, tools: Toolset) -> bool:
        text = response.content
        if not text or text.isspace():
            return bool(response.reasoning) and not response.calls
        return bool(
            self._uses_text_format(request)
            or TRIGGER.search(text)
            or is_bare_call_start(text, 0, tools, is_final=True)
        )

    def _uses_text_format(self, request: ModelRequest) -> bool:
        """Whether the prompt for `request` prescribes a response format."""
        return False

    def _create_scanner(self, request: ModelRequest, tools: Toolset) -> Scanner:
        return Scanner(get_callable_tools(request, tools), request)


def get_callable_tools(request: ModelRequest, tools: Toolset) -> Toolset | None:
    """Return `tools`, or None if nothing in the response text can be a call."""
    return tools if tools.tools and request.tool_choice != "none" else None


def _may_contain_call(text: str, tools: Toolset) -> bool:
    return bool(_ARGUMENT_SYNTAX.search(text)) and any(
        tool.name in text or tool.wire_name in text for tool in tools.tools
    )


NATIVE = Dialect()
