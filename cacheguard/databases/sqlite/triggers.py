"""SQLite's triggers: one call for each row.

A trigger that called a function of ours would fail in every other program. So it calls a built-in one,
`sqlite_source_id()`, which our own connections replace by one that returns the mark during a marked write.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from django.db import OperationalError, transaction

from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of, relation_name
from cacheguard.databases.base.triggers import (
    MAX_RECORDS,
    VERSIONS,
    Definition,
    OwnRecord,
    Trigger,
    Triggers,
    foreign_scopes,
    trigger_name,
)
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

# With one writer at a time, merging old records can't get in another's way.
_MERGE_TRIGGER = "merge_cacheguard_records"
_MERGE = f"""CREATE TRIGGER IF NOT EXISTS {_MERGE_TRIGGER} AFTER INSERT ON {RECORDS}
WHEN NEW.id % {MAX_RECORDS} = 0 BEGIN
  INSERT INTO {RECORDS} (root, layout, origin)
  SELECT DISTINCT root, '', 0 FROM {RECORDS} WHERE id <= NEW.id - {MAX_RECORDS};
  DELETE FROM {RECORDS} WHERE id <= NEW.id - {MAX_RECORDS};
END"""
_HAS_MERGE = f"SELECT count(*) FROM sqlite_master WHERE name = '{_MERGE_TRIGGER}'"

_START_COUNTING = f"""INSERT INTO sqlite_sequence SELECT '{RECORDS}', 0
WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = '{RECORDS}')"""

_UNIQUE_COLUMNS = """
SELECT i.name, c.name, c.coll,
  CASE WHEN i.partial THEN (SELECT sql FROM sqlite_master WHERE name = i.name) END
FROM pragma_index_list(%s) i, pragma_index_xinfo(i.name) c
WHERE i."unique" AND c."key" ORDER BY i.name, c.seqno"""
# What follows the first WHERE of a CREATE INDEX that is not part of a name, a string or a comment.
_PREDICATE = re.compile(
    r"""(?>"[^"]*"|'[^']*'|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/|[\w$]+|.)*?WHERE\b(.*)""",
    re.DOTALL | re.IGNORECASE,
)


