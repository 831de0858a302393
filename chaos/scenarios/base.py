"""What every scenario has. Only what happens inside `fleet.fault()` may make a read stale."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from time import monotonic
from typing import Any, ClassVar, Literal, NamedTuple

from chaos.catalogue import BESTSELLER
from chaos.checker import BOUND
from chaos.fleet import Fleet
from chaos.journal import Database
from chaos.outsider import Outsider
from tools.servers import Redis

# Longer than the bound, so that what only the end of a fault heals is seen to be too stale.
OUTAGE = BOUND + 1.5
# Long enough for reads that are held to no staleness again.
RECOVERY = BOUND + 1
PAST_A_LEASE = 0.5
PAST_A_WRITE_LOCK = 12
# Long enough for a dormant table's standing record to end, and for the table to be cached again.
DORMANCY_CYCLE = 8


def _keep_bestseller(row: Any, is_contended: bool) -> None:
    if row.key == str(BESTSELLER):
        row.keep()


# A writer then keeps the bestseller's lock between sales, as it does by itself only among many rivals.
ALWAYS_HOT: dict[str, object] = {"cacheguard.writes.hot_rows.HotRow.note_write": _keep_bestseller}


def _sleeps_by_the_clock(_: object) -> bool:
    return monotonic() % DORMANCY_CYCLE < 2.5


# Every table then falls dormant at the start of each cycle, however much it is read.
OFTEN_DORMANT: dict[str, object] = {
    "cacheguard.writes.dormancy._Account.is_dormant": _sleeps_by_the_clock,
    "cacheguard.writes.dormancy.INTERVAL": 0.2,
}


class Stage(NamedTuple):
    servers: ExitStack
    database: Database
    outsider: Outsider


class Scenario(ABC):
    # When it runs on MariaDB as well as on PostgreSQL. It is asked for by --scenario.
    on_mariadb: ClassVar[Literal["always", "if asked", "never"]] = "if asked"
    # Whether a save that lost an ordinary race may be refused, since its process can't tell that it was one.
    may_refuse = False
    policy: ClassVar[dict[str, object]] = {}
    # What to replace in cacheguard, by dotted name, to bring the scenario about.
    replaced: ClassVar[dict[str, object]] = {}

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.redis = stage.servers.enter_context(Redis())

    def cache(self, role: str, index: int) -> dict[str, Any]:
        """The entry of CACHES for one process."""
        return {"LOCATION": self.redis.url}

    @abstractmethod
    def play(self, fleet: Fleet) -> None:
        """One round. It leaves the servers fit for another."""
