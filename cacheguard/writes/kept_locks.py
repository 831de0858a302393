"""Write locks that a process keeps between its writes, which then need no call to Redis.

While such a lock is there, nothing that it covers is cached. Redis can lose it, though. So no write under it
returns until the database has a *standing record* of the same change: one that no audit deletes for a few
seconds, and any replays if it finds the lock gone. One such record serves all the writes of that time, in
every process.

`dormancy.py` keeps the locks of tables, and `hot_rows.py` those of rows.
"""

import atexit
import math
import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from time import sleep

from django.db import Error

from cacheguard.core.audit import TRUST
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.threads import Loop, logger
from cacheguard.databases.database import Database
from cacheguard.databases.records import SKEW
from cacheguard.dependencies import Change
from cacheguard.schema.types import Connection

MAX_KEPT = 200
# Each call that meets a slot's locks reads them all. So once it has this many, further processes keep none.
MAX_KEEPERS = 200
# How often the keeper looks for locks to take and to release, in seconds.
TICK = 0.1
# A statement that commits by itself fails once it has taken this long, and is then run in the ordinary way.
# So a dead writer's statement that was waiting for a row can't commit after its lock has run out.
STATEMENT_SECONDS = 5.0
# A standing record without its lock looks like a lost lock, and makes racing saves fail. So a lock outlasts
# `recorded_until` by this long: the rest of the record's life, and the time for an audit to delete it.
LINGER = SKEW / 1000 + TRUST


class KeptLock:
    def __init__(self, database: Database, change: Change, until: float) -> None:
        self.database = database
        self.change = change
        self.slots = database.slots.locked_by(change)
        self.lock = database.runtime.write_lock(self.slots, is_dormant=change.keys is None)
        # Whether it has been acquired, whether writes may join it, and until when it is wanted.
        self.is_acquired = self.is_taken = False
        self.until = until
        self.recorded_until = -math.inf
        # One item for each write that is relying on it now.
        self.running: list[None] = []
        # Whether a write's outcome is not known, so that it may yet commit.
        self.is_in_doubt = False

    def join(self) -> bool:
        """Return whether a write may commit under this lock now. If so, `leave` has to follow."""
        self.running.append(None)  # first, since the keeper sets `is_taken` before it looks at these
        if self.is_taken and self.lock.is_fresh:
            return True
        self.running.pop()
        return False

    def leave(self, is_in_doubt: bool) -> None:
        self.is_in_doubt |= is_in_doubt
        self.running.pop()

    def record(self, connection: Connection) -> None:
        """Call this after a write's COMMIT, between two transactions."""
        if monotonic() < self.recorded_until:
            return
        with suppress(Error):  # the write has committed, whatever becomes of the connection now
            # The statements of a role that may not record carry no mark, so the triggers have recorded them.
            if self.database.catalogue(connection).may_record:
                self.recorded_until = monotonic() + self.database.records.stand(connection, self.change)
                # Until an audit has watched a table, its triggers record every write.
                self.database.audit.used = monotonic()


class Keeper:
    """Takes and releases one process's kept locks, in the background."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.locks: dict[Hashable, KeptLock] = {}
        self._tending = threading.Lock()
        self._loop = Loop("keeper", self._step, pause=None)
        atexit.register(self._finish)

    def keep(self, key: Hashable, database: Database, change: Change, seconds: float) -> None:
        """Have the change's slots locked from soon after now, for this long."""
        until = monotonic() + seconds
        if kept := self.locks.get(key):
            kept.until = until
        elif len(self.locks) < MAX_KEPT and not self._loop.stopped:
            self.locks.setdefault(key, KeptLock(database, change, until))
            self._loop.wake()

    def let_go(self, key: Hashable) -> None:
        if kept := self.locks.get(key):
            kept.until = 0.0

    def _step(self) -> None:
        while self.locks and not self._loop.stopped:
            if self._runtime.closed:
                self._finish()
            self._tend_all()
            sleep(TICK)

    def _finish(self) -> None:
        """Otherwise the tables of a process that has ended would stay uncached until its locks ran out."""
        self._loop.stop()
        if os.getpid() == self._runtime.pid:
            self._tend_all()

    def _tend_all(self) -> None:
        with self._tending:
            for key, kept in self.locks.copy().items():
                is_over = True
                try:
                    is_over = not self._tend(kept)
                except Exception:
                    logger.exception("A kept lock could not be released, and will run out.")
                    kept.lock.abandon()
                if is_over:
                    del self.locks[key]

    def _tend(self, kept: KeptLock) -> bool:
        """Return False once the lock is over. The watchdog extends it meanwhile."""
        is_ending = self._loop.stopped
        if monotonic() < kept.until and kept.lock.rivals < MAX_KEEPERS and not is_ending:
            with suppress(RedisAway):
                if not kept.is_acquired:  # only once, or the watchdog could not tell that Redis had lost it
                    kept.lock.acquire()
                kept.is_acquired = kept.is_taken = True
                return True
        kept.is_taken = False
        if (kept.running or monotonic() < kept.recorded_until + LINGER) and not is_ending:
            return True
        if kept.running or kept.is_in_doubt:
            kept.lock.abandon()
        else:
            with suppress(RedisAway):  # the standing record covers every write, so the lock may run out
                kept.lock.release()
        return False


keeper = lru_cache(1)(Keeper)
