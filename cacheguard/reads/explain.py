"""Tells which tier answered each read, or why it went to the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from cacheguard.profiling.callers import caller
from cacheguard.reasons import in_words

Tier = Literal["memory", "redis", "database", "fallback", "reused", "run"]
BLOCK_TIERS = ("reused", "run")

MAX_READS = 10_000


class Read(NamedTuple):
    """A read, or a computed block. A block's `model` is "page", "fragment" or "function"."""

    model: str
    key: str
    tier: Tier
    # Why no plain hit answered it, with the culprit if there is one.
    reason: str = ""
    # The statement that it ran, or would have run, without its parameters.
    sql: str = ""
    # The line of the project's code or template that made it.
    caller: str = ""

    def __str__(self) -> str:
        return f"{self.model} {self.key}: {self.tier}" + (f" ({self.reason})" if self.reason else "")


listeners: ContextVar[tuple[list[Read], ...]] = ContextVar("cacheguard_listeners", default=())


@contextmanager
def explain() -> Iterator[list[Read]]:
    """Yield a list that gains a `Read` for each guarded read and each computed block, up to 10,000."""
    reads: list[Read] = []
    listeners.set((*listeners.get(), reads))
    try:
        yield reads
    finally:
        listeners.set(tuple(other for other in listeners.get() if other is not reads))


def tell(model: str, key: str, sql: str, tier: Tier, reason: str = "", culprit: str = "") -> None:
    tell_of(Read(model, key, tier, in_words(reason, culprit), sql, caller()))


def tell_of(read: Read) -> None:
    for reads in listeners.get():
        if len(reads) < MAX_READS:
            reads.append(read)
