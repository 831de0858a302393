"""The sessions, catalogue and transactions of MySQL and MariaDB."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from django.db import Error
from msgspec import json

from cacheguard.databases.base.catalogue import (
    OUR_TRIGGER,
    Vendor,
    columns_by_table,
    complete_layouts,
    lowered,
)
from cacheguard.databases.base.connections import Row, execute_untracked, select_rewritten, succeeds
from cacheguard.databases.base.metadata import RECORDS, Catalogue, Relation, Relations, SessionState, digest
from cacheguard.schema.types import Connection

EVENTS = ("insert", "update", "delete")
# The session's records, and the tables of those for which there was no room. They outlive a transaction.
LISTED, LISTED_WHOLE = "@cacheguard_listed", "@cacheguard_listed_whole"

_ACTIONS = "('CASCADE', 'SET NULL', 'SET DEFAULT')"
CASCADES = f"""SELECT JSON_ARRAYAGG(JSON_ARRAY(
referenced_table_name, table_name, IF(delete_rule IN {_ACTIONS}, 1, 0), IF(update_rule IN {_ACTIONS}, 1, 0)))
FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE()
AND (delete_rule IN {_ACTIONS} OR update_rule IN {_ACTIONS})"""

# UUID_SHORT() holds the time at which the server started, above a counter of 24 bits.
_SESSION = f"""SELECT JSON_ARRAY(
COALESCE(DATABASE(), ''), CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir, UUID_SHORT() >> 24),
IF(@@read_only IN ('0', 'OFF') AND @@innodb_read_only = 0, '', 'it is read-only, like a replica'),
CONCAT_WS(' ', CURRENT_USER(), CURRENT_ROLE()),
CONCAT_WS(' ', @@time_zone, @@collation_connection, @@character_set_results),
@@{{isolation}}, IF({LISTED} IS NOT NULL AND {{in_transaction}}, 1, 0))"""

_TRIGGERS = """SELECT JSON_ARRAYAGG(JSON_ARRAY(event_object_table, trigger_name, UNIX_TIMESTAMP(created)))
FROM information_schema.triggers WHERE event_object_schema = DATABASE()"""

# MariaDB parses each trigger that it lists, so other tables' are listed only where a cascade needs them.
_RELATIONS = f"""SELECT JSON_ARRAY(
(SELECT JSON_ARRAYAGG(JSON_ARRAY(table_name, table_type, engine, UNIX_TIMESTAMP(create_time)))
  FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name IN ({{names}})),
IF(({CASCADES} AND table_name IN ({{names}})) IS NULL,
  ({_TRIGGERS} AND event_object_table IN ({{names}})), ({_TRIGGERS})),
({CASCADES}))"""

_DDL_COUNT = """SELECT SUM(variable_value) FROM information_schema.global_status
WHERE variable_name IN ('COM_ALTER_TABLE', 'COM_CREATE_TABLE', 'COM_DROP_TABLE', 'COM_RENAME_TABLE',
'COM_CREATE_TRIGGER', 'COM_DROP_TRIGGER', 'COM_CREATE_DB', 'COM_DROP_DB', 'COM_CREATE_VIEW')"""

_CATALOGUE = f"""SELECT JSON_ARRAY(
(SELECT JSON_ARRAYAGG(event_object_table) FROM information_schema.triggers
  WHERE event_object_schema = DATABASE() AND LEFT(trigger_name, 11) <> 'cacheguard_'),
(SELECT JSON_ARRAYAGG(routine_name) FROM information_schema.routines WHERE routine_schema = DATABASE()),
(SELECT JSON_ARRAYAGG(table_name) FROM information_schema.views WHERE table_schema = DATABASE()),
({CASCADES}),
(SELECT JSON_ARRAYAGG(JSON_ARRAY(table_name, column_name, LOWER(extra))) FROM information_schema.columns
  WHERE table_schema = DATABASE() AND table_name IN ({{names}}) AND LOCATE('select', privileges)),
(SELECT JSON_ARRAYAGG(column_name) FROM information_schema.columns
  WHERE table_schema = DATABASE() AND table_name = '{RECORDS}' AND LOCATE('insert', privileges)))"""


class Cascade(NamedTuple):
    """A foreign key by which InnoDB itself changes the child's rows. It fires no trigger as it does."""

    parent: str
    child: str
    on_delete: int
    on_update: int


def cascade_events(table: str, cascades: Iterable[Cascade]) -> dict[str, tuple[str, str]]:
    """Return each table and verb that may cascade into this table, by the event in its trigger's name."""
    events, reached, todo = {}, {table}, [table]
    while todo:
        child = todo.pop()
        for each in (each for each in cascades if each.child == child):
            for verb in ["delete"] * each.on_delete + ["update"] * each.on_update:
                events[f"{verb}_{digest(each.parent)}"] = each.parent, verb
            if each.parent not in reached:
                reached.add(each.parent)
                todo.append(each.parent)
    return events


