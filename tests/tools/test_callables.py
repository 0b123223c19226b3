import asyncio
import copy
import functools
import itertools
import pickle
import sqlite3
import subprocess
import sys
import threading
from typing import Annotated, NotRequired, Optional, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field

from ferrule.errors import ArgumentError, ToolDefinitionError, ToolError, UnknownOutcomeError
from ferrule.tools import Context, Tool, as_tool, tool


def add(a: int, b: int = 2) -> int:
    """计算两个整数的和。"""
    return a + b


async def add_async(a: int, b: int = 2) -> int:
    """计算两个整数的和。"""
    await asyncio.sleep(0)
    return a + b


def wrap_function(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


class Adder:
    """计算两个整数的和。"""

    def __call__(self, a: int, b: int = 2):
        return a + b

    def method(self, a: int, b: int = 2):
        """计算两个整数的和。"""
        return self(a, b)

    decorated = tool(method)
    static = tool(staticmethod(add))
    plain = tool(add)

    @tool
    @classmethod
    def tool_outside(cls, a: int, b: int = 2):
        """计算两个整数的和。"""
        return cls()(a, b)

    @classmethod
    @tool
    def tool_inside(cls, a: int, b: int = 2):
        """计算两个整数的和。"""
        return cls()(a, b)


class AsyncAdder(Adder):
    """计算两个整数的和。"""

    async def __call__(self, a: int, b: int = 2):
        return a + b

    def method(self, a: int, b: int = 2):
        return a + b


CALLABLES = {
    "function": add,
    "async": add_async,
    "object": Adder(),
    "async object": AsyncAdder(),
    "bound": Adder().method,
    "overriding": AsyncAdder().method,
    "decorated method": Adder().decorated,
    "static": Adder().static,
    "class attribute": Adder().plain,
    "tool on classmethod": Adder.tool_outside,
    "classmethod on tool": Adder.tool_inside,
    "partial": functools.partial(add),
    "async partial": functools.partial(add_async),
    "cached": functools.lru_cache(add),
    "dispatched": functools.singledispatch(add),
    "wrapped": wrap_function(add),
    "wrapped tool": wrap_function(tool(add)),
    "wrapped method": wrap_function(Adder().method),
    "wrapped async": wrap_function(add_async),
    "wrapper without keywords": functools.wraps(add)(lambda *args: add(*args)),
    "wrapper with its own loop": functools.wraps(add_async)(
        lambda **kw: asyncio.run(add_async(**kw))
    ),
}


@pytest.mark.parametrize("case_name", CALLABLES)
def test_every_callable_becomes_the_same_tool(case_name):
    subject = as_tool(CALLABLES[case_name])
    assert subject.description == "计算两个整数的和。"
    assert subject.parameters == {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 2}},
        "required": ["a"],
    }

    async def invoke_in_event_loop():
        return subject.invoke({"a": 1}), await subject.ainvoke({"a": 1, "b": "4"})

    assert subject.run({"a": "3"}) == 5
    assert asyncio.run(invoke_in_event_loop()) == (3, 5)


def test_tool_is_directly_callable():
    assert tool(add)(3, b=4) == Adder().decorated(3, 4) == Adder.decorated(Adder(), 3, 4) == 7


def test_decorated_method_binds_to_each_instance():
    class Shop:
        def __init__(self, city):
            self.city = city

        @tool
        def get_city(self):
            return self.city

    first, second = Shop("杭州").get_city, Shop("成都").get_city
    assert (first.invoke({}), second.invoke({})) == ("杭州", "成都")
    with pytest.raises(ToolDefinitionError, match="from an instance"):
        as_tool(Shop.get_city)


def test_bound_arguments_are_hidden_and_cannot_be_overridden():
    def query(db: sqlite3.Connection, text: str, user: str, **filters: int):
        return db, text, user, filters

    subject = tool(functools.partial(query, "db", user="secret"))
    assert "secret" not in str(subject.schema)
    assert subject.invoke({"text": "x", "year": "7"}) == ("db", "x", "secret", {"year": 7})
    with pytest.raises(ArgumentError, match="'user' is not a parameter"):
        subject.invoke({"text": "x", "user": "root"})


