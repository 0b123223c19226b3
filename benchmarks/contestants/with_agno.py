from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.tools.function import Function


def define_tool(function):
    return Function.from_callable(function).to_dict()


class Runner:
    def __init__(self, url, functions, read_only=False):
        model = OpenAIChat(id="test", base_url=url, api_key="none")
        self.agent = Agent(model=model, tools=functions, telemetry=False)

    def run(self, prompt):
        return self.agent.run(prompt).content

    async def arun(self, prompt):
        return (await self.agent.arun(prompt)).content

    def stream(self, prompt):
        events = self.agent.run(prompt, stream=True)
        return "".join(e.content or "" for e in events if e.event == "RunContent")

    async def astream(self, prompt):
        events = self.agent.arun(prompt, stream=True)
        return "".join([e.content or "" async for e in events if e.event == "RunContent"])
