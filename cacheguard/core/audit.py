"""A database's slots are trusted only for a second after an audit of it began."""

import logging
from collections.abc import Callable, Sequence
from time import monotonic
from typing import NamedTuple, Protocol

logger = logging.getLogger("cacheguard")

TRUST = 1.0
# Past this many slots, a backlog is replayed as invalidations of whole tables.
MAX_REPLAYED = 1000


class Record(NamedTuple):
    """A commit that Redis may not have heard of."""

    id: int
    generations: list[str]
    slots: list[str]


class LedgerError(Exception):
    """The records can't be read."""


class Ledger(Protocol):
    """Where a database keeps its records."""

    # Whether only the caller's own thread can reach the database.
    inline: bool

    def read(self) -> list[Record]: ...
    def delete(self, records: Sequence[Record]) -> None: ...
    def close(self) -> None: ...


class Audit:
    """This process's trust in one database. Times are monotonic."""

    def __init__(self, name: str, ledger: Ledger) -> None:
        self.name = name
        self.ledger = ledger
        self.trusted_until = 0.0
        self.used = 0.0
        self.is_auditor = False
        # When this process's latest complete audit began.
        self.began = 0.0
        self.doubted = 0.0
        self.failed = 0.0
        self.failure = ""

    def doubt(self) -> None:
        """Trust nothing until an audit of our own that begins after now."""
        self.doubted = monotonic()
        self.trusted_until = 0.0

    def trust_from(self, began: float) -> None:
        self.trusted_until = max(began, self.began) + TRUST
        if self.began <= self.doubted:  # checked last, so that a doubt from another thread is never lost
            self.trusted_until = 0.0

    def run(self, replay: Callable[[set[str]], object]) -> None:
        """Replay the records, then delete the very ones that were read: a lower id can commit later."""
        began = monotonic()
        try:
            records = self.ledger.read()
            if records:
                slots = {slot for record in records for slot in record.slots}
                if len(slots) > MAX_REPLAYED:
                    slots = {generation for record in records for generation in record.generations}
                replay(slots)
                self.ledger.delete(records)
        except LedgerError as error:
            self.fail(str(error))
        else:
            self.began, self.failure = began, ""

    def fail(self, cause: str) -> None:
        if cause != self.failure:
            logger.warning("Nothing is served from the cache for the database %s: %s", self.name, cause)
        self.failed, self.failure = monotonic(), cause
        self.is_auditor = False
