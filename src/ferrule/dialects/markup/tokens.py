"""The literal tokens that structure a response, and helpers to match them."""

import re
from itertools import groupby

from ferrule.dialects.markup.formats import HARMONY_MARKERS, MARKED_FORMATS, WRAPPERS

_FORMAT_MARKERS = {marker for row in MARKED_FORMATS.values() for marker in row.markers}
CALL_OPENERS = frozenset({*WRAPPERS, *_FORMAT_MARKERS, "<tools>"} - {*HARMONY_MARKERS})

_REASONING_ELEMENTS = (
    *("think", "thinking", "mm:think", "seed:think", "ernie:think", "longcat_think"),
    "thought",
    *("think:opensource", "ifm|think", "ifm|think_fast", "ifm|think_faster"),
)
REASONING_TAGS = frozendict(
    {
        **{f"<{element}>": f"</{element}>" for element in _REASONING_ELEMENTS},
        "[THINK]": "[/THINK]",
        "◁think▷": "◁/think▷",
        "<|open|>think<|sep|>": "<|close|>think<|sep|>",
        "<|channel>thought": "<channel|>",
        "<|channel>": "<channel|>",
        "<|START_THINKING|>": "<|END_THINKING|>",
        "<|begin_of_thought|>": "<|end_of_thought|>",
        "<|inner_prefix|>": "<|inner_suffix|>",
        "<|content_thinking|>": "<|end_message|>",
        "<|think|>": "<|end|>",
        "<ctrl1>": "<ctrl2>",
        "<|plamo:begin_think:plamo|>": "<|plamo:end_think:plamo|>",
    }
)
_DRAFT_ELEMENTS = ("reasoning", "reflection", "scratchpad", "analysis", "inner_monologue", "思考")
DRAFT_TAGS = frozendict({f"<{element}>": f"</{element}>" for element in _DRAFT_ELEMENTS})
"""Reasoning that a prompt asks for. It stays in the text, but a call inside it is a draft."""
STOP_TOKENS = (
    *("<|im_end|>", "<｜end▁of▁sentence｜>", "<|end_of_msg|>", "<|observation|>", "[e~[", "</s>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|call|>", "<|return|>", "<turn|>"),
    *("<|tool_response>", "<eos>", "<seed:eos>", "<|endoftext|>", "<end_of_turn>"),
    *("<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<|plamo:tag|>", "<start_function_response>"),
    *("<|end▁of▁sentence|>", "<end_of_sentence>", "<｜Assistant｜>", "</assistant>", "<sep>"),
    *("<｜hy_eos:opensource｜>", "<｜hy_eos｜>", "<|role_end|>", "<SPECIAL_12>", "<EOS_TOKEN>"),
    *("<|eos|>", "<|end_of_turn|>", "<|endofturn|>", "[|endofturn|]", "<|user|>"),
)
PAIRED_STOP_TOKENS = frozendict({"<s>": "</s>", "<assistant>": "</assistant>"})
"""Stop tokens that are ordinary closing tags if their opener is in the text."""
SECTION_TOKENS = frozenset(
    {token for pair in WRAPPERS.items() for token in pair if re.search("[|｜]", token)}
    | {"[/TOOL_CALLS]", "</tool_call>"}
)
"""Tokens around calls. One that belongs to no call is removed if the response has calls."""
ANSWER_TOKENS = (
    *("<|open|>response<|sep|>", "<|START_RESPONSE|>", "<|START_TEXT|>", "<|content_text|>"),
    "<|channel_start|>final",
)
"""Tags that declare a message to be the answer."""
INKLING_HEADER = "<|message_model|>"
FRAME_TOKENS = (
    *ANSWER_TOKENS,
    *("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    *('<|open|>message role="assistant"<|sep|>', "<|end|>", "<|eom|>", "<|message_sep|>"),
    *("<|END_RESPONSE|>", "<|END_TEXT|>", "<ctrl0>"),
    *(INKLING_HEADER, "<|end_message|>", "<|content_model_end_sampling|>"),
    *("<|assistant_start|>", "<|assistant_end|>", "<|begin|>assistant", "<|content|>"),
    *("<|channel_start|>tools", "<|channel_end|>"),
    "[END FINAL RESPONSE]",
)
"""Tags around a message, which are removed from the text."""
REASONING_CLOSERS = frozenset(
    {*REASONING_TAGS.values(), "[BEGIN FINAL RESPONSE]"} - {*FRAME_TOKENS}
)
"""Tags that end reasoning even with no opener, because the prompt may contain the opener."""


def build_alternation(*tokens: str) -> str:
    """Return a pattern for the longest of `tokens` that matches, as a prefix tree."""
    branches = []
    for first, group in groupby(sorted(set(tokens), reverse=True), lambda token: token[:1]):
        rests = [token[1:] for token in group]
        rest = build_alternation(*rests) if len(rests) > 1 else re.escape(rests[0])
        has_branches = len({rest[:1] for rest in rests}) > 1
        branches.append(re.escape(first) + (f"(?:{rest})" if has_branches else rest))
    return "|".join(branches)


def list_prefixes(*tokens: str) -> set[str]:
    """Return every non-empty prefix of `tokens`, including the tokens themselves."""
    return {token[:end] for token in tokens for end in range(1, len(token) + 1)}


def skip_pattern(pattern: re.Pattern[str], text: str, pos: int) -> int:
    """Return the end of `pattern` at `pos`, or `pos` if it does not match there."""
    match = pattern.match(text, pos)
    return match.end() if match else pos


ENDING = re.compile(rf"(?:\s+|{build_alternation(*STOP_TOKENS, *FRAME_TOKENS)})*+")
"""What may follow the content of a response."""
