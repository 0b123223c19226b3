"""Send model requests through the HTTP transport, in this process or in a child process."""

import asyncio
import ssl
import subprocess
import sys
import time

from support.server import create_chunk, create_completion

from ferrule.messages import Message
from ferrule.providers.backend import ModelRequest
from ferrule.providers.http_backend import HTTPBackend

HI = create_completion("Hi")
TEXT_CHUNK, FINAL_CHUNK = create_chunk({"content": "Hi"}), create_chunk({}, "stop")

_SCRIPT_PRELUDE = """
import os, sys
from ferrule.providers.backend import ModelRequest
from ferrule.providers.http_backend import HTTPBackend
backend, request = HTTPBackend("openai", "test", base_url=sys.argv[1]), ModelRequest([])
def complete(): return list(backend.stream(request))[-1][-1].content
async def acomplete(): return [batch async for batch in backend.astream(request)][-1][-1].content
"""


class NoReaderEventLoop(asyncio.SelectorEventLoop):
    """Refuses to watch sockets, as Windows' default ProactorEventLoop does."""

    def add_reader(self, *args):
        raise NotImplementedError

    add_writer = remove_reader = remove_writer = add_reader


def create_backend(server, **options):
    return HTTPBackend("openai", "test", **{"base_url": server.url, "api_key": "none"} | options)


def create_request():
    return ModelRequest([Message("user", "Hello")])


def complete_blocking(backend):
    return list(backend.stream(create_request()))[-1][-1].content


async def complete_async(backend):
    return [batch async for batch in backend.astream(create_request())][-1][-1].content


def repeat_forever(first, repeated):
    yield first
    while True:
        time.sleep(0.01)
        yield repeated


def create_server_context(authority, hostname="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(hostname).configure_cert(context)
    return context


def start_script(server, code, setup=""):
    """Run `code` in a child process that defines `backend`, `complete` and `acomplete`."""
    script = setup + _SCRIPT_PRELUDE + code
    command = [sys.executable, "-u", "-W", "always::ResourceWarning", "-c", script, server.url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_script(server, code, setup=""):
    """Return the stdout of a script that must succeed with nothing on stderr."""
    with start_script(server, code, setup) as process:
        try:
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, stderr) == (0, "")
    return stdout
