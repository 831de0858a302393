"""Tells which tier answered each read, or why it went to the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

Tier = Literal["memory", "redis", "database", "fallback"]

MAX_READS = 10_000


class Read(NamedTuple):
    model: str
    key: str
    tier: Tier
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.model} {self.key}: {self.tier}" + (f" ({self.reason})" if self.reason else "")


listeners: ContextVar[tuple[list[Read], ...]] = ContextVar("cacheguard_listeners", default=())


@contextmanager
def explain() -> Iterator[list[Read]]:
    """Yields a list that gains a `Read` for each read of a guarded queryset, up to 10,000."""
    reads: list[Read] = []
    listeners.set((*listeners.get(), reads))
    try:
        yield reads
    finally:
        listeners.set(tuple(other for other in listeners.get() if other is not reads))


def tell(read: Read) -> None:
    for reads in listeners.get():
        if len(reads) < MAX_READS:
            reads.append(read)
