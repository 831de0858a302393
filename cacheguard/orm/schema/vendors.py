"""What differs between PostgreSQL, MySQL and SQLite."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from django.db import Error

from cacheguard.orm.schema.tables import table_name


def execute_untracked(connection: Any, sql: str, params: Sequence[object] | None = None) -> list[Any]:
    """Run a statement of our own, past the statement wrappers and the query log."""
    connection.ensure_connection()
    with connection.wrap_database_errors, closing(connection.create_cursor()) as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []


class Vendor:
    """A database that we know too little of to cache."""

    # Whether UPDATE and DELETE can say which rows they changed.
    returns_changed_rows = False
    # Whether statements such as DDL commit the open transaction.
    commits_implicitly = False
    # Whether the driver knows if a transaction is open.
    reports_transactions = False
    # Whether READ UNCOMMITTED does what it says.
    has_dirty_reads = False
    supported = False
    # For the transaction that a write under autocommit is given.
    begin, commit = "BEGIN", "COMMIT"
    rollback: Sequence[str] = ("ROLLBACK",)

    def describe(self, connection: Any) -> tuple[str, str]:
        """The name by which all processes know the database, and why it can't be cached."""
        return "", f"{connection.display_name} is not supported"

    def table_refusal(self, connection: Any, db_table: str) -> str:
        return ""

    def reads_committed(self, connection: Any) -> bool:
        """Whether each statement of the open transaction sees the latest commits."""
        return False

    def in_transaction(self, connection: Any, presumed: bool) -> bool:
        """`presumed` is what the statements seen so far suggest."""
        return presumed

    def confirm_transaction(self, connection: Any) -> bool:
        """Whether a transaction that was begun in SQL is still open, at the price of asking."""
        return self.in_transaction(connection, True)

    def begins_transaction(self, connection: Any, verb: str) -> bool:
        """Whether the driver would begin one for this statement."""
        return False

    def commits_on_autocommit(self, connection: Any) -> bool:
        """Whether turning autocommit on would now commit something."""
        return False

    def intend_to_write(self, connection: Any, db_table: str) -> None:
        """Take the lock that a write begins with, so that a SELECT of ours before it can't deadlock."""

    def is_answering(self, connection: Any) -> bool:
        """Without beginning a transaction, and without reconnecting."""
        return True

    def has_failed(self, connection: Any) -> bool:
        """Whether the open transaction can only be rolled back."""
        return False

    def holds_snapshot(self, connection: Any) -> bool:
        """Whether a SELECT would miss recent commits although no transaction is open."""
        return False


class PostgreSQL(Vendor):
    returns_changed_rows = reports_transactions = supported = True
    _IDLE, _FAILED = 0, 3
    _READY = 1

    def describe(self, connection: Any) -> tuple[str, str]:
        # The server's own word, since a pooler may know it by another name.
        ((name, is_standby),) = execute_untracked(
            connection, "SELECT current_database(), pg_is_in_recovery()"
        )
        return name, "it is a standby" if is_standby else ""

    def table_refusal(self, connection: Any, db_table: str) -> str:
        sql = """
            SELECT CASE
                WHEN relkind NOT IN ('r', 'p') THEN 'a view or a foreign table'
                WHEN relrowsecurity THEN 'under row-level security'
                WHEN relispartition THEN 'a partition, which is written through its parent'
                WHEN relpersistence = 't' THEN 'temporary'
                ELSE '' END
            FROM pg_class WHERE oid = to_regclass(%s)
        """
        return "".join(
            row[0] for row in execute_untracked(connection, sql, [connection.ops.quote_name(db_table)])
        )

    def reads_committed(self, connection: Any) -> bool:
        return str(execute_untracked(connection, "SHOW transaction_isolation")[0][0]).startswith("read ")

    def in_transaction(self, connection: Any, presumed: bool) -> bool:
        return bool(connection.connection.info.transaction_status != self._IDLE)

    def begins_transaction(self, connection: Any, verb: str) -> bool:
        """psycopg2 goes by a status of its own, which a COMMIT in SQL leaves behind."""
        driver = connection.connection
        return not driver.autocommit and getattr(driver, "status", self._READY) == self._READY

    def is_answering(self, connection: Any) -> bool:
        return not connection.connection.closed

    def has_failed(self, connection: Any) -> bool:
        return (
            connection.connection is not None
            and connection.connection.info.transaction_status >= self._FAILED
        )


