"""Queries that name their rows by a primary key or a unique one. They need no slot of their own."""

from operator import itemgetter
from typing import NamedTuple

from cacheguard.adapters.select import SimpleQuery
from cacheguard.core.errors import Bypass
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.profiling.shadow import Footprint
from cacheguard.reads.plans import Answer, Plan
from cacheguard.reads.rows import CachedModel, Index
from cacheguard.reasons import Reason


class RowLookup(Plan):
    """Asks for nothing but some keys' rows, as `get(pk=)`, `get(slug=)` and `in_bulk` do."""

    may_be_stale = True

    def __init__(self, index: Index, keys: list[str]) -> None:
        self.cached = cached = index.cached
        self.selection = cached.selection
        self.tables = cached.tables
        self.key = (index.plan_prefix, *keys)
        self.is_one_slot = len(keys) == 1 and index is cached.primary
        self.bare_keys = keys if index is cached.primary else None
        self._index = index
        self._keys = keys

    def assemble(self, reading: ReadThrough) -> Answer:
        rows = list(self._index.find(reading, self._keys, first=True).values())
        rows.sort(key=itemgetter(*self._index.positions))  # as they would come from the key's index
        return Answer(rows)

    def select(self, reason: str) -> list[Value]:
        return self._index.select(self._keys, {}, reason)

    def describe(self) -> tuple[str, str]:
        index, keys = self._index, self._keys
        name = "pk" if index is index.cached.primary else ",".join(each.name for each in index.key.fields)
        return f"{name}={index.shown(keys[0])}" if len(
            keys
        ) == 1 else f"{name} in {len(keys)} values", index.sql(len(keys))

    def footprint(self) -> Footprint:
        source = self._index.source
        slots = list(map(source.slot, self._keys))
        return Footprint(
            " ".join(slots), [*source.generations, *(slots if self.bare_keys else source.absence)]
        )


class NamedKeys(NamedTuple):
    index: Index  # type: ignore[assignment]
    keys: list[str]
    # Whether the query has no other condition, and no slice that could leave one of their rows out.
    asks_only_for_rows: bool


def named_keys(cached: CachedModel, query: SimpleQuery) -> NamedKeys | None:
    """Return the keys that the query confines its rows to, or None if it names none."""
    if any(each is not None and len(each.values) > cached.policy.max_rows for each in query.conditions):
        raise Bypass(Reason.TOO_MANY_VALUES)
    for index in (cached.primary, *cached.uniques):
        named = index.key.named_in(
            query.conditions,
            index.positions,
            lambda column: cached.positions.get(id(column.field)),
            index.limit,
        )
        if named is not None:
            keys, used = named
            if not keys or query.start == query.stop:  # only compiling it tells whether it is valid
                return None
            if index.key.plain_integer and len(keys) == 1 and index.key_for(int(keys[0])) is None:
                return None  # it doesn't fit the column, so Django needs no database
            is_cut = query.start > 0 or (query.stop is not None and query.stop < len(keys))
            return NamedKeys(index, keys, len(used) == len(query.conditions) and not is_cut)
    return None
