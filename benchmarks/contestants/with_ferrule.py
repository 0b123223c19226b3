from ferrule import Agent, Model, tool


def define_tool(function):
    return tool(function).schema


class Runner:
    def __init__(self, url, functions, read_only=False, model=None, **options):
        model = model or Model("openai:test", base_url=url, api_key="none")
        tools = [tool(each, read_only=True) for each in functions] if read_only else functions
        self.agent = Agent(model, tools, max_steps=10_000, **options)

    def run(self, prompt):
        return self.agent.run(prompt).output

    async def arun(self, prompt):
        return (await self.agent.arun(prompt)).output

    def stream(self, prompt):
        events = self.agent.stream(prompt)
        return "".join(e.text for e in events if e.type == "text" and not e.path)

    async def astream(self, prompt):
        events = self.agent.astream(prompt)
        return "".join([e.text async for e in events if e.type == "text" and not e.path])