class MySQL(Vendor):
    commits_implicitly = has_sessions = supported = True
    # BEGIN would undo LOCK TABLES.
    begin, commit = "SET autocommit = 0", "SET autocommit = 1"
    rollback = ("ROLLBACK", commit)
    audit_options = {"connect_timeout": 2, "read_timeout": 10}
    # MariaDB counts a statement as it begins.
    version_lead = 10.0
    json_array, json_aggregate = "JSON_ARRAY", "JSON_ARRAYAGG"
    text_type = "CHAR"

    def literal(self, text: str) -> str:
        return super().literal(text.replace("\\", "\\\\"))

    def as_text(self, select: str) -> str:
        return f"CONCAT(({select}), '')"

    def unabridged(self, connection: Connection, select: str) -> str:
        """MariaDB silently cuts JSON_ARRAYAGG short at group_concat_max_len."""
        connection.ensure_connection()
        return (
            f"SET STATEMENT group_concat_max_len = {2**30} FOR {select}" if is_mariadb(connection) else select
        )

    def is_missing(self, error: Error) -> bool:
        return error.args[0] in (1054, 1146)

    def database_name(self, configured: str, state: SessionState) -> str:
        """A USE may have come first, in this process and not in another."""
        return configured or state.database

    def session_sql(self, connection: Connection) -> str:
        connection.ensure_connection()
        if is_mariadb(connection):
            return _SESSION.format(isolation="tx_isolation", in_transaction="@@in_transaction")
        return _SESSION.format(isolation="transaction_isolation", in_transaction="TRUE")

    def session(self, connection: Connection, answer: str) -> SessionState:
        database, server, problem, role, settings, isolation, may_have_records = json.decode(answer)
        isolation = isolation.lower().replace("-", " ")
        return SessionState(
            database, server, problem, role, settings, "", isolation, isolation, bool(may_have_records)
        )

    def relations_sql(self, names: Collection[str]) -> str:
        return _RELATIONS.format(names=self.literals(names))

    def relations(self, names: Collection[str], answer: str) -> Relations:
        tables, triggers, rows = (_unnested(part) for part in json.decode(answer))
        cascades = [Cascade(*row) for row in rows]
        found: dict[str, list[Relation]] = {name: [] for name in names}
        spelled = {name.lower(): name for name in names}
        on_table: dict[str, list[tuple[str, object]]] = {}
        for table, trigger, created in triggers:
            on_table.setdefault(table, []).append((trigger, created))
        for table, kind, engine, created in tables:
            events, own = cascade_events(table, cascades), on_table.get(table, [])
            parents = {parent for parent, _ in events.values()} - {table}
            related = sorted(own + [each for parent in parents for each in on_table.get(parent, [])])
            problem = "a view" if kind == "VIEW" else "" if engine == "InnoDB" else "not an InnoDB table"
            found[table if table in found else spelled[table.lower()]].append(
                Relation(
                    0,
                    "",
                    problem,
                    complete_layouts((name for name, _ in related), [*EVENTS, *events]),
                    not all(OUR_TRIGGER.fullmatch(name) for name, _ in own),
                    digest(created, related),
                )
            )
        return found

    def version_sql(self, connection: Connection, names: Collection[str]) -> str:
        return _DDL_COUNT if is_mariadb(connection) else "SELECT NULL"

    def catalogue_sql(self, names: Collection[str]) -> str:
        return _CATALOGUE.format(names=self.literals(names))

    def catalogue(self, answer: str) -> Catalogue:
        triggered, routines, views, cascades, columns, writable = (
            _unnested(part) for part in json.decode(answer)
        )
        self_updating = [table for table, _, extra in columns if "on update" in extra]
        return Catalogue(
            lowered([*triggered, *routines, *views, *self_updating]),
            lowered(views),
            lowered(Cascade(*row).parent for row in cascades),
            columns=columns_by_table(row[:2] for row in columns),
            may_record=bool(writable),
            generated=columns_by_table(row[:2] for row in columns if " generated" in row[2]),
        )

    def select_with(
        self, connection: Connection, sql: str, params: Sequence[object], check: str
    ) -> tuple[list[Row], str] | None:
        """Only MariaDB can send two SELECTs as one statement. On MySQL the check is a second query."""
        if not is_mariadb(connection):
            return super().select_with(connection, sql, params, check)
        check = self.unabridged(connection, check).replace("%", "%%")
        found = select_rewritten(
            connection, sql, params, lambda after, _: (f"BEGIN NOT ATOMIC {sql}; {check}; END{after}", 2)
        )
        return (found[0], found[1][0][0]) if found else None

    def in_transaction(self, connection: Connection, presumed: bool) -> bool:
        return presumed or not connection.connection.get_autocommit()

    def confirm_transaction(self, connection: Connection) -> bool:
        """A deadlock may have ended it. Outside a transaction, a savepoint is gone at once."""
        execute_untracked(connection, "SAVEPOINT cacheguard")
        return succeeds(connection, "RELEASE SAVEPOINT cacheguard")

    def commits_on_autocommit(self, connection: Connection) -> bool:
        return not connection.connection.get_autocommit()

    def is_answering(self, connection: Connection) -> bool:
        return succeeds(connection, "DO 1")


def is_mariadb(connection: Connection) -> bool:
    """Django's own attribute costs each thread a query."""
    return "mariadb" in connection.connection.get_server_info().lower()


def _unnested(part: str | list[Any] | None) -> list[Any]:
    """Versions differ in whether a subquery's JSON array is nested as an array, or as a string."""
    return json.decode(part) if isinstance(part, str) else part or []
