"""Finds out what a statement changed, on SQLite."""

from contextlib import suppress

from django.db import Error

from cacheguard.databases.base.statement import Verb
from cacheguard.databases.base.writes import Columns, Execution, select_list
from cacheguard.dependencies import MAX_ROWS, Change


class SQLiteExecution(Execution):
    def _ask(self) -> Change | None:
        write, before = self._write, None
        if write.where and ((write.verb is Verb.UPDATE and not write.only_counts) or not write.is_few):
            self._database.vendor.intend_to_write(self._connection, write.db_table)
            before = self._read((write.where.sql, write.where.params))
            if len(before) > MAX_ROWS:
                return self._run_as_it_is()
        change = self._send_returning(before)
        if change and write.where and (save := self._save()):
            listed = select_list(self._with_saved(save), '"{0}"')
            with suppress(Error):  # the driver can't read some value
                self._keep(save, self._read((write.where.sql, write.where.params), listed=listed))
        return change

    def _listed(self, columns: Columns) -> str:
        """Have a value come back alike from a SELECT and from RETURNING.

        The driver converts a bare column in the first alone, and the second gives 2.0 as an integer.
        """
        value = """iif(typeof("{0}") = 'real', quote("{0}"), "{0}")"""
        return select_list(columns, '"{0}"', value, len(self.table.key_columns))