class MySQL(Vendor):
    commits_implicitly = has_dirty_reads = supported = True
    # BEGIN would undo LOCK TABLES.
    begin, commit = "SET autocommit = 0", "SET autocommit = 1"
    rollback = ("ROLLBACK", commit)

    def describe(self, connection: Any) -> tuple[str, str]:
        ((current, read_only),) = execute_untracked(connection, "SELECT DATABASE(), @@read_only")
        # A tenant's USE may have come first, in this process and not in another.
        name = connection.settings_dict["NAME"] or current
        if self._isolation(connection) == "READ-UNCOMMITTED":
            return name, "it reads uncommitted data"
        return name, "it is read-only, like a replica" if read_only not in (0, "OFF") else ""

    def table_refusal(self, connection: Any, db_table: str) -> str:
        sql = """
            SELECT IF(table_type = 'VIEW', 'a view', IF(engine = 'InnoDB', '', 'not an InnoDB table'))
            FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = %s
        """
        return "".join(row[0] for row in execute_untracked(connection, sql, [db_table]))

    def reads_committed(self, connection: Any) -> bool:
        return self._isolation(connection) == "READ-COMMITTED"

    @staticmethod
    def _isolation(connection: Any) -> str:
        name = "tx_isolation" if connection.mysql_is_mariadb else "transaction_isolation"
        return str(execute_untracked(connection, f"SELECT @@{name}")[0][0])

    def in_transaction(self, connection: Any, presumed: bool) -> bool:
        return presumed or not connection.connection.get_autocommit()

    def confirm_transaction(self, connection: Any) -> bool:
        """A deadlock may have ended it. Outside a transaction, a savepoint is gone at once."""
        execute_untracked(connection, "SAVEPOINT cacheguard")
        return _succeeds(connection, "RELEASE SAVEPOINT cacheguard")

    def commits_on_autocommit(self, connection: Any) -> bool:
        return not connection.connection.get_autocommit()

    def intend_to_write(self, connection: Any, db_table: str) -> None:
        execute_untracked(
            connection, f"SELECT 1 FROM {connection.ops.quote_name(db_table)} LIMIT 0 FOR UPDATE"
        )

    def is_answering(self, connection: Any) -> bool:
        return _succeeds(connection, "DO 1")


def _succeeds(connection: Any, sql: str) -> bool:
    errors_occurred = connection.errors_occurred
    try:
        execute_untracked(connection, sql)
    except Error:
        connection.errors_occurred = errors_occurred
        return False
    return True


class SQLite(Vendor):
    reports_transactions = supported = True

    def __init__(self) -> None:
        from sqlite3 import sqlite_version_info

        self.returns_changed_rows = sqlite_version_info >= (3, 35)

    def describe(self, connection: Any) -> tuple[str, str]:
        file = execute_untracked(connection, "PRAGMA database_list")[0][2]
        if not file:
            return "", ""
        path = Path(file).resolve()
        return f"{path.stem}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}", ""

    def table_refusal(self, connection: Any, db_table: str) -> str:
        sql = "SELECT 'a view' FROM sqlite_master WHERE type = 'view' AND lower(name) = %s"
        return "".join(row[0] for row in execute_untracked(connection, sql, [table_name(db_table)]))

    def in_transaction(self, connection: Any, presumed: bool) -> bool:
        return bool(connection.connection.in_transaction)

    def begins_transaction(self, connection: Any, verb: str) -> bool:
        """Even with autocommit off, Python's driver lets all other statements commit by themselves."""
        is_manual = connection.connection.isolation_level is not None
        return is_manual and verb in ("insert", "update", "delete", "replace")

    def commits_on_autocommit(self, connection: Any) -> bool:
        return bool(connection.connection.in_transaction)

    def intend_to_write(self, connection: Any, db_table: str) -> None:
        execute_untracked(connection, f"DELETE FROM {connection.ops.quote_name(db_table)} WHERE 0")

    def holds_snapshot(self, connection: Any) -> bool:
        """A half-read cursor, as in iterator(), pins one. SQLite then refuses to drop a collation."""
        connection.ensure_connection()
        try:
            connection.connection.create_collation("cacheguard_probe", max)
            connection.connection.create_collation("cacheguard_probe", None)
        except connection.Database.OperationalError:
            return True
        return False


def vendor_of(connection: Any) -> Vendor:
    return {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}.get(connection.vendor, Vendor)()
