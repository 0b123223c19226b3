"""The ways in which servers deviate from their protocol, and the errors that reveal them.

A quirk comes from the provider table, from the model name, or from a rejected request. A detected
quirk never removes a parameter that the user set.
"""

from typing import Literal

Quirk = Literal[
    # Messages
    "string_content",  # A message with only calls has "" as its content, not null.
    "nonempty_content",
    "short_ids",  # A call id is nine letters or digits.
    "bounded_ids",  # A call id has at most 40 characters.
    "needs_reasoning",  # Every assistant message has reasoning_content.
    "nonempty_reasoning",
    "no_reasoning",  # Reasoning is not sent back.
    "needs_signature",  # An unsigned call gets Gemini's placeholder signature.
    "no_signature",
    "drop_unbound",  # Anthropic is asked to drop thinking whose context has changed.
    "single_system",  # There is one system message, at the start.
    "no_system",
    "no_user_after_tool",
    # Files
    "audio_as_url",
    "file_urls",  # `file_data` may be an HTTP URL.
    "pdf_as_document_url",
    "pdf_as_image_url",
    # Schemas
    "inline_refs",
    "gemini_schemas",  # Only the keywords that Gemini accepts are sent.
    "no_root_union",
    "no_schema_constraints",  # Patterns, formats and bounds move into descriptions.
    "no_added_items",  # `items` would override `prefixItems`.
    "explicit_properties",  # Every object has `properties`.
    "ascii_property_keys",
    "no_strict",
    # Tools
    "no_search_name",  # No tool is named `search`.
    "no_named_choice",
    "no_forced_choice",
    "no_none_choice",
    "explicit_parallel",  # Parallel calls are disabled by default.
    # Options
    "max_completion_tokens",  # The name of the output limit.
    "max_tokens",  # Overrides max_completion_tokens.
    "small_output",  # The default output limit is too high for this model.
    "random_seed",  # The name of the seed.
    "fixed_sampling",  # temperature and top_p are constants. Only the provider table sets this.
    "no_parallel_tool_calls",
    "no_stream_options",
    "no_stop",
    "no_json_mode",
    "no_json_schema",
    "no_store",
    "no_cache_control",
    # Protocol
    "stream_only",
    "no_stream",
    "no_incremental_output",
    "responses",  # Tools require the Responses protocol.
    "native_url",  # The base URL has the path of DashScope's native protocol.
    "chat_at_native_url",  # Overrides native_url.
    "multimodal",  # DashScope serves this model on its multimodal path.
    "quota_is_throttling",  # A 429 that mentions a quota is temporary.
]

QUIRKS_BY_MODEL_NAME: dict[str, tuple[Quirk, ...]] = {
    "claude": ("ascii_property_keys", "no_root_union"),
    "deepseek": ("needs_reasoning",),
    "kimi": ("needs_reasoning", "nonempty_reasoning", "inline_refs"),
    "moonshot": ("inline_refs",),
    "gemini": ("needs_signature", "gemini_schemas", "ascii_property_keys", "no_root_union"),
    "gpt-": ("bounded_ids", "no_root_union"),
    "stral": ("short_ids", "no_user_after_tool"),  # Mistral, Codestral, Devstral and others.
    "xtral": ("short_ids", "no_user_after_tool"),
    "qwen": ("inline_refs",),
    "qwq": ("inline_refs",),
    "glm": ("inline_refs",),
    "minimax": ("inline_refs",),
}
"""The quirks of every model whose name contains the key, at any base URL."""

_REJECTION = (
    r"(unsupported|(not|n't) (be )?(support|permit|allow|accept|compatible|available)|unrecognized"
    r"|unknown|unexpected|unavailable|deprecated|forbidden|extra (input|field)|only|不支持"
    r"|not be (sent|present|included|set)|remove)"
)
_REASONING = r"reasoning_(content|details)|\breasoning\b"
_TOOL_CHOICE = r"tool[ _]choice|forces? tool use"
_RESPONSE_FORMAT = r"response_format|text\.format|output_config\.format"
_TOO_COMPLEX = (
    r"(schema|grammar).{0,40}too (complex|large)|too many.{0,40}(strict|optional|union)"
    r"|grammar compilation"
)
_NO_RANGE_ERROR = (
    r"(?s)^(?!.*(too (large|high|big|small)|range|at (most|least)|up to|between|exceed|[<>]=? ?\d"
    r"|(less|greater|more) than|范围|超[过出])).*?"
)
"""A server that ignores the output limit under its other name would apply no limit at all."""


def _build_rejection_pattern(field: str) -> str:
    return rf"{_REJECTION}.{{0,80}}({field})|({field}).{{0,80}}{_REJECTION}"


