import gguf
from hypothesis import given
from hypothesis import strategies as st

from ferrule.local.control_tokens import ControlTokenEscaper, read_control_tokens

TOKENS = ["<|im_end|>", "[INST]", "<s>", "<<s>>"]
TEXTS = st.lists(st.sampled_from([*TOKENS, "<", "|", ">", "im_end", "北京", "\n"])).map("".join)


@given(TEXTS)
def test_no_token_survives_escaping(text):
    escaped = ControlTokenEscaper(TOKENS).escape(text)

    assert not any(token in escaped for token in TOKENS)


@given(TEXTS)
def test_unescaping_restores_keys_and_nested_values(text):
    escaper, value = ControlTokenEscaper(TOKENS), {text: [text, 1, None]}

    assert escaper.unescape(escaper.escape(value)) == value


def test_other_text_is_unchanged():
    text = "a < b, <b>bold</b>, <|unknown|> and a\N{WORD JOINER}b"

    for escaper in ControlTokenEscaper(TOKENS), ControlTokenEscaper([]):
        assert escaper.escape(text) == escaper.unescape(text) == text


def test_tokens_are_read_by_type_and_by_use_in_the_template(tmp_path):
    token_types = {
        "word": gguf.TokenType.NORMAL,
        "<｜end｜>": gguf.TokenType.CONTROL,
        "<tool_call>": gguf.TokenType.USER_DEFINED,
        "<table>": gguf.TokenType.USER_DEFINED,
        "\n\n": gguf.TokenType.USER_DEFINED,
    }
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_rope_freq_base(1e4)
    writer.add_add_bos_token(False)
    writer.add_uint64("test.count", 7)
    writer.add_token_list(list(token_types))
    writer.add_token_types(list(token_types.values()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    tokens = read_control_tokens(tmp_path / "model.gguf", "<tool_call>\n\n")

    assert tokens == ["<｜end｜>", "<tool_call>"]
