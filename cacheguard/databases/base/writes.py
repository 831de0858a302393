"""Runs a compiler's statement so that the database says which rows it changed, and what in them.

Old values are read first, under the rows' locks. New ones come from a RETURNING clause or, on MySQL,
from a second SELECT. The statement's own SET and WHERE clauses are never altered.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Protocol

from cacheguard.databases.base.catalogue import Vendor
from cacheguard.databases.base.connections import Row, execute_untracked
from cacheguard.databases.base.cursors import Call, Sql
from cacheguard.databases.base.differences import Watched
from cacheguard.databases.base.metadata import Catalogue
from cacheguard.databases.base.statement import Prediction, ReturnedRow, Save, Verb, Write
from cacheguard.dependencies import MAX_ROWS, Change
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

_watched = lru_cache(1024)(Watched)
LIMIT = f"LIMIT {MAX_ROWS + 1}"

Columns = tuple[str, ...]


@lru_cache(1024)
def select_list(columns: Columns, pattern: str, later_pattern: str = "", start: int = 0) -> str:
    """Return a select list. The columns from `start` on follow `later_pattern`, if there is one."""
    patterns = [pattern] * start + [later_pattern or pattern] * len(columns)
    return ", ".join(map(str.format, patterns, columns))


@lru_cache(1024)
def _merged(first: Columns, second: Columns) -> tuple[Columns, list[int]]:
    """Return the columns of both, each once, and where those of `second` are among them."""
    columns = tuple(dict.fromkeys(first + second))
    return columns, [columns.index(each) for each in second]


class WrittenDatabase(Protocol):
    """What an execution needs of a `Database`."""

    vendor: Vendor

    def catalogue(self, connection: Connection) -> Catalogue: ...

    def marked(self, connection: Connection, table: Table, sql: str) -> AbstractContextManager[str]: ...


class Execution:
    """One run of one statement. Each database has a subclass."""

    def __init__(
        self, write: Write, table: Table, call: Call, connection: Connection, database: WrittenDatabase
    ) -> None:
        self._write = write
        self.table = table
        self._call = call
        self._connection = connection
        self._database = database
        # The columns that may be read. An unmanaged model may be wrong about its table, even about its key.
        present = write.model_columns & database.catalogue(connection).columns.get(table.name, frozenset())
        self._may_ask = write.is_managed and present.issuperset([*table.key_columns, *write.columns])
        self._present = present
        self._watched = _watched(table, write.columns, present)
        # Whether the statement itself has succeeded, whatever fails after it.
        self.has_run = False
        # The row of a save, as the database has it.
        self.returned: ReturnedRow | None = None

    def can_name_rows(self) -> bool:
        write = self._write
        return write.is_whole or write.keys is not None or write.has_row_id or self.can_ask()

    def run(self, begin: bool) -> Change | None:
        """Execute the statement, after a BEGIN if `begin`, and return what it changed, if anything."""
        if begin:
            execute_untracked(self._connection, self._database.vendor.begin)
        return self._ask() if self.can_ask() else self._run_as_it_is()

    def can_run_in_time(self) -> bool:
        return False

    def run_in_time(self, seconds: float) -> bool:
        """Execute the statement under autocommit. Return False if it took this long, and so was undone."""
        raise NotImplementedError

    def predict(self, prediction: Prediction) -> Change | None:
        """Return what the statement will change if the prediction holds, or None if it can't check that."""
        return None

    def run_if_unchanged(self, prediction: Prediction, seconds: float) -> bool:
        """Execute the statement, only on the predicted row and in time (0: no limit). Return whether."""
        raise NotImplementedError

    @property
    def rowcount(self) -> int:
        return self._call.rowcount

    def can_ask(self) -> bool:
        write, features = self._write, self._connection.features
        if write.is_whole or not self._may_ask:
            return False
        if write.verb is Verb.INSERT:
            return features.can_return_rows_from_bulk_insert
        return self._database.vendor.returns_changed_rows

    def _ask(self) -> Change | None:
        raise NotImplementedError

    def _run_as_it_is(self) -> Change | None:
        self._send(self._write.sql)
        return self._from_statement()

    def _from_statement(self) -> Change | None:
        """Return what the statement itself shows, when the database has not said more."""
        write = self._write
        if write.verb is not Verb.INSERT and self._call.rowcount == 0:
            return None
        keys = [str(self._call.lastrowid)] if write.keys is None and write.has_row_id else write.keys
        if keys is None or write.is_whole:
            return Change(self.table)
        columns = None if write.verb is Verb.DELETE else write.columns
        return Change(self.table, keys, columns, write.verb is not Verb.UPDATE)

    def _from_rows(self, before: Sequence[Row] | None, written: Sequence[Row] | None) -> Change | None:
        """`written` is the rows as the statement left them or, for a DELETE, found them."""
        if written is None or len(written) > MAX_ROWS:
            return self._from_statement()
        if not written:
            return None
        if self._write.verb is Verb.UPDATE:
            return self._watched.updated(before, written)
        if self._write.verb is Verb.INSERT:
            return self._watched.inserted(written)
        return self._watched.deleted(written)

    def _in_place(self, sql: str) -> str:
        """Return `sql` with whatever an execute wrapper put around Django's statement, such as a comment."""
        return str(self._call.sql).replace(self._write.sql, sql, 1)

    def _send(self, sql: str) -> None:
        self._send_marked(self._in_place(sql), self._write.params)

    def _send_marked(self, sql: str, params: Sequence[object]) -> None:
        """The mark tells the table's triggers that they need not record this statement."""
        with self._database.marked(self._connection, self.table, sql) as marked:
            self._call.send(marked, params)
            self.has_run = True
            if self._connection.vendor == "sqlite":
                self._call.peek()  # it runs the statement only as far as its rows are fetched

    def _listed(self, columns: Columns) -> str:
        raise NotImplementedError

    def _select(self, where: str, listed: str = "") -> str:
        table = self._connection.ops.quote_name(self._write.db_table)
        return f"SELECT {listed or self._listed(self._watched.columns)} FROM {table} WHERE {where}"

    def _read(self, where: Sql, lock: str = "", listed: str = "") -> list[Row]:
        sql = f"{self._select(where[0], listed)} {LIMIT} {lock}"
        return execute_untracked(self._connection, sql, where[1])

    def _save(self) -> Save | None:
        """Return how to keep the row, if this is a `save()` whose row can be stored after the COMMIT."""
        save = self._write.saving() if self._write.saving and self._write.is_few else None
        return save if save and save.table is self.table and self._present.issuperset(save.columns) else None

    def _with_saved(self, save: Save | None) -> Columns:
        """Return the watched columns, followed by the others of the saved row."""
        return _merged(self._watched.columns, save.columns)[0] if save else self._watched.columns

    def _keep(self, save: Save | None, rows: Sequence[Row] | None) -> None:
        """`rows` have the columns of `_with_saved`, as the statement left them."""
        if save and rows and len(rows) == 1 and (key := self._watched.key_of(rows[0])) is not None:
            positions = _merged(self._watched.columns, save.columns)[1]
            self.returned = ReturnedRow(save.source, key, tuple([rows[0][at] for at in positions]))

    def _returning(self, columns: Columns) -> str:
        return (
            f"{self._write.sql}{',' if self._write.has_returning else ' RETURNING'} {self._listed(columns)}"
        )

    def _take_returned(self, width: int) -> list[Row] | None:
        """Take our columns off the returned rows, and leave Django its own."""
        call = self._call
        if not self._write.has_returning:
            return call.try_fetch()
        rows = call.fetch()
        call.hand_back([row[:-width] for row in rows], call.rowcount)
        return [row[-width:] for row in rows]

    def _send_returning(self, before: Sequence[Row] | None) -> Change | None:
        columns = self._watched.columns
        self._send(self._returning(columns))
        return self._from_rows(before, self._take_returned(len(columns)))
