import json

import pytest
from support.server import Server, create_completion

from ferrule import Agent, Model, Paused, Tool, UsageError, tool
from ferrule.testing import ScriptedModel, call

NOUNS = "order invoice ticket server flight hotel recipe song photo loan".split()  # noqa: SIM905
VERBS = "create delete list update archive export".split()  # noqa: SIM905
REGIONS = ["north", "south", "east", "west", "central"]


def create_catalog():
    def create_tool(name, description):
        parameters = {"type": "object", "properties": {"id": {"type": "string"}}}
        schema = {"name": name, "description": description, "parameters": parameters}
        return Tool.from_schema(schema, lambda id="": name)

    return [
        create_tool(f"{verb}_{noun}_{region}", f"{verb.title()} one {noun} in the {region} region.")
        for noun in NOUNS
        for verb in VERBS
        for region in REGIONS
    ]


@tool(approval=True)
def weather(city: str):
    """查询城市的天气预报。"""
    return "晴"


def get_offered_names(request):
    return [each.name for each in request.tools]


def test_300_tools_make_a_request_20_times_smaller():
    with Server(create_completion("Hello.")) as server:
        model = Model("openai:m", base_url=server.url)
        for search in (False, True):
            Agent(model, create_catalog(), tool_search=search).run("Export the invoice in the west")

    everything, few = (request.body for request in server.requests)
    assert len(everything) > 20 * len(few)
    assert b"export_invoice_west" in few


def test_found_tools_join_the_end_of_the_active_set_and_survive_a_resume(run, tmp_path):
    tools, journal = [*create_catalog(), weather], tmp_path / "runs.db"
    model = ScriptedModel(call("find_tools", query="天气"), call("weather", city="成都"))
    with pytest.raises(Paused) as pause:
        run(Agent(model, tools, tool_search=True, journal=journal), "Book a hotel", run_id="r")

    later = ScriptedModel("晴")
    agent = Agent(later, tools, tool_search=True, journal=journal)
    agent.resume("r", approve=[pause.value.calls[0].id])

    first, second = map(get_offered_names, model.requests)
    assert "weather" not in first
    assert second[: len(first) + 1] == [*first, "weather"]
    assert get_offered_names(later.requests[0]) == second


def test_paging_reaches_every_tool_within_the_limit():
    pages = [call("find_tools", query="无关", page=page) for page in range(1, 31)]
    model = ScriptedModel(*pages, "Done.")

    Agent(model, create_catalog(), tool_search=True, max_steps=31).run("Hi")

    assert len({name for request in model.requests for name in get_offered_names(request)}) == 301
    assert max(len(request.tools) for request in model.requests) == 41


@pytest.mark.parametrize("dialect", ["react", "json"])
def test_it_works_in_a_text_dialect(dialect):
    actions = [("find_tools", "song archive"), ("archive_song_east", {"id": "1"}), ("final", "Ok")]
    model = ScriptedModel(*(json.dumps({"action": a, "input": i}) for a, i in actions))

    result = Agent(model, create_catalog(), tool_search=True, dialect=dialect).run("Delete a loan")

    prompts = [request.messages[0].content for request in model.requests]
    assert ["archive_song_east" in prompt for prompt in prompts] == [False, True, True]
    assert result.calls[1].result == "archive_song_east"


@pytest.mark.parametrize(
    ("count", "window", "on"), [(300, None, False), (300, 8000, True), (5, 8000, False)]
)
def test_the_default_turns_on_only_when_the_tools_do_not_fit(count, window, on):
    model = ScriptedModel("Hello.", context_window=window)

    Agent(model, create_catalog()[:count]).run("Hi")

    assert ("find_tools" in get_offered_names(model.requests[0])) == on


def test_the_default_respects_the_providers_limit():
    with Server(create_completion("Hello.")) as server:
        Agent(Model("openai:m", base_url=server.url), create_catalog()).run("Hi")

    assert len(server.requests[0].json["tools"]) == 11


def test_the_ranking_can_be_replaced(run):
    model = ScriptedModel("Hello.")

    run(Agent(model, create_catalog(), tool_search=lambda query, tools, k: tools[::-1][:k]), "Hi")

    assert get_offered_names(model.requests[0])[1] == "export_loan_central"
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        run(Agent(model, create_catalog(), tool_search=lambda query, tools, k: 1 / 0), "Hi")
