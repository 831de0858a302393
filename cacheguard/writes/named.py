"""Runs the statements that a compiler has described, each in the cheapest way that is safe for it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from django.db import Error, NotSupportedError, OperationalError, ProgrammingError

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.databases import process
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.cursors import Call
from cacheguard.databases.base.metadata import RECORDS, Catalogue
from cacheguard.databases.base.statement import Prediction, Write
from cacheguard.databases.base.writes import Execution
from cacheguard.databases.database import Database
from cacheguard.databases.vendors import EXECUTIONS
from cacheguard.dependencies import Change
from cacheguard.profiling.profiler import note_commit
from cacheguard.schema.tables import Table, registry
from cacheguard.writes import kept_locks
from cacheguard.writes.dormancy import dormancy
from cacheguard.writes.hot_rows import hot_row
from cacheguard.writes.kept_locks import KeptLock, keeper
from cacheguard.writes.statements import classify
from cacheguard.writes.transactions import Transactions


class NamedWrites(Transactions):
    def _database(self) -> Database | None:
        """Return None where no write has to be tracked."""
        current = process.current()
        if not current.tracks(self.connection) or self.connection.needs_rollback:
            return None
        return None if self.vendor.has_failed(self.connection) else current.database(self.connection)

    def _database_to_write(self) -> Database | None:
        """On SQLite, a transaction that has read can't wait for the write lock, and fails at once.

        So the lock is taken here, before any look of ours at the catalogue.
        """
        connection = self.connection
        is_first = self._in_transaction and not (self._wrote or connection.needs_rollback or self._is_over())
        if is_first and connection.vendor == "sqlite" and process.current().tracks(connection):
            with suppress(OperationalError):  # the write itself will raise whatever matters
                self.vendor.intend_to_write(connection, RECORDS)
        return self._database()

    def _unrecorded(self, database: Database, table: Table) -> list[Change]:
        """Return what an unmarked statement may do to the table without its triggers naming the rows."""
        if self._changed_schema or self._begun_on_driver:
            return [Change(table)]
        schemas = database.catalogue(self.connection).recorded.get(table.name, [""])
        return [Change(table, schema=each) for each in schemas]

    def _execute_named(self, write: Write, call: Call) -> None:
        database, table = self._database_to_write(), write.table
        if database is None:
            call.run()
        elif self._sets_off_writes(write, database):
            self._execute_unmarked(write, call, database)
        elif table is None:
            call.run()
        else:
            self._execute_guarded(write, table, call, database)

    def _execute_guarded(self, write: Write, table: Table, call: Call, database: Database) -> None:
        execution = EXECUTIONS[self.connection.vendor](write, table, call, self.connection, database)
        is_alone, catalogue = self._prepare_write(write.verb), database.catalogue(self.connection)
        # A COMMIT on the driver's own connection is not seen, so the triggers have to record the write.
        if self._begun_on_driver or not execution.can_name_rows():
            self._execute_unmarked(write, call, database)
            return
        try:
            if (generation := database.slots.generation(table)) in keeper(database.runtime).locks:
                self._execute_dormant(execution, write, generation, database, is_alone)
            elif is_alone:
                self._execute_alone(execution, write, database)
            else:
                self._execute_marked(execution, False)
        except (ProgrammingError, NotSupportedError):
            # What we added may have failed, if another process has just dropped a column or made a rule.
            database.forget_catalogue()
            if execution.has_run or not is_alone or database.catalogue(self.connection) == catalogue:
                raise
            self._execute_named(write, call)

    def _execute_predicted(self, write: Write, call: Call, prediction: Prediction) -> bool:
        """Return False if nothing was written, so that the statement still has to be run in the usual way."""
        database, table = self._database(), write.table
        if database is None or table is None or self._sets_off_writes(write, database):
            return False
        execution = EXECUTIONS[self.connection.vendor](write, table, call, self.connection, database)
        is_alone = self._prepare_write(write.verb)
        if self._begun_on_driver or (change := execution.predict(prediction)) is None:
            return False

        has_written = False

        def run() -> None:
            nonlocal has_written
            try:
                has_written = execution.run_if_unchanged(prediction, kept_locks.STATEMENT_SECONDS * is_alone)
            except BaseException:
                self._add([change])
                raise
            if has_written:
                self.write_set.is_tentative = False
                if not is_alone:
                    self._add([change])
                self.write_set.keep(execution.returned)
                prediction.on_success()

        self._note_write()
        if not is_alone:
            self._set_open(True)
            run()
            return has_written
        # Its slots are known, so they are locked first, and the statement commits by itself.
        self._add([change])
        self.write_set.is_tentative = True
        try:
            with suppress(RedisAway):
                self._committing(run, is_atomic=False)
        except (ProgrammingError, NotSupportedError):
            # What we added may have failed. An error of the caller's own will come again.
            database.forget_catalogue()
        finally:
            self._end()
        return has_written

    def _sets_off_writes(self, write: Write, database: Database) -> bool:
        """Return whether it may write more than it says, through a trigger, rule, function or cascade."""
        if self._changed_schema:
            return True
        catalogue = database.catalogue(self.connection)
        if are_indirect([write.name], catalogue) or (write.may_cascade and write.name in catalogue.cascading):
            return True
        return bool(catalogue.indirect) and not catalogue.indirect.isdisjoint(classify(write.sql).calls)

    def _execute_unmarked(self, write: Write, call: Call, database: Database) -> None:
        cascades = registry().cascades.get(write.name, ()) if write.may_cascade else ()
        with self._writing_unmarked(write.verb, database, filter(None, (write.table, *cascades))):
            self._run_to_the_end(call)

    def _execute_marked(self, execution: Execution, is_alone: bool) -> Change | None:
        with self._writing(is_alone):
            try:
                change = execution.run(is_alone)
            except BaseException as error:
                if execution.has_run or not isinstance(error, Error):
                    self._add([Change(execution.table)])
                raise
            if change is not None:
                self._add([change])
                self.write_set.keep(execution.returned)
        return change

    def _execute_dormant(
        self, execution: Execution, write: Write, generation: str, database: Database, is_alone: bool
    ) -> None:
        kept, table = keeper(database.runtime).locks.get(generation), execution.table
        if is_alone and kept and self._execute_under(kept, execution):
            database.runtime.stats.counts[table.label, "dormant"] += 1
            dormancy(database.runtime).note_commit(database, generation, table)
        else:
            write.is_whole = True  # nothing in it is cached, so there is no use in asking what has changed
            self._execute_marked(execution, is_alone)

    def _execute_alone(self, execution: Execution, write: Write, database: Database) -> None:
        row = hot_row(write, database) if execution.can_run_in_time() else None
        kept = row and keeper(database.runtime).locks.get(row)
        if row and kept and self._execute_under(kept, execution):
            database.runtime.stats.counts[row.table.label, "invalidated:row"] += execution.rowcount
            note_commit([row.table.label], kept.slots, 0.0)
            if kept.lock.rivals:
                row.keep()
            return
        self._last_commit, began = None, monotonic()
        change = self._execute_marked(execution, True)
        if row and self._last_commit and change:
            # A kept lock covers every column that the statement sets. That is too much for most saves.
            is_exact = len(change.columns or ()) == len(write.columns)
            row.note_write(is_exact and self._last_commit.has_rival(row.slot, began))

    def _execute_under(self, kept: KeptLock, execution: Execution) -> bool:
        """Let the statement commit by itself. Return False if it still has to be run in the usual way."""
        if not (execution.can_run_in_time() and kept.join()):
            return False
        is_in_doubt = True
        try:
            has_run, is_in_doubt = execution.run_in_time(kept_locks.STATEMENT_SECONDS), False
        except Exception:
            is_in_doubt = not self.vendor.is_answering(self.connection)
            raise
        finally:
            kept.leave(is_in_doubt)
        if has_run:
            kept.record(self.connection)
        return has_run

    def _run_to_the_end(self, call: Call) -> None:
        call.run()
        if self.connection.vendor == "sqlite":  # it can't commit while a statement has rows left to return
            call.peek()

    @contextmanager
    def _writing_unmarked(self, verb: str, database: Database, tables: Iterable[Table]) -> Iterator[None]:
        """Leave it to the triggers to name what the block writes. A table that has none is dropped whole."""
        is_alone = self._prepare_write(verb)
        unrecorded = [change for table in tables for change in self._unrecorded(database, table)]
        if not self._has_records and self.connection.vendor == "mysql":
            database.triggers.own_records(self.connection)  # there, the list outlives earlier transactions
        with self._writing(is_alone):
            if is_alone:
                execute_untracked(self.connection, self.vendor.begin)
            self._has_records = True
            self._add(unrecorded)
            yield


def are_indirect(names: Iterable[str], catalogue: Catalogue) -> bool:
    """Return whether using these tables or functions may write what the statement doesn't show."""
    return not (catalogue.is_known and catalogue.indirect.isdisjoint(names))
