"""Measure the CPU time of defining tools, loading OpenAPI documents and validating arguments.

Usage: python benchmarks/tool_definition.py
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel

from ferrule import Agent, tool
from ferrule.openapi import load_tools
from ferrule.testing import ScriptedModel

FUNCTION_SOURCE = '''
def get_forecast_{index}(city: str, days: int = 1, unit: Literal["C", "F"] = "C") -> dict:
    """Return forecast {index}.

    Args:
        city: The name of the city.
        days: The number of days.
    """
'''


class And(BaseModel):
    op: Literal["and"]
    terms: list[And | Or | int]


class Or(BaseModel):
    op: Literal["or"]
    terms: list[And | Or | int]


def print_cpu_time(label, function, *args, call_count=1, **kwargs):
    """Print the minimum of three measurements, per call."""
    durations = []
    for _ in range(3):
        start_time = time.process_time()
        for _ in range(call_count):
            function(*args, **kwargs)
        durations.append((time.process_time() - start_time) / call_count)
    print(f"{label:48}{min(durations) * 1000:10.4f} ms")


def create_functions(count):
    namespace = {"Literal": Literal}
    exec("".join(FUNCTION_SOURCE.format(index=index) for index in range(count)), namespace)
    return [namespace[f"get_forecast_{index}"] for index in range(count)]


def create_document(operation_count):
    """Return a document with a GET and a PUT per resource, and two components in each body."""
    address = {"type": "object", "properties": {key: {"type": "string"} for key in "abcd"}}
    paths, schemas = {}, {"Address": address}
    for index in range(operation_count // 2):
        properties = {key: {"type": "integer", "minimum": 0} for key in "abcde"}
        properties["address"] = {"$ref": "#/components/schemas/Address"}
        schemas[f"Item{index}"] = {"type": "object", "properties": properties}
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/Item{index}"}}}
        paths[f"/items{index}/{{id}}"] = {
            "parameters": [{"name": "id", "in": "path", "schema": {"type": "integer"}}],
            "get": {"parameters": [{"name": "q", "in": "query", "schema": {"type": "string"}}]},
            "put": {"requestBody": {"required": True, "content": content}},
        }
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}


def define_tools(functions):
    return [tool(function) for function in functions]


def create_agent(tools):
    return Agent(ScriptedModel("Done."), tools, tool_search=True)


def run_new_agent(tools):
    create_agent(tools).run("Get the forecast.")


def measure_definition():
    for count in (1_000, 10_000):
        functions = create_functions(count)
        tools = define_tools(functions)
        print_cpu_time(f"Define {count:,} tools", define_tools, functions)
        print_cpu_time(f"Create an agent with {count:,} tools", create_agent, tools)
        print_cpu_time(f"Create and run an agent with {count:,} tools", run_new_agent, tools)


def measure_validation():
    @tool
    def search_rows(query: And | Or): ...

    validate = tool(create_functions(1)[0]).validate
    print_cpu_time("Validate 2 arguments", validate, {"city": "a", "days": 2}, call_count=10_000)
    for depth in (4, 40):
        query = 1
        for _ in range(depth):
            query = {"op": "or", "terms": [query]}
        label = f"Validate a recursive union of depth {depth}"
        print_cpu_time(label, search_rows.validate, {"query": query}, call_count=20)


def measure_openapi(directory):
    for count in (1_000, 10_000):
        for suffix, dump in (("json", json.dumps), ("yaml", yaml.safe_dump)):
            path = directory / f"api.{suffix}"
            path.write_text(dump(create_document(count)))
            label = f"Load {count:,} operations from {suffix.upper()}"
            print_cpu_time(label, load_tools, path, base_url="http://127.0.0.1")


if __name__ == "__main__":
    measure_definition()
    measure_validation()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_openapi(Path(temporary_directory))
