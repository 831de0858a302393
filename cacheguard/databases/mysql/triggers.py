"""The triggers of MySQL and MariaDB: one call for each row.

A trigger can't see its statement's text. So the mark is the value of a harmless setting, `max_seeks_for_key`,
which is changed for that one statement.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from django.db import ProgrammingError
from msgspec import json

from cacheguard.databases.base.connections import Row, execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of, relation_name
from cacheguard.databases.base.triggers import (
    CLAIMED_COLUMNS,
    LOCK_TIMEOUT,
    MAX_KEYS,
    MAX_RECORDS,
    Trigger,
    Triggers,
    foreign_scopes,
    id_list,
    records_keys,
    trigger_name,
)
from cacheguard.databases.mysql.catalogue import (
    CASCADES,
    EVENTS,
    HAS_RECORDS,
    Cascade,
    cascade_events,
    is_mariadb,
)
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection

# A mark is from this number to twice as much, which is no limit in practice and is below the default.
_MARKS = 2**30
# A hint has to follow the verb, before which an execute wrapper may have put comments.
_VERB = re.compile(r"^(?:\s|/\*.*?\*/|(?:--|#)[^\n]*\n)*+\w+", re.DOTALL)
_VERSIONS = {"insert": ["NEW"], "update": ["OLD", "NEW"], "delete": ["OLD"]}

# The share lock makes a cache that takes the database over wait for this write.
_PASS_IF_MARKED = f"""
  IF @@max_seeks_for_key BETWEEN {_MARKS} AND {2 * _MARKS} THEN
    SELECT accepts_marks AND @@max_seeks_for_key = {_MARKS} + (cache_id + {{layout}}) MOD {_MARKS} INTO pass
    FROM {WATCHES} WHERE name = {{name}} {{share}} SKIP LOCKED;
  END IF;"""

# NOW(6) is when the statement began, so it tells one statement's rows from the next one's.
# Error 1146 is a missing table. A renamed or dropped column leaves the payload NULL.
# MariaDB ignores SKIP LOCKED on a table that the same trigger writes, unless it has an alias.
_BODY = f"""
CREATE TRIGGER {{name}} AFTER {{verb}} ON {{table}} FOR EACH ROW
record: BEGIN
  DECLARE pass, done BOOL DEFAULT FALSE;
  DECLARE latest, old_id BIGINT;
  DECLARE change_, old_root, roots TEXT CHARACTER SET utf8mb4;
  DECLARE older CURSOR FOR SELECT id, root FROM {RECORDS} AS unlocked FORCE INDEX (PRIMARY)
    WHERE id <= latest - {MAX_RECORDS} FOR UPDATE SKIP LOCKED;
  DECLARE CONTINUE HANDLER FOR NOT FOUND SET done = TRUE;
  DECLARE EXIT HANDLER FOR 1146 BEGIN END;
  {{condition}}
  IF pass THEN LEAVE record; END IF;
  SET @cacheguard_rows = IF(@cacheguard_statement = CONCAT(NOW(6), '{{layout}}'), @cacheguard_rows + 1, 1),
    @cacheguard_statement = CONCAT(NOW(6), '{{layout}}'), {HAS_RECORDS} = TRUE;
  IF @cacheguard_rows > {MAX_KEYS + 1} THEN LEAVE record; END IF;
  IF @cacheguard_rows <= {MAX_KEYS} THEN
    BEGIN DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN END; SET change_ = {{payload}}; END;
  END IF;
  INSERT INTO {RECORDS} (root, layout, payload, origin)
  VALUES ({{root}}, '{{layout}}', change_, CONNECTION_ID());
  SET latest = LAST_INSERT_ID(), done = FALSE, roots = '';
  IF (latest DIV @@auto_increment_increment) MOD {MAX_RECORDS} <> 0 THEN LEAVE record; END IF;
  OPEN older;
  LOOP
    FETCH older INTO old_id, old_root;
    IF done THEN LEAVE record; END IF;
    DELETE FROM {RECORDS} WHERE id = old_id;
    IF NOT FIND_IN_SET(HEX(old_root), BINARY roots) THEN
      INSERT INTO {RECORDS} (root, layout, origin) VALUES (old_root, '', CONNECTION_ID());
      SET roots = CONCAT(roots, ',', HEX(old_root));
    END IF;
  END LOOP;
