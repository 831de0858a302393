"""PostgreSQL's triggers. A trigger for each row needs no temporary file, and a new partition inherits it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from django.conf import settings
from django.db import transaction
from msgspec import json

from cacheguard import conf
from cacheguard.core.audit import LedgerError
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import (
    RECORDS,
    WATCHES,
    Catalogue,
    layout_of,
    names_schema,
    relation_name,
)
from cacheguard.databases.base.tenants import Tenants
from cacheguard.databases.base.triggers import (
    PRIVILEGES,
    VERSIONS,
    Definition,
    OwnRecord,
    Trigger,
    Triggers,
    id_list,
    parse_list,
    trigger_name,
)
from cacheguard.databases.postgresql import function
from cacheguard.databases.postgresql.catalogue import HAS_TENANT_ARGUMENT, LOOKS_APART, ROW_EVENTS
from cacheguard.databases.postgresql.function import (
    CLAIM_LOCK,
    LISTED,
    LISTED_WHOLE,
    LISTENING,
    NOW,
    SILENCE_LOCK,
    TENANT,
)
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection

_HOME = f"""SELECT relnamespace::regnamespace::text, relowner::regrole::text
FROM pg_class WHERE oid = to_regclass('{RECORDS}')"""

# Another tenant's tables are left to that tenant's own `migrate`. A partition's copy goes with its original.
_INSTALLED = f"""
SELECT tgrelid::regclass::text, tgname, concat(pronamespace::regnamespace, ' ', (
  SELECT max(tgenabled::text) FROM pg_trigger copy WHERE copy.tgname = t.tgname AND copy.tgrelid IN (
    SELECT t.tgrelid UNION ALL SELECT relid FROM pg_partition_tree(t.tgrelid))),
  CASE WHEN {HAS_TENANT_ARGUMENT} THEN '{TENANT}' END)
FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid
JOIN pg_class root ON root.oid = coalesce(pg_partition_root(tgrelid), tgrelid)
WHERE starts_with(tgname, 'cacheguard_') AND tgparentid = 0
AND (pg_table_is_visible(root.oid) OR relname = ANY (%s))"""

_FAMILY = f"""
WITH RECURSIVE family(oid) AS (
  SELECT oid FROM pg_class WHERE relname = %s AND relkind IN ('r', 'p') AND (%s OR pg_table_is_visible(oid))
  UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
) SELECT c.oid::regclass::text, relispartition, {LOOKS_APART}
FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace"""

# This release's functions, and those of the previous one, which all stand or fall with its first.
_FUNCTIONS = """
SELECT pronamespace::regnamespace::text, proname, prosrc, prosecdef, proowner::regrole::text,
  pg_has_role(proowner, 'USAGE'),
  ARRAY(SELECT ARRAY[tgrelid::regclass::text, tgname::text]
    FROM pg_trigger JOIN pg_proc called ON called.oid = tgfoid
    WHERE tgparentid = 0 AND called.pronamespace = p.pronamespace
    AND called.proname = regexp_replace(p.proname, '(is_marked|merge|take)$', 'record_change'))
