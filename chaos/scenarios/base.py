"""What every scenario has. Only what happens inside `fleet.fault()` may make a read stale."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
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


def _is_bestseller(_: object, row: Any) -> bool:
    return bool(row.key == str(BESTSELLER))


# A writer then keeps the bestseller's lock between sales, as it does by itself only among many rivals.
ALWAYS_HOT: dict[str, object] = {"cacheguard.writes.hot_rows.HotRows.is_hot": _is_bestseller}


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
