"""Type aliases, lazy imports and deferred annotations in a tool's signature."""

from typing import TYPE_CHECKING, Annotated, NotRequired, ReadOnly, TypedDict, Unpack
lazy from fractions import Fraction

from ferrule import Context, tool

if TYPE_CHECKING:
    from sqlite3 import Connection

type City = Annotated[str, "A city."]
type Town = City
type Counter = Context[int]
type Tree = list[Tree] | int
type ItemList[T] = list[T]


def test_an_alias_keeps_its_description():
    @tool
    def visit_cities(first: City, second: Town): ...

    city = {"type": "string", "description": "A city."}
    assert visit_cities.args == {"first": city, "second": city}


def test_an_alias_of_a_context_is_hidden_from_the_model():
    @tool
    def count(context: Counter, step: int): ...

    assert list(count.args) == ["step"]


def test_recursive_and_generic_aliases_are_checked():
    @tool
    def build_tree(tree: Tree, names: ItemList[int]):
        return [tree, names]

    assert build_tree.invoke({"tree": [["1"], 2], "names": ["3"]}) == [[[1], 2], [3]]


def test_a_type_may_be_imported_lazily():
    @tool
    def halve(share: Fraction):
        return share / 2

    assert halve.invoke({"share": "1/3"}) == Fraction(1, 6)


def test_the_types_of_a_context_and_a_result_need_not_exist():
    @tool
    def query(context: Context[Connection], text: str) -> Connection: ...

    assert list(query.args) == ["text"]


def test_read_only_keys_become_parameters():
    class Filters(TypedDict):
        city: ReadOnly[str]
        stars: ReadOnly[NotRequired[int]]

    @tool
    def search(**filters: Unpack[Filters]): ...

    assert search.args == {"city": {"type": "string"}, "stars": {"type": "integer"}}
    assert search.parameters["required"] == ["city"]
