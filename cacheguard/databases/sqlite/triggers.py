"""SQLite's triggers: one call for each row.

A trigger that called a function of ours would fail in every other program. So it calls a built-in one,
`sqlite_source_id()`, which our own connections replace by one that returns the mark during a marked write.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import OperationalError

from cacheguard.databases.base.connections import Row, execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of, relation_name
from cacheguard.databases.base.triggers import (
    LOCK_TIMEOUT,
    MAX_RECORDS,
    Trigger,
    Triggers,
    foreign_scopes,
    records_keys,
    trigger_name,
)
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

_MERGE_TRIGGER = "merge_cacheguard_records"
_MERGE = f"""
CREATE TRIGGER IF NOT EXISTS {_MERGE_TRIGGER} AFTER INSERT ON {RECORDS} WHEN NEW.id % {MAX_RECORDS} = 0 BEGIN
  INSERT INTO {RECORDS} (root, layout, origin)
  SELECT DISTINCT root, '', 0 FROM {RECORDS} WHERE id <= NEW.id - {MAX_RECORDS};
  DELETE FROM {RECORDS} WHERE id <= NEW.id - {MAX_RECORDS};
END"""

_START_COUNTING = f"""
INSERT INTO sqlite_sequence SELECT '{RECORDS}', 0
WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = '{RECORDS}')"""

_UNIQUE_COLUMNS = """
SELECT i.name, c.name, c.coll FROM pragma_index_list(%s) i, pragma_index_xinfo(i.name) c
WHERE i."unique" AND c."key" ORDER BY i.name, c.seqno"""


class SQLiteTriggers(Triggers):
    rights = "write access to the file"
    position_sql = f"SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = '{RECORDS}'"

    def installed(self, connection: Connection) -> dict[Trigger, bool]:
        sql = "SELECT tbl_name, name FROM sqlite_master WHERE type = 'trigger' AND name GLOB 'cacheguard_*'"
        quote = connection.ops.quote_name
        return {
            Trigger(quote(table.lower()), name): True for table, name in execute_untracked(connection, sql)
        }

    def wanted(self, connection: Connection, table: Table) -> dict[Trigger, str]:
        literal, name, layout = self.vendor.literal, relation_name(table), layout_of(table)
        quoted = connection.ops.quote_name(name.lower())
        unmarked = (
            f"NOT EXISTS (SELECT 1 FROM {WATCHES} WHERE name = {literal(name)} AND accepts_marks "
            f"AND sqlite_source_id() = '{layout}:' || cache_id)"
        )
        replaced = f"FROM {quoted} AS other WHERE ({self._conflicts(connection, table)})"
        is_another = " OR ".join(
            f"other.{each} IS NOT OLD.{each}" for each in map(connection.ops.quote_name, table.key_columns)
        )
        parts = {
            "insert": ("AFTER INSERT", ["NEW"], ""),
            "update": ("AFTER UPDATE", ["OLD", "NEW"], ""),
            "delete": ("AFTER DELETE", ["OLD"], ""),
            "before_insert": ("BEFORE INSERT", ["other"], replaced),
            "before_update": ("BEFORE UPDATE", ["other"], f"{replaced} AND ({is_another})"),
        }
        return {
            Trigger(quoted, trigger_name(table, event)): f"""
                CREATE TRIGGER {trigger_name(table, event)} {when} ON {quoted} WHEN {unmarked} BEGIN
                INSERT INTO {RECORDS} (root, layout, payload, origin)
                SELECT {literal(table.root)}, '{layout}', {self._payload(connection, table, rows)}, 0
                {source};
                END"""
            for event, (when, rows, source) in parts.items()
        }

    def _payload(self, connection: Connection, table: Table, rows: list[str]) -> str:
        if not records_keys(table):
            return "NULL"
        quote, literal = connection.ops.quote_name, self.vendor.literal
        keys = [f"json_array({', '.join(f'{row}.{quote(c)}' for c in table.key_columns)})" for row in rows]
        scopes = (
            f"{literal(column)}, json_array({', '.join(f'{row}.{quote(column)}' for row in rows)})"
            for column in foreign_scopes(table)
        )
        # Any column can be given a BLOB, on which the JSON functions fail.
        columns = [*table.key_columns, *foreign_scopes(table)]
        types = ", ".join(f"typeof({row}.{quote(column)})" for row in rows for column in columns)
        return (
            f"CASE WHEN 'blob' NOT IN ({types}) THEN json_object('keys', json_array({', '.join(keys)}), "
            f"'scopes', json_object({', '.join(scopes)}), "
            f"'membership', {' <> '.join(keys) if len(keys) > 1 else 1}) END"
        )

    def _conflicts(self, connection: Connection, table: Table) -> str:
        """Return the condition for the rows that a REPLACE would delete."""
        quote = connection.ops.quote_name
        indexes: dict[str, list[tuple[str | None, str]]] = {"": [(c, "BINARY") for c in table.key_columns]}
        for index, column, collation in execute_untracked(
            connection, _UNIQUE_COLUMNS, [relation_name(table)]
        ):
            indexes.setdefault(index, []).append((column, collation))
        return " OR ".join(
            " AND ".join(
                f"other.{quote(c)} = NEW.{quote(c)} COLLATE {collation}" for c, collation in index if c
            )
            for index in indexes.values()
            if all(column for column, _ in index)  # an expression has no name
        )

    def prepare(self, connection: Connection) -> None:
        execute_untracked(connection, _MERGE)
        execute_untracked(connection, _START_COUNTING)

    def remove_shared(self, connection: Connection) -> None:
        execute_untracked(connection, f"DROP TRIGGER IF EXISTS {_MERGE_TRIGGER}")

    @contextmanager
    def changing(self, connection: Connection) -> Iterator[None]:
        ((before,),) = execute_untracked(connection, "PRAGMA busy_timeout")
        execute_untracked(connection, f"PRAGMA busy_timeout = {1000 * LOCK_TIMEOUT}")
        try:
            yield
        finally:
            execute_untracked(connection, f"PRAGMA busy_timeout = {before}")

    def connected(self, connection: Connection) -> None:
        answer = list(execute_untracked(connection, "SELECT sqlite_source_id()")[0])
        connection.cacheguard_source_id = answer  # type: ignore[attr-defined]
        connection.connection.create_function("sqlite_source_id", 0, lambda: answer[-1])

    @contextmanager
    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> Iterator[str]:
        # A cascade may come back to this table, under the same mark.
        if table.name not in catalogue.recorded or (
            table.name in catalogue.cascading and sql.startswith("DELETE")
        ):
            yield sql
            return
        # A marked write uses up a record's id, as any other does.
        execute_untracked(connection, f"UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = '{RECORDS}'")
        answer = connection.cacheguard_source_id  # type: ignore[attr-defined]
        answer.append(f"{layout_of(table)}:{cache}")
        try:
            yield sql
        finally:
            answer.pop()

    def take(self, connection: Connection, catalogue: Catalogue, cache: int) -> Sequence[Row]:
        """A record doesn't say whose it is. But there is one writer at a time, and it may take them all."""
        sql = f"SELECT {self.serves_sql(cache)}, root, layout, payload FROM {RECORDS} WHERE origin = 0"
        try:
            rows = execute_untracked(connection, sql)
            if rows and rows[0][0]:
                execute_untracked(connection, f"DELETE FROM {RECORDS} WHERE origin = 0")
        except OperationalError:  # our tables are missing, or this transaction is not the writer
            return ()
        return [row[1:] for row in rows]
