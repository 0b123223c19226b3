"""Tools and assertions that several test modules use."""

import pytest

from ferrule import Context, Model, Paused, tool

API_KEY = "sk-0123456789abcdef"


def create_model(server):
    return Model("openai:test", base_url=server.url, api_key=API_KEY)


@tool(read_only=True)
def get_stock(context: Context, item: str) -> dict:
    """Return the stock count of an item."""
    return {item: context.deps(item)}


def expect_pause(function, *args, **options):
    with pytest.raises(Paused) as pause:
        function(*args, **options)
    return pause.value
