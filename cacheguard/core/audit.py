"""A database's slots are trusted only for a second after an audit of it began."""

import logging
from collections.abc import Callable
from typing import Protocol

from cacheguard.core.clock import monotonic

logger = logging.getLogger("cacheguard")

TRUST = 1.0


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
        self.is_auditor = False
        # Whether an audit has been running for so long that nobody waits for it any more.
        self.is_stalled = False
        # When this process's latest complete audit began.
        self.began = 0.0
        self.doubted = 0.0
        self.failed = 0.0
        self.failure = ""
        # The last span in which the slots were not trusted. A read that began in it waited for its end.
        self.pause = (0.0, 0.0)

    @property
    def is_able(self) -> bool:
        """Whether this process can be counted on to audit for the whole fleet."""
        return self.failed <= self.began and not (self.is_stalled or self.ledger.inline)

    def doubt(self) -> None:
        """Trust nothing until an audit of our own that begins after now."""
        self.doubted = monotonic()
        self.trusted_until = 0.0

    def trust_from(self, began: float) -> None:
        if (now := monotonic()) >= self.trusted_until:
            self.pause = (self.trusted_until or self.doubted, now)
        self.trusted_until = max(began, self.began) + TRUST
        if self.began <= self.doubted:  # checked last, so that a doubt from another thread is never lost
            self.trusted_until = 0.0

    def run(self, replay: Callable[[set[str]], object]) -> None:
        began = monotonic()
        try:
            self.ledger.replay(replay)
        except LedgerError as error:
            self.fail(str(error))
        else:
            self.began, self.failure = began, ""

    def fail(self, cause: str) -> None:
        if cause != self.failure:
            logger.warning("Nothing is served from the cache for the database %s: %s", self.name, cause)
        self.failed, self.failure = monotonic(), cause
        self.is_auditor = False
