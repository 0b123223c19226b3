"""The tool-call markup of open-weight models, as data. Add a format here.

A call is any number of `WRAPPERS` openers, then a format's `header`, its body, and any number of
closers. `call_parser` has one parser for each kind of body. The text selects the format, not the
model's name. Every repetition in a pattern is bounded or possessive, so matching is linear.
"""

import re
from typing import Literal, NamedTuple


class TagSyntax(NamedTuple):
    """Patterns for a body that has one tag per argument, with raw text as each value."""

    argument: str
    """The start of an argument. It captures `key`, and `kind` if the markup declares types."""
    value_end: str
    call_end: str
    is_strict: bool = False
    """Whether `argument` is markup even inside a value, when `key` is not a parameter."""
    block: TagSyntax | None = None
    """The syntax of a value that starts with a newline. One newline is trimmed on each side."""
    is_xml: bool = False
    """Whether values use CDATA sections and character references."""


class CallFormat(NamedTuple):
    """One markup format."""

    header: str
    """The pattern up to the body. It captures `name`, unless the body contains the name."""
    body: Literal["json", "kimi", "gemma", "list", "keyed_list", "elements"] | TagSyntax
    markers: tuple[str, ...] = ()
    """Literal prefixes of `header`, for which the scanner searches and streams are buffered."""
    closer: str = ""
    """A pattern for closing tags that are not in `WRAPPERS`."""
    is_ambiguous: bool = False
    """Whether the marker also occurs in ordinary text, so that `name` must be an offered tool."""


M3_PREFIX = "]<]minimax[>["
HARMONY_MARKERS = ("<|start|>", "<|channel|>")
HARMONY_HEADER_PART = r"(?:[^<{\n]|<\|(?:start|channel|constrain)\|>)"
NAME = r"(?P<name>[\w.:/-]{1,128}+)"
TAG_SPACE = r"(?:\s|\\n)*+"
"""Whitespace between tags. GLM sometimes writes a newline as a backslash and `n`."""

_WRAPPER_ELEMENTS = (
    *("tool_call", "tool_calls", "toolcalls", "TOOLCALL", "function_call", "function_calls"),
    *("seed:tool_call", "minimax:tool_call", "ernie:tool_call", "atem:function_calls"),
    *("longcat_tool_call", "iquest_tool_call", "zyphra_tool_call", "dots_function_call"),
    *("ifm|tool_call", "ifm|tool_calls"),
)
WRAPPERS = {
    **{f"<{element}>": f"</{element}>" for element in _WRAPPER_ELEMENTS},
    **{  # DeepSeek and Step3
        f"<{bar}tool{space}calls{space}begin{bar}>": f"<{bar}tool{space}calls{space}end{bar}>"
        for bar in ("｜", "|", "｜｜", "||")
        for space in "▁_"
    },
    f"{M3_PREFIX}<tool_call>": f"{M3_PREFIX}</tool_call>",
    "[TOOL_CALLS]": "",  # Mistral
    "[TOOL_REQUEST]": "[END_TOOL_REQUEST]",  # LM Studio
    "<|python_tag|>": "",  # Llama 3
    "<|python_start|>": "<|python_end|>",  # Llama 4
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<start_function_call>": "<end_function_call>",  # FunctionGemma
    "<|tool_call|>": "<|/tool_call|>",  # Granite 3, Phi-4-mini
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM2
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi K2
    "<|open|>tools<|sep|>": "<|close|>tools<|sep|>",  # Kimi K3
    "<|START_ACTION|>": "<|END_ACTION|>",  # Cohere
    "<|action_start|>": "<|action_end|>",  # InternLM2
    "<|plugin|>": "",
    "<|function_call|>": "",  # GigaChat 3.1
    "function call<|role_sep|>": "",  # GigaChat 3
    "<|tool_calls|>": "<|calls|>",  # Solar Open
    "<ctrl3>": "<ctrl4>",  # Ergo
    "<|plamo:begin_tool_requests:plamo|>": "<|plamo:end_tool_requests:plamo|>",
}
"""Opening tags, each with its closing tag. Any format may follow any of them."""

