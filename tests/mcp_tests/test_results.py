import json
from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import types

from ferrule import File, Image, ToolError
from ferrule.mcp.results import convert_result
from ferrule.serialization import render_result

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4
ENCODED_PNG = b64encode(PNG).decode()
IMAGE_BLOCK = {"type": "image", "data": ENCODED_PNG, "mimeType": "image/png"}


def convert(*content, **fields):
    blocks = [{"type": "text", "text": item} if type(item) is str else item for item in content]
    return convert_result(types.CallToolResult.model_validate({"content": blocks, **fields}))


def create_blob(data, media_type):
    resource = {"uri": "file:///a/report", "blob": b64encode(data).decode(), "mimeType": media_type}
    return {"type": "resource", "resource": resource}


def test_structured_content_that_repeats_the_blocks_is_omitted():
    assert convert(IMAGE_BLOCK, structuredContent={"content": [IMAGE_BLOCK]}) == Image(PNG)


@pytest.mark.parametrize(
    ("content", "structured"),
    [
        ([IMAGE_BLOCK], {"width": 7, "png": ENCODED_PNG}),
        ([], {"width": 7, "pages": [IMAGE_BLOCK]}),
        ([], {"width": 7, "screenshot": ENCODED_PNG}),
        ([], {"width": 7, "url": f"data:image/png;base64,{ENCODED_PNG}"}),
        ([json.dumps({"width": 7, "png": ENCODED_PNG}).replace("/", "\\/"), IMAGE_BLOCK], None),
        ([f"width 7: ![](data:image/png;base64,{ENCODED_PNG})"], None),
    ],
    ids=["repeated", "nested_block", "bare", "data_url", "escaped_json", "markdown"],
)
def test_an_image_is_attached_once_and_never_rendered_as_base64(content, structured):
    text, images, _ = render_result(convert(*content, structuredContent=structured))
    assert images == (Image(PNG),)
    assert "width" in text and len(text) < 200


def test_an_error_contains_no_base64():
    with pytest.raises(ToolError, match=r"attached: image/png") as raised:
        convert(isError=True, structuredContent={"screenshot": IMAGE_BLOCK})
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (create_blob(b"%PDF-1.7", "application/pdf"), File(b"%PDF-1.7", name="report")),
        ({"type": "audio", "data": "UklGRg==", "mimeType": "audio/x-wav"}, File(b"RIFF")),
        (create_blob("你好".encode(), "text/plain; charset=utf-8"), "你好"),
        (
            create_blob(b"PK\3\4", "application/zip"),
            "[not shown: application/zip file:///a/report]",
        ),
        ({"type": "image", "data": "x", "mimeType": "image/png"}, "[not shown: image/png]"),
        ({"type": "resource_link", "uri": "a:b", "name": "log"}, "[resource link: a:b, log]"),
    ],
)
def test_binary_content_is_converted_by_media_type(block, expected):
    assert convert(block) == expected


def test_an_unsupported_payload_is_removed_from_structured_content():
    block = create_blob(b"PK" * 500, "application/zip")
    result = convert(block, structuredContent={"size": 1000, "zip": block["resource"]["blob"]})
    assert result[1] == {"size": 1000, "zip": result[0]}


@given(st.text(min_size=1), st.sampled_from([1, 300]))
def test_text_is_unchanged(text, repeat_count):
    assert convert(text * repeat_count, IMAGE_BLOCK) == [text * repeat_count, Image(PNG)]
