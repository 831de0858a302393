"""The write lock that is held across a COMMIT."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress

from cacheguard.core.client.link import Link
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.local.listener import Listener
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.runtime.late_writes import LateWrites
from cacheguard.core.slots import scripts
from cacheguard.core.slots.log import LOG, InvalidationLog, Rows, Wakeup
from cacheguard.core.slots.quotas import QUOTA_PREFIX
from cacheguard.core.slots.tokens import Tokens

# A lock lasts for 10 s. It is extended from the first of these ages on, and counts as fresh until the second.
EXTEND_AFTER, FRESH = 1.5, 4.0
# A process that stood still this long while it took a lock can't count on that lock any more.
STALLED = 5.0
# A lock that was never released is disowned from this age on, when a call that timed out has arrived if it
# ever will, and until the age at which Redis forgets it. A process keeps so many of them in mind.
DISOWN_FROM, DISOWN_UNTIL, MAX_ORPHANS = 8.0, 70.0, 1000

# The last two are the cache API's.
_NOT_SLOTS = ("{fleet", LOG, QUOTA_PREFIX, "fill:", "signal:")


class WriteLock:
    """Writers never wait for each other here, only for holders, so there is no deadlock."""

    def __init__(self, writers: "Writers", names: Iterable[str], is_dormant: bool = False) -> None:
        self._names = list(names)
        # read.lua tells readers of a dormant table's lock, which it knows by this letter.
        self._token = writers.tokens.new() + "z" * is_dormant
        self._log = writers.log
        self._local = writers.local
        self._listener = writers.listener
        self._held = writers.held
        self._late = writers.late
        self._link = writers.link
        self._orphans = writers.orphans
        # Whether Redis may have this lock.
        self._is_sent = False
        self._extended = monotonic()
        self._extending = threading.Lock()
        self._has_waited = self._is_tentative = False
        # The slots that held a row, and those that `release` stored a row in.
        self.had_rows: set[str] = set()
        self.stored: set[str] = set()
        # When another process last wrote each slot, if that is known.
        self.rival_writes: dict[str, float] = {}
        # Whether another process had to drop something from its memory.
        self.waited = False
        # How many other writers had all of its slots locked when it was last extended.
        self.rivals = 0

    @property
    def is_fresh(self) -> bool:
        """Whether it is sure to last for 6 s more, unless Redis fails."""
        return self._has_waited and monotonic() < self._extended + FRESH and not self._link.breaker.is_open

    def acquire(self, is_tentative: bool = False) -> None:
        """Return once no process can serve these slots. Call `release` even after `RedisAway`.

        Only a tentative lock can be retracted.
        """
        self._is_tentative = is_tentative
        self.take()
        self._log.refuse_new_primary()

    def take(self) -> None:
        """Lock the slots, and wait for their holders."""
        self._listener.loop.start()
        with self._extending:
            began = monotonic()
            self._lock_and_wait()
            if monotonic() - began > STALLED:
                self._lock_and_wait()
            self._held.add(self)

    def _lock_and_wait(self) -> None:
        self._has_waited, self._extended = False, monotonic()
        self._is_sent |= not self._link.breaker.is_open
        revoked = self._log.lock(self._names, self._token, self._is_tentative)
        self._names = revoked.names
        self.had_rows |= revoked.had_rows
        self.rival_writes |= revoked.rival_writes
        # Only now: a value that was read just before the lock may still be on its way to another thread.
        self._local.revoke(self._names)
        self._await_holders(revoked.woken)
        self._has_waited = True

    def _await_holders(self, woken: Mapping[Wakeup, float]) -> None:
        if woken:
            self.waited = True
            self._listener.wait_for(woken)

    def extend_if_due(self) -> None:
        with self._extending:
            if self not in self._held or (now := monotonic()) - self._extended <= EXTEND_AFTER:
                return
            if self._has_waited and (writers := self._log.extend(self._names, self._token)):
                self._extended, self.rivals = now, writers - 1
            else:  # a reader may have stored an old row meanwhile
                self._late.note(self._names)  # first too, or a save might take the new lock for the old
                self._lock_and_wait()
                self._late.note(self._names)

    def abandon(self) -> None:
        """Leave the lock to run out."""
        with self._extending:
            self._held.discard(self)
        self._orphan()
        self._local.revoke(self._names)

    def _orphan(self) -> None:
        if self._is_sent and len(self._orphans) < MAX_ORPHANS:
            self._orphans.add(self)

    def disown_if_due(self) -> None:
        """Redis honours a lock past its deadline while its process is connected, unless it is told this."""
        age, names = monotonic() - self._extended, self._names
        if DISOWN_FROM < age < DISOWN_UNTIL:
            size = 1 if self._link.sharded else scripts.BATCH
            batches = (names[at : at + size] for at in range(0, len(names), size))
            self._link.run_all([(scripts.DISOWN, batch, [self._token]) for batch in batches])
        if age > DISOWN_FROM:
            self._orphans.discard(self)

    def release(self, rows: Rows | None = None, is_retracted: bool = False) -> None:
        """Unlock, and store the committed `rows` in those slots that had a row and saw no other writer.

        `is_retracted` says that nothing was written, so the slots keep the time of their last real write.
        """
        try:
            with self._extending:
                self._held.discard(self)
            revoked = self._log.unlock(self._names, self._token, self._has_waited, rows or {}, is_retracted)
            self._names, self.stored = revoked.names, revoked.stored
        except BaseException:
            self._orphan()
            raise
        finally:
            self._local.revoke(self._names)
        if revoked.is_logged:  # the lock was lost, ran out or was never taken
            self._await_holders(revoked.woken)
            self._late.note(self._names)


class Writers:
    """Makes this process's write locks, and looks after those that are held."""

    def __init__(
        self, link: Link, tokens: Tokens, log: InvalidationLog, local: LocalTier, listener: Listener
    ) -> None:
        self.link = link
        self.tokens = tokens
        self.log = log
        self.local = local
        self.listener = listener
        self.late = LateWrites(link)
        # The watchdog extends these.
        self.held: set[WriteLock] = set()
        # And it disowns these, which were not released.
        self.orphans: set[WriteLock] = set()

    def lock(self, names: Iterable[str], is_dormant: bool = False) -> WriteLock:
        return WriteLock(self, names, is_dormant)

    def invalidate(self, names: Iterable[str]) -> None:
        """Drop slots whose write has committed already, and return once no process serves them."""
        self.log.refuse_new_primary()
        self.lock(names).release()

    def empty(self, names: Iterable[str]) -> None:
        """Drop slots and their lists of holders, as a write does."""
        lock = self.lock(names)
        try:
            lock.take()
        finally:
            lock.release()

    def clear(self) -> None:
        """Drop every cached value, in every process. Writers' locks and the fleet's figures stay."""
        for batch in self.link.scan():
            if names := [name for name in batch if not name.startswith(_NOT_SLOTS)]:
                self.empty(names)
        self.local.clear()

    def extend(self) -> None:
        for lock in tuple(self.held):
            with suppress(RedisAway):
                lock.extend_if_due()
        for lock in tuple(self.orphans):
            with suppress(RedisAway):
                lock.disown_if_due()