_BAR = "[|｜]{1,2}"
_QUOTED_NAME = rf"""["']?{NAME}["']?"""
_KEY = r"""["']?(?P<key>[^<>"'\n]{1,128})["']?"""
_NAME_ATTRIBUTE = r" {0,8}name ?= ?"
_OTHER_ATTRIBUTES = r'(?: \w{1,20}="[^"<>]{0,80}"){0,4}+ ?'
_FENCE = r"(?:```\w{0,9}\s*+)?"
_DSML = f"{_BAR}(?:DSML|GCML){_BAR} ?"
_DSML_SECTION = rf"<{_DSML}(?! ?invoke)[^<>]{{0,40}}>\s*+"
_DSML_MARKERS = ("<｜DSML｜", "<|DSML|", "<｜｜DSML｜", "<||DSML|", "<｜GCML｜")
_DEEPSEEK_CALL = rf"<{_BAR}tool[▁_]call[▁_]begin{_BAR}>\s*+"
_DEEPSEEK_SEPARATOR = rf"<{_BAR}tool[▁_]sep{_BAR}>"
_DEEPSEEK_MARKERS = ("<｜tool▁call", "<|tool▁call", "<｜tool_call", "<|tool_call")
_HARMONY = rf"{HARMONY_HEADER_PART}{{0,100}}"
_HARMONY_HEADER = rf"{_HARMONY}?to=(?:functions\.)?{NAME}{_HARMONY}+"
_HUNYUAN_SUFFIX = r"(?::[\w-]{1,40})?"
_PLAMO_ARGUMENTS = r"(?:<\|plamo:constrain\|>json)?(?:<\|plamo:msg\|>)?"
_QWEN_END = "</function>|</tool_call>"
_QWEN_ARGUMENT = rf"<parameter={_KEY}>"


def _create_invoke_format(
    prefix: str, markers: tuple[str, ...], preamble: str = "", closer: str = ""
) -> CallFormat:
    """Return the format `<PREFIXinvoke name="f"><PREFIXparameter name="key">value...`."""
    kind = r'(?: string="(?P<kind>\w+)")?'
    syntax = TagSyntax(
        rf"<{prefix}parameter{_NAME_ATTRIBUTE}{_KEY}{kind}{_OTHER_ATTRIBUTES}>",
        rf"</{prefix}parameter>",
        rf"</{prefix}invoke>",
    )
    header = rf"{preamble}<{prefix}invoke{_NAME_ATTRIBUTE}{_QUOTED_NAME}{_OTHER_ATTRIBUTES}/?>"
    return CallFormat(header, syntax, markers, "|".join(filter(None, (syntax.call_end, closer))))


def _create_key_value_syntax(stem: str, call_element: str, suffix: str = "") -> TagSyntax:
    """Return the syntax `<STEMkey>key</STEMkey><STEMvalue>value</STEMvalue>`."""
    declared_type = rf"<{stem}type>(?:(?P<kind>string)|[^<]{{0,80}})</{stem}type>{TAG_SPACE}"
    return TagSyntax(
        rf"<{stem}key{suffix}>(?P<key>[^<>]{{1,128}})</{stem}key{suffix}>{TAG_SPACE}"
        rf"(?:{declared_type})?<{stem}value{suffix}>",
        rf"</{stem}value{suffix}>",
        rf"</{call_element}{suffix}>",
        is_strict=True,
    )


def _create_key_value_format(stem: str, call_element: str) -> CallFormat:
    header = rf"{NAME}{TAG_SPACE}(?=<{stem}key>|</{call_element}>)"
    return CallFormat(header, _create_key_value_syntax(stem, call_element))


def _build_plamo_tag(name: str) -> str:
    return re.escape(f"<|plamo:{name}:plamo|>") + r"\s*+"


QWEN_SYNTAX = TagSyntax(
    _QWEN_ARGUMENT,
    r"(?:\r?\n)?</parameter>",
    _QWEN_END,
    block=TagSyntax(
        rf"\n{_QWEN_ARGUMENT}",
        rf"\n</parameter>(?=\s*+(?:<parameter=|{_QWEN_END}|\Z))",
        rf"\n(?:{_QWEN_END})",
        is_strict=True,
    ),
)
SEED_SYNTAX = TagSyntax(_QWEN_ARGUMENT, "</parameter>", "</function>")
"""Replaces `QWEN_SYNTAX` inside `<seed:tool_call>`, where newlines around a value are data."""

