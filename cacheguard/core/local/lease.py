"""The process lease, after "Volume Leases" (Yin, Alvisi, Dahlin and Lin, 1999).

A slot lists its holders for minutes, but a process serves from memory only under one short lease. Each
renewal reads what is new in the invalidation log. So a writer waits only for holders whose lease is live, and
only until that lease ends.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.core.local.tier import LocalEntry, LocalTier
from cacheguard.core.slots.log import LEASE_LENGTH, InvalidationLog, Logged, Position
from cacheguard.core.slots.source import milliseconds
from cacheguard.core.threads import Loop

LENGTH = LEASE_LENGTH
# A lease is counted from before it was asked for, and only this share is used: clocks drift.
USED = 0.95
# The most by which two machines' clocks are taken to differ in speed.
DRIFT = 0.0005
# Where a renewal takes less than this many seconds, the first hit after the lease has ended makes it. That
# costs a busy process less than a thread would, which has to take the GIL after each system call.
QUICK = 0.003
# Elsewhere, a hit after this share of the lease has it renewed in the background, which can take 50 ms.
RENEW_AT = 0.3
# How long a slot lists a holder. A young process gets less, since a job that exits leaves its name behind.
FIRST_HOLD, LONGEST_HOLD = 15.0, 1800.0


class ProcessLease:
    def __init__(
        self, log: InvalidationLog, local: LocalTier, require: Callable[[Audit, float], None]
    ) -> None:
        """`require` returns once an audit is trusted, or raises."""
        self._log = log
        self._local = local
        self._require = require
        self._seen: Position | None = None
        # When the latest lease was asked for.
        self._asked = 0.0
        # Our clock is at most this far ahead of Redis's.
        self._offset = math.inf
        self._durations: deque[float] = deque(maxlen=16)
        self._born = self._lapsed = monotonic()
        self._renewing = threading.Lock()
        self._extending = threading.Lock()
        self._is_due = False
        self.loop = Loop("lease", self._renew_if_due, pause=None)
        local.renew_ahead = self._renew_ahead

    def recall(self, key: Hashable) -> LocalEntry | None:
        """As `LocalTier.recall`, but first renew the lease and the audit if only they are in the way."""
        entry, now = self._local.entries.get(key), monotonic()
        if entry is None or now >= entry.expires:
            return None
        try:
            if isinstance(audit := entry.trust, Audit) and now >= audit.trusted_until:
                audit.used = now
                self._require(audit, now)
            if now >= self._local.leased_until:
                self.renew(now)
        except Unserved:
            return None
        return self._local.recall(key, now)

    def follows_log(self) -> bool:
        """Return whether there is a position to follow the log from. Nothing can be kept without one."""
        if self.loop.stopped or monotonic() < self._local.rests_until or not self._log.is_up:
            return False
        if self._seen is None:
            with suppress(RedisAway):
                self.renew(monotonic())
        return self._seen is not None

    def hold_length(self, now: float) -> int:
        """Return for how many milliseconds this process asks to be listed as a holder."""
        return milliseconds(min(FIRST_HOLD + 20 * (now - self._born), LONGEST_HOLD))

    def renew(self, needed_until: float) -> None:
        """Renew the lease, unless another thread has made it last beyond `needed_until` meanwhile."""
        local = self._local
        with self._renewing:
            if needed_until < local.leased_until or self.loop.stopped or monotonic() < local.rests_until:
                return
            asked = monotonic()
            seen, logged = self._log.renew(LENGTH, self._seen)
            self._follow_clock(asked, seen.time / 1000)
            self._note_missed(logged)
            self._drop_logged(logged)
            self._seen, self._asked = seen, asked
            self._durations.append(monotonic() - asked)
            share = USED if min(self._durations) < QUICK else RENEW_AT
            with self._extending:
                if asked >= self._lapsed:
                    local.leased_until, local.renew_at = asked + LENGTH * USED, asked + LENGTH * share

    def catch_up(self) -> bool:
        """Read the log as it is now. Returns whether the local tier has heard of every write in it."""
        leased_until = monotonic() + LENGTH * USED
        if self._log.is_up:
            with suppress(RedisAway):
                self.renew(leased_until)
        return self._local.leased_until >= leased_until

    def _follow_clock(self, asked: float, redis_time: float) -> None:
        """A slow renewal says little of when Redis answered, so the closest bound of them all is kept."""
        now = monotonic()
        known = self._offset + DRIFT * (now - self._asked)
        has_jumped = known < asked - redis_time - 0.001
        self._offset = now - redis_time if has_jumped else min(known, now - redis_time)

    def _note_missed(self, logged: list[Logged] | None) -> None:
        """Note the writes under the last lease whose slots are still held."""
        if self._seen is None:
            return
        local, lease = self._local, (self._asked, self._asked + LENGTH)
        if logged is None:
            local.missed.add_gap(lease)
        for entry in logged or ():
            if entry.request and not entry.is_own and entry.time < self._seen.time + milliseconds(LENGTH) + 1:
                local.note_missed(entry.request, entry.slots, self._offset + entry.time / 1000, lease)
            local.missed.settle(entry.slots)

    def may_have_missed(self, slots: Collection[str], moment: float) -> bool:
        """Return whether memory may have had an old value of one of the slots at that moment."""
        if self._asked <= moment <= self._asked + LENGTH:
            self.catch_up()
        is_unknown = self._asked <= moment <= self._asked + LENGTH
        return is_unknown or self._local.missed.any_at(slots, moment)

    def _drop_logged(self, logged: list[Logged] | None) -> None:
        if logged is None:
            self._local.revoke_all()
        else:  # a process drops its own entries as it writes
            slots = {slot for entry in logged if not entry.is_own for slot in entry.slots}
            self._local.revoke(slots)
            self._local.missed.settle(slots)
        self._local.missed.log_was_read()

    def lapse(self) -> None:
        """Serve nothing from memory until the log has been read again."""
        with self._extending:
            self._lapsed = monotonic()
            self._local.leased_until = self._local.renew_at = 0.0

    def _renew_ahead(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.loop.wake()

    def _renew_if_due(self) -> None:
        try:
            if self._is_due and monotonic() >= self._local.renew_at:
                with suppress(RedisAway):
                    self.renew(self._local.leased_until)
        finally:
            self._is_due = False

    def end(self) -> None:
        """Give the lease up for good, so that no writer waits for this process."""
        self.loop.stop()
        with self._renewing:
            was_live = monotonic() < self._local.leased_until
            self.lapse()
            if was_live:
                with suppress(RedisAway):
                    self._log.renew(-1, None)
