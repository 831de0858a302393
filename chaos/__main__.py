"""Runs readers and writers under faults, and checks every read against the commits before it."""

import argparse
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from chaos import journal, report
from chaos.checker import Findings
from chaos.run import run
from chaos.sabotage import SABOTAGES
from chaos.scenarios import SCENARIOS
from tools.servers import PostgreSQL, ServerError

# A sabotage shows only if a race is lost, which one round on a busy machine may not bring about.
SABOTAGE_ATTEMPTS = 4


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m chaos", description=__doc__)
    parser.epilog = "With neither --scenario nor --sabotage, all of both are run."
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=[], help="the faults to make")
    parser.add_argument("--sabotage", nargs="+", choices=SABOTAGES, default=[], help="what to take out")
    parser.add_argument("--reads", type=int, default=5_000_000, help="at least so many (%(default)s)")
    arguments = parser.parse_args()
    if not (arguments.scenario or arguments.sabotage):
        arguments.scenario, arguments.sabotage = list(SCENARIOS), list(SABOTAGES)
    return arguments


def _show(name: str, findings: Findings, began: float, verdict: str) -> None:
    remarks = report.remarks(findings, with_examples=verdict != "caught")
    print(report.line(name, findings, monotonic() - began, verdict), *remarks, sep="\n", flush=True)


def _keeps_promises(names: Sequence[str], reads: int, server: PostgreSQL, histories: Path) -> bool:
    parts: list[Findings] = []
    first_began = monotonic()
    for done, name in enumerate(names):
        began, left = monotonic(), reads - sum(each.reads for each in parts)
        parts.append(run(name, server, histories, math.ceil(left / (len(names) - done))))
        _show(name, parts[-1], began, "FAILED" if parts[-1].violations else "ok")
    total = report.total(parts)
    _show("all", total, first_began, "FAILED" if total.violations else "ok")
    return not total.violations


def _is_caught(sabotage: str, server: PostgreSQL, histories: Path) -> bool:
    for _ in range(SABOTAGE_ATTEMPTS):
        began = monotonic()
        findings = run(SABOTAGES[sabotage].scenario, server, histories, 0, sabotage)
        _show(f"without {sabotage}", findings, began, "caught" if findings.stale else "NOT CAUGHT")
        if findings.stale:
            return True
    return False


def main() -> None:
    arguments = _arguments()
    with PostgreSQL() as server:
        journal.make_template(server)
        histories = Path(tempfile.mkdtemp(prefix="cacheguard-chaos-"))
        try:
            print(report.HEADING, flush=True)
            names, reads = arguments.scenario, arguments.reads
            passed = [not names or _keeps_promises(names, reads, server, histories)]
            passed += [_is_caught(sabotage, server, histories) for sabotage in arguments.sabotage]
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
