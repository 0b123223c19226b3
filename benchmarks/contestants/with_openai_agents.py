import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)


def define_tool(function):
    return agents.function_tool(function).params_json_schema


class Runner:
    def __init__(self, url, functions, read_only=False):
        model = agents.OpenAIChatCompletionsModel("test", AsyncOpenAI(base_url=url, api_key="none"))
        self.agent = agents.Agent(
            "test", model=model, tools=[*map(agents.function_tool, functions)]
        )

    def run(self, prompt):
        return agents.Runner.run_sync(self.agent, prompt, max_turns=10_000).final_output

    async def arun(self, prompt):
        return (await agents.Runner.run(self.agent, prompt, max_turns=10_000)).final_output

    async def astream(self, prompt):
        events = agents.Runner.run_streamed(self.agent, prompt, max_turns=10_000).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return "".join([e.delta async for e in raw if e.type == "response.output_text.delta"])
