"""PostgreSQL's sessions, catalogue and transactions."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from django.db import Error
from msgspec import json

from cacheguard.databases.base.catalogue import Vendor, columns_by_table, complete_layouts, lowered
from cacheguard.databases.base.connections import Row, execute_untracked, select_rewritten, succeeds
from cacheguard.databases.base.driver import takes_several_statements
from cacheguard.databases.base.metadata import RECORDS, Catalogue, Relation, Relations, SessionState, digest
from cacheguard.databases.postgresql.function import LISTED, LISTED_WHOLE, LISTENING, TENANT
from cacheguard.schema.types import Connection

ROW_EVENTS = ("insert", "change")

_USERS_TRIGGER = "NOT tgisinternal AND NOT starts_with(tgname, 'cacheguard_')"
_SYSTEM = "('pg_catalog'::regnamespace, 'information_schema'::regnamespace)"
_IS_OTHER_SCHEMA = f"""n.nspname <> 'public' AND n.oid <> ALL (
  ARRAY(SELECT relnamespace FROM pg_class WHERE relname = '{RECORDS}'))"""
_HAS_NAMESAKE = """(SELECT count(*) > 1 FROM pg_class
  WHERE relname = c.relname AND relkind IN ('r', 'p') AND relpersistence <> 't')"""
# Whether the table `c` in the schema `n` is to get a tenant's triggers. The parameter has the key's words.
LOOKS_APART = f"{_IS_OTHER_SCHEMA} AND (n.nspname::text = ANY (%s) OR {_HAS_NAMESAKE})"
HAS_TENANT_ARGUMENT = f"tgargs = '{TENANT}'::bytea || decode('00', 'hex')"
# Once it has triggers, they decide. So its readers and its records agree, whichever release made them.
_IS_APART = f"""{_IS_OTHER_SCHEMA} AND coalesce(
  (SELECT bool_or({HAS_TENANT_ARGUMENT}) FROM pg_trigger
    WHERE tgrelid = c.oid AND starts_with(tgname, 'cacheguard_')),
  {_HAS_NAMESAKE})"""

_SESSION = f"""json_build_array(
current_database(), extract(epoch FROM pg_postmaster_start_time())::text,
CASE WHEN pg_is_in_recovery() THEN 'it is a standby' ELSE '' END, current_user,
concat_ws(' ', current_setting('TimeZone'), current_setting('DateStyle'), current_setting('IntervalStyle')),
current_setting('search_path'),
current_setting('default_transaction_isolation'), current_setting('transaction_isolation'),
concat(current_setting('{LISTED}', true), current_setting('{LISTED_WHOLE}', true)) <> '')::text"""

# A trigger counts if its function names the very table that the audit reads, and has the rights that it
# needs.
# The array keeps the planner's estimate low. A high one would have every audit compiled by the JIT.
_RELATIONS = f"""SELECT json_build_array(
(SELECT oid::text FROM pg_database WHERE datname = current_database()),
coalesce(json_agg(json_build_array(
  c.oid::bigint, relname, nspname,
  CASE WHEN relkind NOT IN ('r', 'p') THEN 'a view or a foreign table'
    WHEN relrowsecurity THEN 'under row-level security'
    WHEN c.oid IN (SELECT srrelid FROM pg_subscription_rel) THEN 'written by logical replication'
    ELSE '' END,
  ARRAY(SELECT inhparent::bigint FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
  triggers.ours, triggers.users OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid),
  md5(concat_ws(' ', c.xmin, n.xmin, triggers.version,
    (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0))),
  relispartition, {_IS_APART}
) ORDER BY c.oid), '[]'))::text
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN (
  SELECT r.oid, r.relnamespace AS schema, s.oid AS sequence,
    'INSERT INTO ' || r.relnamespace::regnamespace || '.{RECORDS} ' AS statement
  FROM pg_class r JOIN pg_class s ON (s.relname, s.relnamespace) = ('{LISTENING}', r.relnamespace)
  WHERE r.relname = '{RECORDS}' LIMIT 1
) home ON true, LATERAL (
  SELECT coalesce(array_agg(tgname ORDER BY tgname) FILTER (
      WHERE tgenabled = 'A' AND prosecdef AND strpos(prosrc, home.statement) > 0
      AND has_schema_privilege(proowner, home.schema, 'USAGE')
      AND has_table_privilege(proowner, home.oid, 'INSERT')
      AND has_sequence_privilege(proowner, home.sequence, 'SELECT')
      AND has_sequence_privilege(proowner, home.sequence, 'UPDATE')), '{{{{}}}}') AS ours,
    coalesce(bool_or({_USERS_TRIGGER}), false) AS users,
    sum(t.xmin::text::bigint + p.xmin::text::bigint) AS version
  FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid WHERE tgrelid = c.oid AND NOT tgisinternal
) triggers
WHERE c.oid = ANY (ARRAY(
  WITH RECURSIVE family(oid) AS (
    SELECT oid FROM pg_class
    WHERE relname IN ({{names}}) AND relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' {{only}}
    UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
  ) SELECT oid FROM family))"""

_TENANTS = f"""SELECT relname, nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname IN ({{names}}) AND nspname IN ({{schemas}}) AND {_IS_APART}"""

# A new table hides none that was served, once its name is in several schemas.
_OWN_SCHEMA = f"""SELECT nspname FROM pg_namespace n
WHERE nspname = current_schema() AND {_IS_OTHER_SCHEMA} AND (
  SELECT coalesce(bool_or({_IS_APART}) FILTER (WHERE relnamespace = n.oid), {{is_new}} AND count(*) > 1)
  FROM pg_class c WHERE relname = {{name}})"""

# Each new version of a row has a new xmin. This covers every row that the two queries beside it read.
_SUM = "(SELECT concat(count(*), '/', sum(xmin::text::bigint)) FROM {})"
_VERSIONED = (
    "pg_class WHERE relpersistence <> 't'",
    """pg_attribute WHERE attnum > 0 AND attrelid IN (
      SELECT oid FROM pg_class WHERE relname IN ({names}) AND relpersistence <> 't'
      UNION ALL SELECT inhrelid FROM pg_inherits)""",
    "pg_namespace WHERE NOT starts_with(nspname, 'pg_')",
    "pg_constraint WHERE contype = 'f'",
    *"pg_trigger pg_proc pg_rewrite pg_inherits pg_subscription_rel pg_auth_members".split(),
)
_VERSION = f"""SELECT concat_ws(' ', current_user, {", ".join(map(_SUM.format, _VERSIONED))},
(SELECT concat(oid, '/', datdba) FROM pg_database WHERE datname = current_database()),
(SELECT sum(oid::bigint * (rolsuper::int + 2 * rolinherit::int)) FROM pg_roles))"""

_CATALOGUE = f"""SELECT json_build_array(
ARRAY(
  SELECT relname FROM pg_class WHERE relkind = 'f' OR oid IN (
    SELECT tgrelid FROM pg_trigger WHERE {_USERS_TRIGGER}
    UNION SELECT inhrelid FROM pg_inherits
    UNION SELECT inhparent FROM pg_inherits JOIN pg_trigger ON tgrelid = inhrelid AND {_USERS_TRIGGER})
  UNION SELECT proname FROM pg_proc
  WHERE provolatile = 'v' AND pronamespace NOT IN {_SYSTEM} AND prorettype <> 'trigger'::regtype),
ARRAY(
  SELECT DISTINCT relname FROM pg_class c JOIN pg_rewrite ON ev_class = c.oid
  WHERE relnamespace NOT IN {_SYSTEM}),
ARRAY(
  SELECT DISTINCT relname FROM pg_class c JOIN pg_constraint ON confrelid = c.oid
  WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')),
ARRAY(
  SELECT json_build_array(relname, attname) FROM (
    SELECT oid, relname, relrowsecurity, count(*) OVER (PARTITION BY relname) AS namesakes FROM pg_class
    WHERE relname IN ({{names}}) AND relkind IN ('r', 'p')
  ) c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
  GROUP BY relname, attname, namesakes
  HAVING bool_and(NOT relrowsecurity AND has_column_privilege(c.oid, attnum, 'SELECT'))
    AND count(*) = namesakes),
EXISTS (SELECT FROM pg_trigger WHERE tgdeferrable AND {_USERS_TRIGGER}),
(SELECT min(relnamespace::regnamespace::text) FROM pg_class WHERE relname = '{RECORDS}'),
EXISTS (SELECT FROM pg_class WHERE relname = '{RECORDS}'
  AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'INSERT')),
ARRAY(
  SELECT json_build_array(relname, attname) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
  WHERE relname IN ({{names}}) AND attgenerated <> ''))::text"""

# A pooler gives its clients a process id of its own making.
_POOL = """SELECT json_build_array(count(*), count(*) FILTER (WHERE state = 'idle'))::text
FROM pg_stat_get_activity(NULL) WHERE pg_backend_pid() <> {pid} AND pid <> pg_backend_pid()
AND (datid, usesysid, coalesce(client_addr, '::')) = (
  SELECT datid, usesysid, coalesce(client_addr, '::') FROM pg_stat_get_activity(pg_backend_pid()))"""

# The outer join gives one row even where the query has none. A subquery with OFFSET keeps its plan and order.
_WITH_CHECK = (
    "SELECT fill.*, CASE WHEN row_number() OVER () = 1 THEN ({check}) END "
    "FROM (SELECT) one LEFT JOIN (SELECT *, true FROM ({sql}\n) query OFFSET 0) fill ON true"
)


class _Member(NamedTuple):
    """A relation, or one of its partitions."""

    oid: int
    name: str
    schema: str
    problem: str
    parents: list[int]
    triggers: list[str]
    has_side_effects: bool
    version: str
    is_partition: bool
    is_apart: bool

    def layouts(self) -> frozenset[str]:
        """A new partition inherits only the triggers for rows. Its TRUNCATE shows in its version."""
        return complete_layouts(self.triggers, ROW_EVENTS if self.is_partition else [*ROW_EVENTS, "truncate"])


class PostgreSQL(Vendor):
    returns_changed_rows = reports_transactions = errors_end_transactions = has_sessions = supported = True
    audit_options = {"connect_timeout": 2, "tcp_user_timeout": 5000}
    json_array, json_aggregate = "json_build_array", "json_agg"
    _IDLE, _FAILED = 0, 3
    _READY = 1

    def select_safely(self, connection: Connection, sql: str) -> list[Row]:
        connection.ensure_connection()
        if not (self.in_transaction(connection, False) or self.begins_transaction(connection, "select")):
            return execute_untracked(connection, sql)
        statements = ["SAVEPOINT cacheguard", sql, "RELEASE SAVEPOINT cacheguard"]
        # One round trip, where the driver returns each statement's result.
        if hasattr(connection.connection, "pgconn") and not connection.connection.pgconn.pipeline_status:
            statements = ["; ".join(statements)]
        had_failed = self.has_failed(connection)
        try:
            return [row for each in statements for row in execute_untracked(connection, each)]
        except Error:
            if not had_failed:
                succeeds(connection, "ROLLBACK TO SAVEPOINT cacheguard")
                succeeds(connection, "RELEASE SAVEPOINT cacheguard")
            raise

    def is_missing(self, error: Error) -> bool:
        return type(error.__cause__).__name__ in ("UndefinedTable", "UndefinedColumn")

    def is_forbidden(self, error: Error) -> bool:
        return type(error.__cause__).__name__ == "InsufficientPrivilege"

    def lineage(self, connection: Connection) -> object:
        return self.ask(connection, "SELECT system_identifier FROM pg_control_system()")

    def session_sql(self, connection: Connection) -> str:
        return f"SELECT {_SESSION}"

    def session_text(self, connection: Connection) -> str:
        return _SESSION

    def session(self, connection: Connection, answer: str) -> SessionState:
        # PostgreSQL's READ UNCOMMITTED is READ COMMITTED.
        return json.decode(answer.replace('"read uncommitted"', '"read committed"'), type=SessionState)

    def relations_sql(self, names: Collection[str]) -> str:
        return _RELATIONS.format(names=self.literals(names), only="")

    def tenants_relations_sql(self, names: Collection[str], schemas: Collection[str]) -> str:
        only = f"SELECT oid FROM pg_namespace WHERE nspname IN ({self.literals(schemas)})"
        return _RELATIONS.format(names=self.literals(names), only=f"AND relnamespace = ANY (ARRAY({only}))")

    def relations(self, names: Collection[str], answer: str) -> Relations:
        shared, members = json.decode(answer, type=tuple[str, list[_Member]])
        children: dict[int, list[_Member]] = defaultdict(list)
        for member in members:
            for parent in member.parents:
                children[parent].append(member)

        def family_of(member: _Member) -> Iterator[_Member]:
            yield member
            for child in children[member.oid]:
                yield from family_of(child)

        found: dict[str, list[Relation]] = {name: [] for name in names}
        for member in (each for each in members if each.name in found):
            family = list(family_of(member))
            problem = "a partition, which is written through its parent" if member.parents else member.problem
            if any(each.name == member.name for each in family[1:]):  # whose records would name their schema
                problem = "the parent of a table with the same name"
            found[member.name].append(
                Relation(
                    member.oid,
                    member.schema,
                    problem or next((each.problem for each in family if each.problem), ""),
                    frozenset.intersection(*(each.layouts() for each in family)),
                    any(each.has_side_effects for each in family),
                    digest(shared, family),
                    member.is_apart,
                )
            )
        return found

    def ask_tenants(
        self, connection: Connection, names: Collection[str], schemas: Collection[str]
    ) -> list[Row]:
        sql = _TENANTS.format(names=self.literals(names), schemas=self.literals(schemas))
        return self.select_safely(connection, sql)

    def ask_own_schema(self, connection: Connection, name: str, is_new: bool) -> str:
        return self.ask(connection, _OWN_SCHEMA.format(name=self.literal(name), is_new=is_new))[0] or ""

    def version_sql(self, connection: Connection, names: Collection[str]) -> str:
        return _VERSION.format(names=self.literals(names))

    def catalogue_sql(self, names: Collection[str]) -> str:
        return _CATALOGUE.format(names=self.literals(names))

    def catalogue(self, answer: str) -> Catalogue:
        indirect, rules, cascading, columns, has_deferred_triggers, home, may_record, generated = json.decode(
            answer
        )
        return Catalogue(
            lowered([*indirect, *rules]),
            lowered(rules),
            lowered(cascading),
            columns=columns_by_table(columns),
            has_deferred_triggers=has_deferred_triggers,
            home=home or "",
            may_record=may_record,
            generated=columns_by_table(generated),
        )

    def pool_sql(self, connection: Connection) -> str:
        connection.ensure_connection()
        return _POOL.format(pid=int(connection.connection.info.backend_pid))

    def oid_sql(self, quoted_table: str) -> str:
        return f"to_regclass({self.literal(quoted_table)})::oid::bigint"

    def select_with(
        self, connection: Connection, sql: str, params: Sequence[object], check: str
    ) -> tuple[list[Row], str] | None:
        check = check.replace("%", "%%")

        def rewrite(after: str, cursor: object) -> tuple[str, int]:
            # Two statements in one string share a transaction, and take half as long to plan as the join.
            if takes_several_statements(cursor) and ";" not in after:
                return f"{sql}{after}\n; {check}", 2
            return _WITH_CHECK.format(sql=sql, check=check) + after, 1

        if (found := select_rewritten(connection, sql, params, rewrite)) is None:
            return None
        rows = found[0] if len(found) > 1 else [row[:-2] for row in found[0] if row[-2]]
        return rows, found[-1][0][-1]

    def driver_isolation(self, connection: Connection) -> str:
        level = connection.connection.isolation_level
        if level is None:
            return ""
        # Both drivers number REPEATABLE READ and SERIALIZABLE in their own way.
        snapshots = (3, 4) if connection.Database.__name__ == "psycopg" else (2, 3)  # type: ignore[attr-defined]
        return "repeatable read" if level in snapshots else "read committed"

    def in_transaction(self, connection: Connection, presumed: bool) -> bool:
        return _status(connection) != self._IDLE

    def begins_transaction(self, connection: Connection, verb: str) -> bool:
        """psycopg2 goes by a status of its own, which a COMMIT in SQL leaves behind."""
        driver = connection.connection
        return not driver.autocommit and getattr(driver, "status", self._READY) == self._READY

    def is_answering(self, connection: Connection) -> bool:
        return not connection.connection.closed

    def has_failed(self, connection: Connection) -> bool:
        return connection.connection is not None and _status(connection) >= self._FAILED


def _status(connection: Connection) -> int:
    """psycopg 3 makes new objects for each look at its `info`."""
    driver = connection.connection
    return (getattr(driver, "pgconn", None) or driver.info).transaction_status  # type: ignore[no-any-return]
