# ruff: noqa: E501
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.tools import Context, tool


def create_documented_tool(text, **options):
    def get_weather(city: str, days: int = 1): ...

    get_weather.__doc__ = text
    return tool(get_weather, **options)


STYLES = {
    "google": "Look up.\n\nArgs:\n    city (str): The\n        city.\n    days: How long.\n\nReturns:\n    A forecast.",
    "numpy": "Look up.\n\nParameters\n----------\ncity : str\n    The\n    city.\ndays : int, optional\n    How long.\n\nReturns\n-------\nstr\n    A forecast.",
    "sphinx": "Look up.\n\n:param str city: The\n    city.\n:param days: How long.\n:type days: int\n:return: A forecast.\n:rtype: str",
    "epydoc": "Look up.\n@param city: The city.\n@param days: How long.\n@return: A forecast.",
    "chinese": "Look up.\n\n参数：\n    city（str）：The city.\n    days：How long.\n\n返回：\n    A forecast.",
    "wide indent": "Look up.\n参数说明:\n\u3000\u3000city：The city.\n\u3000\u3000days：How long.\n返回：A forecast.",
    "flat": "Look up.\n参数：\ncity: The city.\ndays - How long.\n返回：A forecast.",
    "bullets": "Look up.\n\n## Parameters\n- `city` (str): The city.\n- **days**: How long.\n\nA forecast.",
    "one line": "Look up.\n参数：city：The city.；days：How long.\n返回：A forecast.",
    "crlf": "Look up.\r\n\r\nARGS:\r\n\tcity: The city.\r\n\tdays: How long.\r\nReturns: A forecast.",
    "wrapped": "Look up.\nArgs:\n    city: The\n    city.\n    days: How long.\n    Returns:\n        A forecast.",
    "no heading": "Look up.\n\ncity: The city.\ndays (int): How long.\n\nA forecast.",
}  # fmt: skip


@pytest.mark.parametrize("style", STYLES)
def test_parameter_description_is_extracted(style):
    subject = create_documented_tool(STYLES[style])
    assert [arg["description"] for arg in subject.args.values()] == ["The city.", "How long."]
    assert subject.description.startswith("Look up.")
    assert "A forecast." in subject.description
    assert "How long" not in subject.description


def test_custom_description_keeps_parameter_text():
    subject = create_documented_tool(STYLES["google"], description="查询天气")
    assert (subject.description, subject.args["city"]["description"]) == ("查询天气", "The city.")


def test_docstring_may_start_with_its_parameters():
    subject = create_documented_tool("Args:\n        city: The city.\n    ")
    assert (subject.description, subject.args["city"]["description"]) == ("", "The city.")


def test_field_in_the_returns_section_is_not_a_parameter():
    subject = create_documented_tool("Look up.\n\nReturns:\n    city: The nearest one.")
    assert "description" not in subject.args["city"]


def test_prose_under_a_heading_is_kept():
    assert (
        "任意城市都可以" in create_documented_tool("查询。\n参数：\n    任意城市都可以").description
    )


def test_hidden_parameter_is_not_described():
    @tool
    def find(context: Context, city: Annotated[str, "From the annotation."]):
        """Find.

        Args:
            context: The database.
            city: From the docstring.
        """

    assert find.description == "Find."
    assert find.args == {"city": {"type": "string", "description": "From the annotation."}}


@given(
    st.lists(st.sampled_from([*"\n\n :：-(", "    ", "---", "Args", "参数", "city", ":param", "x"]))
)
def test_any_docstring_keeps_its_summary(fragments):
    assert create_documented_tool("Summary.\n" + "".join(fragments)).description.startswith(
        "Summary."
    )