END"""


class MySQLTriggers(Triggers):
    rights = (
        "a user with the TRIGGER privilege, which the site's own user needs too. While the binary log is on, "
        "the server also wants log_bin_trust_function_creators = 1"
    )
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def installed(self, connection: Connection) -> dict[Trigger, bool]:
        sql = """
            SELECT event_object_table, trigger_name FROM information_schema.triggers
            WHERE event_object_schema = DATABASE() AND LEFT(trigger_name, 11) = 'cacheguard_'
        """
        quote = connection.ops.quote_name
        return {Trigger(quote(table), name): True for table, name in execute_untracked(connection, sql)}

    def wanted(self, connection: Connection, table: Table) -> dict[Trigger, str]:
        name, layout, quote = relation_name(table), layout_of(table), connection.ops.quote_name
        share = "LOCK IN SHARE MODE" if is_mariadb(connection) else "FOR SHARE"
        if_marked = _PASS_IF_MARKED.format(
            layout=int(layout, 16), name=self.vendor.literal(name), share=share
        )
        parts = {event: (name, event, if_marked, self._payload(connection, table, event)) for event in EVENTS}
        cascades = json.decode(self.vendor.ask(connection, CASCADES)[0] or "[]", type=list[Cascade])
        for event, (parent, verb) in cascade_events(name, cascades).items():
            parts[event] = parent, verb, self._pass_if_same(connection, parent) * (verb == "update"), "NULL"
        return {
            Trigger(quote(on), trigger_name(table, event)): _BODY.format(
                name=trigger_name(table, event),
                verb=verb,
                table=quote(on),
                condition=condition,
                payload=payload,
                root=self.vendor.literal(table.root),
                layout=layout,
            )
            for event, (on, verb, condition, payload) in parts.items()
        }

    def _payload(self, connection: Connection, table: Table, event: str) -> str:
        if not records_keys(table):
            return "NULL"
        quote, versions = connection.ops.quote_name, _VERSIONS[event]
        keys = [
            f"JSON_ARRAY({', '.join(f'{row}.{quote(c)}' for c in table.key_columns)})" for row in versions
        ]
        scopes = (
            f"{self.vendor.literal(c)}, JSON_ARRAY({', '.join(f'{row}.{quote(c)}' for row in versions)})"
            for c in foreign_scopes(table)
        )
        moved = " <> ".join(f"CAST({key} AS BINARY)" for key in keys) if event == "update" else "TRUE"
        return (
            f"JSON_OBJECT('keys', JSON_ARRAY({', '.join(keys)}), 'scopes', JSON_OBJECT({', '.join(scopes)}), "
            f"'membership', {moved})"
        )

    def _pass_if_same(self, connection: Connection, parent: str) -> str:
        """An UPDATE cascades only if it changes a column that a foreign key refers to."""
        sql = """
            SELECT DISTINCT referenced_column_name FROM information_schema.key_column_usage
            WHERE table_schema = DATABASE() AND referenced_table_name = %s
        """
        columns = (connection.ops.quote_name(row[0]) for row in execute_untracked(connection, sql, [parent]))
        same = " AND ".join(f"CAST(OLD.{each} AS BINARY) <=> CAST(NEW.{each} AS BINARY)" for each in columns)
        return f"BEGIN DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN END; SET pass = {same}; END;"

    @contextmanager
    def changing(self, connection: Connection) -> Iterator[None]:
        with _setting(connection, "lock_wait_timeout", LOCK_TIMEOUT):
            yield

    @contextmanager
    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> Iterator[str]:
        setting = f"max_seeks_for_key={_MARKS + (cache + int(layout_of(table), 16)) % _MARKS}"
        if is_mariadb(connection):
            yield f"SET STATEMENT {setting} FOR {sql}"
        else:
            yield _VERB.sub(rf"\g<0> /*+ SET_VAR({setting}) */", sql, count=1)

    def take(self, connection: Connection, catalogue: Catalogue, cache: int) -> Sequence[Row]:
        sql = f"""
            SELECT id, {self.serves_sql(cache)}, root, layout, payload FROM {RECORDS}
            WHERE {HAS_RECORDS} AND origin = CONNECTION_ID()
        """
        try:
            rows = execute_untracked(connection, sql)
        except ProgrammingError:  # our tables are missing, which leaves the transaction as it was
            return ()
        if rows and rows[0][1]:
            self._delete(connection, [row[0] for row in rows])
        return [row[2:] for row in rows]

    def has_records(self, connection: Connection) -> bool:
        """The variable outlives its transaction."""
        exists = f"EXISTS (SELECT 1 FROM {RECORDS} WHERE origin = CONNECTION_ID())"
        return bool(execute_untracked(connection, f"SELECT {HAS_RECORDS} := {exists}")[0][0])

    def delete(self, connection: Connection, ids: Collection[int], prefix: str = "") -> None:
        sql = f"SELECT id FROM {RECORDS} FORCE INDEX (PRIMARY) WHERE id IN ({id_list(ids)}){self.skip_locked}"
        if free := [row[0] for row in execute_untracked(connection, sql)]:
            self._delete(connection, free)

    def _delete(self, connection: Connection, ids: Collection[int]) -> None:
        """A scan would wait for every record that another transaction has yet to commit."""
        sql = f"DELETE {RECORDS} FROM {RECORDS} FORCE INDEX (PRIMARY) WHERE id IN ({id_list(ids)})"
        execute_untracked(connection, sql)

    def claim(self, connection: Connection, insert: str, from_another: bool) -> None:
        assignments = ", ".join(f"{name} = VALUES({name})" for name in CLAIMED_COLUMNS)
        with _setting(connection, "innodb_lock_wait_timeout", LOCK_TIMEOUT):
            execute_untracked(connection, f"{insert} ON DUPLICATE KEY UPDATE {assignments}")


@contextmanager
def _setting(connection: Connection, name: str, value: int) -> Iterator[None]:
    execute_untracked(connection, f"SET @cacheguard_before = @@{name}, SESSION {name} = {value}")
    try:
        yield
    finally:
        execute_untracked(connection, f"SET SESSION {name} = @cacheguard_before")
