"""Names the rows of every statement that Django's own compilers write.

Signals miss update(), bulk writes, SET_DEFAULT and migrations, and a delete receiver turns fast deletes
off. All of those pass through these three compilers.
"""

from functools import cache, partial
from typing import Any

from django.db.models.constants import OnConflict

from cacheguard.orm import process
from cacheguard.orm.internals.filters import Filter
from cacheguard.orm.schema.tables import Table, registry, table_of
from cacheguard.orm.writes.execution import Write
from cacheguard.orm.writes.tracker import tracker_of
from cacheguard.orm.writes.write_set import MAX_ROWS


class _Naming:
    query: Any
    connection: Any
    returning_fields: Any = None

    def _table(self) -> Table | None:
        return registry().tables.get(table_of(self.query.model))

    def _shares_key(self, table: Table) -> bool:
        """A migration's historical model may have another."""
        return [each.column for each in self.query.get_meta().pk_fields] == table.key_columns

    def _may_ask(self) -> bool:
        """An unmanaged model may stand for a view, or for a table with rules, where RETURNING fails."""
        return bool(self.query.get_meta().managed)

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
                write.keys = None if upserts else self._given_keys(table)
                can_return = self.connection.features.can_return_rows_from_bulk_insert
                write.may_return = can_return and (self._may_ask() or bool(self.returning_fields))
                write.has_row_id = table.key.plain_integer and self._is_one_numbered_row()
            self._name(write, table)
        return statements

    def _is_one_numbered_row(self) -> bool:
        query, meta = self.query, self.query.get_meta()
        is_numbered = meta.pk is meta.auto_field and meta.pk not in query.fields
        return is_numbered and len(query.objs) == 1 and not query.on_conflict

    def _given_keys(self, table: Table) -> list[str] | None:
        if not table.key.exact:
            return []  # its sentinels depend on the table's membership instead
        fields = self.query.get_meta().pk_fields
        if not self._shares_key(table) or not set(fields).issubset(self.query.fields):
            return None
        keys = []
        for instance in self.query.objs:
            values = [getattr(instance, each.attname) for each in fields]
            if any(value is None or hasattr(value, "resolve_expression") for value in values):
                return None
            key = table.key.key_of(values if len(values) > 1 else values[0], self.connection)
            if key is None:
                return None
            keys.append(key)
        return keys


class _Change(_Naming):
    """An UPDATE or a DELETE. Where its filter names no primary keys, the database is asked for them."""

    # What was learnt by locking rows first: their keys, and how many rows the statement must then change.
    _locked: tuple[list[str], int | None] | None = None

    def as_sql(self) -> Any:
        table = self._table()
        # Compiling rewrites a filter that has joins, into one that may or may not name the keys.
        keys = Filter(self.query, table, self.connection).named_keys() if table else None
        sql, params = super().as_sql()  # type: ignore[misc]
        if sql:
            columns = [value[0].column for value in getattr(self.query, "values", ())]
            write = Write(sql, params, keys=keys, columns=columns, deletes=not columns)
            if table and keys is None and self.query.where:
                self._find_rows(write, Filter(self.query, table, self.connection))
            self._name(write, table)
        return sql, params

    def _find_rows(self, write: Write, chosen: Filter) -> None:
        write.keys = chosen.named_keys()
        if self._locked is not None:
            write.keys, write.row_count = self._locked
        elif write.keys is None and self._may_ask():
            write.may_return = tracker_of(self.connection).vendor.returns_changed_rows
            if not chosen.names_few_rows() and chosen.can_repeat():
                write.is_large = partial(self._is_large, chosen)

    def _is_large(self, chosen: Filter) -> bool:
        self._intend_to_write()
        return chosen.matches_many()

    def _intend_to_write(self) -> None:
        tracker_of(self.connection).vendor.intend_to_write(self.connection, self.query.get_meta().db_table)


class _MySQLChange(_Change):
    """MySQL has no UPDATE ... RETURNING, so the rows are locked first."""

    def execute_sql(self, *args: Any, **kwargs: Any) -> Any:
        execute = super().execute_sql  # type: ignore[misc]
        chosen = self._filter_to_ask()
        if chosen is None:
            return execute(*args, **kwargs)
        self.connection.cursor().close()  # a health check reconnects here, and a tenant's backend switches
        with tracker_of(self.connection).writing("update"):
            self._lock_rows(chosen)
            return execute(*args, **kwargs)

    def _filter_to_ask(self) -> Filter | None:
        table = self._table()
        if table is None or not self.query.where or getattr(self.query, "related_updates", None):
            return None
        if not (self._may_ask() and self._shares_key(table) and process.current().tracks(self.connection)):
            return None
        chosen = Filter(self.query, table, self.connection)
        return chosen if chosen.named_keys() is None and not chosen.needs_a_select() else None

    def _lock_rows(self, chosen: Filter) -> None:
        reads_committed = tracker_of(self.connection).reads_committed()
        if not reads_committed and chosen.has_subquery():
            return  # a SELECT's subquery would read the snapshot, and the write's would not
        if reads_committed and not chosen.names_few_rows() and chosen.depends_on_row_alone():
            self._lock_seen_rows(chosen)
            return
        found = chosen.select_keys(lock=True)
        if (keys := _keys(found)) is not None:
            # The filter is not evaluated again: it might choose other rows.
            self.query.clear_where()
            self.query.add_filter("pk__in", [key for key, _ in found])
            self._locked = keys, None

    def _lock_seen_rows(self, chosen: Filter) -> None:
        """A locking scan would wait for rows that don't match, which an UPDATE passes over.

        The rows locked here are sure to be changed. So if no more than that many are, they are the ones.
        """
        self._intend_to_write()
        seen = chosen.select_keys(lock=False)
        if len(seen) <= MAX_ROWS:
            keys = _keys(chosen.select_keys(lock=True, among=[key for key, _ in seen]))
            self._locked = None if keys is None else (keys, len(keys))


def _keys(found: list[tuple[Any, str | None]]) -> list[str] | None:
    keys = [key for _, key in found if key is not None]
    return keys if len(keys) == len(found) <= MAX_ROWS else None


@cache
def naming(name: str, compiler: type, vendor: str) -> type:
    """The compiler that Django knows by this name, such that it names the rows that it writes."""
    change = _MySQLChange if vendor == "mysql" else _Change
    mixin = {"SQLInsertCompiler": _Insert, "SQLUpdateCompiler": change, "SQLDeleteCompiler": change}.get(name)
    return type(name, (mixin, compiler), {}) if mixin else compiler
