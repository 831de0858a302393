"""Keeps the write lock of a row that several processes are updating at once, as in a flash sale.

An ordinary write holds the database's row lock while it calls Redis and then commits, so its rivals wait for
two round trips each. Under a kept lock the statement commits by itself, just as it does without a cache,
and the one call to Redis comes afterwards.
"""

import os
import threading
from contextlib import suppress
from functools import lru_cache, partial
from time import sleep
from typing import NamedTuple

from cachetools import TTLCache
from django.db import DataError, Error

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.threads import start_thread
from cacheguard.databases.base.statement import Verb, Write
from cacheguard.databases.database import Database
from cacheguard.databases.postgresql.writes import PostgreSQLExecution
from cacheguard.dependencies import Change
from cacheguard.profiling.profiler import note_commit
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

# A row is hot once this many writes in a row have met another process's lock, each within MEMORY seconds.
STREAK, MEMORY = 2, 2.0
MAX_ROWS_FOLLOWED = 1024
MAX_KEPT = 16
# How long a lock is kept before the row has to show that it is still hot.
KEEP = 0.5
# A statement under a kept lock fails once it has taken this long, and is then run in the ordinary way.
# So a dead writer's statement that was waiting for the row can't commit after the 10 s of its lock.
STATEMENT_SECONDS = 5.0


class HotRow(NamedTuple):
    """Columns of one row that are being updated."""

    database: Database
    table: Table
    key: str
    columns: tuple[str, ...]

    @property
    def slot(self) -> str:
        return self.database.slots.row(self.table, self.key)

    @property
    def change(self) -> Change:
        """It names no scope, since another writer may move the row at any time."""
        return Change(self.table, [self.key], self.columns, membership=False)


def hot_row(write: Write, database: Database) -> HotRow | None:
    """Return what the statement updates, if it is one that can run under a kept lock."""
    table = write.table
    if table is None or write.verb is not Verb.UPDATE or write.has_returning or len(write.keys or ()) != 1:
        return None
    # The check of a foreign key may wait at COMMIT, where the statement's time limit no longer applies.
    if write.keys is None or not table.scope_columns.keys().isdisjoint(write.columns):
        return None
    return HotRow(database, table, write.keys[0], write.columns)


class _KeptLock:
    def __init__(self, runtime: Runtime, row: HotRow) -> None:
        self.slots = row.database.slots.locked_by(row.change)
        self.lock = runtime.write_lock(self.slots)
        self.since = monotonic()
        # The statements that changed the row under this lock, and those that are running now.
        self.writes, self.running = 0, 1
        # Whether a statement's outcome is not known, so that it may yet commit.
        self.is_in_doubt = False


class HotRows:
    """One process's hot rows."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._streaks: TTLCache[HotRow, int] = TTLCache(MAX_ROWS_FOLLOWED, MEMORY)
        self._kept: dict[HotRow, _KeptLock] = {}
        self._changed = threading.Condition()

    def note(self, row: HotRow, is_contended: bool) -> None:
        with self._changed:
            streak = self._streaks.pop(row, 0)
            if is_contended:
                self._streaks[row] = streak + 1

    def is_hot(self, row: HotRow) -> bool:
        with self._changed:
            return row in self._kept or (self._streaks.get(row, 0) >= STREAK and len(self._kept) < MAX_KEPT)

    def write(self, row: HotRow, execution: PostgreSQLExecution, connection: Connection) -> bool:
        """Run the statement under the row's lock. Return False if it still has to be run in the usual way."""
        try:
            kept = self._join(row) or self._lock(row)
        except RedisAway:
            return False
        try:
            count = execution.run_in_time(STATEMENT_SECONDS)
            if count:
                self._confirm(row, kept, connection)
        except DataError:  # it took too long; an error of the caller's own will come again
            return False
        except BaseException as error:
            kept.is_in_doubt |= not (
                isinstance(error, Error) and row.database.vendor.is_answering(connection)
            )
            raise
        finally:
            with self._changed:
                kept.running -= 1
                self._changed.notify_all()
        self._runtime.stats.counts[row.table.label, "invalidated:row"] += count
        note_commit([row.table.label], kept.slots, 0.0)
        return True

    def _confirm(self, row: HotRow, kept: _KeptLock, connection: Connection) -> None:
        """If Redis has lost the lock, a reader may have stored the old row."""
        kept.writes += 1
        try:
            kept.lock.confirm()
        except RedisAway:
            self._forget(row, kept, is_cold=True)
            row.database.records.add_alone(connection, [row.change])
            row.database.audit.doubt()

    def _forget(self, row: HotRow, kept: _KeptLock, is_cold: bool) -> None:
        """Let no further statement run under this lock."""
        with self._changed:
            if self._kept.get(row) is kept:
                del self._kept[row]
            if is_cold:
                self._streaks.pop(row, 0)

    def _join(self, row: HotRow) -> _KeptLock | None:
        with self._changed:
            kept = self._kept.get(row)
            if kept is None or monotonic() - kept.since > 2 * KEEP:
                return None
            kept.running += 1
            return kept

    def _lock(self, row: HotRow) -> _KeptLock:
        kept = _KeptLock(self._runtime, row)
        try:
            kept.lock.acquire()
            with self._changed:
                # It is no daemon, so that a process that exits releases the lock first.
                start_thread(partial(self._keep, row, kept), "cacheguard-kept-lock", daemon=False)
                self._kept[row] = kept
        except BaseException:
            kept.lock.abandon()
            self.note(row, is_contended=False)
            raise
        self.note(row, row.slot in kept.lock.contended)
        return kept

    def _keep(self, row: HotRow, kept: _KeptLock) -> None:
        sleep(KEEP)
        if os.getpid() != self._runtime.pid:  # under gevent, a forked child inherits this greenlet
            return
        self._forget(row, kept, is_cold=kept.writes < STREAK)
        with self._changed:
            self._changed.wait_for(lambda: not kept.running)
        if kept.is_in_doubt:
            kept.lock.abandon()
            return
        with suppress(RedisAway):  # every write has been confirmed or recorded, so the lock may run out
            kept.lock.release()


hot_rows = lru_cache(1)(HotRows)
