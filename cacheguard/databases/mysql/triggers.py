"""The triggers of MySQL and MariaDB: one call for each row.

A trigger can't see its statement's text. So the mark is the value of a harmless setting, `max_seeks_for_key`,
which is changed for that one statement.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from django.db import Error
from msgspec import json

from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, Catalogue, layout_of, relation_name
from cacheguard.databases.base.triggers import (
    CLAIMED_COLUMNS,
    MAX_KEYS,
    MAX_LISTED,
    PRIVILEGES,
    VERSIONS,
    Definition,
    OwnRecord,
    Trigger,
    Triggers,
    parse_list,
    trigger_name,
)
from cacheguard.databases.mysql.catalogue import (
    CASCADES,
    LISTED,
    LISTED_WHOLE,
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
# Random, so that it can't meet an id from a dump. AUTO_INCREMENT would lock the table for the whole
# statement, and a negative id leaves it alone.
_NEW_ID = "-CAST(CONV(LEFT(SHA2(UUID(), 256), 15), 16, 10) AS SIGNED)"
_NO_SUCH_ACCOUNT, _REFUSED, _NO_SUCH_TABLE = 1141, 1142, 1146

# The share lock makes a cache that takes the database over wait for this write.
_PASS_IF_MARKED = f"""IF @@max_seeks_for_key BETWEEN {_MARKS} AND {2 * _MARKS}{{condition}} THEN BEGIN
    DECLARE pass BOOL;
    DECLARE CONTINUE HANDLER FOR NOT FOUND BEGIN END;
    SELECT accepts_marks AND @@max_seeks_for_key = {_MARKS} + (cache_id + {{layout}}) MOD {_MARKS} INTO pass
    FROM {WATCHES} WHERE name = {{name}} {{share}} SKIP LOCKED;
    IF pass THEN LEAVE record; END IF;
  END; END IF;"""
# Under MariaDB's snapshot isolation, locking a watch that is newer than the snapshot would end the
# transaction.
_WITHOUT_SNAPSHOT = " AND @@tx_isolation = 'READ-COMMITTED'"

# NOW(6) is when the statement began, so it tells one statement's rows from the next one's.
# A missing table (1146) or column (1054) of ours also stops the audit. One of the user's leaves the payload
# NULL.
_BODY = f"""CREATE TRIGGER {{name}} AFTER {{verb}} ON {{table}} FOR EACH ROW
record: BEGIN
  DECLARE EXIT HANDLER FOR 1054, 1146 BEGIN END;
  {{condition}}
  IF @cacheguard_statement = CONCAT(NOW(6), '{{layout}}') THEN
    IF @cacheguard_rows > {MAX_KEYS} THEN LEAVE record; END IF;
    SET @cacheguard_rows = @cacheguard_rows + 1;
  ELSE
    SET @cacheguard_rows = 1, @cacheguard_statement = CONCAT(NOW(6), '{{layout}}');
  END IF;
  BEGIN
    DECLARE id_ BIGINT DEFAULT {_NEW_ID};
    DECLARE change_ MEDIUMTEXT CHARACTER SET utf8mb4;
    BEGIN
      DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN END;
      SET change_ = IF(@cacheguard_rows > {MAX_KEYS}, NULL, {{payload}});
    END;
    IF {LISTED_WHOLE} IS NULL AND IFNULL(LENGTH({LISTED}), 0) <= {MAX_LISTED} THEN
      SET {LISTED} = CONCAT_WS('', {LISTED},
        CAST(JSON_ARRAY(id_ + 0, {{root}}, '{{layout}}', change_) AS BINARY), ',');
    ELSEIF NOT IFNULL(LOCATE('{{layout}}', {LISTED_WHOLE}), 0) THEN
      SET {LISTED_WHOLE} = CONCAT_WS('', {LISTED_WHOLE},
        CAST(JSON_ARRAY(NULL, {{root}}, '{{layout}}', NULL) AS BINARY), ',');
    END IF;
    INSERT INTO {RECORDS} (id, root, layout, payload, origin)
    VALUES (id_, {{root}}, '{{layout}}', change_, CONNECTION_ID());
  END;
