import json

import pytest
from support.server import Server, create_completion
from support.wire import (
    SAMPLES,
    build_error,
    build_request,
    build_tool_turn,
    create_backend,
    get_response,
    get_sent_body,
)

from ferrule.errors import ModelError, UsageError
from ferrule.media import File, Image
from ferrule.messages import Message

PDF = File(b"%PDF-1.7", name="bill.pdf")
PDF_URL = File(url="https://files.invalid/bill.pdf")
AUDIO = File(b"ID3....")


def build_input(file):
    return build_request(Message("user", "Read.", files=(file,)))


def build_result(file):
    return build_request(*build_tool_turn(result=file))


def dump_json(value):
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


@pytest.mark.parametrize("build", [build_input, build_result])
@pytest.mark.parametrize(
    ("provider", "protocol", "file", "expected"),
    [
        (
            "openai",
            "chat",
            PDF,
            {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF.link}},
        ),
        ("openai", "chat", File(url=PDF.link), {"filename": "file.pdf", "file_data": PDF.link}),
        ("openai", "chat", AUDIO, {"data": AUDIO.base64, "format": "mp3"}),
        ("dashscope", "chat", AUDIO, {"data": f"data:;base64,{AUDIO.base64}", "format": "mp3"}),
        ("mistral", "chat", PDF_URL, {"type": "document_url", "document_url": PDF_URL.url}),
        ("gemini", "chat", PDF, {"type": "image_url", "image_url": {"url": PDF.link}}),
        (
            "openai",
            "responses",
            PDF,
            {"type": "input_file", "filename": "bill.pdf", "file_data": PDF.link},
        ),
        ("openai", "responses", PDF_URL, {"type": "input_file", "file_url": PDF_URL.url}),
        (
            "anthropic",
            "anthropic",
            PDF,
            {"type": "base64", "media_type": PDF.media_type, "data": PDF.base64},
        ),
        (
            "anthropic",
            "anthropic",
            PDF_URL,
            {"type": "document", "source": {"type": "url", "url": PDF_URL.url}},
        ),
        ("dashscope-native", "dashscope", AUDIO, {"audio": AUDIO.link}),
    ],
)
def test_file_is_sent_in_the_provider_format(provider, protocol, file, expected, build):
    assert dump_json(expected) in dump_json(get_sent_body(f"{provider}:m", build(file), protocol))


@pytest.mark.parametrize("protocol", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk"])
def test_text_file_is_sent_as_text(protocol, encoding):
    file = File("城市,销售金额\n成都,100".encode(encoding), "text/csv", name="sales.csv")
    body = dump_json(get_sent_body("openai:m", build_input(file), protocol))
    assert r"Read.\n\n[File: sales.csv]\n城市,销售金额\n成都,100" in body


@pytest.mark.parametrize(
    ("protocol", "file"),
    [
        ("anthropic", AUDIO),
        ("dashscope", PDF),
        ("chat", PDF_URL),
        ("responses", File(b"..", "video/mp4")),
    ],
)
def test_unsupported_file_raises_in_input_and_is_described_in_a_result(protocol, file):
    with pytest.raises(UsageError, match=f"openai:m cannot receive .*{file.media_type}"):
        get_sent_body("openai:m", build_input(file), protocol)
    body = dump_json(get_sent_body("openai:m", build_result(file), protocol))
    assert "which this model cannot receive" in body


def test_file_survives_merging_the_system_message():
    request = build_request(Message("system", "Be brief."))
    request.messages[0].files = (PDF,)
    with Server(build_error("System role not supported"), create_completion("Hi")) as server:
        get_response(create_backend(server), request)
    assert PDF.base64 in server.requests[1].body.decode()


@pytest.mark.parametrize("attachment", [PDF, Image(b"\x89PNG....")])
def test_rejected_tool_attachment_is_omitted_for_the_rest_of_the_run(attachment):
    request = build_result(attachment)
    with Server(
        build_error("unknown variant `file` or `image_url`"), create_completion("Hi")
    ) as server:
        backend = create_backend(server)
        (note,) = get_response(backend, request).notes
        get_response(backend, request)
        get_response(backend, build_result(attachment))
    assert note.startswith("omitted the attachments")
    has_attachment = [attachment.base64 in sent.body.decode() for sent in server.requests]
    assert has_attachment == [True, False, False, True]
    assert "cannot receive" in server.requests[1].json["messages"][-1]["content"]


def test_rejected_user_file_is_not_omitted():
    with Server(build_error("unknown variant `file`")) as server, pytest.raises(ModelError):
        get_response(create_backend(server), build_input(PDF))
    assert len(server.requests) == 1
