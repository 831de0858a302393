"""Queries that name their rows by a primary key or a unique one."""

from collections.abc import Hashable
from typing import Any

from django.db import connections

from cacheguard.core.errors import Bypass
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.orm.internals.select import fingerprint
from cacheguard.orm.reads.by_query import Result
from cacheguard.orm.reads.conditions import Test, order_for, sort, test_for
from cacheguard.orm.reads.plans import Plan
from cacheguard.orm.reads.rows import CachedModel, Index
from cacheguard.orm.reads.shapes import Shape, shape_of
from cacheguard.orm.schema.keys import conjuncts, equality


class RowLookup(Plan):
    """`get(pk=)` or `in_bulk` on a queryset that was never built."""

    may_be_stale = True

    def __init__(self, cached: CachedModel, shape: Shape, keys: list[str]) -> None:
        self.cached = cached
        self.shape = shape
        self.bare_keys = self._keys = keys

    def assemble(self, reading: ReadThrough) -> list[Value]:
        index = self.cached.primary
        rows = list(reading.get(index.source, self._keys, index.load).values())
        if len(rows) > 1:
            sort(self.cached, rows, [], index.positions)
        return rows

    def select(self) -> list[Value]:
        return self.cached.primary.select(self._keys, {})

    def key(self) -> Hashable:
        return self._keys[0] if len(self._keys) == 1 else tuple(self._keys)

    def describe(self) -> str:
        return _describe("pk", self._keys)


def _describe(name: str, keys: list[str]) -> str:
    return f"{name}={keys[0]}" if len(keys) == 1 else f"{name} in {len(keys)} values"


class KeyLookup(Plan):
    def __init__(
        self,
        cached: CachedModel,
        query: Any,
        index: Index,
        keys: list[str],
        tests: list[Test],
        order: list[tuple[int, bool]],
    ) -> None:
        self.cached = cached
        self.shape = shape_of(cached, query)
        self.may_be_stale = not self.shape.joined
        self._query = query
        self._index = index
        self._keys = keys
        self._tests = tests
        self._order = order
        is_cut = query.low_mark or (query.high_mark is not None and query.high_mark < len(keys))
        if index is cached.primary and not tests and not is_cut:
            self.bare_keys = keys

    def assemble(self, reading: ReadThrough) -> list[Value]:
        rows = list(self._index.find(reading, self._keys, first=True).values())
        if self._tests:
            rows = [row for row in rows if all(test(row) for test in self._tests)]
        if len(rows) > 1:
            sort(self.cached, rows, self._order, self._index.positions)
        return self.shape.assemble(reading, rows[self._query.low_mark : self._query.high_mark])

    def select(self) -> list[Value]:
        return self._select_whole(self._query, self.shape.tables)

    def key(self) -> Hashable:
        if self.bare_keys and len(self._keys) == 1 and self.shape is shape_of(self.cached):
            return self._keys[0]
        return self.shape, fingerprint(self._query, ordered=True)

    def describe(self) -> str:
        names = (
            ["pk"] if self._index is self.cached.primary else [each.name for each in self._index.key.fields]
        )
        return _describe(",".join(names), self._keys)


def lookup_for(cached: CachedModel, query: Any) -> Plan | None:
    if len(query.alias_map) > 1 and not _joins_only_parents(query):
        return None
    nodes = list(conjuncts(query.where))
    equalities = [found for node in nodes if (found := equality(node))]
    if not equalities:
        return None
    if any(len(each.values) > cached.policy.max_rows for each in equalities):
        raise Bypass("too many values")
    connection, positions = connections[cached.alias], cached.positions
    for index in (cached.primary, *cached.uniques):
        named = index.key.named_by(
            equalities, index.positions, lambda col: positions.get(id(col.target)), connection, index.limit
        )
        if named is None:
            continue
        keys, used = named
        if not keys or query.low_mark == query.high_mark:
            raise Bypass("empty query")
        rest = [node for node in nodes if not any(node is each for each in used)]
        tests = [test for node in rest if (test := test_for(cached, node))]
        if len(tests) == len(rest) and not query.distinct:
            order = order_for(cached, query, several=len(keys) > 1)
            if order is None:  # as by a name, so the database's order is kept like a listing's
                return Result(cached, query, "rows")
            return KeyLookup(cached, query, index, keys, tests, order)
    return None


def _joins_only_parents(query: Any) -> bool:
    """Whether every table in the query holds a part of the queried row itself."""
    for alias, join in query.alias_map.items():
        if join.parent_alias and query.alias_refcount[alias]:
            link = getattr(join.join_field, "remote_field", None)
            if not (join.join_field.concrete and getattr(link, "parent_link", False)):
                return False
    return True
