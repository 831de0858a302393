"""Runs a compiler's statement so that the database says which rows it changed, and what in them.

Old values are read first, under the rows' locks. New ones come from a RETURNING clause or, on MySQL,
from a second SELECT. The statement's own SET and WHERE clauses are never altered.
"""

from collections.abc import Sequence
from functools import lru_cache

from cacheguard.orm.database import Database
from cacheguard.orm.dependencies import Change
from cacheguard.orm.internals.commit_hooks import has_djangos_time_zone
from cacheguard.orm.internals.connections import Row, execute_untracked, flush_pipeline
from cacheguard.orm.internals.cursors import Call, Sql
from cacheguard.orm.schema.tables import Table
from cacheguard.orm.types import Connection
from cacheguard.orm.writes.differences import Watched
from cacheguard.orm.writes.write import Verb, Write
from cacheguard.orm.writes.write_set import MAX_ROWS, ReturnedRow, Save, Saving

_watched = lru_cache(1024)(Watched)
_LIMIT = f"LIMIT {MAX_ROWS + 1}"

Columns = tuple[str, ...]


@lru_cache(1024)
def _listed(columns: Columns, pattern: str, later_pattern: str = "", start: int = 0) -> str:
    """Return a select list. The columns from `start` on follow `later_pattern`, if there is one."""
    patterns = [pattern] * start + [later_pattern or pattern] * len(columns)
    return ", ".join(map(str.format, patterns, columns))


@lru_cache(1024)
def _merged(first: Columns, second: Columns) -> tuple[Columns, list[int]]:
    """Return the columns of both, each once, and where those of `second` are among them."""
    columns = tuple(dict.fromkeys(first + second))
    return columns, [columns.index(each) for each in second]


class Execution:
    """One run of one statement. Each database has a subclass."""

    def __init__(
        self, write: Write, table: Table, call: Call, connection: Connection, database: Database
    ) -> None:
        self._write = write
        self._table = table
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
        # The row of a save, if the statement returned it.
        self.returned: ReturnedRow | None = None

    def can_name_rows(self) -> bool:
        write = self._write
        return write.is_whole or write.keys is not None or write.has_row_id or self.can_ask()

    def run(self, begin: bool, saving: Saving | None) -> Change | None:
        """Execute the statement, after a BEGIN if `begin`, and return what it changed, if anything."""
        if begin:
            execute_untracked(self._connection, self._database.vendor.begin)
        return self._ask() if self.can_ask() else self._run_as_it_is()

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
            return Change(self._table)
        columns = None if write.verb is Verb.DELETE else write.columns
        return Change(self._table, keys, columns, write.verb is not Verb.UPDATE)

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
        with self._database.marked(self._connection, self._table, sql) as marked:
            self._call.send(marked, params)
            self.has_run = True
            if self._connection.vendor == "sqlite":
                self._call.peek()  # it runs the statement only as far as its rows are fetched

    def _listed(self, columns: Columns) -> str:
        raise NotImplementedError

    def _select(self, where: str) -> str:
        table = self._connection.ops.quote_name(self._write.db_table)
        return f"SELECT {self._listed(self._watched.columns)} FROM {table} WHERE {where}"

    def _read(self, where: Sql, lock: str = "") -> list[Row]:
        return execute_untracked(self._connection, f"{self._select(where[0])} {_LIMIT} {lock}", where[1])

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


