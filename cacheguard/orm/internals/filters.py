"""The filter of an UPDATE or a DELETE, and what can be asked about its rows before it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models import Func, Model, QuerySet, Value
from django.db.models.expressions import Col, ColPairs, RawSQL
from django.db.models.sql import Query
from django.db.models.sql.where import ExtraWhere, WhereNode

from cacheguard.orm.schema.keys import conjuncts, equality
from cacheguard.orm.schema.tables import Table
from cacheguard.orm.schema.vendors import execute_untracked
from cacheguard.orm.types import Connection
from cacheguard.orm.writes.write_set import MAX_ROWS


def _parts(node: Any) -> Iterator[tuple[Any, bool]]:
    """Each expression, and whether it has others inside."""
    if isinstance(node, Query):
        inner = [node.where, *node.annotations.values(), *node.combined_queries]
    else:
        inner = [each for each in getattr(node, "get_source_expressions", list)() if each is not None]
    yield node, bool(inner)
    for each in inner:
        yield from _parts(each)


def _is_harmless(part: Any) -> bool:
    if isinstance(part, Query):
        return not (part.select_for_update or part.extra)
    return type(part).__module__.startswith("django.") and type(part) not in (Func, RawSQL, ExtraWhere)


class Filter:
    def __init__(self, query: Any, table: Table, connection: Any) -> None:
        self._query = query
        self._table = table
        self._connection = connection
        self._equalities = [found for node in conjuncts(query.where) if (found := equality(node))]

    def named_keys(self) -> list[str] | None:
        """The rows that it names by primary key."""
        key, db_table = self._table.key, self._query.get_meta().db_table
        if not key.exact:
            return None
        own = [(db_table, column) for column in self._table.key_columns]
        named = key.named_by(
            self._equalities, own, lambda col: (col.alias, col.target.column), self._connection, MAX_ROWS
        )
        return named[0] if named else None

    def needs_a_select(self) -> bool:
        """Whether only a SELECT could evaluate it, so that the database will refuse the write."""
        where = self._query.where
        return (
            bool(where.contains_over_clause or where.contains_aggregate)
            and self._query.count_active_tables() <= 1
        )

    def names_few_rows(self) -> bool:
        db_table = self._query.get_meta().db_table
        return any(
            len(each.values) <= MAX_ROWS
            and each.columns[0].target.unique
            and each.columns[0].alias == db_table
            for each in self._equalities
        )

    def can_repeat(self) -> bool:
        """Whether evaluating it has no effect. Users' own SQL may take a lock, or draw on a sequence."""
        return all(_is_harmless(part) for part, _ in _parts(self._query.where))

    def has_subquery(self) -> bool:
        """Users' own SQL may hold one."""
        return any(isinstance(part, Query) or not _is_harmless(part) for part, _ in _parts(self._query.where))

    def depends_on_row_alone(self) -> bool:
        """Whether a row that matches goes on matching while it is locked."""
        leaves = (part for part, is_branch in _parts(self._query.where) if not is_branch)
        return (
            not self.has_subquery()
            and self._query.count_active_tables() <= 1
            and all(isinstance(leaf, Col | ColPairs | Value | WhereNode) for leaf in leaves)
        )

    def matches_many(self) -> bool:
        """Whether more rows match at present than are worth naming."""
        query = self._matching()
        query.set_limits(MAX_ROWS, MAX_ROWS + 1)
        return bool(self._select(query, lock=False))

    def select_keys(self, lock: bool, among: Sequence[object] | None = None) -> list[tuple[Any, str | None]]:
        """The primary key and key of each matching row: at most one more than are worth naming."""
        query = self._matching()
        if among is not None:
            query.add_filter("pk__in", among)
        query.set_limits(high=MAX_ROWS + 1)
        return self._select(query, lock)

    def _matching(self) -> Any:
        query = self._query.chain(Query)
        query.clear_ordering(force=True)
        query.set_values([each.attname for each in query.get_meta().pk_fields])
        query.select_for_update = False
        return query

    def _select(self, query: Any, lock: bool) -> list[tuple[Any, str | None]]:
        compiler = query.get_compiler(connection=self._connection)
        try:
            sql, params = compiler.as_sql()
        except EmptyResultSet:
            return []
        # By hand, since Django refuses FOR UPDATE in a transaction that it didn't begin.
        rows = execute_untracked(self._connection, f"{sql} FOR UPDATE" if lock else sql, params)
        keys = (tuple(row) if len(row) > 1 else row[0] for row in compiler.results_iter([rows]))
        return list(zip(keys, map(self._table.key.spell, rows), strict=True))


def keys_named_by(queryset: QuerySet[Model], table: Table, connection: Connection) -> list[str] | None:
    """Return the primary keys that a queryset names, in all the parts of a union too, or else None."""

    def named(query: Query) -> list[str] | None:
        if not query.combinator:
            return Filter(query, table, connection).named_keys() if query.model is queryset.model else None
        parts = [named(each) for each in query.combined_queries]
        return None if None in parts else [key for part in parts for key in part or ()]

    return named(queryset.query)


def can_be_filtered(queryset: QuerySet[Model]) -> bool:
    return not (queryset.query.is_sliced or queryset.query.combinator)


def routing_of(queryset: QuerySet[Model]) -> tuple[str | None, Mapping[str, Model]]:
    """Return the alias that was given to `using()`, if any, and the hints for database routers."""
    return queryset._db, queryset._hints  # type: ignore[attr-defined]
