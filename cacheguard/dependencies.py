"""Decides what a write invalidates. This module has no state and does no I/O.

A read describes itself as a `ReadSet`, and a write as a `Change`. Both are mapped to generations here, so
that a change which can alter an answer always locks a generation that the answer was stamped with.

A table has one generation that everything depends on, and one for each of its *parts*: its set of rows,
each column, and "any column". A read that is confined to a scope, such as `basket_id = 5`, uses that
scope's own generations of those parts, so writes under other baskets leave it alone.

A table in a tenant's schema has rows and generations of its own. A writer that doesn't know the schema locks
the common ones, so all that is read from such a table depends on those too.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote
from zlib import crc32

from cacheguard.schema.tables import Table

# A transaction that writes more of a table's rows invalidates the table.
MAX_ROWS = 1000
# A scope column's values share this many sets of generations, which bounds the keys in Redis.
SCOPE_BUCKETS = 4096
# A read of more values is not scoped, and a write of more invalidates all of that column's scopes.
MAX_SCOPE_VALUES = 32

_ROWS, _ANY_COLUMN, _ANY_VALUE = "rows", "columns", "any"
_GENERATION = re.compile(r".*?:([^:]+):(generation|rows|columns|column:[^:@]+)(?:@[^:]+=\w+)?")


class Scope(NamedTuple):
    """The rows in which one of `Table.scope_columns` has one of these values, spelled as keys are."""

    column: str
    values: frozenset[str]


class TableRead(NamedTuple):
    """What one use of a table in a query depends on."""

    table: Table
    columns: frozenset[str] = frozenset()
    scope: Scope | None = None
    # False where no new row can alter the answer, as for the target of an enforced foreign key.
    membership: bool = True


class ReadSet(NamedTuple):
    """All that an answer depends on, apart from the rows that it takes from their own slots."""

    tables: tuple[TableRead, ...]


@dataclass(frozen=True, slots=True)
class Change:
    """What a write did to one table. `Change(table)` means that anything in it may have changed."""

    table: Table
    # The primary keys of the rows that were written.
    keys: Collection[str] | None = None
    # The columns whose values an update changed. None means any of them, and is also what a delete gives:
    # the same transaction may insert the row again with other values.
    columns: Collection[str] | None = None
    # Whether rows may have been inserted or deleted.
    membership: bool = True
    # For each scope column, its non-null values in those rows before and after. One left out is not known.
    scopes: Mapping[str, Collection[str]] = field(default_factory=dict)
    # The tenant's schema that the write was confined to, if the database has said so.
    schema: str = ""


class SlotNames:
    """Names one database's slots. Every release must spell them alike, or it misses the others' values."""

    def __init__(self, database: str, schemas: Mapping[str, str] | None = None) -> None:
        """`schemas` has, by `Table.name`, the tenant's schema in which a reader finds that table."""
        self._database = database
        self.schemas = schemas or {}
        # Whether a query has shown that `schemas` is wrong.
        self.is_outdated = False

    def schema_of(self, table: Table) -> str:
        return self.schemas.get(table.name, "")

    def _place(self, table: Table) -> str:
        schema = self.schemas.get(table.name)
        return f"{self._database}/{quote(schema)}" if schema else self._database

    def within(self, table: Table, schema: str) -> "SlotNames":
        """Return the names of the table's slots in this tenant's schema, or the common ones."""
        return SlotNames(self._database, {table.name: schema})

    def row_prefix(self, table: Table) -> str:
        return f"{self._place(table)}:{table.root}:row:"

    def row(self, table: Table, key: str) -> str:
        return self.row_prefix(table) + table.key.in_slot(key)

    def pointer_prefix(self, table: Table, columns: Iterable[str]) -> str:
        return f"{self._place(table)}:{table.root}:by:{','.join(columns)}:"

    def result_prefix(self, table: Table) -> str:
        return f"{self._place(table)}:{table.root}:result:"

    def generation(self, table: Table) -> str:
        """Return the generation that all of the table's rows and results depend on."""
        return f"{self._place(table)}:{table.root}:generation"

    def read_by_rows(self, own: Table, *parents: Table) -> tuple[str, ...]:
        """Return the generations of a model's rows. Not every parent's writers can name their slots."""
        reads = [TableRead(own, membership=False)]
        for table in parents:
            is_named = self.row_prefix(table) == self.row_prefix(own)
            reads.append(TableRead(table, frozenset(() if is_named else table.columns), None, not is_named))
        return self.read_by(ReadSet(tuple(reads)))

    def read_by(self, read_set: ReadSet) -> tuple[str, ...]:
        """Return the generations that an answer has to be stamped with."""
        return tuple(dict.fromkeys(name for read in read_set.tables for name in self._read_by(read)))

    def locked_by(self, change: Change) -> set[str]:
        """Return the slots that a write has to lock: its rows, and generations."""
        table = change.table
        if change.schema != self.schema_of(table):
            return self.within(table, change.schema).locked_by(change)
        if change.keys is None:
            return {self.generation(table)}
        scopes = {**change.scopes, table.key_columns[0]: change.keys} if table.key.is_scope else change.scopes
        suffixes = [""]
        for column in table.scope_columns:
            values = scopes.get(column)
            is_known = values is not None and len(values) <= MAX_SCOPE_VALUES
            suffixes += _suffixes(column, map(_bucket, values or ()) if is_known else [_ANY_VALUE])
        rows = {self.row(table, key) for key in change.keys}
        return rows.union(self._parts(table, _changed(change), suffixes))

    def _read_by(self, read: TableRead) -> Iterator[str]:
        table, scope, columns, suffixes = read.table, read.scope, read.columns, [""]
        membership = read.membership
        if self.schema_of(table):
            yield from self.within(table, "").read_by(ReadSet((TableRead(table, frozenset(table.columns)),)))
        if scope is not None:
            columns |= {scope.column}  # a row can move into the scope, or out of it
            # It can also be deleted elsewhere and inserted here, while a deferred foreign key refers to it.
            membership |= scope.column not in table.key_columns
        if scope is not None and len(scope.values) <= MAX_SCOPE_VALUES:
            suffixes = _suffixes(scope.column, [_ANY_VALUE, *sorted(map(_bucket, scope.values))])
        # A write that changes a primary key invalidates the whole table.
        parts = [f"column:{column}" for column in sorted(columns.difference(table.key_columns))]
        yield self.generation(table)
        yield from self._parts(table, [_ROWS] * membership + [_ANY_COLUMN] * bool(parts) + parts, suffixes)

    def _parts(self, table: Table, parts: Iterable[str], suffixes: Collection[str]) -> Iterator[str]:
        place = self._place(table)
        return (f"{place}:{table.name}:{part}{suffix}" for part in parts for suffix in suffixes)


def part_of(slot: str) -> tuple[str, str] | None:
    """Return the table and the part that a generation stands for, whatever its scope. None for other slots.

    The part is "table", "rows", "columns" or "column:<name>".
    """
    found = _GENERATION.fullmatch(slot)
    if found is None or ":row:" in slot[: found.start(2)]:
        return None
    return found[1], "table" if found[2] == "generation" else found[2]


def _changed(change: Change) -> list[str]:
    table, columns = change.table, change.columns
    if columns is None or (len(columns) > 1 and table.columns.issubset([*columns, *table.key_columns])):
        parts = [_ANY_COLUMN]
    else:
        parts = [f"column:{column}" for column in columns]
    return [_ROWS] * change.membership + parts


def _suffixes(column: str, buckets: Iterable[str]) -> list[str]:
    return [f"@{column}={bucket}" for bucket in buckets]


def _bucket(value: str) -> str:
    """Neighbouring integers, which tend to be in use at the same time, never share a bucket."""
    return str((int(value) if value.isdecimal() else crc32(value.encode())) % SCOPE_BUCKETS)
