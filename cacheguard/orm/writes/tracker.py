"""Sees every statement of one connection, and says whether its open transaction may read from the cache."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from django.apps import apps
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from cacheguard.core.errors import Bypass
from cacheguard.orm import process
from cacheguard.orm.dependencies import Change
from cacheguard.orm.internals import test_runner
from cacheguard.orm.schema.tables import Table, registry
from cacheguard.orm.writes.execution import Execute, Write, finish_fetching
from cacheguard.orm.writes.statements import (
    Kind,
    Reach,
    Statement,
    classify,
    is_plain_select,
    leaves_open,
    text_of,
)
from cacheguard.orm.writes.transactions import MAX_READ_BACKS, Transactions, in_transaction
from cacheguard.orm.writes.write_set import WriteSet

__all__ = ["Tracker", "in_transaction", "tracker_of"]

T = TypeVar("T")


class Tracker(Transactions):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        # The statement that a compiler has just written.
        self.named: Write | None = None
        # Under a test: the savepoints made since the cache last saw the test's uncommitted rows, if it has.
        self._unseen_savepoints: set[str] | None = None
        if self.vendor.supported:
            # First, because execute_wrapper() blocks pop the last.
            connection.execute_wrappers.insert(0, self)
        self.connected()

    def connected(self) -> None:
        self._reads_committed: bool | None = None
        self._isolation_set = False
        self._end()

    # Reads

    @property
    def is_harmless(self) -> bool:
        """Whether any read in the open transaction may be served, as far as another thread can tell."""
        return bool(self._reads_committed) and not (self.write_set or self.connection.needs_rollback)

    def admit(self) -> WriteSet | None:
        """What the open transaction has written, if anything. Raises if its reads must bypass the cache."""
        if self.connection.needs_rollback or self.vendor.has_failed(self.connection):
            raise Bypass("broken transaction")
        if self._pretend_commit():
            return None
        if not self.reads_committed():
            raise Bypass("snapshot transaction")
        return self.write_set if self._wrote else None

    def reads_committed(self) -> bool:
        if self._reads_committed is None:
            self._reads_committed = self.vendor.reads_committed(self.connection)
        return self._reads_committed

    def read_back(self, slot: str | None, fill: Callable[[], object]) -> None:
        """Call `fill` once the latest write has committed, if `slot` held a row until then or is None."""
        if not self.is_open or self._pretend_commit():
            if slot is None or slot in self._had_rows:
                fill()
        # After the COMMIT, the connection may be another tenant's.
        elif len(self._read_backs) < MAX_READ_BACKS and not process.current().has_tenants:
            self._read_backs.append((slot, fill))

    def _concluded(self) -> None:
        super()._concluded()
        # No sooner: on MySQL, SET TRANSACTION comes before the transaction that it is for.
        if self._isolation_set:
            self._reads_committed, self._isolation_set = None, False

    # Statements

    def __call__(self, execute: Execute, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
        write = self.named
        if write is not None and write.sql is sql and write.params is params and not many:
            self.named = None
            return self._write(write, "update", execute, many, context)
        if is_plain_select(sql):
            return execute(sql, params, many, context)
        text = text_of(sql, self.connection.connection)
        statement = classify(text)
        if statement.kind is Kind.WRITE:
            write = Write(sql, params, _reached(statement, text))
            return self._write(write, statement.verb, execute, many, context)
        if "set_config" in text:
            self._notice_setting(f"{text} {params}".lower())
        elif statement.kind is Kind.OTHER:
            self._notice_setting(text, may_switch=statement.verb not in ("create", "alter"))
        if statement.kind is Kind.READ or (
            statement.kind is Kind.SAVEPOINT and self._is_inner(statement, text)
        ):
            return execute(sql, params, many, context)
        return self._control(statement, text, partial(execute, sql, params, many, context))

    def _notice_setting(self, text: str, may_switch: bool = True) -> None:
        if "isolation" in text:
            self._reads_committed, self._isolation_set = False, True
            if "uncommitted" in text and self.vendor.has_dirty_reads:
                process.current().stop_serving("uncommitted reads", "a connection reads uncommitted data")
        if may_switch and ("search_path" in text or text.lstrip().startswith(("use ", "set schema"))):
            process.current().notice_schema_switch()

    def _is_inner(self, statement: Statement, text: str) -> bool:
        """Whether a statement about a savepoint can neither begin nor end a transaction."""
        if test_runner.tests.serving:
            self._follow_test_savepoint(statement.verb, text.rsplit(maxsplit=1)[-1])
        if statement.verb == "savepoint" and self._is_alone("savepoint"):
            self._release_may_commit = True
        return not self._release_may_commit

    def _write(self, write: Write, verb: str, execute: Execute, many: bool, context: dict[str, Any]) -> Any:
        if not (write.table or write.whole) or not process.current().tracks(self.connection):
            self._wrote = self.is_open
            return execute(write.sql, write.params, many, context)
        with self.writing(verb):
            names = process.current().database(self.connection).slots
            return finish_fetching(
                context["cursor"], write.run(execute, many, context, self.write_set, names)
            )

    def _control(self, statement: Statement, text: str, execute: Callable[[], T]) -> T:
        """A statement that may begin or end a transaction, or that can't run inside one."""
        self._note_tables(_reached(statement, text))
        self._wrote |= statement.reach is not Reach.NOTHING
        commits = (
            statement.may_commit
            or self._is_alone(statement.verb)
            or (self.vendor.commits_implicitly and statement.kind is Kind.OTHER)
        )

        def run() -> T:
            result = execute()
            self._begun_in_sql = leaves_open(text, self._begun_in_sql)
            return result

        try:
            return self._committing(run, is_atomic=False) if commits else run()
        finally:
            if self._is_over():
                self._end()
            else:
                self._set_open(True)

    def _note_tables(self, tables: Collection[Table]) -> None:
        connection = self.connection
        if tables and process.current().tracks(connection) and not self.vendor.has_failed(connection):
            names = process.current().database(connection).slots
            for table in tables:
                self.write_set.add(names, Change(table))

    # Under cacheguard.testing.serving(), the atomic blocks of a TestCase count as no transaction.

    @property
    def test_depth(self) -> int:
        if not test_runner.tests.serving:
            return 0
        return sum(block._from_testcase for block in self.connection.atomic_blocks)

    @property
    def in_transaction(self) -> bool:
        return self.is_open and not 0 < self.test_depth == len(self.connection.atomic_blocks)

    def _pretend_commit(self) -> bool:
        if not 0 < self.test_depth == len(self.connection.atomic_blocks):
            return False
        self._committing(lambda: None, ends=False)
        self.write_set, self._wrote, self._unseen_savepoints = WriteSet(), False, set()
        return True

    def _follow_test_savepoint(self, verb: str, name: str) -> None:
        if self._unseen_savepoints is None:
            return
        if verb == "savepoint":
            self._unseen_savepoints.add(name)
        elif verb == "rollback" and name not in self._unseen_savepoints:
            process.current().forget_test_rows(self.connection)

    def _rollback(self, rollback: Callable[[], None]) -> None:
        super()._rollback(rollback)
        if self._unseen_savepoints is not None and test_runner.tests.serving:
            process.current().forget_test_rows(self.connection)
        self._unseen_savepoints = None


def _reached(statement: Statement, text: str) -> Collection[Table]:
    if statement.reach is Reach.MENTIONED:
        return registry().mentioned_in(text)
    return list(registry().tables.values()) if statement.reach is Reach.EVERYTHING else ()


def tracker_of(connection: Any) -> Tracker:
    tracker: Tracker | None = getattr(connection, "cacheguard_tracker", None)
    if tracker is None:
        tracker = connection.cacheguard_tracker = Tracker(connection)
    return tracker


@receiver(connection_created)
def _track_during_start_up(connection: Any, **_: Any) -> None:
    """Another app's ready() may write before ours has installed anything. That counts as raw SQL."""
    if apps.models_ready and not apps.ready and apps.is_installed("cacheguard"):
        tracker_of(connection)
