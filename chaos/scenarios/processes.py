"""Processes that die, freeze, idle and race. No read may be stale at all."""

import time
from typing import Any

from chaos.catalogue import BESTSELLER, BUSY, POPULAR
from chaos.fleet import Fleet, Member
from chaos.scenarios.base import ALWAYS_HOT, PAST_A_LEASE, PAST_A_WRITE_LOCK, RECOVERY, Scenario, Stage
from chaos.traps import Point
from tools.servers import RedisCluster

SHORT_HOLD = 2.0


class Calm(Scenario):
    on_mariadb = "always"

    def play(self, fleet: Fleet) -> None:
        fleet.work(2)


class OvertakenFill(Scenario):
    """A reader stands still with a row in hand, which is written meanwhile."""

    def play(self, fleet: Fleet) -> None:
        for _ in range(4):
            with fleet.readers[-1].frozen("selected a busy item"):
                fleet.writers[0].change(BUSY)
                time.sleep(0.05)
            fleet.work(0.2)


class DeafReader(Scenario):
    """A reader stands still with rows in its memory, which are written meanwhile."""

    def play(self, fleet: Fleet) -> None:
        for reader in fleet.readers[:2] * 2:
            fleet.work(0.4)
            with reader.frozen():
                fleet.writers[0].change(POPULAR)


def _hear_nothing(*_: object) -> None:
    """Stands in for the listener's handling of a message."""


class LostMessages(Calm):
    """No process hears of another's write, so each writer has to wait until the holders' leases end."""

    replaced = {"cacheguard.core.local.listener.Listener._hear": _hear_nothing}
    may_refuse = True


class Killed(Scenario):
    on_mariadb = "always"

    def play(self, fleet: Fleet) -> None:
        fleet.writers[0].kill("committed")
        fleet.writers[1].kill("locked")
        fleet.readers[0].kill("selected")
        fleet.readers[1].kill()
        fleet.writers[0].kill()
        fleet.work(PAST_A_WRITE_LOCK)


class Frozen(Scenario):
    # A writer that wakes races its own watchdog, which would lock again. Here the watchdog always loses.
    replaced = {"cacheguard.core.runtime.write_lock.EXTEND_AFTER": 60}

    def play(self, fleet: Fleet) -> None:
        self._freeze(fleet, fleet.readers[0], None, PAST_A_LEASE)
        self._freeze(fleet, fleet.readers[1], "selected", PAST_A_LEASE)
        self._freeze(fleet, fleet.writers[0], None, PAST_A_LEASE)
        self._freeze(fleet, fleet.writers[1], "committed", PAST_A_LEASE)
        with fleet.writers[0].frozen_twice():
            time.sleep(PAST_A_WRITE_LOCK)
        fleet.work(1)

    @staticmethod
    def _freeze(fleet: Fleet, member: Member, point: Point | None, seconds: float) -> None:
        with member.frozen(point):
            time.sleep(seconds)
        fleet.work(1)


class IdleReader(Scenario):
    """A reader stops reading, the rows in its memory are written, and it wakes."""

    def play(self, fleet: Fleet) -> None:
        for seconds in (0.02, 0.15, 1, 8):
            fleet.work(0.6)
            with fleet.idle(fleet.readers[:2]):
                time.sleep(seconds)
                fleet.writers[0].change(POPULAR, switching=True)
        fleet.work(0.6)


class LongHeld(Scenario):
    """Rows lie in memory, unwritten, for about as long as their slots list a holder, and for longer."""

    replaced = {f"cacheguard.core.local.lease.{name}": SHORT_HOLD for name in ("FIRST_HOLD", "LONGEST_HOLD")}

    def play(self, fleet: Fleet) -> None:
        with fleet.idle(fleet.writers):
            for share in (0.9, 1, 1.1, 3):
                time.sleep(share * SHORT_HOLD)
                fleet.writers[0].change(POPULAR, switching=True)
        fleet.work(1)


class OverflowingLog(Scenario):
    """The log's entries for a reader's rows are pushed out before that reader has seen them."""

    def play(self, fleet: Fleet) -> None:
        for _ in range(2):
            fleet.work(1)
            with fleet.idle(fleet.readers[:1]), fleet.readers[1].frozen():
                time.sleep(0.3)
                fleet.writers[0].change(POPULAR, switching=True)
                newest = self._log_position("head")
                while self._log_position("tail") <= newest:
                    fleet.writers[0].ask("flood_the_log")
        fleet.work(1)

    def _log_position(self, end: str) -> int:
        with self.redis.client() as client:
            (log,) = client.keys("*{log}")
            return int(client.hget(log, end) or 0)


class TwoWriters(Scenario):
    """Writers of one row overtake each other, first one write at a time, and then as fast as they can."""

    def play(self, fleet: Fleet) -> None:
        first, second = fleet.writers
        for _ in range(3):
            with first.frozen("committed", "save_bestseller"):
                second.ask("write", "save_bestseller")
            fleet.work(0.7)
        for writes in (["sell_bestseller"], ["save_bestseller"], ["sell_bestseller", "move_bestseller"]):
            with fleet.focused(fleet.writers, *writes):
                fleet.work(1.5)
            fleet.work(1.5)


class ClusterRaces(Scenario):
    """On a Cluster, a write's slots and the log are on different shards, so they change in separate calls."""

    def __init__(self, stage: Stage) -> None:
        self.cluster = stage.servers.enter_context(RedisCluster())
        self.cluster.fail_nodes_after(60)

    def cache(self, role: str, index: int) -> dict[str, Any]:
        return {"LOCATION": [node.url for node in self.cluster.primaries], "OPTIONS": {"CLUSTER": True}}

    def play(self, fleet: Fleet) -> None:
        for _ in range(2):
            with fleet.readers[-1].frozen("selected a busy item"), fleet.readers[0].frozen():
                fleet.writers[0].change(range(POPULAR.stop), switching=True)
            with fleet.idle(fleet.readers[:2]):
                fleet.writers[1].change(POPULAR, switching=True)
            fleet.work(1)
        with fleet.focused(fleet.writers, "save_bestseller", "sell_bestseller", "move"):
            fleet.work(2)
        fleet.work(2)


class BlockedWriter(Scenario):
    """A writer is killed while its statement waits for a row lock, which the database then runs."""

    on_mariadb = "never"
    replaced = ALWAYS_HOT

    def play(self, fleet: Fleet) -> None:
        seller = fleet.writers[0]
        for seconds in (1, PAST_A_WRITE_LOCK):
            with fleet.focused([seller], "sell_bestseller"):
                fleet.work(1)
                with self.stage.outsider.blocking(BESTSELLER):
                    seller.kill()
                    fleet.work(seconds)
            fleet.work(2)


class PlainValues(Scenario):
    """Plain values lie in memory while their readers stand still or idle, and while another client writes."""

    def cache(self, role: str, index: int) -> dict[str, Any]:
        return {"LOCATION": self.redis.url, "OPTIONS": {"LOCAL": True}}

    def play(self, fleet: Fleet) -> None:
        self.stage.outsider.store_value(self.redis)
        with fleet.readers[0].frozen(), fleet.idle(fleet.readers[1:2]):
            time.sleep(PAST_A_LEASE)
        fleet.work(0.3)
        self.stage.outsider.store_value(self.redis)
        fleet.work(RECOVERY)
