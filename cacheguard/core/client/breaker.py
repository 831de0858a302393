"""The circuit breaker, which spares callers the wait for a server that is known to fail."""

import logging
import threading
from collections.abc import Callable

from cacheguard import signals
from cacheguard.core.clock import monotonic

logger = logging.getLogger("cacheguard")

# A breaker that opens again within this many seconds of closing has relapsed.
RELAPSE_WITHIN = 10.0
# After a relapse, probes must succeed for this long before it closes. That doubles with each further one.
FIRST_PROBATION, MAX_PROBATION = 1.0, 8.0
# After a failed probe, the next waits for a tenth of the outage so far, up to this many seconds.
MAX_PROBE_PAUSE = 5.0


def describe(error: BaseException) -> str:
    """Return an error as text for the log. A server that doesn't know AUTH quotes the password."""
    return f"{type(error).__name__}: {error}".partition(", with args beginning with")[0]


class Breaker:
    """Opens at the first failure. Probes in the background close it, so no request pays for them."""

    def __init__(self, alias: str, on_open: Callable[[], None], part: str = "", quiet: bool = False) -> None:
        """`part` tells an alias's breakers apart in the log. A `quiet` one neither logs nor signals."""
        self.alias = alias
        self.quiet = quiet
        self._part = part
        self._on_open = on_open
        self._whole = self
        self._lock = threading.Lock()
        self.is_open = False
        self.cause = ""
        self.error_type: type[BaseException] = Exception
        # When this breaker, or that of one of its shards, last opened or closed.
        self.changed = 0.0
        self._switched = self._probation = self._next_probe = 0.0
        self._well_since: float | None = None

    def for_shard(self, address: str) -> "Breaker":
        shard = Breaker(self.alias, self._on_open, f"{self._part} at the shard {address}", self.quiet)
        shard._whole = self
        return shard

    def open(self, error: BaseException) -> None:
        with self._lock:
            if self.is_open:
                return
            relapsed = self._switched and monotonic() - self._switched < RELAPSE_WITHIN
            self._probation = min(2 * self._probation or FIRST_PROBATION, MAX_PROBATION) if relapsed else 0.0
            self._well_since, self._next_probe = None, 0.0
            self.cause, self.error_type = describe(error), type(error)
            self._switch(True)
        if not self._whole.quiet:
            self._on_open()
            logger.warning("The breaker of cache %r%s opened. %s", self.alias, self._part, self.cause)
            signals.breaker_opened.send_robust(None, alias=self.alias, cause=self.cause)

    def close(self) -> None:
        with self._lock:
            if not self.is_open:
                return
            self._switch(False)
        if not self._whole.quiet:
            logger.warning("The breaker of cache %r%s closed: Redis answers again.", self.alias, self._part)
            signals.breaker_closed.send_robust(None, alias=self.alias)

    @property
    def is_due_a_probe(self) -> bool:
        return self.is_open and monotonic() >= self._next_probe

    def note_probe(self, succeeded: bool) -> None:
        """Close if the probes have now succeeded for long enough, or else put the next one off."""
        now = monotonic()
        if not succeeded:
            self._well_since = None
            self._next_probe = now + min((now - self._switched) / 10, MAX_PROBE_PAUSE)
            return
        if self._well_since is None:
            self._well_since = now
        if now - self._well_since >= self._probation:
            self.close()

    def _switch(self, is_open: bool) -> None:
        self._switched = self.changed = self._whole.changed = monotonic()
        self.is_open = is_open
