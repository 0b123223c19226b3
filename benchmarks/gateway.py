"""Compare `ferrule gateway` with LiteLLM's proxy and forge, against a scripted loopback upstream.

    python benchmarks/gateway.py [--no-peers] [--write]

It needs Linux, and `python3.14` for the peers, which it installs on first use.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import secrets
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness.environments import ENVIRONMENT_VARIABLES, ENVIRONMENTS_DIRECTORY
from harness.report import ROOT, describe_machine, format_number, format_table, publish_section

PEER_REQUIREMENTS = {"litellm": "litellm[proxy]==1.117.1", "forge": "forge-guardrails==0.10.0"}
TITLES = {"ferrule": "Ferrule", "forge": "forge 0.10.0", "litellm": "LiteLLM 1.117.1"}
API_KEY = f"sk-{secrets.token_hex(32)}"
"""LiteLLM requires a key, so Ferrule checks one too."""
GATEWAY_VARIABLES = ENVIRONMENT_VARIABLES | {
    "FERRULE_GATEWAY_TOKEN": API_KEY,
    "LITELLM_MASTER_KEY": API_KEY,
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}
ROUND_COUNT, ROUND_SECONDS = 5, 1.0
STREAM_COUNT, WAVE_COUNT, WAVE_CHUNK_COUNT = 500, 10, 50
FIRST_TOKEN = b"Checking"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{i}", "description": "Get a forecast.", "parameters": SCHEMA},
    }
    for i in range(10)
]
CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "tool_3", "arguments": '{"city": "Oslo", "days": 2}'},
}


def build_request(question, stream=False, turn_count=0):
    messages = [{"role": "user", "content": question}]
    for index in range(turn_count):
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [CALL | {"id": f"id_{index}"}]},
            {"role": "tool", "tool_call_id": f"id_{index}", "content": "A line of text.\n" * 100},
        ]
    body = json.dumps({"model": "test", "messages": messages, "tools": TOOLS, "stream": stream})
    return (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {API_KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


WORKLOADS = {
    "Plain": build_request("Weather?"),
    "50 turns": build_request("Weather?", turn_count=50),
    "Burst stream": build_request("Weather?", stream=True),
    "Paced stream": build_request("paced", stream=True),
}


def encode_completion(object_type, **choice):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    fields = {"id": "c", "object": object_type, "created": 1, "model": "test"}
    fields |= {"usage": usage} if choice["finish_reason"] else {}
    return json.dumps(fields | {"choices": [{"index": 0, **choice}]}).encode()


def encode_chunk(delta, finish_reason=None):
    data = encode_completion("chat.completion.chunk", delta=delta, finish_reason=finish_reason)
    return frame_chunk(b"data: %b\n\n" % data)


def frame_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


PLAIN_BODY = encode_completion(
    "chat.completion",
    message={"role": "assistant", "content": None, "tool_calls": [CALL]},
    finish_reason="tool_calls",
)
FIRST_CHUNK = encode_chunk({"role": "assistant", "content": FIRST_TOKEN.decode()})
TEXT_CHUNK = encode_chunk({"content": " word"})
LAST_CHUNKS = (
    encode_chunk({"tool_calls": [{"index": 0, **CALL}]})
    + encode_chunk({}, "tool_calls")
    + frame_chunk(b"data: [DONE]\n\n")
    + frame_chunk(b"")
)


async def read_head(reader):
    """Return the head of an HTTP message, and its Content-Length or None."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: *(\d+)", head)
    return head, length and int(length[1])


async def serve_upstream(barrier, reader, writer):
    """Answer each request with one call. A stream has 20 text chunks before it."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            _, length = await read_head(reader)
            body = await reader.readexactly(length or 0)
            writer.write(b"HTTP/1.1 200 OK\r\n")
            if not re.search(rb'"stream": ?true', body):
                head = b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
                writer.write(head % len(PLAIN_BODY) + PLAIN_BODY)
                continue
            head = b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            if b"Weather?" in body:
                writer.write(head + FIRST_CHUNK + TEXT_CHUNK * 19 + LAST_CHUNKS)
                continue
            writer.write(head + FIRST_CHUNK)
            if is_wave := b"concurrent" in body:
                await barrier.wait()  # Every stream of the wave is now open.
            for _ in range(WAVE_CHUNK_COUNT if is_wave else 19):
                await asyncio.sleep(0.001)
                writer.write(TEXT_CHUNK)
            writer.write(LAST_CHUNKS)
    writer.close()


async def send_request(connection, request):
    """Return the seconds to the first token, or to the whole body if it comes no earlier."""
    reader, writer = connection
    start_time, first_token_time = time.perf_counter(), None
    writer.write(request)
    head, length = await read_head(reader)
    body = await reader.readexactly(length or 0)
    while length is None and (size := int(await reader.readline(), 16)):
        body += await reader.readexactly(size + 2)
        if not first_token_time and FIRST_TOKEN in body:
            first_token_time = time.perf_counter()
    if length is None:
        await reader.readline()
    seconds = (first_token_time or time.perf_counter()) - start_time
    if b" 200 " not in head or b"Oslo" not in body:
        raise RuntimeError(f"The response has no call: {head + body!r:.500}")
    return seconds


async def send_requests(port, request, duration):
    """Send `request` repeatedly for `duration` seconds, and return each first token's delay."""
    deadline, delays, connection = time.monotonic() + duration, [], None
    while not delays or time.monotonic() < deadline:
        if connection:
            # forge closes the connection after each response.
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                delays.append(await send_request(connection, request))
                continue
            connection[1].close()
        connection = await asyncio.open_connection("127.0.0.1", port)
        delays.append(await send_request(connection, request))
    connection[1].close()
    return delays