_BEAM_ARGUMENT = rf"<rfl:parameter name={_KEY}>"
_BEAM_END = r"<\|(?:call|end)\|>"
_BEAM = CallFormat(
    rf"{_HARMONY_HEADER}(?<=xml)<\|message\|>",
    TagSyntax(
        _BEAM_ARGUMENT,
        "</rfl:parameter>",
        _BEAM_END,
        block=TagSyntax(rf"\n{_BEAM_ARGUMENT}", r"\n</rfl:parameter>", rf"\n{_BEAM_END}", True),
    ),
    HARMONY_MARKERS,
)
_HARMONY_JSON = CallFormat(rf"{_HARMONY_HEADER}(?:<\|message\|>|(?=\{{))", "json", HARMONY_MARKERS)
_INKLING = CallFormat(
    r"[\w.-]{0,128}+<\|content_invoke_tool_json\|>\s*+",
    "list",
    ("<|content_invoke_tool_json|>",),
    r"<\|end_message\|>",
)
_FUNCTIONARY = CallFormat(rf"(?:>>>)?{NAME}\n(?=\{{)", "json", (">>>",), is_ambiguous=True)

MARKED_FORMATS = frozendict(
    {
        "llama_function": CallFormat(
            rf"<function={_QUOTED_NAME}[>=,(\s]*+(?=\{{)", "json", ("<function=",)
        ),
        "qwen_xml": CallFormat(
            rf"<function={_QUOTED_NAME}(?:>|\n)", QWEN_SYNTAX, ("<function=",), "</function>"
        ),
        "minicpm5": CallFormat(
            rf"<function{_NAME_ATTRIBUTE}{_QUOTED_NAME}{_OTHER_ATTRIBUTES}>(?:\s*+<arguments>)?",
            TagSyntax(
                rf"<param{_NAME_ATTRIBUTE}{_KEY}{_OTHER_ATTRIBUTES}>",
                "</param>",
                r"(?:</arguments>\s*+)?</function>",
                is_strict=True,
                is_xml=True,
            ),
            ("<function name", "<functionname", "<functionĠname"),
            is_ambiguous=True,
        ),
        "invoke": _create_invoke_format("", ("<invoke name",)),
        "muse": _create_invoke_format("atem:", ("<atem:invoke",)),
        "dsml": _create_invoke_format(
            _DSML, _DSML_MARKERS, f"(?:{_DSML_SECTION})?", rf"</{_DSML}\w{{0,20}}calls?>"
        ),
        "step3": _create_invoke_format(
            "steptml:",
            ("<steptml:invoke", *_DEEPSEEK_MARKERS),
            rf"(?:{_DEEPSEEK_CALL}(?:function\s*+{_DEEPSEEK_SEPARATOR}\s*+)?)?",
            _DEEPSEEK_SEPARATOR,
        ),
        "kimi_k3": CallFormat(
            rf"<\|open\|>call tool={_QUOTED_NAME}[^<]{{0,80}}<\|sep\|>"
            r"(?:\s*+<\|open\|>json[^<]{0,40}<\|sep\|>)?",
            TagSyntax(
                r'<\|open\|>argument key="(?P<key>[^"]{1,128})"(?: type="(?P<kind>\w+)")?<\|sep\|>',
                r"<\|close\|>argument<\|sep\|>",
                r"<\|close\|>call<\|sep\|>",
            ),
            ("<|open|>call", "<|open|>tools"),
            r"<\|close\|>(?:json|call)<\|sep\|>",
        ),
        "minimax_m3": CallFormat(
            rf"{re.escape(M3_PREFIX)}<invoke name={_QUOTED_NAME}>",
            "elements",
            (M3_PREFIX,),
            rf"{re.escape(M3_PREFIX)}</invoke>",
        ),
        "kimi_k2": CallFormat(
            rf"<\|tool_call_begin\|>\s*+{NAME}\s*+<\|tool_call_argument_begin\|>",
            "kimi",
            ("<|tool_call_begin|>",),
        ),
        "deepseek": CallFormat(
            rf"{_DEEPSEEK_CALL}(?:function{_DEEPSEEK_SEPARATOR})?{NAME}"
            rf"\s*+(?:{_DEEPSEEK_SEPARATOR})?\s*+{_FENCE}",
            "json",
            _DEEPSEEK_MARKERS,
            rf"<{_BAR}tool[▁_]call[▁_]end{_BAR}>",
        ),
        "solar": CallFormat(
            rf"<\|tool_call:begin\|>[^<]{{0,128}}<\|tool_call:name\|>{NAME}<\|tool_call:args\|>",
            "json",
            ("<|tool_call:begin|>",),
            r"<\|tool_call:end\|>",
        ),
        "plamo3": CallFormat(
            f"{_build_plamo_tag('begin_tool_request')}{_build_plamo_tag('begin_tool_name')}{NAME}"
            f"{_build_plamo_tag('end_tool_name')}{_build_plamo_tag('begin_tool_arguments')}"
            f"{_PLAMO_ARGUMENTS}",
            "json",
            ("<|plamo:begin_tool_request:",),
            r"<\|plamo:end_tool_(?:arguments|request):plamo\|>",
        ),
        "olala": CallFormat(
            rf'<call id="[^"]{{0,128}}">\s*+<name>\s*+{NAME}\s*+</name>\s*+<arguments>',
            "json",
            ('<call id="',),
            r"</arguments>\s*+</call>",
            is_ambiguous=True,
        ),
        "hunyuan": CallFormat(
            rf"(?:<tool_calls:[\w-]{{1,40}}>\s*+)?<tool_call:[\w-]{{1,40}}>\s*+{NAME}\s*+"
            rf"(?:<tool_sep{_HUNYUAN_SUFFIX}>)?",
            _create_key_value_syntax("arg_", "tool_call", _HUNYUAN_SUFFIX),
            ("<tool_call:", "<tool_calls:"),
            rf"</tool_calls?{_HUNYUAN_SUFFIX}>",
        ),
        "apertus": CallFormat(
            r"<\|tools_prefix\|>\s*+", "keyed_list", ("<|tools_prefix|>",), r"<\|tools_suffix\|>"
        ),
        "phi4_mini": CallFormat(
            r"functools(?=\[\s*+(?:\{|\Z))", "list", ("functools[",), is_ambiguous=True
        ),
        "beam": _BEAM,
        "harmony": _HARMONY_JSON,
        "inkling": _INKLING,
        "functionary": _FUNCTIONARY,
    }
)
"""Formats whose header starts with a marker. The first match wins."""

