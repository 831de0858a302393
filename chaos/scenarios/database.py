"""The database changes without Django."""

import time

from chaos.catalogue import POPULAR
from chaos.fleet import Fleet
from chaos.postgresql import PostgreSQLDatabase
from chaos.scenarios.base import OUTAGE, RECOVERY, Scenario, Stage


class OutsideWriter(Scenario):
    on_mariadb = "always"

    def play(self, fleet: Fleet) -> None:
        with fleet.fault("outside writes"):
            for _ in range(40):
                self.stage.outsider.write()
                time.sleep(0.03)
        fleet.work(OUTAGE)


class Neighbours(Scenario):
    """Unrelated tables are written from inside and outside Django, beside a transaction that stays open."""

    on_mariadb = "always"

    def play(self, fleet: Fleet) -> None:
        with self.stage.outsider.in_mid_transaction():
            with fleet.focused(fleet.writers, "count_hits", "log_hit", "raw_sql", "deliver"):
                for _ in range(30):
                    self.stage.outsider.count_hits()
                    time.sleep(0.03)
                fleet.work(0.5)
            fleet.work(1)


class QuietSite(Scenario):
    """Every process idles, so that no audit runs. Rows are written from outside, and the processes wake."""

    def play(self, fleet: Fleet) -> None:
        with fleet.idle([*fleet.readers, *fleet.writers]):
            time.sleep(8)
            with fleet.fault("outside writes"):
                for pk in POPULAR:
                    self.stage.outsider.write(pk)
            time.sleep(RECOVERY)
        fleet.work(2)


class Failover(Scenario):
    """A standby that lacks the last commits takes the primary's place."""

    on_mariadb = "never"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        assert isinstance(stage.database, PostgreSQLDatabase)
        self.database = stage.database
        self.database.put_behind_a_proxy(stage.servers)

    def play(self, fleet: Fleet) -> None:
        servers, database, outsider = self.stage.servers, self.database, self.stage.outsider
        standby = servers.enter_context(database.standby())
        standby.fall_behind()
        fleet.writers[0].change(POPULAR, switching=True)
        fleet.work(1.5)
        with fleet.fault("database failover"), outsider.recording() as number:
            database.fail_over(standby, number)
        fleet.work(OUTAGE + 1)
