"""Model-labelled responses: calls in invented markup, and ordinary answers that name a tool."""

import pytest
from support.markup import MARKED, TOOLS, create_request, parse_text

from ferrule import Agent
from ferrule.dialects.markup.unknown import find_unknown_calls
from ferrule.messages import Message
from ferrule.testing import ScriptedModel, call

UNKNOWN_CALLS = [
    '<|fn_start|>weather<|fn_args|>{"city": "Graz"}<|fn_end|>',
    '<acme_call>{"name": "weather", "arguments": {"city": "Graz"}}</acme_call>',
    'Let me check.\n<acme:use>\n{"tool": "weather", "input": {"city": "Graz"}}\n</acme:use>',
    '<|act|>{"arguments": {"city": "Graz"}, "name": "weather"}<|/act|>',
    '[CALL]weather[WITH]{"city": "Graz"}[/CALL]',
    '[[tool:weather city="Graz"]]',
    '[tool_call: weather(city="Graz")]',
    '[Calling weather with {"city": "Graz"}]',
    "<weather><city>Graz</city></weather>",
    "I will look.\n\n<weather>\n<city>Graz</city>\n</weather>",
    '<weather city="Graz"/>',
    '<use_tool name="weather"><arg name="city">Graz</arg></use_tool>',
    '<tool name="weather">{"city": "Graz"}</tool>',
    "<tool_use><tool_name>weather</tool_name><parameters><city>Graz</city></parameters></tool_use>",
    "<use_mcp_tool>\n<server_name>main</server_name>\n<tool_name>weather</tool_name>\n"
    '<arguments>\n{"city": "Graz"}\n</arguments>\n</use_mcp_tool>',
    '<x:invoke name="weather"><x:parameter name="city">Graz</x:parameter></x:invoke>',
    "<call:weather><k>city</k><v>Graz</v></call>",
    "<user>weather\n<arg_key>city</arg_key>\n<arg_value>Graz</arg_value>\n</user>",
    '⟦call⟧weather⟦args⟧{"city": "Graz"}⟦end⟧',
    '«weather»{"city": "Graz"}',
    '【调用】weather【参数】{"city": "兰州"}',
    '好的，我来查。<工具调用>weather(city="兰州")</工具调用>',
    '✿FUNCTION✿: weather\n✿ARGS✿: {"city": "兰州"}',
    '@@call weather {"city": "Graz"}@@',
    '@weather(city="Graz")',
    "/weather city=Graz",
    '{{weather(city="Graz")}}',
    '{% call weather city="Graz" %}',
    'TOOL_CALL: weather(city="Graz")',
    'FUNCTION weather\nARGS {"city": "Graz"}',
    'Action: weather\nAction Input: {"city": "Graz"}',
    "Tool: weather\nArguments:\n  city: Graz",
    "call:book{room:204,seats:6}",
    '<<<TOOL>>>weather<<<ARGS>>>{"city": "Graz"}<<<END>>>',
    '<｜begin▁invoke｜>weather<｜invoke▁args｜>{"city": "Graz"}<｜end▁invoke｜>',
    '<|assistant_tool|>call_7f3a functions.weather\n{"city": "Graz"}<|stop|>',
    "<start_action>\nname: weather\nargs:\n  city: Graz\n<end_action>",
    '<tool_code>print(weather(city="Graz"))</tool_code>',
    "<execute>weather('Graz')</execute>",
    '<|do|>write<|with|>{"path": "a.txt", "content": "x"}',
    "<|fn_start|>now<|fn_args|>{}<|fn_end|>",
    '<acme_call>{"name": "now", "arguments": {}}</acme_call>',
    '<call_tool name="now"/>',
    "<invoke_fn>now</invoke_fn>",
    'Let me look that up.\n{"name": "weather", "parameters": {"city": "Graz"}}',
    'I will check the forecast. [weather(city="Graz")]',
    '<|tool|>weather<|sep|>{"town": "Graz"}<|done|>',
    "::tool weather\n::arg city Graz",
    '###TOOL### weather ###ARGS### {"city": "Graz"}',
    '(call weather :city "Graz")',
    '%%weather%%{"city": "Graz"}%%',
    'One moment. ^^^weather^^^{"city": "Graz"}',
    '[weather]{"city": "Graz"}[/weather]',
    '[unused11][{"name": "weather", "arguments": {"city": "Graz"}}][unused12]',
    '[unused11]{"name": "now", "arguments": {}}[unused12]',
    'function call{"name": "weather", "arguments": {"city": "Graz"}}',
    '{"tool_use": {"name": "weather", "input": {"city": "Graz"}}}',
    '<request target="weather">{"city": "Graz"}</request>',
    '=== BEGIN REQUEST ===\nweather\n{"city": "Graz"}\n=== END ===',
    '🔧 weather {"city": "Graz"}',
]
ORDINARY_ANSWERS = [
    "The weather in Graz is sunny: 21 °C.",
    "I used the weather tool (city: Graz) and it reported rain.",
    'You can call weather(city="Graz") to get a forecast.',
    'Call `weather(city="Graz")` for that.',
    'For example:\n```xml\n<acme_call>{"name": "weather", "arguments": {"city": "A"}}'
    "</acme_call>\n```",
    'It looks like `<weather city="Graz"/>` in that system.',
    '> <|fn|>weather<|args|>{"city": "Graz"}\n\nThat line is from the manual.',
    'Like this:\n\n    <|fn|>weather<|args|>{"city": "Graz"}\n\nDoes that help?',
    "I have these tools:\n- weather: city, unit\n- book: room, seats\n- now",
    "- **weather**(city: string, unit?: string): the forecast\n- **now**(): the time",
    "| Tool | Parameters |\n|---|---|\n| weather | city: str |\n| book | room: str |",
    "Tool: weather\nDescription: returns the forecast for a city",
    "Tool: weather\nParameters: city (string), unit (optional)",
    "Function: weather(city: str, unit: str = 'celsius')",
    "## weather\n\ncity: the name of a city\n\nunit: celsius or fahrenheit",
    "<b>weather</b> city: Graz, 21 °C",
    "<ul><li>weather</li><li>book</li><li>now</li></ul>",
    "<table><tr><td>weather</td><td>city</td></tr></table>",
    "<tools><tool>weather</tool><tool>now</tool></tools>",
    "<answer>The weather is fine, so book the room: 204.</answer>",
    "<answer>now</answer>",
    "<weather>sunny</weather>",
    "<report><city>Graz</city><weather>sunny</weather><unit>celsius</unit></report>",
    '{"weather": "sunny", "city": "Graz"}',
    '{"city": "Graz", "weather": {"unit": "celsius", "value": 21}}',
    '{"name": "weather", "description": "Forecast.", "parameters": {"type": "object"}}',
    'The request would be:\n{"name": "weather", "arguments": {"city": "Graz"}}',
    'I sent {"name": "weather", "arguments": {"city": "Graz"}} and got an error.',
    "See [weather](https://example.com/weather?city=Graz) for details.",
    "Open https://example.com/api/weather?city=Graz in a browser.",
    "GET /weather?city=Graz returns JSON.",
    "[1] weather: the data comes from the city's station.",
    "[NOTE] weather data for this city is delayed.",
    "[INFO] book finished: room 204 is yours.",
    "If n < 3, square it: n = 2 gives 4.",
    "The square (n = 12) is 144.",
    "$$ square(n) = n^2 $$",
    "I could not write to path=/tmp/a because the disk is full.",
    "Run now() to see the time.",
    "Action: book a room before Friday.",
    "Action items:\n1. book room: 204\n2. write content: the summary",
    "Use: weather when you need a forecast (city is required).",
    "Contact @weather for city-level data.",
    "我调用了 weather 工具（city=兰州），今天晴。",
    "【天气】兰州：晴。数据来自 weather 工具。",
    "可用工具：weather（参数：city）、now（无参数）。",
    "《weather》这本书的作者是谁？答：不清楚。",
    "工具：weather\n作用：查询某个城市的天气",
    "Booked. Details: room=204, seats=6 (via book).",
    'Done.\n{"status": "ok", "tool": "book", "room": "204"}',
    '**weather**: {"city": "Graz", "sky": "clear"}',
    'Result of weather: {"city": "Graz", "sky": "clear"}',
    '{"weather": {"city": "Graz", "sky": "clear"}}',
    '{\n  "weather": {\n    "city": "Graz"\n  }\n}',
    '{"data": {"weather": {"city": "Graz"}}}',
    '1. weather {"city": "Graz"} gave rain',
    '### weather\n{"city": "Graz"}',
    'weather {"city": "string"}',
    'I sent this:\nweather {"city": "Graz"}',
    "《weather》city: Graz 是一本书",
]
# These two sets were written after the detector, which was not adjusted to them.
HELD_OUT_CALLS = [
    '<|start_tool|>book<|params|>{"room": "204", "seats": 6}<|end_tool|>',
    'One moment.<nova:call fn="book">{"room": "204"}</nova:call>',
    "<function_invocation>\n<name>book</name>\n<room>204</room>\n</function_invocation>",
    '[FUNC]book[PARAMS]room="204"[END]',
    '<|reserved_17|>{"name": "book", "args": {"room": "204"}}<|reserved_18|>',
    '<api>book(room="204")</api>',
    '<request>{"method": "book", "params": {"room": "204"}}</request>',
    '<tc>\nbook\n```json\n{"room": "204"}\n```\n</tc>',
    '◁call▷book◁args▷{"room": "204"}◁/call▷',
    '<action type="book"><field name="room">204</field></action>',
    '我来预订。\n<调用 名称="book"><room>204</room></调用>',
    'CALL book WITH {"room": "204"}',
    '%%tool book\n{"room": "204"}',
    '<|im_start|>tool_request\n{"function": "book", "kwargs": {"room": "204"}}',
    '[tool]book(room="204")[/tool]',
    '<step><use>square</use><with n="12"/></step>',
    '=> book(room="204")',
    '<toolcall id="9" name="square" args=\'{"n": 12}\'/>',
    "<start_of_call>write\npath: a.txt\ncontent: hi<end_of_call>",
    "<|begin_call|>now()<|end_call|>",
]
HELD_OUT_ANSWERS = [
    "I booked it with book (room: 204, seats: 6).",
    "Result of square: n=12 gives 144.",
    "<p>To book a room, enter <code>room=204</code>.</p>",
    "<summary>weather: sunny; city: Graz</summary>",
    "<result><tool>book</tool><status>confirmed</status></result>",
    "Tools used: book, weather. City: Graz.",
    "Calls made:\n1. weather(city=Graz) -> sunny\n2. now() -> 12:00",
    "[book] is the tool; [room] is its first parameter.",
    "The <tool> element names a tool, such as weather, and <arg> holds the city: Graz.",
    '{"answer": "Use book with room=204"}',
    "调用结果：weather 返回晴，city：兰州。",
    "【提示】book 需要 room 参数。",
    "Function: square\nInput: an integer n\nOutput: n * n",
    "def square(n: int) -> int: return n * n",
    "Step 1: write the file (path: a.txt).\nStep 2: check it now.",
    "Error: book failed: room=204 is taken.",
    "<h2>weather</h2><p>city: Graz</p>",
    "TODO: write content for the path: /docs",
    "It is now 12:00 (UTC+8).",
    'Sorry, the call book(room="999") failed.',
]


