"""The record table: committed changes that Redis may not have heard of, until an audit replays them.

Triggers add most records. A Django write adds its own when it can't reach Redis.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error
from msgspec import DecodeError, Struct, json

from cacheguard.databases.base.connections import end_driver_transaction, execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of
from cacheguard.databases.base.triggers import ANY_RECORD, MAX_KEYS, MAX_RECORDS, Triggers
from cacheguard.databases.cache_identity import CacheIdentity, now_in_ms
from cacheguard.databases.session import session_of
from cacheguard.dependencies import Change
from cacheguard.reasons import Reason
from cacheguard.schema.keys import Key
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection

logger = logging.getLogger("cacheguard")

# With more records than this waiting, every table is taken to have some.
MAX_WAITING = 1000
# A standing record is not deleted for this many milliseconds. Its origin is that end, negated.
STANDING = 4000
# The machines' clocks are taken to agree this well. If they don't, the watchdog still mends a lost lock.
SKEW = 1000
_IS_ORDINARY = "COALESCE(origin, 0) >= 0"

Part = int | str


class Payload(Struct, omit_defaults=True):
    """A `Change` as it is stored. Each key is a list of its columns' values."""

    keys: list[list[Part]]
    scopes: Mapping[str, Sequence[Part | None]]
    # Only PostgreSQL's JSON is sure to have booleans.
    membership: bool | int
    columns: list[str] | None = None
    schema: str = ""


def encode(change: Change) -> tuple[str, str, str | None]:
    """Return a record's root, layout and payload."""
    table, payload = change.table, None
    if change.keys is not None and len(change.keys) <= MAX_KEYS:
        payload = Payload(
            [table.key.params(key) for key in change.keys],
            {
                column: [table.scope_columns[column].params(value)[0] for value in values]
                for column, values in change.scopes.items()
                if column in table.scope_columns and len(values) <= MAX_KEYS
            },
            change.membership,
            None if change.columns is None else list(change.columns),
            change.schema,
        )
    return table.root, layout_of(table), json.encode(payload).decode() if payload else None


def decode(records: Iterable[Sequence[Any]]) -> Iterator[Change]:
    """Yield the change of each (root, layout, payload). One that is not understood is its whole table."""
    tables = {layout_of(table): table for table in registry().tables.values()}
    for root, layout, payload in records:
        try:
            yield _decode(tables[layout], json.decode(payload or "", type=Payload))
        except (DecodeError, LookupError, ValueError):
            yield Change(table_named(root))


def is_standing(origin: int | None) -> bool:
    return now_in_ms() < -(origin or 0) < now_in_ms() + STANDING + SKEW


def table_named(root: str) -> Table:
    """Another release may guard a table that this one doesn't. Its name is enough to invalidate it."""
    known = registry().tables.get(root)
    return known if known and known.root == root else Table(root, root, Key([]), "", root, set())


def _decode(table: Table, payload: Payload) -> Change:
    scopes = {
        column: {_spell(table.scope_columns[column], [value]) for value in values if value is not None}
        for column, values in payload.scopes.items()
    }
    keys = {_spell(table.key, parts) for parts in payload.keys}
    return Change(table, keys, payload.columns, bool(payload.membership), scopes, payload.schema)


def _spell(key: Key, parts: Sequence[Part]) -> str:
    spelled = key.encode_key(parts)
    if spelled is None:
        raise ValueError("The column no longer has its model's type.")
    return spelled