END"""

# The server counts these statements as they begin, for all of its databases together. They fire no trigger.
_COUNTED = "variable_name IN ('Com_truncate', 'Com_revoke', 'Com_revoke_all')"


class MySQLTriggers(Triggers):
    rights = (
        "a user with the TRIGGER privilege, which the site's own user needs too. While the binary log is on, "
        "the server also wants log_bin_trust_function_creators = 1"
    )
    has_definers = True

    def installed(self, connection: Connection) -> dict[Trigger, str]:
        sql = """
            SELECT event_object_table, trigger_name, definer FROM information_schema.triggers
            WHERE event_object_schema = DATABASE() AND LEFT(trigger_name, 11) = 'cacheguard_'
        """
        rows, quote = execute_untracked(connection, sql), connection.ops.quote_name
        states = {each: self._state_of(connection, each) for each in {row[2] for row in rows}}
        return {Trigger(quote(table), name): states[definer] for table, name, definer in rows}

    def _account(self, name: str) -> str:
        user, host = name.rsplit("@", 1) if "@" in name else (name, "%")
        return self.vendor.literal(user) + (f"@{self.vendor.literal(host)}" if host else "")

    def _state_of(self, connection: Connection, definer: str) -> str:
        """Only an administrator is told. Others find out by trying a write."""
        try:
            execute_untracked(connection, f"SHOW GRANTS FOR {self._account(definer)}")
        except Error as error:
            return "its definer is gone" if error.args[0] == _NO_SUCH_ACCOUNT else ""
        return ""

    def wanted(self, connection: Connection, tables: Collection[Table]) -> Iterator[Definition]:
        cascades = json.decode(self.vendor.ask(connection, CASCADES)[0] or "[]", type=list[Cascade])
        quote, literal = connection.ops.quote_name, self.vendor.literal
        for table in tables:
            name, layout = relation_name(table), layout_of(table)
            if_marked = _PASS_IF_MARKED.format(
                layout=int(layout, 16),
                name=literal(name),
                share="LOCK IN SHARE MODE" if is_mariadb(connection) else "FOR SHARE",
                condition=_WITHOUT_SNAPSHOT * is_mariadb(connection),
            )
            parts = {
                verb: (name, verb, if_marked, self._payload(table, rows, quote, "CAST({} AS BINARY)"))
                for verb, rows in VERSIONS.items()
            }
            for event, (parent, verb) in cascade_events(name, cascades).items():
                parts[event] = (
                    parent,
                    verb,
                    self._pass_if_same(connection, parent) * (verb == "update"),
                    "NULL",
                )
            for event, (on, verb, condition, payload) in parts.items():
                trigger = Trigger(quote(on), trigger_name(table, event))
                sql = _BODY.format(
                    **trigger._asdict(),
                    verb=verb.upper(),
                    condition=condition,
                    payload=payload,
                    root=literal(table.root),
                    layout=layout,
                )
                yield Definition(table, trigger, [self.drop_sql(trigger), sql])

    def grants(self, connection: Connection, role: str) -> list[str]:
        account = self._account(role)
        sql = """
            SELECT table_name, UPPER(privilege_type) FROM information_schema.table_privileges
            WHERE table_schema = DATABASE() AND grantee = %s
            UNION SELECT '*', privilege_type FROM information_schema.schema_privileges
            WHERE DATABASE() LIKE table_schema AND grantee = %s
        """
        held = set(execute_untracked(connection, sql, [account, account]))
        return [
            f"GRANT {', '.join(privileges)} ON {table} TO {account}"
            for table, privileges in {"*": ("TRIGGER",), RECORDS: PRIVILEGES, WATCHES: PRIVILEGES}.items()
            if not all((table, each) in held or ("*", each) in held for each in privileges)
        ]

    def _pass_if_same(self, connection: Connection, parent: str) -> str:
        """An UPDATE cascades only if it changes a column that a foreign key refers to."""
        sql = """
            SELECT DISTINCT referenced_column_name FROM information_schema.key_column_usage
            WHERE table_schema = DATABASE() AND referenced_table_name = %s
        """
        columns = (connection.ops.quote_name(row[0]) for row in execute_untracked(connection, sql, [parent]))
        same = " AND ".join(f"CAST(OLD.{each} AS BINARY) <=> CAST(NEW.{each} AS BINARY)" for each in columns)
        leave = f"IF {same} THEN LEAVE record; END IF;"
        return f"BEGIN DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN END; {leave} END;"

    @contextmanager
    def changing(self, connection: Connection, table: str, timeout: float) -> Iterator[None]:
        with _setting(connection, "lock_wait_timeout", math.ceil(timeout)):
            yield

    def script(self, statements: Sequence[str], timeout: float) -> str:
        body = "".join(f"{each};;\n" for each in statements)
        return f"SET lock_wait_timeout = {math.ceil(timeout)};\nDELIMITER ;;\n{body}DELIMITER ;\n"

    @contextmanager
    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> Iterator[str]:
        setting = f"max_seeks_for_key={_MARKS + (cache + int(layout_of(table), 16)) % _MARKS}"
        if is_mariadb(connection):
            yield f"SET STATEMENT {setting} FOR {sql}"
        else:
            yield _VERB.sub(rf"\g<0> /*+ SET_VAR({setting}) */", sql, count=1)

    def own_records(self, connection: Connection) -> list[OwnRecord]:
        """They may include some of earlier transactions, which are then invalidated once more than needed."""
        if found := parse_list(*execute_untracked(connection, f"SELECT {LISTED}, {LISTED_WHOLE}")[0]):
            execute_untracked(connection, f"SET {LISTED} = NULL, {LISTED_WHOLE} = NULL")
        return found

    def delete_own(self, connection: Connection, ids: Collection[int], cache: int, prefix: str) -> None:
        """The watches are read apart, since a DELETE would lock them."""
        try:
            if self.vendor.ask(connection, self.serves_sql(cache))[0]:
                execute_untracked(connection, f"DELETE found FROM {_by_key(ids)}")
        except Error as error:
            if error.args[0] not in (_REFUSED, _NO_SUCH_TABLE):  # any other may have ended the transaction
                raise

    def has_records(self, connection: Connection) -> bool:
        """The list outlives its transaction. It is emptied once its records are gone."""
        sql = f"SELECT 1 FROM {RECORDS} WHERE origin = CONNECTION_ID() LIMIT 1"
        try:
            if execute_untracked(connection, sql):
                return True
        except Error:
            return True
        self.own_records(connection)
        return False

    def position_sql(self, connection: Connection) -> str:
        """MySQL gives its counts to SHOW alone."""
        connection.ensure_connection()
        count = "SELECT CAST(SUM(variable_value) AS SIGNED) FROM information_schema.global_status"
        return f"{count} WHERE {_COUNTED}" if is_mariadb(connection) else "SELECT NULL"

    def position(self, connection: Connection) -> str:
        return str(
            sum(int(row[1]) for row in execute_untracked(connection, f"SHOW GLOBAL STATUS WHERE {_COUNTED}"))
        )

    def await_events(self, connection: Connection, names: Collection[str]) -> None:
        """A TRUNCATE may still be waiting for its table. Any statement on that table queues behind it."""
        for name in names:
            try:
                execute_untracked(connection, f"SELECT 1 FROM {connection.ops.quote_name(name)} LIMIT 0")
            except Error as error:
                if error.args[0] not in (_REFUSED, _NO_SUCH_TABLE):
                    raise

    def delete(self, connection: Connection, ids: Collection[int], prefix: str = "") -> None:
        sql = f"SELECT found.id FROM {_by_key(ids)} FOR UPDATE SKIP LOCKED"
        if free := [row[0] for row in execute_untracked(connection, sql)]:
            execute_untracked(connection, f"DELETE found FROM {_by_key(free)}")

    def claim(self, connection: Connection, insert: str, from_another: bool) -> None:
        assignments = ", ".join(f"{name} = VALUES({name})" for name in CLAIMED_COLUMNS)
        with _setting(connection, "innodb_lock_wait_timeout", 1):
            execute_untracked(connection, f"{insert} ON DUPLICATE KEY UPDATE {assignments}")


def _by_key(ids: Collection[int]) -> str:
    """Return a join that looks up each record by itself. `id IN (...)` would meet uncommitted ones."""
    listed = " UNION ALL ".join(f"SELECT {each} AS id" for each in sorted(ids))
    return f"({listed}) listed STRAIGHT_JOIN {RECORDS} found FORCE INDEX (PRIMARY) ON found.id = listed.id"


@contextmanager
def _setting(connection: Connection, name: str, value: int) -> Iterator[None]:
    execute_untracked(connection, f"SET @cacheguard_before = @@{name}, SESSION {name} = {value}")
    try:
        yield
    finally:
        execute_untracked(connection, f"SET SESSION {name} = @cacheguard_before")
