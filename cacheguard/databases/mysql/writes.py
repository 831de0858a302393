"""Finds out what a statement changed, on MariaDB and MySQL."""

from collections.abc import Sequence

from cacheguard.databases.base.connections import Row
from cacheguard.databases.base.cursors import Sql
from cacheguard.databases.base.statement import Verb
from cacheguard.databases.base.writes import Columns, Execution, select_list
from cacheguard.dependencies import Change


class MySQLExecution(Execution):
    """An UPDATE has no RETURNING here, so its rows are locked first.

    Those are sure to be written. So if the statement counts no more than that many, they are the ones.
    That takes a filter on a unique key. With any other, a SELECT would lock other rows and index entries than
    the statement does, or in another order, and concurrent writers would deadlock.
    """

    def _listed(self, columns: Columns) -> str:
        return select_list(columns, "`{0}`")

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
        save = self._save()
        if write.verb is Verb.DELETE or (write.only_counts and not save) or not before:
            return self._from_rows(None, before)
        after = self._read(self._among(before), "FOR UPDATE", self._listed(self._with_saved(save)))
        self._keep(save, after)
        return self._from_rows(before, after if len(after) == len(before) else None)

    def _among(self, rows: Sequence[Row]) -> Sql:
        columns = tuple(self.table.key_columns)
        one = f"({', '.join(['%s'] * len(columns))})"
        params = [value for row in rows for value in row[: len(columns)]]
        return f"({self._listed(columns)}) IN ({', '.join([one] * len(rows))})", params
