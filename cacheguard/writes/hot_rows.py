"""Keeps the write lock of a row that several processes are updating at once, as in a flash sale.

An ordinary write holds the database's row lock while it calls Redis and then commits, so its rivals wait for
two round trips each. Under a kept lock the statement commits by itself, just as it does without a cache.
"""

import threading
from functools import lru_cache
from typing import NamedTuple

from cachetools import TTLCache

from cacheguard.core.runtime import Runtime
from cacheguard.databases.base.statement import Verb, Write
from cacheguard.databases.database import Database
from cacheguard.dependencies import Change
from cacheguard.schema.tables import Table
from cacheguard.writes.kept_locks import keeper

# A row is hot once this many writes in a row have overlapped another process's, each within MEMORY seconds.
STREAK, MEMORY = 3, 2.0
MAX_ROWS_FOLLOWED = 1024
# Its lock is then kept for this long, and longer while other processes keep theirs and writes go on.
KEEP = 2.0


class HotRow(NamedTuple):
    """Columns of one row that are being updated."""

    database: Database
    table: Table
    key: str
    columns: tuple[str, ...]

    @property
    def slot(self) -> str:
        return self.database.slots.row(self.table, self.key)

    def keep(self) -> None:
        # The change names no scope, since another writer may move the row at any time.
        change = Change(self.table, [self.key], self.columns, membership=False)
        keeper(self.database.runtime).keep(self, self.database, change, KEEP)

    def note_write(self, is_contended: bool) -> None:
        """Count a write that took a lock of its own."""
        streaks, counting = _streaks(self.database.runtime)
        with counting:
            streak = streaks.pop(self, 0) + 1
            if is_contended:
                streaks[self] = streak
        if is_contended and streak >= STREAK:
            self.keep()


@lru_cache(1)
def _streaks(runtime: Runtime) -> tuple[TTLCache[HotRow, int], threading.Lock]:
    """A forked child has another runtime, and so gets a lock that nobody holds."""
    return TTLCache(MAX_ROWS_FOLLOWED, MEMORY), threading.Lock()


def hot_row(write: Write, database: Database) -> HotRow | None:
    """Return what the statement updates, if it is one that can run under a row's kept lock."""
    table = write.table
    if table is None or write.verb is not Verb.UPDATE or write.has_returning or len(write.keys or ()) != 1:
        return None
    if write.keys is None or not table.scope_columns.keys().isdisjoint(write.columns):
        return None
    return HotRow(database, table, write.keys[0], write.columns)
