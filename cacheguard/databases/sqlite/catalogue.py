"""SQLite's files, catalogue and transactions."""

import os
import socket
from collections.abc import Collection

from msgspec import json

from cacheguard.databases.base.catalogue import (
    OUR_TRIGGER,
    Vendor,
    columns_by_table,
    complete_layouts,
    lowered,
)
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS, Catalogue, Relation, Relations, SessionState
from cacheguard.schema.tables import table_name
from cacheguard.schema.types import Connection

# REPLACE deletes rows without firing a trigger, so two more triggers look for them beforehand.
EVENTS = ("insert", "update", "delete", "before_insert", "before_update")

_FILE = "SELECT file FROM pragma_database_list WHERE name = 'main'"

_RELATIONS = """SELECT json_array(
(SELECT schema_version FROM pragma_schema_version), json_group_array(json_array(type, name, lower(tbl_name))))
FROM sqlite_master WHERE type <> 'index' AND lower(tbl_name) IN ({names})"""

_CATALOGUE = f"""SELECT json_array(
json((SELECT json_group_array(tbl_name) FROM sqlite_master
  WHERE type = 'trigger' AND name NOT GLOB 'cacheguard_*')),
json((SELECT json_group_array(name) FROM sqlite_master WHERE type = 'view')),
json((SELECT json_group_array(k."table") FROM sqlite_master m, pragma_foreign_key_list(m.name) k
  WHERE m.type = 'table' AND (k.on_delete GLOB '[CS]*' OR k.on_update GLOB '[CS]*'))),
json((SELECT json_group_array(json_array(m.name, c.name, c.hidden))
  FROM sqlite_master m, pragma_table_xinfo(m.name) c
  WHERE m.type = 'table' AND lower(m.name) IN ({{names}}))),
EXISTS (SELECT 1 FROM sqlite_master WHERE name = '{RECORDS}'))"""


def _inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ino, status.st_dev


class SQLite(Vendor):
    reports_transactions = supported = True

    def __init__(self) -> None:
        from sqlite3 import sqlite_version_info

        self.returns_changed_rows = sqlite_version_info >= (3, 35)

    def connected(self, connection: Connection) -> None:
        """Note which file is open. Its path may come to name another."""
        path = execute_untracked(connection, "PRAGMA database_list")[0][2]
        connection.cacheguard_inode = _inode(path)  # type: ignore[attr-defined]

    def session_sql(self, connection: Connection) -> str:
        return _FILE

    def session(self, connection: Connection, answer: str) -> SessionState:
        """A file is known by its inode, which is the same under each of its paths."""
        inode = getattr(connection, "cacheguard_inode", None)
        if not answer or inode is None:
            return SessionState("", "")
        problem = "" if _inode(answer) == inode else "its file was replaced while it was open"
        return SessionState(f"sqlite-{inode[0]}", f"{socket.gethostname()} {inode}", problem)

    def relations_sql(self, names: Collection[str]) -> str:
        return _RELATIONS.format(names=self.literals(lowered(names)))

    def relations(self, names: Collection[str], answer: str) -> Relations:
        version, entries = json.decode(answer)
        kinds: dict[str, str] = {}
        triggers: dict[str, list[str]] = {}
        for kind, name, table in entries:
            if kind == "trigger":
                triggers.setdefault(table, []).append(name)
            else:
                kinds[table] = kind

        def relation(table: str) -> Relation:
            own = triggers.get(table, [])
            problem = "a view" if kinds[table] == "view" else ""
            has_side_effects = not all(map(OUR_TRIGGER.fullmatch, own))
            return Relation(0, "", problem, complete_layouts(own, EVENTS), has_side_effects, str(version))

        return {name: [relation(name.lower())] if name.lower() in kinds else [] for name in names}

    def catalogue_sql(self, names: Collection[str]) -> str:
        return _CATALOGUE.format(names=self.literals(lowered(names)))

    def catalogue(self, answer: str) -> Catalogue:
        triggered, views, cascading, columns, may_record = json.decode(answer)
        return Catalogue(
            lowered([*triggered, *views]),
            lowered(views),
            lowered(cascading),
            columns=columns_by_table(row[:2] for row in columns),
            may_record=bool(may_record),
            generated=columns_by_table(row[:2] for row in columns if row[2]),
        )

    def oid_sql(self, quoted_table: str) -> str:
        """Every table's is 0, unless a temporary one of that name hides it."""
        name = self.literal(table_name(quoted_table))
        return f"(SELECT count(*) FROM sqlite_temp_master WHERE lower(name) = {name})"

    def in_transaction(self, connection: Connection, presumed: bool) -> bool:
        return bool(connection.connection.in_transaction)

    def begins_transaction(self, connection: Connection, verb: str) -> bool:
        """Even with autocommit off, Python's driver lets all other statements commit by themselves."""
        is_manual = connection.connection.isolation_level is not None
        return is_manual and verb in ("insert", "update", "delete", "replace")

    def commits_on_autocommit(self, connection: Connection) -> bool:
        return bool(connection.connection.in_transaction)

    def intend_to_write(self, connection: Connection, db_table: str) -> None:
        """The lock is the file's. Our own table may be missing, as in the middle of `migrate`."""
        table = "sqlite_sequence" if db_table == RECORDS else connection.ops.quote_name(db_table)
        execute_untracked(connection, f"DELETE FROM {table} WHERE 0")

    def holds_snapshot(self, connection: Connection) -> bool:
        """A half-read cursor, as in iterator(), pins one. SQLite then refuses to drop a collation."""
        connection.ensure_connection()
        try:
            connection.connection.create_collation("cacheguard_probe", max)
            connection.connection.create_collation("cacheguard_probe", None)
        except connection.Database.OperationalError:  # type: ignore[attr-defined]
            return True
        return False
