"""The questions that each database vendor answers in its own way.

A method whose name ends in `_sql` returns a SELECT of one JSON value, without parameters. Several of them can
therefore share one statement, or travel with a fill.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from django.db import Error
from msgspec import DecodeError

from cacheguard.databases.base.connections import Row, execute_untracked
from cacheguard.databases.base.metadata import Catalogue, Relations, SessionState
from cacheguard.schema.types import Connection

# What a catalogue that is refused, or that answers in an unknown form, gives rise to.
UNREADABLE = (Error, DecodeError, LookupError, TypeError, ValueError)
# Our triggers are named "cacheguard_<layout>_<event>".
OUR_TRIGGER = re.compile(r"cacheguard_([0-9a-f]{12})_(\w+)")


def complete_layouts(triggers: Iterable[str], events: Collection[str]) -> frozenset[str]:
    """Return the layouts that have a trigger for each of the events."""
    found: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(OUR_TRIGGER.fullmatch, triggers)):
        found[match[1]].add(match[2])
    return frozenset(layout for layout, present in found.items() if present.issuperset(events))


def lowered(names: Iterable[str] | None) -> frozenset[str]:
    return frozenset(name.lower() for name in names or ())


def columns_by_table(pairs: Iterable[Sequence[str]] | None) -> Mapping[str, frozenset[str]]:
    columns: dict[str, set[str]] = defaultdict(set)
    for table, column in pairs or ():
        columns[table.lower()].add(column)
    return {table: frozenset(names) for table, names in columns.items()}


class Vendor:
    """A database that we know too little of to cache."""

    # Whether UPDATE and DELETE can say which rows they changed.
    returns_changed_rows = False
    # Whether statements such as DDL commit the open transaction.
    commits_implicitly = False
    # Whether a transaction can only be rolled back once a statement has failed.
    errors_end_transactions = False
    # Whether the driver knows if a transaction is open.
    reports_transactions = False
    # Whether a statement can change a session's role, schema or time zone.
    has_sessions = False
    supported = False
    # For how many seconds DDL may still take effect after `version_sql` has shown it.
    version_lead = 0.0
    # For the transaction that a write under autocommit is given.
    begin, commit = "BEGIN", "COMMIT"
    rollback: Sequence[str] = ("ROLLBACK",)
    # The driver's options for the audit's connection.
    audit_options: Mapping[str, object] = {}
    # SQL functions that build a JSON array from their arguments, and from a column.
    json_array, json_aggregate = "json_array", "json_group_array"
    text_type = "text"

    # The session and the catalogue

    def literal(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def literals(self, texts: Iterable[str]) -> str:
        """Return the inside of an IN list."""
        return ", ".join(map(self.literal, sorted(texts))) or "NULL"

    def as_text(self, select: str) -> str:
        """Return an expression for a SELECT's JSON value, which another JSON value will hold as a string."""
        return f"(({select}) || '')"

    def unabridged(self, connection: Connection, select: str) -> str:
        """Return the SELECT in a form whose JSON values no setting of the server cuts short."""
        return select

    def ask(self, connection: Connection, *selects: str) -> Row:
        """Run SELECTs of one value each, as one statement."""
        sql = "SELECT " + ", ".join(f"({select})" for select in selects)
        return self.select_safely(connection, self.unabridged(connection, sql))[0]

    def select_safely(self, connection: Connection, sql: str) -> list[Row]:
        """Run one statement of ours. If it fails, the caller's transaction can go on."""
        return execute_untracked(connection, sql)

    def is_missing(self, error: Error) -> bool:
        """Whether the error says that a table or a column does not exist."""
        return str(error).startswith("no such")

    def is_forbidden(self, error: Error) -> bool:
        """Whether the error may say that this role is not allowed to read the catalogue."""
        return False

    def connected(self, connection: Connection) -> None:
        """Prepare a connection that has just been opened."""

    def database_name(self, configured: str, state: SessionState) -> str:
        """Return the name under which every process keeps the database's slots."""
        return state.database

    def session_sql(self, connection: Connection) -> str:
        raise NotImplementedError

    def session_text(self, connection: Connection) -> str:
        """Return `session_sql` as an expression, for a fill's check."""
        return self.as_text(self.session_sql(connection))

    def session(self, connection: Connection, answer: str) -> SessionState:
        raise NotImplementedError

    def ask_session(self, connection: Connection) -> SessionState:
        if not self.supported:
            engine = connection.settings_dict["ENGINE"]
            return SessionState(connection.alias, "", f"the backend {engine} is not supported")
        return self.session(connection, execute_untracked(connection, self.session_sql(connection))[0][0])

    def lineage(self, connection: Connection) -> object:
        """Return what a server has in common with its replicas, as far as any role may ask."""
        return None

    def relations_sql(self, names: Collection[str]) -> str:
        raise NotImplementedError

    def tenants_relations_sql(self, names: Collection[str], schemas: Collection[str]) -> str:
        """As `relations_sql`, but it may leave out the relations of other schemas."""
        return self.relations_sql(names)

    def relations(self, names: Collection[str], answer: str) -> Relations:
        """Return the relations that have each of the names, in any schema."""
        raise NotImplementedError

    def ask_relations(self, connection: Connection, names: Collection[str]) -> Relations:
        return self.relations(names, self.ask(connection, self.relations_sql(names))[0])

    def ask_tenants(
        self, connection: Connection, names: Collection[str], schemas: Collection[str]
    ) -> list[Row]:
        """Return the name and the schema of those tables that are in one of the schemas, as a tenant's."""
        return []

    def ask_own_schema(self, connection: Connection, name: str, is_new: bool) -> str:
        """Return the tenant's schema that DDL on a table of this name is sure to be confined to, or ""."""
        return ""

    def version_sql(self, connection: Connection, names: Collection[str]) -> str:
        """Return a SELECT of what changes whenever the catalogue does, or of NULL if it is cheap anyway."""
        return "SELECT NULL"

    def catalogue_sql(self, names: Collection[str]) -> str:
        raise NotImplementedError

    def catalogue(self, answer: str) -> Catalogue:
        raise NotImplementedError

    def pool_sql(self, connection: Connection) -> str:
        """Return a SELECT of how many other server connections a pooler has, and how many are idle."""
        return "SELECT NULL"

    def oid_sql(self, quoted_table: str) -> str:
        """Return an expression for the `Relation.oid` that the name means in this session."""
        return "0"

    def select_with(
        self, connection: Connection, sql: str, params: Sequence[object], check: str
    ) -> tuple[list[Row], str] | None:
        """Return the rows of `sql` and the one value of `check`, from the same server and session.

        Return None if an execute wrapper has rewritten the statement, so that the two can't be joined.
        """
        with connection.cursor() as cursor:
            cursor.execute(sql, params)  # type: ignore[arg-type]
            rows = list(cursor.fetchall())
        return rows, execute_untracked(connection, check)[0][0]

    # Transactions

    def driver_isolation(self, connection: Connection) -> str:
        """Return the level that the driver asks for when it begins a transaction, if it asks for one."""
        return ""

    def in_transaction(self, connection: Connection, presumed: bool) -> bool:
        """`presumed` is what the statements seen so far suggest."""
        return presumed

    def confirm_transaction(self, connection: Connection) -> bool:
        """Whether a transaction that was begun in SQL is still open, at the price of asking."""
        return self.in_transaction(connection, True)

    def begins_transaction(self, connection: Connection, verb: str) -> bool:
        """Whether the driver would begin one for this statement."""
        return False

    def commits_on_autocommit(self, connection: Connection) -> bool:
        """Whether turning autocommit on would now commit something."""
        return False

    def intend_to_write(self, connection: Connection, db_table: str) -> None:
        """Take the lock that a write begins with, so that a SELECT of ours before it can't deadlock."""

    def is_answering(self, connection: Connection) -> bool:
        """Whether the server still answers. It begins no transaction, and does not reconnect."""
        return True

    def has_failed(self, connection: Connection) -> bool:
        """Whether the open transaction can only be rolled back."""
        return False

    def holds_snapshot(self, connection: Connection) -> bool:
        """Whether a SELECT would miss recent commits although no transaction is open."""
        return False
