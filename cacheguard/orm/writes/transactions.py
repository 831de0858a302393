"""One connection's transactions: what they have written, and the write locks around each COMMIT."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import ref

from django.db import Error

from cacheguard.orm import process
from cacheguard.orm.dependencies import Change
from cacheguard.orm.schema.vendors import execute_untracked, vendor_of
from cacheguard.orm.writes.commits import Commit
from cacheguard.orm.writes.write_set import WriteSet

T = TypeVar("T")

MAX_READ_BACKS = 100

# While this is empty, a read needs to know nothing about its connection.
in_transaction: set[ref[Any]] = set()


class Transactions:
    """Django has no hook before COMMIT, so `commit` and its kin are shadowed on the connection."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.vendor = vendor_of(connection)
        self.write_set = WriteSet()
        self.is_open = False
        self._ref = ref(self, in_transaction.discard)
        self._wrote = False
        # For MySQL, whose drivers can't tell.
        self._begun_in_sql = False
        # For SQLite, where a SAVEPOINT can begin a transaction.
        self._release_may_commit = False
        self._had_rows: Collection[str] = ()
        self._read_backs: list[tuple[str | None, Callable[[], object]]] = []
        self._due: list[Callable[[], object]] = []
        for name in ("commit", "rollback", "close", "set_autocommit"):
            setattr(connection, name, partial(getattr(self, f"_{name}"), getattr(connection, name)))

    def invalidate(self, changes: Iterable[Change] | Callable[[WriteSet], None]) -> None:
        """Treat these changes as written: now, or with the open transaction."""
        self.connection.ensure_connection()
        if callable(changes):
            changes(self.write_set)
        else:
            for change in changes:
                self.write_set.add(process.current().database(self.connection).slots, change)
        self._wrote = True
        if not self.is_open:
            try:
                self._committing(lambda: None, is_atomic=False)
            finally:
                self._end()

    def _is_alone(self, verb: str) -> bool:
        """Whether a statement would run outside any transaction, and so commit by itself."""
        return self._is_over() and not self.vendor.begins_transaction(self.connection, verb)

    def _is_over(self) -> bool:
        return self.connection.connection is None or not self.vendor.in_transaction(
            self.connection, self._begun_in_sql
        )

    @contextmanager
    def writing(self, verb: str) -> Iterator[None]:
        """Under autocommit a write gets a transaction of its own: its rows aren't known sooner."""
        self.connection.validate_no_broken_transaction()
        if self._begun_in_sql:
            self._begun_in_sql = self.vendor.confirm_transaction(self.connection)
        is_alone = self._is_alone(verb)
        self._wrote = True
        self._set_open(True)
        if not is_alone:
            yield
            return
        try:
            execute_untracked(self.connection, self.vendor.begin)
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
        try:
            self._committing(partial(execute_untracked, self.connection, self.vendor.commit))
        except BaseException:
            self._roll_back_own()
            raise
        self._end()

    def _roll_back_own(self) -> None:
        with suppress(Error):
            for statement in self.vendor.rollback:
                execute_untracked(self.connection, statement)
        self._end()

    def _committing(self, commit: Callable[[], T], is_atomic: bool = True, ends: bool = True) -> T:
        """Run what may commit the write_set, under their write locks."""
        connection, current = self.connection, process.current() if self.write_set else None
        self._had_rows = ()
        if current is None or current.runtime is None or self.vendor.has_failed(connection):
            return commit()
        locked = Commit(current.runtime, current.database(connection), connection, self.write_set)
        try:
            locked.prepare(in_transaction=not self._is_over())
        except BaseException:
            # Django leaves the transaction open on most errors here, and SQLite would then commit it.
            with suppress(Error), connection.wrap_database_errors:
                connection.connection.rollback()
                if not self._is_over():
                    execute_untracked(connection, "ROLLBACK")
            self._end()
            raise
        result = locked.run(commit, (lambda: ends) if is_atomic else self._is_over, is_atomic)
        self._had_rows = locked.had_rows
        self._due = [fill for slot, fill in self._read_backs if slot is None or slot in locked.had_rows]
        return result

    def _commit(self, commit: Callable[[], None]) -> None:
        if self.write_set:
            self.connection.validate_thread_sharing()
            self.connection.validate_no_atomic_block()
        self._committing(commit)
        self._concluded()

    def _rollback(self, rollback: Callable[[], None]) -> None:
        rollback()
        self._concluded()

    def _concluded(self) -> None:
        """After commit() or rollback(), which psycopg2 ignores in a transaction that was begun in SQL."""
        if self._is_over() or not self.vendor.reports_transactions:
            self._end()

    def _close(self, close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            if self.connection.connection is None or self.connection.closed_in_transaction:
                self._end()

    def _set_autocommit(
        self, set_autocommit: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any
    ) -> None:
        switch = partial(set_autocommit, autocommit, *args, **kwargs)
        if not autocommit:
            switch()
            self._due = []
            self._set_open(True)
        elif self.connection.in_atomic_block or self.connection.connection is None:
            switch()
        else:
            self._resume_autocommit(switch)

    def _resume_autocommit(self, switch: Callable[[], None]) -> None:
        """`switch` runs the on_commit callbacks, which may read and write, so all is settled before it."""
        if self.vendor.commits_on_autocommit(self.connection):
            if self.write_set:
                self._committing(partial(execute_untracked, self.connection, "COMMIT"))
            self._end()
        elif not self._is_over():
            switch()
            return
        self._set_open(False)
        due, self._due = self._due, []
        try:
            switch()
        except BaseException:
            self._set_open(self.is_open or not self.connection.autocommit)
            raise
        for fill in due:
            fill()

    def _end(self) -> None:
        if self.write_set:
            self.write_set = WriteSet()
        self._wrote = self._begun_in_sql = self._release_may_commit = False
        self._read_backs = []
        connection = self.connection
        is_manual = connection.connection is not None and not (
            connection.autocommit and self._driver_autocommits()
        )
        self._set_open(is_manual or connection.in_atomic_block)

    def _driver_autocommits(self) -> bool:
        """`SET autocommit = 0` on MySQL goes past Django."""
        return self.vendor.reports_transactions or self._is_over()

    def _set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        if is_open:
            in_transaction.add(self._ref)
        else:
            in_transaction.discard(self._ref)
