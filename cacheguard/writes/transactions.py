"""One connection's transactions: what they have written, and the write locks around each COMMIT."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from django.db import Error

from cacheguard.databases import process
from cacheguard.databases.base.connections import (
    driver_of,
    end_driver_transaction,
    execute_untracked,
    flush_pipeline,
)
from cacheguard.databases.base.driver import is_closed, is_psycopg3, shadow
from cacheguard.databases.database import Database
from cacheguard.databases.session import session_of
from cacheguard.databases.vendors import vendor_of
from cacheguard.dependencies import Change
from cacheguard.schema.types import Connection
from cacheguard.writes.commits import Commit
from cacheguard.writes.test_case import TestCaseTransaction
from cacheguard.writes.write_set import WriteSet


class Transactions:
    """Django has no hook before COMMIT, so `commit` and its kin are shadowed on the connection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.vendor = vendor_of(connection)
        self.write_set = WriteSet()
        # Whether a read has to be admitted: the connection is in a transaction, or holds a lock beyond one.
        self.is_open = False
        self._test_case = TestCaseTransaction(connection)
        self._in_transaction = False
        self._session_locks = 0
        # Whether reads were admitted, and nothing has happened since that could change that.
        self._is_admitted = False
        self._wrote = False
        # Whether the transaction may have written rows that only its own records can name.
        self._has_records = False
        # The database, if the transaction may have changed its catalogue.
        self._changed_schema: Database | None = None
        self._holds_lock = False
        # Whether the transaction was begun on the driver's own connection, or one has ended there.
        self._begun_on_driver = self._ended_on_driver = False
        # For MySQL, whose drivers can't tell.
        self._begun_in_sql = False
        # For SQLite, where a SAVEPOINT can begin a transaction.
        self._release_may_commit = False
        self._last_commit: Commit | None = None
        shadow(connection, "commit", self._commit)
        shadow(connection, "rollback", self._rollback)
        shadow(connection, "close", self._close)
        shadow(connection, "set_autocommit", self._set_autocommit)

    def connected(self) -> None:
        self._session_locks = 0
        self._end()
        is_connected = self.connection.connection is not None
        if self.vendor.supported and not self.vendor.reports_transactions and is_connected:
            shadow(driver_of(self.connection), "commit", self._commit_on_driver)

    def _commit_on_driver(self, commit: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        """MySQL's drivers can't be asked afterwards whether the transaction has ended."""
        self._ended_on_driver = True
        commit(*args, **kwargs)

    def invalidate(self, changes: Iterable[Change]) -> None:
        """Treat these changes as written: now, or with the open transaction."""
        self.connection.ensure_connection()
        self._add(changes)
        self._note_write()
        if not self._in_transaction:
            self._conclude_unseen()

    def _add(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.write_set.add(process.current().database(self.connection).slots, change)

    def _note_write(self) -> None:
        self._wrote, self._is_admitted = True, False

    def _is_alone(self, verb: str) -> bool:
        """Return whether a statement would run outside any transaction, and so commit by itself."""
        return self._is_over() and not self.vendor.begins_transaction(self.connection, verb)

    def _is_over(self) -> bool:
        connection = self.connection
        return connection.connection is None or not self.vendor.in_transaction(connection, self._begun_in_sql)

    def _prepare_write(self, verb: str) -> bool:
        """Return whether the write that is about to run would commit by itself."""
        self.connection.validate_no_broken_transaction()
        flush_pipeline(self.connection)
        if self._begun_in_sql:
            self._begun_in_sql = self.vendor.confirm_transaction(self.connection)
        is_alone = self._is_alone(verb)
        self._begun_on_driver |= not (is_alone or self._in_transaction)
        return is_alone

    def _notice_end_on_driver(self) -> None:
        """If the transaction has ended out of view, nobody can tell whether it committed."""
        if not ((self.write_set or self._begun_on_driver) and self._is_over()):
            return
        self.write_set.returned.clear()
        self._ended_on_driver = True
        if self._begun_on_driver:
            self._conclude_unseen()

    def _conclude_unseen(self) -> None:
        """Invalidate writes that have committed already."""
        try:
            self._committing(lambda: None, is_atomic=False)
        finally:
            self._end()

    @contextmanager
    def _writing(self, is_alone: bool) -> Iterator[None]:
        """Under autocommit a write gets a transaction of its own, which the block has to begin.

        Its slots must be locked before it commits, and are not known until it has run.
        """
        self._note_write()
        self._set_open(True)
        if not is_alone:
            yield
            return
        try:
            yield
        except Error:
            with suppress(Error):
                self._commit_own()  # the earlier rows of an executemany() stay, as under autocommit
            raise
        except BaseException:
            self._roll_back_own()
            raise
        self._commit_own()

    def _commit_own(self) -> None:
        connection = self.connection
        if is_psycopg3(connection):  # this needs no cursor, and is not left queued in a pipeline
            commit: Callable[[], object] = partial(end_driver_transaction, connection, commit=True)
        else:
            commit = partial(execute_untracked, connection, self.vendor.commit)
        try:
            self._committing(commit)
        except BaseException:
            self._roll_back_own()
            raise
        self._end()

    def _roll_back_own(self) -> None:
        with suppress(Error):
            for statement in self.vendor.rollback:
                execute_untracked(self.connection, statement)
            flush_pipeline(self.connection)
        self._end()

    def _committing(self, commit: Callable[[], object], is_atomic: bool = True, ends: bool = True) -> None:
        """Run what may commit the transaction's writes, under their write locks."""
        self._last_commit = None
        try:
            locked = self._lock(is_atomic) if self.write_set or self._has_records else None
        except BaseException:
            # Django leaves the transaction open on most errors here, and SQLite would then commit it.
            with suppress(Error):
                end_driver_transaction(self.connection, commit=False)
                if not self._is_over():
                    execute_untracked(self.connection, "ROLLBACK")
            self._end()
            raise
        if locked is None:
            commit()
            return
        locked.run(commit, (lambda: ends) if is_atomic else self._is_over)
        self._last_commit = locked

    def _lock(self, is_atomic: bool) -> Commit | None:
        connection, current = self.connection, process.current()
        flush_pipeline(connection)
        if current.runtime is None or self.vendor.has_failed(connection):
            return None
        database, is_over = current.database(connection), self._is_over()
        if is_over or not is_atomic:  # it has ended out of view, perhaps by a rollback, or it may go on
            self.write_set.returned.clear()
        if self._has_records and not is_over:
            self._add(database.records.take(connection))
        if not self.write_set:
            return None
        locked = Commit(current.runtime, database, connection, self.write_set, is_atomic)
        locked.prepare(in_transaction=not is_over)
        return locked

    def _pretend_commit(self) -> bool:
        """Under `serving()`, treat the writes that a TestCase's transaction holds as committed."""
        if not self._test_case.is_innermost():
            return False
        self._committing(lambda: None, ends=False)
        self._test_case.note_commit()
        self._forget_writes()
        return True

    def _commit(self, commit: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        if self.write_set or self._has_records:
            self.connection.validate_thread_sharing()
            self.connection.validate_no_atomic_block()
        self._committing(partial(commit, *args, **kwargs))
        self._concluded()

    def _rollback(self, rollback: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        self._notice_end_on_driver()
        self.write_set.returned.clear()
        rollback(*args, **kwargs)
        if self._ended_on_driver and self.connection.connection is not None:
            self._committing(lambda: None, is_atomic=False)
        self._concluded()
        self._test_case.note_rollback()

    def _concluded(self) -> None:
        """This follows commit() and rollback(), which psycopg2 ignores in a transaction begun in SQL."""
        if self._is_over() or not self.vendor.reports_transactions:
            self._end()
            session_of(self.connection).transaction_ended()

    def _close(self, close: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        try:
            close(*args, **kwargs)
        finally:
            if is_closed(self.connection):
                self._session_locks = 0
                self._end()

    def _set_autocommit(
        self, set_autocommit: Callable[..., None], autocommit: bool, *args: object, **kwargs: object
    ) -> None:
        switch = partial(set_autocommit, autocommit, *args, **kwargs)
        if not autocommit:
            switch()
            self._set_open(True)
        elif self.connection.in_atomic_block or self.connection.connection is None:
            switch()
        else:
            self._resume_autocommit(switch)

    def _resume_autocommit(self, switch: Callable[[], None]) -> None:
        """`switch` runs the on_commit callbacks, which may read and write, so all is settled before it."""
        if self.vendor.commits_on_autocommit(self.connection):
            if self.write_set or self._has_records:
                self._committing(partial(execute_untracked, self.connection, "COMMIT"))
            self._end()
        elif not self._is_over():
            switch()
            return
        self._set_open(False)
        try:
            switch()
        except BaseException:
            self._set_open(self._in_transaction or not self.connection.autocommit)
            raise

    def _forget_writes(self) -> None:
        if self.write_set:
            self.write_set = WriteSet()
        if self._changed_schema:
            self._changed_schema.forget_catalogue()
        self._wrote = self._has_records = self._holds_lock = False
        self._changed_schema = None

    def _end(self) -> None:
        self._forget_writes()
        self._begun_in_sql = self._release_may_commit = self._begun_on_driver = self._ended_on_driver = False
        connection = self.connection
        is_manual = connection.connection is not None and not (
            connection.autocommit and self._driver_autocommits()
        )
        self._set_open(is_manual or connection.in_atomic_block)

    def _driver_autocommits(self) -> bool:
        """`SET autocommit = 0` on MySQL goes past Django."""
        return self.vendor.reports_transactions or self._is_over()

    def _set_open(self, is_in_transaction: bool) -> None:
        self._in_transaction, self._is_admitted = is_in_transaction, False
        self.is_open = is_in_transaction or self._session_locks > 0
