"""Sees every statement of one connection, and says whether its open transaction may read from the cache."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django.db import transaction

from cacheguard.core.errors import Bypass
from cacheguard.databases.base.connections import Row, execute_untracked, flush_pipeline
from cacheguard.databases.base.cursors import Call
from cacheguard.databases.base.metadata import RECORDS
from cacheguard.databases.base.statement import Prediction, Write
from cacheguard.databases.database import Database
from cacheguard.databases.session import session_of
from cacheguard.databases.test_runner import tests
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection
from cacheguard.writes.named import NamedWrites, are_indirect
from cacheguard.writes.statements import Kind, Lock, Reach, Statement, classify, leaves_open, words_in
from cacheguard.writes.write_set import WriteSet


class Tracker(NamedWrites):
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

    # Statements that no compiler has described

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

    def _writing_raw(self, statement: Statement, sql: str) -> AbstractContextManager[None]:
        database = self._database() if statement.kind is Kind.READ else self._database_to_write()
        if database is None:
            return nullcontext()
        catalogue = database.catalogue(self.connection)
        if statement.kind is Kind.READ:
            if not are_indirect(statement.calls, catalogue):
                return nullcontext()
            return self._writing_unmarked(statement.verb, database, ())
        text = sql.lower()
        words, tables = words_in(text), _reached(statement, text)
        if RECORDS in words:  # as in `flush`: it may delete what the triggers have recorded so far
            tables = list(registry().tables.values())
            self._changed_schema = database
            _audit_after_flush(database)
        if tables or are_indirect(words, catalogue) or not catalogue.cascading.isdisjoint(words):
            return self._writing_unmarked(statement.verb, database, tables)
        return nullcontext()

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
        if RECORDS in text:
            _audit_after_flush(database)
        if statement.may_commit and are_indirect(words_in(text), database.catalogue(self.connection)):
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


def _audit_after_flush(database: Database) -> None:
    """A test's database has no audit in the background, which would put its watches back."""
    if database.inline:
        database.audit.doubt()


def _reached(statement: Statement, text: str) -> Collection[Table]:
    if statement.reach is Reach.MENTIONED:
        return registry().mentioned_in(text)
    return list(registry().tables.values()) if statement.reach is Reach.EVERYTHING else ()


def tracker_of(connection: Connection) -> Tracker:
    tracker: Tracker | None = getattr(connection, "cacheguard_tracker", None)
    if tracker is None:
        tracker = connection.cacheguard_tracker = Tracker(connection)  # type: ignore[attr-defined]
    return tracker
