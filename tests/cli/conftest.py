"""The command line is tested in a subprocess with a minimal environment."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
from contextlib import ExitStack, suppress
from textwrap import dedent

import pytest
from support.server import Server

SHOP_SOURCE = """
    from ferrule import tool

    @tool(approval=True)
    def pay(to: str, amount: int) -> str:
        "Pay someone."
        with open("paid.txt", "a") as file:
            file.write(f"{to} {amount}\\n")
        return "paid"
"""


class Terminal:
    """A process whose controlling terminal is a pty, so that Ctrl-C sends SIGINT."""

    def __init__(self, command, **options):
        self._fd, child_fd = pty.openpty()
        fcntl.ioctl(child_fd, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
        self.process = subprocess.Popen(
            command, preexec_fn=lambda: os.login_tty(child_fd), **options
        )
        os.close(child_fd)
        self.raw = b""
        self._search_start = 0

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[ ]?[a-zA-Z]", "", self.raw.decode(errors="ignore"))

    def wait_for_text(self, text):
        while (index := self.text.find(text, self._search_start)) < 0:
            assert select.select([self._fd], [], [], 30)[0], f"no {text!r} in {self.text!r}"
            self.raw += os.read(self._fd, 65536)
        self._search_start = index + len(text)

    def read_remaining_text(self):
        """Return the output from the last match to the exit of the process."""
        with suppress(OSError):  # Linux reports the end of a pty as EIO.
            while data := os.read(self._fd, 65536):
                self.raw += data
        return self.text[self._search_start :]

    def send_keys(self, keys, after=""):
        self.wait_for_text(after)
        os.write(self._fd, keys.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)


class CommandRunner:
    def __init__(self, home, stack):
        self.home = home
        self.directory = home / "work"
        self.directory.mkdir()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "PROMPT_TOOLKIT_NO_CPR": "1",
            "FERRULE_MODEL": "openai:test",
        }
        self._stack = stack

    def start_server(self, *replies, variable="OPENAI_BASE_URL"):
        server = self._stack.enter_context(Server(*replies))
        if variable:
            self.env[variable] = server.url
        return server

    def write_file(self, name, text):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def build_command(self, *args):
        return [sys.executable, "-P", "-m", "ferrule", *args]

    def start_process(self, *args, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.directory, "env": self.env, **pipes, **options}
        process = self._stack.enter_context(subprocess.Popen(self.build_command(*args), **options))
        self._stack.callback(process.kill)
        return process

    def __call__(self, *args, input="", exit_code=0, **options):
        process = self.start_process(*args, **options)
        stdout, stderr = process.communicate(input.encode() if isinstance(input, str) else input)
        completed = subprocess.CompletedProcess(
            args, process.returncode, stdout.decode(), stderr.decode()
        )
        assert "Traceback" not in completed.stderr, completed.stderr
        assert completed.returncode == exit_code, completed.stderr
        return completed

    def open_terminal(self, *args):
        terminal = Terminal(self.build_command(*args), cwd=self.directory, env=self.env)
        self._stack.callback(terminal.close)
        return terminal


@pytest.fixture
def cli(tmp_path):
    with ExitStack() as stack:
        yield CommandRunner(tmp_path, stack)


@pytest.fixture
def read_payments(cli):
    """Write shop.py, and return a function that lists its payments."""
    cli.write_file("shop.py", SHOP_SOURCE)
    ledger = cli.directory / "paid.txt"
    return lambda: ledger.read_text().splitlines() if ledger.exists() else []
