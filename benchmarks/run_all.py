"""Fill in every table of docs/benchmarks.md. Needs PostgreSQL's `initdb` and `pg_ctl` on PATH."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from harness.postgres import start_postgres


def run_script(name, *arguments):
    """Run one benchmark with `--write`, and return whether it succeeded."""
    start_time = time.monotonic()
    command = [sys.executable, Path(__file__).with_name(name), *arguments, "--write"]
    exit_code = subprocess.call(command)
    print(
        f"{name}: exit code {exit_code} after {time.monotonic() - start_time:.0f} s\n", flush=True
    )
    return exit_code == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="also print the ratios to this Ferrule revision")
    options = parser.parse_args()
    with start_postgres() as url:
        statuses = [
            run_script("compare.py", *["--baseline", options.baseline] * bool(options.baseline)),
            run_script("features.py", "--postgres", url),
            run_script("soak.py", "--postgres", url),
            run_script("crashes.py", "--kills", "100"),
            run_script("crashes.py", "--kills", "100", "--postgres", url),
        ]
    sys.exit(not all(statuses))


if __name__ == "__main__":
    main()