def install_peer(name):
    directory = ENVIRONMENTS_DIRECTORY / name
    if not directory.exists():
        subprocess.run(["python3.14", "-m", "venv", directory], check=True)
    pip_command = [directory / "bin/pip", "install", "--quiet", PEER_REQUIREMENTS[name]]
    subprocess.run(pip_command, check=True)
    return directory / "bin"


def build_command(name, upstream_origin, directory):
    if name == "ferrule":
        return [sys.executable, "-m", "ferrule", "gateway", "-m", "openai:test"]
    if name == "forge":
        options = ["--backend", "openai", "--no-serialize", "--backend-url", upstream_origin]
        return [install_peer(name) / "python", "-m", "forge.proxy", *options]
    params = {"model": "openai/test", "api_base": f"{upstream_origin}/v1", "api_key": "unused"}
    config = {"model_list": [{"model_name": "test", "litellm_params": params}]}
    Path(directory, "config.yaml").write_text(json.dumps(config))
    return [install_peer(name) / "litellm", "--config", "config.yaml"]


async def start_gateway(name, upstream_origin, stack):
    """Return the process and its port, once it has answered each workload."""
    directory = stack.enter_context(TemporaryDirectory())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log_file = stack.enter_context(Path(directory, "log.txt").open("w"))  # noqa: SIM115
    command = build_command(name, upstream_origin, directory)
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        cwd=directory,
        env=GATEWAY_VARIABLES | {"OPENAI_BASE_URL": f"{upstream_origin}/v1"},
        stdout=log_file,
        stderr=log_file,
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    while process.poll() is None:
        with suppress(ConnectionRefusedError):
            for request in WORKLOADS.values():
                await send_requests(port, request, ROUND_SECONDS)
            return process, port
        await asyncio.sleep(0.2)
    raise RuntimeError(f"{name} exited: {Path(log_file.name).read_text()[-2000:]}")


def read_cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_megabytes(process, field="VmRSS"):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


async def compare_gateways(gateways, upstream_port):
    cpu_seconds, delays = defaultdict(float), defaultdict(list)
    for _ in range(ROUND_COUNT):  # Interleaved, so that a change of load affects all alike.
        delays["direct"] += await send_requests(
            upstream_port, WORKLOADS["Paced stream"], ROUND_SECONDS
        )
        for workload, request in WORKLOADS.items():
            for name, (process, port) in gateways.items():
                cpu_seconds[name, workload] -= read_cpu_seconds(process)
                delays[name, workload] += await send_requests(port, request, ROUND_SECONDS)
                cpu_seconds[name, workload] += read_cpu_seconds(process)
    cpu_ms = {key: seconds * 1000 / len(delays[key]) for key, seconds in cpu_seconds.items()}
    rows = []
    for name, (process, _) in gateways.items():
        added_ms = (median(delays[name, "Paced stream"]) - median(delays["direct"])) * 1000
        values = [*(cpu_ms[name, each] for each in WORKLOADS), added_ms, read_megabytes(process)]
        rows.append([TITLES[name], *map(format_number, values)])
    if peers := gateways.keys() - {"ferrule"}:
        ratios = [
            min(cpu_ms[p, each] for p in peers) / cpu_ms["ferrule", each] for each in WORKLOADS
        ]
        rows.append(["Better peer / Ferrule", *(f"{ratio:.1f}x" for ratio in ratios), "", ""])
    header = [f"{workload} (CPU ms)" for workload in WORKLOADS]
    return format_table(["Gateway", *header, "Added to first token (ms)", "Memory (MB)"], rows)


async def measure_concurrency(process, port):
    request, peaks = build_request("concurrent", stream=True), []
    for _ in range(WAVE_COUNT):
        await asyncio.gather(*(send_requests(port, request, 0) for _ in range(STREAM_COUNT)))
        peaks.append(read_megabytes(process, "VmHWM"))
    return (
        f"Ferrule's peak memory in MB after each of {WAVE_COUNT} waves of {STREAM_COUNT} "
        f"concurrent streams: {', '.join(f'{peak:.0f}' for peak in peaks)}."
    )


async def run_benchmark(names):
    handler = partial(serve_upstream, asyncio.Barrier(STREAM_COUNT))
    upstream = await asyncio.start_server(handler, "127.0.0.1", 0, backlog=2048)
    port = upstream.sockets[0].getsockname()[1]
    with ExitStack() as stack:
        gateways = {n: await start_gateway(n, f"http://127.0.0.1:{port}", stack) for n in names}
        comparison = await compare_gateways(gateways, port)
        load = f"The load average was {os.getloadavg()[0]:.1f}."
        concurrency = await measure_concurrency(*gateways["ferrule"])
    return f"{comparison}\n\n{concurrency}\n\n{describe_machine()} {load}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--no-peers", action="store_true", help="measure only Ferrule")
    parser.add_argument("--write", action="store_true", help="update docs/gateway.md")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    text = asyncio.run(run_benchmark(["ferrule"] if arguments.no_peers else TITLES))
    publish_section("gateway", text, arguments.write, ROOT / "docs/gateway.md")


if __name__ == "__main__":
    main()