class SQLiteTriggers(Triggers):
    rights = "write access to the file"
    has_one_lock = True
    # Nobody queues behind a connection that waits for the file.
    lock_timeout = 5

    def installed(self, connection: Connection) -> dict[Trigger, str]:
        sql = "SELECT tbl_name, name, sql FROM sqlite_master WHERE type = 'trigger'"
        rows, quote = execute_untracked(connection, sql), connection.ops.quote_name
        return {
            Trigger(quote(table.lower()), name): text
            for table, name, text in rows
            if name.startswith("cacheguard_")
        }

    def wanted(self, connection: Connection, tables: Collection[Table]) -> Iterator[Definition]:
        literal, quote = self.vendor.literal, connection.ops.quote_name
        for table in tables:
            name, layout = relation_name(table), layout_of(table)
            quoted = quote(name.lower())
            unmarked = (
                f"sqlite_source_id() NOT GLOB '{layout}:*' OR NOT EXISTS (SELECT 1 FROM {WATCHES} "
                f"WHERE name = {literal(name)} AND accepts_marks "
                f"AND sqlite_source_id() = '{layout}:' || cache_id)"
            )
            replaced = [f" FROM {quoted} WHERE {each}" for each in self._conflicts(connection, table, quoted)]
            is_another = " OR ".join(
                f"{quoted}.{each} IS NOT OLD.{each}" for each in map(quote, table.key_columns)
            )
            parts = {verb: (f"AFTER {verb.upper()}", rows, [""]) for verb, rows in VERSIONS.items()} | {
                "before_insert": ("BEFORE INSERT", [quoted], replaced),
                "before_update": (
                    "BEFORE UPDATE",
                    [quoted],
                    [f"{each} AND ({is_another})" for each in replaced],
                ),
            }
            for event, (when, rows, sources) in parts.items():
                trigger = Trigger(quoted, trigger_name(table, event))
                payload = self._unless_blob(connection, table, rows)
                inserts = "".join(
                    f"  INSERT INTO {RECORDS} (root, layout, payload, origin)\n"
                    f"  SELECT {literal(table.root)}, '{layout}', {payload}, 0{source};\n"
                    for source in sources
                )
                sql = f"CREATE TRIGGER {trigger.name} {when} ON {quoted}\nWHEN {unmarked} BEGIN\n{inserts}END"
                yield Definition(table, trigger, [self.drop_sql(trigger), sql], sql)

    def _unless_blob(self, connection: Connection, table: Table, rows: Sequence[str]) -> str:
        """Return the payload. Any column can be given a BLOB, on which the JSON functions fail."""
        quote, columns = connection.ops.quote_name, [*table.key_columns, *foreign_scopes(table)]
        types = ", ".join(f"typeof({row}.{quote(column)})" for row in rows for column in columns)
        return f"CASE WHEN 'blob' NOT IN ({types}) THEN {self._payload(table, rows, quote)} END"

    def _joined(self, expressions: Sequence[str]) -> str:
        return " || ".join(expressions)

    def _conflicts(self, connection: Connection, table: Table, quoted: str) -> list[str]:
        """Return for each unique index a condition that finds, through it, what a REPLACE would delete."""
        quote = connection.ops.quote_name
        indexes: dict[str, list[str]] = {
            "": [f"{quoted}.{c} = NEW.{c}" for c in map(quote, table.key_columns)]
        }
        rows = execute_untracked(connection, _UNIQUE_COLUMNS, [relation_name(table)])
        on_expressions = {index for index, column, *_ in rows if column is None}
        for index, column, collation, partial in (row for row in rows if row[0] not in on_expressions):
            predicate = _PREDICATE.match(partial or "")
            terms = indexes.setdefault(index, [f"({predicate[1]}\n)"] if predicate else [])
            terms.append(f"{quoted}.{quote(column)} = NEW.{quote(column)} COLLATE {collation}")
        return [" AND ".join(terms) for terms in indexes.values()]

    def preparation(self, connection: Connection, tables: Collection[Table], everything: bool) -> list[str]:
        return (
            [_MERGE, _START_COUNTING] if everything or not self.vendor.ask(connection, _HAS_MERGE)[0] else []
        )

    def cleanup(
        self, connection: Connection, tables: Collection[Table], gone: Collection[Trigger]
    ) -> list[str]:
        is_needed = tables or self.installed(connection).keys() - gone
        return (
            []
            if is_needed or not self.vendor.ask(connection, _HAS_MERGE)[0]
            else [f"DROP TRIGGER {_MERGE_TRIGGER}"]
        )

    @contextmanager
    def changing(self, connection: Connection, table: str, timeout: float) -> Iterator[None]:
        """The write lock comes first, since a transaction that has read can't wait for it."""
        ((before,),) = execute_untracked(connection, "PRAGMA busy_timeout")
        execute_untracked(connection, f"PRAGMA busy_timeout = {round(1000 * timeout)}")
        try:
            with transaction.atomic(connection.alias):
                self.vendor.intend_to_write(connection, RECORDS)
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

    def own_records(self, connection: Connection) -> list[OwnRecord]:
        """A record doesn't say whose it is. But there is one writer at a time, and it may take them all."""
        try:
            rows = execute_untracked(
                connection, f"SELECT id, root, layout, payload FROM {RECORDS} WHERE origin = 0"
            )
        except OperationalError:  # our tables are missing
            return []
        return [OwnRecord(*row) for row in rows]

    def position_sql(self, connection: Connection) -> str:
        """Every write raises this number. Copying a file back can leave the catalogue as it was."""
        return f"SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = '{RECORDS}'"

    def follows(self, position: str, earlier: Collection[str]) -> bool:
        return all(int(each) <= int(position) for each in earlier)
