"""Finds out what a statement changed, on PostgreSQL."""

from collections.abc import Sequence

from django.db import DataError

from cacheguard.databases.base.connections import Row, flush_pipeline
from cacheguard.databases.base.cursors import Sql
from cacheguard.databases.base.driver import has_djangos_time_zone
from cacheguard.databases.base.statement import Prediction, Verb
from cacheguard.databases.base.writes import LIMIT, Columns, Execution, select_list
from cacheguard.dependencies import Change

DIVISION_BY_ZERO = "22012"


def _within(seconds: float) -> str:
    """Return an expression that fails, and so undoes its statement, once that has taken this long."""
    return f"1 / (clock_timestamp() - statement_timestamp() < '{seconds:f} s')::int"


class PostgreSQLExecution(Execution):
    """BEGIN, the SELECT of the old values and the statement travel together."""

    def run(self, begin: bool) -> Change | None:
        write = self._write
        statements: list[Sql] = [("BEGIN", ())] if begin else []
        if not self.can_ask():
            self._send_after(statements, write.sql, None)
            return self._from_statement()
        old_values_at = None
        if write.verb is Verb.UPDATE and write.where and not write.only_counts:
            old_values_at = len(statements)
            select = f"{self._select(write.where.sql)} {LIMIT} FOR NO KEY UPDATE"
            statements.append((select, write.where.params))
        if not write.is_few:
            return self._run_bounded(statements, old_values_at)
        save = self._save()
        columns = self._with_saved(save)
        before = self._send_after(statements, self._returning(columns), old_values_at)
        written = self._take_returned(len(columns))
        # The driver reads a moment by the session's time zone, which any function may have changed.
        if save and has_djangos_time_zone(self._connection):
            self._keep(save, written)
        return self._from_rows(before, written)

    def can_run_in_time(self) -> bool:
        """Without a second statement, a foreign key's check could wait at COMMIT, past the time limit."""
        write = self._write
        if write.is_whole or not write.is_few:  # it may well need more time
            return False
        is_plain = write.verb is Verb.UPDATE and not (write.has_returning or write.may_cascade)
        return self._call.takes_several_statements() or (
            is_plain and self.table.scope_columns.keys().isdisjoint(write.columns)
        )

    def run_in_time(self, seconds: float) -> bool:
        is_one_trip = self._call.takes_several_statements()
        tail = "; SET CONSTRAINTS ALL IMMEDIATE; SELECT" if is_one_trip else " RETURNING"
        return self._send_in_time(f"{self._write.sql}{tail} {_within(seconds)}", self._write.params)

    def predict(self, prediction: Prediction) -> Change | None:
        write, before = self._write, prediction.before
        is_plain = write.values and len(write.keys or ()) == 1 and not write.has_returning and self.can_ask()
        # With server-side binding, the server could not tell the types of the row's values.
        if not (is_plain and self._present.issuperset(before) and self._call.binds_itself()):
            return None
        watched, after = self._watched, {**before, **dict(zip(write.columns, write.values, strict=True))}
        old, new = ([row[each] for each in watched.columns] for row in (before, after))
        # Only the database knows how a new value of a key is spelled.
        if old[: watched.identifying] != new[: watched.identifying] or write.keys != [watched.key_of(old)]:
            return None
        return watched.updated([old], [[*old[: watched.identifying], *new[watched.identifying :]]])

    def run_if_unchanged(self, prediction: Prediction, seconds: float) -> bool:
        """The rows are compared as text, since `=` may ignore case, or a number's trailing zeros."""
        before, save = prediction.before, self._save()
        values = ", ".join(["%s::float8" if type(each) is float else "%s" for each in before.values()])
        condition = f"ROW({self._listed(tuple(before))})::text = ROW({values})::text"
        returning = f"{self._listed(self._with_saved(save))}, {_within(seconds) if seconds else 1}"
        sql = f"{self._write.sql} AND {condition} RETURNING {returning}"
        if not (self._send_in_time(sql, [*self._write.params, *before.values()]) and self._call.rowcount):
            return False
        if save and has_djangos_time_zone(self._connection):
            self._keep(save, self._call.try_fetch())
        return True

    def _send_in_time(self, sql: str, params: Sequence[object]) -> bool:
        try:
            self._send_marked(self._in_place(sql), params)
            flush_pipeline(self._connection)
        except DataError as error:
            is_division = getattr(getattr(error.__cause__, "diag", None), "sqlstate", "") == DIVISION_BY_ZERO
            if not is_division or self._database.vendor.has_failed(self._connection):
                raise
            return False  # if the division was the caller's own, it will come again
        return True

    def _run_bounded(self, statements: list[Sql], old_values_at: int | None) -> Change | None:
        """However many rows are written, the client is sent no more than are worth naming, and a count."""
        sql = (
            f"WITH written AS ({self._returning(self._watched.columns)})"
            f" SELECT *, (SELECT count(*) FROM written) FROM written {LIMIT}"
        )
        before = self._send_after(statements, sql, old_values_at)
        written = self._call.fetch()
        self._call.hand_back([], int(str(written[0][-1])) if written else 0)
        return self._from_rows(before, written)

    def _listed(self, columns: Columns) -> str:
        """A value that the driver can't read, such as the date `infinity`, must not lose the count."""
        if self._write.is_few:
            return select_list(columns, '"{0}"')
        return select_list(columns, '"{0}"', '"{0}"::text', self._watched.identifying)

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