QUIRK_DETECTION_RULES: tuple[tuple[str, Quirk, str], ...] = (
    (r"in /?v1/chat/completions|(use|only).{0,30}(v1/responses|responses api)", "responses",
     "switched to the Responses protocol"),
    (r"^http 40[45] (?!.*model)", "chat_at_native_url", "switched to Chat Completions"),
    (r"url error, please check url", "multimodal", "switched to the multimodal path"),
    (r"bound to a different conversation", "drop_unbound",
     "let the server drop reasoning that is bound to an earlier context"),
    (r"bound to a different|block_binding|invalid.{0,4}signature|thinking.{0,40}cannot be modified"
     r"|encrypted.content|required.{0,20}(following|reasoning).{0,4}item|items are not persisted",
     "no_reasoning", "omitted signed reasoning"),
    (r"for non-stream|only supports? stream|stream.{0,20}must be (set to )?true"
     r"|not support (http|synchronous|non.?stream\w*) (call|output|mode|request)|[仅只]支持流式",
     "stream_only", "switched to streaming"),
    (r"stream_options|include_usage", "no_stream_options", "omitted stream_options"),
    (r"incremental_output", "no_incremental_output", "omitted incremental_output"),
    (r"parallel[_ ]tool", "no_parallel_tool_calls", "omitted parallel_tool_calls"),
    (_TOOL_CHOICE, "no_named_choice", "sent only the chosen tool instead of naming it"),
    (_TOOL_CHOICE, "no_forced_choice", "omitted tool_choice"),
    (_TOOL_CHOICE, "no_none_choice", 'omitted the tools instead of sending tool_choice="none"'),
    (_build_rejection_pattern("extra_content|reasoning_opaque"), "no_signature",
     "omitted thought signatures"),
    (r"thought.?signature", "needs_signature", "added a placeholder thought signature"),
    (_build_rejection_pattern(_REASONING), "no_reasoning", "omitted earlier reasoning"),
    (r"reasoning_content", "needs_reasoning", "sent reasoning_content in every assistant message"),
    (r"reasoning_content.{0,30}(missing|empty)", "nonempty_reasoning",
     "sent a space as empty reasoning_content"),
    (f"{_NO_RANGE_ERROR}({_build_rejection_pattern('max_tokens')})", "max_completion_tokens",
     "renamed max_tokens"),
    (f"{_NO_RANGE_ERROR}({_build_rejection_pattern('max_completion_tokens')})", "max_tokens",
     "renamed max_completion_tokens"),
    (r"max_tokens", "small_output", "lowered the default max_tokens"),
    (r"extra_forbidden body seed\b", "random_seed", "renamed seed to random_seed"),
    (_build_rejection_pattern(rf"{_RESPONSE_FORMAT}|json_schema")
     + rf"|({_RESPONSE_FORMAT}).{{0,40}}(must|should) be|not support.{{0,40}}output format",
     "no_json_schema", "omitted the response schema"),
    (rf"{_RESPONSE_FORMAT}|json.(mode|object)", "no_json_mode", "omitted JSON mode"),
    (_build_rejection_pattern(r"\bstop(_sequences)?\b"), "no_stop",
     "omitted the dialect's stop sequence"),
    (_build_rejection_pattern(r"\bstore\b"), "no_store", "omitted store"),
    (r"cache_control", "no_cache_control", "disabled prompt caching"),
    (_build_rejection_pattern(r"\bstrict\b") + f"|{_TOO_COMPLEX}", "no_strict",
     "sent non-strict schemas"),
    (_build_rejection_pattern(r"\bstream(ing)?\b"), "no_stream", "disabled streaming"),
    (r"\$ref|\$defs|flavored json schema", "inline_refs", "inlined the references in schemas"),
    (r"(property|parameter) (key|name)s?.{0,60}(pattern|match|invalid|must)"
     r"|invalid (property|parameter) (key|name)", "ascii_property_keys",
     "replaced property keys with ASCII aliases"),
    (r"(one|any|all)of.{0,80}top.level", "no_root_union", "merged the union at a schema's root"),
    (r"missing.{0,4}properties|properties.{0,4} is (a )?required", "explicit_properties",
     "added `properties` to every object schema"),
    (r"unknown name.{0,200}parameters", "gemini_schemas", "simplified the schemas"),
    (r"name.{0,40}\bsearch\b", "no_search_name", "renamed the tool `search`"),
    (r"'?user'? after (role )?'?tool", "no_user_after_tool",
     "added an assistant message after tool results"),
    (r"system.{0,40}(beginning|first|start)|(one|single|multiple) system", "single_system",
     "merged the system messages"),
    (_build_rejection_pattern(r"\bsystem\b|developer instruction")
     + r"|instruction is not enabled|must alternate",
     "no_system", "moved the instructions into the first user message"),
    (r"(call|tool)[^ ]{0,12}[ _.]ids?\b.{0,120}(length|char|pattern|match|nine|\b9\b|long|letter"
     r"|alphanum|format)|invalid tool.call.id|\b3280\b", "short_ids", "shortened the call ids"),
    (r"schema|grammar|regex|\bpattern\b", "no_schema_constraints",
     "moved schema constraints into descriptions"),
    (r"invalid schema for function", "no_strict", "sent non-strict schemas"),
    (r"(\bcontent\b|内容).{0,60}(empty|blank|at least 1|为空)|empty.{0,20}content",
     "nonempty_content", "replaced empty content with a placeholder"),
    (r"\bcontent\b|\bnull\b|nonetype|内容", "string_content", 'sent "" instead of null content'),
)  # fmt: skip
"""A pattern for the error text, the quirk to enable, and a note for the trace.

The first rule that matches and that changes the request applies, so the order matters.
"""
