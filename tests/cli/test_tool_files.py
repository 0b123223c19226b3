"""Loading FILE.py, and `ferrule tools`."""

import json

import pytest


def list_tools(cli, *args):
    data = json.loads(cli("tools", "--json", *args).stdout)
    return [tool["function"]["name"] for tool in data["tools"]], data["warnings"]


def test_file_provides_tools_toolsets_and_named_agents(cli):
    cli.write_file(
        "desk.py",
        """
        from ferrule import Agent, tool, toolbox
        from ferrule.testing import ScriptedModel

        @tool
        def add(a: int): ...
        def helper(): ...

        alias, everything, numbers = add, [add, toolbox.files(".")], [1, 2]
        billing = Agent(ScriptedModel(), name="billing", description="Bills.")
        front = Agent(ScriptedModel(), [billing])
        """,
    )
    names = ["add", "read_text_file", "write_text_file", "list_files", "billing"]
    assert list_tools(cli, "desk.py")[0] == names


@pytest.mark.parametrize("name", ["shop.py", "json.py", "我的 tools.v2.py"])
def test_file_without_tools_provides_its_public_functions(cli, name):
    cli.write_file("lib/prices.py", "def price(): ...")
    cli.write_file(
        f"lib/{name}",
        """
        from __future__ import annotations
        import json
        from dataclasses import dataclass
        from prices import price

        @dataclass
        class Item:
            count: int

        def order(item: Item): ...
        def _private(): ...
        def main(): ...

        print(json.dumps("noise"))
        if __name__ == "__main__":
            raise SystemExit(1)
        """,
    )
    assert list_tools(cli, f"lib/{name}")[0] == ["order"]


def test_lazily_imported_tool_is_found(cli):
    cli.write_file("a.py", "from ferrule import tool\n@tool\ndef one(): ...")
    cli.write_file("b.py", "lazy from a import one")
    assert list_tools(cli, "b.py")[0] == ["one"]


def test_files_in_two_directories_import_their_own_siblings(cli):
    for directory in "ab":
        cli.write_file(f"{directory}/names.py", f"NAME = {directory!r}")
        cli.write_file(
            f"{directory}/shop.py", "import ferrule, names\nt = ferrule.tool(names.NAME)(lambda: 1)"
        )
    assert list_tools(cli, "a/shop.py", "b/shop.py")[0] == ["a", "b"]


def test_tool_shared_by_two_files_is_offered_once(cli):
    cli.write_file("a.py", "from ferrule import tool\n@tool\ndef one(): ...")
    cli.write_file("b.py", "from a import one, tool\n@tool\ndef two(): ...")
    assert list_tools(cli, "a.py", "b.py")[0] == ["one", "two"]


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("x = 1\ndef f(:", "bad.py:2: SyntaxError"),
        ("import json\n\njson.loads('{')", "bad.py:3: JSONDecodeError"),
        ("import sibling", "sibling.py:2: ZeroDivisionError"),
        ("lazy from sibling import x", "sibling.py:2: ZeroDivisionError"),
        ("raise SystemExit(0)", "bad.py:1: the file exits"),
        ("x = 1", "has no tools"),
    ],
)
def test_load_error_is_one_line_with_its_location(cli, source, expected_text):
    cli.write_file("sibling.py", "x = 1\n1 / 0")
    cli.write_file("bad.py", source)
    (line,) = cli("tools", "bad.py", exit_code=2).stderr.splitlines()
    assert expected_text in line


def test_lint_reports_misleading_tools(cli):
    cli.write_file(
        "weak.py",
        """
        def bare(x): ...
        def get_user(id: int): "Fetch one account."
        def getUsers(id: int): "List people."
        def stock(item: str): "查询指定商品的库存数量"
        def inventory(item: str): "查询指定商品的库存量"
        def add(a: int): "Add two numbers."
        def subtract(a: int): "Subtract two numbers."
        """,
    )
    assert [warning.partition(". ")[0] for warning in list_tools(cli, "weak.py")[1]] == [
        "bare has no description",
        "bare: the parameter 'x' is untyped",
        "get_user and getUsers have near-identical names",
        "stock and inventory have near-identical descriptions",
    ]


def test_built_in_tools_have_token_counts_and_no_warnings(cli):
    completed = cli("tools", "--default-tools", "--files", ".")
    assert "calculate(expression: string)" in completed.stdout
    assert completed.stdout.splitlines()[-1].startswith("8 tools, about ")
    assert completed.stderr == ""


def test_file_provides_langchain_tools(cli):
    pytest.importorskip("langchain_core")
    cli.write_file(
        "shop.py",
        """
        from langchain_core.tools import BaseTool, tool

        @tool
        def get_price(item: str) -> int:
            "Return the price of an item."

        class StockTool(BaseTool):
            name: str = "get_stock"
            description: str = "Count the units in the warehouse."

            def _run(self, item: str): ...

        def helper(): ...

        tools = [get_price, StockTool()]
        """,
    )
    assert list_tools(cli, "shop.py") == (["get_price", "get_stock"], [])
