"""PostgreSQL's triggers: one call for each statement, which reads the rows from its transition tables."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django.db import transaction

from cacheguard.databases.base.connections import Row, execute_untracked
from cacheguard.databases.base.metadata import (
    RECORDS,
    WATCHES,
    Catalogue,
    layout_of,
    names_schema,
    relation_name,
)
from cacheguard.databases.base.triggers import (
    LOCK_TIMEOUT,
    MAX_KEYS,
    MAX_RECORDS,
    Trigger,
    Triggers,
    foreign_scopes,
    records_keys,
    trigger_name,
)
from cacheguard.databases.postgresql.catalogue import EVENTS, OWN_RECORDS
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection

# An advisory lock. Marked writes share it, and a cache that takes the database over waits for them.
_CLAIM_LOCK = int.from_bytes(b"cachegrd")
_DEFINER = "LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp"
# Under SERIALIZABLE, scanning the records would put the writer in conflict with every other one.
_NO_SCAN = "SET enable_seqscan = off SET jit = off"

# Under a snapshot, a watch with an xmax may have been replaced since.
_IS_MARKED = f"""
CREATE OR REPLACE FUNCTION {{home}}.cacheguard_is_marked(watched text, layout text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF strpos(current_query(), '/*cacheguard:' || layout) = 0 THEN RETURN false; END IF;
  IF NOT pg_try_advisory_xact_lock_shared({_CLAIM_LOCK}) THEN RETURN false; END IF;
  RETURN EXISTS (
    SELECT FROM {{home}}.{WATCHES} WHERE name = watched AND accepts_marks
    AND strpos(current_query(), '/*cacheguard:' || layout || ':' || cache_id || '*/') > 0
    AND (xmax = 0 OR current_setting('transaction_isolation') = 'read committed'));
EXCEPTION WHEN undefined_table OR insufficient_privilege THEN RETURN false;
END $$"""

# Most merges look at recent ids only, since deleted rows may linger behind an old snapshot. A serializable
# writer reads only records that no writer beside it adds or merges: much older ones, in a range of its own.
_MERGE = f"""
CREATE OR REPLACE FUNCTION {{home}}.cacheguard_merge(latest bigint) RETURNS boolean
{_DEFINER} {_NO_SCAN} AS $$
DECLARE
  is_serializable boolean := current_setting('transaction_isolation') = 'serializable';
  kept int := {MAX_RECORDS} * CASE WHEN is_serializable THEN 100 ELSE 1 END;
  newest bigint := latest - kept;
  oldest bigint := newest - {MAX_RECORDS} * CASE WHEN is_serializable THEN 1 ELSE 10 END;
BEGIN
  IF pg_relation_size({{records}}) < 100 * kept THEN RETURN false; END IF;
  IF latest % {100 * MAX_RECORDS} = 0 THEN oldest := 0; END IF;
  WITH merged AS (
    DELETE FROM {{home}}.{RECORDS} WHERE id = ANY (ARRAY(
      SELECT id FROM {{home}}.{RECORDS} WHERE id > oldest AND id <= newest FOR UPDATE SKIP LOCKED))
    RETURNING root)
  INSERT INTO {{home}}.{RECORDS} (root, layout, origin) SELECT DISTINCT root, '', txid_current() FROM merged;
  RETURN found;
EXCEPTION WHEN serialization_failure THEN RETURN false;
END $$"""

# Its arguments: the root table, the layout, the number of key columns, those columns, and the scope columns.
# The INSERT stays outside the EXCEPTION block, where it would use up a subtransaction.
_RECORD = f"""
CREATE OR REPLACE FUNCTION {{home}}.cacheguard_record_change() RETURNS trigger {_DEFINER} AS $$
DECLARE
  key_count int := TG_ARGV[2];
  key_sql text := '';
  scope_sql text := '';
  written bigint;
  change text;
  latest bigint;
  place tid;
  own text := coalesce(current_setting('{OWN_RECORDS}', true), '');
BEGIN
  IF to_regclass({{records}}) IS NULL THEN RETURN NULL; END IF;
  IF TG_OP <> 'TRUNCATE' THEN
    FOR i IN 3 .. TG_NARGS - 1 LOOP
      IF i < 3 + key_count THEN
        key_sql := key_sql || format(', r.%I', TG_ARGV[i]);
      ELSE
        scope_sql := scope_sql || format(', %L, json_agg(DISTINCT r.%I)', TG_ARGV[i], TG_ARGV[i]);
      END IF;
    END LOOP;
    BEGIN
      EXECUTE format(
        'SELECT count(*), CASE WHEN count(*) <= %1$s AND %2$s > 0 THEN json_build_object('
        '''keys'', jsonb_agg(DISTINCT jsonb_build_array(%3$s)), ''scopes'', json_build_object(%4$s), '
        '''membership'', 2 * count(DISTINCT jsonb_build_array(%3$s)) <> count(*)) END '
        'FROM (%5$s LIMIT %1$s + 1) r',
        CASE TG_OP WHEN 'UPDATE' THEN {2 * MAX_KEYS} ELSE {MAX_KEYS} END,
        key_count, substr(key_sql, 3), substr(scope_sql, 3),
        CASE TG_OP WHEN 'INSERT' THEN 'TABLE new_rows' WHEN 'DELETE' THEN 'TABLE old_rows'
          ELSE 'TABLE old_rows UNION ALL TABLE new_rows' END
      ) INTO written, change;
    EXCEPTION WHEN OTHERS THEN change := NULL;  -- as when a column has been renamed or dropped
    END;
    IF written = 0 THEN RETURN NULL; END IF;
  END IF;
  WHILE latest IS NULL LOOP  -- a restore of data alone can leave the sequence behind
    INSERT INTO {{home}}.{RECORDS} (root, layout, payload, origin)
    VALUES (TG_ARGV[0], TG_ARGV[1], change, txid_current())
    ON CONFLICT DO NOTHING RETURNING id, ctid INTO latest, place;
  END LOOP;
  own := CASE WHEN own = 'many' OR length(own) > 4000 THEN 'many' ELSE own || place || ' ' END;
  IF latest % {MAX_RECORDS} = 0 THEN
    IF {{home}}.cacheguard_merge(latest) THEN own := 'many'; END IF;
  END IF;
  PERFORM set_config('{OWN_RECORDS}', own, true);
  RETURN NULL;
