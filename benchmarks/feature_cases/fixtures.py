"""The servers and files that the feature benchmarks share, and the description of one row."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import getsource
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import trustme
from harness import workloads
from harness.functions import add
from harness.server import start_server

from ferrule import Model

MODES = ("run", "arun", "stream", "astream")
measure_mean_time = partial(workloads.measure_mean_time, sample_seconds=0.05)


class Case(NamedTuple):
    label: str
    size: int | None
    """The usual size. The case is also measured at ten times that."""
    measure: Callable[..., float]
    """Takes a column, if the table has several, and a size. Returns seconds."""
    columns: tuple[str, ...] = MODES


class Fixtures(NamedTuple):
    url: str
    https_url: str
    directory: Path
    """Contains `served.py`, which defines the tool `add`."""
    journals: dict[str, object]
    stack: ExitStack


def create_fixtures(stack, postgres_url):
    directory = Path(stack.enter_context(TemporaryDirectory()))
    (directory / "served.py").write_text(f"from ferrule import tool\n@tool\n{getsource(add)}")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "authority.pem")
    os.environ["SSL_CERT_FILE"] = str(directory / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(directory / "server.pem")
    url, _ = stack.enter_context(start_server())
    https_url, _ = stack.enter_context(start_server("--certificate", directory / "server.pem"))
    stack.callback(workloads.async_runner.close)
    journals = {"SQLite": directory / "runs.db", "PostgreSQL": postgres_url}
    journals = {name: target for name, target in journals.items() if target}
    return Fixtures(url, https_url, directory, journals, stack)


def create_model(url, name="openai:test", **options):
    return Model(name, base_url=url, api_key="none", **options)


def get_result(agent, mode, prompt):
    """Return the `Result` of one run through the method `mode`."""

    async def consume_stream(events):
        return [event async for event in events][-1].result

    value = getattr(agent, mode)(prompt)
    if mode == "run":
        return value
    if mode == "stream":
        return list(value)[-1].result
    return workloads.async_runner.run(value if mode == "arun" else consume_stream(value))
