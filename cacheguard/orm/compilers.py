"""Names the rows of every statement that Django's own compilers write.

Signals miss update(), bulk writes, SET_DEFAULT and migrations, and a delete receiver turns fast deletes
off. All of those pass through these three compilers.
"""

from functools import cache
from typing import Any

from django.db import transaction
from django.db.models.constants import OnConflict
from django.db.models.sql import Query

from cacheguard.orm import process
from cacheguard.orm.keys import conjuncts, equality
from cacheguard.orm.notes import MAX_ROWS
from cacheguard.orm.tables import Table, registry, table_of
from cacheguard.orm.tracker import tracker_of
from cacheguard.orm.writes import Write


class _Naming:
    query: Any
    connection: Any
    using: str | None
    returning_fields: Any = None

    def _table(self) -> Table | None:
        return registry().tables.get(table_of(self.query.model))

    def _shares_key(self, table: Table) -> bool:
        """A migration's historical model may have another."""
        return [each.column for each in self.query.get_meta().pk_fields] == table.key_columns

    def _name(self, write: Write, table: Table | None) -> None:
        name, known = table_of(self.query.model), registry()
        if name in known.cascades and (write.deletes or not known.referenced[name].isdisjoint(write.columns)):
            write.whole = known.cascades[name]
        if table is not None:
            if self._shares_key(table) and set(table.key_columns).isdisjoint(write.columns):
                write.table = table
            else:
                write.whole = {table, *write.whole}
        write.returning = bool(self.returning_fields) and " RETURNING " in str(write.sql)
        tracker_of(self.connection).named = write


class _Insert(_Naming):
    def as_sql(self) -> Any:
        statements = super().as_sql()  # type: ignore[misc]
        if len(statements) == 1:
            query, table, (sql, params) = self.query, self._table(), statements[0]
            upserts = query.on_conflict == OnConflict.UPDATE
            write = Write(sql, params, inserts=True, columns=[each.column for each in query.update_fields])
            if table is not None and len(query.objs) <= MAX_ROWS:
                write.idents = None if upserts else self._given_idents(table)
                write.may_return = self.connection.features.can_return_rows_from_bulk_insert
                write.has_row_id = len(query.objs) == 1 and not query.on_conflict and table.key.plain_integer
            self._name(write, table)
        return statements

    def _given_idents(self, table: Table) -> list[str] | None:
        if not table.key.exact:
            return []  # its sentinels depend on the table's membership instead
        fields = self.query.get_meta().pk_fields
        if not self._shares_key(table) or not set(fields).issubset(self.query.fields):
            return None
        idents = []
        for instance in self.query.objs:
            values = [getattr(instance, each.attname) for each in fields]
            if any(value is None or hasattr(value, "resolve_expression") for value in values):
                return None
            ident = table.key.ident_of(values if len(values) > 1 else values[0], self.connection)
            if ident is None:
                return None
            idents.append(ident)
        return idents


class _Change(_Naming):
    """An UPDATE or a DELETE."""

    _narrowed: list[str] | None = None

    def execute_sql(self, *args: Any, **kwargs: Any) -> Any:
        execute = super().execute_sql  # type: ignore[misc]
        table = self._table()
        if table is None or not self._needs_narrowing(table):
            return execute(*args, **kwargs)
        with transaction.atomic(self.using, savepoint=False):
            self._narrow(table)
            return execute(*args, **kwargs)

    def as_sql(self) -> Any:
        table = self._table()
        idents = self._filtered_idents(table)
        sql, params = super().as_sql()  # type: ignore[misc]
        if sql:
            values = getattr(self.query, "values", None)
            write = Write(
                sql, params, columns=[value[0].column for value in values or ()], deletes=not values
            )
            # Compiling rewrites the filter of an update that reaches a parent's table.
            write.idents = self._filtered_idents(table) if idents is None else idents
            write.may_return = (
                bool(self.query.where) and tracker_of(self.connection).vendor.returns_changed_rows
            )
            self._name(write, table)
        return sql, params

    def _filtered_idents(self, table: Table | None) -> list[str] | None:
        if self._narrowed is not None or table is None or not table.key.exact or not self.query.where:
            return self._narrowed
        equalities = [found for node in conjuncts(self.query.where) if (found := equality(node))]
        own = [(self.query.get_meta().db_table, column) for column in table.key_columns]
        named = table.key.named_by(
            equalities, own, lambda col: (col.alias, col.target.column), self.connection, MAX_ROWS
        )
        return named[0] if named else None

    def _needs_narrowing(self, table: Table) -> bool:
        return (
            self.connection.vendor == "mysql"
            and self.using is not None
            and bool(self.query.where)
            and self.query.get_meta().managed
            and not getattr(self.query, "related_updates", None)
            and process.current().tracks(self.connection)
            and self._shares_key(table)
            and self._filtered_idents(table) is None
        )

    def _narrow(self, table: Table) -> None:
        """MySQL has no UPDATE ... RETURNING. So lock the matching rows first, and change none but those."""
        matching = self.query.chain(Query)
        matching.clear_ordering(force=True)
        matching.set_values([each.attname for each in matching.get_meta().pk_fields])
        matching.select_for_update = True
        matching.set_limits(high=MAX_ROWS + 1)
        compiler = matching.get_compiler(self.using)
        rows = [row for chunk in compiler.execute_sql() for row in chunk]
        idents = [ident for row in rows if (ident := table.key.ident(row)) is not None]
        if len(idents) == len(rows) <= MAX_ROWS:
            keys = [tuple(row) if len(row) > 1 else row[0] for row in compiler.results_iter([rows])]
            self.query.add_filter("pk__in", keys)
            self._narrowed = idents


_MIXINS = {"SQLInsertCompiler": _Insert, "SQLUpdateCompiler": _Change, "SQLDeleteCompiler": _Change}


@cache
def naming(name: str, compiler: type) -> type:
    """The compiler that Django knows by this name, such that it names the rows that it writes."""
    return type(name, (_MIXINS[name], compiler), {}) if name in _MIXINS else compiler
