"""What can be told of the rows that a write, or a queryset given to `maintenance`, chooses."""

from __future__ import annotations

from collections.abc import Mapping

from django.db.models import Func, Model, QuerySet, Value
from django.db.models.expressions import Col, ColPairs, RawSQL
from django.db.models.sql import Query
from django.db.models.sql.where import ExtraWhere, WhereNode

from cacheguard.adapters.where import children_of, conditions_of, walk
from cacheguard.dependencies import MAX_ROWS
from cacheguard.schema.conditions import Comparison
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection


class Filter:
    """The WHERE clause of a query on `table`."""

    def __init__(self, query: Query, table: Table, connection: Connection) -> None:
        self._query = query
        self._table = table
        self._alias = query.get_meta().db_table
        self._conditions = conditions_of(query, connection)

    def named_keys(self) -> list[str] | None:
        """Return the primary keys that it confines the rows to, or None if it names none."""
        table = self._table
        if not table.key.exact:
            return None
        own = [(self._alias, column) for column in table.key_columns]
        named = table.key.named_in(
            self._conditions, own, lambda column: (column.alias, column.field.column), MAX_ROWS
        )
        return named[0] if named else None

    def names_few_rows(self) -> bool:
        """Return whether it confines a unique column to a short list of values."""
        return any(
            isinstance(each, Comparison)
            and each.operator == "in"
            and len(each.values) <= MAX_ROWS
            and each.columns[0].field.unique
            and each.columns[0].alias == self._alias
            for each in self._conditions
        )

    def can_repeat(self) -> bool:
        """Return whether evaluating it has no effect. Users' own SQL may take a lock or use a sequence."""
        return self._is_simple() or all(map(_is_harmless, walk(self._query.where)))

    def depends_on_row_alone(self) -> bool:
        """Return whether a row that matches goes on matching for as long as it is locked."""
        return self._is_simple() or all(
            _is_harmless(node)
            and not isinstance(node, Query)
            and (children_of(node) or isinstance(node, Col | ColPairs | Value | WhereNode))
            for node in walk(self._query.where)
        )

    def _is_simple(self) -> bool:
        return all(isinstance(each, Comparison) for each in self._conditions)


def _is_harmless(node: object) -> bool:
    if isinstance(node, Query):
        return not (node.select_for_update or node.extra)
    return type(node).__module__.startswith("django.") and type(node) not in (Func, RawSQL, ExtraWhere)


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
