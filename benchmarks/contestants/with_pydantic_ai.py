from pydantic_ai import Agent, Tool, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

LIMITS = UsageLimits(request_limit=10_000)


def define_tool(function):
    return Tool(function).tool_def.parameters_json_schema


class Runner:
    def __init__(self, url, functions, read_only=False):
        model = OpenAIChatModel("test", provider=OpenAIProvider(base_url=url, api_key="none"))
        self.agent = Agent(model, tools=functions)

    def run(self, prompt):
        return self.agent.run_sync(prompt, usage_limits=LIMITS).output

    async def arun(self, prompt):
        return (await self.agent.run(prompt, usage_limits=LIMITS)).output

    def stream(self, prompt):
        result = self.agent.run_stream_sync(prompt, usage_limits=LIMITS)
        return "".join(result.stream_text(delta=True, debounce_by=None))

    async def astream(self, prompt):
        async with self.agent.run_stream(prompt, usage_limits=LIMITS) as result:
            texts = result.stream_text(delta=True, debounce_by=None)
            return "".join([text async for text in texts])
