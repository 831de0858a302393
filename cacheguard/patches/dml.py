"""Describes every statement that Django's insert, update and delete compilers write.

Signals miss update(), bulk writes, SET_DEFAULT and migrations, and a delete receiver turns fast deletes
off. All of those pass through these three compilers.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from django.db.models import Model
from django.db.models.constants import OnConflict
from django.db.models.expressions import Col, CombinedExpression, Value
from django.db.models.sql.where import WhereNode

from cacheguard.adapters.filters import Filter
from cacheguard.databases.base.statement import Verb, Where, Write
from cacheguard.dependencies import MAX_ROWS
from cacheguard.orm.maintenance import describe_save
from cacheguard.schema.stock import foreign_module
from cacheguard.schema.tables import Table, registry, table_of
from cacheguard.schema.types import Connection, Field, ModelClass
from cacheguard.shortcuts import NAMED_WRITES
from cacheguard.writes.tracker import tracker_of

# Django tells a compiler nothing of the instance that it is saving.
being_saved: ContextVar[Model | None] = ContextVar("cacheguard_being_saved", default=None)

# The methods of a compiler that decide which rows a statement writes, and with which keys.
_WRITING_SQL = frozenset(
    "as_sql _as_sql assemble_as_sql compile field_as_sql pre_save_val pre_sql_setup prepare_value".split()
)
_foreign_module = lru_cache(1024)(foreign_module)


@lru_cache(1024)
def _columns_of(model: ModelClass) -> tuple[list[str], frozenset[str]]:
    """Return the columns of the model's primary key, and all those in its own table."""
    meta = model._meta
    return [str(f.column) for f in meta.pk_fields], frozenset(
        str(f.column) for f in meta.local_concrete_fields
    )


class _Naming:
    query: Any
    connection: Connection
    returning_fields: Sequence[Field] | None = None

    if TYPE_CHECKING:

        def as_sql(self, *args: Any, **kwargs: Any) -> Any: ...
        def compile(self, node: object, *args: Any, **kwargs: Any) -> tuple[str, list[object]]: ...

    def _is_djangos(self) -> bool:
        """Another package's statement may write other rows than its query shows, so it counts as raw SQL."""
        for attributes in (vars(self), *map(vars, type(self).__mro__)):
            for name in attributes.keys() & _WRITING_SQL:
                if _foreign_module(attributes[name]):
                    return False
        return not NAMED_WRITES.cause

    def _describe(self, verb: Verb, sql: str, params: Sequence[object], fields: Sequence[Field]) -> Write:
        """`fields` are those that the statement sets in existing rows."""
        meta, name = self.query.get_meta(), table_of(self.query.model)
        table = registry().tables.get(name)
        columns = tuple([str(each.column) for each in fields])
        write = Write(verb, sql, params, name, meta.db_table, table, columns)
        write.may_cascade = verb is Verb.DELETE or any(each.unique for each in fields)
        if table is not None:
            # A migration's historical model may have another primary key, and other columns.
            key_columns, write.model_columns = _columns_of(meta.concrete_model)
            write.is_whole = key_columns != table.key_columns or not set(columns).isdisjoint(key_columns)
            write.is_managed = meta.managed
            write.has_returning = bool(self.returning_fields) and " RETURNING " in sql
        tracker_of(self.connection).named = write
        return write


class _Insert(_Naming):
    def as_sql(self, *args: Any, **kwargs: Any) -> list[tuple[str, Sequence[object]]]:
        statements: list[tuple[str, Sequence[object]]] = super().as_sql(*args, **kwargs)
        if not (args or kwargs) and self._is_djangos() and len(statements) == 1:
            query = self.query
            write = self._describe(Verb.INSERT, *statements[0], query.update_fields)
            write.is_whole |= len(query.objs) > MAX_ROWS
            if write.table is not None and not write.is_whole:
                write.keys = None if query.on_conflict == OnConflict.UPDATE else self._given_keys(write.table)
                write.has_row_id = write.table.key.plain_integer and self._is_named_by_row_id()
        return statements

    def _is_named_by_row_id(self) -> bool:
        """Where Django asks for the new key with RETURNING, the driver may have no `lastrowid`."""
        if self.connection.features.can_return_columns_from_insert:
            return False
        query, meta = self.query, self.query.get_meta()
        is_numbered = meta.pk is meta.auto_field and meta.pk not in query.fields
        return is_numbered and len(query.objs) == 1 and not query.on_conflict

    def _given_keys(self, table: Table) -> list[str] | None:
        if not table.key.exact:
            return []  # its sentinels depend on the table's set of rows instead
        fields = self.query.get_meta().pk_fields
        if not all(each in self.query.fields for each in fields):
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


class _UpdateOrDelete(_Naming):
    # The SQL of the query's own WHERE clause, if the statement has it as it is.
    _where: tuple[str, list[object]] | None = None

    def compile(self, node: object, *args: Any, **kwargs: Any) -> tuple[str, list[object]]:
        sql, params = super().compile(node, *args, **kwargs)
        if type(node) is WhereNode and node is self.query.where:
            self._where = sql, list(params)
        return sql, params

    def as_sql(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._is_djangos():
            return super().as_sql(*args, **kwargs)
        query, table = self.query, registry().tables.get(table_of(self.query.model))
        # Compiling replaces a filter that has joins with one that may or may not name the keys.
        where, chosen = query.where, table and Filter(query, table, self.connection)
        sql, params = super().as_sql()
        if sql:
            values = getattr(query, "values", ())
            fields = [field for field, _, _ in values]
            write = self._describe(Verb.UPDATE if fields else Verb.DELETE, sql, params, fields)
            write.is_whole |= not query.where
            if table and fields and (instance := being_saved.get()) is not None:
                write.saving = partial(describe_save, instance, self.connection)
                write.values = [value for _, _, value in values]
            if table and chosen and not write.is_whole:
                write.only_counts = bool(values) and all(_counts(field, new) for field, _, new in values)
                write.keys = chosen.named_keys()
                if query.where is not where:
                    chosen = Filter(query, table, self.connection)
                    write.keys = chosen.named_keys() if write.keys is None else write.keys
                # Only a save() has Django return columns from an UPDATE.
                write.is_few = write.keys is not None or write.has_returning or chosen.names_few_rows()
                if self._where and query.count_active_tables() <= 1 and chosen.can_repeat():
                    write.where = Where(*self._where, chosen.depends_on_row_alone())
        return sql, params


def _counts(field: Field, value: object) -> bool:
    """Return whether the value is like `F("stock") - 1` for the field `stock`."""
    if type(value) is not CombinedExpression or value.connector not in ("+", "-") or field.is_relation:
        return False
    own, step = value.lhs, value.rhs
    return type(own) is Col and own.target is field and type(step) is Value and bool(step.value)


_MIXINS = {
    "SQLInsertCompiler": _Insert,
    "SQLUpdateCompiler": _UpdateOrDelete,
    "SQLDeleteCompiler": _UpdateOrDelete,
}


@cache
def naming(name: str, compiler: type) -> type:
    """Return the compiler that Django knows by this name, extended to describe what it writes."""
    return type(name, (_MIXINS[name], compiler), {}) if name in _MIXINS else compiler