def test_every_kind_of_parameter_is_passed():
    @tool
    def echo_arguments(a: int, /, _, b=1, *rest: float, c: str = "c", **more):
        return a, _, b, rest, c, more

    assert list(echo_arguments.args) == ["a", "b", "rest", "c"]
    assert echo_arguments.invoke({"a": 1, "rest": [2], "d": 4, "_": ""}) == (
        1,
        None,
        1,
        (2.0,),
        "c",
        {"d": 4},
    )


@pytest.mark.parametrize(
    "name",
    ["schema", "config", "args", "title", "model_config", "self", "_x", "城市", "fn", "type"],
)
def test_any_parameter_name_works(name):
    namespace = {}
    exec(f"def echo({name}: str): return {name}", namespace)
    subject = tool(namespace["echo"])
    assert subject.args == {name: {"type": "string"}}
    assert subject.invoke({name: "x"}) == subject(**{name: "x"}) == "x"
    assert subject.args_schema.model_validate({name: "x"}).model_dump(by_alias=True) == {name: "x"}


def test_unpacked_keywords_are_parameters():
    class Filters(TypedDict):
        year: int
        month: NotRequired[int]

    @tool
    def find(**filters: Unpack[Filters]):
        return filters

    assert find.signature == "find(year: integer, month?: integer)"
    assert find.invoke({"year": "2025"}) == {"year": 2025}


def test_mutable_default_is_copied_and_sentinel_is_not():
    unset = object()

    @tool
    def push(item: int, into: list[int] = [], mark=unset):  # noqa: B006
        into.append(item)
        return into, mark

    assert [push.invoke({"item": n}) for n in (1, 2)] == [([1], unset), ([2], unset)]


def test_field_defaults_apply_to_direct_calls_too():
    no_tags = Field(default_factory=list)

    @tool
    def page(size: int = Field(10, description="Rows.", ge=1), tags: list = no_tags):
        return size, tags

    assert page.args["size"] == {
        "type": "integer",
        "minimum": 1,
        "description": "Rows.",
        "default": 10,
    }
    assert page() == page.invoke({}) == (10, [])
    assert page(3) == (3, [])


def test_generator_is_exhausted_within_the_call():
    def count():
        yield from (1, 2)

    async def count_async():
        yield 1

    assert (tool(count).invoke({}), tool(count_async).invoke({})) == ([1, 2], [1])
    with pytest.raises(ToolError, match="stopped"):
        tool(lambda: itertools.count(), name="wait_forever").invoke({})


def test_lambda_around_a_coroutine_is_awaited():
    subject = tool(lambda a: add_async(a), name="add")
    assert subject.invoke({"a": 1}) == asyncio.run(subject.ainvoke({"a": 1})) == 3


@pytest.mark.parametrize(
    "annotation",
    [
        Context,
        Context[int],
        Context[int] | None,
        "Context[Missing]",
        Optional["Context"],
        Annotated[Context, 1],
    ],
)
def test_context_is_hidden_and_supplied(annotation):
    def get_context(name: str, context: annotation):
        return context

    subject = tool(get_context)
    first, second = subject.invoke({"name": "x"}, deps=7), subject.invoke({"name": "x"})
    assert (list(subject.args), subject.takes_context, first.deps) == (["name"], True, 7)
    assert first.idempotency_key != second.idempotency_key
    with pytest.raises(ArgumentError):
        subject.validate({"name": "x", "context": {}})


@pytest.mark.parametrize(("read_only", "error"), [(True, ToolError), (False, UnknownOutcomeError)])
@pytest.mark.parametrize("is_async", [False, True])
def test_invoke_enforces_the_timeout(read_only, error, is_async):
    release = threading.Event()

    async def wait_forever():
        await asyncio.Event().wait()

    subject = tool(
        wait_forever if is_async else lambda: release.wait(),
        name="slow",
        timeout=0.01,
        read_only=read_only,
    )
    with pytest.raises(ToolError, match="did not finish") as caught:
        subject.invoke({})
    release.set()
    assert caught.type is error


