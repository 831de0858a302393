"""Sees every statement of one connection, and says whether its open transaction may read from the cache."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from django.db import Error, NotSupportedError, OperationalError, ProgrammingError, transaction

from cacheguard.core.errors import Bypass, RedisAway
from cacheguard.databases import process
from cacheguard.databases.base.connections import Row, execute_untracked, flush_pipeline
from cacheguard.databases.base.cursors import Call
from cacheguard.databases.base.metadata import RECORDS, Catalogue
from cacheguard.databases.base.statement import Prediction, Write
from cacheguard.databases.base.writes import Execution
from cacheguard.databases.database import Database
from cacheguard.databases.session import session_of
from cacheguard.databases.test_runner import tests
from cacheguard.databases.vendors import EXECUTIONS
from cacheguard.dependencies import Change
from cacheguard.profiling.profiler import note_commit
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection
from cacheguard.writes import kept_locks
from cacheguard.writes.dormancy import dormancy
from cacheguard.writes.hot_rows import hot_row
from cacheguard.writes.kept_locks import KeptLock, keeper
from cacheguard.writes.statements import Kind, Lock, Reach, Statement, classify, leaves_open, words_in
from cacheguard.writes.transactions import Transactions
from cacheguard.writes.write_set import WriteSet


class Tracker(Transactions):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        # Django passes only the SQL from a compiler to the cursor, so its description waits here.
        self.named: Write | None = None
        self.prediction: Prediction | None = None
        self._written: WriteSet | None = None
        self.connected()

    # Reads

    def admit(self) -> WriteSet | None:
        """Return what the open transaction has written, if anything. Raise if its reads must bypass."""
        if self._is_admitted and not self.connection.needs_rollback:
            return self._written
        if self.connection.needs_rollback or self.vendor.has_failed(self.connection):
            raise Bypass(Reason.BROKEN_TRANSACTION)
        self._notice_end_on_driver()
        if self._session_locks:
            raise Bypass(Reason.HOLDS_LOCK)
        if not self._in_transaction or self._pretend_commit():
            return None
        if not session_of(self.connection).reads_committed():
            raise Bypass(Reason.SNAPSHOT)
        if self._holds_lock:
            raise Bypass(Reason.HOLDS_LOCK)
        if self._has_records:
            raise Bypass(Reason.HAS_WRITTEN)
        self._written = self.write_set or None
        self._is_admitted = not tests.depth(self.connection)
        return self._written

    @property
    def in_transaction(self) -> bool:
        return self._in_transaction and not self._test_case.is_innermost()

    def read_before_write(self, sql: str, params: Sequence[object]) -> list[Row]:
        """Run a SELECT of ours, of rows that the caller is about to write."""
        connection = self.connection
        # Making a cursor is when Django checks the connection's health, and a tenant's backend sets its path.
        with transaction.mark_for_rollback_on_error(connection.alias), connection.cursor():
            self._database_to_write()
            # Under a stricter isolation level, a plain SELECT there would make the write fail or deadlock.
            is_locking = self._in_transaction and connection.vendor == "mysql"
            try:
                return execute_untracked(connection, f"{sql} FOR UPDATE" if is_locking else sql, params)
            except BaseException:
                self._is_admitted = False
                self.write_set.returned.clear()
                raise

    def has_written(self, slots: Iterable[str]) -> bool:
        """Return whether the open transaction has written any of these slots."""
        if self._has_records and (database := self._database()):
            self._add(database.records.take(self.connection, is_final=False))
        return any(slot in self.write_set for slot in slots)

    # Statements

    def execute(self, call: Call) -> object:
        """Run one call of the cursor, and return what the driver did."""
        if self._wrote:
            self._notice_end_on_driver()
        write, sql, prediction = self.named, call.sql, self.prediction
        if write is not None and write.matches(sql, call.params):
            self.named = None
        else:
            write = None
        try:
            if prediction is not None:
                self.prediction = None
                if write is not None and self._execute_predicted(write, call, prediction):
                    return call.result
                prediction.check()
            if not self.vendor.supported:
                call.run()
            elif write is not None:
                self._execute_named(write, call)
            else:
                self._execute_raw(sql if type(sql) is str else call.text(), call)
        except BaseException:
            self._is_admitted = False
            self.write_set.returned.clear()
            raise
        return call.result

    @contextmanager
    def copying(self, sql: str) -> Iterator[None]:
        """Track a COPY, which goes on for as long as the block."""
        try:
            with self._writing_raw(classify(sql), sql):
                yield
        finally:
            self._is_admitted = False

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

    # Statements that a compiler has described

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
        finally:
            self._end()
        return has_written

    def _sets_off_writes(self, write: Write, database: Database) -> bool:
        """Return whether it may write more than it says, through a trigger, rule, function or cascade."""
        if self._changed_schema:
            return True
        catalogue = database.catalogue(self.connection)
        if _are_indirect([write.name], catalogue) or (
            write.may_cascade and write.name in catalogue.cascading
        ):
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
        self._last_commit = None
        change = self._execute_marked(execution, True)
        if row and self._last_commit and change:
            # A kept lock covers every column that the statement sets. That is too much for most saves.
            is_exact = len(change.columns or ()) == len(write.columns)
            row.note_write(is_exact and row.slot in self._last_commit.contended)

    def _execute_under(self, kept: KeptLock, execution: Execution) -> bool:
        """Let the statement commit by itself. Return False if it still has to be run in the usual way."""
        if not (execution.can_run_in_time() and kept.join()):
            return False
        try:
            has_run = execution.run_in_time(kept_locks.STATEMENT_SECONDS)
        except BaseException as error:
            kept.leave(not (isinstance(error, Error) and self.vendor.is_answering(self.connection)))
            raise
        kept.leave()
        if has_run:
            kept.record(self.connection)
        return has_run

    # All other statements

    def _execute_raw(self, sql: str, call: Call) -> None:
        statement = classify(sql)
        if statement.kind is Kind.READ and (not statement.calls or self.connection.vendor == "sqlite"):
            call.run()
        elif statement.kind is Kind.READ:
            with self._writing_raw(statement, sql):
                call.run()
        elif statement.kind is Kind.WRITE:
            with self._writing_raw(statement, sql):
                self._run_to_the_end(call)
        else:
            self._execute_control(statement, sql.lower(), call)
        if statement.verb in ("lock", "unlock") and self.connection.vendor == "mysql":
            self._session_locks = int(statement.verb == "lock")  # LOCK TABLES outlasts a transaction
            self._set_open(self._in_transaction)
        elif statement.lock is not Lock.NONE:
            self._note_lock(statement.lock, call)

    def _run_to_the_end(self, call: Call) -> None:
        call.run()
        if self.connection.vendor == "sqlite":  # it can't commit while a statement has rows left to return
            call.peek()

    def _writing_raw(self, statement: Statement, sql: str) -> AbstractContextManager[None]:
        database = self._database() if statement.kind is Kind.READ else self._database_to_write()
        if database is None:
            return nullcontext()
        catalogue = database.catalogue(self.connection)
        if statement.kind is Kind.READ:
            if not _are_indirect(statement.calls, catalogue):
                return nullcontext()
            return self._writing_unmarked(statement.verb, database, ())
        text = sql.lower()
        words, tables = words_in(text), _reached(statement, text)
        if RECORDS in words:  # as in `flush`: it may delete what the triggers have recorded so far
            tables = list(registry().tables.values())
            self._changed_schema = database
        if tables or _are_indirect(words, catalogue) or not catalogue.cascading.isdisjoint(words):
            return self._writing_unmarked(statement.verb, database, tables)
        return nullcontext()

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

    def _execute_control(self, statement: Statement, text: str, call: Call) -> None:
        """Run a statement that may begin or end a transaction, or that can't run inside one."""
        self._is_admitted = False
        if statement.verb not in ("savepoint", "release"):
            self.write_set.returned.clear()
        if statement.kind is Kind.SAVEPOINT and self._is_inner(statement, text):
            call.run()
            return
        flush_pipeline(self.connection)
        self._note_reach(statement, text)
        commits = (
            statement.may_commit
            or self._is_alone(statement.verb)
            or (self.vendor.commits_implicitly and statement.kind is Kind.OTHER)
        )

        def run() -> None:
            call.run()
            flush_pipeline(self.connection)
            self._begun_in_sql = leaves_open(text, self._begun_in_sql)

        try:
            if commits:
                self._committing(run, is_atomic=False)
            else:
                run()
        finally:
            if self._is_over():
                self._end()
            else:
                self._set_open(True)

    def _note_reach(self, statement: Statement, text: str) -> None:
        """Such a statement may commit at any point, so all that it may write is locked before it runs."""
        if statement.reach is Reach.NOTHING and statement.verb not in ("grant", "revoke"):
            return
        self._note_write()
        database = self._database()
        if database is None:
            return
        if statement.may_commit and _are_indirect(words_in(text), database.catalogue(self.connection)):
            statement = statement._replace(reach=Reach.EVERYTHING)
        self._add(database.redefinition(self.connection, table, text) for table in _reached(statement, text))
        self._has_records, self._changed_schema = True, database

    def _is_inner(self, statement: Statement, text: str) -> bool:
        """Return whether a statement about a savepoint can neither begin nor end a transaction."""
        self._test_case.note_savepoint(statement.verb, text)
        if statement.verb == "savepoint" and self._is_alone("savepoint"):
            self._release_may_commit = True
        return not self._release_may_commit

    def _note_lock(self, lock: Lock, call: Call) -> None:
        """Whoever takes a lock is about to read in order to write, and must not be given an older row."""
        if lock is Lock.FOR_TRANSACTION:
            self._holds_lock = self._in_transaction
        elif lock is Lock.RELEASE_ALL:
            self._session_locks = 0
        else:
            # These functions give false, 0 or NULL when they fail.
            count = sum(row[0] not in (False, None) for row in call.peek())
            self._session_locks = max(
                0, self._session_locks + (count if lock is Lock.FOR_SESSION else -count)
            )
        self._set_open(self._in_transaction)


def _are_indirect(names: Iterable[str], catalogue: Catalogue) -> bool:
    """Return whether using these tables or functions may write what the statement doesn't show."""
    return not (catalogue.is_known and catalogue.indirect.isdisjoint(names))


def _reached(statement: Statement, text: str) -> Collection[Table]:
    if statement.reach is Reach.MENTIONED:
        return registry().mentioned_in(text)
    return list(registry().tables.values()) if statement.reach is Reach.EVERYTHING else ()


def tracker_of(connection: Connection) -> Tracker:
    tracker: Tracker | None = getattr(connection, "cacheguard_tracker", None)
    if tracker is None:
        tracker = connection.cacheguard_tracker = Tracker(connection)  # type: ignore[attr-defined]
    return tracker