FROM pg_proc p WHERE proname ~ '^cacheguard_([0-9a-f]{12}|record_change|is_marked|merge|take)$'
ORDER BY 1, 2"""

# Whoever may delete records runs audits.
_AUDITORS = f"""SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
FROM pg_class, aclexplode(relacl)
WHERE oid = to_regclass('{RECORDS}') AND privilege_type = 'DELETE' ORDER BY 1"""

_SEQUENCE = f"to_regclass('{LISTENING}')"
_HEARD = f"coalesce(pg_sequence_last_value({_SEQUENCE}), 1)"
_IS_DUE = f"""{_SEQUENCE} IS NOT NULL AND ({_HEARD} = 0
OR {_HEARD} & {2**32 - 1} < {NOW} - {function.UNHEARD // 3} AND EXISTS (SELECT FROM {RECORDS}))"""

# No writer is silent while the audit has the lock, so none can be overlooked as the triggers wake.
_LISTEN = f"""SELECT CASE WHEN NOT ({_IS_DUE}) THEN true
WHEN pg_try_advisory_xact_lock({SILENCE_LOCK}) THEN 0 < setval({_SEQUENCE}, {NOW} +
  (CASE {_HEARD} WHEN 0 THEN txid_current() & {2**31 - 1} ELSE {_HEARD} >> 32 END << 32))
ELSE {_HEARD} <> 0 END"""

# Crash recovery resets the statistics. A role that gains a membership changes no answer, but one that loses
# it may.
_POSITION = f"""concat_ws(' ', 'started' || extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()),
'woken' || ({_HEARD} >> 32),
(SELECT string_agg(concat_ws('.', roleid, member, xmin), ' ' ORDER BY roleid, member)
  FROM pg_auth_members))"""


def _function_name(table: Table) -> str:
    return f"cacheguard_{layout_of(table)}"


def _function(home: str, table: Table, argument: str = "") -> str:
    return f"{home}.{_function_name(table)}({argument})"


class PostgreSQLTriggers(Triggers):
    rights = "a role that owns the table, and may create functions in the schema of cacheguard's tables"
    new_id = function.NEW_ID

    def installed(self, connection: Connection) -> dict[Trigger, str]:
        qualified = [relation_name(table) for table in registry().tables.values() if names_schema(table)]
        rows = execute_untracked(connection, _INSTALLED, [qualified])
        return {Trigger(table, name): state for table, name, state in rows}

    def wanted(self, connection: Connection, tables: Collection[Table]) -> Iterator[Definition]:
        words = Tenants(settings.CACHES.get(conf.project().cache, {})).words()
        for home, _ in execute_untracked(connection, _HOME):
            for table in tables:
                params = [relation_name(table), names_schema(table), words]
                for member, is_partition, is_apart in execute_untracked(connection, _FAMILY, params):
                    for event in ("truncate",) if is_partition else ("truncate", *ROW_EVENTS):
                        yield self._definition(home, table, member, event, TENANT * is_apart)

    def _definition(self, home: str, table: Table, member: str, event: str, argument: str) -> Definition:
        name, when = trigger_name(table, event), function.WHEN.format(layout=layout_of(table))
        timing = {
            "truncate": f"TRUNCATE ON {member}",
            "insert": f"INSERT ON {member} FOR EACH ROW",
            "change": f"UPDATE OR DELETE ON {member} FOR EACH ROW\nWHEN ({when})",
        }[event]
        call = _function(home, table, argument)
        statements = [
            f"CREATE OR REPLACE TRIGGER {name} AFTER {timing}\nEXECUTE FUNCTION {call}",
            # Also under session_replication_role = replica, as tools that load data set it.
            f"ALTER TABLE {member} ENABLE ALWAYS TRIGGER {name}",
        ]
        return Definition(table, Trigger(member, name), statements, f"{home} A{argument}")

    def _source(self, connection: Connection, home: str, table: Table) -> str:
        literal, quote = self.vendor.literal, connection.ops.quote_name
        # A partition's schema need not be its table's.
        schema = (
            "CASE WHEN TG_NARGS > 0 AND TG_TABLE_SCHEMA <> 'public' "
            f"AND quote_ident(TG_TABLE_SCHEMA) <> {literal(home)} "
            f"AND TG_TABLE_NAME = {literal(relation_name(table))} "
            """THEN concat(',"schema":', to_json(TG_TABLE_SCHEMA)) END"""
        )
        payload = partial(self._payload, exact="{}::text", schema="" if names_schema(table) else schema)
        return function.BODY.format(
            home=home,
            sequence=literal(f"{home}.{LISTENING}"),
            name=literal(relation_name(table)),
            root=literal(table.root),
            names=literal(f',{json.encode(table.root).decode()},"{layout_of(table)}",'),
            layout=layout_of(table),
            **{verb: payload(table, rows, quote) for verb, rows in VERSIONS.items()},
        )

    def preparation(self, connection: Connection, tables: Collection[Table], everything: bool) -> list[str]:
        """The functions run as the owner of our tables or, failing that, their own owner gets rights."""
        ((home, owner),) = execute_untracked(connection, _HOME)
        found = {row[1]: row[2:] for row in execute_untracked(connection, _FUNCTIONS) if row[0] == home}
        statements, roles = [], {owner, *(row[0] for row in execute_untracked(connection, _AUDITORS))}
        if everything or self.vendor.ask(connection, _SEQUENCE)[0] is None:
            statements += [
                f"CREATE SEQUENCE IF NOT EXISTS {home}.{LISTENING} MINVALUE 0 START 1",
                f"ALTER SEQUENCE {home}.{LISTENING} OWNER TO {owner}",
                # So that it follows the table to another owner or schema.
                f"ALTER SEQUENCE {home}.{LISTENING} OWNED BY {home}.{WATCHES}.claimed_at",
            ]
        definers = {owner}
        for table in tables:
            name, source = _function(home, table), self._source(connection, home, table)
            present = found.get(_function_name(table), ("", False, "", True))
            if everything or present[:2] != (source, True):
                statements += [
                    f"CREATE OR REPLACE FUNCTION {name} {function.HEAD}\nAS $cacheguard${source}$cacheguard$",
                    f"REVOKE ALL ON FUNCTION {name} FROM PUBLIC",
                ]
            if not present[3]:
                definers.add(present[2])
            elif present[2] != owner:
                statements.append(f"ALTER FUNCTION {name} OWNER TO {owner}")
        for role in sorted(roles | definers):
            statements += self._grants(connection, role, ("SELECT", "INSERT") if role in definers else ())
        return statements

    def grants(self, connection: Connection, role: str) -> list[str]:
        return self._grants(
            connection,
            self.vendor.ask(connection, f"quote_ident({self.vendor.literal(role)})")[0],
            PRIVILEGES,
        )

    def _grants(self, connection: Connection, role: str, privileges: Sequence[str]) -> list[str]:
        """Return the GRANTs that a role, given in quoted form, lacks."""
        ((home, _),), literal = execute_untracked(connection, _HOME), self.vendor.literal
        asked = "'public'" if role == "PUBLIC" else f"{literal(role)}::regrole::oid"
        needs = {
            f"GRANT USAGE ON SCHEMA {home} TO {role}": [
                f"has_schema_privilege({asked}, {literal(home)}::regnamespace::oid, 'USAGE')"
            ],
            f"GRANT SELECT, UPDATE ON SEQUENCE {home}.{LISTENING} TO {role}": [
                f"has_sequence_privilege({asked}, {_SEQUENCE}, '{each}')" for each in ("SELECT", "UPDATE")
            ],
        }
        for table in (RECORDS, WATCHES) if privileges else ():
            needs[f"GRANT {', '.join(privileges)} ON {home}.{table} TO {role}"] = [
                f"has_table_privilege({asked}, '{table}', '{each}')" for each in privileges
            ]
        answers = self.vendor.ask(connection, *map(" AND ".join, needs.values()))
        return [grant for grant, has in zip(needs, answers, strict=True) if not has]

    def cleanup(
        self, connection: Connection, tables: Collection[Table], gone: Collection[Trigger]
    ) -> list[str]:
        needed = {
            (row[0], _function_name(each)) for row in execute_untracked(connection, _HOME) for each in tables
        }
        return [
            f"DROP FUNCTION IF EXISTS {schema}.{name}"
            for schema, name, *_, callers in execute_untracked(connection, _FUNCTIONS)
            if (schema, name) not in needed and all(Trigger(*each) in gone for each in callers)
        ]

    def drop_sql(self, trigger: Trigger) -> str:
        return f"DROP TRIGGER IF EXISTS {trigger.name} ON {trigger.table}"

    @contextmanager
    def changing(self, connection: Connection, table: str, timeout: float) -> Iterator[None]:
        """Autovacuum gives way after deadlock_timeout. Writers pass the lock that waits for that."""
        milliseconds = max(1, round(1000 * timeout))
        with transaction.atomic(connection.alias):
            if table:
                longer = f"(setting::int + {milliseconds})::text"
                patience = f"SELECT set_config('lock_timeout', {longer}, true) FROM pg_settings"
                execute_untracked(connection, f"{patience} WHERE name = 'deadlock_timeout'")
                execute_untracked(connection, f"LOCK TABLE {table} IN SHARE UPDATE EXCLUSIVE MODE")
            execute_untracked(connection, f"SET LOCAL lock_timeout = {milliseconds}")
            yield

    def script(self, statements: Sequence[str], timeout: float) -> str:
        return super().script([f"SET LOCAL lock_timeout = '{timeout:g}s'", *statements], timeout)

    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> AbstractContextManager[str]:
        return nullcontext(f"{sql} /*cacheguard:{layout_of(table)}:{cache}*/")

    def own_records(self, connection: Connection) -> list[OwnRecord]:
        emptied = ", ".join(f"set_config('{each}', '', true)" for each in (LISTED, LISTED_WHOLE))
        listed = f"SELECT concat(current_setting('{LISTED}', true), current_setting('{LISTED_WHOLE}', true))"
        return parse_list(
            execute_untracked(connection, f"SELECT *, {emptied} FROM ({listed} OFFSET 0) own")[0][0]
        )

    def begin_proof(self, connection: Connection) -> None:
        super().begin_proof(connection)
        execute_untracked(connection, f"SET LOCAL {function.PROVING} = on")

    def recording_sql(self, prefix: str) -> str:
        sequence = self.vendor.literal(prefix + LISTENING)
        return f"pg_sequence_last_value(to_regclass({sequence})) IS DISTINCT FROM 0"

    def position_sql(self, connection: Connection) -> str:
        """The privilege is asked for, since some versions give NULL for a sequence that may not be read."""
        may_read = f"has_sequence_privilege({_SEQUENCE}, 'SELECT') IS NOT false"
        return f"SELECT CASE WHEN {may_read} AND NOT ({_IS_DUE}) THEN {_POSITION} END"

    def position(self, connection: Connection) -> str:
        """Tell the triggers that an audit listens, which wakes them if they are silent."""
        if self.vendor.ask(connection, _SEQUENCE)[0] is not None:
            execute_untracked(
                connection, f"SELECT last_value FROM {LISTENING}"
            )  # raises without the privilege
        if not execute_untracked(connection, _LISTEN)[0][0]:
            raise LedgerError("a transaction is still open whose writes the triggers have not recorded.")
        return str(self.vendor.ask(connection, _POSITION)[0])

    def delete(self, connection: Connection, ids: Collection[int], prefix: str = "") -> None:
        chosen = f"SELECT id FROM {prefix}{RECORDS} WHERE id IN ({id_list(ids)}) FOR UPDATE SKIP LOCKED"
        execute_untracked(connection, f"DELETE FROM {prefix}{RECORDS} WHERE id = ANY (ARRAY({chosen}))")

    def claim(self, connection: Connection, insert: str, from_another: bool) -> None:
        wait = f"SET LOCAL lock_timeout = '200ms'; SELECT pg_advisory_xact_lock({CLAIM_LOCK}); "
        super().claim(connection, wait + insert if from_another else insert, from_another)