@pytest.mark.parametrize(
    "approval",
    [
        lambda a: a > 5,
        lambda b, a: a > b + 3,
        lambda **v: v["a"] > 5,
        lambda v: v["a"] > 5,
        lambda a, /, limit=5: a > limit,
    ],
)
def test_approval_predicate_sees_validated_values(approval):
    subject = tool(add, approval=approval)
    assert [subject.needs_approval(subject.validate({"a": a})) for a in ("5", "6")] == [False, True]


def test_wrapping_a_tool_keeps_its_approval():
    approval_tool = tool(add, approval=lambda b: b == 9, timeout=5)
    wrapped, bound = (
        as_tool(wrap_function(approval_tool)),
        as_tool(functools.partial(approval_tool, b=9)),
    )
    assert (wrapped.approval, wrapped.timeout) == (approval_tool.approval, 5)
    assert bound.needs_approval(bound.validate({"a": 1}))


def test_secret_default_is_used_and_not_shown():
    subject = tool(lambda api_key="sk-1", size=1: api_key, name="fetch")
    assert subject.invoke({}) == "sk-1"
    assert "sk-1" not in str(subject.schema)


@tool
def halve(n: int):
    return n / 2


def test_tool_is_copied_and_pickled_as_a_function_is():
    assert copy.deepcopy(halve) is pickle.loads(pickle.dumps(halve)) is halve


def test_failing_predicate_asks_for_approval():
    assert tool(add, approval=lambda a: 1 / 0).needs_approval({"a": 1, "b": 2})


def connect(conn: sqlite3.Connection): ...


@pytest.mark.parametrize(
    ("item", "options", "text"),
    [
        (lambda x: x, {}, "needs a name"),
        (Adder, {}, "the class Adder"),
        (7, {}, "int value"),
        (connect, {}, r"'conn' of connect \(test_callables.py:\d+\).*no JSON form"),
        (add, {"readonly": True}, "no option 'readonly'"),
        (add, {"timeout": 0}, "positive"),
        (add, {"timeout": float("inf")}, "under 1e9, or None for no limit"),
        (add, {"approval": "yes"}, "approval option of add"),
        (add, {"approval": add_async}, "sync function"),
        (add, {"approval": lambda a, c: True}, r"\(a, b\)"),
    ],
)
def test_invalid_definition_raises_immediately(item, options, text):
    with pytest.raises(ToolDefinitionError, match=text):
        tool(item, **options)


def test_options_of_a_tool_can_be_changed():
    subject = tool(tool(add, approval=True), name="加法")
    assert (subject.name, subject.approval, subject.invoke({"a": 1})) == ("加法", True, 3)
    assert subject.schema["function"]["description"] == "加法: 计算两个整数的和。"


def test_args_schema_is_a_pydantic_model():
    for subject in (tool(add), Tool.from_schema(tool(add).schema)):
        assert issubclass(subject.args_schema, BaseModel)
        assert subject.args_schema(a="3").model_dump() == {"a": 3, "b": 2}
        assert subject.args_schema.model_json_schema()["required"] == ["a"]


def test_fingerprint_covers_schema_and_options_but_not_descriptions():
    def add_with_description(a: Annotated[int, "First."], b: int = 2): ...
    def add_float(a: float, b: int = 2): ...

    assert (
        tool(add).fingerprint
        == tool(add_with_description, timeout=3).fingerprint
        == "13396a35fc3bf5fd"
    )
    others = [
        tool(add_float),
        *(tool(add, **{flag: True}) for flag in ("read_only", "idempotent", "approval")),
    ]
    assert len({subject.fingerprint for subject in (tool(add), *others)}) == 5


def test_plain_tools_import_no_validator():
    script = """
import sys
from typing import Literal
from ferrule.tools import tool
from ferrule.serialization import render_result
@tool
def f(a: int, b: list[str] | None = None, c: Literal["x", "y"] = "x"): return {"a": [a]}
f.schema, render_result(f.invoke({"a": "1"}))
print({"pydantic_core", "asyncio", "jsonschema_rs", "langchain_core"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
