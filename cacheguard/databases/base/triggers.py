"""What the triggers of every vendor have in common.

A trigger adds a record for each write that does not carry our mark. The record's payload is JSON in the form
of `records.Payload`, or NULL for "anything in this table".
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from cacheguard.databases.base.catalogue import Vendor
from cacheguard.databases.base.connections import Row, execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of
from cacheguard.schema.keys import innermost, is_integer
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

# A statement that writes more rows is recorded as its whole table.
MAX_KEYS = 200
# At every record of this many, all but the latest this many are merged into one for each table.
MAX_RECORDS = 1000
# How long installing waits for a table's lock. Meanwhile, other writers wait behind it.
LOCK_TIMEOUT = 1

# Kinds of key, besides integers, whose values are spelled in JSON as the driver returns them.
_SPELLED_ALIKE = frozenset({"UUIDField", "CharField", "SlugField", "TextField"})


class Trigger(NamedTuple):
    # The table that it is on, quoted.
    table: str
    name: str


def trigger_name(table: Table, event: str) -> str:
    return f"cacheguard_{layout_of(table)}_{event}"


def records_keys(table: Table) -> bool:
    """Whether a trigger can name the table's rows. If not, every outside write invalidates the table."""
    fields = table.key.fields
    return all(is_integer(each) or innermost(each).get_internal_type() in _SPELLED_ALIKE for each in fields)


def foreign_scopes(table: Table) -> list[str]:
    """Return the scope columns that a record has to hold beside the keys."""
    return sorted(set(table.scope_columns) - set(table.key_columns if table.key.is_scope else ()))


class Triggers:
    """One vendor's triggers, and its SQL for the tables that they write."""

    # What a role needs in order to install them.
    rights = ""
    # Whether a record that another transaction has locked can be passed over.
    skip_locked = ""
    # A number that every write raises, where a restore can leave the catalogue exactly as it was.
    position_sql = "SELECT NULL"

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    # Installing

    def installed(self, connection: Connection) -> dict[Trigger, bool]:
        """Return our triggers on the tables that the connection sees, and whether each is enabled."""
        return {}

    def wanted(self, connection: Connection, table: Table) -> dict[Trigger, str]:
        """Return the table's triggers, and the SQL that creates each."""
        return {}

    def prepare(self, connection: Connection) -> None:
        """Create what all of the triggers share."""

    def remove_shared(self, connection: Connection) -> None:
        """Drop what `prepare` created."""

    def drop(self, connection: Connection, trigger: Trigger) -> None:
        execute_untracked(connection, f"DROP TRIGGER IF EXISTS {trigger.name}")

    def changing(self, connection: Connection) -> AbstractContextManager[None]:
        """Surround the DDL for one table, so that it fails soon if a long transaction is in its way."""
        return nullcontext()

    # Writing

    def connected(self, connection: Connection) -> None:
        """Prepare a connection that has just been opened."""

    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> AbstractContextManager[str]:
        """Yield the statement in a form that the table's triggers pass over, if they trust `cache`."""
        return nullcontext(sql)

    def take(self, connection: Connection, catalogue: Catalogue, cache: int) -> Sequence[Row]:
        """Return the open transaction's records as (root, layout, payload).

        They are also deleted, unless the database serves another cache, which still needs them.
        """
        return ()

    def has_records(self, connection: Connection) -> bool:
        """Whether a trigger has fired in the open transaction, given that the session says it may have."""
        return True

    # Auditing

    def serves_sql(self, cache: int, prefix: str = "") -> str:
        """Return the condition that no other cache has claimed the database."""
        return f"NOT EXISTS (SELECT 1 FROM {prefix}{WATCHES} WHERE cache_id <> {cache})"

    def delete(self, connection: Connection, ids: Collection[int], prefix: str = "") -> None:
        """Delete records, without waiting for a writer that is merging them."""
        chosen = f"SELECT id FROM {prefix}{RECORDS} WHERE id IN ({id_list(ids)}){self.skip_locked}"
        execute_untracked(connection, f"DELETE FROM {prefix}{RECORDS} WHERE id IN ({chosen})")

    def claim(self, connection: Connection, insert: str, from_another: bool) -> None:
        """Run an INSERT of watches that replaces the existing ones, once no marked write relies on them."""
        assignments = ", ".join(f"{name} = excluded.{name}" for name in CLAIMED_COLUMNS)
        execute_untracked(connection, f"{insert} ON CONFLICT (name) DO UPDATE SET {assignments}")


CLAIMED_COLUMNS = ("root", "cache_id", "claimed_at", "accepts_marks", "version")


def id_list(ids: Collection[int]) -> str:
    return ", ".join(map(str, sorted(ids)))