class Records:
    """One database's records, as a writer or a request reaches them on its own connection."""

    def __init__(
        self,
        triggers: Triggers,
        cache: CacheIdentity,
        catalogue: Callable[[Connection], Catalogue],
        forget_catalogue: Callable[[], None],
    ) -> None:
        self._triggers = triggers
        self._vendor = triggers.vendor
        self._cache = cache
        self._catalogue = catalogue
        self._forget_catalogue = forget_catalogue

    def _prefix(self, connection: Connection) -> str:
        """A tenant's search path may leave out the schema of our tables."""
        session = session_of(connection)
        if session.follows_search_path and not session.is_changed:
            return ""
        home = self._catalogue(connection).home
        return f"{home}." if home else ""

    def backlog(self, connection: Connection) -> int:
        sql = f"SELECT COUNT(*) FROM {self._prefix(connection)}{RECORDS} WHERE {_IS_ORDINARY}"
        return int(execute_untracked(connection, sql)[0][0])

    def waiting(self, connection: Connection) -> dict[str, Reason] | None:
        """Return a reason for each `Table.root` with a commit that this cache may not have heard of.

        Return None if that has to be assumed of every table. It is one query, whose cost is bounded.
        """
        prefix = self._prefix(connection)
        sql = f"""
            SELECT root, origin < 0 AND payload IS NULL
            FROM (SELECT root, origin, payload FROM {prefix}{RECORDS} LIMIT {MAX_WAITING + 1}) waiting
            UNION ALL SELECT NULL, NULL WHERE NOT (
              EXISTS (SELECT 1 FROM {prefix}{WATCHES})
              AND {self._triggers.recording_sql(prefix)}
              AND {self._triggers.serves_sql(self._cache.number(), prefix)})
        """
        rows = self._vendor.select_safely(connection, sql)
        waiting = {
            root: Reason.DORMANT if is_dormant else Reason.PENDING_RECORDS for root, is_dormant in rows
        }
        return None if len(rows) > MAX_WAITING or None in waiting else waiting

    def waiting_changes(self, connection: Connection, table: Table) -> list[tuple[Change, bool]]:
        """Return each change under the table's root, and whether it stands. Many are the whole table."""
        source = self._prefix(connection) + RECORDS
        root = self._vendor.literal(table.root)
        sql = f"SELECT root, layout, payload, origin FROM {source} WHERE root = {root}"
        rows = self._vendor.select_safely(connection, f"{sql} LIMIT {MAX_WAITING + 1}")
        if len(rows) > MAX_WAITING:
            return [(Change(table), False)]
        return list(zip(decode(row[:3] for row in rows), [(row[3] or 0) < 0 for row in rows], strict=True))

    def take(self, connection: Connection, is_final: bool = True) -> list[Change]:
        """Return what the triggers recorded in the open transaction. The caller now has to invalidate it.

        `is_final` says that the COMMIT comes next, so that deferred triggers may be run now.
        """
        catalogue = self._catalogue(connection)
        if is_final and catalogue.has_deferred_triggers:
            execute_untracked(connection, "SET CONSTRAINTS ALL IMMEDIATE")
        found = self._triggers.own_records(connection)
        ids = [each.id for each in found if each.id is not None]
        # Under a snapshot, deleting could put the transaction in conflict with others.
        if ids and (self._triggers.has_one_lock or session_of(connection).reads_committed()):
            self._triggers.delete_own(connection, ids, self._cache.number(), self._prefix(connection))
        return list(decode(each[1:] for each in found))

    def add_within(self, connection: Connection, changes: Iterable[Change]) -> None:
        """Record changes in their open transaction, unless this role has no record table to write.

        Its statements then carry no mark, so the triggers record them. For those that went out before that
        was known, the loss of the table or of the privilege has the next audit invalidate every table.
        """
        changes = list(changes)
        execute_untracked(connection, "SAVEPOINT cacheguard")
        try:
            self._insert(connection, changes)
        except Error as error:
            try:
                execute_untracked(connection, "ROLLBACK TO SAVEPOINT cacheguard")
            except Error:  # the whole transaction is gone, as after a deadlock
                raise error from None
            self._forget_catalogue()
            if self._catalogue(connection).may_record:  # the table may have moved to another schema
                self._insert(connection, changes)

    def prove_rights(self, connection: Connection) -> None:
        """Raise the database's error unless this role may do all that a writer and an audit do."""
        prefix = self._prefix(connection)
        for table in (prefix + RECORDS, prefix + WATCHES):
            for sql in (
                f"INSERT INTO {table} SELECT * FROM {table}",
                f"UPDATE {table} SET root = root",
                f"DELETE FROM {table}",
            ):
                self._vendor.select_safely(connection, f"{sql} WHERE 1 = 0")
        self._vendor.ask(connection, ANY_RECORD.format(prefix), f"SELECT MIN(version) FROM {prefix}{WATCHES}")

    def add_alone(self, connection: Connection, changes: Iterable[Change]) -> None:
        with _by_itself(connection):
            self._insert(connection, changes)

    def stand(self, connection: Connection, change: Change) -> float:
        """See that the change has a standing record, and return for how many seconds that is certain."""
        end = now_in_ms()
        with _by_itself(connection):
            root, _, payload = encode(change)
            source = self._prefix(connection) + RECORDS
            sql = f"SELECT origin, payload FROM {source} WHERE origin < %s AND root = %s"
            found = execute_untracked(connection, sql, [-end - 2 * SKEW, root])
            ends = [-origin for origin, other in found if other == payload and is_standing(origin)]
            if not ends:
                self._insert(connection, [change], -(end + STANDING))
            end = max(ends, default=end + STANDING)
        return (end - SKEW - now_in_ms()) / 1000

    def compact(self, connection: Connection) -> None:
        """Merge a long backlog. The merged records are in before the others go, so an audit sees either."""
        with _by_itself(connection):
            if self.backlog(connection) > MAX_RECORDS:
                prefix = self._prefix(connection)
                sql = f"SELECT id, root FROM {prefix}{RECORDS} WHERE {_IS_ORDINARY} ORDER BY id"
                if rows := execute_untracked(connection, f"{sql} LIMIT {10 * MAX_RECORDS}"):
                    self._insert(connection, (Change(table_named(root)) for root in {row[1] for row in rows}))
                    self._triggers.delete(connection, [row[0] for row in rows], prefix)

    def _insert(self, connection: Connection, changes: Iterable[Change], origin: int | None = None) -> None:
        if records := [(*encode(change), origin) for change in changes]:
            table, values = (
                self._prefix(connection) + RECORDS,
                ", ".join([f"({self._triggers.new_id}, %s, %s, %s, %s)"] * len(records)),
            )
            sql = f"INSERT INTO {table} (id, root, layout, payload, origin) VALUES {values}"
            is_mysql = connection.vendor == "mysql"
            last = execute_untracked(connection, "SELECT LAST_INSERT_ID()") if is_mysql else []
            execute_untracked(connection, sql, [value for record in records for value in record])
            if last:  # which the caller may yet ask for
                execute_untracked(connection, "DO LAST_INSERT_ID(%s)", last[0])


@contextmanager
def _by_itself(connection: Connection) -> Iterator[None]:
    """Surround our statements between two of the caller's transactions. They never fail the caller."""
    try:
        yield
        end_driver_transaction(connection, commit=True)
    except Error as error:
        logger.warning("Could not write to %s: %s", RECORDS, error)
        with suppress(Error):
            end_driver_transaction(connection, commit=False)
