"""The write lock that is held across a COMMIT."""

import threading
from collections.abc import Collection
from time import monotonic, sleep
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cacheguard.core.runtime import Runtime

EXTEND_AFTER = 3.0
# A process that stood still this long while it took a lock can't count on that lock any more.
STALLED = 5.0


class WriteLock:
    """Writers never wait for each other here, only for read leases, so there is no deadlock."""

    def __init__(self, runtime: "Runtime", names: Collection[str]) -> None:
        self._runtime = runtime
        self._names = list(names)
        self._token = runtime.slots.new_token()
        self._extended = monotonic()
        self._extending = threading.Lock()
        self.had_rows: set[str] = set()
        self.waited = False

    def acquire(self) -> None:
        """Return once no process can serve these slots."""
        began = monotonic()
        self._lock_and_wait()
        if monotonic() - began > STALLED:
            self._lock_and_wait()

    def _lock_and_wait(self) -> None:
        runtime = self._runtime
        revoked = runtime.slots.lock(self._names, self._token)
        self._names = list(dict.fromkeys(revoked.names))
        self.had_rows |= revoked.had_rows
        # Only now: a lease granted just before the lock may still be on its way to another thread.
        runtime.local.revoke(self._names)
        runtime.write_locks.add(self)
        self._await_leases(revoked.leased)

    def _await_leases(self, leases: dict[str, float]) -> None:
        if not leases:
            return
        self.waited = True
        leased, deadline, pause = list(leases), monotonic() + max(leases.values()), 0.0001
        while leased and (left := deadline - monotonic()) > 0:
            sleep(min(pause, left))
            pause = min(pause * 1.5, 0.02)
            leased = self._runtime.slots.still_leased(leased)

    def extend_if_due(self) -> None:
        with self._extending:
            if self in self._runtime.write_locks and monotonic() - self._extended > EXTEND_AFTER:
                self._extended = monotonic()
                self._runtime.slots.lock(self._names, self._token)

    def abandon(self) -> None:
        """Leave the lock to run out."""
        with self._extending:
            self._runtime.write_locks.discard(self)
        self._runtime.local.revoke(self._names)

    def release(self) -> None:
        try:
            with self._extending:
                self._runtime.write_locks.discard(self)
            revoked = self._runtime.slots.unlock(self._names, self._token)
            self._names = revoked.names
        finally:
            self._runtime.local.revoke(self._names)
        # There are leases only if the lock was lost or ran out.
        self._await_leases(revoked.leased)
