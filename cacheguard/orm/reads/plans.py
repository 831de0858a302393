"""A way to answer one query: from slots, or failing that, by a SELECT that callers can share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from django.core.exceptions import EmptyResultSet

from cacheguard.core.errors import Bypass
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.reads.shapes import Shape
from cacheguard.orm.schema.tables import Table


class Plan(ABC):
    cached: CachedModel
    shape: Shape
    # Whether the model's max_stale covers all that is read.
    may_be_stale = False
    # The primary keys asked for, if nothing else is asked: then a fallback callable can stand in.
    bare_keys: Sequence[str] | None = None

    @abstractmethod
    def assemble(self, reading: ReadThrough) -> list[Value]:
        """The query's rows, from slots."""

    @abstractmethod
    def select(self) -> list[Value]:
        """The query's rows, from the primary database."""

    @abstractmethod
    def key(self) -> Hashable:
        """Equal for plans of one cached model that give the same rows."""

    @abstractmethod
    def describe(self) -> str: ...

    def _select_whole(self, query: Any, tables: Sequence[Table]) -> list[Value]:
        compiler = query.clone().get_compiler(self.cached.alias)
        try:
            sql, params = compiler.as_sql()
        except EmptyResultSet:
            raise Bypass("empty query") from None
        return [row[: compiler.col_count] for row in self.cached.execute(sql, params, tables, {})]
