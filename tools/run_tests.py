"""Run pytest once for each database, two at a time. Arguments that it doesn't know go to pytest."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tools.servers import DATABASE_SERVERS, ServerError


def installed_databases() -> list[str]:
    names = []
    for name, server in DATABASE_SERVERS.items():
        try:
            server.programs()
        except ServerError as error:
            print(f"Not testing on {name}: {error}")
        else:
            names.append(name)
    return names


def run_pytest(database: str, arguments: list[str], *, live: bool) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", f"--db={database}", *arguments]
    output = None if live else subprocess.PIPE
    return subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, text=True, check=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--db", action="append", choices=DATABASE_SERVERS, help="default: all installed")
    options, arguments = parser.parse_known_args()
    first, *others = options.db or installed_databases()
    sys.stdout.flush()

    # The first run shows its progress; the others' output waits its turn.
    with ThreadPoolExecutor(1) as pool:
        background = pool.map(partial(run_pytest, arguments=arguments, live=False), others)
        try:
            codes = {first: run_pytest(first, arguments, live=True).returncode}
            for name, run in zip(others, background, strict=True):
                print(f"\n{run.stdout}", end="", flush=True)
                codes[name] = run.returncode
        finally:
            pool.shutdown(cancel_futures=True)

    outcomes = {0: "passed", 5: "no tests"}  # pytest's exit codes
    print("\n" + ", ".join(f"{name}: {outcomes.get(code, 'FAILED')}" for name, code in codes.items()))
    return 0 if 0 in codes.values() and set(codes.values()) <= outcomes.keys() else 1


if __name__ == "__main__":
    sys.exit(main())
