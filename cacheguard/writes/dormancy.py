"""Stops caching a table whose hits don't pay for its writes, by keeping the lock of its generation.

Every process reports each table's *balance*: see `Stats.balance`. A process that writes a table reads the
fleet's once a second, and decides for itself. Processes need not agree, since each has a lock of its own.
"""

from dataclasses import dataclass, field
from functools import lru_cache

from cacheguard import conf
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.threads import Loop
from cacheguard.databases.database import Database
from cacheguard.dependencies import Change
from cacheguard.schema.tables import Table, registry
from cacheguard.writes.kept_locks import keeper

INTERVAL = 1.0
# A table falls dormant once it has lost this many commits' worth, over so many seconds or more, and has
# gained in none of those seconds. It wakes in the first second in which it would have gained.
DEBT, PATIENCE = 100, 4.0
# It wakes with a cold cache, and needs time to gain. So each waking multiplies those seconds, up to a limit.
BACK_OFF, MAX_PATIENCE = 8, 600.0
# A process follows a table from this commit of its own on, and until it has made none for so many seconds.
FOLLOWED_FROM, IDLE = 10, 10.0


@dataclass
class _Account:
    database: Database
    table: Table
    commits: int = 0
    written: float = field(default_factory=monotonic)
    looked: float = 0.0
    debt: int = 0
    wakings: int = 0
    in_debt_since: float = field(default_factory=monotonic)
    # The fleet's balance in each of its latest buckets of counts, as last seen.
    seen: dict[int, int] = field(default_factory=dict)

    def settle(self, balances: dict[int, int]) -> None:
        gain = sum(balance - self.seen.get(bucket, 0) for bucket, balance in balances.items())
        if gain > 0:
            self.wakings = min(self.wakings + self.is_dormant(), 10)
            self.debt, self.in_debt_since = 0, monotonic()
        else:
            self.debt -= gain
        self.seen, self.looked = balances, monotonic()

    def is_dormant(self) -> bool:
        patience = min(PATIENCE * BACK_OFF**self.wakings, MAX_PATIENCE)
        return self.debt >= DEBT and self.looked - self.in_debt_since >= patience


class Dormancy:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # By the table's generation.
        self._accounts: dict[str, _Account] = {}
        self._loop = Loop("dormancy", self._step, INTERVAL)

    def note_commit(self, database: Database, generation: str, table: Table) -> None:
        self._runtime.stats.balance[table.root] -= 1
        if (account := self._accounts.get(generation)) is None:
            account = self._accounts[generation] = _Account(database, table)
            self._loop.start()
        account.commits += 1
        account.written = monotonic()

    def _step(self) -> None:
        if self._runtime.closed:
            self._loop.stop()
            return
        now, locks, due = monotonic(), keeper(self._runtime), {}
        for generation, account in self._accounts.copy().items():
            if now - account.written > IDLE:
                del self._accounts[generation]
            elif (account.written > account.looked or generation in locks.locks) and _may_sleep(account):
                due[generation] = account
        try:
            balances = self._runtime.pulse.balances({each.table.root for each in due.values()}) if due else {}
        except RedisAway:
            return
        for generation, account in due.items():
            account.settle(balances[account.table.root])
            if account.is_dormant():
                locks.keep(generation, account.database, Change(account.table), 2.5 * INTERVAL)
            else:
                locks.let_go(generation)


def _may_sleep(account: _Account) -> bool:
    """A test counts on its hits. So does a policy that answers from the cache when the database can't."""
    if account.commits < FOLLOWED_FROM or account.database.inline:
        return False
    # On SQLite, a standing record would change the writer's last_insert_rowid().
    if account.database.triggers.has_one_lock:
        return False
    known = registry()
    family = [each for each in known.tables.values() if each.root == account.table.root]
    policies = [conf.policy(known.guarded[owner]) for each in family for owner in each.owners]
    return not any(each.fallback or each.max_stale or each.shed for each in policies)


dormancy = lru_cache(1)(Dormancy)
