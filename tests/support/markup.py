"""Write calls in each family's markup, and parse responses whole and as streams."""

import json
from dataclasses import dataclass
from typing import Literal

from ferrule.dialects import get_dialect
from ferrule.events import Text
from ferrule.messages import Message
from ferrule.providers.backend import ModelRequest, RawResponse
from ferrule.tools import Toolset


@dataclass
class Item:
    sku: str
    qty: int


def book(room: str, seats: int = 1, items: list[Item] | None = None, rush: bool = False):
    """Book a room."""


def weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius"):
    """查询天气。"""


def write(path: str, content: str):
    """Write a file."""


def square(n: int):
    """Square a number."""


def now():
    """Tell the time."""


TOOLS = Toolset([book, weather, write, square, now])
M3 = "]<]minimax[>["


def encode_json(value):
    return json.dumps(value, ensure_ascii=False)


def format_raw_value(value, write=encode_json):
    return value if isinstance(value, str) else write(value)


def format_arguments(args, template, write=encode_json):
    return "".join(
        template.format(
            key=key,
            value=format_raw_value(value, write),
            string=encode_json(isinstance(value, str)),
            type="string" if isinstance(value, str) else "object",
        )
        for key, value in args.items()
    )


def format_elements(value):
    if not isinstance(value, dict | list):
        return format_raw_value(value)
    pairs = value.items() if isinstance(value, dict) else (("item", item) for item in value)
    return "".join(f"{M3}<{key}>{format_elements(item)}{M3}</{key}>" for key, item in pairs)


