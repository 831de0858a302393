"""One call of Django's cursor, which the write path may rewrite and whose rows it may read first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from django.db import DataError
from django.db.backends.utils import CursorWrapper

from cacheguard.databases.base.connections import Row
from cacheguard.databases.base.driver import takes_several_statements

Sql = tuple[str, Sequence[object]]


class FetchedCursor:
    """A driver's cursor whose rows were fetched before its caller could. It is itself again once reused."""

    def __init__(self, cursor: Any, rows: Iterable[Row], rowcount: int, kind: type) -> None:
        """`kind` is the driver's type for a list of rows. Django reads until it meets an empty one."""
        self._kind = kind
        self._cursor: Any = cursor._cursor if isinstance(cursor, FetchedCursor) else cursor
        self._rows: Iterator[Row] | None = iter(rows)
        self._rowcount = rowcount

    def __getattr__(self, name: str) -> object:
        if name.startswith(("execute", "callproc", "copy")):
            self._rows = None
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._cursor) if self._rows is None else self._rows

    @property
    def rowcount(self) -> int:
        return int(self._cursor.rowcount) if self._rows is None else self._rowcount

    def fetchone(self) -> Row | None:
        return next(iter(self), None)

    def fetchmany(self, size: int | None = None) -> Any:
        return self._kind(islice(self, self._cursor.arraysize if size is None else size))

    def fetchall(self) -> Any:
        return self._kind(self)


class Call:
    """`sql` and `params` are what reaches the driver, after all of the project's execute wrappers."""

    __slots__ = ("_cursor", "_execute", "params", "result", "sql")

    def __init__(
        self, cursor: CursorWrapper, execute: Callable[..., object], sql: object, params: object
    ) -> None:
        self._cursor = cursor
        self._execute = execute
        self.sql = sql
        self.params = params
        # What the caller's execute() returns.
        self.result: object = None

    def text(self) -> str:
        sql = self.sql
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        as_string = getattr(sql, "as_string", None)  # psycopg's composed SQL
        return str(as_string(self._cursor.db.connection) if as_string else sql)

    def run(self) -> None:
        """Execute the statement as it is."""
        self.result = self._execute(self._cursor, self.sql, self.params)

    def send(self, sql: str, params: object) -> None:
        """Execute another statement in its place."""
        self.result = self._execute(self._cursor, sql, params)

    def binds_itself(self) -> bool:
        """Return whether the driver puts the parameters into the SQL, as psycopg does by default."""
        return hasattr(self._cursor.cursor, "mogrify")

    def takes_several_statements(self) -> bool:
        return takes_several_statements(self._cursor.cursor)

    def next_result(self) -> None:
        self._cursor.cursor.nextset()

    @property
    def rowcount(self) -> int:
        return int(self._cursor.cursor.rowcount)

    @property
    def lastrowid(self) -> int:
        return int(self._cursor.cursor.lastrowid)

    def fetch(self) -> list[Row]:
        with self._cursor.db.wrap_database_errors:
            return list(self._cursor.cursor.fetchall())

    def try_fetch(self) -> list[Row] | None:
        """Return the rows, or None if the driver can't read some value, such as the date `infinity`."""
        try:
            return self.fetch()
        except DataError:
            return None

    def hand_back(self, rows: Sequence[Row], rowcount: int) -> None:
        """Make the cursor give its caller these rows and this count."""
        cursor = self._cursor
        is_chained = self.result is cursor.cursor or self.result is getattr(cursor.cursor, "_cursor", self)
        cursor.cursor = FetchedCursor(
            cursor.cursor, rows, rowcount, type(cursor.db.features.empty_fetchmany_value)
        )
        if is_chained:
            self.result = cursor.cursor

    def peek(self) -> list[Row]:
        """Return the rows, and leave them for the caller too."""
        if not self._cursor.cursor.description:
            return []
        rows = self.fetch()
        self.hand_back(rows, self.rowcount)
        return rows
