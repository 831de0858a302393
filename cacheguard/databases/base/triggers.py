"""What the triggers of every vendor have in common.

A trigger adds a record for each row that is written without our mark. The record's payload is JSON in the
form of `records.Payload`, or NULL for "anything in this table". It also lists the record in a variable of the
session, so that a Django transaction finds its own records without reading anyone else's.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

from django.db import Error
from msgspec import json

from cacheguard.databases.base.catalogue import Vendor
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of
from cacheguard.schema.keys import innermost, is_integer
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

# A statement that writes more rows is recorded as its whole table.
MAX_KEYS = 200
# A backlog of more records is merged into one for each table, where that can't get in a writer's way.
MAX_RECORDS = 1000
# Once a session's list of its records has this many bytes, only whole tables are added to it.
MAX_LISTED = 32_768
# Names every column that a trigger fills, so that an audit fails whenever a trigger would.
ANY_RECORD = f"SELECT id FROM (SELECT id, root, layout, payload, origin FROM {{}}{RECORDS} LIMIT 1) one"
# What the site's role needs on our two tables.
PRIVILEGES = ("SELECT", "INSERT", "UPDATE", "DELETE")
CLAIMED_COLUMNS = ("root", "cache_id", "claimed_at", "accepts_marks", "version")
# The versions of a row that each kind of write has.
VERSIONS = {"insert": ["NEW"], "update": ["OLD", "NEW"], "delete": ["OLD"]}

# Kinds of key, besides integers, whose values are spelled in JSON as the driver returns them.
_SPELLED_ALIKE = frozenset({"UUIDField", "CharField", "SlugField", "TextField"})


class Trigger(NamedTuple):
    # The table that it is on, quoted.
    table: str
    name: str


class Definition(NamedTuple):
    """A trigger that a guarded table needs."""

    guarded: Table
    trigger: Trigger
    # They create it, or replace it.
    statements: list[str]
    # What `Triggers.installed` says of it once it is right.
    state: str = ""


class OwnRecord(NamedTuple):
    # None if it is not to be deleted by its writer.
    id: int | None
    root: str
    layout: str
    payload: str | None


def trigger_name(table: Table, event: str) -> str:
    return f"cacheguard_{layout_of(table)}_{event}"


def records_keys(table: Table) -> bool:
    """Whether a trigger can name the table's rows. If not, every outside write invalidates the table."""
    fields = table.key.fields
    return all(is_integer(each) or innermost(each).get_internal_type() in _SPELLED_ALIKE for each in fields)


def foreign_scopes(table: Table) -> list[str]:
    """Return the scope columns that a record has to hold beside the keys."""
    return sorted(set(table.scope_columns) - set(table.key_columns if table.key.is_scope else ()))


def id_list(ids: Collection[int]) -> str:
    return ", ".join(map(str, sorted(ids)))


def parse_list(*parts: str | bytes | None) -> list[OwnRecord]:
    """Read a session's list of its records: JSON arrays, each followed by a comma."""
    text = "".join(part.decode() if isinstance(part, bytes) else part or "" for part in parts)
    return json.decode(f"[{text.removesuffix(',')}]", type=list[OwnRecord])


