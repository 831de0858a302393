"""A statement that changes rows: which rows, learnt from its compiler or from the database itself."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from django.db import Error

from cacheguard.orm.dependencies import Change, SlotNames
from cacheguard.orm.schema.tables import Table
from cacheguard.orm.writes.write_set import MAX_ROWS, WriteSet

Execute = Callable[[Any, Any, bool, dict[str, Any]], Any]


class FetchedCursor:
    """A driver's cursor whose rows we had to fetch before its caller could."""

    def __init__(self, cursor: Any, rows: Sequence[Any]) -> None:
        self._cursor: Any = cursor._cursor if isinstance(cursor, FetchedCursor) else cursor
        self._rows: Iterator[Any] | None = iter(rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("execute", "callproc", "copy")):
            self._rows = None
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor) if self._rows is None else self._rows

    def fetchone(self) -> Any:
        return next(iter(self), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self, self._cursor.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self)


@dataclass(slots=True)
class Write:
    sql: object
    params: object
    # Tables in which any row may change.
    whole: Collection[Table] = ()
    # The table in which only certain rows change.
    table: Table | None = None
    # Those rows, or more. None: ask the database.
    keys: Sequence[str] | None = None
    columns: Collection[str] = ()
    inserts: bool = False
    deletes: bool = False
    # Whether the statement has a RETURNING clause of Django's, and whether it may be given one.
    returning: bool = False
    may_return: bool = False
    # Whether `lastrowid` names the only row.
    has_row_id: bool = False
    # `keys` holds only if the statement changes this many rows.
    row_count: int | None = None
    # RETURNING costs by the row, so it is left off a write that looks large. A wrong guess does no harm.
    is_large: Callable[[], bool] = lambda: False

    def run(
        self, execute: Execute, many: bool, context: dict[str, Any], write_set: WriteSet, names: SlotNames
    ) -> Any:
        """Execute the statement and note what it changed."""
        table = self.table
        for each in self.whole:
            write_set.add(names, Change(each))
        if table is None or names.generation(table) in write_set:
            return execute(self.sql, self.params, many, context)
        try:
            result, keys = self._execute(execute, context, table)
        except Error:
            raise  # the statement changed nothing
        except BaseException:
            write_set.add(names, Change(table))
            raise
        if keys is None:
            write_set.add(names, Change(table))
        elif keys or self.inserts or context["cursor"].rowcount:
            write_set.add(
                names,
                Change(table, keys, None if self.deletes else self.columns, self.inserts or self.deletes),
            )
        return result

    def _execute(
        self, execute: Execute, context: dict[str, Any], table: Table
    ) -> tuple[Any, Sequence[str] | None]:
        cursor = context["cursor"]
        if self.keys is None and self.may_return and not self.is_large():
            columns = ", ".join(map(cursor.db.ops.quote_name, table.key_columns))
            sql = f"{self.sql}{',' if self.returning else ' RETURNING'} {columns}"
            return execute(sql, self.params, False, context), self._returned(cursor, table)
        result = finish_fetching(cursor, execute(self.sql, self.params, False, context))
        if self.keys is None and self.has_row_id:
            return result, [str(cursor.lastrowid)]
        if cursor.rowcount == 0 and not self.inserts:
            return result, []
        return result, self.keys if self.row_count in (None, cursor.rowcount) else None

    def _returned(self, cursor: Any, table: Table) -> list[str] | None:
        """Take our columns off the returned rows, and leave the caller its own."""
        width = len(table.key.fields)
        if self.returning:
            rows = cursor.fetchall()
            cursor.cursor = FetchedCursor(cursor.cursor, [row[:-width] for row in rows])
        else:
            rows = cursor.fetchmany(MAX_ROWS + 1)
            while cursor.db.vendor == "sqlite" and cursor.fetchmany(10_000):
                pass
        if len(rows) > MAX_ROWS:
            return None
        keys = [table.key.spell(row[-width:]) for row in rows]
        # No reader can ask for a row that has no spelling.
        return [key for key in keys if key is not None]


def finish_fetching(cursor: Any, result: Any) -> Any:
    """While a statement has rows left to return, SQLite can neither count them nor commit.

    `result` is what execute() returned, which on SQLite is the driver's cursor.
    """
    if cursor.db.vendor == "sqlite" and cursor.description:
        cursor.cursor = FetchedCursor(cursor.cursor, cursor.fetchall())
        return cursor.cursor
    return result