def format_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(format_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else encode_json(value)


def format_dsml(name, args, section, gap=""):
    tag = f"｜DSML｜{gap}"
    parameter = f'<{tag}parameter name="{{key}}" string="{{string}}">{{value}}</{tag}parameter>\n'
    call = f'<{tag}invoke name="{name}">\n{format_arguments(args, parameter)}</{tag}invoke>'
    return f"<{tag}{section}>\n{call}\n</{tag}{section}>"


def format_keywords(args):
    return ", ".join(f"{key}={value!r}" for key, value in args.items())


def format_invoke(name, args, prefix=""):
    parameter = f'<{prefix}parameter name="{{key}}">{{value}}</{prefix}parameter>\n'
    return f'<{prefix}invoke name="{name}">\n{format_arguments(args, parameter)}</{prefix}invoke>'


def format_key_values(args, stem="arg_", suffix="", separator=""):
    key = f"<{stem}key{suffix}>{{key}}</{stem}key{suffix}>"
    value = f"<{stem}value{suffix}>{{value}}</{stem}value{suffix}>"
    return format_arguments(args, key + separator + value + separator)


def format_object(name, args, arguments_key="arguments"):
    return encode_json({"name": name, arguments_key: args})


def format_plamo(element, content):
    return f"<|plamo:begin_{element}:plamo|>{content}<|plamo:end_{element}:plamo|>"


def format_xml_text(value):
    text = format_raw_value(value)
    if not set(text) & set("<&\n"):
        return text
    return f"<![CDATA[{text.replace(']]>', ']]]]><![CDATA[>')}]]>"


MARKED = {
    "apertus": lambda n, a: f"<|tools_prefix|>{encode_json([{n: a}])}<|tools_suffix|>",
    "beam": lambda n, a: (
        f"<|start|>assistant to={n}<|channel|>analysis <|constrain|>xml<|message|>"
        + format_arguments(a, '<rfl:parameter name="{key}">\n{value}\n</rfl:parameter>\n')
        + "<|call|>"
    ),
    "cohere": lambda n, a: (
        "<|START_ACTION|>[\n    "
        + encode_json({"tool_call_id": "0", "tool_name": n, "parameters": a})
        + "\n]<|END_ACTION|>"
    ),
    "dots": lambda n, a: f"<dots_function_call>\n{format_invoke(n, a)}\n</dots_function_call>",
    "dsml-json": lambda n, a: (
        f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="{n}">\n{encode_json(a)}\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>"
    ),
    "ergo": lambda n, a: f"<ctrl3>{format_object(n, a)}<ctrl4>",
    "ernie-5.5": lambda n, a: f"<ernie:tool_call>\n{format_invoke(n, a)}\n</ernie:tool_call>",
    "functiongemma": lambda n, a: (
        f"<start_function_call>call:{n}{format_gemma(a)}<end_function_call>"
    ).replace('<|"|>', "<escape>"),
    "gemma-without-call": lambda n, a: f"<|tool_call>:{n}{format_gemma(a)}<tool_call|>",
    "gigachat-3": lambda n, a: f"function call<|role_sep|>\n{format_object(n, a)}",
    "gigachat-3.1": lambda n, a: f"<|function_call|>{format_object(n, a)}",
    "gigachat-3.5": lambda n, a: format_dsml(n, a, "tool_calls").replace("｜DSML｜", "｜GCML｜"),
    "glm-escaped-newline": lambda n, a: (
        f"<tool_call>{n}\\n{format_key_values(a, separator='\\n')}</tool_call>"
    ),
    "granite-3": lambda n, a: f"<|tool_call|> [{format_object(n, a)}]",
    "granite-20b": lambda n, a: f"<function_call> {format_object(n, a)}",
    "hunyuan-a13b": lambda n, a: f"<tool_calls>[{format_object(n, a)}]</tool_calls>",
    "hunyuan-v3": lambda n, a: (
        f"<tool_calls>\n<tool_call>{n}<tool_sep>\n{format_key_values(a)}</tool_call>\n</tool_calls>"
    ),
    "hunyuan-v4": lambda n, a: (
        f"<tool_calls:x1><tool_call:x1>{n}{format_key_values(a, suffix=':x1')}"
        "</tool_call:x1></tool_calls:x1>"
    ),
    "inkling": lambda n, a: (
        f"<|message_model|>{n}<|content_invoke_tool_json|>{format_object(n, a, 'args')}"
        "<|end_message|>"
    ),
    "internlm2": lambda n, a: (
        f"<|action_start|> <|plugin|>\n{format_object(n, a, 'parameters')}<|action_end|>"
    ),
    "iquest": lambda n, a: f"<iquest_tool_call>{n}{format_key_values(a)}</iquest_tool_call>",
    "k2-horizon": lambda n, a: (
        f"<ifm|tool_calls>\n<ifm|tool_call>{n}\n"
        + format_arguments(
            a,
            "<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_type>{type}</ifm|arg_type>\n"
            "<ifm|arg_value>{value}</ifm|arg_value>\n",
        )
        + "</ifm|tool_call>\n</ifm|tool_calls>"
    ),
    "lfm2": lambda n, a: f"<|tool_call_start|>[{n}({format_keywords(a)})]<|tool_call_end|>",
    "longcat": lambda n, a: f"<longcat_tool_call>{format_object(n, a)}</longcat_tool_call>",
    "longcat-tags": lambda n, a: (
        f"<longcat_tool_call>{n}\n{format_key_values(a, 'longcat_arg_')}</longcat_tool_call>"
    ),
    "minicpm5": lambda n, a: (
        f'<function name="{n}">'
        + "".join(f'<param name="{k}">{format_xml_text(v)}</param>' for k, v in a.items())
        + "</function>"
    ),
    "muse": lambda n, a: (
        f"<|start|>assistant to={n}<|message|><atem:function_calls>\n"
        f"{format_invoke(n, a, 'atem:')}\n</atem:function_calls><|eom|>"
    ),
    "olala": lambda n, a: (
        f'<toolcalls><call id="c1"><name>{n}</name><arguments>{encode_json(a)}</arguments></call>'
        "</toolcalls>"
    ),
    "olmo3": lambda n, a: f"<function_calls>{n}({format_keywords(a)})</function_calls>",
    "phi4-mini": lambda n, a: f"functools[{format_object(n, a)}]",
    "plamo3": lambda n, a: format_plamo(
        "tool_requests",
        format_plamo(
            "tool_request",
            format_plamo("tool_name", n)
            + format_plamo(
                "tool_arguments", f"<|plamo:constrain|>json<|plamo:msg|>{encode_json(a)}"
            ),
        ),
    ),
    "solar": lambda n, a: (
        f"<|tool_calls|><|tool_call:begin|>c1<|tool_call:name|>{n}<|tool_call:args|>"
        f"{encode_json(a)}<|tool_call:end|>"
    ),
    "step3": lambda n, a: (
        "<｜tool_calls_begin｜>\n<｜tool_call_begin｜>function<｜tool_sep｜>"
        f"{format_invoke(n, a, 'steptml:')}<｜tool_call_end｜>\n<｜tool_calls_end｜>"
    ),
    "xing": lambda n, a: f"<tool_call>{n}{format_key_values(a, 'param_')}</tool_call>",
    "zaya": lambda n, a: (
        f"<zyphra_tool_call>\n<function={n}>\n"
        + format_arguments(a, "<parameter={key}>\n{value}\n</parameter>\n")
        + "</function>\n</zyphra_tool_call>"
    ),
    "hermes": lambda n, a: f"<tool_call>\n{encode_json({'name': n, 'arguments': a})}\n</tool_call>",
    "mistral-v3": lambda n, a: (
        f"[TOOL_CALLS] {encode_json([{'name': n, 'arguments': a, 'id': 'r8'}])}"
    ),
    "mistral-v11": lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]r8Kq2LmZ0[ARGS]{encode_json(a)}",
    "mistral-v13": lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{encode_json(a)}",
    "llama-tag": lambda n, a: (
        f"<|python_tag|>{encode_json({'name': n, 'parameters': a})}<|eom_id|>"
    ),
    "llama-function": lambda n, a: f"<function={n}>{encode_json(a)}</function>",
    "llama-builtin": lambda n, a: f"<|python_tag|>{n}.call({format_keywords(a)})",
    "deepseek-v3": lambda n, a: (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{n}\n```json\n"
        f"{encode_json(a)}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek-v3.1": lambda n, a: (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{encode_json(a)}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "kimi-k2": lambda n, a: (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{n}:0"
        f"<|tool_call_argument_begin|>{encode_json(a)}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "harmony": lambda n, a: (
        f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>"
        f"{encode_json(a)}<|call|>"
    ),
    "harmony-role": lambda n, a: (
        f"<|start|>assistant to=functions.{n}<|channel|>commentary json<|message|>{encode_json(a)}"
    ),
    "qwen": lambda n, a: (
        f"<tool_call>\n<function={n}>\n"
        + format_arguments(a, "<parameter={key}>\n{value}\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "seed": lambda n, a: (
        f"<seed:tool_call>\n<function={n}>\n"
        + format_arguments(a, "<parameter={key}>{value}</parameter>\n", repr)
        + "</function>\n</seed:tool_call>"
    ),
    "glm-4.5": lambda n, a: (
        f"<tool_call>{n}\n"
        + format_arguments(a, "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n")
        + "</tool_call>"
    ),
    "glm-4.7": lambda n, a: f"<tool_call>{n}{format_key_values(a)}</tool_call>",
    "minimax-m2": lambda n, a: (
        f'<minimax:tool_call>\n<invoke name="{n}">\n'
        + format_arguments(a, '<parameter name="{key}">{value}</parameter>\n')
        + "</invoke>\n</minimax:tool_call>"
    ),
    "minimax-m3": lambda n, a: (
        f'{M3}<tool_call>\n{M3}<invoke name="{n}">{format_elements(a)}'
        f"{M3}</invoke>\n{M3}</tool_call>"
    ),
    "dsml-v3.2": lambda n, a: format_dsml(n, a, "function_calls"),
    "dsml-v4": lambda n, a: format_dsml(n, a, "tool_calls"),
    "dsml-v4.1": lambda n, a: format_dsml(n, a, "calls", " "),
    "kimi-k3": lambda n, a: (
        f'<|open|>tools<|sep|><|open|>call tool="{n}" index="1"<|sep|>'
        + format_arguments(
            a, '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>'
        )
        + "<|close|>call<|sep|><|close|>tools<|sep|>"
    ),
    "gemma": lambda n, a: f"<|tool_call>call:{n}{format_gemma(a)}<tool_call|>",
}
UNMARKED = {
    "functionary": lambda n, a: f"{n}\n{encode_json(a)}",
    "bare-json": lambda n, a: encode_json({"name": n, "parameters": a}),
    "pythonic": lambda n, a: f"[{n}({format_keywords(a)})]",
}
FAMILIES = MARKED | UNMARKED
TURNS = {
    "react": lambda n, a: f"Thought: Next.\nAction: {n}\nAction Input: {encode_json(a)}",
    "json": lambda n, a: encode_json({"action": n, "input": a}),
}


def create_request(*messages, **options):
    return ModelRequest([Message("user", "Hello"), *messages], TOOLS.tools, **options)


def parse_text(text="", name="native", request=None, **response):
    return get_dialect(name).parse_response(
        RawResponse(text, **response), request or create_request(), TOOLS
    )


def list_runnable_calls(parsed):
    return [(call.name, call.args) for call in parsed.calls if not call.problem]


def run_stream(chunks, name="native", request=None, **response):
    """Return the events from `feed`, those from `finish`, and the parsed response."""
    request = request or create_request()
    stream_filter = get_dialect(name).create_stream_filter(request, TOOLS)
    fed_events = [event for piece in chunks for event in stream_filter.feed(Text(piece))]
    parsed = parse_text("".join(chunks), name, request, **response)
    return fed_events, list(stream_filter.finish(parsed)), parsed


def get_visible_text(events):
    """Return the text that remains after retractions."""
    text = []
    for event in events:
        if event.type == "retry":
            text.clear()
        elif event.type == "text":
            text.append(event.text)
    return "".join(text)
