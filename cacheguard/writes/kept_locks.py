"""Write locks that a process keeps between its writes, which then need no call to Redis.

While such a lock is there, nothing that it covers is cached. Redis can lose it, though. So no write under it
returns until the database has a *standing record* of the same change: one that every audit replays, and none
deletes for a few seconds. One such record serves all the writes of that time, in every process.

`dormancy.py` keeps the locks of tables, and `hot_rows.py` those of rows.
"""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from time import sleep

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.threads import start_thread
from cacheguard.databases.database import Database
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


class KeptLock:
    def __init__(self, database: Database, change: Change) -> None:
        self.database = database
        self.change = change
        self.slots = database.slots.locked_by(change)
        self.lock = database.runtime.write_lock(self.slots, is_dormant=change.keys is None)
        # Whether it has been taken, and until when it is wanted.
        self.is_taken = False
        self.until = 0.0
        self._recorded_until = 0.0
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

    def leave(self, is_in_doubt: bool = False) -> None:
        self.is_in_doubt |= is_in_doubt
        self.running.pop()

    def record(self, connection: Connection) -> None:
        """Call this after a write's COMMIT, between two transactions."""
        # The statements of a role that may not record carry no mark, so the triggers have recorded them.
        if monotonic() > self._recorded_until and self.database.catalogue(connection).may_record:
            self._recorded_until = monotonic() + self.database.records.stand(connection, self.change)
            # Until an audit has watched a table, its triggers record every write.
            self.database.audit.used = monotonic()


class Keeper:
    """Takes and releases one process's kept locks, on a thread that lives for as long as there are any."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.locks: dict[Hashable, KeptLock] = {}
        self._changing = threading.Lock()

    def keep(self, key: Hashable, database: Database, change: Change, seconds: float) -> None:
        """Have the change's slots locked from soon after now, for this long."""
        with self._changing, suppress(RuntimeError):  # the interpreter is exiting
            if key not in self.locks and len(self.locks) < MAX_KEPT:
                if not self.locks:
                    # It is no daemon, so that a process that exits releases its locks first.
                    start_thread(self._run, "cacheguard-keeper", daemon=False)
                self.locks[key] = KeptLock(database, change)
            if kept := self.locks.get(key):
                kept.until = monotonic() + seconds

    def let_go(self, key: Hashable) -> None:
        if kept := self.locks.get(key):
            kept.until = 0.0

    def _run(self) -> None:
        while os.getpid() == self._runtime.pid:  # under gevent, a forked child inherits this greenlet
            with self._changing:
                locks = list(self.locks.items())
            ended = [key for key, kept in locks if not self._tend(kept)]
            with self._changing:
                for key in ended:
                    del self.locks[key]
                if not self.locks:
                    return
            sleep(TICK)

    def _tend(self, kept: KeptLock) -> bool:
        """Return False once the lock is over. The watchdog extends it meanwhile."""
        is_ending = self._runtime.closed or not threading.main_thread().is_alive()
        if monotonic() < kept.until and kept.lock.rivals < MAX_KEEPERS and not is_ending:
            with suppress(RedisAway):
                if not kept.is_taken:
                    kept.lock.acquire()
                    kept.is_taken = True
                return True
        kept.is_taken = False
        if kept.running:
            return True
        if kept.is_in_doubt:
            kept.lock.abandon()
        else:
            with suppress(RedisAway):  # the standing record covers every write, so the lock may run out
                kept.lock.release()
        return False


keeper = lru_cache(1)(Keeper)
