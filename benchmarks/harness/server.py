"""The loopback model, in a separate process so that its CPU is never counted."""

import argparse
import asyncio
import json
import random
import re
import socket
import ssl
import struct
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from harness.protocols import ENCODERS_BY_PATH
from harness.script import WrongResultError, get_next_turn

FAULTS = ("reset", "429", "500", "truncated")
LENGTH_PATTERN = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
STREAM_PATTERN = re.compile(rb'"stream": ?true|"incremental_output": ?true')


@contextmanager
def start_server(*options):
    """Yield the server's URL, and request counts by outcome that are filled in on exit."""
    command = [sys.executable, "-m", "harness.server", *map(str, options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    request_counts = Counter()
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as server:
        try:
            yield server.stdout.readline().strip(), request_counts
        finally:
            request_counts.update(json.loads(server.communicate("stop\n")[0] or "{}"))
    if request_counts["wrong_result"]:
        raise WrongResultError(
            f"{request_counts['wrong_result']} requests contained a wrong tool result"
        )


def encode_json_response(status, data, headers=""):
    body = json.dumps(data).encode()
    header_block = f"HTTP/1.1 {status} Reply\r\nContent-Type: application/json\r\n{headers}"
    return f"{header_block}Content-Length: {len(body)}\r\n\r\n".encode() + body


def encode_event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    text = f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(text), text)


def build_response(header_block, body):
    """Return the parts of the response, and the seconds to spread them over."""
    turn = get_next_turn(body)
    path = header_block.split()[1].decode()
    data, events, final_events = ENCODERS_BY_PATH[path.rpartition("/")[2]](turn)
    if not STREAM_PATTERN.search(body):
        return [encode_json_response(200, data)], turn.duration
    parts = [*map(encode_event, events)]
    header_block = (
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"
    )
    parts[:2] = [header_block + b"\r\n" + b"".join(parts[:2])]
    parts[-1] += b"".join(map(encode_event, final_events)) + b"0\r\n\r\n"
    return parts, turn.duration


async def send_parts(writer, parts, duration):
    started_at = time.monotonic()
    for number, part in enumerate(parts if duration else [b"".join(parts)], 1):
        if duration:
            await asyncio.sleep(started_at + duration * number / len(parts) - time.monotonic())
        writer.write(part)
        await writer.drain()


async def handle_connection(failure_rate, request_counts, reader, writer):
    with suppress(OSError, asyncio.IncompleteReadError):  # A client may disconnect.
        while True:
            header_block = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(LENGTH_PATTERN.search(header_block)[1]))
            outcome = random.choice(FAULTS) if random.random() < failure_rate else "answered"
            try:
                parts, duration = build_response(header_block, body)
            except WrongResultError as error:
                outcome, duration = "wrong_result", 0
                parts = [encode_json_response(400, {"error": {"message": str(error)}})]
            request_counts[outcome] += 1
            if outcome == "reset":
                no_linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(*no_linger)
                break
            if outcome == "truncated":
                data = b"".join(parts)
                writer.write(data[: random.randrange(1, len(data))])
                break
            if outcome in ("429", "500"):
                retry_header = "Retry-After: 0\r\n" if outcome == "429" else ""
                parts = [
                    encode_json_response(
                        outcome, {"error": {"message": "Try again."}}, retry_header
                    )
                ]
            await send_parts(writer, parts, duration)
    writer.close()


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--failure-rate", type=float, default=0, help="the fraction of requests that fail"
    )
    parser.add_argument("--certificate", help="a PEM file with its key, to serve HTTPS")
    options = parser.parse_args()
    ssl_context, request_counts = None, Counter()
    if options.certificate:
        ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        ssl_context.load_cert_chain(options.certificate)
    handler = partial(handle_connection, options.failure_rate, request_counts)
    server = await asyncio.start_server(
        handler, "127.0.0.1", 0, ssl=ssl_context, backlog=4096, limit=2**24
    )
    port = server.sockets[0].getsockname()[1]
    print(f"{'https' if ssl_context else 'http'}://127.0.0.1:{port}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    print(json.dumps(request_counts), flush=True)
    # Connections that clients keep alive are cancelled at exit.
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)


if __name__ == "__main__":
    asyncio.run(main())
