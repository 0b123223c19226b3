"""docs/reference.md lists every public name, parameter and environment variable."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin

import pytest

import ferrule
from ferrule.providers.registry import PROVIDERS

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## )", PAGE, re.M | re.S))
ROWS = {
    (module, name): signature
    for module, section in SECTIONS.items()
    for name, signature in re.findall(r"^\| `([\w.]+)(\(.*?\))?`", section, re.M)
}
PUBLIC_MODULES = ["ferrule", *(f"ferrule.{name}" for name in ferrule._MODULES)]


def resolve_name(module, name):
    if module == "ferrule.trace":
        import_module(f"{module}.{name.partition('.')[0]}")
    return reduce(getattr, name.split("."), import_module(module))


def list_parameters(function):
    """Yield each parameter's name, with the keys of a `**options: Unpack[...]` in its place."""
    for name, parameter in inspect.signature(function).parameters.items():
        if get_origin(parameter.annotation) is Unpack:
            (options,) = get_args(parameter.annotation)
            yield from (get_origin(options) or options).__annotations__
        elif name != "self":
            yield name


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_public_name_has_a_row(module):
    listed = {name for row_module, name in ROWS if row_module == module}

    assert listed
    assert set(getattr(import_module(module), "__all__", ())) - listed == set()


def test_every_row_names_something_that_exists():
    assert all(callable(resolve_name(*row)) for row in ROWS)


def test_every_signature_has_the_real_parameters_in_order():
    documented = {
        row: re.findall(r"(?:^\(|, )\**(\w+)", text) for row, text in ROWS.items() if text
    }
    assert documented.keys() >= {("ferrule", "Agent"), ("ferrule", "Model"), ("ferrule", "tool")}
    del documented["ferrule", "Tool.from_schema"]  # Its options are those of `tool`.

    assert documented == {row: list(list_parameters(resolve_name(*row))) for row in documented}


def test_every_environment_variable_is_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
    variables = set(re.findall(r"\bFERRULE_[A-Z_]+", source))
    variables |= set(re.findall(r'(?:environ\.get|getenv)\("(\w+)"', source))
    for provider in PROVIDERS.values():
        variables |= {provider.url_variable, *provider.key_variables}

    assert variables - set(re.findall(r"`([A-Z_]+)[`=]", PAGE)) == set()
