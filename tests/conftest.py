import asyncio
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from support.postgres import journal_target, postgres_server, postgres_url  # noqa: F401

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# A shell's background job ignores SIGINT, and the processes of the Ctrl-C tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["run", "arun", "stream", "astream"])
def run(request):
    """Run an agent to its result, once through each of the four interfaces."""

    async def get_last_event(events):
        return [event async for event in events][-1]

    def run(agent, *args, **options):
        started = getattr(agent, request.param)(*args, **options)
        match request.param:
            case "arun":
                return asyncio.run(started)
            case "stream":
                return list(started)[-1].result
            case "astream":
                return asyncio.run(get_last_event(started)).result
        return started

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where CI has installed every program that tests need, fail a test that skips."""
    report = yield
    if report.skipped and os.environ.get("FERRULE_TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