_GEMMA = CallFormat(rf"call:\s?{NAME}\s?(?=\{{)", "gemma")

WRAPPED_FORMATS = frozendict(
    {
        "gemma": _GEMMA,
        "gemma_without_call": CallFormat(rf":{NAME}(?=\{{)", "gemma"),
        "hermes_or_python": CallFormat(rf"{_FENCE}(?=\[?\s*+(?:\{{|[\w.-]{{1,128}}\())", "list"),
        "mistral": CallFormat(
            rf"\[?{NAME}(?:\[CALL_ID\][\w-]{{0,64}})?\s*+(?:\[ARGS\]|(?=\{{))", "json"
        ),
        "hunyuan_without_suffix": CallFormat(
            rf"{NAME}\s*+<tool_sep>", _create_key_value_syntax("arg_", "tool_call")
        ),
        "glm": _create_key_value_format("arg_", "(?:iquest_)?tool_call"),
        "xing": _create_key_value_format("param_", "tool_call"),
        "longcat": _create_key_value_format("longcat_arg_", "longcat_tool_call"),
        "k2_horizon": _create_key_value_format(r"ifm\|arg_", r"ifm\|tool_call"),
    }
)
"""Formats with no marker, which count only after an opener in `WRAPPERS`."""

LEADING_FORMATS = frozendict(
    {
        "gemma": _GEMMA,
        "beam": _BEAM._replace(header=f"(?=to=){_BEAM.header}"),
        "harmony": _HARMONY_JSON._replace(header=f"(?=to=){_HARMONY_JSON.header}"),
        "inkling": _INKLING,
        "functionary": _FUNCTIONARY,
        "command_r": CallFormat(
            r'Action:\s*+```json\s*+(?=\[\s*+\{\s*+"tool_name")', "list", is_ambiguous=True
        ),
    }
)
"""Formats that may start a response with no marker, usually because the prompt ends with it."""
