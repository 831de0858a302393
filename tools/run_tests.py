"""Run pytest once for each database, two at a time. Arguments that it doesn't know go to pytest."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tools.servers import DATABASE_SERVERS, ServerError


def missing_databases() -> dict[str, str]:
    """Return the databases that can't be tested on here, each with the reason."""
    missing = {}
    for name, server in DATABASE_SERVERS.items():
        try:
            server.programs()
        except ServerError as error:
            missing[name] = str(error)
    return missing


def run_pytest(database: str, arguments: list[str], *, live: bool) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", f"--db={database}", *arguments]
    output = None if live else subprocess.PIPE
    return subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, text=True, check=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--db", action="append", choices=DATABASE_SERVERS, help="default: all installed")
    options, arguments = parser.parse_known_args()
    missing = {} if options.db else missing_databases()
    first, *others = options.db or [name for name in DATABASE_SERVERS if name not in missing]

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
    for name, reason in missing.items():
        print(f"Skipped {name}: {reason}")
    return 0 if 0 in codes.values() and set(codes.values()) <= outcomes.keys() else 1


if __name__ == "__main__":
    sys.exit(main())