END $$"""

_TAKE = f"""
CREATE OR REPLACE FUNCTION {{home}}.cacheguard_take_own(asker bigint) RETURNS TABLE (r text, l text, p text)
{_DEFINER} {_NO_SCAN} AS $$
DECLARE
  own text := current_setting('{OWN_RECORDS}');
  places tid[];
BEGIN
  IF to_regclass({{records}}) IS NULL THEN RETURN; END IF;
  IF own = 'many' THEN
    places := ARRAY(SELECT ctid FROM {{home}}.{RECORDS} WHERE origin = txid_current());
  ELSE
    places := string_to_array(trim(own), ' ');
  END IF;
  RETURN QUERY SELECT root::text, layout::text, payload FROM {{home}}.{RECORDS}
    WHERE ctid = ANY (places) AND origin = txid_current();
  IF NOT EXISTS (SELECT FROM {{home}}.{WATCHES} WHERE cache_id <> asker) THEN
    DELETE FROM {{home}}.{RECORDS} WHERE ctid = ANY (places) AND origin = txid_current();
  END IF;
  PERFORM set_config('{OWN_RECORDS}', '', true);
END $$"""

_RIGHTS = """
DROP FUNCTION IF EXISTS {home}.cacheguard_take;
REVOKE ALL ON FUNCTION {home}.cacheguard_record_change, {home}.cacheguard_merge FROM PUBLIC;
GRANT EXECUTE ON FUNCTION {home}.cacheguard_is_marked, {home}.cacheguard_take_own TO PUBLIC"""

_TRANSITIONS = {
    "insert": "REFERENCING NEW TABLE AS new_rows",
    "update": "REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows",
    "delete": "REFERENCING OLD TABLE AS old_rows",
}

# A statement that names a partition fires only that partition's triggers.
_FAMILY = """
WITH RECURSIVE family(oid) AS (
  SELECT oid FROM pg_class WHERE relname = %s AND relkind IN ('r', 'p') AND (%s OR pg_table_is_visible(oid))
  UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
) SELECT oid::regclass::text FROM family"""


class PostgreSQLTriggers(Triggers):
    rights = "a role that owns the table, and may create functions in the schema of cacheguard's tables"
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def _home(self, connection: Connection) -> str:
        sql = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(%s)"
        return "".join(row[0] for row in execute_untracked(connection, sql, [RECORDS]))

    def installed(self, connection: Connection) -> dict[Trigger, bool]:
        """Another tenant's tables are left to that tenant's own `migrate`."""
        sql = """
            SELECT tgrelid::regclass::text, tgname, tgenabled = 'A'
            FROM pg_trigger JOIN pg_class root ON root.oid = coalesce(pg_partition_root(tgrelid), tgrelid)
            WHERE starts_with(tgname, 'cacheguard_') AND (pg_table_is_visible(root.oid) OR relname = ANY (%s))
        """
        qualified = [relation_name(table) for table in registry().tables.values() if names_schema(table)]
        rows = execute_untracked(connection, sql, [qualified])
        return {Trigger(table, name): is_on for table, name, is_on in rows}

    def wanted(self, connection: Connection, table: Table) -> dict[Trigger, str]:
        home, literal, name = self._home(connection), self.vendor.literal, relation_name(table)
        keys = table.key_columns if records_keys(table) else []
        arguments = [table.root, layout_of(table), str(len(keys)), *keys, *foreign_scopes(table)]
        # A write by another trigger, or by a cascade, is not the one that the statement's mark stands for.
        unmarked = (
            "WHEN (pg_trigger_depth() > 0 OR NOT "
            f"{home}.cacheguard_is_marked({literal(name)}, {literal(layout_of(table))}))"
        )
        wanted = {}
        for (member,) in execute_untracked(connection, _FAMILY, [name, names_schema(table)]):
            for event in EVENTS:
                trigger = Trigger(member, trigger_name(table, event))
                # ALWAYS: also under session_replication_role = replica, as tools that load data set it.
                wanted[trigger] = f"""
                    DROP TRIGGER IF EXISTS {trigger.name} ON {member};
                    CREATE TRIGGER {trigger.name} AFTER {event} ON {member} {_TRANSITIONS.get(event, "")}
                    FOR EACH STATEMENT {unmarked if event in _TRANSITIONS else ""}
                    EXECUTE FUNCTION {home}.cacheguard_record_change({", ".join(map(literal, arguments))});
                    ALTER TABLE {member} ENABLE ALWAYS TRIGGER {trigger.name}
                """
        return wanted

    def prepare(self, connection: Connection) -> None:
        home = self._home(connection)
        sql = ";".join([_IS_MARKED, _MERGE, _RECORD, _TAKE, _RIGHTS])
        execute_untracked(connection, sql.format(home=home, records=self.vendor.literal(f"{home}.{RECORDS}")))

    def remove_shared(self, connection: Connection) -> None:
        if home := self._home(connection):
            names = (
                f"{home}.cacheguard_{name}" for name in ("record_change", "is_marked", "merge", "take_own")
            )
            execute_untracked(connection, f"DROP FUNCTION IF EXISTS {', '.join(names)} CASCADE")

    def drop(self, connection: Connection, trigger: Trigger) -> None:
        execute_untracked(connection, f"DROP TRIGGER IF EXISTS {trigger.name} ON {trigger.table}")

    @contextmanager
    def changing(self, connection: Connection) -> Iterator[None]:
        with transaction.atomic(connection.alias):
            execute_untracked(connection, f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s'")
            yield

    def marked(
        self, connection: Connection, catalogue: Catalogue, table: Table, cache: int, sql: str
    ) -> AbstractContextManager[str]:
        return nullcontext(f"{sql} /*cacheguard:{layout_of(table)}:{cache}*/")

    def take(self, connection: Connection, catalogue: Catalogue, cache: int) -> Sequence[Row]:
        """It first looks for our function, which may be missing in the middle of `migrate`."""
        sql = f"""
            SELECT pronamespace::regnamespace::text FROM pg_proc WHERE proname = 'cacheguard_take_own'
            AND current_setting('{OWN_RECORDS}', true) <> '' AND has_schema_privilege(pronamespace, 'USAGE')
        """
        homes = execute_untracked(connection, sql)
        if len(homes) != 1:
            return ()
        return execute_untracked(connection, f"SELECT * FROM {homes[0][0]}.cacheguard_take_own({cache})")

    def claim(self, connection: Connection, insert: str, from_another: bool) -> None:
        wait = f"SET LOCAL lock_timeout = '200ms'; SELECT pg_advisory_xact_lock({_CLAIM_LOCK}); "
        super().claim(connection, wait + insert if from_another else insert, from_another)