class Triggers:
    """One vendor's triggers, and its SQL for the tables that they write."""

    # What a role needs in order to install them.
    rights = ""
    # Whether a trigger runs as the account that made it, so that a failing one is mended by making it again.
    has_definers = False
    # Whether all tables share one lock, so that they are best changed in one transaction.
    has_one_lock = False
    # How long installing waits for a lock, in seconds. Meanwhile, other writers may wait behind it.
    lock_timeout: float = 1
    # An expression for a new record's id.
    new_id = "NULL"

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    # Installing

    def installed(self, connection: Connection) -> dict[Trigger, str]:
        """Return our triggers on the tables that the connection sees, and the state of each."""
        return {}

    def wanted(self, connection: Connection, tables: Collection[Table]) -> Iterator[Definition]:
        return iter(())

    def preparation(self, connection: Connection, tables: Collection[Table], everything: bool) -> list[str]:
        """Return the statements that create or mend what the tables' triggers rely on."""
        return []

    def grants(self, connection: Connection, role: str) -> list[str]:
        """Return the statements that give the site's role what it lacks."""
        return []

    def cleanup(
        self, connection: Connection, tables: Collection[Table], gone: Collection[Trigger]
    ) -> list[str]:
        """Return the statements that drop what only the triggers in `gone` relied on."""
        return []

    def drop_sql(self, trigger: Trigger) -> str:
        return f"DROP TRIGGER IF EXISTS {trigger.name}"

    def changing(self, connection: Connection, table: str, timeout: float) -> AbstractContextManager[None]:
        """Surround the DDL for one table, so that it fails soon if a long transaction is in its way."""
        return nullcontext()

    def script(self, statements: Sequence[str], timeout: float) -> str:
        """Return one table's statements as the database's own client takes them."""
        return "".join(f"{each};\n" for each in ("BEGIN", *statements, "COMMIT"))

    def _payload(
        self,
        table: Table,
        rows: Sequence[str],
        quote: Callable[[str], str],
        exact: str = "{}",
        schema: str = "",
    ) -> str:
        """Return the payload for these versions of a row.

        `exact` makes a key comparable byte for byte. `schema` is an expression for the payload's last member.
        """
        if not records_keys(table):
            return "NULL"
        literal = self.vendor.literal

        def array(values: Iterable[tuple[str, str]]) -> str:
            return (
                f"{self.vendor.json_array}({', '.join(f'{row}.{quote(column)}' for row, column in values)})"
            )

        # Joining texts costs less than building objects. Every second part is an expression.
        keys, parts = [array((row, column) for column in table.key_columns) for row in rows], ['{"keys":[']
        for key in keys:
            parts += key, ","
        parts[-1] = '],"scopes":{'
        for column in foreign_scopes(table):
            parts[-1] += f"{json.encode(column).decode()}:"
            parts += array((row, column) for row in rows), ","
        parts[-1] = parts[-1].removesuffix(",") + '},"membership":'
        if len(keys) > 1:
            parts += f"CASE WHEN {' <> '.join(map(exact.format, keys))} THEN 1 ELSE 0 END", ""
        else:
            parts[-1] += "1"
        if schema:
            parts += schema, ""
        parts[-1] += "}"
        return self._joined([part if at % 2 else literal(part) for at, part in enumerate(parts)])

    def _joined(self, expressions: Sequence[str]) -> str:
        return f"concat({', '.join(expressions)})"

    # Writing

    def connected(self, connection: Connection) -> None:
        """Prepare a connection that has just been opened."""

    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> AbstractContextManager[str]:
        """Yield the statement in a form that the table's triggers pass over, if they trust `cache`."""
        return nullcontext(sql)

    def own_records(self, connection: Connection) -> list[OwnRecord]:
        """Return what the triggers have listed in this session since the last call."""
        return []

    def delete_own(self, connection: Connection, ids: Collection[int], cache: int, prefix: str) -> None:
        """Delete the open transaction's records, unless another cache needs them. If not, an audit will."""
        sql = (
            f"DELETE FROM {prefix}{RECORDS} WHERE id IN ({id_list(ids)}) AND {self.serves_sql(cache, prefix)}"
        )
        with suppress(Error):
            self.vendor.select_safely(connection, sql)

    def has_records(self, connection: Connection) -> bool:
        """Whether a trigger has fired in the open transaction, given that the session says it may have."""
        return True

    def begin_proof(self, connection: Connection) -> None:
        """Have the triggers record, or raise, whatever the open transaction writes next."""
        self.own_records(connection)

    # Auditing

    def serves_sql(self, cache: int, prefix: str = "") -> str:
        """Return the condition that no other cache has claimed the database."""
        return f"NOT EXISTS (SELECT 1 FROM {prefix}{WATCHES} WHERE cache_id <> {cache})"

    def recording_sql(self, prefix: str) -> str:
        """Return the condition that no trigger has left a write unrecorded since the last audit."""
        return "1 = 1"

    def position_sql(self, connection: Connection) -> str:
        """Return a SELECT of the database's `position`, or of NULL if that method has to be called."""
        return "SELECT NULL"

    def position(self, connection: Connection) -> str:
        """Return words that tell of events which change rows, but neither the records nor the catalogue."""
        return str(self.vendor.ask(connection, self.position_sql(connection))[0])

    def follows(self, position: str, earlier: Collection[str]) -> bool:
        """Whether it is certain that no such event has come between the earlier positions and this one."""
        return bool(earlier) and all(set(each.split()) <= set(position.split()) for each in earlier)

    def await_events(self, connection: Connection, names: Collection[str]) -> None:
        """Return once the events that the position has counted are over, as far as these tables go."""

    def delete(self, connection: Connection, ids: Collection[int], prefix: str = "") -> None:
        """Delete committed records, and wait for no transaction that has one of them locked."""
        execute_untracked(connection, f"DELETE FROM {prefix}{RECORDS} WHERE id IN ({id_list(ids)})")

    def claim(self, connection: Connection, insert: str, from_another: bool) -> None:
        """Run an INSERT of watches that replaces the existing ones, once no marked write relies on them."""
        assignments = ", ".join(f"{name} = excluded.{name}" for name in CLAIMED_COLUMNS)
        execute_untracked(connection, f"{insert} ON CONFLICT (name) DO UPDATE SET {assignments}")
