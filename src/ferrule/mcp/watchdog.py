"""Run a server's command, and kill its process group when it or the parent process exits.

A POSIX script, run as the leader of a new process group: watchdog.py PARENT_PID COMMAND...
Closing stdin is insufficient: a busy server does not detect that its client was killed.
"""

import os
import signal
import subprocess
import sys
import threading
import time


def watch_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        time.sleep(1)
        os.killpg(os.getpid(), signal_number)


def main(parent_pid: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Survive to kill the server's children.
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    threading.Thread(target=watch_parent, args=(parent_pid,), daemon=True).start()
    server.wait()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
