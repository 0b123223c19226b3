"""Downloads, against a hub on loopback. Each runs in a new process, as the hub's client reads
its environment once."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ferrule.local.download import DEFAULT_FILENAME, DEFAULT_REPOSITORY, FALLBACK_REPOSITORY

SCRIPT = """
import time; time.sleep = lambda seconds: None  # Skip the client's retry delays.
from ferrule.local.download import get_model_path
print(get_model_path("").read_text())
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        if "/tree/" in self.path:
            files = [{"type": "file", "path": "m-Q8_0.gguf", "size": 1, "oid": "0"}]
            status, body = 200, json.dumps(files).encode()
        elif DEFAULT_REPOSITORY in self.path:
            status, body = hub.default_status, hub.default_body
        else:
            status, body = 200, b"GGUF fallback"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if hub.truncates_body else body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.truncates_body = [], False
        server.default_status, server.default_body = 200, b"GGUF default"
        server.env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "FERRULE_CACHE": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def start_download(hub):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=hub.env, **pipes)


def run_download(hub):
    return start_download(hub).communicate()


def test_two_processes_download_the_default_model_once(hub):
    outputs = [process.communicate() for process in [start_download(hub), start_download(hub)]]

    assert [stdout for stdout, _ in outputs] == ["GGUF default\n"] * 2
    assert f"Downloading {DEFAULT_REPOSITORY} (0.0 GB)" in outputs[0][1] + outputs[1][1]
    assert sum(method == "GET" and DEFAULT_FILENAME in path for method, path in hub.requests) == 1


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_of_years_does_not_stop_a_download(hub, variable):
    hub.env[variable] = str(10**9)

    assert run_download(hub)[0] == "GGUF default\n"


def test_a_refusal_gives_the_fallback_which_then_needs_no_network(hub):
    hub.default_status = 403
    assert run_download(hub)[0] == "GGUF fallback\n"
    hub.requests.clear()

    stdout, stderr = run_download(hub)

    assert (stdout, hub.requests) == ("GGUF fallback\n", [])
    assert FALLBACK_REPOSITORY in stderr


@pytest.mark.parametrize(
    "fault", [{"default_status": 503}, {"truncates_body": True}, {"default_body": b"<html>"}]
)
def test_a_transient_failure_neither_downgrades_nor_breaks_the_cache(hub, fault):
    healthy = {key: getattr(hub, key) for key in fault}
    vars(hub).update(fault)
    stdout, stderr = run_download(hub)
    assert not stdout
    assert "NetworkError" in stderr and "HF_ENDPOINT" in stderr
    vars(hub).update(healthy)

    assert run_download(hub)[0] == "GGUF default\n"
