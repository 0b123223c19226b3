"""Install each contestant in its own virtual environment, and start processes in it."""

import os
import re
import subprocess
import venv
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from harness.report import ROOT

ENVIRONMENTS_DIRECTORY = Path(
    os.environ.get("BENCHMARK_ENVIRONMENTS") or ROOT / ".venv-bench"
).resolve()


class Contestant(NamedTuple):
    title: str
    category: str
    """One of "ferrule", "floor", "client" (a hand-written loop on a library) and "framework"."""
    requirements: tuple[str, ...] = ()


OPENAI_SDK = "openai==3.80.0"
CONTESTANTS = {
    "ferrule": Contestant("Ferrule", "ferrule"),
    "baseline": Contestant("Ferrule baseline", "ferrule"),
    "stdlib": Contestant("Floor", "floor"),
    "lm15": Contestant("lm15", "client", ("lm15==1.5.0",)),
    "liter_llm": Contestant("liter-llm", "client", ("liter-llm==2.4.0",)),
    "sdk": Contestant("OpenAI SDK", "client", (OPENAI_SDK,)),
    "langchain": Contestant(
        "LangChain",
        "framework",
        ("langchain==1.7.2", "langchain-openai==1.8.11", "langgraph==1.3.7", OPENAI_SDK),
    ),
    "pydantic_ai": Contestant(
        "Pydantic AI", "framework", ("pydantic-ai-slim[openai]==2.86.0", OPENAI_SDK)
    ),
    "openai_agents": Contestant(
        "OpenAI Agents", "framework", ("openai-agents==0.32.0", OPENAI_SDK)
    ),
    "smolagents": Contestant("smolagents", "framework", ("smolagents[openai]==1.26.2", OPENAI_SDK)),
    "agno": Contestant("Agno", "framework", ("agno==3.3.11", OPENAI_SDK)),
}
# Contestants inherit nothing else, so no key, proxy or tracing address reaches them.
ENVIRONMENT_VARIABLES = {
    "PATH": os.defpath,
    "HOME": str(ENVIRONMENTS_DIRECTORY),
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@cache
def _install_uv():
    directory = ENVIRONMENTS_DIRECTORY / "uv"
    if not (directory / "bin/uv").exists():
        venv.create(directory, with_pip=True)
        subprocess.run([directory / "bin/pip", "install", "--quiet", "uv"], check=True)
    return directory / "bin/uv"


def _install_packages(name, arguments):
    """Make the environment contain exactly these packages and their dependencies."""
    directory = ENVIRONMENTS_DIRECTORY / name
    if not directory.exists():
        venv.create(directory, symlinks=True)
    if arguments:
        options = ["--quiet", "--exact", "--compile-bytecode", "--python", directory]
        subprocess.run([_install_uv(), "pip", "install", *options, *arguments], check=True)


def install_peer(name):
    requirements = CONTESTANTS[name].requirements
    marker = ENVIRONMENTS_DIRECTORY / name / "installed.txt"
    if not marker.exists() or tuple(marker.read_text().split()) != requirements:
        _install_packages(name, requirements)
        marker.write_text("\n".join(requirements))


def install_ferrule(name, source):
    """Build and install Ferrule from `source`, a directory or a git revision."""
    with TemporaryDirectory() as directory:
        if not Path(source).is_dir():
            archive = subprocess.check_output(["git", "archive", "--", source], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
            source = directory
        _install_packages(name, ["--reinstall-package", "ferrule", Path(source).resolve()])


def measure_installed_bytes(name, include_bytecode):
    paths = (ENVIRONMENTS_DIRECTORY / name).glob("lib/*/site-packages/**/*")
    files = (path for path in paths if path.is_file())
    return sum(file.stat().st_size for file in files if include_bytecode or file.suffix != ".pyc")


def start_python(name, *arguments, **options):
    command = [ENVIRONMENTS_DIRECTORY / name / "bin/python", *arguments]
    return subprocess.Popen(
        command, cwd=ROOT / "benchmarks", env=ENVIRONMENT_VARIABLES, text=True, **options
    )


def measure_peak_memory(name, script):
    """Return the peak bytes of `script` on Linux, where ru_maxrss includes the parent's memory."""
    script += "print(open('/proc/self/status').read())"
    status, _ = start_python(name, "-c", script, stdout=subprocess.PIPE).communicate()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def wait_for_usage(process):
    """Wait for `process` to succeed, and return its CPU seconds and peak memory in bytes."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    unit = 1 if os.uname().sysname == "Darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit
