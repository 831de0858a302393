"""A database's slots are trusted only for a second or two after an audit of it began."""

import logging
from collections.abc import Callable
from typing import Literal, Protocol

from cacheguard.core.clock import monotonic

logger = logging.getLogger("cacheguard")

TRUST = 1.0
# An audit that is this old when it is first heard of comes from a slow database. It is trusted for this much
# longer, so that the next one can end in time. Together with TRUST, that stays below the promised 2 s.
LATE, GRACE = 0.65, 0.8
# One audit's time comes back from Redis a little different each time.
SAME = 0.1


class LedgerError(Exception):
    """The records can't be read."""


class Ledger(Protocol):
    """Where a database keeps its records."""

    # Whether only the caller's own thread can reach the database.
    inline: bool

    def replay(self, invalidate: Callable[[set[str]], object]) -> None:
        """Invalidate the slots of every commit that Redis may not have heard of, or raise `LedgerError`."""

    def close(self) -> None: ...


class Trust:
    """Until when a database's cached values may be served, and when one last was. Times are monotonic."""

    def __init__(self) -> None:
        self.trusted_until = 0.0
        self.used = 0.0


class Audit(Trust):
    """This process's audits of one database."""

    def __init__(self, name: str, ledger: Ledger) -> None:
        super().__init__()
        self.name = name
        self.ledger = ledger
        # Whether this process runs the fleet's audits, or one now in place of an auditor that is overdue.
        self.is_auditor = self.is_standby = False
        # Whether an audit has been running for so long that nobody waits for it any more.
        self.is_stalled = False
        # When this process's latest complete audit began.
        self.began = 0.0
        # When its last audit began, complete or not, and how long the last complete one took.
        self.tried = self.took = 0.0
        # When the fleet's latest audit began, and whether it was heard of late.
        self._latest, self.is_late = 0.0, False
        # Only an audit that began after the first of these counts, and one of our own after the second.
        self.doubted = self._own_after = 0.0
        self.failed = 0.0
        self.failure = ""
        # The last span in which the slots were not trusted. A read that began in it waited for its end.
        self.pause = (0.0, 0.0)

    @property
    def ability(self) -> Literal["able", "stuck", "failing", "inline"]:
        """Whether this process can be counted on to audit for the whole fleet."""
        if self.ledger.inline:
            return "inline"
        if self.is_stalled and monotonic() - self.tried > TRUST + GRACE:
            return "stuck"
        return "failing" if self.failed > self.began else "able"

    @property
    def needs_own(self) -> bool:
        """Whether no other process's audit will do. The first has to see to this release's tables."""
        return self.began <= (self.doubted if self.ledger.inline else self._own_after)

    @property
    def awaits_another(self) -> bool:
        """Whether it is in a doubt that another process's audit may be about to end."""
        return not (self.trusted_until or self.needs_own or self.is_auditor)

    @property
    def needed_after(self) -> float:
        """The time after which an audit must have begun to be trusted now."""
        return max(self.doubted, monotonic() - TRUST)

    def doubt(self, own: bool = False) -> None:
        """Trust nothing until an audit that begins after now: any process's, or only our `own`."""
        self.doubted = monotonic()
        if own:
            self._own_after = self.doubted
        self.trusted_until = 0.0

    def trust_from(self, began: float) -> None:
        if (now := monotonic()) >= self.trusted_until:
            self.pause = (self.trusted_until or self.doubted, now)
        began = max(began, self.began)
        if began > self._latest + SAME:
            self._latest, self.is_late = began, now - began > LATE
        self.trusted_until = began + TRUST + GRACE * self.is_late
        # Checked last, so that a doubt from another thread is never lost.
        if began <= self.doubted or self.needs_own:
            self.trusted_until = 0.0

    def run(self, replay: Callable[[set[str]], object]) -> None:
        self.tried = began = monotonic()
        try:
            self.ledger.replay(replay)
        except LedgerError as error:
            self.fail(str(error))
        else:
            self.began, self.took, self.failure = began, monotonic() - began, ""

    def fail(self, cause: str) -> None:
        if cause != self.failure:
            logger.warning("Nothing is served from the cache for the database %s: %s", self.name, cause)
        self.failed, self.failure = monotonic(), cause
        self.is_auditor = False
