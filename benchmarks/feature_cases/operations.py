"""The time of whole operations: large agents, conversations, file tools and commands."""

import subprocess
import time
import uuid
from functools import cache, partial
from statistics import median

from contestants.with_ferrule import Runner
from feature_cases.fixtures import Case, create_model, get_result, measure_mean_time
from feature_cases.runs import FERRULE
from harness.environments import wait_for_usage
from harness.functions import TEN_FUNCTIONS, add
from tool_definition import create_functions
from tool_search import load_bfcl

from ferrule import Agent, Tool, tool
from ferrule.testing import ScriptedModel, call
from ferrule.toolbox import files

TURNS_PER_SAMPLE = 10


def generate_agent_cases(fixtures):
    def measure_first_run(tool_count):
        functions, start_time = create_functions(tool_count), time.process_time()
        agent = Agent(create_model(fixtures.url), functions, tool_search=True)
        assert agent.run("job add 1 7").output == "Answer 7."
        return time.process_time() - start_time

    specialist = Agent(create_model(fixtures.url), name="specialist", description="Knows a lot.")
    supervisor = Agent(create_model(fixtures.url), [specialist])

    def measure_wall_time(mode, agent_count):
        def run_supervisor():
            result = get_result(supervisor, mode, f"job delegate_all {agent_count} 7")
            assert result.output == "Answer 7."

        return measure_mean_time(run_supervisor, time.perf_counter)

    yield Case("An agent from new functions, and its first run (tools)", 1000, measure_first_run)
    for mode in "run", "arun":
        label = f"Wall time of concurrent sub-agents of 100 ms each, `{mode}` (sub-agents)"
        yield Case(label, 4, partial(measure_wall_time, mode))
    for name, journal in fixtures.journals.items():
        label = f"A turn of 8 calls with a 2,000-token window, {name} journal (earlier turns)"
        yield Case(label, 50, partial(measure_turn, journal))


@cache
def create_conversation(journal, turn_count):
    """Return a function that adds a turn to a conversation of `turn_count` turns."""
    conversation, tools = uuid.uuid4().hex, [tool(add, read_only=True)]
    responses = [[call("add", a=1, b=index) for index in range(8)], "Done."]
    model = ScriptedModel(*responses * (turn_count + 100 * TURNS_PER_SAMPLE))
    agent = Agent(model, tools, journal=journal, context_window=2000)

    def run_turn():
        assert len(agent.run("Go", conversation=conversation).calls) == 8
        model.requests.clear()

    for _ in range(turn_count):
        run_turn()
    return run_turn


def measure_turn(journal, turn_count):
    run_turn, start_time = create_conversation(journal, turn_count), time.process_time()
    for _ in range(TURNS_PER_SAMPLE):
        run_turn()
    return (time.process_time() - start_time) / TURNS_PER_SAMPLE


def generate_file_cases(fixtures):
    directory = fixtures.directory
    read_file, write_file, list_files = files(directory)

    def measure_read(encoding, megabytes):
        path = directory / f"{encoding}-{megabytes}.txt"
        if not path.exists():
            block = ("垫圈在九号货架。 Washers are in aisle nine.\n" * 100).encode(encoding)
            path.write_bytes(block * (megabytes * 10**6 // len(block)))
        return measure_mean_time(partial(read_file, path.name, page=megabytes * 50))

    def measure_write(megabytes):
        text = "Aisle 90.\n" * 10**5 * megabytes
        return measure_mean_time(partial(write_file, "written.txt", text))

    def measure_listing(count):
        (directory / str(count)).mkdir(exist_ok=True)
        for number in range(count):
            (directory / f"{count}/{number}.txt").touch()
        return measure_mean_time(partial(list_files, str(count)))

    for encoding in "UTF-8", "GBK":
        label = f"`read_text_file`, a late page of {encoding} (MB)"
        yield Case(label, 10, partial(measure_read, encoding))
    yield Case("`write_text_file` (MB)", 10, measure_write)
    yield Case("`list_files` (files)", 500, measure_listing)


def generate_command_cases(fixtures):
    journal = str(fixtures.directory / "commands.db")
    variables = {"OPENAI_BASE_URL": fixtures.url, "FERRULE_JOURNAL": journal}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)

    def measure_command(*arguments):
        command = [FERRULE, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=fixtures.directory, env=variables, **streams)
        return wait_for_usage(process)[0]

    def measure_ask(options, step_count):
        options = *options, "-m", "openai:test", "-t", "served.py", "--max-steps", step_count
        return measure_command("ask", *options, f"job add {step_count} 7")

    def measure_show(options, step_count):
        agent = Runner(fixtures.url, TEN_FUNCTIONS, journal=journal).agent
        agent.run(f"job add {step_count} 7", run_id=f"{step_count}-steps")
        return measure_command("show", f"{step_count}-steps", *options)

    yield Case("`ferrule --help`", None, lambda size: measure_command("--help"))
    yield Case("`ferrule ask -q` (steps)", 2, partial(measure_ask, ["-q"]))
    yield Case("`ferrule ask`, which loads the price table (steps)", 2, partial(measure_ask, []))
    yield Case("`ferrule show` (steps)", 100, partial(measure_show, []))
    yield Case("`ferrule show --html` (steps)", 100, partial(measure_show, ["--html"]))


def compare_request_sizes(url):
    """Compare first requests with and without search, over 300 real tools."""
    tools, questions = load_bfcl()
    tools = [Tool.from_schema(each.schema, print) for each in tools[:300]]
    names = {each.name for each in tools}
    prompts = [f"{text} job request_size 0 0" for _, text, name in questions if name in names]
    full_size, search_size = (
        median(int(agent.run(prompt).output) for prompt in prompts)
        for agent in (Agent(create_model(url), tools, tool_search=each) for each in (False, True))
    )
    return (
        f"With 300 tools, the median first request is {full_size:,.0f} bytes, and "
        f"{search_size:,.0f} with tool search: {full_size / search_size:.1f} times smaller "
        f"({len(prompts)} questions)."
    )
