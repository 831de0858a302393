"""A way to answer one query: from slots, or failing that, by a SELECT that callers can share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from datetime import datetime
from typing import NamedTuple

from cacheguard.adapters.selection import Selection
from cacheguard.core.errors import Bypass
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.profiling.shadow import Footprint
from cacheguard.reads.rows import CachedModel
from cacheguard.schema.tables import Table


class Answer(NamedTuple):
    """The query's rows, as the database's driver would give them."""

    rows: Sequence[Value]
    # For a query on the current time, when they hold. See `instants`.
    intervals: Value = ()


class Loaded(Bypass):
    """The database has given the rows already, but they can't be cached."""

    def __init__(self, reason: str, rows: list[Value]) -> None:
        super().__init__(reason)
        self.rows = rows


class Plan(ABC):
    """Threads may share one, so nothing in it changes."""

    cached: CachedModel
    selection: Selection
    tables: list[Table]
    # Equal for plans that give the same rows, if the answer's intervals hold for both.
    key: Hashable
    # Those of its SQL, unless it asks only for rows by their keys.
    params: Sequence[object] = ()
    # The query's values of the current time, which `key` leaves out.
    instants: Sequence[datetime] = ()
    # Whether `key` names one slot's value in the local tier, so that the answer needs no entry of its own.
    is_one_slot = False
    # Whether the model's max_stale covers all that is read.
    may_be_stale = False
    # The primary keys asked for, if nothing else is asked. A fallback callable can then stand in.
    bare_keys: Sequence[str] | None = None

    @abstractmethod
    def assemble(self, reading: ReadThrough) -> Answer:
        """Return the query's rows, from slots."""

    @abstractmethod
    def select(self, reason: str) -> list[Value]:
        """Return the query's rows, from the primary database."""

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """Return a few words that name the answer, and the SQL that it stands for."""

    @abstractmethod
    def footprint(self) -> Footprint: ...
