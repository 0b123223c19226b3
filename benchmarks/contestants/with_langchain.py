from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI

CONFIG = {"recursion_limit": 10_000}


def define_tool(function):
    return convert_to_openai_tool(tool(function, parse_docstring=True))


def build_input(prompt):
    return {"messages": [{"role": "user", "content": prompt}]}


class Runner:
    def __init__(self, url, functions, read_only=False):
        model = ChatOpenAI(model="test", base_url=url, api_key="none")
        self.agent = create_agent(model, [tool(each, parse_docstring=True) for each in functions])

    def run(self, prompt):
        return self.agent.invoke(build_input(prompt), CONFIG)["messages"][-1].content

    async def arun(self, prompt):
        return (await self.agent.ainvoke(build_input(prompt), CONFIG))["messages"][-1].content

    def stream(self, prompt):
        chunks = self.agent.stream(build_input(prompt), CONFIG, stream_mode="messages")
        return "".join(chunk.content for chunk, _ in chunks if chunk.type != "tool")

    async def astream(self, prompt):
        chunks = self.agent.astream(build_input(prompt), CONFIG, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks if chunk.type != "tool"])
