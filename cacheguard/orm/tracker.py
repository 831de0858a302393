"""Follows one connection: its statements, and the beginning and end of its transactions."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import ref

from django.db import Error

from cacheguard.core.errors import Bypass
from cacheguard.orm import process
from cacheguard.orm.commits import Commit
from cacheguard.orm.notes import Notes
from cacheguard.orm.statements import Kind, Reach, Statement, classify, leaves_open, text_of
from cacheguard.orm.tables import Table, registry
from cacheguard.orm.vendors import quietly, vendor_of
from cacheguard.orm.writes import Execute, Write, finish_fetching

T = TypeVar("T")

MAX_READ_BACKS = 100

# While this is empty, a read needs to know nothing about its connection.
in_transaction: set[ref["Tracker"]] = set()


class Tracker:
    """Django has no hook before COMMIT, so `commit` and its kin are shadowed on the connection."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.vendor = vendor_of(connection)
        # The statement that a compiler has just written.
        self.named: Write | None = None
        self.notes = Notes()
        self.is_open = False
        # How many atomic blocks count as no transaction: see cacheguard.testing.
        self.test_depth = 0
        self._ref = ref(self, in_transaction.discard)
        self._wrote = False
        self._begun_in_sql = False
        self._reads_committed: bool | None = None
        self._isolation_set = False
        self._had_rows: Collection[str] = ()
        self._read_backs: list[tuple[str | None, Callable[[], object]]] = []
        self._due: list[Callable[[], object]] = []
        for name in ("commit", "rollback", "close", "set_autocommit"):
            setattr(connection, name, partial(getattr(self, f"_{name}"), getattr(connection, name)))
        if self.vendor.supported:
            # First, because execute_wrapper() blocks pop the last.
            connection.execute_wrappers.insert(0, self)
        self.connected()

    def connected(self) -> None:
        self._reads_committed = None
        self._end()

    # Reads

    @property
    def is_harmless(self) -> bool:
        """Whether any read in the open transaction may be served, as far as another thread can tell."""
        return bool(self._reads_committed) and not (self.notes or self.connection.needs_rollback)

    def admit(self) -> Notes | None:
        """What the open transaction has written, if anything. Raises if its reads must bypass the cache."""
        if self.connection.needs_rollback or self.vendor.has_failed(self.connection):
            raise Bypass("broken transaction")
        if self._pretend_commit():
            return None
        if self._reads_committed is None:
            self._reads_committed = self.vendor.reads_committed(self.connection)
        if not self._reads_committed:
            raise Bypass("snapshot transaction")
        return self.notes if self._wrote else None

    def read_back(self, slot: str | None, fill: Callable[[], object]) -> None:
        """Call `fill` once the latest write has committed, if `slot` held a row until then or is None."""
        if self.is_open and not self._pretend_commit():
            if len(self._read_backs) < MAX_READ_BACKS:
                self._read_backs.append((slot, fill))
        elif slot is None or slot in self._had_rows:
            fill()

    def invalidate(self, note: Callable[[Notes], None]) -> None:
        """Treat what `note` adds as written: now, or with the open transaction."""
        note(self.notes)
        self._wrote = True
        if not self.is_open:
            try:
                self._committing(lambda: None, is_atomic=False)
            finally:
                self._end()

    def _pretend_commit(self) -> bool:
        if not self.test_depth or len(self.connection.atomic_blocks) > self.test_depth:
            return False
        self._committing(lambda: None, ends=False)
        self.notes, self._wrote = Notes(), False
        return True

    # Statements

    def __call__(self, execute: Execute, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
        write = self.named
        if write is not None and write.sql is sql and write.params is params and not many:
            self.named = None
            return self._write(write, execute, many, context)
        if type(sql) is str and sql.startswith("SELECT") and ";" not in sql and "search_path" not in sql:
            return execute(sql, params, many, context)
        text = text_of(sql, self.connection.connection)
        statement = classify(text)
        self._notice_session(statement, text)
        if statement.kind is Kind.WRITE:
            return self._write(Write(sql, params, self._reached(statement, text)), execute, many, context)
        if statement.kind is Kind.READ or (
            statement.kind is Kind.SAVEPOINT and not self.connection.autocommit
        ):
            return execute(sql, params, many, context)
        return self._control(statement, text, partial(execute, sql, params, many, context))

    def _notice_session(self, statement: Statement, text: str) -> None:
        if statement.kind is Kind.WRITE:
            return
        if "isolation" in text and (statement.kind is Kind.OTHER or "set_config" in text):
            self._reads_committed, self._isolation_set = False, True
        if text.lstrip().startswith(("use ", "set schema")) or (
            "search_path" in text and _sets(statement, text)
        ):
            process.current().notice_schema_switch()

    def _reached(self, statement: Statement, text: str) -> Collection[Table]:
        known = registry()
        if statement.reach is not Reach.MENTIONED:
            return list(known.tables.values()) if statement.reach is Reach.EVERYTHING else ()
        names = set(known.mentions.findall(text))
        tables = {known.tables[name] for name in names if name in known.tables}
        return tables.union(*(known.cascades.get(name, ()) for name in names))

    def _write(self, write: Write, execute: Execute, many: bool, context: dict[str, Any]) -> Any:
        self._wrote = self.is_open
        if not (write.table or write.whole) or not process.current().tracks(self.connection):
            return execute(write.sql, write.params, many, context)
        self.connection.validate_no_broken_transaction()
        names = process.current().database(self.connection).slots
        if self.is_open or self.vendor.in_transaction(self.connection, False):
            return write.run(execute, many, context, self.notes, names)
        # Under autocommit the write gets a transaction of its own: which rows it changes isn't known sooner.
        quietly(self.connection, "BEGIN")
        try:
            result = write.run(execute, many, context, self.notes, names)
            finish_fetching(context["cursor"])
        except Error:
            with suppress(Error):
                self._commit_own()  # the earlier rows of an executemany() stay, as under autocommit
            raise
        except BaseException:
            self._roll_back_own()
            raise
        self._commit_own()
        return result

    def _commit_own(self) -> None:
        try:
            self._committing(partial(quietly, self.connection, "COMMIT"))
        except BaseException:
            self._roll_back_own()
            raise
        self._end()

    def _roll_back_own(self) -> None:
        with suppress(Error):
            quietly(self.connection, "ROLLBACK")
        self._end()

    def _control(self, statement: Statement, text: str, execute: Callable[[], T]) -> T:
        """A statement that may begin or end a transaction, or that can't run inside one."""
        connection, vendor = self.connection, self.vendor
        tables = self._reached(statement, text)
        if tables and process.current().tracks(connection) and not vendor.has_failed(connection):
            names = process.current().database(connection).slots
            for table in tables:
                self.notes.add_table(names, table)
        self._wrote |= statement.reach is not Reach.NOTHING

        def run() -> T:
            result = execute()
            self._begun_in_sql = leaves_open(text, self._begun_in_sql)
            return result

        commits = (
            statement.may_commit
            or not self.is_open
            or (vendor.commits_implicitly and statement.kind is Kind.OTHER)
        )
        try:
            return self._committing(run, is_atomic=False) if commits else run()
        finally:
            if self._is_over():
                self._end()
            elif connection.autocommit:
                self._set_open(True)

    def _is_over(self) -> bool:
        return self.connection.connection is None or not self.vendor.in_transaction(
            self.connection, self._begun_in_sql
        )

    # Transactions

    def _committing(self, commit: Callable[[], T], is_atomic: bool = True, ends: bool = True) -> T:
        """Run what may commit the notes, under their write locks."""
        connection, current = self.connection, process.current() if self.notes else None
        if current is None or current.runtime is None or self.vendor.has_failed(connection):
            self._had_rows = ()
            return commit()
        locked = Commit(current.runtime, current.database(connection), connection, self.notes)
        try:
            locked.prepare(in_transaction=is_atomic or self.is_open)
        except BaseException:
            # Django leaves the transaction open on most errors here, and SQLite would then commit it.
            with suppress(Error):
                quietly(connection, "ROLLBACK")
            self._end()
            raise
        result = locked.run(commit, (lambda: ends) if is_atomic else self._is_over, is_atomic)
        self._had_rows = locked.had_rows
        self._due = [fill for slot, fill in self._read_backs if slot is None or slot in locked.had_rows]
        return result

    def _commit(self, commit: Callable[[], None]) -> None:
        if self.notes:
            self.connection.validate_thread_sharing()
            self.connection.validate_no_atomic_block()
        self._committing(commit)
        self._end()

    def _rollback(self, rollback: Callable[[], None]) -> None:
        rollback()
        self._end()

    def _close(self, close: Callable[[], None]) -> None:
        close()
        if self.connection.connection is None:
            self._end()

    def _set_autocommit(
        self, set_autocommit: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any
    ) -> None:
        connection = self.connection
        if not autocommit:
            set_autocommit(autocommit, *args, **kwargs)
            self._due = []
            self._set_open(True)
            return
        if connection.in_atomic_block or connection.connection is None:
            set_autocommit(autocommit, *args, **kwargs)
            return
        if self.notes and not connection.autocommit and connection.vendor != "postgresql":
            self._committing(
                connection._commit
            )  # they commit on this call, and it runs the on_commit callbacks
            self._end()
        # Before those callbacks, which may read.
        self._set_open(bool(self.notes))
        due, self._due = self._due, []
        set_autocommit(autocommit, *args, **kwargs)
        for fill in due:
            fill()

    def _end(self) -> None:
        if self.notes:
            self.notes = Notes()
        self._wrote = self._begun_in_sql = False
        self._read_backs = []
        if self._isolation_set:
            self._reads_committed, self._isolation_set = None, False
        self._set_open(self.connection.connection is not None and not self.connection.autocommit)

    def _set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        if is_open:
            in_transaction.add(self._ref)
        else:
            in_transaction.discard(self._ref)


def _sets(statement: Statement, text: str) -> bool:
    return "set_config" in text or (statement.kind is Kind.OTHER and statement.reach is Reach.NOTHING)


def tracker_of(connection: Any) -> Tracker:
    tracker: Tracker | None = connection.__dict__.get("cacheguard_tracker")
    if tracker is None:
        tracker = connection.cacheguard_tracker = Tracker(connection)
    return tracker