def is_requested_again(text):
    parsed = parse_text(text)
    assert not parsed.calls
    return bool(parsed.feedback)


@pytest.mark.parametrize(("texts", "minimum"), [(UNKNOWN_CALLS, 59), (HELD_OUT_CALLS, 19)])
def test_calls_in_unknown_markup_are_requested_again(texts, minimum):
    missed = [text for text in texts if not is_requested_again(text)]
    assert len(texts) - len(missed) >= minimum, missed


@pytest.mark.parametrize("texts", [ORDINARY_ANSWERS, HELD_OUT_ANSWERS])
def test_ordinary_answers_are_not_requested_again(texts):
    assert [text for text in texts if is_requested_again(text)] == []


def test_known_formats_would_be_detected_without_their_parsers():
    texts = {name: write("weather", {"city": "Graz"}) for name, write in MARKED.items()}
    missed = [name for name, text in texts.items() if not any(find_unknown_calls(text, [*TOOLS]))]
    assert missed == []


@pytest.mark.parametrize("dialect", ["native", "react", "json"])
def test_the_run_continues_after_unknown_markup(dialect):
    model = ScriptedModel(UNKNOWN_CALLS[0], call("weather", city="Graz"), "Sunny.")
    result = Agent(model, TOOLS.tools, dialect=dialect).run("Weather in Graz?")
    assert result.output == "Sunny."
    assert [each.args for each in result.calls] == [{"city": "Graz"}]


def test_unknown_markup_that_the_user_wrote_is_a_quotation():
    request = create_request(Message("user", f"What is this? {UNKNOWN_CALLS[0]}"))
    assert not parse_text(f"{UNKNOWN_CALLS[0]} is a call.", request=request).feedback


@pytest.mark.parametrize("text", ["", "Let me check."])
def test_an_announced_call_that_is_missing_is_requested_again(text):
    assert "no call arrived" in parse_text(text, announced_call=True).feedback


def test_an_announced_call_needs_no_feedback_if_it_is_found_or_not_allowed():
    assert not parse_text(MARKED["hermes"]("now", {}), announced_call=True).feedback
    request = create_request(tool_choice="none")
    assert not parse_text("Noon.", request=request, announced_call=True).feedback
