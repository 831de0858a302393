"""Plays one scenario on servers and a database of its own, and checks its history."""

import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec import json

from chaos.catalogue import QUERIES
from chaos.checker import BOUND, DISAGREE, Checker, Findings
from chaos.fleet import Fleet
from chaos.history import Failure, events_in, reads_in
from chaos.journal import Database
from chaos.outsider import Outsider
from chaos.scenarios import SCENARIOS
from chaos.scenarios.base import Scenario, Stage
from chaos.worker import Job, Role

WRITERS = 2
# Every row is read often enough to stay in memory, so Redis would go untested without the last reader.
READERS: list[dict[str, object]] = [{}, {}, {"local": False}]
# In this time the cache must answer every query again. A dead writer's lock takes 10 s of it.
HEALING = 30

_serial = itertools.count(1)


def _jobs(scenario: Scenario, database: Database, folder: Path, sabotage: str | None) -> list[Job]:
    def job(role: Role, index: int, policy: dict[str, object]) -> Job:
        cache, policy = scenario.cache(role, index), scenario.policy | policy
        return Job(role, index, database.settings, cache, folder, policy, scenario.replaced, sabotage)

    readers = [job("reader", index, policy) for index, policy in enumerate(READERS)]
    return [*readers, *(job("writer", index, {}) for index in range(WRITERS))]


def _has_failed(folder: Path) -> bool:
    return any(isinstance(each, Failure) and not each.is_from_database for each in events_in(folder))


def _finish(fleet: Fleet, comparing: bool) -> list[str]:
    """Stop the writers, read on for as long as a value may be stale, and compare with the database."""
    fleet.tell(fleet.writers, "stop")
    if not comparing:
        fleet.tell(fleet.readers, "stop")
        return []
    time.sleep(BOUND)
    fleet.tell(fleet.readers, "stop")
    return [each for differences in fleet.tell(fleet.readers, "compare", HEALING) for each in differences]


def run(
    name: str, copy: Callable[[str], Database], histories: Path, reads: int, sabotage: str | None = None
) -> Findings:
    """Repeat the scenario's faults until `reads` reads are made. `copy` makes a database of that name."""
    label = f"{next(_serial)}-{name}"
    folder = histories / label
    folder.mkdir()
    database = copy(label.replace("-", "_"))
    with ExitStack() as cleanup:
        outsider = cleanup.enter_context(closing(Outsider(database, folder)))
        scenario = SCENARIOS[name](Stage(cleanup, database, outsider))
        fleet = Fleet(_jobs(scenario, database, folder, sabotage), cleanup)
        fleet.work(1)
        scenario.play(fleet)
        while fleet.reads < reads and not _has_failed(folder):
            scenario.play(fleet)
        differences = _finish(fleet, comparing=not sabotage)
        commits, rows = database.commits(), database.rows()
    (folder / "truth.json").write_bytes(json.encode({"faults": fleet.faults, "commits": commits}))
    checker = Checker(QUERIES, commits, events_in(folder), fleet.faults, scenario.may_refuse)
    findings = checker.check(reads_in(folder), rows)
    for difference in differences:
        findings.violate(DISAGREE, difference)
    return findings
