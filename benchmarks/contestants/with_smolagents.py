from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool
from smolagents.models import get_tool_json_schema


def define_tool(function):
    return get_tool_json_schema(tool(function))


class Runner:
    def __init__(self, url, functions, read_only=False):
        model = OpenAIModel("test", api_base=url, api_key="none")
        tools = [*map(tool, functions)]
        self.agent = ToolCallingAgent(tools, model, max_steps=10_000, verbosity_level=LogLevel.OFF)

    def run(self, prompt):
        return self.agent.run(prompt)

    def stream(self, prompt):
        self.agent.stream_outputs = True
        *_, last = self.agent.run(prompt, stream=True)
        return last.output