class PostgreSQLExecution(Execution):
    """BEGIN, the SELECT of the old values and the statement travel together."""

    def run(self, begin: bool, saving: Saving | None) -> Change | None:
        write, columns = self._write, self._watched.columns
        statements: list[Sql] = [("BEGIN", ())] if begin else []
        if not self.can_ask():
            self._send_after(statements, write.sql, None)
            return self._from_statement()
        old_values_at = None
        if write.verb is Verb.UPDATE and write.where and not write.only_counts:
            old_values_at = len(statements)
            select = f"{self._select(write.where.sql)} {_LIMIT} FOR NO KEY UPDATE"
            statements.append((select, write.where.params))
        if not write.is_few:
            return self._run_bounded(statements, old_values_at)
        save = saving() if saving and write.verb is Verb.UPDATE else None
        if save and save.table is self._table and self._present.issuperset(save.columns):
            return self._run_save(save, statements, old_values_at)
        before = self._send_after(statements, self._returning(columns), old_values_at)
        return self._from_rows(before, self._take_returned(len(columns)))

    def _run_save(self, save: Save, statements: list[Sql], old_values_at: int | None) -> Change | None:
        """Have the whole row returned, so that it can be stored after the COMMIT."""
        columns, positions = _merged(self._watched.columns, save.columns)
        before = self._send_after(statements, self._returning(columns), old_values_at)
        written = self._take_returned(len(columns))
        # The driver reads a moment by the session's time zone, which any function may have changed.
        if written and len(written) == 1 and has_djangos_time_zone(self._connection):
            self.returned = ReturnedRow(save.source, tuple([written[0][at] for at in positions]))
        return self._from_rows(before, written)

    def run_in_time(self, seconds: float) -> int:
        """Execute the statement and count its rows. If it takes this long, a division by zero undoes it."""
        check = f"1 / (clock_timestamp() - statement_timestamp() < '{seconds} s')::int"
        self._send_after([], f"{self._write.sql} RETURNING {check}", None)
        return self._call.rowcount

    def _run_bounded(self, statements: list[Sql], old_values_at: int | None) -> Change | None:
        """However many rows are written, the client is sent no more than are worth naming, and a count."""
        sql = (
            f"WITH written AS ({self._returning(self._watched.columns)})"
            f" SELECT *, (SELECT count(*) FROM written) FROM written {_LIMIT}"
        )
        before = self._send_after(statements, sql, old_values_at)
        written = self._call.fetch()
        self._call.hand_back([], int(str(written[0][-1])) if written else 0)
        return self._from_rows(before, written)

    def _listed(self, columns: Columns) -> str:
        """A value that the driver can't read, such as the date `infinity`, must not lose the count."""
        if self._write.is_few:
            return _listed(columns, '"{0}"')
        return _listed(columns, '"{0}"', '"{0}"::text', self._watched.identifying)

    def _send_after(self, earlier: list[Sql], sql: str, old_values_at: int | None) -> list[Row] | None:
        """Execute the `earlier` statements and then `sql`. Return the rows of the one at that index."""
        call, rows = self._call, None
        is_one_trip = call.takes_several_statements()
        if is_one_trip:
            params = [*(param for _, each in earlier for param in each), *self._write.params]
            self._send_marked("; ".join([*(each for each, _ in earlier), self._in_place(sql)]), params)
        for index, statement in enumerate(earlier):
            if not is_one_trip:
                call.send(*statement)
            if index == old_values_at:
                rows = call.try_fetch()
            if is_one_trip:
                call.next_result()
        if not is_one_trip:
            self._send(sql)
            flush_pipeline(self._connection)
        return rows


class SQLiteExecution(Execution):
    def _ask(self) -> Change | None:
        write, before = self._write, None
        if write.where and ((write.verb is Verb.UPDATE and not write.only_counts) or not write.is_few):
            self._database.vendor.intend_to_write(self._connection, write.db_table)
            before = self._read((write.where.sql, write.where.params))
            if len(before) > MAX_ROWS:
                return self._run_as_it_is()
        return self._send_returning(before)

    def _listed(self, columns: Columns) -> str:
        """Have a value come back alike from a SELECT and from RETURNING.

        The driver converts a bare column in the first alone, and the second gives 2.0 as an integer.
        """
        value = """iif(typeof("{0}") = 'real', quote("{0}"), "{0}")"""
        return _listed(columns, '"{0}"', value, len(self._table.key_columns))


class MySQLExecution(Execution):
    """An UPDATE has no RETURNING here, so its rows are locked first.

    Those are sure to be written. So if the statement counts no more than that many, they are the ones.
    That takes a filter on a unique key. With any other, a SELECT would lock other rows and index entries than
    the statement does, or in another order, and concurrent writers would deadlock.
    """

    def _listed(self, columns: Columns) -> str:
        return _listed(columns, "`{0}`")

    def can_ask(self) -> bool:
        write = self._write
        if write.verb is Verb.INSERT:
            return super().can_ask()
        return self._may_ask and write.is_few and write.where is not None and write.where.depends_on_row_alone

    def _ask(self) -> Change | None:
        write = self._write
        if write.where is None:
            return self._send_returning(None)
        before = self._read((write.where.sql, write.where.params), "FOR UPDATE")
        self._send(write.sql)
        if len(before) != self._call.rowcount:
            return self._from_statement()
        if write.verb is Verb.DELETE or write.only_counts or not before:
            return self._from_rows(None, before)
        after = self._read(self._among(before), "FOR UPDATE")
        return self._from_rows(before, after if len(after) == len(before) else None)

    def _among(self, rows: Sequence[Row]) -> Sql:
        columns = tuple(self._table.key_columns)
        one = f"({', '.join(['%s'] * len(columns))})"
        params = [value for row in rows for value in row[: len(columns)]]
        return f"({self._listed(columns)}) IN ({', '.join([one] * len(rows))})", params


EXECUTIONS: dict[str, type[Execution]] = {
    "postgresql": PostgreSQLExecution,
    "sqlite": SQLiteExecution,
    "mysql": MySQLExecution,
}
