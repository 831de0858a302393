"""Runs readers and writers under faults, and checks every read against the commits before it."""

import argparse
import math
import multiprocessing
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from chaos import journal, mariadb, postgresql, report
from chaos.checker import Findings
from chaos.journal import Database
from chaos.run import run
from chaos.sabotage import SABOTAGES
from chaos.scenarios import SCENARIOS
from tools.servers import PostgreSQL, Redis, ServerError

# A sabotage shows only if a race is lost, which one round on a busy machine may not bring about.
SABOTAGE_ATTEMPTS = 4
# Each one's server, what is run on its template, and its kind of database.
DATABASES: dict[str, tuple[Any, list[str], Callable[..., Database]]] = {
    "postgresql": (PostgreSQL, postgresql.STATEMENTS, postgresql.PostgreSQLDatabase),
    "mariadb": (mariadb.LoggingMariaDB, mariadb.STATEMENTS, mariadb.MariaDBDatabase),
}

Copies = Mapping[str, Callable[[str], Database]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m chaos", description=__doc__)
    parser.epilog = "With neither --scenario nor --sabotage, all of both are run."
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=[], help="the faults to make")
    parser.add_argument("--sabotage", nargs="+", choices=SABOTAGES, default=[], help="what to take out")
    parser.add_argument("--reads", type=int, default=5_000_000, help="at least so many (%(default)s)")
    parser.add_argument(
        "--db", nargs="+", choices=DATABASES, default=list(DATABASES), help="sabotages use the first"
    )
    arguments = parser.parse_args()
    arguments.is_whole = not (arguments.scenario or arguments.sabotage)
    possible = [
        name
        for name, each in SABOTAGES.items()
        if arguments.db[0] == "postgresql" or SCENARIOS[each.scenario].on_mariadb != "never"
    ]
    if others := sorted(set(arguments.sabotage).difference(possible)):
        parser.error(f"These sabotages need PostgreSQL: {', '.join(others)}.")
    if arguments.is_whole:
        arguments.scenario, arguments.sabotage = list(SCENARIOS), possible
    return arguments


def _show(name: str, findings: Findings, began: float, verdict: str) -> None:
    remarks = report.remarks(findings, with_examples=verdict != "caught")
    print(report.line(name, findings, monotonic() - began, verdict), *remarks, sep="\n", flush=True)


def _keeps_promises(runs: Sequence[tuple[str, str]], reads: int, copies: Copies, histories: Path) -> bool:
    parts: list[Findings] = []
    first_began = monotonic()
    for done, (db, name) in enumerate(runs):
        began, left = monotonic(), reads - sum(each.reads for each in parts)
        parts.append(run(name, copies[db], histories, math.ceil(left / (len(runs) - done))))
        _show(name + " M" * (db == "mariadb"), parts[-1], began, "FAILED" if parts[-1].violations else "ok")
    total = report.total(parts)
    _show("all", total, first_began, "FAILED" if total.violations else "ok")
    return not total.violations


def _is_caught(sabotage: str, copy: Callable[[str], Database], histories: Path) -> bool:
    for _ in range(SABOTAGE_ATTEMPTS):
        began = monotonic()
        findings = run(SABOTAGES[sabotage].scenario, copy, histories, 0, sabotage)
        _show(f"without {sabotage}", findings, began, "caught" if findings.stale else "NOT CAUGHT")
        if findings.stale:
            return True
    return False


def _start(db: str, servers: ExitStack) -> Callable[[str], Database]:
    """Start a server with the template, and return what makes a copy of that."""
    kind, statements, copy = DATABASES[db]
    server = servers.enter_context(kind())
    with Redis() as redis, ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        process.submit(
            journal.migrate_and_seed, server.create(journal.TEMPLATE), redis.url, statements
        ).result()
    return partial(copy, server)


def main() -> None:
    arguments = _arguments()
    on_mariadb = ("always",) if arguments.is_whole else ("always", "if asked")
    runs = [
        (db, name)
        for db in arguments.db
        for name in arguments.scenario
        if db == "postgresql" or SCENARIOS[name].on_mariadb in on_mariadb
    ]
    with ExitStack() as servers:
        copies = {db: _start(db, servers) for db in arguments.db}
        histories = Path(tempfile.mkdtemp(prefix="cacheguard-chaos-"))
        try:
            print(report.HEADING, flush=True)
            passed = [not runs or _keeps_promises(runs, arguments.reads, copies, histories)]
            passed += [_is_caught(each, copies[arguments.db[0]], histories) for each in arguments.sabotage]
        except KeyboardInterrupt:
            shutil.rmtree(histories)
            raise
    if not all(passed):
        sys.exit(f"The histories and the processes' logs are in {histories}.")
    shutil.rmtree(histories)


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
